//! A model's inputs and outputs, and the shapes that flexible ones get when nothing else gives any.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anekit_mil::{Context, DType, Result, Setting, Type, bail, ensure, invalid, shape};

use super::{schema, tensors};

/// The default extents of flexible axes: a picture's side and channels, and any other length.
const SIDE: usize = 224;
const CHANNELS: usize = 3;
const LENGTH: usize = 128;

#[derive(Clone, Debug)]
pub struct Port {
    /// As the file spells it.
    pub name: String,
    /// Its name in MIL.
    pub identifier: String,
    pub dtype: DType,
    /// `None` if not even the rank is declared.
    pub dims: Option<Vec<Dim>>,
}

#[derive(Clone, Debug)]
pub enum Dim {
    Fixed(usize),
    /// Axes of the same name have the same extent. The name may be empty.
    Flexible(String),
}

impl Port {
    pub(super) fn read(info: &schema::ValueInfo, names: &mut Names) -> Result<Self> {
        let tensor = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
        let tensor =
            tensor.ok_or_else(|| invalid!("only tensors are supported, not sequences, maps or optionals"))?;
        let dtype = tensors::element_type(tensor.elem_type.into())?;
        ensure!(dtype.bits() >= 8, "{dtype} is supported only for weights");
        let dim = |dim: &schema::Dimension| match dim.value {
            // Several exporters write -1 for an unknown extent.
            None | Some(-1) => Ok(Dim::Flexible(dim.param.clone())),
            Some(extent @ 0..) => Ok(Dim::Fixed(extent as usize)),
            Some(extent) => bail!("its shape has a dimension of {extent}"),
        };
        let dims = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dim).collect()).transpose()?;
        Ok(Self { name: info.name.clone(), identifier: names.claim(&info.name), dtype, dims })
    }

    pub(super) fn flexible_axes(&self) -> Vec<usize> {
        let dims = self.dims.iter().flatten().enumerate();
        dims.filter(|(_, dim)| matches!(dim, Dim::Flexible(_))).map(|(axis, _)| axis).collect()
    }

    /// Its type in MIL, if the rank is declared.
    pub fn ty(&self) -> Option<Type> {
        let extent = |dim: &Dim| if let Dim::Fixed(extent) = dim { Some(*extent) } else { None };
        Some(Type::from_dims(self.dtype, self.dims.as_ref()?.iter().map(extent).collect()))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(dims) = &self.dims else { return write!(f, "{} of any shape", self.dtype) };
        let spell = |dim: &Dim| match dim {
            Dim::Fixed(extent) => extent.to_string(),
            Dim::Flexible(name) if name.is_empty() => "?".into(),
            Dim::Flexible(name) => name.escape_debug().to_string(),
        };
        write!(f, "{} [{}]", self.dtype, dims.iter().map(spell).collect::<Vec<_>>().join(", "))
    }
}

/// Every input's shape: the one given for it, else one made of the extents given to axes of the same names,
/// and of defaults.
pub fn complete_shapes(inputs: &[Port], given: &[Option<&[usize]>]) -> Result<Vec<Vec<usize>>> {
    let mut named = HashMap::new();
    for (dims, shape) in inputs.iter().zip(given).filter_map(|(input, shape)| input.dims.as_ref().zip(*shape))
    {
        for (dim, &extent) in dims.iter().zip(shape) {
            if let Dim::Flexible(name) = dim {
                named.entry(name.as_str()).or_insert(extent);
            }
        }
    }
    let mut shapes = Vec::new();
    for (input, shape) in inputs.iter().zip(given) {
        let name = input.name.escape_debug();
        let shape = match (shape, &input.dims) {
            (Some(shape), _) => shape.to_vec(),
            (None, None) => {
                let shape = Setting::new("shape").to(format!("{name}=..."));
                bail!("input `{name}` has no declared shape; give it one with {shape}")
            }
            (None, Some(dims)) => (dims.iter().enumerate())
                .map(|(axis, dim)| match dim {
                    Dim::Fixed(extent) => *extent,
                    Dim::Flexible(name) if name.is_empty() => default_extent(name, axis, dims.len()),
                    Dim::Flexible(name) => {
                        named_extent(name, &mut named, |name| default_extent(name, axis, dims.len()))
                    }
                })
                .collect(),
        };
        shape::checked_count(&shape).at(|| format!("input `{name}`"))?;
        shapes.push(shape);
    }
    Ok(shapes)
}

/// Exporters name the axis of a decoder's mask as a sum, such as `past_sequence_length + 1`.
fn named_extent<'a>(
    name: &'a str,
    named: &mut HashMap<&'a str, usize>,
    default: impl Fn(&str) -> usize,
) -> usize {
    if let Some(&extent) = named.get(name) {
        return extent;
    }
    let is_sum = name.contains('+');
    let term = |term: &'a str| match term.parse() {
        Ok(number) if is_sum => number,
        _ => *named.entry(term).or_insert(default(term)),
    };
    name.split('+').map(str::trim).map(term).fold(0, usize::saturating_add)
}

fn default_extent(name: &str, axis: usize, rank: usize) -> usize {
    let has = |word| name.to_lowercase().contains(word);
    match (axis, rank) {
        _ if has("batch") => 1,
        _ if has("seq") || has("length") => LENGTH,
        _ if has("channel") => CHANNELS,
        (0, _) => 1,
        (_, 4) => SIDE,
        _ => LENGTH,
    }
}

/// Makes distinct MIL identifiers out of any names.
#[derive(Clone, Default)]
pub struct Names {
    taken: HashSet<String>,
    /// Names that are identifiers as they stand, and so are not given to others that only resemble them.
    reserved: HashSet<String>,
}

impl Names {
    pub fn reserving<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        Self { taken: HashSet::new(), reserved: names.map(Into::into).collect() }
    }

    pub fn taking<'a>(identifiers: impl Iterator<Item = &'a str>) -> Self {
        Self { taken: identifiers.map(Into::into).collect(), reserved: HashSet::new() }
    }

    pub fn claim(&mut self, name: &str) -> String {
        let letters = name.trim_start_matches('/').chars();
        let mut stem: String =
            letters.map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' }).collect();
        if !stem.starts_with(|letter: char| !letter.is_ascii_digit()) {
            stem.insert_str(0, "v_");
        }
        let numbered = (self.taken.len()..).map(|number| format!("{stem}_{number}"));
        let is_free = |candidate: &String| {
            !self.taken.contains(candidate) && (candidate == name || !self.reserved.contains(candidate))
        };
        let identifier =
            std::iter::once(stem.clone()).chain(numbered).find(is_free).expect("numbers never end");
        self.taken.insert(identifier.clone());
        identifier
    }
}

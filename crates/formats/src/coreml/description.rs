//! What a function's inputs allow: their flexible shapes, their defaults, and which are images.
//!
//! Shapes are always read from the function's `FlexibleShapeInformation`. For a protobuf we first write that
//! attribute from the model's description, as `coremlc` does.

use std::collections::{BTreeMap, HashMap};

use anekit_mil::{
    Context, DType, Function, Literal, Payload, Result, TensorType, Type, ValueId, bail, ensure, invalid,
};

use super::{classifier, schema};

const ATTRIBUTE: &str = "FlexibleShapeInformation";

#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub function: String,
    pub inputs: Vec<Feature>,
    pub outputs: Vec<Feature>,
    /// A classifier's labels, in the order of its probabilities.
    pub class_labels: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Feature {
    pub name: String,
    /// The shape of a fixed feature, or the one that a flexible input has unless told otherwise.
    pub default_shape: Option<Vec<usize>>,
    pub shapes: Shapes,
    pub image: Option<Image>,
    /// What every element of an optional input is when it is left out.
    pub default_value: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Shapes {
    /// The declared type says all that is known.
    Fixed,
    /// The least and, if there is one, the greatest extent of each axis.
    Ranges(Vec<(usize, Option<usize>)>),
    Enumerated(Vec<Vec<usize>>),
}

/// The channels of an image, which is `[1, channels, height, width]` with values from 0 to 255.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    Gray,
    Rgb,
    Bgr,
}

impl Feature {
    /// Refuses a shape that the model's author did not allow.
    pub fn check_shape(&self, shape: &[usize]) -> Result<()> {
        let is_within = |(extent, &(least, most)): (&usize, &(usize, Option<usize>))| {
            (least..=most.unwrap_or(usize::MAX)).contains(extent)
        };
        let is_allowed = match &self.shapes {
            Shapes::Fixed => true,
            Shapes::Ranges(ranges) => ranges.len() == shape.len() && shape.iter().zip(ranges).all(is_within),
            Shapes::Enumerated(shapes) => shapes.iter().any(|allowed| allowed == shape),
        };
        ensure!(is_allowed, "input `{}` cannot be {shape:?}; the model allows {}", self.name, self.shapes);
        Ok(())
    }
}

impl std::fmt::Display for Shapes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let range = |&(least, most): &(usize, Option<usize>)| match most {
            Some(most) if most == least => least.to_string(),
            Some(most) => format!("{least} to {most}"),
            None => format!("{least} or more"),
        };
        match self {
            Self::Fixed => f.write_str("its declared shape"),
            Self::Ranges(ranges) => {
                write!(f, "[{}]", ranges.iter().map(range).collect::<Vec<_>>().join(", "))
            }
            Self::Enumerated(shapes) => {
                f.write_str(&shapes.iter().map(|shape| format!("{shape:?}")).collect::<Vec<_>>().join(" or "))
            }
        }
    }
}

/// The described inputs of each function.
pub(super) struct Inputs<'a> {
    named: HashMap<&'a str, &'a [schema::Feature]>,
    shared: &'a [schema::Feature],
}

impl schema::ModelDescription {
    pub(super) fn inputs_by_function(&self) -> Inputs<'_> {
        Inputs {
            named: self.functions.iter().map(|function| (&*function.name, &*function.inputs)).collect(),
            shared: &self.inputs,
        }
    }
}

impl<'a> Inputs<'a> {
    pub fn of(&self, function: &str) -> &'a [schema::Feature] {
        self.named.get(function).copied().unwrap_or(if function == "main" { self.shared } else { &[] })
    }
}

pub(super) fn describe(function: &Function, inputs: &Inputs) -> Result<Description> {
    let plain = |value: ValueId| Feature {
        name: function[value].name.clone(),
        default_shape: function[value].ty.tensor().map(|ty| ty.shape.clone()),
        shapes: Shapes::Fixed,
        image: None,
        default_value: None,
    };
    let mut features: Vec<_> = function.arguments().map(plain).collect();
    let mut by_name: HashMap<_, _> =
        function.arguments().map(|input| function[input].name.as_str()).zip(&mut features).collect();
    if let Some((_, literal)) = function.attributes.iter().find(|(name, _)| name == ATTRIBUTE) {
        read_attribute(literal, &mut by_name)
            .ok_or_else(|| invalid!("the {ATTRIBUTE} of `{}` is malformed", function.name))?;
    }
    for described in inputs.of(&function.name) {
        let Some((feature, ty)) = by_name.get_mut(&*described.name).zip(described.ty.as_ref()) else {
            continue;
        };
        if let Some(image) = &ty.image {
            feature.image = Some(colours(image).at(|| format!("input `{}`", feature.name))?);
        }
        if let Some(array) = &ty.array {
            feature.default_value = array
                .double_default
                .or(array.float_default.map(f64::from))
                .or(array.int_default.map(f64::from));
        }
    }
    Ok(Description {
        function: function.name.clone(),
        inputs: features,
        outputs: function.body.outputs.iter().copied().map(plain).collect(),
        class_labels: classifier::labels(function),
    })
}

fn colours(image: &schema::ImageFeature) -> Result<Image> {
    Ok(match image.colours {
        10 | 40 => Image::Gray,
        20 => Image::Rgb,
        30 => Image::Bgr,
        other => bail!("the colour space {other} is unknown"),
    })
}

fn read_attribute(literal: &Literal, features: &mut HashMap<&str, &mut Feature>) -> Option<()> {
    let Literal::Structured(_, Payload::Tuple(parts)) = literal else { return None };
    for part in parts {
        let [Payload::Text(kind), Payload::Dict(entries)] = items(part)? else { return None };
        let mut entries: Vec<_> = entries.iter().collect();
        if kind == "EnumeratedShapes" {
            let inner = entries
                .iter()
                .map(|(_, choice)| if let Payload::Dict(inner) = choice { Some(inner) } else { None });
            entries = inner.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect();
        }
        for (name, content) in entries {
            let Payload::Text(name) = name else { return None };
            let Some(feature) = features.get_mut(name.as_str()) else { continue };
            match (kind.as_str(), &mut feature.shapes) {
                ("DefaultShapes", _) => feature.default_shape = Some(extents(content)?),
                ("RangeDims", shapes) => {
                    *shapes = Shapes::Ranges(items(content)?.iter().map(range).collect::<Option<_>>()?)
                }
                ("EnumeratedShapes", Shapes::Enumerated(shapes)) => shapes.push(extents(content)?),
                ("EnumeratedShapes", shapes) => *shapes = Shapes::Enumerated(vec![extents(content)?]),
                _ => {}
            }
        }
    }
    for feature in features.values_mut() {
        if let Shapes::Enumerated(shapes) = &mut feature.shapes {
            shapes.sort();
            shapes.dedup();
        }
    }
    Some(())
}

fn items(payload: &Payload) -> Option<&[Payload]> {
    if let Payload::List(items) | Payload::Tuple(items) = payload { Some(items) } else { None }
}

fn integer(payload: &Payload) -> Option<i64> {
    if let Payload::Word(word) = payload { word.parse().ok() } else { None }
}

fn extents(payload: &Payload) -> Option<Vec<usize>> {
    items(payload)?.iter().map(|item| integer(item)?.try_into().ok()).collect()
}

/// A negative upper bound is no bound.
fn range(payload: &Payload) -> Option<(usize, Option<usize>)> {
    let [least, most] = items(payload)? else { return None };
    Some((integer(least)?.try_into().ok()?, integer(most)?.try_into().ok()))
}

/// A described input's shapes, with an image's as a tensor's.
#[derive(Default)]
struct Stated {
    default: Vec<i64>,
    ranges: Vec<[i64; 2]>,
    enumerated: Vec<Vec<i64>>,
}

impl Stated {
    fn of(ty: &schema::FeatureType) -> Result<Self> {
        let bounds = |range: &schema::Range| [range.lowest.min(i64::MAX as u64) as i64, range.highest];
        if let Some(array) = &ty.array {
            return Ok(Self {
                default: array.shape.clone(),
                ranges: array.ranges.iter().flat_map(|all| &all.ranges).map(bounds).collect(),
                enumerated: array
                    .enumerated
                    .iter()
                    .flat_map(|all| &all.shapes)
                    .map(|shape| shape.values.clone())
                    .collect(),
            });
        }
        let Some(image) = &ty.image else { return Ok(Self::default()) };
        let channels = if colours(image)? == Image::Gray { 1 } else { 3 };
        let sides =
            image.ranges.as_ref().and_then(|ranges| ranges.height.as_ref().zip(ranges.width.as_ref()));
        Ok(Self {
            default: vec![1, channels, image.height, image.width],
            ranges: sides.map_or(Vec::new(), |(height, width)| {
                vec![[1, 1], [channels; 2], bounds(height), bounds(width)]
            }),
            enumerated: image
                .enumerated
                .iter()
                .flat_map(|all| &all.sizes)
                .map(|size| vec![1, channels, size.height, size.width])
                .collect(),
        })
    }
}

/// Writes the function's attribute from the described inputs, if any of them is flexible.
pub(super) fn note_flexible_shapes(function: &mut Function, inputs: &[schema::Feature]) -> Result<()> {
    let mut stated = BTreeMap::new();
    for (name, ty) in inputs.iter().filter_map(|input| Some((&input.name, input.ty.as_ref()?))) {
        stated.insert(name, Stated::of(ty).at(|| format!("input {name:?}"))?);
    }
    stated.retain(|_, shapes| !shapes.ranges.is_empty() || !shapes.enumerated.is_empty());
    if stated.is_empty() {
        return Ok(());
    }
    let list = |numbers: &[i64]| {
        Payload::List(numbers.iter().map(|number| Payload::Word(number.to_string())).collect())
    };
    let by_input = |content: &dyn Fn(&Stated) -> Option<Payload>| -> Vec<_> {
        stated
            .iter()
            .filter_map(|(name, shapes)| Some((Payload::Text(name.to_string()), content(shapes)?)))
            .collect()
    };
    let ranges = by_input(&|shapes| {
        (!shapes.ranges.is_empty())
            .then(|| Payload::List(shapes.ranges.iter().map(|pair| list(pair)).collect()))
    });
    // Inputs step through their enumerated shapes together. `coremlc` keys the steps by a hash of its own.
    let mut steps = Vec::new();
    for (name, shapes) in &stated {
        steps.resize(steps.len().max(shapes.enumerated.len()), Vec::new());
        for (step, shape) in steps.iter_mut().zip(&shapes.enumerated) {
            step.push((Payload::Text(name.to_string()), list(shape)));
        }
    }
    let steps = steps
        .into_iter()
        .enumerate()
        .map(|(index, step)| (Payload::Text(format!("{index:08x}")), Payload::Dict(step)));
    let string = Type::from(TensorType::new(DType::String, []));
    let vector = Type::Flexible(DType::Int32, vec![None]);
    let dict = |value: Type| Type::Dict(Box::new(string.clone()), Box::new(value));
    let parts = [
        ("DefaultShapes", vector.clone(), by_input(&|shapes| Some(list(&shapes.default)))),
        ("RangeDims", Type::List(Box::new(TensorType::new(DType::Int32, [2]).into()), None), ranges),
        ("EnumeratedShapes", dict(vector), steps.collect()),
    ];
    let (types, payloads) = parts
        .into_iter()
        .filter(|(_, _, entries)| !entries.is_empty())
        .map(|(kind, ty, entries)| {
            (
                Type::Tuple(vec![string.clone(), dict(ty)]),
                Payload::Tuple(vec![Payload::Text(kind.into()), Payload::Dict(entries)]),
            )
        })
        .unzip();
    function.attributes.retain(|(name, _)| name != ATTRIBUTE);
    function
        .attributes
        .insert(0, (ATTRIBUTE.into(), Literal::Structured(Type::Tuple(types), Payload::Tuple(payloads))));
    Ok(())
}

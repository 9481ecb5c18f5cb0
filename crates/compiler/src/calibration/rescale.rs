//! Rewrites a function so that values which fp16 cannot hold are carried times a power of two.
//!
//! Most ops commute with a scale, and weights absorb one. Where an op needs the true value, a `mul` restores it;
//! if fp16 cannot hold that, the `mul` and the op are for the host.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::transformer::Attention;
use anekit_mil::ops::{Call, Magnitude};
use anekit_mil::{DType, Function, Literal, Op, OpKind, Origin, Result, Tensor, TensorType, ValueId, f16};

use super::{Calibration, HEADROOM, Observed};
use crate::passes;
use crate::scores::Scores;

/// Peaks within this range need no scale.
const COMFORTABLE: std::ops::RangeInclusive<f64> = 1.0 / 1024.0..=32768.0;
/// The largest factor that a constant of every float type holds.
const LARGEST_FACTOR: f64 = 16384.0;

pub struct Rescaled {
    pub function: Function,
    /// The names of the results of ops that no scale suits, with the reason.
    pub on_host: HashMap<String, String>,
}

/// The new function gives the same results. Its new values are added to `calibration`.
pub fn rescale(source: &Function, calibration: &mut Calibration) -> Result<Rescaled> {
    let mut function = source.clone();
    function.body.ops.clear();
    let masks = Scores::of(source).masks;
    let names = source.values.iter().map(|value| value.name.clone()).collect();

    let mut scaler = Scaler {
        source,
        function,
        calibration,
        masks,
        names,
        versions: HashMap::new(),
        minor: HashSet::new(),
    };
    for op in &source.body.ops {
        scaler.op(op)?;
    }
    for &output in &source.body.outputs {
        scaler.at(output, 1.0, &Origin::default());
    }
    let on_host = scaler.function.computations().filter_map(|op| scaler.obstacle(op)).collect();
    Ok(Rescaled { function: passes::prune(&scaler.function), on_host })
}

struct Scaler<'a> {
    source: &'a Function,
    /// Starts with the source's values, each of which stands for itself unscaled.
    function: Function,
    calibration: &'a mut Calibration,
    masks: HashSet<ValueId>,
    names: HashSet<String>,
    /// A source value's scales so far, first the one that it was made with, and the value that holds each.
    versions: HashMap<ValueId, Vec<(f64, ValueId)>>,
    /// Terms of a sum, which may underflow beside larger ones.
    minor: HashSet<ValueId>,
}

/// The power of four that suits a peak, so that its square root is a power of two.
fn scale_for(peak: f64) -> f64 {
    let target = match peak {
        _ if peak == 0.0 || COMFORTABLE.contains(&peak) => return 1.0,
        ..1.0 => 16.0,
        _ => COMFORTABLE.end() / HEADROOM,
    };
    4f64.powf((target / peak).log(4.0).floor())
}

/// The operands with whose common scale an op's result scales.
fn proportional(kind: OpKind) -> &'static [&'static str] {
    match kind.magnitude() {
        Magnitude::Proportional(operands) => operands,
        Magnitude::Bounded => &["x"],
        Magnitude::Other => &[],
    }
}

impl Scaler<'_> {
    fn observed(&self, value: ValueId) -> Option<Observed> {
        if self.masks.contains(&value) {
            return None;
        }
        self.calibration.get(&self.function[value].name)
    }

    fn peak(&self, value: ValueId) -> f64 {
        self.observed(value).map_or(0.0, |observed| observed.peak)
    }

    /// The scale at which a value is best read: the one that it has, unless that leaves it out of range.
    fn scale(&self, value: ValueId) -> f64 {
        let made_with = self.versions.get(&value).map_or(1.0, |versions| versions[0].0);
        made_with * scale_for(made_with * self.peak(value))
    }

    fn op(&mut self, op: &Op) -> Result<()> {
        let call = Call::new(self.source, op);
        let mut new = op.clone();
        let is_float = |value: ValueId| self.source[value].ty.tensor().is_some_and(|ty| ty.dtype.is_float());
        let is_constant = |name| op.arg(name).is_some_and(|value| self.source.constant(value).is_some());
        let &[result] = &op.results[..] else {
            self.push(new, &[], 1.0);
            return Ok(());
        };
        let wanted = scale_for(self.peak(result));
        let operand_scale = |name| op.arg(name).map_or(1.0, |value| self.scale(value));
        let x = operand_scale("x");
        let y = operand_scale("y");
        let terms = proportional(op.kind);
        let (scales, scale): (Vec<(&str, f64)>, f64) = match op.kind {
            _ if !is_float(result) || op.arg("x").is_some_and(|x| !is_float(x)) => (Vec::new(), 1.0),
            _ if self.masks.contains(&result) => (Vec::new(), 1.0),
            OpKind::Linear | OpKind::Conv | OpKind::ConvTranspose => {
                (vec![("x", x), ("weight", wanted / x), ("bias", wanted)], wanted)
            }
            OpKind::Mul | OpKind::Matmul if is_constant("y") => (vec![("x", x), ("y", wanted / x)], wanted),
            OpKind::Mul | OpKind::Matmul => (vec![("x", wanted / y), ("y", y)], wanted),
            OpKind::RealDiv => (vec![("x", wanted * y), ("y", y)], wanted),
            OpKind::Square => (vec![("x", wanted.sqrt())], wanted),
            OpKind::Sqrt => (vec![("x", x)], x.sqrt()),
            OpKind::Rsqrt => {
                self.scale_attribute(&mut new, "epsilon", call.number("epsilon")?, x);
                (vec![("x", x)], x.sqrt().recip())
            }
            OpKind::LayerNorm | OpKind::RmsNorm => {
                self.scale_attribute(&mut new, "epsilon", call.number("epsilon")?, x * x);
                (vec![("x", x)], 1.0)
            }
            OpKind::Attention => {
                let [query, key, value] = ["query", "key", "value"].map(operand_scale);
                self.scale_attribute(&mut new, "scale", Attention::of(&call)?.scale, (query * key).recip());
                (vec![("query", query), ("key", key), ("value", value)], value)
            }
            _ if terms.is_empty() => (Vec::new(), 1.0),
            _ => {
                let operands = terms.iter().flat_map(|name| op.list(name));
                let common =
                    scale_for(operands.chain([&result]).map(|&value| self.peak(value)).fold(0.0, f64::max));
                (terms.iter().map(|&name| (name, common)).collect(), common)
            }
        };
        self.push(new, &scales, scale);
        Ok(())
    }

    fn scale_attribute(&mut self, op: &mut Op, name: &str, number: f64, factor: f64) {
        if factor != 1.0 {
            let scaled = self.constant(Tensor::scalar((number * factor) as f32));
            op.args.retain(|(known, _)| known != name);
            op.args.push((name.into(), vec![scaled]));
        }
    }

    /// Appends an op whose named operands have the given scales, its others none, and its result `scale`.
    fn push(&mut self, mut op: Op, scales: &[(&str, f64)], scale: f64) {
        // Blocks refer to the values that they capture by their own names.
        if !op.blocks.is_empty() {
            for operand in op.operands() {
                self.at(operand, 1.0, &op.origin);
            }
        }
        let is_sum = proportional(op.kind).len() > 1 || op.kind == OpKind::Concat;
        for (name, operands) in &mut op.args {
            let scale = scales.iter().find(|(scaled, _)| scaled == name).map_or(1.0, |&(_, scale)| scale);
            for operand in operands {
                *operand = if matches!(name.as_str(), "weight" | "bias") && scale != 1.0 {
                    self.weight(*operand, scale).unwrap_or_else(|| self.at(*operand, scale, &op.origin))
                } else {
                    self.at(*operand, scale, &op.origin)
                };
                self.minor.extend(is_sum.then_some(*operand));
            }
        }
        if scale != 1.0 {
            let scaled = self.variant(op.results[0], scale);
            self.versions.insert(std::mem::replace(&mut op.results[0], scaled), vec![(scale, scaled)]);
        }
        self.function.body.ops.push(op);
    }

    /// Constant weights times `scale`, in fp32, which a product takes whatever the type of its input.
    fn weight(&mut self, value: ValueId, scale: f64) -> Option<ValueId> {
        let dense = self
            .source
            .constant(value)
            .cloned()
            .or_else(|| Some(Compressed::of(self.source, value)?.dense()))?;
        Some(self.constant(times(&dense, scale, DType::Fp32)))
    }

    /// A source value times `scale`.
    fn at(&mut self, value: ValueId, scale: f64, origin: &Origin) -> ValueId {
        let versions = self.versions.get(&value).cloned().unwrap_or(vec![(1.0, value)]);
        if let Some(&(_, known)) = versions.iter().find(|(known, _)| *known == scale) {
            return known;
        }
        let (mut present, mut held) = versions[0];
        let dtype = self.source.ty(value).dtype;
        if let Some(tensor) = self.source.constant(value) {
            return self.constant(times(tensor, scale, dtype));
        }
        let limit = if dtype == DType::Fp16 { LARGEST_FACTOR } else { f32::MAX.into() };
        while present != scale {
            let factor = (scale / present).clamp(limit.recip(), limit);
            present *= factor;
            let result = if scale == 1.0 && present == 1.0 { value } else { self.variant(value, present) };
            let factor = self.constant(times(&Tensor::scalar(1f32), factor, dtype));
            let args =
                vec![("x".into(), vec![std::mem::replace(&mut held, result)]), ("y".into(), vec![factor])];
            self.function.body.ops.push(Op::new(OpKind::Mul, args, vec![result], origin.clone()));
        }
        self.versions.entry(value).or_insert(versions).push((scale, held));
        held
    }

    /// A new value for a source value times `scale`.
    fn variant(&mut self, value: ValueId, scale: f64) -> ValueId {
        let mut name = format!(
            "{}_{}{}",
            self.source[value].name,
            if scale < 1.0 { "down" } else { "up" },
            scale.log2().abs()
        );
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        if let Some(Observed { peak, typical, longest_row }) = self.observed(value) {
            self.calibration.merge(
                &name,
                Observed { peak: peak * scale, typical: typical * scale, longest_row: longest_row * scale },
            );
        }
        self.function.add_value(name, self.source[value].ty.clone(), None)
    }

    fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.function.add_value(String::new(), tensor.ty().clone().into(), Some(Literal::Tensor(tensor)))
    }

    fn obstacle(&self, op: &Op) -> Option<(String, String)> {
        let least = f16::MIN_POSITIVE.to_f64();
        let most = f16::MAX.to_f64();
        let fault = |value: ValueId| {
            let Observed { peak, typical, .. } = self.observed(value)?;
            let name = &self.function[value].name;
            let is_scaled = value.0 >= self.source.values.len();
            if peak > most || (peak < least && !self.minor.contains(&value)) {
                Some(format!(
                    "`{name}` reaches {peak:.3e} on the sample data, which fp16 cannot hold, and no scale applies here"
                ))
            } else {
                let is_too_wide = is_scaled && typical < least && peak > COMFORTABLE.end() / HEADROOM / 4.0;
                is_too_wide
                    .then(|| format!("`{name}` spans more of a range on the sample data than fp16 has"))
            }
        };
        let reason = op
            .results
            .iter()
            .copied()
            .chain(op.operands())
            .find_map(fault)
            .or_else(|| self.score_obstacle(op))?;
        Some((self.function[*op.results.first()?].name.clone(), reason))
    }

    /// An attention's scores are no value of the function, so they are not observed. Its queries and keys bound them.
    fn score_obstacle(&self, op: &Op) -> Option<String> {
        if op.kind != OpKind::Attention {
            return None;
        }
        let scale = Attention::of(&Call::new(&self.function, op)).ok()?.scale;
        let query = self.observed(op.arg("query")?)?;
        let key = self.observed(op.arg("key")?)?;
        let bound = scale.abs() * query.longest_row * key.longest_row;
        (bound > f16::MAX.to_f64())
            .then(|| format!("its scores may reach {bound:.3e} on the sample data, which fp16 cannot hold"))
    }
}

fn times(tensor: &Tensor, factor: f64, dtype: DType) -> Tensor {
    Tensor::from_numbers(
        TensorType::new(dtype, tensor.shape()),
        tensor.to_f64().into_iter().map(|number| number * factor),
    )
}

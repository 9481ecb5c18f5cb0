//! Values that must share a scale, such as the terms of a residual stream, and the scale that suits each such group.

use anekit_mil::ops::{Call, Class, Magnitude};
use anekit_mil::{DType, Function, Op, OpKind, ValueId};

use super::{Calibration, Observed, USUAL_PEAK};
use crate::lower::least_precise_scale;

/// A peak in this range needs no scale.
const COMFORTABLE: std::ops::RangeInclusive<f64> = 1.0 / 64.0..=2048.0;
/// Values that span much of fp16 give up headroom, as far as this peak, ...
const HIGHEST_PEAK: f64 = 8192.0;
/// ... to keep their typical magnitude above this.
const LEAST_TYPICAL: f64 = 1.0 / 256.0;
/// Scales stay within the range of fp32, in which the host applies them.
const MOST_SCALE: f64 = (1u128 << 100) as f64;

pub const PRODUCTS: [OpKind; 3] = [OpKind::Linear, OpKind::Conv, OpKind::ConvTranspose];

/// The sizes that one scale has to suit.
#[derive(Clone, Copy)]
pub struct Span {
    peak: f64,
    typical: f64,
}

impl Span {
    const EMPTY: Self = Self { peak: 0.0, typical: f64::INFINITY };

    pub fn of(observed: Option<Observed>) -> Self {
        match observed {
            Some(Observed { peak, typical, .. }) if peak > 0.0 => Self { peak, typical },
            _ => Self::EMPTY,
        }
    }

    pub fn peak(self) -> f64 {
        self.peak
    }

    /// The best scale. It is a power of four, so that its square root is a power of two.
    pub fn ideal(self) -> f64 {
        if self.peak == 0.0 {
            return 1.0;
        }
        let wanted = (USUAL_PEAK / self.peak).max(4.0 * LEAST_TYPICAL / self.typical);
        let scale = wanted.min(HIGHEST_PEAK / self.peak).clamp(MOST_SCALE.recip(), MOST_SCALE);
        4f64.powf(scale.log(4.0).floor())
    }

    pub fn suits(self, scale: f64) -> bool {
        let peak = self.peak * scale;
        peak == 0.0 || (peak >= *COMFORTABLE.start() && (peak <= *COMFORTABLE.end() || scale <= self.ideal()))
    }
}

#[derive(Clone, Copy)]
struct Group {
    span: Span,
    /// Under a smaller scale, one of the products that make these values would need a scale of its own.
    least_for_products: f64,
    /// Some op needs one of the values as it is, so any scale would have to be undone.
    is_needed_unscaled: bool,
    scale: Option<f64>,
}

pub struct Groups {
    /// For each value, another of its group. The one that names itself stands for them all.
    parents: Vec<usize>,
    groups: Vec<Group>,
}

/// Whether a value can be carried times a scale. A model that asks for fp64 means it.
pub fn is_scalable(function: &Function, value: ValueId) -> bool {
    let ty = &function[value].ty;
    !ty.is_state() && ty.tensor().is_some_and(|ty| ty.dtype.is_float() && ty.dtype != DType::Fp64)
}

/// The operands that an op needs at one scale, which is then that of its result too if that is a float.
pub fn tied_operands(op: &Op) -> &'static [&'static str] {
    match (op.kind, op.kind.magnitude()) {
        (OpKind::Clip, _) => &["x", "alpha", "beta"],
        (OpKind::Pad, _) => &["x", "constant_val"],
        (OpKind::Equal | OpKind::NotEqual, _) => &["x", "y"],
        (OpKind::Greater | OpKind::GreaterEqual | OpKind::Less | OpKind::LessEqual, _) => &["x", "y"],
        (_, Magnitude::Proportional(operands)) => operands,
        (_, Magnitude::Bounded) => &["x"],
        (_, Magnitude::Other) => &[],
    }
}

/// The floats among an op's tied operands and its result, unless it cannot pass a scale on.
pub fn tied_values(function: &Function, op: &Op) -> Option<Vec<ValueId>> {
    let &[result] = &op.results[..] else { return None };
    let mut values: Vec<_> = tied_operands(op).iter().flat_map(|name| op.list(name)).copied().collect();
    // Scaling a table would copy all of it for the sake of a few rows.
    let is_lookup =
        op.kind.is(Class::Gather) && values.iter().any(|&table| function.constant(table).is_some());
    let is_test = op.kind != OpKind::Cast && function[result].ty.tensor()?.dtype == DType::Bool;
    if values.is_empty() || is_lookup {
        return None;
    }
    if !is_test {
        values.push(result);
    }
    values.iter().all(|&value| is_scalable(function, value)).then_some(values)
}

impl Groups {
    /// `is_fixed` tells the ops whose operands and results are to stay unscaled.
    pub fn new(function: &Function, calibration: &Calibration, is_fixed: impl Fn(&Op) -> bool) -> Self {
        let span = |value: ValueId| Span::of(calibration.get(&function[value].name));
        let values = (0..function.values.len()).map(ValueId);
        let alone = |value| Group {
            span: span(value),
            least_for_products: 0.0,
            is_needed_unscaled: false,
            scale: None,
        };
        let mut groups =
            Self { parents: (0..function.values.len()).collect(), groups: values.map(alone).collect() };
        for op in function.computations() {
            if !is_fixed(op)
                && let Some(mut values) = tied_values(function, op)
            {
                values.retain(|&value| function.constant(value).is_none());
                values.windows(2).for_each(|pair| groups.join(pair[0], pair[1]));
                continue;
            }
            let call = Call::new(function, op);
            for operand in op.operands() {
                groups.of(operand).is_needed_unscaled |= is_fixed(op) || !absorbs(&call, operand, span);
            }
            if PRODUCTS.contains(&op.kind) {
                let result = op.results[0];
                let depth = call.macs() / function.ty(result).count().max(1);
                let least = least_precise_scale(depth, span(result).typical);
                let group = groups.of(result);
                group.least_for_products = group.least_for_products.max(least);
            }
        }
        for &output in &function.body.outputs {
            groups.of(output).is_needed_unscaled = true;
        }
        groups
    }

    fn root(&mut self, value: ValueId) -> usize {
        let mut index = value.0;
        while self.parents[index] != index {
            self.parents[index] = self.parents[self.parents[index]];
            index = self.parents[index];
        }
        index
    }

    fn of(&mut self, value: ValueId) -> &mut Group {
        let root = self.root(value);
        &mut self.groups[root]
    }

    fn join(&mut self, one: ValueId, other: ValueId) {
        let joined = *self.of(other);
        let (root, child) = (self.root(one), self.root(other));
        self.parents[child] = root;
        let group = &mut self.groups[root];
        group.span.peak = group.span.peak.max(joined.span.peak);
        group.span.typical = group.span.typical.min(joined.span.typical);
        group.least_for_products = group.least_for_products.max(joined.least_for_products);
        group.is_needed_unscaled |= joined.is_needed_unscaled;
    }

    /// The scale of a value's group. If that is still open, it becomes `offered` unless that does not suit.
    pub fn scale(&mut self, value: ValueId, offered: f64) -> f64 {
        let group = self.of(value);
        *group.scale.get_or_insert(if group.span.suits(offered) { offered } else { group.span.ideal() })
    }

    /// Whether any value of a value's group is out of range as it is.
    pub fn needs_scale(&mut self, value: ValueId) -> bool {
        !self.of(value).span.suits(1.0)
    }

    /// Gives a value's group this scale, unless it has one or is better off with another.
    pub fn adopt(&mut self, value: ValueId, scale: f64) -> bool {
        let group = self.of(value);
        let suits_products = group.least_for_products == 0.0
            || (group.least_for_products <= scale && group.span.peak * scale <= USUAL_PEAK);
        let is_adopted =
            group.scale.is_none() && !group.is_needed_unscaled && suits_products && group.span.suits(scale);
        if is_adopted {
            group.scale = Some(scale);
        }
        is_adopted
    }

    /// As [`scale`](Self::scale), for the result of an op whose constants can give it any scale at no cost.
    pub fn free_scale(&mut self, value: ValueId) -> f64 {
        let Group { span, least_for_products, is_needed_unscaled, .. } = *self.of(value);
        let suits_products =
            least_for_products <= 1.0 && (least_for_products == 0.0 || span.peak <= USUAL_PEAK);
        self.scale(value, if is_needed_unscaled || suits_products { 1.0 } else { span.ideal() })
    }
}

/// The operand and the factor of an op that multiplies or divides by one number.
pub fn by_number(call: &Call) -> Option<(ValueId, f64)> {
    let (x, y) = call.op.arg("x").zip(call.op.arg("y"))?;
    let number = |value| {
        call.function.constant(value).filter(|tensor| tensor.count() == 1).map(|tensor| tensor.to_f64()[0])
    };
    match (call.op.kind, number(x), number(y)) {
        (OpKind::Mul, None, Some(factor)) => Some((x, factor)),
        (OpKind::Mul, Some(factor), None) => Some((y, factor)),
        (OpKind::RealDiv, None, Some(divisor)) => Some((x, divisor.recip())),
        _ => None,
    }
}

/// Whether an op takes an operand at any scale without an op more.
fn absorbs(call: &Call, operand: ValueId, span: impl Fn(ValueId) -> Span) -> bool {
    let op = call.op;
    match op.kind {
        OpKind::LayerNorm | OpKind::RmsNorm => op.arg("x") == Some(operand),
        _ if by_number(call).is_some() => true,
        // A gate leaves the other factor's peak where it is.
        OpKind::Mul => op.operands().any(|other| {
            other != operand && call.function.constant(other).is_none() && span(other).peak <= 1.0
        }),
        kind => PRODUCTS.contains(&kind) && op.arg("x") == Some(operand),
    }
}

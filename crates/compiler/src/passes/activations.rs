//! Recognises activations that an exporter spelt out, so that devices can use their fast or range-safe forms.

use std::f64::consts::FRAC_1_SQRT_2;

use anekit_mil::ops::elementwise::Gelu;
use anekit_mil::ops::{Call, reduction};
use anekit_mil::{DType, OpKind, ValueId, args};

use super::peephole::{Graph, Rewrite, arrangements, is_near};

/// The coefficients of 1, x, x^2 and x^3.
type Cubic = [f64; 4];

/// GELU and SiLU: `x` times a gate, times a number.
pub(super) fn gated(graph: &Graph, call: &Call) -> Option<Rewrite> {
    let dtype = call.result_type().dtype;
    if !matches!(call.op.kind, OpKind::Mul | OpKind::RealDiv) || !dtype.is_float() {
        return None;
    }
    let factorings = factorings(graph, call).into_iter();
    let mut whole = factorings.filter(|&(_, x, _)| graph.ty(x) == call.result_type());
    whole.find_map(|(factor, x, gate)| activation(graph, factor, x, gate))
}

/// The activation that `factor * x * gate` is, if it is one.
fn activation(graph: &Graph, factor: f64, x: ValueId, gate: ValueId) -> Option<Rewrite> {
    let is = |argument: ValueId, wanted: Cubic| {
        let Some(found) = cubic(graph, argument, x, 6) else { return false };
        found.iter().zip(wanted).all(|(&found, wanted)| is_near(found, wanted, graph.ty(x).dtype))
    };
    let gelu = |mode: &str| Rewrite::Op(OpKind::Gelu, args![x = x, mode = mode]);
    if factor == 1.0
        && let Some(argument) = graph.under(gate, OpKind::Sigmoid)
    {
        if argument == x {
            return Some(Rewrite::Op(OpKind::Silu, args![x = x]));
        }
        return is(argument, [0.0, Gelu::SLOPE, 0.0, 0.0]).then(|| gelu("SIGMOID_APPROXIMATION"));
    }
    let (odd, offset) = graph.with_number(gate, OpKind::Add)?;
    if offset != 1.0 || factor != 0.5 {
        return None;
    }
    if let Some(argument) = graph.under(odd, OpKind::Erf) {
        return is(argument, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]).then(|| gelu("EXACT"));
    }
    let argument = graph.under(odd, OpKind::Tanh)?;
    is(argument, [0.0, Gelu::LINEAR, 0.0, Gelu::CUBIC]).then(|| gelu("TANH_APPROXIMATION"))
}

/// The ways to see a product as a number times two values.
fn factorings(graph: &Graph, call: &Call) -> Vec<(f64, ValueId, ValueId)> {
    let is_division = call.op.kind == OpKind::RealDiv;
    let mut found = Vec::new();
    for (left, right) in arrangements(call) {
        if let Some((number, inner)) = graph.number(right).zip(graph.made_by(left, OpKind::Mul)) {
            found.extend(
                arrangements(&inner).map(|(x, y)| (if is_division { number.recip() } else { number }, x, y)),
            );
        } else if !is_division {
            found.push((1.0, left, right));
            let divided = || graph.with_number(left, OpKind::RealDiv).map(|(x, number)| (x, number.recip()));
            if let Some((inner, number)) = graph.with_number(left, OpKind::Mul).or_else(divided) {
                found.extend([(number, inner, right), (number, right, inner)]);
            }
        }
    }
    found
}

/// `value` as a polynomial in `x`, looking back at most `depth` ops.
fn cubic(graph: &Graph, value: ValueId, x: ValueId, depth: usize) -> Option<Cubic> {
    if value == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(number) = graph.number(value) {
        return Some([number, 0.0, 0.0, 0.0]);
    }
    let call = graph.producer(value)?;
    let operand = |name| cubic(graph, call.op.arg(name)?, x, depth.checked_sub(1)?);
    let number = || graph.number(call.op.arg("y")?);
    match call.op.kind {
        OpKind::Add => {
            operand("x").zip(operand("y")).map(|(x, y)| std::array::from_fn(|power| x[power] + y[power]))
        }
        OpKind::Mul => product(operand("x")?, operand("y")?),
        OpKind::RealDiv => product(operand("x")?, [number()?.recip(), 0.0, 0.0, 0.0]),
        OpKind::Square => operand("x").and_then(|base| product(base, base)),
        OpKind::Pow if number()? == 3.0 => operand("x").and_then(|base| product(product(base, base)?, base)),
        _ => None,
    }
}

fn product(left: Cubic, right: Cubic) -> Option<Cubic> {
    let mut terms = [0.0; 7];
    for pair in 0..16 {
        terms[pair / 4 + pair % 4] += left[pair / 4] * right[pair % 4];
    }
    (terms[4..] == [0.0; 3]).then(|| [terms[0], terms[1], terms[2], terms[3]])
}

/// Log-softmax, log-sum-exp and softplus, whose inner values leave fp16's range long before they do.
pub(super) fn logarithm(graph: &Graph, call: &Call) -> Option<Rewrite> {
    if call.op.kind != OpKind::Log {
        return None;
    }
    let inner = call.op.arg("x")?;
    // Converters give `log` the smallest number that its type has, just to keep it from 0.
    let smallest = if call.result_type().dtype == DType::Fp16 { 2f64.powi(-24) } else { 1e-37 };
    if !(0.0..=smallest).contains(&call.number_or("epsilon", 0.0).ok()?) {
        return None;
    }
    if let Some(softmax) = graph.made_by(inner, OpKind::Softmax) {
        let x = softmax.op.arg("x")?;
        let axis = reduction::softmax_axis(&softmax).ok()?;
        return Some(Rewrite::Difference(
            x,
            OpKind::ReduceLogSumExp,
            args![x = x, axes = [axis], keep_dims = true],
        ));
    }
    if let Some(sum) = graph.made_by(inner, OpKind::ReduceSum) {
        let x = graph.under(sum.op.arg("x")?, OpKind::Exp)?;
        let axes = sum.op.arg("axes");
        let keep_dims = sum.op.arg("keep_dims");
        return Some(Rewrite::Op(OpKind::ReduceLogSumExp, args![x = x, axes = axes, keep_dims = keep_dims]));
    }
    let (power, _) = graph.with_number(inner, OpKind::Add).filter(|&(_, offset)| offset == 1.0)?;
    let x = graph.under(power, OpKind::Exp).filter(|&x| graph.ty(x) == call.result_type())?;
    Some(Rewrite::Op(OpKind::Softplus, args![x = x]))
}

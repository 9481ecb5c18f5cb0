//! Recognises layer norms and RMS norms that an exporter spelt out. Their squares overflow fp16; the whole
//! ops have forms that do not.

use anekit_mil::ops::{Call, reduction};
use anekit_mil::{OpKind, ValueId, args};

use super::peephole::{Graph, Rewrite, along, arrangements, is_near};

pub(super) fn norm(graph: &Graph, call: &Call) -> Option<Rewrite> {
    if !call.result_type().dtype.is_float() {
        return None;
    }
    arrangements(call).find_map(|(numerator, scale)| {
        let (mut variance, mut epsilon) = match call.op.kind {
            OpKind::RealDiv => (under_root(graph, scale)?, 0.0),
            OpKind::Mul => under_reciprocal_root(graph, scale)?,
            _ => return None,
        };
        if let Some((bare, added)) = graph.with_number(variance, OpKind::Add) {
            (variance, epsilon) = (bare, epsilon + added);
        }
        let (squares, axes) = under_mean(graph, variance)?;
        let base = under_square(graph, squares)?;
        let (kind, x) = match under_centring(graph, base, &axes) {
            Some(x) if under_centring(graph, numerator, &axes) == Some(x) => (OpKind::LayerNorm, x),
            _ if numerator == base => (OpKind::RmsNorm, base),
            _ => return None,
        };
        let is_sound = epsilon >= 0.0 && graph.ty(x) == call.result_type();
        is_sound.then(|| Rewrite::Op(kind, args![x = x, axes = &axes[..], epsilon = epsilon as f32]))
    })
}

fn under_power(graph: &Graph, value: ValueId, exponent: f64) -> Option<ValueId> {
    graph.with_number(value, OpKind::Pow).filter(|&(_, found)| found == exponent).map(|(base, _)| base)
}

fn under_root(graph: &Graph, value: ValueId) -> Option<ValueId> {
    graph.under(value, OpKind::Sqrt).or_else(|| under_power(graph, value, 0.5))
}

/// `x` and `epsilon` in `1 / sqrt(x + epsilon)`.
fn under_reciprocal_root(graph: &Graph, value: ValueId) -> Option<(ValueId, f64)> {
    let call = graph.producer(value)?;
    let x = call.op.arg("x")?;
    match call.op.kind {
        OpKind::Rsqrt => Some((x, call.number("epsilon").ok()?)),
        OpKind::Inverse if call.number("epsilon").ok()? == 0.0 => Some((under_root(graph, x)?, 0.0)),
        OpKind::RealDiv if graph.number(x)? == 1.0 => Some((under_root(graph, call.op.arg("y")?)?, 0.0)),
        _ => Some((under_power(graph, value, -0.5)?, 0.0)),
    }
}

fn under_square(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let of_itself =
        || arrangements(&graph.made_by(value, OpKind::Mul)?).find(|(x, y)| x == y).map(|(x, _)| x);
    graph.under(value, OpKind::Square).or_else(of_itself).or_else(|| under_power(graph, value, 2.0))
}

/// The operand and axes of a mean that keeps its axes, which may be written as a scaled sum.
fn under_mean(graph: &Graph, value: ValueId) -> Option<(ValueId, Vec<usize>)> {
    let divided = || graph.with_number(value, OpKind::RealDiv).map(|(sum, count)| (sum, count.recip()));
    let (call, factor) = match graph.with_number(value, OpKind::Mul).or_else(divided) {
        Some((sum, factor)) => (graph.made_by(sum, OpKind::ReduceSum)?, Some(factor)),
        None => (graph.made_by(value, OpKind::ReduceMean)?, None),
    };
    let x = call.op.arg("x")?;
    let axes = reduction::axes(&call).ok()?;
    let count: usize = axes.iter().map(|&axis| graph.ty(x).shape[axis]).product();
    let is_mean = factor.is_none_or(|factor| is_near(factor, (count as f64).recip(), graph.ty(x).dtype));
    (is_mean && call.flag("keep_dims").ok()?).then_some((x, axes))
}

/// `x` in `x - mean(x)`.
fn under_centring(graph: &Graph, value: ValueId, axes: &[usize]) -> Option<ValueId> {
    let (x, mean) = arrangements(&graph.made_by(value, OpKind::Sub)?).next()?;
    under_mean(graph, mean).filter(|(of, along)| *of == x && along == axes).map(|_| x)
}

/// Makes a constant factor a norm's `gamma`, and a constant term its `beta`.
pub(super) fn gain_and_offset(graph: &Graph, call: &Call) -> Option<Rewrite> {
    arrangements(call).find_map(|(x, y)| {
        let norm = graph.producer(x).filter(|norm| graph.is_read_once(x) && !norm.has("beta"))?;
        let name = match (norm.op.kind, call.op.kind) {
            (OpKind::LayerNorm | OpKind::RmsNorm, OpKind::Mul) if !norm.has("gamma") => "gamma",
            (OpKind::LayerNorm, OpKind::Add) => "beta",
            _ => return None,
        };
        let vector = along(graph.function.constant(y)?, &graph.ty(x).shape, &reduction::axes(&norm).ok()?)?;
        Some(Rewrite::Amended(norm.op.clone(), vec![(name, vector.into())]))
    })
}

//! Drops moves and casts that change nothing, and merges those that follow one another.

use anekit_mil::ops::{Call, Class, layout};
use anekit_mil::{DType, OpKind, args};

use super::peephole::{Graph, Rewrite};

pub(super) fn idle(graph: &Graph, call: &Call) -> Option<Rewrite> {
    let x = call.op.arg("x").filter(|&x| graph.ty(x) == call.result_type())?;
    let is_idle = match call.op.kind {
        OpKind::Transpose => layout::permutation(call).ok()?.is_sorted(),
        // A float may be held more exactly than it is declared, and then even this cast rounds.
        OpKind::Cast => graph.ty(x).dtype.bits() >= 32 || !graph.ty(x).dtype.is_float(),
        OpKind::Tile | OpKind::Pad => true,
        kind if kind.is(Class::Slice) => layout::spans(call).ok()?.iter().all(|span| span.step == 1),
        kind => kind.is(Class::Reshape),
    };
    is_idle.then_some(Rewrite::Same(x))
}

pub(super) fn merged(graph: &Graph, call: &Call) -> Option<Rewrite> {
    let before = graph.producer(call.op.arg("x")?)?;
    let result = call.result_type();
    let x = before.op.arg("x")?;
    let is_undone = graph.ty(x) == result;
    match (before.op.kind, call.op.kind) {
        (OpKind::Transpose, OpKind::Transpose) => {
            let first = layout::permutation(&before).ok()?;
            let order: Vec<_> = layout::permutation(call).ok()?.into_iter().map(|axis| first[axis]).collect();
            Some(if order.is_sorted() {
                Rewrite::Same(x)
            } else {
                Rewrite::Op(OpKind::Transpose, args![x = x, perm = &order[..]])
            })
        }
        (OpKind::Cast, OpKind::Cast) if holds_all(before.result_type().dtype, graph.ty(x).dtype) => {
            Some(if is_undone {
                Rewrite::Same(x)
            } else {
                Rewrite::Op(OpKind::Cast, args![x = x, dtype = result.dtype.name()])
            })
        }
        (first, second) if first.is(Class::Reshape) && second.is(Class::Reshape) && result.count() > 0 => {
            Some(if is_undone {
                Rewrite::Same(x)
            } else {
                Rewrite::Op(OpKind::Reshape, args![x = x, shape = &result.shape[..]])
            })
        }
        _ => None,
    }
}

fn holds_all(wide: DType, narrow: DType) -> bool {
    match (wide.is_float(), narrow.is_float()) {
        (true, true) => wide.bits() > narrow.bits(),
        (false, false) => {
            let wide = wide.integer_range();
            let narrow = narrow.integer_range();
            wide.contains(narrow.start()) && wide.contains(narrow.end())
        }
        _ => false,
    }
}

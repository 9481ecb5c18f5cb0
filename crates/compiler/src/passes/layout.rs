//! Drops moves and casts that change nothing, and merges those that follow one another.

use anekit_mil::ops::{Call, layout};
use anekit_mil::{DType, args};

use super::peephole::{Graph, Rewrite};

pub(super) fn idle(graph: &Graph, call: &Call) -> Option<Rewrite> {
    let x = call.op.arg("x").filter(|&x| graph.ty(x) == call.result_type())?;
    let is_idle = match call.op.kind.as_str() {
        "transpose" => layout::permutation(call).ok()?.is_sorted(),
        // A float may be held more exactly than it is declared, and then even this cast rounds.
        "cast" => graph.ty(x).dtype.bits() >= 32 || !graph.ty(x).dtype.is_float(),
        "tile" | "pad" => true,
        kind if layout::is_slice(kind) => layout::spans(call).ok()?.iter().all(|span| span.step == 1),
        kind => layout::is_reshape(kind),
    };
    is_idle.then_some(Rewrite::Same(x))
}

pub(super) fn merged(graph: &Graph, call: &Call) -> Option<Rewrite> {
    let (before, result) = (graph.maker(call.op.arg("x")?)?, call.result_type());
    let x = before.op.arg("x")?;
    let is_undone = graph.ty(x) == result;
    match (before.op.kind.as_str(), call.op.kind.as_str()) {
        ("transpose", "transpose") => {
            let first = layout::permutation(&before).ok()?;
            let order: Vec<_> = layout::permutation(call).ok()?.into_iter().map(|axis| first[axis]).collect();
            Some(if order.is_sorted() {
                Rewrite::Same(x)
            } else {
                Rewrite::Op("transpose", args![x = x, perm = &order[..]])
            })
        }
        ("cast", "cast") if holds_all(before.result_type().dtype, graph.ty(x).dtype) => Some(if is_undone {
            Rewrite::Same(x)
        } else {
            Rewrite::Op("cast", args![x = x, dtype = result.dtype.name()])
        }),
        (first, second) if layout::is_reshape(first) && layout::is_reshape(second) && result.count() > 0 => {
            Some(if is_undone {
                Rewrite::Same(x)
            } else {
                Rewrite::Op("reshape", args![x = x, shape = &result.shape[..]])
            })
        }
        _ => None,
    }
}

fn holds_all(wide: DType, narrow: DType) -> bool {
    match (wide.is_float(), narrow.is_float()) {
        (true, true) => wide.bits() > narrow.bits(),
        (false, false) => {
            let (wide, narrow) = (wide.integer_range(), narrow.integer_range());
            wide.contains(narrow.start()) && wide.contains(narrow.end())
        }
        _ => false,
    }
}

//! Clears up after the rewrites.

use anekit_mil::{Function, OpKind};

/// Drops the ops whose work their readers have taken over.
pub fn drop_unread(function: &mut Function) {
    let mut uses = function.use_counts();
    let mut kept = Vec::new();
    for op in std::mem::take(&mut function.body.ops).into_iter().rev() {
        let may_be_taken_over = matches!(op.kind, OpKind::Transpose | OpKind::Pad | OpKind::DynamicRound);
        if may_be_taken_over && op.results.iter().all(|result| uses[result.0] == 0) {
            op.operands().for_each(|operand| uses[operand.0] -= 1);
        } else {
            kept.push(op);
        }
    }
    kept.reverse();
    function.body.ops = kept;
}

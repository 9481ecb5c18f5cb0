//! Finds the values on the way to a softmax. Calibration and lowering may both treat those more freely.

use std::collections::HashSet;

use anekit_mil::ops::Class;
use anekit_mil::{Function, OpKind, ValueId};

/// The values on the way to a softmax and to nothing else. Only their differences count, to an absolute
/// precision, and whatever is below the range of fp16 might as well be its least number.
pub struct Scores {
    pub all: HashSet<ValueId>,
    /// Those that are added to others or put in their place.
    pub masks: HashSet<ValueId>,
}

impl Scores {
    pub fn of(function: &Function) -> Self {
        let mut all = HashSet::new();
        let mut masks = HashSet::new();
        let mut has_other_use: HashSet<_> = function.body.outputs.iter().copied().collect();
        for op in function.body.ops.iter().rev() {
            let result =
                op.results.first().filter(|result| all.contains(*result) && !has_other_use.contains(*result));
            let factor =
                |name| op.arg(name).and_then(|id| function.constant(id)).filter(|tensor| tensor.count() == 1);
            let is_within = |name, range: std::ops::RangeInclusive<f64>| {
                factor(name).is_some_and(|factor| range.contains(&factor.to_f64()[0]))
            };
            let is_mask =
                result.is_some_and(|result| masks.contains(result) && !has_other_use.contains(result));
            // A score that is scaled after it is clamped must stay far below any that counts.
            let (passed, are_masks): (&[&str], _) = match op.kind {
                OpKind::Softmax => (&["x"], false),
                OpKind::Attention => (&["mask"], true),
                _ if result.is_none() => (&[], false),
                OpKind::Add => (&["x", "y"], true),
                OpKind::Select => (&["a", "b"], true),
                OpKind::Mul if is_within("y", 1.0 / 64.0..=1.0) => (&["x"], is_mask),
                OpKind::Mul if is_within("x", 1.0 / 64.0..=1.0) => (&["y"], is_mask),
                OpKind::RealDiv if is_within("y", 1.0..=64.0) => (&["x"], is_mask),
                OpKind::Cast | OpKind::Transpose | OpKind::Tile | OpKind::Concat | OpKind::Pad => {
                    (&["x", "values"], is_mask)
                }
                kind if kind.is(Class::Reshape) || kind.is(Class::Slice) => (&["x"], is_mask),
                _ => (&[], false),
            };
            for (name, operands) in &op.args {
                if passed.contains(&name.as_str()) {
                    all.extend(operands);
                    if are_masks {
                        masks.extend(operands);
                    }
                } else {
                    has_other_use.extend(operands);
                }
            }
        }
        all.retain(|value| !has_other_use.contains(value));
        masks.retain(|value| all.contains(value));
        Self { all, masks }
    }
}

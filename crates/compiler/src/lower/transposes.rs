//! Transposes of the engine's tensors, from the four that have a witness, and work that needs an axis moved.

use std::collections::{HashSet, VecDeque};

use anekit_mil::{OpKind, Result, ValueId, args};

use super::Lowerer;
use super::layout::{fits, permuted};
use crate::witness::SWAPS;

const UNCHANGED: [usize; 4] = [0, 1, 2, 3];

fn reordered(items: [usize; 4], order: [usize; 4]) -> [usize; 4] {
    permuted(&items, &order).try_into().expect("there are four")
}

/// The fewest swaps that give `perm`, through shapes that `is_allowed`.
fn route(shape: [usize; 4], perm: [usize; 4], is_allowed: fn([usize; 4]) -> bool) -> Option<Vec<[usize; 4]>> {
    let mut queue = VecDeque::from([(UNCHANGED, Vec::new())]);
    let mut seen = HashSet::new();
    while let Some((order, swaps)) = queue.pop_front() {
        if order == perm {
            return Some(swaps);
        }
        if seen.insert(order) && (swaps.is_empty() || is_allowed(reordered(shape, order))) {
            queue.extend(SWAPS.map(|swap| (reordered(order, swap), [&swaps[..], &[swap]].concat())));
        }
    }
    None
}

impl Lowerer<'_, '_> {
    pub(super) fn permute(&mut self, mut x: ValueId, perm: [usize; 4]) -> Result<ValueId> {
        // If no route suits every chip, the rules have the last word.
        let swaps = route(self.shape(x), perm, fits).or_else(|| route(self.shape(x), perm, |_| true));
        for swap in swaps.expect("the swaps give every order") {
            // A swap undoes itself.
            let earlier =
                self.producer(x, &[OpKind::Transpose]).and_then(|op| op.arg("x").zip(op.arg("perm")));
            let is_same = |perm| {
                let perm = self.builder.function().constant(perm);
                perm.is_some_and(|perm| perm.integers().eq(swap.map(|axis| axis as i128)))
            };
            x = match earlier {
                Some((source, perm)) if is_same(perm) => source,
                _ => self.emit(OpKind::Transpose, args![x = x, perm = swap])?,
            };
        }
        Ok(x)
    }

    /// Views `x` as `shape` and swaps the last two axes, the transpose that is most widely run.
    pub(super) fn swap(&mut self, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        let x = self.reshape(x, shape)?;
        self.permute(x, [0, 1, 3, 2])
    }

    /// Calls `apply` while two axes have changed places.
    pub(super) fn exchanged(
        &mut self,
        x: ValueId,
        [one, other]: [usize; 2],
        apply: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let mut perm = UNCHANGED;
        perm.swap(one, other);
        let x = self.permute(x, perm)?;
        let y = apply(self, x)?;
        self.permute(y, perm)
    }

    /// Calls `apply` with a tensor and an axis to work along that is not the batch, on which little has been tried.
    pub(super) fn off_batch(
        &mut self,
        x: ValueId,
        axis: usize,
        apply: impl FnOnce(&mut Self, ValueId, usize) -> Result<ValueId>,
    ) -> Result<ValueId> {
        match axis {
            0 => self.exchanged(x, [0, 1], |this, x| apply(this, x, 1)),
            _ => apply(self, x, axis),
        }
    }
}

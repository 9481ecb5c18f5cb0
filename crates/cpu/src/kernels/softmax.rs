//! Softmax along any axis.

use std::f32::consts::LOG2_E;

use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::softmax_axis;
use anekit_mil::{Result, shape};

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::gemm::{MOST_LANES, Machine, Vector, VectorLoop};
use crate::smooth::exp2;
use crate::threads::Disjoint;

pub fn softmax(machine: &Machine, call: &Call) -> Result<Buffer> {
    let x = call.tensor("x")?;
    let (before, along, after) = shape::around(x.shape(), softmax_axis(call)?);
    if after == 1 {
        return Ok(machine.fill(x.count(), along, &[], |start, rows| {
            x.read_f32(start, rows);
            machine.isa.run(Rows { rows, width: along });
        }));
    }
    let x = &x.to_f32();
    let mut result = machine.buffers.take(x.len());
    let shared = Disjoint::new(&mut result);
    let band = TASK_ELEMENTS.div_ceil(along).next_multiple_of(MOST_LANES);
    let bands = after.div_ceil(band);
    machine.threads.for_each(before * bands, |task| {
        let first = task % bands * band;
        let start = task / bands * along * after + first;
        machine.isa.run(Columns { x, result: shared, start, count: band.min(after - first), along, after });
    });
    Ok(result)
}

/// `e` to the power of each score's distance below `largest`. Results too small to matter are zero, since subnormal
/// products are slow.
///
/// # Safety
/// `V`'s instructions must be available.
#[inline(always)]
pub unsafe fn attention_weights<V: Vector>(scores: V, largest: V) -> V {
    // SAFETY: the caller's promise is the same.
    unsafe { weights::<V, 87>(scores, largest) }
}

#[inline(always)]
unsafe fn weights<V: Vector, const DEPTH: u32>(scores: V, largest: V) -> V {
    // SAFETY: the caller has the instructions.
    unsafe { exp2::<V, DEPTH>(scores.subtract(largest).multiply(V::splat(LOG2_E))) }
}

/// Replaces each score by `e` to the power of its distance below the largest. Gives that largest, and their sum.
///
/// # Safety
/// `V`'s instructions must be available.
#[inline(always)]
pub unsafe fn exponentiate<V: Vector>(scores: &mut [f32]) -> (f32, f32) {
    /// Adding up this many registers at a time keeps a vocabulary's sum accurate.
    const RUN: usize = 64;
    // SAFETY: the caller has the instructions, and no load or store goes past its part.
    unsafe {
        let mut largest = V::splat(f32::NEG_INFINITY);
        for part in scores.chunks(V::LANES) {
            // A NaN may be lost here, but it reaches the sum.
            largest = largest.at_least(load_or_hide(part));
        }
        let largest = largest.fold(|x, y| if x > y { x } else { y });
        let mut total = V::splat(0.0);
        for run in scores.chunks_mut(RUN * V::LANES) {
            let mut sum = V::splat(0.0);
            for part in run.chunks_mut(V::LANES) {
                let weights = weights::<V, 127>(load_or_hide(part), V::splat(largest));
                weights.store_some(part.as_mut_ptr(), part.len());
                sum = sum.add(weights);
            }
            total = total.add(sum);
        }
        (largest, total.fold(|x, y| x + y))
    }
}

/// At most a register of scores, with minus infinity in the lanes past them.
#[inline(always)]
unsafe fn load_or_hide<V: Vector>(scores: &[f32]) -> V {
    static HIDDEN: [[f32; MOST_LANES]; 2] = [[0.0; MOST_LANES], [f32::NEG_INFINITY; MOST_LANES]];
    // SAFETY: the caller has the instructions, and a whole register follows any place in the first half.
    unsafe {
        if scores.len() == V::LANES {
            return V::load_f32(scores.as_ptr());
        }
        let hidden = V::load_f32(HIDDEN.as_flattened()[MOST_LANES - scores.len()..].as_ptr());
        V::load_first(scores.as_ptr(), scores.len()).add(hidden)
    }
}

struct Rows<'a> {
    rows: &'a mut [f32],
    width: usize,
}

impl VectorLoop for Rows<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        for row in self.rows.chunks_mut(self.width) {
            // SAFETY: the caller has the instructions, and no load or store goes past its part.
            unsafe {
                let (_, sum) = exponentiate::<V>(row);
                let factor = V::splat(sum.recip());
                for part in row.chunks_mut(V::LANES) {
                    V::load_some(part.as_ptr(), part.len())
                        .multiply(factor)
                        .store_some(part.as_mut_ptr(), part.len());
                }
            }
        }
    }
}

/// `count` columns of `[along, after]`, from `start` on, which no other task has.
struct Columns<'a> {
    x: &'a [f32],
    result: Disjoint<'a, f32>,
    start: usize,
    count: usize,
    along: usize,
    after: usize,
}

impl VectorLoop for Columns<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let source = self.x.as_ptr();
        let target = self.result.as_ptr().cast_mut();
        for column in (0..self.count).step_by(V::LANES) {
            let lanes = V::LANES.min(self.count - column);
            let places = (0..self.along).map(|row| self.start + row * self.after + column);
            // SAFETY: the caller has the instructions, and the places lie in this task's columns.
            unsafe {
                let mut largest = V::splat(f32::NEG_INFINITY);
                for place in places.clone() {
                    largest = largest.at_least(V::load_some(source.add(place), lanes));
                }
                let mut sum = V::splat(0.0);
                for place in places.clone() {
                    let weights = weights::<V, 127>(V::load_some(source.add(place), lanes), largest);
                    weights.store_some(target.add(place), lanes);
                    sum = sum.add(weights);
                }
                let factor = V::splat(1.0).divide(sum);
                for place in places {
                    V::load_some(target.add(place), lanes)
                        .multiply(factor)
                        .store_some(target.add(place), lanes);
                }
            }
        }
    }
}

//! The one tile loop, written over a minimal vector type and sized for each instruction set.

use super::pack::CHUNK;
use super::{PANEL, Tile};

/// How far ahead of the loop the right operand is requested from memory, in bytes.
const PREFETCH_DISTANCE: usize = 4096;

/// A register of floats. Every method needs its instruction set, and `LANES` valid elements at a pointer.
pub trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load_f32(source: *const f32) -> Self;
    unsafe fn load_f16(source: *const u16) -> Self;
    unsafe fn load_bf16(source: *const u16) -> Self;
    unsafe fn store(self, target: *mut f32);
    /// `self + left * right`.
    unsafe fn add_product(self, left: Self, right: Self) -> Self;
    /// Never faults, whatever the address.
    unsafe fn prefetch(_address: *const u8) {}
}

/// A stored float type, widened as it is loaded.
pub trait Weight {
    unsafe fn load<V: Vector>(source: *const Self) -> V;
}

macro_rules! weight {
    ($ty:ty, $load:ident) => {
        impl Weight for $ty {
            #[inline(always)]
            unsafe fn load<V: Vector>(source: *const Self) -> V {
                // SAFETY: the caller's promise is the same.
                unsafe { V::$load(source.cast()) }
            }
        }
    };
}

weight!(f32, load_f32);
weight!(anekit_mil::f16, load_f16);
weight!(anekit_mil::bf16, load_bf16);

/// Multiplies a strip of `ROWS` rows by a panel, `WIDTH` registers of columns at a time.
///
/// # Safety
/// `V`'s instructions must be available, and both operands must hold `depth` packed steps.
#[inline(always)]
pub unsafe fn multiply<V: Vector, W: Weight, const ROWS: usize, const WIDTH: usize>(
    strip: *const f32,
    panel: *const W,
    depth: usize,
    tile: &mut Tile,
) {
    // SAFETY: all offsets stay below `depth` steps of the strip and the panel, and `ROWS` rows of the tile.
    unsafe {
        for column in (0..PANEL).step_by(WIDTH * V::LANES) {
            let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
            let mut right = panel.add(column);
            for chunk in (0..depth).step_by(CHUNK) {
                let left = strip.add(chunk * ROWS);
                for step in 0..CHUNK.min(depth - chunk) {
                    for line in (0..size_of::<[W; PANEL]>()).step_by(64) {
                        V::prefetch(right.cast::<u8>().wrapping_add(PREFETCH_DISTANCE + line));
                    }
                    let mut weights = [V::splat(0.0); WIDTH];
                    for (part, weight) in weights.iter_mut().enumerate() {
                        *weight = W::load(right.add(part * V::LANES));
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let factor = V::splat(*left.add(row * CHUNK + step));
                        for (sum, &weight) in sums.iter_mut().zip(&weights) {
                            *sum = sum.add_product(factor, weight);
                        }
                    }
                    right = right.wrapping_add(PANEL);
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (part, sum) in sums.iter().enumerate() {
                    sum.store(tile.0.as_mut_ptr().add(row * PANEL + column + part * V::LANES));
                }
            }
        }
    }
}

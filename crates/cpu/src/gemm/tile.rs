//! The one tile loop, written over a minimal vector type and sized for each instruction set.

use anekit_mil::{bf16, f16};

use super::pack::CHUNK;
use super::vector::{Palette, Vector};
use super::{Line, PANEL, Tile, Upcoming};

/// How far ahead of the loop the right operand is requested from memory, in bytes.
pub const PREFETCH_DISTANCE: usize = 4096;

/// A stored type, widened as it is loaded.
pub trait Weight {
    /// The bytes in one step of a panel.
    const STEP: usize;
    unsafe fn load<V: Vector>(step: *const u8, column: usize, palette: &Palette) -> V;
}

macro_rules! weight {
    ($ty:ty, $load:ident) => {
        impl Weight for $ty {
            const STEP: usize = size_of::<[Self; PANEL]>();

            #[inline(always)]
            unsafe fn load<V: Vector>(step: *const u8, column: usize, _: &Palette) -> V {
                // SAFETY: the caller's promise is the same.
                unsafe { V::$load(step.cast::<Self>().add(column).cast()) }
            }
        }
    };
}

weight!(f32, load_f32);
weight!(f16, load_f16);
weight!(bf16, load_bf16);
weight!(i8, load_i8);

/// A 4-bit index into a [`Palette`].
pub struct Nibble;

impl Weight for Nibble {
    const STEP: usize = PANEL / 2;

    #[inline(always)]
    unsafe fn load<V: Vector>(step: *const u8, column: usize, palette: &Palette) -> V {
        // SAFETY: the caller's promise is the same.
        unsafe { V::look_up(step, column, palette) }
    }
}

/// Multiplies a strip of `ROWS` rows by a panel, `WIDTH` registers of columns at a time.
///
/// # Safety
/// `V`'s instructions must be available, and both operands must hold `depth` packed steps.
#[inline(always)]
pub unsafe fn multiply<V: Vector, W: Weight, const ROWS: usize, const WIDTH: usize>(
    strip: *const f32,
    panel: *const u8,
    palette: &Palette,
    depth: usize,
    mut upcoming: Upcoming,
    tile: &mut Tile,
) {
    let line_bytes = W::STEP * WIDTH * V::LANES / PANEL;
    // SAFETY: all offsets stay below `depth` steps of the strip and the panel, and `ROWS` rows of the tile.
    unsafe {
        for pass in 0..PANEL / (WIDTH * V::LANES) {
            let column = pass * WIDTH * V::LANES;
            let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
            let mut right = panel;
            for chunk in (0..depth).step_by(CHUNK) {
                let left = strip.add(chunk * ROWS);
                for step in 0..CHUNK.min(depth - chunk) {
                    for line in (0..line_bytes).step_by(64) {
                        V::prefetch(right.wrapping_add(PREFETCH_DISTANCE + pass * line_bytes + line));
                    }
                    if ROWS > 2 {
                        // The rows of a chunk are read side by side, which hardware does not see coming.
                        V::prefetch(left.wrapping_add((2 * CHUNK + step) * ROWS).cast());
                    }
                    // A shorter tile has no load to spare.
                    if ROWS > 6 {
                        V::prefetch_far(upcoming.start);
                        upcoming.start = upcoming.start.wrapping_add(upcoming.stride);
                    }
                    let mut weights = [V::splat(0.0); WIDTH];
                    for (part, weight) in weights.iter_mut().enumerate() {
                        *weight = W::load(right, column + part * V::LANES, palette);
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let factor = V::splat(*left.add(row * CHUNK + step));
                        for (sum, &weight) in sums.iter_mut().zip(&weights) {
                            *sum = sum.add_product(factor, weight);
                        }
                    }
                    right = right.add(W::STEP);
                }
            }
            for (line, sums) in tile.0.iter_mut().zip(&sums) {
                for (part, sum) in sums.iter().enumerate() {
                    sum.store(line.as_mut_ptr().add(column + part * V::LANES));
                }
            }
        }
    }
}

/// Converts a panel to fp32.
///
/// # Safety
/// `V`'s instructions must be available, and the panel must hold as many steps as `target`.
#[inline(always)]
pub unsafe fn widen<V: Vector, W: Weight>(panel: *const u8, palette: &Palette, target: &mut [Line]) {
    for (step, line) in target.iter_mut().enumerate() {
        // SAFETY: the step is in the panel, and the columns are in the line.
        unsafe {
            let source = panel.add(step * W::STEP);
            V::prefetch(source.wrapping_add(PREFETCH_DISTANCE));
            let mut parts = [V::splat(0.0); PANEL / 4];
            for (part, weights) in parts[..PANEL / V::LANES].iter_mut().enumerate() {
                *weights = W::load(source, part * V::LANES, palette);
            }
            for (part, weights) in parts[..PANEL / V::LANES].iter().enumerate() {
                weights.store(line.as_mut_ptr().add(part * V::LANES));
            }
        }
    }
}

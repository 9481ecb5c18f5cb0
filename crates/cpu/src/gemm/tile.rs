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
    /// Whether [`load_for_tile`](Self::load_for_tile) gives two registers' even columns, and then their odd ones.
    const IS_DEALT: bool = false;

    unsafe fn load<V: Vector>(step: *const u8, column: usize, palette: &Palette) -> V;

    /// `high_bits` has the upper half of each lane set.
    #[inline(always)]
    unsafe fn load_for_tile<V: Vector>(
        step: *const u8,
        column: usize,
        palette: &Palette,
        _high_bits: V,
    ) -> V {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::load(step, column, palette) }
    }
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
weight!(i8, load_i8);

/// Each half of a word becomes a float by one shift or one mask. A shuffle would compete with the multiplications.
impl Weight for bf16 {
    const STEP: usize = size_of::<[Self; PANEL]>();
    const IS_DEALT: bool = true;

    #[inline(always)]
    unsafe fn load<V: Vector>(step: *const u8, column: usize, _: &Palette) -> V {
        // SAFETY: the caller's promise is the same.
        unsafe { V::load_bf16(step.cast::<u16>().add(column)) }
    }

    #[inline(always)]
    unsafe fn load_for_tile<V: Vector>(step: *const u8, column: usize, _: &Palette, high_bits: V) -> V {
        let first = column - column % (2 * V::LANES);
        // SAFETY: a panel is a whole number of pairs of registers.
        unsafe {
            let words = V::load_f32(step.cast::<u16>().add(first).cast());
            if column == first { words.low_halves() } else { words.and(high_bits) }
        }
    }
}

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

/// Calls `step` for each index below `count`, in a loop that keeps `sums` registers of sums.
///
/// With few registers a step is so short that counting it would take a tenth of the instructions, so four go together.
#[inline(always)]
pub fn for_steps<V: Vector>(count: usize, sums: usize, mut step: impl FnMut(usize)) {
    let groups = if V::REGISTERS <= 16 && sums >= 10 { count / 4 } else { 0 };
    for group in 0..groups {
        step(4 * group);
        step(4 * group + 1);
        step(4 * group + 2);
        step(4 * group + 3);
    }
    for index in 4 * groups..count {
        step(index);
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
    upcoming: Upcoming,
    tile: &mut Tile,
) {
    let Upcoming { start: mut far, stride: far_stride, is_alone } = upcoming;
    let passes = PANEL / (WIDTH * V::LANES);
    let line_bytes = W::STEP / passes;
    // With so few sums, each step would wait for the last. Memory would not, if the weights are narrow.
    let alternates = ROWS * WIDTH <= 2 && W::STEP <= PANEL;
    // Memory would rest during all passes but the first. So if no other tile gives it work, the passes take turns at
    // each chunk, and each requests its share of a later one.
    let takes_turns = passes > 1 && is_alone;
    let (turn, share, stride) = if takes_turns {
        (CHUNK, CHUNK * line_bytes, line_bytes)
    } else {
        (depth.max(1), line_bytes, W::STEP)
    };
    // One row against fp32 weights does little but read one stream.
    // On AVX2 the hardware follows that stream faster without our prefetches.
    let only_streams = V::REGISTERS <= 16 && ROWS == 1 && W::STEP == size_of::<Line>();
    // SAFETY: all offsets stay below `depth` steps of the strip and the panel, and `ROWS` rows of the tile.
    unsafe {
        // The compiler would turn a mask that it could see into a shuffle.
        let high_bits = V::splat(std::hint::black_box(f32::from_bits(0xffff_0000)));
        for first in (0..depth.max(1)).step_by(turn) {
            for pass in 0..passes {
                let column = pass * WIDTH * V::LANES;
                let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
                let mut resting = sums;
                if first > 0 {
                    load_sums(&mut sums, tile, column);
                }
                let mut right = panel.add(first * W::STEP);
                let mut ahead = right.wrapping_add(PREFETCH_DISTANCE + pass * share);
                for chunk in (first..depth.min(first + turn)).step_by(CHUNK) {
                    let left = strip.add(chunk * ROWS);
                    for_steps::<V>(
                        CHUNK.min(depth - chunk),
                        ROWS * WIDTH,
                        #[inline(always)]
                        |step| {
                            if !only_streams {
                                for line in (0..line_bytes).step_by(64) {
                                    V::prefetch(ahead.wrapping_add(line));
                                }
                            }
                            if ROWS > 2 && (V::REGISTERS > 16 || step.is_multiple_of(2)) {
                                // The rows of a chunk are read side by side, which hardware does not see coming.
                                V::prefetch(left.wrapping_add((2 * CHUNK + step) * ROWS).cast());
                            }
                            if ROWS >= Upcoming::LEAST_ROWS {
                                V::prefetch_far(far);
                                far = far.wrapping_add(far_stride);
                            }
                            let mut weights = [V::splat(0.0); WIDTH];
                            for (part, weight) in weights.iter_mut().enumerate() {
                                *weight =
                                    W::load_for_tile(right, column + part * V::LANES, palette, high_bits);
                            }
                            for (row, sums) in sums.iter_mut().enumerate() {
                                let factor = V::splat(*left.add(row * CHUNK + step));
                                for (sum, &weight) in sums.iter_mut().zip(&weights) {
                                    *sum = sum.add_product(factor, weight);
                                }
                            }
                            if alternates {
                                std::mem::swap(&mut sums, &mut resting);
                            }
                            right = right.add(W::STEP);
                            ahead = ahead.wrapping_add(stride);
                        },
                    );
                }
                if alternates {
                    for (sum, &other) in sums.as_flattened_mut().iter_mut().zip(resting.as_flattened()) {
                        *sum = sum.add_product(other, V::splat(1.0));
                    }
                }
                store_sums(&sums, tile, column);
            }
        }
    }
    if W::IS_DEALT {
        for line in &mut tile.0[..ROWS] {
            interleave::<V>(line);
        }
    }
}

/// # Safety
/// `V`'s instructions must be available, and the registers from `column` on must lie within a line.
#[inline(always)]
unsafe fn load_sums<V: Vector, const WIDTH: usize>(sums: &mut [[V; WIDTH]], tile: &Tile, column: usize) {
    for (line, sums) in tile.0.iter().zip(sums) {
        for (part, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise is the same.
            *sum = unsafe { V::load_f32(line.as_ptr().add(column + part * V::LANES)) };
        }
    }
}

/// # Safety
/// As for [`load_sums`].
#[inline(always)]
unsafe fn store_sums<V: Vector, const WIDTH: usize>(sums: &[[V; WIDTH]], tile: &mut Tile, column: usize) {
    for (line, sums) in tile.0.iter_mut().zip(sums) {
        for (part, sum) in sums.iter().enumerate() {
            // SAFETY: the caller's promise is the same.
            unsafe { sum.store(line.as_mut_ptr().add(column + part * V::LANES)) };
        }
    }
}

/// Puts [dealt](Weight::IS_DEALT) columns back in order.
#[inline(always)]
fn interleave<V: Vector>(line: &mut Line) {
    let dealt = *line;
    for (column, sum) in line.iter_mut().enumerate() {
        let within = column % (2 * V::LANES);
        *sum = dealt[column - within + within % 2 * V::LANES + within / 2];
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

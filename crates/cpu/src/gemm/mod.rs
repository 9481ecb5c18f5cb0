//! Matrix products with fp32 sums, over right operands in fp32, fp16, bf16, int8 or 4-bit codes.
//!
//! The right operand is packed into panels of [`PANEL`] columns, `[panel][depth][PANEL]`, the same for
//! every instruction set. The left one is packed into strips of as many rows as fit the registers.
//! A strip times a panel is a tile, which stays in registers for the whole depth.

#[cfg(target_arch = "x86_64")]
mod fixed;
mod isa;
mod pack;
mod product;
mod sink;
mod tile;
mod transpose;
mod transposed;
mod unpacked;
mod vector;

use anekit_mil::DType;
pub use isa::{Integers, Isa};
pub use pack::{CHUNK, Strip, StripWriter, pack_panel, packed_length};
pub use product::{MatrixView, STRIP_BYTES_PER_TASK, Sweep};
pub use sink::Sink;
pub use tile::{PREFETCH_DISTANCE, for_steps};
pub use transpose::transpose;
pub use unpacked::Unpacked;
pub use vector::{MOST_LANES, Palette, Vector, VectorLoop};

use crate::buffers::Buffers;
use crate::threads::Threads;

pub const PANEL: usize = 32;
/// The most rows in a strip, on any instruction set.
pub const MAX_ROWS: usize = 12;

/// A row of a tile, or a step of an fp32 panel.
pub type Line = [f32; PANEL];

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Tile(pub [Line; MAX_ROWS]);

// SAFETY: a tile is floats alone, and its size is a multiple of its alignment.
unsafe impl bytemuck::Zeroable for Tile {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Tile {}

impl Tile {
    pub fn new() -> Self {
        Self([[0.0; PANEL]; MAX_ROWS])
    }
}

/// Packed columns, or some depth steps of one panel.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
    pub palette: &'a Palette,
}

impl<'a> Panels<'a> {
    pub fn of_floats(floats: &'a [f32]) -> Self {
        Self { dtype: DType::Fp32, bytes: bytemuck::cast_slice(floats), palette: &Palette::UNUSED }
    }

    /// Some steps, counted through all the panels.
    pub fn steps(self, first: usize, count: usize) -> Self {
        let step = self.dtype.bytes(PANEL);
        Self { bytes: &self.bytes[first * step..][..count * step], ..self }
    }

    /// One of `shares` equal parts of what lies `steps` further on, and will be used next.
    pub fn upcoming(self, steps: usize, share: usize, shares: usize) -> Upcoming {
        let start = self.bytes.as_ptr();
        let step = self.dtype.bytes(PANEL);
        match shares {
            1 => Upcoming { is_alone: true, ..Upcoming::NONE },
            _ => Upcoming {
                start: start.wrapping_add(steps * step + self.bytes.len() * share / shares),
                stride: step.div_ceil(shares),
                is_alone: false,
            },
        }
    }
}

/// Memory to request while a tile is computed, `stride` bytes a step. It is never read, so it may lie anywhere.
///
/// Without this, a panel's first tile waits for memory, which then rests during all the others.
#[derive(Clone, Copy)]
pub struct Upcoming {
    start: *const u8,
    stride: usize,
    /// No other tile meets this panel, so it comes from memory as it is used.
    is_alone: bool,
}

impl Upcoming {
    /// A shorter tile has no load to spare, and requests nothing.
    pub const LEAST_ROWS: usize = 7;
    pub const NONE: Self =
        Self { start: std::ptr::from_ref(&Palette::UNUSED).cast(), stride: 0, is_alone: false };

    fn new(start: *const f32, stride: usize) -> Self {
        Self { start: start.cast(), stride, is_alone: false }
    }
}

/// What kernels work with.
#[derive(Clone)]
pub struct Machine {
    pub isa: Isa,
    pub threads: Threads,
    pub buffers: Buffers,
}

//! Matrix products with fp32 sums over fp32, fp16 or bf16 right operands.
//!
//! The right operand is packed into panels of [`PANEL`] columns, `[panel][depth][PANEL]`, the same for
//! every instruction set. The left one is packed into strips of as many rows as fit the registers.
//! A strip times a panel is a tile, which stays in registers for the whole depth.

mod isa;
mod pack;
mod tile;
mod transpose;

use anekit_mil::DType;
pub use isa::Isa;
pub use pack::{Strip, pack_panel, packed_length};

use transpose::transpose;

use crate::buffers::{Buffer, Buffers};
use crate::threads::{Disjoint, Threads};

pub const PANEL: usize = 32;
/// The most rows in a strip, on any instruction set.
pub const MAX_ROWS: usize = 12;
/// A task's strips should stay in the second-level cache while it goes through the panels.
const STRIP_BYTES_PER_TASK: usize = 600 << 10;

#[repr(align(64))]
pub struct Tile(pub [f32; MAX_ROWS * PANEL]);

impl Tile {
    pub fn new() -> Self {
        Self([0.0; MAX_ROWS * PANEL])
    }
}

/// Packed columns, or some depth steps of one panel.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
}

impl<'a> Panels<'a> {
    pub fn of_floats(floats: &'a [f32]) -> Self {
        Self { dtype: DType::Fp32, bytes: bytemuck::cast_slice(floats) }
    }

    fn panel(self, index: usize, depth: usize) -> Self {
        let size = self.dtype.bytes(depth * PANEL);
        Self { bytes: &self.bytes[index * size..][..size], ..self }
    }
}

/// The place of a tile's used part in the result.
#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    pub column: usize,
    pub rows: usize,
    pub columns: usize,
}

/// What kernels work with.
#[derive(Clone)]
pub struct Machine {
    pub isa: Isa,
    pub threads: Threads,
    pub buffers: Buffers,
}

/// The rows of its source that one task packs or transposes, reading them from start to end.
const BAND: usize = 32;

impl Machine {
    /// Packs a run-time right operand: `[columns, depth]` if `depth_last`, else `[depth, columns]`.
    pub fn pack(&self, matrix: &[f32], depth: usize, depth_last: bool) -> Buffer {
        let columns = matrix.len() / depth;
        let mut packed = self.buffers.take(packed_length(depth, columns));
        packed[columns / PANEL * PANEL * depth..].fill(0.0);
        if depth_last {
            self.threads.for_chunks(&mut packed, depth * PANEL, |start, panel| {
                transpose(&matrix[start..], depth, [PANEL.min(columns - start / depth), depth], panel, PANEL);
            });
            return packed;
        }
        let shared = Disjoint::new(&mut packed);
        self.threads.for_each(depth.div_ceil(BAND), |band| {
            for step in band * BAND..depth.min((band + 1) * BAND) {
                let (whole, rest) = matrix[step * columns..][..columns].as_chunks::<PANEL>();
                // SAFETY: each task has its own steps of every panel.
                let part = |panel: usize, length| unsafe {
                    shared.part((panel * depth + step) * PANEL..(panel * depth + step) * PANEL + length)
                };
                whole
                    .iter()
                    .enumerate()
                    .for_each(|(panel, floats)| part(panel, PANEL).copy_from_slice(floats));
                if !rest.is_empty() {
                    part(whole.len(), rest.len()).copy_from_slice(rest);
                }
            }
        });
        packed
    }

    /// Transposes each `[rows, columns]` matrix of a stack.
    pub fn transposed(&self, matrices: &[f32], [rows, columns]: [usize; 2]) -> Buffer {
        let (mut result, size, bands) =
            (self.buffers.take(matrices.len()), rows * columns, columns.div_ceil(BAND));
        let shared = Disjoint::new(&mut result);
        self.threads.for_each(matrices.len() / size * bands, |task| {
            let (matrix, first) = (task / bands * size, task % bands * BAND);
            let width = BAND.min(columns - first);
            // SAFETY: each task has its own rows of the result.
            let target = unsafe { shared.part(matrix + first * rows..matrix + (first + width) * rows) };
            for top in (0..rows).step_by(BAND) {
                transpose(
                    &matrices[matrix + top * columns + first..],
                    columns,
                    [BAND.min(rows - top), width],
                    &mut target[top..],
                    rows,
                );
            }
        });
        result
    }

    /// Writes `left`, `[rows, depth]`, times `right` to `result`, `[rows, columns]`. `finish` may change
    /// each tile before it is stored.
    pub fn multiply(
        &self,
        left: &[f32],
        right: Panels,
        [rows, depth, columns]: [usize; 3],
        result: &mut [f32],
        finish: impl Fn(Place, &mut [f32]) + Sync,
    ) {
        let height = self.isa.rows().min(rows);
        let (strips, strip_length) = (rows.div_ceil(height), Strip::length(height, depth));
        let rows_of = |strip: usize| height.min(rows - strip * height);
        let mut packed = self.buffers.take(strips * strip_length);
        self.threads.for_chunks(&mut packed, strip_length, |start, packed| {
            let strip = start / strip_length;
            Strip::pack(packed, rows_of(strip), depth, |row| {
                &left[(strip * height + row) * depth..][..depth]
            });
        });
        let panels = columns.div_ceil(PANEL);
        let for_cache = (4 * packed.len()).div_ceil(STRIP_BYTES_PER_TASK);
        let blocks = for_cache.max((4 * self.threads.count()).div_ceil(panels)).min(strips);
        let result = Disjoint::new(result);
        self.threads.for_each(blocks * panels, |task| {
            let (block, panel) = (task / panels, task % panels);
            let mut tile = Tile::new();
            for strip in strips * block / blocks..strips * (block + 1) / blocks {
                let column = panel * PANEL;
                let place = Place {
                    row: strip * height,
                    column,
                    rows: rows_of(strip),
                    columns: PANEL.min(columns - column),
                };
                let left = Strip::new(&packed[strip * strip_length..], place.rows, depth);
                self.isa.tile(left, right.panel(panel, depth), &mut tile);
                finish(place, &mut tile.0[..place.rows * PANEL]);
                for (row, sums) in (place.row..).zip(&tile.0.as_chunks::<PANEL>().0[..place.rows]) {
                    let start = row * columns + column;
                    // SAFETY: each task has its own rows and columns of the result.
                    copy_columns(sums, unsafe { result.part(start..start + place.columns) });
                }
            }
        });
    }
}

/// Copies a tile's row, with a length that the compiler knows in the usual case.
#[inline(always)]
pub fn copy_columns(sums: &[f32; PANEL], target: &mut [f32]) {
    match <&mut [f32; PANEL]>::try_from(&mut *target) {
        Ok(target) => *target = *sums,
        Err(_) => target.copy_from_slice(&sums[..target.len()]),
    }
}

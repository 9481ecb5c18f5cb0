//! Products with weights that are quantised in blocks, which are read from where they lie and never packed.
//!
//! The left operand is rounded to 8 bits, so the sum within a block is one of integers. A row or two meet each weight
//! as it comes from memory. For more, a little of a panel is unpacked into the nearest cache, and all rows pass over it.

mod forms;
mod kernel;
mod lanes;
mod loops;
mod rounding;

#[cfg(target_arch = "aarch64")]
pub use lanes::sdot;

use std::ops::Range;

use anekit_mil::{BlockForm, Tensor};
use kernel::{Columns, Kernel};
use loops::Unpacked;
use rounding::Rounded;

use crate::gemm::{MAX_ROWS, Machine, PANEL, STRIP_BYTES_PER_TASK, Sink, Sweep, Tile};

/// The loops take this many weights of a column at a time: one large block, or eight small ones.
const SPAN: usize = 256;
/// The runs of 16 weights in a span.
const RUNS: usize = SPAN / 16;
/// So many unpacked spans stay in the first-level cache.
const SPANS_UNPACKED: usize = 2;
/// The most rows for which unpacking does not pay.
const DIRECT_ROWS: usize = 2;
const ROUNDED_FLOATS: usize = size_of::<Rounded>() / size_of::<f32>();

/// A matrix of `[columns, depth]`.
struct Blocks<'a> {
    bytes: &'a [u8],
    column_bytes: usize,
    span_bytes: usize,
    /// A column's last span may reach into the next column, whose weights then meet zeros. The columns from this one
    /// on would reach past the end, ...
    first_padded: usize,
    /// ... so they are read from this copy.
    padded: Vec<u8>,
}

impl<'a> Blocks<'a> {
    fn new(form: BlockForm, weight: &'a Tensor) -> Self {
        let depth = weight.ty().width();
        let bytes = &**weight.bytes();
        let column_bytes = weight.dtype().bytes(depth);
        let span_bytes = forms::span_bytes(form);
        let excess = depth.div_ceil(SPAN) * span_bytes - column_bytes;
        let first_padded = weight.shape()[0].saturating_sub(excess.div_ceil(column_bytes));
        let mut padded = bytes[first_padded * column_bytes..].to_vec();
        padded.resize(padded.len() + excess, 0);
        Self { bytes, column_bytes, span_bytes, first_padded, padded }
    }

    /// Where each of `columns` has a span. The last one fills the rest of the panel.
    fn at(&self, columns: &Range<usize>, span: usize) -> Columns {
        std::array::from_fn(|index| {
            let column = (columns.start + index).min(columns.end - 1);
            let (bytes, column) = match column.checked_sub(self.first_padded) {
                Some(column) => (&self.padded[..], column),
                None => (self.bytes, column),
            };
            bytes[column * self.column_bytes + span * self.span_bytes..].as_ptr()
        })
    }
}

struct Product<'a> {
    machine: &'a Machine,
    kernel: Kernel,
    runs_per_scale: usize,
    left: &'a [f32],
    right: Blocks<'a>,
    depth: usize,
    sink: &'a Sink<'a>,
}

/// Multiplies the rows of `left` by the transpose of `weight`, which is stored in `form`, into all of `sink`.
pub fn multiply(machine: &Machine, left: &[f32], form: BlockForm, weight: &Tensor, sink: &Sink) {
    let depth = weight.ty().width();
    let product = Product {
        machine,
        kernel: Kernel::new(machine.isa, form),
        runs_per_scale: forms::runs_per_scale(form),
        left,
        right: Blocks::new(form, weight),
        depth,
        sink,
    };
    let rows = left.len() / depth;
    if rows <= DIRECT_ROWS {
        return product.direct(rows);
    }
    // The depth is cut so that all the rows fit one task, since each task unpacks its panel anew.
    let spans = depth.div_ceil(SPAN);
    let fitting = (STRIP_BYTES_PER_TASK / (rows * size_of::<Rounded>())).max(SPANS_UNPACKED);
    let slice = fitting / SPANS_UNPACKED * SPANS_UNPACKED;
    for first in (0..spans).step_by(slice) {
        product.tiled(rows, first..spans.min(first + slice));
    }
}

impl Product<'_> {
    fn columns(&self, panel: usize) -> Range<usize> {
        panel * PANEL..self.sink.width().min((panel + 1) * PANEL)
    }

    /// Fills `target` as `[span][row]`.
    fn round(&self, rows: Range<usize>, spans: Range<usize>, target: &mut [Rounded]) {
        for (span, target) in spans.zip(target.chunks_mut(rows.len())) {
            for (row, target) in rows.clone().zip(target) {
                let floats = &self.left[row * self.depth..][span * SPAN..self.depth.min((span + 1) * SPAN)];
                // SAFETY: the kernel is one for this processor.
                unsafe { (self.kernel.round)(target, floats, self.runs_per_scale) };
            }
        }
    }

    fn direct(&self, rows: usize) {
        let spans = self.depth.div_ceil(SPAN);
        let mut room = self.machine.buffers.take(rows * spans * ROUNDED_FLOATS);
        let rounded: &mut [Rounded] = bytemuck::cast_slice_mut(&mut room);
        for (row, target) in rounded.chunks_mut(spans).enumerate() {
            self.round(row..row + 1, 0..spans, target);
        }
        self.machine.threads.for_each(self.sink.width().div_ceil(PANEL), |panel| {
            let columns = self.columns(panel);
            let starts = self.right.at(&columns, 0);
            let mut tile = Tile::new();
            // SAFETY: the kernel is one for this processor, each column has whole spans, and each task its own columns.
            unsafe {
                for (row, line) in rounded.chunks(spans).zip(&mut tile.0) {
                    (self.kernel.dots)(row, &starts[..columns.len()], line);
                }
                self.sink.store(&mut tile, &places(0)[..rows], columns);
            }
        });
    }

    /// Adds the part of the product that some spans give.
    fn tiled(&self, rows: usize, spans: Range<usize>) {
        let height = rows.div_ceil(rows.div_ceil(self.kernel.rows));
        let rows_of = |strip: usize| strip * height..rows.min((strip + 1) * height);
        let sweep = Sweep {
            strips: rows.div_ceil(height),
            strip_length: height * spans.len() * ROUNDED_FLOATS,
            panels: self.sink.width().div_ceil(PANEL),
            right_bytes: self.right.bytes.len(),
        };
        let pack = |strip: usize, packed: &mut [f32]| {
            self.round(rows_of(strip), spans.clone(), bytemuck::cast_slice_mut(packed));
        };
        let sink = self.sink.for_slice(spans.start == 0, spans.end * SPAN >= self.depth);
        self.machine.sweep(sweep, &pack, &|panel, strips, packed| {
            let columns = self.columns(panel);
            let mut room = self.machine.buffers.take(spans.len() * size_of::<Unpacked>() / size_of::<f32>());
            let unpacked: &mut [Unpacked] = bytemuck::cast_slice_mut(&mut room);
            for (span, target) in spans.clone().zip(&mut *unpacked) {
                // SAFETY: the kernel is one for this processor, and each column has whole spans.
                unsafe {
                    (self.kernel.unpack)(
                        &self.right.at(&columns, span),
                        PANEL * self.right.column_bytes,
                        target,
                    )
                };
            }
            let mut tile = Tile::new();
            for (rows, packed) in strips.map(rows_of).zip(packed.chunks(sweep.strip_length)) {
                sink.prefetch(rows.clone(), columns.start);
                // SAFETY: the kernel is one for this processor, and a sweep visits each strip of each panel once.
                unsafe {
                    (self.kernel.tile)(rows.len(), bytemuck::cast_slice(packed), unpacked, &mut tile.0);
                    sink.store(&mut tile, &places(rows.start)[..rows.len()], columns.clone());
                }
            }
        });
    }
}

/// The rows of the result that a tile's lines are.
fn places(first: usize) -> [usize; MAX_ROWS] {
    std::array::from_fn(|line| first + line)
}

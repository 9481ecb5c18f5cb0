//! A surface that holds one view of a value, and the host's copies into and out of it.
//!
//! Views that span the context remember what they hold and are only changed where they differ, so the
//! bytes moved for a token do not depend on the context.

use std::ops::Range;

use anekit_compiler::plan::{Binding, View};
use anekit_mil::device::{Layout, Surface};
use anekit_mil::ops::transformer::{cache_slots, causal_keys, visible};
use anekit_mil::{Context, Result, Tensor, f16, invalid, message};

use crate::convert_faithfully;
use crate::names::DEVICE_CPU;

/// What a mask adds to a score that must not count.
const HIDDEN: f16 = f16::MIN;

pub struct Slot<S> {
    pub surface: S,
    pub layout: Layout,
    pub binding: Binding,
    /// For a placement or a mask, the columns that are set in each row.
    marked: Vec<Range<usize>>,
    /// For a mask that is made from `visible`, the words that it shows.
    shown: Vec<i32>,
    /// The tensor last given to [`Slot::keep`].
    kept: Option<Tensor>,
}

impl<S: Surface> Slot<S> {
    pub fn new(surface: S, layout: Layout, binding: Binding) -> Result<Self> {
        let mut marked = Vec::new();
        if let View::Placement | View::Mask { .. } = binding.view {
            marked = vec![0..0; layout.rows()];
        }
        let mut shown = Vec::new();
        if binding.view == View::Visible {
            shown = vec![0; layout.rows() * layout.width().div_ceil(visible::WORD)];
        }
        if let View::Mask { .. } | View::Visible = binding.view {
            surface.write(|bytes| {
                (0..layout.rows()).for_each(|row| fill(&layout, bytes, row, 0..layout.width(), HIDDEN))
            })?;
        }
        Ok(Self { surface, layout, binding, marked, shown, kept: None })
    }

    /// Writes the view of `value` unless it is there already, as an adapter's matrices are from token to token.
    pub fn keep(&mut self, value: Tensor) -> Result<()> {
        if self.kept.take().is_none_or(|kept| kept.identity() != value.identity()) {
            self.write(&value)?;
        }
        self.kept = Some(value);
        Ok(())
    }

    /// Writes the view of `value`.
    pub fn write(&mut self, value: &Tensor) -> Result<()> {
        let data = match self.binding.view {
            View::Placement => {
                return self
                    .mark(value, [f16::ZERO, f16::ONE], |slot| slot.map_or(0..0, |slot| slot..slot + 1));
            }
            // A padding row sees one slot, so that its softmax stays finite.
            View::Mask { window } => {
                return self.mark(value, [HIDDEN, f16::ZERO], |slot| causal_keys(slot.unwrap_or(0), window));
            }
            View::Visible => return self.show(value),
            View::Channels { rows, first_channel } => value
                .reshape([rows, value.count() / rows])
                .narrow(1, first_channel, self.layout.rows())
                .transpose(),
            // A mask holds the most negative number of its own type, which fp16 need only match in effect.
            View::Saturated => {
                let floor = f16::MIN.to_f32();
                Tensor::new(
                    value.shape(),
                    value.to_f32().iter().map(|&x| if x < floor { floor } else { x }).collect(),
                )
            }
            _ => value.clone(),
        };
        let data = convert_faithfully(&data, self.layout.dtype).at(|| {
            message!(
                "`{}` cannot enter the engine; scale it down or use {DEVICE_CPU}",
                self.binding.value.name
            )
        })?;
        self.surface.write(|bytes| self.layout.write(&data, bytes))
    }

    fn mark(
        &mut self,
        positions: &Tensor,
        [unset, set]: [f16; 2],
        columns: impl Fn(Option<usize>) -> Range<usize>,
    ) -> Result<()> {
        let slots = cache_slots(positions, self.layout.width())?;
        self.surface.write(|bytes| {
            for (row, old) in self.marked.iter_mut().enumerate() {
                let new = columns(slots.get(row).copied().flatten());
                for (from, without, number) in [(&*old, &new, unset), (&new, &*old, set)] {
                    fill(&self.layout, bytes, row, from.start..from.end.min(without.start), number);
                    fill(&self.layout, bytes, row, from.start.max(without.end)..from.end, number);
                }
                *old = new;
            }
        })
    }

    fn show(&mut self, value: &Tensor) -> Result<()> {
        let words: &[i32] = value.as_slice().ok_or_else(|| invalid!("`visible` must be int32"))?;
        let queries: Vec<_> = words.chunks(value.ty().width()).collect();
        let width = self.layout.width();
        self.surface.write(|bytes| {
            for (row, shown) in self.shown.chunks_mut(width.div_ceil(visible::WORD)).enumerate() {
                // A lane of padding sees what the last query does.
                let wanted = queries[row.min(queries.len() - 1)];
                let (columns, _) = bytes[self.layout.row_start(row)..].as_chunks_mut::<2>();
                let words = shown.iter_mut().zip(wanted).zip(columns[..width].chunks_mut(visible::WORD));
                for ((old, &new), columns) in words.filter(|((old, new), _)| **old != **new) {
                    for (bit, column) in columns.iter_mut().enumerate() {
                        *column = if visible::shows(&[new], bit) { f16::ZERO } else { HIDDEN }.to_le_bytes();
                    }
                    *old = new;
                }
            }
        })
    }

    /// Reads the view back: a whole value, or `[rows, channels]` of one.
    pub fn read(&self) -> Result<Tensor> {
        self.surface.read(|bytes| match self.binding.view {
            View::Channels { rows, .. } => self.layout.read(bytes, rows).transpose(),
            _ => self.layout.read(bytes, self.layout.width()),
        })
    }

    /// Some lanes, as `[channels, count]`.
    pub fn read_lanes(&self, first: usize, count: usize) -> Result<Tensor> {
        self.surface.read(|bytes| self.layout.read(&bytes[self.layout.dtype.bytes(first)..], count))
    }
}

fn fill(layout: &Layout, bytes: &mut [u8], row: usize, columns: Range<usize>, number: f16) {
    if !columns.is_empty() {
        bytes[layout.row_start(row)..].as_chunks_mut::<2>().0[columns].fill(number.to_le_bytes());
    }
}

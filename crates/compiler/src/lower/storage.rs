//! The ways in which a portable value lies on the engine, and conversions between them.
//!
//! The host lays out a port as it copies, so an input arrives in whichever storage is first asked for.

use anekit_mil::{DType, Result, Tensor, TensorType, ValueId};

use super::Lowerer;
use super::layout::{Folded, Layout, engine_shape, factors, fits, inverse, permuted};
use crate::plan::View;
use crate::rules::MAX_EXTENT;

/// Booleans and bytes are held as fp16 numbers, in the same ways.
#[derive(Clone)]
pub enum Storage {
    /// The elements in their own order, in any shape of rank 4.
    Plain(ValueId),
    /// The value as a matrix of `rows` rows, transposed into `[1, channels, 1, lanes]`, in one or more
    /// tiles of channels. The lanes past `rows` hold numbers that mean nothing.
    Channels { rows: usize, tiles: Vec<ValueId> },
    /// The elements in some other order, in any shape of rank 4.
    Permuted(ValueId, Layout),
}

impl Storage {
    pub fn channels(rows: usize, tile: ValueId) -> Self {
        Self::Channels { rows, tiles: vec![tile] }
    }

    /// The engine's tensors that hold the value.
    pub fn tensors(&self) -> &[ValueId] {
        match self {
            Self::Plain(x) | Self::Permuted(x, _) => std::slice::from_ref(x),
            Self::Channels { tiles, .. } => tiles,
        }
    }

    /// The storage of the result when each element is treated alone.
    pub fn map(self, mut apply: impl FnMut(ValueId) -> Result<ValueId>) -> Result<Self> {
        Ok(match self {
            Self::Plain(x) => Self::Plain(apply(x)?),
            Self::Permuted(x, layout) => Self::Permuted(apply(x)?, layout),
            Self::Channels { rows, tiles } => {
                Self::Channels { rows, tiles: tiles.into_iter().map(apply).collect::<Result<_>>()? }
            }
        })
    }
}

/// The ways in which a value is stored so far; the first is the one that it was made in.
pub type Copies = Vec<Storage>;

impl Lowerer<'_, '_> {
    pub(super) fn lanes(&self, rows: usize) -> usize {
        rows.next_multiple_of(self.lane_multiple)
    }

    /// The rows of the channel-first storage in which a value was made or is best brought in, if any.
    pub(super) fn natural_rows(&mut self, value: ValueId) -> Result<Option<usize>> {
        Ok(match self.known_copies(value)?.first() {
            Some(Storage::Channels { rows, .. }) => Some(*rows),
            Some(_) => None,
            None => self.analysis.prefers_channels(value).then(|| self.source().ty(value).rows()),
        })
    }

    pub(super) fn any_storage(&mut self, value: ValueId) -> Result<Storage> {
        match (self.known_copies(value)?.first(), self.natural_rows(value)?) {
            (Some(storage), _) => Ok(storage.clone()),
            (None, Some(rows)) => Ok(Storage::channels(rows, self.channels(value, rows)?)),
            (None, None) => {
                Ok(Storage::Plain(self.plain_as(value, engine_shape(&self.source().ty(value).shape))?))
            }
        }
    }

    /// The order in which a value was made or is best brought in.
    pub(super) fn layout(&mut self, value: ValueId) -> Result<Layout> {
        let count = self.source().ty(value).count();
        Ok(match (self.known_copies(value)?.first(), self.natural_rows(value)?) {
            (Some(Storage::Permuted(_, layout)), _) => layout.clone(),
            (_, Some(rows)) => Layout::channels(rows, count / rows),
            _ => Layout::plain(count),
        })
    }

    /// The value in its [own layout](Self::layout), in one tensor without padding.
    pub(super) fn stored(&mut self, value: ValueId) -> Result<ValueId> {
        match self.any_storage(value)? {
            Storage::Plain(x) | Storage::Permuted(x, _) => Ok(x),
            Storage::Channels { rows, tiles } => {
                let x = self.join(&tiles, 1)?;
                self.narrow(x, 3, 0, rows)
            }
        }
    }

    /// The storage of a tensor that holds a value in `layout`.
    pub(super) fn storage(&mut self, x: ValueId, layout: Layout) -> Result<Storage> {
        let count = self.builder.ty(x).count();
        Ok(match layout.rows() {
            _ if layout.is_plain() => Storage::Plain(x),
            Some(rows) if self.lanes(rows) == rows && fits([1, count / rows, 1, rows]) => {
                Storage::channels(rows, self.reshape(x, [1, count / rows, 1, rows])?)
            }
            _ => Storage::Permuted(x, layout),
        })
    }

    /// The value's elements, in their own order, in the given shape.
    pub(super) fn plain_as(&mut self, value: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        self.arranged(value, &Layout::plain(shape.iter().product()), shape)
    }

    /// The value's elements in `layout`, in the given shape.
    pub(super) fn arranged(&mut self, value: ValueId, layout: &Layout, shape: [usize; 4]) -> Result<ValueId> {
        let (extents, order) = layout.as_transpose();
        if self.analysis.is_baked(value) {
            return self.once(format!("{value:?} {layout:?} {shape:?}"), &[], |this| {
                let halves = this.analysis.halves(value)?;
                let stored = if layout.is_plain() { halves } else { halves.reshape(extents).permute(&order) };
                Ok(this.builder.tensor(stored.reshape(shape)))
            });
        }
        if self.known_copies(value)?.is_empty() {
            let count = self.source().ty(value).count();
            match layout.rows().filter(|&rows| fits([1, count / rows, 1, self.lanes(rows)])) {
                Some(rows) if !self.analysis.is_mask(value) => _ = self.channels(value, rows)?,
                _ => {
                    let view = if self.analysis.is_mask(value) { View::Saturated } else { View::Plain };
                    let shape = if layout.is_plain() { shape } else { engine_shape(&extents) };
                    let port = self.input(value, view, shape)?;
                    self.copies.insert(value, vec![Storage::Plain(port)]);
                }
            }
        }
        let x = self.stored(value)?;
        let present = self.layout(value)?;
        let x = self.rearrange(x, &present, layout)?;
        self.reshape(x, shape)
    }

    /// Moves a tensor's elements from one layout to another.
    pub(super) fn rearrange(&mut self, x: ValueId, from: &Layout, to: &Layout) -> Result<ValueId> {
        let (extents, order) = to.as_transpose();
        match from.transposed(&extents, &order) {
            Some(relative) => self.straighten(x, &relative),
            None => {
                let plain = self.straighten(x, from)?;
                self.rearrange(plain, &Layout::plain(extents.iter().product()), to)
            }
        }
    }

    /// Puts the elements of a tensor in `layout` into the value's own order.
    fn straighten(&mut self, x: ValueId, layout: &Layout) -> Result<ValueId> {
        if layout.is_plain() {
            return Ok(x);
        }
        let (extents, order) = layout.as_transpose();
        let pieces = |&extent: &usize| factors(extent).map_or(vec![extent], Vec::from);
        let mut extents: Vec<_> = extents.iter().flat_map(pieces).collect();
        let mut order = layout.order(&extents).unwrap_or(order);
        if extents.len() <= 4 {
            let added = 4 - extents.len();
            extents.splice(..0, vec![1; added]);
            order = (0..added).chain(order.iter().map(|axis| axis + added)).collect();
            let x = self.reshape(x, permuted(&extents, &order).try_into().expect("it has four axes"))?;
            return self.permute(x, inverse(&order).try_into().expect("it has four axes"));
        }
        // Four axes suffice to move one digit past its neighbours. With the last one in place, the rest is smaller.
        self.repaired("R-RANK", "it is done in steps of four axes");
        let settled = (0..order.len()).rev().take_while(|&place| order[place] == place).count();
        let target = order.len() - settled - 1;
        let place = inverse(&order)[target];
        let size = |places: &[usize]| permuted(&extents, places).iter().product::<usize>();
        let groups =
            [&order[..place], &order[place..=place], &order[place + 1..=target], &order[target + 1..]]
                .map(size);
        let x = self.exchange(x, groups)?;
        order[place..=target].rotate_left(1);
        self.straighten(x, &Layout::ordered(&extents, &order))
    }

    /// Views a tensor as four runs, and exchanges the middle two.
    fn exchange(&mut self, x: ValueId, runs: [usize; 4]) -> Result<ValueId> {
        let Folded { shape, runs } = Folded::new(&runs, None).expect("there are four runs");
        let mut axes: Vec<_> = (0..4).filter(|&axis| runs[axis].is_some()).collect();
        let places = axes.clone();
        axes.sort_by_key(|&axis| runs[axis].map(|run| [0, 2, 1, 3][run]));
        let mut perm = [0, 1, 2, 3];
        for (place, axis) in places.into_iter().zip(axes) {
            perm[place] = axis;
        }
        let x = self.reshape(x, shape)?;
        self.permute(x, perm)
    }

    /// Whether a value of so many rows can be [channel-first](Self::channels).
    pub(super) fn has_room_for(&self, rows: usize) -> bool {
        self.lanes(rows) <= MAX_EXTENT
    }

    /// The value as `[1, channels, 1, lanes]`, where each of `rows` rows is a lane.
    pub(super) fn channels(&mut self, value: ValueId, rows: usize) -> Result<ValueId> {
        let channels = self.source().ty(value).count() / rows;
        let lanes = self.lanes(rows);
        let shape = [1, channels, 1, lanes];
        let copies = self.known_copies(value)?;
        for storage in &copies {
            match storage {
                Storage::Channels { rows: made_with, tiles } if *made_with == rows => {
                    return self.join(tiles, 1);
                }
                _ => {}
            }
        }
        let padding = || Tensor::zeros(TensorType::new(DType::Fp16, [lanes - rows, channels]));
        let result = if self.analysis.is_baked(value) {
            return self.once(format!("{value:?} {shape:?}"), &[], |this| {
                let padded =
                    Tensor::concat(&[this.analysis.halves(value)?.reshape([rows, channels]), padding()], 0);
                Ok(this.builder.tensor(padded.transpose().reshape(shape)))
            });
        } else if copies.is_empty() && !self.analysis.is_mask(value) {
            let port = [1, channels, 1, rows.next_multiple_of(self.analysis.lane_multiple)];
            self.input(value, View::Channels { rows, first_channel: 0 }, port)?
        } else if lanes == rows {
            self.arranged(value, &Layout::channels(rows, channels), shape)?
        } else {
            let padding = self.builder.tensor(padding().reshape([1, lanes - rows, 1, channels]));
            let plain = self.plain_as(value, [1, rows, 1, channels])?;
            let padded = self.join(&[plain, padding], 1)?;
            let swapped = self.swap(padded, [1, 1, lanes, channels])?;
            self.reshape(swapped, shape)?
        };
        self.copies.entry(value).or_default().push(Storage::channels(rows, result));
        Ok(result)
    }
}

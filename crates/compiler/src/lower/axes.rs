//! Work along one axis of a value, wherever that axis lies in storage.

use anekit_mil::{Result, Tensor, ValueId, ensure};

use super::Lowerer;
use super::layout::{Folded, Layout, permuted};
use super::slices::{MOST_SLICES, progressions};
use super::storage::Storage;
use crate::rules::{self, MAX_EXTENT};

/// A tensor that holds a value of `shape`, whose axes are stored in `order`.
#[derive(Clone)]
pub struct Placed {
    pub tensor: ValueId,
    pub shape: Vec<usize>,
    pub order: Vec<usize>,
}

impl Placed {
    pub fn plain(tensor: ValueId, shape: &[usize]) -> Self {
        Self { tensor, shape: shape.to_vec(), order: (0..shape.len()).collect() }
    }

    pub fn layout(&self) -> Layout {
        Layout::ordered(&self.shape, &self.order)
    }

    /// The same, after an op has left `tensor` with `extent` elements along `axis`.
    pub fn with(mut self, tensor: ValueId, axis: usize, extent: usize) -> Self {
        self.shape[axis] = extent;
        Self { tensor, ..self }
    }
}

impl Lowerer<'_, '_> {
    /// A value seen as `shape`, moved only if one of those axes is not in one piece.
    pub(super) fn placed(&mut self, value: ValueId, shape: &[usize]) -> Result<Placed> {
        let tensor = self.stored(value)?;
        let layout = self.layout(value)?;
        Ok(match layout.order(shape) {
            Some(order) => Placed { tensor, shape: shape.to_vec(), order },
            None => {
                Placed::plain(self.rearrange(tensor, &layout, &Layout::plain(shape.iter().product()))?, shape)
            }
        })
    }

    pub(super) fn storage_of(&mut self, x: Placed) -> Result<Storage> {
        self.storage(x.tensor, x.layout())
    }

    /// The tensor in a shape that has the value's `axis` as an axis of its own, and which one that is.
    pub(super) fn expose(&mut self, x: &Placed, axis: usize) -> Result<(ValueId, usize)> {
        let place = x.order.iter().position(|&stored| stored == axis).expect("an order has every axis");
        let (before, extent, after) = anekit_mil::shape::around(&permuted(&x.shape, &x.order), place);
        let shape = self.shape(x.tensor);
        let is_it =
            |&axis: &usize| shape[axis] == extent && shape[..axis].iter().product::<usize>() == before;
        if let Some(axis) = (1..4).rev().find(is_it) {
            return Ok((x.tensor, axis));
        }
        let (shape, axis) = Folded::around([before, extent, after]);
        Ok((self.reshape(x.tensor, shape)?, axis))
    }

    /// As [`expose`](Self::expose), for an op that only cuts or joins. A long last axis would have to lie on the
    /// channels, where each element fills a padded row.
    pub(super) fn expose_to_copy(&mut self, x: &Placed, axis: usize) -> Result<(ValueId, usize)> {
        let (tensor, along) = self.expose(x, axis)?;
        if x.shape[axis] > MAX_EXTENT && along < 2 && self.shape(tensor)[2..] == [1, 1] {
            return Err(rules::broken("R-DIM", "the host is quicker to cut or extend so long an axis"));
        }
        Ok((tensor, along))
    }

    /// The elements at `indices` along an axis of a value.
    pub(super) fn take(&mut self, x: Placed, axis: usize, indices: &[usize]) -> Result<Placed> {
        if indices.iter().copied().eq(0..x.shape[axis]) {
            return Ok(x);
        }
        let (tensor, along) = self.expose_to_copy(&x, axis)?;
        Ok(x.with(self.pick(tensor, along, indices)?, axis, indices.len()))
    }

    /// Repeats each axis of a value until it has the given shape.
    pub(super) fn tiled(&mut self, mut x: Placed, shape: &[usize]) -> Result<Placed> {
        for (axis, &extent) in shape.iter().enumerate().rev() {
            if x.shape[axis] != extent {
                let (tensor, along) = self.expose(&x, axis)?;
                let repeated = self.repeat(tensor, along, extent / x.shape[axis])?;
                x = x.with(repeated, axis, extent);
            }
        }
        Ok(x)
    }

    /// Replaces an axis of a value by weighted sums along it. `weights` gives, for each new position, the old
    /// positions and their weights.
    pub(super) fn blend(&mut self, x: Placed, axis: usize, weights: &[Vec<(usize, f64)>]) -> Result<Placed> {
        // The matrix is dense, so its work grows with the square of the axis.
        const MOST_ENTRIES: usize = 1 << 23;
        let only = |terms: &Vec<(usize, f64)>| matches!(terms[..], [(_, 1.0)]).then(|| terms[0].0);
        if let Some(indices) = weights.iter().map(only).collect::<Option<Vec<_>>>()
            && progressions(&indices).len() <= MOST_SLICES / 8
        {
            return self.take(x, axis, &indices);
        }
        let inputs = x.shape[axis];
        let outputs = weights.len();
        ensure!(
            inputs * outputs <= MOST_ENTRIES && inputs.max(outputs) <= MAX_EXTENT,
            "it would take a matrix of {outputs} by {inputs}"
        );
        let (mut tensor, mut along) = self.expose(&x, axis)?;
        if along < 2 {
            let (before, _, after) = anekit_mil::shape::around(&self.shape(tensor), along);
            (tensor, along) = (self.reshape(tensor, [1, before, inputs, after])?, 2);
        }
        let total = |terms: &Vec<(usize, f64)>| terms.iter().map(|(_, weight)| weight.abs()).sum();
        let scale = super::range::scale_for(weights.iter().map(total).fold(0.0, f64::max));
        let mut matrix = vec![0f32; outputs * inputs];
        for (row, terms) in matrix.chunks_mut(inputs).zip(weights) {
            for &(position, weight) in terms.iter() {
                row[position] += (weight * scale) as f32;
            }
        }
        let matrix = self.constant(&Tensor::new([matrix.len()], matrix), [1, 1, outputs, inputs])?;
        let (bounded, divisor) = self.normalise(tensor, &[along])?;
        let sums = match along {
            2 => self.product(matrix, bounded, [false, false])?,
            _ => self.product(bounded, matrix, [false, true])?,
        };
        Ok(x.with(self.restore(sums, scale, &[divisor])?, axis, outputs))
    }
}

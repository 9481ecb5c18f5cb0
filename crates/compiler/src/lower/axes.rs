//! Work along one axis of a value, wherever that axis lies in storage.

use anekit_mil::{DType, Result, Tensor, TensorType, ValueId, args, ensure};

use super::Lowerer;
use super::forms::Form;
use super::layout::{Folded, Layout, permuted};
use crate::rules::{MAX_EXTENT, SLICE_SATURATION};

/// More slices than this are slow to compile and to run, and the host gathers faster.
const MOST_SLICES: usize = 64;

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

/// Indices at even steps: the first, the step and how many.
type Progression = (usize, isize, usize);

fn progressions(mut indices: &[usize]) -> Vec<Progression> {
    let mut found = Vec::new();
    while let Some(&first) = indices.first() {
        let steps = || indices.windows(2).map(|pair| pair[1] as isize - pair[0] as isize);
        let step = steps().next().unwrap_or(1);
        let length = 1 + steps().take_while(|&other| other == step).count();
        found.push((first, step, length));
        indices = &indices[length..];
    }
    found
}

impl Lowerer<'_, '_> {
    /// A value seen as `shape`, moved only if one of those axes is not in one piece.
    pub(super) fn placed(&mut self, value: ValueId, shape: &[usize]) -> Result<Placed> {
        let (tensor, layout) = (self.stored(value)?, self.layout(value)?);
        Ok(match layout.order(shape) {
            Some(order) => Placed { tensor, shape: shape.to_vec(), order },
            None => {
                Placed::plain(self.rearrange(tensor, &layout, &Layout::plain(shape.iter().product()))?, shape)
            }
        })
    }

    pub(super) fn form_of(&mut self, x: Placed) -> Result<Form> {
        self.form(x.tensor, x.layout())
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
        let Folded { shape, runs } =
            Folded::new(&[before, extent, after], Some(1)).expect("there are three runs");
        let axis = runs.iter().position(|&run| run == Some(1)).expect("the whole run has an axis");
        Ok((self.reshape(x.tensor, shape)?, axis))
    }

    /// The elements at `indices` along an axis of a value.
    pub(super) fn take(&mut self, x: Placed, axis: usize, indices: &[usize]) -> Result<Placed> {
        if indices.iter().copied().eq(0..x.shape[axis]) {
            return Ok(x);
        }
        let (tensor, along) = self.expose(&x, axis)?;
        Ok(x.with(self.pick(tensor, along, indices)?, axis, indices.len()))
    }

    /// The elements at `indices` along an axis of a tensor.
    pub(super) fn pick(&mut self, x: ValueId, axis: usize, indices: &[usize]) -> Result<ValueId> {
        let pieces = progressions(indices);
        ensure!(
            pieces.len() <= MOST_SLICES,
            "the engine has no gather, and this would take {} slices",
            pieces.len()
        );
        let has_offset =
            |&(first, step, length): &Progression| first as isize + step.min(0) * (length as isize - 1) > 0;
        if axis == 3
            && pieces.iter().any(has_offset)
            && SLICE_SATURATION.applies_to(self.knowledge.options.chip)
        {
            self.repaired("R-SLICE-SAT", "it is transposed, so that the slice is not on the last axis");
            let swapped = self.swap(x, self.shape(x))?;
            let picked = self.pick(swapped, 2, indices)?;
            return self.swap(picked, self.shape(picked));
        }
        let parts =
            pieces.into_iter().map(|piece| self.progression(x, axis, piece)).collect::<Result<Vec<_>>>()?;
        self.join(&parts, axis)
    }

    /// As [`narrow`](Self::narrow), but right on every chip.
    pub(super) fn cut(&mut self, x: ValueId, axis: usize, start: usize, length: usize) -> Result<ValueId> {
        self.pick(x, axis, &(start..start + length).collect::<Vec<_>>())
    }

    fn progression(
        &mut self,
        x: ValueId,
        axis: usize,
        (first, step, length): Progression,
    ) -> Result<ValueId> {
        match step {
            0 => self.narrow(x, axis, first, 1).and_then(|one| self.repeat(one, axis, length)),
            1 => self.narrow(x, axis, first, length),
            ..0 => {
                let forward =
                    self.progression(x, axis, (first - step.unsigned_abs() * (length - 1), -step, length))?;
                self.emit("reverse", args![x = forward, axes = [axis]])
            }
            _ => {
                let (mut begin, mut end, mut stride) = ([0; 4], self.shape(x), [1; 4]);
                (begin[axis], stride[axis]) = (first, step as usize);
                end[axis] = first + stride[axis] * (length - 1) + 1;
                self.emit("slice_by_index", args![x = x, begin = begin, end = end, stride = stride])
            }
        }
    }

    pub(super) fn repeat(&mut self, x: ValueId, axis: usize, times: usize) -> Result<ValueId> {
        let mut reps = [1; 4];
        reps[axis] = times;
        if times == 1 { Ok(x) } else { self.emit("tile", args![x = x, reps = reps]) }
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

    /// Puts margins of one number before and after an axis of a tensor.
    pub(super) fn margins(
        &mut self,
        x: ValueId,
        axis: usize,
        margins: [usize; 2],
        number: f64,
    ) -> Result<ValueId> {
        if margins == [0, 0] {
            return Ok(x);
        } else if axis >= 2 {
            let mut pad = [0; 8];
            pad[2 * axis..][..2].copy_from_slice(&margins);
            let number = self.scalar(number);
            return self.emit("pad", args![x = x, pad = pad, mode = "constant", constant_val = number]);
        }
        let mut shape = self.shape(x);
        let [before, after] = margins.map(|margin| {
            shape[axis] = margin;
            let numbers = std::iter::repeat_n(number, shape.iter().product());
            (margin > 0).then(|| {
                self.builder.tensor(Tensor::from_numbers(TensorType::new(DType::Fp16, shape), numbers))
            })
        });
        self.join(&[before, Some(x), after].into_iter().flatten().collect::<Vec<_>>(), axis)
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
        let (inputs, outputs) = (x.shape[axis], weights.len());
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
            terms.iter().for_each(|&(position, weight)| row[position] += (weight * scale) as f32);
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

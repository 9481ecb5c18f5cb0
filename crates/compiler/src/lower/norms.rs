//! Layer and RMS norms, in a form that is right over the whole range of fp16.

use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::Norm;
use anekit_mil::{OpKind, Result, Tensor, ValueId, ensure};

use super::Lowerer;
use super::axes::Placed;
use super::layout::Layout;
use super::range::Range;
use super::storage::Storage;
use crate::rules::MAX_EXTENT;

/// `unit` is `x / magnitude * inverse_length`.
struct Normalised {
    unit: ValueId,
    magnitude: ValueId,
    inverse_length: ValueId,
}

/// A norm's settings, how many elements it takes together, and whether those are one short run.
fn settings(call: &Call) -> Result<(Norm, usize, bool)> {
    let norm = Norm::of(call)?;
    let ty = call.ty("x")?;
    let length: usize = norm.axes.iter().map(|&axis| ty.shape[axis]).product();
    let is_run = norm.axes.iter().copied().eq(ty.rank() - norm.axes.len()..ty.rank()) && length <= MAX_EXTENT;
    Ok((norm, length, is_run))
}

/// What a sum of so many squares, each 1 at most, is divided by so that it cannot overflow.
fn shrinkage(length: usize) -> f64 {
    length.div_ceil(MAX_EXTENT).next_power_of_two() as f64
}

impl Lowerer<'_, '_> {
    pub(super) fn norm(&mut self, call: &Call) -> Result<Storage> {
        self.repaired("N-RANGE", "it divides by the largest magnitude before squaring");
        let source = call.id("x")?;
        let (norm, length, is_run) = settings(call)?;
        // The normalised row has length 1 rather than a mean square of 1, so the gain makes up the rest.
        let root = (length as f64 / shrinkage(length)).sqrt();
        let parameter = |name: &str, default: f32| match call.op.arg(name) {
            Some(id) => call.function.constant(id).map(|tensor| tensor.to_f32().into_owned()),
            None => Some(vec![default; length]),
        };
        let gain: Option<Vec<_>> =
            parameter("gamma", 1.0).map(|gamma| gamma.iter().map(|gamma| gamma * root as f32).collect());
        let needs_epsilon = !self.dwarfs_epsilon(source, norm.epsilon);
        let apply = |this: &mut Self, x, axes: &[usize], layout: &Layout| {
            let shape =
                std::array::from_fn(|axis| if axes.contains(&axis) { this.shape(x)[axis] } else { 1 });
            let unit = this.unit_length(x, axes, &norm, needs_epsilon)?.unit;
            let y = match (call.op.arg("gamma"), &gain) {
                (None, _) => this.scale(unit, root)?,
                (Some(_), Some(gain)) if layout.is_plain() => {
                    let gain = this.constant(&Tensor::new([length], gain.clone()), shape)?;
                    this.binary(OpKind::Mul, unit, gain)?
                }
                (Some(gamma), _) => {
                    let standard = this.scale(unit, root)?;
                    let gamma = this.arranged(gamma, layout, shape)?;
                    this.binary(OpKind::Mul, standard, gamma)?
                }
            };
            let Some(beta) = call.op.arg("beta") else { return Ok(y) };
            let beta = this.arranged(beta, layout, shape)?;
            this.binary(OpKind::Add, y, beta)
        };
        let storage = if is_run && self.lane_rows(source, length)?.is_some() {
            self.along_last([source], length, |this, [x], axis| {
                apply(this, x, &[axis], &Layout::plain(length))
            })?
        } else {
            let (x, axes) = self.grouped(source, &norm.axes)?;
            let extents = x
                .shape
                .iter()
                .enumerate()
                .map(|(axis, &extent)| if norm.axes.contains(&axis) { extent } else { 1 });
            let tensor =
                apply(self, x.tensor, &axes, &Layout::ordered(&extents.collect::<Vec<_>>(), &x.order))?;
            self.storage_of(Placed { tensor, ..x })?
        };
        if is_run
            && length == call.ty("x")?.width()
            && let Some((gain, offset)) = gain.zip(parameter("beta", 0.0))
        {
            self.analysis.ranges.insert(call.op.results[0], Range::Normalised { gain, offset });
        }
        Ok(storage)
    }

    /// The part of the gradient that is across the normalised row, divided by the row's root mean square.
    pub(super) fn norm_grad(&mut self, call: &Call) -> Result<Storage> {
        let (norm, length, is_run) = settings(call)?;
        ensure!(is_run, "it does not normalise the last axes, or more than {MAX_EXTENT} elements");
        self.along_last([call.id("x")?, call.id("gradient")?], length, |this, [x, mut gradient], axis| {
            let Normalised { unit, magnitude, inverse_length } = this.unit_length(x, &[axis], &norm, true)?;
            // An infinity in the gradient would cancel itself below, so it is looked for first.
            this.magnitude(gradient, &[axis], 0.0)?;
            if norm.centred {
                let mean = this.mean(gradient, &[axis])?;
                gradient = this.binary(OpKind::Sub, gradient, mean)?;
            }
            let terms = this.binary(OpKind::Mul, gradient, unit)?;
            let along = this.reduce(OpKind::ReduceSum, terms, axis)?;
            let along = this.binary(OpKind::Mul, unit, along)?;
            let across = this.binary(OpKind::Sub, gradient, along)?;
            let factor =
                this.scale(inverse_length, (length as f64).sqrt() * if norm.centred { 0.5 } else { 1.0 })?;
            let factor = this.binary(OpKind::RealDiv, factor, magnitude)?;
            this.binary(OpKind::Mul, across, factor)
        })
    }

    /// The rows of a value's channel-first storage, if each holds whole runs of `length` elements.
    fn lane_rows(&mut self, value: ValueId, length: usize) -> Result<Option<usize>> {
        let count = self.source().ty(value).count();
        Ok(self.natural_rows(value)?.filter(|rows| count.is_multiple_of(rows * length)))
    }

    /// Calls `apply` with operands of one shape, laid out so that each run of `length` elements lies along an axis.
    fn along_last<const N: usize>(
        &mut self,
        mut operands: [ValueId; N],
        length: usize,
        apply: impl Fn(&mut Self, [ValueId; N], usize) -> Result<ValueId>,
    ) -> Result<Storage> {
        let count = self.source().ty(operands[0]).count();
        let rows = self.lane_rows(operands[0], length)?;
        let (heads, lanes) = rows.map_or((1, 1), |rows| (count / (rows * length), self.lanes(rows)));
        for operand in &mut operands {
            *operand = match rows {
                None => self.plain_as(*operand, [1, 1, count / length, length])?,
                Some(rows) if heads == 1 => self.channels(*operand, rows)?,
                // Each head is taken alone, so its channels move to the last axis and back.
                Some(rows) => {
                    self.channels(*operand, rows).and_then(|x| self.swap(x, [1, heads, length, lanes]))?
                }
            };
        }
        Ok(match rows {
            None => Storage::Plain(apply(self, operands, 3)?),
            Some(rows) if heads == 1 => Storage::channels(rows, apply(self, operands, 1)?),
            Some(rows) => {
                let y = apply(self, operands, 3)?;
                let y = self.swap(y, self.shape(y))?;
                Storage::channels(rows, self.reshape(y, [1, heads * length, 1, lanes])?)
            }
        })
    }

    /// `x / sqrt(sum(x^2) + length * epsilon)`, with the sum [shrunk](shrinkage) if it is long. Squaring
    /// overflows fp16 from 256, and residual streams reach 24,000, so `x` is first divided by its largest magnitude.
    fn unit_length(
        &mut self,
        mut x: ValueId,
        axes: &[usize],
        norm: &Norm,
        needs_epsilon: bool,
    ) -> Result<Normalised> {
        let length: usize = axes.iter().map(|&axis| self.shape(x)[axis]).product();
        let mut root_epsilon = norm.epsilon.sqrt();
        if norm.centred {
            // Halved, so that the distance from the mean fits too.
            (x, root_epsilon) = (self.scale(x, 0.5)?, root_epsilon / 2.0);
            let mean = axes.iter().try_fold(x, |x, &axis| self.mean(x, &[axis]))?;
            x = self.binary(OpKind::Sub, x, mean)?;
        }
        let magnitude = self.magnitude(x, axes, root_epsilon)?;
        let bounded = self.binary(OpKind::RealDiv, x, magnitude)?;
        let mut sum = self.binary(OpKind::Mul, bounded, bounded)?;
        let mut summed = 1;
        for &axis in axes {
            let before = shrinkage(summed);
            summed *= self.shape(sum)[axis];
            sum = self
                .scale(sum, before / shrinkage(summed))
                .and_then(|terms| self.reduce(OpKind::ReduceSum, terms, axis))?;
        }
        if needs_epsilon {
            let guard = self.scalar(root_epsilon * (length as f64 / shrinkage(length)).sqrt());
            let guard = self.binary(OpKind::RealDiv, guard, magnitude)?;
            let guard = self.binary(OpKind::Mul, guard, guard)?;
            sum = self.binary(OpKind::Add, sum, guard)?;
        }
        let inverse_length = self.power(sum, -0.5)?;
        Ok(Normalised { unit: self.binary(OpKind::Mul, bounded, inverse_length)?, magnitude, inverse_length })
    }
}

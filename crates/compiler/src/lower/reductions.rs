//! Norms, softmax and reductions, in forms that cannot overflow on the way to a result that fits.

use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::{self, Norm};
use anekit_mil::{Result, Tensor, ValueId, args, ensure, invalid};

use super::Lowerer;
use super::forms::{Form, lanes, rank_four};
use super::range::Range;
use crate::rules::MAX_EXTENT;

/// `unit` is `x / magnitude * inverse_length`.
struct Normalised {
    unit: ValueId,
    magnitude: ValueId,
    inverse_length: ValueId,
}

/// A norm's settings and how many elements it takes together.
fn last_axes_norm(call: &Call) -> Result<(Norm, usize)> {
    let (norm, ty) = (Norm::of(call)?, call.ty("x")?);
    ensure!(
        norm.axes.iter().copied().eq(ty.rank() - norm.axes.len()..ty.rank()),
        "it does not normalise the last axes"
    );
    let length: usize = norm.axes.iter().map(|&axis| ty.shape[axis]).product();
    ensure!(length <= MAX_EXTENT, "a sum of {length} squares could overflow fp16");
    Ok((norm, length))
}

impl Lowerer<'_, '_> {
    pub(super) fn norm(&mut self, call: &Call) -> Result<Form> {
        let (norm, length) = last_axes_norm(call)?;
        let parameter = |name: &str, default: f32| match call.op.arg(name) {
            Some(id) => call
                .function
                .constant(id)
                .map(|tensor| tensor.to_f32().into_owned())
                .ok_or_else(|| invalid!("its `{name}` is not a constant")),
            None => Ok(vec![default; length]),
        };
        // The normalised row has length 1 rather than a mean square of 1, so the gain makes up the rest.
        let gain: Vec<_> =
            parameter("gamma", 1.0)?.iter().map(|gamma| gamma * (length as f32).sqrt()).collect();
        let offset = parameter("beta", 0.0)?;
        let form = self.along_last([call.id("x")?], length, |this, [x], axis| {
            let mut shape = [1; 4];
            shape[axis] = length;
            let unit = this.unit_length(x, axis, &norm)?.unit;
            let gain = this.constant(&Tensor::new([length], gain.clone()), shape)?;
            let y = this.binary("mul", unit, gain)?;
            if !call.has("beta") {
                return Ok(y);
            }
            let offset = this.constant(&Tensor::new([length], offset.clone()), shape)?;
            this.binary("add", y, offset)
        })?;
        if length == call.ty("x")?.width() {
            self.knowledge.ranges.insert(call.op.results[0], Range::Normalised { gain, offset });
        }
        Ok(form)
    }

    /// The part of the gradient that is across the normalised row, divided by the row's root mean square.
    pub(super) fn norm_grad(&mut self, call: &Call) -> Result<Form> {
        let (norm, length) = last_axes_norm(call)?;
        self.along_last([call.id("x")?, call.id("gradient")?], length, |this, [x, mut gradient], axis| {
            let Normalised { unit, magnitude, inverse_length } = this.unit_length(x, axis, &norm)?;
            // An infinity in the gradient would cancel itself below, so it is looked for first.
            this.magnitude(gradient, &[axis], 0.0)?;
            if norm.centred {
                let mean = this.mean(gradient, axis)?;
                gradient = this.binary("sub", gradient, mean)?;
            }
            let along = this
                .binary("mul", gradient, unit)
                .and_then(|terms| this.reduce("reduce_sum", terms, axis))?;
            let across =
                this.binary("mul", unit, along).and_then(|along| this.binary("sub", gradient, along))?;
            let factor =
                this.scale(inverse_length, (length as f64).sqrt() * if norm.centred { 0.5 } else { 1.0 })?;
            let factor = this.binary("real_div", factor, magnitude)?;
            this.binary("mul", across, factor)
        })
    }

    /// Calls `apply` with operands of one shape, laid out so that each run of `length` elements lies along an axis.
    fn along_last<const N: usize>(
        &mut self,
        mut operands: [ValueId; N],
        length: usize,
        apply: impl Fn(&mut Self, [ValueId; N], usize) -> Result<ValueId>,
    ) -> Result<Form> {
        let count = self.source().ty(operands[0]).count();
        let rows = self.natural_rows(operands[0])?.filter(|rows| count.is_multiple_of(rows * length));
        let heads = rows.map_or(1, |rows| count / (rows * length));
        for operand in &mut operands {
            *operand = match rows {
                None => self.plain_as(*operand, [1, 1, count / length, length])?,
                Some(rows) if heads == 1 => self.channels(*operand, rows)?,
                // Each head is taken alone, so its channels move to the last axis and back.
                Some(rows) => self
                    .channels(*operand, rows)
                    .and_then(|x| self.swap(x, [1, heads, length, lanes(rows)]))?,
            };
        }
        Ok(match rows {
            None => Form::Plain(apply(self, operands, 3)?),
            Some(rows) if heads == 1 => Form::channels(rows, apply(self, operands, 1)?),
            Some(rows) => {
                let y = apply(self, operands, 3)?;
                let y = self.swap(y, self.shape(y))?;
                Form::channels(rows, self.reshape(y, [1, heads * length, 1, lanes(rows)])?)
            }
        })
    }

    /// `x / sqrt(sum(x^2) + length * epsilon)`. Squaring overflows fp16 from 256, and residual streams
    /// reach 24,000, so `x` is first divided by its largest magnitude.
    fn unit_length(&mut self, mut x: ValueId, axis: usize, norm: &Norm) -> Result<Normalised> {
        let mut root_epsilon = norm.epsilon.sqrt();
        if norm.centred {
            // Halved, so that the distance from the mean fits too.
            (x, root_epsilon) = (self.scale(x, 0.5)?, root_epsilon / 2.0);
            let mean = self.mean(x, axis)?;
            x = self.binary("sub", x, mean)?;
        }
        let magnitude = self.magnitude(x, &[axis], root_epsilon)?;
        let bounded = self.binary("real_div", x, magnitude)?;
        let squares = self.binary("mul", bounded, bounded)?;
        let sum = self.reduce("reduce_sum", squares, axis)?;
        let guard = self.scalar(root_epsilon * (self.shape(x)[axis] as f64).sqrt());
        let guard = self.binary("real_div", guard, magnitude)?;
        let guard = self.binary("mul", guard, guard)?;
        let sum = self.binary("add", sum, guard)?;
        let inverse_length = self.with_scalar("pow", sum, -0.5)?;
        Ok(Normalised { unit: self.binary("mul", bounded, inverse_length)?, magnitude, inverse_length })
    }

    /// Scales down before summing, by a power of two so that nothing is rounded twice.
    fn mean(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let length = self.shape(x)[axis];
        let divisor = length.next_power_of_two() as f64;
        let small = self.scale(x, divisor.recip())?;
        let sum = self.reduce("reduce_sum", small, axis)?;
        self.scale(sum, divisor / length as f64)
    }

    pub(super) fn softmax(&mut self, call: &Call) -> Result<Form> {
        let from_end = reduction::softmax_axis(call)? as i32 - call.ty("x")?.rank() as i32;
        let x = self.plain(call.id("x")?)?;
        ensure!(from_end >= -4, "the proven forms have at most 4 axes");
        Ok(Form::Plain(self.emit("softmax", args![x = x, axis = from_end])?))
    }

    pub(super) fn reduction(&mut self, call: &Call) -> Result<Form> {
        let (source, ty) = (call.id("x")?, call.ty("x")?);
        let (shape, keeps_last) = (&ty.shape, !reduction::axes(call)?.contains(&ty.rank().wrapping_sub(1)));
        // A sum over all rows, as for the gradient of a bias, is a sum over the lanes in use.
        if call.op.kind == "reduce_sum"
            && keeps_last
            && call.result_type().count() == ty.width()
            && self.natural_rows(source)? == Some(ty.rows())
        {
            let used =
                self.channels(source, ty.rows()).and_then(|padded| self.narrow(padded, 3, 0, ty.rows()))?;
            return Ok(Form::Plain(self.reduce("reduce_sum", used, 3)?));
        }
        let mut x = self.plain_as(call.id("x")?, rank_four(shape)?)?;
        for axis in reduction::axes(call)?.into_iter().filter_map(|axis| (axis + 4).checked_sub(shape.len()))
        {
            x = if call.op.kind == "reduce_mean" {
                self.mean(x, axis)?
            } else {
                self.reduce(&call.op.kind, x, axis)?
            };
        }
        Ok(Form::Plain(x))
    }
}

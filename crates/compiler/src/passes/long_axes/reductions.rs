//! Reductions and norms, which must not count the tail.

use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::{self, Norm};
use anekit_mil::{DType, OpKind, Result, Tensor, ValueId, args};

use super::Folder;
use super::rows::Folded;

impl Folder<'_> {
    pub(super) fn reduction(&mut self, call: &Call) -> Result<bool> {
        use OpKind::{ReduceL2Norm, ReduceMax, ReduceMean, ReduceMin, ReduceSum};
        let kind = call.op.kind;
        if !matches!(kind, ReduceSum | ReduceMean | ReduceL2Norm | ReduceMax | ReduceMin)
            || call.float("x").is_err()
        {
            return Ok(false);
        }
        let source = call.id("x")?;
        let Some(axis) = self.long_axis(source) else { return Ok(false) };
        let axes = reduction::axes(call)?;
        let mut x = self.rows(source, axis)?;
        if !axes.contains(&axis) {
            let rows = self.reduce(kind, x, &axes)?;
            let dropped =
                if call.flag("keep_dims")? { 0 } else { axes.partition_point(|&other| other < axis) };
            return self.define(call, rows, axis - dropped, x.signals);
        }
        let result = match kind {
            ReduceMean => self.mean(x, &axes)?,
            ReduceMax | ReduceMin => {
                x = self.with_first(x)?;
                self.reduce(kind, x, &axes)?
            }
            _ => {
                x = self.clear(x)?;
                self.reduce(kind, x, &axes)?
            }
        };
        self.editor.rename(result, call.op.results[0])?;
        Ok(true)
    }

    fn reduce(&mut self, kind: OpKind, x: Folded, axes: &[usize]) -> Result<ValueId> {
        self.editor.op(kind, args![x = x.rows, axes = &x.axes(axes)[..], keep_dims = true])
    }

    /// The mean over some axes, of which the folded one is one.
    fn mean(&mut self, x: Folded, axes: &[usize]) -> Result<ValueId> {
        // The mask makes up for its own zeros. A mean may be next to nothing, which a product would need a scale for.
        let weighted = self.masked(x, |this, rows, mask| {
            let weights = mask.to_f64().into_iter().map(|kept| kept / x.fullness());
            let weights = this.editor.tensor(Tensor::from_numbers(mask.ty().clone(), weights));
            this.editor.binary(OpKind::Mul, rows, weights)
        })?;
        self.reduce(OpKind::ReduceMean, weighted, axes)
    }

    /// The tail repeats the first position, so it holds no new extreme.
    fn with_first(&mut self, x: Folded) -> Result<Folded> {
        self.masked(x, |this, rows, mask| {
            let axis = this.editor.ty(rows).rank() - mask.ty().rank();
            let first = this.editor.window(rows, axis, 0, 1)?;
            let first = this.editor.window(first, axis + 1, 0, 1)?;
            this.editor.op(OpKind::Select, args![cond = mask.cast(DType::Bool), a = rows, b = first])
        })
    }

    pub(super) fn norm(&mut self, call: &Call) -> Result<bool> {
        let Norm { axes, centred, epsilon } = Norm::of(call)?;
        if let Some(x) = self.across(call, "x", &axes)? {
            let rows = self.editor.like(call.op, args![x = x.rows, axes = &x.axes(&axes)[..]])?;
            return self.define(call, rows, x.axis, x.signals);
        }
        let source = call.id("x")?;
        let Some(axis) = self.long_axis(source) else { return Ok(false) };
        // A gain or an offset along a signal is one number that simplification has spread out.
        let uniform = |name: &str, default: f64| {
            let numbers = call.numbers_or(name, default, 1).ok()?;
            numbers.iter().all(|&number| number == numbers[0]).then(|| numbers[0])
        };
        let (Some(gain), Some(offset)) = (uniform("gamma", 1.0), uniform("beta", 0.0)) else {
            return Ok(false);
        };

        let mut x = self.rows(source, axis)?;
        if centred {
            let mean = self.mean(x, &axes)?;
            x.rows = self.editor.binary(OpKind::Sub, x.rows, mean)?;
        }
        // The zeros of the tail dilute the mean square, and so must dilute the epsilon.
        let cleared = self.clear(x)?;
        let args =
            args![x = cleared.rows, axes = &x.axes(&axes)[..], epsilon = (epsilon * x.fullness()) as f32];
        let diluted = self.editor.op(OpKind::RmsNorm, args)?;
        let mut rows = self.editor.scale(diluted, gain * x.fullness().sqrt())?;
        if offset != 0.0 {
            let offset = self.editor.number(offset, rows);
            rows = self.editor.binary(OpKind::Add, rows, offset)?;
        }
        self.define(call, rows, axis, x.signals)
    }
}

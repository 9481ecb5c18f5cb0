//! The ops that can work on an image in the layout that it has.

use anekit_mil::ops::movement::Pad;
use anekit_mil::ops::{Call, Class, layout, reduction, resize};
use anekit_mil::{Op, OpKind, Result, Tensor};

use super::{Geometry, Rewriter, permuted, to_first, to_last};
use crate::editing::integers;
use crate::kernels::reductions;
use crate::pointwise::{Activation, Binary};

impl Rewriter<'_> {
    /// Changes an op that reads a channel-last image of some rank to work on it as it is, if the op can.
    pub(super) fn follow(&mut self, op: &mut Op, rank: usize) -> Result<()> {
        let call = Call::new(self.function, op);
        let result = call.result_type();
        let keeps_rank = result.rank() == rank;
        let moved = |axes: &[usize]| permuted(&to_first(rank), axes);
        match op.kind {
            _ if keeps_rank && (Activation::of(&call).is_some() || Binary::of(&call).is_some()) => {
                self.convert(op, &["x", "y", "input"]);
            }
            OpKind::DynamicRound => self.convert(op, &["x"]),
            OpKind::Concat if keeps_rank => {
                let axis = to_first(rank)[layout::concat_axis(&call)?];
                self.set(op, "axis", Tensor::scalar(axis as i32));
                self.convert(op, &["values"]);
            }
            OpKind::Softmax => {
                let axis = to_first(rank)[reduction::softmax_axis(&call)?];
                self.set(op, "axis", Tensor::scalar(axis as i32));
                self.convert(op, &["x"]);
            }
            OpKind::LayerNorm | OpKind::RmsNorm if call.ty("x")?.rank() == rank => {
                let axes = moved(&reduction::axes(&call)?);
                // In any other order the axes would not be those of `gamma`.
                if axes.is_sorted() {
                    self.set(op, "axes", integers(&axes));
                    self.convert(op, &["x"]);
                }
            }
            kind if reductions::has_kernel(kind) => {
                let axes = reduction::axes(&call)?;
                // With the channels or all that follows them gone, the rest is in the ordinary order.
                let ends_ordinary = axes.contains(&1) || (2..rank).all(|axis| axes.contains(&axis));
                if keeps_rank || ends_ordinary {
                    self.set(op, "axes", integers(&moved(&axes)));
                    self.convert_operands(op, &["x"], rank);
                }
                if keeps_rank {
                    self.convert_result(op);
                }
            }
            OpKind::Transpose => {
                let order = moved(&layout::permutation(&call)?);
                self.set(op, "perm", integers(&order));
                self.convert_operands(op, &["x"], rank);
            }
            OpKind::Pad if call.ty("x")?.rank() == rank => {
                let margins = Pad::of(&call)?.margins;
                let margins: Vec<_> = to_last(rank).into_iter().flat_map(|axis| margins[axis]).collect();
                self.set(op, "pad", integers(&margins));
                self.convert(op, &["x"]);
            }
            kind if kind.is(Class::Slice) && keeps_rank && !call.is_composite() => {
                let spans = layout::spans(&call)?;
                if spans.iter().all(|span| span.step > 0) {
                    self.slice(op, &spans);
                }
            }
            kind if kind.is(Class::Reshape)
                && result.rank() > 2
                && result.shape[..2] == call.ty("x")?.shape[..2] =>
            {
                let shape = permuted(&result.shape, &to_last(result.rank()));
                op.kind = OpKind::Reshape;
                op.args.retain(|(name, _)| name == "x");
                self.set(op, "shape", integers(&shape));
                self.convert_operands(op, &["x"], rank);
                self.convert_result(op);
            }
            kind if kind.is(Class::Resize) => {
                // An output is better transposed before it grows.
                let grows_to_output = result.count() > call.ty("x")?.count()
                    && self.function.body.outputs.contains(&op.results[0]);
                let mut axes = resize::taps(&call)?;
                if !grows_to_output && axes.iter().all(|&(axis, _)| axis > 1) {
                    axes.iter_mut().for_each(|(axis, _)| *axis -= 1);
                    self.convert(op, &["x"]);
                    self.converted.insert(op.results[0], Geometry::Resized(axes));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes any forward slice a `slice_by_index` of the channel-last image.
    fn slice(&mut self, op: &mut Op, spans: &[layout::Span]) {
        let spans: Vec<_> = to_last(spans.len()).into_iter().map(|axis| spans[axis]).collect();
        let list = |part: fn(&layout::Span) -> usize| integers(&spans.iter().map(part).collect::<Vec<_>>());
        op.kind = OpKind::SliceByIndex;
        op.args.retain(|(name, _)| name == "x");
        self.set(op, "begin", list(|span| span.start));
        self.set(op, "end", list(|span| span.start + (span.length - 1) * span.step as usize + 1));
        self.set(op, "stride", list(|span| span.step as usize));
        self.convert(op, &["x"]);
    }
}

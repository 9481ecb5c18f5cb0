//! Folds signals that are too long for an engine into rows.
//!
//! A sound of `[1, channels, 220500]` becomes `[1, channels, 216, 1024]`. The last row ends in a *tail* of numbers that
//! mean nothing. Elementwise ops take the rows as they are. A convolution gives each row the ends of its neighbours, and
//! is then one of height 1. Whatever could see the tail has it cleared first.
//!
//! No engine tensor could hold a long signal of a prime length without a tail, so the host adds and removes it. That is why
//! this is a rewrite of the portable graph, and no part of lowering.

mod editor;
mod movement;
mod pointwise;
mod reductions;
mod rows;
mod windows;

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::{Call, Class};
use anekit_mil::{Context, Function, OpKind, Result, ValueId};

use self::editor::Editor;
use self::rows::Folded;
use self::windows::Sliding;
use crate::rules::MAX_EXTENT;

/// The function with its long signals folded, or as it is if every chip takes its convolutions. Its shapes must be fixed.
pub fn fold_long_axes(function: &Function) -> Function {
    let slidings: Vec<_> =
        function.computations().filter_map(|op| Sliding::of(&Call::new(function, op))).collect();
    if slidings.iter().all(|sliding| sliding.span() <= MAX_EXTENT) {
        return function.clone();
    }
    // Rows with their margins may be too large for any tensor. The planner then says why the convolution is on the host.
    fold(function, &slidings).unwrap_or_else(|error| {
        debug_assert!(false, "{error}");
        function.clone()
    })
}

fn fold(function: &Function, slidings: &[Sliding]) -> Result<Function> {
    let lengths = slidings.iter().flat_map(Sliding::lengths).filter(|&length| length > MAX_EXTENT).collect();
    let mut folder = Folder {
        source: function,
        editor: Editor::new(function),
        lengths,
        folded: HashMap::new(),
        only_folded: HashSet::new(),
        cleared: HashMap::new(),
    };
    for op in &function.body.ops {
        folder.op(&Call::new(function, op)).in_op(function, op)?;
    }
    for &output in &function.body.outputs {
        folder.make_whole(output)?;
    }
    Ok(super::prune(&folder.editor.finish()))
}

struct Folder<'a> {
    source: &'a Function,
    editor: Editor,
    /// The long lengths that convolutions take or give. Any axis of such a length is folded.
    lengths: HashSet<usize>,
    folded: HashMap<ValueId, Folded>,
    /// The values that no op makes in their own shape, so far.
    only_folded: HashSet<ValueId>,
    /// Rows with zeros in their tail, by the rows that they were made from.
    cleared: HashMap<ValueId, ValueId>,
}

impl Folder<'_> {
    fn op(&mut self, call: &Call) -> Result<()> {
        let op = call.op;
        self.editor.begin(op);
        let is_tensor = |value: ValueId| {
            !self.source[value].ty.is_state()
                && self.source[value].ty.tensor().is_some_and(|ty| ty.count() > 0)
        };
        if op.kind != OpKind::Const
            && op.results.len() == 1
            && op.operands().chain([op.results[0]]).all(is_tensor)
            && self.fold_op(call)?
        {
            return Ok(());
        }
        for operand in op.operands() {
            self.make_whole(operand)?;
        }
        self.editor.keep(op.clone());
        Ok(())
    }

    /// Does an op on rows and says so, or leaves it if it meets no long axis or has no such form.
    fn fold_op(&mut self, call: &Call) -> Result<bool> {
        let kind = call.op.kind;
        match kind {
            OpKind::Conv | OpKind::ConvTranspose | OpKind::MaxPool | OpKind::AvgPool => self.slide(call),
            OpKind::UpsampleNearestNeighbor => self.upsample(call),
            OpKind::Linear => self.linear(call),
            OpKind::Softmax => self.softmax(call),
            OpKind::LayerNorm | OpKind::RmsNorm => self.norm(call),
            OpKind::Transpose => self.transpose(call),
            OpKind::Concat => self.concat(call),
            OpKind::Pad => self.pad(call),
            OpKind::Quantize | OpKind::Dequantize => self.quantization(call),
            _ if kind.is(Class::Elementwise) => self.elementwise(call),
            _ if kind.is(Class::Reduction) => self.reduction(call),
            _ if kind.is(Class::Reshape) => self.reshape(call),
            _ if kind.is(Class::Slice) => self.slice(call),
            _ => Ok(false),
        }
    }

    /// The axis along which a value is folded, or should be.
    fn long_axis(&self, value: ValueId) -> Option<usize> {
        let shape = &self.source.ty(value).shape;
        let folded =
            self.folded.get(&value).map(|folded| folded.axis).filter(|&axis| shape[axis] > MAX_EXTENT);
        folded.or_else(|| shape.iter().rposition(|extent| self.lengths.contains(extent)))
    }

    /// Notes that `rows` hold an op's result, folded along `axis`.
    fn define(&mut self, call: &Call, rows: ValueId, axis: usize, signals: usize) -> Result<bool> {
        let shape = &call.result_type().shape;
        let length = shape[axis] / signals;
        let rows = self.editor.reshape(rows, &rows::folded_shape(shape, axis, signals))?;
        self.folded.insert(call.op.results[0], Folded { rows, axis, length, signals });
        self.only_folded.insert(call.op.results[0]);
        Ok(true)
    }

    /// Makes sure that some op gives a value in its own shape.
    fn make_whole(&mut self, value: ValueId) -> Result<()> {
        if self.only_folded.remove(&value) {
            let whole = self.unfold(self.folded[&value])?;
            self.editor.rename(whole, value)?;
        }
        Ok(())
    }
}

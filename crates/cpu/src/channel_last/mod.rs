//! Keeps images channel-last from one convolution to the next.
//!
//! A pixel's channels are then a row of a matrix product, and pooling runs along whole registers. Elementwise
//! ops, joins, slices, padding, resizing, norms and reductions follow their operands; any other op gets the ordinary
//! layout back by a transpose.

mod following;

use std::collections::HashMap;

use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::ops::movement::{Pad, PadMode};
use anekit_mil::ops::resize::{self, Tap};
use anekit_mil::ops::{Call, Class, layout, windows};
use anekit_mil::{Function, Literal, Op, OpKind, Result, Tensor, ValueId, derived, shape};

use crate::editing;

/// What an op does along the axes of an image, which its attributes no longer tell once those have moved.
#[derive(Clone)]
pub enum Geometry {
    Windows(Conv),
    /// Each resized axis, with a tap for each of its new positions.
    Resized(Vec<(usize, Vec<Tap>)>),
}

/// The geometry of each op whose `x` and result have become channel-last, by its result.
pub type ChannelLastOps = HashMap<ValueId, Geometry>;

/// The geometry of a convolution, a pooling or a resizing that has a kernel.
pub fn geometry(call: &Call) -> Option<Geometry> {
    let geometry = match call.op.kind {
        OpKind::Conv => Conv::of(call).map(Geometry::Windows),
        OpKind::ConvTranspose => Conv::of_transposed(call).map(Geometry::Windows),
        OpKind::MaxPool | OpKind::AvgPool => windows::geometry(call).map(Geometry::Windows),
        kind if kind.is(Class::Resize) => resize::taps(call).map(Geometry::Resized),
        _ => return None,
    };
    if has_empty_tensor(call) { None } else { geometry.ok() }
}

pub fn has_empty_tensor(call: &Call) -> bool {
    let is_empty = |value: ValueId| call.function[value].ty.tensor().is_none_or(|ty| ty.count() == 0);
    call.op.operands().chain(call.op.results.iter().copied()).any(is_empty)
}

/// The permutation that moves the channels last.
pub fn to_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Its inverse, which is also the new place of each axis.
pub fn to_first(rank: usize) -> Vec<usize> {
    [0, rank - 1].into_iter().chain(1..rank - 1).collect()
}

pub fn permuted(shape: &[usize], order: &[usize]) -> Vec<usize> {
    order.iter().map(|&axis| shape[axis]).collect()
}

pub fn rewrite(function: &mut Function) -> Result<ChannelLastOps> {
    let mut rewriter = Rewriter {
        function,
        twins: HashMap::new(),
        only_channel_last: HashMap::new(),
        moves: HashMap::new(),
        converted: ChannelLastOps::new(),
    };
    let ops = &mut rewriter.function.body.ops;
    if !ops.iter().any(|op| is_windowed(op.kind)) {
        return Ok(rewriter.converted);
    }
    std::mem::take(ops).into_iter().try_for_each(|op| rewriter.rewrite(op))?;
    rewriter.function.body.outputs.clone().into_iter().for_each(|output| rewriter.restore(output));
    Ok(rewriter.converted)
}

fn is_windowed(kind: OpKind) -> bool {
    matches!(kind, OpKind::Conv | OpKind::ConvTranspose | OpKind::MaxPool | OpKind::AvgPool)
}

/// How a value is made from another, where a reader can do that itself.
enum Move {
    Transposed(ValueId, Vec<usize>),
    /// With zeros, by these margins.
    Padded(ValueId, Vec<[usize; 2]>),
}

struct Rewriter<'a> {
    function: &'a mut Function,
    /// The channel-last form of a value, at a rank.
    twins: HashMap<(ValueId, usize), ValueId>,
    /// The values that exist only in that form so far.
    only_channel_last: HashMap<ValueId, ValueId>,
    moves: HashMap<ValueId, Move>,
    converted: ChannelLastOps,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, mut op: Op) -> Result<()> {
        let call = Call::new(self.function, &op);
        if op.kind == OpKind::Pad
            && let Pad { margins, mode: PadMode::Constant, value: 0.0 } = Pad::of(&call)?
            && !has_empty_tensor(&call)
        {
            self.moves.insert(op.results[0], Move::Padded(call.id("x")?, margins));
        }
        let image = op.operands().find(|operand| self.only_channel_last.contains_key(operand));
        if is_windowed(op.kind)
            && let Some(Geometry::Windows(mut conv)) = geometry(&call)
        {
            self.absorb_padding(&mut op, &mut conv);
            self.convert(&mut op, &["x"]);
            self.converted.insert(op.results[0], Geometry::Windows(conv));
        } else if let Some(image) = image
            && op.results.len() == 1
            && !has_empty_tensor(&call)
        {
            self.follow(&mut op, self.function.ty(image).rank())?;
        }
        op.operands().for_each(|operand| self.restore(operand));
        if op.kind == OpKind::Transpose {
            let call = Call::new(self.function, &op);
            let x = call.id("x")?;
            let order = layout::permutation(&call)?;
            // What the model itself held channel-last can stay so.
            if order.len() > 2 && order == to_first(order.len()) && !has_empty_tensor(&call) {
                self.twins.insert((op.results[0], order.len()), x);
                self.only_channel_last.insert(op.results[0], x);
                return Ok(());
            }
            self.moves.insert(op.results[0], Move::Transposed(x, order));
        }
        self.function.body.ops.push(op);
        Ok(())
    }

    /// Has a convolution read what is under a padding with zeros.
    fn absorb_padding(&self, op: &mut Op, conv: &mut Conv) {
        let Some(Move::Padded(source, margins)) = op.arg("x").and_then(|x| self.moves.get(&x)) else {
            return;
        };
        if op.kind != OpKind::Conv || margins[..2] != [[0, 0]; 2] {
            return;
        }
        let windows: [&mut Window; 2] = [&mut conv.width, &mut conv.height];
        for (window, [before, after]) in windows.into_iter().zip(margins[2..].iter().rev()) {
            window.input -= before + after;
            window.pad_before += before;
            window.pad_after += after;
        }
        editing::set_operand(op, "x", *source);
    }

    fn convert(&mut self, op: &mut Op, operands: &[&str]) {
        self.convert_operands(op, operands, self.function.ty(op.results[0]).rank());
        self.convert_result(op);
    }

    fn convert_operands(&mut self, op: &mut Op, names: &[&str], rank: usize) {
        let chosen = op.args.iter_mut().filter(|(name, _)| names.contains(&name.as_str()));
        chosen
            .flat_map(|(_, values)| values)
            .for_each(|value| *value = self.twin(*value, rank, op.origin.clone()));
    }

    fn convert_result(&mut self, op: &mut Op) {
        let result = op.results[0];
        let rank = self.function.ty(op.results[0]).rank();
        op.results[0] = self.new_twin(result, rank);
        self.only_channel_last.insert(result, op.results[0]);
    }

    fn new_twin(&mut self, value: ValueId, rank: usize) -> ValueId {
        let ty = self.function.ty(value);
        let ty = ty.with_shape(permuted(&shape::with_rank(&ty.shape, rank), &to_last(rank)));
        let twin = editing::sibling(self.function, value, ty);
        self.twins.insert((value, rank), twin);
        twin
    }

    fn twin(&mut self, value: ValueId, rank: usize, origin: anekit_mil::Origin) -> ValueId {
        if let Some(&twin) = self.twins.get(&(value, rank)) {
            return twin;
        }
        self.restore(value);
        let twin = self.new_twin(value, rank);
        let ty = self.function.ty(value);
        let full = ty.with_shape(shape::with_rank(&ty.shape, rank));
        if let Some(constant) = self.function.constant(value) {
            let constant = constant.reshape(full.shape);
            // A number or a vector is the same in any layout.
            let moved = if constant.shape().contains(&constant.count()) {
                constant.reshape(&self.function.ty(twin).shape[..])
            } else {
                derived::tensor("channel-last", &[&constant], || constant.permute(&to_last(rank)))
            };
            self.function[twin].constant = Some(Literal::Tensor(moved));
            return twin;
        }
        if let Some(Move::Transposed(source, order)) = self.moves.get(&value)
            && order.len() == rank
        {
            let both = permuted(order, &to_last(rank));
            editing::push_transpose(self.function, *source, &both, twin).origin = origin;
            return twin;
        }
        let mut source = value;
        if *ty != full {
            source = editing::sibling(self.function, value, full);
            editing::push_reshape(self.function, value, source).origin = origin.clone();
        }
        editing::push_transpose(self.function, source, &to_last(rank), twin).origin = origin;
        twin
    }

    /// Makes a value exist in the ordinary layout.
    fn restore(&mut self, value: ValueId) {
        if let Some(twin) = self.only_channel_last.remove(&value) {
            let order = to_first(self.function.ty(value).rank());
            editing::push_transpose(self.function, twin, &order, value);
        }
    }

    fn set(&mut self, op: &mut Op, name: &str, tensor: Tensor) {
        editing::set_attribute(self.function, op, name, tensor);
    }
}

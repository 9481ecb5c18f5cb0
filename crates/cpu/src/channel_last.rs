//! Keeps images channel-last from one convolution to the next.
//!
//! A pixel's channels are then a row of a matrix product, and pooling runs along whole registers. Elementwise
//! ops, joins and reductions follow their operands; any other op gets the ordinary layout back by a transpose.

use std::collections::HashMap;

use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::{Call, layout, reduction, windows};
use anekit_mil::{Function, Literal, Op, OpKind, Result, Tensor, TensorType, ValueId, shape};

use crate::pointwise::{Activation, Binary};

/// The geometry of each op whose `x` and result have become channel-last, by its result.
pub type ChannelLastOps = HashMap<ValueId, Conv>;

/// The geometry of a convolution or pooling that has a kernel.
pub fn geometry(call: &Call) -> Option<Conv> {
    if has_empty_tensor(call) {
        return None;
    }
    match call.op.kind {
        OpKind::Conv => Conv::of(call).ok(),
        OpKind::ConvTranspose => Conv::of_transposed(call).ok(),
        OpKind::MaxPool | OpKind::AvgPool => windows::geometry(call).ok(),
        _ => None,
    }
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

/// Rewrites the ops. Every value keeps its id and type, though some are no longer computed.
pub fn rewrite(function: &mut Function) -> Result<ChannelLastOps> {
    let ops = std::mem::take(&mut function.body.ops);
    let mut rewriter = Rewriter {
        function,
        twins: HashMap::new(),
        only_channel_last: HashMap::new(),
        converted: ChannelLastOps::new(),
    };
    ops.into_iter().try_for_each(|op| rewriter.rewrite(op))?;
    rewriter.function.body.outputs.clone().into_iter().for_each(|output| rewriter.restore(output));
    Ok(rewriter.converted)
}

struct Rewriter<'a> {
    function: &'a mut Function,
    /// The channel-last form of a value, at a rank.
    twins: HashMap<(ValueId, usize), ValueId>,
    /// The values that exist only in that form so far.
    only_channel_last: HashMap<ValueId, ValueId>,
    converted: ChannelLastOps,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, mut op: Op) -> Result<()> {
        let call = Call::new(self.function, &op);
        let geometry = geometry(&call);
        let image = op.operands().find(|operand| self.only_channel_last.contains_key(operand));
        let rank = image.map_or(0, |image| self.function.ty(image).rank());
        let follows = rank > 0 && !has_empty_tensor(&call);
        let keeps_rank = follows && op.results.len() == 1 && call.result_type().rank() == rank;
        let moved = |axes: &[usize]| permuted(&to_first(rank), axes);
        match op.kind {
            _ if geometry.is_some() => {
                self.convert(&mut op, &["x"]);
                self.converted.extend(geometry.map(|geometry| (op.results[0], geometry)));
            }
            _ if keeps_rank && (Activation::of(&call).is_some() || Binary::of(&call).is_some()) => {
                self.convert(&mut op, &["x", "y"]);
            }
            OpKind::Concat if keeps_rank => {
                let axis = to_first(rank)[layout::concat_axis(&call)?];
                self.set(&mut op, "axis", Tensor::scalar(axis as i32));
                self.convert(&mut op, &["values"]);
            }
            OpKind::ReduceMean | OpKind::ReduceSum | OpKind::ReduceMax if follows => {
                let axes = reduction::axes(&call)?;
                // With the channels or all that follows them gone, the rest is in the ordinary order.
                let ends_ordinary = axes.contains(&1) || (2..rank).all(|axis| axes.contains(&axis));
                if keeps_rank || ends_ordinary {
                    self.set(&mut op, "axes", integers(&moved(&axes)));
                    self.convert_operands(&mut op, &["x"], rank);
                }
                if keeps_rank {
                    self.convert_result(&mut op);
                }
            }
            OpKind::Transpose if follows => {
                let order = moved(&layout::permutation(&call)?);
                self.set(&mut op, "perm", integers(&order));
                self.convert_operands(&mut op, &["x"], rank);
            }
            _ => {}
        }
        op.operands().for_each(|operand| self.restore(operand));
        self.function.body.ops.push(op);
        Ok(())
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
        let twin = self.sibling(value, ty);
        self.twins.insert((value, rank), twin);
        twin
    }

    fn sibling(&mut self, value: ValueId, ty: TensorType) -> ValueId {
        self.function.add_value(self.function[value].name.clone(), ty.into(), None)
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
            self.function[twin].constant =
                Some(Literal::Tensor(constant.reshape(full.shape).permute(&to_last(rank))));
            return twin;
        }
        let mut source = value;
        if *ty != full {
            source = self.sibling(value, full.clone());
            self.push(OpKind::Reshape, value, ("shape", &full.shape), source).origin = origin.clone();
        }
        self.push(OpKind::Transpose, source, ("perm", &to_last(rank)), twin).origin = origin;
        twin
    }

    /// Makes a value exist in the ordinary layout.
    fn restore(&mut self, value: ValueId) {
        if let Some(twin) = self.only_channel_last.remove(&value) {
            self.push(OpKind::Transpose, twin, ("perm", &to_first(self.function.ty(value).rank())), value);
        }
    }

    fn push(&mut self, kind: OpKind, x: ValueId, (name, list): (&str, &[usize]), result: ValueId) -> &mut Op {
        let mut op = Op::new(kind, vec![("x".into(), vec![x])], vec![result], Default::default());
        self.set(&mut op, name, integers(list));
        self.function.body.ops.push(op);
        self.function.body.ops.last_mut().expect("it was just pushed")
    }

    fn set(&mut self, op: &mut Op, name: &str, tensor: Tensor) {
        let value =
            self.function.add_value(String::new(), tensor.ty().clone().into(), Some(Literal::Tensor(tensor)));
        op.args.retain(|(other, _)| other != name);
        op.args.push((name.into(), vec![value]));
    }
}

fn integers(list: &[usize]) -> Tensor {
    Tensor::new([list.len()], list.iter().map(|&number| number as i32).collect())
}

//! Keeps images channel-last from one convolution to the next.
//!
//! A pixel's channels are then a row of a matrix product, and pooling runs along whole registers. Elementwise
//! ops, joins and reductions follow their operands; any other op gets the ordinary layout back by a transpose.

use std::collections::HashMap;

use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::{Call, layout, reduction, windows};
use anekit_mil::{Function, Literal, Op, Result, Tensor, TensorType, ValueId, shape};

use crate::kernels::elementwise::{Activation, Binary};

/// The geometry of each op whose `x` and result have become channel-last, by its result.
pub type Turned = HashMap<ValueId, Conv>;

/// The geometry of a convolution or pooling that has a kernel.
pub fn geometry(call: &Call) -> Option<Conv> {
    match call.op.kind.as_str() {
        "conv" => Conv::of(call),
        "conv_transpose" => Conv::of_transposed(call),
        "max_pool" | "avg_pool" => windows::geometry(call),
        _ => return None,
    }
    .ok()
    .filter(|_| !has_empty_tensor(call))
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
pub fn turn_images(function: &mut Function) -> Result<Turned> {
    let ops = std::mem::take(&mut function.body.ops);
    let mut rewriter =
        Rewriter { function, twins: HashMap::new(), owed: HashMap::new(), turned: Turned::new() };
    ops.into_iter().try_for_each(|op| rewriter.rewrite(op))?;
    rewriter.function.body.outputs.clone().into_iter().for_each(|output| rewriter.restore(output));
    Ok(rewriter.turned)
}

struct Rewriter<'a> {
    function: &'a mut Function,
    /// The channel-last form of a value, at a rank.
    twins: HashMap<(ValueId, usize), ValueId>,
    /// The values that exist only in that form so far.
    owed: HashMap<ValueId, ValueId>,
    turned: Turned,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, mut op: Op) -> Result<()> {
        let call = Call::new(self.function, &op);
        let geometry = geometry(&call);
        let image = op.operands().find(|operand| self.owed.contains_key(operand));
        let rank = image.map_or(0, |image| self.function.ty(image).rank());
        let follows = rank > 0 && !has_empty_tensor(&call);
        let keeps_rank = follows && op.results.len() == 1 && call.result_type().rank() == rank;
        let moved = |axes: &[usize]| permuted(&to_first(rank), axes);
        match op.kind.as_str() {
            _ if geometry.is_some() => {
                self.turn(&mut op, &["x"]);
                self.turned.extend(geometry.map(|geometry| (op.results[0], geometry)));
            }
            _ if keeps_rank && (Activation::of(&call).is_some() || Binary::of(&call).is_some()) => {
                self.turn(&mut op, &["x", "y"]);
            }
            "concat" if keeps_rank => {
                let axis = to_first(rank)[layout::concat_axis(&call)?];
                self.set(&mut op, "axis", Tensor::scalar(axis as i32));
                self.turn(&mut op, &["values"]);
            }
            "reduce_mean" | "reduce_sum" | "reduce_max" if follows => {
                let axes = reduction::axes(&call)?;
                // With the channels or all that follows them gone, the rest is in the ordinary order.
                let ends_ordinary = axes.contains(&1) || (2..rank).all(|axis| axes.contains(&axis));
                if keeps_rank || ends_ordinary {
                    self.set(&mut op, "axes", integers(&moved(&axes)));
                    self.turn_operands(&mut op, &["x"], rank);
                }
                if keeps_rank {
                    self.turn_result(&mut op);
                }
            }
            "transpose" if follows => {
                let order = moved(&layout::permutation(&call)?);
                self.set(&mut op, "perm", integers(&order));
                self.turn_operands(&mut op, &["x"], rank);
            }
            _ => {}
        }
        op.operands().for_each(|operand| self.restore(operand));
        self.function.body.ops.push(op);
        Ok(())
    }

    fn turn(&mut self, op: &mut Op, operands: &[&str]) {
        self.turn_operands(op, operands, self.function.ty(op.results[0]).rank());
        self.turn_result(op);
    }

    fn turn_operands(&mut self, op: &mut Op, names: &[&str], rank: usize) {
        let chosen = op.args.iter_mut().filter(|(name, _)| names.contains(&name.as_str()));
        chosen
            .flat_map(|(_, values)| values)
            .for_each(|value| *value = self.twin(*value, rank, op.origin.clone()));
    }

    fn turn_result(&mut self, op: &mut Op) {
        let (result, rank) = (op.results[0], self.function.ty(op.results[0]).rank());
        op.results[0] = self.new_twin(result, rank);
        self.owed.insert(result, op.results[0]);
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
        let (twin, ty) = (self.new_twin(value, rank), self.function.ty(value));
        let full = ty.with_shape(shape::with_rank(&ty.shape, rank));
        if let Some(constant) = self.function.constant(value) {
            self.function[twin].constant =
                Some(Literal::Tensor(constant.reshape(full.shape).permute(&to_last(rank))));
            return twin;
        }
        let mut source = value;
        if *ty != full {
            source = self.sibling(value, full.clone());
            self.push("reshape", value, ("shape", &full.shape), source).origin = origin.clone();
        }
        self.push("transpose", source, ("perm", &to_last(rank)), twin).origin = origin;
        twin
    }

    /// Makes a value exist in the ordinary layout.
    fn restore(&mut self, value: ValueId) {
        if let Some(twin) = self.owed.remove(&value) {
            self.push("transpose", twin, ("perm", &to_first(self.function.ty(value).rank())), value);
        }
    }

    fn push(&mut self, kind: &str, x: ValueId, (name, list): (&str, &[usize]), result: ValueId) -> &mut Op {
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

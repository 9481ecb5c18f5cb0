//! Composites: ops that are defined by how they are decomposed into simpler ones.
//!
//! The one decomposition gives an op's types, its plain evaluation, its work and its rewrite for every device.

use std::collections::HashMap;

use super::{Call, control};
use crate::{Arg, Builder, DType, Function, OpKind, Result, Tensor, TensorType, ValueId, args, invalid};

pub(super) type Decompose = fn(&mut Decomposer) -> Result<Vec<ValueId>>;

#[derive(Clone, Copy)]
pub(super) struct Decomposition {
    /// Whether this use of the op is one that devices never see.
    pub applies: fn(&Call) -> bool,
    pub decompose: Decompose,
}

/// An op as a function of simpler ones.
pub struct Decomposed {
    pub function: Function,
    /// The op's operand behind each of the function's inputs.
    pub arguments: Vec<ValueId>,
}

impl Call<'_> {
    /// Whether simplifying replaces this op by its [decomposition](Self::decomposed).
    pub fn is_composite(&self) -> bool {
        let decomposition = self.definition().ok().and_then(|definition| definition.decomposition);
        decomposition.is_some_and(|decomposition| (decomposition.applies)(self))
    }

    pub fn decomposed(&self) -> Result<Decomposed> {
        let decomposition =
            self.definition()?.decomposition.ok_or_else(|| invalid!("this op has no simpler form"))?;
        let mut decomposer = Decomposer {
            call: *self,
            builder: Builder::new("decomposition"),
            copies: HashMap::new(),
            arguments: Vec::new(),
        };
        let results = (decomposition.decompose)(&mut decomposer)?;
        Ok(Decomposed { function: decomposer.builder.finish_with(results), arguments: decomposer.arguments })
    }
}

pub(super) fn types(call: &Call) -> Result<Vec<TensorType>> {
    let function = call.decomposed()?.function;
    Ok(function.body.outputs.iter().map(|&output| function.ty(output).clone()).collect())
}

pub(super) fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let Decomposed { function, arguments } = call.decomposed()?;
    let arguments = arguments.into_iter().map(|id| call.value(id).cloned()).collect::<Result<_>>()?;
    control::run_body(&function, arguments)
}

pub(super) fn macs(call: &Call) -> Result<usize> {
    let function = call.decomposed()?.function;
    Ok(function.computations().map(|op| Call::new(&function, op).macs()).sum())
}

/// Builds the decomposition of one op.
pub(super) struct Decomposer<'a> {
    pub call: Call<'a>,
    builder: Builder,
    copies: HashMap<ValueId, ValueId>,
    arguments: Vec<ValueId>,
}

impl Decomposer<'_> {
    /// The op's operand of this name.
    pub fn get(&mut self, name: &str) -> Result<ValueId> {
        self.import(self.call.id(name)?)
    }

    pub fn optional(&mut self, name: &str) -> Result<Option<ValueId>> {
        self.call.op.arg(name).map(|operand| self.import(operand)).transpose()
    }

    pub fn list(&mut self, name: &str) -> Result<Vec<ValueId>> {
        self.call.op.list(name).iter().map(|&operand| self.import(operand)).collect()
    }

    fn import(&mut self, operand: ValueId) -> Result<ValueId> {
        if let Some(literal) = &self.call.function[operand].constant {
            return Ok(self.builder.constant(literal.clone()));
        }
        if let Some(&copy) = self.copies.get(&operand) {
            return Ok(copy);
        }
        let name = format!("operand_{}", self.arguments.len());
        let copy = self.builder.input(&name, self.call.function[operand].ty.clone())?;
        self.copies.insert(operand, copy);
        self.arguments.push(operand);
        Ok(copy)
    }

    pub fn shape(&self, x: ValueId) -> Vec<usize> {
        self.builder.ty(x).shape.clone()
    }

    pub fn dtype(&self, x: ValueId) -> DType {
        self.builder.ty(x).dtype
    }

    pub fn op(&mut self, kind: OpKind, args: Vec<(&str, Arg)>) -> Result<ValueId> {
        self.builder.op(kind, args)
    }

    pub fn unary(&mut self, kind: OpKind, x: ValueId) -> Result<ValueId> {
        self.op(kind, args![x = x])
    }

    pub fn binary(&mut self, kind: OpKind, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.op(kind, args![x = x, y = y])
    }

    pub fn scalar(&mut self, dtype: DType, number: f64) -> ValueId {
        self.builder.tensor(Tensor::from_numbers(TensorType::new(dtype, []), [number]))
    }

    /// A binary op whose second operand is a number.
    pub fn with(&mut self, kind: OpKind, x: ValueId, number: f64) -> Result<ValueId> {
        let y = self.scalar(self.dtype(x), number);
        self.binary(kind, x, y)
    }

    pub fn clip(&mut self, x: ValueId, low: f64, high: f64) -> Result<ValueId> {
        let [low, high] = [low, high].map(|bound| self.scalar(self.dtype(x), bound));
        self.op(OpKind::Clip, args![x = x, alpha = low, beta = high])
    }

    pub fn cast(&mut self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.op(OpKind::Cast, args![x = x, dtype = dtype.name()]) }
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.shape(x) == shape { Ok(x) } else { self.op(OpKind::Reshape, args![x = x, shape = shape]) }
    }

    pub fn transpose(&mut self, x: ValueId, order: &[usize]) -> Result<ValueId> {
        if order.is_sorted() { Ok(x) } else { self.op(OpKind::Transpose, args![x = x, perm = order]) }
    }

    /// Views `x` as `parts`, reorders those axes, and views the result as `shape`.
    pub fn shuffle(
        &mut self,
        x: ValueId,
        parts: &[usize],
        order: &[usize],
        shape: &[usize],
    ) -> Result<ValueId> {
        let parted = self.reshape(x, parts)?;
        let reordered = self.transpose(parted, order)?;
        self.reshape(reordered, shape)
    }

    /// Repeats the axes of extent 1 up to `shape`, which has the same rank.
    pub fn broadcast(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        let own = self.shape(x);
        let reps: Vec<_> =
            own.iter().zip(shape).map(|(own, &all)| if *own == all { 1 } else { all }).collect();
        if own == shape { Ok(x) } else { self.op(OpKind::Tile, args![x = x, reps = &reps[..]]) }
    }

    pub fn narrow(&mut self, x: ValueId, axis: usize, start: usize, length: usize) -> Result<ValueId> {
        let mut size = self.shape(x);
        if (start, length) == (0, size[axis]) {
            return Ok(x);
        }
        let mut begin = vec![0; size.len()];
        (begin[axis], size[axis]) = (start, length);
        self.op(OpKind::SliceBySize, args![x = x, begin = &begin[..], size = &size[..]])
    }

    /// `count` elements of one axis, `step` apart.
    pub fn every(
        &mut self,
        x: ValueId,
        axis: usize,
        start: usize,
        step: usize,
        count: usize,
    ) -> Result<ValueId> {
        if step == 1 || count <= 1 {
            return self.narrow(x, axis, start, count);
        }
        let mut end = self.shape(x);
        let mut begin = vec![0; end.len()];
        let mut stride = vec![1; end.len()];
        (begin[axis], end[axis], stride[axis]) = (start, start + (count - 1) * step + 1, step);
        self.op(OpKind::SliceByIndex, args![x = x, begin = &begin[..], end = &end[..], stride = &stride[..]])
    }

    /// Adds zeros at both ends of one axis.
    pub fn pad(&mut self, x: ValueId, axis: usize, before: usize, after: usize) -> Result<ValueId> {
        let mut margins = vec![0; 2 * (self.shape(x).len() - axis)];
        (margins[0], margins[1]) = (before, after);
        if before + after == 0 { Ok(x) } else { self.op(OpKind::Pad, args![x = x, pad = &margins[..]]) }
    }

    pub fn concat(&mut self, parts: Vec<ValueId>, axis: usize) -> Result<ValueId> {
        if let [only] = parts[..] {
            Ok(only)
        } else {
            self.op(OpKind::Concat, args![values = parts, axis = axis])
        }
    }

    /// An operand with one entry for each channel (axis 1) of `x`, shaped to broadcast with it.
    pub fn per_channel(&mut self, name: &str, dtype: DType) -> Result<ValueId> {
        let x = &self.call.ty("x")?.shape;
        crate::ensure!(x.len() >= 2, "`x` needs a batch axis and a channel axis, but is {x:?}");
        self.call.check_optional(name, &x[1..2])?;
        let mut shape = vec![1; x.len()];
        shape[1] = x[1];
        let vector = self.get(name)?;
        let vector = self.cast(vector, dtype)?;
        self.reshape(vector, &shape)
    }
}

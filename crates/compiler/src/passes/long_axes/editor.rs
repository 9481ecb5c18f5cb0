//! Writes a function's body anew. Its values stay, so an op that does not change is simply kept.

use std::collections::HashSet;

use anekit_mil::ops::Call;
use anekit_mil::{
    Arg, Function, Literal, Op, OpKind, Origin, Result, Tensor, TensorType, ValueId, args, derived,
};

pub struct Editor {
    function: Function,
    names: HashSet<String>,
    /// The name and the origin of the op that is being replaced.
    stem: String,
    origin: Origin,
}

impl Editor {
    pub fn new(source: &Function) -> Self {
        let mut function = source.clone();
        function.body.ops.clear();
        let names = function.values.iter().map(|value| value.name.clone()).collect();
        Self { function, names, stem: String::new(), origin: Origin::default() }
    }

    pub fn finish(self) -> Function {
        self.function
    }

    pub fn begin(&mut self, op: &Op) {
        self.stem = op.results.first().map(|&result| self.function[result].name.clone()).unwrap_or_default();
        self.origin = op.origin.clone();
    }

    pub fn keep(&mut self, op: Op) {
        self.function.body.ops.push(op);
    }

    pub fn ty(&self, value: ValueId) -> &TensorType {
        self.function.ty(value)
    }

    pub fn shape(&self, value: ValueId) -> Vec<usize> {
        self.ty(value).shape.clone()
    }

    fn literal(&mut self, literal: Literal) -> ValueId {
        self.function.add_value(String::new(), literal.ty(), Some(literal))
    }

    pub fn tensor(&mut self, tensor: Tensor) -> ValueId {
        self.literal(Literal::Tensor(tensor))
    }

    /// One number, of the type that `like` has.
    pub fn number(&mut self, number: f64, like: ValueId) -> ValueId {
        self.tensor(Tensor::from_numbers(self.ty(like).with_shape([]), [number]))
    }

    /// Appends an op, or gives a constant if all its operands are.
    pub fn op(&mut self, kind: OpKind, args: Vec<(&str, Arg)>) -> Result<ValueId> {
        self.like(&Op::new(kind, Vec::new(), Vec::new(), Origin::default()), args)
    }

    /// Appends an op with some of its arguments changed. One that is given as absent is dropped.
    pub fn like(&mut self, model: &Op, args: Vec<(&str, Arg)>) -> Result<ValueId> {
        let mut op = Op::new(model.kind, model.args.clone(), Vec::new(), self.origin.clone());
        for (name, arg) in args {
            op.args.retain(|(known, _)| known != name);
            match arg {
                Arg::Values(values) => op.args.push((name.into(), values)),
                Arg::Literal(literal) => op.args.push((name.into(), vec![self.literal(literal)])),
                Arg::Absent => {}
            }
        }
        op.args.sort();
        let ty = Call::new(&self.function, &op).infer()?.remove(0);
        let mut name = format!("{}_rows_{}", self.stem, self.function.values.len());
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        let result = self.function.add_value(name, ty.into(), None);
        op.results.push(result);
        let is_constant = op.operands().all(|operand| self.function[operand].constant.is_some());
        if is_constant && !op.kind.is(anekit_mil::ops::Class::Weight) {
            let folded = derived::fold(&Call::new(&self.function, &op))?.remove(0);
            return Ok(self.tensor(folded));
        }
        self.keep(op);
        Ok(result)
    }

    /// Makes `value` of the old body from the elements of `whole`, which is a constant or the last op's result.
    pub fn rename(&mut self, whole: ValueId, value: ValueId) -> Result<()> {
        let shape = self.shape(value);
        let made = match shape[..] {
            [] => self.op(OpKind::Squeeze, args![x = whole])?,
            _ => self.reshape(whole, &shape)?,
        };
        match self.function.body.ops.last_mut() {
            Some(op) if op.results == [made] => op.results = vec![value],
            _ => self.function[value].constant = self.function[made].constant.clone(),
        }
        Ok(())
    }

    pub fn binary(&mut self, kind: OpKind, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.op(kind, args![x = x, y = y])
    }

    pub fn scale(&mut self, x: ValueId, factor: f64) -> Result<ValueId> {
        if factor == 1.0 {
            return Ok(x);
        }
        let factor = self.number(factor, x);
        self.binary(OpKind::Mul, x, factor)
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        match self.function.constant(x) {
            _ if self.ty(x).shape == shape => Ok(x),
            Some(constant) => Ok(self.tensor(constant.reshape(shape))),
            None => self.op(OpKind::Reshape, args![x = x, shape = shape]),
        }
    }

    /// Replaces `count` axes from `axis` on by others that have the same elements.
    pub fn regroup_axes(
        &mut self,
        x: ValueId,
        axis: usize,
        count: usize,
        extents: &[usize],
    ) -> Result<ValueId> {
        let mut shape = self.shape(x);
        shape.splice(axis..axis + count, extents.iter().copied());
        self.reshape(x, &shape)
    }

    pub fn join(&mut self, parts: Vec<ValueId>, axis: usize) -> Result<ValueId> {
        match parts[..] {
            [only] => Ok(only),
            _ => self.op(OpKind::Concat, args![values = parts, axis = axis]),
        }
    }

    /// A constant of one number, shaped as `like` but for one axis.
    pub fn filled(&mut self, like: ValueId, axis: usize, extent: usize, number: f64) -> ValueId {
        let mut ty = self.ty(like).clone();
        ty.shape[axis] = extent;
        let one = Tensor::from_numbers(ty.with_shape([]), [number]);
        self.tensor(derived::tensor(&format!("filled {ty}"), &[&one], || one.broadcast_to(&ty.shape)))
    }

    /// `length` positions of an axis from `start` on. Those outside it hold zeros.
    pub fn window(&mut self, x: ValueId, axis: usize, start: isize, length: usize) -> Result<ValueId> {
        let mut size = self.shape(x);
        let extent = size[axis] as isize;
        let first = start.clamp(0, extent);
        let inside = ((start + length as isize).clamp(0, extent) - first) as usize;
        if inside == 0 {
            return Ok(self.filled(x, axis, length, 0.0));
        }
        let mut part = x;
        if inside < size[axis] {
            let mut begin = vec![0; size.len()];
            begin[axis] = first as usize;
            size[axis] = inside;
            part = self.op(OpKind::SliceBySize, args![x = x, begin = &begin[..], size = &size[..]])?;
        }
        let before = (first - start) as usize;
        let mut parts = vec![part];
        for (place, margin) in [(1, length - before - inside), (0, before)] {
            if margin > 0 {
                parts.insert(place, self.filled(x, axis, margin, 0.0));
            }
        }
        self.join(parts, axis)
    }
}

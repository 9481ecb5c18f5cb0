//! Appends the engine's ops: fp16, rank 4, and a named constant for every attribute.
//!
//! Ops that Apple's compiler takes in some forms only have a method that picks a witnessed one, in
//! [`arithmetic`](super::arithmetic), [`slices`](super::slices), [`transposes`](super::transposes) and
//! [`products`](super::products).

use std::collections::HashSet;

use anekit_mil::ops::{Call, has_operands_as_attributes};
use anekit_mil::{
    Arg, DType, Function, Literal, Op, Result, Tensor, TensorType, ValueId, args, ensure, f16, shape,
};

use super::Lowerer;

/// Below this, fp16 keeps fewer than five bits of a number.
const SMALLEST_USABLE: f32 = 1.0 / (1 << 20) as f32;

/// Converts a constant to fp16, unless its values would not survive.
pub fn to_fp16(tensor: &Tensor) -> Result<Tensor> {
    let largest =
        tensor.to_f32().iter().filter(|x| x.is_finite()).fold(0f32, |largest, x| largest.max(x.abs()));
    ensure!(
        largest <= f16::MAX.to_f32() && (largest == 0.0 || largest >= SMALLEST_USABLE),
        "a constant of magnitude {largest:e} is outside the range of fp16"
    );
    Ok(tensor.cast(DType::Fp16))
}

/// A function as all the programs known to run are written: nothing in it goes unread, and each op repeats its
/// result's name as an attribute.
pub fn finished(function: &Function) -> Function {
    let mut function = function.clone();
    let mut ops = std::mem::take(&mut function.body.ops);
    for op in &mut ops {
        // Such an op spells its operands out, which would leave their named constants unread.
        if has_operands_as_attributes(&op.kind, op.args.iter().map(|(name, _)| name.as_str())) {
            for operand in op.args.iter_mut().flat_map(|(_, operands)| operands) {
                let named = function[*operand].clone();
                *operand = function.add_value(String::new(), named.ty, named.constant);
            }
        }
    }
    function.body.ops = ops;
    let mut function = crate::passes::prune(&function);
    let read: HashSet<_> = function.body.ops.iter().flat_map(Op::operands).collect();
    function.body.inputs.retain(|input| read.contains(input));
    for op in &mut function.body.ops {
        op.attributes = vec![("name".into(), Literal::Text(function.values[op.results[0].0].name.clone()))];
    }
    function
}

impl Lowerer<'_, '_> {
    /// A scalar counts as having four axes of one element.
    pub(super) fn shape(&self, x: ValueId) -> [usize; 4] {
        shape::with_rank(&self.builder.ty(x).shape, 4).try_into().expect("tensors on the engine have rank 4")
    }

    pub(super) fn is_constant(&self, x: ValueId) -> bool {
        self.builder.function().constant(x).is_some()
    }

    /// The number that `x` is, if it is a scalar.
    pub(super) fn as_scalar(&self, x: ValueId) -> Option<f64> {
        let constant = self.builder.function().constant(x)?;
        (constant.ty().rank() == 0).then(|| constant.to_f64()[0])
    }

    /// The op that made `x`, if it is of one of these kinds.
    pub(super) fn maker(&self, x: ValueId, kinds: &[&str]) -> Option<&Op> {
        let op = &self.builder.function().body.ops[*self.makers.get(&x)?];
        kinds.contains(&op.kind.as_str()).then_some(op)
    }

    /// Appends an op, or finds the same one made earlier. An op on constants alone gives a constant.
    pub(super) fn emit(&mut self, kind: &str, mut args: Vec<(&str, Arg)>) -> Result<ValueId> {
        let mut operands = Vec::new();
        for (_, arg) in &mut args {
            if let Arg::Literal(literal) = arg {
                *arg = self.builder.constant(literal.clone()).into();
            }
            if let Arg::Values(values) = arg {
                operands.extend_from_slice(values);
            }
        }
        self.once(kind.into(), &operands, |this| {
            let result = this.builder.op(kind, args)?;
            let function = this.builder.function();
            let index = function.body.ops.len() - 1;
            if operands.iter().any(|&operand| function[operand].constant.is_none()) {
                this.makers.insert(result, index);
                return Ok(result);
            }
            let folded = Call::new(function, &function.body.ops[index]).evaluate()?.swap_remove(0);
            let folded = folded.cast(function.ty(result).dtype);
            Ok(match folded.ty().rank() {
                0 if folded.dtype() == DType::Fp16 => this.scalar(folded.to_f64()[0]),
                _ => this.builder.tensor(folded),
            })
        })
    }

    /// Makes a value the first time that it is asked for under this name and these operands.
    pub(super) fn once(
        &mut self,
        name: String,
        operands: &[ValueId],
        make: impl FnOnce(&mut Self) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let key = (name, operands.to_vec());
        if let Some(&known) = self.made.get(&key) {
            return Ok(known);
        }
        let result = make(self)?;
        self.made.insert(key, result);
        Ok(result)
    }

    /// Infinity has only been seen in the weight file, so it becomes a tensor of one element.
    pub(super) fn scalar(&mut self, value: f64) -> ValueId {
        let half = f16::from_f64(value);
        self.builder.tensor(if half.is_finite() {
            Tensor::scalar(half)
        } else {
            Tensor::new([1; 4], vec![half])
        })
    }

    pub(super) fn constant(&mut self, tensor: &Tensor, shape: [usize; 4]) -> Result<ValueId> {
        Ok(self.builder.tensor(to_fp16(tensor)?.reshape(shape)))
    }

    /// A constant that is one number throughout.
    pub(super) fn filled(&mut self, shape: [usize; 4], number: f64) -> Result<ValueId> {
        self.once(format!("{shape:?} of {number}"), &[], |this| {
            let ty = TensorType::new(DType::Fp16, shape);
            Ok(this.builder.tensor(Tensor::new(shape, vec![f16::from_f64(number); ty.count()])))
        })
    }

    pub(super) fn unary(&mut self, kind: &str, x: ValueId) -> Result<ValueId> {
        let y = self.emit(kind, args![x = x])?;
        self.unsigned.extend(matches!(kind, "abs" | "relu" | "exp" | "exp2" | "sqrt").then_some(y));
        Ok(y)
    }

    /// `log`, `rsqrt` or `inverse` of `x + epsilon`. They do not compile without the argument (R-EPSILON).
    pub(super) fn with_epsilon(&mut self, kind: &str, x: ValueId, epsilon: f64) -> Result<ValueId> {
        self.emit(kind, args![x = x, epsilon = f16::from_f64(epsilon)])
    }

    /// What `x` is a reshape of, or else itself.
    pub(super) fn before_reshape(&self, x: ValueId) -> ValueId {
        self.maker(x, &["reshape"]).and_then(|reshape| reshape.arg("x")).unwrap_or(x)
    }

    pub(super) fn reshape(&mut self, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        // A reshape can be a copy on the engine, so two in a row are one.
        let source = self.before_reshape(x);
        if let Some(ready) = [x, source].into_iter().find(|&tensor| self.builder.ty(tensor).shape == shape) {
            return Ok(ready);
        }
        self.emit("reshape", args![x = source, shape = shape])
    }
}

//! Appends the engine's ops: fp16, rank 4, and a named constant for every attribute.
//!
//! Ops that Apple's compiler takes in some forms only have a method that picks a witnessed one, in
//! [`arithmetic`](super::arithmetic), [`slices`](super::slices), [`transposes`](super::transposes) and
//! [`products`](super::products).

use anekit_mil::ops::Call;
use anekit_mil::{Arg, DType, Op, OpKind, Result, Tensor, TensorType, ValueId, args, f16, shape};

use super::Lowerer;
use crate::fp16::to_fp16;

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
    pub(super) fn producer(&self, x: ValueId, kinds: &[OpKind]) -> Option<&Op> {
        let op = &self.builder.function().body.ops[*self.producers.get(&x)?];
        kinds.contains(&op.kind).then_some(op)
    }

    /// Appends an op, or finds the same one made earlier. An op on constants alone gives a constant.
    pub(super) fn emit(&mut self, kind: OpKind, mut args: Vec<(&str, Arg)>) -> Result<ValueId> {
        let mut operands = Vec::new();
        for (_, arg) in &mut args {
            if let Arg::Literal(literal) = arg {
                *arg = self.builder.constant(literal.clone()).into();
            }
            if let Arg::Values(values) = arg {
                operands.extend_from_slice(values);
            }
        }
        self.once(kind.to_string(), &operands, |this| {
            let result = this.builder.op(kind, args)?;
            let function = this.builder.function();
            let index = function.body.ops.len() - 1;
            if operands.iter().any(|&operand| function[operand].constant.is_none()) {
                this.producers.insert(result, index);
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

    pub(super) fn unary(&mut self, kind: OpKind, x: ValueId) -> Result<ValueId> {
        let y = self.emit(kind, args![x = x])?;
        self.unsigned.extend(
            matches!(kind, OpKind::Abs | OpKind::Relu | OpKind::Exp | OpKind::Exp2 | OpKind::Sqrt)
                .then_some(y),
        );
        Ok(y)
    }

    /// `log`, `rsqrt` or `inverse` of `x + epsilon`. They do not compile without the argument (R-EPSILON).
    pub(super) fn with_epsilon(&mut self, kind: OpKind, x: ValueId, epsilon: f64) -> Result<ValueId> {
        self.emit(kind, args![x = x, epsilon = f16::from_f64(epsilon)])
    }

    /// What `x` is a reshape of, or else itself.
    pub(super) fn before_reshape(&self, x: ValueId) -> ValueId {
        self.producer(x, &[OpKind::Reshape]).and_then(|reshape| reshape.arg("x")).unwrap_or(x)
    }

    pub(super) fn reshape(&mut self, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        // A reshape can be a copy on the engine, so two in a row are one.
        let source = self.before_reshape(x);
        if let Some(ready) = [x, source].into_iter().find(|&tensor| self.builder.ty(tensor).shape == shape) {
            return Ok(ready);
        }
        self.emit(OpKind::Reshape, args![x = source, shape = shape])
    }
}

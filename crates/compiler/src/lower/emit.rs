//! The engine's ops, each spelt in its proven form: fp16, rank 4, and a named constant for every attribute.

use anekit_mil::{Arg, DType, Function, Literal, Result, Tensor, ValueId, args, ensure, f16};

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

/// Repeats each result's name as its op's `name` attribute, as all the programs known to run do.
pub fn with_name_attributes(mut function: Function) -> Function {
    for op in &mut function.body.ops {
        op.attributes = vec![("name".into(), Literal::Text(function.values[op.results[0].0].name.clone()))];
    }
    function
}

impl Lowerer<'_, '_> {
    pub(super) fn shape(&self, x: ValueId) -> [usize; 4] {
        self.builder.ty(x).shape[..].try_into().expect("tensors on the engine have rank 4")
    }

    /// Appends an op, or finds the same one made earlier.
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
        self.once(kind.into(), &operands, |this| this.builder.op(kind, args))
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

    pub(super) fn scalar(&mut self, value: f64) -> ValueId {
        self.builder.tensor(Tensor::scalar(f16::from_f64(value)))
    }

    pub(super) fn constant(&mut self, tensor: &Tensor, shape: [usize; 4]) -> Result<ValueId> {
        Ok(self.builder.tensor(to_fp16(tensor)?.reshape(shape)))
    }

    pub(super) fn unary(&mut self, kind: &str, x: ValueId) -> Result<ValueId> {
        let y = self.emit(kind, args![x = x])?;
        self.unsigned.extend(matches!(kind, "abs" | "relu" | "exp" | "sqrt").then_some(y));
        Ok(y)
    }

    pub(super) fn binary(&mut self, kind: &str, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.emit(kind, args![x = x, y = y])
    }

    pub(super) fn with_scalar(&mut self, kind: &str, x: ValueId, y: f64) -> Result<ValueId> {
        let y = self.scalar(y);
        self.binary(kind, x, y)
    }

    pub(super) fn scale(&mut self, x: ValueId, factor: f64) -> Result<ValueId> {
        if factor == 1.0 { Ok(x) } else { self.with_scalar("mul", x, factor) }
    }

    pub(super) fn reshape(&mut self, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        // A reshape can be a copy on the engine, so two in a row are one.
        let source = self.made.get(&("reshaped from".into(), vec![x])).copied().unwrap_or(x);
        if let Some(ready) = [x, source].into_iter().find(|&tensor| self.shape(tensor) == shape) {
            return Ok(ready);
        }
        let reshaped = self.emit("reshape", args![x = source, shape = shape])?;
        self.made.insert(("reshaped from".into(), vec![reshaped]), source);
        Ok(reshaped)
    }

    /// Views `x` as `shape` and swaps the last two axes, the one transpose that is widely proven.
    pub(super) fn swap(&mut self, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        let x = self.reshape(x, shape)?;
        self.emit("transpose", args![x = x, perm = [0, 1, 3, 2]])
    }

    pub(super) fn narrow(&mut self, x: ValueId, axis: usize, start: usize, length: usize) -> Result<ValueId> {
        let (mut begin, mut size) = ([0; 4], self.shape(x));
        (begin[axis], size[axis]) = (start, length);
        if size == self.shape(x) {
            Ok(x)
        } else {
            self.emit("slice_by_size", args![x = x, begin = begin, size = size])
        }
    }

    pub(super) fn join(&mut self, parts: &[ValueId], axis: usize) -> Result<ValueId> {
        // Apple's compiler slows sharply when a dozen branches meet in one op (R-FAN-IN).
        const MOST_BRANCHES: usize = 8;
        match parts {
            [only] => Ok(*only),
            _ if parts.len() <= MOST_BRANCHES => {
                self.emit("concat", args![values = parts.to_vec(), axis = axis, interleave = false])
            }
            _ => {
                let groups = parts
                    .chunks(MOST_BRANCHES)
                    .map(|group| self.join(group, axis))
                    .collect::<Result<Vec<_>>>()?;
                self.join(&groups, axis)
            }
        }
    }

    pub(super) fn reduce(&mut self, kind: &str, x: ValueId, axis: usize) -> Result<ValueId> {
        if self.shape(x)[axis] == 1 {
            Ok(x)
        } else {
            self.emit(kind, args![x = x, axes = [axis], keep_dims = true])
        }
    }

    pub(super) fn sum(&mut self, terms: &[ValueId]) -> Result<ValueId> {
        terms[1..].iter().try_fold(terms[0], |sum, &term| self.binary("add", sum, term))
    }

    pub(super) fn product(
        &mut self,
        x: ValueId,
        y: ValueId,
        [transpose_x, transpose_y]: [bool; 2],
    ) -> Result<ValueId> {
        self.emit("matmul", args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])
    }
}

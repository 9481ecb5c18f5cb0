//! A tensor of the function under construction, with the ops that translations are spelt in.

use anekit_mil::{Arg, DType, OpKind, Result, Tensor, TensorType, ValueId, args, ensure, invalid, shape};

use super::emitter::Emitter;

#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub emitter: &'a Emitter,
    pub id: ValueId,
}

impl From<Value<'_>> for Arg {
    fn from(value: Value) -> Self {
        value.id.into()
    }
}

/// A value, or a number that takes the type of the value that it meets.
pub trait Operand<'a>: Copy {
    fn beside(self, other: Value<'a>) -> Value<'a>;
}

impl<'a> Operand<'a> for Value<'a> {
    fn beside(self, _: Value<'a>) -> Value<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, other: Value<'a>) -> Value<'a> {
        other.emitter.tensor(Tensor::from_numbers(TensorType::new(other.dtype(), []), [self]))
    }
}

/// Keeps later arithmetic from overflowing. No extent comes near the bound, so "to the end" keeps its meaning.
pub fn bounded(integer: impl Into<i128>) -> i64 {
    integer.into().clamp(i32::MIN.into(), i32::MAX.into()) as i64
}

macro_rules! unary {
    ($($name:ident = $kind:ident),+) => {
        $(pub fn $name(self) -> Result<Self> { self.unary(OpKind::$kind) })+
    };
}

macro_rules! binary {
    ($($name:ident = $kind:ident),+) => {
        $(pub fn $name(self, other: impl Operand<'a>) -> Result<Self> { self.binary(OpKind::$kind, other) })+
    };
}

impl<'a> Value<'a> {
    pub fn ty(self) -> TensorType {
        self.emitter.ty(self.id)
    }

    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    pub fn shape(self) -> Vec<usize> {
        self.ty().shape
    }

    pub fn rank(self) -> usize {
        self.ty().rank()
    }

    pub fn count(self) -> usize {
        self.ty().count()
    }

    /// The extents of a tensor that must have `N` axes.
    pub fn dims<const N: usize>(self) -> Result<[usize; N]> {
        self.shape().try_into().map_err(|shape| invalid!("expected a tensor of {N} axes, not {shape:?}"))
    }

    /// The shape of a tensor that must have at least `rank` axes.
    pub fn shape_from_rank(self, rank: usize) -> Result<Vec<usize>> {
        let shape = self.shape();
        ensure!(shape.len() >= rank, "expected a tensor of at least {rank} axes, not {shape:?}");
        Ok(shape)
    }

    pub fn axis(self, axis: i64) -> Result<usize> {
        shape::axis(axis, self.rank())
    }

    /// The axes of a list, in which ONNX Runtime lets one be named twice.
    pub fn distinct_axes(self, axes: &[i64]) -> Result<Vec<usize>> {
        let axes =
            axes.iter().map(|&axis| self.axis(axis)).collect::<Result<std::collections::BTreeSet<_>>>()?;
        Ok(axes.into_iter().collect())
    }

    pub fn constant(self) -> Option<Tensor> {
        self.emitter.constant_of(self.id)
    }

    /// Unlike [`constant`](Self::constant), this leaves a quantised one unexpanded.
    pub fn is_constant(self) -> bool {
        self.emitter.quantized(self.id).is_some() || self.constant().is_some()
    }

    /// The elements, which decide a shape. See [`Emitter::known`].
    pub fn known(self) -> Result<Tensor> {
        self.emitter.known(self.id)
    }

    pub fn known_integers(self) -> Result<Vec<i64>> {
        let tensor = self.known()?;
        ensure!(!tensor.dtype().is_float(), "expected integers, not {}", tensor.ty());
        Ok((0..tensor.count()).map(|index| bounded(tensor.integer(index))).collect())
    }

    pub fn known_number(self) -> Result<f64> {
        ensure!(self.count() == 1, "expected one number, not {}", self.ty());
        Ok(self.known()?.to_f64()[0])
    }

    pub fn known_integer(self) -> Result<i64> {
        Ok(bounded(self.known_number()? as i64))
    }

    /// The one element of a constant that has just one.
    pub fn constant_number(self) -> Option<f64> {
        self.constant().filter(|tensor| tensor.count() == 1).map(|tensor| tensor.to_f64()[0])
    }

    /// Applies an op whose first operand is `x`.
    pub fn apply(self, kind: OpKind, mut args: Vec<(&str, Arg)>) -> Result<Self> {
        args.push(("x", self.into()));
        self.emitter.op(kind, args)
    }

    pub fn unary(self, kind: OpKind) -> Result<Self> {
        self.apply(kind, Vec::new())
    }

    pub fn binary(self, kind: OpKind, other: impl Operand<'a>) -> Result<Self> {
        self.apply(kind, args![y = other.beside(self)])
    }

    unary!(abs = Abs, exp = Exp, floor = Floor, round = Round, sigmoid = Sigmoid, sign = Sign);
    unary!(sqrt = Sqrt, square = Square, tanh = Tanh, logical_not = LogicalNot);
    binary!(add = Add, sub = Sub, mul = Mul, div = RealDiv, floor_div = FloorDiv, modulo = Mod);
    binary!(pow = Pow, max = Maximum, min = Minimum, and = LogicalAnd, or = LogicalOr);
    binary!(equals = Equal, differs = NotEqual, below = Less, above = Greater);
    binary!(at_most = LessEqual, at_least = GreaterEqual);

    pub fn log(self) -> Result<Self> {
        self.apply(OpKind::Log, args![epsilon = 0f32])
    }

    /// The floats that the results of `DynamicQuantizeLinear` stand for.
    pub fn rounded(self) -> Result<Self> {
        self.emitter.once(OpKind::DynamicRound, self.id)
    }

    pub fn is_rounded(self) -> bool {
        self.emitter.is_made_by(self.id, OpKind::DynamicRound)
    }

    pub fn negate(self) -> Result<Self> {
        if self.dtype().is_float() { self.mul(-1.0) } else { self.taken_from(0.0) }
    }

    /// `number - self`.
    pub fn taken_from(self, number: f64) -> Result<Self> {
        number.beside(self).sub(self)
    }

    pub fn scale(self, factor: f64) -> Result<Self> {
        if factor == 1.0 { Ok(self) } else { self.mul(factor) }
    }

    pub fn add_optional(self, other: Option<Self>) -> Result<Self> {
        other.map_or(Ok(self), |other| self.add(other))
    }

    pub fn clamp(self, low: f64, high: f64) -> Result<Self> {
        self.max(low)?.min(high)
    }

    /// This value where `condition` holds, and `other` elsewhere.
    pub fn only_where(self, condition: Self, other: impl Operand<'a>) -> Result<Self> {
        self.emitter.op(OpKind::Select, args![cond = condition, a = self, b = other.beside(self)])
    }

    /// An integer that does not fit another integer type keeps its low bits.
    pub fn cast(self, dtype: DType) -> Result<Self> {
        match self.constant() {
            _ if self.dtype() == dtype => Ok(self),
            // No op takes elements narrower than a byte.
            Some(packed) if packed.dtype().bits() < 8 => {
                self.emitter.tensor(packed.cast(DType::Int8)).cast(dtype)
            }
            _ => self.apply(OpKind::Cast, args![dtype = dtype.name()]),
        }
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let ty = self.ty();
        ensure!(
            shape::checked_count(shape)? == ty.count(),
            "cannot reshape {:?}, which has {} elements, to {shape:?}",
            ty.shape,
            ty.count()
        );
        match self.constant() {
            _ if ty.shape == shape => Ok(self),
            Some(constant) => Ok(self.emitter.tensor(constant.reshape(shape))),
            None if ty.count() == 0 => Ok(self.emitter.tensor(Tensor::zeros(ty.with_shape(shape)))),
            None if shape.is_empty() => self.unary(OpKind::Squeeze),
            None => self.apply(OpKind::Reshape, args![shape = shape]),
        }
    }

    pub fn flatten(self) -> Result<Self> {
        self.reshape(&[self.count()])
    }

    pub fn insert_axis(self, axis: usize) -> Result<Self> {
        let mut shape = self.shape_from_rank(axis)?;
        shape.insert(axis, 1);
        self.reshape(&shape)
    }

    /// Shapes a vector to broadcast along one axis of a tensor of `rank` axes.
    pub fn along(self, axis: usize, rank: usize) -> Result<Self> {
        self.reshape(&(0..rank).map(|other| if other == axis { self.count() } else { 1 }).collect::<Vec<_>>())
    }

    pub fn permute(self, order: &[usize]) -> Result<Self> {
        let is_unchanged = order.iter().copied().eq(0..self.rank());
        if is_unchanged { Ok(self) } else { self.apply(OpKind::Transpose, args![perm = order]) }
    }

    pub fn move_axis(self, from: usize, to: usize) -> Result<Self> {
        let mut order: Vec<_> = (0..self.shape_from_rank(from.max(to) + 1)?.len()).collect();
        order.remove(from);
        order.insert(to, from);
        self.permute(&order)
    }

    pub fn narrow(self, axis: usize, start: usize, length: usize) -> Result<Self> {
        let mut size = self.shape_from_rank(axis + 1)?;
        if start == 0 && length == size[axis] {
            return Ok(self);
        }
        let mut begin = vec![0; size.len()];
        (begin[axis], size[axis]) = (start, length);
        self.apply(OpKind::SliceBySize, args![begin = &begin[..], size = &size[..]])
    }

    /// One index of an axis, without that axis.
    pub fn pick(self, axis: usize, index: usize) -> Result<Self> {
        let part = self.narrow(axis, index, 1)?;
        let mut shape = part.shape();
        shape.remove(axis);
        part.reshape(&shape)
    }

    /// Equal parts of an axis.
    pub fn chunks<const N: usize>(self, axis: usize) -> Result<[Self; N]> {
        let extent = self.shape_from_rank(axis + 1)?[axis];
        ensure!(extent.is_multiple_of(N), "axis {axis} of {:?} does not split into {N} parts", self.shape());
        let mut parts = [self; N];
        for (index, part) in parts.iter_mut().enumerate() {
            *part = self.narrow(axis, index * extent / N, extent / N)?;
        }
        Ok(parts)
    }

    pub fn reverse(self, axis: usize) -> Result<Self> {
        self.apply(OpKind::Reverse, args![axes = [axis]])
    }

    pub fn gather(self, axis: usize, indices: Self) -> Result<Self> {
        self.apply(OpKind::Gather, args![indices = indices, axis = axis])
    }

    pub fn gather_along(self, axis: usize, indices: Self) -> Result<Self> {
        self.apply(OpKind::GatherAlongAxis, args![indices = indices, axis = axis])
    }

    pub fn tile(self, repeats: &[usize]) -> Result<Self> {
        ensure!(repeats.len() == self.rank(), "{:?} cannot be repeated {repeats:?} times", self.shape());
        if repeats.contains(&0) {
            let shape: Vec<_> =
                self.shape().iter().zip(repeats).map(|(extent, times)| extent * times).collect();
            return self.emitter.table(self.dtype(), &shape, |_| 0.0);
        }
        if repeats.iter().all(|&times| times == 1) {
            Ok(self)
        } else {
            self.apply(OpKind::Tile, args![reps = repeats])
        }
    }

    /// Broadcasts against a shape, both ways.
    pub fn expand(self, other: &[usize]) -> Result<Self> {
        let target = shape::broadcast(&self.shape(), other)?;
        shape::checked_count(&target)?;
        let own = shape::with_rank(&self.shape(), target.len());
        let repeats: Vec<_> =
            own.iter().zip(&target).map(|(&own, &target)| if own == 1 { target } else { 1 }).collect();
        self.reshape(&own)?.tile(&repeats)
    }

    /// A tensor of this one's type that holds one number throughout.
    pub fn filled(self, shape: &[usize], number: f64) -> Result<Self> {
        number.beside(self).expand(shape)
    }

    /// Adds `number` before and after one axis.
    pub fn extend(self, axis: usize, [before, after]: [usize; 2], number: f64) -> Result<Self> {
        let margin = |length| {
            let mut shape = self.shape_from_rank(axis + 1)?;
            shape[axis] = length;
            self.filled(&shape, number)
        };
        concat(&[margin(before)?, self, margin(after)?], axis)
    }

    /// Reduces over some axes, and keeps them.
    pub fn reduce(self, kind: OpKind, axes: &[usize]) -> Result<Self> {
        if axes.is_empty() { Ok(self) } else { self.apply(kind, args![axes = axes, keep_dims = true]) }
    }

    pub fn softmax(self, axis: usize) -> Result<Self> {
        self.apply(OpKind::Softmax, args![axis = axis])
    }

    pub fn log_softmax(self, axis: usize) -> Result<Self> {
        // Without the shift, large scores would leave the difference few digits.
        let shifted = self.sub(self.reduce(OpKind::ReduceMax, &[axis])?)?;
        shifted.sub(shifted.reduce(OpKind::ReduceLogSumExp, &[axis])?)
    }

    pub fn matmul(self, other: Self) -> Result<Self> {
        self.apply(OpKind::Matmul, args![y = other])
    }

    /// The product with the transpose of `other`.
    pub fn matmul_transposed(self, other: Self) -> Result<Self> {
        self.apply(OpKind::Matmul, args![y = other, transpose_y = true])
    }

    /// The positions along one of this tensor's axes, shaped to broadcast against it.
    pub fn positions(self, axis: usize, dtype: DType) -> Result<Self> {
        let extent = self.shape_from_rank(axis + 1)?[axis];
        self.emitter.table(dtype, &[extent], |index| index as f64)?.along(axis, self.rank())
    }
}

pub fn concat<'a>(parts: &[Value<'a>], axis: usize) -> Result<Value<'a>> {
    let first = *parts.first().ok_or_else(|| invalid!("there is nothing to join"))?;
    let filled: Vec<_> = parts.iter().filter(|part| part.count() > 0).map(|part| part.id).collect();
    match filled[..] {
        [only] => Ok(first.emitter.value(only)),
        [] => first.emitter.op(
            OpKind::Concat,
            args![values = parts.iter().map(|part| part.id).collect::<Vec<_>>(), axis = axis],
        ),
        _ => first.emitter.op(OpKind::Concat, args![values = filled, axis = axis]),
    }
}

pub fn stack<'a>(parts: &[Value<'a>], axis: usize) -> Result<Value<'a>> {
    concat(&parts.iter().map(|part| part.insert_axis(axis)).collect::<Result<Vec<_>>>()?, axis)
}

//! Immutable, row-major tensors. Cloning one shares its data.

use std::borrow::Cow;
use std::sync::{Mutex, PoisonError};

use half::{bf16, f16};

use crate::strided::gather;
use crate::{Bytes, DType, Element, Result, TensorType, ensure, halves, shape, spool};

#[derive(Clone)]
pub struct Tensor {
    ty: TensorType,
    bytes: Bytes,
}

impl Tensor {
    /// # Panics
    /// If the shape does not have as many elements as `elements`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, elements: Vec<T>) -> Self {
        let ty = TensorType::new(T::DTYPE, shape);
        assert_eq!(ty.count(), elements.len(), "wrong number of elements for {ty}");
        Self { ty, bytes: Bytes::from_elements(elements) }
    }

    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new([], vec![value])
    }

    pub fn zeros(ty: TensorType) -> Self {
        let length = ty.dtype.bytes(ty.count());
        let words = Bytes::from_elements(vec![0u64; length.div_ceil(8)]);
        Self { ty, bytes: words.window(0, length).expect("the words cover the length") }
    }

    /// Zeros that stand for a weight which is not at hand.
    ///
    /// Placeholders overlap, so a whole model takes about the address space of its largest matrix. Each starts a
    /// word after the last, which gives it an [identity](Self::identity) of its own.
    pub fn placeholder(ty: TensorType) -> Self {
        const SPARE_WORDS: usize = 1 << 16;
        const WORD: usize = size_of::<u64>();
        static UNCLAIMED: Mutex<Option<Bytes>> = Mutex::new(None);

        let length = ty.dtype.bytes(ty.count());
        let mut unclaimed = UNCLAIMED.lock().unwrap_or_else(PoisonError::into_inner);
        let zeros = match unclaimed.take() {
            Some(zeros) if zeros.len() >= length => zeros,
            _ => Bytes::from_elements(vec![0u64; length.div_ceil(WORD) + SPARE_WORDS]),
        };
        *unclaimed = zeros.window(WORD, zeros.len().saturating_sub(WORD));
        Self { ty, bytes: zeros.window(0, length).expect("the zeros cover the length") }
    }

    /// A tensor over little-endian data.
    pub fn from_bytes(ty: TensorType, bytes: Bytes) -> Result<Self> {
        let needed = ty.dtype.bytes(shape::checked_count(&ty.shape)?);
        ensure!(bytes.len() == needed, "{ty} takes {needed} bytes, but there are {}", bytes.len());
        Ok(Self { bytes: bytes.aligned(ty.dtype.bits().div_ceil(8)), ty })
    }

    /// Rounds numbers to `ty`: floats to nearest, integers toward zero and into range.
    pub fn from_numbers(ty: TensorType, numbers: impl IntoIterator<Item = f64>) -> Self {
        let numbers = numbers.into_iter();
        match ty.dtype {
            DType::Fp16 => Self::new(ty.shape, numbers.map(f16::from_f64).collect()),
            DType::Bf16 => Self::new(ty.shape, numbers.map(bf16::from_f64).collect()),
            DType::Fp32 => Self::new(ty.shape, numbers.map(|number| number as f32).collect()),
            DType::Fp64 => Self::new(ty.shape, numbers.collect()),
            DType::Bool => Self::from_integers(ty, numbers.map(|number| i128::from(number != 0.0))),
            dtype => {
                let (low, high) = dtype.integer_range().into_inner();
                Self::from_integers(ty, numbers.map(|number| (number as i128).clamp(low, high)))
            }
        }
    }

    /// Stores the low bits of each integer. Narrow types form one bit stream, lowest bit first.
    pub fn from_integers(ty: TensorType, integers: impl IntoIterator<Item = i128>) -> Self {
        let bits = ty.dtype.bits();
        let mut bytes = Vec::with_capacity(ty.dtype.bytes(ty.count()));
        let mut pending = 0u128;
        let mut pending_bits = 0;
        for integer in integers {
            pending |= (integer as u128 & ((1 << bits) - 1)) << pending_bits;
            pending_bits += bits;
            while pending_bits >= 8 {
                bytes.push(pending as u8);
                pending >>= 8;
                pending_bits -= 8;
            }
        }
        if pending_bits > 0 {
            bytes.push(pending as u8);
        }
        Self::from_bytes(ty, Bytes::new(bytes)).expect("one integer for each element")
    }

    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    pub fn count(&self) -> usize {
        self.ty.count()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// A clone that may outlast the call which it was given to, though its bytes were only [lent](Bytes::lent).
    pub fn kept(&self) -> Self {
        Self { ty: self.ty.clone(), bytes: self.bytes.kept() }
    }

    /// Equal for tensors that view the same memory the same way, as long as one of them lives.
    pub fn identity(&self) -> (usize, TensorType) {
        (self.bytes.as_ptr().addr(), self.ty.clone())
    }

    /// The elements, if they are stored as `T`.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        (self.dtype() == T::DTYPE).then(|| self.words())
    }

    fn words<T: bytemuck::Pod>(&self) -> &[T] {
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(&self.bytes) }
    }

    /// One element of an integer or bool tensor.
    pub fn integer(&self, index: usize) -> i128 {
        let bits = self.dtype().bits();
        let first = index * bits / 8;
        let shift = index * bits % 8;
        let mut window = [0; 16];
        let length = (shift + bits).div_ceil(8);
        window[..length].copy_from_slice(&self.bytes[first..first + length]);
        let at_top = u128::from_le_bytes(window) >> shift << (128 - bits);
        if self.dtype().is_signed_integer() {
            at_top as i128 >> (128 - bits)
        } else {
            (at_top >> (128 - bits)) as i128
        }
    }

    /// The elements of an integer or bool tensor.
    pub fn integers(&self) -> impl Iterator<Item = i128> + '_ {
        (0..self.count()).map(|index| self.integer(index))
    }

    pub fn to_f64(&self) -> Vec<f64> {
        match self.dtype() {
            DType::Fp64 => self.words().to_vec(),
            dtype if dtype.is_float() => self.to_f32().iter().map(|&number| number.into()).collect(),
            _ => (0..self.count()).map(|index| self.integer(index) as f64).collect(),
        }
    }

    pub fn to_f32(&self) -> Cow<'_, [f32]> {
        if let Some(floats) = self.as_slice() {
            return floats.into();
        }
        let mut floats = vec![0.0; self.count()];
        self.read_f32(0, &mut floats);
        floats.into()
    }

    /// Fills `target` with the elements from `start` on.
    pub fn read_f32(&self, start: usize, target: &mut [f32]) {
        fn widen<T: Copy>(source: &[T], target: &mut [f32], convert: impl Fn(T) -> f32) {
            target.iter_mut().zip(source).for_each(|(target, &source)| *target = convert(source));
        }
        let range = start..start + target.len();
        match self.dtype() {
            DType::Fp32 => target.copy_from_slice(&self.words()[range]),
            DType::Fp16 => halves::widen(&self.words()[range], target),
            DType::Bf16 => {
                widen(&self.words::<u16>()[range], target, |bits| f32::from_bits(u32::from(bits) << 16))
            }
            DType::Blocks(form) => form.read(&self.bytes, start, target),
            DType::Fp64 => widen(&self.words::<f64>()[range], target, |number| number as f32),
            _ => {
                target.iter_mut().zip(range).for_each(|(target, index)| *target = self.integer(index) as f32)
            }
        }
    }

    pub fn cast(&self, dtype: DType) -> Self {
        let narrow_float = matches!(self.dtype(), DType::Fp16 | DType::Bf16 | DType::Fp32 | DType::Blocks(_));
        match dtype {
            _ if dtype == self.dtype() => self.clone(),
            DType::Fp32 => Self::new(self.shape(), self.to_f32().into_owned()),
            DType::Fp16 if narrow_float => {
                let mut rounded = vec![0u16; self.count()];
                halves::narrow(&self.to_f32(), bytemuck::cast_slice_mut(&mut rounded));
                Self { ty: TensorType::new(dtype, self.shape()), bytes: Bytes::from_elements(rounded) }
            }
            DType::Bf16 if narrow_float => {
                Self::new(self.shape(), self.to_f32().iter().map(|&number| bf16::from_f32(number)).collect())
            }
            _ if dtype.is_integer() && self.dtype().is_integer() => {
                let (low, high) = dtype.integer_range().into_inner();
                Self::from_integers(
                    TensorType::new(dtype, self.shape()),
                    self.integers().map(|x| x.clamp(low, high)),
                )
            }
            _ => Self::from_numbers(TensorType::new(dtype, self.shape()), self.to_f64()),
        }
    }

    /// The same tensor, moved out of the heap if it is [large](spool).
    pub fn spooled(&self) -> Result<Self> {
        Self::from_bytes(self.ty.clone(), spool(self.bytes.len(), |file| file.write_all(&self.bytes))?)
    }

    /// # Panics
    /// If the new shape has another number of elements.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Self {
        let ty = self.ty.with_shape(shape);
        assert_eq!(ty.count(), self.count(), "cannot view {} as {ty}", self.ty);
        Self { ty, bytes: self.bytes.clone() }
    }

    /// Copies out the tensor of `shape` whose elements lie at `start` plus index times `strides`.
    pub fn strided(&self, shape: &[usize], start: usize, strides: &[isize]) -> Self {
        if self.dtype().is_blocks() {
            return self.cast(DType::Fp32).strided(shape, start, strides);
        }
        let ty = self.ty.with_shape(shape);
        let bytes = match self.dtype().bits() {
            8 => Bytes::from_elements(gather::<u8>(self.words(), shape, start, strides)),
            16 => Bytes::from_elements(gather::<u16>(self.words(), shape, start, strides)),
            32 => Bytes::from_elements(gather::<u32>(self.words(), shape, start, strides)),
            64 => Bytes::from_elements(gather::<u64>(self.words(), shape, start, strides)),
            _ => return self.cast(DType::Int8).strided(shape, start, strides).cast(self.dtype()),
        };
        Self { ty, bytes }
    }

    /// The tensor of `shape` whose elements are those at `places`.
    pub fn take(&self, shape: &[usize], places: impl IntoIterator<Item = usize>) -> Self {
        self.take_runs(shape, places, 1)
    }

    /// The tensor of `shape` that is made of runs of `length` elements, one from each of `starts`.
    pub fn take_runs(&self, shape: &[usize], starts: impl IntoIterator<Item = usize>, length: usize) -> Self {
        let ty = self.ty.with_shape(shape);
        let source = &*self.bytes;
        let run = ty.dtype.bytes(length);
        let mut bytes = Vec::with_capacity(ty.dtype.bytes(ty.count()));
        starts.into_iter().for_each(|start| bytes.extend_from_slice(&source[ty.dtype.bytes(start)..][..run]));
        Self::from_bytes(ty, Bytes::new(bytes)).expect("whole-byte elements that fill the shape")
    }

    /// The elements of both as one vector to [take](Self::take) from. Floats of two types become fp32.
    pub fn end_to_end(first: &Self, second: &Self) -> Self {
        let dtype = if first.dtype() == second.dtype() { first.dtype() } else { DType::Fp32 };
        let bytes = [&**first.cast(dtype).bytes(), second.cast(dtype).bytes()].concat();
        Self {
            ty: TensorType::new(dtype, [first.count() + second.count()]),
            bytes: Bytes::new(bytes).aligned(dtype.bytes(1)),
        }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        let strides = shape::strides(self.shape());
        let (shape, strides): (Vec<_>, Vec<_>) =
            order.iter().map(|&axis| (self.shape()[axis], strides[axis])).unzip();
        self.strided(&shape, 0, &strides)
    }

    /// Swaps the last two axes.
    pub fn transpose(&self) -> Self {
        let rank = self.ty.rank();
        let mut order: Vec<_> = (0..rank).collect();
        order.swap(rank - 2, rank - 1);
        self.permute(&order)
    }

    pub fn broadcast_to(&self, shape: &[usize]) -> Self {
        if self.count() == shape.iter().product::<usize>() {
            return self.reshape(shape);
        }
        self.strided(shape, 0, &shape::broadcast_strides(self.shape(), shape.len()))
    }

    /// A part of one axis. A part of the first axis shares this tensor's data.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Self {
        let (before, _, after) = shape::around(self.shape(), axis);
        let mut shape = self.shape().to_vec();
        shape[axis] = length;
        let dtype = self.dtype();
        if before == 1 && dtype.bits() >= 8 {
            let bytes = self.bytes.window(dtype.bytes(start * after), dtype.bytes(length * after));
            return Self {
                ty: self.ty.with_shape(shape),
                bytes: bytes.expect("the part lies within the axis"),
            };
        }
        let runs = [self.shape()[axis], start, length].map(|extent| extent * after * dtype.bits());
        if dtype.bits() < 8 && runs.iter().all(|bits| bits.is_multiple_of(8)) {
            // Whole bytes of a packed type move as they are.
            let [whole, first, kept] = runs.map(|bits| bits / 8);
            let packed =
                Self { ty: TensorType::new(DType::UInt8, [before, whole]), bytes: self.bytes.clone() };
            return Self { ty: self.ty.with_shape(shape), bytes: packed.narrow(1, first, kept).bytes };
        }
        self.strided(&shape, start * after, &shape::strides(self.shape()))
    }

    /// Joins tensors of one whole-byte type whose shapes differ only along `axis`.
    pub fn concat(parts: &[Tensor], axis: usize) -> Self {
        let mut ty = parts[0].ty.clone();
        ty.shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
        let (before, _, after) = shape::around(&ty.shape, axis);
        let mut bytes = Vec::with_capacity(ty.dtype.bytes(ty.count()));
        for outer in 0..before {
            for part in parts {
                let run = ty.dtype.bytes(part.shape()[axis] * after);
                bytes.extend_from_slice(&part.bytes[outer * run..][..run]);
            }
        }
        Self::from_bytes(ty, Bytes::new(bytes)).expect("the parts fill the result")
    }
}

/// Compares bits, so a NaN equals itself.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && *self.bytes == *other.bytes
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut first = vec![0.0; self.count().min(16)];
        self.read_f32(0, &mut first);
        write!(f, "{} {first:?}{}", self.ty, if self.count() > 16 { "..." } else { "" })
    }
}

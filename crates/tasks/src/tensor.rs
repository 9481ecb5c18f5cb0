//! The arrays that go into and come out of a model.

use anekit_mil::{self as mil, Bytes, TensorType, ensure, shape};
use anekit_runtime::Wrapper;

use crate::Result;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident,)+) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)+
        }

        impl DType {
            pub(crate) fn inner(self) -> mil::DType {
                match self { $(Self::$variant => mil::DType::$variant,)+ }
            }

            pub(crate) fn of(inner: mil::DType) -> Option<Self> {
                match inner { $(mil::DType::$variant => Some(Self::$variant),)+ _ => None }
            }
        }
    };
}

dtypes! {
    /// One byte, 0 or 1.
    Bool,
    /// IEEE 754 half precision, the engine's own type.
    Fp16,
    /// The upper half of an fp32.
    Bf16,
    /// `f32`.
    Fp32,
    /// `f64`.
    Fp64,
    /// `i8`.
    Int8,
    /// `i16`.
    Int16,
    /// `i32`.
    Int32,
    /// `i64`.
    Int64,
    /// `u8`.
    UInt8,
    /// `u16`.
    UInt16,
    /// `u32`.
    UInt32,
    /// `u64`.
    UInt64,
}

/// Displays the type's name in MIL, such as `fp16`.
impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner().fmt(f)
    }
}

/// An immutable, row-major array. Cloning one shares its data, and `==` compares bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(pub(crate) mil::Tensor);

#[doc(hidden)]
impl Wrapper for Tensor {
    type Inner = mil::Tensor;

    /// Widens a type that is narrower than a byte.
    fn wrap(inner: mil::Tensor) -> Self {
        Self(if DType::of(inner.dtype()).is_some() { inner } else { inner.cast(mil::DType::Int8) })
    }

    fn inner(&self) -> &mil::Tensor {
        &self.0
    }
}

impl Tensor {
    /// An fp32 tensor. Fails if the shape does not have as many elements.
    pub fn from_f32(shape: &[usize], elements: Vec<f32>) -> Result<Self> {
        Self::from_elements(shape, elements)
    }

    /// An int32 tensor. Fails if the shape does not have as many elements.
    pub fn from_i32(shape: &[usize], elements: Vec<i32>) -> Result<Self> {
        Self::from_elements(shape, elements)
    }

    fn from_elements<T: mil::Element>(shape: &[usize], elements: Vec<T>) -> Result<Self> {
        let count = shape::checked_count(shape)?;
        ensure!(
            count == elements.len(),
            "the shape {shape:?} has {count} elements, but {} were given",
            elements.len()
        );
        Ok(Self(mil::Tensor::new(shape, elements)))
    }

    /// A tensor of any type, from little-endian bytes.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        Ok(Self(mil::Tensor::from_bytes(TensorType::new(dtype.inner(), shape), Bytes::new(bytes))?))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        DType::of(self.0.dtype()).expect("only public types are wrapped")
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The elements, converted to `f32`.
    pub fn to_f32(&self) -> Vec<f32> {
        self.0.to_f32().into_owned()
    }

    /// The elements, converted to `f64`, which holds every `i32` exactly.
    pub fn to_f64(&self) -> Vec<f64> {
        self.0.to_f64()
    }

    /// The elements as little-endian bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// Converts the elements: to a float by rounding to nearest, to an integer toward zero and into range.
    pub fn cast(&self, dtype: DType) -> Self {
        Self(self.0.cast(dtype.inner()))
    }
}

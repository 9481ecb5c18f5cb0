//! Element types, each declared once with its MIL name, width and weight-file code.

use half::{bf16, f16};

use crate::BlockForm;

macro_rules! dtypes {
    ($($variant:ident $name:literal $bits:literal $blob_code:expr;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum DType {
            $(#[serde(rename = $name)] $variant,)+
            /// A matrix of floats whose rows are whole blocks. It can be read, cut or picked from by rows, and be the weight
            /// of a `linear`. MIL has no such type, so only `cpu` meets it.
            Blocks(BlockForm),
        }

        impl DType {
            pub const ALL: &[DType] = &[$(DType::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)+ DType::Blocks(form) => form.name() }
            }

            /// Blocks are handled in whole bytes, like a type of 8 bits, but only [`bytes`](Self::bytes) gives their size.
            pub fn bits(self) -> usize {
                match self { $(DType::$variant => $bits,)+ DType::Blocks(_) => 8 }
            }

            /// The type's code in a weight file, if it can be stored in one.
            pub fn blob_code(self) -> Option<u32> {
                match self { $(DType::$variant => $blob_code,)+ DType::Blocks(_) => None }
            }
        }
    };
}

dtypes! {
    Bool "bool" 8 None;
    String "string" 8 None;
    Fp16 "fp16" 16 Some(1);
    Bf16 "bf16" 16 Some(5);
    Fp32 "fp32" 32 Some(2);
    Fp64 "fp64" 64 None;
    Int4 "int4" 4 Some(8);
    Int8 "int8" 8 Some(4);
    Int16 "int16" 16 Some(6);
    Int32 "int32" 32 Some(14);
    Int64 "int64" 64 None;
    UInt1 "uint1" 1 Some(9);
    UInt2 "uint2" 2 Some(10);
    UInt3 "uint3" 3 Some(12);
    UInt4 "uint4" 4 Some(11);
    UInt6 "uint6" 6 Some(13);
    UInt8 "uint8" 8 Some(3);
    UInt16 "uint16" 16 Some(7);
    UInt32 "uint32" 32 Some(15);
    UInt64 "uint64" 64 None;
}

impl DType {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Fp16 | Self::Bf16 | Self::Fp32 | Self::Fp64 | Self::Blocks(_))
    }

    pub fn is_blocks(self) -> bool {
        matches!(self, Self::Blocks(_))
    }

    pub fn is_signed_integer(self) -> bool {
        matches!(self, Self::Int4 | Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64)
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool | Self::String)
    }

    /// The values that an integer or bool type can hold.
    pub fn integer_range(self) -> std::ops::RangeInclusive<i128> {
        match self {
            Self::Bool => 0..=1,
            _ if self.is_signed_integer() => -(1 << (self.bits() - 1))..=(1 << (self.bits() - 1)) - 1,
            _ => 0..=(1 << self.bits()) - 1,
        }
    }

    /// The bytes that `count` elements take. Types narrower than a byte are packed.
    #[inline]
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::Blocks(form) => count.div_ceil(form.weights()) * form.bytes(),
            _ => (count * self.bits()).div_ceil(8),
        }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that is stored just as a [`DType`] is.
pub trait Element: bytemuck::Pod + Send + Sync {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $variant:ident),+) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$variant; })+
    };
}

elements!(f16 => Fp16, bf16 => Bf16, f32 => Fp32, f64 => Fp64);
elements!(i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64);
elements!(u8 => UInt8, u16 => UInt16, u32 => UInt32, u64 => UInt64);

//! Conversions between the common element types.

use anekit_mil::ops::Call;
use anekit_mil::{DType, Result, Tensor, TensorType, f16, halves};

use crate::gemm::{Isa, Machine};

/// Evaluates `$body` with `$elements` as the slice of a tensor, whichever of the common types it has.
macro_rules! with_elements {
    ($tensor:expr, |$elements:ident| $body:expr, $otherwise:expr) => {
        with_elements!($tensor, $elements, $body, $otherwise; Fp32 f32, Int32 i32, Int64 i64, Int8 i8, UInt8 u8, Bool u8)
    };
    ($tensor:expr, $elements:ident, $body:expr, $otherwise:expr; $($dtype:ident $ty:ty),+) => {
        match $tensor.dtype() {
            $(DType::$dtype => {
                let $elements: &[$ty] = bytemuck::cast_slice($tensor.bytes());
                $body
            })+
            _ => $otherwise,
        }
    };
}

#[inline(always)]
fn map<S: Copy, T>(isa: Isa, source: &[S], target: &mut [T], convert: impl Fn(S) -> T) {
    isa.vectorized(
        #[inline(always)]
        || target.iter_mut().zip(source).for_each(|(target, &source)| *target = convert(source)),
    );
}

/// Fills `target` with the elements of `x` from `start` on.
pub fn read(isa: Isa, x: &Tensor, start: usize, target: &mut [f32]) {
    with_elements!(x, |source| map(isa, &source[start..], target, |x| x as _), x.read_f32(start, target))
}

pub fn cast(machine: &Machine, call: &Call) -> Result<Option<Tensor>> {
    Ok(convert(machine, call.tensor("x")?, call.result_type()))
}

/// A result that was worked out in floats, in its own type if that is not a float.
pub fn as_declared(machine: &Machine, floats: Tensor, ty: &TensorType) -> Tensor {
    if ty.dtype.is_float() {
        return floats;
    }
    convert(machine, &floats, ty).unwrap_or_else(|| floats.cast(ty.dtype))
}

/// Rust's `as` is MIL's rule too: an integer keeps its low bits, and a float goes toward zero and into range.
fn convert(machine: &Machine, x: &Tensor, ty: &TensorType) -> Option<Tensor> {
    let isa = machine.isa;
    macro_rules! to {
        ($target:ty, $convert:expr) => {
            with_elements!(
                x,
                |source| Some(machine.fill_typed::<$target>(ty, |start, part| map(
                    isa,
                    &source[start..],
                    part,
                    $convert
                ))),
                None
            )
        };
    }
    match ty.dtype {
        dtype if dtype == x.dtype() => Some(x.clone()),
        DType::Fp32 => Some(machine.fill_typed(ty, |start, part| read(isa, x, start, part))),
        DType::Fp16 => {
            let floats = x.as_slice::<f32>()?;
            Some(
                machine.fill_typed::<f16>(ty, |start, part| {
                    halves::narrow(&floats[start..][..part.len()], part)
                }),
            )
        }
        DType::Int32 => to!(i32, |x| x as _),
        DType::Int64 => to!(i64, |x| x as _),
        DType::Int8 => to!(i8, |x| x as _),
        DType::UInt8 => to!(u8, |x| x as _),
        DType::Bool => to!(u8, is_set),
        _ => None,
    }
}

#[inline(always)]
fn is_set<T: Default + PartialEq>(x: T) -> u8 {
    u8::from(x != T::default())
}

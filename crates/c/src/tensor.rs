//! Arrays in the caller's memory.

use std::ffi::{c_char, c_void};
use std::ptr;

use anekit_mil::{Context, ensure, invalid, shape};
use anekit_runtime::Device;
use anekit_tasks::internal::{dtype_of_onnx, element_size, input_over, onnx_code};
use anekit_tasks::{self as tasks, DType, Port};

use crate::arguments::{array, text};
use crate::status::Outcome;

/// The type of a tensor's elements. The numbers are ONNX's.
pub type DTypeCode = i32;

pub const ANEKIT_FLOAT32: DTypeCode = 1;
pub const ANEKIT_UINT8: DTypeCode = 2;
pub const ANEKIT_INT8: DTypeCode = 3;
pub const ANEKIT_UINT16: DTypeCode = 4;
pub const ANEKIT_INT16: DTypeCode = 5;
pub const ANEKIT_INT32: DTypeCode = 6;
pub const ANEKIT_INT64: DTypeCode = 7;
/// One byte, 0 or 1.
pub const ANEKIT_BOOL: DTypeCode = 9;
pub const ANEKIT_FLOAT16: DTypeCode = 10;
pub const ANEKIT_FLOAT64: DTypeCode = 11;
pub const ANEKIT_UINT32: DTypeCode = 12;
pub const ANEKIT_UINT64: DTypeCode = 13;
pub const ANEKIT_BFLOAT16: DTypeCode = 16;

/// The most axes that a tensor has.
pub const ANEKIT_MAX_RANK: usize = 16;
const _: () = assert!(ANEKIT_MAX_RANK == shape::MAX_RANK);

/// A row-major array in the caller's memory, as an input or an output of a graph.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tensor {
    /// The input's or the output's. Null stands for the one at the same index.
    pub name: *const c_char,
    /// It may differ from the model's, if the values fit. For an output, 0 asks for the model's.
    pub dtype: DTypeCode,
    /// How many numbers of `shape` count.
    pub rank: i32,
    pub shape: [i64; ANEKIT_MAX_RANK],
    /// An input's is only read. It may be null if there is nothing to read or no room to write.
    pub data: *mut c_void,
    /// The bytes that the elements take.
    pub size: usize,
    /// For an output, the bytes that `data` has room for.
    pub capacity: usize,
}

impl Tensor {
    pub(crate) fn of_port(port: &Port, name: *const c_char) -> Outcome<Self> {
        let dtype = onnx_code(port.dtype());
        let mut tensor =
            Self { name, dtype, rank: -1, shape: [0; _], data: ptr::null_mut(), size: 0, capacity: 0 };
        let Some(dims) = port.shape() else { return Ok(tensor) };
        let least: Vec<_> = dims.iter().map(|dim| dim.unwrap_or(0)).collect();
        let count = shape::checked_count(&least).at(|| format!("`{}`", port.name().escape_debug()))?;
        tensor.set_shape(dims.iter().map(|dim| dim.map_or(-1, |extent| extent as i64)));
        tensor.size = count * element_size(port.dtype());
        Ok(tensor)
    }

    /// Sets all that is known of an output before it is copied.
    pub(crate) fn describe(&mut self, result: &tasks::Tensor) {
        self.dtype = onnx_code(result.dtype());
        self.set_shape(result.shape().iter().map(|&extent| extent as i64));
        self.size = result.as_bytes().len();
    }

    fn set_shape(&mut self, extents: impl ExactSizeIterator<Item = i64>) {
        self.rank = extents.len() as i32;
        self.shape = [0; _];
        for (own, extent) in self.shape.iter_mut().zip(extents) {
            *own = extent;
        }
    }

    fn extents(&self) -> anekit_mil::Result<Vec<usize>> {
        let rank = usize::try_from(self.rank).ok().filter(|&rank| rank <= ANEKIT_MAX_RANK);
        let rank =
            rank.ok_or_else(|| invalid!("its rank is {}; give one from 0 to {ANEKIT_MAX_RANK}", self.rank))?;
        let shape = &self.shape[..rank];
        ensure!(
            shape.iter().all(|&extent| extent >= 0),
            "its shape is {shape:?}; give each flexible axis its extent"
        );
        Ok(shape.iter().map(|&extent| extent as usize).collect())
    }

    /// The result may lie in the caller's memory, and must not outlast the call.
    pub(crate) unsafe fn read(&self, device: Device) -> anekit_mil::Result<tasks::Tensor> {
        let dtype = dtype(self.dtype)?;
        let shape = self.extents()?;
        let size = shape::checked_count(&shape)? * element_size(dtype);
        ensure!(self.size == size, "{dtype} {shape:?} takes {size} bytes, but its `size` is {}", self.size);
        // SAFETY: the caller vouches for it.
        let bytes: &'static [u8] = unsafe { array(self.data.cast(), size, "data") }?;
        ensure!(
            dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1),
            "a bool must be the byte 0 or 1"
        );
        Ok(input_over(bytes, dtype, &shape, device).expect("the size fits the shape"))
    }

    /// The name of the port that it is for, as the one at `index` of an array.
    pub(crate) unsafe fn port_name(&self, index: usize, ports: &[Port], side: &str) -> Outcome<String> {
        if !self.name.is_null() {
            // SAFETY: the caller vouches for it.
            return Ok(unsafe { text(self.name, format_args!("{side}s[{index}].name")) }?.into());
        }
        let port = ports.get(index);
        let too_many =
            || invalid!("`{side}s[{index}]` has no name, and the model's {side}s are only {}", ports.len());
        Ok(port.ok_or_else(too_many)?.name().into())
    }
}

pub(crate) fn dtype(code: DTypeCode) -> anekit_mil::Result<DType> {
    dtype_of_onnx(code).ok_or_else(|| invalid!("there is no dtype {code}; use one such as ANEKIT_FLOAT32"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_code_is_of_its_type() {
        let types = [
            (ANEKIT_FLOAT32, DType::Fp32),
            (ANEKIT_UINT8, DType::UInt8),
            (ANEKIT_INT8, DType::Int8),
            (ANEKIT_UINT16, DType::UInt16),
            (ANEKIT_INT16, DType::Int16),
            (ANEKIT_INT32, DType::Int32),
            (ANEKIT_INT64, DType::Int64),
            (ANEKIT_BOOL, DType::Bool),
            (ANEKIT_FLOAT16, DType::Fp16),
            (ANEKIT_FLOAT64, DType::Fp64),
            (ANEKIT_UINT32, DType::UInt32),
            (ANEKIT_UINT64, DType::UInt64),
            (ANEKIT_BFLOAT16, DType::Bf16),
        ];
        let known: Vec<_> = (-1..64).filter_map(|code| Some((code, dtype(code).ok()?))).collect();
        assert_eq!(known, types);
        assert!(types.iter().all(|&(code, dtype)| onnx_code(dtype) == code));
    }
}

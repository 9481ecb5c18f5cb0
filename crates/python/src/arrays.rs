//! numpy arrays to tensors and back, through the buffer protocol, with at most one copy each way.

use anekit::{DType, Device, Tensor};
use anekit_tasks::internal::input_over;
use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use crate::task::{InputError, raise};

const TYPES: [(DType, &str, ElementType); 12] = [
    (DType::Bool, "bool", ElementType::Bool),
    (DType::Fp16, "float16", ElementType::Float { bytes: 2 }),
    (DType::Fp32, "float32", ElementType::Float { bytes: 4 }),
    (DType::Fp64, "float64", ElementType::Float { bytes: 8 }),
    (DType::Int8, "int8", ElementType::SignedInteger { bytes: 1 }),
    (DType::Int16, "int16", ElementType::SignedInteger { bytes: 2 }),
    (DType::Int32, "int32", ElementType::SignedInteger { bytes: 4 }),
    (DType::Int64, "int64", ElementType::SignedInteger { bytes: 8 }),
    (DType::UInt8, "uint8", ElementType::UnsignedInteger { bytes: 1 }),
    (DType::UInt16, "uint16", ElementType::UnsignedInteger { bytes: 2 }),
    (DType::UInt32, "uint32", ElementType::UnsignedInteger { bytes: 4 }),
    (DType::UInt64, "uint64", ElementType::UnsignedInteger { bytes: 8 }),
];

pub type Named = Vec<(String, Tensor)>;

pub fn dtype(name: &str) -> PyResult<DType> {
    let known = TYPES.iter().find(|(_, known, _)| *known == name);
    known
        .map(|known| known.0)
        .ok_or_else(|| InputError::new_err(format!("the type {name} is not a float, an integer or bool")))
}

/// numpy has no bf16, so that comes out as fp32.
pub fn numpy_name(dtype: DType) -> &'static str {
    TYPES.iter().find(|known| known.0 == dtype).map_or("float32", |known| known.1)
}

/// The tensor in an object that is a plain row-major array already.
fn read(object: &Bound<PyAny>) -> Option<(DType, Vec<usize>, Contiguous)> {
    let buffer = PyUntypedBuffer::get(object).ok().filter(PyUntypedBuffer::is_c_contiguous)?;
    let is_little_endian = !matches!(buffer.format().to_bytes().first(), Some(b'>' | b'!'));
    let (dtype, ..) = TYPES
        .iter()
        .find(|known| is_little_endian && known.2 == ElementType::from_format(buffer.format()))?;
    Some((*dtype, buffer.shape().to_vec(), Contiguous(buffer)))
}

struct Contiguous(PyUntypedBuffer);

impl AsRef<[u8]> for Contiguous {
    fn as_ref(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous and has this length, and its owner keeps it until it is released.
            length => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast::<u8>(), length) },
        }
    }
}

/// The elements of any array, which is made plain first if need be.
fn elements(name: &str, object: &Bound<PyAny>) -> PyResult<(DType, Vec<usize>, Contiguous)> {
    if let Some(plain) = read(object) {
        return Ok(plain);
    }
    let (array, shape): (Bound<PyAny>, _) =
        object.py().import("anekit._arrays")?.call_method1("flatten", (name, object))?.extract()?;
    let (dtype, _, bytes) =
        read(&array).ok_or_else(|| InputError::new_err(format!("`{name}` is not an array of numbers")))?;
    Ok((dtype, shape, bytes))
}

pub fn tensor(name: &str, object: &Bound<PyAny>) -> PyResult<Tensor> {
    let (dtype, shape, bytes) = elements(name, object)?;
    Tensor::from_bytes(dtype, &shape, bytes.as_ref().to_vec()).map_err(raise)
}

pub fn array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if tensor.dtype() == DType::Bf16 {
        return array(py, &tensor.cast(DType::Fp32));
    }
    // A buffer must have an axis, so a scalar is made as one element.
    let shape = if tensor.shape().is_empty() { &[1] } else { tensor.shape() };
    let bytes = tensor.as_bytes();
    let array =
        EMPTY.import(py, "numpy", "empty")?.call1((PyTuple::new(py, shape)?, numpy_name(tensor.dtype())))?;
    let buffer = PyUntypedBuffer::get(&array)?;
    assert!(
        buffer.len_bytes() == bytes.len() && !buffer.readonly(),
        "numpy.empty gives the array that was asked for"
    );
    // SAFETY: the array is new, writable and of this length.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.buf_ptr().cast(), bytes.len()) };
    if tensor.shape().is_empty() { array.call_method1("reshape", ((),)) } else { Ok(array) }
}

pub fn tensors(arrays: &Bound<PyDict>) -> PyResult<Named> {
    named(arrays, tensor)
}

/// As [`tensors`], for one run of a graph, which may read the arrays where they lie.
pub fn inputs_for(device: Device, arrays: &Bound<PyDict>) -> PyResult<Named> {
    named(arrays, |name, array| {
        let (dtype, shape, bytes) = elements(name, array)?;
        input_over(bytes, dtype, &shape, device).map_err(raise)
    })
}

fn named(arrays: &Bound<PyDict>, read: impl Fn(&str, &Bound<PyAny>) -> PyResult<Tensor>) -> PyResult<Named> {
    let convert = |(name, array): (Bound<PyAny>, Bound<PyAny>)| {
        let name: String = name.extract()?;
        read(&name, &array).map(|tensor| (name, tensor))
    };
    arrays.iter().map(convert).collect()
}

pub fn arrays<'py, 'a>(
    py: Python<'py>,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> PyResult<Bound<'py, PyDict>> {
    let arrays = PyDict::new(py);
    tensors
        .into_iter()
        .try_for_each(|(name, tensor)| arrays.set_item(name, array(py, tensor)?))
        .and(Ok(arrays))
}

pub fn borrowed(named: &Named) -> Vec<(&str, Tensor)> {
    named.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect()
}

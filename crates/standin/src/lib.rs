//! Test code: the simulator as a C library, for the stand-in framework in `objc/`.
//!
//! `objc/standin.h` declares these functions, and `scripts/check-standin` builds both halves.

mod core_ml;
mod program;

use std::ffi::{CStr, c_char};

use anekit_mil::device::Source;
use anekit_mil::{Bytes, Result};

use program::{Function, Program};

type Message = [u8; 1024];

#[repr(C)]
#[derive(Clone, Copy)]
pub enum Side {
    Inputs,
    Outputs,
}

#[repr(C)]
pub struct Port {
    name: *const c_char,
    dtype: *const c_char,
    extents: [usize; 5],
    strides: [usize; 4],
    bytes: usize,
}

/// Returns null, and the reason in `message`, if the simulator refuses the program.
///
/// # Safety
///
/// `chip` and `fault` must be C strings, and the text and weights must be null or have the given lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standin_compile(
    chip: *const c_char,
    row_alignment: usize,
    fault: *const c_char,
    text: *const u8,
    text_length: usize,
    weights: *const u8,
    weights_length: usize,
    message: &mut Message,
) -> Option<Box<Program>> {
    let copy = |bytes: *const u8, length| {
        if bytes.is_null() {
            return Vec::new();
        }
        // SAFETY: the caller vouches for the length.
        unsafe { std::slice::from_raw_parts(bytes, length) }.to_vec()
    };
    let text = String::from_utf8_lossy(&copy(text, text_length)).into_owned();
    let source = Source { text, weights: Bytes::new(copy(weights, weights_length)) };
    // SAFETY: the caller vouches for the strings.
    let [chip, fault] = [chip, fault].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    report(Program::compile(&chip, row_alignment, &fault, source), message).map(Box::new)
}

#[unsafe(no_mangle)]
pub extern "C" fn standin_free(_: Box<Program>) {}

#[unsafe(no_mangle)]
pub extern "C" fn standin_function_count(program: &Program) -> usize {
    program.0.len()
}

#[unsafe(no_mangle)]
pub extern "C" fn standin_function(program: &Program, index: usize) -> &Function {
    &program.0[index]
}

#[unsafe(no_mangle)]
pub extern "C" fn standin_function_name(function: &Function) -> *const c_char {
    function.name.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn standin_first_symbol(function: &Function, side: Side) -> usize {
    function.first_symbols[side as usize]
}

#[unsafe(no_mangle)]
pub extern "C" fn standin_port_count(function: &Function, side: Side) -> usize {
    function.symbols(side).len()
}

/// The strings live as long as the program.
#[unsafe(no_mangle)]
pub extern "C" fn standin_port(function: &Function, side: Side, symbol: usize) -> Port {
    let symbol = &function.symbols(side)[symbol];
    let layout = symbol.reported;
    Port {
        name: symbol.name.as_ptr(),
        dtype: symbol.dtype.as_ptr(),
        extents: layout.extents,
        strides: layout.strides,
        bytes: layout.bytes(),
    }
}

/// Returns false, and the reason in `message`, if the simulator fails.
///
/// # Safety
///
/// Each list must hold the memory of every port in symbol order. No output may overlap another port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standin_evaluate(
    function: &Function,
    inputs: *const *const u8,
    outputs: *const *mut u8,
    message: &mut Message,
) -> bool {
    let sizes = |side| function.symbols(side).iter().map(|symbol| symbol.reported.bytes()).enumerate();
    // SAFETY: the caller vouches for the lists and the memory.
    let (inputs, mut outputs): (Vec<_>, Vec<_>) = unsafe {
        (
            sizes(Side::Inputs)
                .map(|(port, size)| std::slice::from_raw_parts(*inputs.add(port), size))
                .collect(),
            sizes(Side::Outputs)
                .map(|(port, size)| std::slice::from_raw_parts_mut(*outputs.add(port), size))
                .collect(),
        )
    };
    report(function.evaluate(&inputs, &mut outputs), message).is_some()
}

fn report<T>(result: Result<T>, message: &mut Message) -> Option<T> {
    if let Err(error) = &result {
        let text = error.to_string();
        let length = text.floor_char_boundary(message.len() - 1);
        message[..length].copy_from_slice(&text.as_bytes()[..length]);
        message[length] = 0;
    }
    result.ok()
}

//! Turns the caller's pointers into references, or into an error that names the argument.
//!
//! Each function is unsafe because a pointer that is neither null nor misaligned is taken to be valid for `'a`.

use std::ffi::{CStr, OsStr, c_char};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anekit_mil::{Result, ensure, invalid};

fn check<T>(pointer: *const T, name: impl Display) -> Result<()> {
    ensure!(!pointer.is_null(), "`{name}` is null");
    ensure!(pointer.is_aligned(), "`{name}` is not aligned for its type");
    Ok(())
}

pub unsafe fn given<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check(pointer, name)?;
    // SAFETY: the caller vouches for the rest.
    Ok(unsafe { &*pointer })
}

/// Room for one result.
pub unsafe fn place<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    check(pointer, name)?;
    // SAFETY: the caller vouches for the rest.
    Ok(unsafe { &mut *pointer.cast() })
}

/// An empty array may be null.
pub fn check_array<T>(start: *const T, count: usize, name: impl Display) -> Result<()> {
    // No machine has more addresses, so a larger count is a negative number or garbage.
    const MOST_BYTES: usize = 1 << 47;
    ensure!(count <= MOST_BYTES / size_of::<T>(), "`{name}` cannot have {count} items");
    if count == 0 { Ok(()) } else { check(start, name) }
}

pub unsafe fn array<'a, T>(start: *const T, count: usize, name: impl Display) -> Result<&'a [T]> {
    check_array(start, count, name)?;
    // SAFETY: the caller vouches for the rest.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } })
}

pub unsafe fn text<'a>(pointer: *const c_char, name: impl Display) -> Result<&'a str> {
    check(pointer, &name)?;
    // SAFETY: the caller vouches for the rest.
    unsafe { CStr::from_ptr(pointer) }
        .to_str()
        .map_err(|error| invalid!("`{name}` is not UTF-8 from byte {} on; convert it", error.valid_up_to()))
}

/// A path is whatever bytes the file system has.
pub unsafe fn path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    check(pointer, name)?;
    // SAFETY: the caller vouches for the rest.
    Ok(Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes())))
}

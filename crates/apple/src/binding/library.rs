//! System libraries, opened at run time so that a missing one is an error and not a failure to launch.

use std::ffi::{CStr, CString, c_void};
use std::ptr::NonNull;

use anekit_mil::{Error, Result};

/// A library that stays loaded for good, because Objective-C classes cannot be unloaded.
pub struct Library {
    handle: NonNull<c_void>,
    path: String,
}

impl Library {
    pub fn open(path: &str) -> Result<Self> {
        let path = if cfg!(ane_standin) { standin_path()? } else { path.to_owned() };
        let failure = |reason: &str| Error::system(format!("cannot load {path}: {reason}"));
        let name = CString::new(path.as_str()).map_err(|_| failure("the path holds a NUL byte"))?;
        // SAFETY: the name ends in NUL, and these libraries may be initialised on any thread.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let handle = NonNull::new(handle).ok_or_else(|| failure(&loader_error()))?;
        Ok(Self { handle, path })
    }

    /// # Safety
    ///
    /// `T` must be the function's pointer type, or a reference to the variable's type.
    pub unsafe fn symbol<T: Copy>(&self, name: &CStr) -> Result<T> {
        const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is never closed, and the name ends in NUL.
        let address = unsafe { libc::dlsym(self.handle.as_ptr(), name.as_ptr()) };
        if address.is_null() {
            return Err(Error::system(format!("{} has no symbol {}", self.path, name.to_string_lossy())));
        }
        // SAFETY: the address is not null, and the caller vouches for its type.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// One library stands in for all of Apple's.
fn standin_path() -> Result<String> {
    std::env::var("STANDIN").map_err(|_| {
        Error::system("this is a test build and STANDIN names no library; scripts/check-standin sets it")
    })
}

fn loader_error() -> String {
    // SAFETY: the result is null, or a string that is valid until this thread next calls the loader.
    unsafe {
        match libc::dlerror() {
            text if text.is_null() => "the loader gave no reason".into(),
            text => CStr::from_ptr(text).to_string_lossy().into_owned(),
        }
    }
}

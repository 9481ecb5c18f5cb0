//! How a call ends: with a code, and a message that is kept for its thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use anekit_runtime::{Error, ErrorKind};
use anekit_tasks::internal::as_option;

/// How a call ended. Unless it is `ANEKIT_OK`, `anekit_last_error` says more.
pub type Status = i32;

pub const ANEKIT_OK: Status = 0;
/// An argument, a file or a model cannot be used.
pub const ANEKIT_ERROR_INPUT: Status = 1;
/// The device, the network or the operating system failed.
pub const ANEKIT_ERROR_SYSTEM: Status = 2;
/// A buffer for a result is too small. Nothing was written to it, and the call can be made again.
pub const ANEKIT_ERROR_CAPACITY: Status = 3;
/// The library met a fault of its own. The model of that call can then only be freed.
pub const ANEKIT_ERROR_INTERNAL: Status = 4;
/// `anekit_cancel` or a callback stopped the call.
pub const ANEKIT_CANCELLED: Status = 5;
/// The call gave all its results, but the engine's are not the CPU's. The message names the layer and the way out.
pub const ANEKIT_INACCURATE: Status = 6;

pub(crate) struct Failure {
    pub status: Status,
    pub message: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = if error.kind() == ErrorKind::Input { ANEKIT_ERROR_INPUT } else { ANEKIT_ERROR_SYSTEM };
        Self { status, message: error.spelt(as_option) }
    }
}

impl From<anekit_mil::Error> for Failure {
    fn from(error: anekit_mil::Error) -> Self {
        Error::from(error).into()
    }
}

pub(crate) fn cancelled() -> Failure {
    Failure { status: ANEKIT_CANCELLED, message: "the call was cancelled".into() }
}

/// The end of a call that has given its results. The guard's warnings are a status, so that none can be overlooked.
pub(crate) fn judged(warnings: &[String]) -> Outcome {
    if warnings.is_empty() {
        return Ok(());
    }
    Err(Failure { status: ANEKIT_INACCURATE, message: warnings.join("\n") })
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Does the work of a function, which no panic may leave.
pub(crate) fn status_of(work: impl FnOnce() -> Outcome) -> Status {
    let Failure { status, message } = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return ANEKIT_OK,
        Ok(Err(failure)) => failure,
        Err(_) => Failure {
            status: ANEKIT_ERROR_INTERNAL,
            message: "anekit met a fault of its own, which stderr shows; please report it".into(),
        },
    };
    // A thread that is ending may have lost its variables already.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL is left")
}

/// The version of the library that is loaded, such as "0.1.0". A program that was built for an earlier one works with it.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The message of this thread's last call that did not give `ANEKIT_OK`, or "". It lasts until the next such call.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        // SAFETY: it is a C string until the next failure.
        unsafe { CStr::from_ptr(anekit_last_error()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_is_a_status_whose_message_stays_with_its_thread() {
        assert_eq!(status_of(|| panic!("in a test")), ANEKIT_ERROR_INTERNAL);
        assert_eq!(status_of(|| Ok(())), ANEKIT_OK);
        assert!(last_error().contains("a fault of its own"));
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    }
}

//! Core ML's compile step, for `objc/coreml.m`: from an `.mlpackage` to a folder of MIL text and weights.

use std::ffi::{CStr, c_char};
use std::fs;
use std::path::{Path, PathBuf};

use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::{Error, Result, text};

use crate::{Message, report};

/// Returns false, and the reason in `message`, if the package cannot be read.
///
/// # Safety
///
/// Both paths must be C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standin_unpack(
    package: *const c_char,
    folder: *const c_char,
    message: &mut Message,
) -> bool {
    // SAFETY: the caller vouches for the strings.
    let [package, folder] =
        [package, folder].map(|path| PathBuf::from(&*unsafe { CStr::from_ptr(path) }.to_string_lossy()));
    report(unpack(&package, &folder), message).is_some()
}

fn unpack(package: &Path, folder: &Path) -> Result<()> {
    let mut program = anekit_formats::coreml::open(package)?.program;
    let weights = blob::store(&mut program, WEIGHT_FILE, |tensor| tensor.count() > 16);
    fs::create_dir_all(folder.join("weights"))
        .and_then(|()| fs::write(folder.join(WEIGHT_FILE), &*weights))
        .and_then(|()| fs::write(folder.join("model.mil"), text::print(&program)))
        .map_err(|error| Error::file("write", folder, error))
}

//! The files that flags name as destinations.

use std::path::Path;

use anekit_formats::output::{File, Inputs};

use crate::failure::Outcome;

/// Claims the file that `flag` names, if it was given. Call this before anything is read, and name the model.
/// Whatever is read afterwards counts as an input too.
pub fn claim(path: Option<&Path>, flag: &'static str, inputs: &[&Path]) -> Outcome<Option<File>> {
    Ok(path.map(|path| File::claim(path, flag, Inputs::watch(inputs))).transpose()?)
}

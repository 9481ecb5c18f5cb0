//! The list of the files that anekit wrote in a folder, which are the only ones that it may replace.

use std::io::Read;

use anekit_formats::output::Names;
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;

/// One kind of folder's list.
pub struct Manifest {
    pub file: &'static str,
    pub format: &'static str,
}

#[derive(Serialize, Deserialize)]
struct Content {
    format: String,
    version: u64,
    files: Names,
}

impl Manifest {
    /// The list names itself too.
    pub fn listing(&self, mut files: Names) -> Vec<u8> {
        files.insert(self.file.into());
        let content = Content { format: self.format.into(), version: VERSION, files };
        format!("{:#}\n", serde_json::json!(content)).into()
    }

    /// `None` if the file is not a list of this kind.
    pub fn read(&self, file: impl Read) -> Option<Names> {
        let Content { format, version, files } = serde_json::from_reader(file).ok()?;
        (format == self.format && version == VERSION).then_some(files)
    }
}

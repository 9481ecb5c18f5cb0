//! A run's whole state in one safetensors file. Users keep these, so every version must go on loading.
//!
//! The tensors are the trainer's. The metadata has `format`, `version`, `run` (a [`Position`] as JSON) and
//! `crc32`, over `run` and then the tensors' data.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::path::Path;

use anekit_mil::{Bytes, DType, Error, Result, Tensor, TensorType, ensure, invalid};
use anekit_models::files;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::settings::Recipe;
use crate::names::{OUT, OVERWRITE};

const FORMAT: &str = "anekit-checkpoint";
/// Version 2 added the loss on answers, epochs, held-out files, tools, and an adapter's settings beside its rank.
/// Version 1 is read as a run that has none of those.
const VERSION: &str = "2";
const VERSIONS_READ: [&str; 2] = ["1", VERSION];
const DTYPES: [(DType, Dtype); 8] = [
    (DType::Fp64, Dtype::F64),
    (DType::Int64, Dtype::I64),
    (DType::UInt64, Dtype::U64),
    (DType::Fp32, Dtype::F32),
    (DType::Int32, Dtype::I32),
    (DType::UInt32, Dtype::U32),
    (DType::Fp16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
];

/// How far a run has come, and with what.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// Steps done, skipped ones too. It is also the position in the data.
    pub step: usize,
    pub recipe: Recipe,
    pub model_fingerprint: u32,
    pub data_fingerprint: u32,
    /// Whether the data has the ids of one call of its tokenizer, set up as in transformers. Older runs lack it.
    #[serde(default)]
    pub exact_tokens: bool,
    /// Whether the chat template is shown a row's `tools` and `chat_template_kwargs`.
    #[serde(default)]
    pub reads_tools: bool,
    /// When the run began, in seconds since 1970.
    #[serde(default)]
    pub began: Option<i64>,
    /// Of the held-out data, if that is a file of its own.
    #[serde(default)]
    pub validation_fingerprint: Option<u32>,
    pub device: String,
    pub first_loss: Option<f32>,
    pub last_loss: Option<f32>,
    pub first_validation_loss: Option<f32>,
    pub validation_loss: Option<f32>,
}

pub struct Checkpoint {
    pub position: Position,
    pub tensors: HashMap<String, Tensor>,
}

/// Writes straight from the tensors' own memory.
pub fn write(file: &mut dyn Write, position: &Position, mut state: Vec<(String, Tensor)>) -> io::Result<()> {
    // The widest first, so that each is aligned.
    state.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bits()));
    let run = serde_json::to_string(position)?;
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(run.as_bytes());
    let mut header = json!({});
    let mut offset = 0;
    for (name, tensor) in &state {
        let Some((_, dtype)) = DTYPES.iter().find(|(ours, _)| *ours == tensor.dtype()) else {
            return Err(io::Error::other(format!("`{name}` is {}, which it cannot hold", tensor.dtype())));
        };
        let end = offset + tensor.bytes().len();
        header[name] = json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": [offset, end] });
        checksum.update(tensor.bytes());
        offset = end;
    }
    header["__metadata__"] =
        json!({ "format": FORMAT, "version": VERSION, "run": run, "crc32": checksum.finalize().to_string() });
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    state.iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))
}

/// Whether a file begins as a checkpoint of any version does.
pub fn is_ours(mut file: impl Read) -> bool {
    let mut length = [0; 8];
    let header = file.read_exact(&mut length).ok().and_then(|()| {
        serde_json::from_reader::<_, serde_json::Value>(file.take(u64::from_le_bytes(length))).ok()
    });
    header.is_some_and(|header| header["__metadata__"]["format"] == FORMAT)
}

pub fn read(path: &Path) -> Result<Checkpoint> {
    let file = files::map(path)?;
    let (length, header) = SafeTensors::read_metadata(&file).map_err(|error| damaged(path, error))?;
    let field =
        |key: &str| header.metadata().as_ref().and_then(|all| all.get(key)).map_or("", String::as_str);
    ensure!(field("format") == FORMAT, "{} was not written by anekit; choose another {OUT}", path.display());
    ensure!(
        VERSIONS_READ.contains(&field("version")),
        "{} has format version {}, and this anekit reads up to {VERSION}; upgrade anekit",
        path.display(),
        field("version").escape_debug()
    );
    let start = size_of::<u64>() + length;
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(field("run").as_bytes());
    checksum.update(&file[start..]);
    if checksum.finalize().to_string() != field("crc32") {
        return Err(damaged(path, "its checksum is wrong"));
    }
    let position = serde_json::from_str(field("run")).map_err(|error| damaged(path, error))?;
    let mut tensors = HashMap::new();
    for (name, info) in header.tensors() {
        let (from, to) = info.data_offsets;
        let dtype = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype);
        let parts: Option<(_, Bytes)> = dtype.zip(file.window(start + from, to - from));
        let ((dtype, _), bytes) = parts.ok_or_else(|| damaged(path, "a tensor has an unknown type"))?;
        tensors.insert(name, Tensor::from_bytes(TensorType::new(*dtype, info.shape.clone()), bytes)?);
    }
    Ok(Checkpoint { position, tensors })
}

fn damaged(path: &Path, how: impl std::fmt::Display) -> Error {
    invalid!("{} is damaged ({how}); restore a copy, or start again with {OVERWRITE}", path.display())
}

//! A model's safetensors files, mapped into memory, with a record of which tensors were asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anekit_mil::{Bytes, Context, DType, Error, Result, TensorType, bail, ensure, invalid};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::files;
use crate::json::Keys;

pub const CONFIG_FILE: &str = "config.json";
pub const SINGLE_FILE: &str = "model.safetensors";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";

struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Bytes,
    used: bool,
}

#[derive(Default)]
pub struct Checkpoint {
    entries: BTreeMap<String, Entry>,
    /// It stands for weights that are not at hand.
    pub is_blank: bool,
}

impl Checkpoint {
    pub fn blank() -> Self {
        Self { is_blank: true, ..Self::default() }
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let mut checkpoint = Self::default();
        for path in weight_files(folder)? {
            checkpoint.add(&files::map(&path)?).at(|| path.display())?;
        }
        Ok(checkpoint)
    }

    pub fn open_file(path: &Path) -> Result<Self> {
        let mut checkpoint = Self::default();
        checkpoint.add(&files::map(path)?).at(|| path.display())?;
        Ok(checkpoint)
    }

    fn add(&mut self, file: &Bytes) -> Result<()> {
        let (header, metadata) = SafeTensors::read_metadata(file).map_err(|error| damaged(file, error))?;
        for (name, info) in metadata.tensors() {
            let (start, end) = info.data_offsets;
            let bytes = file.window(size_of::<u64>() + header + start, end - start);
            let bytes = bytes.ok_or_else(|| damaged(file, SafeTensorError::MetadataIncompleteBuffer))?;
            ensure!(
                !self.contains(&name),
                "the tensor `{}` is also in another shard; download the model again",
                name.escape_debug()
            );
            self.entries
                .insert(name, Entry { dtype: info.dtype, shape: info.shape.clone(), bytes, used: false });
        }
        Ok(())
    }

    /// Takes in the tensors of another checkpoint, with `prefix` before their names.
    pub fn absorb(&mut self, other: Self, prefix: &str) {
        self.entries
            .extend(other.entries.into_iter().map(|(name, entry)| (format!("{prefix}{name}"), entry)));
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| entry.shape.as_slice())
    }

    /// A float tensor's type and data. The data may be misaligned: older writers did not pad the header.
    pub fn get(&mut self, name: &str, shape: &[usize]) -> Result<(TensorType, Bytes)> {
        let Some(entry) = self.entries.get_mut(name) else {
            bail!("the weights lack the tensor `{name}`; check that config.json belongs to them");
        };
        let dtype = match entry.dtype {
            Dtype::F32 => DType::Fp32,
            Dtype::F16 => DType::Fp16,
            Dtype::BF16 => DType::Bf16,
            other => bail!("the tensor `{name}` is stored as {other}; use weights in F32, F16 or BF16"),
        };
        ensure!(
            entry.shape == shape,
            "the tensor `{name}` is {:?}, but config.json implies {shape:?}; check that they belong together",
            entry.shape
        );
        ensure!(
            entry.used || all_finite(dtype, &entry.bytes),
            "the tensor `{name}` holds a NaN or an infinity; the weights are damaged, so download or export them again"
        );
        entry.used = true;
        Ok((TensorType::new(dtype, shape), entry.bytes.clone()))
    }

    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter(|(_, entry)| !entry.used).map(|(name, _)| name.as_str())
    }
}

/// A number is not finite if all the bits of its exponent are set. Without an early exit, the loop is vectorised.
fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    if dtype == DType::Fp32 {
        return bytes
            .as_chunks()
            .0
            .iter()
            .fold(true, |finite, &word| finite & f32::from_le_bytes(word).is_finite());
    }
    let exponent = if dtype == DType::Fp16 { 0x7C00 } else { 0x7F80 };
    bytes
        .as_chunks()
        .0
        .iter()
        .fold(true, |finite, &word| finite & (u16::from_le_bytes(word) & exponent != exponent))
}

fn damaged(file: &Bytes, error: SafeTensorError) -> Error {
    use SafeTensorError::*;
    let fault = match error {
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            format!("is truncated or damaged: its {} bytes are not what its header describes", file.len())
        }
        other => format!("is not valid safetensors ({})", other.to_string().escape_debug()),
    };
    invalid!("the weight file {fault}; delete it and download it again")
}

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let single = folder.join(SINGLE_FILE);
    let index = folder.join(SHARD_INDEX);
    if files::is_listed(&single) {
        return Ok(vec![single]);
    }
    if !files::is_listed(&index) {
        return Err(no_weights(folder));
    }
    let locate = |name: String| {
        let path = folder.join(name);
        ensure!(path.exists(), "the shard {} is missing; download the model again", path.display());
        Ok(path)
    };
    shard_names(&index)?.into_iter().map(locate).collect()
}

/// The files that an index names, all within its folder.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let names = |mut keys: Keys| {
        let shards: BTreeMap<String, String> = keys.take("weight_map")?.unwrap_or_default();
        ensure!(!shards.is_empty(), "`weight_map` names no tensors; download the model again");
        let names: BTreeSet<_> = shards.into_values().collect();
        for name in &names {
            ensure!(
                name.split(['/', '\\']).all(|part| !matches!(part, "" | "." | ".."))
                    && !name.contains(char::is_control),
                "the shard {name:?} is outside the model's folder; name it by a relative path without `..`"
            );
        }
        Ok(names)
    };
    names(Keys::read(index)?).at(|| index.display())
}

/// Says why a folder has no weights that we can read, going by what it has instead.
pub fn no_weights(folder: &Path) -> Error {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    let advice = if names.iter().any(|name| name.starts_with("pytorch_model")) {
        "pytorch_model.bin is not supported, so load it with transformers and call `save_pretrained`"
    } else if names.iter().any(|name| name.ends_with(".gguf")) {
        "GGUF is not supported, so use the model that it was converted from"
    } else {
        "name a folder written by transformers' `save_pretrained`"
    };
    invalid!("{} has no {SINGLE_FILE} or {SHARD_INDEX}; {advice}", folder.display())
}

pub fn has_weights(folder: &Path) -> bool {
    [SINGLE_FILE, SHARD_INDEX].iter().any(|name| files::is_listed(&folder.join(name)))
}

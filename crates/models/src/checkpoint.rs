//! A model's weight files, mapped into memory, with a record of which tensors were asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anekit_mil::{Bytes, Context, DType, Error, Result, Tensor, TensorType, ensure, invalid};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::json::Keys;
use crate::listing::Listed;
use crate::{files, gguf, mlx};

pub const CONFIG_FILE: &str = "config.json";
pub const SINGLE_FILE: &str = "model.safetensors";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";

struct Entry {
    /// Or else the file's type, which we do not read.
    dtype: Result<DType, Dtype>,
    shape: Vec<usize>,
    bytes: Bytes,
    used: bool,
}

impl Entry {
    fn float_type(&self, name: &str) -> Result<DType> {
        let name = name.escape_debug();
        self.dtype.map_err(|other| {
            invalid!("the tensor `{name}` is stored as {other}; use weights in F32, F16 or BF16")
        })
    }
}

/// A tensor as a safetensors file holds it.
pub struct Stored<'a> {
    pub name: &'a String,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a Bytes,
}

#[derive(Default)]
pub struct Checkpoint {
    entries: BTreeMap<String, Entry>,
    /// It stands for weights that are not at hand.
    pub is_blank: bool,
    /// Its config is the file's own metadata.
    is_gguf: bool,
}

impl Checkpoint {
    pub fn blank() -> Self {
        Self { is_blank: true, ..Self::default() }
    }

    pub fn of_gguf() -> Self {
        Self { is_gguf: true, ..Self::default() }
    }

    /// The weights of a folder or a GGUF file.
    pub fn open(model: &Path) -> Result<Self> {
        if gguf::recognises(model) {
            return gguf::Model::open(model)?.checkpoint();
        }
        let config = model.join(CONFIG_FILE);
        let quantisation = mlx::Quantisation::of(&Keys::read_optional(&config)?.unwrap_or_default())
            .at(|| config.display())?;
        let mut checkpoint = Self::open_as_stored(model)?;
        if let Some(quantisation) = quantisation {
            quantisation.join_tensors(&mut checkpoint).at(|| model.display())?;
        }
        mlx::restore_gains(&mut checkpoint).at(|| model.display())?;
        Ok(checkpoint)
    }

    pub fn open_as_stored(folder: &Path) -> Result<Self> {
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
            let dtype = match info.dtype {
                Dtype::F32 => Ok(DType::Fp32),
                Dtype::F16 => Ok(DType::Fp16),
                Dtype::BF16 => Ok(DType::Bf16),
                other => Err(other),
            };
            self.entries.insert(name, Entry { dtype, shape: info.shape.clone(), bytes, used: false });
        }
        Ok(())
    }

    /// Adds a tensor of floats or of blocks.
    pub fn insert(&mut self, name: String, tensor: &Tensor) -> Result<()> {
        self.insert_data(name, (tensor.ty().clone(), tensor.bytes().clone()))
    }

    /// The same for data that may be more than one [`Tensor`] can hold.
    pub fn insert_data(&mut self, name: String, (ty, bytes): (TensorType, Bytes)) -> Result<()> {
        ensure!(
            !self.contains(&name),
            "two tensors stand for `{}`; convert the model again",
            name.escape_debug()
        );
        self.entries.insert(name, Entry { dtype: Ok(ty.dtype), shape: ty.shape, bytes, used: false });
        Ok(())
    }

    /// Adds a tensor, in place of any that has its name.
    pub fn replace(&mut self, name: &str, tensor: &Tensor) {
        let bytes = tensor.bytes().clone();
        let entry = Entry { dtype: Ok(tensor.dtype()), shape: tensor.shape().into(), bytes, used: false };
        self.entries.insert(name.into(), entry);
    }

    /// A tensor of floats or of blocks, in whatever shape it has.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let entry = self.entries.get(name).ok_or_else(|| self.lacks(name))?;
        Tensor::from_bytes(TensorType::new(entry.float_type(name)?, entry.shape.clone()), entry.bytes.clone())
    }

    /// All the tensors of a checkpoint that has no blocks.
    pub fn stored(&self) -> impl Iterator<Item = Stored<'_>> {
        self.entries.iter().map(|(name, entry)| {
            let dtype = match entry.dtype {
                Ok(DType::Fp16) => Dtype::F16,
                Ok(DType::Bf16) => Dtype::BF16,
                Ok(_) => Dtype::F32,
                Err(other) => other,
            };
            Stored { name, dtype, shape: &entry.shape, bytes: &entry.bytes }
        })
    }

    /// Takes out a tensor of floats or of packed codes.
    pub fn remove(&mut self, name: &str) -> Result<Tensor> {
        let entry = self.entries.remove(name).ok_or_else(|| self.lacks(name))?;
        let dtype = if entry.dtype == Err(Dtype::U32) { DType::UInt32 } else { entry.float_type(name)? };
        Tensor::from_bytes(TensorType::new(dtype, entry.shape), entry.bytes)
    }

    pub fn listing(&self) -> Vec<Listed> {
        let listed = |(name, entry): (&String, &Entry)| {
            let form = entry.dtype.map_or_else(
                |other| other.to_string(),
                |dtype| dtype.name().replace("fp", "f").to_uppercase(),
            );
            Listed { name: name.clone(), shape: entry.shape.clone(), form, bytes: Some(entry.bytes.len()) }
        };
        self.entries.iter().map(listed).collect()
    }

    /// What says which tensors there should be.
    fn description(&self) -> &'static str {
        if self.is_gguf { "the file's metadata" } else { CONFIG_FILE }
    }

    fn lacks(&self, name: &str) -> Error {
        invalid!(
            "the weights lack the tensor `{}`; check that {} belongs to them",
            name.escape_debug(),
            self.description()
        )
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
        let description = self.description();
        let Some(entry) = self.entries.get_mut(name) else { return Err(self.lacks(name)) };
        let dtype = entry.float_type(name)?;
        ensure!(
            entry.shape == shape || is_same_kernel(&entry.shape, shape),
            "the tensor `{name}` is {:?}, but {description} implies {shape:?}; check that they belong together",
            entry.shape
        );
        ensure!(
            entry.used || all_finite(dtype, &entry.bytes),
            "the tensor `{name}` holds a NaN or an infinity; the weights are damaged, so download or export them again"
        );
        if !entry.used {
            // Only what a device goes on to read should stay in memory.
            entry.bytes.release();
        }
        entry.used = true;
        Ok((TensorType::new(dtype, shape), entry.bytes.clone()))
    }

    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter(|(_, entry)| !entry.used).map(|(name, _)| name.as_str())
    }
}

/// A depthwise kernel is `[channels, 1, taps]` in PyTorch. MLX has the 1 last, and GGUF leaves it out.
fn is_same_kernel(stored: &[usize], wanted: &[usize]) -> bool {
    matches!(*wanted, [channels, 1, taps] if stored == [channels, taps] || stored == [channels, taps, 1])
}

/// A number is not finite if all the bits of its exponent are set. Without an early exit, the loop is vectorised.
pub fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    if let DType::Blocks(form) = dtype {
        return form.is_finite(bytes);
    }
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
        "to use a GGUF file in it, name that file"
    } else {
        "name a folder written by transformers' `save_pretrained`"
    };
    invalid!("{} has no {SINGLE_FILE} or {SHARD_INDEX}; {advice}", folder.display())
}

pub fn has_weights(folder: &Path) -> bool {
    [SINGLE_FILE, SHARD_INDEX].iter().any(|name| files::is_listed(&folder.join(name)))
}

//! A model's stored tensors, each decoded once.

use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_mil::{Bytes, Context, DType, Result, Tensor, TensorType, bail, ensure, invalid, shape};

use super::schema;
use crate::{files, output};

/// ONNX's element types by code, with ours where we have one.
const TYPES: [(&str, Option<DType>); 27] = [
    ("undefined", None),
    ("float", Some(DType::Fp32)),
    ("uint8", Some(DType::UInt8)),
    ("int8", Some(DType::Int8)),
    ("uint16", Some(DType::UInt16)),
    ("int16", Some(DType::Int16)),
    ("int32", Some(DType::Int32)),
    ("int64", Some(DType::Int64)),
    ("string", None),
    ("bool", Some(DType::Bool)),
    ("float16", Some(DType::Fp16)),
    ("double", Some(DType::Fp64)),
    ("uint32", Some(DType::UInt32)),
    ("uint64", Some(DType::UInt64)),
    ("complex64", None),
    ("complex128", None),
    ("bfloat16", Some(DType::Bf16)),
    ("float8e4m3fn", None),
    ("float8e4m3fnuz", None),
    ("float8e5m2", None),
    ("float8e5m2fnuz", None),
    ("uint4", Some(DType::UInt4)),
    ("int4", Some(DType::Int4)),
    ("float4e2m1", None),
    ("float8e8m0", None),
    ("uint2", Some(DType::UInt2)),
    ("int2", None),
];

pub fn element_type(code: i64) -> Result<DType> {
    match usize::try_from(code).ok().and_then(|code| TYPES.get(code)) {
        Some((_, Some(dtype))) => Ok(*dtype),
        Some((name, None)) => bail!("the element type {name} is not supported"),
        None => bail!("the element type numbered {code} is not supported"),
    }
}

/// 0, which is undefined, for a type that ONNX lacks.
pub fn element_code(dtype: DType) -> i32 {
    TYPES.iter().position(|(_, own)| *own == Some(dtype)).unwrap_or(0) as i32
}

pub fn extents(dims: &[i64]) -> Result<Vec<usize>> {
    let shape: Option<Vec<_>> = dims.iter().map(|&dim| usize::try_from(dim).ok()).collect();
    let shape = shape.ok_or_else(|| invalid!("the shape {dims:?} has a negative dimension"))?;
    shape::checked_count(&shape)?;
    Ok(shape)
}

pub fn stored_type(stored: &schema::Tensor) -> Result<TensorType> {
    Ok(TensorType::new(element_type(stored.data_type.into())?, extents(&stored.dims)?))
}

/// The file that holds a tensor's data, unless the model itself does.
pub fn location(stored: &schema::Tensor) -> Option<&str> {
    stored.external_data.iter().find(|entry| entry.key == "location").map(|entry| entry.value.as_str())
}

/// Keeps what it decodes, so that the translations for different shapes share their weights. Clones share it all.
#[derive(Clone)]
pub struct Store {
    /// Where external data is, unless the model came from memory.
    folder: Option<PathBuf>,
    kept: Arc<Mutex<Kept>>,
}

#[derive(Default)]
struct Kept {
    files: HashMap<String, Bytes>,
    /// By the address of the message, which stays put for as long as the model lives.
    decoded: HashMap<usize, Tensor>,
    /// By what was done, and to which tensors.
    derived: HashMap<(String, Vec<Source>), Tensor>,
    /// Where the data of all those tensors starts. No other tensor can come to lie there.
    lasting: HashSet<usize>,
}

/// How a tensor is known again in a later translation.
#[derive(PartialEq, Eq, Hash)]
enum Source {
    Identity((usize, TensorType)),
    Content(TensorType, Vec<u8>),
}

impl Kept {
    /// `None` unless the first tensor lasts. Others, such as scales, may have been computed.
    fn key(&self, purpose: &str, sources: &[&Tensor]) -> Option<(String, Vec<Source>)> {
        let lasts = |tensor: &Tensor| self.lasting.contains(&tensor.identity().0);
        let source = |tensor: &&Tensor| {
            if lasts(tensor) {
                Source::Identity(tensor.identity())
            } else {
                Source::Content(tensor.ty().clone(), tensor.bytes().to_vec())
            }
        };
        lasts(sources.first()?).then(|| (purpose.into(), sources.iter().map(source).collect()))
    }
}

impl Store {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, kept: Arc::default() }
    }

    pub fn note_input(&self, location: &str) {
        for folder in self.folder.iter() {
            output::note_input(&folder.join(location));
        }
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tensor(&self, stored: &schema::Tensor) -> Result<Tensor> {
        let address = std::ptr::from_ref(stored).addr();
        if let Some(tensor) = self.kept().decoded.get(&address) {
            return Ok(tensor.clone());
        }
        let tensor = self.decode(stored).at(|| format!("the tensor `{}`", stored.name.escape_debug()))?;
        let mut kept = self.kept();
        kept.lasting.insert(tensor.identity().0);
        kept.decoded.insert(address, tensor.clone());
        Ok(tensor)
    }

    /// What `make` works out from `sources`. If the first is the file's own, or derived from one, that happens once.
    /// `purpose` must say all else that the result depends on.
    pub fn derived(&self, purpose: &str, sources: &[&Tensor], make: impl FnOnce() -> Tensor) -> Tensor {
        let Some(key) = self.kept().key(purpose, sources) else { return make() };
        if let Some(tensor) = self.kept().derived.get(&key) {
            return tensor.clone();
        }
        let made = make();
        let mut kept = self.kept();
        let tensor = kept.derived.entry(key).or_insert(made).clone();
        kept.lasting.insert(tensor.identity().0);
        tensor
    }

    pub fn transposed(&self, matrix: &Tensor) -> Tensor {
        self.derived("transposed", &[matrix], || matrix.transpose())
    }

    fn decode(&self, stored: &schema::Tensor) -> Result<Tensor> {
        let ty = stored_type(stored)?;
        let bytes = match ty.dtype {
            _ if stored.is_external => self.external(&stored.external_data, ty.dtype.bytes(ty.count()))?,
            _ if !stored.raw_data.is_empty() => Bytes::new(stored.raw_data.clone()),
            DType::Fp32 => Bytes::from_elements(stored.float_data.clone()),
            DType::Fp64 => Bytes::from_elements(stored.double_data.clone()),
            DType::Int32 => Bytes::from_elements(stored.int32_data.clone()),
            DType::Int64 => Bytes::from_elements(stored.int64_data.clone()),
            DType::UInt64 => Bytes::from_elements(stored.uint64_data.clone()),
            DType::UInt32 => {
                Bytes::from_elements(stored.uint64_data.iter().map(|&word| word as u32).collect())
            }
            dtype if dtype.bits() == 16 => {
                Bytes::from_elements(stored.int32_data.iter().map(|&word| word as u16).collect())
            }
            _ => Bytes::from_elements(stored.int32_data.iter().map(|&word| word as u8).collect()),
        };
        Tensor::from_bytes(ty, bytes)
    }

    fn external(&self, entries: &[schema::Entry], needed: usize) -> Result<Bytes> {
        let field = |key| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key, default| match field(key) {
            Some(text) => {
                text.parse().map_err(|_| invalid!("its external {key} {text:?} is not a count of bytes"))
            }
            None => Ok(default),
        };
        let location = field("location").ok_or_else(|| invalid!("its external data has no location"))?;
        let offset = number("offset", 0)?;
        let length = number("length", needed)?;
        let file = self.file(location)?;
        file.window(offset, length).ok_or_else(|| {
            invalid!(
                "{location:?} is truncated: it has {} bytes, not {length} from position {offset}; copy it again",
                file.len()
            )
        })
    }

    fn file(&self, location: &str) -> Result<Bytes> {
        if let Some(file) = self.kept().files.get(location) {
            return Ok(file.clone());
        }
        let Some(folder) = &self.folder else {
            bail!("its data is in {location:?}; load the model by its path")
        };
        let file = files::map(&locate(folder, location)?)?;
        self.kept().files.insert(location.into(), file.clone());
        Ok(file)
    }
}

fn locate(folder: &Path, location: &str) -> Result<PathBuf> {
    let outside =
        || invalid!("its data file {location:?} is outside the model's folder; keep it beside the model");
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    {
        return Err(outside());
    }
    let path = folder.join(location);
    ensure!(path.exists(), "the data file {} is missing; keep it with the model", path.display());
    let resolve =
        |path: &Path| path.canonicalize().map_err(|error| anekit_mil::Error::file("read", path, error));
    let target = resolve(&path)?;
    let home = resolve(folder)?;
    if target.starts_with(&home) || is_in_hub_cache(&target, &home) { Ok(path) } else { Err(outside()) }
}

/// The hub's cache links each file of a snapshot to a blob, which is its repository's own or shared by all of them.
fn is_in_hub_cache(target: &Path, home: &Path) -> bool {
    let snapshots = home.ancestors().find(|ancestor| ancestor.ends_with("snapshots"));
    let Some(repository) = snapshots.and_then(Path::parent) else { return false };
    let stores = [repository.join("blobs"), repository.with_file_name("blobs")];
    stores.iter().any(|store| target.starts_with(store))
}

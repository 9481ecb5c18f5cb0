//! A trainer's checkpoint, which is one safetensors file. Users keep these, so every version must go on loading.
//!
//! The tensors are the trainer's state, and `buffer/NAME` for each buffer. The metadata has one [`Header`], as JSON.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anekit_formats::files;
use anekit_formats::output::{File, Inputs};
use anekit_mil::{self as mil, Bytes, Context, DType, Tensor, TensorType, ensure, invalid};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use super::Trainer;
use crate::Result;

const HEADER_KEY: &str = "anekit-trainer";
const VERSION: u32 = 1;
const DTYPES: [(DType, Dtype); 6] = [
    (DType::Fp32, Dtype::F32),
    (DType::Fp64, Dtype::F64),
    (DType::Int32, Dtype::I32),
    (DType::Int64, Dtype::I64),
    (DType::UInt64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
];

type Tensors = BTreeMap<String, Tensor>;

/// The version comes apart from the other fields, since a later one may have others.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    fingerprint: u32,
    seed: u64,
    /// Over the tensors' data, in the order of their names.
    crc32: u32,
}

impl Trainer {
    /// Writes the parameters, the optimiser's moments, the count of steps and the seed to one safetensors file.
    /// An earlier file stays as it is until the new one is whole.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let file = File::claim(path.as_ref(), "path", Inputs::watch(None::<&Path>))?;
        let tensors = self.tensors();
        let header = Header {
            version: VERSION,
            fingerprint: self.fingerprint,
            seed: self.settings.seed,
            crc32: checksum(&tensors),
        };
        Ok(file.write(&encode(&header, &tensors)?)?)
    }

    /// Goes on from a checkpoint of the same model. With the same options, device and batches, the steps that follow
    /// are those of an unbroken run, bit for bit. On an error nothing changes.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let (header, tensors) = decode(&files::map(path)?).at(|| path.display())?;
        ensure!(
            header.fingerprint == self.fingerprint,
            "{} is a checkpoint of another model, with other layers, parameters or frozen weights; \
             build the model as it was when that was saved",
            path.display()
        );
        Ok(self.take_over(&tensors, header.seed).at(|| path.display())?)
    }

    /// All that training changes.
    pub(super) fn tensors(&self) -> Tensors {
        let buffers = self.buffers.iter().map(|(name, value)| (format!("buffer/{name}"), value.clone()));
        self.state().into_iter().chain(buffers).collect()
    }

    /// The reverse of [`Self::tensors`].
    pub(super) fn take_over(&mut self, tensors: &Tensors, seed: u64) -> mil::Result<()> {
        let mut buffers = self.buffers.clone();
        for (name, value) in &mut buffers {
            let stored = tensors.get(&format!("buffer/{name}")).filter(|stored| stored.ty() == value.ty());
            *value =
                stored.ok_or_else(|| invalid!("it has no buffer `{name}` of type {}", value.ty()))?.clone();
        }
        self.restore(|name| tensors.get(name).cloned())?;
        self.buffers = buffers;
        self.settings.seed = seed;
        Ok(())
    }
}

fn checksum(tensors: &Tensors) -> u32 {
    let mut checksum = crc32fast::Hasher::new();
    for tensor in tensors.values() {
        checksum.update(tensor.bytes());
    }
    checksum.finalize()
}

fn encode(header: &Header, tensors: &Tensors) -> mil::Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let known = DTYPES.iter().find(|(ours, _)| *ours == tensor.dtype());
        let (_, dtype) =
            known.ok_or_else(|| invalid!("a checkpoint cannot hold `{name}`, which is {}", tensor.ty()))?;
        let view = TensorView::new(*dtype, tensor.shape().to_vec(), tensor.bytes());
        views.push((name, view.expect("a tensor's bytes fit its type")));
    }
    let header = serde_json::to_string(header).expect("a header is only numbers");
    safetensors::serialize(views, Some(HashMap::from([(HEADER_KEY.into(), header)])))
        .map_err(|error| invalid!("cannot make a checkpoint: {error}"))
}

fn decode(file: &[u8]) -> mil::Result<(Header, Tensors)> {
    let damaged =
        |why: &dyn std::fmt::Display| invalid!("it is damaged or no checkpoint ({why}); restore a copy");
    let (_, listing) = SafeTensors::read_metadata(file).map_err(|error| damaged(&error))?;
    let header = listing.metadata().as_ref().and_then(|metadata| metadata.get(HEADER_KEY));
    let header = header.ok_or_else(|| {
        invalid!("it is no checkpoint of a Trainer; name a file that `save_checkpoint` wrote")
    })?;
    let Versioned { version } = serde_json::from_str(header).map_err(|error| damaged(&error))?;
    ensure!(
        version == VERSION,
        "it has format version {version}, and this anekit reads {VERSION}; upgrade anekit"
    );
    let header: Header = serde_json::from_str(header).map_err(|error| damaged(&error))?;

    let mut tensors = Tensors::new();
    for (name, view) in SafeTensors::deserialize(file).map_err(|error| damaged(&error))?.iter() {
        let known = DTYPES.iter().find(|(_, theirs)| *theirs == view.dtype());
        let (dtype, _) = known.ok_or_else(|| damaged(&"a tensor has an unknown type"))?;
        // A copy, since the trainer outlives the file.
        let bytes = Bytes::new(view.data().to_vec());
        tensors.insert(name.into(), Tensor::from_bytes(TensorType::new(*dtype, view.shape()), bytes)?);
    }
    if checksum(&tensors) != header.crc32 {
        return Err(damaged(&"its checksum is wrong"));
    }
    Ok((header, tensors))
}

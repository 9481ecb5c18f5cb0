//! Describes a file without running it.

mod checkpoints;
mod programs;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anekit_formats::coreml::{self, Container};
pub use anekit_formats::e5::{E5, E5Dispatch};
pub use anekit_formats::hwx::{Hwx, HwxPort, HwxRegisters, HwxSection, HwxSegment, HwxTask};
use anekit_formats::{e5, files, gguf, hwx, onnx};
use anekit_mil::{self as mil, Bytes, Context, bail, blob, text};
pub use checkpoints::{CheckpointInfo, TensorInfo};
use serde::Serialize;

use crate::Result;

/// What a file holds. Serialized, it is the JSON of `anekit inspect`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// `mil`, `mlmodelc`, `mlpackage`, `mlmodel`, `onnx`, `gguf`, `mlx`, `safetensors`, `blob`, `hwx` or `e5`.
    pub format: &'static str,
    /// What was found.
    #[serde(flatten)]
    pub content: Content,
}

/// The description of one kind of file.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Content {
    /// MIL text, a Core ML model or an ONNX model.
    Model(ModelInfo),
    /// A GGUF file, or the folder of an MLX or Hugging Face model.
    Checkpoint(CheckpointInfo),
    /// A weight file.
    Weights {
        /// Its blobs, in order.
        blobs: Vec<BlobInfo>,
    },
    /// A compiled program for the engine.
    Hwx(Hwx),
    /// A list of dispatches.
    E5(E5),
}

/// A model's functions and weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// Its functions. A pipeline's stages are joined into one.
    pub functions: Vec<FunctionInfo>,
    /// The function that runs when none is chosen, if there is one.
    pub default_function: Option<String>,
    /// How many programs it is a pipeline of; 1 for any other model.
    pub stages: usize,
    /// The tools that made it, with their versions.
    pub build_info: BTreeMap<String, String>,
    /// The size of its weights as they are stored.
    pub weight_bytes: usize,
    /// The weight files that it names but that are not there.
    pub missing_files: Vec<String>,
    /// Why it would not run: unsupported ops, and types that are wrong.
    pub problems: Vec<String>,
}

/// One function of a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FunctionInfo {
    /// Its name.
    pub name: String,
    /// Its op set, such as `ios18` or `ai.onnx 17`.
    pub opset: String,
    /// Its inputs, with its states.
    pub inputs: Vec<ValueInfo>,
    /// Its outputs.
    pub outputs: Vec<ValueInfo>,
    /// How many ops it has, with `const` and with those in branches and loops.
    pub operations: usize,
    /// How many it has of each kind.
    pub op_counts: BTreeMap<String, usize>,
    /// A classifier's labels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub class_labels: Vec<String>,
}

/// An input or output of a function.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name.
    pub name: String,
    /// Its element type, such as `fp16`, or its whole type if it is not a tensor.
    pub dtype: String,
    /// Its dimensions, with `None` for a flexible one. `None` as a whole if not even the rank is known.
    pub shape: Option<Vec<Option<usize>>>,
    /// Whether the model keeps it from one call to the next.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub state: bool,
    /// The shapes that a flexible value may have, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_shapes: Option<String>,
    /// The shape that a flexible input has unless it is given another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_shape: Option<Vec<usize>>,
    /// For an image, its channels: `gray`, `rgb` or `bgr`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<&'static str>,
}

/// One tensor's data in a weight file.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct BlobInfo {
    /// The position of its record, which is the `offset` in `BLOBFILE`.
    pub offset: u64,
    /// Its element type.
    pub dtype: String,
    /// How many elements it has, if the type is known.
    pub elements: Option<u64>,
    /// The length of its data.
    pub bytes: u64,
}

/// Describes MIL text, a Core ML, ONNX or GGUF model, an MLX or Hugging Face folder, a weight file, an HWX file or an E5 file or bundle. A model
/// needs neither its weights nor supported ops to be described.
///
/// ```no_run
/// if let anekit::Content::Model(model) = anekit::inspect("encoder.mlpackage")?.content {
///     println!("{} ops", model.functions[0].operations);
/// }
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn inspect(path: impl AsRef<Path>) -> Result<Inspection> {
    let (path, kind) = identify(path.as_ref())?;
    let here = || path.display();
    let (format, content) = match kind {
        Kind::CoreMl => {
            let model = coreml::read(&path)?;
            let format = match model.container {
                Container::Text => "mil",
                Container::Compiled => "mlmodelc",
                Container::Package => "mlpackage",
                Container::Protobuf => "mlmodel",
            };
            (format, Content::Model(programs::of_core_ml(model).at(here)?))
        }
        Kind::Onnx => ("onnx", Content::Model(programs::of_onnx(onnx::File::open(&path)?.describe()))),
        Kind::Checkpoint => {
            let (format, checkpoint) = checkpoints::describe(&path)?;
            (format, Content::Checkpoint(checkpoint))
        }
        Kind::Blob(bytes) => {
            let describe = |record: blob::Record| BlobInfo {
                offset: record.offset,
                dtype: record.type_name(),
                elements: record.elements(),
                bytes: record.length,
            };
            (
                "blob",
                Content::Weights { blobs: blob::list(&bytes).at(here)?.into_iter().map(describe).collect() },
            )
        }
        Kind::Hwx(bytes) => ("hwx", Content::Hwx(hwx::read(&bytes).at(here)?)),
        Kind::E5(bytes) => ("e5", Content::E5(e5::read(&bytes).at(here)?)),
    };
    Ok(Inspection { format, content })
}

/// A model as MIL text. An ONNX model is translated, with 1 for each flexible dimension, and its large
/// weights are only named.
pub fn mil_text(path: impl AsRef<Path>) -> Result<String> {
    let program = match identify(path.as_ref())? {
        (path, Kind::CoreMl) => coreml::read(&path)?.program,
        (path, Kind::Onnx) => {
            let function = onnx::Model::open(&path)?.translate_with_defaults().at(|| path.display())?;
            let mut program = mil::Program::new(vec![anekit_compiler::passes::prune(&function)]);
            blob::store(&mut program, blob::WEIGHT_FILE, |tensor| tensor.count() > 64);
            program
        }
        (path, _) => bail!("{} holds no program to print as MIL; it can only be inspected", path.display()),
    };
    Ok(text::print(&program))
}

enum Kind {
    CoreMl,
    Onnx,
    Checkpoint,
    Blob(Bytes),
    Hwx(Bytes),
    E5(Bytes),
}

/// The file to read for a path, and its kind: by its name where that says, and else by its first bytes.
fn identify(path: &Path) -> mil::Result<(PathBuf, Kind)> {
    let metadata = std::fs::metadata(path).map_err(|error| mil::Error::file("open", path, error))?;
    let is_named =
        |names: &[&str]| path.file_name().is_some_and(|name| names.iter().any(|known| name == *known));
    if is_named(&["coremldata.bin", "metadata.json", "Manifest.json"]) {
        // These only make sense as parts of their model.
        let whole = std::path::absolute(path).map_err(|error| mil::Error::file("open", path, error))?;
        if let Some(model) = whole.ancestors().skip(1).take(2).find(|folder| coreml::recognises(folder)) {
            return Ok((model.into(), Kind::CoreMl));
        }
    }
    let kind = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
        _ if coreml::recognises(path) => Kind::CoreMl,
        _ if gguf::recognises(path) || anekit_models::has_weights(path) => Kind::Checkpoint,
        _ if metadata.is_dir() => match e5_within(path, 3) {
            Some(file) => return identify(&file),
            None => bail!(
                "{} is a folder, but not a Core ML, MLX or Hugging Face model or an E5 bundle; name a file in it",
                path.display()
            ),
        },
        _ if onnx::recognises(path) => Kind::Onnx,
        extension => {
            let bytes = files::map(path)?;
            let start = String::from_utf8_lossy(&bytes[..bytes.len().min(4096)]).replace('\0', "");
            match extension.as_ref().and_then(|extension| extension.to_str()) {
                _ if hwx::recognises(&bytes) => Kind::Hwx(bytes),
                _ if blob::recognises(&bytes) => Kind::Blob(bytes),
                Some("hwx") => Kind::Hwx(bytes),
                Some("e5") => Kind::E5(bytes),
                _ if start.lines().any(|line| {
                    line.trim_start_matches(|letter: char| !letter.is_ascii_graphic()).starts_with("program(")
                }) =>
                {
                    Kind::CoreMl
                }
                _ if e5::recognises(&bytes) => Kind::E5(bytes),
                _ => bail!(
                    "{} is not a MIL, Core ML, ONNX, GGUF, weight, HWX or E5 file, or it is truncated",
                    path.display()
                ),
            }
        }
    };
    Ok((path.into(), kind))
}

/// The `.e5` file of a bundle, which may be in bundles within it.
fn e5_within(folder: &Path, depth: usize) -> Option<PathBuf> {
    let mut entries: Vec<_> = std::fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries.into_iter().find_map(|entry| match entry.extension()?.to_str()? {
        "e5" if entry.is_file() => Some(entry),
        "bundle" => e5_within(&entry, depth.checked_sub(1)?),
        _ => None,
    })
}

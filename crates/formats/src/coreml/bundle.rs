//! Finds the program in each of the forms that a model has on disk.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use anekit_mil::blob::{self, MODEL_PATH};
use anekit_mil::{Context, Error, Literal, Result, bail, ensure, invalid, text};

use super::schema::{self, ModelDescription};
use super::{Container, Stage, pipeline, protobuf};
use crate::files;

const TEXT: &str = "model.mil";
const MANIFEST: &str = "Manifest.json";
const INTERFACE: &str = "coremldata.bin";
const OLD_NETWORK: &str = "model.espresso.net";
/// How deeply compiled pipelines may nest.
const MAX_DEPTH: usize = 8;

pub(super) fn container(path: &Path) -> Option<Container> {
    let extension = path.extension().map(|extension| extension.to_ascii_lowercase());
    let holds = |name: &str| path.join(name).is_file();
    match extension.as_ref().and_then(|extension| extension.to_str()) {
        Some("mlmodel") => Some(Container::Protobuf),
        Some("mlpackage") => Some(Container::Package),
        Some("mlmodelc") => Some(Container::Compiled),
        _ if holds(TEXT) || holds(OLD_NETWORK) || holds(INTERFACE) && path.join("model0").is_dir() => {
            Some(Container::Compiled)
        }
        _ if holds(MANIFEST) && path.join("Data").is_dir() => Some(Container::Package),
        Some("mil") => Some(Container::Text),
        _ => None,
    }
}

/// The model, and the folder that its weights are relative to.
pub(super) fn read(path: &Path, container: Container) -> Result<(Stage, PathBuf)> {
    if matches!(container, Container::Package | Container::Compiled) {
        let metadata = std::fs::metadata(path).map_err(|error| Error::file("open", path, error))?;
        ensure!(
            metadata.is_dir(),
            "{} must be a folder; if it is an archive, unpack it first",
            path.display()
        );
    }
    let (stage, file) = match container {
        Container::Compiled => return Ok((compiled(path, &[])?, path.into())),
        Container::Text => (read_text(path)?, path.into()),
        Container::Protobuf => (read_protobuf(path)?, path.into()),
        Container::Package => {
            let file = root_model(path)?;
            (read_protobuf(&file)?, file)
        }
    };
    Ok((stage, files::folder_of(&file).into()))
}

fn read_text(path: &Path) -> Result<Stage> {
    let program = text::parse(&files::read_text(path)?).at(|| path.display())?;
    Ok(Stage { program, interface: ModelDescription::default(), count: 1 })
}

fn read_protobuf(path: &Path) -> Result<Stage> {
    protobuf::read(&files::map(path)?).at(|| path.display())
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    root_model_identifier: String,
    item_info_entries: HashMap<String, Item>,
}

#[derive(serde::Deserialize)]
struct Item {
    path: PathBuf,
}

fn root_model(package: &Path) -> Result<PathBuf> {
    let path = package.join(MANIFEST);
    let fault = |what: &dyn std::fmt::Display| invalid!("{}: {what}; restore the package", path.display());
    let manifest: Manifest =
        serde_json::from_str(&files::read_text(&path)?).map_err(|error| fault(&error))?;
    let item = manifest
        .item_info_entries
        .get(&manifest.root_model_identifier)
        .ok_or_else(|| fault(&"the root model is not listed"))?;
    if !item.path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(fault(&format_args!("the model's path {:?} is outside the package", item.path)));
    }
    Ok(package.join("Data").join(&item.path))
}

/// The program or pipeline in the folder that `within` leads to from the bundle's root.
fn compiled(root: &Path, within: &[String]) -> Result<Stage> {
    let folder = within.iter().fold(root.to_path_buf(), |folder, name| folder.join(name));
    ensure!(within.len() <= MAX_DEPTH, "{}: pipelines nest more than {MAX_DEPTH} deep", folder.display());
    if files::is_listed(&folder.join(TEXT)) {
        let mut stage = read_text(&folder.join(TEXT))?;
        stage.interface = interface(&folder)?.unwrap_or_default();
        for literal in blob::literals(&mut stage.program) {
            if let Literal::Blob(blob) = literal {
                blob.path = from_root(within, &blob.path).unwrap_or_else(|| blob.path.clone());
            }
        }
        return Ok(stage);
    }
    if folder.join(OLD_NETWORK).exists() {
        return Err(protobuf::old_network()).at(|| folder.display());
    }
    let names = (0..).map(|index| format!("model{index}")).take_while(|name| folder.join(name).is_dir());
    let stages = names.map(|name| compiled(root, &[within, &[name]].concat())).collect::<Result<Vec<_>>>()?;
    ensure!(
        !stages.is_empty(),
        "{} has no {TEXT}, so it is incomplete or not an ML program",
        folder.display()
    );
    let Some(interface) = interface(&folder)? else {
        bail!(
            "{} is missing or damaged, and only it names the pipeline's outputs",
            folder.join(INTERFACE).display()
        )
    };
    pipeline::join(stages, interface).at(|| folder.display())
}

/// A stage's weight file as seen from the bundle's root, unless it is outside the bundle.
fn from_root(within: &[String], path: &str) -> Option<String> {
    let mut parts: Vec<_> = within.iter().map(String::as_str).collect();
    for part in path.strip_prefix(MODEL_PATH)?.split('/') {
        match part {
            ".." => drop(parts.pop()?),
            _ => parts.push(part),
        }
    }
    Some(format!("{MODEL_PATH}{}", parts.join("/")))
}

/// The description in `coremldata.bin`: after a header, a label and 32 more bytes, each part with its length.
/// The layout is not published, so a file that does not follow it says nothing.
fn interface(folder: &Path) -> Result<Option<ModelDescription>> {
    if !folder.join(INTERFACE).exists() {
        return Ok(None);
    }
    let bytes = files::map(&folder.join(INTERFACE))?;
    let part = |rest: &'_ [u8], gap: usize| {
        let (length, rest) = rest.get(gap..)?.split_first_chunk()?;
        let length =
            usize::try_from(u64::from_le_bytes(*length)).ok().filter(|&length| length <= rest.len())?;
        Some(bytes.len() - rest.len()..bytes.len() - rest.len() + length)
    };
    let description = part(&bytes, 0x1c).and_then(|label| part(&bytes[label.end..], 0x20));
    Ok(description.and_then(|range| schema::decode(&bytes[range]).ok()))
}

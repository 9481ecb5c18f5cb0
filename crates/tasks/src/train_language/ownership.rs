//! Which files of a folder a run wrote. Users keep these folders, so every version must go on being recognised.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anekit_formats::output::{Kind, Names};
use anekit_models::TEXT_FILES;

use super::output::{CHECKPOINT, CURVE, METRICS};
use super::{checkpoint, metrics};
use crate::manifest::Manifest;

pub const RUN: Kind = Kind { name: "a training run", setting: &crate::names::OUT, own_files };
pub const MANIFEST: Manifest = Manifest { file: "anekit-run.json", format: "anekit-run" };
pub const MODEL_FILES: [&str; 2] = ["model.safetensors", "config.json"];
pub const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_config.json"];

/// Enough for a manifest, for a line of metrics, and for the header of a checkpoint of any model.
const HEAD_BYTES: u64 = 16 << 20;

fn own_files(folder: &Path) -> Option<Names> {
    let Some(file) = head(folder, MANIFEST.file) else { return without_manifest(folder) };
    let files = MANIFEST.read(file)?;
    // Whoever has removed both of these has made a finished model of the folder, to be kept.
    let is_run = folder.join(CHECKPOINT).exists() || folder.join(METRICS).exists();
    is_run.then_some(files)
}

/// An older run is known by the content of its checkpoint or its metrics. Other programs use the same names.
fn without_manifest(folder: &Path) -> Option<Names> {
    let has = |name: &str| folder.join(name).exists();
    let has_our_checkpoint = head(folder, CHECKPOINT).is_some_and(checkpoint::is_ours);
    let has_our_metrics = head(folder, METRICS).is_some_and(metrics::are_ours);
    let has_empty_metrics = folder.join(METRICS).metadata().is_ok_and(|metadata| metadata.len() == 0);
    let died_before_a_step = has_empty_metrics && folder.read_dir().ok()?.count() == 1;
    if !has_our_checkpoint && !has_our_metrics && !died_before_a_step {
        return None;
    }
    let mut names = vec![CHECKPOINT, CURVE];
    if has_our_metrics || has_empty_metrics {
        names.push(METRICS);
    }
    // A model was only ever written after a checkpoint and its curve.
    if has(CHECKPOINT) || has(CURVE) {
        names.extend(TEXT_FILES.iter().filter(|name| !MODEL_FILES.contains(name)));
        names.extend(if has(ADAPTER_FILES[1]) { ADAPTER_FILES } else { MODEL_FILES });
    }
    Some(names.into_iter().filter(|name| has(name)).map(String::from).collect())
}

fn head(folder: &Path, name: &str) -> Option<BufReader<impl Read + use<>>> {
    let path = Some(folder.join(name)).filter(|path| path.is_file())?;
    Some(BufReader::new(File::open(path).ok()?.take(HEAD_BYTES)))
}

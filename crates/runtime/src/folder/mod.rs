//! The folder that `compile` writes. Users keep these, so every version must go on loading.
//!
//! ```text
//! plan.json                        the manifest below
//! programs/NNN/model.mil           one for each program on the engine
//! programs/NNN/weights/weight.bin
//! host/graph.mil, host/weights.bin the portable graph, for `cpu`, and the plan's host steps
//! host/steps.bin                   any weights that only the host steps have
//! host/traces.json                 where the model's values lie in the programs
//! host/model.onnx                  for a graph that runs in stages, whose sizes no plan can foresee
//! tokenizer.json, ...              for a model that reads or writes text
//! ```

mod checksums;
mod refusal;
mod save;

use std::collections::HashMap;
use std::path::Path;

use anekit_compiler::plan::Entry;
use anekit_compiler::{Chip, Plan, passes};
use anekit_formats::files;
use anekit_mil::blob::WEIGHT_FILE;
use anekit_mil::{Error, Program, Result, device, ensure, invalid};
use checksums::Checksums;
pub use refusal::{Refusal, note_lowering_again};
pub use save::{COMPILED, TextFile, Writer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Settings;

pub const MANIFEST: &str = "plan.json";
const FORMAT: &str = "anekit-plan";
/// Version 2 added ports that return magnitudes, and inputs that are bound to their values.
/// Version 3 added programs of several functions.
/// Version 4 added speech models, with states that a program fills.
/// Version 5 added graphs that are compiled for several shapes, or in stages.
const VERSION: u64 = 5;
const HOST_GRAPH: &str = "host/graph.mil";
pub const STAGED_MODEL: &str = "host/model.onnx";
const TRACES: &str = "host/traces.json";
const HOST_WEIGHTS: &str = "host/weights.bin";
const STEP_WEIGHTS: &str = "host/steps.bin";

/// What a folder holds. `I` describes a graph's inputs and outputs as its user knows them.
pub struct Contents<I> {
    /// The portable functions.
    pub program: Program,
    pub plan: Plan,
    /// Present for a language model.
    pub language: Option<Limits>,
    pub is_speech: bool,
    /// Older folders lack it, as those of language models do.
    pub interface: Option<I>,
}

#[derive(Serialize, Deserialize)]
struct Manifest<I> {
    format: String,
    version: u64,
    chip: Chip,
    language: Option<Limits>,
    interface: Option<I>,
    programs: usize,
    /// The first functions of the host's graph are the portable ones; this many host steps follow.
    host_functions: usize,
    /// Older folders lack it.
    #[serde(default)]
    files: Checksums,
    entries: Vec<Entry>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    as_written: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    speech: bool,
}

/// How many tokens a language model holds, and the most that it could.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub context: usize,
    pub max_context: usize,
    /// A text longer than this has other rotary angles for all its tokens. In the tables, those of its first tokens
    /// follow the rows of the context.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub short_context: Option<usize>,
}

pub fn program_folder(index: usize) -> String {
    format!("programs/{index:03}")
}

/// A program's text and its weights.
fn program_files(index: usize) -> [String; 2] {
    ["model.mil", WEIGHT_FILE].map(|name| format!("{}/{name}", program_folder(index)))
}

pub fn damaged(folder: &Path, how: impl std::fmt::Display) -> Error {
    invalid!("{} is damaged ({how}); compile the model again", folder.join(MANIFEST).display())
}

fn is_known(version: &serde_json::Value) -> bool {
    version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version))
}

fn read_header(folder: &Path) -> Result<serde_json::Value> {
    let manifest: serde_json::Value = serde_json::from_str(&files::read_text(&folder.join(MANIFEST))?)
        .map_err(|error| damaged(folder, error))?;
    ensure!(manifest["format"] == FORMAT, "{} was not written by anekit", folder.join(MANIFEST).display());
    Ok(manifest)
}

/// MIL's text has no place for the layer that an op belongs to, which warnings and reports name.
fn restore_origins(program: &mut Program, plan: &Plan) {
    for (function, entry) in program.functions.iter_mut().zip(&plan.entries) {
        let traced = entry.traces().flat_map(|trace| &trace.ops);
        let origins: HashMap<_, _> = traced.map(|op| (&op.value, &op.origin)).collect();
        for op in &mut function.body.ops {
            let origin = op.results.first().and_then(|result| origins.get(&function.values[result.0].name));
            if let Some(origin) = origin {
                op.origin.scope.clone_from(&origin.scope);
                op.origin.layer = origin.layer;
            }
        }
    }
}

pub fn load<I: DeserializeOwned>(folder: &Path, settings: &Settings) -> Result<Contents<I>> {
    let manifest = read_header(folder)?;
    let version = &manifest["version"];
    ensure!(
        is_known(version),
        "{} has format version {version}, and this anekit reads up to {VERSION}; upgrade anekit",
        folder.display()
    );
    let manifest: Manifest<I> = serde_json::from_value(manifest).map_err(|error| damaged(folder, error))?;
    let checked = checksums::verify(folder, &manifest.files, settings)?;
    let program = |index| {
        let [text, weights] = program_files(index);
        // Checked weights know their digest, which the engine's verdicts also go by.
        let weights =
            checked.get(weights.as_str()).cloned().map_or_else(|| files::map(&folder.join(weights)), Ok)?;
        Ok(device::Source { text: files::read_text(&folder.join(text))?, weights })
    };
    let programs = (0..manifest.programs).map(program).collect::<Result<_>>()?;
    let mut program = files::load_mil(&folder.join(HOST_GRAPH))?;
    let portable = program.functions.len().checked_sub(manifest.host_functions).filter(|&count| count > 0);
    let host_functions =
        program.functions.split_off(portable.ok_or_else(|| damaged(folder, "host steps are missing"))?);
    let host_functions =
        host_functions.iter().map(|function| passes::fix_shapes(function, &[])).collect::<Result<_>>()?;
    let mut plan = Plan::new(manifest.chip, programs, host_functions, manifest.entries);
    plan.is_as_written = manifest.as_written;
    if let Some(traces) = checked.get(TRACES) {
        plan.restore_traces(serde_json::from_slice(traces).map_err(|error| damaged(folder, error))?);
    }
    restore_origins(&mut program, &plan);
    plan.validate().map_err(|error| damaged(folder, error))?;
    Ok(Contents {
        program,
        plan,
        language: manifest.language,
        is_speech: manifest.speech,
        interface: manifest.interface,
    })
}

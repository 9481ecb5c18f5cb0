//! The folder that `compile` writes. Users keep these, so every version must go on loading.
//!
//! ```text
//! plan.json                        the manifest below
//! programs/NNN/model.mil           one for each program on the engine
//! programs/NNN/weights/weight.bin
//! host/graph.mil, host/weights.bin the portable graph, for `cpu`, and the plan's host steps
//! tokenizer.json, ...              for a language model
//! ```

mod refusal;

use std::fs;
use std::path::Path;

use anekit_compiler::plan::Entry;
use anekit_compiler::{Chip, Plan, passes};
use anekit_import::{TEXT_FILES, files};
use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::{Error, Function, Program, Result, device, ensure, invalid, text};
use serde::{Deserialize, Serialize};

pub use refusal::{Refusal, note_lowering_again};

use crate::source::{Interface, Language, Source};

pub const MANIFEST: &str = "plan.json";
const FORMAT: &str = "anekit-plan";
const VERSION: u64 = 1;
const PROGRAMS: &str = "programs";
const HOST: &str = "host";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: String,
    version: u64,
    chip: Chip,
    language: Option<Limits>,
    /// A graph's inputs and outputs as its user knows them. Older folders lack it.
    interface: Option<Interface>,
    programs: usize,
    /// The first functions of the host's graph are the portable ones; this many host steps follow.
    host_functions: usize,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Limits {
    context: usize,
    max_context: usize,
}

pub fn program_folder(index: usize) -> String {
    format!("{PROGRAMS}/{index:03}")
}

/// Refuses a destination whose replacement would lose anything but an earlier plan.
pub fn check_destination(folder: &Path) -> Result<()> {
    let names: Vec<_> = match fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        listing => listing
            .map_err(|error| Error::file("write into", folder, error))?
            .flatten()
            .map(|entry| entry.file_name())
            .collect(),
    };
    let is_ours = |name: &std::ffi::OsString| {
        [MANIFEST, PROGRAMS, HOST, ".DS_Store"].iter().chain(TEXT_FILES).any(|known| name == known)
    };
    ensure!(
        names.is_empty() || (names.iter().all(is_ours) && read_header(folder).is_ok()),
        "{} holds files that are not part of a compiled plan; choose a new or empty folder",
        folder.display()
    );
    Ok(())
}

/// Writes the folder beside its destination and then moves it there, so that it is never seen half made.
pub fn save(folder: &Path, portable: Vec<Function>, source: &Source, plan: &Plan) -> Result<()> {
    check_destination(folder)?;
    let failed = |error| Error::file("write", folder, error);
    let folder = folder.canonicalize().or_else(|_| std::path::absolute(folder)).map_err(failed)?;
    let parent = folder.parent().unwrap_or(&folder);
    fs::create_dir_all(parent).map_err(failed)?;
    let staging = tempfile::Builder::new().prefix(".anekit-").tempdir_in(parent).map_err(failed)?;
    let (new, old) = (staging.path().join("new"), staging.path().join("old"));
    write_contents(&new, portable, source, plan).map_err(failed)?;
    if folder.exists() {
        fs::rename(&folder, &old).map_err(failed)?;
    }
    fs::rename(&new, &folder).or_else(|error| fs::rename(&old, &folder).and(Err(error))).map_err(failed)
}

fn write_contents(
    folder: &Path,
    portable: Vec<Function>,
    source: &Source,
    plan: &Plan,
) -> std::io::Result<()> {
    let language = source.language.as_ref();
    let write = |name: &str, bytes: &[u8]| {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let mut file = fs::File::create(path)?;
        std::io::Write::write_all(&mut file, bytes)?;
        file.sync_all()
    };
    let weight_file = |index| format!("{}/{WEIGHT_FILE}", program_folder(index));
    for (index, program) in plan.programs.iter().enumerate() {
        write(&format!("{}/model.mil", program_folder(index)), program.text.as_bytes())?;
        // Prefill and decode have the same weights, which need only be on disk once.
        let twin = plan.programs[..index]
            .iter()
            .position(|other| other.weights.as_ptr() == program.weights.as_ptr());
        fs::create_dir_all(folder.join(weight_file(index)).with_file_name(""))?;
        if twin.is_none_or(|twin| {
            fs::hard_link(folder.join(weight_file(twin)), folder.join(weight_file(index))).is_err()
        }) {
            write(&weight_file(index), &program.weights)?;
        }
    }
    let mut host = Program::new(portable.into_iter().chain(plan.host_functions.iter().cloned()).collect());
    let weights = blob::store(&mut host, "weights.bin", |tensor| tensor.count() > 16);
    write(&format!("{HOST}/weights.bin"), &weights)?;
    write(&format!("{HOST}/graph.mil"), text::print(&host).as_bytes())?;
    for (name, path) in
        source.text_folder.iter().flat_map(|folder| TEXT_FILES.iter().map(|name| (name, folder.join(name))))
    {
        if path.is_file() {
            write(name, &fs::read(path)?)?;
        }
    }
    let manifest = Manifest {
        format: FORMAT.into(),
        version: VERSION,
        chip: plan.chip,
        language: language
            .map(|language| Limits { context: language.context, max_context: language.max_context }),
        interface: language.is_none().then(|| source.interface.clone()),
        programs: plan.programs.len(),
        host_functions: plan.host_functions.len(),
        entries: plan.entries.clone(),
    };
    write(MANIFEST, &serde_json::to_vec_pretty(&manifest)?)
}

fn damaged(folder: &Path, how: impl std::fmt::Display) -> Error {
    invalid!("{} is damaged ({how}); compile the model again", folder.join(MANIFEST).display())
}

fn read_header(folder: &Path) -> Result<serde_json::Value> {
    let manifest: serde_json::Value = serde_json::from_str(&files::read_text(&folder.join(MANIFEST))?)
        .map_err(|error| damaged(folder, error))?;
    ensure!(manifest["format"] == FORMAT, "{} was not written by anekit", folder.join(MANIFEST).display());
    Ok(manifest)
}

pub fn load(folder: &Path) -> Result<Source> {
    let manifest = read_header(folder)?;
    let version = &manifest["version"];
    ensure!(
        version == VERSION,
        "{} has format version {version}, and this anekit reads {VERSION}; upgrade anekit",
        folder.display()
    );
    let manifest: Manifest = serde_json::from_value(manifest).map_err(|error| damaged(folder, error))?;
    let program = |index| {
        let path = folder.join(program_folder(index));
        Ok(device::Source {
            text: files::read_text(&path.join("model.mil"))?,
            weights: files::map(&path.join(WEIGHT_FILE))?,
        })
    };
    let programs = (0..manifest.programs).map(program).collect::<Result<_>>()?;
    let mut program = files::load_mil(&folder.join(HOST).join("graph.mil"))?;
    let portable = program.functions.len().checked_sub(manifest.host_functions).filter(|&count| count > 0);
    let host_functions =
        program.functions.split_off(portable.ok_or_else(|| damaged(folder, "host steps are missing"))?);
    let host_functions =
        host_functions.iter().map(|function| passes::fix_shapes(function, &[])).collect::<Result<_>>()?;
    let plan = Plan::new(manifest.chip, programs, host_functions, manifest.entries);
    plan.validate().map_err(|error| damaged(folder, error))?;
    if manifest.language.is_some() {
        program.functions.iter_mut().for_each(anekit_import::number_layers);
    }
    let language = manifest.language.map(|Limits { context, max_context }| Language {
        folder: folder.into(),
        context,
        max_context,
    });
    Source::of_plan(folder, program, plan, language, manifest.interface)
        .map_err(|error| damaged(folder, error))
}

//! A run's folder, which is fit to resume whenever the process dies.
//!
//! Each change to it is a draft that brings its own manifest. A run that is to replace another keeps even its
//! metrics in a draft, so the earlier run is whole until the new one first saves.

use std::path::{Path, PathBuf};

use anekit_formats::output::{Draft, Folder, Inputs, Names};
use anekit_mil::{Error, ErrorKind, Result, ensure};

use super::TrainingRun;
use super::ownership::{ADAPTER_FILES, MANIFEST, MODEL_FILES, RUN};
use crate::Options;
use crate::names::{MODEL, OUT, OVERWRITE, RESUME};

pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const METRICS: &str = "metrics.jsonl";
pub const CURVE: &str = "loss.svg";

pub struct Output {
    /// The start of a run that has yet to replace the one in the folder. It must be dropped before the folder.
    successor: Option<Draft>,
    folder: Folder,
}

impl Output {
    /// Locks the folder and checks that the run may have it. Nothing in it changes yet.
    pub fn claim(path: &Path, run: &TrainingRun, options: &Options) -> Result<Self> {
        let mut folder = Folder::claim(path, &RUN, &run.inputs())?;
        folder.create()?;
        let name = path.display();
        if !folder.is_locked() {
            options.note(format!("cannot lock {name}; start no second run there"));
        }
        let has = |file: &str| folder.own_files().contains(file) && path.join(file).exists();
        if run.resume {
            ensure!(
                has(CHECKPOINT) || !(has(MODEL_FILES[0]) || has(ADAPTER_FILES[0])),
                "{name} holds a model but no {CHECKPOINT} to resume; train it further with {MODEL} {name} and \
                 another {OUT}"
            );
        } else {
            ensure!(
                run.overwrite || folder.own_files().is_empty(),
                "{name} already holds a run; continue it with {RESUME}, replace it with {OVERWRITE}, or choose \
                 another {OUT}"
            );
        }
        Ok(Self { successor: None, folder })
    }

    pub fn folder(&self) -> &Path {
        self.folder.place()
    }

    /// Refuses now what would otherwise only fail at the end, and gives the file for the metrics.
    pub fn begin(&mut self, overwrite: bool, mut model_files: Names, inputs: Inputs) -> Result<PathBuf> {
        model_files.extend([MANIFEST.file, CHECKPOINT, METRICS, CURVE].map(String::from));
        self.folder.refuse_inputs(&inputs)?;
        self.folder.refuse_clashes(&model_files)?;
        let path = self.folder().join(METRICS);
        if overwrite && !self.folder.own_files().is_empty() {
            let draft = self.successor.insert(self.folder.draft()?);
            draft.write(METRICS, &[])?;
            return Ok(draft.place(METRICS));
        }
        if !path.exists() {
            self.save(|draft| draft.write(METRICS, &[]))?;
        }
        Ok(path)
    }

    /// Whether the folder still holds the run that this one is to replace.
    pub fn holds_earlier_run(&self) -> bool {
        self.successor.is_some()
    }

    /// Puts all the files that `fill` writes into the folder, or none.
    pub fn save(&mut self, fill: impl FnOnce(&mut Draft) -> Result<()>) -> Result<()> {
        let Some(mut draft) = self.successor.take() else {
            let write = || {
                let mut draft = self.folder.draft()?;
                fill(&mut draft)?;
                draft.write(MANIFEST.file, &MANIFEST.listing(self.folder.own_files() | draft.names()))?;
                self.folder.add(draft)
            };
            return write().map_err(with_way_on);
        };
        fill(&mut draft)?;
        draft.write(MANIFEST.file, &MANIFEST.listing(draft.names().clone()))?;
        self.folder.replace(draft)
    }
}

fn with_way_on(error: Error) -> Error {
    let message =
        anekit_mil::message!("{error}. Any earlier checkpoint is whole, and {RESUME} goes on from it");
    if error.kind() == ErrorKind::Input { Error::input(message) } else { Error::system(message) }
}

//! `metrics.jsonl`: one line for each step.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anekit_mil::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Progress;
use crate::names::RESUME;

/// The part of a line that the summary and the curve need.
#[derive(Deserialize)]
pub struct Record {
    pub step: usize,
    pub loss: Option<f32>,
    pub ms: f64,
    pub validation_loss: Option<f32>,
}

#[derive(Serialize)]
struct Line {
    step: usize,
    loss: f32,
    ms: f64,
    tokens_per_s: f64,
    learning_rate: f32,
    gradient_norm: f32,
    loss_scale: f32,
    skipped: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    validation_loss: Option<f32>,
}

/// Whether a file's first line has just the fields of a [`Line`].
pub fn are_ours(file: impl BufRead) -> bool {
    const FIELDS: [&str; 8] =
        ["step", "loss", "ms", "tokens_per_s", "learning_rate", "gradient_norm", "loss_scale", "skipped"];
    let first = file.lines().map_while(io::Result::ok).next().unwrap_or_default();
    let fields: serde_json::Map<_, _> = serde_json::from_str(&first).unwrap_or_default();
    fields.keys().filter(|field| *field != "validation_loss").eq(FIELDS)
}

pub struct Metrics {
    /// Where the user will look for the file, which may be in a draft for now.
    path: PathBuf,
    file: File,
    pub records: Vec<Record>,
}

impl Metrics {
    /// Keeps the lines up to `step`. Later ones, and a torn last one, are of steps that will be done again.
    pub fn open(place: &Path, path: PathBuf, step: usize) -> Result<Self> {
        let open = || {
            let file = File::options().read(true).append(true).open(place)?;
            let mut reader = BufReader::new(&file);
            let mut line = vec![];
            let mut records = vec![];
            let mut length = 0;
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                match serde_json::from_slice::<Record>(&line) {
                    Ok(record) if record.step <= step => records.push(record),
                    _ => break,
                }
                length += line.len() as u64;
                line.clear();
            }
            file.set_len(length)?;
            io::Result::Ok((file, records))
        };
        let (file, records) = open().map_err(|error| write_failure(&path, error))?;
        Ok(Self { path, file, records })
    }

    pub fn append(&mut self, progress: &Progress, validation_loss: Option<f32>) -> Result<()> {
        let Progress { step, ms, outcome, .. } = progress;
        let line = Line {
            step: *step,
            loss: outcome.loss,
            ms: (ms * 1e3).round() / 1e3,
            tokens_per_s: progress.tokens_per_s.round(),
            learning_rate: outcome.learning_rate,
            gradient_norm: outcome.gradient_norm,
            loss_scale: outcome.loss_scale,
            skipped: outcome.skipped,
            validation_loss,
        };
        let mut write = || self.file.write_all((serde_json::to_string(&line)? + "\n").as_bytes());
        write().map_err(|error| write_failure(&self.path, error))?;
        self.records.push(Record { step: line.step, loss: Some(line.loss), ms: line.ms, validation_loss });
        Ok(())
    }

    /// Call this before a checkpoint, so that the checkpoint is never ahead of the metrics.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|error| write_failure(&self.path, error))
    }

    pub fn median_ms(&self) -> Option<f64> {
        let mut times: Vec<_> = self.records.iter().map(|record| record.ms).collect();
        times.sort_by(f64::total_cmp);
        times.get(times.len() / 2).copied()
    }
}

fn write_failure(path: &Path, error: io::Error) -> Error {
    Error::system(anekit_mil::message!(
        "cannot write {}: {error}; any earlier checkpoint is whole, so put that right and add {RESUME}",
        path.display()
    ))
}

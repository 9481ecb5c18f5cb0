//! What this machine has, and whether it works. Nothing that this module returns names the user or their files.

mod experiments;
mod forms;
mod numerics;
mod programs;
mod read_output;
mod shared_surfaces;
mod shared_weights;
mod weight_scale;

use anekit_apple::NeuralEngine;
use anekit_mil::{ensure, invalid};
use anekit_runtime::Target;
use anekit_tasks::engine::Machine;
use anekit_tasks::internal::ReadOptions;
use serde::Serialize;

use crate::{Device, Options, Result};

/// What was found without running any experiment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// Whether the Neural Engine opened and passed its self-check.
    pub ane_available: bool,
    /// Why not.
    pub reason: Option<String>,
    /// Whether experiments can run: on the simulator if the options name it, else on an engine that opens.
    #[serde(skip)]
    pub can_experiment: bool,
    /// The chip and the system.
    pub machine: Machine,
    /// The engine, and each private method against the types that we expect of it.
    pub checks: Vec<Check>,
}

/// One finding.
#[derive(Clone, Debug, Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Check {
    /// What was looked at.
    pub name: String,
    /// How it went.
    pub status: Status,
    /// What was seen.
    pub detail: String,
}

/// How a [`Check`] went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It is as anekit needs it.
    Passed,
    /// It is not.
    Failed,
    /// It answers an open question, and anekit works either way.
    Noted,
    /// It does not apply here.
    Skipped,
    /// Its process died or hung.
    Crashed,
}

impl Check {
    /// A finding, with the user's folders taken out of `detail`.
    pub fn new(name: &str, status: Status, detail: &str) -> Self {
        let cache = anekit_runtime::Cache::open().ok().map(|cache| cache.folder().to_owned());
        let folders =
            [(cache, "$CACHE"), (Some(std::env::temp_dir()), "$TMPDIR"), (std::env::home_dir(), "~")];
        let detail = folders.iter().fold(detail.to_string(), |detail, (folder, name)| {
            let folder = folder.as_ref().map(|folder| folder.to_string_lossy()).unwrap_or_default();
            match folder.trim_end_matches('/') {
                "" => detail,
                folder => detail.replace(folder, name),
            }
        });
        Self { name: name.into(), status, detail }
    }
}

/// Looks at the machine and the framework, and runs the engine's self-check.
pub fn survey(options: &Options) -> Result<Survey> {
    options.check()?;
    anekit_apple::Limits::current()?;
    let engine = match Target::open_checked(options.settings()) {
        Ok(engine) => Check::new(
            "engine",
            Status::Passed,
            &format!("it passed its self-check on the {:?} route", engine.route()),
        ),
        Err(reason) if anekit_apple::mac().chip.is_none() => {
            Check::new("engine", Status::Skipped, &reason.to_string())
        }
        Err(reason) => Check::new("engine", Status::Failed, &reason.to_string()),
    };
    let selector = |check: anekit_apple::SelectorCheck| match check.difference {
        None => Check::new(&check.method, Status::Passed, &check.expected),
        Some(difference) => {
            let status = if check.is_optional { Status::Noted } else { Status::Failed };
            Check::new(&check.method, status, &format!("expected {}: {difference}", check.expected))
        }
    };
    let selectors = anekit_apple::selectors().unwrap_or_default().into_iter().map(selector);
    let ane_available = engine.status == Status::Passed;
    Ok(Survey {
        ane_available,
        reason: (!ane_available).then(|| engine.detail.clone()),
        can_experiment: options.settings().device == Device::Sim
            || NeuralEngine::open(options.settings().for_apple()).is_ok(),
        machine: Machine::current(),
        checks: [engine].into_iter().chain(selectors).collect(),
    })
}

/// One of the framework's classes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Class {
    /// Its name.
    pub name: String,
    /// Each of its methods, with its type encodings.
    pub methods: Vec<String>,
}

/// The framework's classes, as the Objective-C runtime lists them.
pub fn classes() -> Result<Vec<Class>> {
    let class = |listing: anekit_apple::ClassListing| Class {
        name: listing.name,
        methods: listing.methods.iter().map(|(method, types)| format!("{method}  {types}")).collect(),
    };
    Ok(anekit_apple::classes()?.into_iter().map(class).collect())
}

/// The names that [`experiment`] takes.
pub fn experiments() -> impl Iterator<Item = &'static str> {
    experiments::ALL.iter().map(|(name, _)| *name)
}

/// Runs one experiment. Give it a process of its own: some lift the [`Limits`](anekit_tasks::engine::Limits), and any
/// may crash in Apple's code.
pub fn experiment(name: &str, options: &Options) -> Result<Check> {
    let known = experiments::ALL.iter().find(|(known, _)| *known == name);
    let (_, run) = known.ok_or_else(|| {
        invalid!(
            "there is no experiment `{name}`; choose from {}",
            experiments().collect::<Vec<_>>().join(", ")
        )
    })?;
    ensure!(options.settings().device != Device::Cpu, "experiments run on ane or sim");
    let (status, detail) = run(options).unwrap_or_else(|error| (Status::Failed, error.to_string()));
    let caveat = if options.settings().device == Device::Sim && status != Status::Skipped {
        "simulated: "
    } else {
        ""
    };
    Ok(Check::new(name, status, &format!("{caveat}{detail}")))
}

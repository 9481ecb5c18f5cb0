//! Chooses a device and loads plans onto it. Everything above the [`Engine`](anekit_mil::device::Engine)
//! trait is shared by `ane` and `sim`.

pub mod any;
mod assignment;
pub mod first_run;
pub mod loader;
mod rejection;
mod residents;
mod runner;
pub mod sample;
mod self_check;
mod slot;
mod transfers;
mod verdict;

use anekit_apple::{NeuralEngine, Route, Settings};
use anekit_compiler::Chip;
use anekit_cpu::{Cpu, Threads};
use anekit_mil::{Error, ErrorKind, Result};
use loader::{Loader, MakeRoom};
pub use runner::{Run, Runner};

use crate::job::Job;
use crate::{Device, Options, PlanSummary, Runtime};

pub struct Target {
    pub cpu: Cpu,
    pub threads: Threads,
    kind: Kind,
}

enum Kind {
    Cpu,
    Sim,
    Ane(NeuralEngine),
}

/// This Mac's chip. One whose name we cannot even read is taken for the newest that we know.
fn own_chip() -> Option<Chip> {
    let name = anekit_apple::mac().chip.filter(|name| name.starts_with("Apple"))?;
    Some(Chip::named(&name).unwrap_or(Chip::LATEST))
}

pub fn chosen_chip(options: &Options) -> Chip {
    options.chip.map(|chip| chip.0).or_else(own_chip).unwrap_or(Chip::DEFAULT)
}

/// Says so if a plan is to be made by rules that were not written for its chip.
pub fn note_unknown_chip(chip: Chip, options: &Options) {
    if !chip.is_known() {
        options.note(format!(
            "{chip} is later than any chip that anekit knows, so it gets the rules of the {}",
            Chip::LATEST
        ));
    }
}

pub fn settings(options: &Options) -> Settings {
    let route = match options.runtime {
        Runtime::Auto => None,
        Runtime::InMemory => Some(Route::InMemory),
        Runtime::Client => Some(Route::Client),
    };
    Settings { route, hardware_time: options.hardware_time, ..Settings::default() }
}

fn note_detour(engine: &NeuralEngine, options: &Options) {
    if let Some(reason) = engine.take_detour() {
        options.note(format!("using the client runtime in place of the in-memory one: {reason}"));
    }
}

impl Target {
    pub fn choose(options: &Options) -> Result<Self> {
        options.validate()?;
        let threads = Threads::new(options.thread_count());
        let mut cpu = Cpu::new(threads.clone());
        if let Some(profile) = options.profile.clone() {
            cpu = cpu.watched(move |step| profile.record(step));
        }
        anekit_apple::Limits::current()?;
        let open = || Self::open_checked(options);
        let kind = match options.device {
            Device::Cpu => Kind::Cpu,
            Device::Sim => Kind::Sim,
            Device::Ane => Kind::Ane(open().map_err(|reason| {
                Error::system(format!("{reason}; use --device cpu, or --device sim to simulate it"))
            })?),
            Device::Auto => match open() {
                Ok(engine) => {
                    options.note("using ane: this Mac's Neural Engine passed its self-check");
                    Kind::Ane(engine)
                }
                Err(reason) => {
                    options.note(format!("using cpu: {reason}"));
                    Kind::Cpu
                }
            },
        };
        Ok(Self { cpu, threads, kind })
    }

    /// Opens the Neural Engine, which must pass its self-check.
    pub fn open_checked(options: &Options) -> Result<NeuralEngine> {
        let engine = NeuralEngine::open(settings(options))?;
        self_check::run(&engine)?;
        note_detour(&engine, options);
        Ok(engine)
    }

    pub fn device(&self) -> Device {
        match self.kind {
            Kind::Cpu => Device::Cpu,
            Kind::Sim => Device::Sim,
            Kind::Ane(_) => Device::Ane,
        }
    }

    /// Plans and loads a model on the engine. `None` means that it is to run on the CPU, which `auto` also
    /// turns to if the engine will not take it.
    pub fn load(
        &mut self,
        options: &Options,
        job: impl FnOnce() -> Result<Job>,
    ) -> Result<Option<(Box<dyn Run>, PlanSummary)>> {
        self.load_making_room(options, job, &mut || false)
    }

    /// As [`load`](Self::load), for a caller with other plans that it can unload if the engine is full.
    pub fn load_making_room(
        &mut self,
        options: &Options,
        job: impl FnOnce() -> Result<Job>,
        make_room: MakeRoom,
    ) -> Result<Option<(Box<dyn Run>, PlanSummary)>> {
        self.on_engine(options, |target| {
            let job = job()?;
            let chip = if let Job::Planned { plan, .. } = &job { Some(plan.chip) } else { None };
            let loader = Loader::new(target.neural_engine(), chip, &target.threads, options)?;
            let (plan, runner) = loader.job(&job, &target.cpu, make_room)?;
            Ok((Box::new(runner) as Box<dyn Run>, PlanSummary::of(&plan)))
        })
    }

    /// As [`load`](Self::load), but only as far as [`Loader::rehearse`] goes.
    pub fn rehearse(&mut self, options: &Options, job: Job) -> Result<Option<(PlanSummary, u64)>> {
        self.on_engine(options, |target| {
            let loader = Loader::new(target.neural_engine(), None, &target.threads, options)?;
            let (plan, host_bytes) = loader.rehearse(&job)?;
            Ok((PlanSummary::of(&plan), host_bytes))
        })
    }

    fn on_engine<T>(
        &mut self,
        options: &Options,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<Option<T>> {
        if let Kind::Cpu = self.kind {
            return Ok(None);
        }
        match work(self) {
            Err(reason) if options.device == Device::Auto => {
                options.note(format!("using cpu instead: {reason}"));
                self.kind = Kind::Cpu;
                Ok(None)
            }
            Err(reason) if options.device == Device::Ane && reason.kind() == ErrorKind::System => {
                Err(Error::system(format!("{reason}; --device cpu runs without the engine")))
            }
            loaded => loaded.map(Some),
        }
    }

    pub fn neural_engine(&self) -> Option<NeuralEngine> {
        if let Kind::Ane(engine) = &self.kind { Some(engine.clone()) } else { None }
    }
}

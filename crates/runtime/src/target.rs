//! Chooses a device, and loads jobs onto it if it is an engine.

use std::sync::{Arc, Once};

use anekit_apple::NeuralEngine;
use anekit_compiler::Plan;
use anekit_cpu::{Cpu, Threads};
use anekit_mil::{Error, ErrorKind, Fault, Result, message};

use crate::any::AnyEngine;
use crate::loader::{Loader, MakeRoom, Shelf};
use crate::names::{DEVICE_CPU, DEVICE_SIM};
use crate::{Device, HostBytes, Job, PlanSummary, Runner, Settings, self_check, summarise};

#[derive(Clone)]
pub struct Target {
    /// It runs the host's steps on an engine too.
    pub cpu: Cpu,
    pub threads: Threads,
    kind: Kind,
    settings: Settings,
    noted_chip: Arc<Once>,
}

#[derive(Clone)]
enum Kind {
    Cpu,
    Sim,
    Ane(NeuralEngine),
}

/// What code above the runtime may need to know of a device, so that it never asks which one it is.
#[derive(Clone, Copy)]
pub struct Capabilities {
    /// Values overflow at 65,504, and small gradients vanish unless they are scaled.
    pub computes_in_fp16: bool,
    /// A new shape costs seconds and not milliseconds, so padding to fewer shapes pays.
    pub compiles_each_shape: bool,
    /// It multiplies by weights that have scales by block.
    pub reads_blocks: bool,
}

impl Target {
    /// The device that the settings name. `auto` is the Neural Engine where that works, and otherwise the CPU.
    pub fn choose(settings: &Settings) -> Result<Self> {
        Self::check(settings)?;
        let kind = match settings.device {
            Device::Cpu => Kind::Cpu,
            Device::Sim => Kind::Sim,
            Device::Ane => Kind::Ane(Self::open_checked(settings).map_err(|reason| {
                Error::system(message!("{reason}; use {DEVICE_CPU}, or {DEVICE_SIM} to simulate it"))
            })?),
            Device::Auto => match Self::open_checked(settings) {
                Ok(engine) => {
                    settings.note("using ane: this Mac's Neural Engine passed its self-check");
                    Kind::Ane(engine)
                }
                Err(reason) => {
                    settings.note(format_args!("using cpu: {reason}"));
                    Kind::Cpu
                }
            },
        };
        Ok(Self::new(kind, settings.clone()))
    }

    /// As [`choose`](Self::choose), for work that needs an engine: `auto` turns to the simulator, never to the CPU.
    pub fn choose_engine(settings: &Settings) -> Result<Self> {
        if settings.device != Device::Auto {
            return Self::choose(settings);
        }
        Self::check(settings)?;
        let (kind, device) = match Self::open_checked(settings) {
            Ok(engine) => (Kind::Ane(engine), Device::Ane),
            Err(reason) => {
                settings.note(format_args!("using sim: {reason}"));
                (Kind::Sim, Device::Sim)
            }
        };
        Ok(Self::new(kind, Settings { device, ..settings.clone() }))
    }

    fn check(settings: &Settings) -> Result<()> {
        settings.validate()?;
        anekit_apple::Limits::current()?;
        Ok(())
    }

    fn new(kind: Kind, settings: Settings) -> Self {
        let threads = Threads::new(settings.thread_count());
        let mut cpu = Cpu::new(threads.clone());
        if let Some(profile) = settings.profile.clone() {
            cpu = cpu.watched(move |step| profile.record(step));
        }
        Self { cpu, threads, kind, settings, noted_chip: Arc::new(Once::new()) }
    }

    pub(crate) fn simulator(settings: &Settings) -> Self {
        Self::new(Kind::Sim, settings.clone())
    }

    pub fn with_listener_of(mut self, settings: &Settings) -> Self {
        self.settings.listener = settings.listener.clone();
        self
    }

    /// For work that is no part of a user's call.
    pub(crate) fn without_profile(&self) -> Self {
        Self { cpu: self.cpu.unwatched(), ..self.clone() }
    }

    /// For a reference, which is no part of a user's call either.
    pub(crate) fn only_cpu(&self) -> Self {
        Self { kind: Kind::Cpu, ..self.without_profile() }
    }

    /// Opens the Neural Engine, which must pass its self-check.
    pub fn open_checked(settings: &Settings) -> Result<NeuralEngine> {
        let engine = NeuralEngine::open(settings.for_apple())?;
        self_check::run(&engine)?;
        settings.note_detour(&engine);
        Ok(engine)
    }

    /// For reports; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        match self.kind {
            Kind::Cpu => Device::Cpu,
            Kind::Sim => Device::Sim,
            Kind::Ane(_) => Device::Ane,
        }
    }

    pub(crate) fn is_engine(&self) -> bool {
        !matches!(self.kind, Kind::Cpu)
    }

    pub fn capabilities(&self) -> Capabilities {
        let is_engine = self.is_engine();
        Capabilities { computes_in_fp16: is_engine, compiles_each_shape: is_engine, reads_blocks: !is_engine }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Plans a job and loads it on the engine. `None` means that it is to run on the CPU, which `auto` also turns to
    /// if the engine will not take it.
    pub fn load(&mut self, job: Job, make_room: MakeRoom) -> Result<Option<(Plan, Runner<AnyEngine>)>> {
        self.on_engine(|target| target.loader_for(job.stored.as_ref())?.job(&job, &target.cpu, make_room))
    }

    /// Where the ranges in which a job has been checked on this engine are kept, if there is a cache.
    pub(crate) fn shelf(&mut self, job: &Job) -> Result<Option<Shelf>> {
        Ok(self.on_engine(|target| Ok(target.loader_for(job.stored.as_ref())?.shelf(job)))?.flatten())
    }

    /// As [`load`](Self::load), but without making surfaces. Gives the plan and the bytes that the host would copy.
    pub fn rehearse(&mut self, job: &Job) -> Result<Option<(PlanSummary, HostBytes)>> {
        self.on_engine(|target| {
            let (plan, host_bytes) = target.loader()?.rehearse(job)?;
            Ok((summarise(&plan), host_bytes))
        })
    }

    /// A loader for the Neural Engine if that is the device, and otherwise for the simulator.
    pub fn loader(&self) -> Result<Loader<'_>> {
        self.loader_for(None)
    }

    fn loader_for(&self, stored: Option<&Plan>) -> Result<Loader<'_>> {
        let ane = match &self.kind {
            Kind::Ane(engine) => Some(engine.clone()),
            Kind::Cpu | Kind::Sim => None,
        };
        let chip = stored.map_or_else(|| self.settings.chosen_chip(), |plan| plan.chip);
        self.noted_chip.call_once(|| self.settings.note_unknown_chip(chip));
        Loader::new(ane, chip, &self.threads, &self.settings)
    }

    fn on_engine<T>(&mut self, work: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        if let Kind::Cpu = self.kind {
            return Ok(None);
        }
        match work(self) {
            // The caller has another way to try.
            Err(reason) if reason.fault() == Some(Fault::SeveralFunctions) => Err(reason),
            Err(reason) if self.settings.device == Device::Auto => {
                self.settings.note(format_args!("using cpu instead: {reason}"));
                self.kind = Kind::Cpu;
                Ok(None)
            }
            Err(reason) if self.settings.device == Device::Ane && reason.kind() == ErrorKind::System => {
                let message = message!("{reason}; {DEVICE_CPU} runs without the engine");
                Err(reason.with_message(message))
            }
            loaded => loaded.map(Some),
        }
    }
}

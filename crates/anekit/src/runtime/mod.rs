//! Chooses a device and loads plans onto it. Everything above the [`Engine`](anekit_mil::device::Engine)
//! trait is shared by `ane` and `sim`.

mod assignment;
mod runner;
mod self_check;
mod slot;
mod transfers;

use anekit_apple::NeuralEngine;
use anekit_compiler::{Chip, Plan};
use anekit_cpu::{Cpu, Threads};
use anekit_mil::{Error, Result, ensure};
use anekit_sim::Simulator;

pub use runner::Run;
use runner::Runner;

use crate::job::Job;
use crate::{Device, Event, Options, PlanSummary};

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

/// This Mac's chip; for one that we do not know, the strictest.
fn own_chip(options: &Options) -> Option<Chip> {
    let name = anekit_apple::chip_name().filter(|name| name.starts_with("Apple"))?;
    Some(name.parse().unwrap_or_else(|_| {
        options.note(format!("{name} is a chip that anekit does not know, so it gets the strictest rules"));
        Chip::STRICTEST
    }))
}

pub fn chosen_chip(options: &Options) -> Chip {
    options.chip.map(|chip| chip.0).or_else(|| own_chip(options)).unwrap_or(Chip::DEFAULT)
}

impl Target {
    pub fn choose(options: &Options) -> Result<Self> {
        options.validate()?;
        let threads = Threads::new(
            options.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)),
        );
        let cpu = Cpu::new(threads.clone());
        let open = || NeuralEngine::open().and_then(|engine| self_check::run(&engine, &cpu).and(Ok(engine)));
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
        if let Kind::Cpu = self.kind {
            return Ok(None);
        }
        match job()
            .and_then(|job| job.plan(chosen_chip(options), options))
            .and_then(|plan| Ok((self.runner(&plan, options)?, PlanSummary::of(&plan))))
        {
            Err(reason) if options.device == Device::Auto => {
                options.note(format!("using cpu instead: {reason}"));
                self.kind = Kind::Cpu;
                Ok(None)
            }
            loaded => loaded.map(Some),
        }
    }

    fn runner(&self, plan: &Plan, options: &Options) -> Result<Box<dyn Run>> {
        let progress = |done| options.emit(Event::Compile { done, total: plan.programs.len() });
        let Kind::Ane(engine) = &self.kind else {
            return Ok(Box::new(Runner::new(
                Simulator::new(plan.chip, self.threads.clone()),
                &self.cpu,
                plan,
                progress,
            )?));
        };
        // Newer chips accept forms that give wrong numbers on older ones.
        let own = own_chip(&Options::new()).unwrap_or(plan.chip);
        ensure!(
            plan.chip.generation() <= own.generation(),
            "the plan is for an {}, but this Mac needs one for an {own}; compile with --chip {own}",
            plan.chip
        );
        Ok(Box::new(Runner::new(engine.clone(), &self.cpu, plan, progress)?))
    }
}

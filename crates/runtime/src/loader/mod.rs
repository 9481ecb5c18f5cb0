//! Takes a job onto an engine: from the cache if it can, round Apple's rejections, and through the first-run check.

mod plans;
mod rejection;
mod residents;
mod several;
mod verdict;

use std::time::Instant;

use anekit_compiler::plan::Callee;
use anekit_compiler::{Chip, Plan};
use anekit_cpu::{Cpu, Threads};
use anekit_mil::device::{Engine, Source};
use anekit_mil::{Context, Error, ErrorKind, Fault, Result, ensure, message};
use anekit_sim::Simulator;

pub(crate) use self::plans::Shelf;
use self::rejection::may_work_round;
use self::residents::Residents;
use crate::any::{AnyEngine, Loaded};
use crate::cache::Cache;
use crate::capacity::Excess;
use crate::folder::{Refusal, note_lowering_again};
use crate::names::{AS_IS, CHIP, LAYERS_PER_PROGRAM};
use crate::runner::{Assignment, dispatched};
use crate::settings::own_chip;
use crate::{Event, HostBytes, Job, Runner, Settings};

/// Each costs a minute or two of waiting for Apple's compiler.
const MOST_REJECTIONS: usize = 24;

/// Unloads something of the caller's that can be done without, and says whether there was any.
pub type MakeRoom<'a> = &'a mut dyn FnMut() -> bool;

/// Why a plan did not load, and at which of its programs.
struct Failure {
    program: usize,
    error: Error,
}

impl Failure {
    /// The error for a plan that cannot be made another way.
    fn without_way_round(self) -> Error {
        let Self { error, .. } = self;
        if !may_work_round(&error) {
            return error;
        }
        let advice = message!("Run the original model, without {AS_IS}, to have it planned another way");
        Error::system(message!("{error}. {advice}")).with_fault(error.fault())
    }
}

pub struct Loader<'a> {
    pub engine: AnyEngine,
    pub chip: Chip,
    settings: &'a Settings,
    cache: Option<Cache>,
    /// The device, chip and OS build that cached entries hold for.
    machine: String,
    threads: Threads,
}

impl<'a> Loader<'a> {
    /// Without `ane`, it loads onto a simulator of `chip`.
    pub(crate) fn new(
        ane: Option<anekit_apple::NeuralEngine>,
        chip: Chip,
        threads: &Threads,
        settings: &'a Settings,
    ) -> Result<Self> {
        let (engine, machine) = match ane {
            None => (AnyEngine::Sim(Simulator::new(chip, threads.clone())), format!("sim {chip}")),
            Some(engine) => {
                // Newer chips accept forms that give wrong numbers on older ones.
                let own = own_chip().unwrap_or(chip);
                ensure!(
                    chip.generation() <= own.generation(),
                    "the plan is for an {chip}, but this Mac needs one for an {own}; compile with {}",
                    CHIP.to(own)
                );
                let mac = anekit_apple::mac();
                let name = mac.chip.unwrap_or_default();
                let build = mac.os_build.unwrap_or_default();
                (AnyEngine::Ane(engine), format!("{name} as {chip}, macOS build {build}"))
            }
        };
        Ok(Self {
            engine,
            chip,
            settings,
            cache: Cache::for_loading(settings)?,
            machine,
            threads: threads.clone(),
        })
    }

    /// Loads a job. A compiled folder whose programs will not do for this engine is lowered again from its graph.
    pub(crate) fn job(&self, job: &Job, cpu: &Cpu, make_room: MakeRoom) -> Result<(Plan, Runner<AnyEngine>)> {
        if let Some(stored) = &job.stored {
            let can_lower = !job.functions.is_empty();
            let reason = if can_lower && let Some(refusal) = Refusal::of(stored, self.running_chip()) {
                refusal.to_string()
            } else if can_lower && job.separate_programs && stored.shares_programs() {
                "its programs of several functions were refused".into()
            } else {
                match self.compile(|residents| self.place_stored(stored, residents, make_room)) {
                    Ok((plan, residents)) => return self.runner(job, cpu, plan, residents),
                    Err(error) if can_lower && is_the_programs_fault(&error) => error.to_string(),
                    Err(error) => return Err(error),
                }
            };
            note_lowering_again(reason, self.settings);
        }
        let (plan, residents) = self.compile(|residents| self.find_plan(job, residents, make_room))?;
        self.runner(job, cpu, plan, residents)
    }

    /// Compiles a job without making its surfaces. Gives the plan, and its [`Assignment::host_bytes`].
    pub(crate) fn rehearse(&self, job: &Job) -> Result<(Plan, HostBytes)> {
        let (plan, residents) = self.compile(|residents| self.find_plan(job, residents, &mut || false))?;
        let (programs, _pins) = residents.into_parts();
        let ports: Vec<_> =
            dispatched(&self.engine, &plan, &programs)?.into_iter().map(|(_, ports)| ports).collect();
        let host_bytes = Assignment::new(&plan, &ports)?.host_bytes(&plan);
        Ok((plan, host_bytes))
    }

    /// The chip that does the work, which may be later than the one that a plan is for.
    fn running_chip(&self) -> Chip {
        match self.engine {
            AnyEngine::Ane(_) => own_chip().unwrap_or(self.chip),
            AnyEngine::Sim(_) => self.chip,
        }
    }

    fn runner(
        &self,
        job: &Job,
        cpu: &Cpu,
        plan: Plan,
        residents: Residents,
    ) -> Result<(Plan, Runner<AnyEngine>)> {
        // The runner has pins of its own before these go.
        let (programs, _pins) = residents.into_parts();
        let runner = Runner::new(self.engine.clone(), cpu, &plan, job.purpose, programs)?;
        Ok((plan, runner))
    }

    /// Lets `place` put a plan's programs on the engine, and clears them away if it fails for good.
    fn compile(&self, place: impl FnOnce(&mut Residents) -> Result<Plan>) -> Result<(Plan, Residents)> {
        let mut residents = Residents::default();
        let placed = place(&mut residents);
        if placed.as_ref().is_err_and(is_lasting) {
            residents.keep_only(&[]);
        }
        Ok((placed?, residents))
    }

    fn place_stored(&self, plan: &Plan, residents: &mut Residents, make_room: MakeRoom) -> Result<Plan> {
        // The simulator has no verdicts or refusals to look up, so it need not read the weights for a digest.
        let digest = match self.engine {
            AnyEngine::Ane(_) => self.programs_digest(plan),
            AnyEngine::Sim(_) => None,
        };
        let refusal_key = digest.map(|digest| self.refusal_key(&digest));
        self.refuse_as_before(refusal_key.as_ref())?;
        let Err(failure) = self.place(plan, residents, make_room) else { return Ok(plan.clone()) };
        self.refuse_several(plan, &failure, refusal_key.as_ref())?;
        Err(failure.without_way_round())
    }

    /// A plan that the engine takes, with its programs left in `residents`.
    fn find_plan(&self, job: &Job, residents: &mut Residents, make_room: MakeRoom) -> Result<Plan> {
        let digest = self.job_digest(job);
        let key = digest.as_ref().and_then(|digest| self.plan_key(job, digest));
        let refusal_key = digest.map(|digest| self.refusal_key(&digest));
        if !job.separate_programs {
            self.refuse_as_before(refusal_key.as_ref())?;
        }
        if let Some(key) = &key
            && let Some(plan) = self.cached_plan(key)
        {
            let Err(failure) = self.place(&plan, residents, make_room) else { return Ok(plan) };
            self.refuse_several(&plan, &failure, refusal_key.as_ref())?;
            if !may_work_round(&failure.error) {
                return Err(failure.error);
            }
        }
        let (functions, mut plan_options) = job.planning(self.chip, self.settings)?;
        plan_options.vetoes.extend(self.remembered_veto());
        let mut rejections = 0;
        loop {
            let plan = job.plan_with(&functions, &plan_options)?;
            let Err(failure) = self.place(&plan, residents, make_room) else {
                if let Some(key) = &key {
                    self.cache_plan(key, job, &plan);
                }
                return Ok(plan);
            };
            self.refuse_several(&plan, &failure, refusal_key.as_ref())?;
            if job.as_written.is_some() {
                return Err(failure.without_way_round());
            }
            if !may_work_round(&failure.error) || rejections == MOST_REJECTIONS {
                return Err(failure.error);
            }
            let run = &plan.sources[failure.program][0];
            self.work_round(failure.error, &functions[run.entry], run, &mut plan_options)?;
            rejections += 1;
        }
    }

    /// Loads, pins and checks every program.
    fn place(&self, plan: &Plan, residents: &mut Residents, make_room: MakeRoom) -> Result<(), Failure> {
        let total = plan.programs.len();
        let blame = |program: usize, outcome: Result<()>| {
            let placed = outcome.at(|| format!("program {} of {total}", program + 1));
            placed.map_err(|error| Failure { program, error })
        };
        residents.keep_only(&plan.programs);
        self.check_fit(plan).map_err(|error| Failure { program: 0, error })?;
        for (index, source) in plan.programs.iter().enumerate() {
            for function in plan.functions(index) {
                blame(index, self.refuse_known_failure(source, function.name))?;
            }
        }
        let outcome = (0..total).try_for_each(|index| {
            self.settings.emit(Event::Compile { done: index, total });
            blame(index, self.place_program(plan, index, residents, make_room))
        });
        self.settings.emit(Event::Compile { done: total, total });
        outcome
    }

    fn place_program(
        &self,
        plan: &Plan,
        index: usize,
        residents: &mut Residents,
        make_room: MakeRoom,
    ) -> Result<()> {
        let source = &plan.programs[index];
        let (program, _) =
            residents.place(index, source, &self.engine, || self.load_making_room(source, make_room))?;
        let reference = self.reference(source);
        for Callee { name, inputs, .. } in plan.functions(index) {
            // A program that lacks one of its functions has not been loaded whole.
            let function = self.engine.function(program, name).map_err(|error| {
                let fault = error.fault().or(plan.has_several_functions(index).then_some(Fault::Unloadable));
                error.with_fault(fault)
            })?;
            self.check(&function, &reference, name, inputs)?;
        }
        Ok(())
    }

    /// Refuses a plan that can never fit, before anything is compiled for it.
    fn check_fit(&self, plan: &Plan) -> Result<()> {
        let budget = anekit_apple::Limits::current()?.loaded;
        if let AnyEngine::Sim(_) = self.engine {
            return Ok(());
        }
        let over_memory = || Excess::over_memory(plan, anekit_cpu::physical_memory() as u64);
        if let Some(Excess { cause, ways_out }) = Excess::of(plan, self.running_chip()).or_else(over_memory) {
            return Err(Error::system(message!("{cause}; {ways_out}")));
        }
        let programs = plan.programs.len();
        if programs <= budget {
            return Ok(());
        }
        Err(Error::system(message!(
            "the plan has {programs} programs, but only {budget} may be loaded at once; raise \
             {LAYERS_PER_PROGRAM} or ANEKIT_MAX_LOADED"
        )))
    }

    fn load_making_room(&self, source: &Source, make_room: MakeRoom) -> Result<Loaded> {
        loop {
            match self.load_unchecked(source) {
                Err(error) if error.fault() == Some(Fault::Full) && make_room() => {}
                loaded => return loaded,
            }
        }
    }

    pub fn load_unchecked(&self, source: &Source) -> Result<Loaded> {
        let AnyEngine::Ane(engine) = &self.engine else { return self.engine.load(source) };
        let before = anekit_apple::usage();
        let started = Instant::now();
        let loaded = self.engine.load(source);
        self.settings.note_detour(engine);
        if anekit_apple::usage().compiles > before.compiles && before.backoff.as_secs() > 0 {
            self.settings
                .note(format!("waited {} s for Apple's compiler to recover", started.elapsed().as_secs()));
        }
        loaded
    }
}

/// Whether the next start would fail in the same way. If not, it should find what was compiled so far.
fn is_lasting(error: &Error) -> bool {
    error.kind() == ErrorKind::Input
        || error.fault() == Some(Fault::SeveralFunctions)
        || is_the_programs_fault(error)
}

fn is_the_programs_fault(error: &Error) -> bool {
    matches!(error.fault(), Some(Fault::Rejected | Fault::Unloadable | Fault::WrongResult))
}

//! Takes a job onto an engine: from the cache if it can, round Apple's rejections, and through the first-run check.

use anekit_compiler::plan::{Binding, Step};
use anekit_compiler::{Chip, Plan};
use anekit_cpu::{Cpu, Threads};
use anekit_mil::device::{Engine, Ports, Source};
use anekit_mil::{Context, Error, ErrorKind, Fault, Result, ensure};
use anekit_sim::Simulator;

use super::any::{AnyEngine, AnyProgram};
use super::assignment::Assignment;
use super::rejection::may_work_round;
use super::residents::Residents;
use super::{Runner, chosen_chip, own_chip};
use crate::cache::Cache;
use crate::folder::{Refusal, note_lowering_again};
use crate::job::Job;
use crate::{Event, Options};

/// Each costs a minute or two of waiting for Apple's compiler.
const MOST_REJECTIONS: usize = 24;

pub type Loaded = (AnyProgram, Ports);

/// Unloads something of the caller's that can be done without, and says whether there was any.
pub type MakeRoom<'a> = &'a mut dyn FnMut() -> bool;

/// Why a plan did not load, and at which of its programs.
struct Failure {
    program: usize,
    error: Error,
}

pub struct Loader<'a> {
    pub engine: AnyEngine,
    pub chip: Chip,
    pub(super) options: &'a Options,
    pub(super) cache: Option<Cache>,
    /// The device, chip and OS build that cached entries hold for.
    pub(super) machine: String,
    pub(super) threads: Threads,
}

impl<'a> Loader<'a> {
    /// Without `ane`, it loads onto a simulator of `chip`.
    pub fn new(
        ane: Option<anekit_apple::NeuralEngine>,
        chip: Option<Chip>,
        threads: &Threads,
        options: &'a Options,
    ) -> Result<Self> {
        let chip = chip.unwrap_or_else(|| chosen_chip(options));
        super::note_unknown_chip(chip, options);
        let (engine, machine) = match ane {
            None => (AnyEngine::Sim(Simulator::new(chip, threads.clone())), format!("sim {chip}")),
            Some(engine) => {
                // Newer chips accept forms that give wrong numbers on older ones.
                let own = own_chip().unwrap_or(chip);
                ensure!(
                    chip.generation() <= own.generation(),
                    "the plan is for an {chip}, but this Mac needs one for an {own}; compile with --chip {own}"
                );
                let mac = anekit_apple::mac();
                (
                    AnyEngine::Ane(engine),
                    format!(
                        "{} as {chip}, macOS build {}",
                        mac.chip.unwrap_or_default(),
                        mac.os_build.unwrap_or_default()
                    ),
                )
            }
        };
        Ok(Self {
            engine,
            chip,
            options,
            cache: Cache::for_loading(options)?,
            machine,
            threads: threads.clone(),
        })
    }

    /// A compiled folder whose programs will not do for this engine is lowered again from its graph.
    pub fn job(&self, job: &Job, cpu: &Cpu, make_room: MakeRoom) -> Result<(Plan, Runner<AnyEngine>)> {
        let Job::Planned { plan, graph: Some(graph) } = job else { return self.load(job, cpu, make_room) };
        let chip = match self.engine {
            AnyEngine::Ane(_) => own_chip().unwrap_or(self.chip),
            AnyEngine::Sim(_) => self.chip,
        };
        let reason = match Refusal::of(plan, chip) {
            Some(refusal) => refusal.to_string(),
            None => match self.load(job, cpu, make_room) {
                Err(error) if is_the_programs_fault(&error) => error.to_string(),
                loaded => return loaded,
            },
        };
        note_lowering_again(reason, self.options);
        self.load(graph, cpu, make_room)
    }

    fn load(&self, job: &Job, cpu: &Cpu, make_room: MakeRoom) -> Result<(Plan, Runner<AnyEngine>)> {
        let (plan, residents) = self.compile(job, make_room)?;
        // The runner has pins of its own before these go.
        let (programs, _pins) = residents.into_parts();
        let runner = Runner::new(self.engine.clone(), cpu, &plan, programs)?;
        Ok((plan, runner))
    }

    /// Compiles a job without making its surfaces. Gives the plan, and its [`Assignment::host_bytes`].
    pub fn rehearse(&self, job: &Job) -> Result<(Plan, u64)> {
        let (plan, residents) = self.compile(job, &mut || false)?;
        let (programs, _pins) = residents.into_parts();
        let ports: Vec<_> = programs.iter().map(|(_, ports)| ports).collect();
        let host_bytes = Assignment::new(&plan, &ports)?.host_bytes(&plan);
        Ok((plan, host_bytes))
    }

    fn compile(&self, job: &Job, make_room: MakeRoom) -> Result<(Plan, Residents)> {
        let mut residents = Residents::default();
        let plan = self.find_plan(job, &mut residents, make_room).inspect_err(|error| {
            if is_lasting(error) {
                residents.keep_only(&[]);
            }
        })?;
        Ok((plan, residents))
    }

    /// A plan that the engine takes, with its programs left in `residents`.
    fn find_plan(&self, job: &Job, residents: &mut Residents, make_room: MakeRoom) -> Result<Plan> {
        // Verdicts go by a program's digest. A compiled folder without checksums does not bring its own.
        if let (Job::Planned { plan, .. }, AnyEngine::Ane(_), Some(cache)) = (job, &self.engine, &self.cache)
        {
            let weights: Vec<_> = plan.programs.iter().map(|source| &source.weights).collect();
            cache.learn_digests(&weights, &self.threads, self.options);
        }
        let cached = self.cache.as_ref().and_then(|cache| {
            Some((cache, cache.plan_key(job, &self.machine, self.options, &self.threads)?))
        });
        if let Some(plan) = cached.as_ref().and_then(|(cache, key)| cache.plan(key)) {
            match self.programs(&plan, residents, make_room) {
                Ok(()) => return Ok(plan),
                Err(failure) if may_work_round(&failure.error) => {}
                Err(failure) => return Err(failure.error),
            }
        }
        let mut plan_options = job.plan_options(self.chip, self.options);
        plan_options.vetoes.extend(self.remembered_veto());
        let mut rejections = 0;
        loop {
            let plan = job.plan_with(&plan_options)?;
            let Err(Failure { program, error }) = self.programs(&plan, residents, make_room) else {
                if let Some((cache, key)) = &cached {
                    cache.put_plan(key, &plan, self.options);
                }
                return Ok(plan);
            };
            if !may_work_round(&error) || rejections == MOST_REJECTIONS {
                return Err(error);
            }
            let Job::Lowered { entries, .. } = job else {
                let advice = "Run the original model, without --as-is, to have it planned another way";
                return Err(Error::system(format!("{error}. {advice}")).with_fault(error.fault()));
            };
            let run = &plan.sources[program][0];
            self.work_round(error, &entries[run.entry], run, &mut plan_options)?;
            rejections += 1;
        }
    }

    /// Loads, pins and checks every program.
    fn programs(&self, plan: &Plan, residents: &mut Residents, make_room: MakeRoom) -> Result<(), Failure> {
        let total = plan.programs.len();
        let blame = |program: usize, outcome: Result<()>| {
            outcome
                .at(|| format!("program {} of {total}", program + 1))
                .map_err(|error| Failure { program, error })
        };
        residents.keep_only(&plan.programs);
        self.check_budget(total).map_err(|error| Failure { program: 0, error })?;
        for (index, source) in plan.programs.iter().enumerate() {
            blame(index, self.refuse_known_failure(source, "main"))?;
        }
        let outcome = plan.programs.iter().enumerate().try_for_each(|(index, source)| {
            self.options.emit(Event::Compile { done: index, total });
            let loaded =
                residents.place(index, source, &self.engine, || self.load_making_room(source, make_room));
            blame(
                index,
                loaded.and_then(|loaded| self.check(loaded, source, "main", input_bindings(plan, index))),
            )
        });
        self.options.emit(Event::Compile { done: total, total });
        outcome
    }

    /// Refuses a plan that can never fit, before anything is compiled for it.
    fn check_budget(&self, programs: usize) -> Result<()> {
        let budget = anekit_apple::Limits::current()?.loaded;
        if matches!(self.engine, AnyEngine::Sim(_)) || programs <= budget {
            return Ok(());
        }
        Err(Error::system(format!(
            "the plan has {programs} programs, but only {budget} may be loaded at once; raise \
             --layers-per-program or ANEKIT_MAX_LOADED"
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
        let (before, started) = (anekit_apple::usage(), std::time::Instant::now());
        let loaded = self.engine.load(source);
        super::note_detour(engine, self.options);
        if anekit_apple::usage().compiles > before.compiles && before.backoff.as_secs() > 0 {
            self.options
                .note(format!("waited {} s for Apple's compiler to recover", started.elapsed().as_secs()));
        }
        loaded
    }
}

/// Whether the next start would fail in the same way. If not, it should find what was compiled so far.
fn is_lasting(error: &Error) -> bool {
    error.kind() == ErrorKind::Input || is_the_programs_fault(error)
}

fn is_the_programs_fault(error: &Error) -> bool {
    matches!(error.fault(), Some(Fault::Rejected | Fault::Unloadable | Fault::WrongResult))
}

fn input_bindings(plan: &Plan, index: usize) -> &[Binding] {
    let mut steps = plan.entries.iter().flat_map(|entry| &entry.steps);
    let found = steps.find_map(|step| match step {
        Step::Engine { program, inputs, .. } if *program == index => Some(&inputs[..]),
        _ => None,
    });
    found.unwrap_or_default()
}

//! Takes a job onto an engine: from the cache if it can, round Apple's rejections, and through the first-run check.

use anekit_compiler::plan::{Binding, Step};
use anekit_compiler::{Chip, Plan};
use anekit_cpu::Threads;
use anekit_mil::device::{Engine, Ports, Source};
use anekit_mil::{Context, Error, Result, ensure};
use anekit_sim::Simulator;

use super::any::{AnyEngine, AnyProgram};
use super::rejection::may_work_round;
use super::{chosen_chip, first_run, own_chip};
use crate::cache::{Cache, Key, plan_key};
use crate::job::Job;
use crate::{Event, Options};

/// Each costs a minute or two of waiting for Apple's compiler.
const MOST_REJECTIONS: usize = 24;

pub type Loaded = (AnyProgram, Ports);

pub struct Loader<'a> {
    pub engine: AnyEngine,
    pub chip: Chip,
    pub(super) options: &'a Options,
    pub(super) cache: Option<Cache>,
    /// The device, chip and OS build that cached entries hold for.
    pub(super) machine: String,
    threads: Threads,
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
        let (engine, machine) = match ane {
            None => (AnyEngine::Sim(Simulator::new(chip, threads.clone())), format!("sim {chip}")),
            Some(engine) => {
                // Newer chips accept forms that give wrong numbers on older ones.
                let own = own_chip(&Options::new()).unwrap_or(chip);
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

    pub fn job(&self, job: &Job) -> Result<(Plan, Vec<Loaded>)> {
        let cached = self
            .cache
            .as_ref()
            .and_then(|cache| Some((cache, plan_key(job, &self.machine, self.options, &self.threads)?)));
        if let Some(plan) = cached.as_ref().and_then(|(cache, key)| cache.plan(key)) {
            match self.programs(&plan) {
                Err((_, error)) if may_work_round(&error) => {}
                loaded => return loaded.map(|programs| (plan, programs)).map_err(|(_, error)| error),
            }
        }
        let mut plan_options = job.plan_options(self.chip, self.options);
        plan_options.vetoes.extend(self.remembered_veto());
        for rejections in 0.. {
            let plan = job.plan_with(&plan_options)?;
            match (self.programs(&plan), job) {
                (Ok(programs), _) => {
                    cached.iter().for_each(|(cache, key)| cache.put_plan(key, &plan, self.options));
                    return Ok((plan, programs));
                }
                (Err((_, error)), _) if !may_work_round(&error) || rejections == MOST_REJECTIONS => {
                    return Err(error);
                }
                (Err((index, error)), Job::Lowered { entries, .. }) => {
                    let run = &plan.sources[index][0];
                    self.work_round(error, &entries[run.entry], run, &mut plan_options)?;
                }
                (Err((_, error)), _) => {
                    return Err(Error::system(format!(
                        "{error}. Run the original model, without --as-is, to have the op found and kept on the host"
                    )));
                }
            }
        }
        unreachable!("the rejections are counted")
    }

    /// Loads and checks every program, or says which one failed.
    fn programs(&self, plan: &Plan) -> Result<Vec<Loaded>, (usize, Error)> {
        let total = plan.programs.len();
        let load = |(index, source): (usize, &Source)| {
            self.options.emit(Event::Compile { done: index, total });
            let bindings = plan.entries.iter().flat_map(|entry| &entry.steps).find_map(|step| match step {
                Step::Engine { program, inputs, .. } if *program == index => Some(&inputs[..]),
                _ => None,
            });
            self.load_unchecked(source)
                .and_then(|loaded| {
                    self.check(&loaded, source, "main", bindings.unwrap_or_default()).and(Ok(loaded))
                })
                .at(|| format!("program {} of {total}", index + 1))
                .map_err(|error| (index, error))
        };
        let programs = plan.programs.iter().enumerate().map(load).collect();
        self.options.emit(Event::Compile { done: total, total });
        programs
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

    /// Fails if the Neural Engine gets a function wrong, now or when it was first tried.
    pub fn check(
        &self,
        loaded: &Loaded,
        source: &Source,
        function: &str,
        bindings: &[Binding],
    ) -> Result<()> {
        let AnyEngine::Ane(engine) = &self.engine else { return Ok(()) };
        let key = Key::new(
            "verdict",
            &[&self.machine, &format!("{:?}", engine.route()), &source.digest(), function],
        );
        let known = self.cache.as_ref().and_then(|cache| cache.get::<Option<String>>(&key));
        let (mismatch, when) = match known {
            Some((verdict, _)) => (verdict, " in an earlier run (`anekit cache clear` forgets that)"),
            None => {
                let simulator =
                    Simulator::new(own_chip(&Options::new()).unwrap_or(self.chip), self.threads.clone());
                let verdict =
                    first_run::mismatch(&self.engine, loaded, &simulator, source, function, bindings)?;
                let description =
                    format!("{} on {}", if verdict.is_none() { "passed" } else { "failed" }, self.machine);
                self.cache
                    .iter()
                    .for_each(|cache| cache.put(&key, &description, &verdict, &[], self.options));
                (verdict, "")
            }
        };
        mismatch.map_or(Ok(()), |mismatch| {
Err(Error::system(format!("the Neural Engine failed the first-run check{when}: {mismatch}; please report this with the output of `anekit doctor`")))
})
    }
}

//! Runs the entries of a plan on an engine. Everything is compiled and pinned at load.
//!
//! Ports that hold the same view of a value share a surface, so a result that the next program reads as it was
//! written never passes through the host. The surfaces of key/value caches belong to a [`Session`]: for another
//! session the requests are bound again, and nothing is copied.

mod assignment;
mod bound;
mod scales;
mod schedule;
mod slot;
mod sums;
#[cfg(test)]
mod tests;
mod training;
mod transfers;

use anekit_compiler::Plan;
use anekit_compiler::plan::Step;
use anekit_cpu::Cpu;
use anekit_mil::device::{Engine, PinGuard, Ports};
use anekit_mil::module::Purpose;
use anekit_mil::{Result, Tensor, TensorType, ensure};

pub use self::assignment::{Assignment, HostBytes};
use self::bound::Bound;
use self::schedule::{Schedule, Stage};
use self::training::{Batch, Errands};
use self::transfers::Transfers;
use crate::host::HostFunction;
use crate::{Outcome, Session, Want};

pub struct Runner<E: Engine> {
    engine: E,
    purpose: Purpose,
    /// A call runs the programs in turn, so unloading the one idle longest would reload them all in every call.
    _pins: Vec<PinGuard>,
    /// For each entry. Those of a language model are too large to keep all at once.
    bound: Vec<Option<Bound<E>>>,
    /// The function that each dispatch of each entry runs.
    functions: Vec<E::Program>,
    host: Vec<HostFunction>,
    schedules: Vec<Schedule>,
    host_bytes: HostBytes,
    /// Whether a call notes the magnitudes that the host can see.
    keeps_watch: bool,
}

impl<E: Engine> Runner<E> {
    /// Loads the programs too, without the cache of plans or any check.
    pub fn load(engine: E, cpu: &Cpu, plan: &Plan, purpose: Purpose) -> Result<Self> {
        let programs = plan.programs.iter().map(|source| engine.load(source)).collect::<Result<_>>()?;
        Self::new(engine, cpu, plan, purpose, programs)
    }

    pub(crate) fn new(
        engine: E,
        cpu: &Cpu,
        plan: &Plan,
        purpose: Purpose,
        loaded: Vec<(E::Program, Ports)>,
    ) -> Result<Self> {
        let pins = loaded.iter().map(|(program, _)| engine.pin(program)).collect::<Result<_>>()?;
        let (functions, ports): (Vec<_>, Vec<_>) = dispatched(&engine, plan, &loaded)?.into_iter().unzip();
        let assignment = Assignment::new(plan, &ports)?;
        let mut runner = Self {
            engine,
            purpose,
            _pins: pins,
            bound: plan.entries.iter().map(|_| None).collect(),
            functions,
            host: Vec::new(),
            schedules: Schedule::all(plan, &assignment),
            host_bytes: assignment.host_bytes(plan),
            keeps_watch: false,
        };
        // An engine that will not bind a plan's ports should say so now.
        if !plan.entries.is_empty() {
            runner.bind(0, 0, &mut Session::default())?;
        }
        for function in &plan.host_functions {
            runner.host.push(HostFunction::new(cpu, function.clone())?);
        }
        Ok(runner)
    }

    pub(crate) fn keep_watch(&mut self) {
        self.keeps_watch = true;
    }

    /// See [`Assignment::host_bytes`].
    pub(crate) fn host_bytes(&self) -> HostBytes {
        self.host_bytes
    }

    /// Runs as much of an entry as `want` needs. Its inputs are in order.
    pub fn run(
        &mut self,
        entry: usize,
        inputs: &[Tensor],
        want: Want,
        session: &mut Session<E::Surface>,
    ) -> Result<Outcome> {
        if self.purpose == Purpose::Training {
            return self.run_batch(entry, inputs, want, session);
        }
        self.run_once(entry, inputs, want, session, &mut Batch::default())
    }

    fn run_once(
        &mut self,
        entry: usize,
        inputs: &[Tensor],
        want: Want,
        session: &mut Session<E::Surface>,
        batch: &mut Batch,
    ) -> Result<Outcome> {
        let turn = sums::turn(batch.place);
        self.bind(entry, turn, session)?;
        let Bound { slots, requests, .. } = self.bound[entry].as_mut().expect("it has just been bound");
        let mut requests = requests[turn].iter_mut();
        let schedule = &self.schedules[entry];
        ensure!(
            schedule.input_shapes.iter().eq(inputs.iter().map(Tensor::shape)),
            "the inputs do not have the shapes that the plan was made for"
        );
        let mut call = Transfers::new(slots, schedule, inputs, self.purpose, self.keeps_watch, batch);
        for stage in schedule.stages_for(want) {
            match stage {
                Stage::Host { function, inputs, outputs } => {
                    let arguments =
                        inputs.iter().map(|&input| call.get(input)).collect::<Result<Vec<_>>>()?;
                    let results = self.host[*function].run(&arguments, session)?;
                    for (&output, result) in outputs.iter().zip(results) {
                        call.set(output, result);
                    }
                }
                Stage::Engine(dispatch) => {
                    for port in &dispatch.inputs {
                        call.fill(port, session)?;
                    }
                    let request = requests.next().expect("each dispatch has one");
                    if matches!(want, Want::Batch { .. }) {
                        let errands = Errands::beside(dispatch, schedule, &call);
                        errands.run_with(&self.engine, request, &mut call, session)?;
                    } else {
                        self.engine.evaluate(request)?;
                    }
                    for port in &dispatch.outputs {
                        call.collect(port, session)?;
                    }
                }
            }
        }
        let mut outputs = Vec::new();
        for &(value, dtype) in schedule.outputs_for(want) {
            let output = match want {
                Want::Rows { first, count } => call.get_rows(value, first, count)?,
                _ if call.will_return(value) => call.get(value)?,
                _ => Tensor::zeros(TensorType::new(dtype, [0])),
            };
            outputs.push(output.cast(dtype));
        }
        Ok(Outcome {
            outputs,
            overflowed: call.overflowed,
            engine_mac_fraction: schedule.engine_mac_fraction,
            gauges: call.gauges.unwrap_or_default(),
            ..Outcome::default()
        })
    }

    fn bind(&mut self, entry: usize, turn: usize, session: &mut Session<E::Surface>) -> Result<()> {
        let schedule = &self.schedules[entry];
        if self.bound[entry].is_none() {
            for (other, bound) in self.schedules.iter().zip(&mut self.bound) {
                if other.clashes_with(schedule) {
                    *bound = None;
                }
            }
        }
        let bound = match &mut self.bound[entry] {
            Some(bound) => bound,
            unbound => unbound.insert(Bound::new(&self.engine, schedule, session)?),
        };
        bound.attach(&self.engine, &self.functions, schedule, turn, session)
    }
}

/// The function of `programs` that each dispatch of each entry runs, with its ports.
pub(crate) fn dispatched<E: Engine>(
    engine: &E,
    plan: &Plan,
    programs: &[(E::Program, Ports)],
) -> Result<Vec<(E::Program, Ports)>> {
    let mut functions = Vec::new();
    for step in plan.entries.iter().flat_map(|entry| &entry.steps) {
        if let Step::Engine { program, function, .. } = step {
            functions.push(engine.function(&programs[*program].0, function.as_deref().unwrap_or("main"))?);
        }
    }
    Ok(functions)
}

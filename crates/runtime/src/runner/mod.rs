//! Runs the entries of a plan on an engine. Everything is compiled, pinned and bound at load.
//!
//! Ports that hold the same view of a value share a surface, so a result that the next program reads as it was
//! written never passes through the host. The surfaces of key/value caches belong to a [`Session`]: for another
//! session the requests are bound again, and nothing is copied.

mod assignment;
mod schedule;
mod slot;
#[cfg(test)]
mod tests;
mod transfers;

use std::sync::Arc;

use anekit_compiler::Plan;
use anekit_compiler::plan::{Step, View};
use anekit_cpu::Cpu;
use anekit_mil::device::{Engine, PinGuard, Ports};
use anekit_mil::module::Purpose;
use anekit_mil::{Context, Result, Tensor, ensure};

pub use self::assignment::Assignment;
use self::schedule::{Schedule, Stage};
use self::slot::Slot;
use self::transfers::Transfers;
use crate::host::HostFunction;
use crate::session::EngineCache;
use crate::{Outcome, Session, Want};

pub struct Runner<E: Engine> {
    engine: E,
    purpose: Purpose,
    /// A call runs the programs in turn, so unloading the one idle longest would reload them all in every call.
    _pins: Vec<PinGuard>,
    /// One for each dispatch of each entry. Empty while they are still to be bound to the slots' surfaces.
    requests: Vec<E::Request>,
    /// The function that each of those dispatches runs.
    functions: Vec<E::Program>,
    host: Vec<HostFunction>,
    schedules: Vec<Schedule>,
    slots: Vec<Slot<E::Surface>>,
    caches: Vec<CacheSlot<E::Surface>>,
    host_bytes: u64,
    /// Whether a call notes the magnitudes that the host can see.
    keeps_watch: bool,
}

/// A slot whose surface is that of a session's cache.
struct CacheSlot<S> {
    slot: usize,
    bytes: usize,
    /// The id of the cache that is there now.
    attached: u64,
    /// The cache that was bound at load, until a session takes it.
    unclaimed: Option<EngineCache<S>>,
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
        let mut slots = Vec::new();
        let mut caches = Vec::new();
        for ((binding, layout), bytes) in assignment.slots.iter().cloned().zip(assignment.sizes()) {
            let surface = if let View::Cache { .. } = binding.view {
                let cache = EngineCache::new(&engine, layout, bytes)?;
                let surface = cache.surface.clone();
                caches.push(CacheSlot {
                    slot: slots.len(),
                    bytes,
                    attached: cache.id,
                    unclaimed: Some(cache),
                });
                surface
            } else {
                engine.surface(bytes)?
            };
            slots.push(Slot::new(surface, layout, binding)?);
        }
        let mut runner = Self {
            engine,
            purpose,
            _pins: pins,
            requests: Vec::new(),
            functions,
            host: Vec::new(),
            schedules: Schedule::all(plan, &assignment),
            slots,
            caches,
            host_bytes: assignment.host_bytes(plan),
            keeps_watch: false,
        };
        runner.bind()?;
        for function in &plan.host_functions {
            runner.host.push(HostFunction::new(cpu, function.clone())?);
        }
        Ok(runner)
    }

    pub(crate) fn keep_watch(&mut self) {
        self.keeps_watch = true;
    }

    /// See [`Assignment::host_bytes`].
    pub(crate) fn host_bytes(&self) -> u64 {
        self.host_bytes
    }

    /// Runs as much of an entry as `want` needs. Its inputs are in order, and its outputs have all their rows.
    pub fn run(
        &mut self,
        entry: usize,
        inputs: &[Tensor],
        want: Want,
        session: &mut Session<E::Surface>,
    ) -> Result<Outcome> {
        self.attach(session)?;
        let schedule = &self.schedules[entry];
        ensure!(
            schedule.input_shapes.iter().eq(inputs.iter().map(Tensor::shape)),
            "the inputs do not have the shapes that the plan was made for"
        );
        let mut call = Transfers::new(&mut self.slots, schedule, inputs, self.purpose, self.keeps_watch);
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
                    self.engine.evaluate(&mut self.requests[dispatch.request])?;
                    for port in &dispatch.outputs {
                        call.collect(port, session)?;
                    }
                }
            }
        }
        let mut outputs = Vec::new();
        for &(value, dtype) in schedule.outputs_for(want) {
            outputs.push(call.get(value)?.cast(dtype));
        }
        Ok(Outcome {
            outputs,
            overflowed: call.overflowed,
            engine_mac_fraction: schedule.engine_mac_fraction,
            gauges: call.gauges.unwrap_or_default(),
            ..Outcome::default()
        })
    }

    /// Gives the session caches of its own that fit this plan, and binds the requests to them.
    fn attach(&mut self, session: &mut Session<E::Surface>) -> Result<()> {
        for place in &mut self.caches {
            let slot = &mut self.slots[place.slot];
            let name = &slot.binding.value.name;
            let (id, surface) = match session.engine_cache(name) {
                Some(cache)
                    if Arc::strong_count(cache) == 1
                        && cache.layout == slot.layout
                        && cache.bytes == place.bytes =>
                {
                    (cache.id, cache.surface.clone())
                }
                // There is none here yet, or it is shared with a clone, or it was made for another plan.
                _ => {
                    let mut own = match place.unclaimed.take() {
                        Some(cache) => cache,
                        None => EngineCache::new(&self.engine, slot.layout, place.bytes)?,
                    };
                    if let Some(rows) = session.take_cache(name)? {
                        own.fill(&rows).at(|| format!("the state `{name}`"))?;
                    }
                    let attached = (own.id, own.surface.clone());
                    session.set_engine_cache(name, own);
                    attached
                }
            };
            if place.attached != id {
                place.attached = id;
                slot.surface = surface;
                self.requests.clear();
            }
        }
        if self.requests.is_empty() {
            self.bind()?;
        }
        Ok(())
    }

    fn bind(&mut self) -> Result<()> {
        let surfaces = |ports: &[schedule::Port]| -> Vec<_> {
            ports.iter().map(|port| self.slots[port.slot].surface.clone()).collect()
        };
        let mut requests = Vec::new();
        for dispatch in self.schedules.iter().flat_map(Schedule::dispatches) {
            requests.push(self.engine.bind(
                &self.functions[dispatch.request],
                &surfaces(&dispatch.inputs),
                &surfaces(&dispatch.outputs),
            )?);
        }
        self.requests = requests;
        Ok(())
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

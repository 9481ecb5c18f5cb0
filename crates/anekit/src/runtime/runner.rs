//! Loads a plan on an engine and runs its entries. Everything is compiled, pinned and bound at load.
//!
//! Ports that hold the same view of a value share a surface, so a result that the next program reads
//! as it was written never passes through the host.

use anekit_compiler::Plan;
use anekit_compiler::plan::{Entry, Step, View};
use anekit_cpu::{Cpu, Executable, States};
use anekit_mil::device::{Engine, PinGuard, Ports, Surface};
use anekit_mil::{Result, Tensor, ensure, invalid};

use super::assignment::Assignment;
use super::slot::Slot;
use super::transfers::Transfers;

/// A loaded plan, whichever engine it is on.
pub trait Run: Send {
    /// Runs an entry on its inputs, in order.
    fn run(&mut self, entry: &str, inputs: &[Tensor]) -> Result<Vec<Tensor>>;
    /// Runs as much of an entry as changes the state.
    fn advance(&mut self, entry: &str, inputs: &[Tensor]) -> Result<()>;
    /// Runs as much of an entry as gives its first output.
    fn first_output(&mut self, entry: &str, inputs: &[Tensor]) -> Result<Tensor>;
    /// Whether a program that watches for overflow saw one in the last call.
    fn overflowed(&self) -> bool;
    /// See [`Assignment::host_bytes`].
    fn host_bytes(&self) -> u64;
}

pub struct Runner<E: Engine> {
    engine: E,
    /// A call runs the programs in turn, so unloading the one idle longest would reload them all in every call.
    _pins: Vec<PinGuard>,
    entries: Vec<(Entry, Vec<Stage<E::Request>>)>,
    host: Vec<Executable>,
    slots: Vec<Slot<E::Surface>>,
    overflowed: bool,
    host_bytes: u64,
}

/// How much of an entry to run.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    State,
    FirstOutput,
    Whole,
}

/// A step, with its ports resolved to slots in the device's order.
enum Stage<R> {
    Host(usize),
    Engine { request: R, inputs: Vec<usize>, outputs: Vec<usize> },
}

impl<E: Engine> Runner<E> {
    /// Loads the programs too, without the cache or any check.
    pub fn load(engine: E, cpu: &Cpu, plan: &Plan) -> Result<Self> {
        let programs = plan.programs.iter().map(|source| engine.load(source)).collect::<Result<_>>()?;
        Self::new(engine, cpu, plan, programs)
    }

    pub fn new(engine: E, cpu: &Cpu, plan: &Plan, programs: Vec<(E::Program, Ports)>) -> Result<Self> {
        let pins = programs.iter().map(|(program, _)| engine.pin(program)).collect::<Result<_>>()?;
        let assignment = Assignment::new(plan, &programs.iter().map(|(_, ports)| ports).collect::<Vec<_>>())?;
        let host_bytes = assignment.host_bytes(plan);
        let sizes = assignment.sizes();
        let slot = |((binding, layout), size)| Slot::new(engine.surface(size)?, layout, binding);
        let slots = assignment.slots.into_iter().zip(sizes).map(slot).collect::<Result<Vec<_>>>()?;
        let mut sides = assignment.sides.into_iter();
        let mut stage = |step: &Step| match *step {
            Step::Host { function, .. } => Ok(Stage::Host(function)),
            Step::Engine { program, .. } => {
                let [inputs, outputs] = [(); 2].map(|_| sides.next().expect("each dispatch has two sides"));
                let surfaces =
                    |side: &[usize]| side.iter().map(|&slot| slots[slot].surface.clone()).collect::<Vec<_>>();
                Ok(Stage::Engine {
                    request: engine.bind(&programs[program].0, &surfaces(&inputs), &surfaces(&outputs))?,
                    inputs,
                    outputs,
                })
            }
        };
        let entries = plan
            .entries
            .iter()
            .map(|entry| Ok((entry.clone(), entry.steps.iter().map(&mut stage).collect::<Result<_>>()?)));
        let entries = entries.collect::<Result<_>>()?;
        let host = plan
            .host_functions
            .iter()
            .map(|function| cpu.prepare(function.clone()))
            .collect::<Result<_>>()?;
        Ok(Self { engine, _pins: pins, entries, host, slots, overflowed: false, host_bytes })
    }

    fn execute(&mut self, entry: &str, inputs: &[Tensor], extent: Extent) -> Result<Vec<Tensor>> {
        let Self { engine, entries, host, slots, overflowed, .. } = self;
        let (entry, stages) = entries
            .iter_mut()
            .find(|(known, _)| known.name == entry)
            .ok_or_else(|| invalid!("the plan has no entry `{entry}`"))?;
        let expected = entry.inputs.iter().map(|input| &input.ty.shape[..]);
        ensure!(
            expected.eq(inputs.iter().map(Tensor::shape)),
            "the inputs do not have the shapes that the plan was made for"
        );
        let named = entry.inputs.iter().map(|input| input.name.clone()).zip(inputs.iter().cloned());
        let mut call = Transfers::new(slots, named.collect());
        let needed = match extent {
            Extent::State => {
                stages.iter().rposition(|stage| stage.updates_state(&call)).map_or(0, |last| last + 1)
            }
            _ => stages.len(),
        };
        for stage in &mut stages[..needed] {
            if extent == Extent::FirstOutput && call.has(&entry.outputs[0].name) {
                break;
            }
            match stage {
                Stage::Host(index) => {
                    let function = host[*index].function();
                    let arguments = function.arguments().map(|input| call.get(&function[input].name));
                    let results =
                        host[*index].run(&arguments.collect::<Result<Vec<_>>>()?, &mut States::default())?;
                    for (&output, result) in function.body.outputs.iter().zip(results) {
                        call.set(&function[output].name, result);
                    }
                }
                Stage::Engine { request, inputs, outputs } => {
                    inputs.iter().try_for_each(|&slot| call.fill(slot))?;
                    engine.evaluate(request)?;
                    outputs.iter().try_for_each(|&slot| call.collect(slot))?;
                }
            }
        }
        *overflowed = call.overflowed;
        let outputs = entry.outputs.iter().take(match extent {
            Extent::State => 0,
            Extent::FirstOutput => 1,
            Extent::Whole => usize::MAX,
        });
        outputs.map(|output| Ok(call.get(&output.name)?.cast(output.ty.dtype))).collect()
    }
}

impl<R> Stage<R> {
    fn updates_state(&self, call: &Transfers<impl Surface>) -> bool {
        let Self::Engine { outputs, .. } = self else { return false };
        outputs.iter().any(|&slot| matches!(call.view(slot), View::CacheUpdate { .. }))
    }
}

impl<E: Engine> Run for Runner<E> {
    fn run(&mut self, entry: &str, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.execute(entry, inputs, Extent::Whole)
    }

    fn advance(&mut self, entry: &str, inputs: &[Tensor]) -> Result<()> {
        self.execute(entry, inputs, Extent::State).map(drop)
    }

    fn first_output(&mut self, entry: &str, inputs: &[Tensor]) -> Result<Tensor> {
        Ok(self.execute(entry, inputs, Extent::FirstOutput)?.remove(0))
    }

    fn overflowed(&self) -> bool {
        self.overflowed
    }

    fn host_bytes(&self) -> u64 {
        self.host_bytes
    }
}

#[cfg(test)]
mod tests;

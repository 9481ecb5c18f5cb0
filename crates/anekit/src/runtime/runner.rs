//! Loads a plan on an engine and runs its entries. Everything is compiled and bound at load.
//!
//! Ports that hold the same view of a value share a surface, so a result that the next program reads
//! as it was written never passes through the host.

use std::collections::{HashMap, HashSet};

use anekit_compiler::Plan;
use anekit_compiler::plan::{Binding, Entry, Step, View};
use anekit_cpu::{Cpu, Executable, States};
use anekit_mil::device::Engine;
use anekit_mil::{Context, Result, Tensor, ensure, invalid};

use super::assignment::Assignment;
use super::slot::Slot;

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
    /// The bytes that the host copies to and from surfaces in one call of an entry that has no cache.
    fn host_bytes(&self, entry: &str) -> u64;
}

pub struct Runner<E: Engine> {
    engine: E,
    entries: Vec<(Entry, Vec<Stage<E::Request>>)>,
    host: Vec<Executable>,
    slots: Vec<Slot<E::Surface>>,
    caches: HashMap<String, usize>,
    overflowed: bool,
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
    pub fn new(engine: E, cpu: &Cpu, plan: &Plan, progress: impl Fn(usize)) -> Result<Self> {
        let mut programs = Vec::new();
        for (index, source) in plan.programs.iter().enumerate() {
            progress(index);
            programs.push(
                engine.load(source).at(|| format!("program {} of {}", index + 1, plan.programs.len()))?,
            );
        }
        progress(programs.len());
        let assignment = Assignment::new(plan, &programs.iter().map(|(_, ports)| ports).collect::<Vec<_>>())?;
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
        let caches =
            slots.iter().enumerate().filter(|(_, slot)| matches!(slot.binding.view, View::Cache { .. }));
        let caches = caches.map(|(index, slot)| (slot.binding.value.name.clone(), index)).collect();
        Ok(Self { engine, entries, host, slots, caches, overflowed: false })
    }

    fn execute(&mut self, entry: &str, inputs: &[Tensor], extent: Extent) -> Result<Vec<Tensor>> {
        let Self { engine, entries, host, slots, caches, overflowed } = self;
        *overflowed = false;
        let (entry, stages) = entries
            .iter_mut()
            .find(|(known, _)| known.name == entry)
            .ok_or_else(|| invalid!("the plan has no entry `{entry}`"))?;
        let expected = entry.inputs.iter().map(|input| &input.ty.shape[..]);
        ensure!(
            expected.eq(inputs.iter().map(Tensor::shape)),
            "the inputs do not have the shapes that the plan was made for"
        );
        let mut values = Values {
            on_host: entry
                .inputs
                .iter()
                .map(|input| input.name.clone())
                .zip(inputs.iter().cloned())
                .collect(),
            on_engine: HashMap::new(),
        };
        let mut current = HashSet::new();
        let updates_state = |stage: &Stage<_>| matches!(stage, Stage::Engine { outputs, .. } if outputs.iter().any(|&slot| matches!(slots[slot].binding.view, View::CacheUpdate { .. })));
        let needed = if extent != Extent::State {
            stages.len()
        } else {
            stages.iter().rposition(updates_state).map_or(0, |last| last + 1)
        };
        for stage in &mut stages[..needed] {
            if extent == Extent::FirstOutput && values.has(&entry.outputs[0].name) {
                break;
            }
            match stage {
                Stage::Host(index) => {
                    let function = host[*index].function();
                    let arguments = function
                        .arguments()
                        .map(|input| values.get(&function[input].name, slots))
                        .collect::<Result<Vec<_>>>()?;
                    let names = function.body.outputs.iter().map(|&output| function[output].name.clone());
                    values.on_host.extend(names.zip(host[*index].run(&arguments, &mut States::default())?));
                }
                Stage::Engine { request, inputs, outputs } => {
                    for &slot in inputs.iter().filter(|&&slot| current.insert(slot)) {
                        let Binding { view, value, .. } = &slots[slot].binding;
                        match view {
                            View::Cache { positions } => values
                                .get(positions, slots)
                                .and_then(|positions| slots[slot].vacate(&positions))?,
                            _ => {
                                values.get(&value.name, slots).and_then(|value| slots[slot].write(&value))?
                            }
                        }
                    }
                    engine.evaluate(request)?;
                    current.extend(outputs.iter().copied());
                    for &slot in &*outputs {
                        let Binding { view, value, .. } = &slots[slot].binding;
                        if *view == View::Peak {
                            *overflowed |= slots[slot].read()?.to_f32().iter().any(|peak| !peak.is_finite());
                            continue;
                        }
                        let View::CacheUpdate { positions } = view else {
                            values.on_engine.entry(value.name.clone()).or_default().push(slot);
                            continue;
                        };
                        let (positions, cache) = (values.get(positions, slots)?, caches[&value.name]);
                        let columns = slots[slot].read_lanes(positions.count())?;
                        slots[cache].store(&positions, &columns)?;
                    }
                }
            }
        }
        let outputs = entry.outputs.iter().take(match extent {
            Extent::State => 0,
            Extent::FirstOutput => 1,
            Extent::Whole => usize::MAX,
        });
        outputs.map(|output| Ok(values.get(&output.name, slots)?.cast(output.ty.dtype))).collect()
    }
}

/// Where each value of one call is.
struct Values {
    on_host: HashMap<String, Tensor>,
    on_engine: HashMap<String, Vec<usize>>,
}

impl Values {
    fn has(&self, name: &str) -> bool {
        self.on_host.contains_key(name) || self.on_engine.contains_key(name)
    }

    /// A value on the host, read from the engine's surfaces the first time that it is needed.
    fn get<S: anekit_mil::device::Surface>(&mut self, name: &str, slots: &[Slot<S>]) -> Result<Tensor> {
        if let Some(mut tiles) = self.on_engine.remove(name) {
            tiles.sort_by_key(|&slot| match slots[slot].binding.view {
                View::Channels { first_channel, .. } => first_channel,
                _ => 0,
            });
            let parts = tiles.iter().map(|&slot| slots[slot].read()).collect::<Result<Vec<_>>>()?;
            self.on_host.insert(
                name.into(),
                Tensor::concat(&parts, 1).reshape(slots[tiles[0]].binding.value.ty.shape.clone()),
            );
        }
        self.on_host.get(name).cloned().ok_or_else(|| invalid!("the plan reads `{name}` before it is made"))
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

    fn host_bytes(&self, entry: &str) -> u64 {
        let Some((entry, stages)) = self.entries.iter().find(|(known, _)| known.name == entry) else {
            return 0;
        };
        let (mut consumed, mut produced): (HashSet<usize>, HashSet<usize>) = Default::default();
        let mut on_host: HashSet<_> = entry.outputs.iter().map(|output| &output.name).collect();
        for stage in stages {
            match stage {
                Stage::Host(index) => {
                    let function = self.host[*index].function();
                    on_host.extend(function.arguments().map(|input| &function[input].name));
                }
                Stage::Engine { inputs, outputs, .. } => {
                    consumed.extend(inputs);
                    produced.extend(outputs);
                }
            }
        }
        let binding = |slot: &usize| &self.slots[*slot].binding;
        let written = || consumed.difference(&produced).map(binding);
        on_host.extend(written().map(|binding| &binding.value.name));
        let read = produced
            .iter()
            .map(binding)
            .filter(|binding| binding.view == View::Peak || on_host.contains(&binding.value.name));
        written().chain(read).map(|binding| binding.port.ty.dtype.bytes(binding.port.ty.count()) as u64).sum()
    }
}

#[cfg(test)]
mod tests;

//! Loads a plan on an engine and runs its entries. Everything is compiled and bound at load.
//!
//! Ports that hold the same view of a value share a surface, so a result that the next program reads
//! as it was written never passes through the host.

use std::collections::{HashMap, HashSet};

use anekit_compiler::plan::{Binding, Entry, Step, View};
use anekit_compiler::{Plan, rules};
use anekit_cpu::{Cpu, Executable, States};
use anekit_mil::device::{Engine, Layout, Port};
use anekit_mil::{Context, Error, Result, Tensor, ensure, invalid};

use super::slot::Slot;

/// A loaded plan, whichever engine it is on.
pub trait Run: Send {
    /// Runs an entry on its inputs, in order.
    fn run(&mut self, entry: &str, inputs: &[Tensor]) -> Result<Vec<Tensor>>;
    /// Runs as much of an entry as changes the state.
    fn advance(&mut self, entry: &str, inputs: &[Tensor]) -> Result<()>;
}

pub struct Runner<E: Engine> {
    engine: E,
    entries: Vec<(Entry, Vec<Stage<E::Request>>)>,
    host: Vec<Executable>,
    slots: Vec<Slot<E::Surface>>,
    caches: HashMap<String, usize>,
}

/// A step, with its ports resolved to slots in the device's order.
enum Stage<R> {
    Host(usize),
    Engine { request: R, inputs: Vec<usize>, outputs: Vec<usize> },
}

/// The slots that a plan needs, before any is allocated.
#[derive(Default)]
struct Assignment {
    slots: Vec<(Binding, Layout)>,
    /// By entry (none for a cache, which all share), value, view and port shape.
    known: HashMap<(Option<usize>, String, View, Vec<usize>), usize>,
    /// The slots on one side of each dispatch.
    sides: Vec<Vec<usize>>,
}

impl Assignment {
    fn side(&mut self, entry: usize, ports: &[Port], bindings: &[Binding]) -> Result<()> {
        ensure!(
            ports.len() == bindings.len(),
            "the plan binds {} ports where the program has {}",
            bindings.len(),
            ports.len()
        );
        let mut side = Vec::new();
        for port in ports {
            let binding = bindings.iter().find(|binding| binding.port.name == port.name);
            let binding = binding
                .ok_or_else(|| invalid!("the plan does not bind the program's port `{}`", port.name))?;
            port.layout.check(&binding.port.ty).at(|| format!("port `{}`", port.name))?;
            let owner = Some(entry).filter(|_| !matches!(binding.view, View::Cache { .. }));
            let key =
                (owner, binding.value.name.clone(), binding.view.clone(), binding.port.ty.shape.clone());
            let slot = *self.known.entry(key).or_insert_with(|| {
                self.slots.push((binding.clone(), port.layout));
                self.slots.len() - 1
            });
            if self.slots[slot].1 != port.layout {
                return Err(Error::system(format!(
                    "two programs lay out `{}` differently, so they cannot share it",
                    binding.value.name
                )));
            }
            side.push(slot);
        }
        self.sides.push(side);
        Ok(())
    }

    /// Sizes that satisfy every report: one size for all inputs of a request, and one for all its outputs.
    fn sizes(&self) -> Vec<usize> {
        let mut sizes: Vec<_> =
            self.slots.iter().map(|(_, layout)| layout.bytes().max(rules::MIN_SURFACE_BYTES)).collect();
        while let Some(side) =
            self.sides.iter().find(|side| side.iter().any(|&slot| sizes[slot] != sizes[side[0]]))
        {
            let largest = side.iter().fold(0, |largest, &slot| sizes[slot].max(largest));
            side.iter().for_each(|&slot| sizes[slot] = largest);
        }
        sizes
    }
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
        let mut assignment = Assignment::default();
        for (index, entry) in plan.entries.iter().enumerate() {
            for step in &entry.steps {
                if let Step::Engine { program, inputs, outputs } = step {
                    assignment.side(index, &programs[*program].1.inputs, inputs)?;
                    assignment.side(index, &programs[*program].1.outputs, outputs)?;
                }
            }
        }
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
        Ok(Self { engine, entries, host, slots, caches })
    }

    fn execute(&mut self, entry: &str, inputs: &[Tensor], wants_outputs: bool) -> Result<Vec<Tensor>> {
        let Self { engine, entries, host, slots, caches } = self;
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
        let needed = if wants_outputs {
            stages.len()
        } else {
            stages.iter().rposition(updates_state).map_or(0, |last| last + 1)
        };
        for stage in &mut stages[..needed] {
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
        let outputs = entry.outputs.iter().filter(|_| wants_outputs);
        outputs.map(|output| Ok(values.get(&output.name, slots)?.cast(output.ty.dtype))).collect()
    }
}

/// Where each value of one call is.
struct Values {
    on_host: HashMap<String, Tensor>,
    on_engine: HashMap<String, Vec<usize>>,
}

impl Values {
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
        self.execute(entry, inputs, true)
    }

    fn advance(&mut self, entry: &str, inputs: &[Tensor]) -> Result<()> {
        self.execute(entry, inputs, false).map(drop)
    }
}

#[cfg(test)]
mod tests;

//! A plan's entries with their names resolved: values to indices, and ports to slots in the device's order.

use std::collections::HashMap;

use anekit_compiler::Plan;
use anekit_compiler::plan::{Binding, Entry, Step, View};
use anekit_mil::device::Layout;
use anekit_mil::{DType, Function, ValueId};

use super::Assignment;
use crate::Want;

pub struct Schedule {
    /// The name of each value. The entry's inputs are first.
    pub values: Vec<String>,
    pub input_shapes: Vec<Vec<usize>>,
    pub engine_mac_fraction: f64,
    /// What each of its slots is to be.
    pub places: Vec<Place>,
    stages: Vec<Stage>,
    outputs: Vec<(usize, DType)>,
    /// How many stages it takes to bring the caches up to date.
    stages_for_caches: usize,
    /// How many it takes to make the first output.
    stages_for_first_output: usize,
}

pub struct Place {
    pub binding: Binding,
    pub layout: Layout,
    /// The size of its surface.
    pub bytes: usize,
}

pub enum Stage {
    Host { function: usize, inputs: Vec<usize>, outputs: Vec<usize> },
    Engine(Dispatch),
}

pub struct Dispatch {
    /// Its place among the dispatches of all the entries.
    pub function: usize,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// For each gradient that it adds up, the slots of the earlier batches' sum and of the new one.
    pub sums: Vec<[usize; 2]>,
}

pub struct Port {
    pub slot: usize,
    /// The value that it holds. For a cache, or the new columns of one, the value that holds the positions.
    pub value: usize,
}

#[derive(Default)]
struct Numbering {
    indices: HashMap<String, usize>,
    names: Vec<String>,
    /// The assignment's slots that this entry uses.
    slots: Vec<usize>,
}

impl Numbering {
    fn index(&mut self, name: &str) -> usize {
        *self.indices.entry(name.into()).or_insert_with(|| {
            self.names.push(name.into());
            self.names.len() - 1
        })
    }

    fn values(&mut self, function: &Function, values: impl Iterator<Item = ValueId>) -> Vec<usize> {
        values.map(|value| self.index(&function[value].name)).collect()
    }

    fn ports(&mut self, side: &[usize], assignment: &Assignment) -> Vec<Port> {
        let mut ports = Vec::new();
        for &slot in side {
            let (Binding { value, view, .. }, _) = &assignment.slots[slot];
            let name = match view {
                View::Cache { positions } | View::CacheUpdate { positions } => positions,
                _ => &value.name,
            };
            let own = self.slots.iter().position(|&known| known == slot).unwrap_or_else(|| {
                self.slots.push(slot);
                self.slots.len() - 1
            });
            ports.push(Port { slot: own, value: self.index(name) });
        }
        ports
    }
}

impl Schedule {
    pub fn all(plan: &Plan, assignment: &Assignment) -> Vec<Self> {
        let mut dispatches = 0;
        plan.entries.iter().map(|entry| Self::new(plan, entry, assignment, &mut dispatches)).collect()
    }

    /// `dispatches` counts those of the entries so far.
    fn new(plan: &Plan, entry: &Entry, assignment: &Assignment, dispatches: &mut usize) -> Self {
        let mut numbering = Numbering::default();
        for (index, input) in entry.inputs.iter().enumerate() {
            numbering.indices.insert(input.name.clone(), index);
            numbering.names.push(input.name.clone());
        }
        let outputs: Vec<_> =
            entry.outputs.iter().map(|output| (numbering.index(&output.name), output.ty.dtype)).collect();
        let first_output = outputs.first().map(|&(value, _)| value);
        let mut stages = Vec::new();
        let mut stages_for_caches = 0;
        let mut stages_for_first_output = 0;
        for step in &entry.steps {
            let stage = match *step {
                Step::Host { function: index, .. } => {
                    let function = &plan.host_functions[index];
                    Stage::Host {
                        function: index,
                        inputs: numbering.values(function, function.arguments()),
                        outputs: numbering.values(function, function.body.outputs.iter().copied()),
                    }
                }
                Step::Engine { .. } => {
                    let request = *dispatches;
                    *dispatches += 1;
                    let inputs = numbering.ports(&assignment.sides[2 * request], assignment);
                    let outputs = numbering.ports(&assignment.sides[2 * request + 1], assignment);
                    let own = |slot| numbering.slots.iter().position(|&known| known == slot);
                    let own =
                        |slots: [usize; 2]| slots.map(|slot| own(slot).expect("it is one of the ports"));
                    let sums = assignment.sums(request).map(own).collect();
                    Stage::Engine(Dispatch { function: request, inputs, outputs, sums })
                }
            };
            if uses_caches(plan, step) {
                stages_for_caches = stages.len() + 1;
            }
            if stages_for_first_output == 0
                && first_output.is_some_and(|value| {
                    stage.makes(value, |slot| &assignment.slots[numbering.slots[slot]].0)
                })
            {
                stages_for_first_output = stages.len() + 1;
            }
            stages.push(stage);
        }
        let sizes = assignment.sizes();
        let place = |&slot: &usize| {
            let (binding, layout) = assignment.slots[slot].clone();
            Place { binding, layout, bytes: sizes[slot] }
        };
        Self {
            places: numbering.slots.iter().map(place).collect(),
            values: numbering.names,
            input_shapes: entry.inputs.iter().map(|input| input.ty.shape.clone()).collect(),
            engine_mac_fraction: entry.engine_mac_fraction(),
            stages,
            outputs,
            stages_for_caches,
            stages_for_first_output,
        }
    }

    pub fn dispatches(&self) -> impl Iterator<Item = &Dispatch> {
        self.stages.iter().filter_map(|stage| match stage {
            Stage::Engine(dispatch) => Some(dispatch),
            Stage::Host { .. } => None,
        })
    }

    /// `None` if the value is not among the entry's outputs.
    pub fn output_type(&self, value: usize) -> Option<DType> {
        self.outputs.iter().find(|&&(output, _)| output == value).map(|&(_, dtype)| dtype)
    }

    /// Whether the engine adds a value up over the batches of a step.
    pub fn is_sum(&self, value: usize) -> bool {
        let is_its = |&[_, new]: &[usize; 2]| self.places[new].binding.value.name == self.values[value];
        self.dispatches().any(|dispatch| dispatch.sums.iter().any(is_its))
    }

    /// How many products take their scale from a port.
    pub fn scaled_products(&self) -> usize {
        let measured = self.places.iter().filter(|place| place.binding.view == View::Magnitudes);
        measured.map(|place| place.layout.rows() / 2).sum()
    }

    /// The name and the layout of each cache that the engine reads.
    fn caches(&self) -> impl Iterator<Item = (&str, Layout)> {
        let caches = self.places.iter().filter(|place| place.binding.view.is_state());
        caches.map(|place| (place.binding.value.name.as_str(), place.layout))
    }

    /// Whether the two need one cache in different sizes.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.caches()
            .any(|(name, layout)| other.caches().any(|theirs| theirs.0 == name && theirs.1 != layout))
    }

    /// Which of its dispatch's outputs a slot is.
    pub fn output_position(&self, slot: usize) -> Option<usize> {
        self.dispatches().find_map(|dispatch| dispatch.outputs.iter().position(|port| port.slot == slot))
    }

    pub fn stages_for(&self, want: Want) -> &[Stage] {
        match want {
            Want::All | Want::LastRow | Want::Rows { .. } | Want::Batch { .. } => &self.stages,
            Want::FirstOutput => &self.stages[..self.stages_for_first_output],
            Want::Nothing => &self.stages[..self.stages_for_caches],
        }
    }

    /// The value and the type of each output that is wanted.
    pub fn outputs_for(&self, want: Want) -> &[(usize, DType)] {
        match want {
            Want::All | Want::LastRow | Want::Rows { .. } | Want::Batch { .. } => &self.outputs,
            Want::FirstOutput => &self.outputs[..self.outputs.len().min(1)],
            Want::Nothing => &[],
        }
    }
}

impl Stage {
    fn makes<'a>(&self, value: usize, binding_of: impl Fn(usize) -> &'a Binding) -> bool {
        match self {
            Self::Host { outputs, .. } => outputs.contains(&value),
            Self::Engine(dispatch) => dispatch.outputs.iter().any(|port| {
                let binding = binding_of(port.slot);
                port.value == value
                    && !binding.view.is_peak()
                    && !matches!(binding.view, View::CacheUpdate { .. })
            }),
        }
    }
}

fn uses_caches(plan: &Plan, step: &Step) -> bool {
    match step {
        Step::Host { function, .. } => plan.host_functions[*function].states().next().is_some(),
        Step::Engine { outputs, .. } => {
            outputs.iter().any(|binding| matches!(binding.view, View::CacheUpdate { .. } | View::State))
        }
    }
}

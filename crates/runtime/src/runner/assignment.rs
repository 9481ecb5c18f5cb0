//! Decides which ports share a surface, and how large each surface is.

use std::collections::{HashMap, HashSet};

use anekit_compiler::plan::{Binding, Step, View};
use anekit_compiler::training::{MOST_SUMMED_BATCHES, is_kept};
use anekit_compiler::{Plan, rules};
use anekit_mil::device::{Layout, Port, Ports};
use anekit_mil::{Context, Error, Result, ensure, invalid};

/// Equal sizes spread through shared surfaces. So a side that needs this many times the usual size, as a
/// wide head on a narrow model does, shares none with the others, and its few small values pass through the host.
const OUTSIZED: usize = 4;

/// What the host copies to and from surfaces.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostBytes {
    each_call: u64,
    /// The parameters of a training step, and the sums of their gradients.
    each_step: u64,
}

impl HostBytes {
    /// For a step of so many batches.
    pub fn of_step(self, batches: usize) -> u64 {
        self.each_call * batches as u64 + self.each_step * batches.div_ceil(MOST_SUMMED_BATCHES) as u64
    }
}

#[derive(Default)]
pub struct Assignment {
    pub slots: Vec<(Binding, Layout)>,
    /// The slots of the inputs and then of the outputs of each dispatch, in the device's order.
    pub sides: Vec<Vec<usize>>,
    known: HashMap<Key, usize>,
}

/// Ports with equal keys share a slot.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    /// The entry, and whether the side is outsized. All entries share a cache.
    scope: Option<(usize, bool)>,
    value: String,
    view: View,
    shape: Vec<usize>,
}

impl Assignment {
    /// `ports` has those of each dispatch of each entry.
    pub fn new(plan: &Plan, ports: &[Ports]) -> Result<Self> {
        let mut sides = Vec::new();
        for (index, entry) in plan.entries.iter().enumerate() {
            for step in &entry.steps {
                if let Step::Engine { inputs, outputs, .. } = step {
                    let ports = &ports[sides.len() / 2];
                    sides.extend([(index, &ports.inputs, inputs), (index, &ports.outputs, outputs)]);
                }
            }
        }
        let need = |ports: &[Port]| {
            ports.iter().fold(rules::MIN_SURFACE_BYTES, |need, port| need.max(port.layout.bytes()))
        };
        let mut needs: Vec<_> = sides.iter().map(|(_, ports, _)| need(ports)).collect();
        needs.sort_unstable();
        let mut assignment = Self::default();
        for (entry, ports, bindings) in sides {
            assignment.add_side((entry, need(ports) > OUTSIZED * needs[needs.len() / 2]), ports, bindings)?;
        }
        Ok(assignment)
    }

    fn add_side(&mut self, scope: (usize, bool), ports: &[Port], bindings: &[Binding]) -> Result<()> {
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
            let key = Key {
                scope: if binding.view.is_state() { None } else { Some(scope) },
                value: binding.value.name.clone(),
                view: binding.view.clone(),
                shape: binding.port.ty.shape.clone(),
            };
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

    /// For each gradient that a dispatch adds up, the slots of the earlier batches' sum and of the new one.
    pub fn sums(&self, dispatch: usize) -> impl Iterator<Item = [usize; 2]> {
        let [inputs, outputs] = [0, 1].map(|side| &self.sides[2 * dispatch + side]);
        inputs.iter().filter_map(|&earlier| {
            let View::Sum { output } = &self.slots[earlier].0.view else { return None };
            let new = outputs.iter().find(|&&slot| self.slots[slot].0.port.name == *output)?;
            Some([earlier, *new])
        })
    }

    fn all_sums(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.sides.len() / 2).flat_map(|dispatch| self.sums(dispatch))
    }

    /// What the host copies for the first entry, if that has no cache.
    pub fn host_bytes(&self, plan: &Plan) -> HostBytes {
        let Some(entry) = plan.entries.first() else { return HostBytes::default() };
        let mut consumed: HashSet<usize> = HashSet::new();
        let mut produced: HashSet<usize> = HashSet::new();
        let mut on_host: HashSet<_> = entry.outputs.iter().map(|output| &output.name).collect();
        let mut sides = self.sides.iter();
        for step in &entry.steps {
            match step {
                Step::Host { function, .. } => {
                    let function = &plan.host_functions[*function];
                    on_host.extend(function.arguments().map(|input| &function[input].name));
                }
                Step::Engine { .. } => {
                    consumed.extend(sides.next().into_iter().flatten());
                    produced.extend(sides.next().into_iter().flatten());
                }
            }
        }
        let (earlier_sums, new_sums): (HashSet<_>, HashSet<_>) = self.all_sums().map(Into::into).unzip();
        let binding = |slot: usize| &self.slots[slot].0;
        let written = &(&consumed - &produced) - &earlier_sums;
        on_host.extend(written.iter().map(|&slot| &binding(slot).value.name));
        let is_read =
            |&slot: &usize| binding(slot).view.is_peak() || on_host.contains(&binding(slot).value.name);
        let mut bytes = HostBytes::default();
        for slot in written.iter().copied().chain(produced.into_iter().filter(is_read)) {
            let Binding { port, value, .. } = binding(slot);
            let is_per_step = is_kept(&value.name) || new_sums.contains(&slot);
            let total = if is_per_step { &mut bytes.each_step } else { &mut bytes.each_call };
            *total += port.ty.dtype.bytes(port.ty.count()) as u64;
        }
        bytes
    }

    /// Sizes that satisfy every report: one size for all inputs of a request, and one for all its outputs.
    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes: Vec<_> =
            self.slots.iter().map(|(_, layout)| layout.bytes().max(rules::MIN_SURFACE_BYTES)).collect();
        let caches = self.slots_of_caches();
        let sums: Vec<_> = self.all_sums().map(Vec::from).collect();
        let groups: Vec<_> = self.sides.iter().chain(caches.values()).chain(&sums).collect();
        while let Some(group) =
            groups.iter().find(|group| group.iter().any(|&slot| sizes[slot] != sizes[group[0]]))
        {
            let largest = group.iter().fold(0, |largest, &slot| sizes[slot].max(largest));
            for &slot in *group {
                sizes[slot] = largest;
            }
        }
        sizes
    }

    /// A cache of one size has a slot for each set of positions that it is read with, and one surface for them all.
    fn slots_of_caches(&self) -> HashMap<(&str, &[usize]), Vec<usize>> {
        let mut caches: HashMap<_, Vec<_>> = HashMap::new();
        for (slot, (binding, _)) in self.slots.iter().enumerate() {
            if binding.view.is_state() {
                caches
                    .entry((binding.value.name.as_str(), &binding.port.ty.shape[..]))
                    .or_default()
                    .push(slot);
            }
        }
        caches
    }
}

//! Checks that a plan read from a file holds together, so that running it cannot go out of bounds.

use std::collections::HashMap;

use anekit_mil::{DType, Result, TensorType, ensure, shape};

use crate::plan::{Binding, Entry, Named, Plan, Step, View};

impl Plan {
    pub fn validate(&self) -> Result<()> {
        self.entries.iter().try_for_each(|entry| self.validate_entry(entry))
    }

    fn validate_entry(&self, entry: &Entry) -> Result<()> {
        let mut values =
            Values(entry.inputs.iter().map(|input| (input.name.clone(), input.ty.clone())).collect());
        for step in &entry.steps {
            match step {
                Step::Host { function, .. } => {
                    let Some(function) = self.host_functions.get(*function) else {
                        anekit_mil::bail!("a host step is missing")
                    };
                    function.arguments().try_for_each(|input| values.require(&Named::of(function, input)))?;
                    values.0.extend(
                        function
                            .body
                            .outputs
                            .iter()
                            .map(|&output| (function[output].name.clone(), function.ty(output).clone())),
                    );
                }
                Step::Engine { program, function, inputs, outputs, .. } => {
                    ensure!(*program < self.programs.len(), "a program is missing");
                    if let Some(name) = function {
                        let is_declared = self.programs[*program].text.contains(&format!("func {name}<"));
                        ensure!(is_declared, "program {program} has no function `{name}`");
                    }
                    for binding in inputs.iter().chain(outputs) {
                        let counts = [&binding.port, &binding.value]
                            .map(|named| shape::checked_count(&named.ty.shape).unwrap_or(0));
                        ensure!(!counts.contains(&0), "port `{}` has an impossible shape", binding.port.name);
                    }
                    for binding in inputs {
                        ensure!(
                            values.can_fill(binding, outputs),
                            "input port `{}` does not fit its value",
                            binding.port.name
                        );
                    }
                    for binding in outputs {
                        ensure!(
                            values.can_drain(binding, inputs, outputs),
                            "output port `{}` does not fit its value",
                            binding.port.name
                        );
                    }
                    let made = outputs.iter().filter(|binding| !binding.view.is_peak());
                    values
                        .0
                        .extend(made.map(|binding| (binding.value.name.clone(), binding.value.ty.clone())));
                }
            }
        }
        entry.outputs.iter().try_for_each(|output| values.require(output))
    }
}

fn holds_state(port: &Named, state: &Named) -> bool {
    port.ty.dtype == DType::Fp16 && port.ty.shape == [1, state.ty.width(), 1, state.ty.rows()]
}

/// The values made so far.
struct Values(HashMap<String, TensorType>);

impl Values {
    fn require(&self, value: &Named) -> Result<()> {
        ensure!(self.0.get(&value.name) == Some(&value.ty), "no step makes `{}` as {}", value.name, value.ty);
        Ok(())
    }

    /// How many positions a value holds, if that is what it holds.
    fn positions(&self, name: &str) -> Option<usize> {
        self.0
            .get(name)
            .filter(|ty| ty.dtype.is_integer())
            .and_then(|ty| shape::checked_count(&ty.shape).ok())
            .filter(|&count| count > 0)
    }

    fn can_fill(&self, Binding { port, value, view }: &Binding, outputs: &[Binding]) -> bool {
        let is_made = self.require(value).is_ok();
        let is_half = port.ty.dtype == DType::Fp16;
        match view {
            View::Plain | View::Saturated => is_made && port.ty.count() == value.ty.count(),
            View::Channels { rows, first_channel } => {
                is_made
                    && (1..=port.ty.width()).contains(rows)
                    && value.ty.count().is_multiple_of(*rows)
                    && first_channel.saturating_add(port.ty.rows()) <= value.ty.count() / rows
            }
            View::Placement | View::Mask { .. } => is_half && self.positions(&value.name).is_some(),
            View::Visible => is_half && is_made && value.ty.dtype == DType::Int32,
            View::Cache { positions } => is_half && self.positions(positions).is_some(),
            View::State => holds_state(port, value),
            View::Scales => {
                let is_measured = |output: &Binding| {
                    output.view == View::Magnitudes && output.port.ty.rows() <= port.ty.rows()
                };
                is_half && outputs.iter().any(is_measured)
            }
            View::Sum { output } => {
                outputs.iter().any(|own| own.port.name == *output && own.port.ty == port.ty)
            }
            View::CacheUpdate { .. } | View::Peak | View::Peaks { .. } | View::Magnitudes => false,
        }
    }

    fn can_drain(
        &self,
        Binding { port, value, view }: &Binding,
        inputs: &[Binding],
        outputs: &[Binding],
    ) -> bool {
        let tiles = || outputs.iter().filter(|other| other.value.name == value.name && !other.view.is_peak());
        let is_new = !self.0.contains_key(&value.name) && tiles().all(|tile| tile.value.ty == value.ty);
        match view {
            View::Plain => is_new && tiles().count() == 1 && port.ty.count() == value.ty.count(),
            View::Channels { rows, .. } => {
                let is_alike = |tile: &Binding| {
                    matches!(tile.view, View::Channels { rows: other, .. } if other == *rows)
                        && tile.port.ty.dtype == port.ty.dtype
                };
                let channels: usize = tiles().map(|tile| tile.port.ty.rows()).sum();
                is_new
                    && *rows <= port.ty.width()
                    && tiles().all(is_alike)
                    && rows * channels == value.ty.count()
            }
            View::CacheUpdate { positions } => {
                let is_its_cache = |input: &Binding| {
                    input.value.name == value.name
                        && matches!(input.view, View::Cache { .. })
                        && input.port.ty.rows() == port.ty.rows()
                };
                port.ty.dtype == DType::Fp16
                    && inputs.iter().any(is_its_cache)
                    && self.positions(positions).is_some_and(|rows| rows <= port.ty.width())
            }
            View::State => holds_state(port, value),
            View::Peak | View::Magnitudes => port.ty.dtype == DType::Fp16,
            View::Peaks { values } => port.ty.dtype == DType::Fp16 && port.ty.count() >= values.len(),
            _ => false,
        }
    }
}

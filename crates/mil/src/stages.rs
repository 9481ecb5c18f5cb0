//! A graph as several that run one after another, each with shapes of its own.

use std::sync::Arc;

use crate::Result;
use crate::module::Definition;

/// Values are numbered: first the graph's inputs, and then the outputs of each step in turn.
#[derive(Clone)]
pub struct Stages {
    /// Several steps may call one.
    pub stages: Vec<Stage>,
    pub steps: Vec<Step>,
    pub outputs: Vec<usize>,
}

#[derive(Clone)]
pub struct Stage {
    pub definition: Arc<dyn Definition>,
    /// It is worked out anew for each call's data, so there is nothing in it to compile.
    pub is_for_host: bool,
}

#[derive(Clone)]
pub struct Step {
    pub stage: usize,
    pub inputs: Vec<usize>,
    /// How many outputs it has.
    pub outputs: usize,
}

impl Stages {
    /// Passes values from step to step. `call` gets a step's index and its inputs, and gives its outputs.
    pub fn walk<T: Clone>(
        &self,
        inputs: &[T],
        mut call: impl FnMut(usize, Vec<T>) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut values = inputs.to_vec();
        let pick =
            |values: &[T], numbers: &[usize]| numbers.iter().map(|&number| values[number].clone()).collect();
        for (index, step) in self.steps.iter().enumerate() {
            let outputs = call(index, pick(&values, &step.inputs))?;
            values.extend(outputs);
        }
        Ok(pick(&values, &self.outputs))
    }
}

//! A graph as several that run one after another, each with shapes of its own.

use std::sync::Arc;

use crate::module::Definition;
use crate::{Result, Tensor};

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
}

impl Stages {
    /// Passes values from step to step. `call` gets a step and its inputs, and gives its outputs.
    pub fn walk(
        &self,
        inputs: &[Tensor],
        mut call: impl FnMut(&Step, Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let mut values = inputs.to_vec();
        let pick = |values: &[Tensor], numbers: &[usize]| {
            numbers.iter().map(|&number| values[number].clone()).collect()
        };
        for step in &self.steps {
            let outputs = call(step, pick(&values, &step.inputs))?;
            values.extend(outputs);
        }
        Ok(pick(&values, &self.outputs))
    }
}

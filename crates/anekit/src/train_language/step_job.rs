//! What one step of a run asks of the engine, without a device or data.

use anekit_compiler::{autodiff, passes};
use anekit_mil::{Function, Result};

use super::TrainingRun;
use crate::Options;
use crate::job::{Job, Purpose};

pub struct StepJob {
    pub model: String,
    /// The forward and backward pass of one batch.
    pub job: Job,
    pub batches: usize,
    pub tokens: usize,
    pub parameters: usize,
}

pub fn step_job(run: &TrainingRun, options: &Options) -> Result<StepJob> {
    run.clone().dry_run(true).validate(options)?;
    crate::train::check_options(options)?;
    let (mut start, position) = super::begin(run, options)?;
    let recipe = position.recipe;
    let (function, parameters) = start.model.objective(recipe.batch, recipe.sequence)?;
    let inputs: Vec<_> = parameters.iter().map(|(_, input, _)| input.as_str()).collect();
    let both = autodiff::differentiate(&passes::fix_shapes(&function, &[])?, &inputs)?;
    Ok(StepJob {
        model: run.model.display().to_string(),
        job: Job::Lowered {
            entries: vec![Function { name: "train".into(), ..both }],
            purpose: Purpose::Training,
        },
        batches: recipe.accumulate,
        tokens: recipe.step_tokens(),
        parameters: parameters.iter().map(|(.., tensor)| tensor.count()).sum(),
    })
}

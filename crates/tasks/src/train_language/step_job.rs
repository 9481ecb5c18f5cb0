//! What one step of a run asks of the engine, without a device or data.

use anekit_compiler::{autodiff, passes};
use anekit_mil::module::Purpose;
use anekit_mil::{Function, Result};
use anekit_runtime::Job;

use super::TrainingRun;
use super::model::Start;
use super::settings::Recipe;
use crate::Options;
use crate::train::ENTRY;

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
    let (mut start, position) = super::begin(run, options)?;
    let recipe = position.recipe;
    let job = training_job(&mut start, &recipe)?;
    Ok(StepJob {
        model: run.model.display().to_string(),
        job,
        batches: recipe.accumulate,
        tokens: recipe.step_tokens(),
        parameters: start.model.parameter_count(),
    })
}

/// The forward and backward pass of one batch. It takes the parameters as inputs, so none is made.
pub(super) fn training_job(start: &mut Start, recipe: &Recipe) -> Result<Job> {
    let function = start.loss(recipe)?;
    let inputs = start.model.parameter_inputs();
    let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
    let both = autodiff::differentiate(&passes::fix_shapes_of_any_size(&function, &[])?, &inputs)?;
    Ok(Job::new(vec![Function { name: ENTRY.into(), ..both }], Purpose::Training))
}

#[cfg(test)]
mod tests {
    use anekit_compiler::{Chip, witness};
    use anekit_mil::text;

    use super::*;
    use crate::Loss;

    #[test]
    fn every_form_of_a_training_step_has_a_witness() -> Result<()> {
        let options = Options::new().placement(anekit_runtime::Placement::Engine);
        for family in ["gpt2", "llama", "mistral", "qwen2", "qwen3"] {
            let model = format!("{}/../../tests/fixtures/models/{family}", env!("CARGO_MANIFEST_DIR"));
            let whole = TrainingRun::new(model).sequence(24).batch(2);
            let answers = whole.clone().loss(Loss::Answers);
            let last_layer = answers.clone().lora(4).lora_layers([1]);
            for run in [whole.clone().lora(4), whole, answers, last_layer] {
                let job = step_job(&run, &options)?.job;
                for chip in (1..=Chip::LATEST_GENERATION).map(Chip::base) {
                    let plan = job.plan(chip, &options.settings)?;
                    assert_eq!(plan.entries[0].engine_mac_fraction(), 1.0);
                    assert!(plan.entries[0].host_ops().all(|op| !op.reason.contains("witness")), "{family}");
                    for program in &plan.programs {
                        let doubts = witness::doubts(&text::parse(&program.text)?.functions[0], chip);
                        let reasons: Vec<_> = doubts.into_iter().map(|doubt| doubt.reason).collect();
                        assert!(reasons.is_empty(), "{family} on {chip}: {reasons:?}");
                    }
                }
            }
        }
        Ok(())
    }
}

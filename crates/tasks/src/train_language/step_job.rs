//! What one step of a run asks of the engine, without a device or data.

use anekit_compiler::passes;
use anekit_compiler::training::BothPasses;
use anekit_mil::module::Purpose;
use anekit_mil::{Function, Result};
use anekit_runtime::Job;

use super::TrainingRun;
use super::model::Start;
use super::settings::Recipe;
use crate::Options;
use crate::train::{ENTRY, arrangement};

pub struct StepJob {
    pub model: String,
    /// The forward and backward pass of one batch.
    pub job: Job,
    pub batches: usize,
    pub tokens: usize,
    pub parameters: usize,
    /// See [`BothPasses::whole_elements`].
    pub whole_elements: usize,
}

pub fn step_job(run: &TrainingRun, options: &Options) -> Result<StepJob> {
    run.clone().dry_run(true).validate(options)?;
    let (mut start, position) = super::begin(run, options)?;
    let recipe = position.recipe;
    let both = both_passes(&mut start, &recipe)?;
    Ok(StepJob {
        model: run.model.display().to_string(),
        whole_elements: both.whole_elements(),
        job: job_of(both),
        batches: recipe.accumulate,
        tokens: recipe.step_tokens(),
        parameters: start.model.parameter_count(),
    })
}

/// The forward and backward pass of one batch on an engine. It takes the parameters as inputs, so none is made.
pub(super) fn both_passes(start: &mut Start, recipe: &Recipe) -> Result<BothPasses> {
    let function = start.loss(recipe)?;
    let inputs = start.model.parameter_inputs();
    let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
    let forward = passes::fix_shapes_of_any_size(&function, &[])?;
    BothPasses::new(&forward, &inputs, 0, arrangement(true, recipe.accumulate))
}

pub(super) fn job_of(both: BothPasses) -> Job {
    Job::new(vec![Function { name: ENTRY.into(), ..both.function }], Purpose::Training)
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

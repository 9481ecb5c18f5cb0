//! Predicts a model's time and energy on a chip, on any machine.

mod costing;
mod results;
mod sections;
mod text;

use std::path::Path;

use anekit_compiler::{Chip, Plan, estimate as physics, rules};
use anekit_mil::{self as mil, ensure};
use anekit_runtime::choice;
use anekit_tasks::TrainingRun;
use anekit_tasks::internal::{BUCKETS, ReadOptions, Source, program_of, step_job};
use costing::{Copies, Costing};
pub(crate) use results::as_text;
pub use results::{Bound, Breakdown, Estimate, LayerEstimate, StepEstimate};
pub(crate) use sections::add_estimate;

use crate::names::SAMPLES;
use crate::{Graph, Options, Result};

choice! {
    /// The interface through which a program is called, which decides the cost of a dispatch.
    Route, "route" {
        /// `_ANEInMemoryModel`, which anekit uses.
        #[default]
        InMemory = "in-memory",
        /// The `e5rt_*` functions, through which many published times were taken.
        E5rt = "e5rt",
    }
}

/// What an [`Estimate`] is to count.
#[derive(Clone, Copy, Debug, Default)]
pub struct EstimateOptions {
    route: Route,
    host_copy: bool,
}

impl EstimateOptions {
    /// The in-memory route, with inputs and outputs already in the engine's surfaces.
    pub fn new() -> Self {
        Self::default()
    }

    /// The interface through which programs are called.
    pub fn route(self, route: Route) -> Self {
        Self { route, ..self }
    }

    /// Also counts copying a graph's inputs into surfaces, and its outputs out of them.
    pub fn host_copy(self, host_copy: bool) -> Self {
        Self { host_copy, ..self }
    }

    fn costing(self, chip: Chip, copies: Copies) -> Costing {
        let copies =
            Copies { inputs: copies.inputs || self.host_copy, outputs: copies.outputs || self.host_copy };
        Costing::new(chip, self.route, copies)
    }
}

/// Predicts one call of a model: for a language model one new token, with [`Estimate::prefill`] beside it.
pub fn estimate(model: impl AsRef<Path>, options: &Options, settings: &EstimateOptions) -> Result<Estimate> {
    let source = Source::open_for_analysis(model.as_ref(), options)?;
    Ok(of_source(&model.as_ref().display().to_string(), source, options, *settings)?)
}

/// Predicts one call of a graph built in Rust.
///
/// ```
/// use anekit::{Bound, DType, EstimateOptions, Graph, Options, Tensor, estimate_graph};
///
/// let mut graph = Graph::new();
/// let x = graph.input("x", DType::Fp16, &[1, 3072])?;
/// let weight = graph.constant(&Tensor::from_f32(&[3072, 3072], vec![0.5; 3072 * 3072])?);
/// let y = graph.linear(x, weight, None)?;
/// graph.output("y", y)?;
///
/// let estimate = estimate_graph(&graph, &Options::new().chip("m4".parse()?), &EstimateOptions::new())?;
/// assert_eq!(estimate.bound, Bound::WeightStream);
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn estimate_graph(graph: &Graph, options: &Options, settings: &EstimateOptions) -> Result<Estimate> {
    let source = Source::of_program(program_of(graph), options)?;
    Ok(of_source("graph", source, options, *settings)?)
}

/// Predicts one step of a training run, with the optimiser's update. The run needs no data and no folder.
pub fn estimate_training(
    run: &TrainingRun,
    options: &Options,
    settings: &EstimateOptions,
) -> Result<Estimate> {
    let step = step_job(run, options)?;
    let plan = step.job.plan(options.settings().chosen_chip(), options.settings())?;
    let mut costing = settings.costing(plan.chip, Copies { inputs: true, outputs: true });
    costing.entry(&plan, &plan.entries[0])?;
    costing.repeat(step.batches);
    costing.optimizer(step.parameters, step.batches);
    Ok(Estimate { tokens: Some(step.tokens), ..costing.finish(&step.model, &plan.entries[0].name) })
}

fn of_source(
    name: &str,
    mut source: Source,
    options: &Options,
    settings: EstimateOptions,
) -> mil::Result<Estimate> {
    let chip = options.settings().chosen_chip();
    options.settings().note_unknown_chip(chip);
    let job = source.job(options)?;
    let Some(program) = &job.as_written else {
        let estimate = of_plan(name, &job.plan(chip, options.settings())?, settings)?;
        let is_blind = job.samples.is_empty() && job.stored.is_none() && job.is_guarded(options.settings());
        let caveat = format_args!(
            "this plan allows for any input; with {SAMPLES} it is the leaner one that a run makes"
        );
        return Ok(Estimate { caveat: is_blind.then(|| options.settings().spelt(caveat)), ..estimate });
    };
    if let Err(refusal) = rules::enforce(&program.functions[0], chip) {
        options
            .settings()
            .note(format_args!("an {chip} would refuse this program as it is written: {refusal}"));
    }
    Ok(Estimate::as_is(name, &job.functions[0], chip, settings))
}

fn of_plan(name: &str, plan: &Plan, settings: EstimateOptions) -> mil::Result<Estimate> {
    let of_entry = |entry, copies| {
        let mut costing = settings.costing(plan.chip, copies);
        costing.entry(plan, entry).map(|()| costing.finish(name, &entry.name))
    };
    // The host must read the logits to choose a token.
    let [prefill, decode] = BUCKETS.map(|bucket| {
        let entry = plan.entries.iter().find(|entry| entry.name == bucket.name)?;
        let estimate = of_entry(entry, Copies { inputs: false, outputs: true });
        Some(estimate.map(|estimate| Estimate { tokens: Some(bucket.rows), ..estimate }))
    });
    if let Some(decode) = decode {
        return Ok(Estimate { prefill: prefill.transpose()?.map(Box::new), ..decode? });
    }
    ensure!(!plan.entries.is_empty(), "the plan has no entries; compile the model again");
    of_entry(&plan.entries[0], Copies::default())
}

impl Estimate {
    pub(crate) fn as_is(
        model: &str,
        function: &mil::Function,
        chip: Chip,
        settings: EstimateOptions,
    ) -> Self {
        let mut costing = settings.costing(chip, Copies::default());
        costing.as_is(function);
        costing.finish(model, "main")
    }

    /// The estimate of a plan that is at hand, for its report.
    pub(crate) fn of_plan(model: &str, plan: &Plan) -> mil::Result<Self> {
        of_plan(model, plan, EstimateOptions::new())
    }
}

impl Route {
    fn inner(self) -> physics::Route {
        match self {
            Self::InMemory => physics::Route::InMemory,
            Self::E5rt => physics::Route::E5rt,
        }
    }
}

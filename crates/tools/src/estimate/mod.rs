//! Predicts a model's time and energy on a chip, on any machine.

mod costing;
mod results;
mod sections;
mod text;

use std::path::Path;

use anekit_compiler::calibration::{Calibration, Tuning};
use anekit_compiler::{Chip, Plan, estimate as physics, rules};
use anekit_mil::{self as mil, bail, ensure};
use anekit_models::speech::ENCODE;
use anekit_runtime::{Job, choice};
use anekit_tasks::TrainingRun;
use anekit_tasks::internal::{Ladder, ReadOptions, Source, program_of, step_job};
use costing::{Copies, Costing};
pub(crate) use results::as_text;
pub use results::{Bound, Breakdown, Estimate, LayerEstimate, StepEstimate};
pub(crate) use sections::add_estimate;

use crate::names::{CONTEXT, POSITION, SAMPLES};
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
    position: Option<usize>,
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

    /// For a language model, how many tokens come before those that are costed. By default none do.
    pub fn position(self, tokens: usize) -> Self {
        Self { position: Some(tokens), ..self }
    }

    fn costing(self, chip: Chip, copies: Copies) -> Costing {
        let copies = Copies {
            inputs: copies.inputs || self.host_copy,
            outputs: copies.outputs || self.host_copy,
            ..copies
        };
        Costing::new(chip, self.route, copies)
    }
}

/// Predicts one call of a model: for a language model one pass of decoding, with [`Estimate::prefill`] beside it.
/// For a speech model it is the encoding of a window, with [`Estimate::decode`] too.
///
/// The `config.json` of either is enough.
pub fn estimate(model: impl AsRef<Path>, options: &Options, settings: &EstimateOptions) -> Result<Estimate> {
    let source = Source::open_for_costing(model.as_ref(), options)?;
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
    settings.refuse_position()?;
    let step = step_job(run, options)?;
    let plan = step.job.plan(options.settings().chosen_chip(), options.settings())?;
    let mut costing =
        settings.costing(plan.chip, Copies { inputs: true, outputs: true, batches: Some(step.batches) });
    costing.entry(&plan, &plan.entries[0])?;
    costing.repeat(step.batches);
    costing.optimizer(&step, &plan.entries[0]);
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
    if let Source::Language(_) = source {
        return of_language_model(name, source, options, settings);
    }
    settings.refuse_position()?;
    let mut job = source.job(options)?;
    if let Source::Speech(model) = &source {
        let caveat = assume_sizes(&mut job, model.is_outline, options);
        return Ok(Estimate { caveat, ..of_plan(name, &job.plan(chip, options.settings())?, settings)? });
    }
    let Some(program) = &job.as_written else {
        let estimate = of_plan(name, &job.plan(chip, options.settings())?, settings)?;
        let is_blind = job.samples.is_empty() && job.stored.is_none() && job.is_guarded(options.settings());
        let caveat = format_args!(
            "this plan allows for any input; with {SAMPLES} it is the leaner one that a run makes"
        );
        let caveats: Vec<_> = estimate
            .caveat
            .clone()
            .into_iter()
            .chain(is_blind.then(|| options.settings().spelt(caveat)))
            .collect();
        return Ok(Estimate { caveat: (!caveats.is_empty()).then(|| caveats.join("\n")), ..estimate });
    };
    if let Err(refusal) = rules::enforce(&program.functions[0], chip) {
        options
            .settings()
            .note(format_args!("an {chip} would refuse this program as it is written: {refusal}"));
    }
    Ok(Estimate::as_is(name, &job.functions[0], chip, settings))
}

fn of_language_model(
    name: &str,
    mut source: Source,
    options: &Options,
    settings: EstimateOptions,
) -> mil::Result<Estimate> {
    let Source::Language(model) = &source else { unreachable!("the caller has looked") };
    let (ladder, context, is_outline) = (model.ladder(true)?, model.limits.context, model.is_outline);
    let position = settings.position.unwrap_or(0);
    ensure!(
        position < context,
        "{POSITION} is {position}, but the context holds {context} tokens; raise {CONTEXT}"
    );
    let mut job = source.job(options)?;
    let assumption = assume_sizes(&mut job, is_outline, options);
    let plan = job.plan(options.settings().chosen_chip(), options.settings())?;

    let decode_rung = ladder.rung_at(position, ladder.decode_rows);
    let holds_chunk = |&rung: &usize| ladder.rung_at(position, ladder.rungs[rung].prefill_rows) <= rung;
    let prefill_rung = (0..ladder.rungs.len()).find(holds_chunk).unwrap_or(decode_rung);
    let entries = [Ladder::entries(prefill_rung)[0], Ladder::entries(decode_rung)[1]];
    let mut estimate = of_generation(name, &plan, entries, settings)?;
    (estimate.position, estimate.slots) = (Some(position), Some(ladder.rungs[decode_rung].size()));
    if let Some(prefill) = &mut estimate.prefill {
        (prefill.position, prefill.slots) = (Some(position), Some(ladder.rungs[prefill_rung].size()));
    }
    let mut caveats = Vec::new();
    if decode_rung + 1 < ladder.rungs.len() {
        caveats
            .push(options.settings().spelt(format_args!("later tokens cost more; {POSITION} says how much")));
    }
    caveats.extend(assumption);
    Ok(Estimate { caveat: (!caveats.is_empty()).then(|| caveats.join("\n")), ..estimate })
}

/// A run would take the sizes of the values from a built-in sample, which an outline cannot read. Gives the caveat.
fn assume_sizes(job: &mut Job, is_outline: bool, options: &Options) -> Option<String> {
    if !is_outline || !job.is_guarded(options.settings()) {
        return None;
    }
    let mut calibration = Calibration::assumed(&job.functions[0]);
    if let Some(encoder) = job.functions.iter().find(|function| function.name == ENCODE) {
        calibration.widen(&Calibration::assumed(encoder));
    }
    job.tuning = Some(Tuning { calibration, ..Tuning::default() });
    let caveat =
        format_args!("this takes the model's values to be of ordinary sizes; {SAMPLES} measures them");
    Some(options.settings().spelt(caveat))
}

/// A pass of decoding and a chunk of a prompt, by their places among the plan's entries.
fn of_generation(
    name: &str,
    plan: &Plan,
    [prefill, decode]: [usize; 2],
    settings: EstimateOptions,
) -> mil::Result<Estimate> {
    let of_entry = |entry: usize, role| -> mil::Result<Estimate> {
        let entry = plan
            .entries
            .get(entry)
            .ok_or_else(|| mil::invalid!("the plan lacks an entry; compile it again"))?;
        // The host must read the logits to choose a token.
        let mut costing = settings.costing(plan.chip, Copies { outputs: true, ..Copies::default() });
        costing.entry(plan, entry)?;
        let rows = entry.inputs.first().map(|tokens| tokens.ty.count());
        Ok(Estimate { tokens: rows, rows, ..costing.finish(name, role) })
    };
    let prefill = Some(of_entry(prefill, "prefill")?.into());
    // Without drafts or other conversations, a pass yields one token.
    Ok(Estimate { tokens: Some(1), prefill, ..of_entry(decode, "decode")? })
}

fn of_plan(name: &str, plan: &Plan, settings: EstimateOptions) -> mil::Result<Estimate> {
    let Some((call, stages)) = plan.calls().next() else {
        bail!("the plan has no entries; compile the model again")
    };
    if plan.entries.len() > 1 && call != "main" {
        let mut decode = of_generation(name, plan, Ladder::entries(0), settings)?;
        let Some(encoder) = plan.entries.iter().find(|entry| entry.name == ENCODE) else { return Ok(decode) };
        // The host makes the features, and never reads the encoder's result.
        let mut costing = settings.costing(plan.chip, Copies { inputs: true, ..Copies::default() });
        costing.entry(plan, encoder)?;
        let prefill = decode.prefill.take();
        return Ok(Estimate { prefill, decode: Some(decode.into()), ..costing.finish(name, ENCODE) });
    }
    let mut costing = settings.costing(plan.chip, Copies::default());
    stages.iter().try_for_each(|stage| costing.entry(plan, stage))?;
    let caveat = plan.calls().nth(1).map(|_| "this is for the first of the model's sets of shapes".into());
    Ok(Estimate { caveat, ..costing.finish(name, call) })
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

impl EstimateOptions {
    fn refuse_position(self) -> mil::Result<()> {
        ensure!(
            self.position.is_none(),
            "{POSITION} only applies to a language model that generates; drop it"
        );
        Ok(())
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

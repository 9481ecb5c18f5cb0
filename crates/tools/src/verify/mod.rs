//! Runs the engine beside the CPU, and finds where and why they part.

mod cause;
mod present;
mod search;
mod sections;
mod watch;
mod workload;

use std::path::Path;

use anekit_compiler::calibration::REPAIRED;
use anekit_compiler::plan::{Order, Step, Tap, View};
use anekit_compiler::{Plan, rules};
use anekit_mil::{self as mil, Function, ensure};
use anekit_runtime::compare::{Comparison, Measures};
use anekit_runtime::{Job, Setting, Target, Wrapper, plan_entry, summarise};
use anekit_tasks::internal::{ReadOptions, Source, first_window, program_of};
pub use cause::Cause;
use cause::Fault;
use search::Search;
use workload::Workload;

use crate::names::{DEVICE_ANE, DEVICE_SIM, INPUTS, SAMPLES, TOLERANCE};
use crate::{
    Audio, Chip, Device, Estimate, Graph, Guard, HostOp, Options, Placement, Result, Tensor, Weights,
};

/// Rounding may build up to the whole tolerance over many layers, but one op may take only this share of it.
const ONE_OPS_SHARE: f64 = 0.4;
const ALL_ON_HOST: &str = "a run gets the right answer, but only as the guard keeps every op on the host; \
    to use the engine, compute this layer in a way that fp16 can follow";

/// What to verify a model on, and how strictly.
#[derive(Clone, Debug)]
pub struct VerifyOptions {
    inputs: Vec<(String, Tensor)>,
    text: Option<String>,
    sound: Option<Vec<f32>>,
    seed: u64,
    tolerance: f64,
}

impl Default for VerifyOptions {
    fn default() -> Self {
        Self { inputs: Vec::new(), text: None, sound: None, seed: 0, tolerance: 0.05 }
    }
}

impl VerifyOptions {
    /// Seeded inputs for a graph, built-in text or sound for a language or speech model, and a tolerance of 5%.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a graph one of its inputs. Give all of them, or none.
    pub fn input(mut self, name: impl Into<String>, tensor: Tensor) -> Self {
        self.inputs.push((name.into(), tensor));
        self
    }

    /// The text that a language model reads, up to its context.
    pub fn text(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// The sound that a speech model hears, up to 30 seconds.
    pub fn audio(self, audio: Audio) -> Result<Self> {
        Ok(Self { sound: Some(first_window(audio)?), ..self })
    }

    /// Chooses the inputs of a graph that is given none.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The [error](LayerAccuracy::error) above which an output has diverged. Two fifths of it are enough, if one
    /// op makes them by itself.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }
}

/// What [`verify`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// What gave the outputs: [`Device::Sim`] or [`Device::Ane`].
    pub device: Device,
    /// The chip that the model was compiled for.
    pub chip: Chip,
    /// The error that an output may have.
    pub tolerance: f64,
    /// How many programs the engine runs in one call. With none, everything was the host's work.
    pub dispatches: usize,
    /// The share of the multiply-adds that the engine does.
    pub engine_mac_fraction: f64,
    /// The ops that run on the host, with those that the guard has put there.
    pub host_ops: Vec<HostOp>,
    /// Where the engine first goes wrong, if it does.
    pub first_divergence: Option<Divergence>,
    /// The model's outputs. Empty if the model could not be run.
    pub outputs: Vec<LayerAccuracy>,
    /// Each op on the engine whose result can be seen, in order. These always come from the simulator.
    pub layers: Vec<LayerAccuracy>,
    model: String,
    estimate: Option<Estimate>,
    spelling: fn(&Setting) -> String,
}

/// How near one op's result is to the CPU's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerAccuracy {
    /// The layer, or else the result's name.
    pub name: String,
    /// The kind of op, such as `conv`.
    pub op: String,
    /// The length of the difference over the length of the CPU's result; infinite after an overflow.
    pub error: f64,
    /// The largest magnitude in the CPU's result.
    pub largest: f64,
    /// How many times larger the values could be before they meet a limit of the engine.
    pub headroom: f64,
    /// Set for the first divergence.
    pub cause: Option<Cause>,
}

/// The first op that goes wrong.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// The layer, or else the result's name.
    pub name: String,
    /// The kind of op, or `input`.
    pub op: String,
    /// Its line in the MIL text, from 1.
    pub line: Option<usize>,
    /// The kind of fault.
    pub cause: Cause,
    /// What happened, in figures.
    pub message: String,
    /// What to do.
    pub fix: String,
}

/// Runs a model on the engine and on the CPU, and names the first layer where they part, with the cause.
///
/// The engine is [`Device::Ane`] where there is one, and otherwise [`Device::Sim`]. It runs the plan that these inputs
/// would get, and the CPU runs the model as it is stored. A model diverges if an output, or some small channels of one,
/// are further off than the tolerance.
///
/// ```no_run
/// use anekit::{Options, VerifyOptions};
///
/// let verification = anekit::verify("model.onnx", &Options::new(), &VerifyOptions::new())?;
/// assert!(verification.ok(), "{verification}");
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn verify(model: impl AsRef<Path>, options: &Options, settings: &VerifyOptions) -> Result<Verification> {
    let model = model.as_ref();
    let target = engine(options, settings)?;
    let open = |options: &Options| Source::open(model, anekit_models::Wanted::Any, options);
    Ok(compare(model.display().to_string(), &open, target, options, settings)?)
}

/// As [`verify`], for a graph built in Rust.
pub fn verify_graph(graph: &Graph, options: &Options, settings: &VerifyOptions) -> Result<Verification> {
    let open = |options: &Options| Source::of_program(program_of(graph), options);
    Ok(compare("graph".into(), &open, engine(options, settings)?, options, settings)?)
}

impl Verification {
    /// Whether nothing diverged.
    pub fn ok(&self) -> bool {
        self.first_divergence.is_none()
    }
}

fn engine(options: &Options, VerifyOptions { tolerance, .. }: &VerifyOptions) -> mil::Result<Target> {
    ensure!(*tolerance > 0.0 && tolerance.is_finite(), "{TOLERANCE} must be above 0, as 0.05 is for 5%");
    options.check()?;
    ensure!(options.first_given(&[SAMPLES]).is_none(), "{SAMPLES} does not apply to verifying; use {INPUTS}");
    let device = options.settings().device;
    ensure!(device != Device::Cpu, "verify compares an engine with cpu; use {DEVICE_SIM} or {DEVICE_ANE}");
    Target::choose_engine(options.settings())
}

fn compare(
    model: String,
    open: &dyn Fn(&Options) -> mil::Result<Source>,
    mut target: Target,
    options: &Options,
    settings: &VerifyOptions,
) -> mil::Result<Verification> {
    let source = open(options)?;
    let chip = source.stored().map_or_else(|| options.settings().chosen_chip(), |plan| plan.chip);
    let device = target.device();
    let tolerance = settings.tolerance;
    let mut found = Verification {
        device,
        chip: Chip::wrap(chip),
        tolerance,
        dispatches: 0,
        engine_mac_fraction: 0.0,
        host_ops: Vec::new(),
        first_divergence: None,
        outputs: Vec::new(),
        layers: Vec::new(),
        model,
        estimate: None,
        spelling: options.settings().spelling.unwrap_or(Setting::to_string),
    };
    if let Source::Graph(graph) = &source
        && let Some(program) = graph.as_written()
    {
        let function = &program.functions[0];
        found.first_divergence = foreseen(function, rules::errors(function, chip));
        if !found.ok() {
            return Ok(found);
        }
    }
    let Workload { job, trial } = Workload::new(&source, options, settings)?;
    let is_stored = job.stored.is_some();
    let (mut plan, _) = job.plan_and_warning(chip, options.settings())?;
    let has_layers = plan.traces().all(|trace| !trace.ops.is_empty());
    if !has_layers {
        options
            .settings()
            .note("this folder only shows what its programs return; compile it again to see every layer");
        tap_ports(&mut plan);
    }
    // It is the one that is called first: a speech model's encoder, or a language model's first of the plan.
    let first = if matches!(source, Source::Language(_)) { 0 } else { trial.calls[0].entry };
    let first = &plan.entries[plan_entry(&plan, &job.functions[first].name)?];
    let call = plan.calls().position(|(_, stages)| stages.iter().any(|stage| stage.name == first.name));
    let entry = summarise(&plan).entries.swap_remove(call.expect("each entry is part of a call"));
    (found.dispatches, found.engine_mac_fraction, found.host_ops) =
        (entry.dispatches, entry.engine_mac_fraction, entry.host_ops);
    found.estimate = Estimate::of_plan(&found.model, &plan).ok();
    // If the repair leaves the engine nothing, the CPU would be compared with itself. The fault is what counts then.
    if found.dispatches == 0 && !is_stored && found.host_ops.iter().any(|op| op.reason == REPAIRED) {
        let forced = options.clone().placement(Placement::Engine);
        let Verification { mut first_divergence, outputs, layers, .. } =
            compare(found.model.clone(), open, engine(&forced, settings)?, &forced, settings)?;
        if let Some(divergence) = &mut first_divergence {
            divergence.fix = ALL_ON_HOST.into();
            return Ok(Verification { first_divergence, outputs, layers, ..found });
        }
    }

    let mut as_stored = None;
    if options.chosen_weights() != Weights::Stored {
        let options = options.for_reference().guard(Guard::Off);
        as_stored = Some(Workload::new(&open(&options)?, &options, settings)?.job.functions);
    }
    let functions = as_stored.as_ref().unwrap_or(&job.functions);
    let comparison = Comparison::new(&target, functions, std::slice::from_ref(&trial))?;
    let simulate = |suspects: &[String]| watch::simulate(&comparison, &plan, job.purpose, suspects);
    let simulated = simulate(&[])?;
    let on_chip =
        if device == Device::Ane { Some(run_on_chip(&mut target, &comparison, &plan, &job)?) } else { None };
    let outputs = on_chip.as_ref().unwrap_or(&simulated.0.pass.outputs);
    if outputs.values().any(|output| output.skipped > 0) {
        options.settings().note("some outputs are not finite on cpu either, and those were not compared");
    }

    let search = Search::new(&source, comparison.function(), &simulated, options);
    let limit = ONE_OPS_SHARE * tolerance;
    let diverged = search.diverged_output(outputs, tolerance);
    let culprit = match search.culprit(limit) {
        Some(culprit) if has_layers || simulated.0.is_cut_short() => {
            Some(search.explain(culprit, |suspects| Ok(simulate(suspects)?.1.faults))?)
        }
        _ => diverged.map(|output| (output, Fault::unexplained(has_layers))),
    };
    let culprit = culprit.filter(|(_, fault)| diverged.is_some() || fault.error > limit);
    let culprit = culprit.or_else(|| search.unjudged(outputs));
    found.layers = search.layers(culprit.as_ref());
    found.outputs = search.outputs(outputs);
    found.first_divergence =
        culprit.map(|(value, fault)| search.divergence(value, fault, is_stored)).or_else(|| {
            // These give wrong numbers on a chip in a way that nobody has described, so the simulator does not.
            let is_unsimulated = |broken: &rules::Finding| {
                [Cause::BlockScales, Cause::WrongElements].contains(&Cause::of_rule(broken.rule))
            };
            if !options.is_as_is() || device != Device::Sim {
                return None;
            }
            let function = &job.functions[0];
            foreseen(function, rules::check(function, chip).into_iter().filter(is_unsimulated).collect())
        });
    Ok(found)
}

/// An older compiled folder does not say where its layers are. All that can be seen of it is what its programs return.
fn tap_ports(plan: &mut Plan) {
    for step in plan.entries.iter_mut().flat_map(|entry| &mut entry.steps) {
        let Step::Engine { outputs, trace, .. } = step else { continue };
        for tiles in outputs.chunk_by(|one, next| one.value.name == next.value.name) {
            let order = match tiles[0].view {
                View::Plain => Order::Plain,
                View::Channels { rows, .. } => Order::Channels { rows },
                _ => continue,
            };
            let value = tiles[0].value.clone();
            let tiles = tiles.iter().map(|tile| tile.port.name.clone()).collect();
            trace.taps.push(Tap { value, tiles, order, scale: 1.0, saturates: false });
        }
    }
}

fn run_on_chip(
    target: &mut Target,
    comparison: &Comparison,
    plan: &Plan,
    job: &Job,
) -> mil::Result<Measures> {
    // Without functions, just this plan runs or fails.
    let job = Job { stored: Some(plan.clone()), ..Job::new(Vec::new(), job.purpose) };
    let (plan, mut runner) = target.load(job, &mut || false)?.expect("it is not cpu");
    Ok(comparison.outputs_of(&mut runner, &comparison.entries(&plan)?)?.outputs)
}

/// The first of the faults that the rules know of without running anything.
fn foreseen(function: &Function, broken: Vec<rules::Finding>) -> Option<Divergence> {
    let rules::Finding { rule, value, op, origin, .. } =
        broken.into_iter().min_by_key(|broken| broken.value)?;
    let name = value.map_or(&function.name, |value| &function[value].name);
    Some(Divergence {
        name: origin.scope.as_deref().unwrap_or(name).into(),
        op: op.map_or(if value.is_some() { "input" } else { "function" }, |op| op.name()).into(),
        line: origin.line,
        cause: Cause::of_rule(rule),
        message: format!("{} ({}; {})", rule.statement, rule.id, rule.evidence),
        fix: rule.fix.into(),
    })
}

//! Runs a workload on the CPU and on the simulator, and compares each value as the simulator makes it.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_compiler::plan::{Named, Step, Tap, Trace};
use anekit_compiler::{Chip, Plan, rules};
use anekit_cpu::{Executable, Observation, States};
use anekit_mil::ops::Call;
use anekit_mil::{ErrorKind, Function, OpKind, Result, Tensor, ValueId, f16};
use anekit_runtime::any::AnyEngine;
use anekit_runtime::{Runner, Session, Target, Want, plan_entry};
use anekit_sim::{Observer, SATURATION, Simulator};

use super::cause::{Fault, is_product, saturating_peak};
use super::measure::{Measures, largest};
use super::workload::{Invocation, Workload};

/// What one pass over the workload showed, by the names of the portable graph's values.
#[derive(Default)]
pub struct Seen {
    pub layers: Measures,
    pub outputs: Measures,
    /// The largest magnitude on the CPU of every value, the inputs and those on the host included.
    pub peaks: HashMap<String, f32>,
    /// The greatest share used of a limit that is lower than fp16's, by the ops that make a value.
    pub loads: HashMap<String, f64>,
    /// The values that feed a softmax, where a hugely negative number is a mask.
    pub masked: HashSet<String>,
    /// A value could not be handed to the engine, as fp16 cannot hold it.
    pub is_cut_short: bool,
    pub faults: HashMap<String, Fault>,
}

pub struct Comparison<'a> {
    workload: &'a Workload,
    plan: Plan,
    references: Vec<Executable>,
    runner: Runner<Simulator>,
    watcher: Arc<Watcher>,
}

impl<'a> Comparison<'a> {
    pub fn new(target: &Target, workload: &'a Workload, plan: Plan) -> Result<Self> {
        let prepare = |function: &Function| target.cpu.prepare_unfused(function.clone());
        let references = workload.job.functions.iter().map(prepare).collect::<Result<_>>()?;
        let watcher = Arc::new(Watcher { chip: plan.chip, state: Mutex::default() });
        let simulator = Simulator::new(plan.chip, target.threads.clone()).with_observer(watcher.clone());
        let runner = Runner::load(simulator, &target.cpu, &plan, workload.job.purpose)?;
        Ok(Self { workload, plan, references, runner, watcher })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Makes one pass, and looks for the faults of the ops that make `suspects`.
    pub fn simulate(&mut self, suspects: &[String]) -> Result<Seen> {
        let seen = Seen { masked: masked(&self.workload.job.functions[0]), ..Seen::default() };
        *self.watcher.state() = State { seen, suspects: suspects.to_vec(), ..State::default() };
        let mut states = States::default();
        let mut session = Session::default();
        let is_as_is = self.workload.job.as_written.is_some();
        for call in &self.workload.calls {
            let reference = &self.references[call.entry];
            let entry = &self.plan.entries[call.entry];
            let function = reference.function();
            let name = |value: ValueId| function[value].name.clone();
            let mut values: HashMap<_, _> =
                function.arguments().map(name).zip(call.arguments.clone()).collect();
            let mut keep = |Observation { results, tensors, .. }: Observation| {
                values.extend(results.iter().copied().map(name).zip(tensors.iter().cloned()));
            };
            let expected = reference.run_observed(&call.arguments, &mut states, &mut keep)?;
            let traces = entry.steps.iter().rev().filter_map(|step| match step {
                Step::Engine { trace, .. } if is_as_is => {
                    Some(Trace { taps: own_taps(function), ..trace.clone() })
                }
                Step::Engine { trace, .. } => Some(trace.clone()),
                Step::Host { .. } => None,
            });
            self.watcher.state().expect(values, traces.collect(), call.tokens, function);
            let actual = self.runner.run(call.entry, &call.arguments, Want::All, &mut session);
            let seen = &mut self.watcher.state().seen;
            let is_too_large = || seen.peaks.values().any(|&peak| peak > f16::MAX.to_f32());
            match actual {
                Ok(actual) => add_outputs(&mut seen.outputs, function, call, &actual.outputs, &expected),
                Err(error) if error.kind() == ErrorKind::Input && is_too_large() => seen.is_cut_short = true,
                Err(error) => return Err(error),
            }
        }
        Ok(std::mem::take(&mut *self.watcher.state()).seen)
    }

    /// Makes one pass with the runner of a plan that cannot be watched.
    pub fn outputs_of(&self, plan: &Plan, runner: &mut Runner<AnyEngine>) -> Result<Measures> {
        let mut outputs = Measures::new();
        let mut states = States::default();
        let mut session = Session::default();
        for call in &self.workload.calls {
            let reference = &self.references[call.entry];
            let expected = reference.run(&call.arguments, &mut states)?;
            let entry = plan_entry(plan, &self.plan.entries[call.entry].name)?;
            let actual = runner.run(entry, &call.arguments, Want::All, &mut session)?;
            add_outputs(&mut outputs, reference.function(), call, &actual.outputs, &expected);
        }
        Ok(outputs)
    }
}

/// In a program that runs as it is written, each value is its own.
fn own_taps(function: &Function) -> Vec<Tap> {
    let tap = |&result: &ValueId| {
        let value = Named::of(function, result);
        Tap { tiles: vec![value.name.clone()], value, rows: None, saturates: false }
    };
    function.computations().flat_map(|op| &op.results).map(tap).collect()
}

fn add_outputs(
    outputs: &mut Measures,
    function: &Function,
    call: &Invocation,
    actual: &[Tensor],
    expected: &[Tensor],
) {
    for ((&output, actual), expected) in function.body.outputs.iter().zip(actual).zip(expected) {
        let [actual, expected] = [actual, expected].map(|tensor| comparable(tensor, call.tokens, true));
        outputs.entry(function[output].name.clone()).or_default().add(
            &actual.to_f32(),
            &expected.to_f32(),
            false,
        );
    }
}

/// Drops a language model's rows of padding, and centres its logits, which lowering may shift.
fn comparable(tensor: &Tensor, tokens: Option<usize>, is_output: bool) -> Tensor {
    let (Some(tokens), &[1, rows, ..]) = (tokens, tensor.shape()) else { return tensor.clone() };
    let tensor = tensor.narrow(1, 0, tokens.min(rows));
    if !is_output {
        return tensor;
    }
    let mut logits = tensor.to_f32().into_owned();
    for row in logits.chunks_exact_mut(tensor.ty().width()) {
        let mean = row.iter().filter(|logit| logit.is_finite()).sum::<f32>() / row.len() as f32;
        row.iter_mut().for_each(|logit| *logit -= mean);
    }
    Tensor::new(tensor.shape(), logits)
}

fn masked(function: &Function) -> HashSet<String> {
    let mut masked = HashSet::new();
    for op in function.body.ops.iter().rev() {
        let passes_on =
            !is_product(op.kind) && op.results.iter().any(|&result| masked.contains(&function[result].name));
        if passes_on || matches!(op.kind, OpKind::Softmax | OpKind::Exp) {
            masked.extend(op.operands().map(|operand| function[operand].name.clone()));
        }
        if is_product(op.kind) {
            op.results.iter().for_each(|&result| _ = masked.remove(&function[result].name));
        }
    }
    masked
}

struct Watcher {
    chip: Chip,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    seen: Seen,
    suspects: Vec<String>,
    expected: HashMap<String, Tensor>,
    outputs: Vec<String>,
    tokens: Option<usize>,
    /// Of the dispatches still to come in this call, the next one last.
    traces: Vec<Trace>,
    dispatch: Option<Dispatch>,
}

/// The program that is running, by the names of its own values.
struct Dispatch {
    served: HashMap<String, String>,
    taps: HashMap<String, Vec<Tap>>,
    saturating: HashSet<ValueId>,
    /// The tiles so far of values that have several.
    tiles: HashMap<String, Tensor>,
}

impl Dispatch {
    fn new(program: &Function, trace: Trace, chip: Chip) -> Self {
        let ops = program.computations().zip(trace.ops);
        let served =
            ops.filter_map(|(op, served)| Some((program[*op.results.first()?].name.clone(), served.value)));
        let mut taps: HashMap<_, Vec<_>> = HashMap::new();
        for tap in &trace.taps {
            tap.tiles.iter().for_each(|tile| taps.entry(tile.clone()).or_default().push(tap.clone()));
        }
        Self {
            served: served.collect(),
            taps,
            saturating: rules::saturating(program, chip),
            tiles: HashMap::new(),
        }
    }

    /// The portable values that are whole now that the engine has made `tile`.
    fn completed(&mut self, name: &str, tile: &Tensor) -> Vec<(Tap, Tensor)> {
        let Some(taps) = self.taps.remove(name) else { return Vec::new() };
        self.tiles.insert(name.into(), tile.clone());
        let is_tiled = taps.iter().any(|tap| tap.tiles.len() > 1);
        let read = |tap: Tap| {
            let tiles: Vec<_> =
                tap.tiles.iter().map(|tile| self.tiles.get(tile).cloned()).collect::<Option<_>>()?;
            let whole = if let [only] = &tiles[..] { only.clone() } else { Tensor::concat(&tiles, 1) };
            let ordered = match tap.rows {
                Some(rows) => {
                    whole.reshape([whole.ty().rows(), whole.ty().width()]).narrow(1, 0, rows).transpose()
                }
                None => whole,
            };
            let value = (ordered.count() == tap.value.ty.count())
                .then(|| ordered.reshape(tap.value.ty.shape.clone()))?;
            Some((tap, value))
        };
        let completed = taps.into_iter().filter_map(read).collect();
        if !is_tiled {
            self.tiles.remove(name);
        }
        completed
    }
}

impl Watcher {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn expect(
        &mut self,
        values: HashMap<String, Tensor>,
        traces: Vec<Trace>,
        tokens: Option<usize>,
        function: &Function,
    ) {
        for (name, tensor) in values.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
            let peak = self.seen.peaks.entry(name.clone()).or_default();
            *peak = peak.max(largest(&comparable(tensor, tokens, false).to_f32()));
        }
        self.outputs = function.body.outputs.iter().map(|&output| function[output].name.clone()).collect();
        self.expected = values;
        self.traces = traces;
        self.tokens = tokens;
    }
}

impl Observer for Watcher {
    fn begin(&self) {
        self.state().dispatch = None;
    }

    fn see(&self, call: &Call) {
        let State { seen, suspects, expected, outputs, tokens, traces, dispatch } = &mut *self.state();
        let dispatch = dispatch
            .get_or_insert_with(|| Dispatch::new(call.function, traces.pop().unwrap_or_default(), self.chip));
        for &result in &call.op.results {
            let (name, Ok(tensor)) = (&call.function[result].name, call.value(result)) else { continue };
            for (tap, actual) in dispatch.completed(name, tensor) {
                let name = tap.value.name;
                let Some(expected) = expected.get(&name) else { continue };
                let [actual, expected] =
                    [&actual, expected].map(|x| comparable(x, *tokens, outputs.contains(&name)));
                let may_be_masked = tap.saturates || seen.masked.contains(&name);
                seen.layers.entry(name).or_default().add(&actual.to_f32(), &expected.to_f32(), may_be_masked);
            }
            let (Some(served), saturates) =
                (dispatch.served.get(name), dispatch.saturating.contains(&result))
            else {
                continue;
            };
            let limits = [
                is_product(call.op.kind).then(|| f64::from(largest(&tensor.to_f32())) / rules::SUM_CEILING),
                saturates.then(|| f64::from(saturating_peak(call, tensor) / SATURATION)),
            ];
            for load in limits.into_iter().flatten() {
                let known = seen.loads.entry(served.clone()).or_default();
                *known = known.max(load);
            }
            let worst = seen.faults.get(served).map_or(0.0, |fault| fault.error);
            if suspects.contains(served) && worst.is_finite() {
                let fault = Fault::of(call, saturates).filter(|fault| fault.error > worst);
                seen.faults.extend(fault.map(|fault| (served.clone(), fault)));
            }
        }
    }
}

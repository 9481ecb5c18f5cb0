//! Compares each of a model's values with the CPU's as the simulator makes it.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anekit_compiler::plan::{Entry, Order, Step, Tap, Trace};
use anekit_compiler::{Chip, rules};
use anekit_mil::ops::Call;
use anekit_mil::{Function, OpKind, Tensor, ValueId};
use anekit_sim::Observer;

use super::measure::{Measures, largest};
use super::{Pass, comparable};

/// Is shown each of the engine's ops after it has run, the model's value that it serves, and whether it saturates.
pub type Inspector = Box<dyn FnMut(&Call, &str, bool) + Send>;

/// What one pass showed, by the names of the model's values.
pub struct Seen {
    pub pass: Pass,
    pub layers: Measures,
    /// The largest magnitude on the CPU of every value, the inputs and those on the host included.
    pub peaks: HashMap<String, f32>,
    /// The values that feed a softmax, where a hugely negative number is a mask.
    pub masked: HashSet<String>,
    /// What each of `layers` is multiplied by on the engine.
    pub scales: HashMap<String, f64>,
}

impl Seen {
    /// A value could not be handed to the engine, as fp16 cannot hold it.
    pub fn is_cut_short(&self) -> bool {
        self.pass.outcomes.iter().any(Result::is_err)
    }
}

fn masked(function: &Function) -> HashSet<String> {
    let mut masked = HashSet::new();
    let name = |value: ValueId| function[value].name.clone();
    for op in function.body.ops.iter().rev() {
        if rules::PRODUCTS.contains(&op.kind) {
            op.results.iter().for_each(|&result| _ = masked.remove(&name(result)));
        } else if op.kind == OpKind::Attention {
            masked.extend(op.arg("mask").map(name));
        } else if matches!(op.kind, OpKind::Softmax | OpKind::Exp)
            || op.results.iter().any(|&result| masked.contains(&name(result)))
        {
            masked.extend(op.operands().map(name));
        }
    }
    masked
}

/// Chooses which of a call's values are kept for comparison. A vocoder makes gigabytes for each second of speech.
pub struct Thinning {
    /// The share of each value's bytes that is added to `allowance`.
    share: f64,
    allowance: f64,
}

impl Thinning {
    /// The first values are all kept up to this many bytes, and as many again are spread evenly over the call.
    const BYTES: f64 = 512e6;

    pub fn of(function: &Function) -> Self {
        let results = function.computations().flat_map(|op| &op.results);
        let total: f64 = results.map(|&result| bytes(function.ty(result).count())).sum();
        Self { share: Self::BYTES / total, allowance: Self::BYTES }
    }

    pub fn keeps(&mut self, tensor: &Tensor) -> bool {
        let size = bytes(tensor.count());
        self.allowance += self.share * size;
        let is_kept = size <= self.allowance;
        if is_kept {
            self.allowance -= size;
        }
        is_kept
    }
}

fn bytes(elements: usize) -> f64 {
    (elements * size_of::<f32>()) as f64
}

pub struct Watcher {
    chip: Chip,
    masked: HashSet<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    layers: Measures,
    peaks: HashMap<String, f32>,
    scales: HashMap<String, f64>,
    inspector: Option<Inspector>,
    expected: HashMap<String, Tensor>,
    outputs: Vec<String>,
    rows: Option<usize>,
    /// Of the dispatches still to come in this call, the next one last.
    traces: Vec<Trace>,
    dispatch: Option<Dispatch>,
}

impl Watcher {
    pub fn new(chip: Chip, function: &Function, inspector: Option<Inspector>) -> Self {
        Self { chip, masked: masked(function), state: Mutex::new(State { inspector, ..State::default() }) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the size of one of the CPU's values.
    pub fn note_peak(&self, name: &str, tensor: &Tensor, rows: Option<usize>) {
        if tensor.dtype().is_float() {
            let state = &mut *self.state();
            let peak = state.peaks.entry(name.into()).or_default();
            *peak = peak.max(largest(&comparable(tensor, rows, false)));
        }
    }

    /// Takes the CPU's values for a call of `entry` that is about to be simulated.
    pub fn expect(&self, values: HashMap<String, Tensor>, entry: &Entry, rows: Option<usize>) {
        let state = &mut *self.state();
        let traces = entry.steps.iter().rev().filter_map(|step| match step {
            Step::Engine { trace, .. } => Some(trace.clone()),
            Step::Host { .. } => None,
        });
        state.traces = traces.collect();
        state.outputs = entry.outputs.iter().map(|output| output.name.clone()).collect();
        state.expected = values;
        state.rows = rows;
    }

    pub fn finish(&self, pass: Pass) -> Seen {
        let State { layers, peaks, scales, .. } = std::mem::take(&mut *self.state());
        Seen { pass, layers, peaks, scales, masked: self.masked.clone() }
    }
}

impl Observer for Watcher {
    fn begin(&self) {
        self.state().dispatch = None;
    }

    fn see(&self, call: &Call) {
        let State { layers, scales, inspector, expected, outputs, rows, traces, dispatch, .. } =
            &mut *self.state();
        let dispatch = dispatch
            .get_or_insert_with(|| Dispatch::new(call.function, traces.pop().unwrap_or_default(), self.chip));
        for &result in &call.op.results {
            let (name, Ok(tensor)) = (&call.function[result].name, call.value(result)) else { continue };
            for (Tap { value, scale, saturates, .. }, actual) in dispatch.completed(name, tensor) {
                let Some(expected) = expected.get(&value.name) else { continue };
                let [actual, expected] = [&actual, expected]
                    .map(|tensor| comparable(tensor, *rows, outputs.contains(&value.name)));
                let may_be_masked = saturates || self.masked.contains(&value.name);
                scales.entry(value.name.clone()).or_insert(scale);
                layers.entry(value.name).or_default().add(&actual, &expected, may_be_masked);
            }
            if let Some((inspect, served)) = inspector.as_mut().zip(dispatch.served.get(name)) {
                inspect(call, served, dispatch.saturating.contains(&result));
            }
        }
    }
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

    /// The model's values that are whole now that the engine has made `tile`.
    fn completed(&mut self, name: &str, tile: &Tensor) -> Vec<(Tap, Tensor)> {
        let Some(taps) = self.taps.remove(name) else { return Vec::new() };
        self.tiles.insert(name.into(), tile.clone());
        let is_tiled = taps.iter().any(|tap| tap.tiles.len() > 1);
        let completed =
            taps.into_iter().filter_map(|tap| self.read(&tap).map(|value| (tap, value))).collect();
        if !is_tiled {
            self.tiles.remove(name);
        }
        completed
    }

    /// A tap comes from a file, so one that does not fit its tiles is passed over.
    fn read(&self, tap: &Tap) -> Option<Tensor> {
        let tiles: Vec<_> =
            tap.tiles.iter().map(|tile| self.tiles.get(tile).cloned()).collect::<Option<_>>()?;
        let width = tiles[0].ty().width();
        let matrix =
            |tile: &Tensor| (tile.ty().width() == width).then(|| tile.reshape([tile.ty().rows(), width]));
        let whole = Tensor::concat(&tiles.iter().map(matrix).collect::<Option<Vec<_>>>()?, 0);
        let count = |shape: &[usize]| anekit_mil::shape::checked_count(shape).ok();
        let ordered = match &tap.order {
            Order::Plain => whole,
            Order::Channels { rows } if *rows <= width => whole.narrow(1, 0, *rows).transpose(),
            Order::Permuted { shape, axes }
                if axes.len() == shape.len() && count(shape)? == whole.count() =>
            {
                let places = (0..axes.len()).map(|axis| axes.iter().position(|&stored| stored == axis));
                let places: Vec<_> = places.collect::<Option<_>>()?;
                whole.reshape(axes.iter().map(|&axis| shape[axis]).collect::<Vec<_>>()).permute(&places)
            }
            _ => return None,
        };
        if ordered.count() != count(&tap.value.ty.shape)? {
            return None;
        }
        let unscaled =
            ordered.to_f32().iter().map(|&number| (f64::from(number) / tap.scale) as f32).collect();
        Some(Tensor::new(tap.value.ty.shape.clone(), unscaled))
    }
}

//! Adds up the cost of a plan's entry, step by step and layer by layer.

use std::collections::{HashMap, HashSet, hash_map};

use anekit_compiler::estimate::{self as physics, Machine, Time};
use anekit_compiler::plan::{Binding, Entry, HostOp, SourceOp, Step, View};
use anekit_compiler::training::{MOST_SUMMED_BATCHES, is_kept};
use anekit_compiler::{Chip, Plan};
use anekit_mil::ops::Call;
use anekit_mil::{self as mil, Function, Op, Result, ensure};
use anekit_runtime::Wrapper;
use anekit_tasks::internal::StepJob;

use super::{Bound, Breakdown, Estimate, LayerEstimate, Route, StepEstimate};

/// The interval of a time that no published figure backs: the host's, and ops of kinds that nobody timed.
const UNMEASURED_INTERVAL: [f64; 2] = [0.5, 3.0];

/// Whether the host copies the entry's own inputs and outputs. Copies between steps always count.
#[derive(Clone, Copy, Default)]
pub struct Copies {
    pub inputs: bool,
    pub outputs: bool,
    /// In a training step, the batches that share one copy of the parameters and of the sums of their gradients.
    pub batches: Option<usize>,
}

pub struct Costing {
    chip: Chip,
    route: Route,
    copies: Copies,
    machine: Machine<'static>,
    steps: Vec<StepEstimate>,
    layers: Vec<Layer>,
    /// The current step's layers, by name.
    named: HashMap<String, usize>,
    dispatches: usize,
    weight_bytes: f64,
    unmeasured_ms: f64,
}

struct Layer {
    estimate: LayerEstimate,
    breakdown: Breakdown,
    /// The multiply-adds and the time of the op that the layer is named after.
    main_op: (u64, f64),
}

impl Costing {
    pub fn new(chip: Chip, route: Route, copies: Copies) -> Self {
        let machine = Machine::of(chip);
        Self {
            chip,
            route,
            copies,
            machine,
            steps: Vec::new(),
            layers: Vec::new(),
            named: HashMap::new(),
            dispatches: 0,
            weight_bytes: 0.0,
            unmeasured_ms: 0.0,
        }
    }

    pub fn as_is(&mut self, function: &Function) {
        let mut copied = Vec::new();
        if self.copies.inputs {
            copied.extend(function.arguments());
        }
        if self.copies.outputs {
            copied.extend(&function.body.outputs);
        }
        let types = copied.into_iter().map(|port| function.ty(port));
        self.program(0, function, &[], types.map(|ty| ty.dtype.bytes(ty.count())).sum());
    }

    pub fn entry(&mut self, plan: &Plan, entry: &Entry) -> Result<()> {
        let mut parsed = HashMap::new();
        for (step, copied) in entry.steps.iter().zip(copied_bytes(plan, entry, self.copies)) {
            match step {
                Step::Host { function, ops } => self.host(&plan.host_functions[*function], ops),
                Step::Engine { program, function, trace, .. } => {
                    let function = match parsed.entry((program, function)) {
                        hash_map::Entry::Occupied(known) => known.into_mut(),
                        hash_map::Entry::Vacant(new) => {
                            new.insert(parse(&plan.programs[*program], function.as_deref())?)
                        }
                    };
                    self.program(*program, function, &trace.ops, copied);
                }
            }
        }
        Ok(())
    }

    fn program(&mut self, index: usize, function: &Function, served: &[SourceOp], copied_bytes: usize) {
        let dispatch_ms = self.machine.dispatch_ms(self.route.inner());
        let mut breakdown = Breakdown::of(Bound::Dispatch, dispatch_ms);
        breakdown += Breakdown::of(Bound::Host, self.machine.copy_ms(copied_bytes as f64));
        // The published powers were taken in loops that copy, with the engine awake throughout.
        let mut millijoules = self.machine.millijoules(breakdown.total(), 0.0, 0.0);
        let ops: Vec<_> = function.computations().collect();
        let works = physics::work(function, &ops, &function.body.outputs);
        for (position, (op, work)) in ops.iter().zip(works).enumerate() {
            let time = self.machine.time(&work);
            let energy = self.machine.millijoules(time.ms, work.macs, time.bytes);
            let part = Breakdown::of(bound_of(&time), time.ms);
            breakdown += part;
            millijoules += energy;
            self.unmeasured_ms += if work.is_measured_kind { 0.0 } else { time.ms };
            self.weight_bytes += if work.repeats_weights { 0.0 } else { self.machine.weight_bytes(&work) };
            let name = layer_name(function, op, served.get(position));
            let layer = self.add_to_layer(name, op.kind.name(), work.macs as u64, part);
            layer.millijoules += energy;
            layer.bytes = layer.bytes.saturating_add(time.bytes as u64);
        }
        self.dispatches += 1;
        self.end_step(Some(index), breakdown, millijoules);
    }

    fn host(&mut self, function: &Function, described: &[HostOp]) {
        let mut breakdown = Breakdown::default();
        for (op, HostOp { name, reason, .. }) in function.computations().zip(described) {
            let part = Breakdown::of(Bound::Host, physics::host_ms(function, &[op]));
            breakdown += part;
            let layer = self.add_to_layer(name, op.kind.name(), Call::new(function, op).macs() as u64, part);
            layer.host_reason.get_or_insert_with(|| reason.clone());
        }
        self.unmeasured_ms += breakdown.total();
        self.end_step(None, breakdown, 0.0);
    }

    /// Has everything so far run this many times, as it is for the batches of one step.
    pub fn repeat(&mut self, times: usize) {
        let factor = times as f64;
        for step in &mut self.steps {
            step.breakdown = step.breakdown.scaled(factor);
            step.ms *= factor;
            step.millijoules *= factor;
        }
        for Layer { estimate, breakdown, .. } in &mut self.layers {
            *breakdown = breakdown.scaled(factor);
            estimate.millijoules *= factor;
            estimate.macs = estimate.macs.saturating_mul(times as u64);
            estimate.bytes = estimate.bytes.saturating_mul(times as u64);
        }
        self.dispatches *= times;
        self.unmeasured_ms *= factor;
    }

    pub fn optimizer(&mut self, step: &StepJob, entry: &Entry) {
        let deliveries = |name: &str| {
            if is_sum(entry, name) { step.batches.div_ceil(MOST_SUMMED_BATCHES) } else { step.batches }
        };
        let terms =
            entry.outputs.iter().map(|output| output.ty.count() as f64 * deliveries(&output.name) as f64);
        let added = terms.sum::<f64>() - step.whole_elements as f64;
        // Adding a term takes two reads and a write. The norm reads each gradient. AdamW reads it again, and reads and
        // writes the weight and two moments.
        let elements = 3.0 * added + 8.0 * step.parameters as f64;
        let ms = physics::host_stream_ms(elements * size_of::<f32>() as f64);
        let part = Breakdown::of(Bound::Host, ms);
        let reason = "the optimiser keeps weights and moments in fp32".to_string();
        self.add_to_layer("optimizer", "adamw", 0, part).host_reason = Some(reason);
        self.unmeasured_ms += ms;
        self.end_step(None, part, 0.0);
    }

    fn add_to_layer(&mut self, name: &str, kind: &str, macs: u64, part: Breakdown) -> &mut LayerEstimate {
        let index = *self.named.entry(name.into()).or_insert_with(|| {
            let estimate = LayerEstimate {
                name: name.into(),
                op: kind.into(),
                step: self.steps.len(),
                host_reason: None,
                ms: 0.0,
                millijoules: 0.0,
                bound: Bound::Arithmetic,
                macs: 0,
                bytes: 0,
            };
            self.layers.push(Layer { estimate, breakdown: Breakdown::default(), main_op: (0, 0.0) });
            self.layers.len() - 1
        });
        let layer = &mut self.layers[index];
        layer.breakdown += part;
        layer.estimate.macs = layer.estimate.macs.saturating_add(macs);
        if (macs, part.total()) > layer.main_op {
            layer.main_op = (macs, part.total());
            layer.estimate.op = kind.into();
        }
        &mut layer.estimate
    }

    fn end_step(&mut self, program: Option<usize>, breakdown: Breakdown, millijoules: f64) {
        let bound = if program.is_some() { breakdown.largest() } else { Bound::Host };
        self.steps.push(StepEstimate { program, ms: breakdown.total(), millijoules, bound, breakdown });
        self.named.clear();
    }

    pub fn finish(self, model: &str, entry: &str) -> Estimate {
        let mut breakdown = Breakdown::default();
        self.steps.iter().for_each(|step| breakdown += step.breakdown);
        let ms = breakdown.total();
        let [ms_low, ms_high] = [0, 1].map(|end| {
            (ms - self.unmeasured_ms) * physics::interval()[end]
                + self.unmeasured_ms * UNMEASURED_INTERVAL[end]
        });
        let layers = self.layers.into_iter().map(|Layer { estimate, breakdown, .. }| {
            let bound = if estimate.host_reason.is_some() { Bound::Host } else { breakdown.largest() };
            LayerEstimate { ms: breakdown.total(), bound, ..estimate }
        });
        Estimate {
            model: model.into(),
            chip: crate::Chip::wrap(self.chip),
            route: self.route,
            entry: entry.into(),
            ms,
            ms_low,
            ms_high,
            millijoules: self.steps.iter().fold(0.0, |sum, step| sum + step.millijoules),
            bound: if self.dispatches > 0 { breakdown.largest() } else { Bound::Host },
            breakdown,
            dispatches: self.dispatches,
            weight_bytes: self.weight_bytes as u64,
            weight_stream_ms: self.weight_bytes / self.machine.bytes_per_ms,
            chip_tflops: self.machine.tflops(),
            chip_gb_per_s: self.machine.gb_per_s(),
            tokens: None,
            rows: None,
            position: None,
            slots: None,
            steps: self.steps,
            layers: layers.collect(),
            prefill: None,
            decode: None,
            caveat: None,
        }
    }
}

/// A weight's type and its place in the file are all that counts, so none is loaded.
fn parse(source: &mil::device::Source, name: Option<&str>) -> Result<Function> {
    let mut functions = mil::text::parse(&source.text)?.functions.into_iter();
    let function = functions.find(|function| name.is_none_or(|name| function.name == name));
    let function =
        function.ok_or_else(|| mil::invalid!("a program lacks a function; compile the model again"))?;
    // A compiled folder may have been edited.
    mil::verify(&function)?;
    let is_fixed = |op: &Op| op.operands().all(|value| function[value].ty.tensor().is_some());
    ensure!(function.computations().all(is_fixed), "a program has a flexible shape; compile the model again");
    Ok(function)
}

/// A compiled folder does not say whom its ops serve, so they go by their own names.
fn layer_name<'a>(function: &'a Function, op: &'a Op, served: Option<&'a SourceOp>) -> &'a str {
    let result = op.results.first().map(|&result| function[result].name.as_str());
    match served {
        Some(SourceOp { value, origin, .. }) => origin.scope.as_deref().unwrap_or(value),
        None => op.origin.scope.as_deref().or(result).unwrap_or(op.kind.name()),
    }
}

fn bound_of(time: &Time) -> Bound {
    match time {
        _ if time.arithmetic_ms >= time.weight_ms + time.activation_ms => Bound::Arithmetic,
        _ if time.weight_ms >= time.activation_ms => Bound::WeightStream,
        _ => Bound::ActivationStream,
    }
}

/// For each step, the bytes that the host writes into its surfaces and reads out of them.
fn copied_bytes(plan: &Plan, entry: &Entry, copies: Copies) -> Vec<usize> {
    let given: HashSet<_> = entry.inputs.iter().map(|input| &input.name).collect();
    let mut read = HashSet::new();
    if copies.outputs {
        read.extend(entry.outputs.iter().map(|output| &output.name));
    }
    let mut in_place = HashSet::new();
    let key = |binding: &Binding| (binding.value.name.clone(), binding.view.clone(), binding.port.ty.clone());
    let moved_bytes = |binding: &Binding| {
        let name = &binding.value.name;
        match copies.batches {
            Some(batches) if is_kept(name) || is_sum(entry, name) => {
                moved_bytes(entry, binding) * batches.div_ceil(MOST_SUMMED_BATCHES) / batches
            }
            _ => moved_bytes(entry, binding),
        }
    };
    let mut written = Vec::new();
    for step in &entry.steps {
        let mut bytes = 0;
        match step {
            Step::Host { function, .. } => {
                let function = &plan.host_functions[*function];
                read.extend(function.arguments().map(|input| &function[input].name));
            }
            Step::Engine { inputs, outputs, .. } => {
                for binding in inputs.iter().filter(|binding| in_place.insert(key(binding))) {
                    // A view that no program wrote is made from the value, which the host must have.
                    read.insert(&binding.value.name);
                    if copies.inputs || !given.contains(&binding.value.name) {
                        bytes += moved_bytes(binding);
                    }
                }
                in_place.extend(outputs.iter().map(key));
            }
        }
        written.push(bytes);
    }
    let is_read = |binding: &&Binding| {
        matches!(binding.view, View::CacheUpdate { .. }) || read.contains(&binding.value.name)
    };
    let total = |(step, written): (&Step, usize)| match step {
        Step::Engine { outputs, .. } => {
            written + outputs.iter().filter(is_read).map(moved_bytes).sum::<usize>()
        }
        Step::Host { .. } => 0,
    };
    entry.steps.iter().zip(written).map(total).collect()
}

/// Whether the engine adds a value up over the batches of a step.
fn is_sum(entry: &Entry, name: &str) -> bool {
    let is_its = |binding: &Binding| matches!(binding.view, View::Sum { .. }) && binding.value.name == name;
    entry.steps.iter().any(|step| matches!(step, Step::Engine { inputs, .. } if inputs.iter().any(is_its)))
}

fn moved_bytes(entry: &Entry, binding: &Binding) -> usize {
    let ty = &binding.port.ty;
    ty.dtype.bytes(match &binding.view {
        View::Channels { rows, .. } => ty.rows() * rows,
        // The host reads one lane for each position.
        View::CacheUpdate { positions } => {
            let given = entry.inputs.iter().find(|input| input.name == *positions);
            ty.rows() * given.map_or(ty.width(), |given| given.ty.count())
        }
        // These stay in their surfaces, where only a token's few entries change.
        View::Cache { .. } | View::State | View::Mask { .. } | View::Visible | View::Placement => 0,
        View::Sum { .. } => 0,
        _ => ty.count(),
    })
}

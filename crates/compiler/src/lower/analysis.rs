//! What is known of a function's values, carried from one of its programs to the next.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::transformer::InPlaceWrites;
use anekit_mil::ops::transformer::recurrence::is_recurrence;
use anekit_mil::ops::{Call, Class, Magnitude};
use anekit_mil::{DType, Function, Op, OpKind, Result, Tensor, ValueId, ensure, f16};

use super::range::Range;
use super::{DECODE_LANES, Kernels, LANES, ports, states, watch};
use crate::calibration::Observed;
use crate::fp16::to_fp16;
use crate::plan::Binding;
use crate::rules::MAX_EXTENT;
use crate::scores::Scores;
use crate::{PlanOptions, training};

pub struct Analysis<'a> {
    pub(super) source: &'a Function,
    pub(super) options: &'a PlanOptions,
    /// What the width of a channel-first port is a multiple of.
    pub(super) lane_multiple: usize,
    /// Values that lead to an op which works channel-first, and so are best brought in that way.
    prefer_channels: HashSet<ValueId>,
    pub(super) scores: Scores,
    /// The values from which those to watch are chosen.
    pub(super) at_risk: HashSet<ValueId>,
    /// In training, the values that depend on the loss scale.
    pub(super) gradients: HashSet<ValueId>,
    /// The names of the outputs that the engine adds up over the batches of a step.
    pub(super) summed: HashSet<&'a str>,
    pub(super) compressed: HashMap<ValueId, Compressed>,
    /// These get no step of their own, and are lowered with the attention that reads them.
    pub writes: InPlaceWrites,
    /// The states that the function only fills, or only attends to.
    pub whole_states: HashSet<ValueId>,
    /// The layers with a recurrence over few rows.
    decoding_layers: HashSet<usize>,
    producers: HashMap<ValueId, &'a Op>,
    pub(super) ranges: HashMap<ValueId, Range>,
    /// How earlier programs returned their results. Reading one the same way needs no copy.
    pub(super) exported: HashMap<ValueId, Vec<Binding>>,
    /// The caches whose new columns an earlier program has returned, so that the host has stored them.
    pub(super) stored_caches: HashSet<ValueId>,
    /// The planner hands these on from one function to the next.
    pub kernels: Kernels,
}

impl<'a> Analysis<'a> {
    pub fn new(source: &'a Function, options: &'a PlanOptions) -> Self {
        let has = |kinds: &[OpKind]| source.body.ops.iter().any(|op| kinds.contains(&op.kind));
        let writes = InPlaceWrites::of(source);
        // Padding keeps a chain of linear layers in the proven forms, but would be cut and rejoined at each transpose,
        // and at each attention that has no caches.
        let is_padded = options.training
            || !writes.is_empty()
            || has(&[OpKind::Rope])
            || !has(&[OpKind::Transpose, OpKind::Conv, OpKind::Attention]);
        let scores = Scores::of(source);
        let decodes = |op: &&Op| is_recurrence(op) && source.ty(op.results[0]).rows() <= DECODE_LANES;
        Self {
            source,
            options,
            lane_multiple: if is_padded { LANES } else { 1 },
            prefer_channels: prefer_channels(source, options),
            at_risk: watch::values_at_risk(source, &scores),
            scores,
            gradients: if options.training { gradients(source) } else { HashSet::new() },
            summed: if options.training { summed(source) } else { HashSet::new() },
            compressed: Compressed::all(source),
            writes,
            whole_states: states::whole_states(source),
            decoding_layers: source.computations().filter(decodes).filter_map(|op| op.origin.layer).collect(),
            producers: source
                .computations()
                .flat_map(|op| op.results.iter().map(move |&result| (result, op)))
                .collect(),
            ranges: HashMap::new(),
            exported: HashMap::new(),
            stored_caches: HashSet::new(),
            kernels: Kernels::default(),
        }
    }

    /// Forgets the programs lowered so far.
    pub fn restart(&mut self) {
        self.ranges.clear();
        self.exported.clear();
        self.stored_caches.clear();
    }

    /// Whether a value is a constant or a compressed weight, and so goes into every program that reads it.
    pub fn is_baked(&self, value: ValueId) -> bool {
        self.source.constant(value).is_some() || self.compressed.contains_key(&value)
    }

    /// The bytes that a value adds to a program.
    pub fn baked_bytes(&self, value: ValueId) -> usize {
        let dense = || self.source.constant(value).map_or(0, |tensor| 2 * tensor.count());
        self.compressed.get(&value).map_or_else(dense, Compressed::bytes)
    }

    pub fn producer(&self, value: ValueId) -> Option<&'a Op> {
        self.producers.get(&value).copied()
    }

    pub(super) fn prefers_channels(&self, value: ValueId) -> bool {
        let is_fit =
            || !self.is_baked(value) && !self.is_mask(value) && self.source.ty(value).rows() <= MAX_EXTENT;
        self.prefer_channels.contains(&value) && is_fit()
    }

    /// Whether an op has few rows, and is an attention over caches or in a layer that has a recurrence instead.
    pub(super) fn decodes(&self, op: &Op) -> bool {
        let has_caches = op.operands().any(|operand| self.writes.get(operand).is_some());
        let is_in_decoding_layer = op.origin.layer.is_some_and(|layer| self.decoding_layers.contains(&layer));
        is_in_decoding_layer || (has_caches && self.source.ty(op.results[0]).rows() <= DECODE_LANES)
    }

    pub(super) fn is_mask(&self, value: ValueId) -> bool {
        self.scores.masks.contains(&value)
    }

    /// What sample data showed of a value.
    pub(super) fn observed(&self, value: ValueId) -> Option<Observed> {
        self.options.scales.as_ref()?.observed(&self.source[value].name)
    }

    /// The name of the model's value that a value holds, and what that has been multiplied by.
    pub fn original(&self, value: ValueId) -> (&'a str, f64) {
        let name = &self.source[value].name;
        self.options.scales.as_ref().map_or((name, 1.0), |scales| scales.original(name))
    }

    /// An op that only moves elements, or drops some, keeps their bound.
    pub(super) fn pass_on_range(&mut self, call: &Call) {
        let kind = call.op.kind;
        let result = call.result_type();
        let Some((x, range)) = call.op.arg("x").and_then(|x| Some((x, self.ranges.get(&x)?))) else { return };
        let keeps_order = kind.is(Class::Reshape) || (kind == OpKind::Cast && result.dtype.is_float());
        let holds = if range.is_by_row() {
            keeps_order && self.source.ty(x).width() == result.width()
        } else {
            keeps_order || kind.magnitude() == Magnitude::Bounded
        };
        if holds {
            self.ranges.insert(call.op.results[0], range.clone());
        }
    }

    /// A baked value as fp16.
    pub(super) fn halves(&self, value: ValueId) -> Result<Tensor> {
        let dense = self.compressed.get(&value).map(Compressed::dense);
        let tensor = dense.as_ref().or(self.source.constant(value)).expect("the value is baked");
        ports::check_type(tensor.dtype())?;
        if self.is_mask(value) {
            let clamped = tensor.to_f32().iter().map(|number| number.max(f16::MIN.into())).collect();
            return to_fp16(&Tensor::new(tensor.shape(), clamped));
        }
        to_fp16(tensor)
    }

    /// A number that an op adds, compares with or passes on, as fp16 holds it. One that is too small, such as
    /// the epsilon of a divisor, becomes the least that is not zero, so that it still guards.
    pub(super) fn operand_number(&self, call: &Call, mut number: f64) -> Result<f64> {
        if self.scores.all.contains(&call.op.results[0]) {
            number = number.max(f16::MIN.into());
        }
        let half = Tensor::scalar(number).cast(DType::Fp16).to_f64()[0];
        ensure!(
            half.is_finite() || number.is_infinite(),
            "a constant of magnitude {:e} is outside the range of fp16",
            number.abs()
        );
        Ok(if half == 0.0 && number != 0.0 {
            f16::MIN_POSITIVE_SUBNORMAL.to_f64().copysign(number)
        } else {
            half
        })
    }
}

/// The loss scale is the last input.
fn gradients(source: &Function) -> HashSet<ValueId> {
    let mut gradients: HashSet<_> = source.body.inputs.last().copied().into_iter().collect();
    for op in source.computations() {
        if op.operands().any(|operand| gradients.contains(&operand)) {
            gradients.extend(&op.results);
        }
    }
    gradients
}

/// An output that an op reads as well must hold one batch's value alone.
fn summed(source: &Function) -> HashSet<&str> {
    let read: HashSet<_> = source.computations().flat_map(|op| op.operands()).collect();
    let unread = source.body.outputs.iter().filter(|output| !read.contains(output));
    unread.map(|&output| source[output].name.as_str()).filter(|name| training::is_summed(name)).collect()
}

fn prefer_channels(source: &Function, options: &PlanOptions) -> HashSet<ValueId> {
    let mut preferred = HashSet::new();
    for op in source.body.ops.iter().rev() {
        let is_by_matrix = || op.arg("y").is_some_and(|y| source.ty(y).rank() == 2);
        let is_transposed = || Call::new(source, op).flag("transpose_x").is_ok_and(|transposed| transposed);
        let channel_first: &[&str] = match op.kind {
            OpKind::Linear | OpKind::RmsNorm | OpKind::NormGrad => &["x", "gradient"],
            OpKind::LayerNorm if normalises_last_axis(&Call::new(source, op)) => &["x"],
            OpKind::Rope | OpKind::CacheWrite => &["x", "cos", "sin"],
            OpKind::Attention if op.arg("positions").or(op.arg("visible")).is_some() => &["query"],
            OpKind::Matmul if options.training && is_by_matrix() && is_transposed() => &["x", "y"],
            OpKind::Matmul if options.training && is_by_matrix() => &["x"],
            _ if !op.results.iter().any(|result| preferred.contains(result)) => &[],
            kind if kind.is(Class::Elementwise) || kind.is(Class::Reshape) => &["x", "y", "gradient"],
            _ => &[],
        };
        preferred.extend(channel_first.iter().filter_map(|name| op.arg(name)));
    }
    preferred
}

fn normalises_last_axis(call: &Call) -> bool {
    anekit_mil::ops::reduction::axes(call)
        .is_ok_and(|axes| axes.last() == Some(&(call.result_type().rank() - 1)))
}

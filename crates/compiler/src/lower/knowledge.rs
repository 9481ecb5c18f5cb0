//! What is known of a function's values, carried from one of its programs to the next.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::{Call, layout};
use anekit_mil::{DType, Function, Op, Result, Tensor, ValueId, ensure, f16};

use super::range::Range;
use super::{LANES, elementwise, functions, ports, to_fp16};
use crate::PlanOptions;
use crate::calibration::Observed;
use crate::plan::Binding;
use crate::rules::MAX_EXTENT;

pub struct Knowledge<'a> {
    pub(super) source: &'a Function,
    pub(super) options: &'a PlanOptions,
    /// What the width of a channel-first tensor is a multiple of.
    pub(super) lane_multiple: usize,
    /// Values that lead to an op which works channel-first, and so are best brought in that way.
    prefer_channels: HashSet<ValueId>,
    pub(super) scores: Scores,
    pub(super) compressed: HashMap<ValueId, Compressed>,
    makers: HashMap<ValueId, &'a Op>,
    pub(super) ranges: HashMap<ValueId, Range>,
    /// How earlier programs returned their results. Reading one the same way needs no copy.
    pub(super) exported: HashMap<ValueId, Vec<Binding>>,
}

impl<'a> Knowledge<'a> {
    pub fn new(source: &'a Function, options: &'a PlanOptions) -> Self {
        let has = |kinds: [&str; 2]| source.body.ops.iter().any(|op| kinds.contains(&op.kind.as_str()));
        // Padding keeps a chain of linear layers in the proven forms, but would be cut and rejoined at each transpose.
        let is_padded = options.training || has(["attention", "rope"]) || !has(["transpose", "conv"]);
        Self {
            source,
            options,
            lane_multiple: if is_padded { LANES } else { 1 },
            prefer_channels: prefer_channels(source, options),
            scores: Scores::of(source),
            compressed: Compressed::all(source),
            makers: source
                .computations()
                .flat_map(|op| op.results.iter().map(move |&result| (result, op)))
                .collect(),
            ranges: HashMap::new(),
            exported: HashMap::new(),
        }
    }

    /// Forgets the programs lowered so far.
    pub fn restart(&mut self) {
        self.ranges.clear();
        self.exported.clear();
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

    pub fn maker(&self, value: ValueId) -> Option<&'a Op> {
        self.makers.get(&value).copied()
    }

    pub(super) fn prefers_channels(&self, value: ValueId) -> bool {
        let is_fit =
            || !self.is_baked(value) && !self.is_mask(value) && self.source.ty(value).rows() <= MAX_EXTENT;
        self.prefer_channels.contains(&value) && is_fit()
    }

    pub(super) fn is_mask(&self, value: ValueId) -> bool {
        self.scores.masks.contains(&value)
    }

    /// What sample data showed of a value.
    pub(super) fn observed(&self, value: ValueId) -> Option<Observed> {
        self.options.calibration.as_ref()?.get(&self.source[value].name)
    }

    /// An op that only moves elements, or drops some, keeps their bound.
    pub(super) fn pass_on_range(&mut self, call: &Call) {
        let (kind, result) = (call.op.kind.as_str(), call.result_type());
        let Some((x, range)) = call.op.arg("x").and_then(|x| Some((x, self.ranges.get(&x)?))) else { return };
        let keeps_order = layout::is_reshape(kind) || (kind == "cast" && result.dtype.is_float());
        let holds = match range.is_by_row() {
            true => keeps_order && self.source.ty(x).width() == result.width(),
            false => {
                keeps_order || layout::is_slice(kind) || matches!(kind, "transpose" | "relu" | "max_pool")
            }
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

fn prefer_channels(source: &Function, options: &PlanOptions) -> HashSet<ValueId> {
    let mut preferred = HashSet::new();
    for op in source.body.ops.iter().rev() {
        let is_by_matrix = || op.arg("y").is_some_and(|y| source.ty(y).rank() == 2);
        let is_transposed = || Call::new(source, op).flag("transpose_x").is_ok_and(|transposed| transposed);
        let channel_first: &[&str] = match op.kind.as_str() {
            "linear" | "rms_norm" | "norm_grad" => &["x", "gradient"],
            "layer_norm" if normalises_last_axis(&Call::new(source, op)) => &["x"],
            "rope" | "attention" => &["x", "cos", "sin", "query", "key", "value"],
            "matmul" if options.training && is_by_matrix() && is_transposed() => &["x", "y"],
            "matmul" if options.training && is_by_matrix() => &["x"],
            _ if !op.results.iter().any(|result| preferred.contains(result)) => &[],
            kind if elementwise::handles(kind) || functions::handles(kind) || layout::is_reshape(kind) => {
                &["x", "y", "gradient"]
            }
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

/// The values on the way to a softmax and to nothing else. Only their differences count, to an absolute
/// precision, and whatever is below the range of fp16 might as well be its least number.
pub struct Scores {
    pub all: HashSet<ValueId>,
    /// Those that are added to others or put in their place.
    pub masks: HashSet<ValueId>,
}

impl Scores {
    pub fn of(function: &Function) -> Self {
        let (mut all, mut masks) = (HashSet::new(), HashSet::new());
        let mut has_other_use: HashSet<_> = function.body.outputs.iter().copied().collect();
        for op in function.body.ops.iter().rev() {
            let result =
                op.results.first().filter(|result| all.contains(*result) && !has_other_use.contains(*result));
            let factor =
                |name| op.arg(name).and_then(|id| function.constant(id)).filter(|tensor| tensor.count() == 1);
            let is_within = |name, range: std::ops::RangeInclusive<f64>| {
                factor(name).is_some_and(|factor| range.contains(&factor.to_f64()[0]))
            };
            let is_mask =
                result.is_some_and(|result| masks.contains(result) && !has_other_use.contains(result));
            // A score that is scaled after it is clamped must stay far below any that counts.
            let (passed, are_masks): (&[&str], _) = match op.kind.as_str() {
                "softmax" => (&["x"], false),
                _ if result.is_none() => (&[], false),
                "add" => (&["x", "y"], true),
                "select" => (&["a", "b"], true),
                "mul" if is_within("y", 1.0 / 64.0..=1.0) => (&["x"], is_mask),
                "mul" if is_within("x", 1.0 / 64.0..=1.0) => (&["y"], is_mask),
                "real_div" if is_within("y", 1.0..=64.0) => (&["x"], is_mask),
                "cast" | "transpose" | "tile" | "concat" | "pad" => (&["x", "values"], is_mask),
                kind if layout::is_reshape(kind) || layout::is_slice(kind) => (&["x"], is_mask),
                _ => (&[], false),
            };
            for (name, operands) in &op.args {
                if passed.contains(&name.as_str()) {
                    all.extend(operands);
                    masks.extend(operands.iter().filter(|_| are_masks));
                } else {
                    has_other_use.extend(operands);
                }
            }
        }
        all.retain(|value| !has_other_use.contains(value));
        masks.retain(|value| all.contains(value));
        Self { all, masks }
    }
}

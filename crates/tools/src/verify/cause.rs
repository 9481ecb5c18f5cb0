//! Why an op goes wrong, found by doing it again exactly on the operands that the engine had.

use std::fmt;

use anekit_compiler::rules::{self, Rule, SUM_CEILING};
use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{Message, OpKind, Tensor, ValueId, f16, message};
use anekit_report::significant;
use anekit_runtime::compare::{Measure, largest};
use anekit_sim::{SATURATION, SOFTPLUS_LIMIT};
use anekit_tasks::internal::ReadOptions;

use crate::names::{AS_IS, GUARD_OFF, PLACEMENT_ENGINE, SAMPLES, TOLERANCE, WEIGHTS};
use crate::{Guard, Options, Placement};

/// Rounding once to fp16 errs by less than this.
pub const ROUNDING: f64 = 0.0005;

/// Why the engine's result differs from the CPU's. It displays as a short phrase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A value is beyond 65504.
    Overflow,
    /// A value is too small for fp16 to keep its digits.
    Underflow,
    /// A conv or matmul sum reaches 32768.
    SumCeiling,
    /// Sums count in steps of 2^-16, and the products are too small for that.
    LostProducts,
    /// A slice with an offset on the last axis meets a magnitude above 4094.
    SliceSaturation,
    /// A product with int8 weights meets an activation above 4094.
    Int8Saturation,
    /// The engine's table for the function is too coarse here, or wrong.
    TableError,
    /// The fused attention op ignores its mask.
    MaskIgnored,
    /// A concat of offset slices returns other elements.
    WrongElements,
    /// The engine multiplies wrongly by int8 weights that are scaled by blocks.
    BlockScales,
    /// No op is at fault alone: fp16's rounding builds up, or the op magnifies it.
    Rounding,
    /// The chip would not take the program.
    Rejected,
    /// The device or the stored plan goes wrong where the simulated layers do not.
    Unexplained,
    /// The weights were compressed, and the model as it is stored gives another answer.
    Compression,
    /// An output has no finite number on the CPU, so nothing can be said of the engine's.
    NothingCompared,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.texts()[0])
    }
}

impl Cause {
    /// Its name, and how a model's author avoids it.
    fn texts(self) -> [&'static str; 2] {
        match self {
            Self::Overflow => [
                "fp16 overflow",
                "scale the values down first: a norm can divide by the largest magnitude, and an exp subtract the maximum",
            ],
            Self::Underflow => ["fp16 underflow", "scale the values up first, or work with their logarithms"],
            Self::SumCeiling => {
                ["a sum past 32768", "scale an operand down by a power of two, and the result up"]
            }
            Self::LostProducts => {
                ["products lost below 2^-16", "scale an operand up by a power of two, and the result down"]
            }
            Self::SliceSaturation => ["slice saturation", rules::SLICE_SATURATION.fix],
            Self::Int8Saturation => ["int8 saturation", rules::INT8_RANGE.fix],
            Self::TableError => ["table error", "spell the function out in a form that suits this range"],
            Self::MaskIgnored => ["mask ignored", rules::MASK_IGNORED.fix],
            Self::WrongElements => ["wrong elements from a concat of slices", rules::SLICE_CONCAT.fix],
            Self::BlockScales => ["per-block int8 weights", rules::BLOCK_SCALES.fix],
            Self::Rounding => ["fp16 rounding", "avoid small differences of large values"],
            Self::Rejected => ["rejected by the chip", "see `anekit check --as-is`"],
            Self::Compression => ["compressed weights", "keep the weights in more bits"],
            Self::NothingCompared => {
                ["nothing to compare", "verify on inputs for which the model's outputs are finite"]
            }
            Self::Unexplained => {
                ["unexplained", "compile the original model again; on a Mac, run `anekit doctor`"]
            }
        }
    }

    pub(super) fn fix(self, options: &Options, is_stored: bool) -> Message {
        let [_, fix] = self.texts();
        let settings = options.settings();
        match self {
            Self::Rejected | Self::Unexplained | Self::NothingCompared => fix.into(),
            Self::Compression => {
                message!("{fix} with {WEIGHTS}, or raise {TOLERANCE} if this is near enough")
            }
            Self::Rounding if options.is_as_is() => {
                message!("{fix}, or raise {TOLERANCE} if this is near enough")
            }
            _ if options.is_as_is() => message!("{fix}; or drop {AS_IS}, so that lowering picks a safe form"),
            _ if is_stored => {
                message!("{fix}; or compile with {SAMPLES}, which rescales the layer or keeps it on the host")
            }
            _ if settings.guard == Guard::Off => {
                message!("{fix}; or drop {GUARD_OFF}, so that the layer is rescaled or kept on the host")
            }
            _ if settings.placement == Placement::Engine => {
                message!("{fix}; or drop {PLACEMENT_ENGINE}, so that the host can take the ops at fault")
            }
            _ => message!("{fix}, or raise {TOLERANCE} if this is near enough"),
        }
    }

    pub(super) fn of_rule(rule: &Rule) -> Self {
        let causes = [
            (rules::MASK_IGNORED.id, Self::MaskIgnored),
            (rules::SLICE_CONCAT.id, Self::WrongElements),
            (rules::BLOCK_SCALES.id, Self::BlockScales),
        ];
        causes.into_iter().find(|(id, _)| *id == rule.id).map_or(Self::Rejected, |(_, cause)| cause)
    }
}

/// An error that one op makes by itself.
#[derive(Clone, Debug)]
pub struct Fault {
    pub cause: Cause,
    pub error: f64,
    pub detail: String,
}

pub fn is_product(kind: OpKind) -> bool {
    rules::PRODUCTS.contains(&kind)
}

/// The operands that are neither constants nor compressed weights.
pub fn activations<'a>(call: &Call<'a>) -> impl Iterator<Item = &'a Tensor> {
    let call = *call;
    let compressed = call.op.arg("weight").filter(|&weight| Compressed::of(call.function, weight).is_some());
    let is_computed =
        move |operand: &ValueId| call.function[*operand].constant.is_none() && Some(*operand) != compressed;
    call.op.operands().filter(is_computed).filter_map(move |id| call.value(id).ok())
}

/// The largest magnitude that the op's saturating format has to hold.
pub fn saturating_peak(call: &Call, result: &Tensor) -> f32 {
    let peaks = activations(call).map(largest);
    if is_product(call.op.kind) { peaks.fold(0.0, f32::max) } else { largest(result) }
}

impl Fault {
    pub fn total(cause: Cause, detail: String) -> Self {
        Self { cause, error: f64::INFINITY, detail }
    }

    pub fn overflow(peak: f64) -> Self {
        let reach = if peak.is_finite() && peak > f16::MAX.into() {
            format!("it reaches {}", significant(peak))
        } else {
            "it overflows".into()
        };
        Self::total(Cause::Overflow, format!("{reach}, and fp16 ends at {}", f16::MAX))
    }

    pub fn unexplained(has_layers: bool) -> Self {
        let detail = if has_layers {
            "this Mac's engine gets it wrong, though a simulation of the model does not"
        } else {
            "the stored plan gets it wrong, and does not record where its layers are"
        };
        Self::total(Cause::Unexplained, detail.into())
    }

    /// The fault of an op that the simulator has just run, if it has one.
    pub fn of(call: &Call, saturates: bool) -> Option<Self> {
        let kind = call.op.kind;
        let actual = call.value(*call.op.results.first()?).ok()?;
        let exact = call.evaluate().ok()?.swap_remove(0);
        let mut measure = Measure::default();
        measure.add(actual, &exact, kind == OpKind::Add);
        let operand =
            |name| call.tensor(name).map(|operand| operand.to_f32().into_owned()).unwrap_or_default();
        let singular = match kind {
            OpKind::Log | OpKind::Inverse | OpKind::Rsqrt => operand("x"),
            OpKind::Pow if operand("y").iter().any(|&power| power < 0.0) => operand("x"),
            OpKind::RealDiv => operand("y"),
            _ => Vec::new(),
        };
        let entered_finite = activations(call).all(|operand| largest(operand).is_finite());
        let is_infinite = measure.overflowed || (entered_finite && actual.to_f32().contains(&f32::INFINITY));
        let error = measure.badness();
        let peak = f64::from(largest(&exact));
        let [saturating, ceiling] = [saturating_peak(call, &exact).into(), SUM_CEILING].map(significant);
        let partial = |cause, detail: String| Self { cause, error, detail };
        Some(match kind {
            _ if singular.contains(&0.0) => {
                Self::total(Cause::Underflow, "its operand has been rounded to 0".into())
            }
            _ if saturates && saturating_peak(call, &exact) > SATURATION => Self::total(
                if is_product(kind) { Cause::Int8Saturation } else { Cause::SliceSaturation },
                format!("it meets {saturating}, and turns any magnitude above {SATURATION} into infinity"),
            ),
            _ if is_infinite && is_product(kind) => {
                let sum = if peak < 0.99 * SUM_CEILING {
                    "a partial sum passes it".into()
                } else {
                    format!("one is {}", significant(peak))
                };
                Self::total(
                    Cause::SumCeiling,
                    format!("a sum that reaches {ceiling} becomes infinite, and {sum}"),
                )
            }
            OpKind::ReduceLogSumExp if is_infinite => {
                Self::total(Cause::Overflow, "it subtracts no maximum, so its exponentials overflow".into())
            }
            _ if is_infinite => Self::overflow(peak),
            _ if error <= ROUNDING => return None,
            OpKind::Softplus if operand("x").iter().any(|&x| f64::from(x) >= SOFTPLUS_LIMIT) => partial(
                Cause::TableError,
                format!(
                    "softplus gives 0 from {SOFTPLUS_LIMIT:.1} on, which relu(x) + softplus(-abs(x)) does not"
                ),
            ),
            OpKind::ScaledDotProductAttention if call.has("attn_mask") => {
                partial(Cause::MaskIgnored, rules::MASK_IGNORED.statement.into())
            }
            _ if is_product(kind) || kind == OpKind::ScaledDotProductAttention => partial(
                Cause::LostProducts,
                format!(
                    "each product is rounded to a multiple of 2^-16, and the sums are at most {}",
                    significant(peak)
                ),
            ),
            _ if anekit_sim::is_approximate(kind) => {
                partial(Cause::TableError, format!("{kind} is read from a table of 33 knots"))
            }
            _ => partial(
                Cause::Underflow,
                format!("its {kind} works below {:.1e}, where fp16 loses digits", f16::MIN_POSITIVE),
            ),
        })
    }
}

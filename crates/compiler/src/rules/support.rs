//! Which ops and element types each chip has.

use anekit_mil::{DType, OpKind};

use super::site::Site;
use super::{ALL, Rule, Test};

/// The ops that ran in ANEForge's sweep of an M5 and that ane-guide lists for every chip, with `cast` and
/// `identity`, which others run.
#[rustfmt::skip]
const EVERY_CHIP: &[OpKind] = {
    use OpKind::*;
    &[
        Conv, ConvTranspose, Linear, Matmul, Einsum, ScaledDotProductAttention, Add, Sub, Mul, RealDiv,
        FloorDiv, Pow, Maximum, Minimum, Abs, Square, Sqrt, Rsqrt, Inverse, Exp, Exp2, Log, Sign, Ceil,
        Floor, Round, Clip, Threshold, Atan, Relu, Relu6, LeakyRelu, Prelu, ClampedRelu, ThresholdedRelu,
        Elu, Sigmoid, SigmoidHard, Tanh, ScaledTanh, Gelu, Silu, Erf, Softplus, SoftplusParametric,
        Softsign, LinearActivation, Softmax, Equal, NotEqual, Greater, GreaterEqual, Less, LessEqual,
        LogicalNot, Select, ReduceSum, ReduceMean, ReduceMax, ReduceMin, ReduceSumSquare, ReduceL1Norm,
        ReduceL2Norm, ReduceLogSum, ReduceLogSumExp, LayerNorm, InstanceNorm, BatchNorm, L2Norm,
        LocalResponseNorm, AvgPool, MaxPool, L2Pool, Reshape, ExpandDims, Squeeze, Flatten2d, Transpose,
        Concat, Split, Stack, Pad, Crop, SliceBySize, SliceByIndex, Reverse, Tile, Fill, FillLike,
        DepthToSpace, SpaceToDepth, PixelShuffle, PixelUnshuffle, SpaceToBatch, BatchToSpace, Quantize,
        Dequantize, ConstexprAffineDequantize, ConstexprLutToDense, ConstexprSparseToDense,
        ConstexprBlockwiseShiftScale, ConstexprLutToSparse, ConstexprSparseBlockwiseShiftScale, Resize,
        ResizeBilinear, ResizeNearestNeighbor, UpsampleBilinear, UpsampleNearestNeighbor, Cast, Identity,
    ]
};
const SAMPLING: &[OpKind] = &[OpKind::Affine, OpKind::Resample];
const WAVES: &[OpKind] = &[OpKind::Sin, OpKind::Cos];
/// The ops that give indices, which the engine has as uint16.
pub const RANKINGS: &[OpKind] = &[OpKind::Topk, OpKind::ReduceArgmax, OpKind::ReduceArgmin];
const DISPUTED: &[OpKind] = &[OpKind::LogicalAnd, OpKind::Gather, OpKind::ReduceArgmax, OpKind::ReduceArgmin];
const STATE: &[OpKind] = &[OpKind::ReadState, OpKind::WriteState, OpKind::CoremlUpdateState];
const DOUBTED: &[OpKind] = &[OpKind::ConstexprCast, OpKind::Range1d, OpKind::NonMaximumSuppression];
const ON_HOST: &str = "let anekit lower the model, which rewrites it or keeps it on the host";

pub const TRIGONOMETRY: Rule = Rule::new(
    "R-TRIG",
    ["sin and cos need an M3 or later", "pass a table in", "ane-guide and ANEForge on M1 and M2"],
    Test::Op(|site| Some(site.is(WAVES))),
)
.only_on(&[1, 2]);

pub const RULES: &[Rule] = &[
    Rule::new(
        "R-STATE",
        [
            "state does not compile",
            "pass it as an input and an output",
            "ane-guide and ANEForge on M1 and M5",
        ],
        Test::Port(|graph, port| graph.function[port].ty.is_state()),
    )
    .error_on(ALL),
    Rule::new(
        "R-OP",
        ["no chip has this op", ON_HOST, "ANEForge's sweep of 166 ops on M5, and ane-guide"],
        Test::Op(|site| {
            let has_own_rule =
                [SAMPLING, WAVES, STATE, DOUBTED, DISPUTED, RANKINGS].iter().any(|kinds| site.is(kinds));
            Some(!has_own_rule && !site.is(EVERY_CHIP))
        }),
    )
    .error_on(ALL),
    Rule::new(
        "R-OP",
        ["affine, resample and range_1d need an M2 or later", ON_HOST, "ane-guide on M1"],
        Test::Op(|site| Some(site.is(SAMPLING) || site.is(&[OpKind::Range1d]))),
    )
    .only_on(&[1]),
    Rule::new(
        "R-OP",
        [
            "constexpr_cast, range_1d and non_maximum_suppression may not run on the engine",
            ON_HOST,
            "ane-guide; they pass ANEForge's sweep on M5",
        ],
        Test::Op(|site| Some(site.is(DOUBTED))),
    ),
    Rule::new(
        "R-OP",
        [
            "logical_and, gather, argmax and argmin may not compile",
            ON_HOST,
            "ANEForge's sweep on M5; AppleNeuralEngine.jl runs them on earlier chips",
        ],
        Test::Op(|site| Some(site.is(DISPUTED))),
    )
    .warning_on(&[5, 6]),
    Rule::new(
        "R-OP",
        ["a gather among more than 2048 rows may not be right", ON_HOST, "AppleNeuralEngine.jl on M2 Max"],
        Test::Op(|site| {
            let shape = site.of(&[OpKind::Gather])?.shape("x")?;
            let axis =
                anekit_mil::shape::axis(site.number("axis").unwrap_or(0.0) as i64, shape.len()).ok()?;
            Some(shape[axis] > 2048)
        }),
    ),
    Rule::new(
        "R-DTYPE",
        [
            "a cast to fp32 is only for an output",
            "keep the value in fp16",
            "AppleNeuralEngine.jl on M1, M2 and M4",
        ],
        Test::Op(|site| {
            let is_widened = site.of(&[OpKind::Cast])?.result()?.dtype == DType::Fp32;
            Some(is_widened && site.readers().next().is_some())
        }),
    )
    .error_on(ALL),
    Rule::new(
        "R-DTYPE",
        [
            "all arithmetic is fp16",
            "cast to fp16 after the inputs and back before the outputs",
            "ane-guide and ANEForge on M1 and M5",
        ],
        Test::Op(has_wide_arithmetic),
    )
    .error_on(ALL),
    TRIGONOMETRY,
    Rule::new(
        "R-TOPK",
        [
            "top-k, sorting and slicing at a computed position need an M2 or later",
            "do it on the host",
            "ane-guide on M1",
        ],
        Test::Op(sorts_or_slices_at_run_time),
    )
    .only_on(&[1]),
    Rule::new(
        "R-TOPK",
        [
            "top-k fails for a k of 3 or 4",
            "ask for 5, and slice",
            "ANEForge on M5; the M6 study on M4, and not on M6",
        ],
        Test::Op(|site| Some([3.0, 4.0].contains(&site.of(&[OpKind::Topk])?.number("k")?))),
    )
    .only_on(&[1, 2, 3, 4, 5]),
];

fn has_wide_arithmetic(site: &Site) -> Option<bool> {
    let dtype = |value| site.graph.function[value].ty.dims().map(|(dtype, _)| dtype);
    // Truth values and quantised activations pass between ops too.
    let is_wide = |dtype| !matches!(dtype, DType::Fp16 | DType::Bool | DType::Int8 | DType::UInt8);
    let result = dtype(*site.op.results.first()?)?;
    Some(match result {
        _ if site.is_weight() => false,
        DType::UInt16 => !site.is(RANKINGS),
        DType::Fp32 => !site.is(&[OpKind::Cast]),
        DType::Bool if !site.is(&[OpKind::Cast]) => is_wide(dtype(site.op.arg("x")?)?),
        _ => is_wide(result),
    })
}

fn sorts_or_slices_at_run_time(site: &Site) -> Option<bool> {
    let is_computed = |name| site.op.arg(name).is_some_and(|value| !site.graph.is_baked(value));
    let is_slice = site.is(&[OpKind::SliceBySize, OpKind::SliceByIndex]);
    Some(
        site.is(&[OpKind::Topk, OpKind::Argsort])
            || (is_slice && (is_computed("begin") || is_computed("end"))),
    )
}

//! Forms that compile, and then give wrong numbers without a word.

use anekit_mil::ops::{Class, layout};
use anekit_mil::{DType, OpKind, f16};

use super::site::Site;
use super::{Rule, Test};

/// A conv or matmul sum that reaches this becomes infinite.
pub const SUM_CEILING: f64 = 32768.0;
/// The ops that have such sums.
pub const PRODUCTS: &[OpKind] =
    &[OpKind::Conv, OpKind::ConvTranspose, OpKind::Linear, OpKind::Matmul, OpKind::Einsum];
const ATTENTION: &[OpKind] = &[OpKind::ScaledDotProductAttention];
const SPELL_OUT: &str = "write matmul, add the mask, softmax, matmul";

/// Lowering steers round this rule, and the simulator reproduces it.
pub const SLICE_SATURATION: Rule = Rule::new(
    "R-SLICE-SAT",
    [
        "a slice that starts past 0 on the last axis turns magnitudes above 4094 into infinity",
        "transpose, and slice another axis",
        "ANEForge on M1 and M2; assumed for M3",
    ],
    Test::Op(|site| Some(slices_width(*site))),
)
.warning_on(&[1, 2, 3]);

pub const SLICE_CONCAT: Rule = Rule::new(
    "R-SLICE-CONCAT",
    [
        "a concat of several slices that start past 0 on the last axis returns the wrong elements",
        "transpose the axis away first",
        "ANEForge on M1 and M2; assumed for M3",
    ],
    Test::Op(|site| {
        let parts = site.of(&[OpKind::Concat])?.op.operands().filter_map(|part| site.graph.producer(part));
        Some(parts.filter(|part| slices_width(site.graph.site(part))).count() > 1)
    }),
)
.error_on(&[1, 2])
.warning_on(&[3]);

pub const MASK_IGNORED: Rule = Rule::new(
    "R-SDPA-MASK",
    ["scaled_dot_product_attention ignores its mask", SPELL_OUT, "maderix/ANE on M4 and Orion on M4 Max"],
    Test::Op(|site| Some(site.of(ATTENTION)?.has("attn_mask"))),
)
.error_on(&[4]);

pub const INT8_RANGE: Rule = Rule::new(
    "R-INT8-RANGE",
    [
        "a product with int8 weights turns activations above 4094 into infinity",
        "scale the activations down before it, and the result up after",
        "ANEForge on M1, M2 and M5, for matmul; assumed for conv",
    ],
    Test::Op(|site| Some(site.of(PRODUCTS)?.sources().any(is_int8_weight))),
);

pub const RULES: &[Rule] = &[
    SLICE_SATURATION,
    SLICE_CONCAT,
    MASK_IGNORED,
    Rule::new(
        "R-SDPA-SIZE",
        [
            "fused attention may be wrong once both lengths reach 512 or one reaches 4096, and uses one mask for all heads",
            SPELL_OUT,
            "ANEForge, through the native layer and not MIL",
        ],
        Test::Op(|site| {
            let length = |name| site.of(ATTENTION)?.shape(name)?.iter().rev().nth(1).copied();
            let queries = length("query")?;
            let keys = length("key")?;
            let planes = site.shape("attn_mask").and_then(|mask| mask.iter().rev().nth(2));
            Some(queries.min(keys) >= 512 || queries.max(keys) >= 4096 || planes > Some(&1))
        }),
    ),
    Rule::new(
        "R-MAC-RANGE",
        [
            "a conv or matmul sum that reaches 32768, even part-way, becomes infinite",
            "scale down before it and up after; `anekit verify` shows the headroom on your data",
            "ane-guide and ANEForge on M1, M2, M4 and M5",
        ],
        Test::Op(|site| Some(largest_sum(site.of(PRODUCTS)?).is_none_or(|sum| sum >= SUM_CEILING))),
    ),
    INT8_RANGE,
    Rule::new(
        "R-PAD-RANGE",
        [
            "constant padding loses bits of magnitudes below 2^-7, and overflows from 32768",
            "concat a constant instead",
            "AppleNeuralEngine.jl",
        ],
        Test::Op(|site| Some(site.of(&[OpKind::Pad])?.text("mode").is_none_or(|mode| mode == "constant"))),
    ),
];

fn slices_width(site: Site) -> bool {
    let start = || Some(layout::spans(&site.call()?).ok()?.last()?.start);
    site.op.kind.is(Class::Slice) && start() > Some(0)
}

fn is_int8_weight(site: Site) -> bool {
    let codes = site.ty("quantized_data").or_else(|| site.ty("data"));
    site.is_weight() && codes.is_some_and(|codes| matches!(codes.dtype, DType::Int8 | DType::UInt8))
}

/// A bound on every sum of a product with a constant weight, whatever the program's inputs.
fn largest_sum(site: Site) -> Option<f64> {
    let weight = site.graph.function.constant(site.op.arg("weight").or(site.op.arg("y"))?)?;
    let is_transposed = site.number("transpose_y") == Some(1.0);
    let rows = match (site.op.kind, weight.ty().rank()) {
        (OpKind::Conv | OpKind::Linear, 2..) => {
            weight.reshape([weight.shape()[0], weight.shape()[1..].iter().product()])
        }
        (OpKind::Matmul, 2..) if is_transposed => weight.clone(),
        (OpKind::Matmul, 2..) => weight.transpose(),
        _ => return None,
    };
    let depth = rows.ty().width();
    // One product is no sum.
    if depth == 1 && site.is(&[OpKind::Conv]) {
        return Some(0.0);
    }
    let input = match site.source("x") {
        Some(source)
            if source.is(&[
                OpKind::Sigmoid,
                OpKind::SigmoidHard,
                OpKind::Tanh,
                OpKind::Softmax,
                OpKind::Softsign,
                OpKind::Erf,
            ]) =>
        {
            1.0
        }
        Some(source) if source.is(&[OpKind::Relu6]) => 6.0,
        Some(source) if source.is(&[OpKind::Clip]) => {
            source.number("alpha")?.abs().max(source.number("beta")?.abs())
        }
        _ => f16::MAX.into(),
    };
    let numbers = rows.to_f32();
    let totals = numbers.chunks(depth.max(1)).map(|row| row.iter().map(|x| x.abs()).sum::<f32>());
    let bias = site.numbers("bias").unwrap_or_default().into_iter().map(f64::abs).fold(0.0, f64::max);
    Some(bias + input * f64::from(totals.fold(0.0, f32::max)))
}

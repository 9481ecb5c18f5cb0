//! Forms of compressed weight that a product does not take.

use anekit_mil::{DType, OpKind};

use super::hazards::PRODUCTS;
use super::site::Site;
use super::{ALL, Rule, Test};

const BLOCKWISE: &[OpKind] = &[OpKind::ConstexprBlockwiseShiftScale];

pub const AFFINE_WEIGHTS: Rule = Rule::new(
    "R-QUANT",
    [
        "constexpr_affine_dequantize may be rejected",
        "use constexpr_blockwise_shift_scale, with a scale for each output channel",
        "Espresso on M3 Max with macOS 15, and qwen-ane on M5 Max; AppleNeuralEngine.jl runs it on M1, M2 and M4",
    ],
    Test::Op(|site| Some(site.is(&[OpKind::ConstexprAffineDequantize]))),
)
.warning_on(&[3, 5, 6]);

pub const BLOCK_SCALES: Rule = Rule::new(
    "R-BLOCK-SCALES",
    [
        "weights with several scales to an output channel are refused, or give wrong products",
        "use one scale for each output channel, or a 4-bit table",
        "qwen-ane on M5 Max and the M6 study on M6; a Core ML bug report has a cosine of 0.37",
    ],
    Test::Op(|site| Some(weights(*site)?.any(|weight| has_blocks(weight) == Some(true)))),
)
.error_on(&[5, 6]);

pub const RULES: &[Rule] = &[
    AFFINE_WEIGHTS,
    BLOCK_SCALES,
    Rule::new(
        "R-BLOCK-OFFSET",
        [
            "constexpr_blockwise_shift_scale is refused with an `offset`, and is wrong on uint8",
            "use signed codes without an offset",
            "qwen-ane on M5 Max",
        ],
        Test::Op(has_shifted_blocks),
    )
    .error_on(&[5]),
    Rule::new(
        "R-TABLE-INPUTS",
        [
            "a weight's tables and vectors may not lie along its inputs",
            "use one table, or group along the outputs",
            "the M6 study and anemll-forge on M6",
        ],
        Test::Op(|site| {
            let mut weights = weights(site.of(&[OpKind::Conv, OpKind::Linear])?)?;
            Some(weights.any(|weight| has_tables_along_inputs(weight) == Some(true)))
        }),
    )
    .error_on(ALL),
];

/// The ops that expand a product's weights.
fn weights<'a>(site: Site<'a>) -> Option<impl Iterator<Item = Site<'a>>> {
    Some(site.of(PRODUCTS)?.sources().filter(|source| source.is_weight()))
}

fn has_blocks(weight: Site) -> Option<bool> {
    let scales = weight.of(BLOCKWISE)?.ty("scale")?;
    // A matmul's weight may have its output channels on either axis.
    let mut axes = weight.result()?.shape.iter().zip(&scales.shape);
    let is_by_channel = axes.any(|(extent, count)| extent == count && scales.count() == *count);
    Some(scales.count() > 1 && !is_by_channel)
}

fn has_tables_along_inputs(weight: Site) -> Option<bool> {
    let [_, inner @ .., _, vector] = weight.of(&[OpKind::ConstexprLutToDense])?.shape("lut")? else {
        return None;
    };
    let rank = weight.result()?.rank();
    let vector_axis =
        anekit_mil::shape::axis(weight.number("vector_axis").unwrap_or(0.0) as i64, rank).ok()?;
    Some(inner.iter().any(|&tables| tables > 1) || (*vector > 1 && vector_axis > 0))
}

fn has_shifted_blocks(site: &Site) -> Option<bool> {
    let is_shifted = |weight: Site| {
        weight.has("offset") || weight.ty("data").is_some_and(|codes| codes.dtype == DType::UInt8)
    };
    Some(weights(*site)?.any(|weight| weight.is(BLOCKWISE) && is_shifted(weight)))
}

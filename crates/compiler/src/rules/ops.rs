//! Forms of ops, and combinations of them, that fail to compile or compile slowly.

use anekit_mil::ops::Class;
use anekit_mil::{DType, OpKind};

use super::site::Site;
use super::{ALL, Rule, Test};

const NONLINEAR: &[OpKind] = &[
    OpKind::Relu,
    OpKind::Relu6,
    OpKind::LeakyRelu,
    OpKind::Prelu,
    OpKind::ClampedRelu,
    OpKind::ThresholdedRelu,
    OpKind::Elu,
    OpKind::Sigmoid,
    OpKind::SigmoidHard,
    OpKind::Tanh,
    OpKind::ScaledTanh,
    OpKind::Gelu,
    OpKind::Silu,
    OpKind::Erf,
    OpKind::Softplus,
    OpKind::SoftplusParametric,
    OpKind::Softsign,
    OpKind::Exp,
    OpKind::Exp2,
    OpKind::Log,
    OpKind::Sqrt,
    OpKind::Rsqrt,
    OpKind::Inverse,
    OpKind::Sin,
    OpKind::Cos,
    OpKind::Atan,
];

pub const SQUARE: Rule = Rule::new(
    "R-SQUARE",
    [
        "square before a nonlinearity fails when the width modulo 128 is above 64",
        "write mul(x, x)",
        "ANEForge on M5",
    ],
    Test::Op(|site| {
        Some(
            site.of(&[OpKind::Square])?.result()?.width() % 128 > 64
                && site.readers().any(|next| next.is(NONLINEAR)),
        )
    }),
)
.error_on(&[5]);

pub const SLICE_INPUT: Rule = Rule::new(
    "R-SLICE-INPUT",
    [
        "slice_by_index on an input, in a program with convs, may be rejected",
        "use slice_by_size, or separate inputs",
        "Espresso on M3 Max with macOS 15; three other projects run the op on other chips",
    ],
    Test::Op(|site| {
        let x = site.of(&[OpKind::SliceByIndex])?.op.arg("x")?;
        Some(site.graph.has_conv && site.graph.producer(x).is_none() && !site.graph.is_baked(x))
    }),
)
.warning_on(&[3]);

pub const RULES: &[Rule] = &[
    Rule::new(
        "R-EPSILON",
        [
            "log and rsqrt need an `epsilon`",
            "give one; fp16(0) will do",
            "mil-hwx-compiler for log, on M1 to M5; AppleNeuralEngine.jl for rsqrt, on M1, M2 and M4",
        ],
        Test::Op(|site| Some(!site.of(&[OpKind::Log, OpKind::Rsqrt])?.has("epsilon"))),
    )
    .error_on(ALL),
    Rule::new(
        "R-EPSILON",
        ["inverse may need an `epsilon`", "give one", "inferred from log and rsqrt"],
        Test::Op(|site| Some(!site.of(&[OpKind::Inverse])?.has("epsilon"))),
    ),
    Rule::new(
        "R-PAD-VALUE",
        ["constant padding needs a `constant_val`", "give one", "mil-hwx-compiler on M1"],
        Test::Op(|site| {
            let is_constant = site.of(&[OpKind::Pad])?.text("mode").is_none_or(|mode| mode == "constant");
            Some(is_constant && !site.has("constant_val"))
        }),
    )
    .error_on(ALL),
    Rule::new(
        "R-DYN-CONV",
        [
            "a conv whose weight is a run-time tensor kills the compiler above batch 1",
            "use matmul",
            "ane-guide and ANEForge on M1",
        ],
        Test::Op(|site| Some(runtime_conv_batch(site)? > 1)),
    )
    .error_on(&[1]),
    SQUARE,
    Rule::new(
        "R-MUL-ZERO",
        [
            "multiplying a reduction by the constant 0 crashes the compiler",
            "write sub(x, x)",
            "ANEForge on M5",
        ],
        Test::Op(multiplies_reduction_by_zero),
    )
    .error_on(&[5]),
    Rule::new(
        "R-CONCAT",
        [
            "a concat may be rejected unless `axis` and `interleave` are named constants",
            "name both",
            "Orion on M4 Max; four other projects run the named form",
        ],
        Test::Op(has_inline_concat_attribute),
    ),
    Rule::new(
        "R-GELU",
        [
            "gelu without a `mode` may be rejected",
            "give one",
            "Orion on M4 Max; three other projects compile it with one, for M1 to M5",
        ],
        Test::Op(|site| Some(!site.of(&[OpKind::Gelu])?.has("mode"))),
    ),
    Rule::new(
        "R-MEAN",
        [
            "reduce_mean may be rejected",
            "write reduce_sum, then mul",
            "Espresso on M3 Max with macOS 15; four other projects run it on other chips",
        ],
        Test::Op(|site| Some(site.is(&[OpKind::ReduceMean]))),
    )
    .warning_on(&[3]),
    SLICE_INPUT,
    Rule::new(
        "R-QUANT",
        ["a cast of uint8 may be rejected", "use dequantize", "Espresso on M3 Max with macOS 15"],
        Test::Op(|site| {
            Some([site.of(&[OpKind::Cast])?.ty("x")?.dtype, site.result()?.dtype].contains(&DType::UInt8))
        }),
    ),
    Rule::new(
        "R-TILE",
        [
            "tile may be rejected, or make later programs fail",
            "concat copies instead",
            "qwen-ane on M5 Max and skyfallsin on M3 Max; AppleNeuralEngine.jl runs it on M1, M2 and M4",
        ],
        Test::Op(|site| Some(site.is(&[OpKind::Tile]))),
    )
    .warning_on(&[3, 5]),
    Rule::new(
        "R-FAN-IN",
        [
            "12 or more branches that meet in one op take about 9 s to compile",
            "merge them in stages",
            "ane-guide on M1",
        ],
        Test::Op(|site| {
            Some(site.op.operands().filter(|&operand| !site.graph.is_baked(operand)).count() >= 12)
        }),
    ),
    Rule::new(
        "R-COMPILE-BATCH",
        [
            "a trainable conv takes half a minute or more to compile from batch 64",
            "use small batches",
            "ane-guide on M1; M5 had no trouble",
        ],
        Test::Op(|site| Some(runtime_conv_batch(site)? >= 64)),
    )
    .warning_on(&[1, 2, 3, 4]),
];

fn runtime_conv_batch(site: &Site) -> Option<usize> {
    let weight = site.of(&[OpKind::Conv])?.op.arg("weight")?;
    if site.graph.is_baked(weight) {
        return None;
    }
    site.shape("x")?.first().copied()
}

fn is_reduction(site: Site) -> bool {
    site.op.kind.is(Class::Reduction)
}

fn multiplies_reduction_by_zero(site: &Site) -> Option<bool> {
    let is_zero = |name| site.numbers(name).is_some_and(|numbers| numbers.iter().all(|&x| x == 0.0));
    Some(site.of(&[OpKind::Mul])?.sources().any(is_reduction) && (is_zero("x") || is_zero("y")))
}

fn has_inline_concat_attribute(site: &Site) -> Option<bool> {
    let is_named = |name| site.op.arg(name).is_some_and(|value| !site.graph.function[value].name.is_empty());
    Some(site.is(&[OpKind::Concat]) && !(is_named("axis") && is_named("interleave")))
}

//! Forms of ops, and combinations of them, that fail to compile or compile slowly.

use anekit_mil::DType;

use super::site::Site;
use super::{Rule, Test};

const NONLINEAR: &[&str] = &[
    "relu",
    "relu6",
    "leaky_relu",
    "prelu",
    "clamped_relu",
    "thresholded_relu",
    "elu",
    "sigmoid",
    "sigmoid_hard",
    "tanh",
    "scaled_tanh",
    "gelu",
    "silu",
    "erf",
    "softplus",
    "softplus_parametric",
    "softsign",
    "exp",
    "exp2",
    "log",
    "sqrt",
    "rsqrt",
    "inverse",
    "sin",
    "cos",
    "atan",
];

pub const RULES: &[Rule] = &[
    Rule::new(
        "R-CONV-BIAS",
        ["conv takes no bias", "follow it with an add", "Orion on M4 Max"],
        Test::Op(|site| Some(site.of(&["conv"])?.has("bias"))),
    )
    .error_on(4..=4),
    Rule::new(
        "R-DYN-CONV",
        [
            "a conv whose weight is a run-time tensor kills the compiler above batch 1",
            "use matmul",
            "ane-guide and ANEForge on M1",
        ],
        Test::Op(|site| Some(runtime_conv_batch(site)? > 1)),
    )
    .error_on(1..=1),
    Rule::new(
        "R-SQUARE",
        [
            "square before a nonlinearity fails when the width modulo 128 is above 64",
            "write mul(x, x)",
            "ANEForge on M5",
        ],
        Test::Op(|site| {
            Some(
                site.of(&["square"])?.result()?.width() % 128 > 64
                    && site.readers().any(|next| next.is(NONLINEAR)),
            )
        }),
    )
    .error_on(5..=5),
    Rule::new(
        "R-MUL-ZERO",
        [
            "multiplying a reduction by the constant 0 crashes the compiler",
            "write sub(x, x)",
            "ANEForge on M5",
        ],
        Test::Op(|site| {
            let is_zero = |name| site.numbers(name).is_some_and(|numbers| numbers.iter().all(|&x| x == 0.0));
            Some(site.of(&["mul"])?.sources().any(is_reduction) && (is_zero("x") || is_zero("y")))
        }),
    )
    .error_on(5..=5),
    Rule::new(
        "R-CONCAT",
        [
            "a concat may be rejected unless `axis` and `interleave` are named constants",
            "name both",
            "Orion on M4 Max; four other projects run the named form",
        ],
        Test::Op(|site| {
            let is_named =
                |name| site.op.arg(name).is_some_and(|value| !site.graph.function[value].name.is_empty());
            Some(site.is(&["concat"]) && !(is_named("axis") && is_named("interleave")))
        }),
    ),
    Rule::new(
        "R-GELU",
        ["gelu may be rejected", "spell out the tanh form", "Orion on M4 Max; ANEForge runs it on M1 and M5"],
        Test::Op(|site| Some(site.is(&["gelu"]))),
    ),
    Rule::new(
        "R-MEAN",
        [
            "reduce_mean may be rejected",
            "write reduce_sum, then mul",
            "Espresso on M3 Max with macOS 15; Orion and ANEForge run it",
        ],
        Test::Op(|site| Some(site.is(&["reduce_mean"]))),
    ),
    Rule::new(
        "R-RSQRT",
        [
            "rsqrt, and sqrt after a reduction, may be rejected",
            "write pow(x, -0.5)",
            "Espresso on M3 Max and rustane on M4 Max; ANEForge runs both",
        ],
        Test::Op(|site| Some(site.is(&["rsqrt"]) || follows_reduction(site.of(&["sqrt"])?, 3))),
    ),
    Rule::new(
        "R-SLICE-INPUT",
        [
            "slice_by_index on an input, in a program with convs, may be rejected",
            "use slice_by_size, or separate inputs",
            "Espresso on M3 Max with macOS 15; ANEForge runs the op",
        ],
        Test::Op(|site| {
            let x = site.of(&["slice_by_index"])?.op.arg("x")?;
            Some(site.graph.has_conv && site.graph.maker(x).is_none() && !site.graph.is_baked(x))
        }),
    ),
    Rule::new(
        "R-QUANT",
        [
            "constexpr_affine_dequantize and casts of uint8 may be rejected",
            "fall back to fp16",
            "Espresso on M3 Max with macOS 15; maderix/ANE runs the former on M2, M4 and M5",
        ],
        Test::Op(|site| {
            let is_byte_cast =
                || Some([site.of(&["cast"])?.ty("x")?.dtype, site.result()?.dtype].contains(&DType::UInt8));
            Some(site.is(&["constexpr_affine_dequantize"]) || is_byte_cast()?)
        }),
    ),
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
    .warning_on(1..=4),
];

fn runtime_conv_batch(site: &Site) -> Option<usize> {
    let weight = site.of(&["conv"])?.op.arg("weight")?;
    site.shape("x")?.first().copied().filter(|_| !site.graph.is_baked(weight))
}

fn is_reduction(site: Site) -> bool {
    site.op.kind.starts_with("reduce_")
}

/// Looks back through up to `steps` ops that scale or shift, as a norm's mean and epsilon do.
fn follows_reduction(site: Site, steps: usize) -> bool {
    site.sources().any(|source| {
        is_reduction(source)
            || (steps > 0 && source.is(&["add", "mul", "real_div"]) && follows_reduction(source, steps - 1))
    })
}

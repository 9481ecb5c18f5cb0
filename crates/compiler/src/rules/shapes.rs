//! Limits on tensors, kernels and windows.

use super::site::Site;
use super::{ALL, LATEST, MAX_CHANNELS, MAX_EXTENT, Rule, Test};

const TILE: &str = "split the tensor into tiles";
const TURN: &str = "put the long side on the height";
const CONVS: &[&str] = &["conv", "conv_transpose"];

pub const RULES: &[Rule] = &[
    Rule::new(
        "R-RANK",
        ["a tensor has at most 5 axes", "fold axes together", "ane-guide and ANEForge on M1 and M5"],
        Test::Tensor(|ty| ty.rank() > 5),
    )
    .error_on(ALL),
    Rule::new(
        "R-RANK",
        [
            "conv needs 4 axes, and matmul and linear take at most 4",
            "reshape the operands",
            "ane-guide and ANEForge on M1 and M5",
        ],
        Test::Op(|site| match site.is(CONVS) {
            true => Some(site.result()?.rank() < 4),
            false => Some(site.of(&["matmul", "linear"])?.result()?.rank() > 4),
        }),
    )
    .error_on(ALL),
    Rule::new(
        "R-ZERO-DIM",
        ["every dimension must be at least 1", "remove the empty tensor", "ane-guide on M1"],
        Test::Tensor(|ty| ty.count() == 0),
    )
    .error_on(ALL),
    Rule::new(
        "R-DIM",
        ["height and width are at most 16384", TILE, "ane-guide on M1 and M2; the compiler's tables for M3"],
        Test::Tensor(|ty| ty.shape.iter().rev().take(2).any(|&extent| extent > MAX_EXTENT)),
    )
    .only_on(1..=3),
    Rule::new(
        "R-DIM",
        ["height and width are at most 65536", TILE, "ane-guide on M5; the compiler's tables for M4"],
        Test::Tensor(|ty| ty.shape.iter().rev().take(2).any(|&extent| extent > 65536)),
    )
    .only_on(4..=LATEST),
    Rule::new(
        "R-CHANNELS",
        ["channels and batch are at most 65536", TILE, "ane-guide on M1 and M2, and the compiler's tables"],
        Test::Tensor(|ty| ty.shape.iter().rev().skip(2).any(|&extent| extent > MAX_CHANNELS)),
    )
    .error_on(ALL),
    Rule::new(
        "R-KERNEL-W",
        ["a kernel is at most 13 wide", TURN, "ane-guide on M1; ANEForge keeps to it up to M3"],
        Test::Op(|site| Some(kernel(site)?[1] > 13)),
    )
    .only_on(1..=3),
    Rule::new(
        "R-KERNEL-W",
        ["a kernel is at most 15 wide", TURN, "ane-guide and ANEForge on M5"],
        Test::Op(|site| Some(kernel(site)?[1] > 15)),
    )
    .only_on(4..=LATEST),
    Rule::new(
        "R-KERNEL-H",
        [
            "a kernel is at most 29 high, and no higher than its input",
            "split the kernel, or pad first",
            "ane-guide on M1",
        ],
        Test::Op(|site| {
            let input = if site.is(&["conv"]) { *site.shape("x")?.get(2)? } else { usize::MAX };
            Some(kernel(site)?[0] > input.min(29))
        }),
    )
    .error_on(1..=1),
    Rule::new(
        "R-GROUPS",
        ["`groups` must divide both channel counts", "choose a common divisor", "ane-guide on M1"],
        Test::Op(|site| {
            let groups = site.of(CONVS)?.number("groups")? as usize;
            let channels = [site.shape("x")?.get(1)?, site.result()?.shape.get(1)?];
            Some(channels.iter().any(|count| !count.is_multiple_of(groups)))
        }),
    )
    .error_on(ALL),
    Rule::new(
        "R-CONV3D",
        [
            "a convolution in three dimensions never compiles",
            "add up 2-D ones",
            "ane-guide, for every target",
        ],
        Test::Op(|site| Some(site.of(CONVS)?.result()?.rank() == 5)),
    )
    .error_on(ALL),
    Rule::new(
        "R-POOL",
        [
            "a pooling window above 13 may not compile",
            "pool in stages, or use a reduction for a whole plane",
            "hollance/neural-engine; ane-guide gives both 29 and 128 for M1",
        ],
        Test::Op(|site| {
            let sizes = site.of(&["avg_pool", "max_pool", "l2_pool"])?.numbers("kernel_sizes")?;
            Some(sizes.iter().any(|&size| size > 13.0))
        }),
    ),
    Rule::new(
        "R-PAD",
        ["pad covers height and width only", "concat a constant instead", "ane-guide, from the M1's tables"],
        Test::Op(|site| Some(site.of(&["pad"])?.numbers("pad")?.iter().rev().skip(4).any(|&pad| pad != 0.0))),
    )
    .error_on(1..=1),
    Rule::new(
        "R-PAD",
        [
            "reflect and symmetric padding need an M2 or later",
            "concat slices, or pad with a constant",
            "ane-guide on M1",
        ],
        Test::Op(|site| Some(matches!(site.of(&["pad"])?.text("mode")?, "reflect" | "symmetric"))),
    )
    .only_on(1..=1),
    Rule::new(
        "R-ARG",
        ["argmin and argmax reduce at most 2048 elements", "do it on the host", "ane-guide on M1"],
        Test::Op(|site| Some(axis_length(site.of(&["reduce_argmax", "reduce_argmin"])?)? > 2048)),
    )
    .error_on(1..=1),
    Rule::new(
        "R-SOFTMAX-POW2",
        [
            "a softmax whose axis is no power of two may not compile",
            "pad the axis, and mask the padding",
            "Espresso on M3 Max with macOS 15; maderix/ANE and ANEForge run other lengths",
        ],
        Test::Op(|site| Some(!axis_length(site.of(&["softmax"])?)?.is_power_of_two())),
    ),
];

/// A 2-D convolution kernel's height and width.
fn kernel(site: &Site) -> Option<[usize; 2]> {
    site.of(CONVS)?.shape("weight")?.get(2..)?.try_into().ok()
}

fn axis_length(site: Site) -> Option<usize> {
    let shape = site.shape("x")?;
    Some(shape[anekit_mil::shape::axis(site.number("axis").unwrap_or(-1.0) as i64, shape.len()).ok()?])
}

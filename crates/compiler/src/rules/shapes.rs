//! Limits on tensors, kernels and windows.

use anekit_mil::{Defect, OpKind};

use super::site::Site;
use super::{ALL, MAX_CHANNELS, MAX_DEPTH, MAX_EXTENT, MAX_POOL_WIDTH, Rule, Test};

const TILE: &str = "split the tensor into tiles";
const TURN: &str = "put the long side on the height";
const CONVS: &[OpKind] = &[OpKind::Conv, OpKind::ConvTranspose];
const SPLIT_SUM: &str = "split the summed axis, and add the parts";

pub const SOFTMAX_LENGTH: Rule = Rule::new(
    "R-SOFTMAX-POW2",
    [
        "a softmax whose axis is no power of two may not compile",
        "pad the axis, and mask the padding",
        "Espresso on M3 Max with macOS 15; maderix/ANE and ANEForge run other lengths on other chips",
    ],
    Test::Op(|site| Some(!axis_length(site.of(&[OpKind::Softmax])?)?.is_power_of_two())),
)
.warning_on(&[3]);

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
            "matmul and linear take at most 4 axes",
            "reshape the operands",
            "ane-guide and ANEForge on M1 and M5",
        ],
        Test::Op(|site| Some(site.of(&[OpKind::Matmul, OpKind::Linear])?.result()?.rank() > 4)),
    )
    .error_on(ALL),
    Rule::new(
        "R-ZERO-DIM",
        ["every dimension must be at least 1", "remove the empty tensor", "ane-guide on M1"],
        Test::Tensor(|ty| ty.count() == 0),
    )
    .read_as(Defect::NegativeDimension)
    .error_on(ALL),
    Rule::new(
        "R-DIM",
        ["height and width are at most 16384", TILE, "ane-guide on M1 and M2; the compiler's tables for M3"],
        Test::Tensor(|ty| ty.shape.iter().rev().take(2).any(|&extent| extent > MAX_EXTENT)),
    )
    .only_on(&[1, 2, 3]),
    Rule::new(
        "R-DIM",
        ["height and width are at most 65536", TILE, "ane-guide on M5; the M6 study on M4 and M6"],
        Test::Tensor(|ty| ty.shape.iter().rev().take(2).any(|&extent| extent > 65536)),
    )
    .only_on(&[4, 5, 6]),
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
    .only_on(&[1, 2, 3]),
    Rule::new(
        "R-KERNEL-W",
        ["a kernel is at most 15 wide", TURN, "ane-guide and ANEForge on M5; the M6 study on M4 and M6"],
        Test::Op(|site| Some(kernel(site)?[1] > 15)),
    )
    .only_on(&[4, 5, 6]),
    Rule::new(
        "R-KERNEL-H",
        [
            "a kernel is at most 29 high, and no higher than its input",
            "split the kernel, or pad first",
            "ane-guide on M1",
        ],
        Test::Op(|site| {
            let input = if site.is(&[OpKind::Conv]) { *site.shape("x")?.get(2)? } else { usize::MAX };
            let is_planar = site.shape("x")?.len() == 4;
            Some(is_planar && kernel(site)?[0] > input.min(29))
        }),
    )
    .error_on(&[1])
    .warning_on(&[2, 3]),
    Rule::new(
        "R-KERNEL-H",
        ["a kernel is at most 31 high", "split the kernel", "the M6 study on M4 and M6"],
        Test::Op(|site| Some(kernel(site)?[0] > 31)),
    )
    .only_on(&[2, 3, 4, 5, 6]),
    Rule::new(
        "R-DEPTH",
        ["a matmul sums at most 32768 terms", SPLIT_SUM, "the M6 study on M4 and M6"],
        Test::Op(|site| Some(site.matrices()?[1] > MAX_DEPTH)),
    )
    .error_on(ALL),
    Rule::new(
        "R-DEPTH",
        [
            "a conv or linear that sums more than 32768 terms may not compile",
            SPLIT_SUM,
            "inferred from matmul; the M6 study runs deeper ones in int8 alone",
        ],
        Test::Op(|site| {
            let weight = site.of(&[OpKind::Conv, OpKind::Linear])?.shape("weight")?;
            Some(weight.iter().skip(1).product::<usize>() > MAX_DEPTH)
        }),
    ),
    Rule::new(
        "R-DEPTH",
        [
            "a matmul of 128 rows by a constant fails at 8192 terms",
            SPLIT_SUM,
            "mil-hwx-compiler on M1 and M2, where 32 and 256 rows pass",
        ],
        Test::Op(|site| {
            let [rows, depth, _] = site.matrices()?;
            Some(site.is_baked("y") && rows == 128 && depth >= 8192)
        }),
    )
    .error_on(&[1, 2]),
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
            "a convolution in three dimensions does not compile",
            "add up 2-D ones",
            "ane-guide, for every target; the M6 study saw Core ML's planner allow it on M4",
        ],
        Test::Op(|site| Some(site.of(CONVS)?.result()?.rank() == 5)),
    )
    .error_on(&[1, 2, 3]),
    Rule::new(
        "R-POOL",
        [
            "a max pool is at most 8 wide, unless it takes the whole width",
            "pool in stages",
            "the M6 study on M4 and M6; ane-guide reports wider ones on M1",
        ],
        Test::Op(|site| {
            let width = *site.of(&[OpKind::MaxPool])?.numbers("kernel_sizes")?.last()? as usize;
            Some(width > MAX_POOL_WIDTH && width != site.ty("x")?.width())
        }),
    )
    .error_on(&[4, 5, 6]),
    Rule::new(
        "R-POOL",
        [
            "a pooling window above 14 may not compile",
            "pool in stages, or use a reduction for a whole plane",
            "hollance/neural-engine gives 13, and the M6 study compiles 14; ane-guide gives both 29 and 128 for M1",
        ],
        Test::Op(|site| {
            let sizes =
                site.of(&[OpKind::AvgPool, OpKind::MaxPool, OpKind::L2Pool])?.numbers("kernel_sizes")?;
            Some(sizes.iter().any(|&size| size > 14.0))
        }),
    ),
    Rule::new(
        "R-PAD",
        [
            "pad covers height and width only",
            "concat a constant instead",
            "ane-guide, from the M1's tables; channels pass on M4 and M5",
        ],
        Test::Op(|site| {
            Some(site.of(&[OpKind::Pad])?.numbers("pad")?.iter().rev().skip(4).any(|&pad| pad != 0.0))
        }),
    )
    .error_on(&[1])
    .warning_on(&[2, 3]),
    Rule::new(
        "R-PAD",
        [
            "reflect and symmetric padding may need an M2 or later",
            "concat slices, or pad with a constant",
            "ane-guide on M1; AppleNeuralEngine.jl runs reflection there, and did not compare its values",
        ],
        Test::Op(|site| Some(matches!(site.of(&[OpKind::Pad])?.text("mode")?, "reflect" | "symmetric"))),
    )
    .warning_on(&[1]),
    Rule::new(
        "R-ARG",
        ["argmin and argmax reduce at most 2048 elements", "do it on the host", "ane-guide on M1"],
        Test::Op(|site| Some(axis_length(site.of(&[OpKind::ReduceArgmax, OpKind::ReduceArgmin])?)? > 2048)),
    )
    .error_on(&[1]),
    SOFTMAX_LENGTH,
];

/// A convolution kernel's height and width. One of a single axis lies along the width.
fn kernel(site: &Site) -> Option<[usize; 2]> {
    match *site.of(CONVS)?.shape("weight")? {
        [_, _, width] => Some([1, width]),
        [_, _, height, width] => Some([height, width]),
        _ => None,
    }
}

fn axis_length(site: Site) -> Option<usize> {
    let shape = site.shape("x")?;
    Some(shape[anekit_mil::shape::axis(site.number("axis").unwrap_or(-1.0) as i64, shape.len()).ok()?])
}

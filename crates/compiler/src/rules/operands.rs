//! Operands and readers that an op does not take, although it takes others.

use anekit_mil::OpKind;
use anekit_mil::ops::{Class, layout};

use super::site::Site;
use super::{ALL, Rule, Test};

pub const ROUNDINGS: &[OpKind] = &[OpKind::Floor, OpKind::Ceil, OpKind::Round];

pub const RULES: &[Rule] = &[
    Rule::new(
        "R-CONST-DIVISOR",
        [
            "real_div by a constant tensor does not compile",
            "multiply by its reciprocal",
            "mil-hwx-compiler on M1 to M5, with a weight file that may be at fault",
        ],
        Test::Op(|site| has_constant_tensor(site.of(&[OpKind::RealDiv])?)),
    )
    .error_on(ALL),
    Rule::new(
        "R-CONST-EXPONENT",
        [
            "pow by a constant tensor does not compile",
            "use a scalar, or an exponent that is computed",
            "qwen-ane on M5 Max",
        ],
        Test::Op(|site| has_constant_tensor(site.of(&[OpKind::Pow])?)),
    )
    .error_on(&[5]),
    Rule::new(
        "R-ROUND-SCALE",
        [
            "mul by one number is dropped after floor, ceil or round",
            "give the factor the full shape",
            "ANEForge on M5",
        ],
        Test::Op(scales_a_rounding),
    )
    .error_on(&[5]),
    Rule::new(
        "R-MATMUL-1X1",
        ["a matmul of 1x1 matrices does not compile", "write mul", "qwen-ane on M5 Max"],
        Test::Op(|site| Some(site.matrices()? == [1, 1, 1] && !site.is_baked("y"))),
    )
    .error_on(&[5]),
    Rule::new(
        "R-MATMUL-SAME",
        ["a matmul of a tensor with itself may not compile", "multiply one side by 1", "qwen-ane on M5 Max"],
        Test::Op(|site| Some(site.of(&[OpKind::Matmul])?.op.arg("x") == site.op.arg("y"))),
    ),
    Rule::new(
        "R-CONCAT-CONST",
        [
            "a concat with two constants may not compile",
            "join two parts at a time",
            "ANEForge, once a second axis is padded so",
        ],
        Test::Op(|site| {
            let parts = site.of(&[OpKind::Concat])?.op.list("values");
            Some(parts.iter().filter(|&&part| site.graph.is_baked(part)).count() > 1)
        }),
    ),
    Rule::new(
        "R-CONCAT-SLICES",
        [
            "a concat of two slices that start at the same place of one tensor may fail, or be wrong",
            "multiply one of them by 1",
            "AppleNeuralEngine.jl",
        ],
        Test::Op(joins_slices_of_one_start),
    ),
    Rule::new(
        "R-OUT-READ",
        [
            "an output that another op reads may come back as NaN",
            "return it through identity",
            "qwen-ane on M5 Max; Espresso runs such programs on M3 Max",
        ],
        Test::Port(|graph, port| graph.producer(port).is_some() && !graph.readers(port).is_empty()),
    )
    .warning_on(&[5]),
];

fn has_constant_tensor(site: Site) -> Option<bool> {
    Some(site.is_baked("y") && site.ty("y")?.count() > 1)
}

fn scales_a_rounding(site: &Site) -> Option<bool> {
    let scales_rounding = |[rounded, factor]: [&str; 2]| {
        let is_number = site.is_baked(factor) && site.ty(factor).is_some_and(|ty| ty.count() == 1);
        is_number && site.source(rounded).is_some_and(|source| source.is(ROUNDINGS))
    };
    Some(site.is(&[OpKind::Mul]) && [["x", "y"], ["y", "x"]].into_iter().any(scales_rounding))
}

fn joins_slices_of_one_start(site: &Site) -> Option<bool> {
    let start = |&part| {
        let slice = site.graph.site(site.graph.producer(part)?);
        if !slice.op.kind.is(Class::Slice) {
            return None;
        }
        let spans = layout::spans(&slice.call()?).ok()?;
        Some((slice.op.arg("x")?, spans.iter().map(|span| span.start).collect::<Vec<_>>()))
    };
    let mut starts: Vec<_> = site.of(&[OpKind::Concat])?.op.list("values").iter().filter_map(start).collect();
    starts.sort();
    Some(starts.windows(2).any(|pair| pair[0] == pair[1]))
}

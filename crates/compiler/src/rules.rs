//! What a program must obey to run on the engine, one row to a rule.
//!
//! The planner keeps an op on the host when its lowering would break a rule, and no program reaches a
//! device, real or simulated, without passing them. Nobody here has measured any of this: each row
//! names the project that did.

use std::ops::RangeInclusive;

use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::{Call, layout};
use anekit_mil::{DType, Error, Function, Op, Result, TensorType, ValueId};

use crate::Chip;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The program would be rejected.
    Error,
    /// The program runs, but some values come out wrong.
    Warning,
}

pub struct Rule {
    pub id: &'static str,
    pub severity: Severity,
    pub generations: RangeInclusive<u8>,
    pub statement: &'static str,
    pub fix: &'static str,
    pub evidence: &'static str,
    test: Test,
}

/// Says whether something breaks the rule.
enum Test {
    /// Given the type of each input and of each computed value.
    Tensor(fn(&TensorType) -> bool),
    Port(fn(&TensorType) -> bool),
    Op(fn(&Call) -> bool),
    Function(fn(&Function) -> bool),
}

/// The greatest height, width or matmul extent that every chip takes.
pub const MAX_EXTENT: usize = 16384;
pub const MAX_CHANNELS: usize = 65536;
/// The most weight bytes in one program.
pub const MAX_PROGRAM_BYTES: usize = 2_000_000_000;
/// The smallest surface that every report agrees will work (R-MIN-SURFACE, measured by Orion).
pub const MIN_SURFACE_BYTES: usize = 49_152;

const ALL: RangeInclusive<u8> = 1..=Chip::LATEST_GENERATION;
const GUIDE: &str = "sbryngelson/ane-guide";
const FORGE: &str = "sbryngelson/ANEForge";
const ORION: &str = "mechramc/Orion";

const fn error(
    id: &'static str,
    generations: RangeInclusive<u8>,
    evidence: &'static str,
    [statement, fix]: [&'static str; 2],
    test: Test,
) -> Rule {
    Rule { id, severity: Severity::Error, generations, statement, fix, evidence, test }
}

/// Lowering steers round this rule, and the simulator reproduces it.
pub const SLICE_SATURATION: Rule = Rule {
    id: "R-SLICE-SAT",
    severity: Severity::Warning,
    generations: 1..=3,
    statement: "a slice that starts past 0 on the last axis turns magnitudes above 4094 into infinity",
    fix: "transpose, and slice another axis",
    evidence: "sbryngelson/ANEForge on M1 and M2; assumed for M3",
    test: Test::Op(is_offset_width_slice),
};

pub static RULES: &[Rule] = &[
    error(
        "R-RANK",
        ALL,
        GUIDE,
        ["a tensor has at most 5 axes", "fold axes together"],
        Test::Tensor(|ty| ty.rank() > 5),
    ),
    error(
        "R-RANK",
        ALL,
        GUIDE,
        ["conv needs 4 axes, and matmul and linear take at most 4", "reshape the operands"],
        Test::Op(|call| match call.op.kind.as_str() {
            "conv" => call.result_type().rank() != 4,
            "matmul" | "linear" => call.result_type().rank() > 4,
            _ => false,
        }),
    ),
    error(
        "R-ZERO-DIM",
        ALL,
        GUIDE,
        ["no dimension may be 0", "remove the empty tensor"],
        Test::Tensor(|ty| ty.count() == 0),
    ),
    error(
        "R-DIM",
        1..=3,
        GUIDE,
        ["height and width are at most 16384", "split the tensor into tiles"],
        Test::Tensor(|ty| ty.shape.iter().rev().take(2).any(|&extent| extent > MAX_EXTENT)),
    ),
    error(
        "R-DIM",
        4..=Chip::LATEST_GENERATION,
        GUIDE,
        ["height and width are at most 65536", "split the tensor into tiles"],
        Test::Tensor(|ty| ty.shape.iter().rev().take(2).any(|&extent| extent > 65536)),
    ),
    error(
        "R-CHANNELS",
        ALL,
        GUIDE,
        ["channels and batch are at most 65536", "split the tensor into tiles"],
        Test::Tensor(|ty| ty.shape.iter().rev().skip(2).any(|&extent| extent > MAX_CHANNELS)),
    ),
    error(
        "R-IO-DTYPE",
        ALL,
        GUIDE,
        ["inputs and outputs are fp16, or fp32 with a cast", "convert the data on the host"],
        Test::Port(|ty| !matches!(ty.dtype, DType::Fp16 | DType::Fp32)),
    ),
    error(
        "R-DTYPE",
        ALL,
        GUIDE,
        ["all arithmetic is fp16", "cast to fp16 after the inputs and back before the outputs"],
        Test::Op(|call| match call.result_type().dtype {
            DType::Fp16 => false,
            DType::Fp32 => call.op.kind != "cast",
            _ => true,
        }),
    ),
    error(
        "R-CONV-BIAS",
        ALL,
        ORION,
        ["conv takes no bias", "follow it with an add"],
        Test::Op(|call| call.op.kind == "conv" && call.has("bias")),
    ),
    error(
        "R-KERNEL-W",
        1..=3,
        FORGE,
        ["a kernel is at most 13 wide", "put the long side on the height"],
        Test::Op(|call| conv(call).is_some_and(|conv| conv.width.size > 13)),
    ),
    error(
        "R-KERNEL-W",
        4..=Chip::LATEST_GENERATION,
        FORGE,
        ["a kernel is at most 15 wide", "put the long side on the height"],
        Test::Op(|call| conv(call).is_some_and(|conv| conv.width.size > 15)),
    ),
    error(
        "R-KERNEL-H",
        1..=1,
        GUIDE,
        ["a kernel is at most 29 high, and no higher than its input", "split the kernel"],
        Test::Op(|call| conv(call).is_some_and(|conv| conv.height.size > conv.height.input.min(29))),
    ),
    error(
        "R-TRIG",
        1..=2,
        FORGE,
        ["sin and cos need an M3 or later", "pass a table in"],
        Test::Op(|call| matches!(call.op.kind.as_str(), "sin" | "cos")),
    ),
    error(
        "R-STATE",
        ALL,
        FORGE,
        ["state does not compile", "pass it as an input and an output"],
        Test::Function(|function| function.states().next().is_some()),
    ),
    error(
        "R-EMPTY",
        ALL,
        FORGE,
        ["a body with no op crashes the compiler", "multiply by 1"],
        Test::Function(|function| function.computations().next().is_none()),
    ),
    error(
        "R-PROGRAM-SIZE",
        ALL,
        FORGE,
        ["a program holds about 2 GB of weights at most", "use fewer layers per program"],
        Test::Function(|function| {
            let constants = (0..function.values.len()).filter_map(|value| function.constant(ValueId(value)));
            constants.map(|tensor| tensor.bytes().len()).sum::<usize>() > MAX_PROGRAM_BYTES
        }),
    ),
    error(
        "R-PORTS",
        ALL,
        "the framework's request check, as decompiled",
        ["a request has from 1 to 255 inputs, and at most 255 outputs", "use fewer layers per program"],
        Test::Function(|function| {
            !(1..=255).contains(&function.body.inputs.len()) || function.body.outputs.len() > 255
        }),
    ),
    SLICE_SATURATION,
];

fn conv(call: &Call) -> Option<Conv> {
    Conv::of(call).ok().filter(|_| call.op.kind == "conv")
}

pub fn is_offset_width_slice(call: &Call) -> bool {
    layout::is_slice(&call.op.kind)
        && layout::spans(call).is_ok_and(|spans| spans.last().is_some_and(|span| span.start > 0))
}

impl Rule {
    pub fn applies_to(&self, chip: Chip) -> bool {
        self.generations.contains(&chip.generation())
    }
}

pub struct Finding {
    pub rule: &'static Rule,
    /// The op or value at fault.
    pub place: String,
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {} ({}); {}", self.place, self.rule.statement, self.rule.id, self.rule.fix)
    }
}

/// Every rule that a function of fixed shapes breaks on `chip`.
pub fn check(function: &Function, chip: Chip) -> Vec<Finding> {
    let body = &function.body;
    let ops = || function.computations().filter(|op| !op.results.is_empty());
    let value = |&id: &ValueId| format!("`{}` is {}", function[id].name, function.ty(id));
    let result = |op: &Op| format!("{} is {}", function.describe(op), function.ty(op.results[0]));
    let mut findings = Vec::new();
    for rule in RULES.iter().filter(|rule| rule.applies_to(chip)) {
        let places: Vec<String> = match rule.test {
            Test::Tensor(breaks) => {
                let inputs = body.inputs.iter().filter(|&&id| breaks(function.ty(id))).map(value);
                inputs
                    .chain(
                        ops().filter(|op| op.results.iter().any(|&id| breaks(function.ty(id)))).map(result),
                    )
                    .collect()
            }
            Test::Port(breaks) => body
                .inputs
                .iter()
                .chain(&body.outputs)
                .filter(|&&id| breaks(function.ty(id)))
                .map(value)
                .collect(),
            Test::Op(breaks) => ops().filter(|op| breaks(&Call::new(function, op))).map(result).collect(),
            Test::Function(breaks) => {
                breaks(function).then(|| format!("function `{}`", function.name)).into_iter().collect()
            }
        };
        findings.extend(places.into_iter().map(|place| Finding { rule, place }));
    }
    findings
}

/// Fails, listing the first few errors, if the chip would reject the function.
pub fn enforce(function: &Function, chip: Chip) -> Result<()> {
    let errors = check(function, chip).into_iter().filter(|finding| finding.rule.severity == Severity::Error);
    let lines: Vec<_> = errors.take(10).map(|finding| format!("\n  {finding}")).collect();
    if lines.is_empty() {
        Ok(())
    } else {
        Err(Error::input(format!("the engine of an {chip} would reject this program:{}", lines.concat())))
    }
}

//! Rules on a program's ports, its text and its weight files.

use anekit_mil::device::Layout;
use anekit_mil::{DType, Defect, Function, OpKind, TensorType, Type, ValueId};

use super::site::Graph;
use super::support::RANKINGS;
use super::{ALL, MAX_PROGRAM_BYTES, MIN_SURFACE_BYTES, Rule, Test};

const BY_NAME: &str =
    "use names whose sorted and declared orders agree; anekit's runtime binds ports by name";
const ONE_SIZE: &str = "allocate each at the largest size, as anekit's runtime does";
const STRIDED: &str = "make the width a multiple of 64; anekit's runtime copies through the row stride";

pub const RULES: &[Rule] = &[
    Rule::new(
        "R-IN-ORDER",
        ["input surfaces bind in alphabetical order of name, not as declared", BY_NAME, "Orion on M4 Max"],
        Test::Function(|function| is_unsorted(function, &function.body.inputs)),
    ),
    Rule::new(
        "R-OUT-ORDER",
        ["output surfaces bind in alphabetical order of name, not as returned", BY_NAME, "Orion on M4 Max"],
        Test::Function(|function| is_unsorted(function, &function.body.outputs)),
    ),
    Rule::new(
        "R-MULTI-IN",
        [
            "a request with several inputs may fail with status 0x1d",
            "pack them into one input, or give them sorted names and equal allocations",
            "maderix/ANE on M4; three other projects pass several",
        ],
        Test::Function(|function| function.arguments().count() > 1),
    ),
    Rule::new(
        "R-IN-SIZE",
        [
            "all input surfaces may need one allocation size",
            ONE_SIZE,
            "Orion on M4 Max; computer-graphics-tools/ane passes unequal ones",
        ],
        Test::Function(|function| has_unequal_sizes(function, &function.body.inputs)),
    ),
    Rule::new(
        "R-OUT-SIZE",
        ["all output surfaces need one allocation size", ONE_SIZE, "Orion on M4 Max"],
        Test::Function(|function| has_unequal_sizes(function, &function.body.outputs)),
    ),
    Rule::new(
        "R-MIN-WIDTH",
        [
            "a port narrower than 64 may fail with status 0x1d",
            STRIDED,
            "Orion (16), Espresso (32) and computer-graphics-tools/ane (64); ANEForge takes any width",
        ],
        Test::Port(|graph, port| graph.ty(port).is_some_and(|ty| ty.width() < 64)),
    ),
    Rule::new(
        "R-WIDTH-ALIGN",
        [
            "a port whose width is no multiple of 16 has padded rows",
            STRIDED,
            "rustane on M4 Max; maderix/ANE on M5",
        ],
        Test::Port(|graph, port| graph.ty(port).is_some_and(|ty| !ty.width().is_multiple_of(16))),
    ),
    Rule::new(
        "R-MIN-SURFACE",
        [
            "a surface under 49,152 bytes may fail with status 0x1d",
            "allocate at least that much, as anekit's runtime does",
            "Orion on M4 Max; maderix/ANE ran a smaller one on M5",
        ],
        Test::Port(|graph, port| graph.ty(port).is_some_and(|ty| bytes(ty) < MIN_SURFACE_BYTES)),
    ),
    Rule::new(
        "R-IO-DTYPE",
        [
            "ports are fp16, fp32 with a cast, boolean inputs, uint16 indices, or uint8 that only feeds a dequantize",
            "convert the data on the host",
            "maderix/ANE, Orion and ane-guide on M1 to M5; mil-hwx-compiler for booleans, on M1 and M2",
        ],
        Test::Port(has_wrong_type),
    )
    .error_on(ALL),
    Rule::new(
        "R-PORTS",
        [
            "a request has from 1 to 255 inputs, and at most 255 outputs",
            "use fewer layers per program",
            "the framework's request check, as decompiled",
        ],
        Test::Function(|function| {
            !(1..=255).contains(&function.body.inputs.len()) || function.body.outputs.len() > 255
        }),
    )
    .error_on(ALL),
    Rule::new(
        "R-STATIC",
        [
            "every dimension must be a constant",
            "compile one program for each shape, as anekit does when it lowers a model",
            "ane-guide on M1",
        ],
        Test::Port(|graph, port| matches!(graph.function[port].ty, Type::Flexible(..))),
    )
    .error_on(ALL),
    Rule::new(
        "R-EMPTY",
        ["a body with no op crashes the compiler", "multiply by 1", "ANEForge"],
        Test::Function(|function| function.computations().next().is_none()),
    )
    .error_on(ALL),
    Rule::new(
        "R-UNREAD-INPUT",
        ["an input that nothing reads does not compile", "remove it", "the M6 study on M6"],
        Test::Port(|graph, port| {
            let is_returned = graph.function.body.outputs.contains(&port);
            graph.readers(port).is_empty() && !is_returned
        }),
    )
    .error_on(&[6]),
    Rule::new(
        "R-PROGRAM-SIZE",
        [
            "a program holds under 4 GiB of weights",
            "use fewer layers per program",
            "oMLX on M3 Ultra, and qwen-ane on M5 Max",
        ],
        Test::Function(|function| weight_bytes(function) >= 4 << 30),
    )
    .error_on(ALL),
    Rule::new(
        "R-PROGRAM-SIZE",
        [
            "more than 2 GB of weights may not compile",
            "use fewer layers per program",
            "ANEForge and Anemll; oMLX loads 3.75 GiB in many functions on M3 Ultra",
        ],
        Test::Function(|function| (MAX_PROGRAM_BYTES + 1..4 << 30).contains(&weight_bytes(function))),
    ),
    unreadable(
        "R-LIVE-OUT", Defect::UndefinedOutput,
        ["every returned name must be a live value", "return a value that the body makes", "Orion on M4 Max"],
    ),
    unreadable(
        "R-PIXEL", Defect::PixelBuffer,
        [
            "a pixel-buffer input does not compile",
            "take uint8, and dequantize it in the graph",
            "ane-guide on M1",
        ],
    ),
    unreadable(
        "R-CONST-ATTR", Defect::UntypedLiteral,
        ["a bare literal is no argument", "use a named const for each", "Orion on M4 Max"],
    ),
    unreadable(
        "R-BLOB-OFFSET", Defect::BlobOffset,
        [
            "a BLOBFILE's offset names the blob's 64-byte record, not its data",
            "subtract 64; the first record is at 64",
            "Orion on M4 Max, and ANEForge",
        ],
    ),
    unreadable(
        "R-BLOB-HEADER", Defect::BlobHeader,
        [
            "a blob's record must give its true length and position",
            "write the byte count at 8 and the data's offset in the file at 16, each as a u64",
            "inferred from maderix/ANE's failures on M1 and M3",
        ],
    ),
];

const fn unreadable(id: &'static str, defect: Defect, texts: [&'static str; 3]) -> Rule {
    Rule::new(id, texts, Test::Reading).read_as(defect).error_on(ALL)
}

fn bytes(ty: &TensorType) -> usize {
    ty.dtype.bytes(ty.count())
}

fn weight_bytes(function: &Function) -> usize {
    let constants = function.values.iter().filter(|value| value.constant.is_some());
    constants.filter_map(|value| value.ty.tensor()).map(bytes).sum()
}

fn is_unsorted(function: &Function, ports: &[ValueId]) -> bool {
    !ports.is_sorted_by_key(|&port| &function[port].name)
}

fn has_unequal_sizes(function: &Function, ports: &[ValueId]) -> bool {
    let padded =
        |ty: &TensorType| ty.rows() * ty.dtype.bytes(ty.width()).next_multiple_of(Layout::ROW_ALIGNMENT);
    let mut sizes = ports.iter().filter_map(|&port| function[port].ty.tensor()).map(padded);
    sizes.next().is_some_and(|first| sizes.any(|size| size != first))
}

fn has_wrong_type(graph: &Graph, port: ValueId) -> bool {
    let ty = &graph.function[port].ty;
    match ty.dims() {
        Some((DType::Fp16 | DType::Fp32, _)) => false,
        Some((DType::Bool, _)) => graph.producer(port).is_some(),
        Some((DType::UInt16, _)) => match graph.producer(port) {
            Some(producer) => !graph.site(producer).is(RANKINGS),
            None => graph.readers(port).iter().any(|op| op.kind != OpKind::Gather),
        },
        Some((DType::UInt8, _)) => {
            graph.producer(port).is_some()
                || graph.readers(port).iter().any(|op| op.kind != OpKind::Dequantize)
        }
        // A state has a rule of its own.
        _ => !ty.is_state(),
    }
}

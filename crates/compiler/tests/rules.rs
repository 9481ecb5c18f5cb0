//! The rule table: each rule fires just past its limit, and the manual lists them all.

use anekit_compiler::Chip;
use anekit_compiler::rules::{RULES, check};
use anekit_mil::{Builder, DType, Tensor, TensorType, Type, args};

/// The rules that a program of one op breaks.
fn broken(
    chip: &str,
    input: impl Into<Type>,
    kind: &str,
    mut operands: Vec<(&str, anekit_mil::Arg)>,
) -> Vec<&'static str> {
    let mut builder = Builder::new("main");
    operands.extend(args![x = builder.input("x", input).unwrap()]);
    let y = builder.op(kind, operands).unwrap();
    builder.output("y", y).unwrap();
    let mut ids: Vec<_> =
        check(&builder.finish(), chip.parse().unwrap()).iter().map(|finding| finding.rule.id).collect();
    ids.dedup();
    ids
}

fn half(shape: &[usize]) -> TensorType {
    TensorType::new(DType::Fp16, shape)
}

#[test]
fn each_rule_fires_just_past_its_limit() {
    let relu = |chip, shape: &[usize]| broken(chip, half(shape), "relu", vec![]);
    let conv = |chip, [height, width]: [usize; 2], bias: Option<Tensor>| {
        broken(
            chip,
            half(&[1, 1, 32, 32]),
            "conv",
            args![weight = Tensor::zeros(half(&[1, 1, height, width])), bias = bias],
        )
    };
    let slice =
        |chip, start: usize| broken(chip, half(&[8]), "slice_by_size", args![begin = [start], size = [4]]);
    let single = TensorType::new(DType::Fp32, [4]);
    let cast = |to| broken("m4", single.clone(), "cast", args![dtype = to]);
    let weights =
        |rows| broken("m4", half(&[1, 32768]), "linear", args![weight = Tensor::zeros(half(&[rows, 32768]))]);
    let cases: [(_, _, &[_]); 14] = [
        (relu("m4", &[1; 5]), relu("m4", &[1; 6]), &["R-RANK"]),
        (relu("m4", &[1]), relu("m4", &[0]), &["R-ZERO-DIM"]),
        (relu("m3", &[16384]), relu("m3", &[16385]), &["R-DIM"]),
        (relu("m4", &[65536]), relu("m4", &[65537]), &["R-DIM"]),
        (relu("m1", &[65536, 1, 1]), relu("m1", &[65537, 1, 1]), &["R-CHANNELS"]),
        (cast("fp16"), cast("int32"), &["R-IO-DTYPE", "R-DTYPE"]),
        (conv("m1", [1, 13], None), conv("m1", [1, 14], None), &["R-KERNEL-W"]),
        (conv("m5", [1, 15], None), conv("m5", [1, 16], None), &["R-KERNEL-W"]),
        (conv("m1", [29, 1], None), conv("m1", [30, 1], None), &["R-KERNEL-H"]),
        (conv("m4", [1, 1], None), conv("m4", [1, 1], Some(Tensor::zeros(half(&[1])))), &["R-CONV-BIAS"]),
        (broken("m3", half(&[4]), "sin", vec![]), broken("m2", half(&[4]), "sin", vec![]), &["R-TRIG"]),
        ([slice("m3", 0), slice("m4", 1)].concat(), slice("m3", 1), &["R-SLICE-SAT"]),
        (
            relu("m4", &[4]),
            broken("m4", Type::State(Box::new(half(&[4]).into())), "relu", vec![]),
            &["R-STATE"],
        ),
        (weights(30_000), weights(31_000), &["R-PROGRAM-SIZE"]),
    ];
    for (obeying, breaking, expected) in cases {
        assert_eq!((&obeying[..], &breaking[..]), (&[][..], expected));
    }
}

#[test]
fn a_request_has_at_most_255_inputs() {
    let mut builder = Builder::new("main");
    let inputs: Vec<_> =
        (0..255).map(|index| builder.input(&format!("x{index}"), half(&[1])).unwrap()).collect();
    let y = builder.op("relu", args![x = inputs[0]]).unwrap();
    builder.output("y", y).unwrap();
    assert!(check(builder.function(), Chip::DEFAULT).is_empty());
    builder.input("one_more", half(&[1])).unwrap();
    assert_eq!(check(builder.function(), Chip::DEFAULT)[0].rule.id, "R-PORTS");
}

#[test]
fn the_manual_lists_every_rule_and_op() {
    let manual = |page| {
        std::fs::read_to_string(format!("{}/../../docs/{page}.md", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let rows = RULES.iter().map(|rule| {
        let (first, last) = rule.generations.clone().into_inner();
        let chips = if first == last { format!("M{first}") } else { format!("M{first}-M{last}") };
        format!("| {} | {chips} | {} | {} |\n", rule.id, rule.statement, rule.evidence)
    });
    let table: String = rows.collect();
    assert!(manual("engine").contains(&table), "docs/engine.md should hold:\n{table}");
}

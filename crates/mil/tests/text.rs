//! MIL text: round trips, and the messages that bad text gets.

use anekit_mil::text::{parse, print};
use anekit_mil::{Builder, DType, Literal, OpKind, Program, Result, TensorType, args, verify};
use rand::{Rng, SeedableRng};

const SAMPLE: &str = r#"program(1.3)
[buildInfo = dict<string, string>({{"a", "b"}})]
{
    func main<ios18>(state<tensor<fp16, [4]>> cache, tensor<fp16, [?, 4]> input) [Bounds = tuple<string, list<tensor<int32, [2]>, ?>>(("input", [[0, -1]]))] {
            tensor<fp16, [2, 2]> offset = const()[name = string("say \"hi\"\n"), val = tensor<fp16, [2, 2]>([[0x1p-24, -inf], [nan, -0x1.ad8p-5]])];
            tensor<int4, [3]> nibbles = const()[val = tensor<int4, [3]>([-8, 7, -1])];
            tensor<fp16, [4]> w = const()[val = tensor<fp16, [4]>(BLOBFILE(path = string("@model_path/w.bin"), offset = uint64(64)))];
            tensor<fp32, [?, 4]> wide = cast(dtype = string("fp32"), x = input);
            tensor<fp16, [4]> a, bool b = never_heard_of(values = (w, w)) (tensor<fp16, [4]> w) {
                tensor<fp16, [4]> a = relu(x = w);
            } -> (a);
            write_state(data = a, input = cache);
        } -> (wide, b);
}
"#;

fn check(body: &str) -> Result<()> {
    let text =
        format!("program(1.3) {{ func main<ios18>(tensor<fp16, [1, 3, 32, 32]> x) {{\n{body}\n}} -> (y); }}");
    verify(&parse(&text)?.functions[0])
}

#[test]
fn prints_what_it_parsed_in_both_dialects() {
    let mut program = parse(SAMPLE).unwrap();
    verify(&program.functions[0]).unwrap();
    assert_eq!(print(&program), SAMPLE);
    program.dialect = anekit_mil::Dialect::V1_0;
    let old = print(&program);
    assert!(
        old.contains(r#"path = tensor<string, []>("@model_path/w.bin"), offset = tensor<uint64, []>(64)"#)
    );
    assert_eq!(parse(&old).unwrap(), program);
}

#[test]
fn reads_a_bom_crlf_and_comments() {
    let saved = format!("\u{feff}// mine\r\n{}", SAMPLE.replace('\n', "\r\n"));
    assert_eq!(parse(&saved).unwrap(), parse(SAMPLE).unwrap());
}

#[test]
fn a_users_text_cannot_escape_its_string() {
    let mut builder = Builder::new("main");
    let text = "\")];\n evil() \\";
    builder.constant(Literal::Text(text.into()));
    let program = Program::new(vec![builder.finish()]);
    assert_eq!(parse(&print(&program)).unwrap(), program);
    assert!(Builder::new("main").input("a b", TensorType::new(DType::Fp16, [1])).is_err());
}

#[test]
fn faults_name_their_line_and_cause() {
    let cases = [
        (
            "tensor<fp16, [7, 7]> y = reshape(x = x, shape = tensor<int32, [2]>([7, 7]));",
            "[1, 3, 32, 32], which has 3072 elements, to [7, 7]",
        ),
        (
            "tensor<fp16, [1, 3]> y = relu(x = x);",
            "gives fp16 [1, 3, 32, 32], but is declared as tensor<fp16, [1, 3]>",
        ),
        (
            "tensor<fp16, [1, 1, 32, 32]> y = conv(x = x, weight = tensor<fp16, [1, 2, 1, 1]>([1, 2]));",
            "has 3 channels",
        ),
        ("tensor<fp16, [1, -3]> y = relu(x = x);", "a dimension cannot be -3"),
        ("tensor<fp16, [99999999, 99999999]> y = relu(x = x);", "too large"),
        ("fp16 y = relu(x = z);", "`z` is not defined"),
        ("fp16 x = relu(x = x);", "`x` is defined twice"),
        ("fp16 y = relu(x = x, slope = x);", "no parameter `slope`"),
        ("fp16 y = softmax(x = x, axis = -1);", "a literal needs its type"),
        ("int8 y = const()[val = int8(200)];", "expected a value of type int8"),
        ("tensor<int32, [2]> y = const()[val = tensor<int32, [2]>([1])];", "needs 2 entries"),
        ("fp16 y = é", "expected an op"),
    ];
    for (body, expected) in cases {
        let message = check(body).unwrap_err().to_string();
        assert!(message.starts_with("line 2: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn an_error_carries_its_place_as_fields() {
    let error = check("\ntensor<fp16, [1, 3]> y = relu(x = x);").unwrap_err();
    assert_eq!(error.op(), Some(OpKind::Relu));
    assert_eq!(error.value(), Some("y"));
    assert_eq!(error.origin().unwrap().line, Some(3));
    assert!(error.place().unwrap().complaint.to_string().starts_with("gives fp16"), "{error:?}");

    let error = check("tensor<fp16, [1, -3]> y = relu(x = x);").unwrap_err();
    assert_eq!(error.defect(), Some(anekit_mil::Defect::NegativeDimension));
    assert_eq!(error.origin().unwrap().line, Some(2));
}

#[test]
fn each_op_has_a_name_of_its_own() {
    for kind in OpKind::all() {
        assert_eq!(OpKind::from_name(kind.name()), kind);
    }
    let unknown = OpKind::from_name("never_heard_of");
    assert_eq!(unknown.name(), "never_heard_of");
    assert!(unknown.definition().is_none());
    assert_ne!(unknown, OpKind::from_name("nor_this"));
}

#[test]
fn the_builder_checks_types_at_the_call() {
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp32, [2, 3])).unwrap();
    let message = builder.op(OpKind::Matmul, args![x = x, y = x]).unwrap_err().to_string();
    assert!(message.contains("cannot multiply [2, 3] by [2, 3]"), "{message}");
    let product = builder.op(OpKind::Matmul, args![x = x, y = x, transpose_y = true]).unwrap();
    assert_eq!(builder.ty(product).shape, [2, 2]);
}

#[test]
fn deep_nesting_is_refused() {
    let message = parse(&format!("program(1.3) [a = {}", "tuple<".repeat(100_000))).unwrap_err().to_string();
    assert!(message.contains("nest more than 64"), "{message}");
}

#[test]
fn damaged_text_is_refused_or_still_round_trips() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    for _ in 0..5000 {
        let mut letters: Vec<_> = SAMPLE.chars().collect();
        let at = random.random_range(0..letters.len());
        let from = random.random_range(0..letters.len());
        match random.random_range(0..4) {
            0 => letters.truncate(at),
            1 => letters[at] = letters[from],
            2 => letters[at] = '€',
            _ => drop(letters.remove(at)),
        }
        if let Ok(program) = parse(&letters.into_iter().collect::<String>()) {
            assert_eq!(parse(&print(&program)).unwrap(), program);
        }
    }
}

#[test]
fn the_manual_has_the_op_table() {
    let mut tables = String::new();
    for (heading, kinds) in anekit_mil::ops::FAMILIES {
        tables += &format!("### {heading}\n\n| Op | Operands | Constants |\n|---|---|---|\n");
        let mut kinds = kinds.to_vec();
        kinds.sort_by_key(|kind| kind.name());
        for kind in kinds {
            let op = kind.definition().unwrap();
            let listed = |constants: bool| {
                let params = op
                    .params
                    .iter()
                    .filter(|param| (param.role == anekit_mil::ops::Role::Attribute) == constants);
                params
                    .map(|param| format!("{}{}", param.name, if param.required { "" } else { "?" }))
                    .collect::<Vec<_>>()
                    .join(", ")
            };
            tables += &format!("| `{kind}` | {} | {} |\n", listed(false), listed(true));
        }
        tables += "\n";
    }
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/ops.md")).unwrap();
    assert!(manual.trim_end().ends_with(tables.trim_end()), "docs/ops.md should end with:\n{tables}");
}

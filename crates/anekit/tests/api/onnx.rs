//! ONNX files, written here field by field. tests/conformance compares each op with ONNX's own answers.

use std::fs;

use anekit::{Model, Options, Tensor};
use tempfile::TempDir;

use crate::{cpu, message, sim};

const FLOAT: i64 = 1;
const INT64: i64 = 7;

fn varint(number: u64) -> Vec<u8> {
    if number < 128 { vec![number as u8] } else { [vec![number as u8 | 128], varint(number >> 7)].concat() }
}

fn number(tag: u64, number: i64) -> Vec<u8> {
    [varint(tag << 3), varint(number as u64)].concat()
}

fn field(tag: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(tag << 3 | 2), &varint(content.as_ref().len() as u64), content.as_ref()].concat()
}

/// Dimensions are separated by spaces, and are numbers or names.
fn port(tag: u64, name: &str, dtype: i64, dims: &str) -> Vec<u8> {
    let dim = |dim: &str| field(1, dim.parse().map_or(field(2, dim), |extent| number(1, extent)));
    let shape: Vec<_> = dims.split_whitespace().flat_map(dim).collect();
    field(tag, [field(1, name), field(2, field(1, [number(1, dtype), field(2, shape)].concat()))].concat())
}

fn input(name: &str, dims: &str) -> Vec<u8> {
    port(11, name, FLOAT, dims)
}

fn output(name: &str) -> Vec<u8> {
    port(12, name, FLOAT, "")
}

fn node(op: &str, inputs: &[&str], output: &str, integers: &[(&str, i64)]) -> Vec<u8> {
    let attribute =
        |&(name, value): &(&str, i64)| field(5, [field(1, name), number(3, value), number(20, 2)].concat());
    let lists = inputs.iter().flat_map(|name| field(1, name)).chain(integers.iter().flat_map(attribute));
    field(1, [lists.collect(), field(2, output), field(4, op)].concat())
}

fn initializer(name: &str, dtype: i64, dims: &[i64], data: Vec<u8>) -> Vec<u8> {
    field(
        5,
        [dims.iter().flat_map(|&dim| number(1, dim)).collect(), number(2, dtype), field(8, name), data]
            .concat(),
    )
}

fn external(location: &str) -> Vec<u8> {
    let entry = |key, value| field(13, [field(1, key), field(2, value)].concat());
    [entry("location", location), entry("offset", "4"), number(14, 1)].concat()
}

struct Folder(TempDir);

impl Folder {
    fn with(opset: i64, graph: &[Vec<u8>]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("my modèl")).unwrap();
        fs::write(
            folder.model(),
            [number(1, 8), field(7, graph.concat()), field(8, number(2, opset))].concat(),
        )
        .unwrap();
        folder
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn model(&self) -> std::path::PathBuf {
        self.path("my modèl/model.onnx")
    }

    fn load(&self, options: &Options) -> anekit::Result<Model> {
        Model::load(self.model(), options)
    }
}

fn floats(shape: &[usize], elements: &[f32]) -> Tensor {
    Tensor::from_f32(shape, elements.into()).unwrap()
}

#[test]
fn softmax_has_each_opsets_own_meaning() {
    for (opset, share) in [(11, 0.125), (13, 0.5)] {
        let folder = Folder::with(
            opset,
            &[input("x", "1 2 4"), node("Softmax", &["x"], "y", &[("axis", 1)]), output("y")],
        );
        for options in [cpu(), sim("m1"), sim("m4")] {
            let outputs =
                folder.load(&options).unwrap().run(&[("x", floats(&[1, 2, 4], &[3.0; 8]))]).unwrap();
            assert!(
                outputs["y"].to_f32().iter().all(|y| (y - share).abs() < 1e-3),
                "opset {opset}: {outputs:?}"
            );
        }
    }
}

#[test]
fn every_output_keeps_its_own_name_through_compilation() {
    let nodes = [node("Relu", &["input.1"], "/a/b:0", &[]), node("Neg", &["input.1"], "a_b_0", &[])];
    let folder = Folder::with(
        17,
        &[input("input.1", "batch 2"), nodes.concat(), output("/a/b:0"), output("a_b_0"), output("input.1")],
    );
    assert_eq!(
        anekit::compile(folder.model(), folder.path("plan"), &sim("m4")).unwrap().entries[0].dispatches,
        1
    );
    for (path, options) in [
        (folder.model(), cpu()),
        (folder.model(), sim("m4")),
        (folder.path("plan"), cpu()),
        (folder.path("plan"), sim("m4")),
    ] {
        let outputs =
            Model::load(path, &options).unwrap().run(&[("input.1", floats(&[1, 2], &[-1.0, 2.0]))]).unwrap();
        let outputs: Vec<_> = outputs.iter().map(|(name, tensor)| (name, tensor.to_f32())).collect();
        assert_eq!(
            outputs,
            [("/a/b:0", vec![0.0, 2.0]), ("a_b_0", vec![1.0, -2.0]), ("input.1", vec![-1.0, 2.0])]
        );
    }
}

#[test]
fn a_model_follows_the_shapes_and_the_deciding_values_of_its_inputs() {
    let graph = [
        input("x", "length"),
        port(11, "shape", INT64, "2"),
        node("Reshape", &["x", "shape"], "y", &[]),
        output("y"),
    ];
    let folder = Folder::with(17, &graph);
    let mut model = folder.load(&cpu()).unwrap();
    assert_eq!(model.inputs()[0].shape(), Some(&[None][..]));
    let mut reshape = |length: usize, shape: [i32; 2]| {
        model.run(&[
            ("x", floats(&[length], &vec![0.0; length])),
            ("shape", Tensor::from_i32(&[2], shape.into()).unwrap()),
        ])
    };
    assert_eq!(reshape(6, [2, -1]).unwrap()["y"].shape(), [2, 3]);
    assert_eq!(reshape(6, [3, -1]).unwrap()["y"].shape(), [3, 2]);
    assert!(
        message(reshape(3072, [7, 7]))
            .contains("node `y` (Reshape): cannot reshape [3072], which has 3072 elements, to [7, 7]")
    );
    assert!(message(reshape(6, [2, -3])).contains("to [2, -3]"));
    assert_eq!(reshape(12, [3, -1]).unwrap()["y"].shape(), [3, 4]);
    assert!(
        message(anekit::compile(folder.model(), folder.path("plan"), &cpu()))
            .contains("values of input `shape`")
    );
}

#[test]
fn external_data_is_read_from_the_models_folder_only() {
    let weights: Vec<_> = [9f32, 3.0, 4.0].iter().flat_map(|number| number.to_le_bytes()).collect();
    let run = |location: &str, length: usize| {
        let weight = initializer("w", FLOAT, &[2, 1], external(location));
        let folder = Folder::with(
            17,
            &[input("x", "1 2"), weight, node("MatMul", &["x", "w"], "y", &[]), output("y")],
        );
        for file in ["my modèl/inside", "outside"] {
            fs::write(folder.path(file), &weights[..length]).unwrap();
        }
        std::os::unix::fs::symlink("../outside", folder.path("my modèl/link")).unwrap();
        folder.load(&cpu())?.run(&[("x", floats(&[1, 2], &[1.0, 2.0]))])
    };
    assert_eq!(run("inside", 12).unwrap()["y"].to_f32(), [11.0]);
    for (location, phrase) in [
        ("inside", "truncated"),
        ("absent", "missing"),
        ("../outside", "outside"),
        ("/outside", "outside"),
        ("link", "outside"),
    ] {
        assert!(message(run(location, 8)).contains(&format!("is {phrase}")), "{location}");
    }
}

#[test]
fn what_is_unknown_or_impossible_is_refused_by_name() {
    let kernel = initializer("w", FLOAT, &[1, 2, 1, 1], field(9, [0; 8]));
    let faults = [
        (
            17,
            "1",
            [node("Frob", &["x"], "t", &[]), node("Relu", &["t"], "y", &[("leak", 1)])].concat(),
            "`leak` of Relu, the op Frob",
        ),
        (99, "1", node("Relu", &["x"], "y", &[]), "opset 99"),
        (17, "1 -3", node("Relu", &["x"], "y", &[]), "a dimension of -3"),
        (17, "65536 65536 65536", node("Relu", &["x"], "y", &[]), "too large"),
        (17, "1", node("Relu", &["y"], "y", &[]), "`y` is used before"),
        (17, "1", node("Elu", &["x"], "y", &[("alpha", 1)]), "`alpha` must be of type FLOAT"),
        (
            17,
            "1 3 4 4",
            [kernel, node("Conv", &["x", "w"], "y", &[])].concat(),
            "[1, 3, 4, 4] has 3 channels, which does not fit `weight` [1, 2, 1, 1]",
        ),
    ];
    for (opset, dims, nodes, phrase) in faults {
        let error = message(Folder::with(opset, &[input("x", dims), nodes, output("y")]).load(&cpu()));
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn no_part_of_a_file_passes_for_the_whole() {
    let folder = Folder::with(17, &[input("x", "1"), node("Relu", &["x"], "y", &[]), output("y")]);
    let whole = fs::read(folder.model()).unwrap();
    for length in 0..whole.len() {
        fs::write(folder.model(), &whole[..length]).unwrap();
        let error = message(folder.load(&cpu().threads(1)));
        assert!(error.contains("truncated") || error.contains("empty"), "{error}");
    }
}

#[test]
fn the_table_in_the_docs_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/onnx.md");
    let page = fs::read_to_string(path).unwrap();
    let current =
        format!("{}{}", &page[..page.find("| Op |").unwrap()], anekit_formats::onnx::support_table());
    if std::env::var_os("ANEKIT_UPDATE_DOCS").is_some() {
        return fs::write(path, current).unwrap();
    }
    assert!(page == current, "docs/onnx.md is out of date; run this test with ANEKIT_UPDATE_DOCS=1");
}

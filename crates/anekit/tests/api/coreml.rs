//! Core ML folders. Protobufs from coremltools are tested in `tests/conformance`, and those of the corpus here.

use std::fs;
use std::path::{Path, PathBuf};

use anekit::{Content, DType, Model, ModelInfo, Tensor, inspect, mil_text};
use anekit_mil::blob::BlobWriter;
use rand::{Rng, SeedableRng};

use crate::{cpu, message, sim};

/// Adds a weight from `path` to an input of 2 to 4 rows.
fn write_model(folder: &Path, path: &str) {
    let text = format!(
        r#"program(1.3) {{ func main<ios18>(tensor<fp32, [?, 2]> x)
        [FlexibleShapeInformation = tuple<tuple<string, dict<string, list<tensor<int32, [2]>, ?>>>>((("RangeDims", {{{{"x", [[2, 4], [2, 2]]}}}})))] {{
            tensor<fp32, [2]> w = const()[val = tensor<fp32, [2]>(BLOBFILE(path = string("@model_path/{path}"), offset = uint64(64)))];
            tensor<fp32, [?, 2]> y = add(x = x, y = w);
        }} -> (y); }}"#
    );
    let mut weights = BlobWriter::default();
    weights.push(&anekit_mil::Tensor::new([2], vec![10f32, 20.0]));
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("model.mil"), text).unwrap();
    fs::write(folder.join("w.bin"), &*weights.finish()).unwrap();
}

fn described(path: &Path) -> ModelInfo {
    let Content::Model(model) = inspect(path).unwrap().content else {
        panic!("{} is a model", path.display())
    };
    model
}

#[test]
fn a_compiled_model_runs_within_its_ranges() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("mon modèle.mlmodelc");
    write_model(&folder, "w.bin");
    let rows = |count: usize| [("x", Tensor::from_f32(&[count, 2], vec![1.0; 2 * count]).unwrap())];
    for options in [cpu(), sim("m4")] {
        let mut model = Model::load(&folder, &options).unwrap();
        assert_eq!(model.run(&rows(2)).unwrap()["y"].to_f32(), [11.0, 21.0, 11.0, 21.0]);
        assert!(message(model.run(&rows(5))).contains("cannot be [5, 2]; the model allows [2 to 4, 2]"));
    }
}

#[test]
fn damaged_models_are_refused_with_the_cause() {
    let scratch = tempfile::tempdir().unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n";
    let cases: [(&str, &str, Option<&[u8]>, &str); 8] = [
        ("../w.bin", "w.bin", None, "outside the model's folder"),
        ("other.bin", "w.bin", None, "other.bin is missing"),
        ("w.bin", "w.bin", Some(pointer), "Git LFS pointer"),
        ("w.bin", "w.bin", Some(&[0; 100]), "truncated"),
        ("w.bin", "model.mil", Some(b"program(1.3) { func main<ios18>("), "found the end of the text"),
        ("w.bin", "model.mil", None, "has no model.mil"),
        // Fields 500 and 502 of a protobuf are an old network and a program.
        ("w.bin", "m.mlmodel", Some(&[0x08, 4, 0xA2, 0x1F, 0]), "old neural network"),
        ("w.bin", "m.mlmodel", Some(&[0x08, 7, 0xB2, 0x1F, 9, 0]), "truncated"),
    ];
    for (index, (weights, file, content, cause)) in cases.into_iter().enumerate() {
        let folder = scratch.path().join(format!("{index}.mlmodelc"));
        write_model(&folder, weights);
        content
            .map_or_else(
                || fs::remove_file(folder.join(file)),
                |content| fs::write(folder.join(file), content),
            )
            .unwrap();
        let model = if file == "m.mlmodel" { folder.join(file) } else { folder };
        let refusal = message(Model::load(model, &cpu()));
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_package_may_not_point_outside_itself() {
    let scratch = tempfile::tempdir().unwrap();
    fs::create_dir(scratch.path().join("Data")).unwrap();
    let manifest = r#"{"rootModelIdentifier": "a", "itemInfoEntries": {"a": {"path": "../../m.mlmodel"}}}"#;
    fs::write(scratch.path().join("Manifest.json"), manifest).unwrap();
    assert!(message(inspect(scratch.path())).contains("outside the package"));
}

#[test]
fn a_shape_too_large_for_memory_is_refused_before_it_is_made() {
    let fill = |index| format!("tensor<fp32, [?, ?]> y{index} = add(x = x, y = column);");
    let (body, outputs): (String, Vec<_>) = (0..4096).map(|index| (fill(index), format!("y{index}"))).unzip();
    let text = format!(
        "program(1.3) {{ func main<ios18>(tensor<fp32, [1, 40000]> x, tensor<fp32, [40000, 1]> column) {{ {body} }} -> ({}); }}",
        outputs.join(", ")
    );
    assert!(message(Model::from_mil(&text, &cpu())).contains("more memory than this machine"));
}

fn corpus(folder: &str) -> Vec<PathBuf> {
    let root = PathBuf::from(std::env::var("ANEKIT_CORPUS").expect("set ANEKIT_CORPUS"));
    fs::read_dir(root.join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
#[ignore = "needs ANEKIT_CORPUS"]
fn every_file_of_the_corpus_is_inspected() {
    let mut paths = ["mil", "mlmodelc", "mlpackage", "hwx"].map(corpus).concat();
    let mut count = 0;
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        count += 1;
        match inspect(&path).unwrap().content {
            Content::Model(model) => assert_eq!(model.problems, [""; 0], "{}", path.display()),
            Content::Weights { blobs, .. } => assert_eq!(blobs[0].offset, 64),
            Content::Hwx(hwx) => {
                assert_eq!((hwx.chip.as_str(), hwx.compiler.as_str()), ("H13", "zin_ane_compiler v4.2.1"));
                assert!(
                    hwx.ports.len() >= 2
                        && hwx.ports.iter().all(|port| port.strides[2] % 64 == 0 && port.address.is_some())
                );
                // The last task writes the output, whose shape the port states separately.
                let (output, task) = (
                    hwx.ports.iter().find(|port| port.direction == "output").unwrap(),
                    &hwx.tasks[hwx.tasks.len() - 1],
                );
                assert_eq!((output.dtype.as_str(), task.bytes), ("fp16", 0x274));
                assert!(
                    hwx.tasks.len() > 1 || task.output.unwrap() == output.shape[1..],
                    "{}",
                    path.display()
                );
            }
            other => panic!("{} is not {other:?}", path.display()),
        }
    }
    assert!(count > 150, "only {count} files");
}

/// The functions' text. `coremlc` adds to the header, and keys enumerated shapes by a hash of its own.
fn functions_text(path: &Path) -> Vec<String> {
    let without_keys = |line: &str| {
        line.split('"').filter(|part| part.len() != 8 || u32::from_str_radix(part, 16).is_err()).collect()
    };
    // In a compiled pipeline each stage has a folder of its own.
    let text = mil_text(path).unwrap().replace("/model0/", "/").replace("/model1/", "/");
    text.lines().filter(|line| !line.starts_with("[buildInfo")).map(without_keys).collect()
}

#[test]
#[ignore = "needs ANEKIT_CORPUS"]
fn each_protobuf_is_the_program_of_its_compiled_twin() {
    let (compiled, mut pairs) = (corpus("mlmodelc"), 0);
    for source in corpus("mlpackage") {
        let Some(twin) = compiled.iter().find(|twin| twin.file_stem() == source.file_stem()) else {
            continue;
        };
        let (ours, apples) = (functions_text(&source), functions_text(twin));
        assert_eq!(ours.len(), apples.len(), "{}", source.display());
        ours.iter().zip(&apples).for_each(|(ours, apples)| assert_eq!(ours, apples, "{}", source.display()));
        assert_eq!(described(&source).functions, described(twin).functions);
        pairs += 1;
    }
    assert_eq!(pairs, 14);
}

#[test]
#[ignore = "needs ANEKIT_CORPUS"]
fn every_model_with_its_weights_gives_the_same_on_cpu_and_sim() {
    let mut count = 0;
    for mut path in ["mlmodelc", "mlpackage", "mil"].map(corpus).concat() {
        if path.join("input.mlmodel").exists() {
            path.push("input.mlmodel");
        }
        let info = described(&path);
        for function in info.functions.iter().filter(|_| info.missing_files.is_empty()) {
            let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
            let inputs: Vec<_> = (function.inputs.iter().filter(|input| !input.state))
                .map(|input| {
                    let declared = || input.shape.iter().flatten().map(|dim| dim.unwrap_or(2)).collect();
                    let shape: Vec<_> = input.default_shape.clone().unwrap_or_else(declared);
                    let numbers =
                        (0..shape.iter().product()).map(|_| random.random_range(-1.0..1.0)).collect();
                    (input.name.as_str(), Tensor::from_f32(&shape, numbers).unwrap().cast(DType::Fp16))
                })
                .collect();
            let [exact, simulated] = [cpu(), sim("m4")].map(|options| {
                let mut model = Model::load(&path, &options.function(&function.name)).unwrap();
                // The second call shows that states are kept alike.
                model.run(&inputs).and_then(|_| model.run(&inputs)).unwrap()
            });
            for (name, exact) in exact.iter() {
                let (exact, simulated) = (exact.to_f64(), simulated[name].to_f64());
                let size: f64 = exact.iter().map(|x| x * x).sum();
                let error: f64 = exact.iter().zip(simulated).map(|(a, b)| (a - b).powi(2)).sum();
                println!("{} {name}: error {:.5} of {:.5}", path.display(), error.sqrt(), size.sqrt());
                assert!(error.sqrt() <= 0.02 * size.sqrt() + 0.004, "{} {name}", path.display());
            }
            count += 1;
        }
    }
    assert!(count >= 35, "only {count} functions");
}

//! Weights that are many enough to be spooled, and to be kept in the cache once they are converted.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anekit_mil::{Builder, DType, OpKind, Program, Tensor, TensorType, args, blob, text};

use crate::support::{Anekit, anekit};

const WIDTH: usize = 2048;

fn write_model(folder: &Path, frequency: f32) {
    let numbers = (0..WIDTH * WIDTH).map(|index| (index as f32 * frequency).sin() / 64.0);
    let weight = Tensor::new([WIDTH, WIDTH], numbers.collect());
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp32, [8, WIDTH])).unwrap();
    let y = builder.op(OpKind::Linear, args![x = x, weight = weight]).unwrap();
    builder.output("y", y).unwrap();
    let mut program = Program::new(vec![builder.finish()]);
    fs::write(folder.join("weights.bin"), &*blob::store(&mut program, "weights.bin", |_| true)).unwrap();
    fs::write(folder.join("model.mil"), text::print(&program)).unwrap();
}

fn compile(folder: &Path) -> Anekit {
    anekit("compile model.mil --output out").within(folder).env("ANEKIT_CACHE_DIR", folder.join("cache"))
}

#[test]
fn weights_are_converted_once_for_each_content_and_form() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let converted = |flags: &str| {
        compile(folder).words(flags).json();
        fs::read(folder.join("out/programs/000/weights/weight.bin")).unwrap()
    };
    let kept = || {
        let entries = fs::read_dir(folder.join("cache")).unwrap().map(Result::unwrap);
        let weights = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("weights-"));
        weights.map(|entry| entry.metadata().unwrap().ino()).collect::<Vec<_>>()
    };
    write_model(folder, 0.37);
    let first = converted("--weights int4");
    let entries = kept();
    assert_eq!(entries.len(), 1);

    write_model(folder, 0.37);
    assert!(converted("--weights int4") == first && converted("--weights int4 --no-cache") == first);
    assert_eq!(kept(), entries);
    assert!(converted("--weights int8") == converted("--weights int8 --no-cache"));
    write_model(folder, 0.41);
    assert!(converted("--weights int4") != first);
    assert_eq!(kept().len(), 3);
}

#[test]
fn weights_that_cannot_be_spooled_are_an_error_that_names_the_way_out() {
    let scratch = tempfile::tempdir().unwrap();
    write_model(scratch.path(), 0.37);
    compile(scratch.path())
        .env("TMPDIR", scratch.path().join("missing"))
        .fails(3, &["MB of weights", "set TMPDIR"]);
    assert!(!scratch.path().join("out/plan.json").exists());
}

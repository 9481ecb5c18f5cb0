//! A later start does not read the weights to find its plan and its verdicts.
//!
//! A mapped file only counts towards a process's memory where it has been read, which shows any pass over it.

use std::ffi::{c_int, c_void};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anekit::engine::Usage;
use anekit::{Cache, Device, Model, Options, Placement, Tensor};
use anekit_mil::blob::BlobWriter;
use anekit_mil::f16;

use crate::process::isolated;

const SIDE: usize = 2048;
const WEIGHT_KB: usize = SIDE * SIDE * 2 / 1024;

/// Takes the place of libc's in this binary. The product lets go of pages that it has read, which would hide a pass.
#[unsafe(no_mangle)]
extern "C" fn madvise(_address: *mut c_void, _length: usize, _advice: c_int) -> c_int {
    0
}

fn options() -> Options {
    Options::new().device(Device::Ane).placement(Placement::Engine).threads(1)
}

/// Writes `y = W x`, where the last of the weights is `last` and all others are 2^-11.
fn write_model(folder: &Path, last: f32) -> PathBuf {
    let mut weights = vec![f16::from_f32(1.0 / SIDE as f32); SIDE * SIDE];
    weights[SIDE * SIDE - 1] = f16::from_f32(last);
    let mut file = BlobWriter::default();
    file.push(&anekit_mil::Tensor::new([SIDE, SIDE], weights));
    fs::write(folder.join("original.bin"), &file.finish()[..]).unwrap();
    let matrix = format!("tensor<fp16, [{SIDE}, {SIDE}]>");
    let text = format!(
        r#"program(1.3) {{ func main<ios18>(tensor<fp16, [1, {SIDE}]> x) {{
            {matrix} w = const()[val = {matrix}(BLOBFILE(path = string("@model_path/original.bin"), offset = uint64(64)))];
            tensor<fp16, [1, {SIDE}]> y = linear(x = x, weight = w);
        }} -> (y); }}"#
    );
    fs::write(folder.join("model.mil"), text).unwrap();
    folder.join("model.mil")
}

/// A file is only known by its times once it has been left alone for a while.
fn let_files_settle() {
    std::thread::sleep(Duration::from_secs(3));
}

/// The kilobytes that this process has read of the mapped files whose names end so.
fn kilobytes_read(ending: &str) -> usize {
    let mappings = fs::read_to_string("/proc/self/smaps").unwrap();
    let resident = |after: &str| {
        let (_, figure) = after.split_once("Rss:").unwrap();
        figure.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    let sizes: Vec<_> = mappings.split(&format!("{ending}\n")).skip(1).map(resident).collect();
    assert!(!sizes.is_empty(), "no {ending} is mapped");
    sizes.into_iter().sum()
}

fn last_output(model: &mut Model) -> f32 {
    let x = Tensor::from_f32(&[1, SIDE], vec![1.0; SIDE]).unwrap();
    model.run(&[("x", x)]).unwrap()["y"].to_f32()[SIDE - 1].round()
}

#[test]
fn a_models_file_is_read_once_and_again_when_it_changes() {
    isolated(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let path = write_model(folder.path(), 1.0);
        let load = || Model::load(&path, &options()).unwrap();
        let_files_settle();
        let first = load();
        assert!(kilobytes_read("original.bin") >= WEIGHT_KB);
        drop(first);
        let mut second = load();
        assert!(kilobytes_read("original.bin") < WEIGHT_KB / 2);
        assert_eq!(last_output(&mut second), 2.0);
        drop(second);

        // The same file, with the same size and time of modification.
        let file = fs::File::open(folder.path().join("original.bin")).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        write_model(folder.path(), 4.0);
        file.set_modified(modified).unwrap();
        let_files_settle();
        assert_eq!(last_output(&mut load()), 5.0);
    });
}

#[test]
fn a_cached_plan_and_a_compiled_folder_are_not_hashed_again() {
    isolated(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let path = write_model(folder.path(), 1.0);
        let compiled = folder.path().join("compiled");
        anekit::compile(&path, &compiled, &options()).unwrap();
        let_files_settle();
        for (model, mapped) in [(path, ".anekit-entry"), (compiled, "weights/weight.bin")] {
            last_output(&mut Model::load(&model, &options()).unwrap());
            let compiles = Usage::current().compiles;
            // Apple's runtime reads what it is given, so the count is taken just before the program's load.
            let (sender, counts) = std::sync::mpsc::channel();
            let watched = options().on_event(move |event| {
                if let anekit::Event::Compile { done: 0, .. } = event {
                    sender.send(kilobytes_read(mapped)).unwrap();
                }
            });
            assert_eq!(last_output(&mut Model::load(&model, &watched).unwrap()), 2.0);
            assert!(counts.recv().unwrap() < WEIGHT_KB / 2, "{mapped}");
            assert_eq!(Usage::current().compiles, compiles);
        }
        let entries = Cache::open().unwrap().entries().unwrap();
        // Of the model, of the folder's files, and of the folder's graph, which the guard's ranges go by.
        assert_eq!(entries.iter().filter(|entry| entry.kind == "digests").count(), 3);
    });
}

//! A sample program, and a way to give a test a process of its own.

// Each test file uses a different part.
#![allow(dead_code)]

use std::path::PathBuf;
use std::process::{Command, Output};

use anekit_apple::NeuralEngine;
use anekit_mil::blob::BlobWriter;
use anekit_mil::device::{Engine, Port, Ports, Source, Surface as _};
use anekit_mil::{DType, Result, Tensor};

pub type Surface = <NeuralEngine as Engine>::Surface;
pub type Request = <NeuralEngine as Engine>::Request;

/// The least that the harshest report allows.
pub const SURFACE_BYTES: usize = 49_152;
const IN_CHILD: &str = "ANEKIT_TEST_IN_CHILD";
const WEIGHTS: [[f32; 4]; 2] = [[1.0, 2.0, 0.0, -1.0], [0.5, 0.0, 3.0, 1.0]];

/// Ports of unequal sizes, declared out of order, with widths on both sides of the row padding.
const SAMPLE: &str = r#"program(1.3)
{
    func main<ios18>(tensor<fp16, [1, 4, 1, 33]> mixed, tensor<fp16, [1, 300, 1, 1]> tall, tensor<fp16, [1, 2, 3, 31]> added) {
        tensor<fp16, [2, 4, 1, 1]> w = const()[val = tensor<fp16, [2, 4, 1, 1]>(BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
        tensor<fp16, [1, 2, 1, 33]> product = conv(dilations = tensor<int32, [2]>([1, 1]), groups = int32(1), pad = tensor<int32, [4]>([0, 0, 0, 0]), pad_type = string("valid"), strides = tensor<int32, [2]>([1, 1]), weight = w, x = mixed);
        tensor<fp16, [1, 300, 1, 1]> square = mul(x = tall, y = tall);
        tensor<fp16, [1, 2, 3, 31]> double = add(x = added, y = added);
    } -> (product, square, double);
}
"#;

pub fn sample() -> Source {
    let mut weights = BlobWriter::default();
    weights.push(&Tensor::new([2, 4, 1, 1], WEIGHTS.concat()).cast(DType::Fp16));
    Source { text: SAMPLE.into(), weights: weights.finish() }
}

/// A program with no weights that doubles `channels` rows of 32 numbers.
pub fn doubler(channels: usize) -> Source {
    let ty = format!("tensor<fp16, [1, {channels}, 1, 32]>");
    let text =
        format!("program(1.3) {{ func main<ios18>({ty} x) {{ {ty} y = add(x = x, y = x); }} -> (y); }}");
    Source { text, weights: BlobWriter::default().finish() }
}

/// The sample, bound to surfaces.
pub struct Bound {
    pub engine: NeuralEngine,
    pub ports: Ports,
    pub inputs: Vec<Surface>,
    pub outputs: Vec<Surface>,
    pub request: Request,
}

impl Bound {
    pub fn new() -> Self {
        Self::with_sizes(|_| SURFACE_BYTES)
    }

    pub fn with_sizes(size: impl Fn(&Port) -> usize) -> Self {
        let engine = NeuralEngine::open().unwrap();
        let (program, ports) = engine.load(&sample()).unwrap();
        let surfaces =
            |ports: &[Port]| ports.iter().map(|port| engine.surface(size(port)).unwrap()).collect();
        let (inputs, outputs): (Vec<_>, Vec<_>) = (surfaces(&ports.inputs), surfaces(&ports.outputs));
        let request = engine.bind(&program, &inputs, &outputs).unwrap();
        Self { engine, ports, inputs, outputs, request }
    }

    /// Evaluates on inputs that depend on `seed`, and returns the names of the outputs that are wrong.
    pub fn wrong_outputs(&mut self, seed: usize) -> Result<Vec<String>> {
        // Small whole numbers, so that every result is exact.
        let input = |name: &str, index: usize| ((index * 7 + name.len() + seed) % 23) as f32 - 11.0;
        for (Port { name, layout }, surface) in self.ports.inputs.iter().zip(&self.inputs) {
            let count = layout.rows() * layout.width();
            let tensor = Tensor::new([count], (0..count).map(|index| input(name, index)).collect());
            surface.write(|bytes| layout.write(&tensor, bytes))?;
        }
        self.engine.evaluate(&mut self.request)?;
        let mut wrong = Vec::new();
        for (Port { name, layout }, surface) in self.ports.outputs.iter().zip(&self.outputs) {
            let product =
                |at: usize| (0..4).map(|k| WEIGHTS[at / 33][k] * input("mixed", k * 33 + at % 33)).sum();
            let expected: Vec<f32> = match name.as_str() {
                "product" => (0..2 * 33).map(product).collect(),
                "square" => (0..300).map(|at| input("tall", at).powi(2)).collect(),
                "double" => (0..2 * 3 * 31).map(|at| input("added", at) * 2.0).collect(),
                other => panic!("the sample has no output {other}"),
            };
            if *surface.read(|bytes| layout.read(bytes, layout.width()))?.to_f32() != expected {
                wrong.push(name.clone());
            }
        }
        Ok(wrong)
    }

    #[track_caller]
    pub fn assert_right(&mut self, seed: usize) {
        assert_eq!(self.wrong_outputs(seed).unwrap(), [""; 0]);
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, expected: &[&str]) -> anekit_mil::Error {
    let Err(error) = result else { panic!("expected an error with {expected:?}") };
    assert!(expected.iter().all(|words| error.to_string().contains(words)), "no {expected:?} in: {error}");
    error
}

pub fn symbol<T: Copy>(name: &std::ffi::CStr) -> T {
    let path = std::ffi::CString::new(std::env::var("STANDIN").unwrap()).unwrap();
    // SAFETY: both names end in NUL, and each test asks for a function by its prototype in `standin.h`.
    unsafe {
        let address = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!address.is_null(), "the stand-in has no {name:?}");
        std::mem::transmute_copy(&address)
    }
}

/// The stand-in's counts of objects, surfaces and loaded programs.
pub fn live() -> [i64; 3] {
    [0, 1, 2].map(|counter| symbol::<extern "C" fn(u32) -> i64>(c"standin_live")(counter))
}

/// What is in the stand-in's staging area under a temporary folder.
pub fn staged(temporary: &std::path::Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(temporary.join("standin")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Runs the calling test again in `copies` new processes at once, where it runs `body`. That is because
/// the stand-in's switches, cache and counts belong to a whole process. A child gets no outputs back.
pub fn in_children(copies: usize, variables: &[(&str, &str)], body: impl FnOnce()) -> Vec<Output> {
    if std::env::var_os(IN_CHILD).is_some() {
        body();
        return Vec::new();
    }
    // The harness names each thread after its test.
    let thread = std::thread::current();
    let test = thread.name().unwrap();
    let temporary = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]).env(IN_CHILD, "1").env("TMPDIR", temporary.path());
    command.env_remove("STANDIN_LOG").envs(variables.iter().copied());
    command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
    let children: Vec<_> = (0..copies).map(|_| command.spawn().unwrap()).collect();
    let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
    for output in &outputs {
        assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"), "{test} was not found");
        if output.status.success() {
            assert_eq!(staged(temporary.path()), [""; 0].map(PathBuf::from));
        }
    }
    outputs
}

#[track_caller]
pub fn assert_clean(outputs: Vec<Output>) {
    for output in outputs {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && errors.is_empty(), "{}: {errors}", output.status);
    }
}

/// Runs `body` in a process of its own, which must pass, leak nothing and draw no complaint.
#[track_caller]
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    assert_clean(in_children(1, variables, body));
}

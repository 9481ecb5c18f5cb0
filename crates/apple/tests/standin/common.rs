//! A sample program, bound to surfaces.

use anekit_apple::{NeuralEngine, Route, Settings};
use anekit_mil::blob::BlobWriter;
use anekit_mil::device::{Engine, Port, Ports, Source, Surface as _};
use anekit_mil::{DType, Result, Tensor};

pub type Surface = <NeuralEngine as Engine>::Surface;
pub type Request = <NeuralEngine as Engine>::Request;

/// The least that the harshest report allows.
pub const SURFACE_BYTES: usize = 49_152;
pub use crate::process::*;

/// Makes [`open`] take the client route in a child process.
pub const CLIENT: (&str, &str) = ("TEST_ROUTE", "client");

pub fn open() -> Result<NeuralEngine> {
    let route = if std::env::var_os(CLIENT.0).is_some() { Route::Client } else { Route::InMemory };
    NeuralEngine::open(Settings { route: Some(route), ..Settings::default() })
}

/// Runs `body` on each route, in processes of their own.
#[track_caller]
pub fn on_both_routes(variables: &[(&str, &str)], body: impl Fn()) {
    assert_clean(in_children(1, variables, &body));
    assert_clean(in_children(1, &[variables, &[CLIENT]].concat(), body));
}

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
        let engine = open().unwrap();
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

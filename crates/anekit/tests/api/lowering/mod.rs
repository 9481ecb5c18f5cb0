//! Random graphs: what lowering emits, run on `sim`, against the portable graph on `cpu`.

mod calibrated;
mod files;
mod forms;
mod functions;
mod guarded;
mod spatial;

use anekit::{DType, Graph, Guard, Model, Result, Tensor, TrainOptions, Trainer, Value};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

/// These graphs are so small that a second thread would only wait.
fn cpu() -> anekit::Options {
    crate::cpu().threads(1)
}

fn sim(chip: &str) -> anekit::Options {
    crate::sim(chip).threads(1)
}

const CHIPS: [&str; 6] = ["m1", "m2", "m3", "m4", "m5", "m6"];
/// The worst error allowed in any element, as a share of the output's largest magnitude or of 1 if that is larger.
const BOUND: f32 = 0.02;

/// How many random graphs to try. `ANEKIT_SEEDS` asks for more.
fn seeds(usual: u64) -> u64 {
    std::env::var("ANEKIT_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

fn integers(numbers: &[usize]) -> anekit::Operand {
    numbers.iter().map(|&number| number as i32).collect::<Vec<_>>().into()
}

/// Runs a graph as one program of the engine's, with nothing on the host, and compares it with `cpu`. That is done both
/// with the scales that allow for any input and with those that the guard fixes.
///
/// A form that is refused, or that the table of witnesses lacks, would have left its op on the host.
fn assert_agrees(graph: &Graph, inputs: &[(&str, Tensor)], chip: &str, bound: f32, case: &str) {
    for guard in [Guard::Off, Guard::On] {
        let context = || format!("{case} on {chip}, guard {guard}:\n{}", graph.to_mil());
        assert_agrees_with(graph, inputs, &sim(chip).guard(guard), bound, context);
    }
}

fn assert_agrees_with(
    graph: &Graph,
    inputs: &[(&str, Tensor)],
    options: &anekit::Options,
    bound: f32,
    context: impl Fn() -> String,
) {
    let expected = Model::from_graph(graph, &cpu()).unwrap().run(inputs).unwrap();
    let mut model =
        Model::from_graph(graph, options).unwrap_or_else(|error| panic!("{error}: {}", context()));
    let entry = model.plan().unwrap().entries[0].clone();
    assert!(entry.dispatches == 1 && entry.host_ops.is_empty(), "{entry:?}: {}", context());
    let check = anekit::check_graph(graph, &[], options).unwrap();
    assert!(check.findings.iter().all(|finding| finding.rule != "UNWITNESSED"), "{check}: {}", context());
    for ((name, actual), (_, expected)) in model.run(inputs).unwrap().iter().zip(expected.iter()) {
        assert_eq!((actual.shape(), actual.dtype()), (expected.shape(), expected.dtype()), "{}", context());
        let (actual, expected) = (actual.to_f32(), expected.to_f32());
        let allowed = bound * expected.iter().fold(1f32, |largest, x| largest.max(x.abs()));
        let wrong = actual
            .iter()
            .zip(&expected)
            .find(|(actual, expected)| (*actual - *expected).abs().total_cmp(&allowed).is_gt());
        assert!(wrong.is_none(), "`{name}` has {wrong:?}: {}", context());
    }
}

struct Case {
    graph: Graph,
    inputs: Vec<(String, Tensor)>,
    random: rand_chacha::ChaCha8Rng,
    parameters: usize,
}

impl Case {
    fn new(seed: u64) -> Self {
        Self {
            graph: Graph::new(),
            inputs: Vec::new(),
            random: SeedableRng::seed_from_u64(seed),
            parameters: 0,
        }
    }

    /// A chain of ops on an input plus a parameter. Returns the value at each link.
    fn chain(seed: u64) -> Result<(Self, Vec<Value>)> {
        let mut case = Self::new(seed);
        let shape = case.pick(&[&[7][..], &[1, 31], &[65, 8], &[2, 3, 16], &[2, 4, 3, 5]]);
        let (input, offset) = (case.input(shape)?, case.parameter(shape, 0.5)?);
        let mut values = vec![case.graph.add(input, offset)?];
        for _ in 0..6 {
            values.push(case.extend(values[values.len() - 1], &values)?);
        }
        Ok((case, values))
    }

    fn batch(&self) -> Vec<(&str, Tensor)> {
        self.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect()
    }

    /// A constant to a model, and an input to a trainer.
    fn parameter(&mut self, shape: &[usize], size: f32) -> Result<Value> {
        let value = self.tensor(shape, size);
        self.parameters += 1;
        self.graph.parameter(&format!("p{}", self.parameters), &value)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn tensor(&mut self, shape: &[usize], size: f32) -> Tensor {
        Tensor::from_f32(
            shape,
            (0..shape.iter().product()).map(|_| self.random.random_range(-size..size)).collect(),
        )
        .unwrap()
    }

    fn input(&mut self, shape: &[usize]) -> Result<Value> {
        let (name, tensor) = (format!("x{}", self.inputs.len()), self.tensor(shape, 1.0));
        self.inputs.push((name.clone(), tensor));
        self.graph.input(&name, DType::Fp32, shape)
    }

    fn operand(&mut self, shape: &[usize]) -> Result<Value> {
        if self.pick(&[true, false]) { self.input(shape) } else { self.parameter(shape, 1.0) }
    }

    fn extend(&mut self, x: Value, earlier: &[Value]) -> Result<Value> {
        let shape = self.graph.shape(x)?.to_vec();
        let (rank, width, outputs) = (shape.len(), shape[shape.len() - 1], self.pick(&[1, 5, 33]));
        let (axis, reach) = (self.random.random_range(0..rank), (width as f32).sqrt().recip());
        let (kind, mut arguments) = match self.random.random_range(0..15) {
            0 | 1 => (
                "linear",
                vec![
                    ("weight", self.parameter(&[outputs, width], reach)?.into()),
                    ("bias", self.parameter(&[outputs], 1.0)?.into()),
                ],
            ),
            2 | 3 => {
                let smaller: Vec<_> = shape[self.pick(&[0, axis, rank])..]
                    .iter()
                    .map(|&extent| self.pick(&[extent, extent, 1]))
                    .collect();
                let twin =
                    earlier.iter().find(|&&value| self.graph.shape(value).unwrap() == smaller).copied();
                let mut pair = [x, twin.map_or_else(|| self.operand(&smaller), Ok)?];
                pair.shuffle(&mut self.random);
                let kind = self.pick(&["add", "sub", "mul", "maximum"]);
                return self.graph.op(kind, [("x", pair[0].into()), ("y", pair[1].into())]);
            }
            4 => (
                self.pick(&["relu", "silu", "gelu", "tanh", "sigmoid", "abs", "identity", "softplus"]),
                vec![],
            ),
            5 => {
                let settings = [
                    ("axes", vec![-1].into()),
                    ("gamma", self.parameter(&[width], 1.0)?.into()),
                    ("epsilon", 0.1.into()),
                ];
                (self.pick(&["rms_norm", "layer_norm"]), settings.into())
            }
            6 => ("softmax", vec![("axis", (axis as i32).into())]),
            7 => (
                self.pick(&["reduce_mean", "reduce_max"]),
                vec![("axes", integers(&[axis])), ("keep_dims", (rank == 1 || axis == 0).into())],
            ),
            8 => {
                let mut order: Vec<_> = (0..rank).collect();
                order.shuffle(&mut self.random);
                ("transpose", vec![("perm", integers(&order))])
            }
            9 => {
                let (mut begin, mut size) = (vec![0; rank], shape.clone());
                begin[axis] = self.random.random_range(0..shape[axis]);
                size[axis] = self.random.random_range(1..=shape[axis] - begin[axis]);
                ("slice_by_size", vec![("begin", integers(&begin)), ("size", integers(&size))])
            }
            10 => {
                let other = self.operand(&shape)?;
                return self
                    .graph
                    .op("concat", [("values", vec![x, other].into()), ("axis", (axis as i32).into())]);
            }
            11 => (
                "reshape",
                vec![(
                    "shape",
                    self.pick(&[&[-1, shape[axis] as i32][..], &[shape[0] as i32, 1, -1]]).to_vec().into(),
                )],
            ),
            12 if rank >= 3 => {
                let kernel = [&[outputs, shape[1]][..], &vec![self.pick(&[1, 3]); rank - 2]].concat();
                ("conv", vec![("weight", self.parameter(&kernel, 0.1)?.into()), ("pad_type", "same".into())])
            }
            _ => {
                let y = self.operand(&[outputs, width])?;
                ("matmul", vec![("y", y.into()), ("transpose_y", true.into())])
            }
        };
        arguments.push(("x", x.into()));
        self.graph.op(kind, arguments)
    }
}

#[test]
fn sim_stays_close_to_cpu() -> Result<()> {
    for seed in 0..400 {
        let (mut case, values) = Case::chain(seed)?;
        case.graph.output("middle", values[3])?;
        case.graph.output("last", values[6])?;
        assert_agrees(
            &case.graph,
            &case.batch(),
            CHIPS[seed as usize % CHIPS.len()],
            BOUND,
            &format!("seed {seed}"),
        );
    }
    Ok(())
}

#[test]
fn gradients_on_sim_stay_close_to_cpu() -> Result<()> {
    let settings = TrainOptions::new();
    for seed in 0..200 {
        let (mut case, values) = Case::chain(seed)?;
        let shape = case.graph.shape(values[6])?.to_vec();
        let target = case.input(&shape)?;
        let error = case.graph.op("sub", [("x", values[6].into()), ("y", target.into())])?;
        let squares = case.graph.mul(error, error)?;
        let loss = case.graph.op("reduce_mean", [("x", squares.into())])?;
        let [actual, expected] = [sim(["m1", "m4"][seed as usize % 2]), cpu()].map(|options| {
            let gradients = Trainer::new(&case.graph, loss, &options, &settings)
                .and_then(|mut trainer| trainer.gradients(&case.batch()));
            let gradients = gradients.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            gradients.iter().flat_map(|(_, gradient)| gradient.to_f64()).collect::<Vec<_>>()
        });
        let apart: f64 =
            actual.iter().zip(&expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
        let length: f64 = expected.iter().map(|x| x * x).sum();
        assert!(apart.sqrt() < 0.05 * (length + 1e-6).sqrt(), "seed {seed}: {apart} beside {length}");
    }
    Ok(())
}

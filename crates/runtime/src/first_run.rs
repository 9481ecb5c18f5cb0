//! The first time that a program is compiled for a chip and an OS build, it must agree with the simulator.
//!
//! A healthy chip differs from our model in its tables and some convolutions, and a program can amplify that. So
//! the simulator also runs with those errors added, and how far that moves an output sets the output's bound.

use std::cell::OnceCell;
use std::collections::HashMap;

use anekit_compiler::plan::{Binding, View};
use anekit_compiler::rules::MIN_SURFACE_BYTES;
use anekit_mil::device::{Engine, Port, Ports, Source, Surface};
use anekit_mil::{Result, Tensor, f16};
use anekit_sim::Simulator;
use rand::{Rng, SeedableRng};

/// An output may be off by this share of its root mean square, ...
const RELATIVE: f64 = 0.02;
/// ... plus this much, ...
const ABSOLUTE: f64 = 0.001;
/// ... plus this many times what the published errors do to it.
const MARGIN: f64 = 4.0;
/// One element in so many is left out, as one that lies on a threshold may fall either way.
const OUTLIERS: usize = 100;
/// With fewer elements, one noisy run says too little of an output's spread.
const FEW_ELEMENTS: usize = 64;

pub type Values = HashMap<String, Vec<f32>>;

/// Runs a program once, on surfaces that satisfy every report.
pub fn evaluate<E: Engine>(
    engine: &E,
    (program, ports): &(E::Program, Ports),
    input: impl Fn(&Port) -> Tensor,
) -> Result<Values> {
    let surfaces = |ports: &[Port]| {
        let size = ports.iter().map(|port| port.layout.bytes()).fold(MIN_SURFACE_BYTES, usize::max);
        ports.iter().map(|_| engine.surface(size)).collect::<Result<Vec<_>>>()
    };
    let inputs = surfaces(&ports.inputs)?;
    let outputs = surfaces(&ports.outputs)?;
    for (port, surface) in ports.inputs.iter().zip(&inputs) {
        surface.write(|bytes| port.layout.write(&input(port), bytes))?;
    }
    engine.evaluate(&mut engine.bind(program, &inputs, &outputs)?)?;
    let read = |(Port { name, layout }, surface): (&Port, &E::Surface)| {
        surface.read(|bytes| (name.clone(), layout.read(bytes, layout.width()).to_f32().into_owned()))
    };
    ports.outputs.iter().zip(&outputs).map(read).collect()
}

/// Numbers from -1 to 1 that depend on the port's name, or whatever else the port is meant to hold.
pub fn probe(port: &Port, bindings: &[Binding]) -> Tensor {
    let binding = bindings.iter().find(|binding| binding.port.name == port.name);
    let is_float = binding.map_or(port.layout.dtype, |binding| binding.value.ty.dtype).is_float();
    let mut random = rand_chacha::ChaCha8Rng::from_seed(blake3::hash(port.name.as_bytes()).into());
    let rows = port.layout.rows();
    let width = port.layout.width();
    let element = |index: usize| match (binding.map(|binding| &binding.view), index / width, index % width) {
        (Some(View::Placement), row, column) => f32::from(row == column),
        (Some(View::Mask { .. } | View::Visible), row, column) if column > row.max(width / 8) => {
            f16::MIN.into()
        }
        (Some(View::Mask { .. } | View::Visible), ..) => 0.0,
        _ if is_float => random.random_range(-1.0..1.0),
        _ => random.random::<bool>().into(),
    };
    Tensor::new([rows, width], (0..rows * width).map(element).collect())
}

/// A program on the simulator. It is loaded when the first of its functions is checked.
pub struct Reference<'a> {
    pub source: &'a Source,
    simulator: Simulator,
    program: OnceCell<Result<<Simulator as Engine>::Program>>,
}

impl<'a> Reference<'a> {
    pub(crate) fn new(source: &'a Source, simulator: Simulator) -> Self {
        Self { source, simulator, program: OnceCell::new() }
    }

    fn function(&self, name: &str) -> Result<(<Simulator as Engine>::Program, Ports)> {
        let program = self.program.get_or_init(|| Ok(self.simulator.load(self.source)?.0));
        self.simulator.function(&program.clone()?, name)
    }
}

/// What is wrong with the engine's answer to the probe, if anything.
pub fn mismatch<E: Engine>(
    engine: &E,
    loaded: &(E::Program, Ports),
    reference: &Reference,
    function: &str,
    bindings: &[Binding],
) -> Result<Option<String>> {
    let simulator = &reference.simulator;
    let simulated = reference.function(function)?;
    let simulate = |simulator: Simulator| evaluate(&simulator, &simulated, |port| probe(port, bindings));
    let actual = evaluate(engine, loaded, |port| probe(port, bindings))?;
    let model = simulate(simulator.clone())?;
    let runs = if model.values().any(|values| values.len() < FEW_ELEMENTS) { 3 } else { 1 };
    let noisy =
        (0..runs).map(|seed| simulate(simulator.clone().with_noise(seed))).collect::<Result<Vec<_>>>()?;

    let mut names: Vec<_> = model.keys().collect();
    names.sort();
    Ok(names.into_iter().find_map(|name| {
        let expected = &model[name];
        let Some(actual) = actual.get(name).filter(|actual| actual.len() == expected.len()) else {
            return Some(format!("output `{name}` is missing or has another size"));
        };
        let size = distance(&vec![0.0; expected.len()], expected);
        let spread = noisy.iter().map(|run| distance(&run[name], expected)).fold(0.0, f64::max);
        let error = distance(actual, expected);
        let bound = RELATIVE * size + ABSOLUTE + MARGIN * spread;
        (error > bound).then(|| {
            format!("output `{name}`, of size {size:.3}, is off by {error:.3}, where {bound:.3} is allowed")
        })
    }))
}

/// The root mean square of the differences where `expected` is finite, without the largest few.
fn distance(actual: &[f32], expected: &[f32]) -> f64 {
    let finite = actual.iter().zip(expected).filter(|(_, expected)| expected.is_finite());
    let square = |(actual, expected): (&f32, &f32)| f64::from(actual - expected).powi(2).min(f64::INFINITY);
    let mut squares: Vec<_> = finite.map(square).collect();
    let kept = squares.len() - squares.len() / OUTLIERS;
    if kept < squares.len() {
        squares.select_nth_unstable_by(kept, f64::total_cmp);
    }
    (squares[..kept].iter().sum::<f64>() / kept.max(1) as f64).sqrt()
}

#[cfg(test)]
mod tests {
    use super::distance;

    #[test]
    fn a_nan_is_infinitely_far_and_an_expected_overflow_does_not_count() {
        assert_eq!(distance(&[f32::NAN, 0.0], &[0.0, 0.0]), f64::INFINITY);
        assert_eq!(distance(&[7.0, 3.0], &[f32::INFINITY, 1.0]), 2.0);
    }
}

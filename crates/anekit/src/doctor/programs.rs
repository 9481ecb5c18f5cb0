//! Small programs for the experiments, and an engine to run them on.

use anekit_apple::{NeuralEngine, Settings};
use anekit_cpu::Threads;
use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::{Engine, Source};
use anekit_mil::{Builder, DType, Program, Result, Tensor, TensorType, ValueId, args, reference, text};
use anekit_sim::Simulator;

use crate::runtime::any::AnyEngine;
use crate::runtime::{chosen_chip, first_run};
use crate::{Device, Options};

pub fn simulator(options: &Options) -> Simulator {
    Simulator::new(chosen_chip(options), Threads::new(1))
}

/// The simulator if the options name it. Experiments leave nothing in Apple's cache.
pub fn open(options: &Options, settings: Settings) -> Result<AnyEngine> {
    Ok(match options.device {
        Device::Sim => AnyEngine::Sim(simulator(options)),
        _ => AnyEngine::Ane(NeuralEngine::open(Settings { purge: true, ..settings })?),
    })
}

pub struct Sample {
    pub source: Source,
    program: Program,
}

impl Sample {
    /// A program whose one output is `y`.
    pub fn new(
        inputs: &[(&str, [usize; 4])],
        body: impl FnOnce(&mut Builder, &[ValueId]) -> Result<ValueId>,
    ) -> Result<Self> {
        let mut builder = Builder::new("main");
        let inputs = inputs
            .iter()
            .map(|(name, shape)| builder.input(name, TensorType::new(DType::Fp16, *shape)))
            .collect::<Result<Vec<_>>>()?;
        let y = body(&mut builder, &inputs)?;
        builder.output("y", y)?;
        let program = Program::new(vec![builder.finish()]);
        let mut stored = program.clone();
        let weights = blob::store(&mut stored, WEIGHT_FILE, |tensor| {
            tensor.dtype().is_float() && tensor.ty().rank() > 0
        });
        Ok(Self { source: Source { text: text::print(&stored), weights }, program })
    }

    /// 1x1 convolutions of 16 channels, each with a blob of its own. `variant` changes the weights.
    pub fn convolutions(layers: usize, width: usize, variant: usize) -> Result<Self> {
        Self::new(&[("x", [1, 16, 1, width])], |builder, inputs| {
            (0..layers).try_fold(inputs[0], |x, layer| {
                let phase = (variant * layers + layer) as f32;
                let weight = (0..16 * 16).map(|at| ((at * at % 1009) as f32 + phase).sin() / 4.0).collect();
                let weight = Tensor::new([16, 16, 1, 1], weight).cast(DType::Fp16);
                builder.op(
                    "conv",
                    args![
                        x = x,
                        weight = weight,
                        strides = [1, 1],
                        pad_type = "valid",
                        pad = [0, 0, 0, 0],
                        dilations = [1, 1],
                        groups = 1
                    ],
                )
            })
        })
    }

    /// The largest error of the engine's answer, over the largest element of the exact one.
    pub fn error<E: Engine>(
        &self,
        engine: &E,
        loaded: &(E::Program, anekit_mil::device::Ports),
    ) -> Result<f32> {
        let input = |port: &_| first_run::probe(port, &[]).cast(DType::Fp16);
        let function = &self.program.functions[0];
        let argument = |value: ValueId| {
            let port = loaded.1.inputs.iter().find(|port| port.name == function[value].name);
            port.map(|port| input(port).reshape(function.ty(value).shape.clone()))
        };
        let arguments: Vec<_> = function.arguments().filter_map(argument).collect();
        let exact =
            reference::evaluate(function, &arguments, &mut Default::default())?[0].to_f32().into_owned();
        let actual = first_run::evaluate(engine, loaded, input)?.remove("y").unwrap_or_default();
        let worst = exact.iter().enumerate().map(|(at, exact)| {
            actual.get(at).map_or(f32::INFINITY, |actual| (actual - exact).abs().min(f32::INFINITY))
        });
        Ok(worst.fold(0.0, f32::max) / exact.iter().fold(0f32, |largest, exact| largest.max(exact.abs())))
    }
}

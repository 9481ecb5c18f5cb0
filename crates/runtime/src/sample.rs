//! Small programs that go to the engine just as they are built, with their exact answers to compare.

use std::collections::HashMap;

use anekit_mil::device::{Engine, Port, Ports, Source};
use anekit_mil::{
    Arg, Builder, DType, Function, OpKind, Program, Result, Tensor, TensorType, ValueId, args, reference,
};

use super::first_run;

pub struct Sample {
    pub source: Source,
    program: Program,
}

/// A 1x1 convolution, with every attribute spelt out.
pub fn pointwise(builder: &mut Builder, x: ValueId, weight: impl Into<Arg>) -> Result<ValueId> {
    let arguments = args![
        dilations = [1, 1],
        groups = 1,
        pad = [0, 0, 0, 0],
        pad_type = "valid",
        strides = [1, 1],
        weight = weight.into(),
        x = x
    ];
    builder.op(OpKind::Conv, arguments)
}

/// The weight of a 1x1 convolution that keeps its results near the size of its inputs. `variant` changes it.
pub fn pointwise_weight(outputs: usize, inputs: usize, variant: usize) -> Tensor {
    let element = |at: usize| ((at * at % 1009 + variant) as f32).sin() / (inputs as f32).sqrt();
    Tensor::new([outputs, inputs, 1, 1], (0..outputs * inputs).map(element).collect()).cast(DType::Fp16)
}

impl Sample {
    /// The functions share one weight file.
    pub fn of(functions: Vec<Function>) -> Self {
        let program = Program::new(functions.iter().map(anekit_compiler::finished).collect());
        Self { source: anekit_compiler::written(program.clone()), program }
    }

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
        Ok(Self::of(vec![builder.finish()]))
    }

    /// 1x1 convolutions of 16 channels, each with a blob of its own. `variant` changes the weights.
    pub fn convolutions(layers: usize, width: usize, variant: usize) -> Result<Self> {
        Self::new(&[("x", [1, 16, 1, width])], |builder, inputs| {
            (0..layers).try_fold(inputs[0], |x, layer| {
                pointwise(builder, x, pointwise_weight(16, 16, variant * layers + layer))
            })
        })
    }

    /// The largest error in any output of the first function, for numbers from -1 to 1.
    pub fn error<E: Engine>(&self, engine: &E, loaded: &(E::Program, Ports)) -> Result<f32> {
        let errors = self.errors(engine, loaded, |port| first_run::probe(port, &[]).cast(DType::Fp16))?;
        Ok(errors.into_values().fold(0.0, f32::max))
    }

    /// The largest error in each output of the first function, as a share of that output's largest element.
    pub fn errors<E: Engine>(
        &self,
        engine: &E,
        loaded: &(E::Program, Ports),
        input: impl Fn(&Port) -> Tensor,
    ) -> Result<HashMap<String, f32>> {
        let function = &self.program.functions[0];
        let argument = |value: ValueId| {
            let port = loaded.1.inputs.iter().find(|port| port.name == function[value].name);
            port.map(|port| input(port).reshape(function.ty(value).shape.clone()))
        };
        let arguments: Vec<_> = function.arguments().filter_map(argument).collect();
        let exact = reference::evaluate(function, &arguments, &mut Default::default())?;
        let actual = first_run::evaluate(engine, loaded, input)?;
        let error = |(&output, exact): (&ValueId, Tensor)| {
            let name = &function[output].name;
            let error =
                actual.get(name).map_or(f32::INFINITY, |actual| relative_error(actual, &exact.to_f32()));
            (name.clone(), error)
        };
        Ok(function.body.outputs.iter().zip(exact).map(error).collect())
    }
}

fn relative_error(actual: &[f32], exact: &[f32]) -> f32 {
    if actual.len() != exact.len() || actual.iter().any(|number| number.is_nan()) {
        return f32::INFINITY;
    }
    let worst = actual.iter().zip(exact).map(|(actual, exact)| (actual - exact).abs()).fold(0.0, f32::max);
    worst / exact.iter().map(|exact| exact.abs()).fold(0.0, f32::max)
}

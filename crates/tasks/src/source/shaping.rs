//! Fixing a graph's shapes: from data, from [`Options::shape`](crate::Options::shape), or by default.

use anekit_compiler::passes;
use anekit_formats::coreml::Feature;
use anekit_formats::onnx::Translation;
use anekit_mil::module::{Definition, Fixed, Fixing};
use anekit_mil::{self as mil, Function, Result, ensure, invalid};
use anekit_models::encoder::Encoder;

use super::compression::compress_weights;
use super::graph::{Format, GraphSource};
use crate::Tensor;
use crate::names::{SAMPLES, SHAPE};

/// How many tokens an encoder takes when nothing says.
const DEFAULT_TOKENS: usize = 128;

impl Definition for GraphSource {
    fn fix(&self, shapes: &[Vec<usize>], data: &[mil::Tensor]) -> Result<Fixing> {
        for (input, tensor) in data.iter().enumerate() {
            self.check_shape(input, tensor.shape())?;
        }
        let translated = match &*self.format {
            Format::Mil { program, .. } => self.specialize(&program.functions[0], data)?,
            Format::Onnx(model) => match model.translate(shapes, data)? {
                Translation::Done { function, deciding } => Fixing::Done(Fixed { function, deciding }),
                Translation::NeedsData(error) => Fixing::NeedsData(error),
            },
            Format::Encoder(encoder) => Fixing::Done(Fixed {
                function: self.encoder_function(encoder, shapes)?,
                deciding: Vec::new(),
            }),
        };
        let Fixing::Done(Fixed { function, deciding }) = translated else { return Ok(translated) };
        let names = self.interface.inputs.iter().map(|port| port.identifier.as_str());
        let shapes: Vec<_> = names.zip(shapes.iter().map(Vec::as_slice)).collect();
        let fix = if self.options.as_is { passes::infer_shapes } else { passes::fix_shapes };
        let mut function = fix(&function, &shapes)?;
        compress_weights(&mut function, &self.options)?;
        Ok(Fixing::Done(Fixed { function, deciding }))
    }
}

impl GraphSource {
    /// MIL in which the inputs that decide shapes are constants.
    fn specialize(&self, function: &Function, data: &[mil::Tensor]) -> Result<Fixing> {
        let names = passes::shape_inputs(function);
        let deciding = names.iter().map(|name| self.interface.input(name)).collect::<Result<Vec<_>>>()?;
        if data.is_empty()
            && let Some(name) = names.first()
        {
            return Ok(Fixing::NeedsData(invalid!(
                "a shape depends on the values of input `{name}`; give them with {SAMPLES}"
            )));
        }
        let values: Vec<_> =
            names.iter().zip(&deciding).map(|(name, &input)| (name.as_str(), &data[input])).collect();
        Ok(Fixing::Done(Fixed { function: passes::specialize(function, &values)?, deciding }))
    }

    /// An encoder's function, with the outputs that the interface still lists.
    fn encoder_function(&self, encoder: &Encoder, shapes: &[Vec<usize>]) -> Result<Function> {
        ensure!(
            shapes.iter().all(|shape| *shape == shapes[0]),
            "an encoder's inputs must have one shape, not {shapes:?}"
        );
        let mut function = encoder.function(shapes[0][0], shapes[0][1])?;
        let mut outputs = std::mem::take(&mut function.body.outputs);
        outputs.retain(|&id| self.interface.outputs.iter().any(|port| port.identifier == function[id].name));
        function.body.outputs = outputs;
        Ok(function)
    }

    /// The shape that the options give each input.
    pub(super) fn given_shapes(&self) -> Result<Vec<Option<&[usize]>>> {
        let mut shapes = vec![None; self.interface.inputs.len()];
        for (name, shape) in &self.options.shapes {
            let index = self.interface.input(name)?;
            self.check_shape(index, shape)?;
            let earlier = shapes[index].replace(shape.as_slice());
            ensure!(
                earlier.is_none_or(|earlier| earlier == shape),
                "{SHAPE} gives input `{name}` two shapes"
            );
        }
        Ok(shapes)
    }

    fn check_shape(&self, input: usize, shape: &[usize]) -> Result<()> {
        self.interface.inputs[input].check_shape(shape)?;
        self.feature(input).map_or(Ok(()), |feature| feature.check_shape(shape))
    }

    /// The shapes that a Core ML model allows an input.
    fn feature(&self, input: usize) -> Option<&Feature> {
        let Format::Mil { description: Some(description), .. } = &*self.format else { return None };
        description.inputs.iter().find(|feature| feature.name == self.interface.inputs[input].name())
    }

    /// Every input's shape, if the model and the options leave none open.
    pub(crate) fn settled_shapes(&self) -> Result<Option<Vec<Vec<usize>>>> {
        let given = self.given_shapes()?.into_iter().zip(&self.interface.inputs);
        Ok(given.map(|(shape, port)| shape.map(Vec::from).or_else(|| port.fixed_shape())).collect())
    }

    /// Every input's shape, with a note for each that had to be assumed.
    fn default_shapes(&self) -> Result<Vec<Vec<usize>>> {
        let given = self.given_shapes()?;
        let shapes = match &*self.format {
            Format::Onnx(model) => model.complete_shapes(&given)?,
            Format::Encoder(encoder) => {
                let default = [1, DEFAULT_TOKENS.min(encoder.text_settings().max_tokens)];
                let common = given.iter().find_map(|shape| *shape).unwrap_or(&default);
                given.iter().map(|shape| shape.unwrap_or(common).into()).collect()
            }
            Format::Mil { .. } => {
                let shapes =
                    given.iter().enumerate().map(|(input, given)| self.declared_shape(input, *given));
                shapes.collect::<Result<_>>()?
            }
        };
        let mut assumed = Vec::new();
        for (index, port) in self.interface.inputs.iter().enumerate() {
            if given[index].is_none() && port.fixed_shape().is_none() {
                let extents: Vec<_> = shapes[index].iter().map(usize::to_string).collect();
                assumed.push(format!("{}={}", port.name().escape_debug(), extents.join("x")));
            }
        }
        if !assumed.is_empty() {
            let assumed = assumed.join(", ");
            self.options.note(format_args!(
                "the model's shapes are flexible; using {assumed}, which {SHAPE} changes"
            ));
        }
        Ok(shapes)
    }

    fn declared_shape(&self, input: usize, given: Option<&[usize]>) -> Result<Vec<usize>> {
        let port = &self.interface.inputs[input];
        let settled = given.map(Vec::from).or_else(|| port.fixed_shape());
        settled.or_else(|| self.feature(input)?.default_shape.clone()).ok_or_else(|| {
            let name = port.name();
            invalid!("input `{name}` is {port}; fix its shape with {}", SHAPE.to(format_args!("{name}=...")))
        })
    }

    /// The graph with every shape fixed, when there is no data.
    pub fn fix_by_default(&self) -> Result<Function> {
        Ok(self.fix(&self.default_shapes()?, &[])?.required()?.function)
    }

    /// Named tensors in the order and the types of the inputs, with shapes that the model and the options allow.
    pub(crate) fn admit(&self, inputs: &[(&str, Tensor)]) -> Result<Vec<mil::Tensor>> {
        let data = self.interface.admit(inputs)?;
        for (name, fixed) in &self.options.shapes {
            let shape = data[self.interface.input(name)?].shape();
            ensure!(fixed == shape, "{SHAPE} fixes input `{name}` at {fixed:?}, but its data is {shape:?}");
        }
        Ok(data)
    }

    /// The graph for some data, and the arguments of its first call.
    pub fn bind(&self, inputs: &[(&str, Tensor)]) -> Result<(Function, Vec<mil::Tensor>)> {
        let data = self.admit(inputs)?;
        let shapes: Vec<_> = data.iter().map(|tensor| tensor.shape().to_vec()).collect();
        let function = self.fix(&shapes, &data)?.required()?.function;
        let arguments = self.interface.first_arguments(&function, &data);
        Ok((function, arguments))
    }
}

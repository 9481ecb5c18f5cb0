//! Fixing a graph's shapes: from data, from `--shape`, or by default.

use anekit_compiler::passes;
use anekit_formats::coreml::Feature;
use anekit_formats::onnx::Translation;
use anekit_mil::{self as mil, Function, Result, ensure};

use super::{Format, Source, compress_weights};
use crate::{Options, Tensor};

/// How many tokens an encoder takes when nothing says.
const DEFAULT_TOKENS: usize = 128;

/// A graph of fixed shapes.
pub struct Fixed {
    pub function: Function,
    /// The inputs whose values decided a shape or a branch, so that the function holds for those values only.
    pub deciding: Vec<usize>,
}

/// A graph fixed for some data, and that data as its arguments.
pub struct Bound {
    pub function: Function,
    pub arguments: Vec<mil::Tensor>,
}

impl Source {
    /// The shape that `--shape` gives each input.
    pub(super) fn flagged_shapes<'a>(&self, options: &'a Options) -> Result<Vec<Option<&'a [usize]>>> {
        let mut shapes = vec![None; self.interface.inputs.len()];
        for (name, shape) in &options.shapes {
            let index = self.interface.input(name)?;
            self.check_shape(index, shape)?;
            let earlier = shapes[index].replace(shape.as_slice());
            ensure!(
                earlier.is_none_or(|earlier| earlier == shape),
                "--shape gives input `{name}` two shapes"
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
        self.description()?.inputs.iter().find(|feature| feature.name == self.interface.inputs[input].name())
    }

    /// Every input's shape, if the model and `--shape` leave none open.
    pub fn settled_shapes(&self, options: &Options) -> Result<Option<Vec<Vec<usize>>>> {
        let flagged = self.flagged_shapes(options)?.into_iter().zip(&self.interface.inputs);
        Ok(flagged.map(|(shape, port)| shape.map(Vec::from).or_else(|| port.fixed_shape())).collect())
    }

    /// Every input's shape, with a note for each that had to be assumed.
    fn default_shapes(&self, options: &Options) -> Result<Vec<Vec<usize>>> {
        let (flagged, inputs) = (self.flagged_shapes(options)?, &self.interface.inputs);
        let shapes = match &self.format {
            Format::Onnx(model) => model.complete_shapes(&flagged)?,
            Format::Encoder(encoder) => {
                let default = [1, DEFAULT_TOKENS.min(encoder.text_settings().max_tokens)];
                let common = flagged.iter().find_map(|shape| *shape).unwrap_or(&default);
                flagged.iter().map(|shape| shape.unwrap_or(common).into()).collect()
            }
            Format::Mil { .. } => {
                let shape = |(index, port): (usize, &crate::Port)| {
                    let shape = flagged[index].map(Vec::from).or_else(|| port.fixed_shape());
                    shape.or_else(|| self.feature(index)?.default_shape.clone()).ok_or_else(|| {
                        mil::invalid!(
                            "input `{0}` is {port}; fix its shape with --shape {0}=...",
                            port.name()
                        )
                    })
                };
                inputs.iter().enumerate().map(shape).collect::<Result<_>>()?
            }
        };
        let spell = |index: usize| {
            let extents: Vec<_> = shapes[index].iter().map(usize::to_string).collect();
            format!("{}={}", inputs[index].name().escape_debug(), extents.join("x"))
        };
        let is_assumed = |&index: &usize| flagged[index].is_none() && inputs[index].fixed_shape().is_none();
        let assumed: Vec<_> = (0..inputs.len()).filter(is_assumed).map(spell).collect();
        if !assumed.is_empty() {
            options.note(format!(
                "the model's shapes are flexible; using {}, which --shape changes",
                assumed.join(", ")
            ));
        }
        Ok(shapes)
    }

    /// The graph for a shape of each input. `data` is empty or holds every input. The inner error says that
    /// there is no graph without data.
    pub fn fix(
        &self,
        shapes: &[Vec<usize>],
        data: &[mil::Tensor],
        options: &Options,
    ) -> Result<Result<Fixed>> {
        let (function, deciding) = match &self.format {
            Format::Onnx(model) => match model.translate(shapes, data)? {
                Translation::Done { function, deciding } => (function, deciding),
                Translation::NeedsData(error) => return Ok(Err(error)),
            },
            Format::Encoder(encoder) => {
                ensure!(
                    shapes.iter().all(|shape| *shape == shapes[0]),
                    "an encoder's inputs must have one shape, not {shapes:?}"
                );
                let mut function = encoder.function(shapes[0][0], shapes[0][1])?;
                let is_wanted = |id: &mil::ValueId| {
                    self.interface.outputs.iter().any(|port| port.identifier == function[*id].name)
                };
                function.body.outputs = function.body.outputs.iter().copied().filter(is_wanted).collect();
                (function, Vec::new())
            }
            Format::Mil { .. } => match self.specialized(data)? {
                Ok(specialized) => specialized,
                Err(error) => return Ok(Err(error)),
            },
        };
        let names = self.interface.inputs.iter().map(|port| port.identifier.as_str());
        let shapes: Vec<_> = names.zip(shapes.iter().map(Vec::as_slice)).collect();
        let fix = if options.as_is { passes::infer_shapes } else { passes::fix_shapes };
        let mut function = fix(&function, &shapes)?;
        compress_weights(std::slice::from_mut(&mut function), options)?;
        Ok(Ok(Fixed { function, deciding }))
    }

    /// MIL in which the inputs that decide shapes are constants, and which inputs those are.
    fn specialized(&self, data: &[mil::Tensor]) -> Result<Result<(Function, Vec<usize>)>> {
        let names = passes::shape_inputs(self.graph());
        let deciding = names.iter().map(|name| self.interface.input(name)).collect::<Result<Vec<_>>>()?;
        if let Some(name) = names.first().filter(|_| data.is_empty()) {
            return Ok(Err(mil::invalid!(
                "a shape depends on the values of input `{name}`; `run` and `verify` take them from --input, and \
                 for other commands it must be a constant"
            )));
        }
        let values: Vec<_> =
            names.iter().zip(&deciding).map(|(name, &input)| (name.as_str(), &data[input])).collect();
        Ok(Ok((passes::specialize(self.graph(), &values)?, deciding)))
    }

    /// The graph with every shape fixed, when there is no data.
    pub fn fixed_graph(&self, options: &Options) -> Result<Function> {
        Ok(self.fix(&self.default_shapes(options)?, &[], options)??.function)
    }

    /// Named tensors in the order and the types of the inputs, with shapes that the model and `--shape` allow.
    pub fn admit(&self, inputs: &[(&str, Tensor)], options: &Options) -> Result<Vec<mil::Tensor>> {
        let data = self.interface.admit(inputs)?;
        for (name, fixed) in &options.shapes {
            let shape = data[self.interface.input(name)?].shape();
            ensure!(fixed == shape, "--shape fixes input `{name}` at {fixed:?}, but its data is {shape:?}");
        }
        Ok(data)
    }

    /// The graph for the admitted data of every input.
    pub fn fix_for(&self, data: &[mil::Tensor], options: &Options) -> Result<Fixed> {
        let shapes: Vec<_> = data.iter().map(|tensor| tensor.shape().to_vec()).collect();
        shapes.iter().enumerate().try_for_each(|(input, shape)| self.check_shape(input, shape))?;
        self.fix(&shapes, data, options)?
    }

    pub fn bind(&self, inputs: &[(&str, Tensor)], options: &Options) -> Result<Bound> {
        let data = self.admit(inputs, options)?;
        let function = self.fix_for(&data, options)?.function;
        Ok(Bound { arguments: self.interface.arguments(&function, &data, &[]), function })
    }

    /// The user's name for an input or an output of the function. Any other name is returned as it is.
    pub fn port_name<'a>(&'a self, identifier: &'a str) -> &'a str {
        let mut ports = self.interface.inputs.iter().chain(&self.interface.outputs);
        ports.find(|port| port.identifier == identifier).map_or(identifier, |port| port.name())
    }
}

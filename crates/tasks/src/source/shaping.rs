//! Fixing a graph's shapes: from data, from [`Options::shape`](crate::Options::shape), or by default.

use anekit_compiler::passes;
use anekit_formats::coreml::Feature;
use anekit_formats::onnx;
use anekit_mil::module::{Definition, Fixed, Fixing};
use anekit_mil::stages::Stages;
use anekit_mil::{self as mil, Function, Result, TensorType, bail, ensure, invalid};
use anekit_models::encoder::Encoder;
use anekit_runtime::Wrapper;

use super::compression::compress_weights;
use super::graph::{Format, GraphSource};
use super::{Port, stages};
use crate::Tensor;
use crate::names::{SAMPLES, SHAPE};

/// How many tokens an encoder takes when nothing says.
const DEFAULT_TOKENS: usize = 128;
/// Each is a function to compile.
pub(super) const MOST_SHAPES: usize = 32;

/// The shape that the options give each input, if they give it one.
type Given<'a> = Vec<Option<&'a [usize]>>;
type NamedType<'a> = (&'a str, TensorType);

impl Definition for GraphSource {
    fn fix(&self, shapes: &[Vec<usize>], data: &[mil::Tensor]) -> Result<Fixing> {
        for (input, tensor) in data.iter().enumerate().take(self.interface.inputs.len()) {
            self.check_shape(input, tensor.shape())?;
        }
        let translated = match &*self.format {
            Format::Onnx(model) => return stages::fixed(model.whole.translate(shapes, data)?, &self.options),
            Format::Mil { .. } if !self.compiled.is_empty() => {
                return self.compiled_for(shapes).map(Fixing::Done);
            }
            Format::Mil { program, .. } => self.specialize(&program.functions[0], data)?,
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

    fn flexible_axes(&self) -> Vec<Vec<usize>> {
        let inputs = if self.options.shapes.is_empty() { &self.interface.inputs[..] } else { &[] };
        inputs.iter().map(Port::flexible_axes).collect()
    }

    fn divide(&self, earlier: &[Vec<usize>], data: &[mil::Tensor]) -> Option<(Stages, Vec<usize>)> {
        let Format::Onnx(model) = &*self.format else { return None };
        stages::divided(&model.whole, earlier, data, &self.options)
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

    /// The shapes of the inputs of one of a folder's functions.
    fn shapes_of(&self, function: &Function) -> Vec<Vec<usize>> {
        let is_given = |&input: &mil::ValueId| {
            self.interface.states.iter().all(|state| state.input != function[input].name)
        };
        function.arguments().filter(is_given).map(|input| function.ty(input).shape.clone()).collect()
    }

    /// The function for some shapes, in a folder that was compiled for several.
    fn compiled_for(&self, shapes: &[Vec<usize>]) -> Result<Fixed> {
        let mut functions = self.compiled.iter().map(|compiled| &compiled.function);
        if let Some(function) = functions.clone().find(|function| self.shapes_of(function) == shapes) {
            return Ok(Fixed { function: function.clone(), deciding: Vec::new() });
        }
        let is_flexible = |index: usize| self.interface.inputs[index].fixed_shape().is_none();
        let known: Vec<_> =
            functions.by_ref().map(|function| self.spelt(&self.shapes_of(function), is_flexible)).collect();
        bail!(
            "this folder was compiled for {}, but not for {}; pad the inputs to one of those, run the \
             original model, or compile it with that {SHAPE} too",
            known.join(" and for "),
            self.spelt(shapes, is_flexible)
        )
    }

    /// The shapes of the inputs that are `chosen`, as a user gives them.
    fn spelt(&self, shapes: &[Vec<usize>], chosen: impl Fn(usize) -> bool) -> String {
        let mut spelt = Vec::new();
        for (index, port) in self.interface.inputs.iter().enumerate().filter(|(index, _)| chosen(*index)) {
            let extents: Vec<_> = shapes[index].iter().map(usize::to_string).collect();
            spelt.push(format!("{}={}", port.name().escape_debug(), extents.join("x")));
        }
        spelt.join(", ")
    }

    /// The sets of shapes that the options give, of which there is at least one.
    pub(super) fn shape_sets(&self) -> Result<Vec<Given<'_>>> {
        let mut lists = vec![Vec::new(); self.interface.inputs.len()];
        for (name, shape) in &self.options.shapes {
            let index = self.interface.input(name)?;
            self.check_shape(index, shape)?;
            lists[index].push(shape.as_slice());
        }
        let count = lists.iter().map(Vec::len).fold(1, usize::max);
        ensure!(
            count <= MOST_SHAPES,
            "{SHAPE} gives an input {count} shapes, and the limit is {MOST_SHAPES}"
        );
        for (list, port) in lists.iter().zip(&self.interface.inputs) {
            ensure!(
                list.len() <= 1 || list.len() == count,
                "{SHAPE} gives input `{}` {} shapes and another {count}; they go together in order, so give each input \
                 one shape or {count}",
                port.name().escape_debug(),
                list.len()
            );
        }
        let mut sets = Vec::new();
        for index in 0..count {
            let set: Given = lists.iter().map(|list| list.get(index).or(list.first()).copied()).collect();
            if !sets.contains(&set) {
                sets.push(set);
            }
        }
        Ok(sets)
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

    /// The sets of shapes in which the model and the options leave none open.
    pub(crate) fn settled_shapes(&self) -> Result<Vec<Vec<Vec<usize>>>> {
        let settled = |given: Given| {
            let given = given.into_iter().zip(&self.interface.inputs);
            given.map(|(shape, port)| shape.map(Vec::from).or_else(|| port.fixed_shape())).collect()
        };
        Ok(self.shape_sets()?.into_iter().filter_map(settled).collect())
    }

    /// Every input's shape in each set, with a note for those that had to be assumed.
    pub(super) fn default_shapes(&self) -> Result<Vec<Vec<Vec<usize>>>> {
        if matches!(*self.format, Format::Mil { .. })
            && !self.compiled.is_empty()
            && self.options.shapes.is_empty()
        {
            return Ok(self.compiled.iter().map(|compiled| self.shapes_of(&compiled.function)).collect());
        }
        self.shape_sets()?.iter().map(|given| self.completed(given)).collect()
    }

    fn completed(&self, given: &Given) -> Result<Vec<Vec<usize>>> {
        let shapes = match &*self.format {
            Format::Onnx(model) => model.complete_shapes(given)?,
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
        let is_assumed =
            |index: usize| given[index].is_none() && self.interface.inputs[index].fixed_shape().is_none();
        let assumed = self.spelt(&shapes, is_assumed);
        if !assumed.is_empty() {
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

    /// Each input's name and type when there is no data, and the graph for those unless it runs in stages.
    pub fn fix_by_default(&self) -> Result<(Vec<NamedType<'_>>, Option<Function>)> {
        let shapes = self.default_shapes()?.remove(0);
        let ports = self.interface.inputs.iter().zip(&shapes);
        let function = match self.fix(&shapes, &[])? {
            Fixing::InStages(_) => None,
            fixing => Some(fixing.required()?.function),
        };
        Ok((ports.map(|(port, shape)| (port.name(), port.ty(shape))).collect(), function))
    }

    /// Named tensors in the order and the types of the inputs, with shapes that the model and the options allow. A graph
    /// with random ops also takes the number of the `call`.
    pub fn admit(&self, inputs: &[(&str, Tensor)], call: u64) -> Result<Vec<mil::Tensor>> {
        let mut inputs = inputs.to_vec();
        for (index, port) in self.interface.inputs.iter().enumerate() {
            if let Some(bits) =
                port.default_bits.filter(|_| inputs.iter().all(|(name, _)| *name != port.name()))
            {
                let ty = port.ty(&self.declared_shape(index, self.shape_sets()?[0][index])?);
                let filled = mil::Tensor::from_numbers(ty.clone(), vec![f64::from_bits(bits); ty.count()]);
                inputs.push((port.name(), Tensor::wrap(filled)));
            }
        }
        let mut data = self.interface.admit(&inputs)?;
        for (name, _) in &self.options.shapes {
            let shape = data[self.interface.input(name)?].shape();
            let allowed =
                self.options.shapes.iter().filter(|(other, _)| other == name).map(|(_, shape)| shape);
            let spelt = || allowed.clone().map(|shape| format!("{shape:?}")).collect::<Vec<_>>().join(" or ");
            ensure!(
                allowed.clone().any(|allowed| allowed == shape),
                "{SHAPE} fixes input `{name}` at {}, but its data is {shape:?}",
                spelt()
            );
        }
        if matches!(&*self.format, Format::Onnx(model) if model.draws) {
            data.push(onnx::draw(self.options.seed.unwrap_or(0), call));
        }
        Ok(data)
    }
}

//! A graph's inputs, outputs and states as its user knows them, and the fitting of data to them.

use anekit_formats::{coreml, onnx};
use anekit_mil::module::CarriedState;
use anekit_mil::{self as mil, Context, Function, Result, bail, ensure, invalid};
use anekit_models::encoder::{Encoder, TextSettings};
use anekit_runtime::convert_faithfully;
use serde::{Deserialize, Serialize};

use super::picture::{self, Channels};
use crate::{DType, Tensor};

/// An input or an output of a [`Model`](crate::Model).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    name: String,
    /// Its name in MIL, which allows fewer characters than ONNX does.
    pub(crate) identifier: String,
    dtype: mil::DType,
    dims: Option<Vec<Option<usize>>>,
    pub(crate) image: Option<Channels>,
    /// The values with which it decided a shape or a branch when the model was compiled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) decided: Option<Vec<f64>>,
    /// What every element is when the input is left out, as the bits of an `f64`, since JSON has no infinity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) default_bits: Option<u64>,
}

impl Port {
    /// The name, as the model's file spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        DType::of(self.dtype).unwrap_or(DType::Int8)
    }

    /// The extent of each axis, with `None` for a flexible one. `None` if not even the rank is declared.
    pub fn shape(&self) -> Option<&[Option<usize>]> {
        self.dims.as_deref()
    }

    /// Whether this is an image input, which also takes a picture: `uint8` as `[height, width, channels]`, with
    /// one channel of grey, or red, green and blue.
    pub fn is_image(&self) -> bool {
        self.image.is_some()
    }

    pub(crate) fn new(name: &str, dtype: mil::DType, dims: Vec<Option<usize>>) -> Self {
        Self {
            name: name.into(),
            identifier: name.into(),
            dtype,
            dims: Some(dims),
            image: None,
            decided: None,
            default_bits: None,
        }
    }

    pub(crate) fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.dims.as_ref()?.iter().copied().collect()
    }

    pub(crate) fn flexible_axes(&self) -> Vec<usize> {
        self.dims
            .iter()
            .flatten()
            .enumerate()
            .filter(|(_, dim)| dim.is_none())
            .map(|(axis, _)| axis)
            .collect()
    }

    pub(crate) fn ty(&self, shape: &[usize]) -> mil::TensorType {
        mil::TensorType::new(self.dtype, shape)
    }

    pub(crate) fn check_shape(&self, shape: &[usize]) -> Result<()> {
        let fits = |dims: &Vec<Option<usize>>| {
            dims.len() == shape.len()
                && dims.iter().zip(shape).all(|(dim, extent)| dim.is_none_or(|dim| dim == *extent))
        };
        let name = self.name.escape_debug();
        ensure!(
            self.dims.as_ref().is_none_or(fits),
            "input `{name}` is {self}, so it cannot have the shape {shape:?}"
        );
        Ok(())
    }

    /// The data as this input takes it.
    fn admit(&self, given: &mil::Tensor) -> Result<mil::Tensor> {
        let place = || format!("input `{}`", self.name.escape_debug());
        let tensor = match (self.image, picture::is_picture(given)) {
            (Some(channels), true) => {
                let planes = picture::planes(given, channels);
                let [height, width] = [given.shape()[0], given.shape()[1]];
                let advice = |_| {
                    invalid!(
                        "{} is {self}, but the picture is {width} wide and {height} high; resize it",
                        place()
                    )
                };
                self.check_shape(planes.shape()).map_err(advice)?;
                planes
            }
            (_, is_picture) => match self.check_shape(given.shape()) {
                Err(error) if is_picture => bail!(
                    "{error}; it is no image input, so the model does not say how to scale a picture: prepare it as \
                     the model expects, and give the array"
                ),
                fit => fit.map(|()| given.clone())?,
            },
        };
        let tensor = convert_faithfully(&tensor, self.dtype).at(place)?;
        self.check_decided(&tensor)?;
        Ok(tensor)
    }

    pub(crate) fn check_decided(&self, given: &mil::Tensor) -> Result<()> {
        let Some(decided) = self.decided.as_ref().filter(|decided| **decided != given.to_f64()) else {
            return Ok(());
        };
        bail!(
            "input `{}` decides a shape or a branch, and this plan is for {decided:?}; compile one for each value",
            self.name.escape_debug()
        )
    }
}

/// Displays the type, such as `fp32 [1, ?, 384]`.
impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(dims) = &self.dims else { return write!(f, "{} of any shape", self.dtype) };
        let extents: Vec<_> =
            dims.iter().map(|dim| dim.map_or("?".into(), |extent| extent.to_string())).collect();
        write!(f, "{} [{}]", self.dtype, extents.join(", "))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interface {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub states: Vec<CarriedState>,
    /// A classifier's labels, in the order of its probabilities.
    #[serde(default)]
    pub class_labels: Vec<String>,
    /// How an encoder's text becomes its inputs.
    pub text: Option<TextSettings>,
    /// Present in a folder whose functions are the stages of a graph.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stages: Option<CompiledStages>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompiledStages {
    /// The [type](crate::Weights) that their weights were given, which stages of other shapes get too.
    pub weights: String,
    /// For each function, the inputs that decided its shapes, with their values.
    pub decided: Vec<Vec<(usize, Vec<f64>)>>,
}

impl Interface {
    /// The ports of a function, but for those that stand for `states`.
    pub fn of_function(function: &Function, states: Vec<CarriedState>) -> Result<Self> {
        let port = |side: &str, id: mil::ValueId| {
            let mil::Value { name, ty, .. } = &function[id];
            let numbers = ty.dims().filter(|(dtype, _)| *dtype != mil::DType::String);
            let (dtype, dims) =
                numbers.ok_or_else(|| invalid!("{side} `{name}` is {ty}, which is not supported"))?;
            Ok(Port::new(name, dtype, dims))
        };
        let inputs =
            function.arguments().filter(|&id| states.iter().all(|state| state.input != function[id].name));
        let outputs = &function.body.outputs[..function.body.outputs.len().saturating_sub(states.len())];
        Ok(Self {
            inputs: inputs.map(|id| port("input", id)).collect::<Result<_>>()?,
            outputs: outputs.iter().map(|&id| port("output", id)).collect::<Result<_>>()?,
            states,
            ..Self::default()
        })
    }

    /// Adds what a Core ML model says beside its program.
    pub fn describe(&mut self, description: &coreml::Description) {
        for port in &mut self.inputs {
            let feature = description.inputs.iter().find(|feature| feature.name == port.name);
            port.image = feature.and_then(|feature| feature.image).map(Channels::from);
            port.default_bits = feature.and_then(|feature| feature.default_value).map(f64::to_bits);
        }
        self.class_labels = description.class_labels.clone();
    }

    /// An encoder takes any number of rows and of tokens, which are the axes before the last of its outputs.
    pub fn of_encoder(encoder: &Encoder) -> Result<Self> {
        let mut interface = Self::of_function(&encoder.function(1, 1)?, Vec::new())?;
        interface.inputs.iter_mut().for_each(|port| port.dims = Some(vec![None; 2]));
        for dims in interface.outputs.iter_mut().flat_map(|port| &mut port.dims) {
            dims.iter_mut().rev().skip(1).for_each(|dim| *dim = None);
        }
        Ok(Self { text: Some(encoder.text_settings().clone()), ..interface })
    }

    pub fn of_onnx(model: &onnx::Model) -> Self {
        let port = |port: &onnx::Port| Port {
            name: port.name.clone(),
            identifier: port.identifier.clone(),
            dtype: port.dtype,
            dims: port.ty().and_then(|ty| Some(ty.dims()?.1)),
            image: None,
            decided: None,
            default_bits: None,
        };
        let [inputs, outputs] = [&model.inputs, &model.outputs].map(|ports| ports.iter().map(port).collect());
        Self { inputs, outputs, ..Self::default() }
    }

    /// This interface with the types of a function of fixed shapes, which must have just these ports.
    pub fn fixed_as(&self, function: &Function) -> Result<Self> {
        let mut fixed = Self::of_function(function, self.states.clone())?;
        let is_lifted = |state: &CarriedState| {
            let ty = |ports: &[mil::ValueId], name: &str| {
                ports.iter().find(|&&id| function[id].name == name).map(|&id| &function[id].ty)
            };
            ty(&function.body.inputs, &state.input)
                .is_some_and(|input| Some(input) == ty(&function.body.outputs, &state.output))
        };
        let counts = |interface: &Self| [interface.inputs.len(), interface.outputs.len()];
        ensure!(
            counts(&fixed) == counts(self) && self.states.iter().all(is_lifted),
            "its inputs and outputs are not its graph's"
        );
        for (port, known) in
            fixed.inputs.iter_mut().chain(&mut fixed.outputs).zip(self.inputs.iter().chain(&self.outputs))
        {
            port.name = known.name.clone();
            port.image = known.image;
            port.default_bits = known.default_bits;
            port.decided = known.decided.clone();
        }
        Ok(Self { inputs: fixed.inputs, outputs: fixed.outputs, ..self.clone() })
    }

    /// Leaves open each axis on which another function of the same graph has another extent.
    pub fn widen_for(&mut self, function: &Function) -> Result<()> {
        let other = self.fixed_as(function)?;
        for (port, other) in
            self.inputs.iter_mut().chain(&mut self.outputs).zip(other.inputs.iter().chain(&other.outputs))
        {
            let both =
                port.dims.take().zip(other.dims.as_ref()).filter(|(own, other)| own.len() == other.len());
            port.dims = both.map(|(own, other)| {
                own.iter().zip(other).map(|(own, other)| own.filter(|_| own == other)).collect()
            });
        }
        Ok(())
    }

    pub fn input(&self, name: &str) -> Result<usize> {
        self.inputs.iter().position(|port| port.name == name).ok_or_else(|| {
            let names: Vec<_> = self.inputs.iter().map(|port| port.name.escape_debug().to_string()).collect();
            invalid!("the model has no input `{}`; its inputs are: {}", name.escape_debug(), names.join(", "))
        })
    }

    /// Named tensors in the order and the types of the inputs.
    pub fn admit(&self, given: &[(&str, Tensor)]) -> Result<Vec<mil::Tensor>> {
        let mut data = vec![None; self.inputs.len()];
        for (name, tensor) in given {
            let index = self.input(name)?;
            let earlier = data[index].replace(self.inputs[index].admit(&tensor.0)?);
            ensure!(earlier.is_none(), "input `{}` is given twice", name.escape_debug());
        }
        let missing = |port: &Port| invalid!("input `{}` ({port}) is missing", port.name.escape_debug());
        data.into_iter().zip(&self.inputs).map(|(tensor, port)| tensor.ok_or_else(|| missing(port))).collect()
    }

    /// A function's arguments, from the data of the inputs and states that are still zeros.
    pub fn first_arguments(&self, function: &Function, data: &[mil::Tensor]) -> Vec<mil::Tensor> {
        let mut data = data.iter();
        let argument = |id: mil::ValueId| {
            let is_state = self.states.iter().any(|state| state.input == function[id].name);
            let given = if is_state { None } else { data.next() };
            given.cloned().unwrap_or_else(|| mil::Tensor::zeros(function.ty(id).clone()))
        };
        function.arguments().map(argument).collect()
    }
}

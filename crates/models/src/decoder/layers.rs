//! The layers that models are written in. Activations are fp32 `[1, sequence, channels]`.

use anekit_mil::{Arg, Builder, DType, Function, Result, Tensor, TensorType, ValueId, args};

use super::adapter::{LowRank, NARROW, WIDEN, tensor_name};
use super::config::{Activation, Norm};
use super::parameters::{Form, Parameters, Part};
use super::rope::Rope;
use super::slot::Slot;

pub struct Layers<'a> {
    pub builder: Builder,
    pub parameters: &'a mut Parameters,
    inputs: Vec<(Slot, ValueId)>,
}

/// A linear layer's width, and how its parameters are stored.
#[derive(Clone, Copy)]
pub struct Linear {
    pub outputs: usize,
    pub bias: bool,
    pub transposed: bool,
    pub part: Part,
}

/// The rows of the rotary tables for each position in the sequence.
#[derive(Clone, Copy)]
pub struct Rotation {
    pub cos: ValueId,
    pub sin: ValueId,
}

impl<'a> Layers<'a> {
    pub fn new(builder: Builder, parameters: &'a mut Parameters) -> Self {
        Self { builder, parameters, inputs: Vec::new() }
    }

    /// The function with `value` as its output, and the parameters that became its last inputs.
    pub fn finish(mut self, name: &str, value: ValueId) -> Result<(Function, Vec<Slot>)> {
        self.builder.output(name, value)?;
        Ok((self.builder.finish(), self.inputs.into_iter().map(|(slot, _)| slot).collect()))
    }

    /// Names the layer that the next ops and parameters belong to.
    pub fn enter(&mut self, path: &str) {
        self.builder.origin.scope = Some(path.into());
    }

    /// The one place where a learned tensor enters the graph.
    fn parameter(&mut self, path: &str, role: &str, form: Form, part: Part) -> Result<ValueId> {
        let name = format!("{path}.{role}");
        if self.parameters.are_inputs {
            return self.input(Slot { tensor: self.parameters.saved_name(name), form, part });
        }
        let tensor = self.parameters.get(&name, form, part)?;
        Ok(self.builder.tensor(tensor))
    }

    /// A parameter that is used twice is still one input, so its gradients add up.
    fn input(&mut self, slot: Slot) -> Result<ValueId> {
        if let Some((_, input)) = self.inputs.iter().find(|(known, _)| *known == slot) {
            return Ok(*input);
        }
        let input = self.builder.input(&slot.input_name(), slot.ty())?;
        self.inputs.push((slot, input));
        Ok(input)
    }

    pub fn embedding(&mut self, path: &str, indices: ValueId, shape: [usize; 2]) -> Result<ValueId> {
        self.enter(path);
        let form = Form::Matrix { outputs: shape[0], inputs: shape[1], transposed: false };
        let table = self.parameter(path, "weight", form, Part::WHOLE)?;
        let rows = self.builder.op("gather", args![x = table, indices = indices, axis = 0])?;
        match self.builder.ty(rows).dtype {
            DType::Fp32 => Ok(rows),
            _ => self.builder.op("cast", args![x = rows, dtype = "fp32"]),
        }
    }

    pub fn rotation(&mut self, rope: &Rope, positions: ValueId, shape: [usize; 2]) -> Result<Rotation> {
        let mut rows = |name, wave| {
            let table = self.parameters.derived(name, shape, || rope.table(shape[0], wave));
            self.builder.op("gather", args![x = table, indices = positions, axis = 0])
        };
        Ok(Rotation { cos: rows("cos", f64::cos)?, sin: rows("sin", f64::sin)? })
    }

    pub fn linear(&mut self, path: &str, x: ValueId, linear: Linear) -> Result<ValueId> {
        self.enter(path);
        let (Linear { outputs, bias, transposed, part }, inputs) = (linear, self.builder.ty(x).width());
        let weight = self.parameter(path, "weight", Form::Matrix { outputs, inputs, transposed }, part)?;
        let bias = bias.then(|| self.parameter(path, "bias", Form::Vector { length: outputs }, part));
        let base = self.builder.op("linear", args![x = x, weight = weight, bias = bias.transpose()?])?;
        let (rank, scale) = match &self.parameters.low_rank {
            Some(LowRank::New { rank, scale }) if self.builder.origin.layer.is_some() => {
                (*rank, Some(*scale))
            }
            Some(LowRank::Saved { rank, layers }) if layers.contains(path) => (*rank, None),
            _ => return Ok(base),
        };
        let mut change = x;
        for (ending, outputs, inputs, part) in
            [(NARROW, rank, inputs, Part::WHOLE), (WIDEN, outputs, rank, part)]
        {
            let form = Form::Matrix { outputs, inputs, transposed: false };
            let weight = self.input(Slot { tensor: tensor_name(path, ending), form, part })?;
            change = self.builder.op("linear", args![x = change, weight = weight])?;
        }
        if let Some(scale) = scale {
            change = self.builder.op("mul", args![x = change, y = scale])?;
        }
        self.builder.op("add", args![x = base, y = change])
    }

    pub fn norm(&mut self, path: &str, x: ValueId, norm: Norm) -> Result<ValueId> {
        self.enter(path);
        let form = Form::Vector { length: self.builder.ty(x).width() };
        let gamma = self.parameter(path, "weight", form, Part::WHOLE)?;
        let (kind, beta, epsilon) = match norm {
            Norm::Rms { epsilon } => ("rms_norm", None, epsilon),
            Norm::Layer { epsilon } => {
                ("layer_norm", Some(self.parameter(path, "bias", form, Part::WHOLE)?), epsilon)
            }
        };
        self.builder.op(kind, args![x = x, axes = list([-1]), gamma = gamma, beta = beta, epsilon = epsilon])
    }

    /// Normalises each head of `size` channels by itself, with one gain for all heads.
    pub fn head_norm(&mut self, path: &str, x: ValueId, size: usize, norm: Norm) -> Result<ValueId> {
        self.enter(path);
        // A 0 keeps the sequence length open, but only in a reshape that keeps the rank.
        let x = self.builder.op("expand_dims", args![x = x, axes = list([2])])?;
        let x = self.builder.op("reshape", args![x = x, shape = list([0, 0, -1, size as i32])])?;
        let x = self.norm(path, x, norm)?;
        let x = self.builder.op("reshape", args![x = x, shape = list([0, 0, 1, -1])])?;
        self.builder.op("squeeze", args![x = x, axes = list([2])])
    }

    pub fn activation(&mut self, x: ValueId, activation: Activation) -> Result<ValueId> {
        match activation {
            Activation::Silu => self.builder.op("silu", args![x = x]),
            Activation::Relu => self.builder.op("relu", args![x = x]),
            Activation::Gelu(mode) => self.builder.op("gelu", args![x = x, mode = mode]),
        }
    }

    pub fn add(&mut self, path: &str, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.enter(path);
        self.builder.op("add", args![x = x, y = y])
    }

    pub fn last_row(&mut self, x: ValueId) -> Result<ValueId> {
        let mask = |flags| Tensor::from_integers(TensorType::new(DType::Bool, [3]), flags);
        let (begin, end) = (list([0, -1, 0]), list([0, 0, 0]));
        self.builder.op(
            "slice_by_index",
            args![x = x, begin = begin, end = end, begin_mask = mask([1, 0, 1]), end_mask = mask([1, 1, 1])],
        )
    }
}

fn list<const N: usize>(numbers: [i32; N]) -> Arg {
    numbers.as_slice().into()
}

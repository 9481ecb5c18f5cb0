//! The layers that decoders, encoders and speech models are written in. Activations are fp32 `[batch, sequence, channels]`.
//!
//! A layer is named by its path in the checkpoint, and asks [`Parameters`] for its tensors. Those decide whether each
//! is a constant or an input, and whether a linear layer has an adapter, so a model's `forward` never does.

mod attention;
mod channels;
mod embedding;
mod input;
pub mod lora;
mod mlp;
mod parameters;
mod transpose;

use anekit_mil::{Arg, Builder, DType, Function, OpKind, Result, Tensor, TensorType, ValueId, args};

pub use self::attention::{Attention, Visibility};
pub use self::input::{ParameterInput, Part, Shape};
pub use self::mlp::{Activation, Mlp};
pub use self::parameters::{Parameters, read};
pub use self::transpose::transpose;

pub struct Layers<'a> {
    pub builder: Builder,
    pub parameters: &'a mut Parameters,
    inputs: Vec<(ParameterInput, ValueId)>,
}

/// A linear layer's width, and how its parameters are stored.
#[derive(Clone, Copy)]
pub struct Linear {
    pub outputs: usize,
    pub bias: bool,
    pub transposed: bool,
    pub part: Part,
}

impl Linear {
    /// As PyTorch's `nn.Linear` stores it.
    pub fn new(outputs: usize, bias: bool) -> Self {
        Self { outputs, bias, transposed: false, part: Part::WHOLE }
    }
}

#[derive(Clone, Copy)]
pub enum Norm {
    Rms {
        epsilon: f32,
    },
    /// Its gain is stored less 1, as in Gemma 3.
    RmsFromOne {
        epsilon: f32,
    },
    Layer {
        epsilon: f32,
    },
}

impl Norm {
    pub fn epsilon(self) -> f32 {
        let (Self::Rms { epsilon } | Self::RmsFromOne { epsilon } | Self::Layer { epsilon }) = self;
        epsilon
    }
}

impl<'a> Layers<'a> {
    pub fn new(builder: Builder, parameters: &'a mut Parameters) -> Self {
        Self { builder, parameters, inputs: Vec::new() }
    }

    /// The function with these outputs, and the parameters that became its last inputs.
    pub fn finish(mut self, outputs: &[(&str, ValueId)]) -> Result<(Function, Vec<ParameterInput>)> {
        for &(name, value) in outputs {
            self.builder.output(name, value)?;
        }
        let inputs = self.inputs.into_iter().map(|(input, _)| input).collect();
        Ok((self.builder.finish(), inputs))
    }

    /// Names the layer that the next ops and parameters belong to.
    pub fn enter(&mut self, path: &str) {
        self.builder.origin.scope = Some(path.into());
    }

    pub fn op(&mut self, kind: OpKind, operands: Vec<(&str, Arg)>) -> Result<ValueId> {
        self.builder.op(kind, operands)
    }

    /// The one place where a learned tensor enters the graph.
    pub fn parameter(&mut self, path: &str, role: &str, shape: Shape, part: Part) -> Result<ValueId> {
        let name = format!("{path}.{role}");
        if self.parameters.are_inputs {
            return self.input(ParameterInput { tensor: self.parameters.saved_name(name), shape, part });
        }
        let tensor = self.parameters.get(&name, shape, part)?;
        Ok(self.builder.tensor(tensor))
    }

    /// A parameter that is used twice is still one input, so its gradients add up.
    fn input(&mut self, parameter: ParameterInput) -> Result<ValueId> {
        if let Some((_, input)) = self.inputs.iter().find(|(known, _)| *known == parameter) {
            return Ok(*input);
        }
        let input = self.builder.input(&parameter.input_name(), parameter.ty())?;
        self.inputs.push((parameter, input));
        Ok(input)
    }

    pub fn linear(&mut self, path: &str, x: ValueId, linear: Linear) -> Result<ValueId> {
        self.enter(path);
        let Linear { outputs, transposed, part, .. } = linear;
        let inputs = self.builder.ty(x).width();
        let weight = self.parameter(path, "weight", Shape::Matrix { outputs, inputs, transposed }, part)?;
        let mut bias = None;
        if linear.bias {
            bias = Some(self.parameter(path, "bias", Shape::Vector { length: outputs }, part)?);
        }
        let base = self.op(OpKind::Linear, args![x = x, weight = weight, bias = bias])?;
        match self.low_rank_update(path, x, linear)? {
            Some(update) => self.op(OpKind::Add, args![x = base, y = update]),
            None => Ok(base),
        }
    }

    pub fn norm(&mut self, path: &str, x: ValueId, norm: Norm) -> Result<ValueId> {
        self.enter(path);
        let shape = Shape::Vector { length: self.builder.ty(x).width() };
        let gamma = match norm {
            Norm::RmsFromOne { .. } => self.gain_from_one(path, shape)?,
            _ => self.parameter(path, "weight", shape, Part::WHOLE)?,
        };
        match norm {
            Norm::Rms { epsilon } | Norm::RmsFromOne { epsilon } => {
                self.op(OpKind::RmsNorm, args![x = x, axes = list([-1]), gamma = gamma, epsilon = epsilon])
            }
            Norm::Layer { epsilon } => {
                let beta = self.parameter(path, "bias", shape, Part::WHOLE)?;
                let operands = args![x = x, axes = list([-1]), gamma = gamma, beta = beta, epsilon = epsilon];
                self.op(OpKind::LayerNorm, operands)
            }
        }
    }

    fn gain_from_one(&mut self, path: &str, shape: Shape) -> Result<ValueId> {
        if self.parameters.are_inputs {
            let stored = self.parameter(path, "weight", shape, Part::WHOLE)?;
            return self.op(OpKind::Add, args![x = stored, y = 1f32]);
        }
        let gain = self.parameters.plus_one(&format!("{path}.weight"), shape)?;
        Ok(self.builder.tensor(gain))
    }

    /// Normalises each head of `size` channels by itself, with one gain for all heads.
    pub fn head_norm(&mut self, path: &str, x: ValueId, size: usize, norm: Norm) -> Result<ValueId> {
        self.enter(path);
        self.by_head(x, size, |layers, heads| layers.norm(path, heads, norm))
    }

    /// Gives each head of `size` channels a mean square of 1.
    pub fn unit_heads(&mut self, x: ValueId, size: usize, epsilon: f32) -> Result<ValueId> {
        self.by_head(x, size, |layers, heads| {
            layers.op(OpKind::RmsNorm, args![x = heads, axes = list([-1]), epsilon = epsilon])
        })
    }

    fn by_head(
        &mut self,
        x: ValueId,
        size: usize,
        apply: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        // A 0 keeps the sequence length open, but only in a reshape that keeps the rank.
        let x = self.op(OpKind::ExpandDims, args![x = x, axes = list([2])])?;
        let x = self.op(OpKind::Reshape, args![x = x, shape = list([0, 0, -1, size as i32])])?;
        let x = apply(self, x)?;
        let x = self.op(OpKind::Reshape, args![x = x, shape = list([0, 0, 1, -1])])?;
        self.op(OpKind::Squeeze, args![x = x, axes = list([2])])
    }

    pub fn add(&mut self, path: &str, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.enter(path);
        self.op(OpKind::Add, args![x = x, y = y])
    }

    pub fn times(&mut self, x: ValueId, factor: f32) -> Result<ValueId> {
        self.op(OpKind::Mul, args![x = x, y = factor])
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        self.op(OpKind::Reshape, args![x = x, shape = shape])
    }

    pub fn last_row(&mut self, x: ValueId) -> Result<ValueId> {
        let flags = |flags| Tensor::from_integers(TensorType::new(DType::Bool, [3]), flags);
        let operands = args![
            x = x,
            begin = list([0, -1, 0]),
            end = list([0, 0, 0]),
            begin_mask = flags([1, 0, 1]),
            end_mask = flags([1, 1, 1]),
        ];
        self.op(OpKind::SliceByIndex, operands)
    }
}

fn list<const N: usize>(numbers: [i32; N]) -> Arg {
    numbers.as_slice().into()
}

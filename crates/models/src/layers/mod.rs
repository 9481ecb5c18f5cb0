//! The layers that decoders and encoders are written in. Activations are fp32 `[batch, sequence, channels]`.
//!
//! A layer is named by its path in the checkpoint, and asks [`Parameters`] for its tensors. Those decide whether each
//! is a constant or an input, and whether a linear layer has an adapter, so a model's `forward` never does.

mod attention;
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
    Rms { epsilon: f32 },
    Layer { epsilon: f32 },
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

    /// The rows of a table of `[rows, width]`.
    pub fn embedding(
        &mut self,
        path: &str,
        indices: impl Into<Arg>,
        [rows, width]: [usize; 2],
    ) -> Result<ValueId> {
        self.enter(path);
        let table = self.parameter(path, "weight", Shape::matrix(rows, width), Part::WHOLE)?;
        let rows = self.op(OpKind::Gather, args![x = table, indices = indices.into(), axis = 0])?;
        if self.builder.ty(rows).dtype == DType::Fp32 {
            return Ok(rows);
        }
        self.op(OpKind::Cast, args![x = rows, dtype = "fp32"])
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
        let gamma = self.parameter(path, "weight", shape, Part::WHOLE)?;
        match norm {
            Norm::Rms { epsilon } => {
                self.op(OpKind::RmsNorm, args![x = x, axes = list([-1]), gamma = gamma, epsilon = epsilon])
            }
            Norm::Layer { epsilon } => {
                let beta = self.parameter(path, "bias", shape, Part::WHOLE)?;
                let operands = args![x = x, axes = list([-1]), gamma = gamma, beta = beta, epsilon = epsilon];
                self.op(OpKind::LayerNorm, operands)
            }
        }
    }

    /// Normalises each head of `size` channels by itself, with one gain for all heads.
    pub fn head_norm(&mut self, path: &str, x: ValueId, size: usize, norm: Norm) -> Result<ValueId> {
        self.enter(path);
        // A 0 keeps the sequence length open, but only in a reshape that keeps the rank.
        let x = self.op(OpKind::ExpandDims, args![x = x, axes = list([2])])?;
        let x = self.op(OpKind::Reshape, args![x = x, shape = list([0, 0, -1, size as i32])])?;
        let x = self.norm(path, x, norm)?;
        let x = self.op(OpKind::Reshape, args![x = x, shape = list([0, 0, 1, -1])])?;
        self.op(OpKind::Squeeze, args![x = x, axes = list([2])])
    }

    pub fn add(&mut self, path: &str, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.enter(path);
        self.op(OpKind::Add, args![x = x, y = y])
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

//! The feed-forward half of a block, and its activations.

use anekit_mil::{OpKind, Result, ValueId, args, bail};

use super::{Layers, Linear, Part};
use crate::json::Keys;

#[derive(Clone, Copy)]
pub enum Activation {
    Silu,
    Relu,
    Tanh,
    /// With MIL's name for the form.
    Gelu(&'static str),
}

impl Activation {
    pub const EXACT_GELU: Self = Self::Gelu("EXACT");

    /// Takes it from a config, under transformers' names.
    pub fn configure(keys: &mut Keys, key: &str, default: &str) -> Result<Self> {
        Ok(match keys.take::<String>(key)?.as_deref().unwrap_or(default) {
            "silu" | "swish" => Self::Silu,
            "relu" => Self::Relu,
            "gelu" | "gelu_python" => Self::EXACT_GELU,
            "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
                Self::Gelu("TANH_APPROXIMATION")
            }
            "quick_gelu" => Self::Gelu("SIGMOID_APPROXIMATION"),
            other => bail!("`{key}` is {other:?}; only silu, relu and the forms of gelu are supported"),
        })
    }
}

/// `down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`. The paths are relative to a block.
#[derive(Clone, Copy)]
pub struct Mlp {
    /// The path that the ops between the linear layers are reported under.
    pub scope: &'static str,
    /// If it is the same as `up`, the two are the halves of that layer, and the gate is first.
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
    /// The gate and `up`. `down` is stored alike.
    pub widening: Linear,
    pub activation: Activation,
}

impl Layers<'_> {
    pub fn mlp(&mut self, block: &str, x: ValueId, mlp: Mlp) -> Result<ValueId> {
        let path = |name: &str| format!("{block}.{name}");
        let is_fused = mlp.gate == Some(mlp.up);
        let widening = |index| {
            if is_fused { Linear { part: Part { index, count: 2 }, ..mlp.widening } } else { mlp.widening }
        };
        let wide = self.linear(&path(mlp.gate.unwrap_or(mlp.up)), x, widening(0))?;
        self.enter(&path(mlp.scope));
        let mut wide = self.activation(wide, mlp.activation)?;
        if mlp.gate.is_some() {
            let up = self.linear(&path(mlp.up), x, widening(1))?;
            self.enter(&path(mlp.scope));
            wide = self.op(OpKind::Mul, args![x = wide, y = up])?;
        }
        let outputs = self.builder.ty(x).width();
        self.linear(&path(mlp.down), wide, Linear { outputs, ..mlp.widening })
    }

    pub fn activation(&mut self, x: ValueId, activation: Activation) -> Result<ValueId> {
        match activation {
            Activation::Silu => self.op(OpKind::Silu, args![x = x]),
            Activation::Relu => self.op(OpKind::Relu, args![x = x]),
            Activation::Tanh => self.op(OpKind::Tanh, args![x = x]),
            Activation::Gelu(mode) => self.op(OpKind::Gelu, args![x = x, mode = mode]),
        }
    }
}

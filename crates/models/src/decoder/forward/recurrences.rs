//! What some blocks have in place of attention: LFM2's short convolution, and Qwen3.5's gated delta net.

use anekit_mil::{OpKind, Result, ValueId, args, bail};

use super::{Model, Past};
use crate::decoder::config::DeltaNet;
use crate::layers::{Activation, Linear, Norm, Part, Shape};

impl Model<'_> {
    /// A convolution over the last few tokens, between two gates.
    pub(super) fn gated_convolution(
        &mut self,
        path: &str,
        index: usize,
        x: ValueId,
        taps: usize,
        bias: bool,
    ) -> Result<ValueId> {
        let scope = format!("{path}.conv");
        let linear = Linear::new(self.config.hidden, bias);
        let mut third = |index| {
            self.layers.linear(
                &format!("{scope}.in_proj"),
                x,
                Linear { part: Part { index, count: 3 }, ..linear },
            )
        };
        let (input_gate, output_gate, x) = (third(0)?, third(1)?, third(2)?);
        self.layers.enter(&scope);
        let x = self.layers.op(OpKind::Mul, args![x = x, y = input_gate])?;
        let mut x = self.short_conv(&format!("{scope}.conv"), x, taps, self.state(index, 0)?)?;
        if bias {
            let bias = self.vector(&format!("{scope}.conv"), "bias", linear.outputs)?;
            x = self.layers.op(OpKind::Add, args![x = x, y = bias])?;
        }
        self.layers.enter(&scope);
        let x = self.layers.op(OpKind::Mul, args![x = x, y = output_gate])?;
        self.layers.linear(&format!("{scope}.out_proj"), x, linear)
    }

    pub(super) fn delta_net(
        &mut self,
        path: &str,
        index: usize,
        x: ValueId,
        net: &DeltaNet,
    ) -> Result<ValueId> {
        let scope = format!("{path}.linear_attn");
        let mut project =
            |name, outputs| self.layers.linear(&format!("{scope}.{name}"), x, Linear::new(outputs, false));
        let mixed = project("in_proj_qkv", net.convolved_width())?;
        let gate = project("in_proj_z", net.value_width())?;
        let rate = project("in_proj_b", net.heads)?;
        let step = project("in_proj_a", net.heads)?;

        let mixed = self.short_conv(&format!("{scope}.conv1d"), mixed, net.taps, self.state(index, 0)?)?;
        self.layers.enter(&scope);
        let mixed = self.layers.activation(mixed, self.config.activation)?;
        let key_width = net.key_width();
        let operands = args![
            query = self.layers.channels(mixed, 0, key_width)?,
            key = self.layers.channels(mixed, key_width, key_width)?,
            value = self.layers.channels(mixed, 2 * key_width, net.value_width())?,
            log_decay = self.log_decay(&scope, step, net.heads)?,
            rate = self.layers.op(OpKind::Sigmoid, args![x = rate])?,
            key_heads = net.key_heads,
            state = self.state(index, 1)?,
            positions = self.positions,
        ];
        let recalled = self.layers.op(OpKind::DeltaRule, operands)?;

        // Unlike the model's other norms, this one stores its gain as it is.
        let norm = Norm::Rms { epsilon: self.config.norm.epsilon() };
        let recalled = self.layers.head_norm(&format!("{scope}.norm"), recalled, net.value_size, norm)?;
        let gate = self.layers.activation(gate, Activation::Silu)?;
        let gated = self.layers.op(OpKind::Mul, args![x = recalled, y = gate])?;
        self.layers.linear(&format!("{scope}.out_proj"), gated, Linear::new(self.config.hidden, false))
    }

    /// `-exp(A_log) * softplus(step + dt_bias)`
    fn log_decay(&mut self, scope: &str, step: ValueId, heads: usize) -> Result<ValueId> {
        let bias = self.vector(scope, "dt_bias", heads)?;
        let step = self.layers.op(OpKind::Add, args![x = step, y = bias])?;
        let step = self.layers.op(OpKind::Softplus, args![x = step])?;
        let log_speed = self.vector(scope, "A_log", heads)?;
        let speed = self.layers.op(OpKind::Exp, args![x = log_speed])?;
        let slope = self.layers.times(speed, -1.0)?;
        self.layers.op(OpKind::Mul, args![x = step, y = slope])
    }

    fn short_conv(&mut self, path: &str, x: ValueId, taps: usize, state: ValueId) -> Result<ValueId> {
        self.layers.enter(path);
        let shape = Shape::Taps { taps, channels: self.layers.builder.ty(x).width() };
        let kernel = self.layers.parameter(path, "weight", shape, Part::WHOLE)?;
        self.layers
            .op(OpKind::ShortConv, args![x = x, kernel = kernel, state = state, positions = self.positions])
    }

    /// One of a block's states, in the order of [`Mixer::states`](crate::decoder::config::Mixer::states).
    fn state(&self, block: usize, which: usize) -> Result<ValueId> {
        match &self.past {
            Past::InStates(states) => Ok(states[block][which]),
            Past::InRows { .. } => bail!(
                "a model with recurrent layers, such as LFM2 or Qwen3.5, cannot be trained here; train it with \
                 transformers or PEFT, whose models and adapters do load"
            ),
        }
    }
}

//! One block of an encoder: attention and an MLP, each with a norm and a residual sum.

use anekit_mil::{OpKind, Result, ValueId, args};

use super::config::{Config, NormPlace};
use super::names::Projection;
use crate::layers::{Attention, Layers, Linear, Visibility};

/// The rotary tables, with a row for each token of the batch.
#[derive(Clone, Copy)]
pub struct Rotation {
    pub cos: ValueId,
    pub sin: ValueId,
}

/// How a block's tokens see each other.
#[derive(Clone, Copy)]
pub struct View {
    pub mask: ValueId,
    /// Attention must hide the later tokens, since the mask does not.
    pub is_causal: bool,
    pub rotation: Option<Rotation>,
}

pub struct Block<'a, 'b> {
    pub layers: &'a mut Layers<'b>,
    pub config: &'a Config,
    pub index: usize,
    pub view: View,
}

impl Block<'_, '_> {
    pub fn apply(&mut self, x: ValueId) -> Result<ValueId> {
        let Config { names, norm_place, .. } = *self.config;
        let has_norm = self.index > 0 || norm_place != NormPlace::BeforeAllButFirst;
        let x = self.residual(x, has_norm.then_some(names.attention_norm), Self::attention)?;
        self.residual(x, Some(names.mlp_norm), Self::mlp)
    }

    fn residual(
        &mut self,
        x: ValueId,
        norm: Option<&str>,
        half: fn(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let norm = norm.map(|name| self.path(name));
        if self.config.norm_place == NormPlace::AfterSum
            && let Some(path) = &norm
        {
            let update = half(self, x)?;
            let sum = self.layers.add(path, update, x)?;
            return self.config.norm.apply(self.layers, path, sum);
        }
        let normed = norm.map_or(Ok(x), |path| self.config.norm.apply(self.layers, &path, x))?;
        let update = half(self, normed)?;
        self.layers.add(&format!("{}.{}", self.config.names.blocks, self.index), x, update)
    }

    fn attention(&mut self, x: ValueId) -> Result<ValueId> {
        let Config { names, hidden, heads, key_heads, head_size, attention_bias, norm, .. } = *self.config;
        let [query, key, value] = names.query_key_value;
        let mut query = self.project(query, x, heads * head_size, attention_bias)?;
        let mut key = self.project(key, x, key_heads * head_size, attention_bias)?;
        let value = self.project(value, x, key_heads * head_size, attention_bias)?;
        if let Some([query_norm, key_norm]) = names.head_norms {
            query = self.layers.head_norm(&self.path(query_norm), query, head_size, norm.shared())?;
            key = self.layers.head_norm(&self.path(key_norm), key, head_size, norm.shared())?;
        }
        self.layers.enter(&self.path(names.attention));
        let query = self.rotate(query)?;
        let key = self.rotate(key)?;
        let attended = self.attend([query, key, value])?;
        self.layers.linear(&self.path(names.attention_output), attended, Linear::new(hidden, attention_bias))
    }

    fn rotate(&mut self, x: ValueId) -> Result<ValueId> {
        let Some(Rotation { cos, sin }) = self.view.rotation else { return Ok(x) };
        // The engine rotates one sequence, so the batch's rows are laid end to end.
        let ty = self.layers.builder.ty(x).clone();
        let joined = self.layers.reshape(x, &[1, ty.rows(), ty.width()])?;
        let rotated = self.layers.op(OpKind::Rope, args![x = joined, cos = cos, sin = sin])?;
        self.layers.reshape(rotated, &ty.shape)
    }

    fn attend(&mut self, [query, key, value]: [ValueId; 3]) -> Result<ValueId> {
        let View { mask, is_causal, .. } = self.view;
        let heads = self.config.heads;
        let scale = (self.config.head_size as f32).sqrt().recip();
        if is_causal {
            let mut operands = args![query = query, key = key, value = value, mask = mask];
            operands.extend(args![heads = heads, scale = scale, causal = true]);
            return self.layers.op(OpKind::Attention, operands);
        }
        let attention = Attention { heads, scale, window: None, visibility: Visibility::Masked(mask) };
        self.layers.attention([query, key, value], attention)
    }

    fn mlp(&mut self, x: ValueId) -> Result<ValueId> {
        let Config { names, hidden, inner, mlp_bias, activation, .. } = *self.config;
        let wide = self.project(names.gate.unwrap_or(names.up), x, inner, mlp_bias)?;
        let mut wide = self.layers.activation(wide, activation)?;
        if names.gate.is_some() {
            let up = self.project(names.up, x, inner, mlp_bias)?;
            wide = self.layers.op(OpKind::Mul, args![x = wide, y = up])?;
        }
        self.layers.linear(&self.path(names.down), wide, Linear::new(hidden, mlp_bias))
    }

    fn project(&mut self, projection: Projection, x: ValueId, outputs: usize, bias: bool) -> Result<ValueId> {
        let linear = Linear { part: projection.part, ..Linear::new(outputs, bias) };
        self.layers.linear(&self.path(projection.path), x, linear)
    }

    fn path(&self, name: &str) -> String {
        format!("{}.{}.{name}", self.config.names.blocks, self.index)
    }
}

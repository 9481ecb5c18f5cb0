//! Gemma 4's second embedding of each token, of which every block adds its own share.

use anekit_mil::{OpKind, Result, ValueId, args};

use super::Model;
use crate::decoder::config::{Config, LayerEmbeddings};
use crate::layers::Linear;

impl Model<'_> {
    /// The shares of all the blocks side by side, from a table and from the tokens' first embedding, `x`.
    pub(super) fn embed_for_layers(
        &mut self,
        tokens: ValueId,
        x: ValueId,
        LayerEmbeddings { vocabulary, width }: LayerEmbeddings,
    ) -> Result<ValueId> {
        let Config { names, hidden, norm, .. } = *self.config;
        let path = |name| format!("{}{name}", names.prefix);
        let all = self.config.blocks.len() * width;
        let looked_up = self.layers.embedding(&path("embed_tokens_per_layer"), tokens, [vocabulary, all])?;
        let looked_up = self.layers.times(looked_up, (width as f32).sqrt())?;
        let projected =
            self.layers.linear(&path("per_layer_model_projection"), x, Linear::new(all, false))?;
        let projected = self.layers.times(projected, (hidden as f32).sqrt().recip())?;
        let projected = self.layers.head_norm(&path("per_layer_projection_norm"), projected, width, norm)?;
        let sum = self.layers.op(OpKind::Add, args![x = projected, y = looked_up])?;
        self.layers.times(sum, 0.5f32.sqrt())
    }

    /// Adds a block's share of `embeddings` to the residual stream `x`, which also gates it.
    pub(super) fn add_layer_embedding(
        &mut self,
        path: &str,
        index: usize,
        x: ValueId,
        embeddings: ValueId,
    ) -> Result<ValueId> {
        let Config { hidden, norm, activation, .. } = *self.config;
        let width = self.layers.builder.ty(embeddings).width() / self.config.blocks.len();
        let gate =
            self.layers.linear(&format!("{path}.per_layer_input_gate"), x, Linear::new(width, false))?;
        let gate = self.layers.activation(gate, activation)?;
        let share = self.layers.channels(embeddings, index * width, width)?;
        let gated = self.layers.op(OpKind::Mul, args![x = gate, y = share])?;
        let update =
            self.layers.linear(&format!("{path}.per_layer_projection"), gated, Linear::new(hidden, false))?;
        let update = self.layers.norm(&format!("{path}.post_per_layer_input_norm"), update, norm)?;
        self.layers.add(path, x, update)
    }
}

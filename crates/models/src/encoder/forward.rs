//! An encoder's graph, for one batch size and length.

use anekit_mil::{Arg, Builder, DType, Function, OpKind, Result, Tensor, TensorType, ValueId, args, shape};

use super::block::{Block, Rotation, View};
use super::config::{Config, Positions};
use super::masks::Masks;
use super::modules::Modules;
use super::{EMBEDDING, HIDDEN_STATE, LOGITS, MASK, TOKEN_TYPES, TOKENS, pooling};
use crate::decoder::rope::Rope;
use crate::layers::{Layers, ParameterInput, Parameters};

struct Model<'a> {
    layers: Layers<'a>,
    config: &'a Config,
    batch: usize,
    length: usize,
}

/// The hidden states, the embeddings and any logits, with the parameters that are further inputs.
pub fn forward(
    config: &Config,
    modules: &Modules,
    parameters: &mut Parameters,
    batch: usize,
    length: usize,
) -> Result<(Function, Vec<ParameterInput>)> {
    let mut builder = Builder::new("main");
    let ids = TensorType::new(DType::Int32, [batch, length]);
    let tokens = builder.input(TOKENS, ids.clone())?;
    let mask = builder.input(MASK, ids.clone())?;
    let token_types =
        if config.takes_token_types { builder.input(TOKEN_TYPES, ids)?.into() } else { Arg::from(0) };

    let mut model = Model { layers: Layers::new(builder, parameters), config, batch, length };
    // All that needs integers comes first, so that the engine's part is one stretch.
    let mask = model.layers.op(OpKind::Cast, args![x = mask, dtype = "fp32"])?;
    let shares = pooling::shares(&mut model.layers, &modules.poolings, mask)?;
    let head_shares =
        config.head.as_ref().map(|head| head.shares(&mut model.layers, tokens, mask)).transpose()?;
    let [global, local] = model.views(mask)?;
    let mut hidden = model.embed(tokens, token_types)?;

    let mut layers = model.layers;
    for (index, reach) in config.reaches.iter().enumerate() {
        layers.builder.origin.layer = Some(index);
        let view = if reach.is_some() { local } else { global };
        hidden = Block { layers: &mut layers, config, index, view }.apply(hidden)?;
    }
    // What follows stays in the last block's layer, and so in its program.
    if let Some(path) = config.names.final_norm {
        hidden = config.norm.apply(&mut layers, path, hidden)?;
    }
    let embedding = pooling::pool(&mut layers, &modules.poolings, &modules.steps, hidden, &shares)?;
    let mut outputs = vec![(HIDDEN_STATE, hidden), (EMBEDDING, embedding)];
    if let Some((head, shares)) = config.head.as_ref().zip(head_shares) {
        outputs.push((LOGITS, head.logits(&mut layers, hidden, &shares)?));
    }
    layers.finish(&outputs)
}

impl Model<'_> {
    /// The views of the blocks without a reach, and of those with one.
    fn views(&mut self, mask: ValueId) -> Result<[View; 2]> {
        let masks = Masks::new(&mut self.layers, self.config, mask)?;
        let mut global = View { mask: masks.global, is_causal: self.config.is_causal, rotation: None };
        let mut local_rotation = None;
        if let Positions::Rotary { rope, local_rope } = &self.config.positions {
            global.rotation = Some(self.rotation(rope)?);
            local_rotation = local_rope.as_ref().map(|rope| self.rotation(rope)).transpose()?;
        }
        let local = View {
            mask: masks.local.unwrap_or(global.mask),
            is_causal: global.is_causal && masks.local.is_none(),
            rotation: local_rotation.or(global.rotation),
        };
        Ok([global, local])
    }

    fn rotation(&mut self, rope: &Rope) -> Result<Rotation> {
        let shape = [1, self.batch * self.length, self.config.head_size];
        shape::checked_count(&shape)?;
        self.layers.enter("rotary_emb");
        let mut table = |wave| {
            let rows = rope.table(self.length, wave).to_f32().repeat(self.batch);
            self.layers.builder.tensor(Tensor::new(shape, rows))
        };
        Ok(Rotation { cos: table(f64::cos), sin: table(f64::sin) })
    }

    fn embed(&mut self, tokens: ValueId, token_types: Arg) -> Result<ValueId> {
        let Config { names, vocabulary, hidden, max_tokens, norm, .. } = *self.config;
        let mut positions = None;
        if let Positions::Learned { first, .. } = self.config.positions {
            let indices = self.position_indices(tokens, first)?;
            let shape = [first + max_tokens, hidden];
            positions = Some(self.layers.embedding("embeddings.position_embeddings", indices, shape)?);
        }
        let mut sum = self.layers.embedding(names.words, tokens, [vocabulary, hidden])?;
        if self.config.token_types > 0 {
            let path = "embeddings.token_type_embeddings";
            let types = self.layers.embedding(path, token_types, [self.config.token_types, hidden])?;
            sum = self.layers.add(path, sum, types)?;
        }
        let Some(path) = names.embedding_norm else { return Ok(sum) };
        if let Some(positions) = positions {
            sum = self.layers.add(path, sum, positions)?;
        }
        norm.apply(&mut self.layers, path, sum)
    }

    fn position_indices(&mut self, tokens: ValueId, first: usize) -> Result<Arg> {
        if first == 0 {
            return Ok(Tensor::new([1, self.length], (0..self.length as i32).collect()).into());
        }
        let layers = &mut self.layers;
        let padding = self.config.padding_token as i32;
        let is_text = layers.op(OpKind::NotEqual, args![x = tokens, y = padding])?;
        let is_text = layers.op(OpKind::Cast, args![x = is_text, dtype = "int32"])?;
        let counts = layers.op(OpKind::Cumsum, args![x = is_text, axis = 1])?;
        let counts = layers.op(OpKind::Mul, args![x = counts, y = is_text])?;
        layers.op(OpKind::Add, args![x = counts, y = padding]).map(Arg::from)
    }
}

//! An encoder's graph, for one batch size and length.

use anekit_mil::{
    Arg, Builder, DType, Function, OpKind, Result, Tensor, TensorType, ValueId, args, ensure, shape,
};

use super::config::{Config, Family};
use super::modules::Modules;
use super::pooling::{self, penalty};
use super::{EMBEDDING, HIDDEN_STATE, MASK, TOKEN_TYPES, TOKENS};
use crate::layers::{Attention, Layers, Linear, Mlp, Norm, ParameterInput, Parameters, Visibility};

pub const WORDS: &str = "embeddings.word_embeddings";
/// MPNet always sorts distances into this many buckets, whatever the size of its table.
const BUCKETS: usize = 32;

struct Model<'a> {
    layers: Layers<'a>,
    config: &'a Config,
    batch: usize,
    length: usize,
}

/// The hidden states and the embeddings, with the parameters that are further inputs.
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
    // Only BERT's tokenizers tell a pair's second text by its token type.
    let token_types =
        if config.family == Family::Bert { builder.input(TOKEN_TYPES, ids)?.into() } else { Arg::from(0) };

    let mut model = Model { layers: Layers::new(builder, parameters), config, batch, length };
    // All that needs integers comes first, so that the engine's part is one stretch.
    let mask = model.layers.op(OpKind::Cast, args![x = mask, dtype = "fp32"])?;
    let shares = pooling::shares(&mut model.layers, modules, mask)?;
    let bias = model.attention_bias(mask)?;
    let mut hidden = model.embed(tokens, token_types)?;
    for index in 0..config.blocks {
        model.layers.builder.origin.layer = Some(index);
        hidden = model.block(&format!("{}.{index}", config.names.blocks), hidden, bias)?;
    }
    // The pooling stays in the last block's layer, and so in its program.
    let embedding = pooling::pool(&mut model.layers, modules, hidden, &shares)?;
    model.layers.finish(&[(HIDDEN_STATE, hidden), (EMBEDDING, embedding)])
}

/// MPNet's bucket for the distance from a query to a key: exact when near, logarithmic up to 128.
fn bucket(query: usize, key: usize) -> usize {
    let distance = query.abs_diff(key);
    // The largest k with 8 * 2^(k/2) <= distance, in integers so that no boundary is rounded.
    let far = || (8 + (distance * distance / 64).ilog2() as usize).min(15);
    let direction = if key > query { BUCKETS / 2 } else { 0 };
    direction + if distance < 8 { distance } else { far() }
}

impl Model<'_> {
    /// What every block adds to its scores.
    fn attention_bias(&mut self, mask: ValueId) -> Result<ValueId> {
        let Config { heads, relative_buckets, .. } = *self.config;
        let length = self.length;
        self.layers.enter(MASK);
        let padding = penalty(&mut self.layers, mask, &[self.batch, 1, 1, length])?;
        if self.config.family != Family::MpNet {
            return Ok(padding);
        }
        ensure!(relative_buckets >= BUCKETS, "`relative_attention_num_buckets` must be at least {BUCKETS}");
        shape::checked_count(&[heads, length, length])?;
        let buckets = (0..length).flat_map(|query| (0..length).map(move |key| bucket(query, key) as i32));
        let buckets = Tensor::new([1, length, length], buckets.collect());
        let by_pair =
            self.layers.embedding("encoder.relative_attention_bias", buckets, [relative_buckets, heads])?;
        let by_head = self.layers.op(OpKind::Transpose, args![x = by_pair, perm = [0, 3, 1, 2]])?;
        self.layers.add(MASK, padding, by_head)
    }

    fn embed(&mut self, tokens: ValueId, token_types: Arg) -> Result<ValueId> {
        let config = self.config;
        let hidden = config.hidden;
        let positions = self.positions(tokens)?;
        let mut words = self.layers.embedding(WORDS, tokens, [config.vocabulary, hidden])?;
        let positions =
            self.layers.embedding("embeddings.position_embeddings", positions, [config.positions, hidden])?;
        if config.token_types > 0 {
            let path = "embeddings.token_type_embeddings";
            let types = self.layers.embedding(path, token_types, [config.token_types, hidden])?;
            words = self.layers.add(path, words, types)?;
        }
        self.norm_of_sum("embeddings.LayerNorm", words, positions)
    }

    fn positions(&mut self, tokens: ValueId) -> Result<Arg> {
        if self.config.first_position() == 0 {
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

    fn block(&mut self, path: &str, x: ValueId, bias: ValueId) -> Result<ValueId> {
        let Config { names, inner, activation, .. } = *self.config;
        let attended = self.attention(path, x, bias)?;
        let x = self.norm_of_sum(&format!("{path}.{}", names.attention_norm), attended, x)?;
        let widening = Linear::new(inner, true);
        let mlp = Mlp { scope: names.up, gate: None, up: names.up, down: names.down, widening, activation };
        let update = self.layers.mlp(path, x, mlp)?;
        self.norm_of_sum(&format!("{path}.{}", names.output_norm), update, x)
    }

    fn attention(&mut self, path: &str, x: ValueId, bias: ValueId) -> Result<ValueId> {
        let Config { names, hidden, heads, .. } = *self.config;
        let linear = Linear::new(hidden, true);
        let query = self.layers.linear(&format!("{path}.{}", names.query), x, linear)?;
        let key = self.layers.linear(&format!("{path}.{}", names.key), x, linear)?;
        let value = self.layers.linear(&format!("{path}.{}", names.value), x, linear)?;
        self.layers.enter(&format!("{path}.{}", names.attention));
        let scale = ((hidden / heads) as f32).sqrt().recip();
        let attention = Attention { heads, scale, window: None, visibility: Visibility::Masked(bias) };
        let attended = self.layers.attention([query, key, value], attention)?;
        self.layers.linear(&format!("{path}.{}", names.attention_output), attended, linear)
    }

    fn norm_of_sum(&mut self, path: &str, x: ValueId, y: ValueId) -> Result<ValueId> {
        let sum = self.layers.add(path, x, y)?;
        self.layers.norm(path, sum, Norm::Layer { epsilon: self.config.epsilon })
    }
}

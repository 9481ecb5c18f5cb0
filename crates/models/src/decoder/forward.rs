//! The forward pass that every family shares.

use anekit_mil::{Builder, DType, Function, OpKind, Result, Tensor, TensorType, Type, ValueId, args};

use super::config::{Block, Config, Positions};
use super::families::{HEAD, Projections};
use super::rope::Rope;
use crate::layers::{Attention, Layers, Linear, Mlp, ParameterInput, Parameters, Part, Visibility};

/// The rows of the sequence that get logits.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    All,
    Last,
}

/// The rows of the rotary tables for each position in the sequence.
#[derive(Clone, Copy)]
struct Rotation {
    cos: ValueId,
    sin: ValueId,
}

struct Model<'a> {
    layers: Layers<'a>,
    config: &'a Config,
    positions: ValueId,
    rotation: Option<Rotation>,
}

/// Logits from `tokens` and `positions`, with the parameters that are further inputs.
pub fn forward(
    name: &str,
    config: &Config,
    parameters: &mut Parameters,
    context: usize,
    rows: Rows,
) -> Result<(Function, Vec<ParameterInput>)> {
    let mut builder = Builder::new(name);
    let tokens = builder.input("tokens", TensorType::new(DType::Int32, [1, 1]))?;
    let positions = builder.input("positions", TensorType::new(DType::Int32, [1, 1]))?;
    let cache_type = TensorType::new(DType::Fp32, [1, context, config.key_heads * config.head_size]);
    let cache_type = Type::State(Box::new(cache_type.into()));
    let mut visibilities = Vec::new();
    for index in 0..config.blocks.len() {
        let key_cache = builder.input(&format!("key_cache_{index}"), cache_type.clone())?;
        let value_cache = builder.input(&format!("value_cache_{index}"), cache_type.clone())?;
        visibilities.push(Visibility::Cached { key_cache, value_cache, positions });
    }

    let mut model = Model { layers: Layers::new(builder, parameters), config, positions, rotation: None };
    let logits = model.logits(tokens, context, &visibilities, rows)?;
    model.layers.finish(&[("logits", logits)])
}

/// The loss from `tokens` and `targets`, with the parameters that are further inputs.
///
/// The `batch` sequences lie one after another, so that every layer but attention sees one long one.
pub fn objective(
    config: &Config,
    parameters: &mut Parameters,
    batch: usize,
    sequence: usize,
) -> Result<(Function, Vec<ParameterInput>)> {
    let rows = batch * sequence;
    let mut builder = Builder::new("objective");
    let tokens = builder.input("tokens", TensorType::new(DType::Int32, [1, rows]))?;
    let targets = builder.input("targets", TensorType::new(DType::Int32, [1, rows]))?;
    let positions = (0..sequence as i32).cycle().take(rows).collect();
    let positions = builder.tensor(Tensor::new([1, rows], positions));
    let visibilities = vec![Visibility::Causal { sequence }; config.blocks.len()];

    let mut model = Model { layers: Layers::new(builder, parameters), config, positions, rotation: None };
    let logits = model.logits(tokens, sequence, &visibilities, Rows::All)?;
    let loss = model.layers.op(OpKind::CrossEntropy, args![logits = logits, targets = targets])?;
    model.layers.finish(&[("loss", loss)])
}

impl Model<'_> {
    fn logits(
        &mut self,
        tokens: ValueId,
        context: usize,
        visibilities: &[Visibility],
        rows: Rows,
    ) -> Result<ValueId> {
        let config = self.config;
        let mut x = self.embed(tokens, context)?;
        for (index, (block, &visibility)) in config.blocks.iter().zip(visibilities).enumerate() {
            self.layers.builder.origin.layer = Some(index);
            x = self.block(&format!("{}.{index}", config.names.blocks), x, block, visibility)?;
        }
        self.layers.builder.origin.layer = None;
        self.head(x, rows)
    }

    fn embed(&mut self, tokens: ValueId, context: usize) -> Result<ValueId> {
        let config = self.config;
        let x = self.layers.embedding(config.names.embedding, tokens, [config.vocabulary, config.hidden])?;
        match &config.positions {
            Positions::Learned(path, rows) => {
                let learned = self.layers.embedding(path, self.positions, [*rows, config.hidden])?;
                self.layers.add(path, x, learned)
            }
            Positions::Rotary(rope) => {
                self.rotation = Some(self.rotation(rope, context)?);
                Ok(x)
            }
        }
    }

    fn rotation(&mut self, rope: &Rope, context: usize) -> Result<Rotation> {
        self.layers.enter(&format!("{}rotary_emb", self.config.names.prefix));
        let shape = [context, self.config.head_size];
        let mut rows = |name, wave| {
            let table = self.layers.parameters.derived(name, shape, || rope.table(context, wave));
            self.layers.op(OpKind::Gather, args![x = table, indices = self.positions, axis = 0])
        };
        Ok(Rotation { cos: rows("cos", f64::cos)?, sin: rows("sin", f64::sin)? })
    }

    fn block(&mut self, path: &str, x: ValueId, block: &Block, visibility: Visibility) -> Result<ValueId> {
        let Config { names, norm, .. } = *self.config;
        let normed = self.layers.norm(&format!("{path}.{}", names.attention_norm), x, norm)?;
        let attended = self.attention(path, normed, block, visibility)?;
        let x = self.layers.add(path, x, attended)?;
        let normed = self.layers.norm(&format!("{path}.{}", names.mlp_norm), x, norm)?;
        let update = self.mlp(path, normed)?;
        self.layers.add(path, x, update)
    }

    fn attention(
        &mut self,
        path: &str,
        x: ValueId,
        block: &Block,
        visibility: Visibility,
    ) -> Result<ValueId> {
        let Config { names, hidden, heads, key_heads, head_size, biases, norm, .. } = *self.config;
        let mut project = |index: usize, heads: usize| {
            let (name, part) = match names.query_key_value {
                Projections::Separate(names) => (names[index], Part::WHOLE),
                Projections::Fused(name) => (name, Part { index, count: 3 }),
            };
            let linear = Linear { part, ..self.projection(heads * head_size, biases.query_key_value) };
            self.layers.linear(&format!("{path}.{name}"), x, linear)
        };
        let mut query = project(0, heads)?;
        let mut key = project(1, key_heads)?;
        let value = project(2, key_heads)?;
        let scope = format!("{path}.{}", names.attention);
        if self.config.head_norms {
            query = self.layers.head_norm(&format!("{scope}.q_norm"), query, head_size, norm)?;
            key = self.layers.head_norm(&format!("{scope}.k_norm"), key, head_size, norm)?;
        }
        self.layers.enter(&scope);
        if let Some(Rotation { cos, sin }) = self.rotation {
            query = self.layers.op(OpKind::Rope, args![x = query, cos = cos, sin = sin])?;
            key = self.layers.op(OpKind::Rope, args![x = key, cos = cos, sin = sin])?;
        }
        let attention = Attention { heads, scale: block.attention_scale, window: block.window, visibility };
        let attended = self.layers.attention([query, key, value], attention)?;
        let output = self.projection(hidden, biases.attention_output);
        self.layers.linear(&format!("{path}.{}", names.attention_output), attended, output)
    }

    fn mlp(&mut self, path: &str, x: ValueId) -> Result<ValueId> {
        let Config { names, intermediate, activation, biases, .. } = *self.config;
        let widening = self.projection(intermediate, biases.mlp);
        let mlp =
            Mlp { scope: "mlp", gate: names.gate, up: names.up, down: names.down, widening, activation };
        self.layers.mlp(path, x, mlp)
    }

    fn head(&mut self, mut x: ValueId, rows: Rows) -> Result<ValueId> {
        let Config { names, norm, vocabulary, .. } = *self.config;
        if rows == Rows::Last {
            self.layers.enter(names.final_norm);
            x = self.layers.last_row(x)?;
        }
        let x = self.layers.norm(names.final_norm, x, norm)?;
        self.layers.linear(HEAD, x, Linear::new(vocabulary, false))
    }

    /// A linear layer inside a block.
    fn projection(&self, outputs: usize, bias: bool) -> Linear {
        Linear { transposed: self.config.names.transposed, ..Linear::new(outputs, bias) }
    }
}

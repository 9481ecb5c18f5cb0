//! The forward pass that every family shares.

use anekit_mil::{Builder, DType, Function, Result, Tensor, TensorType, Type, ValueId, args};

use super::attention::{Batch, attend};
use super::config::{Block, Config, Positions};
use super::families::{HEAD, Projections};
use super::layers::{Layers, Linear, Rotation};
use super::parameters::{Parameters, Part};
use super::slot::Slot;

/// The rows of the sequence that get logits.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    All,
    Last,
}

/// Where a block finds the keys and values of earlier tokens.
#[derive(Clone, Copy)]
enum Past {
    Cache {
        keys: ValueId,
        values: ValueId,
    },
    /// In the rows themselves, which are whole sequences.
    Rows(Batch),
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
) -> Result<(Function, Vec<Slot>)> {
    let mut builder = Builder::new(name);
    let tokens = builder.input("tokens", TensorType::new(DType::Int32, [1, 1]))?;
    let positions = builder.input("positions", TensorType::new(DType::Int32, [1, 1]))?;
    let cache_type = TensorType::new(DType::Fp32, [1, context, config.key_heads * config.head_size]);
    let mut state = |name: String| builder.input(&name, Type::State(Box::new(cache_type.clone().into())));
    let cache = |index| {
        Ok(Past::Cache {
            keys: state(format!("key_cache_{index}"))?,
            values: state(format!("value_cache_{index}"))?,
        })
    };
    let caches = (0..config.blocks.len()).map(cache).collect::<Result<Vec<_>>>()?;

    let mut model = Model { layers: Layers::new(builder, parameters), config, positions, rotation: None };
    let logits = model.logits(tokens, context, &caches, rows)?;
    model.layers.finish("logits", logits)
}

/// The loss from `tokens` and `targets`, with the parameters that are further inputs.
pub fn objective(
    config: &Config,
    parameters: &mut Parameters,
    shape: Batch,
) -> Result<(Function, Vec<Slot>)> {
    let (mut builder, rows) = (Builder::new("objective"), shape.batch * shape.sequence);
    let tokens = builder.input("tokens", TensorType::new(DType::Int32, [1, rows]))?;
    let targets = builder.input("targets", TensorType::new(DType::Int32, [1, rows]))?;
    let positions = (0..shape.sequence as i32).cycle().take(rows).collect();
    let positions = builder.tensor(Tensor::new([1, rows], positions));

    let mut model = Model { layers: Layers::new(builder, parameters), config, positions, rotation: None };
    let logits =
        model.logits(tokens, shape.sequence, &vec![Past::Rows(shape); config.blocks.len()], Rows::All)?;
    let loss = model.layers.builder.op("cross_entropy", args![logits = logits, targets = targets])?;
    model.layers.finish("loss", loss)
}

impl Model<'_> {
    fn logits(&mut self, tokens: ValueId, context: usize, pasts: &[Past], rows: Rows) -> Result<ValueId> {
        let config = self.config;
        let mut x = self.embed(tokens, context)?;
        for (index, (block, &past)) in config.blocks.iter().zip(pasts).enumerate() {
            self.layers.builder.origin.layer = Some(index);
            x = self.block(&format!("{}.{index}", config.names.blocks), x, block, past)?;
        }
        self.layers.builder.origin.layer = None;
        self.head(x, rows)
    }

    fn embed(&mut self, tokens: ValueId, context: usize) -> Result<ValueId> {
        let Self { layers, config, positions, rotation } = self;
        let x = layers.embedding(config.names.embedding, tokens, [config.vocabulary, config.hidden])?;
        match &config.positions {
            Positions::Learned(path, rows) => {
                let learned = layers.embedding(path, *positions, [*rows, config.hidden])?;
                layers.add(path, x, learned)
            }
            Positions::Rotary(rope) => {
                layers.enter(&format!("{}rotary_emb", config.names.prefix));
                *rotation = Some(layers.rotation(rope, *positions, [context, config.head_size])?);
                Ok(x)
            }
        }
    }

    fn block(&mut self, path: &str, x: ValueId, block: &Block, past: Past) -> Result<ValueId> {
        let Config { names, norm, .. } = *self.config;
        let normed = self.layers.norm(&format!("{path}.{}", names.attention_norm), x, norm)?;
        let attended = self.attention(path, normed, block, past)?;
        let x = self.layers.add(path, x, attended)?;
        let normed = self.layers.norm(&format!("{path}.{}", names.mlp_norm), x, norm)?;
        let mixed = self.mlp(path, normed)?;
        self.layers.add(path, x, mixed)
    }

    fn attention(&mut self, path: &str, x: ValueId, block: &Block, past: Past) -> Result<ValueId> {
        let Config { names, hidden, heads, key_heads, head_size, biases, norm, .. } = *self.config;
        let mut project = |index: usize, heads: usize| {
            let (name, part) = match names.query_key_value {
                Projections::Separate(names) => (names[index], Part::WHOLE),
                Projections::Fused(name) => (name, Part { index, count: 3 }),
            };
            let linear = Linear { part, ..self.projection(heads * head_size, biases.query_key_value) };
            self.layers.linear(&format!("{path}.{name}"), x, linear)
        };
        let (mut query, mut key, value) =
            (project(0, heads)?, project(1, key_heads)?, project(2, key_heads)?);
        let scope = format!("{path}.{}", names.attention);
        if self.config.head_norms {
            query = self.layers.head_norm(&format!("{scope}.q_norm"), query, head_size, norm)?;
            key = self.layers.head_norm(&format!("{scope}.k_norm"), key, head_size, norm)?;
        }
        self.layers.enter(&scope);
        if let Some(Rotation { cos, sin }) = self.rotation {
            query = self.layers.builder.op("rope", args![x = query, cos = cos, sin = sin])?;
            key = self.layers.builder.op("rope", args![x = key, cos = cos, sin = sin])?;
        }
        let Layers { builder, parameters, .. } = &mut self.layers;
        let attended = match past {
            Past::Rows(shape) => attend(builder, parameters, [query, key, value], self.config, block, shape)?,
            Past::Cache { keys, values } => {
                let operands = args![
                    query = query,
                    key = key,
                    value = value,
                    positions = self.positions,
                    key_cache = keys,
                    value_cache = values,
                    heads = heads,
                    scale = block.attention_scale,
                    window = block.window,
                ];
                builder.op("attention", operands)?
            }
        };
        let output = self.projection(hidden, biases.attention_output);
        self.layers.linear(&format!("{path}.{}", names.attention_output), attended, output)
    }

    fn mlp(&mut self, path: &str, x: ValueId) -> Result<ValueId> {
        let Config { names, hidden, intermediate, activation, biases, .. } = *self.config;
        let (widen, narrow) =
            (self.projection(intermediate, biases.mlp), self.projection(hidden, biases.mlp));
        let scope = format!("{path}.mlp");
        let wide = self.layers.linear(&format!("{path}.{}", names.gate.unwrap_or(names.up)), x, widen)?;
        self.layers.enter(&scope);
        let mut wide = self.layers.activation(wide, activation)?;
        if names.gate.is_some() {
            let up = self.layers.linear(&format!("{path}.{}", names.up), x, widen)?;
            self.layers.enter(&scope);
            wide = self.layers.builder.op("mul", args![x = wide, y = up])?;
        }
        self.layers.linear(&format!("{path}.{}", names.down), wide, narrow)
    }

    fn head(&mut self, mut x: ValueId, rows: Rows) -> Result<ValueId> {
        let Config { names, norm, vocabulary, .. } = *self.config;
        if rows == Rows::Last {
            self.layers.enter(names.final_norm);
            x = self.layers.last_row(x)?;
        }
        let x = self.layers.norm(names.final_norm, x, norm)?;
        self.layers.linear(HEAD, x, Linear { transposed: false, ..self.projection(vocabulary, false) })
    }

    fn projection(&self, outputs: usize, bias: bool) -> Linear {
        Linear { outputs, bias, transposed: self.config.names.transposed, part: Part::WHOLE }
    }
}

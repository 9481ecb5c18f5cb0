//! The forward pass that every family shares.

mod attention;
mod layer_embeddings;
mod recurrences;

use std::collections::HashMap;

use anekit_mil::{Builder, DType, Function, OpKind, Result, Tensor, TensorType, Type, ValueId, args};

use super::config::{Block, Config, Mixer, Positions};
use super::families::HEAD;
use super::rope::Rope;
use crate::layers::{Layers, Linear, Mlp, ParameterInput, Parameters, Part, Shape};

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
    /// How many of a head's channels turn, if not all.
    channels: Option<usize>,
}

/// Where the tokens before a row are.
enum Past {
    /// In each block's states.
    InStates(Vec<Vec<ValueId>>),
    /// In the rows before it, which are whole sequences of this length.
    InRows { sequence: usize, is_packed: bool },
}

struct Model<'a> {
    layers: Layers<'a>,
    config: &'a Config,
    positions: ValueId,
    past: Past,
    /// For each of the config's ropes.
    rotations: Vec<Rotation>,
    /// What the attentions so far have read, by their blocks.
    keys_and_values: HashMap<usize, [ValueId; 2]>,
    /// If a sequence holds several texts, the mask for each size of window.
    packed_masks: HashMap<Option<usize>, ValueId>,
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
    let mut states = Vec::new();
    for (index, block) in config.blocks.iter().enumerate() {
        let mut own = Vec::new();
        for (name, [slots, width]) in block.mixer.states(config.hidden, context) {
            let ty = TensorType::new(DType::Fp32, [1, slots, width]);
            own.push(builder.input(&format!("{name}_{index}"), Type::State(Box::new(ty.into())))?);
        }
        states.push(own);
    }

    let mut model = Model::new(Layers::new(builder, parameters), config, positions, Past::InStates(states));
    let logits = model.logits(tokens, context, rows)?;
    model.layers.finish(&[("logits", logits)])
}

/// The loss from `tokens` and `targets`, with the parameters that are further inputs.
///
/// The `batch` sequences lie one after another, so that every layer but attention sees one long one. If `is_packed`, each
/// holds several texts that do not see one another, and the input `positions` starts again at 0 for each.
pub fn objective(
    config: &Config,
    parameters: &mut Parameters,
    batch: usize,
    sequence: usize,
    is_packed: bool,
) -> Result<(Function, Vec<ParameterInput>)> {
    let rows = batch * sequence;
    let mut builder = Builder::new("objective");
    let tokens = builder.input("tokens", TensorType::new(DType::Int32, [1, rows]))?;
    let targets = builder.input("targets", TensorType::new(DType::Int32, [1, rows]))?;
    let positions = if is_packed {
        builder.input("positions", TensorType::new(DType::Int32, [1, rows]))?
    } else {
        builder.tensor(Tensor::new([1, rows], (0..sequence as i32).cycle().take(rows).collect()))
    };

    let mut model =
        Model::new(Layers::new(builder, parameters), config, positions, Past::InRows { sequence, is_packed });
    let logits = model.logits(tokens, sequence, Rows::All)?;
    let loss = model.layers.op(OpKind::CrossEntropy, args![logits = logits, targets = targets])?;
    model.layers.finish(&[("loss", loss)])
}

impl<'a> Model<'a> {
    fn new(layers: Layers<'a>, config: &'a Config, positions: ValueId, past: Past) -> Self {
        Self {
            layers,
            config,
            positions,
            past,
            rotations: Vec::new(),
            keys_and_values: HashMap::new(),
            packed_masks: HashMap::new(),
        }
    }

    /// These need integers, so they come between the lookups and the blocks, and split no program.
    fn make_packed_masks(&mut self, sequence: usize) -> Result<()> {
        self.layers.enter("attention_mask");
        for block in &self.config.blocks {
            if let Mixer::Attention(own) = &block.mixer
                && !self.packed_masks.contains_key(&own.window)
            {
                let mask = self.layers.packed_mask(self.positions, sequence, own.window)?;
                self.packed_masks.insert(own.window, mask);
            }
        }
        Ok(())
    }

    fn logits(&mut self, tokens: ValueId, context: usize, rows: Rows) -> Result<ValueId> {
        let config = self.config;
        let mut x = self.embed(tokens, context)?;
        if let Past::InRows { sequence, is_packed: true } = self.past {
            self.make_packed_masks(sequence)?;
        }
        let for_layers = config.extras.layer_embeddings.map(|sizes| self.embed_for_layers(tokens, x, sizes));
        let for_layers = for_layers.transpose()?;
        for (index, block) in config.blocks.iter().enumerate() {
            self.layers.builder.origin.layer = Some(index);
            x = self.block(index, x, block, for_layers)?;
        }
        self.layers.builder.origin.layer = None;
        self.head(x, rows)
    }

    fn embed(&mut self, tokens: ValueId, context: usize) -> Result<ValueId> {
        let config = self.config;
        let x = self.layers.embedding(config.names.embedding, tokens, [config.vocabulary, config.hidden])?;
        let x = self.times(x, config.extras.embedding_factor)?;
        match &config.positions {
            Positions::Learned(path, rows) => {
                let learned = self.layers.embedding(path, self.positions, [*rows, config.hidden])?;
                self.layers.add(path, x, learned)
            }
            Positions::Rotary(ropes) => {
                ropes.iter().try_for_each(|rope| self.add_rotation(rope, context))?;
                Ok(x)
            }
        }
    }

    fn add_rotation(&mut self, rope: &Rope, context: usize) -> Result<()> {
        self.layers.enter(&format!("{}rotary_emb", self.config.names.prefix));
        let table = match self.past {
            Past::InStates(_) => Rope::table_for_any_length,
            Past::InRows { .. } => Rope::table,
        };
        let number = self.rotations.len();
        let mut rows = |name, wave| {
            let make = || table(rope, context, wave);
            let table =
                self.layers.parameters.derived(&format!("{name}_{number}"), [context, rope.head_size], make);
            self.layers.op(OpKind::Gather, args![x = table, indices = self.positions, axis = 0])
        };
        let (cos, sin) = (rows("cos", f64::cos)?, rows("sin", f64::sin)?);
        self.rotations.push(Rotation { cos, sin, channels: rope.partial_channels() });
        Ok(())
    }

    fn block(
        &mut self,
        index: usize,
        x: ValueId,
        block: &Block,
        for_layers: Option<ValueId>,
    ) -> Result<ValueId> {
        let Config { names, norm, extras, .. } = *self.config;
        let path = &format!("{}.{index}", names.blocks);
        let normed = self.layers.norm(&format!("{path}.{}", names.mixer_norm), x, norm)?;
        let mixed = match &block.mixer {
            Mixer::Attention(attention) => self.attention(path, index, normed, attention)?,
            &Mixer::ShortConv { taps, bias } => self.gated_convolution(path, index, normed, taps, bias)?,
            Mixer::DeltaNet(net) => self.delta_net(path, index, normed, net)?,
        };
        let x = self.add_update(path, x, mixed, names.update_norms.map(|[of_mixer, _]| of_mixer))?;
        let normed = self.layers.norm(&format!("{path}.{}", names.mlp_norm), x, norm)?;
        let update = self.mlp(path, normed, block.intermediate)?;
        let mut x = self.add_update(path, x, update, names.update_norms.map(|[_, of_mlp]| of_mlp))?;
        if let Some(embeddings) = for_layers {
            x = self.add_layer_embedding(path, index, x, embeddings)?;
        }
        if extras.scales_blocks {
            let factor = self.vector(path, "layer_scalar", 1)?;
            x = self.layers.op(OpKind::Mul, args![x = x, y = factor])?;
        }
        Ok(x)
    }

    /// Adds to the residual stream `x`, through the norm of this name if there is one.
    fn add_update(
        &mut self,
        path: &str,
        x: ValueId,
        mut update: ValueId,
        norm: Option<&str>,
    ) -> Result<ValueId> {
        if let Some(name) = norm {
            update = self.layers.norm(&format!("{path}.{name}"), update, self.config.norm)?;
        }
        let update = self.times(update, self.config.extras.update_factor)?;
        self.layers.add(path, x, update)
    }

    fn mlp(&mut self, path: &str, x: ValueId, intermediate: usize) -> Result<ValueId> {
        let Config { names, activation, biases, .. } = *self.config;
        let widening = self.projection(intermediate, biases.mlp);
        let mlp =
            Mlp { scope: names.mlp, gate: names.gate, up: names.up, down: names.down, widening, activation };
        self.layers.mlp(path, x, mlp)
    }

    fn head(&mut self, mut x: ValueId, rows: Rows) -> Result<ValueId> {
        let Config { names, norm, vocabulary, extras, .. } = *self.config;
        if rows == Rows::Last {
            self.layers.enter(names.final_norm);
            x = self.layers.last_row(x)?;
        }
        let x = self.layers.norm(names.final_norm, x, norm)?;
        // The head has no bias, so factors can come before it, where there are far fewer numbers.
        let x = self.times(x, extras.logit_factor)?;
        let x = self.times(x, extras.logit_cap.map(f32::recip))?;
        let logits = self.layers.linear(HEAD, x, Linear::new(vocabulary, false))?;
        let Some(cap) = extras.logit_cap else { return Ok(logits) };
        let share = self.layers.op(OpKind::Tanh, args![x = logits])?;
        self.layers.times(share, cap)
    }

    /// A linear layer inside a block.
    fn projection(&self, outputs: usize, bias: bool) -> Linear {
        Linear { transposed: self.config.names.transposed, ..Linear::new(outputs, bias) }
    }

    fn vector(&mut self, path: &str, role: &str, length: usize) -> Result<ValueId> {
        self.layers.parameter(path, role, Shape::Vector { length }, Part::WHOLE)
    }

    fn times(&mut self, x: ValueId, factor: Option<f32>) -> Result<ValueId> {
        factor.map_or(Ok(x), |factor| self.layers.times(x, factor))
    }
}

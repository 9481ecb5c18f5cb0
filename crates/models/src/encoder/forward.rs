//! An encoder's graph, for one batch size and length.

use anekit_mil::{Arg, Builder, DType, Function, Result, Tensor, TensorType, ValueId, args};

use super::config::Family;
use super::modules::{Pooling, Step};
use super::weights::{Block, Layer};
use super::{EMBEDDING, Encoder, HIDDEN_STATE, MASK, TOKEN_TYPES, TOKENS};

/// Added where there is padding. It leaves no weight in a softmax, and is well within fp16.
const MASKED: f32 = -1e4;

struct Forward<'a> {
    encoder: &'a Encoder,
    builder: Builder,
    batch: usize,
    length: usize,
}

pub fn forward(encoder: &Encoder, batch: usize, length: usize) -> Result<Function> {
    let mut graph = Forward { encoder, builder: Builder::new("main"), batch, length };
    let mut input = |name| graph.builder.input(name, TensorType::new(DType::Int32, [batch, length]));
    let (tokens, mask) = (input(TOKENS)?, input(MASK)?);
    let token_types = encoder.input_names().contains(&TOKEN_TYPES).then(|| input(TOKEN_TYPES)).transpose()?;
    // All that needs integers comes first, so that the engine's part is one stretch.
    let mask = graph.op("cast", args![x = mask, dtype = "fp32"])?;
    let shares =
        encoder.modules.poolings.iter().map(|&mode| graph.shares(mode, mask)).collect::<Result<Vec<_>>>()?;
    let bias = graph.attention_bias(mask)?;
    let mut hidden = graph.embed(tokens, token_types)?;
    for (index, block) in encoder.weights.blocks.iter().enumerate() {
        graph.builder.origin.layer = Some(index);
        hidden = graph.block(block, hidden, bias)?;
    }
    let embedding = graph.pool(hidden, &shares)?;
    graph.builder.output(HIDDEN_STATE, hidden)?;
    graph.builder.output(EMBEDDING, embedding)?;
    Ok(graph.builder.finish())
}

/// MPNet's bucket for the distance from a query to a key: exact when near, logarithmic up to 128.
fn bucket(query: usize, key: usize) -> usize {
    let distance = query.abs_diff(key);
    // The largest k with 8 * 2^(k/2) <= distance, in integers so that no boundary is rounded.
    let far = || (8 + (distance * distance / 64).ilog2() as usize).min(15);
    usize::from(key > query) * 16 + if distance < 8 { distance } else { far() }
}

impl Forward<'_> {
    fn op(&mut self, kind: &str, args: Vec<(&str, Arg)>) -> Result<ValueId> {
        self.builder.op(kind, args)
    }

    fn enter(&mut self, path: &str) {
        self.builder.origin.scope = Some(path.into());
    }

    fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        self.op("reshape", args![x = x, shape = shape])
    }

    fn linear(&mut self, layer: &Layer, x: ValueId) -> Result<ValueId> {
        self.enter(&layer.path);
        self.op("linear", args![x = x, weight = layer.weight.clone(), bias = layer.bias.clone()])
    }

    /// The norm of a sum.
    fn norm(&mut self, layer: &Layer, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.enter(&layer.path);
        let (sum, epsilon) = (self.op("add", args![x = x, y = y])?, self.encoder.config.epsilon);
        self.op(
            "layer_norm",
            args![
                x = sum,
                axes = [2],
                gamma = layer.weight.clone(),
                beta = layer.bias.clone(),
                epsilon = epsilon
            ],
        )
    }

    fn look_up(&mut self, table: &Layer, indices: impl Into<Arg>) -> Result<ValueId> {
        self.enter(&table.path);
        let rows = self.op("gather", args![x = table.weight.clone(), indices = indices.into(), axis = 0])?;
        if table.weight.dtype() == DType::Fp32 {
            Ok(rows)
        } else {
            self.op("cast", args![x = rows, dtype = "fp32"])
        }
    }

    fn positions(&mut self, tokens: ValueId) -> Result<Arg> {
        let config = &self.encoder.config;
        if !matches!(config.family, Family::Roberta | Family::MpNet) {
            return Ok(Tensor::new([1, self.length], (0..self.length as i32).collect()).into());
        }
        let padding = config.padding_token as i32;
        let is_text = self.op("not_equal", args![x = tokens, y = padding])?;
        let is_text = self.op("cast", args![x = is_text, dtype = "int32"])?;
        let counts = self.op("cumsum", args![x = is_text, axis = 1])?;
        let counts = self.op("mul", args![x = counts, y = is_text])?;
        self.op("add", args![x = counts, y = padding]).map(Arg::from)
    }

    fn embed(&mut self, tokens: ValueId, token_types: Option<ValueId>) -> Result<ValueId> {
        let (weights, positions) = (&self.encoder.weights, self.positions(tokens)?);
        let (mut words, positions) =
            (self.look_up(&weights.words, tokens)?, self.look_up(&weights.positions, positions)?);
        if let Some(table) = &weights.token_types {
            let types = self.look_up(table, token_types.map_or(Arg::from(0), Arg::from))?;
            words = self.op("add", args![x = words, y = types])?;
        }
        self.norm(&weights.norm, words, positions)
    }

    /// 0 for a token and [`MASKED`] for padding, in a shape of as many elements as the mask.
    fn penalty(&mut self, mask: ValueId, shape: &[usize]) -> Result<ValueId> {
        let is_padding = self.op("sub", args![x = 1f32, y = mask])?;
        let penalty = self.op("mul", args![x = is_padding, y = MASKED])?;
        self.reshape(penalty, shape)
    }

    fn attention_bias(&mut self, mask: ValueId) -> Result<ValueId> {
        let (length, heads) = (self.length, self.encoder.config.heads);
        self.enter(MASK);
        let penalty = self.penalty(mask, &[self.batch, 1, 1, length])?;
        let Some(table) = &self.encoder.weights.relative_bias else { return Ok(penalty) };
        anekit_mil::ensure!(
            table.weight.shape()[0] >= 32,
            "`relative_attention_num_buckets` must be at least 32"
        );
        let scores = table.weight.to_f32();
        let score =
            |at: usize| scores[bucket(at / length % length, at % length) * heads + at / (length * length)];
        let count = anekit_mil::shape::checked_count(&[heads, length, length])?;
        self.op(
            "add",
            args![x = penalty, y = Tensor::new([1, heads, length, length], (0..count).map(score).collect())],
        )
    }

    fn block(&mut self, block: &Block, x: ValueId, bias: ValueId) -> Result<ValueId> {
        let config = &self.encoder.config;
        let (size, (activation, mode)) = (config.hidden / config.heads, config.activation);
        let mut by_head = |layer| {
            let projected = self.linear(layer, x)?;
            let split = self.reshape(projected, &[self.batch, self.length, config.heads, size])?;
            self.op("transpose", args![x = split, perm = [0, 2, 1, 3]])
        };
        let (query, key, value) = (by_head(&block.query)?, by_head(&block.key)?, by_head(&block.value)?);
        self.enter(block.query.path.rsplit_once('.').map_or("", |(attention, _)| attention));
        let scores = self.op("matmul", args![x = query, y = key, transpose_y = true])?;
        let scores = self.op("mul", args![x = scores, y = (size as f32).sqrt().recip()])?;
        let scores = self.op("add", args![x = scores, y = bias])?;
        let weights = self.op("softmax", args![x = scores, axis = 3])?;
        let mixed = self.op("matmul", args![x = weights, y = value])?;
        let mixed = self.op("transpose", args![x = mixed, perm = [0, 2, 1, 3]])?;
        let mixed = self.reshape(mixed, &[self.batch, self.length, config.hidden])?;
        let attended = self.linear(&block.attention_output, mixed)?;
        let x = self.norm(&block.attention_norm, attended, x)?;
        let inner = self.linear(&block.up, x)?;
        let inner = self.op(activation, args![x = inner, mode = mode])?;
        let update = self.linear(&block.down, inner)?;
        self.norm(&block.output_norm, update, x)
    }

    /// Each token's share in a pooled vector, `[batch, 1, length]`. For the maximum, a penalty on padding.
    fn shares(&mut self, mode: Pooling, mask: ValueId) -> Result<ValueId> {
        self.enter("pooling");
        let weights = match mode {
            Pooling::Max => return self.penalty(mask, &[self.batch, self.length, 1]),
            Pooling::Mean | Pooling::RootMean => mask,
            Pooling::WeightedMean => self.op(
                "mul",
                args![
                    x = mask,
                    y = Tensor::new([self.length], (1..=self.length).map(|rank| rank as f32).collect())
                ],
            )?,
            Pooling::First | Pooling::Last => {
                let counts =
                    self.op("cumsum", args![x = mask, axis = 1, reverse = matches!(mode, Pooling::Last)])?;
                let is_end = self.op("equal", args![x = counts, y = 1f32])?;
                self.op("select", args![cond = is_end, a = mask, b = 0f32])?
            }
        };
        let total = self.op("reduce_sum", args![x = weights, axes = [1], keep_dims = true])?;
        let mut total = self.op("maximum", args![x = total, y = 1f32])?;
        if let Pooling::RootMean = mode {
            total = self.op("sqrt", args![x = total])?;
        }
        let shares = self.op("real_div", args![x = weights, y = total])?;
        self.reshape(shares, &[self.batch, 1, self.length])
    }

    fn pool(&mut self, hidden: ValueId, shares: &[ValueId]) -> Result<ValueId> {
        let (modules, mut parts) = (&self.encoder.modules, Vec::new());
        self.enter("pooling");
        for (mode, &shares) in modules.poolings.iter().zip(shares) {
            let pooled = if let Pooling::Max = mode {
                let text = self.op("add", args![x = hidden, y = shares])?;
                self.op("reduce_max", args![x = text, axes = [1], keep_dims = true])?
            } else {
                self.op("matmul", args![x = shares, y = hidden])?
            };
            parts.push(self.reshape(pooled, &[self.batch, self.encoder.config.hidden])?);
        }
        let mut x =
            if let [only] = parts[..] { only } else { self.op("concat", args![values = parts, axis = 1])? };
        for step in &modules.steps {
            x = match step {
                Step::Dense(layer, activation) => {
                    let projected = self.linear(layer, x)?;
                    self.op(activation, args![x = projected])?
                }
                &Step::Truncate(kept) => {
                    self.op("slice_by_size", args![x = x, begin = [0, 0], size = [self.batch, kept]])?
                }
                Step::Normalize => {
                    let width = self.builder.ty(x).width();
                    let gain = Tensor::new([width], vec![(width as f32).sqrt().recip(); width]);
                    self.op("rms_norm", args![x = x, axes = [1], gamma = gain, epsilon = 1e-24f32])?
                }
            };
        }
        Ok(x)
    }
}

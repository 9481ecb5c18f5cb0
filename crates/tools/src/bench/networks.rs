//! Well-known architectures with seeded weights, so that timing them needs no download.

use anekit_mil::{Builder, DType, OpKind, Result, Tensor, TensorType, ValueId, args};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::Graph;

/// A graph of one input and one output, with data for it.
pub struct Network {
    pub graph: Graph,
    pub input: Tensor,
}

struct Maker {
    builder: Builder,
    random: ChaCha8Rng,
}

/// The config of SmolLM2-135M, from that of any Llama.
pub fn smollm2(mut config: Value) -> Value {
    let sizes = [
        ("vocab_size", 49152),
        ("hidden_size", 576),
        ("intermediate_size", 1536),
        ("num_hidden_layers", 30),
        ("num_attention_heads", 9),
        ("num_key_value_heads", 3),
        ("max_position_embeddings", 8192),
    ];
    sizes.into_iter().for_each(|(key, size)| config[key] = json!(size));
    config
}

/// MiniLM-L6 on 128 tokens, with mean pooling.
pub fn encoder(is_small: bool) -> Result<Network> {
    let (vocabulary, tokens, heads, layers) = if is_small { (100, 64, 2, 1) } else { (30522, 128, 12, 6) };
    let mut maker = Maker::new();
    let width = 32 * heads;
    let ids = maker.builder.input("x", TensorType::new(DType::Int32, [1, tokens]))?;
    let words = maker.weight(&[vocabulary, width], 1.0);
    let places = maker.weight(&[tokens, width], 1.0);
    let embedded = maker.builder.op(OpKind::Gather, args![x = words, indices = ids, axis = 0])?;
    let mut x = maker.add_and_normalise(embedded, places)?;
    for layer in 0..layers {
        maker.builder.origin.layer = Some(layer);
        let attended = maker.attention(x, heads)?;
        x = maker.add_and_normalise(x, attended)?;
        let hidden = maker.linear(x, 4 * width)?;
        let hidden = maker.builder.op(OpKind::Gelu, args![x = hidden])?;
        let narrowed = maker.linear(hidden, width)?;
        x = maker.add_and_normalise(x, narrowed)?;
    }
    let pooled = maker.builder.op(OpKind::ReduceMean, args![x = x, axes = [1]])?;
    let ids = (0..tokens).map(|_| maker.random.random_range(0..vocabulary as i32)).collect();
    maker.finish(pooled, Tensor::new([1, tokens], ids))
}

/// ResNet-18 on one 224 x 224 image, with its batch norms folded.
pub fn classifier(is_small: bool) -> Result<Network> {
    let (side, widths, classes): (_, &[usize], _) =
        if is_small { (32, &[16, 32], 10) } else { (224, &[64, 128, 256, 512], 1000) };
    let mut maker = Maker::new();
    let image = maker.uniform(&[1, 3, side, side], 1.0);
    let x = maker.builder.input("x", image.ty().clone())?;
    let x = maker.conv(x, widths[0], 7, 2)?;
    let x = maker.builder.op(OpKind::Relu, args![x = x])?;
    let pool = args![x = x, kernel_sizes = [3, 3], strides = [2, 2], pad_type = "custom", pad = [1; 4]];
    let mut x = maker.builder.op(OpKind::MaxPool, pool)?;
    for width in widths.iter().flat_map(|&width| [width; 2]) {
        x = maker.residual_block(x, width)?;
    }
    let pooled = maker.builder.op(OpKind::ReduceMean, args![x = x, axes = [2, 3]])?;
    let logits = maker.linear(pooled, classes)?;
    maker.finish(logits, image)
}

impl Maker {
    fn new() -> Self {
        Self { builder: Builder::new("main"), random: ChaCha8Rng::seed_from_u64(0) }
    }

    fn finish(mut self, output: ValueId, input: Tensor) -> Result<Network> {
        self.builder.output("y", output)?;
        Ok(Network { graph: anekit_tasks::internal::graph_of(self.builder), input })
    }

    fn uniform(&mut self, shape: &[usize], deviation: f32) -> Tensor {
        let bound = deviation * 3f32.sqrt();
        Tensor::new(
            shape,
            (0..shape.iter().product()).map(|_| self.random.random_range(-bound..bound)).collect(),
        )
    }

    fn weight(&mut self, shape: &[usize], deviation: f32) -> ValueId {
        let tensor = self.uniform(shape, deviation);
        self.builder.tensor(tensor)
    }

    /// A weight that keeps the size of its input, and a bias.
    fn layer(&mut self, shape: &[usize]) -> (ValueId, ValueId) {
        let inputs: usize = shape[1..].iter().product();
        (self.weight(shape, (inputs as f32).sqrt().recip()), self.weight(&shape[..1], 0.1))
    }

    fn linear(&mut self, x: ValueId, outputs: usize) -> Result<ValueId> {
        let (weight, bias) = self.layer(&[outputs, self.builder.ty(x).width()]);
        self.builder.op(OpKind::Linear, args![x = x, weight = weight, bias = bias])
    }

    fn conv(&mut self, x: ValueId, outputs: usize, kernel: usize, stride: usize) -> Result<ValueId> {
        let (weight, bias) = self.layer(&[outputs, self.builder.ty(x).shape[1], kernel, kernel]);
        let strides = [stride; 2];
        let pad = [kernel / 2; 4];
        self.builder.op(
            OpKind::Conv,
            args![x = x, weight = weight, bias = bias, strides = strides, pad_type = "custom", pad = pad],
        )
    }

    fn residual_block(&mut self, x: ValueId, width: usize) -> Result<ValueId> {
        let widens = self.builder.ty(x).shape[1] != width;
        let y = self.conv(x, width, 3, if widens { 2 } else { 1 })?;
        let y = self.builder.op(OpKind::Relu, args![x = y])?;
        let y = self.conv(y, width, 3, 1)?;
        let shortcut = if widens { self.conv(x, width, 1, 2)? } else { x };
        let sum = self.builder.op(OpKind::Add, args![x = y, y = shortcut])?;
        self.builder.op(OpKind::Relu, args![x = sum])
    }

    fn add_and_normalise(&mut self, x: ValueId, y: ValueId) -> Result<ValueId> {
        let width = self.builder.ty(x).width();
        let gamma = self.weight(&[width], 1.0);
        let beta = self.weight(&[width], 0.1);
        let sum = self.builder.op(OpKind::Add, args![x = x, y = y])?;
        self.builder.op(OpKind::LayerNorm, args![x = sum, axes = [2], gamma = gamma, beta = beta])
    }

    fn attention(&mut self, x: ValueId, heads: usize) -> Result<ValueId> {
        let tokens = self.builder.ty(x).rows();
        let width = self.builder.ty(x).width();
        let mut project = || {
            let projected = self.linear(x, width)?;
            let split = self
                .builder
                .op(OpKind::Reshape, args![x = projected, shape = [1, tokens, heads, width / heads]])?;
            self.builder.op(OpKind::Transpose, args![x = split, perm = [0, 2, 1, 3]])
        };
        let query = project()?;
        let key = project()?;
        let value = project()?;
        let builder = &mut self.builder;
        let scores = builder.op(OpKind::Matmul, args![x = query, y = key, transpose_y = true])?;
        let scores =
            builder.op(OpKind::Mul, args![x = scores, y = ((width / heads) as f32).sqrt().recip()])?;
        let shares = builder.op(OpKind::Softmax, args![x = scores, axis = 3])?;
        let mixed = builder.op(OpKind::Matmul, args![x = shares, y = value])?;
        let mixed = builder.op(OpKind::Transpose, args![x = mixed, perm = [0, 2, 1, 3]])?;
        let joined = builder.op(OpKind::Reshape, args![x = mixed, shape = [1, tokens, width]])?;
        self.linear(joined, width)
    }
}

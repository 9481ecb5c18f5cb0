//! Whisper's encoder and decoder.

use anekit_mil::{Builder, DType, Function, OpKind, Result, TensorType, Type, ValueId, args};

use super::config::{Config, Stack};
use crate::layers::{
    Activation, Attention, Layers, Linear, Mlp, Norm, ParameterInput, Parameters, Part, Shape, Visibility,
};

pub const SCORE: &str = "score";
pub const NEXT: &str = "next";
pub const ENCODE: &str = "encode";
pub(super) const EMBEDDING: &str = "model.decoder.embed_tokens";
pub(super) const HEAD: &str = "proj_out";
const NORM: Norm = Norm::Layer { epsilon: 1e-5 };
/// The second convolution has this stride, so a position of the encoder stands for so many frames.
const STRIDE: usize = 2;

/// A layer's keys and values.
type Pair = [ValueId; 2];

struct Model<'a> {
    layers: Layers<'a>,
    config: &'a Config,
    stack: Stack,
}

/// The model's functions, with the parameters that are further inputs of theirs.
pub fn functions(
    config: &Config,
    parameters: &mut Parameters,
) -> Result<(Vec<Function>, Vec<ParameterInput>)> {
    let (score, of_decoder) = Model::new(SCORE, config, config.decoder, parameters).decoder()?;
    let (next, _) = Model::new(NEXT, config, config.decoder, parameters).decoder()?;
    let (encode, of_encoder) = Model::new(ENCODE, config, config.encoder, parameters).encoder()?;
    Ok((vec![score, next, with_own_names(encode)], [of_decoder, of_encoder].concat()))
}

impl<'a> Model<'a> {
    fn new(name: &str, config: &'a Config, stack: Stack, parameters: &'a mut Parameters) -> Self {
        Self { layers: Layers::new(Builder::new(name), parameters), config, stack }
    }

    fn encoder(mut self) -> Result<(Function, Vec<ParameterInput>)> {
        let Config { mels, width, .. } = *self.config;
        let positions = self.stack.positions;
        let ty = TensorType::new(DType::Fp32, [1, mels, STRIDE * positions]);
        let features = self.layers.builder.input("features", ty)?;
        let heard = self.states("heard", positions)?;

        let x = self.convolution("model.encoder.conv1", features, 1)?;
        let x = self.convolution("model.encoder.conv2", x, STRIDE)?;
        let x = self.layers.op(OpKind::Transpose, args![x = x, perm = [0, 2, 1]])?;
        let path = "model.encoder.embed_positions";
        let table = self.layers.parameter(path, "weight", Shape::matrix(positions, width), Part::WHOLE)?;
        let table = self.layers.op(OpKind::Cast, args![x = table, dtype = "fp32"])?;
        let mut x = self.layers.add(path, x, table)?;
        for index in 0..self.stack.layers {
            self.layers.builder.origin.layer = Some(index);
            let block = &format!("model.encoder.layers.{index}");
            x = self.attend(&format!("{block}.self_attn"), x, Visibility::All, Self::project)?;
            x = self.feed_forward(block, x)?;
        }
        self.layers.builder.origin.layer = None;
        let encoded = self.layers.norm("model.encoder.layer_norm", x, NORM)?;

        // The decoder's keys and values of the sound are the same for every token, so they are made here.
        for (index, states) in heard.into_iter().enumerate() {
            let pair = self.project(&format!("model.decoder.layers.{index}.encoder_attn"), encoded)?;
            for (state, x) in states.into_iter().zip(pair) {
                self.layers.op(OpKind::CacheWrite, args![cache = state, x = x])?;
            }
        }
        self.layers.finish(&[("encoded", encoded)])
    }

    fn decoder(mut self) -> Result<(Function, Vec<ParameterInput>)> {
        let Config { width, vocabulary, encoder, .. } = *self.config;
        let context = self.stack.positions;
        let tokens = self.layers.builder.input("tokens", TensorType::new(DType::Int32, [1, 1]))?;
        let positions = self.layers.builder.input("positions", TensorType::new(DType::Int32, [1, 1]))?;
        let caches = self.states("said", context)?;
        let heard = self.states("heard", encoder.positions)?;

        let x = self.layers.embedding(EMBEDDING, tokens, [vocabulary, width])?;
        let path = "model.decoder.embed_positions";
        let learned = self.layers.embedding(path, positions, [context, width])?;
        let mut x = self.layers.add(path, x, learned)?;
        for (index, (caches, heard)) in caches.into_iter().zip(heard).enumerate() {
            self.layers.builder.origin.layer = Some(index);
            let block = &format!("model.decoder.layers.{index}");
            let remember = |model: &mut Self, path: &str, x| {
                let mut pair = model.project(path, x)?;
                for (x, cache) in pair.iter_mut().zip(caches) {
                    *x = model
                        .layers
                        .op(OpKind::CacheWrite, args![cache = cache, x = *x, slots = positions])?;
                }
                Ok(pair)
            };
            x = self.attend(&format!("{block}.self_attn"), x, Visibility::Stored { positions }, remember)?;
            x = self.attend(&format!("{block}.encoder_attn"), x, Visibility::All, |_, _, _| Ok(heard))?;
            x = self.feed_forward(block, x)?;
        }
        self.layers.builder.origin.layer = None;

        let path = "model.decoder.layer_norm";
        if self.layers.builder.function().name == NEXT {
            self.layers.enter(path);
            x = self.layers.last_row(x)?;
        }
        let x = self.layers.norm(path, x, NORM)?;
        let logits = self.layers.linear(HEAD, x, Linear::new(vocabulary, false))?;
        self.layers.finish(&[("logits", logits)])
    }

    /// A pair for each layer of the decoder.
    fn states(&mut self, name: &str, slots: usize) -> Result<Vec<Pair>> {
        let ty = Type::State(Box::new(TensorType::new(DType::Fp32, [1, slots, self.config.width]).into()));
        let mut input =
            |role, index| self.layers.builder.input(&format!("{name}_{role}_{index}"), ty.clone());
        (0..self.config.decoder.layers)
            .map(|index| Ok([input("keys", index)?, input("values", index)?]))
            .collect()
    }

    fn convolution(&mut self, path: &str, x: ValueId, stride: usize) -> Result<ValueId> {
        self.layers.enter(path);
        let outputs = self.config.width;
        let kernel = Shape::Kernel { outputs, inputs: self.layers.builder.ty(x).shape[1], taps: 3 };
        let weight = self.layers.parameter(path, "weight", kernel, Part::WHOLE)?;
        let bias = self.layers.parameter(path, "bias", Shape::Vector { length: outputs }, Part::WHOLE)?;
        let operands =
            args![x = x, weight = weight, bias = bias, strides = [stride], pad_type = "custom", pad = [1, 1]];
        let sums = self.layers.op(OpKind::Conv, operands)?;
        self.layers.activation(sums, Activation::EXACT_GELU)
    }

    /// The keys have no bias, which would add the same to all of a query's scores.
    fn project(&mut self, path: &str, x: ValueId) -> Result<Pair> {
        let width = self.config.width;
        let key = self.layers.linear(&format!("{path}.k_proj"), x, Linear::new(width, false))?;
        let value = self.layers.linear(&format!("{path}.v_proj"), x, Linear::new(width, true))?;
        Ok([key, value])
    }

    /// Adds an attention to the residual stream `x`. `source` makes its keys and values from the normalised stream.
    fn attend(
        &mut self,
        path: &str,
        x: ValueId,
        visibility: Visibility,
        source: impl FnOnce(&mut Self, &str, ValueId) -> Result<Pair>,
    ) -> Result<ValueId> {
        let heads = self.stack.heads;
        let linear = Linear::new(self.config.width, true);
        let normed = self.layers.norm(&format!("{path}_layer_norm"), x, NORM)?;
        let query = self.layers.linear(&format!("{path}.q_proj"), normed, linear)?;
        let [key, value] = source(self, path, normed)?;
        self.layers.enter(path);
        let scale = ((self.config.width / heads) as f32).sqrt().recip();
        let attention = Attention { heads, scale, window: None, visibility };
        let attended = self.layers.attention([query, key, value], attention)?;
        let update = self.layers.linear(&format!("{path}.out_proj"), attended, linear)?;
        self.layers.add(path, x, update)
    }

    fn feed_forward(&mut self, block: &str, x: ValueId) -> Result<ValueId> {
        let normed = self.layers.norm(&format!("{block}.final_layer_norm"), x, NORM)?;
        let mlp = Mlp {
            scope: "activation_fn",
            gate: None,
            up: "fc1",
            down: "fc2",
            widening: Linear::new(self.stack.intermediate, true),
            activation: self.config.activation,
        };
        let update = self.layers.mlp(block, normed, mlp)?;
        self.layers.add(block, x, update)
    }
}

/// The functions of one plan share what is known of a value by its name, so the encoder's must differ from the decoder's.
fn with_own_names(mut function: Function) -> Function {
    let results: Vec<_> = function.computations().flat_map(|op| op.results.clone()).collect();
    for result in results {
        if !function.body.outputs.contains(&result) {
            function[result].name.insert_str(0, "encoder_");
        }
    }
    function
}

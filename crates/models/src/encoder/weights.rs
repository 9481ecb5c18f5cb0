//! An encoder's tensors, read once and shared by its graphs of every shape.

use anekit_mil::{DType, Result, Tensor, ensure};

use super::config::{Config, Family};
use crate::checkpoint::Checkpoint;
use crate::json::name_list;

/// A linear layer, a norm or an embedding table.
pub struct Layer {
    pub path: String,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

pub struct Block {
    pub query: Layer,
    pub key: Layer,
    pub value: Layer,
    pub attention_output: Layer,
    pub attention_norm: Layer,
    pub up: Layer,
    pub down: Layer,
    pub output_norm: Layer,
}

pub struct Weights {
    pub words: Layer,
    pub positions: Layer,
    pub token_types: Option<Layer>,
    pub norm: Layer,
    /// MPNet's score for each head and each bucket of distances.
    pub relative_bias: Option<Layer>,
    pub blocks: Vec<Block>,
}

pub struct Reader {
    pub checkpoint: Checkpoint,
    pub prefix: &'static str,
}

impl Reader {
    fn tensor(&mut self, path: &str, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (ty, bytes) = self.checkpoint.get(&format!("{}{path}.{name}", self.prefix), shape)?;
        let tensor = Tensor::from_bytes(ty, bytes)?;
        Ok(if shape.len() == 1 { tensor.cast(DType::Fp32) } else { tensor })
    }

    pub fn matrix(&mut self, path: &str, shape: [usize; 2], has_bias: bool) -> Result<Layer> {
        let bias = has_bias.then(|| self.tensor(path, "bias", &shape[..1])).transpose()?;
        Ok(Layer { path: path.into(), weight: self.tensor(path, "weight", &shape)?, bias })
    }

    fn norm(&mut self, path: &str, length: usize) -> Result<Layer> {
        // The first BERT checkpoints kept TensorFlow's names.
        let is_old = self.checkpoint.contains(&format!("{}{path}.gamma", self.prefix));
        let [gain, bias] = if is_old { ["gamma", "beta"] } else { ["weight", "bias"] };
        Ok(Layer {
            path: path.into(),
            weight: self.tensor(path, gain, &[length])?,
            bias: Some(self.tensor(path, bias, &[length])?),
        })
    }

    fn block(&mut self, config: &Config, index: usize) -> Result<Block> {
        let (names, hidden, inner) = (config.names, config.hidden, config.inner);
        let path = |name| format!("{}.{index}.{name}", names.blocks);
        Ok(Block {
            query: self.matrix(&path(names.query), [hidden, hidden], true)?,
            key: self.matrix(&path(names.key), [hidden, hidden], true)?,
            value: self.matrix(&path(names.value), [hidden, hidden], true)?,
            attention_output: self.matrix(&path(names.attention_output), [hidden, hidden], true)?,
            attention_norm: self.norm(&path(names.attention_norm), hidden)?,
            up: self.matrix(&path(names.up), [inner, hidden], true)?,
            down: self.matrix(&path(names.down), [hidden, inner], true)?,
            output_norm: self.norm(&path(names.output_norm), hidden)?,
        })
    }
}

impl Weights {
    pub fn read(checkpoint: Checkpoint, config: &Config) -> Result<Self> {
        const WORDS: &str = "embeddings.word_embeddings";
        let prefix = if checkpoint.contains(&format!("{WORDS}.weight")) { "" } else { config.names.prefix };
        let (mut reader, hidden) = (Reader { checkpoint, prefix }, config.hidden);
        let mut table = |path, shape| reader.matrix(path, shape, false);
        let weights = Self {
            words: table(WORDS, [config.vocabulary, hidden])?,
            positions: table("embeddings.position_embeddings", [config.positions, hidden])?,
            token_types: (config.token_types > 0)
                .then(|| table("embeddings.token_type_embeddings", [config.token_types, hidden]))
                .transpose()?,
            relative_bias: (config.family == Family::MpNet)
                .then(|| table("encoder.relative_attention_bias", [config.relative_buckets, config.heads]))
                .transpose()?,
            norm: reader.norm("embeddings.LayerNorm", hidden)?,
            blocks: (0..config.blocks).map(|index| reader.block(config, index)).collect::<Result<_>>()?,
        };
        // Heads and the pooler come after the last hidden state, and `*_ids` are buffers that follow from the config.
        let is_ours = |name: &&str| {
            let name = name.strip_prefix(prefix).unwrap_or_default();
            ["embeddings.", "encoder.", "transformer."].iter().any(|part| name.starts_with(part))
                && !name.ends_with("_ids")
        };
        let unused: Vec<_> = reader.checkpoint.unused().filter(is_ours).collect();
        ensure!(
            unused.is_empty(),
            "the encoder has no place for {}; check that config.json belongs to the weights",
            name_list(unused)
        );
        Ok(weights)
    }
}

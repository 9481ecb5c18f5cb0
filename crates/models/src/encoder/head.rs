//! The layers of transformers' `ForSequenceClassification`, which make a cross-encoder of an encoder.

use anekit_mil::{OpKind, Result, ValueId, args};

use super::config::Config;
use super::modules::{Pooling, Step};
use super::{TOKENS, pooling};
use crate::checkpoint::Checkpoint;
use crate::layers::{Activation, Layers, Linear};

pub struct Head {
    pub pooling: Pooling,
    /// A token that the pooling passes over as if it were masked.
    pub skipped_token: Option<u32>,
    /// What comes between the pooling and the classifier.
    pub steps: Vec<Step>,
    pub classifier: &'static str,
    pub has_bias: bool,
    pub labels: usize,
}

impl Head {
    pub fn new(pooling: Pooling, steps: Vec<Step>, classifier: &'static str) -> Self {
        Self { pooling, skipped_token: None, steps, classifier, has_bias: true, labels: 1 }
    }

    /// The first token goes through one dense layer, and then the classifier.
    pub fn of_first_token(
        config: &Config,
        dense: &str,
        activation: Activation,
        classifier: &'static str,
    ) -> Self {
        let linear = Linear::new(config.hidden, true);
        let dense = Step::Dense { path: dense.into(), linear, activation: Some(activation) };
        Self::new(Pooling::First, vec![dense], classifier)
    }

    /// The head with as many labels as the checkpoint's classifier has, if it has one.
    pub fn fitted_to(self, checkpoint: &Checkpoint) -> Option<Self> {
        match checkpoint.shape(&format!("{}.weight", self.classifier))? {
            &[labels, _] if labels > 0 => Some(Self { labels, ..self }),
            _ => None,
        }
    }

    /// Each token's share in the pooled vector. `mask` is fp32 `[batch, length]`.
    pub fn shares(&self, layers: &mut Layers, tokens: ValueId, mut mask: ValueId) -> Result<Vec<ValueId>> {
        if let Some(skipped) = self.skipped_token {
            layers.enter(TOKENS);
            let counts = layers.op(OpKind::NotEqual, args![x = tokens, y = skipped as i32])?;
            mask = layers.op(OpKind::Select, args![cond = counts, a = mask, b = 0f32])?;
        }
        pooling::shares(layers, &[self.pooling], mask)
    }

    /// `[batch, labels]`.
    pub fn logits(&self, layers: &mut Layers, hidden: ValueId, shares: &[ValueId]) -> Result<ValueId> {
        let pooled = pooling::pool(layers, &[self.pooling], &self.steps, hidden, shares)?;
        layers.linear(self.classifier, pooled, Linear::new(self.labels, self.has_bias))
    }
}

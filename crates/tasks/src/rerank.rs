//! Scoring texts against a query with a cross-encoder.

use std::path::Path;

use anekit_mil::{bail, ensure};
use anekit_models::Wanted;
use anekit_models::encoder::LOGITS;

use crate::embed::runner::{Opened, Row, Runner};
use crate::{Device, Options, Result};

/// Scores how well texts answer a query, with a cross-encoder: a model that reads the two together.
///
/// ```no_run
/// use anekit::{Options, Reranker};
///
/// let mut reranker = Reranker::load(Reranker::DEFAULT, &Options::new())?;
/// let found = reranker.score("Where do cats sleep?", &["Cats nap in the sun.", "Rust has no null."])?;
/// assert!(found[0].score > found[1].score);
/// # Ok::<(), anekit::Error>(())
/// ```
pub struct Reranker {
    runner: Runner,
}

/// How well one text answers a query.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Relevance {
    /// The model's logit. A higher one means a better answer.
    pub score: f32,
    /// How many tokens of the query and the text the model read, special ones included.
    pub tokens: usize,
    /// Whether the pair was cut at [`Reranker::max_tokens`].
    pub truncated: bool,
    /// Why the engine's answer is not the CPU's, with the layer at fault. As a rule there are none.
    pub warnings: Vec<String>,
}

impl Reranker {
    /// The model that the command line uses unless told otherwise.
    pub const DEFAULT: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

    /// Loads a model by Hugging Face id, downloading it if need be, or from a Hugging Face or compiled folder.
    ///
    /// It must classify sequences, with one label.
    pub fn load(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let name = model.as_ref().display();
        let opened = Opened::new(model.as_ref(), Wanted::CrossEncoder, options)?;
        let Some(labels) = opened.width(LOGITS) else {
            bail!(
                "{name} has no scoring head; use it with embed, or give a cross-encoder that was saved as a \
                 `ForSequenceClassification`, such as {}",
                Self::DEFAULT
            );
        };
        ensure!(
            labels == 1,
            "{name} has {labels} labels, so it gives no one score to rank by; give a cross-encoder with one label, \
             such as {}",
            Self::DEFAULT
        );
        Ok(Self { runner: opened.into_runner(LOGITS)? })
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.runner.device()
    }

    /// The most tokens of a query and a text together that the model reads, special ones included.
    pub fn max_tokens(&self) -> usize {
        self.runner.settings.max_tokens
    }

    /// Scores each text, in the order given. Of a pair that is too long, the longer part is cut first.
    pub fn score(&mut self, query: &str, texts: &[impl AsRef<str>]) -> Result<Vec<Relevance>> {
        let Runner { tokenizer, settings, .. } = &self.runner;
        let query = tokenizer.encode(&settings.prompted(query), false)?;
        let mut pairs = Vec::new();
        for text in texts {
            pairs.push(tokenizer.encode_pair(
                &query,
                &settings.cased(text.as_ref()),
                settings.truncation(),
            )?);
        }
        let mut rows = Vec::new();
        for pair in &pairs {
            let types = if settings.gives_token_types { &pair.types[..] } else { &[] };
            rows.push(Row { ids: &pair.ids, types });
        }
        let answers = self.runner.run(&rows)?;
        let relevances = answers.into_iter().zip(&pairs).map(|(answer, pair)| Relevance {
            score: answer.numbers[0],
            tokens: pair.ids.len(),
            truncated: pair.is_cut,
            warnings: answer.warnings,
        });
        Ok(relevances.collect())
    }
}

//! Sentence embeddings.

mod batches;
pub(crate) mod runner;

use std::path::Path;

use anekit_mil::invalid;
use anekit_models::Wanted;
use anekit_models::encoder::{EMBEDDING, LOGITS};
use runner::{Answer, Opened, Row, Runner};

use crate::{Device, Options, Result};

/// Turns texts into vectors with a text encoder, pooled as the model's sentence-transformers files say.
///
/// ```no_run
/// use anekit::{Embedder, Options};
///
/// let mut embedder = Embedder::load(Embedder::DEFAULT, &Options::new())?;
/// let embeddings = embedder.embed(&["The cat sleeps.", "A kitten naps."])?;
/// assert_eq!(embeddings[0].vector.len(), embedder.dimensions());
/// # Ok::<(), anekit::Error>(())
/// ```
pub struct Embedder {
    pub(crate) runner: Runner,
    dimensions: usize,
}

/// One text's embedding.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Embedding {
    /// The embedding itself.
    pub vector: Vec<f32>,
    /// How many tokens the model read, special ones included.
    pub tokens: usize,
    /// Whether the text was cut at [`Embedder::max_tokens`].
    pub truncated: bool,
    /// Why the engine's answer is not the CPU's, with the layer at fault. As a rule there are none.
    pub warnings: Vec<String>,
}

impl Embedder {
    /// The model that the command line uses unless told otherwise.
    pub const DEFAULT: &str = "sentence-transformers/all-MiniLM-L6-v2";

    /// Loads a model by Hugging Face id, downloading it if need be, or from a Hugging Face or compiled folder.
    pub fn load(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let opened = Opened::new(model.as_ref(), Wanted::Encoder, options)?;
        let dimensions =
            opened.width(EMBEDDING).ok_or_else(|| invalid!("the model gives no `{EMBEDDING}`"))?;
        if let Some(labels) = opened.width(LOGITS) {
            let advice = if labels == 1 { "; use it with rerank for its scores" } else { "" };
            options.note(format_args!(
                "the model has a scoring head, which embedding drops, so its vectors may be poor{advice}"
            ));
        }
        Ok(Self { runner: opened.into_runner(EMBEDDING)?, dimensions })
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.runner.device()
    }

    /// The length of each vector.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// The most tokens of a text that the model reads, special ones included.
    pub fn max_tokens(&self) -> usize {
        self.runner.settings.max_tokens
    }

    /// Embeds each text. Texts of similar length run together, so one call with many is faster than many calls.
    pub fn embed(&mut self, texts: &[impl AsRef<str>]) -> Result<Vec<Embedding>> {
        let Runner { tokenizer, settings, .. } = &self.runner;
        let tokenize = |text: &str| tokenizer.encode_within(&settings.prompted(text), settings.truncation());
        let (rows, cuts): (Vec<_>, Vec<_>) =
            texts.iter().map(|text| tokenize(text.as_ref())).collect::<anekit_mil::Result<_>>()?;
        let mut embeddings = self.embed_tokens(&rows)?;
        embeddings.iter_mut().zip(cuts).for_each(|(embedding, is_cut)| embedding.truncated = is_cut);
        Ok(embeddings)
    }

    /// Embeds texts that are tokenized already, special tokens included. None may be past
    /// [`max_tokens`](Self::max_tokens).
    pub fn embed_tokens(&mut self, rows: &[impl AsRef<[u32]>]) -> Result<Vec<Embedding>> {
        let rows: Vec<_> = rows.iter().map(|row| Row { ids: row.as_ref(), types: &[] }).collect();
        let answers = self.runner.run(&rows)?;
        Ok(answers.into_iter().zip(rows).map(|(answer, row)| self.embedding(answer, row.ids.len())).collect())
    }

    fn embedding(&self, Answer { numbers, warnings }: Answer, tokens: usize) -> Embedding {
        // The engine's fp16 leaves a unit vector's length off in the fourth digit.
        let length = numbers.iter().map(|x| x * x).sum::<f32>().sqrt();
        let divisor = if self.runner.settings.is_normalized && length > 0.0 { length } else { 1.0 };
        let vector = numbers.iter().map(|x| x / divisor).collect();
        Embedding { vector, tokens, truncated: false, warnings }
    }
}

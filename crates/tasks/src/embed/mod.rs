//! Sentence embeddings.

mod batches;

use std::path::Path;

use anekit_mil::{bail, ensure, invalid};
use anekit_models::encoder::{EMBEDDING, MASK, TOKENS, TextSettings};
use anekit_models::{Tokenizer, Wanted};
use anekit_runtime::Target;
use batches::{Batch, Shapes};

use crate::names::{SAMPLES, SHAPE};
use crate::source::Source;
use crate::{Device, Model, Options, Outputs, Result, Tensor};

/// Turns texts into vectors with a BERT-family encoder, pooled as the model's sentence-transformers files say.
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
    model: Model,
    tokenizer: Tokenizer,
    vocabulary: usize,
    settings: TextSettings,
    shapes: Shapes,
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
        if let Some(setting) = options.given(&[SHAPE, SAMPLES]) {
            bail!("{setting} does not apply to embedding, which chooses shapes by the texts");
        }
        let target = Target::choose(&options.settings)?;
        let refusal =
            || invalid!("{} is not a text encoder; {}", model.as_ref().display(), Wanted::Encoder.advice());
        let Source::Graph(mut source) = Source::open(model.as_ref(), Wanted::Encoder, options)? else {
            return Err(refusal().into());
        };
        let folder = source.text_folder.clone().ok_or_else(refusal)?;
        let mut settings = source.interface.text.clone().ok_or_else(refusal)?;
        let tokenizer = Tokenizer::load(&folder)?;
        let embedding = source.interface.outputs.iter().find(|port| port.name() == EMBEDDING);
        let dimensions = embedding
            .and_then(|port| *port.shape()?.last()?)
            .ok_or_else(|| invalid!("the model gives no `{EMBEDDING}`"))?;
        let shapes = match source.interface.inputs[source.interface.input(TOKENS)?].fixed_shape().as_deref() {
            Some(&[rows, length]) if rows * length > 0 => {
                settings.max_tokens = settings.max_tokens.min(length);
                Shapes::Fixed([rows, length])
            }
            _ => {
                // The tokens' own vectors would only be copied out and dropped.
                source.interface.outputs.retain(|port| port.name() == EMBEDDING);
                Shapes::buckets(settings.max_tokens, !target.capabilities().compiles_each_shape)
            }
        };
        let model = Model::new(source, target, shapes.count())?;
        Ok(Self { model, vocabulary: tokenizer.vocabulary_size(), tokenizer, settings, shapes, dimensions })
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.model.device()
    }

    /// The length of each vector.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// The most tokens of a text that the model reads, special ones included.
    pub fn max_tokens(&self) -> usize {
        self.settings.max_tokens
    }

    /// Embeds each text. Texts of similar length run together, so one call with many is faster than many calls.
    pub fn embed(&mut self, texts: &[impl AsRef<str>]) -> Result<Vec<Embedding>> {
        let tokenize = |text: &str| {
            let text = format!("{}{text}", self.settings.prompt);
            self.tokenizer.encode_within(
                &if self.settings.lowercase { text.to_lowercase() } else { text },
                self.settings.truncation(),
            )
        };
        let (rows, cuts): (Vec<_>, Vec<_>) =
            texts.iter().map(|text| tokenize(text.as_ref())).collect::<anekit_mil::Result<_>>()?;
        let mut embeddings = self.embed_tokens(&rows)?;
        embeddings.iter_mut().zip(cuts).for_each(|(embedding, is_cut)| embedding.truncated = is_cut);
        Ok(embeddings)
    }

    /// Embeds texts that are tokenized already, special tokens included. None may be past
    /// [`max_tokens`](Self::max_tokens).
    pub fn embed_tokens(&mut self, rows: &[impl AsRef<[u32]>]) -> Result<Vec<Embedding>> {
        let rows: Vec<_> = rows.iter().map(AsRef::as_ref).collect();
        for row in &rows {
            let length = row.len();
            let most = self.max_tokens();
            ensure!((1..=most).contains(&length), "a text must have from 1 to {most} tokens, not {length}");
            if let Some(token) = row.iter().find(|&&token| token as usize >= self.vocabulary) {
                bail!("there is no token {token} in the model's vocabulary of {}", self.vocabulary);
            }
        }
        let lengths: Vec<_> = rows.iter().map(|row| row.len()).collect();
        let mut embeddings: Vec<_> = lengths
            .iter()
            .map(|&tokens| Embedding { vector: Vec::new(), tokens, truncated: false, warnings: Vec::new() })
            .collect();
        for batch in self.shapes.group(&lengths) {
            let outputs = self.run(&batch, &rows)?;
            let vectors = outputs[EMBEDDING].to_f32();
            for (&text, vector) in batch.texts.iter().zip(vectors.chunks(self.dimensions)) {
                // The engine's fp16 leaves a unit vector's length off in the fourth digit.
                let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
                let divisor = if self.settings.is_normalized && length > 0.0 { length } else { 1.0 };
                embeddings[text].vector = vector.iter().map(|x| x / divisor).collect();
                embeddings[text].warnings = outputs.warnings().into();
            }
        }
        Ok(embeddings)
    }

    fn run(&mut self, batch: &Batch, rows: &[&[u32]]) -> Result<Outputs> {
        let [count, length] = batch.shape;
        // Spare rows repeat the last text, so that no row is all padding.
        let token =
            |at: usize| rows[batch.texts[(at / length).min(batch.texts.len() - 1)]].get(at % length).copied();
        let input = |name: &str| {
            let element = |at| match name {
                TOKENS => token(at).unwrap_or(self.settings.padding_token) as i32,
                MASK => token(at).is_some().into(),
                _ => 0,
            };
            Ok((
                name.to_string(),
                Tensor::from_i32(&batch.shape, (0..count * length).map(element).collect())?,
            ))
        };
        let inputs = self.model.input_names().into_iter().map(input).collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
        self.model.run(&inputs)
    }
}

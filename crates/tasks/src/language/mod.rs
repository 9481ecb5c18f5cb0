//! Generating and scoring text.

mod answer;
mod batch;
mod conversations;
mod decoder;
mod draft;
mod generation;
mod logprobs;
mod lookup;
mod message;
mod options;
mod prompt;
mod sampler;
mod snapshots;
mod stop;
mod structure;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::OnceLock;

use anekit_mil::{bail, ensure, message};
use anekit_models::files::TextFile;
use anekit_models::{GenerationDefaults, Tokenizer, Wanted};
use anekit_runtime::Target;
use anekit_runtime::folder::Limits;
use answer::Answer;
pub use batch::Batch;
use decoder::Decoder;
pub use draft::Draft;
use draft::Drafter;
pub use generation::{Finish, Generation, Piece};
pub use logprobs::Logprob;
use logprobs::log_probability;
pub use message::{Message, ToolCall};
pub use options::GenerateOptions;
use prompt::Encoded;
pub use prompt::Prompt;
pub use structure::{Schema, Tool, ToolChoice};
use structure::{Structure, Vocabulary};

pub(crate) use sampler::likeliest;

use crate::names::{CONTEXT, SAMPLES};
use crate::source::Source;
use crate::{Device, Options, PlanSummary, Result};

/// A prompt that is too long is still counted up to here, so that the error can say by how much.
const ALWAYS_COUNTED: usize = 1 << 16;

/// A causal language model with its tokenizer and its key/value cache.
///
/// The cache lasts between calls, so a prompt that continues any of the last few is only computed from where they part.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use anekit::{GenerateOptions, LanguageModel, Options, Prompt};
///
/// let mut model = LanguageModel::load(LanguageModel::DEFAULT, &Options::new())?;
/// model.stream(&Prompt::user("Why is the sky blue?"), &GenerateOptions::new(), |text| {
///     print!("{text}");
///     ControlFlow::Continue(())
/// })?;
/// # Ok::<(), anekit::Error>(())
/// ```
pub struct LanguageModel {
    decoder: Decoder,
    drafter: Drafter,
    tokenizer: Tokenizer,
    vocabulary: OnceLock<anekit_mil::Result<Vocabulary>>,
    defaults: GenerationDefaults,
    limits: Limits,
    options: Options,
}

/// How likely a model finds a text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Score {
    /// The text's ids.
    pub tokens: Vec<u32>,
    /// The natural logarithm of the probability of each token after the first.
    pub logprobs: Vec<f32>,
    /// `exp` of the negated mean of those.
    pub perplexity: f64,
    /// As in a [`Generation`].
    pub warnings: Vec<String>,
}

/// Reads a text file as people save them: UTF-8 with or without a BOM, or UTF-16 with one. CRLF and CR
/// become LF.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    Ok(anekit_models::files::read_text(path.as_ref())?)
}

impl LanguageModel {
    /// The model that the command line uses unless told otherwise.
    pub const DEFAULT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

    /// Loads a model by Hugging Face id, downloading it if need be, or from a Hugging Face or compiled folder.
    pub fn load(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let model = model.as_ref();
        ensure!(
            options.samples.is_none(),
            "{SAMPLES} does not apply to loading a language model, which has its own"
        );
        let target = Target::choose(&options.settings)?;
        let options = &Options { reads_blocks: target.capabilities().reads_blocks, ..options.clone() };
        let source = match Source::open(model, Wanted::LanguageModel, options)? {
            Source::Language(source) => source,
            Source::Speech(_) => bail!("{} is a speech model; use it with transcribe", model.display()),
            Source::Graph(graph) => {
                let command = if graph.interface.text.is_some() { "embed or rerank" } else { "run" };
                bail!("{} is not a language model; use it with {command}", model.display());
            }
        };
        let defaults = GenerationDefaults::load(&source.folder)?;
        let tokenizer = Tokenizer::load(&source.folder)?;
        let limits = source.limits;
        let decoder = Decoder::new(source, target)?;
        let drafter = Drafter::new(options, &decoder, &tokenizer)?;
        let vocabulary = OnceLock::new();
        Ok(Self { decoder, drafter, tokenizer, vocabulary, defaults, limits, options: options.clone() })
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.decoder.device()
    }

    /// How the model is laid out on the engine; `None` on the CPU.
    pub fn plan(&self) -> Option<&PlanSummary> {
        self.decoder.plan()
    }

    /// How many tokens the model holds.
    pub fn context(&self) -> usize {
        self.limits.context
    }

    /// The rows in a pass of decoding, and so the most generations of a [`Batch`] that run at once.
    pub fn lanes(&self) -> usize {
        self.decoder.lanes()
    }

    /// Swaps the adapter for another of the same rank and layers, without compiling, and clears the cache.
    ///
    /// The model must have been loaded with [`Options::adapter`]. After an error, it keeps the old adapter.
    pub fn set_adapter(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        Ok(self.decoder.set_adapter(folder.as_ref())?)
    }

    /// Whether the model can take a [`Prompt::chat`].
    pub fn has_chat_template(&self) -> bool {
        self.tokenizer.has_chat_template()
    }

    /// The ids that the model would be given for a prompt.
    pub fn tokenize(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        Ok(prompt.encode(&self.tokenizer, &self.options, usize::MAX)?.tokens)
    }

    /// The text of some ids, without special tokens.
    pub fn detokenize(&self, ids: &[u32]) -> Result<String> {
        Ok(self.tokenizer.decode(ids)?)
    }

    /// How many tokens a prompt has, or `None` if that is far more than the context holds.
    ///
    /// Unlike [`tokenize`](Self::tokenize), this takes little time however long the prompt is.
    pub fn count_tokens(&self, prompt: &Prompt) -> Result<Option<usize>> {
        Ok(self.tokenize_unless_huge(prompt)?.map(|encoded| encoded.tokens.len()))
    }

    fn tokenize_unless_huge(&self, prompt: &Prompt) -> Result<Option<Encoded>> {
        let known = self.decoder.vocabulary;
        if let Some(id) = prompt.given_ids().iter().find(|&&id| id as usize >= known) {
            bail!(
                "the prompt has the id {id}, but this model's ids are below {known}; use its own tokenizer"
            );
        }
        if prompt.bytes() > Prompt::MAX_BYTES {
            return Ok(None);
        }
        let most = self.context().max(ALWAYS_COUNTED);
        let encoded = prompt.encode(&self.tokenizer, &self.options, most + 1)?;
        Ok((encoded.tokens.len() <= most).then_some(encoded))
    }

    /// Continues a prompt.
    pub fn generate(&mut self, prompt: &Prompt, options: &GenerateOptions) -> Result<Generation> {
        self.stream(prompt, options, |_| ControlFlow::Continue(()))
    }

    /// Continues a prompt, giving `on_text` each new piece of text. It can stop early with `Break`.
    pub fn stream(
        &mut self,
        prompt: &Prompt,
        options: &GenerateOptions,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        self.stream_pieces(prompt, options, |piece| match piece {
            Piece::Text(text) => on_text(text),
            _ => ControlFlow::Continue(()),
        })
    }

    /// As [`stream`](Self::stream), with the thoughts, calls and log-probabilities too.
    pub fn stream_pieces(
        &mut self,
        prompt: &Prompt,
        options: &GenerateOptions,
        mut on_piece: impl FnMut(&Piece) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let mut batch = self.batch();
        batch.add(prompt, options)?;
        loop {
            if let Some((_, generation)) = batch.step_pieces(|_, piece| on_piece(piece)).pop() {
                return generation;
            }
        }
    }

    /// Starts a batch, in which several generations share the model's passes.
    pub fn batch(&mut self) -> Batch<'_> {
        Batch::new(self)
    }

    fn start(&mut self, prompt: &Prompt, options: &GenerateOptions) -> Result<Answer> {
        let Encoded { tokens, thinking } = self.tokens_that_fit(prompt)?;
        self.decoder.check_ids(&tokens)?;
        let structure = Structure::new(&prompt.offer, thinking, options, &self.tokenizer);
        let answer = Answer::new(tokens, &structure, options, self)?;
        self.note_unsupported_settings();
        Ok(answer)
    }

    fn vocabulary(&self) -> anekit_mil::Result<&Vocabulary> {
        let build = || Vocabulary::new(&self.tokenizer, self.decoder.vocabulary, &self.defaults.end_tokens);
        self.vocabulary.get_or_init(build).as_ref().map_err(Clone::clone)
    }

    /// Says so once, at the first generation, since scoring has no use for them.
    fn note_unsupported_settings(&mut self) {
        let keys = std::mem::take(&mut self.defaults.unsupported).join(", ");
        if !keys.is_empty() {
            self.options
                .note(format!("the model's generation settings use {keys}, which anekit does not apply"));
        }
    }

    fn tokens_that_fit(&self, prompt: &Prompt) -> Result<Encoded> {
        let Limits { context, max_context, .. } = self.limits;
        let Some(encoded) = self.tokenize_unless_huge(prompt)? else {
            bail!(
                "the prompt has {} bytes, far more than the context of {context} tokens holds; shorten it, since \
                 this model allows a {CONTEXT} of {max_context} at most",
                prompt.bytes()
            );
        };
        let count = encoded.tokens.len();
        ensure!(count > 0, "the prompt is empty; give the model some text to continue");
        let way_out = if count <= max_context {
            message!("raise {CONTEXT} (this model allows {max_context}) or shorten the prompt")
        } else {
            message!("shorten it, since this model allows a {CONTEXT} of {max_context} at most")
        };
        ensure!(
            count <= context,
            "the prompt has {count} tokens, but the context holds {context}; {way_out}"
        );
        Ok(encoded)
    }

    /// Scores the first `max_tokens` tokens of a text, or all of it, tokenized as a [`Prompt::raw`] is.
    ///
    /// A text longer than the context is scored in windows that overlap by half.
    pub fn score(&mut self, text: &str, max_tokens: Option<usize>) -> Result<Score> {
        self.score_tokens(self.tokenizer.encode_start([Ok(text)], true, max_tokens.unwrap_or(usize::MAX))?)
    }

    /// As [`score`](Self::score), for a file that [`read_text`] takes. It may be of any size, and only as much is
    /// read as `max_tokens` needs.
    pub fn score_file(&mut self, path: impl AsRef<Path>, max_tokens: Option<usize>) -> Result<Score> {
        let text = TextFile::open(path.as_ref())?;
        self.score_tokens(self.tokenizer.encode_start(text, true, max_tokens.unwrap_or(usize::MAX))?)
    }

    fn score_tokens(&mut self, tokens: Vec<u32>) -> Result<Score> {
        ensure!(tokens.len() >= 2, "scoring needs at least 2 tokens, and there are {}", tokens.len());
        self.decoder.check_ids(&tokens)?;
        let inputs = &tokens[..tokens.len() - 1];
        let context = self.context();
        if inputs.len() > context {
            self.options.note(format!(
                "scoring {} tokens in windows of {context} that overlap by half",
                tokens.len()
            ));
        }
        let mut logprobs = Vec::with_capacity(inputs.len());
        let mut warnings = Vec::new();
        while logprobs.len() < inputs.len() {
            let start = logprobs.len().saturating_sub(context / 2);
            let window = &inputs[start..inputs.len().min(start + context)];
            self.decoder.score(window, logprobs.len() - start, &mut warnings, |logits| {
                logprobs.push(log_probability(logits, tokens[logprobs.len() + 1]))
            })?;
        }
        let mean = logprobs.iter().map(|&logprob| f64::from(logprob)).sum::<f64>() / logprobs.len() as f64;
        Ok(Score { tokens, logprobs, perplexity: (-mean).exp(), warnings })
    }
}

//! Drafts of the next tokens, which ride in the spare rows of a pass.
//!
//! Each token is still drawn from the model's own logits, with the next random number. A draft only decides how many of
//! those logits one pass yields, so it cannot change the text.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anekit_mil::{Context, Result, bail, ensure};
use anekit_models::{Tokenizer, Wanted};

use super::answer::Answer;
use super::decoder::Decoder;
use super::logprobs::log_probability;
use super::sampler::Sampler;
use crate::Options;
use crate::names::DRAFT;
use crate::source::{SAMPLE, Source};

/// How likely a draft must be to be right, in all its tokens, for the last of them to repay its cost.
struct Thresholds {
    /// For a token that was looked up.
    lookup: f32,
    /// For one of a small model's. Passes then yield more, so their time is worth more.
    model: f32,
    /// For the small model to be asked for another.
    asking: f32,
}

/// One more row costs from a twentieth to a quarter of a pass, by the processor.
const ON_CPU: Thresholds = Thresholds { lookup: 0.25, model: 0.45, asking: 0.6 };
/// A compiled pass has its rows anyway. Only the host's reading of their logits is saved by leaving them empty.
const IN_LANES: Thresholds = Thresholds { lookup: 0.03, model: 0.0, asking: 0.3 };
/// A match in the text that is this likely is taken in place of a small model's draft.
const SURE: f32 = 0.6;
/// Where a small model is unsure so is the large one, and they still agree this often.
const AGREEMENT: f32 = 0.25;

/// Where a language model gets its guesses at the next tokens, so that one pass can yield several.
///
/// The text is the same with each, but for ties within rounding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// From what followed the same tokens earlier in the prompt or the answer.
    #[default]
    Lookup,
    /// From a small model with the same tokenizer too, by Hugging Face id or folder.
    Model(PathBuf),
    /// No guesses: each pass yields one token.
    Off,
}

/// Takes `lookup`, `off`, or a model.
impl FromStr for Draft {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text {
            "lookup" => Self::Lookup,
            "off" => Self::Off,
            model => Self::Model(model.into()),
        })
    }
}

pub struct Drafter {
    is_on: bool,
    model: Option<Decoder>,
}

impl Drafter {
    pub fn new(options: &Options, main: &Decoder, tokenizer: &Tokenizer) -> Result<Self> {
        let mut model = None;
        if let Draft::Model(name) = &options.draft {
            model = Some(load(name, options, main, tokenizer).at(|| DRAFT)?);
        }
        Ok(Self { is_on: options.draft != Draft::Off, model })
    }

    /// At most `most` tokens for one of the `answers` that share a pass of `main`.
    pub fn draft(
        &mut self,
        main: &Decoder,
        answer: &Answer,
        answers: usize,
        most: usize,
    ) -> Result<Vec<u32>> {
        if !self.is_on || most == 0 {
            return Ok(Vec::new());
        }
        let thresholds = if main.target().capabilities().compiles_each_shape { IN_LANES } else { ON_CPU };
        let looked_up = |least_chance| answer.lookup.draft(&answer.tokens, most, least_chance);
        match &mut self.model {
            Some(model) if answers == 1 && looked_up(SURE).is_empty() => {
                let mut draft = ask(model, answer.tokens.clone(), answer.sampler.clone(), most, &thresholds)?;
                draft.truncate(draft.iter().take_while(|&&token| (token as usize) < main.vocabulary).count());
                Ok(draft)
            }
            // A row delays every answer in the pass, and hastens only its own.
            _ => Ok(looked_up(thresholds.lookup * answers as f32)),
        }
    }
}

fn load(name: &Path, options: &Options, main: &Decoder, tokenizer: &Tokenizer) -> Result<Decoder> {
    let mut options =
        Options { settings: options.settings.clone(), ..Options::new() }.context_up_to(main.context);
    options.settings.layers_per_program = None;
    options.reads_blocks = main.target().capabilities().reads_blocks;
    let Source::Language(source) = Source::open(name, Wanted::LanguageModel, &options)? else {
        bail!("{} is not a language model; give a small one of the same family, or `off`", name.display())
    };
    ensure!(
        Tokenizer::load(&source.folder)?.encode(SAMPLE, false)? == tokenizer.encode(SAMPLE, false)?,
        "{} has another tokenizer than the model; give a small one of the same family, or `off`",
        name.display()
    );
    // The two take turns, and so share their threads.
    Decoder::new(source, main.target().clone())
}

/// The small model draws with a copy of the answer's sampler. The same random numbers make the same choice likelier.
fn ask(
    model: &mut Decoder,
    mut tokens: Vec<u32>,
    mut sampler: Sampler,
    most: usize,
    thresholds: &Thresholds,
) -> Result<Vec<u32>> {
    let start = tokens.len();
    if model.check_ids(&tokens).is_err() {
        return Ok(Vec::new());
    }
    model.settle();
    let id = model.conversations.open(&tokens[..start - 1]);
    let mut chance = 1.0;
    while tokens.len() < start + most && tokens.len() <= model.context && chance >= thresholds.asking {
        let logits = model.read(id, &tokens, false)?;
        if logits.is_empty() {
            continue;
        }
        let token = sampler.pick(logits.clone(), &tokens);
        chance *= AGREEMENT + (1.0 - AGREEMENT) * log_probability(&logits, token).exp();
        // A second row is nearly free, since the pass waits for memory.
        if chance >= thresholds.model || tokens.len() == start {
            tokens.push(token);
        }
    }
    Ok(tokens.split_off(start))
}

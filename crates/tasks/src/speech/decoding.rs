//! Decodes the window that the network has heard, and tries again if the text is a loop or a guess.
//!
//! The thresholds are those of the Whisper paper (Radford and others, 2022).

use std::io::Write;

use anekit_mil::{Result, ensure};
use anekit_models::speech::{Language, Vocabulary};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::network::Network;
use super::rules::{self, log_sum};
use super::{TranscribeOptions, Transcriber};
use crate::language::likeliest;
use crate::names::{PROMPT, TEMPERATURE, TRANSLATE};

/// A text that compresses better than this repeats itself.
const MOST_COMPRESSION: f32 = 2.4;
/// Below this mean log-probability a text is a guess, ...
const LEAST_LOGPROB: f32 = -1.0;
/// ... or, if the model is also this sure that nothing is said, none at all.
const NO_SPEECH: f32 = 0.6;
const TEMPERATURE_STEPS: usize = 5;
/// No more of a prompt than this could fit, so no more is tokenized.
const MOST_PROMPT_BYTES: usize = 1 << 14;

/// What a transcription asks of each of its windows.
pub struct Request {
    /// `None` until it has been detected.
    pub language: Option<Language>,
    translates: bool,
    /// With the token that opens it.
    prompt: Vec<u32>,
    temperature: f32,
}

/// One reading of a window.
pub struct Attempt {
    pub tokens: Vec<u32>,
    pub temperature: f32,
    pub avg_logprob: f32,
    pub compression_ratio: f32,
    pub no_speech_prob: f32,
    /// Otherwise it was cut off.
    pub has_ended: bool,
}

struct Decoder<'a> {
    network: &'a mut Network,
    vocabulary: &'a Vocabulary,
    has_timestamps: bool,
    /// The position of the first token of the text, and the logits for it.
    start: usize,
    first_logits: Vec<f32>,
    no_speech_prob: f32,
}

impl Request {
    pub fn new(model: &Transcriber, options: &TranscribeOptions) -> Result<Self> {
        let vocabulary = &model.vocabulary;
        let temperature = options.temperature;
        ensure!((0.0..=1.0).contains(&temperature), "{TEMPERATURE} must be from 0 to 1, not {temperature}");
        let language = match options.language.as_deref() {
            Some("auto") if vocabulary.is_multilingual => None,
            None | Some("auto") => vocabulary.default_language.clone(),
            Some(name) => Some(vocabulary.language(name)?),
        };
        let translates = options.translate.unwrap_or(vocabulary.translates_by_default);
        ensure!(
            vocabulary.is_multilingual || !translates,
            "this model knows only English, so {TRANSLATE} does not apply; use one without `.en`"
        );
        Ok(Self { language, translates, prompt: prompt_tokens(model, options.prompt.trim())?, temperature })
    }

    /// `None` if nothing is said in the window.
    pub fn decode(&mut self, model: &mut Transcriber, has_timestamps: bool) -> Result<Option<Attempt>> {
        let Transcriber { network, vocabulary, .. } = model;
        // The first token's logits tell both the language and whether there is speech. A prompt would sway them.
        let logits = network.read(&[vocabulary.start], 0)?;
        let no_speech_prob = (logits[vocabulary.no_speech as usize] - log_sum(&logits)).exp();
        let language = self.language.clone().unwrap_or_else(|| likeliest_language(vocabulary, &logits));

        let mut opening = [self.prompt.clone(), vocabulary.opening(&language, self.translates)].concat();
        if !has_timestamps {
            opening.push(vocabulary.no_timestamps);
        }
        let known = usize::from(self.prompt.is_empty());
        let first_logits =
            if known == opening.len() { logits } else { network.read(&opening[known..], known)? };
        let mut decoder = Decoder {
            network,
            vocabulary,
            has_timestamps,
            start: opening.len(),
            first_logits,
            no_speech_prob,
        };
        let attempt = decoder.best_attempt(self.temperature)?;
        if attempt.is_some() {
            self.language = Some(language);
        }
        Ok(attempt)
    }
}

/// A prompt may take half of the context, as in training.
fn prompt_tokens(model: &Transcriber, prompt: &str) -> Result<Vec<u32>> {
    if prompt.is_empty() {
        return Ok(Vec::new());
    }
    let end = &prompt[prompt.ceil_char_boundary(prompt.len().saturating_sub(MOST_PROMPT_BYTES))..];
    let mut tokens = model.vocabulary.encode(&format!(" {end}"))?;
    let most = model.network.context / 2 - 1;
    if tokens.len() > most {
        model.options.note(format_args!("only the last {most} tokens of {PROMPT} fit the model"));
        tokens.drain(..tokens.len() - most);
    }
    tokens.insert(0, model.vocabulary.previous);
    Ok(tokens)
}

fn likeliest_language(vocabulary: &Vocabulary, logits: &[f32]) -> Language {
    let scores: Vec<_> =
        vocabulary.languages.iter().map(|language| logits[language.token as usize]).collect();
    vocabulary.languages[likeliest(&scores) as usize].clone()
}

impl Decoder<'_> {
    /// The first good attempt as the temperature rises to 1, or else the best of them.
    fn best_attempt(&mut self, first_temperature: f32) -> Result<Option<Attempt>> {
        let steps = (1..=TEMPERATURE_STEPS).map(|step| step as f32 / TEMPERATURE_STEPS as f32);
        let retries = steps.filter(|&temperature| temperature > first_temperature);
        let mut failed = Vec::new();
        for temperature in [first_temperature].into_iter().chain(retries) {
            let attempt = self.attempt(temperature)?;
            let is_guess = attempt.avg_logprob < LEAST_LOGPROB;
            if is_guess && self.no_speech_prob > NO_SPEECH {
                return Ok(None);
            }
            if !is_guess && attempt.compression_ratio <= MOST_COMPRESSION {
                return Ok(Some(attempt));
            }
            failed.push(attempt);
        }
        // A loop is very sure of itself, but never ends.
        let rank = |one: &Attempt, other: &Attempt| {
            one.has_ended.cmp(&other.has_ended).then(one.avg_logprob.total_cmp(&other.avg_logprob))
        };
        Ok(failed.into_iter().max_by(rank))
    }

    fn attempt(&mut self, temperature: f32) -> Result<Attempt> {
        // The same sound always gives the same text.
        let mut random = ChaCha8Rng::seed_from_u64(temperature.to_bits().into());
        let room = self.network.context - self.start;
        let mut logits = self.first_logits.clone();
        let mut tokens = Vec::new();
        let mut logprob = 0.0;
        let has_ended = loop {
            rules::apply(self.vocabulary, self.has_timestamps, &tokens, &mut logits);
            let token =
                if temperature == 0.0 { likeliest(&logits) } else { draw(&logits, temperature, &mut random) };
            logprob += logits[token as usize] - log_sum(&logits);
            if token == self.vocabulary.end {
                break true;
            }
            tokens.push(token);
            // Some scripts need all the room, but a loop is not followed that far.
            let is_loop = tokens.len() == room / 2 && self.compression_ratio(&tokens)? > MOST_COMPRESSION;
            if is_loop || tokens.len() == room {
                break false;
            }
            logits = self.network.read(&[token], self.start + tokens.len() - 1)?;
        };
        Ok(Attempt {
            temperature,
            avg_logprob: logprob / (tokens.len() + usize::from(has_ended)) as f32,
            compression_ratio: self.compression_ratio(&tokens)?,
            no_speech_prob: self.no_speech_prob,
            has_ended,
            tokens,
        })
    }

    fn compression_ratio(&self, tokens: &[u32]) -> Result<f32> {
        let text = self.vocabulary.decode(tokens)?;
        let text = text.trim();
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
        let compressed = encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish());
        Ok(text.len() as f32 / compressed.expect("memory takes every write").len() as f32)
    }
}

fn draw(logits: &[f32], temperature: f32, random: &mut ChaCha8Rng) -> u32 {
    let best = likeliest(logits);
    let weights: Vec<_> =
        logits.iter().map(|logit| f64::from(((logit - logits[best as usize]) / temperature).exp())).collect();
    let mut rest = random.random::<f64>() * weights.iter().sum::<f64>();
    let is_reached = |weight: &f64| {
        rest -= weight;
        rest < 0.0
    };
    weights.iter().position(is_reached).map_or(best, |token| token as u32)
}

//! One generation in progress: its tokens so far, and the text that they have become.

use std::ops::ControlFlow;
use std::time::Instant;

use anekit_mil::Result;
use anekit_models::{GenerationDefaults, TextStream, Tokenizer};

use super::lookup::Lookup;
use super::sampler::{GenerateOptions, Sampler};
use super::stop::Stops;
use super::{Finish, Generation};

pub type OnText<'a> = &'a mut dyn FnMut(&str) -> ControlFlow<()>;

pub struct Answer {
    /// The prompt's, and then the new ones.
    pub tokens: Vec<u32>,
    pub sampler: Sampler,
    pub lookup: Lookup,
    pub decode_passes: usize,
    pub warnings: Vec<String>,
    prompt_length: usize,
    /// The most that `tokens` may come to, and what to call reaching that.
    limit: (usize, Finish),
    options: GenerateOptions,
    end_tokens: Vec<u32>,
    tokenizer: Tokenizer,
    pieces: TextStream,
    stops: Stops,
    text: String,
    /// When the model turned to it, and how many of its tokens were in the cache then.
    start: Option<(Instant, usize)>,
    first_token: Option<Instant>,
}

impl Answer {
    pub fn new(
        prompt: Vec<u32>,
        options: &GenerateOptions,
        defaults: &GenerationDefaults,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Self> {
        // The last token is never read, so it needs no place in the context.
        let limit = match prompt.len().saturating_add(options.max_tokens) {
            length if length <= context + 1 => (length, Finish::MaxTokens),
            _ => (context + 1, Finish::Context),
        };
        Ok(Self {
            sampler: Sampler::new(options, defaults)?,
            lookup: Lookup::default(),
            decode_passes: 0,
            warnings: Vec::new(),
            prompt_length: prompt.len(),
            limit,
            options: options.clone(),
            end_tokens: if options.ignore_eos { Vec::new() } else { defaults.end_tokens.clone() },
            tokenizer: tokenizer.clone(),
            pieces: tokenizer.stream(&prompt),
            stops: Stops::new([&options.stop[..], &defaults.stop_strings].concat()),
            text: String::new(),
            start: None,
            first_token: None,
            tokens: prompt,
        })
    }

    pub fn begin(&mut self, cached_tokens: usize) {
        self.start.get_or_insert((Instant::now(), cached_tokens));
    }

    pub fn has_begun_text(&self) -> bool {
        self.first_token.is_some()
    }

    /// How many more tokens it may get.
    pub fn room(&self) -> usize {
        self.limit.0 - self.tokens.len()
    }

    /// Why it needs no more tokens, whatever those would be.
    pub fn obstacle(&self) -> Option<Finish> {
        if self.room() == 0 {
            return Some(self.limit.1);
        }
        self.options.is_cancelled().then_some(Finish::Stopped)
    }

    /// Draws the next token, and says why if that is the last.
    pub fn push(&mut self, logits: Vec<f32>, on_text: OnText) -> Result<Option<Finish>> {
        let token = self.sampler.pick(logits, &self.tokens);
        self.first_token.get_or_insert_with(Instant::now);
        self.lookup.learn(&self.tokens, token);
        self.tokens.push(token);
        if self.end_tokens.contains(&token) {
            return Ok(Some(Finish::End));
        }
        let (piece, has_stopped) = match self.tokenizer.special_spelling(token) {
            Some(spelling) => self.stops.push_special(&spelling),
            None => self.stops.push(&self.pieces.push(token)?),
        };
        self.text += &piece;
        if !piece.is_empty() && on_text(&piece).is_break() {
            return Ok(Some(Finish::Stopped));
        }
        Ok(if has_stopped { Some(Finish::StopSequence) } else { self.obstacle() })
    }

    pub fn finish(mut self, mut finish: Finish, on_text: OnText) -> Result<Generation> {
        let tokens = self.tokens.split_off(self.prompt_length);
        let cached_tokens = self.start.map_or(0, |(_, cached)| cached);
        let prefill_tokens_per_s = self.start.zip(self.first_token).map(|((started, _), first)| {
            (self.prompt_length - cached_tokens) as f64 / (first - started).as_secs_f64()
        });
        let decode_tokens_per_s = match self.first_token {
            Some(first) if tokens.len() > 1 => {
                Some((tokens.len() - 1) as f64 / first.elapsed().as_secs_f64())
            }
            _ => None,
        };
        let (rest, has_stopped) = match finish {
            Finish::StopSequence => Default::default(),
            _ => self.stops.finish(&self.pieces.finish()?),
        };
        if has_stopped && finish != Finish::Stopped {
            finish = Finish::StopSequence;
        }
        if !rest.is_empty() && finish != Finish::Stopped {
            let _ = on_text(&rest);
        }
        Ok(Generation {
            text: self.text + &rest,
            prompt_tokens: self.tokens,
            cached_tokens,
            tokens,
            finish,
            prefill_tokens_per_s,
            decode_tokens_per_s,
            decode_passes: self.decode_passes,
            warnings: self.warnings,
        })
    }
}

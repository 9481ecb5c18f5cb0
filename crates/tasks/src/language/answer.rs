//! One generation in progress: its tokens so far, and the pieces that they have become.

use std::ops::ControlFlow;
use std::time::Instant;

use anekit_mil::Result;
use anekit_models::{TextStream, Tokenizer};

use super::logprobs::Logprob;
use super::lookup::Lookup;
use super::sampler::Sampler;
use super::stop::Stops;
use super::structure::{Constraint, Reader, Structure};
use super::{Finish, GenerateOptions, Generation, LanguageModel, Piece};

pub type OnPiece<'a> = &'a mut dyn FnMut(&Piece) -> ControlFlow<()>;

pub struct Answer {
    /// The prompt's, and then the new ones.
    pub tokens: Vec<u32>,
    pub sampler: Sampler,
    pub lookup: Lookup,
    /// Filled in as it goes, but for the tokens, the speeds and the finish.
    pub generation: Generation,
    prompt_length: usize,
    /// The most that `tokens` may come to, and what to call reaching that.
    limit: (usize, Finish),
    options: GenerateOptions,
    end_tokens: Vec<u32>,
    constraint: Option<Constraint>,
    tokenizer: Tokenizer,
    /// Tokens become text, which may reach a stop sequence, and is then taken apart.
    text: TextStream,
    stops: Stops,
    reader: Reader,
    markers: Vec<u32>,
    /// When the model turned to it.
    start: Option<Instant>,
    first_token: Option<Instant>,
}

impl Answer {
    pub fn new(
        prompt: Vec<u32>,
        structure: &Structure,
        options: &GenerateOptions,
        model: &LanguageModel,
    ) -> Result<Self> {
        let LanguageModel { defaults, tokenizer, decoder, .. } = model;
        // The last token is never read, so it needs no place in the context.
        let limit = match prompt.len().saturating_add(options.max_tokens) {
            length if length <= model.context() + 1 => (length, Finish::MaxTokens),
            _ => (model.context() + 1, Finish::Context),
        };
        let mut constraint = None;
        if structure.is_enforced() {
            constraint = Some(Constraint::new(structure, model.vocabulary()?)?);
        }
        let mut generation = Generation::empty();
        if options.prompt_logprobs.is_some() {
            generation.prompt_logprobs.push(Logprob::unpredicted(prompt[0], tokenizer)?);
        }
        Ok(Self {
            sampler: Sampler::new(options, defaults, decoder.vocabulary)?,
            lookup: Lookup::default(),
            generation,
            prompt_length: prompt.len(),
            limit,
            options: options.clone(),
            end_tokens: defaults.end_tokens.clone(),
            constraint,
            tokenizer: tokenizer.clone(),
            text: tokenizer.stream(&prompt),
            stops: Stops::new([&options.stop[..], &defaults.stop_strings].concat()),
            reader: Reader::new(structure),
            markers: structure.markers(tokenizer),
            start: None,
            first_token: None,
            tokens: prompt,
        })
    }

    pub fn begin(&mut self, cached_tokens: usize) {
        if self.start.is_none() {
            self.start = Some(Instant::now());
            self.generation.cached_tokens = cached_tokens;
        }
    }

    pub fn has_begun_text(&self) -> bool {
        self.first_token.is_some()
    }

    /// How many more tokens it may get.
    pub fn room(&self) -> usize {
        self.limit.0 - self.tokens.len()
    }

    /// Whether it still needs the logits within its prompt.
    pub fn is_scoring(&self) -> bool {
        self.options.prompt_logprobs.is_some() && self.generation.prompt_logprobs.len() < self.prompt_length
    }

    /// The start of its tokens that may come from a cache, since no logits are needed of them.
    pub fn cacheable(&self) -> &[u32] {
        let known = if self.is_scoring() { self.generation.prompt_logprobs.len() } else { self.tokens.len() };
        &self.tokens[..known - 1]
    }

    /// Why it needs no more tokens, whatever those would be.
    pub fn obstacle(&self) -> Option<Finish> {
        if self.room() == 0 && !self.is_scoring() {
            return Some(self.limit.1);
        }
        self.options.is_cancelled().then_some(Finish::Stopped)
    }

    /// Takes the logits that follow the token at `position`, and says why if the answer ends with them.
    pub fn take(&mut self, position: usize, logits: &[f32], on_piece: OnPiece) -> Result<Option<Finish>> {
        let next = position + 1;
        if next == self.tokens.len() {
            return if self.room() == 0 { Ok(self.obstacle()) } else { self.draw(logits, on_piece) };
        }
        if let Some(top) = self.options.prompt_logprobs
            && next == self.generation.prompt_logprobs.len()
        {
            let scored = &mut self.generation.prompt_logprobs;
            scored.push(Logprob::new(self.tokens[next], logits, top, &self.tokenizer)?);
        }
        Ok(None)
    }

    fn draw(&mut self, logits: &[f32], on_piece: OnPiece) -> Result<Option<Finish>> {
        let token = self.pick(logits.to_vec())?;
        self.first_token.get_or_insert_with(Instant::now);
        self.lookup.learn(&self.tokens, token);
        self.tokens.push(token);
        // No grammar goes on past an end token.
        let heeds_end = !self.options.ignore_eos || self.constraint.is_some();
        if heeds_end && self.end_tokens.contains(&token) {
            return Ok(Some(Finish::End));
        }
        let is_complete = match &mut self.constraint {
            Some(constraint) => constraint.push(token)?,
            None => false,
        };

        let mut pieces = Vec::new();
        if let Some(top) = self.options.logprobs {
            pieces.push(Piece::Logprob(Logprob::new(token, logits, top, &self.tokenizer)?));
        }
        let (text, has_stopped) = match self.tokenizer.special_spelling(token) {
            Some(spelling) if self.markers.contains(&token) => self.stops.push(&spelling),
            Some(spelling) => self.stops.push_special(&spelling),
            None => self.stops.push(&self.text.push(token)?),
        };
        let was_thinking = self.reader.is_thinking();
        pieces.extend(self.reader.push(&text, false));
        if was_thinking || self.reader.is_thinking() {
            self.generation.reasoning_tokens = self.tokens.len() - self.prompt_length;
        }

        self.generation.extend(&pieces);
        Ok(if pieces.iter().try_for_each(on_piece).is_break() {
            Some(Finish::Stopped)
        } else if has_stopped {
            Some(Finish::StopSequence)
        } else if is_complete {
            Some(Finish::End)
        } else {
            self.obstacle()
        })
    }

    fn pick(&mut self, mut logits: Vec<f32>) -> Result<u32> {
        if let Some(constraint) = &mut self.constraint {
            let is_ready_to_end = !self.generation.tool_calls.is_empty() && !self.options.ignore_eos;
            constraint.restrict(&mut logits, is_ready_to_end)?;
            if self.options.ignore_eos {
                constraint.put_off_end(&mut logits);
            }
        }
        Ok(self.sampler.pick(logits, &self.tokens))
    }

    pub fn finish(mut self, mut finish: Finish, on_piece: OnPiece) -> Result<Generation> {
        let (rest, has_stopped) = match finish {
            Finish::StopSequence => Default::default(),
            _ => self.stops.finish(&self.text.finish()?),
        };
        let pieces = self.reader.push(&rest, true);
        if finish != Finish::Stopped {
            let _ = pieces.iter().try_for_each(on_piece);
            if has_stopped {
                finish = Finish::StopSequence;
            }
        }

        let mut generation = self.generation;
        generation.extend(&pieces);
        generation.finish = finish;
        generation.tokens = self.tokens.split_off(self.prompt_length);
        generation.prompt_tokens = self.tokens;
        if let Some((start, first)) = self.start.zip(self.first_token) {
            let computed = self.prompt_length - generation.cached_tokens;
            generation.prefill_tokens_per_s = Some(computed as f64 / (first - start).as_secs_f64());
            if generation.tokens.len() > 1 {
                let decoded = generation.tokens.len() - 1;
                generation.decode_tokens_per_s = Some(decoded as f64 / first.elapsed().as_secs_f64());
            }
        }
        Ok(generation)
    }
}

//! Keeps the sampler to a grammar, by giving every token that would break it a probability of zero.

use std::sync::Arc;

use anekit_mil::{Result, invalid};
use anekit_models::Tokenizer;
use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use super::limits::MAX_NAMES;
use super::schema::unenforceable;
use super::{Structure, all_markers};
use crate::language::sampler::likeliest;

/// Kinds of token that llguidance can allow all at once, besides its own. They halve the cost of a pattern for prose.
const WORDS: [&str; 2] = ["[a-z ]{1,10}", "[A-Za-z ]{1,10}"];

/// A model's tokens as llguidance needs them. It takes a moment to build, so a model keeps its own.
pub struct Vocabulary {
    factory: ParserFactory,
    tokenizer: Tokenizer,
}

struct Tokens {
    trie: TokTrie,
    tokenizer: Tokenizer,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Where a grammar leaves no choice of text, the model gets the tokens that it is used to for that text.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let usual = str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode(text, false).ok());
        // A tokenizer may add a space, normalise, or find a special token.
        let is_exact = |ids: &Vec<u32>| ids.iter().flat_map(|&id| self.trie.token(id)).eq(bytes);
        usual.filter(is_exact).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}

impl Vocabulary {
    /// `size` is the model's, which may have ids that the tokenizer lacks.
    pub fn new(tokenizer: &Tokenizer, size: usize, end_tokens: &[u32]) -> Result<Self> {
        let markers = all_markers(tokenizer);
        let mut words = tokenizer.token_bytes()?.to_vec();
        words.resize(size, Vec::new());
        let mut end_tokens: Vec<_> = end_tokens.iter().copied().filter(|&id| (id as usize) < size).collect();
        if end_tokens.is_empty() {
            // llguidance must have one. The model has no logit for this.
            end_tokens.push(size as u32);
            words.push(Vec::new());
        }
        for (word, id) in words.iter_mut().zip(0..) {
            let is_hidden = tokenizer.special_spelling(id).is_some() && !markers.contains(&id);
            if is_hidden || end_tokens.contains(&id) {
                word.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }
        let info = TokRxInfo::new(words.len() as u32, end_tokens[0]);
        let trie = TokTrie::from(&info, &words).with_eos_tokens(&end_tokens);
        let tokens: TokEnv = Arc::new(Tokens { trie, tokenizer: tokenizer.clone() });
        let slices = [SlicedBiasComputer::general_slices(), WORDS.map(String::from).into()].concat();
        let mut factory = ParserFactory::new(&tokens, Default::default(), &slices)
            .map_err(|error| invalid!("no schema can be enforced with this model's tokenizer: {error}"))?;
        // Its verbose errors quote the answer so far.
        factory.quiet().limits_mut().verbose_errors = false;
        // Each optional property of an object takes four.
        factory.limits_mut().max_items_in_row = 5 * MAX_NAMES;
        Ok(Self { factory, tokenizer: tokenizer.clone() })
    }
}

pub struct Constraint {
    matcher: Matcher,
    end_tokens: Vec<u32>,
}

impl Constraint {
    pub fn new(structure: &Structure, vocabulary: &Vocabulary) -> Result<Self> {
        let grammar = TopLevelGrammar::from_lark(structure.grammar(&vocabulary.tokenizer));
        let parser = vocabulary.factory.create_parser(grammar).map_err(unenforceable)?;
        let end_tokens = vocabulary.factory.tok_env().tok_trie().eos_tokens().to_vec();
        Ok(Self { matcher: Matcher::new(Ok(parser)), end_tokens })
    }

    /// With `is_ready_to_end`, the answer ends where it may if the model's first choice is not allowed. What is left to
    /// it then is another call, which it did not want.
    pub fn restrict(&mut self, logits: &mut [f32], is_ready_to_end: bool) -> Result<()> {
        let mut allowed = self.matcher.compute_mask().map_err(unenforceable)?;
        let may_end = allowed.is_allowed(self.end_tokens[0]) && (self.end_tokens[0] as usize) < logits.len();
        if is_ready_to_end && may_end && !allowed.is_allowed(likeliest(logits)) {
            allowed.set_all(false);
            self.end_tokens.iter().for_each(|&token| allowed.allow_token(token));
        }
        for (logits, bits) in logits.chunks_mut(u32::BITS as usize).zip(allowed.as_slice()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    /// Leaves the end tokens as a last resort.
    pub fn put_off_end(&self, logits: &mut [f32]) {
        for &token in &self.end_tokens {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = logit.min(f32::MIN);
            }
        }
    }

    /// Takes the token that was drawn, and says whether the grammar allows nothing after it.
    pub fn push(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(unenforceable)?;
        Ok(self.matcher.is_stopped())
    }
}

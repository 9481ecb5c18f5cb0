//! Finds the tokens of a conversation that the assistant writes.
//!
//! Few templates mark those. So each answer is rendered as the end of its conversation, and begins where the prompt
//! for it ends. That is the text which the model meets when it generates.

use anekit_mil::{Result, ensure};
use anekit_models::Chat;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::documents::Encoder;

/// Stands in for an answer, to show where the template puts one. No real answer begins with it.
const PLACEHOLDER: &str = "\u{1}";

/// Tokens that are read together. The last of them is always one that counts.
#[derive(Default)]
pub struct Example {
    pub tokens: Vec<u32>,
    /// For each token, whether predicting it is part of the loss.
    pub counts: Vec<bool>,
}

impl Example {
    /// Goes on to all of `tokens`, which begin with its own. Those from `start` on count.
    fn grow(&mut self, tokens: Vec<u32>, start: usize) {
        // Nothing predicts the first token.
        self.counts.resize(start.max(1), false);
        self.counts.resize(tokens.len(), true);
        self.tokens = tokens;
    }
}

impl Encoder<'_> {
    /// As a rule there is one. A template that rewrites earlier answers, as Qwen3's does, gets one for each answer.
    pub(super) fn examples(&self, conversation: &Conversation) -> Result<Vec<Example>> {
        let mut examples: Vec<Example> = Vec::new();
        for &index in &conversation.answers {
            let mut tokens = self.chat(conversation, &conversation.messages[..=index], false)?;
            let start = self.answer_start(conversation, index, &tokens)?;
            tokens.truncate(start + self.answer_length(&tokens[start..])?);
            if tokens.len() <= start.max(1) {
                continue;
            }
            match examples.last_mut() {
                Some(last) if tokens[..start].starts_with(&last.tokens) => last.grow(tokens, start),
                _ => examples.push(example(tokens, start)),
            }
        }
        Ok(examples)
    }

    /// A prompt, then its completion and the end token.
    pub(super) fn continuation(&self, prompt: &str, completion: &str) -> Result<Option<Example>> {
        let mut tokens = Vec::new();
        self.document(&format!("{prompt}{completion}"), &mut |more| {
            tokens.extend_from_slice(more);
            Ok(())
        })?;
        let start = shared_length(&tokens, &self.tokenizer.encode(&prompt.replace("\r\n", "\n"), true)?);
        if tokens.len() <= start.max(1) {
            return Ok(None);
        }
        Ok(Some(example(tokens, start)))
    }

    /// The tokens of some `messages`, with the tools of their conversation.
    pub(super) fn chat(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        asks_for_reply: bool,
    ) -> Result<Vec<u32>> {
        let mut chat = self.tokenizer.render_chat(Chat {
            messages: messages.into(),
            tools: conversation.tools.clone(),
            variables: conversation.variables.clone(),
            asks_for_reply,
            parses_special_tokens: self.parses_special_tokens,
            time: self.time,
        })?;
        chat.text = chat.text.replace("\r\n", "\n");
        self.tokenizer.encode_chat(&chat, usize::MAX)
    }

    /// Where the answer at `index` begins in `tokens`, which end with it.
    fn answer_start(&self, conversation: &Conversation, index: usize, tokens: &[u32]) -> Result<usize> {
        let mut messages = conversation.messages[..index].to_vec();
        if index > 0 {
            let prompt = self.chat(conversation, &messages, true)?;
            if tokens.starts_with(&prompt) {
                return Ok(prompt.len());
            }
        }
        // The prompt's last token has merged with the answer's first, or the template writes a prompt differently.
        messages.push(json!({"role": "assistant", "content": PLACEHOLDER}));
        let start = shared_length(tokens, &self.chat(conversation, &messages, false)?);
        ensure!(
            start < tokens.len(),
            "the chat template does not show the assistant's messages; use another"
        );
        Ok(start)
    }

    /// Up to the token at which generation stops. The template writes whatever follows that.
    fn answer_length(&self, answer: &[u32]) -> Result<usize> {
        let is_end = |token: &u32| self.end_tokens.contains(token);
        let Some(mut end) = answer.iter().rposition(is_end) else { return Ok(answer.len()) };
        // Phi-3 ends the turn, and after a blank line the text.
        while let Some(earlier) = answer[..end].iter().rposition(is_end) {
            if !self.tokenizer.decode(&answer[earlier + 1..end])?.trim().is_empty() {
                break;
            }
            end = earlier;
        }
        Ok(end + 1)
    }
}

fn example(tokens: Vec<u32>, start: usize) -> Example {
    let mut example = Example::default();
    example.grow(tokens, start);
    example
}

fn shared_length(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(one, other)| one == other).count()
}

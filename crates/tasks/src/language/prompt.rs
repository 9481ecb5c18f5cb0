//! What a language model is asked.

use anekit_mil::{Result, ensure};
use anekit_models::{Chat, Tokenizer};

use crate::Options;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A message in any role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// Text to continue, or a conversation to answer.
#[derive(Clone, Debug)]
pub struct Prompt(Content);

#[derive(Clone, Debug)]
enum Content {
    Raw(String),
    Chat(Vec<Message>),
}

impl Prompt {
    /// The most text that a prompt may have: 32 bytes for each token of the longest context that any model is given.
    pub const MAX_BYTES: usize = 32 << 20;

    /// Text to continue as it is, with only the special tokens that the tokenizer itself adds.
    pub fn raw(text: impl Into<String>) -> Self {
        Self(Content::Raw(text.into()))
    }

    /// A conversation, put through the model's chat template.
    ///
    /// Special tokens in a user's or a tool's message are text, unless [`Options::parse_special_tokens`] is set.
    pub fn chat(messages: impl Into<Vec<Message>>) -> Self {
        Self(Content::Chat(messages.into()))
    }

    /// A conversation of one message from the user.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat([Message::new("user", text)])
    }

    /// The size of its text.
    pub(super) fn bytes(&self) -> usize {
        match &self.0 {
            Content::Raw(text) => text.len(),
            Content::Chat(messages) => messages.iter().map(|message| message.content.len()).sum(),
        }
    }

    /// The first `count` ids.
    pub(super) fn tokens(&self, tokenizer: &Tokenizer, options: &Options, count: usize) -> Result<Vec<u32>> {
        match &self.0 {
            Content::Raw(text) => tokenizer.encode_start([Ok(text)], true, count),
            Content::Chat(messages) => {
                ensure!(!messages.is_empty(), "a conversation needs at least one message");
                let turns: Vec<_> = messages
                    .iter()
                    .map(|message| (message.role.as_str(), message.content.as_str()))
                    .collect();
                let parses_special_tokens = options.parse_special_tokens;
                let chat = Chat { messages: &turns, asks_for_reply: true, parses_special_tokens };
                tokenizer.encode_chat(&tokenizer.render_chat(chat)?, count)
            }
        }
    }
}

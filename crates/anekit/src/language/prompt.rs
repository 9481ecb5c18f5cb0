//! What a language model is asked.

use anekit_import::Tokenizer;
use anekit_mil::{Result, ensure};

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
    /// Text to continue as it is, with only the special tokens that the tokenizer itself adds.
    pub fn raw(text: impl Into<String>) -> Self {
        Self(Content::Raw(text.into()))
    }

    /// A conversation, put through the model's chat template.
    pub fn chat(messages: impl Into<Vec<Message>>) -> Self {
        Self(Content::Chat(messages.into()))
    }

    /// A conversation of one message from the user.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat([Message::new("user", text)])
    }

    pub(super) fn tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        match &self.0 {
            Content::Raw(text) => tokenizer.encode(text, true),
            Content::Chat(messages) => {
                ensure!(!messages.is_empty(), "a conversation needs at least one message");
                let turns: Vec<_> = messages
                    .iter()
                    .map(|message| (message.role.as_str(), message.content.as_str()))
                    .collect();
                tokenizer.encode(&tokenizer.render_chat(&turns)?, false)
            }
        }
    }
}

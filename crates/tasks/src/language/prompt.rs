//! What a language model is asked.

use anekit_mil::{self as mil, bail, ensure, invalid};
use anekit_models::{Chat, Tokenizer, thinking_in, thinking_variables};
use serde_json::{Map, Value};

use super::structure::{Offer, Thinking};
use super::{Message, Tool, ToolChoice};
use crate::{Options, Result};

/// The variables that the conversation itself sets.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// Text to continue, or a conversation to answer.
#[derive(Clone, Debug)]
pub struct Prompt {
    content: Content,
    pub(super) offer: Offer,
    variables: Map<String, Value>,
}

#[derive(Clone, Debug)]
enum Content {
    Raw(String),
    Ids(Vec<u32>),
    Chat(Vec<Message>),
}

pub(super) struct Encoded {
    pub tokens: Vec<u32>,
    pub thinking: Thinking,
}

impl Prompt {
    /// The most text that a prompt may have: 32 bytes for each token of the longest context that any model is given.
    pub const MAX_BYTES: usize = 32 << 20;
    /// The most tools that a prompt may offer.
    pub const MAX_TOOLS: usize = 128;

    fn of(content: Content) -> Self {
        Self { content, offer: Offer::default(), variables: Map::new() }
    }

    /// Text to continue as it is, with only the special tokens that the tokenizer itself adds.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::of(Content::Raw(text.into()))
    }

    /// Tokens to continue, with nothing added.
    pub fn ids(ids: impl Into<Vec<u32>>) -> Self {
        Self::of(Content::Ids(ids.into()))
    }

    /// A conversation, put through the model's chat template.
    ///
    /// Special tokens in a user's or a tool's message are text, unless [`Options::parse_special_tokens`] is set.
    pub fn chat(messages: impl Into<Vec<Message>>) -> Self {
        Self::of(Content::Chat(messages.into()))
    }

    /// A conversation of one message from the user.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat([Message::new("user", text)])
    }

    /// Offers the model some tools in a conversation. Its calls come back as [`tool_calls`](super::Generation::tool_calls).
    pub fn tools(mut self, tools: impl Into<Vec<Tool>>) -> Self {
        self.offer.tools = tools.into();
        self
    }

    /// Whether the model has to call a tool, and which.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.offer.choice = choice;
        self
    }

    /// Whether one answer may hold several calls, as it may by default.
    pub fn parallel_tool_calls(mut self, is_allowed: bool) -> Self {
        self.offer.is_one_call_at_most = !is_allowed;
        self
    }

    /// Tells a model that can think before it answers whether to do so. Others take no notice.
    pub fn thinking(mut self, is_on: bool) -> Self {
        self.variables.extend(thinking_variables(is_on));
        self
    }

    /// Gives the chat template more variables, from a JSON object such as `{"documents": []}`.
    pub fn template_variables(mut self, json: &str) -> Result<Self> {
        let variables: Map<String, Value> = serde_json::from_str(json)
            .map_err(|error| invalid!("the template's variables must be a JSON object: {error}"))?;
        if let Some(name) = OWN_VARIABLES.iter().find(|name| variables.contains_key(**name)) {
            bail!("the template's variable `{name}` comes from the conversation; leave it out");
        }
        if let Some(is_on) = thinking_in(&variables) {
            self = self.thinking(is_on);
        }
        self.variables.extend(variables);
        Ok(self)
    }

    /// The size of its text.
    pub(super) fn bytes(&self) -> usize {
        match &self.content {
            Content::Raw(text) => text.len(),
            Content::Ids(ids) => ids.len(),
            Content::Chat(messages) => messages.iter().map(Message::bytes).sum(),
        }
    }

    /// The ids that the caller chose, and not the tokenizer.
    pub(super) fn given_ids(&self) -> &[u32] {
        match &self.content {
            Content::Ids(ids) => ids,
            _ => &[],
        }
    }

    /// At most the first `count` ids.
    pub(super) fn encode(
        &self,
        tokenizer: &Tokenizer,
        options: &Options,
        count: usize,
    ) -> mil::Result<Encoded> {
        self.offer.check()?;
        let tokens = match &self.content {
            Content::Chat(messages) => return self.encode_chat(messages, tokenizer, options, count),
            Content::Raw(text) => tokenizer.encode_start([Ok(text)], true, count)?,
            Content::Ids(ids) => ids.iter().copied().take(count).collect(),
        };
        ensure!(
            self.offer.tools.is_empty() && self.variables.is_empty(),
            "tools, thinking and a template's variables need a conversation, and this prompt is raw; give it as a \
             message"
        );
        Ok(Encoded { tokens, thinking: Thinking::Unasked })
    }

    fn encode_chat(
        &self,
        messages: &[Message],
        tokenizer: &Tokenizer,
        options: &Options,
        count: usize,
    ) -> mil::Result<Encoded> {
        ensure!(!messages.is_empty(), "a conversation needs at least one message");
        let rendered = tokenizer.render_chat(Chat {
            messages: messages.iter().map(Message::for_template).collect::<mil::Result<_>>()?,
            tools: self.offer.definitions(),
            variables: self.variables.clone(),
            asks_for_reply: true,
            parses_special_tokens: options.parse_special_tokens,
            time: None,
        })?;
        let ends_with = |marker| rendered.text.trim_end().ends_with(marker);
        let is_on = || thinking_in(&self.variables).unwrap_or_else(|| tokenizer.thinks_by_default());
        let thinking = match tokenizer.thoughts() {
            Some(thoughts) if ends_with(thoughts.open) => Thinking::Begun,
            Some(thoughts) if !ends_with(thoughts.close) && is_on() => Thinking::Invited,
            _ => Thinking::Unasked,
        };
        Ok(Encoded { tokens: tokenizer.encode_chat(&rendered, count)?, thinking })
    }
}

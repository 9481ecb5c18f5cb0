//! What transformers keeps beside `tokenizer.json`: the roles of special tokens, and the chat template.

use std::collections::BTreeMap;
use std::path::Path;

use anekit_mil::{Context, Result, bail, invalid};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use super::chat::Template;
use super::{CHAT_TEMPLATE_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE};
use crate::checkpoint::CONFIG_FILE;
use crate::files;
use crate::json::Keys;

#[derive(Default)]
pub struct TokenizerConfig {
    /// The text of `bos_token`, `eos_token` and the like.
    pub named_tokens: BTreeMap<String, String>,
    /// Special tokens that have no role of their own.
    pub extra_tokens: Vec<String>,
    pub added_tokens: BTreeMap<u32, AddedToken>,
    pub chat_template: Option<Template>,
    /// Some models have another template for conversations that offer tools.
    pub tool_template: Option<Template>,
    /// transformers' class for the tokenizer, and the model's family. Each is empty if no file says.
    pub class: String,
    pub model_type: String,
    /// The keys that nothing above has taken.
    rest: Keys,
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl TokenizerConfig {
    pub fn load(folder: &Path) -> Result<Self> {
        let mut config = Self::default();
        let path = folder.join(TOKENIZER_CONFIG_FILE);
        let mut keys = Keys::read_optional(&path)?.unwrap_or_default();
        // transformers reads the older file only for tokenizers saved before this key existed.
        let is_legacy = !keys.0.contains_key("added_tokens_decoder");
        config.read_tokens(&mut keys).at(|| path.display())?;
        let legacy_path = folder.join(SPECIAL_TOKENS_FILE);
        if is_legacy && let Some(mut legacy) = Keys::read_optional(&legacy_path)? {
            config.read_tokens(&mut legacy).at(|| legacy_path.display())?;
        }
        let template_path = folder.join(CHAT_TEMPLATE_FILE);
        if files::is_listed(&template_path) {
            config.chat_template = Some(Template::new(files::read_text(&template_path)?));
        } else {
            config.read_templates(&mut keys).at(|| path.display())?;
        }
        // A tokenizer can do without the model's config, whose own reader reports any fault in it.
        let model = Keys::read(&folder.join(CONFIG_FILE)).unwrap_or_default();
        let text = |keys: &Keys, key: &str| keys.0.get(key)?.as_str().map(String::from);
        config.class = text(&keys, "tokenizer_class").or(text(&model, "tokenizer_class")).unwrap_or_default();
        config.model_type = text(&model, "model_type").unwrap_or_default();
        Ok(Self { rest: keys, ..config })
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.rest.0.get(key)?.as_bool()
    }

    fn read_tokens(&mut self, keys: &mut Keys) -> Result<()> {
        let text = |token: &Value| token.get("content").unwrap_or(token).as_str().map(String::from);
        for key in ["additional_special_tokens", "extra_special_tokens"] {
            match keys.take(key)? {
                Some(Value::Array(tokens)) => self.extra_tokens.extend(tokens.iter().filter_map(text)),
                Some(Value::Object(named)) => keys.0.extend(named),
                Some(_) => bail!("`{key}` must be a list of tokens"),
                None => {}
            }
        }
        // Flags such as `add_bos_token` end the same way, but hold no text.
        let named = keys.0.iter().filter(|(key, _)| key.ends_with("_token"));
        self.named_tokens.extend(named.filter_map(|(key, token)| Some((key.clone(), text(token)?))));

        let added: BTreeMap<u32, Value> = keys.take("added_tokens_decoder")?.unwrap_or_default();
        for (id, token) in added {
            let content = text(&token).ok_or_else(|| invalid!("the added token {id} has no `content`"))?;
            let flag = |name: &str| token[name].as_bool();
            let special = flag("special") == Some(true);
            let added = AddedToken::from(content, special)
                .single_word(flag("single_word") == Some(true))
                .lstrip(flag("lstrip") == Some(true))
                .rstrip(flag("rstrip") == Some(true))
                .normalized(flag("normalized").unwrap_or(!special));
            self.added_tokens.insert(id, added);
        }
        Ok(())
    }

    fn read_templates(&mut self, keys: &mut Keys) -> Result<()> {
        if !keys.0.get("chat_template").is_some_and(Value::is_array) {
            self.chat_template = keys.take("chat_template")?.map(Template::new);
            return Ok(());
        }
        let templates: Vec<NamedTemplate> = keys.take("chat_template")?.unwrap_or_default();
        let named = |name: &str| {
            let found = templates.iter().find(|template| template.name == name)?;
            Some(Template::new(found.template.clone()))
        };
        self.chat_template = named("default");
        self.tool_template = named("tool_use");
        if self.chat_template.is_none() {
            bail!("no `chat_template` is named \"default\"; save the one to use as {CHAT_TEMPLATE_FILE}");
        }
        Ok(())
    }
}

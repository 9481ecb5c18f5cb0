//! What sentence-transformers' settings files say about an encoder's text and the length of its vectors.

use std::path::Path;

use anekit_mil::{Context, Result, ensure, invalid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::Config;
use crate::Truncation;
use crate::checkpoint::CONFIG_FILE;
use crate::json::{Keys, MAX_SIZE, name_list};

/// The transformer module's settings. The first that has any counts; all but the first are older names.
pub const TRANSFORMER_FILES: [&str; 7] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];
/// The whole model's settings.
pub const MODEL_FILE: &str = "config_sentence_transformers.json";

/// Keys that cannot change the embedding of a text that is neither a query nor a document.
#[rustfmt::skip]
const INERT: &[&str] = &[
    "document_length", "modality_config", "module_output_name", "pad_to_multiple_of", "padding", "query_expansion",
    "query_length", "return_attention_mask", "return_tensors", "trust_remote_code", "unpad_inputs", "use_fast",
];

/// The classes of tokenizers that give token types, all of which are BERT's under some name.
const TYPING_CLASSES: [&str; 4] =
    ["BertTokenizer", "ConvBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer"];

/// How text becomes an encoder's inputs. Compiled folders store this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextSettings {
    /// Special tokens included.
    pub max_tokens: usize,
    pub lowercase: bool,
    /// Goes before every text.
    pub prompt: String,
    pub padding_token: u32,
    /// Whether embeddings have a length of 1.
    pub is_normalized: bool,
    /// A long text loses its start, and not its end.
    #[serde(default)]
    keeps_end: bool,
    #[serde(default)]
    omits_special_tokens: bool,
    /// The tokenizer tells the texts of a pair apart by their token types.
    #[serde(default)]
    pub gives_token_types: bool,
}

impl TextSettings {
    /// `transformer` is the folder of the first module, which may be `folder` itself.
    pub fn read(folder: &Path, transformer: &Path, config: &Config, notes: &mut Vec<String>) -> Result<Self> {
        let tokenizer = optional(transformer, "tokenizer_config.json")?;
        let model = optional(transformer, CONFIG_FILE)?;
        let mut settings = Self {
            max_tokens: config.max_tokens,
            lowercase: false,
            prompt: default_prompt(optional(folder, MODEL_FILE)?).at(|| MODEL_FILE)?,
            padding_token: config.padding_token,
            is_normalized: false,
            keeps_end: false,
            omits_special_tokens: false,
            gives_token_types: config.token_types > 1 && gives_token_types(&tokenizer, &model),
        };
        let (name, module) = transformer_settings(transformer)?;
        let ignored = settings.apply(module, tokenizer).at(|| name)?;
        if !ignored.is_empty() {
            notes.push(format!("{name} has keys that anekit does not apply: {}", name_list(ignored)));
        }
        Ok(settings)
    }

    /// Gives the keys that may matter but are not applied.
    fn apply(&mut self, mut module: Keys, mut tokenizer: Keys) -> Result<Vec<String>> {
        let task: Option<String> = module.take("transformer_task")?;
        ensure!(
            matches!(task.as_deref(), None | Some("feature-extraction" | "sequence-classification")),
            "`transformer_task` is not supported; use a model where it is \"feature-extraction\" or \
             \"sequence-classification\""
        );
        self.lowercase = module.flag("do_lower_case", false)?;

        // Arguments for making the tokenizer, under their present name and their older one.
        let mut making = merged(&mut module, ["processor_kwargs", "tokenizer_args"])?;
        let side = making.take::<String>("truncation_side")?.or(tokenizer.take("truncation_side")?);
        self.keeps_end = side.as_deref() == Some("left");

        // Arguments for each call of it. Those for other kinds of input never reach text.
        let mut calling = merged(&mut merged(&mut module, ["processing_kwargs"])?, ["text", "common"])?;
        self.omits_special_tokens = !calling.flag("add_special_tokens", true)?;
        let truncation: Option<Value> = calling.take("truncation")?;
        let truncates = truncation.is_none_or(|how| how != false && how != "do_not_truncate");

        // The first of these that is given counts. A tokenizer without a limit has 1e30 for one.
        let limits = [
            calling.positive("max_length")?,
            making.positive("model_max_length")?,
            module.positive("max_seq_length")?,
            tokenizer.positive("model_max_length")?,
        ];
        if truncates && let Some(limit) = limits.into_iter().flatten().next() {
            self.max_tokens = (limit as usize).clamp(3, self.max_tokens);
        }

        let is_set =
            |value: &Value| !value.is_null() && value.as_object().is_none_or(|keys| !keys.is_empty());
        let rest = [module, making, calling].into_iter().flat_map(|keys| keys.0);
        Ok(rest
            .filter(|(key, value)| is_set(value) && !INERT.contains(&key.as_str()))
            .map(|(key, _)| key)
            .collect())
    }

    /// A text as the tokenizer is to get it, after the prompt.
    pub fn prompted(&self, text: &str) -> String {
        self.cased(&format!("{}{text}", self.prompt))
    }

    pub fn cased(&self, text: &str) -> String {
        if self.lowercase { text.to_lowercase() } else { text.into() }
    }

    pub fn truncation(&self) -> Truncation {
        Truncation {
            max_tokens: self.max_tokens,
            add_special_tokens: !self.omits_special_tokens,
            keeps_end: self.keeps_end,
        }
    }
}

/// How many of an embedding's first numbers are kept, if not all.
pub fn truncate_dim(folder: &Path) -> Result<Option<usize>> {
    optional(folder, MODEL_FILE)?.size("truncate_dim", MAX_SIZE).at(|| MODEL_FILE)
}

/// transformers leaves this to the tokenizer's config, else to its class, and picks that by the model if need be.
fn gives_token_types(tokenizer: &Keys, model: &Keys) -> bool {
    if let Some(Value::Array(inputs)) = tokenizer.0.get("model_input_names") {
        return inputs.iter().any(|name| name == super::TOKEN_TYPES);
    }
    match [tokenizer, model].into_iter().find_map(|keys| keys.0.get("tokenizer_class")?.as_str()) {
        Some(class) => TYPING_CLASSES.contains(&class.trim_end_matches("Fast")),
        None => model.0.get("model_type").is_some_and(|name| name == "bert" || name == "nomic_bert"),
    }
}

fn optional(folder: &Path, name: &str) -> Result<Keys> {
    Ok(Keys::read_optional(&folder.join(name))?.unwrap_or_default())
}

fn transformer_settings(folder: &Path) -> Result<(&'static str, Keys)> {
    for name in TRANSFORMER_FILES {
        let keys = optional(folder, name)?;
        if !keys.0.is_empty() {
            return Ok((name, keys));
        }
    }
    Ok((TRANSFORMER_FILES[0], Keys::default()))
}

/// Takes out some objects, and joins them so that the later ones win.
fn merged<const N: usize>(keys: &mut Keys, names: [&str; N]) -> Result<Keys> {
    let mut all = Keys::default();
    for name in names {
        all.0.extend(keys.take::<serde_json::Map<_, _>>(name)?.unwrap_or_default());
    }
    Ok(all)
}

fn default_prompt(mut keys: Keys) -> Result<String> {
    let Some(name) = keys.take::<String>("default_prompt_name")? else { return Ok(String::new()) };
    let prompt = keys.0.get("prompts").and_then(|prompts| prompts[&name].as_str());
    prompt.map(String::from).ok_or_else(|| invalid!("it lacks the prompt that `default_prompt_name` names"))
}

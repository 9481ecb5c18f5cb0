//! What sentence-transformers does around an encoder: the settings for its text, pooling, and what follows.

use std::path::Path;

use anekit_mil::{Context, Result, bail, ensure, invalid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::Config;
use super::weights::{Layer, Reader};
use crate::checkpoint::{Checkpoint, SINGLE_FILE};
use crate::decoder::CONFIG_FILE;
use crate::files;
use crate::json::Keys;

const MODULES_FILE: &str = "modules.json";
const LENGTH_FILE: &str = "sentence_bert_config.json";
const PROMPTS_FILE: &str = "config_sentence_transformers.json";

#[derive(Clone, Copy)]
pub enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the square root of the length.
    RootMean,
    /// A mean in which later tokens count for more.
    WeightedMean,
    Last,
}

/// Each mode with its name and its flag, in the order in which flagged modes are joined.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

/// A step after pooling.
pub enum Step {
    /// A linear layer, and MIL's op for its activation.
    Dense(Layer, &'static str),
    Normalize,
}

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
}

pub struct Modules {
    pub text: TextSettings,
    pub poolings: Vec<Pooling>,
    pub steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(default)]
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Listed {
    fn kind(&self) -> &str {
        self.class
            .rsplit('.')
            .next()
            .filter(|_| self.class.starts_with("sentence_transformers."))
            .unwrap_or_default()
    }
}

fn listed(folder: &Path) -> Result<Option<Vec<Listed>>> {
    let path = folder.join(MODULES_FILE);
    let read = || {
        let modules: Vec<Listed> = serde_json::from_str(&files::read_text(&path)?)
            .map_err(|error| invalid!("not a list of modules ({error}); restore the file"))?;
        for Listed { path, .. } in &modules {
            let is_plain = !path.starts_with('.')
                && path.chars().all(|letter| letter.is_alphanumeric() || "_-.".contains(letter));
            ensure!(is_plain, "the module {path:?} is not in a folder directly within the model's");
        }
        Ok(modules)
    };
    files::is_listed(&path).then(|| read().at(|| path.display())).transpose()
}

/// The files that modules may be kept in. Those that `modules.json` names are known once it is in `folder`.
pub fn files(folder: &Path) -> Vec<String> {
    let mut files: Vec<_> = [MODULES_FILE, LENGTH_FILE, PROMPTS_FILE].map(String::from).into();
    for module in listed(folder).into_iter().flatten().flatten() {
        let names: &[_] = match module.kind() {
            "Pooling" => &[CONFIG_FILE],
            "Dense" => &[CONFIG_FILE, SINGLE_FILE],
            _ => &[],
        };
        files.extend(names.iter().map(|name| format!("{}/{name}", module.path)));
    }
    files
}

impl Modules {
    pub fn read(folder: &Path, config: &Config, notes: &mut Vec<String>) -> Result<Self> {
        let mut modules =
            Self { text: text_settings(folder, config)?, poolings: vec![Pooling::Mean], steps: Vec::new() };
        let Some(listed) = listed(folder)? else {
            notes.push(format!(
                "the model has no {MODULES_FILE}, so an embedding is the mean of its tokens, not normalised"
            ));
            return Ok(modules);
        };
        let mut width = config.hidden;
        for (index, module) in listed.iter().enumerate() {
            let own = folder.join(&module.path);
            let settings = || Keys::read(&own.join(CONFIG_FILE));
            match (index, module.kind()) {
                (0, "Transformer") if module.path.is_empty() => {}
                (1, "Pooling") => {
                    modules.poolings = poolings(settings()?, &modules.text).at(|| own.display())?;
                    width *= modules.poolings.len();
                }
                (2.., "Dense") => {
                    modules.steps.push(dense(&own, settings()?, &mut width).at(|| own.display())?)
                }
                (2.., "Normalize") => modules.steps.push(Step::Normalize),
                _ => bail!(
                    "{MODULES_FILE} has {:?} as module {index}; supported are Transformer, Pooling, and then any of Dense and Normalize",
                    module.class
                ),
            }
        }
        ensure!(
            listed.len() >= 2,
            "{MODULES_FILE} has no Pooling module, so the model gives no sentence embedding"
        );
        modules.text.is_normalized = matches!(modules.steps.last(), Some(Step::Normalize));
        Ok(modules)
    }
}

fn text_settings(folder: &Path, config: &Config) -> Result<TextSettings> {
    let keys = |name| Ok(Keys::read_optional(&folder.join(name))?.unwrap_or_default());
    let (mut length, mut prompts, mut tokenizer): (Keys, _, _) =
        (keys(LENGTH_FILE)?, keys(PROMPTS_FILE)?, keys("tokenizer_config.json")?);
    // A tokenizer without a limit has 1e30 for one.
    let asked =
        length.positive("max_seq_length").at(|| LENGTH_FILE)?.or(tokenizer.positive("model_max_length")?);
    let prompt = match prompts.take::<String>("default_prompt_name").at(|| PROMPTS_FILE)? {
        Some(name) => prompts.0.get("prompts").and_then(|prompts| prompts[&name].as_str()).map(String::from),
        None => Some(String::new()),
    };
    Ok(TextSettings {
        max_tokens: (asked.unwrap_or(f64::INFINITY) as usize)
            .clamp(3, config.positions - config.first_position()),
        lowercase: length.flag("do_lower_case", false).at(|| LENGTH_FILE)?,
        prompt: prompt
            .ok_or_else(|| invalid!("{PROMPTS_FILE} lacks the prompt that `default_prompt_name` names"))?,
        padding_token: config.padding_token,
        is_normalized: false,
    })
}

fn poolings(mut keys: Keys, text: &TextSettings) -> Result<Vec<Pooling>> {
    ensure!(
        keys.flag("include_prompt", true)? || text.prompt.is_empty(),
        "`include_prompt` = false is not supported with a default prompt"
    );
    let named = |name: &Value| {
        let known = POOLINGS.iter().find(|(_, known, _)| name == known);
        known.map(|(mode, ..)| *mode).ok_or_else(|| invalid!("the pooling mode {name} is not supported"))
    };
    let mut modes = Vec::new();
    for (mode, _, flag) in POOLINGS {
        modes.extend(keys.flag(flag, false)?.then_some(mode));
    }
    match keys.take("pooling_mode")? {
        Some(Value::Array(names)) => modes = names.iter().map(named).collect::<Result<_>>()?,
        Some(name) => modes = vec![named(&name)?],
        None => {}
    }
    let unknown = keys.0.iter().find(|(key, value)| key.starts_with("pooling_mode") && **value != false);
    unknown.map_or(Ok(()), |(key, _)| Err(invalid!("`{}` is not supported", key.escape_debug())))?;
    ensure!(
        (1..=POOLINGS.len()).contains(&modes.len()),
        "it must choose from 1 to {} pooling modes",
        POOLINGS.len()
    );
    Ok(modes)
}

fn dense(folder: &Path, mut keys: Keys, width: &mut usize) -> Result<Step> {
    let class = keys.take::<String>("activation_function")?;
    let activation = match class.as_deref().and_then(|class| class.rsplit('.').next()).unwrap_or("Tanh") {
        "Tanh" => "tanh",
        "Identity" => "identity",
        "ReLU" => "relu",
        "GELU" => "gelu",
        other => bail!("the activation {other:?} is not supported"),
    };
    ensure!(!keys.flag("use_residual", false)?, "`use_residual` is not supported");
    let shape = [keys.size_or("out_features", *width)?, *width];
    *width = shape[0];
    let mut reader = Reader { checkpoint: Checkpoint::open(folder)?, prefix: "" };
    Ok(Step::Dense(reader.matrix("linear", shape, keys.flag("bias", true)?)?, activation))
}

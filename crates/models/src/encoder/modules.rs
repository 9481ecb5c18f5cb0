//! What sentence-transformers does around an encoder: its list of modules, pooling, and what follows.

use std::path::{Path, PathBuf};

use anekit_mil::{Context, Result, bail, ensure, invalid};
use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use super::norm::Norm;
use super::settings::{self, MODEL_FILE, TRANSFORMER_FILES, TextSettings};
use crate::checkpoint::{CONFIG_FILE, Checkpoint, SINGLE_FILE};
use crate::files;
use crate::json::Keys;
use crate::layers::{Activation, Linear};

pub const MODULES_FILE: &str = "modules.json";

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
    Dense {
        path: String,
        linear: Linear,
        activation: Option<Activation>,
    },
    Norm {
        path: &'static str,
        norm: Norm,
    },
    Normalize,
    /// Keeps this many of the first numbers.
    Truncate(usize),
}

pub struct Modules {
    pub text: TextSettings,
    pub poolings: Vec<Pooling>,
    pub steps: Vec<Step>,
    /// The model does not say how to pool, so it gets the mean.
    pub is_default: bool,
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
        let Some(within) = self.class.strip_prefix("sentence_transformers.") else { return "" };
        within.rsplit('.').next().unwrap_or_default()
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

/// Where the encoder and its tokenizer are. Early releases of sentence-transformers saved them in a subfolder.
pub fn transformer_folder(folder: &Path) -> PathBuf {
    let modules = listed(folder).ok().flatten().unwrap_or_default();
    match modules.first() {
        Some(first) if first.kind() == "Transformer" && !first.path.is_empty() => folder.join(&first.path),
        _ => folder.into(),
    }
}

/// Whether sentence-transformers' files make the model in `folder` one that gives embeddings.
pub fn has_pooling(folder: &Path) -> bool {
    listed(folder).ok().flatten().unwrap_or_default().iter().any(|module| module.kind() == "Pooling")
}

/// The files that modules may be kept in. Those that `modules.json` names are known once it is in `folder`.
pub fn files(folder: &Path) -> Vec<String> {
    let mut files: Vec<_> = [MODULES_FILE, TRANSFORMER_FILES[0], MODEL_FILE].map(String::from).into();
    if folder.join(MODULES_FILE).exists() && !folder.join(TRANSFORMER_FILES[0]).exists() {
        files.extend(TRANSFORMER_FILES[1..].iter().map(|name| name.to_string()));
    }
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
    /// Also gives the tensors of the dense layers, each of which has a file of its own.
    pub fn read(
        folder: &Path,
        transformer: &Path,
        config: &Config,
        notes: &mut Vec<String>,
    ) -> Result<(Self, Checkpoint)> {
        let mut tensors = Checkpoint::default();
        let text = TextSettings::read(folder, transformer, config, notes)?;
        let mut modules = Self { text, poolings: vec![Pooling::Mean], steps: Vec::new(), is_default: false };
        // sentence-transformers saves a cross-encoder as one module.
        let is_only_encoder = |listed: &Vec<Listed>| config.head.is_some() && listed.len() == 1;
        let Some(listed) = listed(folder)?.filter(|listed| !is_only_encoder(listed)) else {
            return Ok((Self { is_default: true, ..modules }, tensors));
        };
        let mut width = config.hidden;
        for (index, module) in listed.iter().enumerate() {
            let own = folder.join(&module.path);
            let settings = || Keys::read(&own.join(CONFIG_FILE));
            match (index, module.kind()) {
                (0, "Transformer") => {}
                (1, "Pooling") => {
                    modules.poolings = poolings(settings()?, &modules.text).at(|| own.display())?;
                    width *= modules.poolings.len();
                }
                (2.., "Dense") => {
                    let step =
                        dense(&own, index, settings()?, &mut width, &mut tensors).at(|| own.display())?;
                    modules.steps.push(step);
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
        // The cut comes last, and what it leaves is not normalised again.
        if let Some(kept) = settings::truncate_dim(folder)?.filter(|&kept| kept < width) {
            modules.steps.push(Step::Truncate(kept));
        }
        modules.text.is_normalized = matches!(modules.steps.last(), Some(Step::Normalize));
        Ok((modules, tensors))
    }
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
        if keys.flag(flag, false)? {
            modes.push(mode);
        }
    }
    match keys.take("pooling_mode")? {
        Some(Value::Array(names)) => modes = names.iter().map(named).collect::<Result<_>>()?,
        Some(name) => modes = vec![named(&name)?],
        None => {}
    }
    let unknown = keys.0.iter().find(|(key, value)| key.starts_with("pooling_mode") && **value != false);
    if let Some((key, _)) = unknown {
        bail!("`{}` is not supported", key.escape_debug());
    }
    ensure!(
        (1..=POOLINGS.len()).contains(&modes.len()),
        "it must choose from 1 to {} pooling modes",
        POOLINGS.len()
    );
    Ok(modes)
}

/// The module at `index` of the list. It changes `width`, and adds its own to `tensors`.
fn dense(
    folder: &Path,
    index: usize,
    mut keys: Keys,
    width: &mut usize,
    tensors: &mut Checkpoint,
) -> Result<Step> {
    let class = keys.take::<String>("activation_function")?;
    let activation = match class.as_deref().and_then(|class| class.rsplit('.').next()).unwrap_or("Tanh") {
        "Tanh" => Some(Activation::Tanh),
        "Identity" => None,
        "ReLU" => Some(Activation::Relu),
        "GELU" => Some(Activation::EXACT_GELU),
        other => bail!("the activation {other:?} is not supported"),
    };
    ensure!(!keys.flag("use_residual", false)?, "`use_residual` is not supported");
    let linear = Linear::new(keys.size_or("out_features", *width)?, keys.flag("bias", true)?);
    // Checked here, where an error can name the module's folder.
    let mut checkpoint = Checkpoint::open(folder)?;
    checkpoint.get("linear.weight", &[linear.outputs, *width])?;
    if linear.bias {
        checkpoint.get("linear.bias", &[linear.outputs])?;
    }
    tensors.absorb(checkpoint, &format!("dense_{index}."));
    *width = linear.outputs;
    Ok(Step::Dense { path: format!("dense_{index}.linear"), linear, activation })
}

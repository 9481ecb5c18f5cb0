//! LoRA adapters in PEFT's format.

mod folder;
mod merge;

use std::collections::BTreeSet;
use std::path::Path;

use anekit_formats::output::note_input;
use anekit_mil::{Context, Result, Setting, Tensor, bail, ensure, message};
pub use folder::write_merged;
pub use merge::Merged;
use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::files;
use crate::json::{Keys, MAX_SIZE, name_list};
use crate::layers::lora::layer_of;

pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub const ADAPTER_FILE: &str = "adapter_model.safetensors";
pub const MODEL: Setting = Setting::new("model");

/// Keys that only steer training, or that choose the layers, which the tensors' names tell as well.
#[rustfmt::skip]
const INERT: &[&str] = &[
    "auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "loftq_config", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules",
];

/// The adapters that a kind of model takes.
#[derive(Clone, Copy)]
pub struct Tasks {
    /// The values of `task_type`.
    pub types: &'static [&'static str],
    /// Whether an adapter may hold whole layers, as `modules_to_save`.
    pub saves_modules: bool,
}

/// An adapter's folder, before it is fitted to a model.
pub struct Peft {
    pub rank: usize,
    /// What the product of a layer's two matrices is multiplied by.
    pub scale: f32,
    pub tensors: Checkpoint,
}

impl Peft {
    pub fn open(folder: &Path, tasks: Tasks) -> Result<Self> {
        note_input(folder);
        let config = folder.join(ADAPTER_CONFIG_FILE);
        let weights = folder.join(ADAPTER_FILE);
        ensure!(
            files::is_listed(&config),
            "{} is not an adapter, as it has no {ADAPTER_CONFIG_FILE}; name a folder written by `anekit train \
             --lora` or by PEFT",
            folder.display()
        );
        let (rank, scale) = rank_and_scale(Keys::read(&config)?, tasks).at(|| config.display())?;
        ensure!(
            files::is_listed(&weights),
            "{} has no {ADAPTER_FILE}; save the adapter with PEFT's `safe_serialization=True`",
            folder.display()
        );
        let tensors = Checkpoint::open_file(&weights)?;
        ensure!(
            tensors.unused().next().is_some(),
            "{}: the adapter has no tensors; save it again",
            folder.display()
        );
        Ok(Self { rank, scale, tensors })
    }

    /// The paths of the layers whose matrices have not been asked for yet.
    pub fn layers(&self) -> BTreeSet<String> {
        self.tensors.unused().filter_map(layer_of).map(String::from).collect()
    }

    /// The tensor `name`, which the model needs in the shape `wanted`.
    pub fn matrix(&mut self, name: &str, wanted: &[usize]) -> Result<Tensor> {
        let Some(stored) = self.tensors.shape(name) else {
            bail!("the adapter lacks the tensor `{name}`; save it again");
        };
        ensure!(
            stored == wanted,
            "the tensor `{name}` is {stored:?}, but this model and `r` imply {wanted:?}; check that {MODEL} \
             is the adapter's base"
        );
        let (ty, bytes) = self.tensors.get(name, wanted)?;
        Tensor::from_bytes(ty, bytes)
    }

    /// To be called once a model has asked for all the tensors that it has a place for.
    pub fn refuse_unused(&self) -> Result<()> {
        let unused: Vec<_> = self.tensors.unused().collect();
        ensure!(
            unused.is_empty(),
            "the adapter has tensors that are not LoRA matrices of this model's linear layers: {}; check \
             that {MODEL} is its base, or merge it with PEFT's `merge_and_unload`",
            name_list(unused)
        );
        Ok(())
    }
}

fn rank_and_scale(mut keys: Keys, tasks: Tasks) -> Result<(usize, f32)> {
    let way_out = message!("merge the adapter with PEFT's `merge_and_unload` and give the result as {MODEL}");
    for (key, supported) in [("peft_type", "LORA"), ("bias", "none")] {
        if let Some(other) = keys.take::<String>(key)?.filter(|value| value != supported) {
            bail!("`{key}` is {other:?}, but only {supported:?} is supported; {way_out}");
        }
    }
    if let Some(other) =
        keys.take::<String>("task_type")?.filter(|task| !tasks.types.contains(&task.as_str()))
    {
        bail!(
            "`task_type` is {other:?}, but this model takes {}; check that {MODEL} is the adapter's base",
            name_list(tasks.types)
        );
    }
    if tasks.saves_modules {
        keys.take::<Value>("modules_to_save")?;
    }
    // The other ways to start, such as PiSSA, change the base's weights as well.
    if let Some(Value::String(start)) = keys.take("init_lora_weights")? {
        ensure!(
            ["gaussian", "eva", "orthogonal"].contains(&start.as_str()),
            "`init_lora_weights` is {start:?}, which is not supported; {way_out}"
        );
    }
    let rank = keys.size("r", MAX_SIZE)?.unwrap_or(8);
    let alpha = keys.positive("lora_alpha")?.unwrap_or(8.0);
    let divisor = if keys.flag("use_rslora", false)? { (rank as f64).sqrt() } else { rank as f64 };
    // Each of PEFT's variants is off when its key is null, false or empty, so this refuses future ones too.
    let is_off = |value: &Value| match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    };
    if let Some((key, _)) =
        keys.0.iter().find(|(key, value)| !INERT.contains(&key.as_str()) && !is_off(value))
    {
        bail!("`{}` is not supported; {way_out}", key.escape_debug());
    }
    Ok((rank, (alpha / divisor) as f32))
}

/// Refuses an adapter's folder in the place of a model's.
pub fn refuse_as_model(folder: &Path) -> Result<()> {
    let Some(mut keys) = Keys::read_optional(&folder.join(ADAPTER_CONFIG_FILE))? else { return Ok(()) };
    let base = keys.take::<String>("base_model_name_or_path")?.filter(|base| !base.is_empty());
    bail!(
        "{} is an adapter, not a whole model; to run it, use {} {}",
        folder.display(),
        MODEL.to(base.as_deref().unwrap_or("BASE").escape_debug()),
        Setting::new("adapter").to(folder.display())
    )
}

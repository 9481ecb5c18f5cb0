//! LoRA adapters in PEFT's format.

use std::collections::BTreeSet;
use std::path::Path;

use anekit_formats::output::note_input;
use anekit_mil::{Context, Result, Setting, Tensor, bail, ensure, message};
use serde_json::Value;

use super::tables::{Replacements, Tables};
use crate::checkpoint::Checkpoint;
use crate::files;
use crate::json::{Keys, MAX_SIZE, name_list};
use crate::layers::lora::{LowRank, WIDEN, layer_of};
use crate::layers::{ParameterInput, Parameters, read};

pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub const ADAPTER_FILE: &str = "adapter_model.safetensors";
const MODEL: Setting = Setting::new("model");

/// Keys that only steer training, or that choose the layers, which the tensors' names tell as well.
#[rustfmt::skip]
const INERT: &[&str] = &[
    "auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "loftq_config", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules",
];

/// The values of an adapter's matrices, for the inputs that a graph has for them.
#[derive(Clone)]
pub struct Adapter {
    inputs: Vec<ParameterInput>,
    values: Vec<Tensor>,
    tables: Tables,
    /// These are constants of the graph, so every later adapter must have the same.
    replacements: Replacements,
}

impl Adapter {
    /// In the order of the inputs that follow `tokens` and `positions`.
    pub fn values(&self) -> &[Tensor] {
        &self.values
    }

    /// Takes the values of another adapter of the same shape. After an error, it keeps its own.
    pub fn replace(&mut self, folder: &Path) -> Result<()> {
        let mut saved = Saved::open(folder)?;
        let ours: BTreeSet<_> = self.inputs.iter().filter_map(|input| layer_of(&input.tensor)).collect();
        let rank = self.values.first().map_or(0, |narrow| narrow.shape()[0]);
        ensure!(
            saved.rank == rank && saved.layers().iter().eq(&ours),
            "{} has rank {} on {} layers, but the model was loaded for rank {rank} on {}; to change the rank \
             or the layers, load the model again with this adapter",
            folder.display(),
            saved.rank,
            saved.layers().len(),
            ours.len()
        );
        saved.replacements = self.tables.replacements(&mut saved.tensors).at(|| folder.display())?;
        ensure!(
            saved.replacements == self.replacements,
            "{} has another embedding or output head than the model was loaded with; load the model again with \
             this adapter",
            folder.display()
        );
        *self = saved.fill(self.inputs.clone(), self.tables.clone()).at(|| folder.display())?;
        Ok(())
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Adapter").field("matrices", &self.values.len()).finish_non_exhaustive()
    }
}

/// An adapter's folder, before it is fitted to a model.
pub struct Saved {
    rank: usize,
    scale: f32,
    tensors: Checkpoint,
    replacements: Replacements,
}

impl Saved {
    pub fn open(folder: &Path) -> Result<Self> {
        note_input(folder);
        let config = folder.join(ADAPTER_CONFIG_FILE);
        let weights = folder.join(ADAPTER_FILE);
        ensure!(
            files::is_listed(&config),
            "{} is not an adapter, as it has no {ADAPTER_CONFIG_FILE}; name a folder written by `anekit train \
             --lora` or by PEFT",
            folder.display()
        );
        let (rank, scale) = rank_and_scale(Keys::read(&config)?).at(|| config.display())?;
        ensure!(
            files::is_listed(&weights),
            "{} has no {ADAPTER_FILE}; save the adapter with PEFT's `safe_serialization=True`",
            folder.display()
        );
        Ok(Self { rank, scale, tensors: Checkpoint::open_file(&weights)?, replacements: Vec::new() })
    }

    fn layers(&self) -> BTreeSet<String> {
        self.tensors.unused().filter_map(layer_of).map(String::from).collect()
    }

    /// Has a graph that is built from `parameters` take this adapter.
    pub fn apply(&mut self, parameters: &mut Parameters, tables: &Tables) -> Result<()> {
        parameters.low_rank = Some(LowRank::Saved { rank: self.rank, layers: self.layers() });
        self.replacements = tables.replacements(&mut self.tensors)?;
        tables.install(&self.replacements, parameters);
        Ok(())
    }

    pub fn fill(mut self, inputs: Vec<ParameterInput>, tables: Tables) -> Result<Adapter> {
        let values = inputs.iter().map(|input| self.value(input)).collect::<Result<Vec<_>>>()?;
        let unused: Vec<_> = self.tensors.unused().collect();
        ensure!(
            unused.is_empty(),
            "the adapter has tensors that are not LoRA matrices of this model's linear layers: {}; check \
             that {MODEL} is its base, or merge it with PEFT's `merge_and_unload`",
            name_list(unused)
        );
        ensure!(!values.is_empty(), "the adapter has no tensors; save it again");
        Ok(Adapter { inputs, values, tables, replacements: self.replacements })
    }

    fn value(&mut self, input: &ParameterInput) -> Result<Tensor> {
        let name = &input.tensor;
        let wanted = input.shape.stored(input.part);
        let Some(stored) = self.tensors.shape(name) else {
            bail!("the adapter lacks the tensor `{name}`; save it again");
        };
        ensure!(
            stored == wanted,
            "the tensor `{name}` is {stored:?}, but this model and `r` imply {wanted:?}; check that {MODEL} \
             is the adapter's base"
        );
        let scale = if name.ends_with(WIDEN) { self.scale } else { 1.0 };
        let matrix = read(&mut self.tensors, name, input.shape, input.part)?;
        let values: Vec<_> = matrix.to_f32().iter().map(|value| value * scale).collect();
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "the tensor `{name}` is not finite; use an adapter saved before its training diverged"
        );
        Ok(Tensor::new(input.ty().shape, values))
    }
}

fn rank_and_scale(mut keys: Keys) -> Result<(usize, f32)> {
    let way_out = message!("merge the adapter with PEFT's `merge_and_unload` and give the result as {MODEL}");
    for (key, supported) in [("peft_type", "LORA"), ("task_type", "CAUSAL_LM"), ("bias", "none")] {
        if let Some(other) = keys.take::<String>(key)?.filter(|value| value != supported) {
            bail!("`{key}` is {other:?}, but only {supported:?} is supported; {way_out}");
        }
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

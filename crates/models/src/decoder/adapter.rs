//! LoRA adapters in PEFT's format.

use std::collections::BTreeSet;
use std::path::Path;

use anekit_formats::output::note_input;
use anekit_mil::{Context, Result, Tensor, bail, ensure};
use serde_json::Value;

use super::parameters::{Parameters, read};
use super::slot::Slot;
use super::tables::{Replacements, Tables};
use crate::checkpoint::Checkpoint;
use crate::files;
use crate::json::{Keys, MAX_SIZE, name_list};

pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub const ADAPTER_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
/// The endings of the matrix that narrows a layer's input to the rank, and of the one that widens it.
pub const NARROW: &str = ".lora_A.weight";
pub const WIDEN: &str = ".lora_B.weight";

/// Keys that only steer training, or that choose the layers, which the tensors' names tell as well.
#[rustfmt::skip]
const INERT: &[&str] = &[
    "auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "loftq_config", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules",
];

/// Which linear layers gain a product of low rank.
pub enum LowRank {
    /// All those in the blocks. The graph scales the product.
    New { rank: usize, scale: f32 },
    /// Those with these paths. The scale is in the values, so that the graph does not depend on it.
    Saved { rank: usize, layers: BTreeSet<String> },
}

pub fn tensor_name(layer: &str, ending: &str) -> String {
    format!("{PREFIX}{layer}{ending}")
}

pub fn layer_of(tensor: &str) -> Option<&str> {
    let name = tensor.strip_prefix(PREFIX)?;
    name.strip_suffix(NARROW).or(name.strip_suffix(WIDEN))
}

/// The values of an adapter's matrices, for the inputs that a graph has for them.
#[derive(Clone)]
pub struct Adapter {
    slots: Vec<Slot>,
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
        let ours: BTreeSet<_> = self.slots.iter().filter_map(|slot| layer_of(&slot.tensor)).collect();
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
        *self = saved.fill(self.slots.clone(), self.tables.clone()).at(|| folder.display())?;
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
        let (config, weights) = (folder.join(ADAPTER_CONFIG_FILE), folder.join(ADAPTER_FILE));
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

    pub fn fill(mut self, slots: Vec<Slot>, tables: Tables) -> Result<Adapter> {
        let values = slots.iter().map(|slot| self.value(slot)).collect::<Result<Vec<_>>>()?;
        let unused: Vec<_> = self.tensors.unused().collect();
        ensure!(
            unused.is_empty(),
            "the adapter has tensors that are not LoRA matrices of this model's linear layers: {}; check \
             that --model is its base, or merge it with PEFT's `merge_and_unload`",
            name_list(unused)
        );
        ensure!(!values.is_empty(), "the adapter has no tensors; save it again");
        Ok(Adapter { slots, values, tables, replacements: self.replacements })
    }

    fn value(&mut self, slot: &Slot) -> Result<Tensor> {
        let (name, shape) = (&slot.tensor, slot.ty().shape);
        let wanted = slot.form.stored_shape(slot.part);
        let Some(stored) = self.tensors.shape(name) else {
            bail!("the adapter lacks the tensor `{name}`; save it again");
        };
        ensure!(
            stored == wanted,
            "the tensor `{name}` is {stored:?}, but this model and `r` imply {wanted:?}; check that --model \
             is the adapter's base"
        );
        let scale = if name.ends_with(WIDEN) { self.scale } else { 1.0 };
        let matrix = read(&mut self.tensors, name, slot.form, slot.part)?;
        let values: Vec<_> = matrix.to_f32().iter().map(|value| value * scale).collect();
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "the tensor `{name}` is not finite; use an adapter saved before its training diverged"
        );
        Ok(Tensor::new(shape, values))
    }
}

fn rank_and_scale(mut keys: Keys) -> Result<(usize, f32)> {
    const WAY_OUT: &str = "merge the adapter with PEFT's `merge_and_unload` and give the result as --model";
    for (key, supported) in [("peft_type", "LORA"), ("task_type", "CAUSAL_LM"), ("bias", "none")] {
        if let Some(other) = keys.take::<String>(key)?.filter(|value| value != supported) {
            bail!("`{key}` is {other:?}, but only {supported:?} is supported; {WAY_OUT}");
        }
    }
    // The other ways to start, such as PiSSA, change the base's weights as well.
    if let Some(Value::String(start)) = keys.take("init_lora_weights")? {
        ensure!(
            ["gaussian", "eva", "orthogonal"].contains(&start.as_str()),
            "`init_lora_weights` is {start:?}, which is not supported; {WAY_OUT}"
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
        bail!("`{}` is not supported; {WAY_OUT}", key.escape_debug());
    }
    Ok((rank, (alpha / divisor) as f32))
}

/// Refuses an adapter's folder in the place of a model's.
pub fn refuse_as_model(folder: &Path) -> Result<()> {
    let Some(mut keys) = Keys::read_optional(&folder.join(ADAPTER_CONFIG_FILE))? else { return Ok(()) };
    let base = keys.take::<String>("base_model_name_or_path")?.filter(|base| !base.is_empty());
    bail!(
        "{0} is an adapter, not a whole model; to run it, use --model {1} --adapter {0}",
        folder.display(),
        base.as_deref().unwrap_or("BASE").escape_debug()
    )
}

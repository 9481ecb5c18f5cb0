//! A decoder whose loss is a function of its parameters, or of an adapter's.

use std::path::{Path, PathBuf};

use anekit_mil::{Context, DType, Function, Result, Tensor, bail, ensure};
use serde_json::{Value, json};

use super::adapter::{ADAPTER_CONFIG_FILE, ADAPTER_FILE, LowRank, NARROW};
use super::attention::Batch;
use super::config::{CONFIG_FILE, Config};
use super::parameters::{Form, Parameters};
use super::slot::Slot;
use super::{config_path, export, forward, random};
use crate::checkpoint::{Checkpoint, SINGLE_FILE};
use crate::json::Keys;

/// The most attention scores in one layer, so that an absurd batch is refused before its mask is made.
const MAX_SCORES: usize = i32::MAX as usize;

/// A new adapter, on every linear layer inside the blocks. Its product is scaled by `alpha / rank`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f32,
}

/// A parameter's name in a checkpoint or an adapter, the name of its input, and its first value.
///
/// Matrices are `[outputs, inputs]`. A fused layer is three parameters, whose names end in `.0` to `.2`.
pub type Initial = (String, String, Tensor);

enum Start {
    Random { deviation: f32 },
    Pretrained { folder: PathBuf, lora: Option<Lora> },
}

pub struct Trainable {
    pub vocabulary: usize,
    /// The longest sequence that the model allows.
    pub max_context: usize,
    /// What the user should be told, though it did not stop the loading.
    pub notes: Vec<String>,
    /// The content of `config.json`, which [`Self::export`] writes out.
    pub config: Value,
    shape: Config,
    parameters: Parameters,
    slots: Vec<Slot>,
    start: Start,
    seed: u64,
}

impl Trainable {
    /// Starts from a Hugging Face folder. With `lora` its weights are frozen; without, all are trained.
    pub fn pretrained(folder: &Path, lora: Option<Lora>, seed: u64) -> Result<Self> {
        let path = config_path(folder)?;
        let (config, mut notes) = (Keys::read(&path)?.0, Vec::new());
        let shape = Config::from_keys(Keys(config.clone()), &mut notes).at(|| path.display())?;
        let mut parameters =
            Parameters::new(Checkpoint::open(folder)?, &shape, &mut notes).at(|| folder.display())?;
        match lora {
            Some(Lora { rank, alpha }) => {
                let width = shape.hidden;
                ensure!(
                    (1..=width).contains(&rank),
                    "the LoRA rank must be from 1 to the model's width, {width}, not {rank}"
                );
                ensure!(alpha > 0.0 && alpha.is_finite(), "LoRA's alpha must be above 0, not {alpha}");
                parameters.low_rank = Some(LowRank::New { rank, scale: alpha / rank as f32 });
            }
            None => parameters.are_inputs = true,
        }
        let start = Start::Pretrained { folder: folder.into(), lora };
        Self::new(config.into(), shape, parameters, notes, start, seed).at(|| folder.display())
    }

    /// Starts from random weights, for the content of a `config.json`.
    pub fn random(config: Value, seed: u64) -> Result<Self> {
        let Value::Object(keys) = &config else { bail!("{CONFIG_FILE} must hold a JSON object") };
        let (mut keys, mut notes) = (Keys(keys.clone()), Vec::new());
        let deviation = keys.positive("initializer_range")?.unwrap_or(0.02) as f32;
        let shape = Config::from_keys(keys, &mut notes)?;
        let mut parameters = Parameters::new(Checkpoint::default(), &shape, &mut notes)?;
        parameters.are_inputs = true;
        Self::new(config, shape, parameters, notes, Start::Random { deviation }, seed)
    }

    /// The config of `tiny` or `stories110m`.
    pub fn preset(name: &str) -> Option<Value> {
        let (vocabulary, width, hidden, layers, heads, positions) = match name {
            "tiny" => (260, 128, 384, 2, 4, 512),
            "stories110m" => (32000, 768, 2048, 12, 12, 1024),
            _ => return None,
        };
        // The special tokens are null, not absent, or transformers would assume Llama's.
        Some(json!({
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": vocabulary,
            "hidden_size": width,
            "intermediate_size": hidden,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "max_position_embeddings": positions,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "initializer_range": 0.02,
            "tie_word_embeddings": true,
            "bos_token_id": null,
            "eos_token_id": null,
        }))
    }

    fn new(
        mut config: Value,
        shape: Config,
        mut parameters: Parameters,
        mut notes: Vec<String>,
        start: Start,
        seed: u64,
    ) -> Result<Self> {
        for key in ["attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"] {
            if let Some(rate) = config[key].as_f64().filter(|&rate| rate > 0.0) {
                notes.push(format!("`{key}` is {rate}, but training applies no dropout"));
            }
        }
        if shape.tied_head && !parameters.is_tied() {
            config["tie_word_embeddings"] = false.into();
        }
        let (_, slots) = forward::objective(&shape, &mut parameters, Batch { batch: 1, sequence: 1 })?;
        let (vocabulary, max_context) = (shape.vocabulary, shape.max_context);
        Ok(Self { vocabulary, max_context, notes, config, shape, parameters, slots, start, seed })
    }

    /// How many numbers are trained.
    pub fn parameter_count(&self) -> usize {
        self.slots.iter().map(|slot| slot.ty().count()).fold(0, usize::saturating_add)
    }

    /// The inputs of the [`loss`](Self::loss) that are parameters.
    pub fn parameter_inputs(&self) -> Vec<String> {
        self.slots.iter().map(Slot::input_name).collect()
    }

    /// The [`loss`](Self::loss), and the first values of its parameters.
    pub fn objective(&mut self, batch: usize, sequence: usize) -> Result<(Function, Vec<Initial>)> {
        let function = self.loss(batch, sequence)?;
        let slots = self.slots.clone();
        let entry = |slot: &Slot| Ok((slot.name(), slot.input_name(), self.initial(slot)?));
        let list = slots.iter().map(entry).collect();
        Ok((function, self.naming_folder(list)?))
    }

    /// The mean cross entropy `loss`, from `tokens`, `targets` and then the parameters. No weights are made.
    ///
    /// Both are `[1, batch * sequence]`. A negative target is left out of the mean.
    pub fn loss(&mut self, batch: usize, sequence: usize) -> Result<Function> {
        ensure!(batch > 0, "--batch must be at least 1");
        ensure!(
            (1..=self.max_context).contains(&sequence),
            "--seq must be from 1 to {}, this model's limit, not {sequence}",
            self.max_context
        );
        let scores = [self.shape.heads, sequence, sequence].into_iter().try_fold(batch, usize::checked_mul);
        ensure!(
            scores.is_some_and(|scores| scores <= MAX_SCORES),
            "attention over {batch} sequences of {sequence} tokens is too large; lower --batch or --seq"
        );
        let (function, _) = forward::objective(&self.shape, &mut self.parameters, Batch { batch, sequence })?;
        let checked = self.check_checkpoint();
        self.naming_folder(checked).map(|()| function)
    }

    /// Refuses a checkpoint that lacks a trained tensor, or that has one too many.
    fn check_checkpoint(&mut self) -> Result<()> {
        if let Start::Pretrained { lora: None, .. } = self.start {
            self.slots.iter().try_for_each(|slot| self.parameters.require(slot))?;
        }
        self.parameters.refuse_unused()
    }

    fn naming_folder<T>(&self, result: Result<T>) -> Result<T> {
        match &self.start {
            Start::Pretrained { folder, .. } => result.at(|| folder.display()),
            Start::Random { .. } => result,
        }
    }

    /// Made anew each time, so that no copy of the weights outlives the optimiser's.
    fn initial(&mut self, slot: &Slot) -> Result<Tensor> {
        let constant =
            |value: f32| Tensor::new(slot.ty().shape.clone(), vec![value; slot.ty().shape.iter().product()]);
        match (&self.start, slot.form) {
            (Start::Pretrained { lora: None, .. }, _) => Ok(self.parameters.read(slot)?.cast(DType::Fp32)),
            (Start::Pretrained { .. }, Form::Matrix { inputs, .. }) if slot.tensor.ends_with(NARROW) => {
                random::uniform(slot, self.seed, (inputs as f32).sqrt().recip())
            }
            (&Start::Random { deviation }, Form::Matrix { .. }) => random::normal(slot, self.seed, deviation),
            (Start::Random { .. }, _) if slot.tensor.ends_with(".weight") => Ok(constant(1.0)),
            _ => Ok(constant(0.0)),
        }
    }

    /// The names of the files that [`export`](Self::export) gives.
    pub fn export_names(&self) -> [&'static str; 2] {
        match self.start {
            Start::Pretrained { lora: Some(_), .. } => [ADAPTER_CONFIG_FILE, ADAPTER_FILE],
            _ => [CONFIG_FILE, SINGLE_FILE],
        }
    }

    /// The files of a Hugging Face folder, or of a PEFT adapter for `base_model`, without a tokenizer.
    pub fn export(
        &self,
        parameters: &[(String, Tensor)],
        base_model: &str,
    ) -> Result<Vec<(String, Vec<u8>)>> {
        let weights = export::weights(&self.slots, parameters)?;
        match self.start {
            Start::Pretrained { lora: Some(lora), .. } => {
                Ok(export::adapter(weights, &self.slots, lora, self.shape.names.transposed, base_model))
            }
            _ => export::model(weights, &self.config),
        }
    }
}

//! A decoder whose loss is a function of its parameters, or of an adapter's.

use std::path::{Path, PathBuf};

use anekit_mil::{Context, DType, Function, Result, Setting, Tensor, bail, ensure};
use serde_json::{Value, json};

use super::config::Config;
use super::{DEFAULT_CONTEXT, Decoder, config_path, export, forward, random, targets};
use crate::checkpoint::{CONFIG_FILE, Checkpoint, SINGLE_FILE};
use crate::json::Keys;
use crate::layers::lora::{Lora, LoraConfig, NARROW};
use crate::layers::{Norm, ParameterInput, Parameters, Shape};
use crate::peft::{ADAPTER_CONFIG_FILE, ADAPTER_FILE};

/// The most attention scores in one layer, so that an absurd batch is refused before its mask is made.
const MAX_SCORES: usize = i32::MAX as usize;
const BATCH: Setting = Setting::new("batch");
const LORA: Setting = Setting::new("lora");
const SEQUENCE: Setting = Setting::new("sequence");

/// A parameter's name in a checkpoint or an adapter, the name of its input, and its first value.
///
/// Matrices are `[outputs, inputs]`. A fused layer of equal parts is a parameter for each, ending in `.0` and so on.
pub type Initial = (String, String, Tensor);

enum Start {
    Random { deviation: f32 },
    Pretrained { folder: PathBuf, lora: Option<LoraConfig> },
}

pub struct Trainable {
    pub vocabulary: usize,
    /// The longest sequence that the model allows.
    pub max_context: usize,
    /// What the user should be told, though it did not stop the loading.
    pub notes: Vec<String>,
    /// The content of `config.json`, which [`Self::export`] writes out.
    pub config: Value,
    /// Whether a sequence holds several texts. The [`loss`](Self::loss) then takes their `positions` after `targets`.
    pub is_packed: bool,
    shape: Config,
    parameters: Parameters,
    inputs: Vec<ParameterInput>,
    start: Start,
    seed: u64,
}

impl Trainable {
    /// Starts from a Hugging Face folder. With `lora` its weights are frozen; without, all are trained.
    pub fn pretrained(folder: &Path, lora: Option<Lora>, seed: u64) -> Result<Self> {
        Self::pretrained_with(folder, lora.map(LoraConfig::from), seed)
    }

    pub fn pretrained_with(folder: &Path, lora: Option<LoraConfig>, seed: u64) -> Result<Self> {
        let path = config_path(folder)?;
        let config = Keys::read(&path)?.0;
        let mut notes = Vec::new();
        let shape = Config::from_keys(Keys(config.clone()), &mut notes).at(|| path.display())?;
        let mut parameters =
            shape.parameters(Checkpoint::open(folder)?, &mut notes).at(|| folder.display())?;
        match &lora {
            Some(lora) => targets::apply(lora, &shape, &mut parameters)?,
            None => parameters.are_inputs = true,
        }
        let start = Start::Pretrained { folder: folder.into(), lora };
        Self::new(config.into(), shape, parameters, notes, start, seed).at(|| folder.display())
    }

    /// Starts from random weights, for the content of a `config.json`.
    pub fn random(config: Value, seed: u64) -> Result<Self> {
        let Value::Object(keys) = &config else { bail!("{CONFIG_FILE} must hold a JSON object") };
        let mut keys = Keys(keys.clone());
        let mut notes = Vec::new();
        let deviation = keys.positive("initializer_range")?.unwrap_or(0.02) as f32;
        let shape = Config::from_keys(keys, &mut notes)?;
        let mut parameters = shape.parameters(Checkpoint::default(), &mut notes)?;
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
        let (_, inputs) = forward::objective(&shape, &mut parameters, 1, 1, false)?;
        ensure!(
            !shape.names.is_wrapped() || matches!(start, Start::Pretrained { lora: Some(_), .. }),
            "this model also reads images or sound, and training all its weights would save it without those \
             parts; use {LORA}, or its text model alone"
        );
        Ok(Self {
            vocabulary: shape.vocabulary,
            max_context: shape.max_context,
            notes,
            config,
            is_packed: false,
            shape,
            parameters,
            inputs,
            start,
            seed,
        })
    }

    /// How many numbers are trained.
    pub fn parameter_count(&self) -> usize {
        self.inputs.iter().map(|input| input.ty().count()).fold(0, usize::saturating_add)
    }

    /// The inputs of the [`loss`](Self::loss) that are parameters.
    pub fn parameter_inputs(&self) -> Vec<String> {
        self.inputs.iter().map(ParameterInput::input_name).collect()
    }

    /// The [`loss`](Self::loss), and the first values of its parameters.
    pub fn objective(&mut self, batch: usize, sequence: usize) -> Result<(Function, Vec<Initial>)> {
        Ok((self.loss(batch, sequence)?, self.initial_values()?))
    }

    pub fn initial_values(&mut self) -> Result<Vec<Initial>> {
        let inputs = self.inputs.clone();
        let entry = |input: &ParameterInput| Ok((input.name(), input.input_name(), self.initial(input)?));
        let list = inputs.iter().map(entry).collect();
        self.naming_folder(list)
    }

    /// The model as it generates, with the same frozen tensors as the [`loss`](Self::loss) and the same parameter inputs.
    pub fn decoder(&mut self) -> Result<Decoder> {
        let context = DEFAULT_CONTEXT.min(self.max_context);
        Decoder::of(&self.shape, &mut self.parameters, context).map(|(decoder, _)| decoder)
    }

    /// The mean cross entropy `loss`, from `tokens`, `targets` and then the parameters. No weights are made.
    ///
    /// Both are `[1, batch * sequence]`. A negative target is left out of the mean.
    pub fn loss(&mut self, batch: usize, sequence: usize) -> Result<Function> {
        ensure!(batch > 0, "{BATCH} must be at least 1");
        ensure!(
            (1..=self.max_context).contains(&sequence),
            "{SEQUENCE} must be from 1 to {}, this model's limit, not {sequence}",
            self.max_context
        );
        let scores = [self.shape.heads, sequence, sequence].into_iter().try_fold(batch, usize::checked_mul);
        ensure!(
            scores.is_some_and(|scores| scores <= MAX_SCORES),
            "attention over {batch} sequences of {sequence} tokens is too large; lower {BATCH} or {SEQUENCE}"
        );
        let (function, _) =
            forward::objective(&self.shape, &mut self.parameters, batch, sequence, self.is_packed)?;
        let checked = self.check_checkpoint();
        self.naming_folder(checked).map(|()| function)
    }

    /// Refuses a checkpoint that lacks a trained tensor, or that has one too many.
    fn check_checkpoint(&mut self) -> Result<()> {
        if let Start::Pretrained { lora: None, .. } = self.start {
            self.inputs.iter().try_for_each(|input| self.parameters.require(input))?;
        }
        self.shape.refuse_unused(&self.parameters)
    }

    fn naming_folder<T>(&self, result: Result<T>) -> Result<T> {
        match &self.start {
            Start::Pretrained { folder, .. } => result.at(|| folder.display()),
            Start::Random { .. } => result,
        }
    }

    /// Made anew each time, so that no copy of the weights outlives the optimiser's.
    fn initial(&mut self, input: &ParameterInput) -> Result<Tensor> {
        let constant = |value: f32| {
            Tensor::new(input.ty().shape.clone(), vec![value; input.ty().shape.iter().product()])
        };
        match (&self.start, input.shape) {
            (Start::Pretrained { lora: None, .. }, _) => Ok(self.parameters.read(input)?.cast(DType::Fp32)),
            (Start::Pretrained { .. }, Shape::Matrix { inputs, .. }) if input.tensor.ends_with(NARROW) => {
                random::uniform(input, self.seed, (inputs as f32).sqrt().recip())
            }
            (&Start::Random { deviation }, Shape::Matrix { .. }) => {
                random::normal(input, self.seed, deviation)
            }
            (Start::Random { .. }, _) if input.tensor.ends_with(".bias") => Ok(constant(0.0)),
            (Start::Random { .. }, _) if !matches!(self.shape.norm, Norm::RmsFromOne { .. }) => {
                Ok(constant(1.0))
            }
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
        let weights = export::weights(&self.inputs, parameters)?;
        match &self.start {
            Start::Pretrained { lora: Some(lora), .. } => {
                Ok(export::adapter(weights, &self.inputs, lora, self.shape.names.transposed, base_model))
            }
            _ => export::model(weights, &self.config),
        }
    }
}

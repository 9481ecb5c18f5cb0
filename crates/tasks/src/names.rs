//! The settings that messages name, each by its method or argument in Rust.

use anekit_mil::Setting;
pub use anekit_runtime::names::*;

pub const ADAPTER: Setting = Setting::new("adapter");
pub const DRAFT: Setting = Setting::new("draft");
pub const FUNCTION: Setting = Setting::new("function");
pub const MODEL: Setting = Setting::new("model");
pub const PARSE_SPECIAL_TOKENS: Setting = Setting::new("parse_special_tokens");
pub const RUNTIME_IN_MEMORY: Setting = Setting::with("runtime", "in-memory");
pub const SHAPE: Setting = Setting::new("shape");

// Of generation.
pub const LOGIT_BIAS: Setting = Setting::new("logit_bias");
pub const MIN_P: Setting = Setting::new("min_p");
pub const REPETITION_PENALTY: Setting = Setting::new("repetition_penalty");
pub const TEMPERATURE: Setting = Setting::new("temperature");
pub const TOP_P: Setting = Setting::new("top_p");

// Of transcription.
pub const PROMPT: Setting = Setting::new("prompt");
pub const TRANSLATE: Setting = Setting::new("translate");

// Of a training run.
pub const ACCUMULATE: Setting = Setting::new("accumulate");
pub const BATCH: Setting = Setting::new("batch");
pub const CLIP: Setting = Setting::new("clip");
pub const DATA: Setting = Setting::new("data");
pub const EPOCHS: Setting = Setting::new("epochs");
pub const LEARNING_RATE: Setting = Setting::new("learning_rate");
pub const LORA: Setting = Setting::new("lora");
pub const LORA_ALPHA: Setting = Setting::new("lora_alpha");
pub const LORA_LAYERS: Setting = Setting::new("lora_layers");
pub const LORA_MODULES: Setting = Setting::new("lora_modules");
pub const LOSS: Setting = Setting::new("loss");
pub const OUT: Setting = Setting::new("out");
pub const OVERWRITE: Setting = Setting::new("overwrite");
pub const RESUME: Setting = Setting::new("resume");
pub const RSLORA: Setting = Setting::new("rslora");
pub const SAVE_EVERY: Setting = Setting::new("save_every");
pub const SEED: Setting = Setting::new("seed");
pub const SEQUENCE: Setting = Setting::new("sequence");
pub const STEPS: Setting = Setting::new("steps");
pub const TOKENIZER: Setting = Setting::new("tokenizer");
pub const VALIDATION: Setting = Setting::new("validation");
pub const VALIDATION_BATCHES: Setting = Setting::new("validation_batches");
pub const VALIDATION_DATA: Setting = Setting::new("validation_data");
pub const WARMUP: Setting = Setting::new("warmup");
pub const WEIGHT_DECAY: Setting = Setting::new("weight_decay");

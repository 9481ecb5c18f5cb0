//! The `models` suite: whole models, as a user calls them, with the host's work and its copies.

use std::path::Path;

use anekit_compiler::passes;
use anekit_cpu::States;
use anekit_mil::{self as mil, Error, Function};
use anekit_models::{Trainable, byte_tokenizer_files};
use anekit_runtime::Wrapper;
use anekit_tasks::internal::{ReadOptions, SCORE, Source, program_of, trainer_of};
use anekit_tasks::{
    Draft, GenerateOptions, LanguageModel, Model, Prompt, TrainOptions, TrainingRun, Weights,
};
use serde_json::Value;

use super::networks::{self, Network};
use super::timing::{self, Spread};
use super::workload::compare;
use super::{Device, Run};
use crate::names::CONTEXT;
use crate::{EstimateOptions, Options, Result, Tensor, estimate_graph};

const DEFAULT_CONTEXT: usize = 512;
const CHECKED_TEXT: &str = "The quick brown fox jumps over the lazy dog.";

impl Run {
    pub(super) fn models(&mut self) {
        let is_small = self.settings.quick;
        let name =
            |what: &str, model: &str| format!("{what}, {}", if is_small { "a tiny model" } else { model });
        let (prefill, decode) = match self.generation() {
            Ok([prefill, decode]) => (Ok(prefill), Ok(decode)),
            Err(error) => (Err(error.clone()), Err(error)),
        };
        self.add(&name("a token of a prompt", "SmolLM2-135M"))
            .figure("ms", prefill)
            .per_second(1.0, "tokens/s");
        self.add(&name("a new token", "SmolLM2-135M")).figure("ms", decode).per_second(1.0, "tokens/s");
        let time = self.network(networks::encoder);
        self.add(&name("an embedding", "MiniLM-L6 on 128 tokens"))
            .figure("ms", time)
            .per_second(1.0, "texts/s");
        let time = self.network(networks::classifier);
        self.add(&name("an image's class", "ResNet-18")).figure("ms", time).per_second(1.0, "images/s");
        let time = self.speech();
        self.add(&name("a window of speech", "Whisper-base on 30 s and 100 tokens"))
            .figure("ms", time)
            .per_second(1.0, "windows/s");
        let time = self.training();
        let tokens = training_size(is_small).1 as f64;
        self.add(&name("a training step", "Stories110M on 256 tokens"))
            .figure("ms", time)
            .per_second(tokens, "tokens/s");
    }

    /// The simulator is too slow for whole models, so it checks the small ones.
    pub(super) fn runs_small(&self) -> bool {
        self.settings.quick || self.device() == Device::Sim
    }

    pub(super) fn tolerance(&self) -> f64 {
        match self.options.chosen_weights() {
            Weights::Stored | Weights::Fp16 if self.device() == Device::Cpu => 0.005,
            Weights::Stored | Weights::Fp16 => 0.05,
            // Compression itself changes the answer, and random weights have nothing to spare.
            _ => 0.7,
        }
    }

    /// The first output in fp32 from the CPU's kernels, with nothing fused or compressed.
    fn expected(&self, function: Function, inputs: &[mil::Tensor]) -> Result<Vec<f32>> {
        let executable = self.cpu.prepare_unfused(function)?;
        Ok(executable.run(inputs, &mut States::default())?[0].to_f32().into_owned())
    }

    fn network(&self, make: fn(bool) -> mil::Result<Network>) -> Result<Spread> {
        let options = self.options.without_context();
        let Network { graph, input } = make(self.runs_small())?;
        let function = passes::fix_shapes(&program_of(&graph).functions[0], &[])?;
        let expected = self.expected(function, std::slice::from_ref(&input))?;
        let mut model = Model::from_graph(&graph, &options)?;
        let inputs = [("x", Tensor::wrap(input))];
        compare(&model.run(&inputs)?["y"].to_f32(), &expected, self.tolerance())?;
        if self.device() == Device::Sim {
            let counted = EstimateOptions::new().host_copy(true);
            return Ok(Spread::estimated(&estimate_graph(
                &make(self.settings.quick)?.graph,
                &options,
                &counted,
            )?));
        }
        timing::time(2 * self.budget(), || model.run(&inputs).map(drop))
    }

    /// Milliseconds for each token of a prompt, and for each new token.
    fn generation(&self) -> Result<[Spread; 2]> {
        let mut options =
            self.options.clone().context(self.options.chosen_context().unwrap_or(DEFAULT_CONTEXT));
        // The folder has fp32 weights, where the real model has 16 bits.
        if options.chosen_weights() == Weights::Stored {
            options = options.weights(Weights::Fp16);
        }
        let folder = language_folder(self.runs_small())?;
        let mut model = LanguageModel::load(folder.path(), &options.clone().draft(Draft::Off))?;
        self.check_scores(&mut model, folder.path())?;
        if self.device() == Device::Sim {
            let folder = language_folder(self.settings.quick)?;
            let decode = crate::estimate(folder.path(), &options, &EstimateOptions::new())?;
            let calls = [decode.prefill.as_deref().unwrap_or(&decode), &decode];
            return Ok(
                calls.map(|call| Spread::estimated(call).scaled(1.0 / call.tokens.unwrap_or(1) as f64))
            );
        }
        let (length, new_tokens) = if self.settings.quick { (16, 4) } else { (256, 32) };
        let settings = GenerateOptions::new().temperature(0.0).ignore_eos(true).max_tokens(new_tokens);
        let mut letters = ('a'..='z').cycle();
        let mut decodes = Vec::new();
        let prefill = timing::sample(4 * self.budget(), || {
            // A prompt that began as the last one did would be found in the cache.
            let text: String =
                letters.next().into_iter().cycle().take(length.min(model.context() / 2)).collect();
            let generation = model.generate(&Prompt::raw(text), &settings)?;
            let rates = generation.prefill_tokens_per_s.zip(generation.decode_tokens_per_s);
            let (prefill, decode) =
                rates.ok_or_else(|| Error::system(mil::message!("too few tokens fit; raise {CONTEXT}")))?;
            decodes.push(1e3 / decode);
            Ok(1e3 / prefill)
        })?;
        Ok([prefill, Spread::of(decodes.split_off(decodes.len() - prefill.samples))])
    }

    fn check_scores(&self, model: &mut LanguageModel, folder: &Path) -> Result<()> {
        let score = model.score(CHECKED_TEXT, Some(model.context()))?;
        let count = score.logprobs.len();
        let source =
            Source::open(folder, anekit_models::Wanted::LanguageModel, &Options::new().context(count))?;
        let Source::Language(source) = source else { unreachable!("the folder holds a language model") };
        let function = source.function(SCORE, count)?;
        let tokens = score.tokens[..count].iter().map(|&token| token as i32).collect();
        let inputs =
            [tokens, Vec::from_iter(0..count as i32)].map(|numbers| mil::Tensor::new([1, count], numbers));
        let logits = self.expected(function, &inputs)?;
        let vocabulary = logits.len() / count;
        let logprob = |(row, &token): (&[f32], &u32)| {
            row[token as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln()
        };
        // Random weights do little better than guessing, so it is the difference from a guess that tells.
        let over_guess = |logprob: f32| logprob + (vocabulary as f32).ln();
        let expected: Vec<_> =
            logits.chunks(vocabulary).zip(&score.tokens[1..]).map(logprob).map(over_guess).collect();
        Ok(compare(&Vec::from_iter(score.logprobs.into_iter().map(over_guess)), &expected, self.tolerance())?)
    }

    fn training(&self) -> Result<Spread> {
        let options = self.options.without_context().weights(Weights::Stored);
        let (name, length) = training_size(self.runs_small());
        let (function, parameters) = Trainable::random(preset(name), 0)?.objective(1, length)?;
        let [tokens, targets] = [0, 1].map(|shift| {
            mil::Tensor::new([1, length], (0..length as i32).map(|place| (place + shift) * 7 % 251).collect())
        });
        let inputs = [tokens.clone(), targets.clone()]
            .into_iter()
            .chain(parameters.iter().map(|(.., value)| value.clone()));
        let expected = self.expected(passes::fix_shapes(&function, &[])?, &Vec::from_iter(inputs))?;
        let settings = TrainOptions::new().learning_rate(1e-4);
        let mut trainer = trainer_of(function, parameters, &options, &settings)?;
        let batch = [("tokens", Tensor::wrap(tokens)), ("targets", Tensor::wrap(targets))];
        let first = trainer.loss(&batch)?;
        compare(&[first], &expected, 0.002)?;
        let time = timing::time(4 * self.budget(), || trainer.step(&batch).map(drop))?;
        let last = trainer.loss(&batch)?;
        if last >= first || last.is_nan() {
            return Err(Error::system(format!(
                "the gradients are wrong: the loss went from {first} to {last}"
            ))
            .into());
        }
        if self.device() == Device::Sim {
            let (name, length) = training_size(self.settings.quick);
            let run = TrainingRun::new(name).batch(1).sequence(length);
            return Ok(Spread::estimated(&crate::estimate_training(
                &run,
                &options,
                &EstimateOptions::new(),
            )?));
        }
        Ok(time)
    }
}

fn training_size(is_small: bool) -> (&'static str, usize) {
    if is_small { ("tiny", 32) } else { ("stories110m", 256) }
}

fn preset(name: &str) -> Value {
    Trainable::preset(name).expect("both presets are built in")
}

/// A Hugging Face folder with random weights and a token for each byte.
fn language_folder(is_small: bool) -> Result<tempfile::TempDir> {
    let config = if is_small { preset("tiny") } else { networks::smollm2(preset("tiny")) };
    let mut model = Trainable::random(config, 0)?;
    let parameters: Vec<_> =
        model.objective(1, 1)?.1.into_iter().map(|(name, _, value)| (name, value)).collect();
    folder_of(model.export(&parameters, "")?.into_iter().chain(byte_tokenizer_files()))
}

pub(super) fn folder_of(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<tempfile::TempDir> {
    let folder =
        tempfile::tempdir().map_err(|error| Error::file("write in", &std::env::temp_dir(), error))?;
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::write(&path, content).map_err(|error| Error::file("write", &path, error))?;
    }
    Ok(folder)
}

//! The speech row of the `models` suite: the features, the encoder, and as many tokens as half a minute of talk has.

use std::path::Path;

use anekit_compiler::passes;
use anekit_cpu::States;
use anekit_mil::Tensor;
use anekit_models::Wanted;
use anekit_models::speech::random_files;
use anekit_tasks::Transcriber;
use anekit_tasks::internal::{ReadOptions, Source, babble, hear_and_read};
use serde_json::json;
use tempfile::TempDir;

use super::models::folder_of;
use super::timing::{self, Spread};
use super::workload::compare;
use super::{Device, Run};
use crate::{EstimateOptions, Options, Result};

const TOKENS: usize = 100;
/// So many are enough to show that the decoder is right.
const FEW_TOKENS: usize = 4;

impl Run {
    pub(super) fn speech(&self) -> Result<Spread> {
        let options = self.options.without_context();
        let count = if self.settings.quick { FEW_TOKENS } else { TOKENS };
        let tokens: Vec<_> = (0..count as u32).collect();
        let sound = babble();
        let folder = speech_folder(self.runs_small())?;
        let mut model = Transcriber::load(folder.path(), &options)?;
        let logits = hear_and_read(&mut model, &sound, &tokens[..FEW_TOKENS])?;
        let expected = self.expected_logits(folder.path(), &sound, &tokens[..FEW_TOKENS])?;
        compare(&centred(&logits), &centred(&expected), self.tolerance())?;
        if self.device() == Device::Sim {
            let folder = speech_folder(self.settings.quick)?;
            let mut window = crate::estimate(folder.path(), &options, &EstimateOptions::new())?;
            let token = window.decode.take().expect("it is a speech model");
            window.ms += count as f64 * token.ms;
            window.ms_low += count as f64 * token.ms_low;
            window.ms_high += count as f64 * token.ms_high;
            return Ok(Spread::estimated(&window));
        }
        timing::time(4 * self.budget(), || Ok(hear_and_read(&mut model, &sound, &tokens).map(drop)?))
    }

    /// From the CPU's kernels, with nothing fused or compressed, and all the tokens at once.
    fn expected_logits(&self, folder: &Path, sound: &[f32], tokens: &[u32]) -> Result<Vec<f32>> {
        let Source::Speech(source) = Source::open(folder, Wanted::Speech, &Options::new())? else {
            unreachable!("the folder holds a speech model")
        };
        let [_, next, encode] = &source.program.functions[..] else { unreachable!("it has these three") };
        let states = &mut States::default();
        self.cpu
            .prepare_unfused(passes::fix_shapes(encode, &[])?)?
            .run(&[source.features().of(sound)], states)?;
        let shape = [1, tokens.len()];
        let next = passes::fix_shapes(next, &[("tokens", &shape), ("positions", &shape)])?;
        let ids = tokens.iter().map(|&token| token as i32).collect();
        let inputs = [ids, Vec::from_iter(0..tokens.len() as i32)].map(|numbers| Tensor::new(shape, numbers));
        Ok(self.cpu.prepare_unfused(next)?.run(&inputs, states)?[0].to_f32().into_owned())
    }
}

/// An engine may shift all the logits alike.
fn centred(logits: &[f32]) -> Vec<f32> {
    let mean = logits.iter().sum::<f32>() / logits.len() as f32;
    logits.iter().map(|logit| logit - mean).collect()
}

/// Whisper-base's sizes, or tiny ones.
fn speech_folder(is_small: bool) -> Result<TempDir> {
    let [width, layers, vocabulary, positions] =
        if is_small { [64, 2, 512, 100] } else { [512, 6, 51865, 1500] };
    folder_of(random_files(json!({
        "d_model": width,
        "vocab_size": vocabulary,
        "max_source_positions": positions,
        "encoder_layers": layers,
        "decoder_layers": layers,
        "encoder_attention_heads": width / 64,
        "decoder_attention_heads": width / 64,
        "encoder_ffn_dim": 4 * width,
        "decoder_ffn_dim": 4 * width,
    }))?)
}

//! Applies [`Options::weights`], and converts the weights that a device cannot read as they are.

use std::path::Path;

use anekit_compiler::compress::{Conversion, Loss, Samples, Settings, WeightFormat};
use anekit_mil::{Function, Result, derived};
use anekit_models::Decoder;
use anekit_runtime::TensorCache;

use super::fitting::{self, Reading};
use super::language::LanguageSource;
use super::speech::SpeechSource;
use crate::names::WEIGHTS;
use crate::{Options, Weights};

/// Fewer weights are converted in about the time that it takes to store them.
const WORTH_KEEPING: usize = 1 << 20;

/// Results can only be shared between conversions while their sources stay in memory.
enum HowOften {
    Once,
    ForEachShape,
}

fn settings(options: &Options) -> Settings {
    let format = match options.weights {
        Weights::Stored => None,
        Weights::Fp16 => Some(WeightFormat::Fp16),
        Weights::Int8 => Some(WeightFormat::Int8),
        Weights::Int4 => Some(WeightFormat::Int4),
    };
    let threads = options.settings.thread_count();
    Settings { format, is_for_engine: false, threads, spares_head: false, outline: false }
}

/// Compresses a graph whose shapes are fixed.
pub fn compress_weights(function: &mut Function, options: &Options) -> Result<()> {
    convert(std::slice::from_mut(function), &settings(options), None, HowOften::ForEachShape, options)
}

pub fn compress_language_model(model: &mut LanguageSource, options: &Options) -> Result<()> {
    let settings = Settings {
        outline: model.is_outline,
        is_for_engine: !options.reads_blocks,
        spares_head: true,
        ..settings(options)
    };
    let is_fitted = settings.format == Some(WeightFormat::Int4) && !settings.outline;
    let reading = if is_fitted { Reading::of(model, options)? } else { None };
    convert(&mut model.program.functions, &settings, reading, HowOften::Once, options)
}

/// Gives `function`, which shares its tensors with `decoder`, the very weights that the decoder is to run with.
pub fn compress_like_decoder(
    function: Function,
    mut decoder: Decoder,
    folder: &Path,
    options: &Options,
) -> Result<Function> {
    decoder.program.functions.push(function);
    let mut source = LanguageSource::of_decoder(decoder, folder.into(), options)?;
    Ok(source.program.functions.pop().expect("it was just added"))
}

pub fn compress_speech_model(model: &mut SpeechSource, options: &Options) -> Result<()> {
    let settings = Settings {
        outline: model.is_outline,
        is_for_engine: !options.reads_blocks,
        spares_head: true,
        ..settings(options)
    };
    convert(&mut model.program.functions, &settings, None, HowOften::Once, options)
}

fn convert(
    functions: &mut [Function],
    settings: &Settings,
    reading: Option<Reading>,
    how_often: HowOften,
    options: &Options,
) -> Result<()> {
    if settings.format.is_none() && !settings.is_for_engine {
        return Ok(());
    }
    let conversion = Conversion::new(functions, settings);
    if conversion.count() == 0 {
        return Ok(());
    }
    let progress = |done: usize, total: usize| {
        if !settings.outline {
            options.settings.report_conversion(done as u64, total as u64);
        }
    };
    let run = || match &reading {
        Some(reading) => conversion.run(functions, &reading.observed()?.samples, &progress),
        None if settings.outline => {
            conversion.run(functions, &fitting::blank_samples(&functions[0]), &progress)
        }
        None => conversion.run(functions, &Samples::new(), &progress),
    };
    // Rounding to fp16 is as quick as hashing.
    let is_slow = !settings.outline && settings.format != Some(WeightFormat::Fp16);
    let cache = if is_slow && conversion.count() >= WORTH_KEEPING {
        TensorCache::open(&options.settings)?
    } else {
        None
    };
    let fetch = || match cache {
        Some(cache) => {
            let form = if settings.format.is_some() { options.weights } else { Weights::Int8 };
            let description = format!("{} million, as {form}", conversion.count() / 1_000_000);
            let samples =
                reading.as_ref().map(|reading| reading.name(&cache)).transpose()?.unwrap_or_default();
            cache.get_or_make(
                "weights",
                &description,
                &[&cache.name_tensors(&conversion.sources()), &samples],
                run,
            )
        }
        None => run(),
    };
    let results = match how_often {
        HowOften::Once => fetch()?,
        HowOften::ForEachShape => {
            let sources = conversion.sources();
            derived::tensors(&options.weights.to_string(), &sources.iter().collect::<Vec<_>>(), fetch)?
        }
    };
    if settings.format.is_none() {
        conversion.loss(&results).inspect(|loss| note_loss(loss, settings.outline, options));
    }
    conversion.apply(functions, &results);
    Ok(())
}

fn note_loss(loss: &Loss, is_outline: bool, options: &Options) {
    let [before, after] = [loss.bytes_before, loss.bytes_after].map(|bytes| bytes as f64 / 1e6);
    let change = if is_outline {
        String::new()
    } else {
        format!(", and they change by {:.1}% (rms)", 100.0 * loss.error)
    };
    options.note(format_args!(
        "the Neural Engine has no scales by block, so it gets these weights as int8 with a scale for each row: \
         {before:.1} MB become {after:.1}{change}; {} is smaller, and loses more",
        WEIGHTS.to("int4")
    ));
}

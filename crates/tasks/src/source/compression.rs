//! Applies [`Options::weights`].

use std::collections::HashMap;

use anekit_compiler::compress::{Conversion, InputStatistics, Settings, WeightFormat, WeightKey};
use anekit_cpu::{Cpu, States, Threads};
use anekit_mil::{Function, OpKind, Program, Result, Tensor, ValueId};
use anekit_runtime::TensorCache;

use super::built_in;
use super::language::{LanguageSource, NEXT, text_inputs};
use crate::{Options, Weights};

/// Fewer weights are converted in about the time that it takes to store them.
const WORTH_KEEPING: usize = 1 << 20;

fn settings(options: &Options) -> Option<Settings> {
    let format = match options.weights {
        Weights::Stored => return None,
        Weights::Fp16 => WeightFormat::Fp16,
        Weights::Int8 => WeightFormat::Int8,
        Weights::Int4 => WeightFormat::Int4,
    };
    Some(Settings {
        format,
        threads: options.settings.thread_count(),
        spares_outputs: false,
        statistics: HashMap::new(),
        outline: false,
    })
}

/// Compresses a graph whose shapes are fixed.
pub fn compress_weights(function: &mut Function, options: &Options) -> Result<()> {
    match settings(options) {
        Some(settings) => convert(std::slice::from_mut(function), &settings, options),
        None => Ok(()),
    }
}

pub fn compress_language_model(model: &mut LanguageSource, options: &Options) -> Result<()> {
    let Some(mut settings) = settings(options) else { return Ok(()) };
    settings.outline = model.is_outline;
    if settings.format == WeightFormat::Int4 {
        settings.spares_outputs = true;
        settings.statistics = if settings.outline {
            let weights = linear_weights(&model.program.functions[0]);
            weights.map(|(_, weight)| (weight.identity(), InputStatistics::default())).collect()
        } else {
            sample_statistics(model, options)?
        };
    }
    convert(&mut model.program.functions, &settings, options)
}

/// The cache, if there is one and work on this many weights is worth a place in it.
fn cache_for(count: usize, options: &Options) -> Result<Option<TensorCache<'_>>> {
    if count < WORTH_KEEPING { Ok(None) } else { TensorCache::open(&options.settings) }
}

fn convert(functions: &mut [Function], settings: &Settings, options: &Options) -> Result<()> {
    let conversion = Conversion::new(functions, settings);
    let progress = |done: usize, total: usize| {
        if !settings.outline {
            options.settings.report_conversion(done as u64, total as u64);
        }
    };
    let run = || conversion.run(functions, &progress);
    // Rounding to fp16 is as quick as hashing.
    let is_slow = !settings.outline && settings.format != WeightFormat::Fp16;
    let cache = if is_slow { cache_for(conversion.count(), options)? } else { None };
    let results = match cache {
        Some(cache) => {
            let description = format!("{} million, as {}", conversion.count() / 1_000_000, options.weights);
            cache.get_or_make("weights", &description, &[&cache.name_tensors(&conversion.sources())], run)?
        }
        None => run()?,
    };
    conversion.apply(functions, &results);
    Ok(())
}

/// What the inputs of a model's weights look like as it reads the built-in text.
fn sample_statistics(
    model: &LanguageSource,
    options: &Options,
) -> Result<HashMap<WeightKey, InputStatistics>> {
    let tokens = match built_in::sample_tokens(&model.folder, model.vocabulary()?) {
        Ok(tokens) => tokens,
        Err(reason) => {
            options.note(format_args!("int4 weights are fitted without sample text, so less well: {reason}"));
            return Ok(HashMap::new());
        }
    };
    // The text is read in as many pieces as the context requires.
    let count = tokens.len().min(model.limits.context).max(1);
    let arguments = |piece| [&text_inputs(piece, 0), model.adapter_values()].concat();
    let calls: Vec<_> = tokens.chunks_exact(count).map(arguments).collect();
    let function = model.function(NEXT, count)?;
    let weights: Vec<_> = linear_weights(&function).map(|(_, weight)| weight).collect();
    let observe = || input_statistics(&function, &calls, options);
    let observed = match cache_for(weights.iter().map(|weight| weight.count()).sum(), options)? {
        Some(cache) => {
            let program = cache.name_program(Program::new(vec![function.clone()]));
            let description = format!("of the inputs of {} matrices", weights.len());
            let sources = [&program[..], &cache.name_tensors(&calls.concat())];
            cache.get_or_make("statistics", &description, &sources, observe)?
        }
        None => observe()?,
    };
    let entry = |(weight, observed): (&Tensor, &Tensor)| {
        Some((weight.identity(), InputStatistics::from_tensor(observed)?))
    };
    Ok(weights.into_iter().zip(&observed).filter_map(entry).collect())
}

/// The input and the constant weight of each `linear`.
fn linear_weights(function: &Function) -> impl Iterator<Item = (ValueId, &Tensor)> {
    let linears = function.computations().filter(|op| op.kind == OpKind::Linear);
    linears.filter_map(|op| Some((op.arg("x")?, function.constant(op.arg("weight")?)?)))
}

/// Runs a function on the arguments of each call. Gives what the input of each of its [`linear_weights`] was like.
fn input_statistics(function: &Function, calls: &[Vec<Tensor>], options: &Options) -> Result<Vec<Tensor>> {
    let cpu = Cpu::new(Threads::new(options.settings.thread_count()));
    let executable = cpu.prepare_unfused(function.clone())?;
    let mut readers = HashMap::<_, Vec<_>>::new();
    for (x, weight) in linear_weights(function) {
        readers.entry(x).or_default().push(weight.identity());
    }
    let mut statistics = HashMap::<_, InputStatistics>::new();
    for arguments in calls {
        executable.run_observed(arguments, &mut States::default(), &mut |step| {
            for (result, tensor) in step.results.iter().zip(step.tensors) {
                for weight in readers.get(result).into_iter().flatten() {
                    statistics.entry(weight.clone()).or_default().add(tensor);
                }
            }
        })?;
    }
    let observed = |weight: &Tensor| statistics.get(&weight.identity()).cloned().unwrap_or_default();
    Ok(linear_weights(function).map(|(_, weight)| observed(weight).to_tensor()).collect())
}

//! Applies [`Options::weights`].

use std::collections::HashMap;

use anekit_compiler::compress::{self, InputStatistics, Settings, WeightFormat, WeightKey};
use anekit_cpu::{Cpu, States, Threads};
use anekit_mil::{Function, OpKind, Result, Tensor, ValueId};

use super::built_in;
use super::language::{LanguageSource, NEXT, text_inputs};
use crate::{Options, Weights};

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
        Some(settings) => compress::weights(std::slice::from_mut(function), &settings),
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
    compress::weights(&mut model.program.functions, &settings)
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
    let calls =
        tokens.chunks_exact(count).map(|piece| [&text_inputs(piece, 0), model.adapter_values()].concat());
    input_statistics(model.function(NEXT, count)?, calls, options)
}

/// The input and the constant weight of each `linear`.
fn linear_weights(function: &Function) -> impl Iterator<Item = (ValueId, &Tensor)> {
    let linears = function.computations().filter(|op| op.kind == OpKind::Linear);
    linears.filter_map(|op| Some((op.arg("x")?, function.constant(op.arg("weight")?)?)))
}

/// Runs a function on the arguments of each call, and watches each weight's input.
fn input_statistics(
    function: Function,
    calls: impl Iterator<Item = Vec<Tensor>>,
    options: &Options,
) -> Result<HashMap<WeightKey, InputStatistics>> {
    let cpu = Cpu::new(Threads::new(options.settings.thread_count()));
    let executable = cpu.prepare_unfused(function)?;
    let function = executable.function();
    let mut readers = HashMap::<_, Vec<_>>::new();
    for (x, weight) in linear_weights(function) {
        readers.entry(x).or_default().push(weight.identity());
    }
    let mut statistics = HashMap::<_, InputStatistics>::new();
    for arguments in calls {
        executable.run_observed(&arguments, &mut States::default(), &mut |step| {
            for (result, tensor) in step.results.iter().zip(step.tensors) {
                for weight in readers.get(result).into_iter().flatten() {
                    statistics.entry(weight.clone()).or_default().add(tensor);
                }
            }
        })?;
    }
    Ok(statistics)
}

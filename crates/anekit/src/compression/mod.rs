//! Applies `--weights`.

use std::collections::HashMap;

use anekit_compiler::compress::{self, InputStatistics, Settings, WeightFormat, WeightKey};
use anekit_cpu::{Cpu, States, Threads};
use anekit_mil::{Function, Result, Tensor};
use anekit_models::{Adapter, Tokenizer};

use crate::source::{Language, NEXT, Source};
use crate::{Options, Weights};

/// A little of many kinds of text, which shows where in each layer a language model's signal is strong.
const SAMPLE: &str = include_str!("sample.txt");

fn settings(options: &Options) -> Option<Settings> {
    let format = match options.weights {
        Weights::Stored => return None,
        Weights::Fp16 => WeightFormat::Fp16,
        Weights::Int8 => WeightFormat::Int8,
        Weights::Int4 => WeightFormat::Int4,
    };
    Some(Settings {
        format,
        threads: options.thread_count(),
        spares_outputs: false,
        statistics: HashMap::new(),
    })
}

/// Compresses graphs whose shapes are fixed.
pub fn compress_weights(functions: &mut [Function], options: &Options) -> Result<()> {
    settings(options).map_or(Ok(()), |settings| compress::weights(functions, &settings))
}

pub fn compress_language_model(source: &mut Source, options: &Options) -> Result<()> {
    let Some((mut settings, language)) = settings(options).zip(source.language.as_ref()) else {
        return Ok(());
    };
    if settings.format == WeightFormat::Int4 {
        settings.spares_outputs = true;
        match Tokenizer::load(&language.folder).and_then(|tokenizer| tokenizer.encode(SAMPLE, true)) {
            Ok(tokens) => settings.statistics = input_statistics(source, language, tokens, settings.threads)?,
            Err(reason) => {
                options.note(format!("int4 weights are fitted without sample text, so less well: {reason}"))
            }
        }
    }
    compress::weights(&mut source.program.functions, &settings)
}

/// Runs the model on `tokens`, in as many pieces as its context requires, and watches each weight's input.
fn input_statistics(
    source: &Source,
    language: &Language,
    mut tokens: Vec<u32>,
    threads: usize,
) -> Result<HashMap<WeightKey, InputStatistics>> {
    let decode = source.language_function(NEXT, 1)?;
    let vocabulary = decode.ty(decode.body.outputs[0]).width();
    tokens.retain(|&token| (token as usize) < vocabulary);
    let count = tokens.len().min(language.context).max(1);
    let executable =
        Cpu::new(Threads::new(threads)).prepare_unfused(source.language_function(NEXT, count)?)?;
    let (function, mut readers) = (executable.function(), HashMap::<_, Vec<_>>::new());
    for op in function.computations().filter(|op| op.kind == "linear") {
        if let Some((x, weight)) =
            op.arg("x").zip(op.arg("weight").and_then(|weight| function.constant(weight)))
        {
            readers.entry(x).or_default().push(weight.identity());
        }
    }
    let mut statistics = HashMap::<_, InputStatistics>::new();
    for piece in tokens.chunks_exact(count) {
        let text = [piece.iter().map(|&token| token as i32).collect(), (0..count as i32).collect()];
        let adapter = source.adapter.as_ref().map_or(&[][..], Adapter::values);
        let arguments = [&text.map(|numbers| Tensor::new([1, count], numbers)), adapter].concat();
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

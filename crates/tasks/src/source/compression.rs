//! Applies [`Options::weights`].

use std::collections::HashMap;

use anekit_compiler::compress::{self, InputStatistics, Settings, WeightFormat, WeightKey};
use anekit_cpu::{Cpu, States, Threads};
use anekit_mil::{Function, OpKind, Result, Tensor};

use crate::{Options, Weights};

pub fn settings(options: &Options) -> Option<Settings> {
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
    })
}

/// Compresses a graph whose shapes are fixed.
pub fn compress_weights(function: &mut Function, options: &Options) -> Result<()> {
    match settings(options) {
        Some(settings) => compress::weights(std::slice::from_mut(function), &settings),
        None => Ok(()),
    }
}

/// Runs a function on the arguments of each call, and watches each weight's input.
pub fn input_statistics(
    function: Function,
    calls: impl Iterator<Item = Vec<Tensor>>,
    options: &Options,
) -> Result<HashMap<WeightKey, InputStatistics>> {
    let cpu = Cpu::new(Threads::new(options.settings.thread_count()));
    let executable = cpu.prepare_unfused(function)?;
    let function = executable.function();
    let mut readers = HashMap::<_, Vec<_>>::new();
    for op in function.computations().filter(|op| op.kind == OpKind::Linear) {
        if let Some(x) = op.arg("x")
            && let Some(weight) = op.arg("weight").and_then(|weight| function.constant(weight))
        {
            readers.entry(x).or_default().push(weight.identity());
        }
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

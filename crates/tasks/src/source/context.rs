//! Chooses a language model's context when the caller gave only a ceiling.

use std::path::Path;

use anekit_models::{Decoder, gguf, mlx};

use crate::names::CONTEXT;
use crate::{Options, Weights};

/// The context is not halved below this, which is what a model gets by default.
const LEAST: usize = 2048;

/// `None` leaves it to the model. So does a config that cannot be read, which loading will report.
pub fn choose(folder: &Path, options: &Options) -> Option<usize> {
    let Some(most) = options.most_context.filter(|_| options.context.is_none()) else {
        return options.context;
    };
    let sizes = Decoder::sizes(folder).ok()?;
    let wanted = most.min(sizes.max_context);
    let weight_bytes = match options.weights {
        Weights::Int4 => sizes.parameters / 2,
        Weights::Int8 => sizes.parameters,
        Weights::Stored => stored_bytes(folder, sizes.parameters, options),
        _ => 2 * sizes.parameters,
    };
    // The CPU caches fp32. An engine caches fp16, but has two copies while it changes rungs.
    let bytes = |context| weight_bytes.saturating_add(sizes.cache_elements(context).saturating_mul(4));
    let context = fitting(wanted, anekit_cpu::physical_memory(), bytes);
    if context < wanted {
        options.note(format_args!(
            "the context is {context} tokens, since {wanted} would take over half of this machine's memory; \
             {CONTEXT} sets it"
        ));
    }
    Some(context)
}

fn stored_bytes(model: &Path, parameters: usize, options: &Options) -> usize {
    if mlx::recognises(model) {
        return parameters;
    }
    let Some(file) = gguf::recognises(model).then(|| gguf::Model::open(model).ok()).flatten() else {
        return 2 * parameters;
    };
    let bytes: usize = file.file.tensors.iter().filter_map(|entry| entry.bytes()).sum();
    // An engine gets blocks as int8.
    if options.reads_blocks { bytes } else { bytes.max(parameters) }
}

fn fitting(mut context: usize, memory: usize, bytes: impl Fn(usize) -> usize) -> usize {
    while context > LEAST && bytes(context) > memory / 2 {
        context = (context / 2).max(LEAST);
    }
    context
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_context_is_halved_until_the_model_takes_half_the_memory() {
        // SmolLM2-1.7B.
        let bytes = |context| 3_400_000_000 + context * 24 * 2 * 2048 * 4;
        let contexts = [16, 10, 8].map(|gibibytes: usize| super::fitting(8192, gibibytes << 30, bytes));
        assert_eq!(contexts, [8192, 4096, 2048]);
    }
}

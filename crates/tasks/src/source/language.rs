//! A causal language model, which reads tokens some rows at a time and keeps their keys and values.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anekit_compiler::{LANES, Plan, compress, passes};
use anekit_mil::module::{Bucket, Definition, Fixed, Fixing, Purpose, Rows};
use anekit_mil::{Function, Module, Program, Result, Tensor, bail, invalid};
use anekit_models::{Adapter, Decoder};
use anekit_runtime::folder::Limits;
use anekit_runtime::{Job, pad};

use super::built_in::{self, Reader};
use super::compression;
use crate::names::{AS_IS, FUNCTION, SHAPE};
use crate::{Options, Weights};

/// The model's functions: logits for every position, and for the last alone.
pub const SCORE: &str = "score";
const NEXT: &str = "next";
/// The sizes that are compiled for the engine. Compiled folders hold these names.
pub const BUCKETS: [Bucket; 2] =
    [Bucket { name: "prefill", rows: LANES }, Bucket { name: "decode", rows: 1 }];
/// The token and the position of a padding row. A negative position leaves no trace in the caches.
const PADDING: [i32; 2] = [0, -1];
/// Long enough to use each weight many times, short enough for activations to stay in the processor's cache.
const MOST_ROWS: usize = 256;
/// A whole chunk, the end of a prompt, one new token, and one to spare. They share their weights.
const SHAPES_KEPT: usize = 4;

pub struct LanguageSource {
    pub program: Program,
    /// Where the tokenizer and the generation settings are.
    pub folder: PathBuf,
    pub limits: Limits,
    /// The values of the functions' inputs after `tokens` and `positions`.
    pub adapter: Option<Adapter>,
    /// A compiled folder's plan.
    pub stored: Option<Plan>,
}

/// One of the model's functions, for any number of tokens.
struct ForTokens(Function);

impl Definition for ForTokens {
    fn fix(&self, shapes: &[Vec<usize>], _: &[Tensor]) -> Result<Fixing> {
        let function = for_tokens(&self.0, shapes[0][1])?;
        Ok(Fixing::Done(Fixed { function, deciding: Vec::new() }))
    }
}

fn for_tokens(function: &Function, tokens: usize) -> Result<Function> {
    passes::fix_shapes(function, &[("tokens", &[1, tokens]), ("positions", &[1, tokens])])
}

/// The `tokens` and `positions` of a chunk that begins at position `start`, padded to `rows`.
pub fn text_inputs(tokens: &[u32], start: usize, rows: usize) -> Vec<Tensor> {
    let ids = tokens.iter().map(|&token| token as i32).collect();
    let positions = (start as i32..).take(tokens.len()).collect();
    let inputs = [ids, positions].map(|numbers: Vec<i32>| Tensor::new([1, tokens.len()], numbers));
    pad(&inputs, &PADDING, rows)
}

impl LanguageSource {
    pub(super) fn of_decoder(decoder: Decoder, folder: PathBuf, options: &Options) -> Result<Self> {
        for note in &decoder.notes {
            options.note(note);
        }
        check_options(options)?;
        let limits = Limits { context: decoder.context, max_context: decoder.max_context };
        let mut source =
            Self { program: decoder.program, folder, limits, adapter: decoder.adapter, stored: None };
        source.compress(options)?;
        Ok(source)
    }

    pub(super) fn of_compiled(
        folder: &Path,
        mut program: Program,
        plan: Plan,
        limits: Limits,
        options: &Options,
    ) -> Result<Self> {
        check_options(options)?;
        program.functions.iter_mut().for_each(anekit_models::number_layers);
        Ok(Self { program, folder: folder.into(), limits, adapter: None, stored: Some(plan) })
    }

    fn declared(&self, name: &str) -> Result<&Function> {
        self.program.function(name).ok_or_else(|| invalid!("the model has no function `{name}`"))
    }

    /// One of the functions, for a number of tokens.
    pub fn function(&self, name: &str, tokens: usize) -> Result<Function> {
        for_tokens(self.declared(name)?, tokens)
    }

    pub fn vocabulary(&self) -> Result<usize> {
        let function = self.declared(NEXT)?;
        let logits = function.body.outputs.first().and_then(|&output| function[output].ty.tensor());
        Ok(logits.map_or(0, |logits| logits.width()))
    }

    pub fn adapter_values(&self) -> &[Tensor] {
        self.adapter.as_ref().map_or(&[], Adapter::values)
    }

    pub fn reader(&self) -> Reader {
        Reader { context: self.limits.context, adapter_values: self.adapter_values().into() }
    }

    pub fn module(&self) -> Result<Module> {
        let score = ForTokens(self.declared(SCORE)?.clone());
        let next = ForTokens(self.declared(NEXT)?.clone());
        let mut module = Module::new(SCORE, Arc::new(score), Purpose::Language);
        module.shapes_kept = SHAPES_KEPT;
        module.entries[0].rows = Some(Rows {
            padding: PADDING.into(),
            buckets: BUCKETS.into(),
            most: MOST_ROWS,
            last_row: Arc::new(next),
        });
        module.entries[0].built_in =
            Some(built_in::of_language_model(self.folder.clone(), self.vocabulary()?, self.reader()));
        Ok(module)
    }

    pub fn job(&self) -> Result<Job> {
        let module = self.module()?;
        let entry = &module.entries[0];
        let rows = entry.rows.as_ref().expect("a language model reads rows");
        Job::of_buckets(&module, entry, rows, self.stored.clone())
    }

    fn compress(&mut self, options: &Options) -> Result<()> {
        let Some(mut settings) = compression::settings(options) else { return Ok(()) };
        if options.weights == Weights::Int4 {
            settings.spares_outputs = true;
            match built_in::sample_tokens(&self.folder, self.vocabulary()?) {
                Ok(tokens) => {
                    // The text is read in as many pieces as the context requires.
                    let count = tokens.len().min(self.limits.context).max(1);
                    let calls = tokens
                        .chunks_exact(count)
                        .map(|piece| [&text_inputs(piece, 0, count), self.adapter_values()].concat());
                    settings.statistics =
                        compression::input_statistics(self.function(NEXT, count)?, calls, options)?;
                }
                Err(reason) => {
                    options.note(format_args!(
                        "int4 weights are fitted without sample text, so less well: {reason}"
                    ));
                }
            }
        }
        compress::weights(&mut self.program.functions, &settings)
    }
}

fn check_options(options: &Options) -> Result<()> {
    if let Some(setting) = options.given(&[AS_IS, SHAPE, FUNCTION]) {
        bail!("{setting} does not apply to a language model");
    }
    Ok(())
}

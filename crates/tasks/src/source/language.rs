//! A causal language model, which reads tokens some rows at a time and keeps their keys and values.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anekit_compiler::{Chip, Plan, passes};
use anekit_mil::module::{Definition, Fixed, Fixing, Purpose, Rows};
use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::visible::WORD;
use anekit_mil::{Function, Module, Program, Result, Tensor, bail, invalid};
use anekit_models::{Adapter, Decoder};
use anekit_runtime::Job;
use anekit_runtime::folder::{self, Limits};

use super::built_in::{self, Reader};
use super::{Ladder, compression, prefill};
use crate::Options;
use crate::names::{AS_IS, FUNCTION, SEED, SHAPE};

/// The model's functions: logits for every position, and for the last alone.
pub const SCORE: &str = "score";
pub(super) const NEXT: &str = "next";
/// Each width of decoding, a whole chunk, the end of a prompt, and two to spare. They share their weights.
const SHAPES_KEPT: usize = 12;

pub struct LanguageSource {
    pub program: Program,
    /// Where the tokenizer and the generation settings are.
    pub folder: PathBuf,
    pub limits: Limits,
    /// The values of the functions' inputs after those that have rows.
    pub adapter: Option<Adapter>,
    /// A compiled folder's plan.
    pub stored: Option<Plan>,
    /// It is only to be costed, and its weights may be blanks.
    pub is_outline: bool,
    chip: Chip,
    /// An engine's, once it has been chosen.
    ladder: OnceCell<Ladder>,
}

/// One of the model's functions, for any of the [shapes](Ladder::shapes) of a ladder.
pub(super) struct ForTokens {
    pub function: Function,
    /// How many pools there are, unless the calls name no slots.
    pub pools: Option<usize>,
}

impl Definition for ForTokens {
    fn fix(&self, shapes: &[Vec<usize>], _: &[Tensor]) -> Result<Fixing> {
        let mut function = for_tokens(&self.function, shapes[0][1])?;
        if let Some(pools) = self.pools {
            let visible = shapes.iter().skip(3).step_by(2).take(pools);
            function = passes::pool_caches(&function, &Vec::from_iter(visible.map(|shape| shape[2] * WORD)))?;
        }
        Ok(Fixing::Done(Fixed { function, deciding: Vec::new() }))
    }
}

fn for_tokens(function: &Function, tokens: usize) -> Result<Function> {
    passes::fix_shapes_of_any_size(function, &[("tokens", &[1, tokens]), ("positions", &[1, tokens])])
}

/// The `tokens` and `positions` of a chunk that begins at position `start`.
pub fn text_inputs(tokens: &[u32], start: usize) -> Vec<Tensor> {
    let ids = tokens.iter().map(|&token| token as i32).collect();
    let positions = (start as i32..).take(tokens.len()).collect();
    [ids, positions].map(|numbers: Vec<i32>| Tensor::new([1, tokens.len()], numbers)).into()
}

impl LanguageSource {
    pub(super) fn of_decoder(decoder: Decoder, folder: PathBuf, options: &Options) -> Result<Self> {
        for note in &decoder.notes {
            options.note(note);
        }
        check_options(options)?;
        let Decoder { context, max_context, short_context, .. } = decoder;
        let limits = Limits { context, max_context, short_context };
        let mut source = Self {
            program: decoder.program,
            folder,
            limits,
            adapter: decoder.adapter,
            stored: None,
            is_outline: options.outline,
            chip: options.settings.chosen_chip(),
            ladder: OnceCell::new(),
        };
        compression::compress_language_model(&mut source, options)?;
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
        Ok(Self {
            program,
            folder: folder.into(),
            limits,
            adapter: None,
            is_outline: false,
            chip: plan.chip,
            stored: Some(plan),
            ladder: OnceCell::new(),
        })
    }

    fn declared(&self, name: &str) -> Result<&Function> {
        self.program.function(name).ok_or_else(|| invalid!("the model has no function `{name}`"))
    }

    /// One of the functions, for a number of tokens, with each token's position as its slot.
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

    /// The sizes to call it in, on a device that does or does not compile each.
    pub fn ladder(&self, compiles_each_shape: bool) -> Result<Ladder> {
        let context = self.limits.context;
        let single = || Ladder::single(&self.function(NEXT, 1)?, context);
        if !compiles_each_shape {
            let one_token = self.function(NEXT, 1)?;
            let ladder = Ladder::single(&one_token, context)?;
            passes::check_memory(&passes::pool_caches(&one_token, &ladder.top().slots)?)?;
            return Ok(ladder);
        }
        if let Some(plan) = &self.stored {
            let ladder = Ladder::of_plan(plan, single()?, context);
            return ladder.ok_or_else(|| folder::damaged(&self.folder, "its entries do not suit its model"));
        }
        if let Some(chosen) = self.ladder.get() {
            return Ok(chosen.clone());
        }
        let mut ladder = single()?.with_lower_rungs();
        for rung in &mut ladder.rungs {
            let function = |rows| passes::pool_caches(&self.function(SCORE, rows)?, &rung.slots);
            rung.prefill_rows = prefill::choose_rows(self.chip, rung.size(), function)?;
        }
        Ok(self.ladder.get_or_init(|| ladder).clone())
    }

    pub fn reader(&self) -> Result<Reader> {
        self.reader_on(self.ladder(true)?)
    }

    fn reader_on(&self, ladder: Ladder) -> Result<Reader> {
        let function = self.function(NEXT, 1)?;
        let products = function.computations().filter(|op| op.arg("weight").is_some());
        let token_macs = products.map(|op| Call::new(&function, op).macs()).sum();
        Ok(Reader {
            ladder,
            context: self.limits.context,
            token_macs,
            adapter_values: self.adapter_values().into(),
        })
    }

    /// As an engine gets it.
    pub fn module(&self) -> Result<Module> {
        self.module_on(&self.ladder(true)?, false)
    }

    pub fn module_on(&self, ladder: &Ladder, separate_programs: bool) -> Result<Module> {
        let pools = (!ladder.is_positional).then_some(ladder.pools.len());
        let definition = |name| {
            self.declared(name).map(|function| Arc::new(ForTokens { function: function.clone(), pools }))
        };
        let mut module = Module::new(SCORE, definition(SCORE)?, Purpose::Language);
        module.shapes_kept = SHAPES_KEPT;
        module.entries[0].rows = Some(Rows {
            padding: ladder.padding(),
            buckets: ladder.buckets(),
            separate_programs,
            last_row: definition(NEXT)?,
        });
        if !self.is_outline {
            let reader = self.reader_on(ladder.clone())?;
            module.entries[0].built_in =
                Some(built_in::of_language_model(self.folder.clone(), self.vocabulary()?, reader));
        }
        Ok(module)
    }

    pub fn job(&self) -> Result<Job> {
        let mut job = Job::of_module(&self.module()?, self.stored.clone())?;
        job.outline = self.is_outline;
        Ok(job)
    }
}

fn check_options(options: &Options) -> Result<()> {
    if let Some(setting) = options.given(&[AS_IS, SHAPE, FUNCTION, SEED]) {
        bail!("{setting} does not apply to a language model");
    }
    Ok(())
}

//! Turns tokens into logits on any device, in chunks, keeping track of what the cache holds.

use std::collections::VecDeque;
use std::path::Path;

use anekit_cpu::{Executable, States};
use anekit_mil::{Error, Result, Tensor, bail};
use anekit_models::Adapter;

use crate::runtime::{Run, Target};
use crate::source::{LANGUAGE_ENTRIES, NEXT, SCORE, Source};
use crate::{Device, Options, PlanSummary};

/// Long enough to use each weight many times, short enough for activations to stay in cache.
const CPU_CHUNK: usize = 256;
/// How many lengths of chunk the CPU keeps prepared. They share their weights.
const CPU_VARIANTS: usize = 4;

pub struct Decoder {
    target: Target,
    backend: Backend,
    adapter: Option<Adapter>,
    vocabulary: usize,
    /// The tokens whose keys and values are in the cache.
    cached: Vec<u32>,
}

enum Backend {
    Cpu { source: Box<Source>, prepared: VecDeque<((&'static str, usize), Executable)>, states: States },
    Engine(Box<dyn Run>, PlanSummary),
}

/// Which of a chunk's logits are wanted.
#[derive(Clone, Copy, PartialEq)]
enum Want {
    None,
    Last,
    All,
}

impl Decoder {
    pub fn new(mut source: Source, mut target: Target, options: &Options) -> Result<Self> {
        let decode = source.language_function(NEXT, 1)?;
        let vocabulary = decode.body.outputs.first().map_or(0, |&logits| decode.ty(logits).width());
        let adapter = source.adapter.take();
        let backend = match target.load(options, || source.language_job())? {
            Some((runner, summary)) => Backend::Engine(runner, summary),
            None => {
                let prepared = [((NEXT, 1), target.cpu.prepare(decode)?)].into();
                Backend::Cpu { source: Box::new(source), prepared, states: States::default() }
            }
        };
        Ok(Self { target, backend, adapter, vocabulary, cached: Vec::new() })
    }

    pub fn device(&self) -> Device {
        self.target.device()
    }

    pub fn plan(&self) -> Option<&PlanSummary> {
        match &self.backend {
            Backend::Engine(_, summary) => Some(summary),
            Backend::Cpu { .. } => None,
        }
    }

    pub fn set_adapter(&mut self, folder: &Path) -> Result<()> {
        let Some(adapter) = &mut self.adapter else {
            bail!(
                "the model was loaded without an adapter; load it with `Options::adapter` to swap adapters"
            );
        };
        adapter.replace(folder)?;
        self.cached.clear();
        Ok(())
    }

    pub fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => bail!(
                "the tokenizer gave the id {token}, but the model knows only {}; they do not belong together",
                self.vocabulary
            ),
            None => Ok(()),
        }
    }

    /// How many of `tokens` need not be computed again. The last always is, for its logits.
    pub fn reusable(&self, tokens: &[u32]) -> usize {
        self.cached
            .iter()
            .zip(&tokens[..tokens.len() - 1])
            .take_while(|(cached, token)| cached == token)
            .count()
    }

    /// The logits that follow `tokens`, unless the caller gives up between two chunks.
    pub fn next_logits(
        &mut self,
        tokens: &[u32],
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Option<Vec<f32>>> {
        self.cached.truncate(self.reusable(tokens));
        while !is_cancelled() {
            let end = tokens.len().min(self.cached.len() + self.chunk());
            let logits = self.feed(
                &tokens[self.cached.len()..end],
                if end == tokens.len() { Want::Last } else { Want::None },
            )?;
            if end == tokens.len() {
                return Ok(Some(logits));
            }
        }
        Ok(None)
    }

    /// Visits the logits that follow each of `tokens`, from the one at `first` on.
    pub fn all_logits(&mut self, tokens: &[u32], first: usize, mut visit: impl FnMut(&[f32])) -> Result<()> {
        self.cached.clear();
        for chunk in tokens.chunks(self.chunk()) {
            let unwanted = first.saturating_sub(self.cached.len());
            let logits = self.feed(chunk, if unwanted < chunk.len() { Want::All } else { Want::None })?;
            logits.chunks_exact(self.vocabulary).skip(unwanted).for_each(&mut visit);
        }
        Ok(())
    }

    fn chunk(&self) -> usize {
        match self.backend {
            Backend::Cpu { .. } => CPU_CHUNK,
            Backend::Engine(..) => LANGUAGE_ENTRIES[0].1,
        }
    }

    /// Appends one chunk to the cache.
    fn feed(&mut self, tokens: &[u32], want: Want) -> Result<Vec<f32>> {
        self.check_ids(tokens)?;
        let (start, count) = (self.cached.len(), tokens.len());
        let adapter = self.adapter.as_ref().map_or(&[][..], Adapter::values);
        let inputs = |rows: usize| [&text_inputs(tokens, start, rows), adapter].concat();
        let (outputs, last_row) = match &mut self.backend {
            Backend::Engine(runner, _) => {
                let (entry, rows) = LANGUAGE_ENTRIES[usize::from(count == 1)];
                match want {
                    Want::None => (runner.advance(entry, &inputs(rows)).map(|()| Vec::new())?, 0),
                    _ => (runner.run(entry, &inputs(rows))?, count - 1),
                }
            }
            Backend::Cpu { source, prepared, states } => {
                let variant @ (function, _) = (if want == Want::All { SCORE } else { NEXT }, count);
                let known = prepared
                    .iter()
                    .position(|(known, _)| *known == variant)
                    .and_then(|index| prepared.remove(index));
                let latest = match known {
                    Some(known) => known,
                    None => (variant, self.target.cpu.prepare(source.language_function(function, count)?)?),
                };
                prepared.truncate(CPU_VARIANTS - 1);
                prepared.push_front(latest);
                (prepared[0].1.run(&inputs(count), states)?, 0)
            }
        };
        let (first_row, rows) = match want {
            Want::None => (0, 0),
            Want::Last => (last_row, 1),
            Want::All => (0, count),
        };
        let mut logits = vec![0.0; rows * self.vocabulary];
        outputs.iter().for_each(|output| output.read_f32(first_row * self.vocabulary, &mut logits));
        if logits.iter().fold(false, |found, logit| found | !logit.is_finite()) {
            return Err(match self.backend {
                Backend::Cpu { .. } => {
                    Error::input("the model's logits are not finite; its weights may be damaged")
                }
                Backend::Engine(..) => {
                    Error::system("the model's values overflow the engine's fp16; use --device cpu")
                }
            });
        }
        self.cached.extend_from_slice(tokens);
        Ok(logits)
    }
}
/// A chunk's `tokens` and `positions`. Padding rows have a negative position, so they leave no trace.
pub fn text_inputs(tokens: &[u32], start: usize, rows: usize) -> [Tensor; 2] {
    let ids = tokens.iter().map(|&token| token as i32).chain(std::iter::repeat(0));
    let positions =
        (start..start + tokens.len()).map(|position| position as i32).chain(std::iter::repeat(-1));
    [Tensor::new([1, rows], ids.take(rows).collect()), Tensor::new([1, rows], positions.take(rows).collect())]
}

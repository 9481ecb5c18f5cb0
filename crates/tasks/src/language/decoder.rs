//! Turns tokens into logits on any device, in chunks, keeping track of what the cache holds.

use std::path::Path;

use anekit_mil::{Error, Result, Tensor, bail, ensure, message};
use anekit_models::Adapter;
use anekit_runtime::{Executable, Session, Target, Want};

use crate::names::{ADAPTER, DEVICE_CPU};
use crate::source::{LanguageSource, text_inputs};
use crate::{Device, PlanSummary};

/// A language model's module has one entry.
const SCORE: usize = 0;

pub struct Decoder {
    executable: Executable,
    session: Session,
    adapter: Option<Adapter>,
    vocabulary: usize,
    /// The tokens whose keys and values are in the session.
    cached: Vec<u32>,
    /// For each call that had one, where its tokens began in `cached`, and its warning.
    warnings: Vec<(usize, String)>,
}

impl Decoder {
    pub fn new(source: LanguageSource, target: Target) -> Result<Self> {
        let vocabulary = source.vocabulary()?;
        let mut decoder = Self {
            executable: Executable::new(source.module()?, source.stored, target),
            session: Session::default(),
            adapter: source.adapter,
            vocabulary,
            cached: Vec::new(),
            warnings: Vec::new(),
        };
        let one_token = decoder.inputs(&[0]);
        decoder.executable.prepare(&decoder.session, SCORE, &one_token, Want::LastRow)?;
        Ok(decoder)
    }

    pub fn device(&self) -> Device {
        self.executable.target().device()
    }

    pub fn plan(&self) -> Option<&PlanSummary> {
        self.executable.plan()
    }

    /// Adds to `known` the warnings of the calls that made what is cached, since whatever follows rests on that.
    pub fn add_warnings(&self, known: &mut Vec<String>) {
        for (_, warning) in &self.warnings {
            if !known.contains(warning) {
                known.push(warning.clone());
            }
        }
    }

    pub fn set_adapter(&mut self, folder: &Path) -> Result<()> {
        let Some(adapter) = &mut self.adapter else {
            bail!("the model was loaded without an adapter; load it with {ADAPTER} to swap adapters");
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
            let rest = &tokens[self.cached.len()..];
            let most = self.executable.most_rows(SCORE);
            if rest.len() <= most {
                return self.feed(rest, Want::LastRow).map(Some);
            }
            self.feed(&rest[..most], Want::Nothing)?;
        }
        Ok(None)
    }

    /// Visits the logits that follow each of `tokens`, from the one at `first` on.
    pub fn all_logits(&mut self, tokens: &[u32], first: usize, mut visit: impl FnMut(&[f32])) -> Result<()> {
        self.cached.clear();
        for chunk in tokens.chunks(self.executable.most_rows(SCORE)) {
            let unwanted = first.saturating_sub(self.cached.len());
            let want = if unwanted < chunk.len() { Want::All } else { Want::Nothing };
            let logits = self.feed(chunk, want)?;
            logits.chunks_exact(self.vocabulary).skip(unwanted).for_each(&mut visit);
        }
        Ok(())
    }

    /// The inputs for a chunk that follows what is cached.
    fn inputs(&self, tokens: &[u32]) -> Vec<Tensor> {
        let mut inputs = text_inputs(tokens, self.cached.len(), tokens.len());
        if let Some(adapter) = &self.adapter {
            inputs.extend_from_slice(adapter.values());
        }
        inputs
    }

    /// Appends one chunk to the cache, and gives the logits that are wanted.
    fn feed(&mut self, tokens: &[u32], want: Want) -> Result<Vec<f32>> {
        self.check_ids(tokens)?;
        let inputs = self.inputs(tokens);
        let outcome = self.executable.call(&mut self.session, SCORE, &inputs, want)?;
        let start = self.cached.len();
        self.warnings.retain(|&(first, _)| first < start);
        self.warnings.extend(outcome.warnings.into_iter().map(|warning| (start, warning)));
        let mut logits = Vec::new();
        if let Some(output) = outcome.outputs.first() {
            ensure!(
                output.ty().width() == self.vocabulary,
                "the model's logits are not as its graph declares them"
            );
            logits = output.to_f32().into_owned();
        }
        // Without an early exit, the loop is vectorised.
        if logits.iter().fold(false, |found, logit| found | !logit.is_finite()) {
            return Err(self.not_finite());
        }
        self.cached.extend_from_slice(tokens);
        Ok(logits)
    }

    fn not_finite(&self) -> Error {
        if self.executable.capabilities().computes_in_fp16 {
            Error::system(message!("the model's values overflow the engine's fp16; use {DEVICE_CPU}"))
        } else {
            Error::input("the model's logits are not finite; its weights may be damaged")
        }
    }
}

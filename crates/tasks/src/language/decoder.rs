//! Turns the tokens of one or more conversations into logits, on any device.

use std::path::Path;

use anekit_mil::{Error, Fault, Result, bail, ensure, message};
use anekit_models::Adapter;
use anekit_runtime::{Executable, Session, Target, Want};

use super::conversations::{Conversations, Id};
use crate::names::{ADAPTER, DEVICE_CPU};
use crate::source::{Ladder, LanguageSource};
use crate::{Device, PlanSummary};

/// A language model's module has one entry.
const SCORE: usize = 0;

pub struct Decoder {
    pub conversations: Conversations,
    pub vocabulary: usize,
    pub context: usize,
    executable: Executable,
    adapter: Option<Adapter>,
    /// The last call did not end well. A NaN in any slot would reach every conversation, whatever the mask.
    is_spoilt: bool,
}

impl Decoder {
    pub fn new(mut source: LanguageSource, target: Target) -> Result<Self> {
        let ladder = source.ladder(target.capabilities().compiles_each_shape)?;
        let (ladder, executable) = match prepare(&source, &ladder, false, target.clone()) {
            Err(error) if error.fault() == Some(Fault::SeveralFunctions) => {
                target.settings().note(format_args!(
                    "using separate programs for the whole context, which is slower and holds the weights twice: {error}"
                ));
                source.stored = None;
                let ladder = source.ladder(true)?.without_lower_rungs();
                let executable = prepare(&source, &ladder, true, target)?;
                (ladder, executable)
            }
            prepared => (ladder, prepared?),
        };
        let context = source.limits.context;
        Ok(Self {
            conversations: Conversations::new(ladder, source.limits),
            vocabulary: source.vocabulary()?,
            context,
            executable,
            adapter: source.adapter,
            is_spoilt: false,
        })
    }

    pub fn target(&self) -> &Target {
        self.executable.target()
    }

    pub fn device(&self) -> Device {
        self.target().device()
    }

    pub fn plan(&self) -> Option<&PlanSummary> {
        self.executable.plan()
    }

    /// The most rows in a pass of decoding.
    pub fn lanes(&self) -> usize {
        self.conversations.ladder.decode_rows
    }

    pub fn set_adapter(&mut self, folder: &Path) -> Result<()> {
        let Some(adapter) = &mut self.adapter else {
            bail!("the model was loaded without an adapter; load it with {ADAPTER} to swap adapters");
        };
        adapter.replace(folder)?;
        self.conversations.clear();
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

    /// Reads the next chunk of a conversation's `tokens`. It gives the logits after each of them if it `wants_all`, and
    /// otherwise only those after the very last.
    pub fn read(&mut self, id: Id, tokens: &[u32], wants_all: bool) -> Result<Vec<f32>> {
        self.conversations.expect(id, tokens.len());
        let rest = &tokens[self.conversations.length(id)..];
        let chunk = &rest[..self.conversations.chunk(rest.len())];
        let want = if wants_all {
            Want::All
        } else if chunk.len() == rest.len() {
            Want::LastRow
        } else {
            Want::Nothing
        };
        self.pass(&[(id, chunk)], want)
    }

    /// Visits the logits that follow each of `tokens`, from the one at `first` on, and adds to the `warnings`.
    pub fn score(
        &mut self,
        tokens: &[u32],
        first: usize,
        warnings: &mut Vec<String>,
        mut visit: impl FnMut(&[f32]),
    ) -> Result<()> {
        self.settle();
        // Other conversations would change the slots, and so the rounding.
        self.conversations.clear();
        let id = self.conversations.open(&[]);
        self.conversations.expect(id, tokens.len());
        let mut done = 0;
        while done < tokens.len() {
            let chunk = &tokens[done..][..self.conversations.chunk(tokens.len() - done)];
            let unwanted = first.saturating_sub(done);
            let logits =
                self.pass(&[(id, chunk)], if unwanted < chunk.len() { Want::All } else { Want::Nothing })?;
            logits.chunks_exact(self.vocabulary).skip(unwanted).for_each(&mut visit);
            done += chunk.len();
        }
        self.conversations.add_warnings(id, warnings);
        self.conversations.close(id);
        Ok(())
    }

    /// Adds tokens to some conversations in one call, and gives the logits that are wanted, row after row.
    pub fn pass(&mut self, additions: &[(Id, &[u32])], want: Want) -> Result<Vec<f32>> {
        self.is_spoilt = true;
        let logits = self.call(additions, want);
        self.is_spoilt = logits.is_err();
        self.recover();
        logits
    }

    /// Closes the conversations that a caller has left open, perhaps by a panic.
    pub fn settle(&mut self) {
        self.recover();
        self.conversations.close_all();
    }

    fn recover(&mut self) {
        if std::mem::take(&mut self.is_spoilt) {
            self.conversations.clear();
            self.conversations.session.reset();
        }
    }

    fn call(&mut self, additions: &[(Id, &[u32])], want: Want) -> Result<Vec<f32>> {
        let mut inputs = self.conversations.extend(additions)?;
        inputs.extend_from_slice(self.adapter.as_ref().map_or(&[], Adapter::values));
        // For one row it is the same, and the CPU need not prepare both.
        let want = if want == Want::All && inputs[0].count() == 1 { Want::LastRow } else { want };
        let outcome = self.executable.call(&mut self.conversations.session, SCORE, &inputs, want)?;
        for &(id, tokens) in additions {
            self.conversations.warn(id, tokens.len(), &outcome.warnings);
        }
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

/// Compiles the model now, so that no token waits for that.
fn prepare(
    source: &LanguageSource,
    ladder: &Ladder,
    separate_programs: bool,
    target: Target,
) -> Result<Executable> {
    let module = source.module_on(ladder, separate_programs)?;
    let mut executable = Executable::new(module, source.stored.clone(), target);
    let one_token = [&ladder.inputs_alone(0, &[0], 0, 1), source.adapter_values()].concat();
    executable.prepare(&Session::default(), SCORE, &one_token, Want::LastRow)?;
    Ok(executable)
}

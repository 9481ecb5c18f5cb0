//! Turns a window of sound and some tokens into logits, on any device.

use std::collections::BTreeSet;

use anekit_mil::{Fault, Result, Tensor, ensure};
use anekit_models::speech::Features;
use anekit_runtime::{Executable, Session, Target, Want};

use crate::names::DEVICE_CPU;
use crate::source::speech::{DECODER, ENCODER, MOST_ROWS, SpeechSource};
use crate::source::text_inputs;

pub struct Network {
    pub executable: Executable,
    pub features: Features,
    /// How many tokens the decoder holds.
    pub context: usize,
    /// Those of the calls since the last reset.
    pub warnings: BTreeSet<String>,
    session: Session,
    /// A call did not end well. A NaN in any slot would reach every later call, whatever the mask.
    is_spoilt: bool,
}

impl Network {
    pub fn new(mut source: SpeechSource, target: Target) -> Result<Self> {
        let executable = match prepare(&source, false, target.clone()) {
            Err(error) if error.fault() == Some(Fault::SeveralFunctions) => {
                target.settings().note(format_args!(
                    "using separate programs, which hold the decoder's weights twice: {error}"
                ));
                source.stored = None;
                prepare(&source, true, target)?
            }
            prepared => prepared?,
        };
        Ok(Self {
            executable,
            features: source.features(),
            context: source.context,
            warnings: BTreeSet::new(),
            session: Session::default(),
            is_spoilt: false,
        })
    }

    pub fn reset(&mut self) {
        self.warnings.clear();
        if std::mem::take(&mut self.is_spoilt) {
            self.session.reset();
        }
    }

    /// Encodes the features of a window, to which the tokens then attend.
    pub fn hear(&mut self, features: Tensor) -> Result<()> {
        self.call(ENCODER, &[features], Want::Nothing).map(drop)
    }

    /// The logits after some tokens, the first of which is at `position`. Those before it must have been read.
    pub fn read(&mut self, tokens: &[u32], position: usize) -> Result<Vec<f32>> {
        let mut outputs = Vec::new();
        let mut done = 0;
        for chunk in tokens.chunks(MOST_ROWS) {
            let inputs = text_inputs(chunk, position + done);
            done += chunk.len();
            outputs = self.call(
                DECODER,
                &inputs,
                if done == tokens.len() { Want::LastRow } else { Want::Nothing },
            )?;
        }
        let logits = outputs[0].to_f32().into_owned();
        let are_finite = logits.iter().fold(true, |all, logit| all & logit.is_finite());
        self.is_spoilt |= !are_finite;
        ensure!(are_finite, "the model's scores are not finite; check its weights, or use {DEVICE_CPU}");
        Ok(logits)
    }

    fn call(&mut self, entry: usize, inputs: &[Tensor], want: Want) -> Result<Vec<Tensor>> {
        let outcome = self.executable.call(&mut self.session, entry, inputs, want);
        self.is_spoilt |= outcome.is_err();
        let outcome = outcome?;
        self.warnings.extend(outcome.warnings);
        Ok(outcome.outputs)
    }
}

/// Compiles the model now, so that no window waits for that.
fn prepare(source: &SpeechSource, separate_programs: bool, target: Target) -> Result<Executable> {
    let mut executable = Executable::new(source.module(separate_programs)?, source.stored.clone(), target);
    executable.prepare(&Session::default(), DECODER, &text_inputs(&[0], 0), Want::LastRow)?;
    Ok(executable)
}

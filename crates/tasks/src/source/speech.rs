//! A speech model: an encoder that hears a window of sound, and a decoder that reads tokens some rows at a time.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anekit_compiler::{Plan, passes};
use anekit_mil::module::{Bucket, Entry, Invocation, Purpose, Rows, Trial};
use anekit_mil::{Function, Module, Program, Result, bail, ensure};
use anekit_models::speech::{ENCODE, Features, NEXT, SCORE, Vocabulary, Whisper};
use anekit_runtime::{Job, folder, pad};

use super::language::{ForTokens, text_inputs};
use super::{compression, voice};
use crate::Options;
use crate::names::{ADAPTER, AS_IS, CONTEXT, DRAFT, FUNCTION, SEED, SHAPE};

/// The module's entries.
pub const DECODER: usize = 0;
pub const ENCODER: usize = 1;
/// The plan's entries: the decoder's buckets with their rows, and then the encoder.
const BUCKETS: [(&str, usize); 2] = [("prefill", MOST_ROWS), ("decode", 8)];
pub const MOST_ROWS: usize = 64;
/// A padding row repeats the last token, at no position.
const PADDING: [Option<i32>; 2] = [None, Some(-1)];
/// The encoder, the few sizes that every window reads, and those of a prompt.
const SHAPES_KEPT: usize = 12;
const SAMPLE_TEXT: &str = " Each evening the keeper climbed 112 steps, and wrote the weather in a book.";

#[derive(Clone)]
pub struct SpeechSource {
    /// As [`Whisper::program`] is.
    pub program: Program,
    /// Where the tokenizer and the generation settings are.
    pub folder: PathBuf,
    /// A compiled folder's plan.
    pub stored: Option<Plan>,
    /// It is only to be costed, and its weights may be blanks.
    pub is_outline: bool,
    /// How many tokens the decoder holds.
    pub context: usize,
    logits: usize,
    /// The mels and the frames of a window.
    window: [usize; 2],
}

impl SpeechSource {
    pub(super) fn of_whisper(model: Whisper, folder: PathBuf, options: &Options) -> Result<Self> {
        for note in &model.notes {
            options.note(note);
        }
        check_options(options)?;
        let source = Self::new(model.program, folder, None).expect("the functions are our own");
        let mut source = Self { is_outline: options.outline, ..source };
        compression::compress_speech_model(&mut source, options)?;
        Ok(source)
    }

    pub(super) fn of_compiled(path: &Path, program: Program, plan: Plan, options: &Options) -> Result<Self> {
        check_options(options)?;
        let source = Self::new(program, path.into(), Some(plan));
        source.ok_or_else(|| folder::damaged(path, "its functions are not those of a speech model"))
    }

    /// `None` if the program is not a Whisper's.
    fn new(program: Program, folder: PathBuf, stored: Option<Plan>) -> Option<Self> {
        let [score, next, encode] = &program.functions[..] else { return None };
        let shape = |function: &Function, value: anekit_mil::ValueId| {
            function[value].ty.tensor().and_then(|ty| <[usize; 3]>::try_from(&ty.shape[..]).ok())
        };
        let [_, context, _] = shape(next, next.states().next()?)?;
        let [_, _, logits] = shape(next, *next.body.outputs.first()?)?;
        let [_, mels, frames] = shape(encode, encode.arguments().next()?)?;
        let is_ours = [score, next, encode].map(|function| function.name.as_str()) == [SCORE, NEXT, ENCODE];
        is_ours.then_some(Self {
            program,
            folder,
            stored,
            is_outline: false,
            context,
            logits,
            window: [mels, frames],
        })
    }

    pub fn features(&self) -> Features {
        let [mels, frames] = self.window;
        Features::new(mels, frames)
    }

    pub fn vocabulary(&self) -> Result<Vocabulary> {
        Vocabulary::load(&self.folder, self.logits)
    }

    pub fn module(&self, separate_programs: bool) -> Result<Module> {
        let [score, next, encode] = &self.program.functions[..] else {
            unreachable!("they have been counted")
        };
        let for_tokens =
            |function: &Function| Arc::new(ForTokens { function: function.clone(), pools: None });
        let bucket =
            |(name, rows): (&str, usize)| Bucket { name: name.into(), shapes: vec![vec![1, rows]; 2] };
        let mut module = Module::new(SCORE, for_tokens(score), Purpose::Speech);
        module.shapes_kept = SHAPES_KEPT;
        module.entries[DECODER].rows = Some(Rows {
            padding: PADDING.into(),
            buckets: BUCKETS.map(bucket).into(),
            separate_programs,
            last_row: for_tokens(next),
        });
        if !self.is_outline {
            let source = Self { stored: None, ..self.clone() };
            let trials = move |_: &[Function]| Ok(vec![source.trial(&voice::babble())?]);
            module.entries[DECODER].built_in = Some(Arc::new(trials));
        }
        let definition = Arc::new(passes::fix_shapes_of_any_size(encode, &[])?);
        module.entries.push(Entry { name: ENCODE.into(), definition, rows: None, built_in: None });
        Ok(module)
    }

    pub fn job(&self) -> Result<Job> {
        let job = Job::of_module(&self.module(false)?, self.stored.clone())?;
        Ok(Job { outline: self.is_outline, ..job })
    }

    /// Calls of the [job](Self::job)'s functions that hear the first window of `samples`, and read a prompt and the
    /// start of a transcript.
    pub fn trial(&self, samples: &[f32]) -> Result<Trial> {
        ensure!(!samples.is_empty(), "the sound is empty; give a few seconds of speech");
        let vocabulary = self.vocabulary()?;
        let mut text = vocabulary.encode(SAMPLE_TEXT)?;
        text.truncate(MOST_ROWS.min(self.context / 2) - 1);
        let prompt = [&[vocabulary.previous], &text[..]].concat();
        let mut opening = vocabulary.opening(&vocabulary.languages[0], false);
        opening.push(vocabulary.first_time);
        opening.extend(&text);

        let hearing =
            Invocation { entry: BUCKETS.len(), ..Invocation::new(vec![self.features().of(samples)]) };
        let mut calls = vec![hearing];
        let mut position = 0;
        for (entry, tokens) in [prompt, opening].iter().enumerate() {
            let (_, rows) = BUCKETS[entry];
            let tokens = &tokens[..tokens.len().min(rows)];
            let arguments = pad(&text_inputs(tokens, position), &PADDING, rows);
            calls.push(Invocation { entry, arguments, rows: Some(tokens.len()) });
            position += tokens.len();
        }
        Ok(Trial::new(calls))
    }
}

fn check_options(options: &Options) -> Result<()> {
    if let Some(setting) = options.given(&[ADAPTER, AS_IS, CONTEXT, DRAFT, FUNCTION, SEED, SHAPE]) {
        bail!("{setting} does not apply to a speech model");
    }
    Ok(())
}

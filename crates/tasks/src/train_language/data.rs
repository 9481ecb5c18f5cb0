//! Finds and reads a run's data, and settles what the run leaves to it: the loss, the sequence and the last step.

use std::path::{Path, PathBuf};

use anekit_mil::{Result, bail, ensure};
use anekit_models::files;

use super::checkpoint::Position;
use super::corpus::Corpus;
use super::documents::Encoder;
use super::model::Start;
use super::settings::{Loss, Recipe, TrainingRun};
use super::tokens::Tokens;
use crate::Options;
use crate::names::{
    DATA, EPOCHS, LOSS, OUT, PARSE_SPECIAL_TOKENS, STEPS, TOKENIZER, VALIDATION, VALIDATION_DATA,
};

const TRAINING_FILE: &str = "train.jsonl";
const VALIDATION_FILES: [&str; 3] = ["valid.jsonl", "validation.jsonl", "val.jsonl"];
/// A default sequence grows in these steps to hold the longest conversation, and this far.
const SEQUENCE_STEP: usize = 64;
const LONGEST_DEFAULT_SEQUENCE: usize = 1024;

/// The same run, with the files of a data folder in the folder's place.
pub fn with_files(run: &TrainingRun) -> Result<TrainingRun> {
    let Some(folder) = run.data.as_ref().filter(|data| data.is_dir()) else { return Ok(run.clone()) };
    let find = |name: &str| Some(folder.join(name)).filter(|path: &PathBuf| files::is_listed(path));
    let Some(training) = find(TRAINING_FILE) else {
        bail!(
            "{} is a folder without a {TRAINING_FILE}; add one, or name a file with {DATA}",
            folder.display()
        );
    };
    let mut run = run.clone().data(&training);
    if run.validation_data.is_none()
        && let Some(validation) = VALIDATION_FILES.into_iter().find_map(find)
    {
        ensure!(
            run.validation.is_none(),
            "{} is what is held out; drop {VALIDATION}, or use {}",
            validation.display(),
            DATA.to(training.display())
        );
        run = run.validation_data(validation);
    }
    Ok(run)
}

pub struct Reading<'a> {
    pub run: &'a TrainingRun,
    pub start: &'a Start,
    pub options: &'a Options,
    /// Where the tokens are kept.
    pub scratch: &'a Path,
}

impl Reading<'_> {
    /// Gives a new run its final recipe.
    pub fn begin(&self, data: &Path, position: &mut Position) -> Result<Corpus> {
        let (tokens, validation) = self.read(data, position, self.run.loss)?;
        position.data_fingerprint = tokens.fingerprint;
        position.validation_fingerprint = validation.as_ref().map(|tokens| tokens.fingerprint);
        if self.run.loss.is_none() && tokens.loss == Loss::All && tokens.has_conversations {
            self.options.note(format_args!(
                "the loss covers every turn, so much of what is learnt is the template and the questions; {} \
                 teaches only the assistant's answers, which is mostly better",
                LOSS.to(Loss::Answers)
            ));
        }

        let mut run = self.run.clone().loss(tokens.loss);
        let entries = tokens.entries.iter().chain(validation.iter().flat_map(|tokens| &tokens.entries));
        if run.sequence.is_none()
            && let Some(longest) = entries.map(|entry| entry.span.width()).max()
        {
            let wanted = longest.next_multiple_of(SEQUENCE_STEP).min(LONGEST_DEFAULT_SEQUENCE);
            run = run.sequence(wanted.max(position.recipe.sequence).min(self.start.model.max_context));
        }
        position.recipe = Recipe::new(&run, self.start)?;
        let corpus = Corpus::new(tokens, validation, &position.recipe, self.options)?;
        // The default warm-up follows from the last step.
        run = run.steps(self.last_step(&corpus, &position.recipe)?);
        position.recipe = Recipe::new(&run, self.start)?;
        Ok(corpus)
    }

    /// Checks that the data is what the run began with.
    pub fn resume(&self, data: &Path, position: &mut Position) -> Result<Corpus> {
        let (tokens, validation) = self.read(data, position, Some(position.recipe.loss))?;
        ensure!(
            tokens.fingerprint == position.data_fingerprint,
            "the run was started with other data or another tokenizer; give the same {DATA}, {TOKENIZER} \
             and {PARSE_SPECIAL_TOKENS} to resume it, or choose another {OUT}"
        );
        ensure!(
            validation.is_none() || position.validation_fingerprint.is_some(),
            "the run was started without {VALIDATION_DATA}; give only {} to resume it, or choose another {OUT}",
            DATA.to(data.display())
        );
        ensure!(
            validation.as_ref().map(|tokens| tokens.fingerprint) == position.validation_fingerprint,
            "the run was started with other held-out data; give the same {VALIDATION_DATA} to resume it, or choose \
             another {OUT}"
        );
        let corpus = Corpus::new(tokens, validation, &position.recipe, self.options)?;
        position.recipe.steps = self.last_step(&corpus, &position.recipe)?;
        Ok(corpus)
    }

    fn read(&self, data: &Path, position: &Position, loss: Option<Loss>) -> Result<(Tokens, Option<Tokens>)> {
        let encoder = Encoder {
            tokenizer: &self.start.tokenizer,
            end_tokens: &self.start.end_tokens(),
            parses_special_tokens: self.options.parse_special_tokens,
            is_exact: position.exact_tokens,
            reads_tools: position.reads_tools,
            time: position.began,
        };
        let tokens = Tokens::read(data, encoder, loss, self.scratch)?;
        let read = |path: &PathBuf| Tokens::read(path, encoder, Some(tokens.loss), self.scratch);
        let validation = self.run.validation_data.as_ref().map(read).transpose()?;
        Ok((tokens, validation))
    }

    /// With both steps and epochs, a run ends at whichever comes first.
    fn last_step(&self, corpus: &Corpus, recipe: &Recipe) -> Result<usize> {
        let Some(epochs) = self.run.epochs else { return Ok(recipe.steps) };
        let Some(in_epochs) = corpus.steps_in(recipe, epochs) else {
            bail!(
                "the run was started without {EPOCHS}, so it draws its sequences at random; lengthen it with {STEPS}, \
                 or choose another {OUT}"
            );
        };
        let Some(steps) = self.run.steps else { return Ok(in_epochs) };
        let last = steps.min(in_epochs);
        self.options.note(format_args!(
            "{} is {in_epochs} steps and {STEPS} is {steps}, so the run ends at step {last}",
            EPOCHS.to(epochs)
        ));
        Ok(last)
    }
}

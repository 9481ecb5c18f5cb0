//! Compiling a model to a folder.

use std::path::Path;
use std::thread;

use anekit_formats::output::{Folder, Inputs};
use anekit_mil::{self as mil, Program, ensure};
use anekit_models::{TOKENIZER_FILE, Tokenizer, Wanted};
use anekit_runtime::folder::{self, Contents, TextFile, Writer};
use anekit_runtime::summarise;

use crate::names::{AS_IS, SAMPLES};
use crate::source::Source;
use crate::{Options, PlanSummary, Result, Samples};

/// Compiles any model that [`Model::load`](crate::Model::load) takes, or a language or speech model, into `destination`.
///
/// This needs no Mac. [`Model::load`](crate::Model::load), [`LanguageModel::load`](crate::LanguageModel::load) or
/// [`Transcriber::load`](crate::Transcriber::load) opens the result on any device. `destination` must be new, empty or an earlier result, of which only the files
/// that anekit wrote are replaced. An [adapter](Options::adapter) becomes part of the result.
///
/// The plan is not changed afterwards, so give [`Options::samples`] like the data that it will meet. A model that
/// takes text or sound is also tried on some that is built in.
pub fn compile(
    model: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    options: &Options,
) -> Result<PlanSummary> {
    write_plan(model.as_ref(), destination.as_ref(), options)
}

/// As [`compile`] with [`Options::samples`].
pub fn compile_calibrated(
    model: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    samples: &Samples,
    options: &Options,
) -> Result<PlanSummary> {
    compile(model, destination, &options.clone().samples(samples.clone()))
}

fn write_plan(model: &Path, destination: &Path, options: &Options) -> Result<PlanSummary> {
    ensure!(
        options.samples.is_none() || !options.as_is,
        "{SAMPLES} changes a program, so it cannot go with {AS_IS}"
    );
    let options = &Options { merges_adapter: true, ..options.clone() };
    let inputs = Inputs::watch(options.adapter.as_deref().into_iter().chain([model]));
    let mut output = Folder::claim(destination, &folder::COMPILED, &inputs)?;
    let mut source = Source::open(model, Wanted::Any, options)?;
    ensure!(source.stored().is_none(), "{} is compiled already; give the original model", model.display());
    let chip = options.settings.chosen_chip();
    options.settings.note_unknown_chip(chip);
    let mut copies = text_files(&source)?;
    let mut job = source.job(options)?;
    if job.samples.is_empty() {
        job = source.with_built_in_samples(job, options)?;
    }
    if let Source::Graph(graph) = &source {
        let copy = |content| TextFile { name: folder::STAGED_MODEL, content, is_editable: false };
        copies.extend(graph.staged_model()?.map(copy));
    }
    let is_speech = matches!(source, Source::Speech(_));
    let (program, language, interface) = match source {
        Source::Graph(graph) => (Program::new(job.functions.clone()), None, Some(graph.interface)),
        Source::Language(model) => (model.program, Some(model.limits), None),
        Source::Speech(model) => (model.program, None, None),
    };
    let mut writer = Writer::new(&mut output)?;
    // The disk would be idle while the plan is made.
    let plan = beside(|| writer.write_portable_weights(&program), || job.plan(chip, &options.settings))?;
    let contents = Contents { program, plan, language, is_speech, interface };
    let draft = writer.finish(&contents, &copies)?;
    output.refuse_inputs(&inputs)?;
    output.replace(draft)?;
    Ok(summarise(&contents.plan))
}

/// Does `work` on this thread and `chore` on another.
fn beside<T>(
    chore: impl FnOnce() -> mil::Result<()> + Send,
    work: impl FnOnce() -> mil::Result<T>,
) -> mil::Result<T> {
    thread::scope(|scope| {
        let started = thread::Builder::new().spawn_scoped(scope, chore);
        let chore = started.map_err(|error| mil::Error::system(format!("cannot start a thread: {error}")))?;
        let result = work()?;
        chore.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(result)
    })
}

/// The tokenizer and its settings, if the model reads or writes text.
fn text_files(source: &Source) -> mil::Result<Vec<TextFile>> {
    let folder = match source {
        Source::Graph(graph) => graph.text_folder.as_ref(),
        Source::Language(model) => Some(&model.folder),
        Source::Speech(model) => Some(&model.folder),
    };
    let Some(folder) = folder else { return Ok(Vec::new()) };
    // Better to learn of a missing tokenizer now than on the machine that the folder is for.
    Tokenizer::load(folder)?;
    // The weights are bound to the tokenizer. The other files are settings, which people change on purpose.
    let file = |(name, content)| TextFile {
        name,
        content: mil::Bytes::new(content),
        is_editable: name != TOKENIZER_FILE,
    };
    Ok(anekit_models::text_files(folder)?.into_iter().map(file).collect())
}

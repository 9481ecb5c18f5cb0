//! Compiling a model to a folder.

use std::path::Path;

use anekit_formats::files;
use anekit_formats::output::{Folder, Inputs};
use anekit_mil::ensure;
use anekit_models::{TEXT_FILES, TOKENIZER_FILE, Tokenizer, Wanted};
use anekit_runtime::folder::{self, Contents, TextFile};
use anekit_runtime::summarise;

use crate::source::Source;
use crate::{Options, PlanSummary, Result, Samples};

/// Compiles any model that [`Model::load`](crate::Model::load) takes, or a language model, into `destination`.
///
/// This needs no Mac. [`Model::load`](crate::Model::load) and [`LanguageModel::load`](crate::LanguageModel::load)
/// open the result on any device. `destination` must be new, empty or an earlier result, of which only the files
/// that anekit wrote are replaced.
pub fn compile(
    model: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    options: &Options,
) -> Result<PlanSummary> {
    write_plan(model.as_ref(), destination.as_ref(), None, options)
}

/// As [`compile`], with scales chosen by running the model on `samples`.
///
/// Values that fp16 could not hold are carried times a power of two, and a layer that no scale suits stays on the
/// host. Products lose the scaling that they otherwise do at run time, which makes them faster, and are then safe
/// for activations up to four times the largest in the samples.
pub fn compile_calibrated(
    model: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    samples: &Samples,
    options: &Options,
) -> Result<PlanSummary> {
    write_plan(model.as_ref(), destination.as_ref(), Some(samples), options)
}

fn write_plan(
    model: &Path,
    destination: &Path,
    samples: Option<&Samples>,
    options: &Options,
) -> Result<PlanSummary> {
    ensure!(
        options.adapter.is_none(),
        "a compiled folder cannot hold an adapter; give the adapter when loading the original model"
    );
    let inputs = Inputs::watch([model]);
    let mut output = Folder::claim(destination, &folder::COMPILED, &inputs)?;
    let mut source = Source::open(model, Wanted::Any, options)?;
    ensure!(source.stored().is_none(), "{} is compiled already; give the original model", model.display());
    let chip = options.settings.chosen_chip();
    options.settings.note_unknown_chip(chip);
    let text_files = text_files(&source)?;
    if let Some(samples) = samples {
        samples.fit(&mut source)?;
    }
    let job = source.job()?;
    let planning = job.plan_options(chip, &options.settings);
    let plan = match samples {
        Some(samples) => samples.plan(&source, &job, planning, options)?,
        None => job.plan_with(&planning)?,
    };
    let contents = match source {
        Source::Graph(graph) => {
            let program = anekit_mil::Program::new(job.functions);
            Contents { program, plan, language: None, interface: Some(graph.interface) }
        }
        Source::Language(model) => {
            Contents { program: model.program, plan, language: Some(model.limits), interface: None }
        }
    };
    let draft = folder::draft(&mut output, &contents, &text_files)?;
    output.refuse_inputs(&inputs)?;
    output.replace(draft)?;
    Ok(summarise(&contents.plan))
}

/// The tokenizer and its settings, if the model reads text.
fn text_files(source: &Source) -> anekit_mil::Result<Vec<TextFile>> {
    let folder = match source {
        Source::Graph(graph) => graph.text_folder.as_ref(),
        Source::Language(model) => Some(&model.folder),
    };
    let Some(folder) = folder else { return Ok(Vec::new()) };
    // Better to learn of a missing tokenizer now than on the machine that the folder is for.
    Tokenizer::load(folder)?;
    let mut found = Vec::new();
    for &name in TEXT_FILES.iter().filter(|name| folder.join(name).is_file()) {
        // The weights are bound to the tokenizer. The other files are settings, which people change on purpose.
        found.push(TextFile {
            name,
            content: files::map(&folder.join(name))?,
            is_editable: name != TOKENIZER_FILE,
        });
    }
    Ok(found)
}

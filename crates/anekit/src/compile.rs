//! Compiling a model to a folder.

use std::path::Path;

use anekit_compiler::Plan;
use anekit_formats::output::{Folder, Inputs};
use anekit_mil::ensure;
use anekit_models::Wanted;

use crate::source::Source;
use crate::{Chip, Options, Result, Samples, folder, runtime};

/// What a model was compiled to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanSummary {
    /// The chip that the plan is for.
    pub chip: Chip,
    /// Each engine program's folder, relative to the compiled folder.
    pub programs: Vec<String>,
    /// The ways to call the plan: `main`, or `prefill` and `decode` for a language model.
    pub entries: Vec<EntrySummary>,
}

/// One way to call a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EntrySummary {
    /// The entry's name.
    pub name: String,
    /// How many programs the engine runs in one call.
    pub dispatches: usize,
    /// The share of the multiply-adds that the engine does.
    pub engine_mac_fraction: f64,
    /// The ops that run on the host.
    pub host_ops: Vec<HostOp>,
}

/// An op that runs on the host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostOp {
    /// Its layer, or its result's name.
    pub name: String,
    /// Its kind, such as `gather`.
    pub op: String,
    /// Why the engine does not run it.
    pub reason: String,
}

impl PlanSummary {
    pub(crate) fn of(plan: &Plan) -> Self {
        let entries = plan.entries.iter().map(|entry| EntrySummary {
            name: entry.name.clone(),
            dispatches: entry.dispatches(),
            engine_mac_fraction: entry.engine_mac_fraction(),
            host_ops: entry
                .host_ops()
                .map(|op| HostOp { name: op.name.clone(), op: op.op.clone(), reason: op.reason.clone() })
                .collect(),
        });
        Self {
            chip: Chip(plan.chip),
            programs: (0..plan.programs.len()).map(folder::program_folder).collect(),
            entries: entries.collect(),
        }
    }
}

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
    let source = Source::open(model, Wanted::Any, options)?;
    ensure!(source.plan.is_none(), "{} is compiled already; give the original model", model.display());
    let chip = runtime::chosen_chip(options);
    runtime::note_unknown_chip(chip, options);
    // Better to learn of a missing tokenizer now than on the machine that the folder is for.
    source.text_folder.as_deref().map(anekit_models::Tokenizer::load).transpose()?;
    let options = &samples.map_or(Ok(options.clone()), |samples| samples.with_shapes(&source, options))?;
    let (job, portable) = if source.language.is_some() {
        (source.language_job()?, source.program.functions.clone())
    } else {
        let fixed = source.fixed_graph(options)?;
        (source.graph_job(&fixed, options), vec![anekit_mil::Function { name: "main".into(), ..fixed }])
    };
    let planning = job.plan_options(chip, options);
    let plan = match samples {
        Some(samples) => samples.plan(&source, job, planning, options)?,
        None => job.plan_with(&planning)?,
    };
    let draft = folder::draft(&mut output, portable, &source, &plan)?;
    output.refuse_inputs(&inputs)?;
    output.replace(draft)?;
    Ok(PlanSummary::of(&plan))
}

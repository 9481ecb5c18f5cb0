//! `anekit estimate`.

use std::path::PathBuf;

use anekit::{EstimateOptions, Loss, Route, TrainingRun};

use super::AdapterFlag;
use crate::console::print_line;
use crate::failure::Outcome;
use crate::inputs::SampleFlag;
use crate::lora::LoraFlags;
use crate::report::ReportFlag;
use crate::settings::{Settings, given};

#[derive(clap::Args)]
#[command(mut_group("LoraFlags", |group| group.requires("lora")))]
pub struct Arguments {
    /// A MIL, Core ML or ONNX file, a Hugging Face id or folder, a compiled folder, or a language or speech model's config.json
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
    /// Cost a MIL program as it is written, without lowering
    #[arg(long)]
    as_is: bool,
    /// The interface that calls the engine: in-memory or e5rt
    #[arg(long, default_value_t)]
    route: Route,
    /// Also count copying the inputs into surfaces and the outputs out of them
    #[arg(long)]
    host_copy: bool,
    /// For a language model, cost a token after this many others [default: 0]
    #[arg(long, value_name = "N", conflicts_with = "train")]
    position: Option<usize>,
    #[command(flatten)]
    samples: SampleFlag,
    #[command(flatten)]
    report: ReportFlag,
    /// Cost a training step. MODEL may then also be tiny, stories110m or a config.json
    #[arg(long, conflicts_with_all = ["as_is", "input"])]
    train: bool,
    /// Tokens in a training sequence [default: as for train]
    #[arg(long, value_name = "N", requires = "train")]
    seq: Option<usize>,
    /// Sequences in a training batch [default: as for train]
    #[arg(long, value_name = "N", requires = "train")]
    batch: Option<usize>,
    /// Batches whose gradients make one step [default: 1]
    #[arg(long, value_name = "N", requires = "train")]
    accumulate: Option<usize>,
    /// Cost the training of a LoRA adapter
    #[arg(long, value_name = "RANK", requires = "train")]
    lora: Option<usize>,
    /// With answers, cost sequences that hold several conversations [default: all]
    #[arg(long, value_name = "all|answers", requires = "train")]
    loss: Option<Loss>,
    #[command(flatten)]
    new_adapter: LoraFlags,
}

impl Arguments {
    fn training_run(&self) -> TrainingRun {
        let mut run = given(TrainingRun::new(&self.model), self.seq, TrainingRun::sequence);
        run = given(run, self.batch, TrainingRun::batch);
        run = given(run, self.accumulate, TrainingRun::accumulate);
        run = given(run, self.loss, TrainingRun::loss);
        self.new_adapter.apply(given(run, self.lora, TrainingRun::lora))
    }
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let report = arguments.report.claim(&[&arguments.model])?;
    let options =
        arguments.samples.options(arguments.adapter.options(settings.options()).as_is(arguments.as_is))?;
    let counted = EstimateOptions::new().route(arguments.route).host_copy(arguments.host_copy);
    let counted = given(counted, arguments.position, EstimateOptions::position);
    let estimate = if arguments.train {
        anekit::estimate_training(&arguments.training_run(), &options, &counted)?
    } else {
        anekit::estimate(&arguments.model, &options, &counted)?
    };
    report.save(|| estimate.to_html())?;
    if settings.json { print_line(estimate.to_json()) } else { print_line(estimate) }
}

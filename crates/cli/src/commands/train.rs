//! `anekit train`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anekit::{Device, Event, Loss, Progress, TrainingRun, TrainingSummary};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde_json::json;

use super::SpecialTokensFlag;
use crate::console::{Reporter, print_line, say};
use crate::failure::{Failure, Outcome};
use crate::lora::LoraFlags;
use crate::settings::{Settings, given};
use crate::signals::Stop;

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// A Hugging Face id or folder; or, for random weights, tiny, stories110m or a config.json
    #[arg(long, short)]
    model: PathBuf,
    /// Text; or JSON rows with `text`, `messages`, or `prompt` and `completion`; or a folder with train.jsonl and
    /// perhaps valid.jsonl
    #[arg(long, value_name = "FILE|DIR", required_unless_present = "dry_run")]
    data: Option<PathBuf>,
    /// Learn all the tokens, or only the assistant's [default: answers for rows with a `prompt`, else all]
    #[arg(long, value_name = "all|answers")]
    loss: Option<Loss>,
    /// The folder for the model, its checkpoint and its metrics
    #[arg(long, short, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// The step at which the run ends [default: 1000, unless there are --epochs]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Passes over the data, each in a new order. With --steps too, the run ends at whichever comes first
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Tokens in a sequence [default: 256, or up to 1024 to hold whole conversations; capped by the model]
    #[arg(long, value_name = "N")]
    seq: Option<usize>,
    /// Sequences in a batch [default: enough for 256 tokens; 512 for a small new model]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Batches whose gradients make one step [default: 1]
    #[arg(long, value_name = "N")]
    accumulate: Option<usize>,
    /// The peak learning rate [default: 0.2 over a new model's width; 3e-4 for LoRA; else 3e-5]
    #[arg(long, value_name = "X")]
    lr: Option<f32>,
    /// Steps over which the rate rises to its peak [default: a fifth of them, at most 200]
    #[arg(long, value_name = "N")]
    warmup: Option<usize>,
    /// The largest norm of the gradient, or 0 for no limit [default: 1]
    #[arg(long, value_name = "X")]
    clip: Option<f32>,
    /// AdamW's weight decay [default: 0.1 for a new model, else 0]
    #[arg(long, value_name = "X")]
    weight_decay: Option<f32>,
    /// Freeze the model and train a LoRA adapter
    #[arg(long, value_name = "RANK")]
    lora: Option<usize>,
    #[command(flatten)]
    adapter: LoraFlags,
    /// A tokenizer that fits the vocabulary [default: the model's; one token a byte for a new model]
    #[arg(long, value_name = "ID|DIR")]
    tokenizer: Option<PathBuf>,
    /// Decides the random weights and the order of the data [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// The share at the end of the data that is held out [default: 0.05]
    #[arg(long, value_name = "FRACTION")]
    validation: Option<f32>,
    /// A file to validate on, in place of a share of the data
    #[arg(long, value_name = "FILE")]
    validation_data: Option<PathBuf>,
    /// The most batches that one validation scores [default: 16]
    #[arg(long, value_name = "N")]
    validation_batches: Option<usize>,
    /// Steps between checkpoints [default: 500]
    #[arg(long, value_name = "N")]
    save_every: Option<usize>,
    /// Continue the run in DIR, with its settings
    #[arg(long)]
    resume: bool,
    /// Replace the run in DIR, when this one first saves
    #[arg(long)]
    overwrite: bool,
    /// Compile and report, without making weights, training or writing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    special_tokens: SpecialTokensFlag,
}

impl Arguments {
    fn training_run(&self) -> TrainingRun {
        let mut run =
            TrainingRun::new(&self.model).resume(self.resume).overwrite(self.overwrite).dry_run(self.dry_run);
        run = given(run, self.data.as_ref(), TrainingRun::data);
        run = given(run, self.out.as_ref(), TrainingRun::out);
        run = given(run, self.steps, TrainingRun::steps);
        run = given(run, self.epochs, TrainingRun::epochs);
        run = given(run, self.loss, TrainingRun::loss);
        run = given(run, self.seq, TrainingRun::sequence);
        run = given(run, self.batch, TrainingRun::batch);
        run = given(run, self.accumulate, TrainingRun::accumulate);
        run = given(run, self.lr, TrainingRun::learning_rate);
        run = given(run, self.warmup, TrainingRun::warmup);
        run = given(run, self.clip, TrainingRun::clip);
        run = given(run, self.weight_decay, TrainingRun::weight_decay);
        run = given(run, self.lora, TrainingRun::lora);
        run = self.adapter.apply(run);
        run = given(run, self.validation_data.as_ref(), TrainingRun::validation_data);
        run = given(run, self.tokenizer.as_ref(), TrainingRun::tokenizer);
        run = given(run, self.seed, TrainingRun::seed);
        run = given(run, self.validation, TrainingRun::validation);
        run = given(run, self.validation_batches, TrainingRun::validation_batches);
        given(run, self.save_every, TrainingRun::save_every)
    }
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let stop =
        Stop::listen().map_err(|error| Failure::System(format!("cannot listen for Ctrl-C: {error}")))?;
    let mut display = Display::new();
    let bar = display.bar.clone();
    let reporter = Reporter::default();
    let options = arguments.special_tokens.options(settings.options()).on_event(move |event| match event {
        Event::Note(_) => bar.suspend(|| reporter.show(event)),
        _ => reporter.show(event),
    });
    let summary = anekit::train_language_model(&arguments.training_run(), &options, |progress| {
        let is_stopping = stop.is_asked();
        display.show(progress);
        if !is_stopping {
            return ControlFlow::Continue(());
        }
        display.bar.suspend(|| say(format_args!("note: saving step {} before stopping", progress.step)));
        ControlFlow::Break(())
    });
    display.bar.finish_and_clear();
    let summary = summary?;
    if settings.json {
        print_line(as_json(&summary))?;
    } else if arguments.dry_run {
        print_line(as_text(&summary, None))?;
    } else {
        print_line(as_text(&summary, arguments.out.as_deref()))?;
    }
    if summary.interrupted {
        say("note: to go on, run the same command with --resume, and without --overwrite");
        std::process::exit(INTERRUPTED);
    }
    Ok(())
}

/// A bar on a terminal; elsewhere, a line now and then.
struct Display {
    bar: ProgressBar,
    last_line: Instant,
}

impl Display {
    const LINE_INTERVAL: Duration = Duration::from_secs(10);

    fn new() -> Self {
        let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}, {eta} left");
        Self {
            bar: ProgressBar::hidden().with_style(style.expect("the template is valid")),
            last_line: Instant::now(),
        }
    }

    fn show(&mut self, progress: &Progress) {
        let message = format!("loss {:.3}, {:.0} tokens/s", progress.outcome.loss, progress.tokens_per_s);
        let is_first = self.bar.length().is_none();
        self.bar.set_length(progress.steps as u64);
        self.bar.set_position(progress.step as u64);
        if is_first {
            self.bar.reset_eta();
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        if self.bar.is_hidden() && self.last_line.elapsed() >= Self::LINE_INTERVAL {
            say(format_args!("step {}/{}: {message}", progress.step, progress.steps));
            self.last_line = Instant::now();
        }
        self.bar.set_message(message);
    }
}

fn as_json(summary: &TrainingSummary) -> serde_json::Value {
    let cost = summary.cost.as_ref();
    json!({
        "steps": summary.steps,
        "skipped_steps": summary.skipped_steps,
        "interrupted": summary.interrupted,
        "first_loss": summary.first_loss,
        "last_loss": summary.last_loss,
        "first_validation_loss": summary.first_validation_loss,
        "validation_loss": summary.validation_loss,
        "step_ms": summary.step_ms,
        "tokens_per_step": summary.tokens_per_step,
        "parameters": summary.parameters,
        "compiles": cost.map_or(0, |cost| cost.compiles),
        "dispatches_per_step": cost.map_or(0, |cost| cost.dispatches),
        "engine_mac_fraction": cost.map_or(0.0, |cost| cost.engine_mac_fraction),
        "host_bytes_per_step": cost.map_or(0, |cost| cost.host_bytes),
        "device": summary.device.to_string(),
    })
}

fn as_text(summary: &TrainingSummary, written: Option<&Path>) -> String {
    let TrainingSummary { parameters, tokens_per_step, device, steps, skipped_steps, .. } = summary;
    let mut lines = vec![format!("{parameters} parameters, {tokens_per_step} tokens a step, on {device}")];
    if let Some(cost) = &summary.cost {
        lines.push(format!(
            "{} compiles; each step has {} dispatches, {} of host copies and {:.2}% of its multiply-adds on the engine",
            cost.compiles,
            cost.dispatches,
            HumanBytes(cost.host_bytes),
            cost.engine_mac_fraction * 100.0
        ));
    }
    if let Some(ms) = summary.step_ms {
        let whose = if *device == Device::Sim { " in the simulator" } else { "" };
        lines.push(format!("{steps} steps of {ms:.1} ms{whose}, {skipped_steps} skipped"));
    }
    let losses = [
        ("training", summary.first_loss, summary.last_loss),
        ("validation", summary.first_validation_loss, summary.validation_loss),
    ];
    for (name, first, last) in losses {
        let from = first.map_or_else(String::new, |first| format!(", from {first:.4}"));
        lines.extend(last.map(|last| format!("{name} loss {last:.4}{from}")));
    }
    lines.extend(written.map(|folder| format!("wrote {}", folder.display())));
    lines.join("\n")
}

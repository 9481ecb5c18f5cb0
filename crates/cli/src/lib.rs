//! The `anekit` command, for its binary and for the Python package. This crate is not a stable interface.
//!
//! It only presents; the logic is in the library.

mod arrays;
mod commands;
mod console;
mod escapes;
mod failure;
mod flags;
mod inputs;
mod lora;
mod output;
mod pictures;
mod profile;
mod report;
mod settings;
mod signals;

use std::ffi::OsString;

use clap::Parser;
use commands::{
    bench, cache, chat, check, compile, doctor, embed, estimate, generate, inspect, merge, models,
    perplexity, rerank, run, train, transcribe, verify,
};
use failure::Failure;
use settings::Settings;

/// Run neural networks directly on the Apple Neural Engine, on a simulator of it, or on the CPU.
#[derive(Parser)]
#[command(name = "anekit", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Stream a language model's answer to a prompt
    Generate(generate::Arguments),
    /// Talk with a language model
    Chat(chat::Arguments),
    /// Score a text with a language model
    Perplexity(perplexity::Arguments),
    /// Compile a model for a chip, into a folder
    Compile(compile::Arguments),
    /// Run a MIL file or a compiled folder on arrays
    Run(run::Arguments),
    /// Train or fine-tune a language model on text or conversations
    Train(Box<train::Arguments>),
    /// Add a LoRA adapter into its model, as a new Hugging Face folder
    Merge(merge::Arguments),
    /// Turn sentences into vectors
    Embed(embed::Arguments),
    /// Score how well texts answer a query
    Rerank(rerank::Arguments),
    /// Write down speech, as text or subtitles
    Transcribe(transcribe::Arguments),
    /// Say whether a chip will take a model
    Check(check::Arguments),
    /// Run the engine beside the CPU, and name where they first part
    Verify(verify::Arguments),
    /// Predict a model's time and energy on a chip
    Estimate(estimate::Arguments),
    /// Measure this machine's Neural Engine or CPU
    Bench(bench::Arguments),
    /// Describe a MIL, Core ML, ONNX, GGUF, weight, HWX or E5 file, or an MLX folder
    Inspect(inspect::Arguments),
    /// Report this machine's chip and runtime, and test them
    Doctor(doctor::Arguments),
    /// Show or empty the cache of plans
    Cache(cache::Arguments),
    /// List or remove downloaded models
    Models(models::Arguments),
    /// Serve OpenAI's HTTP API
    Serve(commands::serve::Arguments),
    /// Print a shell's completion script
    Completions(commands::completions::Arguments),
}

/// The commands and their flags, for completion scripts and for tests that walk them.
pub fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

/// Runs a command line and gives its exit code. `launcher` is what starts this command in a child process.
pub fn run(launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let Cli { command, settings } = match Cli::try_parse_from(["anekit".into()].iter().chain(&arguments)) {
        Ok(cli) => cli,
        Err(help_or_mistake) => {
            let _ = help_or_mistake.print();
            return help_or_mistake.exit_code() as u8;
        }
    };
    signals::survive_file_limits();
    let command_line = [launcher, arguments].concat();
    let outcome = match command {
        Command::Check(arguments) => check::run(arguments, &settings),
        _ if settings.chip.len() > 1 => {
            Err(Failure::Input("only check takes several chips; give --chip one".into()))
        }
        Command::Generate(arguments) => generate::run(arguments, &settings),
        Command::Chat(arguments) => chat::run(arguments, &settings),
        Command::Perplexity(arguments) => perplexity::run(arguments, &settings),
        Command::Compile(arguments) => compile::run(arguments, &settings),
        Command::Run(arguments) => run::run(arguments, &settings),
        Command::Train(arguments) => train::run(*arguments, &settings),
        Command::Merge(arguments) => merge::run(arguments, &settings),
        Command::Embed(arguments) => embed::run(arguments, &settings),
        Command::Rerank(arguments) => rerank::run(arguments, &settings),
        Command::Transcribe(arguments) => transcribe::run(arguments, &settings),
        Command::Verify(arguments) => verify::run(arguments, &settings),
        Command::Estimate(arguments) => estimate::run(arguments, &settings),
        Command::Bench(arguments) => bench::run(arguments, &settings),
        Command::Inspect(arguments) => inspect::run(arguments, &settings),
        Command::Doctor(arguments) => doctor::run(arguments, &settings, &command_line),
        Command::Serve(arguments) => commands::serve::run(arguments, &settings),
        Command::Completions(arguments) => commands::completions::run(arguments),
        Command::Models(arguments) => models::run(arguments, &settings),
        Command::Cache(arguments) => cache::run(arguments, &settings),
    };
    outcome.map_or_else(report_failure, |()| 0)
}

/// Says what went wrong, and gives the exit code.
fn report_failure(failure: Failure) -> u8 {
    let (message, code) = match failure {
        Failure::AnswerIsNo => return 1,
        Failure::Input(message) => (message, 2),
        Failure::System(message) => (message, 3),
        Failure::OutputClosed => return 0,
    };
    console::say(format_args!("error: {message}"));
    code
}

//! The `anekit` command. It only presents; the logic is in the library.

mod arrays;
mod commands;
mod console;
mod failure;
mod settings;

use std::process::ExitCode;

use clap::Parser;

use commands::{chat, compile, generate, perplexity, run, train};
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
    /// Train or fine-tune a language model on a text
    Train(Box<train::Arguments>),
}

fn main() -> ExitCode {
    let Cli { command, settings } = Cli::parse();
    let outcome = match command {
        Command::Generate(arguments) => generate::run(arguments, &settings),
        Command::Chat(arguments) => chat::run(arguments, &settings),
        Command::Perplexity(arguments) => perplexity::run(arguments, &settings),
        Command::Compile(arguments) => compile::run(arguments, &settings),
        Command::Run(arguments) => run::run(arguments, &settings),
        Command::Train(arguments) => train::run(*arguments, &settings),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}

//! Streams a language model's answer. An argument names another model than the default.

use std::io::Write;
use std::ops::ControlFlow;

use anekit::{Event, GenerateOptions, LanguageModel, Options, Prompt};

fn main() -> anekit::Result<()> {
    let name = std::env::args().nth(1).unwrap_or(LanguageModel::DEFAULT.into());
    let options = Options::new().on_event(|event| {
        if let Event::Note(note) = event {
            eprintln!("{note}");
        }
    });
    let mut model = LanguageModel::load(name, &options)?;
    let mut stdout = std::io::stdout();
    let show = |text: &str| match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Ok(()) => ControlFlow::Continue(()),
        Err(_) => ControlFlow::Break(()),
    };
    let generation =
        model.stream(&Prompt::user("Why is the sky blue?"), &GenerateOptions::new().max_tokens(64), show)?;
    println!("\n({} tokens on {})", generation.tokens.len(), model.device());
    Ok(())
}

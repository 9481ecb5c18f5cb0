//! `anekit chat`.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::PathBuf;

use anekit::{LanguageModel, Message, Prompt};
use serde_json::json;

use super::generate::{GenerationFlags, refuse_oversized};
use crate::console::{print_line, say};
use crate::failure::{Failure, Outcome};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model, as for --model
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    named_model: Option<PathBuf>,
    #[command(flatten)]
    flags: GenerationFlags,
}

pub fn run(Arguments { named_model, mut flags }: Arguments, settings: &Settings) -> Outcome {
    if let Some(model) = named_model {
        flags.model.model = model;
    }
    let mut model = flags.load(settings.options())?;
    if !model.has_chat_template() {
        return Err(Failure::Input(
            "this model has no chat template; use an instruction-tuned model, or generate --raw".into(),
        ));
    }
    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        say("Type a message. /reset starts again; /exit or Ctrl-D ends.");
    }
    let mut messages = flags.opening();
    let mut transcript = flags.opening();
    while let Some(line) = read_line(is_interactive)? {
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/exit" | "/quit" => break,
            "/reset" => messages = flags.opening(),
            text => {
                let mut asked = [&messages[..], &[Message::new("user", text)]].concat();
                forget_oldest(&model, &mut asked, flags.opening().len())?;
                match flags.answer(&mut model, &Prompt::chat(asked.clone()), settings) {
                    Ok(generation) => {
                        asked.push(Message::new("assistant", generation.text));
                        transcript.extend_from_slice(&asked[asked.len() - 2..]);
                        messages = asked;
                    }
                    // One bad message should not end a person's conversation.
                    Err(Failure::Input(message)) if is_interactive => say(format_args!("error: {message}")),
                    Err(failure) => return Err(failure),
                }
            }
        }
    }
    if settings.json {
        let messages: Vec<_> = transcript
            .iter()
            .map(|message| json!({"role": message.role, "content": message.content}))
            .collect();
        print_line(json!({"messages": messages, "device": model.device().to_string()}))?;
    }
    Ok(())
}

fn read_line(is_interactive: bool) -> Outcome<Option<String>> {
    if is_interactive {
        write!(io::stderr(), "> ").map_err(Failure::of_output)?;
    }
    let unreadable =
        |cause: &dyn std::fmt::Display| Failure::Input(format!("cannot read the message: {cause}"));
    let mut line = Vec::new();
    let mut limited = io::stdin().lock().take(Prompt::MAX_BYTES as u64 + 1);
    if limited.read_until(b'\n', &mut line).map_err(|error| unreadable(&error))? == 0 {
        return Ok(None);
    }
    refuse_oversized(line.len())?;
    String::from_utf8(line).map(Some).map_err(|_| unreadable(&"it is not valid UTF-8"))
}

/// Drops the oldest exchanges until a quarter of the context is free for the answer.
fn forget_oldest(model: &LanguageModel, messages: &mut Vec<Message>, kept: usize) -> Outcome {
    let before = messages.len();
    while messages.len() > kept + 1
        && model
            .count_tokens(&Prompt::chat(messages.clone()))?
            .is_none_or(|count| count > model.context() * 3 / 4)
    {
        messages.drain(kept..kept + 2);
    }
    if messages.len() < before {
        say(format_args!(
            "note: forgot the {} oldest messages to fit the context; --context sets it",
            before - messages.len()
        ));
    }
    Ok(())
}

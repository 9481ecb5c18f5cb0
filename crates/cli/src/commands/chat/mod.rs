//! `anekit chat`.

mod conversation;
mod saved;
mod terminal;

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::PathBuf;

use anekit::{Finish, GenerateOptions, Generation, LanguageModel, Message, Prompt};
use conversation::Conversation;
use serde_json::json;

use super::generate::{GenerationFlags, refuse_oversized};
use crate::console::print_line;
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

struct Chat<'a> {
    model: LanguageModel,
    flags: GenerationFlags,
    options: GenerateOptions,
    settings: &'a Settings,
    conversation: Conversation,
    /// All that was said, which a new start does not clear.
    transcript: Vec<Message>,
}

pub fn run(Arguments { named_model, mut flags }: Arguments, settings: &Settings) -> Outcome {
    if let Some(model) = named_model {
        flags.model.model = model;
    }
    let options = flags.options()?;
    let model = flags.load(settings.options())?;
    if !model.has_chat_template() {
        return Err(Failure::Input(
            "this model has no chat template; use an instruction-tuned model, or generate --raw".into(),
        ));
    }
    let conversation = Conversation::of(flags.opening());
    let mut chat = Chat { model, options, settings, conversation, transcript: flags.opening(), flags };
    if io::stdin().is_terminal() {
        terminal::converse(&mut chat)?;
    } else {
        chat.answer_each_line()?;
    }
    if settings.json {
        let messages = saved::as_json(&chat.transcript);
        print_line(json!({"messages": messages, "device": chat.model.device().to_string()}))?;
    }
    Ok(())
}

impl Chat<'_> {
    fn answer_each_line(&mut self) -> Outcome {
        while let Some(line) = read_line()? {
            match line.trim_start_matches('\u{feff}').trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/reset" => self.conversation.reset(),
                text => _ = self.answer(text)?,
            }
        }
        Ok(())
    }

    /// After an error, or an answer that was stopped before it began, the conversation is as it was.
    fn answer(&mut self, text: &str) -> Outcome<Generation> {
        let question = Message::new("user", text);
        let mut conversation = self.conversation.clone();
        conversation.push(question.clone());
        let prompt = conversation.prompt(&self.model, |messages| self.flags.prompt(messages));
        let generation = self.flags.answer(&mut self.model, &prompt, &self.options, self.settings)?;
        if generation.finish != Finish::Stopped || !generation.text.is_empty() {
            conversation.push(generation.message());
            self.conversation = conversation;
            self.transcript.extend([question, generation.message()]);
        }
        Ok(generation)
    }
}

fn read_line() -> Outcome<Option<String>> {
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

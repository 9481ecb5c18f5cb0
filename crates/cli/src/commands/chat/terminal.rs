//! A chat with a person: line editing, commands, and a Ctrl-C that stops only the answer.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anekit::{Device, Finish, Generation, Message};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use signal_hook::consts::SIGINT;

use super::{Chat, Conversation, saved};
use crate::console::say;
use crate::failure::{Failure, Outcome};

const HISTORY: usize = 1000;
const HELP: &str = "\
/system TEXT  Set the system message. Alone it shows the message, and `/system off` removes it
/save FILE    Save the conversation
/load FILE    Go on from a saved conversation
/reset        Start again, with the same system message
/help         Show this
/exit         End the chat, as Ctrl-D does

Up and Down recall what you typed, and Ctrl-R searches it. Alt-Enter starts a new line.
Ctrl-C stops an answer, or clears the line.";

pub fn converse(chat: &mut Chat) -> Outcome {
    let unusable = |error| Failure::System(format!("cannot read from the terminal: {error}"));
    let mut editor = editor().map_err(unusable)?;
    let is_interrupted = Arc::<AtomicBool>::default();
    signal_hook::flag::register(SIGINT, is_interrupted.clone()).map_err(|error| unusable(error.into()))?;
    chat.options = chat.options.clone().cancel_on(is_interrupted.clone()).separate_reasoning(true);

    say("Type a message. /help lists the commands; /exit or Ctrl-D ends.");
    loop {
        let outcome = match editor.readline("> ") {
            Ok(line) => {
                is_interrupted.store(false, Ordering::Relaxed);
                obey(chat, line.trim())
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => {
                say("/exit or Ctrl-D ends the chat.");
                continue;
            }
            Err(ReadlineError::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                Err(Failure::Input("that line is not UTF-8; set the terminal to it".into()))
            }
            Err(error) => return Err(unusable(error)),
        };
        match outcome {
            Ok(ControlFlow::Continue(())) => {}
            Ok(ControlFlow::Break(())) => return Ok(()),
            // One failure should not end a person's conversation.
            Err(Failure::Input(message) | Failure::System(message)) => say(format_args!("error: {message}")),
            Err(failure) => return Err(failure),
        }
    }
}

fn editor() -> rustyline::Result<DefaultEditor> {
    // The prompt goes to the terminal itself, since stdout may be a file that is to get only the answers.
    let config =
        Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).max_history_size(HISTORY)?;
    let mut editor = DefaultEditor::with_config(config.build())?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    Ok(editor)
}

fn obey(chat: &mut Chat, line: &str) -> Outcome<ControlFlow<()>> {
    let (word, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let argument = argument.trim();
    match word {
        "" => {}
        "/exit" | "/quit" | "/reset" | "/help" if !argument.is_empty() => {
            return Err(Failure::Input(format!("{word} takes nothing after it")));
        }
        "/exit" | "/quit" => return Ok(ControlFlow::Break(())),
        "/help" | "/?" => say(HELP),
        "/reset" => {
            chat.conversation.reset();
            say("Started again.");
        }
        "/system" => set_system(chat, argument),
        "/save" => {
            let messages = chat.conversation.messages();
            saved::save(&path(word, argument)?, &messages)?;
            say(format_args!("Saved {} messages.", messages.len()));
        }
        "/load" => {
            let messages = saved::load(&path(word, argument)?)?;
            say(format_args!("Loaded {} messages.", messages.len()));
            chat.transcript.extend_from_slice(&messages);
            chat.conversation = Conversation::of(messages);
        }
        _ if is_command(word) => {
            return Err(Failure::Input(format!("there is no command {word}; /help lists them")));
        }
        _ => {
            let generation = chat.answer(line)?;
            say(summary(&generation, chat.model.device()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// A message may well start with a path, or with a comment of some code.
fn is_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| name.chars().all(|letter| letter.is_ascii_alphabetic()))
}

fn set_system(chat: &mut Chat, text: &str) {
    let system = &mut chat.conversation.system;
    match text {
        "" => say(system.as_ref().map_or("There is no system message.", |message| &message.content)),
        "off" => {
            *system = None;
            say("Removed the system message.");
        }
        _ => {
            *system = Some(Message::new("system", text));
            chat.transcript.extend(system.clone());
            say("Set the system message.");
        }
    }
}

/// No shell has read this, but people write it as they would for one.
fn path(command: &str, argument: &str) -> Outcome<PathBuf> {
    let name = argument.trim_matches(['"', '\'']);
    if name.is_empty() {
        return Err(Failure::Input(format!("name a file, as in {command} chat.json")));
    }
    Ok(match name.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => name.into(),
    })
}

fn summary(generation: &Generation, device: Device) -> String {
    let stopped = if generation.finish == Finish::Stopped { "stopped after " } else { "" };
    let count = generation.tokens.len();
    let unit = if count == 1 { "token" } else { "tokens" };
    let speed =
        generation.decode_tokens_per_s.map_or(String::new(), |speed| format!(", {speed:.1} tokens/s"));
    format!("[{stopped}{count} {unit}{speed} on {device}]")
}

//! Results go to stdout; notes, warnings and progress go to stderr.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};

use anekit::Event;
use anekit_mil::Message;
use indicatif::{ProgressBar, ProgressStyle};

use crate::escapes::escape;
use crate::failure::{Failure, Outcome};
use crate::flags::as_flag;

const LAYOUT: &[char] = &['\n', '\t'];

/// Prints text in which names from files may stand, so any control characters are escaped.
pub fn print(text: impl Display) -> Outcome {
    write_out(&escape(&Message::of(text).spelt(as_flag), LAYOUT))
}

pub fn print_line(text: impl Display) -> Outcome {
    print(format_args!("{text}\n"))
}

/// Prints a model's own text, which a file or a pipe must get as it is.
pub fn print_verbatim(text: &str) -> Outcome {
    if io::stdout().is_terminal() { write_out(&escape(text, &['\n', '\t', '\r'])) } else { write_out(text) }
}

fn write_out(text: &str) -> Outcome {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(Failure::of_output)
}

/// Writes a line to stderr, escaped as by [`print()`]. If that fails there is nowhere left to say so.
pub fn say(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape(&Message::of(text).spelt(as_flag), LAYOUT));
}

/// Writes a model's thoughts to stderr as they come, and faintly on a terminal.
pub fn say_faintly(text: &str) {
    let text = escape(text, LAYOUT);
    let _ = if io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        write!(io::stderr(), "\x1b[2m{text}\x1b[0m")
    } else {
        write!(io::stderr(), "{text}")
    };
}

/// Shows the library's events, with a bar for whatever is in progress.
#[derive(Default)]
pub struct Reporter {
    current: Mutex<Option<(String, ProgressBar)>>,
}

impl Reporter {
    pub fn show(&self, event: Event) {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let say_beside_bar = |line| {
            let bar = current.as_ref().map_or_else(ProgressBar::hidden, |(_, bar)| bar.clone());
            bar.suspend(|| say(line))
        };
        let (label, done, total, counter) = match event {
            Event::Download { file, done, total, .. } => {
                (format!("downloading {file}"), done, total, "{bytes}/{total_bytes} {bytes_per_sec} {eta}")
            }
            Event::Compile { done, total, .. } => {
                ("loading programs".into(), done as u64, total as u64, "{pos}/{len}")
            }
            Event::Convert { done, total, .. } => {
                ("converting weights".into(), done, total, "{percent}% {eta}")
            }
            Event::Lower { done, total, .. } => ("lowering".into(), done as u64, total as u64, "{pos}/{len}"),
            Event::Note(note) => return say_beside_bar(format!("note: {note}")),
            Event::Warning(warning) => return say_beside_bar(format!("warning: {warning}")),
            _ => return,
        };
        // Work of one kind may come again, as when the guard has a plan made anew.
        if current.as_ref().is_none_or(|(shown, bar)| *shown != label || (bar.is_finished() && done < total))
        {
            let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counter}"))
                .expect("the template is valid");
            let bar =
                ProgressBar::new(total).with_style(style).with_message(label.clone()).with_position(done);
            // Without a terminal there is no bar, but a long wait still deserves a word.
            if bar.is_hidden() && matches!(event, Event::Download { .. }) {
                say(format_args!("{label} ({})", indicatif::HumanBytes(total)));
            }
            *current = Some((label, bar));
        }
        if let Some((_, bar)) = &*current {
            bar.set_length(total);
            bar.set_position(done);
            if done >= total {
                bar.finish_and_clear();
            }
        }
    }
}

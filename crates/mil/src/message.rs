//! Sentences that name a caller's settings without knowing what the caller calls them.
//!
//! One setting is `Options::context` in Rust, `context=` in Python and `--context` on the command line. So the
//! library never writes a flag. It formats a [`Setting`], and the front end spells that:
//!
//! ```
//! use anekit_mil::{Setting, message};
//!
//! const CONTEXT: Setting = Setting::new("context");
//! let advice = message!("raise {CONTEXT}, or use {}", Setting::new("device").to("cpu"));
//! assert_eq!(advice.to_string(), "raise `context`, or use `device: cpu`");
//! assert_eq!(advice.spelt(|setting| format!("--{}", setting.name())), "raise --context, or use --device");
//! ```
//!
//! `message!`, `invalid!`, `bail!` and `ensure!` keep the settings of whatever they format, other messages and errors
//! included. `format!` does not: it leaves Rust's spelling in a plain string.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::{self, Write};

/// One of the caller's settings, as a message names it, perhaps with a value to give it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    name: &'static str,
    value: Option<Cow<'static, str>>,
}

impl Setting {
    #[doc(hidden)]
    pub const fn new(name: &'static str) -> Self {
        Self { name, value: None }
    }

    #[doc(hidden)]
    pub const fn with(name: &'static str, value: &'static str) -> Self {
        Self { name, value: Some(Cow::Borrowed(value)) }
    }

    #[doc(hidden)]
    pub fn to(&self, value: impl fmt::Display) -> Self {
        Self { name: self.name, value: Some(value.to_string().into()) }
    }

    /// The name of the Rust method or argument that sets it, such as `layers_per_program`.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The value that the message speaks of, such as `cpu` for `device`.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref()
    }
}

thread_local! {
    /// The setting whose name is being written. A `Formatter` carries only text, and a mark inside the text could be
    /// forged by a file's name, so this is how a [`Message`] learns that a piece of it is a setting.
    static BEING_WRITTEN: RefCell<Option<Setting>> = const { RefCell::new(None) };
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match &self.value {
            Some(value) => format!("`{}: {value}`", self.name),
            None => format!("`{}`", self.name),
        };
        BEING_WRITTEN.set(Some(self.clone()));
        let written = f.write_str(&text);
        BEING_WRITTEN.set(None);
        written
    }
}

/// Text in which the settings are still data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Setting(Setting),
}

impl Message {
    /// What `text` displays, with the settings that it formats.
    pub fn of(text: impl fmt::Display) -> Self {
        let mut message = Self::default();
        write!(message, "{text}").expect("a message takes any text");
        message
    }

    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.0.iter().filter_map(|part| match part {
            Part::Setting(setting) => Some(setting),
            Part::Text(_) => None,
        })
    }

    /// The text, with each setting in a front end's words.
    pub fn spelt(&self, spell: impl Fn(&Setting) -> String) -> String {
        let mut spelt = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => spelt.push_str(text),
                Part::Setting(setting) => spelt.push_str(&spell(setting)),
            }
        }
        spelt
    }
}

impl Write for Message {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if let Some(setting) = BEING_WRITTEN.take() {
            self.0.push(Part::Setting(setting));
        } else if let Some(Part::Text(last)) = self.0.last_mut() {
            last.push_str(text);
        } else {
            self.0.push(Part::Text(text.into()));
        }
        Ok(())
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for part in &self.0 {
            match part {
                Part::Text(text) => f.write_str(text)?,
                Part::Setting(setting) => setting.fmt(f)?,
            }
        }
        Ok(())
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self(vec![Part::Text(text)])
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_string().into()
    }
}

/// As `format!`, but gives a [`Message`].
#[macro_export]
macro_rules! message {
    ($($message:tt)+) => { $crate::Message::of(format_args!($($message)+)) };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Context, Result, invalid};

    const SHAPE: Setting = Setting::new("shape");

    fn as_flag(setting: &Setting) -> String {
        format!("--{}", setting.name())
    }

    #[test]
    fn a_users_text_is_never_taken_for_a_setting() {
        let input = "`shape`";
        assert_eq!(message!("input {input} needs {SHAPE}").spelt(as_flag), "input `shape` needs --shape");
    }

    #[test]
    fn settings_survive_context_and_nesting() {
        let inner: Result<()> = Err(invalid!("drop {SHAPE}"));
        let outer = invalid!("{}; or not", inner.at(|| "model.onnx").unwrap_err());
        assert_eq!(outer.message().spelt(as_flag), "model.onnx: drop --shape; or not");
    }

    #[test]
    fn a_setting_in_a_plain_string_leaves_no_trace() {
        let plain = SHAPE.to_string();
        assert_eq!(message!("{plain}").settings().count(), 0);
    }
}

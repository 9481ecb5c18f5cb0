//! A conversation in a file: JSON, with messages in OpenAI's form.

use std::path::Path;

use anekit::{Message, Prompt};
use anekit_formats::files;
use serde_json::{Value, json};

use crate::failure::{Failure, Outcome};
use crate::output;

const FORMAT: &str = "anekit-chat";
const VERSION: u64 = 1;
const FIELDS: [&str; 3] = ["role", "content", "reasoning_content"];

pub fn as_json(messages: &[Message]) -> Value {
    let one = |message: &Message| {
        let mut object = json!({"role": message.role, "content": message.content});
        if let Some(reasoning) = &message.reasoning {
            object["reasoning_content"] = reasoning.as_str().into();
        }
        object
    };
    messages.iter().map(one).collect()
}

pub fn save(path: &Path, messages: &[Message]) -> Outcome {
    let has_content = path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0);
    if has_content && !read(path).is_ok_and(|old| old["format"] == FORMAT) {
        let name = path.display();
        return Err(Failure::Input(format!(
            "{name} exists, and is no saved conversation; choose another name"
        )));
    }
    let file = output::claim(Some(path), "name", &[])?.expect("it has a path");
    let saved = json!({"format": FORMAT, "version": VERSION, "messages": as_json(messages)});
    Ok(file.write(format!("{saved:#}\n").as_bytes())?)
}

/// Takes a bare list of messages too, and any object that has `messages`.
pub fn load(path: &Path) -> Outcome<Vec<Message>> {
    let refuse = |problem: &str| Failure::Input(format!("{} {problem}", path.display()));
    let saved = read(path)?;
    if saved["format"] == FORMAT && saved["version"] != VERSION {
        return Err(refuse(&format!(
            "has the version {}, which is unknown; upgrade anekit",
            saved["version"]
        )));
    }
    let list = saved.get("messages").unwrap_or(&saved).as_array();
    let list = list.ok_or_else(|| refuse("has no list of `messages`; name a file that /save wrote"))?;
    let numbered = |(index, object)| {
        message(object).map_err(|problem| refuse(&format!("has a message ({index}) {problem}")))
    };
    (1..).zip(list).map(numbered).collect()
}

fn read(path: &Path) -> Outcome<Value> {
    let name = path.display();
    let text = files::read_start(path, Prompt::MAX_BYTES)?;
    if text.len() > Prompt::MAX_BYTES {
        return Err(Failure::Input(format!("{name} is over {} MiB; shorten it", Prompt::MAX_BYTES >> 20)));
    }
    serde_json::from_str(&text).map_err(|error| {
        Failure::Input(format!("{name} is not JSON ({error}); name a file that /save wrote"))
    })
}

fn message(object: &Value) -> Result<Message, String> {
    let (Some(role), Some(content)) = (object["role"].as_str(), object["content"].as_str()) else {
        return Err("without a string `role` and a string `content`; give it both".into());
    };
    let mut fields = object.as_object().into_iter().flatten();
    if let Some((key, _)) = fields.find(|(key, value)| !FIELDS.contains(&key.as_str()) && !value.is_null()) {
        return Err(format!("with the field {key:?}, which a chat cannot use; remove it"));
    }
    let mut message = Message::new(role, content);
    message.reasoning = object["reasoning_content"].as_str().map(String::from);
    Ok(message)
}

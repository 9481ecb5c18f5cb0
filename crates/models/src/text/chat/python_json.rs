//! The `tojson` filter of transformers: Python's `json.dumps`, whose spacing models were trained on.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// More than any JSON that was parsed can have.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;

struct Writer {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    after_item: String,
    after_key: String,
}

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if indent > Some(MAX_INDENT) {
        return Err(refusal("the indent is too large"));
    }
    let [after_item, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| refusal("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let ensure_ascii = flag("ensure_ascii")?;
    let sort_keys = flag("sort_keys")?;
    options.assert_all_used()?;
    let mut writer = Writer { text: String::new(), ensure_ascii, sort_keys, indent, after_item, after_key };
    writer.value(value, 0)?;
    Ok(writer.text)
}

/// With the filter's defaults.
pub fn dumps(value: &serde_json::Value) -> String {
    let defaults = Kwargs::from_iter::<[(&str, Value); 0]>([]);
    tojson(&Value::from(Serde(value)), defaults).expect("parsed JSON can be written")
}

/// Python's `str`. It differs from the library's own text for floats that are very small or very large.
pub fn text_of(value: &Value) -> String {
    if value.is_number()
        && !value.is_integer()
        && let Ok(number) = f64::try_from(value.clone())
        // Rust turns to an exponent where Python does, but writes it without a sign or a second digit.
        && let Some((digits, exponent)) = format!("{number:?}").split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    value.to_string()
}

fn refusal(reason: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson: {reason}"))
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(refusal("the value is nested too deeply")),
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.text += &text_of(value),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth)?,
            kind => return Err(refusal(&format!("JSON has no {kind} value"))),
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.after_item;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string());
                self.text += &self.after_key;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if letter <= '~' || !self.ensure_ascii {
                self.text.push(letter);
            } else {
                self.text
                    .extend(letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}

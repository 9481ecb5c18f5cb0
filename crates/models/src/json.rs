//! JSON settings files. Reading a key takes it out, so whatever is left was not understood.

use std::path::Path;

use anekit_mil::{Context, Result, bail, ensure, invalid};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::files;

/// The largest count that a config may give, far above any real model's.
pub const MAX_SIZE: usize = 1 << 24;

#[derive(Default)]
pub struct Keys(pub Map<String, Value>);

impl Keys {
    pub fn read(path: &Path) -> Result<Self> {
        let parsed = match serde_json::from_str(&files::read_text(path)?) {
            Ok(Value::Object(map)) => Ok(Self(map)),
            Ok(_) => Err(invalid!("expected a JSON object; restore the file")),
            Err(error) => Err(invalid!("not valid JSON ({error}); restore the file")),
        };
        parsed.at(|| path.display())
    }

    pub fn read_optional(path: &Path) -> Result<Option<Self>> {
        files::is_listed(path).then(|| Self::read(path)).transpose()
    }

    /// The key's value, unless it is missing or null.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| invalid!("`{key}`: {error}"))
    }

    /// Whether the key is written as null, which for some keys differs from leaving it out.
    pub fn is_null(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(Value::is_null)
    }

    pub fn flag(&mut self, key: &str, default: bool) -> Result<bool> {
        // Python takes None for false.
        let default = default && !self.is_null(key);
        Ok(self.take(key)?.unwrap_or(default))
    }

    pub fn size(&mut self, key: &str, limit: usize) -> Result<Option<usize>> {
        match self.take::<usize>(key)? {
            Some(size) if size == 0 || size > limit => bail!("`{key}` must be from 1 to {limit}, not {size}"),
            size => Ok(size),
        }
    }

    pub fn size_or(&mut self, key: &str, default: usize) -> Result<usize> {
        Ok(self.size(key, MAX_SIZE)?.unwrap_or(default))
    }

    /// A number that is above zero and finite, in fp32 too.
    pub fn positive(&mut self, key: &str) -> Result<Option<f64>> {
        let Some(number) = self.take::<f64>(key)? else { return Ok(None) };
        ensure!(number > 0.0 && (number as f32).is_normal(), "`{key}` must be above 0, not {number:?}");
        Ok(Some(number))
    }

    /// Takes out a key, and tells whether it held anything but null, an empty list or `neutral`.
    pub fn departs_from(&mut self, key: &str, neutral: impl Into<Value>) -> bool {
        match (self.0.shift_remove(key).unwrap_or_default(), neutral.into()) {
            (Value::Null, _) => false,
            (Value::Array(items), _) => !items.is_empty(),
            (Value::Number(number), Value::Number(neutral)) => number.as_f64() != neutral.as_f64(),
            (value, neutral) => value != neutral,
        }
    }
}

/// Names for a one-line message: the first few, and how many more there are.
pub fn name_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 8;
    let names: Vec<_> = names.into_iter().map(|name| format!("`{}`", name.as_ref().escape_debug())).collect();
    match names.len() {
        0..=SHOWN => names.join(", "),
        count => format!("{} and {} more", names[..SHOWN].join(", "), count - SHOWN),
    }
}

//! Foundation's nested collections as plain Rust values, so that reading them needs no Objective-C.

use objc2::runtime::AnyObject;
use objc2_foundation::{NSArray, NSDictionary, NSNumber, NSString};

/// Deeper than anything we read, and the end of a collection that holds itself.
const DEEPEST: usize = 8;

#[derive(Clone, PartialEq)]
pub enum Property {
    Text(String),
    Number(i64),
    List(Vec<Property>),
    Table(Vec<(String, Property)>),
    Other,
}

/// What was expected and not found.
pub type Found<T> = Result<T, String>;

impl Property {
    /// Needs an autorelease pool.
    pub fn read(object: &AnyObject) -> Self {
        Self::read_at(object, 0)
    }

    fn read_at(object: &AnyObject, depth: usize) -> Self {
        if let Some(text) = object.downcast_ref::<NSString>() {
            Self::Text(text.to_string())
        } else if let Some(number) = object.downcast_ref::<NSNumber>() {
            Self::Number(number.as_i64())
        } else if depth == DEEPEST {
            Self::Other
        } else if let Some(list) = object.downcast_ref::<NSArray>() {
            Self::List(
                (0..list.len()).map(|index| Self::read_at(&list.objectAtIndex(index), depth + 1)).collect(),
            )
        } else if let Some(table) = object.downcast_ref::<NSDictionary>() {
            let keys = table.allKeys();
            let entries = (0..keys.len()).filter_map(|index| {
                let key = keys.objectAtIndex(index);
                let name = key.downcast_ref::<NSString>()?.to_string();
                Some((name, Self::read_at(&*table.objectForKey(&key)?, depth + 1)))
            });
            let mut entries: Vec<_> = entries.collect();
            entries.sort_by(|(left, _), (right, _)| left.cmp(right));
            Self::Table(entries)
        } else {
            Self::Other
        }
    }

    pub fn get(&self, key: &str) -> Found<&Self> {
        let Self::Table(entries) = self else { return Err(format!("there is no dictionary to hold {key}")) };
        let entry = entries.iter().find(|(name, _)| name == key);
        entry.map(|(_, value)| value).ok_or_else(|| format!("{key} is missing"))
    }

    pub fn text(&self, key: &str) -> Found<&str> {
        match self.get(key)? {
            Self::Text(text) => Ok(text),
            _ => Err(format!("{key} is not a string")),
        }
    }

    pub fn count(&self, key: &str) -> Found<usize> {
        self.get(key)?.as_count().ok_or_else(|| format!("{key} is not a number from 0 up"))
    }

    pub fn list(&self, key: &str) -> Found<&[Self]> {
        match self.get(key)? {
            Self::List(items) => Ok(items),
            _ => Err(format!("{key} is not an array")),
        }
    }

    pub fn table(&self, key: &str) -> Found<&[(String, Self)]> {
        match self.get(key)? {
            Self::Table(entries) => Ok(entries),
            _ => Err(format!("{key} is not a dictionary")),
        }
    }

    /// Whether requests made for one set of model attributes suit another.
    pub fn has_same_ports(&self, other: &Self) -> bool {
        ["ANEFModelDescription", "NetworkStatusList"].iter().all(|key| self.get(key) == other.get(key))
    }

    pub fn as_count(&self) -> Option<usize> {
        match self {
            Self::Number(number) => usize::try_from(*number).ok(),
            _ => None,
        }
    }
}

/// JSON, for the plain names that attributes hold.
impl std::fmt::Display for Property {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Number(number) => write!(f, "{number}"),
            Self::List(items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(","))
            }
            Self::Table(entries) => {
                let entries: Vec<_> = entries.iter().map(|(key, value)| format!("{key:?}:{value}")).collect();
                write!(f, "{{{}}}", entries.join(","))
            }
            Self::Other => f.write_str("null"),
        }
    }
}

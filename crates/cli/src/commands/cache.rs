//! `anekit cache`.

use anekit::{Cache, CacheEntry};
use indicatif::HumanBytes;
use serde_json::json;

use crate::console::print_line;
use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_enum, default_value = "list")]
    action: Action,
}

#[derive(Clone, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show the entries, the most recently used first
    List,
    /// Remove them all
    Clear,
}

pub fn run(Arguments { action }: Arguments, settings: &Settings) -> Outcome {
    let total = |entries: &[CacheEntry]| entries.iter().map(|entry| entry.bytes).sum::<u64>();
    let cache = Cache::open()?;
    let mut entries = cache.entries()?;
    let mut removed = Vec::new();
    if action == Action::Clear {
        cache.clear()?;
        removed = std::mem::replace(&mut entries, cache.entries()?);
    }
    let folder = cache.folder().display().to_string();
    if settings.json {
        let describe = |entry: &CacheEntry| {
            json!({
                "kind": entry.kind,
                "description": entry.description,
                "bytes": entry.bytes,
                "path": entry.path.to_string_lossy(),
            })
        };
        return print_line(json!({
            "folder": folder,
            "entries": entries.iter().map(describe).collect::<Vec<_>>(),
            "bytes": total(&entries),
            "limit": cache.limit(),
            "removed": removed.len(),
        }));
    } else if action == Action::Clear {
        return print_line(format_args!(
            "removed {} entries, {}, from {folder}",
            removed.len(),
            HumanBytes(total(&removed))
        ));
    }
    for entry in &entries {
        print_line(format_args!(
            "{:>11}  {:<10}  {}",
            HumanBytes(entry.bytes).to_string(),
            entry.kind,
            entry.description
        ))?;
    }
    print_line(format_args!(
        "{} entries, {} of {}, in {folder}",
        entries.len(),
        HumanBytes(total(&entries)),
        HumanBytes(cache.limit())
    ))
}

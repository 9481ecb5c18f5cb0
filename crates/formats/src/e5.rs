//! E5, the list of dispatches that Apple's compiler writes: a FlatBuffer whose schema is not published.
//!
//! We have never seen a real one. So this walks any FlatBuffer, following a field only where what it leads to
//! is well formed, and reads meaning from the strings alone.

use std::collections::{BTreeMap, HashSet};

use anekit_mil::{Result, ensure, invalid};
use serde::Serialize;

use crate::view::View;

/// The largest file that is walked. Those reported have a few kilobytes.
pub const MAX_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 64;
/// Bytes examined for each byte of the file, beyond which its parts must overlap.
const EFFORT: usize = 64;
const BUILD_KEYS: [&str; 3] = ["built-for-profiling", "input-file-path", "on-device-compilation"];

/// What can be read from an E5 file without its schema.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct E5 {
    /// How many tables the FlatBuffer has.
    pub tables: usize,
    /// Its distinct strings, in the order in which they are reached.
    pub strings: Vec<String>,
    /// The compiler's notes: each known key with the string after it.
    pub build_info: BTreeMap<String, String>,
    /// The operations that the symbols name.
    pub dispatches: Vec<E5Dispatch>,
}

/// An operation of an [`E5`], from a symbol such as `main__Op0_AneInference`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct E5Dispatch {
    /// The function that it is in.
    pub function: String,
    /// Its position there.
    pub index: u32,
    /// What runs it, such as `AneInference` or `BnnsCpuInference`.
    pub kind: String,
}

/// Whether the file starts with a table. An E5 has no magic number, so this is the last kind to try.
pub fn recognises(bytes: &[u8]) -> bool {
    root(View::new(bytes, "the file")).is_some()
}

pub fn read(bytes: &[u8]) -> Result<E5> {
    ensure!(bytes.len() <= MAX_BYTES, "it is over {} MiB, the limit for an E5 file", MAX_BYTES >> 20);
    let file = View::new(bytes, "the file");
    let root = root(file)
        .ok_or_else(|| invalid!("it is truncated, or not a FlatBuffer: it does not start with a table"))?;
    // Every field of the root is reported to be an offset.
    for field in root.fields(file) {
        let offset = u64::from(file.u32(field)?);
        if offset.is_multiple_of(4) {
            file.part(field + offset, 4, "a part of the root table")?;
        }
    }
    let mut walk =
        Walk { seen: HashSet::new(), strings: Vec::new(), tables: 0, effort: EFFORT * bytes.len() };
    walk.table(file, root, 0)?;
    let is_key = |text: &str| BUILD_KEYS.contains(&text) || text.starts_with("espressoc-");
    let pairs = walk.strings.windows(2).filter(|pair| is_key(pair[0]) && !is_key(pair[1]));
    let mut dispatches: Vec<_> = walk.strings.iter().filter_map(|symbol| dispatch(symbol)).collect();
    dispatches.sort();
    dispatches.dedup();
    let mut listed = HashSet::new();
    Ok(E5 {
        tables: walk.tables,
        build_info: pairs.map(|pair| (pair[0].into(), pair[1].into())).collect(),
        strings: walk.strings.iter().filter(|&&text| listed.insert(text)).map(|&text| text.into()).collect(),
        dispatches,
    })
}

fn dispatch(symbol: &str) -> Option<E5Dispatch> {
    let (function, rest) = symbol.rsplit_once("__Op")?;
    let (index, kind) = rest.split_once('_')?;
    let kind = kind.split("__").next().filter(|kind| !kind.is_empty())?;
    Some(E5Dispatch { function: function.into(), index: index.parse().ok()?, kind: kind.into() })
}

#[derive(Clone, Copy)]
struct Table {
    at: u64,
    length: u64,
    vtable: u64,
    slots: u64,
}

fn root(buffer: View) -> Option<Table> {
    Table::at(buffer, buffer.u32(0).ok().filter(|&at| at >= 4)?.into()).filter(|table| table.is_sound(buffer))
}

impl Table {
    fn at(buffer: View, at: u64) -> Option<Self> {
        let vtable = at.checked_add_signed(-i64::from(buffer.u32(at).ok()? as i32))?;
        let size = u64::from(buffer.u16(vtable).ok()?);
        let length = u64::from(buffer.u16(vtable + 2).ok()?);
        let fits = buffer.part(vtable, size, "").is_ok() && buffer.part(at, length, "").is_ok();
        let is_aligned = at.is_multiple_of(4) && vtable.is_multiple_of(2) && size.is_multiple_of(2);
        (fits && is_aligned && vtable != at && size >= 4 && length >= 4).then(|| Self {
            at,
            length,
            vtable,
            slots: size / 2 - 2,
        })
    }

    fn offsets(self, buffer: View) -> impl Iterator<Item = u64> {
        (0..self.slots).filter_map(move |slot| {
            buffer.u16(self.vtable + 4 + 2 * slot).ok().filter(|&offset| offset != 0).map(u64::from)
        })
    }

    fn is_sound(self, buffer: View) -> bool {
        self.offsets(buffer).all(|offset| (4..self.length).contains(&offset))
    }

    /// The positions of the fields that could be offsets.
    fn fields(self, buffer: View) -> impl Iterator<Item = u64> {
        self.offsets(buffer)
            .filter(move |offset| offset.is_multiple_of(4) && offset + 4 <= self.length)
            .map(move |offset| self.at + offset)
    }
}

struct Walk<'a> {
    /// The addresses of the tables and vectors already followed.
    seen: HashSet<usize>,
    strings: Vec<&'a str>,
    tables: usize,
    effort: usize,
}

impl<'a> Walk<'a> {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.effort =
            self.effort.checked_sub(bytes).ok_or_else(|| invalid!("it is damaged: its parts overlap"))?;
        Ok(())
    }

    fn table(&mut self, buffer: View<'a>, table: Table, depth: usize) -> Result<()> {
        self.tables += 1;
        table.fields(buffer).try_for_each(|field| self.follow(buffer, field, depth + 1).map(drop))
    }

    /// Takes a field for an offset, and says whether it leads to anything.
    fn follow(&mut self, buffer: View<'a>, field: u64, depth: usize) -> Result<bool> {
        ensure!(depth <= MAX_DEPTH, "its tables nest more than {MAX_DEPTH} deep, which is the limit");
        self.spend(4)?;
        let at = field + u64::from(buffer.u32(field)?);
        if at <= field || !at.is_multiple_of(4) {
            return Ok(false);
        }
        let Ok(length) = buffer.u32(at) else {
            return Ok(false);
        };
        let start = at + 4;
        let length = u64::from(length);
        if let Some(text) = self.string(&buffer.bytes[start as usize..], length as usize)? {
            // One character looks just like a vector of one offset. Such offsets are mostly small.
            let is_vector =
                length == 1 && buffer.u32(start).is_ok() && self.follow(buffer, start, depth + 1)?;
            self.strings.extend((!is_vector || text.starts_with(char::is_alphabetic)).then_some(text));
            return Ok(true);
        }
        if !self.seen.insert(buffer.bytes.as_ptr().addr() + at as usize) {
            return Ok(true);
        }
        if let Some(table) = Table::at(buffer, at) {
            self.spend(table.slots as usize)?;
            if table.is_sound(buffer) {
                return self.table(buffer, table, depth).map(|()| true);
            }
        }
        let Ok(content) = buffer.part(start, length, "a vector") else { return Ok(false) };
        // A section's content seems to be a FlatBuffer of its own.
        self.spend(content.bytes.len().min(1 << 16) / 16)?;
        if let Some(inner) = root(content).filter(|inner| inner.slots > 0) {
            return self.table(content, inner, depth).map(|()| true);
        }
        let mut found = 0;
        if buffer.part(start, 4 * length, "").is_ok() {
            while found < length && self.follow(buffer, start + 4 * found, depth + 1)? {
                found += 1;
            }
        }
        Ok(found > 0)
    }

    /// The string of `length` bytes at the start of `rest`, if that is text with a zero after it.
    fn string(&mut self, rest: &'a [u8], length: usize) -> Result<Option<&'a str>> {
        let legible =
            rest.iter().take(length).take_while(|&&byte| byte >= b' ' || byte.is_ascii_whitespace()).count();
        self.spend(legible)?;
        ensure!(
            legible == length || legible < rest.len() || legible < 4,
            "it is truncated: it ends within a string"
        );
        let is_string = legible == length && length > 0 && rest.get(length) == Some(&0);
        Ok(if is_string { str::from_utf8(&rest[..legible]).ok() } else { None })
    }
}

//! Reads the rows of JSON data one at a time: one on each line, or all in one array.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anekit_mil::{Context, Error, Result, ensure, invalid};
use anekit_models::files::TextReader;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::Value;

const MOST_ROW_BYTES: usize = 64 << 20;

pub type OnRow<'a> = &'a mut dyn FnMut(Value) -> Result<()>;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Text,
    Lines,
    Array,
}

impl Layout {
    /// Goes by the file's name, or if that says nothing, by `head`, the start of its content.
    pub fn of(path: &Path, head: &str, is_whole: bool) -> Self {
        let head = head.trim_start();
        let json = if head.starts_with('[') { Self::Array } else { Self::Lines };
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match extension.as_str() {
            "jsonl" | "ndjson" | "json" => json,
            "txt" => Self::Text,
            _ if begins_with_row(head, is_whole) => json,
            _ => Self::Text,
        }
    }
}

/// Whether `head` begins with an array of objects, or with a line that is one object.
fn begins_with_row(head: &str, is_whole: bool) -> bool {
    let (row, parsed) = match head.strip_prefix('[').map(str::trim_start) {
        Some(rows) => (rows, IgnoredAny::deserialize(&mut serde_json::Deserializer::from_str(rows))),
        None => {
            let line = head.split('\n').next().unwrap_or_default();
            (line, serde_json::from_str(line))
        }
    };
    // A long row may run past the end of `head`.
    let is_cut = !is_whole && head.ends_with(row);
    row.starts_with('{') && parsed.map_or_else(|error| is_cut && error.is_eof(), |_| true)
}

pub fn read_lines(path: &Path, text: impl Iterator<Item = Result<String>>, on_row: OnRow) -> Result<()> {
    let mut reader = BufReader::new(TextReader::new(text));
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        if (&mut reader).take(MOST_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line).map_err(unwrap)? == 0 {
            break;
        }
        read_line(&line, on_row).at(|| format!("{}: line {number}", path.display()))?;
    }
    Ok(())
}

fn read_line(line: &[u8], on_row: OnRow) -> Result<()> {
    ensure!(
        line.len() <= MOST_ROW_BYTES,
        "it is over {} MiB; write one document on each line",
        MOST_ROW_BYTES >> 20
    );
    let line = line.trim_ascii_end();
    if line.is_empty() {
        return Ok(());
    }
    on_row(serde_json::from_slice(line).map_err(|error| {
        invalid!(
            "not valid JSON at column {}; write one whole object on each line, or all of them in one array",
            error.column()
        )
    })?)
}

pub fn read_array(path: &Path, text: impl Iterator<Item = Result<String>>, on_row: OnRow) -> Result<()> {
    let row_bytes = Cell::new(0);
    let limited = text.map(|piece| {
        let piece = piece?;
        row_bytes.set(row_bytes.get() + piece.len());
        ensure!(
            row_bytes.get() <= MOST_ROW_BYTES,
            "{} has a row of over {} MiB; split it into several",
            path.display(),
            MOST_ROW_BYTES >> 20
        );
        Ok(piece)
    });
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(TextReader::new(limited)));
    let mut number = 0;
    let mut refusal = None;
    let visit = |row| {
        number += 1;
        row_bytes.set(0);
        refusal = on_row(row).at(|| format!("{}: row {number}", path.display())).err();
        refusal.is_none()
    };
    let parsed = parser.deserialize_seq(EachRow(visit)).and_then(|()| parser.end());
    match (refusal, parsed) {
        (Some(refusal), _) => Err(refusal),
        (None, Err(error)) if error.is_io() => Err(unwrap(error.into())),
        (None, Err(error)) => Err(invalid!(
            "{}: not valid JSON ({error}); write one array of objects, or one object on each line",
            path.display()
        )),
        (None, Ok(())) => Ok(()),
    }
}

/// Hands over each element of an array as it is parsed, for as long as the function says to go on.
struct EachRow<F>(F);

impl<'de, F: FnMut(Value) -> bool> Visitor<'de> for EachRow<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut rows: A) -> Result<(), A::Error> {
        while let Some(row) = rows.next_element()? {
            if !self.0(row) {
                return Err(de::Error::custom("the row was refused"));
            }
        }
        Ok(())
    }
}

/// The error that a [`TextReader`] carries.
fn unwrap(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::system(error.to_string()))
}

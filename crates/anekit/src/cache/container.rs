//! An entry's file: a line that describes it, a line of JSON, some aligned runs of bytes, and a CRC-32.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use anekit_mil::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: &str = "anekit cache 1: ";
const ALIGNMENT: usize = 64;

pub fn write(
    mut file: &File,
    description: &str,
    content: &impl Serialize,
    parts: &[&[u8]],
) -> io::Result<()> {
    let lengths: Vec<_> = parts.iter().map(|part| part.len()).collect();
    let header = format!(
        "{MAGIC}{}\n{}\n",
        description.replace('\n', " "),
        serde_json::to_string(&(content, lengths))?
    );
    let mut checksum = crc32fast::Hasher::new();
    for part in [header.as_bytes()].iter().chain(parts) {
        for bytes in [*part, &[0; ALIGNMENT][..part.len().next_multiple_of(ALIGNMENT) - part.len()]] {
            checksum.update(bytes);
            file.write_all(bytes)?;
        }
    }
    file.write_all(&checksum.finalize().to_le_bytes())
}

pub fn description(path: &Path) -> Option<String> {
    let line = BufReader::new(File::open(path).ok()?.take(4096)).lines().next()?.ok()?;
    line.strip_prefix(MAGIC).map(String::from)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Option<(T, Vec<Bytes>)> {
    let bytes = anekit_formats::files::map(path).ok()?;
    let (body, checksum) = bytes.split_last_chunk()?;
    if !body.starts_with(MAGIC.as_bytes()) || crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
        return None;
    }
    let mut lines = body.split_inclusive(|&byte| byte == b'\n');
    let (description, json) = (lines.next()?, lines.next()?);
    let (content, lengths): (T, Vec<usize>) = serde_json::from_slice(json).ok()?;
    let mut end = description.len() + json.len();
    let part = |length| {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start.checked_add(length)?;
        bytes.window(start, length)
    };
    Some((content, lengths.into_iter().map(part).collect::<Option<_>>()?))
}

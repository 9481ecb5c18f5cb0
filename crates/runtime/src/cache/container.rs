//! An entry's file: a line that describes it, a line of JSON, some aligned runs of bytes, and a CRC-32.
//!
//! A plan holds a model's weights, which are too many to check at every start. So a file that is known to be whole
//! is sealed: the last six digits of its modification time are set from its checksum. Any write breaks the seal, as
//! does a file system with a coarser clock, and then the whole file is checked.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anekit_mil::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: &str = "anekit cache 1: ";
const ALIGNMENT: usize = 64;
/// The nanoseconds in a millisecond.
const SEALS: u32 = 1_000_000;

/// Also marks the entry as used now.
fn seal(file: &File, checksum: u32) -> io::Result<()> {
    let now = Duration::from_millis(UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
    file.set_modified(UNIX_EPOCH + now + Duration::from_nanos((checksum % SEALS).into()))
}

fn is_sealed(file: &File, checksum: u32) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.mtime_nsec() as u32 % SEALS == checksum % SEALS)
}

pub fn write(
    mut file: &File,
    description: &str,
    content: &impl Serialize,
    parts: &[Bytes],
) -> io::Result<()> {
    let lengths: Vec<_> = parts.iter().map(|part| part.len()).collect();
    let header = format!(
        "{MAGIC}{}\n{}\n",
        description.replace('\n', " "),
        serde_json::to_string(&(content, lengths))?
    );
    let mut checksum = crc32fast::Hasher::new();
    let mut append = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes)
    };
    for part in [Bytes::new(header)].iter().chain(parts) {
        part.stream(&mut append)?;
        append(&[0; ALIGNMENT][..part.len().next_multiple_of(ALIGNMENT) - part.len()])?;
    }
    let checksum = checksum.finalize();
    file.write_all(&checksum.to_le_bytes())?;
    // The seal must not reach the disk before the content. An entry that cannot have one is checked in full.
    let _ = file.sync_data().and_then(|()| seal(file, checksum));
    Ok(())
}

pub fn description(path: &Path) -> Option<String> {
    let line = BufReader::new(File::open(path).ok()?.take(4096)).lines().next()?.ok()?;
    line.strip_prefix(MAGIC).map(String::from)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Option<(T, Vec<Bytes>)> {
    let bytes = anekit_formats::files::map(path).ok()?;
    let file = File::open(path).ok()?;
    let (body, checksum) = bytes.split_last_chunk()?;
    let checksum = u32::from_le_bytes(*checksum);
    let is_whole = is_sealed(&file, checksum) || crc32fast::hash(body) == checksum;
    if !is_whole || !body.starts_with(MAGIC.as_bytes()) {
        return None;
    }
    // A cache that is read-only still serves.
    let _ = seal(&file, checksum);
    let mut lines = body.split_inclusive(|&byte| byte == b'\n');
    let description = lines.next()?;
    let json = lines.next()?;
    let (content, lengths): (T, Vec<usize>) = serde_json::from_slice(json).ok()?;
    let mut end = description.len() + json.len();
    let part = |length| {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start.checked_add(length)?;
        bytes.window(start, length)
    };
    Some((content, lengths.into_iter().map(part).collect::<Option<_>>()?))
}

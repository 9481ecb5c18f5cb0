//! Keeps large results out of the heap: they go to a temporary file that has no name, which is then mapped.
//!
//! The system can drop such pages whenever it needs the memory, and the file goes with its last mapping.

use std::io::{self, BufWriter, Write};

use crate::{Bytes, Error, Result};

/// Fewer bytes than this are not worth a file.
const WORTH_A_FILE: usize = 4 << 20;

/// What `write` writes, which is about `length` bytes.
pub fn spool(length: usize, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Bytes> {
    let written = if length < WORTH_A_FILE { in_memory(length, write) } else { in_file(write) };
    written.map_err(|error| {
        Error::system(format!(
            "cannot write {} MB of weights to a temporary file in {}: {error}; make room there, or set TMPDIR to \
             another folder",
            length.div_ceil(1 << 20),
            std::env::temp_dir().display()
        ))
    })
}

fn in_memory(length: usize, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<Bytes> {
    let mut bytes = Vec::with_capacity(length);
    write(&mut bytes)?;
    Ok(Bytes::new(bytes))
}

fn in_file(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<Bytes> {
    let mut writer = BufWriter::with_capacity(1 << 20, tempfile::tempfile()?);
    write(&mut writer)?;
    let file = writer.into_inner()?;
    // SAFETY: the file has no name and this is its only descriptor, so nothing can change it.
    let mapping = unsafe { memmap2::Mmap::map(&file) }?;
    Ok(Bytes::mapped(mapping, None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spooled_file_keeps_its_content_when_its_pages_are_released() {
        let content: Vec<_> = (0..WORTH_A_FILE + 5).map(|index| (index % 251) as u8).collect();
        let bytes = spool(content.len(), |file| file.write_all(&content)).unwrap();
        assert!(*bytes == content);
        bytes.window(3, WORTH_A_FILE).unwrap().release();
        assert!(*bytes == content);
        assert_eq!(bytes.digest(), Bytes::new(content).digest());
    }

    #[test]
    fn a_full_disk_is_an_error_that_names_the_way_out() {
        let error = spool(WORTH_A_FILE, |_| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
        assert_eq!(error.kind(), crate::ErrorKind::System);
        assert!(error.to_string().contains("4 MB") && error.to_string().contains("TMPDIR"), "{error}");
    }
}

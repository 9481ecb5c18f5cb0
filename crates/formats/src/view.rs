//! Bounds-checked reading of little-endian fields.

use anekit_mil::{Result, invalid};

/// A part of a file, named for messages.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub bytes: &'a [u8],
    name: &'static str,
}

impl<'a> View<'a> {
    pub fn new(bytes: &'a [u8], name: &'static str) -> Self {
        Self { bytes, name }
    }

    pub fn part(self, start: u64, length: u64, name: &'static str) -> Result<Self> {
        let end = start.saturating_add(length);
        let range = usize::try_from(start).ok().zip(usize::try_from(end).ok());
        let bytes = range.and_then(|(start, end)| self.bytes.get(start..end)).ok_or_else(|| {
            invalid!(
                "it is truncated or damaged: {name} ends at byte {end} of {}, which has {}",
                self.name,
                self.bytes.len()
            )
        })?;
        Ok(Self { bytes, name })
    }

    fn field<const N: usize>(self, at: u64) -> Result<[u8; N]> {
        Ok(self.part(at, N as u64, "a field")?.bytes.try_into().expect("the part has N bytes"))
    }

    pub fn u16(self, at: u64) -> Result<u16> {
        self.field(at).map(u16::from_le_bytes)
    }

    pub fn u32(self, at: u64) -> Result<u32> {
        self.field(at).map(u32::from_le_bytes)
    }

    pub fn u64(self, at: u64) -> Result<u64> {
        self.field(at).map(u64::from_le_bytes)
    }

    /// The text from `at` to the next zero byte, and of at most `limit` bytes.
    pub fn text(self, at: u64, limit: usize) -> Result<String> {
        self.part(at, 0, "a name")?;
        let letters = self.bytes[at as usize..].iter().take(limit).take_while(|&&byte| byte != 0);
        Ok(String::from_utf8_lossy(&letters.copied().collect::<Vec<_>>()).into())
    }
}

//! The tokens of one data file, kept on disk.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anekit_mil::{Error, Result, ensure};

use super::documents::{Encoder, Part};
use super::settings::Loss;
use crate::names::LOSS;

const TOKEN_BYTES: usize = size_of::<u32>();
/// Set in a stored token that is only read, and whose prediction is no part of the loss.
const UNCOUNTED: u32 = 1 << 31;
/// The target that the loss leaves out.
pub const IGNORED: i32 = -1;

/// Some tokens in a row.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    pub length: usize,
}

impl Span {
    /// How much of a sequence it takes. Its last token is only a target.
    pub fn width(self) -> usize {
        self.length - 1
    }
}

/// Tokens that are read together, and the number of the row that they came from.
#[derive(Clone, Copy)]
pub struct Entry {
    pub row: usize,
    pub span: Span,
}

pub struct Tokens {
    pub path: PathBuf,
    /// It has no name, so it vanishes however the process ends.
    file: File,
    pub length: u64,
    /// A checksum of the tokens, so it covers the tokenizer too.
    pub fingerprint: u32,
    pub loss: Loss,
    /// With a loss on answers, the conversations.
    pub entries: Vec<Entry>,
    /// With a loss on answers, the numbers of the rows that have none.
    pub unanswered: Vec<usize>,
    pub has_conversations: bool,
}

impl Tokens {
    /// Without a `loss`, the file's first row decides it.
    pub fn read(path: &Path, encoder: Encoder, loss: Option<Loss>, scratch: &Path) -> Result<Self> {
        let failed = |error| Error::file("keep the data's tokens in", scratch, error);
        let mut writer = BufWriter::new(tempfile::tempfile_in(scratch).map_err(failed)?);
        let mut length = 0;
        let mut checksum = crc32fast::Hasher::new();
        let mut entries = Vec::new();
        let mut unanswered = Vec::new();
        let contents = encoder.file(path, loss, &mut |part| {
            let bytes: Vec<_> = match part {
                Part::Stream(tokens) => tokens.iter().flat_map(|token| token.to_le_bytes()).collect(),
                Part::Example { row, example } => {
                    entries.push(Entry { row, span: Span { start: length, length: example.tokens.len() } });
                    let stored = |(token, counts)| if counts { token } else { token | UNCOUNTED };
                    example
                        .tokens
                        .into_iter()
                        .zip(example.counts)
                        .map(stored)
                        .flat_map(u32::to_le_bytes)
                        .collect()
                }
                Part::Unanswered { row } => {
                    unanswered.push(row);
                    Vec::new()
                }
            };
            length += (bytes.len() / TOKEN_BYTES) as u64;
            checksum.update(&bytes);
            writer.write_all(&bytes).map_err(failed)
        })?;
        let file = writer.into_inner().map_err(|error| failed(error.into_error()))?;
        ensure!(
            length > 0 || unanswered.is_empty(),
            "no row of {} has an answer; give the answers the role \"assistant\", or use {}",
            path.display(),
            LOSS.to(Loss::All)
        );
        ensure!(length > 0, "{} is empty; name a file with text to learn", path.display());
        Ok(Self {
            path: path.into(),
            file,
            length,
            fingerprint: checksum.finalize(),
            loss: contents.loss,
            entries,
            unanswered,
            has_conversations: contents.has_conversations,
        })
    }

    /// Fills in what a model reads of a span, and what it is to predict from each of those tokens.
    pub fn fill(&self, span: Span, inputs: &mut [i32], targets: &mut [i32]) -> Result<()> {
        let mut bytes = vec![0; span.length * TOKEN_BYTES];
        let read = self.file.read_exact_at(&mut bytes, span.start * TOKEN_BYTES as u64);
        read.map_err(|error| Error::system(format!("cannot read the data's tokens back: {error}")))?;
        let stored: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        for (index, pair) in stored.windows(2).enumerate() {
            inputs[index] = (pair[0] & !UNCOUNTED) as i32;
            targets[index] = if pair[1] & UNCOUNTED == 0 { pair[1] as i32 } else { IGNORED };
        }
        Ok(())
    }
}

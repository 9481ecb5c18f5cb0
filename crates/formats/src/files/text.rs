//! Text files as people save them, read a piece at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anekit_mil::text::MAX_TEXT_BYTES;
use anekit_mil::{Error, Result, bail, ensure};
use encoding_rs::{Decoder, DecoderResult, UTF_8};

use super::{metadata, open, refuse_lfs_pointer};

const PIECE_BYTES: usize = 64 << 10;

/// The pieces of a file in UTF-8, or in UTF-16 with a byte order mark. The mark is dropped, and CRLF and CR
/// become LF. The file is read once from its start, so it may be a pipe.
pub struct TextFile<R = File> {
    path: PathBuf,
    reader: BufReader<R>,
    /// `None` once the file has ended or failed.
    decoder: Option<Decoder>,
    line: usize,
    /// The last piece ended in a CR, whose LF may begin the next.
    is_after_cr: bool,
}

impl TextFile {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::of(path, open(path)?))
    }
}

impl<R: Read> TextFile<R> {
    /// For a file that is open already. `path` is only for messages.
    pub fn of(path: &Path, bytes: R) -> Self {
        let reader = BufReader::with_capacity(PIECE_BYTES, bytes);
        Self { path: path.into(), reader, decoder: Some(UTF_8.new_decoder()), line: 1, is_after_cr: false }
    }

    fn read_piece(&mut self, mut decoder: Decoder) -> Result<String> {
        let bytes = self.reader.fill_buf().map_err(|error| Error::file("read", &self.path, error))?;
        if self.line == 1 {
            refuse_lfs_pointer(&self.path, bytes)?;
        }
        let is_last = bytes.is_empty();
        let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len()).expect("a piece is small");
        let mut text = String::with_capacity(room);
        let (outcome, read) = decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
        self.reader.consume(read);

        let text = self.with_line_feeds(text);
        let first_nul = text.find('\0');
        self.line += text[..first_nul.unwrap_or(text.len())].matches('\n').count();
        let path = self.path.display();
        let line = self.line;
        if first_nul.is_some() {
            bail!(
                "{path}: line {line} holds a NUL character, so the file is binary, damaged, or UTF-16 without a \
                 byte order mark; save it as UTF-8 text"
            );
        }
        if let DecoderResult::Malformed(..) = outcome {
            let encoding = decoder.encoding().name();
            bail!("{path}: line {line} is not valid {encoding}; save the file as UTF-8 text");
        }
        if !is_last {
            self.decoder = Some(decoder);
        }
        Ok(text)
    }

    fn with_line_feeds(&mut self, mut text: String) -> String {
        if text.is_empty() {
            return text;
        }
        if self.is_after_cr && text.starts_with('\n') {
            text.remove(0);
        }
        self.is_after_cr = text.ends_with('\r');
        if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
    }
}

impl<R: Read> Iterator for TextFile<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        let decoder = self.decoder.take()?;
        Some(self.read_piece(decoder))
    }
}

/// Pieces of text as a stream of bytes, for parsers. A piece's error travels inside an [`io::Error`].
pub struct TextReader<I> {
    pieces: I,
    current: io::Cursor<String>,
}

impl<I: Iterator<Item = Result<String>>> TextReader<I> {
    pub fn new(pieces: I) -> Self {
        Self { pieces, current: io::Cursor::default() }
    }
}

impl<I: Iterator<Item = Result<String>>> Read for TextReader<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.fill_buf()?.is_empty() {
            let Some(piece) = self.pieces.next() else { break };
            self.current = io::Cursor::new(piece.map_err(io::Error::other)?);
        }
        self.current.read(buffer)
    }
}

/// Reads all of a [`TextFile`].
pub fn read_text(path: &Path) -> Result<String> {
    let check_size = |size: u64| {
        let limit = MAX_TEXT_BYTES >> 20;
        ensure!(size <= MAX_TEXT_BYTES as u64, "{} is over {limit} MiB, the limit for text", path.display());
        Ok::<_, Error>(())
    };
    check_size(metadata(path)?.len())?;
    // A pipe has no size beforehand, so the reading is bounded too.
    let text = read_start(path, MAX_TEXT_BYTES)?;
    check_size(text.len() as u64)?;
    Ok(text)
}

/// Reads a [`TextFile`] until it ends, or until the text is longer than `bytes`.
pub fn read_start(path: &Path, bytes: usize) -> Result<String> {
    let expected = metadata(path)?.len().min(bytes as u64) as usize;
    let mut text = String::with_capacity(expected);
    for piece in TextFile::open(path)? {
        text += &piece?;
        if text.len() > bytes {
            break;
        }
    }
    Ok(text)
}

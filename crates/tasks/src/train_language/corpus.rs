//! The data's tokens, kept on disk, and the batches drawn from them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anekit_mil::{self as mil, Error, Result, ensure};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::documents::Encoder;
use super::settings::Recipe;
use crate::Tensor;
use crate::names::SEQUENCE;

const TOKEN_BYTES: usize = size_of::<u32>();
const IGNORED: i32 = -1;

pub struct Corpus {
    /// It has no name, so it vanishes however the process ends.
    file: File,
    length: u64,
    /// Tokens from here on are held out.
    split: u64,
    /// A checksum of the tokens, so it covers the tokenizer too.
    pub fingerprint: u32,
}

pub struct Batch {
    pub inputs: [(&'static str, Tensor); 2],
    /// How many targets count.
    pub targets: usize,
}

impl Corpus {
    pub fn read(data: &Path, encoder: Encoder, recipe: &Recipe, scratch: &Path) -> Result<Self> {
        let failed = |error| Error::file("keep the data's tokens in", scratch, error);
        let mut writer = BufWriter::new(tempfile::tempfile_in(scratch).map_err(failed)?);
        let mut length = 0;
        let mut checksum = crc32fast::Hasher::new();
        encoder.file(data, &mut |tokens| {
            let bytes: Vec<_> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
            length += tokens.len() as u64;
            checksum.update(&bytes);
            writer.write_all(&bytes).map_err(failed)
        })?;
        let file = writer.into_inner().map_err(|error| failed(error.into_error()))?;
        ensure!(length > 0, "{} is empty; name a file with text to learn", data.display());
        let held = (length as f64 * f64::from(recipe.validation)) as u64;
        // One token alone predicts nothing.
        let split = if held < 2 { length } else { length - held };
        ensure!(
            split > recipe.sequence as u64,
            "{} is shorter than a sequence: it has {split} tokens to train on, and {SEQUENCE} {} needs {}; add data \
             or lower {SEQUENCE}",
            data.display(),
            recipe.sequence,
            recipe.sequence + 1
        );
        Ok(Self { file, length, split, fingerprint: checksum.finalize() })
    }

    pub fn training_tokens(&self) -> u64 {
        self.split
    }

    pub fn validation_tokens(&self) -> u64 {
        self.length - self.split
    }

    /// A step's batches depend on the seed and the step alone, so a checkpoint needs no other position.
    pub fn training(&self, recipe: &Recipe, step: usize) -> impl Iterator<Item = Result<Batch>> {
        let mut random = ChaCha8Rng::seed_from_u64(recipe.seed);
        random.set_stream(step as u64);
        let choices = self.split - recipe.sequence as u64;
        (0..recipe.accumulate).map(move |_| {
            let starts: Vec<_> = (0..recipe.batch).map(|_| random.next_u64() % choices).collect();
            self.batch(recipe, &starts)
        })
    }

    /// Always the same sequences, spread evenly over the held-out tokens.
    pub fn validation(&self, recipe: &Recipe) -> impl Iterator<Item = Result<Batch>> {
        let sequence = recipe.sequence as u64;
        let available = self.validation_tokens().saturating_sub(1).div_ceil(sequence);
        let count = available.min((recipe.validation_batches * recipe.batch) as u64);
        (0..count).step_by(recipe.batch).map(move |first| {
            let start = |index| self.split + index * available / count * sequence;
            let starts: Vec<_> = (first..count).take(recipe.batch).map(start).collect();
            self.batch(recipe, &starts)
        })
    }

    /// Rows without a start, and positions past the end of the data, get targets that are ignored.
    fn batch(&self, recipe: &Recipe, starts: &[u64]) -> Result<Batch> {
        let size = recipe.batch * recipe.sequence;
        let mut tokens = vec![0; size];
        let mut targets = vec![IGNORED; size];
        let mut counted = 0;
        for (row, &start) in starts.iter().enumerate() {
            let count = (self.length - start - 1).min(recipe.sequence as u64) as usize;
            let window = self
                .window(start, count + 1)
                .map_err(|error| Error::system(format!("cannot read the data's tokens back: {error}")))?;
            tokens[row * recipe.sequence..][..count].copy_from_slice(&window[..count]);
            targets[row * recipe.sequence..][..count].copy_from_slice(&window[1..]);
            counted += count;
        }
        let tensor = |ids: Vec<i32>| Tensor(mil::Tensor::new([1, size], ids));
        Ok(Batch { inputs: [("tokens", tensor(tokens)), ("targets", tensor(targets))], targets: counted })
    }

    fn window(&self, start: u64, count: usize) -> io::Result<Vec<i32>> {
        let mut bytes = vec![0; count * TOKEN_BYTES];
        self.file.read_exact_at(&mut bytes, start * TOKEN_BYTES as u64)?;
        Ok(bytes.as_chunks().0.iter().copied().map(i32::from_le_bytes).collect())
    }
}

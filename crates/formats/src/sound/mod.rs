//! Reads sound of any common format as one channel at one rate, a little at a time.

mod packets;
mod resample;

use std::io::{Cursor, Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anekit_mil::{Context, Error, Result, ensure, invalid};
use symphonia::core::io::{MediaSource, ReadOnlySource};

use self::packets::{Head, Packets};
use self::resample::Resampler;
use crate::files;

/// The samples in a second of what is read. It is the rate that speech models take.
pub const RATE: usize = 16_000;
/// Samples in memory are resampled so many at a time.
const PIECE: usize = 1 << 16;

pub struct Sound {
    /// What errors call it.
    name: String,
    source: Source,
    seconds: Option<f64>,
    resampler: Resampler,
    has_ended: bool,
}

enum Source {
    Encoded(Box<Packets>),
    Samples { samples: Vec<f32>, rate: u32, taken: usize },
}

/// Some samples of one channel.
struct Piece {
    samples: Vec<f32>,
    rate: u32,
}

impl Sound {
    /// A file, or a pipe.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = files::open(path)?;
        if file.is_seekable() { Self::of_seekable(name, Box::new(file)) } else { Self::of_reader(name, file) }
    }

    pub fn of_bytes(name: String, bytes: Vec<u8>) -> Result<Self> {
        Self::of_seekable(name, Box::new(Cursor::new(bytes)))
    }

    /// Its length is only known, and any damage only found, as it is read.
    pub fn of_reader(name: String, mut reader: impl Read + Send + Sync + 'static) -> Result<Self> {
        let head = Head::read(&mut reader).at(|| &name)?;
        let mut whole = Cursor::new(head.bytes.clone()).chain(reader);
        if head.is_mp4() {
            // Its index may come after the sound.
            let unstored = |error| Error::system(format!("cannot keep {name} in a temporary file: {error}"));
            let mut file = tempfile::tempfile().map_err(unstored)?;
            std::io::copy(&mut whole, &mut file).and_then(|_| file.rewind()).map_err(unstored)?;
            return Self::of_seekable(name, Box::new(file));
        }
        let packets =
            contained(|| Packets::open(Box::new(ReadOnlySource::new(whole)), &head)).at(|| &name)?;
        Ok(Self::new(name, Source::Encoded(packets.into()), None))
    }

    pub fn of_samples(samples: Vec<f32>, rate: u32) -> Result<Self> {
        resample::check_rate(rate)?;
        ensure!(!samples.is_empty(), "there are no samples; give some sound");
        let seconds = samples.len() as f64 / f64::from(rate);
        Ok(Self::new("the samples".into(), Source::Samples { samples, rate, taken: 0 }, Some(seconds)))
    }

    /// It is passed over once without decoding, so that a file which is cut short is refused before any work.
    fn of_seekable(name: String, mut source: Box<dyn MediaSource>) -> Result<Self> {
        let open = || {
            let head = Head::read(&mut source)?;
            source.rewind().map_err(packets::unreadable)?;
            Packets::open(source, &head)?.measured(&head)
        };
        let (packets, seconds) = contained(open).at(|| &name)?;
        Ok(Self::new(name, Source::Encoded(packets.into()), Some(seconds)))
    }

    fn new(name: String, source: Source, seconds: Option<f64>) -> Self {
        Self { name, source, seconds, resampler: Resampler::default(), has_ended: false }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// `None` for a pipe.
    pub fn seconds(&self) -> Option<f64> {
        self.seconds
    }

    /// How much of what has been read was damaged, and became silence.
    pub fn lost_seconds(&self) -> f64 {
        match &self.source {
            Source::Encoded(packets) => packets.lost_seconds,
            Source::Samples { .. } => 0.0,
        }
    }

    /// Adds to `samples` until there are at least `count`, or the sound ends.
    pub fn fill(&mut self, samples: &mut Vec<f32>, count: usize) -> Result<()> {
        while samples.len() < count && !self.has_ended {
            self.read(samples).at(|| &self.name)?;
        }
        Ok(())
    }

    fn read(&mut self, samples: &mut Vec<f32>) -> Result<()> {
        let Some(piece) = self.source.next()? else {
            self.has_ended = true;
            return self.resampler.finish(samples);
        };
        ensure!(
            piece.samples.iter().all(|sample| sample.is_finite()),
            "a sample is NaN or infinite; replace those with 0"
        );
        self.resampler.push(&piece, samples)
    }
}

impl Source {
    fn next(&mut self) -> Result<Option<Piece>> {
        match self {
            Self::Encoded(packets) => contained(|| packets.decode_next()),
            Self::Samples { samples, rate, taken } => {
                let Some(piece) = samples[*taken..].chunks(PIECE).next() else { return Ok(None) };
                *taken += piece.len();
                Ok(Some(Piece { samples: piece.into(), rate: *rate }))
            }
        }
    }
}

/// The library panics on some damaged files.
fn contained<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let damaged = |_| Err(invalid!("it is damaged; {}", packets::CONVERT));
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(damaged)
}

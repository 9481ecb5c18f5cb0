//! Sound as a user gives it.

use std::io::Read;
use std::path::Path;

use anekit_formats::sound::{RATE, Sound};

use crate::Result;

/// The longest window that any model hears at once.
const WINDOW_SECONDS: usize = 30;

/// Sound that is yet to be read: WAV, FLAC, MP3, M4A, Ogg Vorbis, AIFF or CAF, at any rate and with any channels.
///
/// The kind is told from the content. It is decoded as it is needed, so a long one takes no more memory than a short.
pub struct Audio(pub(crate) Sound);

impl Audio {
    /// A file, or a pipe. A file that is cut short is refused now.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Sound::open(path.as_ref())?))
    }

    /// The content of a file. `name` is what errors call it.
    pub fn from_bytes(name: &str, bytes: Vec<u8>) -> Result<Self> {
        Ok(Self(Sound::of_bytes(name.into(), bytes)?))
    }

    /// A file's content as it arrives, such as standard input. `name` is what errors call it.
    pub fn from_reader(name: &str, reader: impl Read + Send + Sync + 'static) -> Result<Self> {
        Ok(Self(Sound::of_reader(name.into(), reader)?))
    }

    /// One channel of samples from -1 to 1, of which `rate` make a second.
    pub fn from_samples(samples: Vec<f32>, rate: u32) -> Result<Self> {
        Ok(Self(Sound::of_samples(samples, rate)?))
    }

    /// Its length in seconds, unless it comes from a pipe or a reader.
    pub fn duration(&self) -> Option<f64> {
        self.0.seconds()
    }

    pub(crate) fn first_window(mut self) -> Result<Vec<f32>> {
        let mut samples = Vec::new();
        self.0.fill(&mut samples, WINDOW_SECONDS * RATE)?;
        Ok(samples)
    }
}

impl std::fmt::Debug for Audio {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Audio").field(&self.0.name()).finish()
    }
}

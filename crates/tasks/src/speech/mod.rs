//! Speech to text.

mod audio;
mod decoding;
mod network;
mod noise;
mod options;
mod rules;
mod segments;
mod transcript;
mod transcription;
mod window;

use std::path::Path;

use anekit_mil::{bail, ensure};
use anekit_models::Wanted;
use anekit_models::speech::Vocabulary;
use anekit_runtime::Target;
pub use audio::Audio;
use network::Network;
pub use options::TranscribeOptions;
pub use transcript::{Segment, Transcript};
pub use transcription::Transcription;

use crate::names::SAMPLES;
use crate::source::Source;
use crate::{Device, Options, PlanSummary, Result};

/// A Whisper model, which writes down what is said.
///
/// ```no_run
/// use anekit::{Audio, Options, TranscribeOptions, Transcriber};
///
/// let mut transcriber = Transcriber::load(Transcriber::DEFAULT, &Options::new())?;
/// let transcript = transcriber.transcribe(Audio::open("talk.mp3")?, &TranscribeOptions::new())?;
/// println!("{}", transcript.text);
/// # Ok::<(), anekit::Error>(())
/// ```
pub struct Transcriber {
    pub(crate) network: Network,
    vocabulary: Vocabulary,
    options: Options,
}

impl Transcriber {
    /// The model that the command line uses unless told otherwise.
    pub const DEFAULT: &str = "openai/whisper-base";

    /// Loads a model by Hugging Face id, downloading it if need be, or from a Hugging Face or compiled folder.
    pub fn load(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let model = model.as_ref();
        ensure!(
            options.samples.is_none(),
            "{SAMPLES} does not apply to loading a speech model, which has its own"
        );
        let target = Target::choose(&options.settings)?;
        let options = &Options { reads_blocks: target.capabilities().reads_blocks, ..options.clone() };
        let Source::Speech(source) = Source::open(model, Wanted::Speech, options)? else {
            bail!("{} is not a speech model; {}", model.display(), Wanted::Speech.advice());
        };
        let vocabulary = source.vocabulary()?;
        if !vocabulary.defaults.unsupported.is_empty() {
            let keys = vocabulary.defaults.unsupported.join(", ");
            options
                .note(format_args!("the model's generation settings have keys that are not applied: {keys}"));
        }
        Ok(Self { network: Network::new(source, target)?, vocabulary, options: options.clone() })
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.network.executable.target().device()
    }

    /// How the model is laid out on the engine; `None` on the CPU.
    pub fn plan(&self) -> Option<&PlanSummary> {
        self.network.executable.plan()
    }

    /// The codes of the languages that the model knows, such as `en`.
    pub fn languages(&self) -> Vec<&str> {
        self.vocabulary.languages.iter().map(|language| language.code.as_str()).collect()
    }

    /// Writes down all of a sound.
    pub fn transcribe(&mut self, audio: Audio, options: &TranscribeOptions) -> Result<Transcript> {
        let mut transcription = self.start(audio, options)?;
        while transcription.advance()?.is_some() {}
        Ok(transcription.into_transcript())
    }

    /// As [`transcribe`](Self::transcribe), but a window at a time, for a caller that shows progress or may stop.
    pub fn start(&mut self, audio: Audio, options: &TranscribeOptions) -> Result<Transcription<'_>> {
        Ok(Transcription::new(self, audio.0, options)?)
    }
}

impl std::fmt::Debug for Transcriber {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transcriber").field("device", &self.device()).finish_non_exhaustive()
    }
}

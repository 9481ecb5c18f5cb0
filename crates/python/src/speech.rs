//! Speech to text.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anekit::{Audio, Segment, TranscribeOptions};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::arrays::tensor;
use crate::settings::{configure, options};
use crate::task::{Task, lock, record, wait};

#[derive(FromPyObject)]
pub enum Sound<'py> {
    Encoded(Bound<'py, PyBytes>),
    File(PathBuf),
    /// One channel, and its rate.
    Samples(Bound<'py, PyAny>, u32),
}

/// The fields of Python's `Segment`, in order.
type Fields = (f64, f64, String, Vec<u32>, f32, f32, f32, f32);

#[pyclass(frozen, module = "anekit._native")]
pub struct Transcriber {
    model: Arc<Mutex<anekit::Transcriber>>,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    languages: Vec<String>,
}

#[pymethods]
impl Transcriber {
    #[new]
    fn new(py: Python, model: PathBuf, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = options(keywords)?;
        let model = wait(py, move || anekit::Transcriber::load(model, &options))?;
        Ok(Self {
            device: model.device().to_string(),
            languages: model.languages().into_iter().map(String::from).collect(),
            model: Arc::new(model.into()),
        })
    }

    fn transcribe(&self, sound: Sound, own: &Bound<PyDict>) -> PyResult<Task> {
        let settings = configure! { own, settings = TranscribeOptions::new();
            language: String => settings.language(language),
            translate: bool => settings.translate(translate),
            prompt: String => settings.prompt(prompt),
            timestamps: bool => settings.timestamps(timestamps),
            temperature: f32 => settings.temperature(temperature),
        };
        let open = sound.opener()?;
        let model = self.model.clone();
        Task::start(move |report, stop| {
            let audio = open()?;
            let mut model = lock(&model);
            let mut transcription = model.start(audio, &settings)?;
            while !stop.load(Ordering::Relaxed)
                && let Some(segments) = transcription.advance()?
            {
                report(record!(segments = segments.iter().map(fields).collect::<Vec<_>>()));
            }
            let transcript = transcription.into_transcript();
            Ok(record!(
                srt = transcript.to_srt(),
                vtt = transcript.to_vtt(),
                text = transcript.text,
                language = transcript.language,
                duration = transcript.duration,
                warnings = transcript.warnings,
            ))
        })
    }
}

impl Sound<'_> {
    /// Opening reads through a file, which is not to be done with the GIL.
    fn opener(self) -> PyResult<Box<dyn FnOnce() -> anekit::Result<Audio> + Send>> {
        Ok(match self {
            Self::File(path) => Box::new(|| Audio::open(path)),
            Self::Encoded(bytes) => {
                let bytes = bytes.as_bytes().to_vec();
                Box::new(|| Audio::from_bytes("`audio`", bytes))
            }
            Self::Samples(array, rate) => {
                let samples = tensor("audio", &array)?.to_f32();
                Box::new(move || Audio::from_samples(samples, rate))
            }
        })
    }
}

fn fields(segment: &Segment) -> Fields {
    let Segment {
        start, end, text, tokens, temperature, avg_logprob, compression_ratio, no_speech_prob, ..
    } = segment.clone();
    (start, end, text, tokens, temperature, avg_logprob, compression_ratio, no_speech_prob)
}

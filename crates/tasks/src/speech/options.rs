//! What is asked of one transcription.

/// Settings for [`Transcriber::transcribe`](crate::Transcriber::transcribe).
#[derive(Clone, Debug, Default)]
pub struct TranscribeOptions {
    pub(super) language: Option<String>,
    pub(super) translate: Option<bool>,
    pub(super) prompt: String,
    pub(super) timestamps: Option<bool>,
    pub(super) temperature: f32,
}

impl TranscribeOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The spoken language, by its code or its English name, or `auto` to detect it from the first speech.
    ///
    /// By default it is detected, unless the model was saved for one language.
    pub fn language(self, language: impl Into<String>) -> Self {
        Self { language: Some(language.into()), ..self }
    }

    /// Writes English, whatever is spoken.
    pub fn translate(self, translate: bool) -> Self {
        Self { translate: Some(translate), ..self }
    }

    /// A text that the model takes to come before each window, which shows it names, terms and a style.
    pub fn prompt(self, prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..self }
    }

    /// Whether the model marks where its segments start and end. Without that, each window is one segment.
    ///
    /// By default it does, unless the whole sound takes at most 10 seconds.
    pub fn timestamps(self, timestamps: bool) -> Self {
        Self { timestamps: Some(timestamps), ..self }
    }

    /// The temperature of the first attempt at each window, from 0 to 1. By default it is 0, which is greedy.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }
}

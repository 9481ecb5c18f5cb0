//! Moves a window along a sound.

use anekit_formats::sound::{RATE, Sound};
use anekit_mil as mil;

use super::decoding::{Attempt, Request};
use super::segments::{self, Span};
use super::window::{LEAD, Window};
use super::{Segment, TranscribeOptions, Transcriber, Transcript, noise};
use crate::Result;

/// A sound of at most so many samples is one subtitle, and Whisper makes fewer mistakes without timestamps.
const BRIEF: usize = 10 * RATE;
/// Whisper opens its first segment within a second, so a longer silence before it is passed over.
const MOST_LEAD: usize = RATE;

/// A transcription in progress, from [`Transcriber::start`].
pub struct Transcription<'a> {
    model: &'a mut Transcriber,
    sound: Sound,
    request: Request,
    timestamps: Option<bool>,
    /// Those that have been read, from `position` on.
    samples: Vec<f32>,
    position: usize,
    transcript: Transcript,
}

impl<'a> Transcription<'a> {
    pub(super) fn new(
        model: &'a mut Transcriber,
        sound: Sound,
        options: &TranscribeOptions,
    ) -> mil::Result<Self> {
        let request = Request::new(model, options)?;
        model.network.reset();
        let language = request.language.as_ref().map(|language| language.code.clone());
        let transcript = Transcript { language, ..Transcript::default() };
        Ok(Self {
            model,
            sound,
            request,
            timestamps: options.timestamps,
            samples: Vec::new(),
            position: 0,
            transcript,
        })
    }

    /// Goes on by at most a window, and gives the new segments, of which there may be none. `None` at the end.
    pub fn advance(&mut self) -> Result<Option<&[Segment]>> {
        let most = self.model.network.features.window();
        // One sample more shows whether this window is the last.
        self.read(most + 1)?;
        if self.samples.is_empty() {
            return Ok(None);
        }
        let known = self.transcript.segments.len();
        let settled = match Window::of(&self.samples, most) {
            None => self.samples.len().min(most),
            Some(window) if window.audible.start > MOST_LEAD => window.audible.start - LEAD,
            Some(window) => self.transcribe(&window, true)?,
        };
        self.samples.drain(..settled);
        self.position += settled;
        self.transcript.duration = seconds(self.position);
        Ok(Some(&self.transcript.segments[known..]))
    }

    /// What has been written so far. Its `duration` says how far into the sound that is.
    pub fn transcript(&self) -> &Transcript {
        &self.transcript
    }

    /// Stops, and gives what has been written.
    pub fn into_transcript(self) -> Transcript {
        self.transcript
    }

    fn read(&mut self, count: usize) -> mil::Result<()> {
        let known = self.sound.lost_seconds();
        self.sound.fill(&mut self.samples, count)?;
        let lost = self.sound.lost_seconds() - known;
        if lost > 0.0 {
            let (name, end) = (self.sound.name(), seconds(self.position + self.samples.len()));
            self.model.options.note(format_args!(
                "{name} has {lost:.2} s of damaged sound before {end:.0} s, which is taken for silence"
            ));
        }
        Ok(())
    }

    /// Gives how many samples are settled.
    fn transcribe(&mut self, window: &Window, may_shorten: bool) -> mil::Result<usize> {
        let is_brief = window.length == self.samples.len() && self.position + window.length <= BRIEF;
        let has_timestamps = self.timestamps.unwrap_or(!is_brief);
        let features = self.model.network.features.of(&self.samples[..window.length]);
        if noise::is_steady(&features, window.length) {
            return Ok(window.length);
        }
        self.model.network.hear(features)?;
        let attempt = self.request.decode(self.model, has_timestamps)?;
        self.transcript.warnings = self.model.network.warnings.iter().cloned().collect();
        let Some(attempt) = attempt else { return Ok(window.length) };
        self.transcript.language = self.request.language.as_ref().map(|language| language.code.clone());

        let (spans, settled) = segments::split(&attempt.tokens, self.model.vocabulary.first_time, window);
        if has_timestamps
            && may_shorten
            && let Some(length) = segments::earlier_end(&spans, window)
        {
            return self.transcribe(&Window { length, is_closed: true, ..window.clone() }, false);
        }
        // The model may go on after the sound has ended.
        let end = window.audible.end.min(window.length);
        for mut span in spans.into_iter().filter(|span| span.samples.start < end) {
            // The model often opens a segment as the last one closes, however long the pause between them.
            if let Some(pause) = window.pause_near(span.samples.start, 0)
                && (span.samples.start + MOST_LEAD..span.samples.end).contains(&pause.end)
            {
                span.samples.start = pause.end - LEAD;
            }
            span.samples.end = span.samples.end.min(settled.max(span.samples.start + 1));
            self.add(span, &attempt)?;
        }
        Ok(settled)
    }

    fn add(&mut self, Span { samples, tokens }: Span, attempt: &Attempt) -> mil::Result<()> {
        let text = self.model.vocabulary.decode(&tokens)?;
        if text.trim().is_empty() {
            return Ok(());
        }
        // Only the model knows whether its language has spaces between words.
        let is_first = self.transcript.text.is_empty();
        self.transcript.text += if is_first { text.trim() } else { text.trim_end() };
        self.transcript.segments.push(Segment {
            start: seconds(self.position + samples.start),
            end: seconds(self.position + samples.end),
            text: text.trim().into(),
            tokens,
            temperature: attempt.temperature,
            avg_logprob: attempt.avg_logprob,
            compression_ratio: attempt.compression_ratio,
            no_speech_prob: attempt.no_speech_prob,
        });
        Ok(())
    }
}

/// To the millisecond.
fn seconds(samples: usize) -> f64 {
    (samples * 1000 / RATE) as f64 / 1000.0
}

impl std::fmt::Debug for Transcription<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transcription").field("transcript", &self.transcript).finish_non_exhaustive()
    }
}

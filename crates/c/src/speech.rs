//! Speech to text.

use std::ffi::{c_char, c_int, c_void};

use anekit_mil::invalid;
use anekit_tasks::internal::ByName;
use anekit_tasks::{Audio, TranscribeOptions};

use crate::arguments::{array, path};
use crate::model::{Handle, Loaded, wrong_kind};
use crate::options::{Options, Snapshot};
use crate::status::{Outcome, Status, c_string, cancelled, judged, status_of};

/// About a sentence of a transcript.
#[repr(C)]
pub struct Segment {
    /// In seconds from the start of the sound.
    pub start: f64,
    pub end: f64,
    /// Without spaces around it.
    pub text: *const c_char,
    /// The code of the spoken language, such as "en".
    pub language: *const c_char,
}

/// Is given each segment in turn. Any result but 0 cancels the call.
pub type SegmentCallback =
    Option<unsafe extern "C" fn(segment: *const Segment, context: *mut c_void) -> c_int>;

/// Writes down one channel of `count` samples from -1 to 1, of which `rate` make a second.
///
/// `options` and `context` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_transcribe(
    model: *mut Handle,
    samples: *const f32,
    count: usize,
    rate: u32,
    options: *const Options,
    on_segment: SegmentCallback,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for them.
    status_of(|| unsafe {
        let audio = Audio::from_samples(array(samples, count, "samples")?.into(), rate)?;
        transcribe(model, audio, options, on_segment, context)
    })
}

/// As `anekit_transcribe`, for a WAV, FLAC, MP3, M4A, Ogg Vorbis, AIFF or CAF file of any length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_transcribe_file(
    model: *mut Handle,
    file: *const c_char,
    options: *const Options,
    on_segment: SegmentCallback,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for them.
    status_of(|| unsafe {
        transcribe(model, Audio::open(path(file, "file")?)?, options, on_segment, context)
    })
}

unsafe fn transcribe(
    model: *const Handle,
    audio: Audio,
    options: *const Options,
    on_segment: SegmentCallback,
    context: *mut c_void,
) -> Outcome {
    // SAFETY: the caller vouches for it.
    let model = unsafe { Handle::share(model) }?;
    // SAFETY: the caller vouches for it.
    let options = unsafe { Snapshot::for_call(options, "transcribing", TranscribeOptions::NAMES) }?;
    let on_segment = on_segment.ok_or_else(|| invalid!("`on_segment` is null"))?;
    let settings = options.apply(TranscribeOptions::new())?;
    model.with(|loaded| {
        let Loaded::Transcriber(transcriber) = loaded else {
            return Err(wrong_kind("transcribing", "ANEKIT_TRANSCRIBER"));
        };
        let mut transcription = transcriber.start(audio, &settings)?;
        loop {
            options.check_cancelled()?;
            let Some(segments) = transcription.advance()?.map(<[_]>::to_vec) else {
                return judged(&transcription.transcript().warnings);
            };
            let language = c_string(transcription.transcript().language.as_deref().unwrap_or_default());
            for segment in segments {
                options.check_cancelled()?;
                let text = c_string(&segment.text);
                let segment = Segment {
                    start: segment.start,
                    end: segment.end,
                    text: text.as_ptr(),
                    language: language.as_ptr(),
                };
                // SAFETY: the caller gave the two for this.
                if unsafe { on_segment(&segment, context) } != 0 {
                    return Err(cancelled());
                }
            }
        }
    })
}

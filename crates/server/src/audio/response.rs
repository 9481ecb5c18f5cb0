//! A transcript in each of OpenAI's formats.

use anekit::{Segment, Transcript};
use axum::http::header;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{Task, Update};
use crate::reply::{Reply, ok, with_warnings};

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    VerboseJson,
    Text,
    Srt,
    Vtt,
}

impl Format {
    pub fn parse(value: Value) -> Option<Self> {
        match value.as_str()? {
            "json" => Some(Self::Json),
            "verbose_json" => Some(Self::VerboseJson),
            "text" => Some(Self::Text),
            "srt" => Some(Self::Srt),
            "vtt" => Some(Self::Vtt),
            _ => None,
        }
    }

    pub(super) fn respond(self, task: Task, transcript: &Transcript) -> Reply {
        let text = |kind, text: String| Ok(([(header::CONTENT_TYPE, kind)], text).into_response());
        let mut body = match self {
            Self::Text => return text("text/plain; charset=utf-8", format!("{}\n", transcript.text)),
            Self::Srt => return text("text/plain; charset=utf-8", transcript.to_srt()),
            Self::Vtt => return text("text/vtt; charset=utf-8", transcript.to_vtt()),
            Self::Json => json!({"text": transcript.text}),
            Self::VerboseJson => json!({
                "task": if task == Task::Translate { "translate" } else { "transcribe" },
                "language": transcript.language.as_deref().unwrap_or_default(),
                "duration": transcript.duration,
                "text": transcript.text,
                "segments": transcript.segments.iter().enumerate().map(segment).collect::<Vec<_>>(),
            }),
        };
        if task == Task::Transcribe {
            body["usage"] = json!({"type": "duration", "seconds": transcript.duration.ceil() as u64});
        }
        ok(with_warnings(body, &transcript.warnings))
    }
}

fn segment((id, segment): (usize, &Segment)) -> Value {
    json!({
        "id": id,
        // In frames of 10 ms.
        "seek": (segment.start * 100.0).round() as u64,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    })
}

pub(super) fn event(update: Reply<Update>) -> String {
    let data = match update {
        Ok(Update::Text(delta)) => json!({"type": "transcript.text.delta", "delta": delta}),
        Ok(Update::Done(transcript)) => with_warnings(
            json!({"type": "transcript.text.done", "text": transcript.text}),
            &transcript.warnings,
        ),
        Err(error) => error.body(),
    };
    format!("data: {data}\n\n")
}

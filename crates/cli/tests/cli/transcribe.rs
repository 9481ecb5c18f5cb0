//! `anekit transcribe`, with a random model. What it writes down of real speech is in `tests/conformance`.

use std::fs;

use tempfile::TempDir;

use crate::support::{Anekit, anekit, fixture};

fn transcribe(words: &str, scratch: &TempDir) -> Anekit {
    anekit("transcribe --device cpu").words(words).model(fixture("speech/whisper")).within(scratch)
}

fn with_sounds(names: &[&str]) -> TempDir {
    let scratch = TempDir::new().unwrap();
    for name in names {
        fs::copy(fixture("speech/tone.wav"), scratch.path().join(name)).unwrap();
    }
    scratch
}

#[test]
fn each_format_holds_the_same_segments() {
    let scratch = with_sounds(&["a.wav"]);
    let summary = transcribe("a.wav", &scratch).json();
    let text = summary["text"].as_str().unwrap();
    assert_eq!(summary["segments"], serde_json::json!([{"start": 0.0, "end": 1.5, "text": text}]));
    assert_eq!(transcribe("a.wav", &scratch).exits(0).stdout, format!("{text}\n"));
    assert_eq!(transcribe("-", &scratch).stdin_from(&scratch.path().join("a.wav")).json()["text"], text);
    let srt = transcribe("a.wav --format srt", &scratch).exits(0).stdout;
    assert!(srt.starts_with("1\n00:00:00,000 --> 00:00:01,500\n"), "{srt}");
    transcribe("a.wav --output a.VTT", &scratch).exits(0);
    let vtt = fs::read_to_string(scratch.path().join("a.VTT")).unwrap();
    assert!(vtt.starts_with("WEBVTT\n\n00:00:00.000 --> 00:00:01.500\n"), "{vtt}");
}

#[test]
fn a_bad_file_does_not_cost_the_others_their_turn() {
    let scratch = with_sounds(&["a.wav", "b.take2.wav"]);
    fs::write(scratch.path().join("empty.wav"), "").unwrap();
    transcribe("missing.wav a.wav empty.wav b.take2.wav -f srt --output-dir new/subtitles", &scratch)
        .exits(2)
        .stderr
        .lines()
        .zip(["missing.wav", "empty.wav: it is empty"])
        .for_each(|(line, cause)| assert!(line.starts_with("error: ") && line.contains(cause), "{line}"));
    let written = fs::read_dir(scratch.path().join("new/subtitles")).unwrap();
    let mut names: Vec<_> = written.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["a.srt", "b.take2.srt"]);
}

#[test]
fn results_that_would_land_on_one_another_or_on_a_sound_are_refused() {
    let scratch = with_sounds(&["a.wav", "A.mp3", "b.txt"]);
    transcribe("a.wav A.mp3 --output-dir .", &scratch).fails(2, &["would both be written"]);
    transcribe("b.txt --output-dir .", &scratch).fails(2, &["which is an input"]);
    transcribe("a.wav A.mp3 -o out.srt", &scratch).fails(2, &["--output-dir"]);
    transcribe("a.wav A.mp3 -f vtt", &scratch).fails(2, &["--output-dir"]);
    transcribe("a.wav -f srt --json", &scratch).fails(2, &["--output"]);
    transcribe("a.wav --temperature 2", &scratch).fails(2, &["--temperature must be from 0 to 1"]);
}

//! A speech model, whose encoder writes into the surfaces that its decoder reads.

use anekit::{Audio, Device, Options, TranscribeOptions, Transcriber};

use crate::ROUTES;
use crate::process::isolated;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/speech");

/// Checks the model's greedy text, and gives how many programs it has.
fn transcribe(options: Options) -> usize {
    let mut model = Transcriber::load(format!("{FOLDER}/whisper"), &options.device(Device::Ane)).unwrap();
    let expected = std::fs::read_to_string(format!("{FOLDER}/expected.json")).unwrap();
    let expected: serde_json::Value = serde_json::from_str(&expected).unwrap();
    let greedy: Vec<u32> = serde_json::from_value(expected["detected"].clone()).unwrap();
    let audio = Audio::open(format!("{FOLDER}/tone.wav")).unwrap();
    let transcript = model.transcribe(audio, &TranscribeOptions::new()).unwrap();
    assert_eq!(transcript.segments[0].tokens[..greedy.len()], greedy);
    assert!(model.plan().unwrap().entries.iter().all(|entry| entry.engine_mac_fraction == 1.0));
    model.plan().unwrap().programs.len()
}

#[test]
fn speech_is_transcribed_on_both_routes() {
    isolated(&[], || {
        ROUTES.into_iter().for_each(|route| assert_eq!(transcribe(Options::new().runtime(route)), 2))
    });
}

#[test]
fn speech_is_transcribed_by_a_mac_that_refuses_several_functions() {
    isolated(&[("STANDIN_REJECT", "func procedure001<")], || assert!(transcribe(Options::new()) > 2));
}

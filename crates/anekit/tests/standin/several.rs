//! A language model whose entries are functions of shared programs, on a Mac that takes those and on one that does not.

use std::sync::{Arc, Mutex};

use anekit::{Device, Event, GenerateOptions, LanguageModel, Options, Placement, Prompt};

use crate::process::isolated;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models/llama");

/// Checks the model's greedy text. Gives its resident weights, and the notes about programs of several functions.
fn generate(model: &str) -> (u64, Vec<String>) {
    let notes = Arc::new(Mutex::new(Vec::new()));
    let heard = notes.clone();
    let options = Options::new().device(Device::Ane).placement(Placement::Engine).on_event(move |event| {
        if let Event::Note(note) = event
            && note.contains("several functions")
        {
            heard.lock().unwrap().push(note.to_string());
        }
    });
    let mut model = LanguageModel::load(model, &options).unwrap();
    let expected = std::fs::read_to_string(format!("{MODEL}/expected.json")).unwrap();
    let expected: serde_json::Value = serde_json::from_str(&expected).unwrap();
    let greedy: Vec<u32> = serde_json::from_value(expected["greedy"].clone()).unwrap();
    let settings = GenerateOptions::new().temperature(0.0).ignore_eos(true).max_tokens(greedy.len());
    let prompt = Prompt::raw(expected["prompt"].as_str().unwrap());
    assert_eq!(model.generate(&prompt, &settings).unwrap().tokens, greedy);
    let notes = notes.lock().unwrap().clone();
    (model.plan().unwrap().resident_weight_bytes, notes)
}

/// The model as a compiled folder, and the resident weights of that.
fn compiled() -> (tempfile::TempDir, u64) {
    let folder = tempfile::tempdir().unwrap();
    let plan = anekit::compile(MODEL, folder.path(), &Options::new().placement(Placement::Engine)).unwrap();
    let first = std::fs::read_to_string(folder.path().join("programs/000/model.mil")).unwrap();
    assert!(first.contains("func procedure001<") && !first.contains("func main<"));
    (folder, plan.resident_weight_bytes)
}

#[test]
fn several_functions_of_one_program_run() {
    isolated(&[], || {
        let (folder, shared) = compiled();
        for model in [MODEL, folder.path().to_str().unwrap()] {
            assert_eq!(generate(model), (shared, Vec::new()));
        }
    });
}

#[test]
fn several_functions_that_are_refused_become_separate_programs_and_are_not_tried_again() {
    isolated(&[("STANDIN_REJECT", "func procedure001<")], || {
        let (folder, shared) = compiled();
        for model in [MODEL, folder.path().to_str().unwrap()] {
            for is_remembered in [false, true] {
                let (resident, notes) = generate(model);
                let [note] = &notes[..] else { panic!("one note was expected: {notes:?}") };
                assert_eq!(note.contains("in an earlier run"), is_remembered, "{note}");
                assert!(resident > shared);
            }
        }
    });
}

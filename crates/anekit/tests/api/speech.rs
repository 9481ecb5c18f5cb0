//! Transcription with a tiny random Whisper, against transformers. `tests/conformance` has real speech.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anekit::{
    Audio, EstimateOptions, Event, LanguageModel, Options, Result, Samples, TranscribeOptions, Transcriber,
    Transcript, VerifyOptions, Weights,
};
use serde_json::{Value, json};

use crate::{cpu, fixture, message, sim};

fn whisper(options: &Options) -> Transcriber {
    Transcriber::load(fixture("speech/whisper"), options).unwrap()
}

fn tone() -> Audio {
    Audio::open(fixture("speech/tone.wav")).unwrap()
}

fn tone_samples() -> Vec<f32> {
    let bytes = std::fs::read(fixture("speech/tone.wav")).unwrap();
    bytes[44..].as_chunks().0.iter().map(|&pair| f32::from(i16::from_le_bytes(pair)) / 32768.0).collect()
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn expected(key: &str) -> Value {
    read_json(&fixture("speech/expected.json"))[key].clone()
}

fn assert_starts_as(transcript: &Transcript, key: &str) {
    let greedy: Vec<u32> = serde_json::from_value(expected(key)).unwrap();
    assert_eq!(transcript.segments[0].tokens[..greedy.len()], greedy, "{key}");
    assert!(transcript.warnings.is_empty(), "{:?}", transcript.warnings);
}

fn assert_follows_transformers(model: &mut Transcriber) -> Result<()> {
    let plain = TranscribeOptions::new();
    let prompted = plain.clone().language("fr").prompt(expected("prompt").as_str().unwrap());
    assert_starts_as(&model.transcribe(tone(), &prompted)?, "prompted");
    assert_starts_as(
        &model.transcribe(tone(), &plain.clone().language("German").translate(true))?,
        "translated",
    );
    let detected = model.transcribe(tone(), &plain)?;
    assert_starts_as(&detected, "detected");
    assert_eq!((json!(detected.language), detected.duration), (expected("language"), 1.5));
    Ok(())
}

/// A copy of the model, with these keys in one of its files.
fn changed(file: &str, keys: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(fixture("speech/whisper")).unwrap().map(|entry| entry.unwrap()) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let mut content = read_json(&folder.path().join(file));
    content.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    std::fs::write(folder.path().join(file), content.to_string()).unwrap();
    folder
}

#[test]
fn cpu_follows_transformers() -> Result<()> {
    assert_follows_transformers(&mut whisper(&cpu()))
}

#[test]
fn the_engine_follows_transformers_and_compiles_nothing_after_loading() -> Result<()> {
    for chip in ["m1", "m4"] {
        let compiles = Arc::new(AtomicUsize::new(0));
        let counter = compiles.clone();
        let mut model = whisper(&sim(chip).cache(false).on_event(move |event| {
            counter.fetch_add(matches!(event, Event::Compile { .. }).into(), Ordering::Relaxed);
        }));
        assert!(compiles.swap(0, Ordering::Relaxed) > 0);
        assert_follows_transformers(&mut model)?;
        assert_eq!(compiles.load(Ordering::Relaxed), 0);
        let entries = model.plan().unwrap().entries.iter();
        let entries: Vec<_> =
            entries.map(|entry| (&entry.name[..], entry.dispatches, entry.engine_mac_fraction)).collect();
        assert_eq!(entries, [("prefill", 2, 1.0), ("decode", 2, 1.0), ("encode", 2, 1.0)]);
    }
    Ok(())
}

#[test]
fn a_window_leaves_no_trace_in_the_next() -> Result<()> {
    for options in [cpu(), sim("m4"), sim("m4").layers_per_program(1)] {
        let mut model = whisper(&options);
        let backwards = Audio::from_samples(tone_samples().into_iter().rev().collect(), 16_000)?;
        let other = model.transcribe(backwards, &TranscribeOptions::new())?;
        let again = model.transcribe(tone(), &TranscribeOptions::new())?;
        assert_ne!(other.text, again.text);
        assert_starts_as(&again, "detected");
    }
    Ok(())
}

#[test]
fn a_new_compiled_folder_and_one_of_version_4_run_on_every_device() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    anekit::compile(fixture("speech/whisper"), folder.path(), &sim("m1").samples(Samples::audio(tone())?))?;
    for compiled in [folder.path(), &fixture("plans/v4-speech")] {
        for options in [cpu(), sim("m1")] {
            assert_follows_transformers(&mut Transcriber::load(compiled, &options)?)?;
        }
        assert!(anekit::verify(compiled, &sim("m1"), &VerifyOptions::new())?.ok());
    }
    Ok(())
}

#[test]
fn the_tools_cover_the_encoder_and_the_decoder() -> Result<()> {
    let model = fixture("speech/whisper");
    assert!(anekit::check(&model, &["m1".parse()?, "m4".parse()?], &cpu())?.ok());
    let found = anekit::verify(&model, &sim("m4"), &VerifyOptions::new().audio(tone())?)?;
    assert!(found.ok() && found.engine_mac_fraction == 1.0, "{found}");
    for name in ["model.encoder.conv1", "model.encoder.layers.0.fc2", "model.decoder.layers.1.encoder_attn"] {
        assert!(found.layers.iter().any(|layer| layer.name == name && layer.error > 0.0), "{name}");
    }
    let rough =
        anekit::verify(&model, &sim("m4").weights(Weights::Int4), &VerifyOptions::new().tolerance(0.01))?;
    assert_eq!(rough.first_divergence.unwrap().cause, anekit::Cause::Compression);
    for path in [model.join("config.json"), model] {
        let estimate = anekit::estimate(path, &cpu(), &EstimateOptions::new())?;
        let token = estimate.decode.as_ref().unwrap();
        assert_eq!((&estimate.entry[..], estimate.dispatches, token.tokens), ("encode", 2, Some(1)));
    }
    Ok(())
}

#[test]
fn silence_is_passed_over_and_times_count_from_the_start() -> Result<()> {
    let mut model = whisper(&cpu());
    let silent =
        model.transcribe(Audio::from_samples(vec![0.25; 80_000], 16_000)?, &TranscribeOptions::new())?;
    assert_eq!((&silent.text[..], silent.language, silent.duration), ("", None, 5.0));

    let samples = [vec![0.0; 16_000 * 31], tone_samples(), vec![0.0; 16_000 * 9], tone_samples()].concat();
    let mut transcription = model.start(Audio::from_samples(samples, 16_000)?, &TranscribeOptions::new())?;
    let mut segments = Vec::new();
    while let Some(new) = transcription.advance()? {
        segments.extend_from_slice(new);
    }
    assert_eq!(
        (&segments, transcription.transcript().duration),
        (&transcription.transcript().segments, 43.0)
    );
    assert!(segments.is_sorted_by(|one, next| one.start < one.end && one.end <= next.start), "{segments:?}");
    let (early, late): (Vec<_>, Vec<_>) = segments.iter().partition(|segment| segment.start < 35.0);
    assert!(early[0].start >= 30.0 && late[0].start >= 40.0, "{segments:?}");
    Ok(())
}

#[test]
fn a_loop_is_tried_again_at_a_higher_temperature_and_always_alike() -> Result<()> {
    // Of the text it has only two tokens left, and it cannot end.
    let barred: Vec<_> = (2..=256).collect();
    let folder = changed("generation_config.json", json!({"suppress_tokens": barred}));
    let mut model = Transcriber::load(folder.path(), &cpu())?;
    let first = model.transcribe(tone(), &TranscribeOptions::new())?;
    assert!(first.segments[0].compression_ratio > 2.4 && first.segments[0].tokens.len() < 100, "{first:?}");
    assert_eq!(first, model.transcribe(tone(), &TranscribeOptions::new())?);

    let warm = whisper(&cpu()).transcribe(tone(), &TranscribeOptions::new().temperature(1.0))?;
    assert_ne!(warm.text, whisper(&cpu()).transcribe(tone(), &TranscribeOptions::new())?.text);
    Ok(())
}

#[test]
fn a_model_keeps_the_language_and_the_task_that_it_was_saved_with() -> Result<()> {
    let forced = json!({"forced_decoder_ids": [[1, 259], [2, 261]]});
    for keys in [json!({"language": "german", "task": "translate"}), forced] {
        let mut model = Transcriber::load(changed("generation_config.json", keys).path(), &cpu())?;
        assert_starts_as(&model.transcribe(tone(), &TranscribeOptions::new())?, "translated");
        let undone = TranscribeOptions::new().language("auto").translate(false);
        assert_starts_as(&model.transcribe(tone(), &undone)?, "detected");
    }
    Ok(())
}

#[test]
fn a_prompt_is_only_text_and_its_end_is_kept() -> Result<()> {
    let notes = Arc::new(Mutex::new(String::new()));
    let heard = notes.clone();
    let mut model = whisper(&cpu().on_event(move |event| {
        if let Event::Note(note) = event {
            heard.lock().unwrap().push_str(note);
        }
    }));
    let mut with = |prompt: String| model.transcribe(tone(), &TranscribeOptions::new().prompt(prompt));
    // As text these fill all the room, which six control tokens would not.
    let end = "<|startofprev|>".repeat(6);
    assert_eq!(with(format!("One {end}"))?, with("é".repeat(1 << 20) + &end)?);
    assert!(notes.lock().unwrap().starts_with("only the last 79 tokens"));
    Ok(())
}

#[test]
fn mistakes_are_named() {
    let mut model = whisper(&cpu());
    let mut refusal = |options| message(model.transcribe(tone(), &options));
    assert!(refusal(TranscribeOptions::new().language("ja")).ends_with("one of de en fr"));
    assert!(refusal(TranscribeOptions::new().temperature(f32::NAN)).contains("from 0 to 1"));
    let with_nan = Audio::from_samples(vec![0.0, f32::NAN], 16_000).unwrap();
    assert!(message(model.transcribe(with_nan, &TranscribeOptions::new())).contains("NaN"));
    assert!(message(Audio::from_samples(vec![0.0], 0)).contains("sample rate"));

    let load = |path: &Path, options: Options| message(Transcriber::load(path, &options));
    assert!(load(&fixture("models/llama"), cpu()).contains("is not a speech model"));
    assert!(load(&fixture("speech/whisper"), cpu().context(8)).contains("does not apply to a speech model"));
    assert!(
        message(LanguageModel::load(fixture("speech/whisper"), &cpu())).contains("use it with transcribe")
    );
    for (keys, cause) in [
        (json!({"decoder_layers": 1}), "no place for `model.decoder.layers.1"),
        (json!({"encoder_attention_heads": 3}), "3 heads cannot share"),
        (json!({"num_mel_bins": 80}), "conv1.weight"),
        (json!({"architectures": ["WhisperForAudioClassification"]}), "does not transcribe"),
    ] {
        let error = load(changed("config.json", keys).path(), cpu());
        assert!(error.contains(cause), "{error}");
    }
    let english = changed("generation_config.json", json!({"is_multilingual": false}));
    let mut model = Transcriber::load(english.path(), &cpu()).unwrap();
    for options in [TranscribeOptions::new().translate(true), TranscribeOptions::new().language("de")] {
        assert!(message(model.transcribe(tone(), &options)).contains("knows only English"));
    }
}

//! Memory follows the job, not the size of the input. Only Linux enforces a limit on it.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::Write;

use serde_json::json;

use crate::support::{Anekit, Fixture, anekit, fixture};

const SENTENCE: &str = "The quick brown fox jumps over the lazy dog.\n";

fn within_1_gb(words: &str) -> Anekit {
    anekit("--threads 2 --no-cache").words(words).with_memory_limit(1 << 20)
}

#[test]
fn only_the_needed_start_of_a_200_mb_text_is_read() {
    let llama = Fixture::named("llama").folder;
    let mut text = tempfile::NamedTempFile::new().unwrap();
    let megabyte = SENTENCE.repeat(1_000_000 / SENTENCE.len() + 1);
    (0..200).for_each(|_| text.write_all(megabyte.as_bytes()).unwrap());

    let score = || within_1_gb("perplexity --max-tokens 100 --device cpu").model(&llama);
    assert_eq!(score().arg(text.path()).json(), score().arg("/dev/stdin").stdin(&SENTENCE.repeat(9)).json());

    let prompt = || within_1_gb("generate --device cpu").model(&llama);
    prompt().stdin_from(text.path()).fails(2, &["over 32 MiB", "shorten it"]);
    for raw in ["--raw", ""] {
        prompt()
            .words(raw)
            .stdin(&megabyte.repeat(30))
            .fails(2, &["far more than the context", "shorten it"]);
    }
    within_1_gb("verify --device sim --context 8 --input").arg(text.path()).arg(&llama).exits(0);
}

#[test]
fn only_the_start_of_a_long_line_is_embedded() {
    let embed = |text: &str| {
        within_1_gb("embed --device cpu --file /dev/stdin").model(fixture("encoders/bert")).stdin(text).json()
    };
    assert_eq!(embed(&"the cat ".repeat(2_000_000)), embed(&"the cat ".repeat(100)));
}

#[test]
fn a_7b_config_is_costed_without_its_weights_and_not_trained() {
    let scratch = tempfile::tempdir().unwrap();
    // A config's defaults are those of Llama 2 7B, whose card gives this count.
    const PARAMETERS: u64 = 6_738_415_616;
    fs::write(scratch.path().join("config.json"), json!({"model_type": "llama"}).to_string()).unwrap();
    let call = |words| within_1_gb(words).within(&scratch);

    for (weights, bytes_each) in [("fp16", 2.0), ("int8", 1.0)] {
        let pass = call("estimate config.json --position 1000 --weights").arg(weights).json();
        assert_eq!((&pass["position"], &pass["slots"]), (&json!(1000), &json!(2048)));
        // All but the embedding table is streamed.
        let streamed = pass["weight_bytes"].as_f64().unwrap() / (bytes_each * PARAMETERS as f64);
        assert!((0.97..1.0).contains(&streamed), "{weights}: {streamed}");
    }
    call("estimate cnofig.json").fails(2, &["cnofig.json", "No such file"]);
    call("estimate owner/name.json").fails(3, &["HF_HUB_OFFLINE"]);
    call("check config.json").fails(2, &["only a model's config", "name the folder"]);

    assert!(call("estimate config.json --train").json()["ms"].as_f64().unwrap() > 0.0);
    assert_eq!(call("train --model config.json --dry-run --device cpu").json()["parameters"], PARAMETERS);
    let cost = call("train --model config.json --dry-run --device sim").json();
    assert!(cost["host_bytes_per_step"].as_u64().unwrap() > 2 * PARAMETERS, "{cost}");

    let training = call("train --model config.json --out run --device cpu --data");
    training.arg(fixture("checkpoints/data.txt")).fails(2, &["107.8 GB", "smaller model"]);
    assert!(!scratch.path().join("run").exists());
}

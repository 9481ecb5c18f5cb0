use std::fs;

use serde_json::{Value, json};

use crate::support::{Anekit, Fixture, anekit};

fn score(file: impl AsRef<[u8]>, command: impl FnOnce(Anekit)) {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("text.txt"), file).unwrap();
    command(anekit("perplexity text.txt").model(Fixture::named("llama").folder).within(&scratch));
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

#[test]
fn json_holds_the_log_probabilities_of_transformers() {
    let fixture = Fixture::named("llama");
    let expected = numbers(&fixture.expected["logprobs"]);
    let count = expected.len() as f64;
    for (device, tolerance) in [("cpu", 0.001), ("sim", 0.03)] {
        score(fixture.string("text"), |command| {
            let result = command.arg("--device").arg(device).json();
            assert_eq!(result["device"], device);
            assert_eq!(result["tokens"], fixture.expected["tokens"]);
            let actual = numbers(&result["logprobs"]);
            assert_eq!(actual.len(), expected.len());
            let error = actual.iter().zip(&expected).map(|(ours, theirs)| (ours - theirs).abs()).sum::<f64>();
            assert!(error / count < tolerance, "{device}: {}", error / count);
            let loss = -expected.iter().sum::<f64>() / count;
            assert!((result["perplexity"].as_f64().unwrap().ln() - loss).abs() < tolerance);
        });
    }
}

#[test]
fn an_adapter_gives_the_log_probabilities_of_peft() {
    let adapter = Fixture::named("../adapters/llama-lora");
    score(adapter.string("text"), |command| {
        let result = command.words("--device cpu --adapter").arg(&adapter.folder).json();
        let actual = numbers(&result["logprobs"]);
        let expected = numbers(&adapter.expected["logprobs"]);
        assert_eq!(actual.len(), expected.len());
        assert!(actual.iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 0.001));
    });
}

#[test]
fn max_tokens_scores_the_start_alone() {
    let fixture = Fixture::named("llama");
    score(fixture.string("text"), |command| {
        let printed = command.words("--device cpu --max-tokens 10").exits(0).stdout;
        let perplexity =
            printed.strip_prefix("perplexity ").unwrap().strip_suffix(" over 10 tokens on cpu\n");
        let loss = -numbers(&fixture.expected["logprobs"])[..9].iter().sum::<f64>() / 9.0;
        assert!((perplexity.unwrap().parse::<f64>().unwrap().ln() - loss).abs() < 0.001, "{printed}");
    });
}

#[test]
fn text_saved_on_windows_gives_the_same_tokens() {
    let windows = "\u{feff}a\r\nb\r\n";
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [b"a\nb\n", windows.as_bytes(), &utf16] {
        // In GPT-2's byte alphabet, which the fixture uses, `a` is 64 and a line feed is 198.
        score(file, |command| {
            assert_eq!(command.words("--device cpu").json()["tokens"], json!([64, 198, 65, 198]));
        });
    }
}

#[test]
fn a_text_that_cannot_be_scored_is_refused() {
    score("a", |command| command.words("--device cpu").fails(2, &["at least 2 tokens"]));
    score(b"caf\xe9 noir", |command| command.words("--device cpu").fails(2, &["text.txt", "UTF-8"]));
    anekit("perplexity no-such-text.txt").fails(2, &["no-such-text.txt"]);
}

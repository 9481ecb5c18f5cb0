use serde_json::json;

use crate::support::{Anekit, Fixture, anekit};

fn llama_on_cpu(words: &str) -> Anekit {
    anekit("generate --device cpu").words(words).model(Fixture::named("llama").folder)
}

#[test]
fn json_holds_the_tokens_of_transformers() {
    for (name, device) in [("llama", "cpu"), ("llama", "sim"), ("gpt2", "cpu"), ("gpt2", "sim")] {
        let fixture = Fixture::named(name);
        let result = fixture.greedy().model(&fixture.folder).arg("--device").arg(device).json();
        assert_eq!(result["prompt_tokens"], fixture.expected["prompt_tokens"]);
        assert_eq!(result["tokens"], fixture.expected["greedy"], "{name} on {device}");
        assert_eq!(result["device"], device);
        assert_eq!(result["finish"], "max_tokens");
        for rate in ["prefill_tokens_per_s", "decode_tokens_per_s"] {
            assert!(result[rate].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn the_streamed_text_is_the_json_text() {
    let fixture = Fixture::named("llama");
    let command = || fixture.greedy().model(&fixture.folder).words("--device cpu");
    let printed = command().exits(0);
    let result = command().json();
    // The first greedy ids are 96 and 49: a byte that is no character alone, and `R`.
    assert!(printed.stdout.starts_with("\u{fffd}R"), "{}", printed.stdout);
    assert_eq!(printed.stdout, format!("{}\n", result["text"].as_str().unwrap()));
    assert_eq!(printed.stderr, "");
}

#[test]
fn a_prompt_goes_through_the_chat_template() {
    let templated = llama_on_cpu("--max-tokens 1 --system Hush Hello").json();
    let spelt_out = llama_on_cpu("--max-tokens 1 --raw")
        .arg("<|start|>system\nHush<|end|>\n<|start|>user\nHello<|end|>\n<|start|>assistant\n")
        .json();
    assert_eq!(templated["prompt_tokens"], spelt_out["prompt_tokens"]);
}

#[test]
fn a_prompt_can_come_from_standard_input() {
    let fixture = Fixture::named("llama");
    let result = llama_on_cpu("--raw --max-tokens 1").stdin(fixture.string("prompt")).json();
    assert_eq!(result["prompt_tokens"], fixture.expected["prompt_tokens"]);
    assert_eq!(result["decode_tokens_per_s"], json!(null));
}

#[test]
fn the_seed_decides_what_is_sampled() {
    let sample = |seed| {
        let command = llama_on_cpu("Hello --temperature 2 --ignore-eos --max-tokens 24");
        command.arg("--seed").arg(seed).json()["tokens"].take()
    };
    assert_eq!(sample("1"), sample("1"));
    assert_ne!(sample("1"), sample("2"));
}

#[test]
fn a_full_context_ends_the_text_with_a_note() {
    let fixture = Fixture::named("llama");
    let printed = fixture.greedy().model(&fixture.folder).words("--device cpu --context 24 --json").exits(0);
    assert!(printed.stderr.contains("context of 24 tokens is full"), "{}", printed.stderr);
    assert_eq!(printed.json()["finish"], "context");
    // 18 of the prompt and 6 new tokens fill the cache, and the last of them yields one more.
    assert_eq!(printed.json()["tokens"], json!(fixture.expected["greedy"].as_array().unwrap()[..7]));
}

#[test]
fn a_closed_output_ends_the_command_quietly() {
    for words in ["--max-tokens 8 Hello", "--max-tokens 8 --json Hello"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(llama_on_cpu(words).stdout(writer).exits(0).stderr, "");
    }
}

#[test]
fn a_prompt_must_fit_the_context() {
    llama_on_cpu("--raw --context 8 abcdefghi").fails(2, &["9 tokens", "holds 8", "raise --context"]);
    llama_on_cpu("--raw").arg("a".repeat(257)).fails(2, &["257 tokens", "shorten", "256 at most"]);
}

#[test]
fn an_empty_prompt_is_refused() {
    for words in ["", "--raw"] {
        llama_on_cpu(words).arg("").fails(2, &["the prompt is empty"]);
    }
}

#![cfg(ane_standin)]
//! The whole `ane` path: the real binding on the stand-in framework. `scripts/check-standin` runs it.

#[expect(dead_code, reason = "the other test binary uses the rest")]
mod support;

use support::{Anekit, Fixture, anekit};

/// Each fault, and what a message about it must say.
const FAULTS: [(&str, &str); 3] = [
    ("no-engine", "Neural Engine"),
    ("wrong-result", "failed its self-check"),
    ("reject-compile", "the fault reject-compile is set"),
];

fn greedy(fixture: &Fixture) -> Anekit {
    fixture.greedy().model(&fixture.folder).words("--placement engine")
}

#[test]
fn ane_generates_the_tokens_of_transformers() {
    for name in ["llama", "qwen3", "gpt2"] {
        let fixture = Fixture::named(name);
        let result = greedy(&fixture).words("--device ane").json();
        assert_eq!(result["device"], "ane");
        assert_eq!(result["tokens"], fixture.expected["greedy"], "{name}");
    }
}

#[test]
fn ane_equals_sim_across_prefill_chunks_and_programs() {
    for name in ["llama", "mistral", "gpt2"] {
        let fixture = Fixture::named(name);
        let on = |device, command| {
            anekit(command)
                .words("--placement engine --layers-per-program 1 --chip m4 --device")
                .arg(device)
                .model(&fixture.folder)
                .stdin(fixture.string("text"))
                .json()
        };
        let generate = "generate --raw --temperature 0 --ignore-eos --max-tokens 16";
        let (ane, sim) = (on("ane", generate), on("sim", generate));
        assert!(ane["prompt_tokens"].as_array().unwrap().len() > 64, "one chunk would hold the prompt");
        assert_eq!(ane["tokens"].as_array().unwrap().len(), 16);
        assert_eq!(ane["tokens"], sim["tokens"], "{name}");

        // The stand-in evaluates through the simulator, so any difference at all is the binding's.
        let score = "perplexity /dev/stdin";
        assert_eq!(on("ane", score)["logprobs"], on("sim", score)["logprobs"], "{name}");
    }
}

#[test]
fn auto_picks_a_healthy_engine() {
    let fixture = Fixture::named("llama");
    let printed = greedy(&fixture).arg("--json").exits(0);
    assert!(printed.stderr.contains("using ane"), "{}", printed.stderr);
    assert_eq!(printed.json()["device"], "ane");
    assert_eq!(printed.json()["tokens"], fixture.expected["greedy"]);
}

#[test]
fn auto_says_why_it_leaves_a_faulty_engine() {
    let fixture = Fixture::named("llama");
    for (fault, reason) in FAULTS {
        let printed = greedy(&fixture).arg("--json").env("STANDIN_FAULT", fault).exits(0);
        assert!(
            printed.stderr.contains("using cpu") && printed.stderr.contains(reason),
            "{}",
            printed.stderr
        );
        assert_eq!(printed.json()["device"], "cpu");
        assert_eq!(printed.json()["tokens"], fixture.expected["greedy"]);
    }
}

#[test]
fn a_named_engine_never_falls_back() {
    let fixture = Fixture::named("llama");
    for (fault, reason) in FAULTS {
        greedy(&fixture)
            .words("--device ane")
            .env("STANDIN_FAULT", fault)
            .fails(3, &[reason, "--device cpu"]);
    }
}

#[test]
fn ane_trains_to_the_weights_of_sim() {
    let fixture = Fixture::named("llama");
    let on = |device| {
        let scratch = tempfile::tempdir().unwrap();
        let result =
            anekit("train --data /dev/stdin --steps 3 --seq 32 --batch 1 --lr 0.001 --placement engine")
                .words("--chip m4 --device")
                .arg(device)
                .model(&fixture.folder)
                .arg("--out")
                .arg(scratch.path())
                .stdin(fixture.string("text"))
                .json();
        assert_eq!(result["device"], device);
        assert_eq!(result["skipped_steps"], 0);
        assert!(result["dispatches_per_step"].as_u64().unwrap() > 0);
        (result["last_loss"].clone(), std::fs::read(scratch.path().join("model.safetensors")).unwrap())
    };
    assert!(on("ane") == on("sim"));
}

//! Adapters that PEFT wrote, against what it computed with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anekit::{Event, LanguageModel, Options, Prompt};
use serde_json::{Value, json};

use crate::language::{greedy, mean_distance};
use crate::{cpu, fixture, message, sim};

#[derive(serde::Deserialize)]
struct Expected {
    base: String,
    text: String,
    logprobs: Vec<f32>,
}

fn adapter(name: &str) -> PathBuf {
    fixture("adapters").join(name)
}

fn expected(adapter: &Path) -> Expected {
    serde_json::from_slice(&fs::read(adapter.join("expected.json")).unwrap()).unwrap()
}

fn load(base: &str, adapter: &Path, options: Options) -> anekit::Result<LanguageModel> {
    LanguageModel::load(fixture("models").join(base), &options.adapter(adapter))
}

fn distance(model: &mut LanguageModel, expected: &Expected) -> f32 {
    mean_distance(&model.score(&expected.text, None).unwrap().logprobs, &expected.logprobs)
}

#[test]
fn every_adapter_matches_peft() {
    let folders: Vec<_> =
        fixture("adapters").read_dir().unwrap().flatten().map(|entry| entry.path()).collect();
    assert!(folders.len() >= 4);
    for folder in folders {
        let expected = expected(&folder);
        let unadapted =
            mean_distance(&crate::language::expected(&expected.base).logprobs, &expected.logprobs);
        assert!(unadapted > 0.06, "{folder:?} changes too little to be told from its base: {unadapted}");
        for (options, tolerance) in [(cpu(), 1e-4), (sim("m1"), 0.03), (sim("m4"), 0.03)] {
            let mut model = load(&expected.base, &folder, options.clone()).unwrap();
            let distance = distance(&mut model, &expected);
            assert!(distance < tolerance, "{folder:?}, {options:?}: {distance}");
            assert!(
                model
                    .plan()
                    .iter()
                    .flat_map(|plan| &plan.entries)
                    .all(|entry| entry.engine_mac_fraction == 1.0)
            );
        }
    }
}

#[test]
fn a_swap_compiles_nothing_and_forgets_the_cache() {
    let (first, second) = (adapter("llama-lora"), adapter("llama-rslora"));
    for (options, tolerance) in [(cpu(), 1e-4), (sim("m4"), 0.03)] {
        let compiles = Arc::new(AtomicUsize::new(0));
        let counter = compiles.clone();
        let counting = options.clone().on_event(move |event| {
            counter.fetch_add(matches!(event, Event::Compile { .. }).into(), Ordering::Relaxed);
        });
        let continued = |model: &mut LanguageModel| {
            model.generate(&Prompt::raw("Why is the sky blue?"), &greedy(16)).unwrap().tokens
        };
        let mut model = load("llama", &first, counting).unwrap();
        let (before, compiled) = (continued(&mut model), compiles.load(Ordering::Relaxed));
        model.set_adapter(&second).unwrap();
        let after = continued(&mut model);
        assert_ne!(after, before);
        assert_eq!(after, continued(&mut load("llama", &second, options).unwrap()));
        assert_eq!(compiles.load(Ordering::Relaxed), compiled);

        assert!(message(model.set_adapter(adapter("qwen3-subset"))).contains("load the model again"));
        assert!(distance(&mut model, &expected(&second)) < tolerance);
    }
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    for (key, value) in [
        ("use_dora", json!(true)),
        ("modules_to_save", json!(["lm_head"])),
        ("rank_pattern", json!({"q_proj": 2})),
        ("alpha_pattern", json!({"q_proj": 2})),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
        ("bias", json!("all")),
        ("r", json!(5)),
    ] {
        let (original, copy) = (adapter("llama-lora"), tempfile::tempdir().unwrap());
        let (settings, weights) = ("adapter_config.json", "adapter_model.safetensors");
        let mut config: Value = serde_json::from_slice(&fs::read(original.join(settings)).unwrap()).unwrap();
        config[key] = value;
        fs::write(copy.path().join(settings), config.to_string()).unwrap();
        fs::copy(original.join(weights), copy.path().join(weights)).unwrap();
        let message = message(load("llama", copy.path(), cpu()));
        assert!(message.contains(&format!("`{key}`")), "{message}");
    }
}

#[test]
fn an_adapter_in_the_wrong_place_is_explained() {
    let (lora, base) = (adapter("llama-lora"), fixture("models/llama"));
    let scratch = tempfile::tempdir().unwrap();
    let compiled = scratch.path().join("compiled");
    anekit::compile(&base, &compiled, &cpu()).unwrap();
    for (message, wanted) in [
        (message(LanguageModel::load(&compiled, &cpu().adapter(&lora))), "cannot take an adapter"),
        (message(LanguageModel::load(&lora, &cpu())), "`model: llama` `adapter:"),
        (message(load("llama", &base, cpu())), "is not an adapter"),
        (
            message(load("gpt2", &lora, cpu())),
            "`base_model.model.model.layers.0.mlp.down_proj.lora_A.weight`",
        ),
        (message(load("qwen3", &lora, cpu())), "is the adapter's base"),
        (message(LanguageModel::load(&base, &cpu()).unwrap().set_adapter(&lora)), "without an adapter"),
    ] {
        assert!(message.contains(wanted), "{message}");
    }
}

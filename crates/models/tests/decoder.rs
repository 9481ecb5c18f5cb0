//! Graphs against transformers' answers, and the checkpoints that must be refused.

mod common;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use anekit_mil::ops::Call;
use anekit_mil::reference::{States, evaluate};
use anekit_mil::{DType, Function, Tensor, TensorType, verify};
use anekit_models::Decoder;
use common::{assert_refused, copy_of, edit, edited, fixture, fixtures};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

/// The same ops, typed for another sequence length.
fn with_rows(function: &Function, rows: usize) -> Function {
    let mut retyped = function.clone();
    for input in function.arguments() {
        retyped[input].ty = TensorType::new(DType::Int32, [1, rows]).into();
    }
    for op in function.computations() {
        retyped[op.results[0]].ty = Call::new(&retyped, op).infer().unwrap().remove(0).into();
    }
    retyped
}

fn logits(function: &Function, tokens: &[u32], start: usize, states: &mut States) -> Vec<f64> {
    let shape = [1, tokens.len()];
    let arguments = [
        Tensor::new(shape, tokens.iter().map(|&token| token as i32).collect()),
        Tensor::new(shape, (start as i32..).take(tokens.len()).collect()),
    ];
    evaluate(&with_rows(function, tokens.len()), &arguments, states).unwrap()[0].to_f64()
}

fn first_logits(folder: &Path) -> Vec<f64> {
    let decoder = Decoder::load(folder, Some(32)).unwrap();
    logits(decoder.program.function("next").unwrap(), &Vec::from_iter(40..60), 0, &mut States::new())
}

fn rewrite_weights(folder: &Path, change: impl for<'a> FnOnce(&mut HashMap<String, TensorView<'a>>)) {
    let path = folder.join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().collect();
    change(&mut tensors);
    fs::write(path, safetensors::serialize(tensors, None).unwrap()).unwrap();
}

#[test]
fn log_probabilities_match_transformers() {
    for (folder, expected) in fixtures() {
        let decoder = Decoder::load(&folder, Some(128)).unwrap();
        let is_wrapped = fs::read_to_string(folder.join("config.json")).unwrap().contains("text_config");
        assert_eq!(decoder.notes.len(), usize::from(is_wrapped), "{folder:?}: {:?}", decoder.notes);
        assert!(decoder.notes.iter().all(|note| note.starts_with("only the text model is loaded")));
        // Positions alone cannot say that a text will be long. `LanguageModel` does, and is tested for it.
        if decoder.short_context.is_some() {
            continue;
        }
        let score = decoder.program.function("score").unwrap();
        let mut states = States::new();
        let stepwise: Vec<_> = (expected.tokens.iter().enumerate())
            .flat_map(|(position, &token)| logits(score, &[token], position, &mut states))
            .collect();
        for all in [stepwise, logits(score, &expected.tokens, 0, &mut States::new())] {
            assert_eq!(all.len(), (expected.logprobs.len() + 1) * decoder.vocabulary);
            for (index, (row, wanted)) in all.chunks(decoder.vocabulary).zip(&expected.logprobs).enumerate() {
                let total: f64 = row.iter().map(|logit| logit.exp()).sum();
                let logprob = row[expected.tokens[index + 1] as usize] - total.ln();
                assert!((logprob - wanted).abs() < 2e-4, "{folder:?} at {index}: {logprob}, not {wanted}");
            }
        }
    }
}

#[test]
fn greedy_tokens_match_transformers() {
    for (folder, expected) in fixtures() {
        let decoder = Decoder::load(&folder, Some(64)).unwrap();
        let next = decoder.program.function("next").unwrap();
        let mut states = States::new();
        let mut pending = expected.prompt_tokens;
        let mut position = 0;
        let count = decoder.short_context.map_or(usize::MAX, |short| short + 1 - pending.len());
        for wanted in expected.greedy.into_iter().take(count) {
            let row = logits(next, &pending, position, &mut states);
            let best = (0..row.len()).max_by(|&left, &right| row[left].total_cmp(&row[right])).unwrap();
            assert_eq!(best as u32, wanted, "{folder:?} at {position}");
            (position, pending) = (position + pending.len(), vec![wanted]);
        }
    }
}

#[test]
fn ops_read_back_from_text_get_their_layers_again() {
    let layers = |function: &Function| -> Vec<_> {
        function.computations().map(|op| (op.kind, op.origin.layer)).collect()
    };
    for (folder, _) in fixtures() {
        for function in Decoder::load(&folder, None).unwrap().program.functions {
            let mut read_back = function.clone();
            read_back.body.ops.iter_mut().for_each(|op| op.origin = Default::default());
            anekit_models::number_layers(&mut read_back);
            assert_eq!(layers(&read_back), layers(&function), "{folder:?}");
        }
    }
}

#[test]
fn functions_share_their_tensors_and_ops_know_their_layer() {
    for (folder, _) in fixtures() {
        let program = Decoder::load(&folder, None).unwrap().program;
        let weights = |function: &Function| -> HashSet<_> {
            let tensors = function.body.ops.iter().filter_map(|op| function.constant(op.results[0]));
            tensors
                .filter(|tensor| tensor.ty().rank() > 0 && tensor.dtype().is_float())
                .map(Tensor::identity)
                .collect()
        };
        assert!(weights(&program.functions[1]).is_subset(&weights(&program.functions[0])));
        for function in &program.functions {
            verify(function).unwrap();
            let ports: Vec<_> =
                function.body.inputs.iter().map(|&input| function[input].name.as_str()).collect();
            assert_eq!(ports[..2], ["tokens", "positions"]);
            let states = match folder.file_name().unwrap().to_str().unwrap() {
                "lfm2" => "conv_state_0 key_cache_1 value_cache_1 conv_state_2",
                "qwen3_5" => {
                    "conv_state_0 delta_state_0 key_cache_1 value_cache_1 conv_state_2 delta_state_2"
                }
                // Its last two layers share these.
                "gemma4" => "key_cache_0 value_cache_0 key_cache_1 value_cache_1 key_cache_2 value_cache_2",
                _ => "key_cache_0 value_cache_0 key_cache_1 value_cache_1",
            };
            assert_eq!(ports[2..].join(" "), states);
            for op in &function.body.ops {
                let scope = op.origin.scope.as_ref().unwrap();
                assert_eq!(op.origin.layer, scope.split('.').find_map(|part| part.parse().ok()), "{scope}");
            }
        }
    }
}

#[test]
fn the_context_is_capped_by_the_model() {
    let load = |context| Decoder::load(&fixture("gpt2"), context);
    let default = load(None).unwrap();
    let large = load(Some(usize::MAX)).unwrap();
    assert_eq!((default.context, default.max_context, default.notes.len()), (128, 128, 0));
    assert!(large.context == 128 && large.notes[0].contains("128 tokens"));
    assert_refused(load(Some(0)), "at least 1 token");
    let long = edited("llama", "config.json", json!({"max_position_embeddings": 8192}));
    assert_eq!(Decoder::load(long.path(), None).unwrap().context, 2048);
}

#[test]
fn unknown_keys_give_one_note() {
    let changes = json!({"zest": 1, "rope_interleaved": false, "partial_rotary_factor": 1.0, "verve": null});
    let notes = Decoder::load(edited("llama", "config.json", changes).path(), None).unwrap().notes;
    assert_eq!(notes, ["config.json has unknown keys, which are ignored: `zest`, `verve`"]);
}

#[test]
fn a_null_window_is_no_window() {
    let with =
        |window| first_logits(edited("mistral", "config.json", json!({"sliding_window": window})).path());
    assert_eq!(with(None), with(Some(20)));
    assert_ne!(with(None), with(Some(19)));
}

#[test]
fn configs_are_refused_by_name() {
    for (name, changes, message) in [
        ("llama", json!({"model_type": "gemma2"}), "\"gemma2\" is not supported"),
        ("llama", json!({"model_type": null}), "`model_type` is missing"),
        ("llama", json!({"architectures": ["LlamaModel"]}), "`LlamaModel`"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("llama", json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`partial_rotary_factor`"),
        ("llama", json!({"final_logit_softcapping": 30.0}), "`final_logit_softcapping`"),
        ("llama", json!({"rope_interleaved": true}), "`rope_interleaved`"),
        ("llama", json!({"sliding_window": 8}), "`sliding_window`"),
        ("llama", json!({"rope_scaling": {"type": "longrope"}}), "\"longrope\""),
        ("llama", json!({"rope_scaling": {"type": "linear"}}), "needs `factor`"),
        ("llama", json!({"rope_scaling": {"mrope_section": [1]}}), "`mrope_section`"),
        ("llama", json!({"hidden_act": "mish"}), "`hidden_act`"),
        ("llama", json!({"hidden_size": "32"}), "`hidden_size`"),
        ("llama", json!({"num_attention_heads": 0}), "`num_attention_heads`"),
        ("llama", json!({"num_key_value_heads": 3}), "`num_key_value_heads`"),
        ("llama", json!({"num_hidden_layers": 1u64 << 40}), "`num_hidden_layers`"),
        ("llama", json!({"vocab_size": -1}), "`vocab_size`"),
        ("llama", json!({"head_dim": 1 << 20}), "`head_dim`"),
        ("llama", json!({"rms_norm_eps": -1}), "`rms_norm_eps`"),
        (
            "llama",
            json!({"intermediate_size": 64}),
            "gate_proj.weight` is [48, 32], but config.json implies [64, 32]",
        ),
        ("llama", json!({"tie_word_embeddings": false}), "lack the tensor `lm_head.weight`"),
        ("llama", json!({"num_hidden_layers": 1}), "does not use: `model.layers.1.input_layernorm.weight`"),
        ("llama-sharded", json!({"mlp_bias": false}), "`model.layers.0.mlp.down_proj.bias`"),
        ("qwen3", json!({"layer_types": ["full_attention"]}), "`layer_types` has 1 entries"),
        ("qwen3", json!({"use_sliding_window": false}), "there is no window"),
        ("gpt2", json!({"add_cross_attention": true}), "`add_cross_attention`"),
        ("gpt2", json!({"n_head": 5}), "`n_head`"),
        (
            "phi3",
            json!({"partial_rotary_factor": 0.5}),
            "`short_factor` must have a number above 0 for each of 4",
        ),
        ("phi3", json!({"partial_rotary_factor": 1.5}), "`partial_rotary_factor` must be at most 1"),
        ("phi3", json!({"lm_head_bias": true}), "`lm_head_bias`"),
        ("smollm3", json!({"no_rope_layers": [1]}), "`no_rope_layers` has 1 entries"),
        ("granite", json!({"logits_scaling": 0}), "`logits_scaling`"),
        ("granite4", json!({"num_local_experts": 4}), "`num_local_experts` asks for a mixture of experts"),
        ("granite4", json!({"layer_types": ["mamba", "attention"]}), "Mamba layers"),
        ("gemma3-overflow", json!({"attn_logit_softcapping": 50.0}), "`attn_logit_softcapping`"),
        ("gemma3-overflow", json!({"use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        ("gemma3-overflow", json!({"rope_parameters": {"rope_theta": 5.0}}), "`rope_parameters`"),
        ("gemma3", json!({"text_config": {"model_type": "llama"}}), "`text_config`: `model_type`"),
        (
            "gemma4-text",
            json!({"enable_moe_block": true}),
            "`enable_moe_block` asks for a mixture of experts",
        ),
        ("gemma4-text", json!({"use_bidirectional_attention": "all"}), "`use_bidirectional_attention`"),
        ("gemma4-text", json!({"num_kv_shared_layers": 1}), "`num_kv_shared_layers`"),
        ("gemma4-text", json!({"per_layer_config": {"1": {"sliding_window": 4}}}), "`sliding_window`"),
        ("gemma4-text", json!({"per_layer_config": {"2": {}}}), "not the index of a layer"),
        ("lfm2", json!({"conv_L_cache": 1}), "`conv_L_cache`"),
        ("lfm2", json!({"conv_L_cache": 4}), "conv.conv.weight` is [32, 1, 3]"),
        ("lfm2", json!({"model_type": "lfm2_moe"}), "\"lfm2_moe\" is not supported"),
    ] {
        assert_refused(Decoder::load(edited(name, "config.json", changes).path(), None), message);
    }
}

#[test]
fn a_wrapped_text_model_loads_under_each_spelling_of_its_names() {
    for name in ["gemma3", "gemma4", "qwen3_5"] {
        for (prefix, head) in [
            ("model.language_model.", "lm_head."),
            ("language_model.model.", "language_model.lm_head."),
            ("model.", "lm_head."),
        ] {
            let copy = copy_of(name);
            rewrite_weights(copy.path(), |tensors| {
                let respelt = |old: &str| {
                    let rest = old
                        .strip_prefix("model.language_model.")
                        .or(old.strip_prefix("language_model.model."));
                    rest.map_or(old.replace("lm_head.", head), |rest| format!("{prefix}{rest}"))
                };
                *tensors = tensors.drain().map(|(old, tensor)| (respelt(&old), tensor)).collect();
                assert!(tensors.contains_key(&format!("{prefix}norm.weight")));
                tensors.insert("mtp.norm.weight".into(), tensors[&format!("{prefix}norm.weight")].clone());
            });
            assert_eq!(first_logits(copy.path()), first_logits(&fixture(name)), "{name}, {prefix}");
            assert!(Decoder::load(copy.path(), None).unwrap().notes[0].contains("`mtp`"));
        }
    }
}

#[test]
fn a_layer_that_shares_its_keys_may_have_been_saved_with_its_own() {
    for (layer, is_shared) in [(4, true), (14, false)] {
        let copy = copy_of("gemma4");
        rewrite_weights(copy.path(), |tensors| {
            let name = |layer| format!("model.language_model.layers.{layer}.self_attn.k_proj.weight");
            tensors.insert(name(layer), tensors[&name(2)].clone());
        });
        assert_eq!(Decoder::load(copy.path(), None).is_ok(), is_shared);
    }
}

#[test]
fn sizes_count_the_matrices_of_every_family() {
    for (folder, _) in fixtures() {
        let program = Decoder::load(&folder, None).unwrap().program;
        let function = &program.functions[0];
        let table_or_weight = |op: &anekit_mil::Op| {
            let is_of_tokens = op.arg("indices").is_some_and(|indices| function[indices].name == "tokens");
            function.constant(op.arg(if is_of_tokens { "x" } else { "weight" })?)
        };
        let matrices: HashMap<_, _> = function
            .computations()
            .filter_map(table_or_weight)
            .map(|matrix| (matrix.identity(), matrix.count()))
            .collect();
        assert_eq!(
            Decoder::sizes(&folder).unwrap().parameters,
            matrices.values().sum::<usize>(),
            "{folder:?}"
        );
    }
}

#[test]
fn a_tied_head_may_be_stored_under_either_name_or_both() {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    for keep_embedding in [true, false] {
        let copy = copy_of("llama");
        rewrite_weights(copy.path(), |tensors| {
            tensors.insert("lm_head.weight".into(), tensors[EMBEDDING].clone());
            tensors.retain(|name, _| keep_embedding || name != EMBEDDING);
        });
        assert_eq!(first_logits(copy.path()), first_logits(&fixture("llama")));
    }
    let apart = edited("mistral", "config.json", json!({"tie_word_embeddings": true}));
    assert_eq!(first_logits(apart.path()), first_logits(&fixture("mistral")));
    assert!(Decoder::load(apart.path(), None).unwrap().notes[0].contains("has its own values"));
}

#[test]
fn damaged_weights_are_refused() {
    let copy = copy_of("llama");
    let path = copy.path().join("model.safetensors");
    let load = || Decoder::load(copy.path(), None);
    rewrite_weights(copy.path(), |tensors| {
        tensors.insert("model.norm.weight".into(), TensorView::new(Dtype::I8, vec![32], &[0; 32]).unwrap());
    });
    assert_refused(load(), "`model.norm.weight` is stored as I8");
    let bytes = fs::read(&path).unwrap();
    for length in [0, 5, 100, bytes.len() - 1] {
        fs::write(&path, &bytes[..length]).unwrap();
        assert_refused(load(), "model.safetensors: the weight file is truncated");
    }
    fs::write(&path, "<html>Sign in to continue</html>").unwrap();
    assert_refused(load(), "not valid safetensors");
    fs::remove_file(&path).unwrap();
    assert_refused(load(), "has no model.safetensors");
    fs::write(copy.path().join("tiny.gguf"), "").unwrap();
    assert_refused(load(), "to use a GGUF file in it, name that file");
    fs::write(copy.path().join("pytorch_model.bin"), "").unwrap();
    assert_refused(load(), "pytorch_model.bin is not supported");
}

#[test]
fn shards_must_exist_within_the_folder() {
    for (shard, message) in [("../x", "outside"), ("/x", "outside"), ("lost.safetensors", "is missing")] {
        let copy = copy_of("llama-sharded");
        edit(&copy.path().join("model.safetensors.index.json"), |index| {
            index["weight_map"]["lm_head.weight"] = shard.into();
        });
        assert_refused(Decoder::load(copy.path(), None), message);
    }
}

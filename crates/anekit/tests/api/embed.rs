//! Sentence embeddings, against transformers' for the same tiny checkpoints.

use std::fs;
use std::path::Path;

use anekit::{Embedder, LanguageModel, Model, Options};
use serde::Deserialize;

use crate::{cpu, fixture, message, sim};

#[derive(Deserialize)]
struct Expected {
    texts: Vec<String>,
    tokens: Vec<usize>,
    embeddings: Vec<Vec<f32>>,
}

fn expected(family: &str) -> Expected {
    serde_json::from_slice(&fs::read(fixture(&format!("encoders/{family}/expected.json"))).unwrap()).unwrap()
}

/// The fixture without its settings, and with its encoder in the subfolder `transformer`.
fn copy_of_bert(transformer: &str) -> tempfile::TempDir {
    let (folder, original) = (tempfile::tempdir().unwrap(), fixture("encoders/bert"));
    for name in ["config.json", "model.safetensors", "tokenizer.json", "1_Pooling/config.json"] {
        let place = if name.contains('/') { "" } else { transformer };
        let path = folder.path().join(place).join(name);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::copy(original.join(name), path))
            .unwrap();
    }
    let modules = fs::read_to_string(original.join("modules.json")).unwrap();
    fs::write(folder.path().join("modules.json"), modules.replace("\"\"", &format!("{transformer:?}")))
        .unwrap();
    folder
}

/// Embeds the fixture's texts `copies` times in one call.
#[track_caller]
fn assert_matches(model: &Path, family: &str, options: &Options, copies: usize, tolerance: f32) {
    let expected = expected(family);
    let texts: Vec<_> = expected.texts.iter().cycle().take(copies * expected.texts.len()).collect();
    let embeddings = Embedder::load(model, options).unwrap().embed(&texts).unwrap();
    assert_eq!(embeddings.len(), texts.len());
    for (embedding, (wanted, &tokens)) in
        embeddings.iter().zip(expected.embeddings.iter().zip(&expected.tokens).cycle())
    {
        assert_eq!(
            (embedding.tokens, embedding.truncated, embedding.vector.len()),
            (tokens, tokens == 40, wanted.len())
        );
        let largest = wanted.iter().fold(0f32, |largest, x| largest.max(x.abs()));
        let is_close = embedding.vector.iter().zip(wanted).all(|(x, y)| (x - y).abs() <= tolerance * largest);
        assert!(is_close, "{family}: {:?} is not {wanted:?}", embedding.vector);
    }
}

#[test]
fn every_family_and_pooling_matches_transformers() {
    for family in ["bert", "roberta", "mpnet", "distilbert", "modernbert", "nomic_bert", "qwen3"] {
        let folder = fixture(&format!("encoders/{family}"));
        assert_matches(&folder, family, &cpu(), 1, 1e-4);
        assert_matches(&folder, family, &sim("m4"), 1, 2e-2);
    }
}

#[test]
fn batches_give_what_single_texts_do() {
    assert_matches(&fixture("encoders/roberta"), "roberta", &cpu(), 20, 1e-4);
    for family in ["bert", "modernbert", "qwen3"] {
        assert_matches(&fixture(&format!("encoders/{family}")), family, &sim("m1"), 9, 2e-2);
    }
}

#[test]
fn a_batch_of_rotary_rows_stays_on_the_engine() {
    for family in ["modernbert", "nomic_bert", "qwen3"] {
        let compiled = tempfile::tempdir().unwrap();
        let options = sim("m4").shape("input_ids", &[2, 40]);
        let plan = anekit::compile(fixture(&format!("encoders/{family}")), &compiled, &options).unwrap();
        assert!(plan.entries[0].engine_mac_fraction > 0.99, "{plan:?}");
        assert_matches(compiled.path(), family, &sim("m4"), 1, 2e-2);
    }
}

#[test]
fn a_qwen3_folder_is_whichever_kind_of_model_is_asked_for() {
    for folder in ["encoders/qwen3", "models/qwen3"].map(fixture) {
        LanguageModel::load(&folder, &cpu()).unwrap();
        Embedder::load(&folder, &cpu()).unwrap();
    }
    // A caller that takes either kind goes by whether the folder says how to pool.
    Model::load(fixture("encoders/qwen3"), &cpu()).unwrap();
    assert!(message(Model::load(fixture("models/qwen3"), &cpu())).contains("is a language model"));
}

#[test]
fn an_encoder_is_also_a_graph_that_compiles_and_still_embeds() {
    let (folder, compiled) = (fixture("encoders/bert"), tempfile::tempdir().unwrap());
    let model = Model::load(&folder, &cpu()).unwrap();
    assert_eq!(model.input_names(), ["input_ids", "attention_mask", "token_type_ids"]);
    assert_eq!(model.outputs()[1].to_string(), "fp32 [?, 16]");

    let plan = anekit::compile(&folder, &compiled, &sim("m4").shape("input_ids", &[2, 40])).unwrap();
    assert!(plan.entries[0].engine_mac_fraction > 0.99, "{plan:?}");
    assert_matches(compiled.path(), "bert", &sim("m4"), 1, 2e-2);
}

#[test]
fn the_length_limit_is_found_wherever_sentence_transformers_looks() {
    const USUAL: &str = "sentence_bert_config.json";
    for (transformer, file, settings) in [
        ("", "sentence_xlm-roberta_config.json", r#"{"max_seq_length": 40}"#),
        ("0_Transformer", USUAL, r#"{"max_seq_length": 40}"#),
        ("", USUAL, r#"{"max_seq_length": 9, "tokenizer_args": {"model_max_length": 40}}"#),
        ("", USUAL, r#"{"max_seq_length": 9, "processing_kwargs": {"text": {"max_length": 40}}}"#),
        ("", USUAL, r#"{"processing_kwargs": {"text": {"max_length": 9}, "common": {"max_length": 40}}}"#),
    ] {
        let folder = copy_of_bert(transformer);
        fs::write(folder.path().join(transformer).join(file), settings).unwrap();
        assert_matches(folder.path(), "bert", &cpu(), 1, 1e-4);
    }
}

#[test]
fn truncate_dim_keeps_the_first_numbers_as_they_are() {
    let folder = copy_of_bert("");
    fs::write(folder.path().join("config_sentence_transformers.json"), r#"{"truncate_dim": 5}"#).unwrap();
    let compiled = tempfile::tempdir().unwrap();
    anekit::compile(&folder, &compiled, &sim("m4").shape("input_ids", &[1, 40])).unwrap();
    let expected = expected("bert");
    for (model, options, tolerance) in [(&folder, cpu(), 1e-5), (&compiled, sim("m4"), 1e-2)] {
        let mut embedder = Embedder::load(model, &options).unwrap();
        let vector = embedder.embed(&expected.texts[..1]).unwrap().remove(0).vector;
        assert_eq!((embedder.dimensions(), vector.len()), (5, 5));
        assert!(
            vector.iter().zip(&expected.embeddings[0]).all(|(x, y)| (x - y).abs() < tolerance),
            "{vector:?}"
        );
    }
}

#[test]
fn an_embedder_moves_between_threads_and_checks_tokens() {
    let mut embedder = Embedder::load(fixture("encoders/bert"), &cpu()).unwrap();
    let refusals = std::thread::spawn(move || {
        [vec![], vec![0; 41], vec![0, 56]].map(|row| message(embedder.embed_tokens(&[row])))
    });
    let [empty, long, unknown] = refusals.join().unwrap();
    assert!(
        empty.contains("not 0") && long.contains("1 to 40 tokens, not 41") && unknown.contains("no token 56")
    );
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let faults = [
        (
            "config.json",
            "\"hidden_act\"",
            "\"position_embedding_type\": \"relative_key\", \"hidden_act\"",
            "position_embedding_type",
        ),
        ("config.json", "\"num_hidden_layers\": 2", "\"num_hidden_layers\": 1", "encoder.layer.1."),
        ("modules.json", "models.Normalize", "models.LSTM", "LSTM"),
        ("modules.json", "1_Pooling", "../1_Pooling", "../1_Pooling"),
        ("1_Pooling/config.json", "mean_tokens", "median_tokens", "pooling_mode_median_tokens"),
    ];
    for (file, old, new, phrase) in faults {
        let (folder, original) = (copy_of_bert(""), fixture("encoders/bert"));
        fs::write(
            folder.path().join(file),
            fs::read_to_string(original.join(file)).unwrap().replace(old, new),
        )
        .unwrap();
        let error = message(Embedder::load(&folder, &cpu()));
        assert!(error.contains(phrase), "{error}");
    }
    assert!(message(Embedder::load(fixture("models/llama"), &cpu())).contains("not a text encoder"));
}

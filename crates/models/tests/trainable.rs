//! The training objective against transformers' and PEFT's answers, and what it exports.

mod common;

use std::fs;
use std::path::Path;

use anekit_mil::reference::{States, evaluate};
use anekit_mil::{Function, Tensor, verify};
use anekit_models::{Decoder, Lora, Tokenizer, Trainable, byte_tokenizer_files};
use common::{assert_refused, edited, fixture, fixtures};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

type Named = Vec<(String, Tensor)>;

fn objective(model: &mut Trainable, batch: usize, sequence: usize) -> (Function, Named) {
    let (function, list) = model.objective(batch, sequence).unwrap();
    verify(&function).unwrap();
    let inputs = function.arguments().skip(2).map(|input| (&function[input].name, function.ty(input)));
    assert!(inputs.eq(list.iter().map(|(_, input, value)| (input, value.ty()))));
    (function, list.into_iter().map(|(name, _, value)| (name, value)).collect())
}

fn loss(function: &Function, parameters: &Named, tokens: Vec<i32>, targets: Vec<i32>) -> f64 {
    let text = [tokens, targets].map(|ids| Tensor::new([1, ids.len()], ids));
    let arguments: Vec<_> =
        text.into_iter().chain(parameters.iter().map(|(_, value)| value.clone())).collect();
    evaluate(function, &arguments, &mut States::new()).unwrap()[0].to_f64()[0]
}

/// Scores a text as the second of two sequences, so that a leak from the first would show.
fn assert_scores(function: &Function, parameters: &Named, tokens: &[u32], logprobs: &[f64]) {
    let ids: Vec<_> = tokens.iter().map(|&token| token as i32).collect();
    let length = logprobs.len();
    let inputs: Vec<_> = ids[1..].iter().rev().chain(&ids[..length]).copied().collect();
    for counted in [0..length, 0..1, length - 1..length] {
        let target = |row| if counted.contains(&row) { ids[row + 1] } else { -1 };
        let targets = std::iter::repeat_n(-1, length).chain((0..length).map(target)).collect();
        let actual = loss(function, parameters, inputs.clone(), targets);
        let wanted = -logprobs[counted.clone()].iter().sum::<f64>() / counted.len() as f64;
        assert!((actual - wanted).abs() < 2e-4, "rows {counted:?}: {actual}, not {wanted}");
    }
}

fn saved(files: Vec<(String, Vec<u8>)>) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, content)| fs::write(folder.path().join(name), content).unwrap());
    folder
}

fn json_file(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

const RECURRENT: [&str; 2] = ["lfm2", "qwen3_5"];
const WRAPPED: [&str; 2] = ["gemma3", "gemma4"];

fn can_train(folder: &Path, lora: Option<Lora>) -> bool {
    let is_among = |names: [&str; 2]| names.iter().any(|name| folder.ends_with(name));
    !is_among(RECURRENT) && (lora.is_some() || !is_among(WRAPPED))
}

#[test]
fn what_cannot_be_trained_is_refused() {
    for name in RECURRENT {
        for lora in [None, Some(Lora { rank: 2, alpha: 4.0 })] {
            assert_refused(Trainable::pretrained(&fixture(name), lora, 0), "recurrent layers");
        }
    }
    for name in WRAPPED {
        assert_refused(Trainable::pretrained(&fixture(name), None, 0), "also reads images");
    }
}

#[test]
fn the_loss_matches_transformers_and_a_new_adapter_changes_nothing() {
    for (folder, expected) in fixtures() {
        for lora in
            [None, Some(Lora { rank: 2, alpha: 4.0 })].into_iter().filter(|&lora| can_train(&folder, lora))
        {
            println!("{folder:?} with {lora:?}");
            let mut model = Trainable::pretrained(&folder, lora, 0).unwrap();
            let (function, parameters) = objective(&mut model, 2, expected.logprobs.len());
            assert_scores(&function, &parameters, &expected.tokens, &expected.logprobs);
            assert!(parameters.iter().all(|(name, _)| name.contains(".lora_") == lora.is_some()));
        }
    }
}

#[test]
fn an_exported_model_loads_with_the_same_parameters() {
    for (folder, _) in fixtures().into_iter().filter(|(folder, _)| can_train(folder, None)) {
        let config = json_file(&folder.join("config.json"));
        for model in [Trainable::pretrained(&folder, None, 0), Trainable::random(config, 0)] {
            let mut model = model.unwrap();
            let (_, parameters) = objective(&mut model, 1, 4);
            let copy = saved(model.export(&parameters, "").unwrap());
            assert_eq!(Decoder::load(copy.path(), None).unwrap().notes, [""; 0]);
            let mut loaded = Trainable::pretrained(copy.path(), None, 0).unwrap();
            assert!(objective(&mut loaded, 1, 4).1 == parameters, "{folder:?}");
            assert_eq!(loaded.config["dtype"], "float32");

            assert_refused(model.export(&parameters[1..], ""), "is missing");
            let extra = [&parameters[..], &[("stray".into(), Tensor::scalar(0.0f32))]].concat();
            assert_refused(model.export(&extra, ""), "`stray`");
        }
    }
}

#[test]
fn lora_scores_and_exports_as_peft_does() {
    for (name, base, rank, alpha) in [("llama-lora", "llama", 4, 8.0), ("gpt2-lora", "gpt2", 3, 6.0)] {
        let folder = fixture("../adapters").join(name);
        let expected = json_file(&folder.join("expected.json"));
        let tokens: Vec<u32> = serde_json::from_value(expected["tokens"].clone()).unwrap();
        let logprobs: Vec<f64> = serde_json::from_value(expected["logprobs"].clone()).unwrap();
        let mut model = Trainable::pretrained(&fixture(base), Some(Lora { rank, alpha }), 0).unwrap();
        let (function, mut parameters) = objective(&mut model, 2, logprobs.len());

        // Loading for inference multiplies each B by the scale, which is 2 and so divides out exactly.
        let adapter = Decoder::load_adapted(&fixture(base), None, Some(&folder)).unwrap().adapter.unwrap();
        for ((name, value), loaded) in parameters.iter_mut().zip(adapter.values()) {
            let scale = if name.contains("lora_B") { 2.0 } else { 1.0 };
            *value = Tensor::new(loaded.shape(), loaded.to_f32().iter().map(|x| x / scale).collect());
        }
        assert_scores(&function, &parameters, &tokens, &logprobs);

        let copy = saved(model.export(&parameters, base).unwrap());
        let files = [copy.path(), &folder].map(|at| fs::read(at.join("adapter_model.safetensors")).unwrap());
        let [ours, theirs] = [&files[0], &files[1]].map(|file| SafeTensors::deserialize(file).unwrap());
        assert_eq!(ours.len(), theirs.len());
        assert!(theirs.iter().all(|(name, tensor)| ours.tensor(name).unwrap() == tensor), "{name}");
        let reloaded = Decoder::load_adapted(&fixture(base), None, Some(copy.path())).unwrap();
        assert!(reloaded.adapter.unwrap().values() == adapter.values());
    }
}

#[test]
fn random_weights_have_their_distribution_and_follow_the_seed() {
    let tiny =
        |seed| objective(&mut Trainable::random(Trainable::preset("tiny").unwrap(), seed).unwrap(), 1, 8).1;
    let parameters = tiny(1);
    assert!(parameters == tiny(1) && parameters != tiny(2));
    // The tied table, nine tensors in each of two blocks, and the last norm.
    assert_eq!(parameters.len(), 20);
    assert!(parameters[2].1.shape() == parameters[3].1.shape() && parameters[2].1 != parameters[3].1);
    for (name, value) in parameters {
        let values = value.to_f64();
        let moment = |power| values.iter().map(|x| (x / 0.02).powi(power)).sum::<f64>() / values.len() as f64;
        match value.shape().len() {
            1 => assert!(values.iter().all(|&gain| gain == 1.0), "{name}"),
            _ => assert!(
                moment(1).abs() < 0.04 && (moment(2) - 1.0).abs() < 0.05 && (moment(4) - 3.0).abs() < 0.4,
                "{name}"
            ),
        }
    }
    let mut adapted =
        Trainable::pretrained(&fixture("llama"), Some(Lora { rank: 8, alpha: 8.0 }), 0).unwrap();
    let narrow = objective(&mut adapted, 1, 1).1[0].1.to_f64();
    let extremes =
        [f64::min, f64::max].map(|pick| narrow.iter().copied().fold(0.0, pick).abs() * 32f64.sqrt());
    assert!(extremes.iter().all(|extreme| (0.9..=1.0).contains(extreme)), "{extremes:?}");
}

#[test]
fn impossible_settings_are_refused() {
    let lora = |rank, alpha| Trainable::pretrained(&fixture("llama"), Some(Lora { rank, alpha }), 0);
    assert_refused(lora(0, 1.0), "rank must be from 1");
    assert_refused(lora(2, f32::NAN), "`lora_alpha` must be above 0");
    let mut model = lora(2, 2.0).unwrap();
    assert_refused(model.objective(0, 8), "`batch`");
    assert_refused(model.objective(1, 257), "`sequence` must be from 1 to 256");
    assert_refused(model.objective(usize::MAX, 8), "too large");
    assert_refused(Trainable::random(json!([]), 0), "JSON object");
    let shallow = edited("llama", "config.json", json!({"num_hidden_layers": 1}));
    assert_refused(Trainable::pretrained(shallow.path(), None, 0).unwrap().objective(1, 4), "does not use");
    let notes = Trainable::pretrained(&fixture("gpt2"), None, 0).unwrap().notes;
    assert!(notes[0].contains("no dropout"), "{notes:?}");
}

#[test]
fn the_byte_tokenizer_gives_each_byte_its_value() {
    let tokenizer = Tokenizer::from_files(&byte_tokenizer_files()).unwrap();
    assert_eq!((tokenizer.vocabulary_size(), tokenizer.end_token()), (257, Some(256)));
    let text: String = ('\0'..'\u{900}').chain(['語', '🦀']).collect();
    let ids = tokenizer.encode(&text, true).unwrap();
    assert!(ids.iter().copied().eq(text.bytes().map(u32::from)));
    assert_eq!(tokenizer.decode(&ids).unwrap(), text);
    let messages = [("user", "Hi"), ("assistant", "Ho")]
        .map(|(role, text)| serde_json::json!({"role": role, "content": text}));
    let render = |messages: &[_], asks_for_reply| {
        let chat = anekit_models::Chat { messages: messages.into(), asks_for_reply, ..Default::default() };
        tokenizer.render_chat(chat).unwrap().text
    };
    assert_eq!(render(&messages[..1], true), "user: Hi\nassistant: ");
    assert_eq!(render(&messages, false), "user: Hi\nassistant: Ho<|endoftext|>");
}

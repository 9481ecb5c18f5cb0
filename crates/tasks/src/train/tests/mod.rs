//! Language-model gradients on the engine against the CPU's, and whole steps against PyTorch's.

mod engine;

use std::path::{Path, PathBuf};

use anekit_models::{Lora, Tokenizer, Trainable, hub};

use super::*;

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

fn on(device: &str) -> Options {
    match device {
        "cpu" => Options::new().device(Device::Cpu),
        chip => Options::new().device(Device::Sim).chip(chip.parse().unwrap()),
    }
}

fn batch(ids: &[i32]) -> [(&'static str, Tensor); 2] {
    let row = |ids: &[i32]| Tensor::from_i32(&[1, ids.len()], ids.to_vec()).unwrap();
    [("tokens", row(&ids[..ids.len() - 1])), ("targets", row(&ids[1..]))]
}

fn ids(count: usize) -> Vec<i32> {
    "To be, or not to be, that is the question: whether 'tis nobler. "
        .bytes()
        .cycle()
        .take(count)
        .map(i32::from)
        .collect()
}

fn trainer(
    model: &mut Trainable,
    [rows, length]: [usize; 2],
    device: &str,
    settings: &TrainOptions,
) -> Trainer {
    let (function, parameters) = model.objective(rows, length).unwrap();
    Trainer::of_function(function, parameters, &on(device), settings).unwrap()
}

/// The lowest cosine between a parameter's gradients on the CPU and on each chip, whose lengths must agree too.
fn worst_cosine(model: &mut Trainable, shape: [usize; 2], ids: &[i32]) -> f64 {
    let settings = TrainOptions::new();
    let mut cpu = trainer(model, shape, "cpu", &settings);
    // One step moves LoRA off zero, where half its gradients vanish.
    cpu.step(&batch(ids)).unwrap();
    let state = cpu.state();
    let expected = cpu.gradients(&batch(ids)).unwrap();
    let mut worst = 1f64;
    for chip in ["m1", "m4"] {
        let mut sim = trainer(model, shape, chip, &settings);
        assert_eq!(sim.cost().unwrap().engine_mac_fraction, 1.0);
        sim.restore(|name| state.iter().find(|(known, _)| known == name).map(|(_, tensor)| tensor.clone()))
            .unwrap();
        for ((name, actual), (_, expected)) in sim.gradients(&batch(ids)).unwrap().iter().zip(&expected) {
            let length = dot(actual, actual).sqrt();
            let expected_length = dot(expected, expected).sqrt();
            // A key's bias shifts all of a row's scores alike, so its true gradient is zero.
            if expected_length > 1e-6 {
                assert!(
                    (length / expected_length - 1.0).abs() < 0.1,
                    "{name} on {chip}: {length} for {expected_length}"
                );
                worst = worst.min(cosine(actual, expected));
            }
        }
    }
    worst
}

#[test]
fn every_familys_gradients_on_sim_are_those_of_the_cpu() {
    let mut tiny = Trainable::random(Trainable::preset("tiny").unwrap(), 0).unwrap();
    let worst = worst_cosine(&mut tiny, [1, 64], &ids(65));
    println!("tiny: {worst}");
    assert!(worst >= 0.99);
    for (name, rank) in [
        ("llama-sharded", None),
        ("mistral", None),
        ("qwen2", None),
        ("qwen3", None),
        ("gpt2", None),
        ("llama", Some(4)),
    ] {
        let lora = rank.map(|rank| Lora { rank, alpha: 8.0 });
        let worst = worst_cosine(
            &mut Trainable::pretrained(&fixture("models").join(name), lora, 0).unwrap(),
            [2, 20],
            &ids(41),
        );
        assert!(worst >= 0.99, "{name}: {worst}");
    }
}

#[test]
#[ignore = "downloads a model, and needs ANEKIT_SHARED"]
fn smollm2s_gradients_on_sim_are_those_of_the_cpu() {
    let folder =
        hub::resolve(crate::LanguageModel::DEFAULT.as_ref(), anekit_models::Wanted::LanguageModel, &|_| {})
            .unwrap();
    let data = Path::new(&std::env::var("ANEKIT_SHARED").expect("set ANEKIT_SHARED"))
        .join("data/tinyshakespeare.txt");
    let text = crate::read_text(data).unwrap();
    let ids: Vec<_> = Tokenizer::load(&folder)
        .unwrap()
        .encode(&text[..1000], true)
        .unwrap()
        .iter()
        .map(|&id| id as i32)
        .collect();
    let (function, parameters) = Trainable::pretrained(&folder, None, 0).unwrap().objective(1, 64).unwrap();
    let gradients = |device| {
        let mut trainer =
            Trainer::of_function(function.clone(), parameters.clone(), &on(device), &TrainOptions::new())
                .unwrap();
        trainer.gradients(&batch(&ids[..65])).unwrap()
    };
    let expected = gradients("cpu");
    for chip in ["m1", "m4"] {
        let cosines = gradients(chip)
            .into_iter()
            .zip(&expected)
            .map(|((_, actual), (_, expected))| cosine(&actual, expected));
        let worst = cosines.fold(1.0, f64::min);
        println!("SmolLM2 on {chip}: {worst}");
        assert!(worst >= 0.99);
    }
}

fn dot(x: &Tensor, y: &Tensor) -> f64 {
    x.0.to_f32().iter().zip(&*y.0.to_f32()).map(|(x, y)| f64::from(x * y)).sum()
}

/// 0 if either is all zeros.
fn cosine(x: &Tensor, y: &Tensor) -> f64 {
    dot(x, y) / (dot(x, x) * dot(y, y)).sqrt().max(f64::MIN_POSITIVE)
}

#[test]
fn twenty_steps_follow_pytorch() {
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(fixture("training/adamw.json")).unwrap()).unwrap();
    let ids: Vec<i32> = serde_json::from_value(expected["ids"].clone()).unwrap();
    let losses: Vec<f32> = serde_json::from_value(expected["losses"].clone()).unwrap();
    let settings =
        TrainOptions::new().learning_rate(3e-3).weight_decay(0.1).clip(1.0).warmup(4).decay_steps(20);
    let mut trainer = trainer(
        &mut Trainable::pretrained(&fixture("models/llama"), None, 0).unwrap(),
        [2, 16],
        "cpu",
        &settings,
    );
    assert_eq!(losses.len(), 20);
    for (step, expected) in losses.into_iter().enumerate() {
        let [first, second] = [step, step + 33].map(|start| batch(&ids[start..start + 33]));
        let loss = trainer.step_over(&[&first, &second]).unwrap().loss;
        assert!((loss - expected).abs() < 1e-4, "step {step}: {loss} for {expected}");
    }
}

#[test]
fn equal_layers_share_their_programs() {
    let compiles = |layers: usize| {
        let mut config = Trainable::preset("tiny").unwrap();
        config["num_hidden_layers"] = layers.into();
        let cost = trainer(&mut Trainable::random(config, 0).unwrap(), [1, 64], "m1", &TrainOptions::new())
            .cost()
            .unwrap();
        assert_eq!(cost.dispatches, 2 * layers + 2);
        cost.compiles
    };
    assert_eq!(compiles(3), compiles(9));
}

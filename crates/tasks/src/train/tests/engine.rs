//! What keeps a step on the engine, each against the plain way of the CPU or of the host.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Builder, OpKind, TensorType, args};
use rand::{Rng, SeedableRng};

use super::*;
use crate::DType;

const ROWS: usize = 40;
const WIDTH: usize = 32;

fn random(shape: &[usize], size: f32, seed: u64) -> Tensor {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let numbers = (0..shape.iter().product()).map(|_| size * random.random_range(-1.0..1.0));
    Tensor::from_f32(shape, numbers.collect()).unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Head {
    Trained,
    Frozen,
    /// As Gemma's is.
    Capped,
    /// All its logits are far from 0, as GPT-2's are.
    Offset,
}

/// Two linear layers with a cross entropy.
fn classifier(classes: usize, head: Head, device: &str, settings: &TrainOptions) -> Trainer {
    let build = || {
        let mut graph = Graph::new();
        let x = graph.input("x", DType::Fp32, &[ROWS, WIDTH])?;
        let labels = graph.input("labels", DType::Int32, &[ROWS])?;
        let inner = graph.parameter("inner", &random(&[WIDTH, WIDTH], 0.3, 1))?;
        let hidden = graph.linear(x, inner, None)?;
        let (mut weight, bias) = (random(&[classes, WIDTH], 0.5, 2), random(&[classes], 2.0, 3));
        if let Head::Offset = head {
            let shifted = weight.0.to_f32().iter().map(|number| number + 8.0).collect();
            weight = Tensor::from_f32(&[classes, WIDTH], shifted)?;
        }
        let (weight, bias) = match head {
            Head::Frozen => (graph.constant(&weight), graph.constant(&bias)),
            _ => (graph.parameter("weight", &weight)?, graph.parameter("bias", &bias)?),
        };
        let mut logits = graph.linear(hidden, weight, Some(bias))?;
        if let Head::Capped = head {
            let share = graph.op("tanh", [("x", logits.into())])?;
            let cap = graph.constant(&Tensor::from_f32(&[], vec![5.0])?);
            logits = graph.mul(share, cap)?;
        }
        let loss = graph.cross_entropy(logits, labels)?;
        Trainer::new(&graph, loss, &on(device), settings)
    };
    build().unwrap()
}

/// The labels include both ends of each tile, and rows that are left out.
fn examples(classes: usize, size: f32, seed: u64) -> [(&'static str, Tensor); 2] {
    let mut random_label = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut labels: Vec<_> = (0..ROWS).map(|_| random_label.random_range(0..classes as i32)).collect();
    let edges = [-1, -100, 0, 2047, 2048, 4095, 4096, classes as i32 - 1];
    labels.splice(..edges.len(), edges.map(|label| label.min(classes as i32 - 1)));
    [("x", random(&[ROWS, WIDTH], size, seed)), ("labels", Tensor::from_i32(&[ROWS], labels).unwrap())]
}

fn distance(actual: &Tensor, expected: &Tensor) -> f64 {
    let length = dot(expected, expected);
    ((dot(actual, actual) - 2.0 * dot(actual, expected) + length).max(0.0) / length).sqrt()
}

fn assert_close(actual: &[(String, Tensor)], expected: &[(String, Tensor)], bound: f64, case: &str) {
    assert_eq!(actual.len(), expected.len());
    for ((name, actual), (_, expected)) in actual.iter().zip(expected) {
        let distance = distance(actual, expected);
        assert!(distance < bound, "{case}: `{name}` is off by {distance}");
    }
}

#[test]
fn a_head_in_tiles_gives_the_loss_and_the_gradients_of_a_whole_one() {
    let settings = TrainOptions::new();
    let cases = [
        (2049, Head::Trained, "m1"),
        (5000, Head::Frozen, "m3"),
        (4096, Head::Capped, "m4"),
        (5000, Head::Offset, "m4"),
        (70_000, Head::Trained, "m4"),
    ];
    for (classes, head, chip) in cases {
        let case = format!("{classes} classes, {head:?}");
        let batch = examples(classes, 1.0, 4);
        let [mut cpu, mut sim] = ["cpu", chip].map(|device| classifier(classes, head, device, &settings));
        let (actual, expected) = (sim.loss(&batch).unwrap(), cpu.loss(&batch).unwrap());
        assert!((actual - expected).abs() < 0.01, "{case}: {actual} for {expected}");
        assert_close(&sim.gradients(&batch).unwrap(), &cpu.gradients(&batch).unwrap(), 0.02, &case);

        let cost = sim.cost().unwrap();
        assert_eq!((cost.engine_mac_fraction, cost.dispatches), (1.0, 2), "{case}");
        let each_batch = sim.cost_of_step(2).unwrap().host_bytes - cost.host_bytes;
        if let Head::Frozen = head {
            assert!(
                each_batch < (classes * ROWS / 4) as u64,
                "the logits reach the host: {each_batch} bytes"
            );
        }
    }
}

/// A trained layer, and after it a frozen one in int4 and a frozen head in int8.
fn compressed_classifier(classes: usize, is_expanded: bool, device: &str) -> mil::Result<Trainer> {
    let codes = |dtype, outputs: usize, range: std::ops::Range<i128>| {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(7);
        let codes = (0..outputs * WIDTH).map(|_| random.random_range(range.clone()));
        mil::Tensor::from_integers(TensorType::new(dtype, [outputs, WIDTH]), codes)
    };
    let scales = (0..classes).map(|class| 0.001 * (1 + class % 7) as f32).collect();
    let frozen = [
        Compressed {
            codes: codes(mil::DType::UInt4, WIDTH, 0..16),
            coding: Coding::Table(random(&[16], 0.3, 8).0),
        },
        Compressed {
            codes: codes(mil::DType::Int8, classes, -127..128),
            coding: Coding::Scales(mil::Tensor::new([classes], scales)),
        },
    ];
    let first = random(&[WIDTH, WIDTH], 0.3, 1).0;
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(mil::DType::Fp32, [ROWS, WIDTH]))?;
    let labels = builder.input("labels", TensorType::new(mil::DType::Int32, [ROWS]))?;
    let inner = builder.input("inner", first.ty().clone())?;
    let mut y = builder.op(OpKind::Linear, args![x = x, weight = inner])?;
    for weight in frozen {
        let weight = if is_expanded { builder.tensor(weight.dense()) } else { weight.emit(&mut builder)? };
        y = builder.op(OpKind::Linear, args![x = y, weight = weight])?;
    }
    let loss = builder.op(OpKind::CrossEntropy, args![logits = y, targets = labels])?;
    let parameters = vec![("inner".into(), "inner".into(), first)];
    let trainer =
        Trainer::of_function(builder.finish_with(vec![loss]), parameters, &on(device), &TrainOptions::new());
    Ok(trainer.unwrap())
}

#[test]
fn compressed_weights_pass_a_gradient_back_and_stay_compressed() -> mil::Result<()> {
    const CLASSES: usize = 4200;
    let batch = examples(CLASSES, 1.0, 4);
    let expected = compressed_classifier(CLASSES, true, "cpu")?.gradients(&batch).unwrap();
    for (device, bound) in [("cpu", 2e-3), ("m1", 0.02), ("m4", 0.02)] {
        let mut trainer = compressed_classifier(CLASSES, false, device)?;
        assert_close(&trainer.gradients(&batch).unwrap(), &expected, bound, device);
        if let Some(plan) = trainer.passes.executable.plan() {
            let expanded = compressed_classifier(CLASSES, true, device)?;
            let saved =
                expanded.passes.executable.plan().unwrap().resident_weight_bytes - plan.resident_weight_bytes;
            // Each of the two passes has the head's weights, in one byte each and not two.
            assert!(saved > (3 * CLASSES * WIDTH / 2) as u64, "{saved}");
            assert!(trainer.cost().unwrap().host_bytes < (CLASSES * ROWS / 4) as u64);
        }
    }
    Ok(())
}

#[test]
fn a_label_beyond_the_last_tile_is_refused() {
    let mut sim = classifier(2100, Head::Trained, "m4", &TrainOptions::new());
    let error = sim.step(&examples(2101, 1.0, 0)).unwrap_err().to_string();
    assert!(error.contains("2100"), "{error}");
    assert_eq!(sim.steps(), 0);
}

#[test]
fn a_tied_head_in_tiles_adds_its_gradient_to_the_embeddings() {
    let mut config = Trainable::preset("tiny").unwrap();
    config["vocab_size"] = 4500.into();
    config["num_hidden_layers"] = 1.into();
    let ids: Vec<_> = ids(41).iter().map(|id| id * 37).collect();
    assert!(worst_cosine(&mut Trainable::random(config, 0).unwrap(), [2, 20], &ids) >= 0.999);
}

#[test]
fn gradients_that_add_up_on_the_engine_are_those_that_add_up_on_the_host() {
    // The longest step has the engine's sums read twice.
    for (classes, count) in [(2100, 1), (2100, 4), (50, 35)] {
        let batches: Vec<_> = (0..count).map(|seed| examples(classes, 1.0, seed)).collect();
        let batches: Vec<_> = batches.iter().map(|batch| &batch[..]).collect();
        let shares: Vec<_> = (0..count).map(|index| 1.0 + index as f32).collect();
        let [(on_host, copied_for_host), (on_engine, copied_for_engine)] = [1, 4].map(|expected| {
            let mut sim = classifier(classes, Head::Trained, "m4", &TrainOptions::new().accumulate(expected));
            // Nothing of an earlier step may be left in the sums.
            sim.step_over(&batches[..batches.len().min(3)]).unwrap();
            assert!(sim.accumulate(&batches, &shares).unwrap().norm.is_finite());
            let sums = sim.gradients.iter().map(Gradient::elements);
            let named = |(sum, parameter): (Vec<_>, &Parameter)| {
                (parameter.name.clone(), Tensor::from_f32(&[sum.len()], sum).unwrap())
            };
            let sums: Vec<_> = sums.zip(&sim.parameters).map(named).collect();
            (sums, sim.cost_of_step(4).unwrap().host_bytes)
        });
        assert_close(&on_engine, &on_host, 0.01, &format!("{count} batches"));
        assert!(copied_for_engine < copied_for_host);
    }
}

#[test]
fn later_batches_find_the_weights_in_their_surfaces() {
    let mut sim = classifier(50, Head::Trained, "m4", &TrainOptions::new().accumulate(2));
    let batch = examples(50, 1.0, 0);
    let loss_at = |sim: &mut Trainer, index| {
        let arguments = sim.arguments(&batch, Vec::new(), 1.0).unwrap();
        sim.passes.backward(&arguments, [index, 2], &mut sim.gradients).unwrap().loss
    };
    let first = loss_at(&mut sim, 0);
    sim.parameters[0].set_part(0, &random(&[WIDTH, WIDTH], 0.6, 9).0);
    assert!((loss_at(&mut sim, 1) - first).abs() < 0.005);
    assert!((loss_at(&mut sim, 0) - first).abs() > 0.1);
}

#[test]
fn a_sudden_change_of_magnitude_costs_no_accuracy() {
    let [mut cpu, mut sim] =
        ["cpu", "m4"].map(|device| classifier(50, Head::Trained, device, &TrainOptions::new()));
    for size in [1e-3, 3.0, 1e-3, 1.0] {
        let batch = examples(50, size, 1);
        let case = format!("inputs up to {size}");
        assert_close(&sim.gradients(&batch).unwrap(), &cpu.gradients(&batch).unwrap(), 0.01, &case);
        assert_eq!(sim.scaler.scale, Scaler::START.scale, "{case}");
    }
}

#[test]
fn a_restored_run_has_the_same_scales_and_a_loss_leaves_them_alone() {
    let new = || classifier(50, Head::Trained, "m4", &TrainOptions::new().learning_rate(0.05));
    let mut unbroken = new();
    for size in [4.0, 0.2] {
        unbroken.step(&examples(50, size, 0)).unwrap();
    }
    let state = unbroken.state();
    let mut restored = new();
    restored.restore(|name| Some(state.iter().find(|(known, _)| known == name)?.1.clone())).unwrap();
    restored.loss(&examples(50, 20.0, 5)).unwrap();
    for trainer in [&mut unbroken, &mut restored] {
        trainer.step(&examples(50, 0.2, 1)).unwrap();
    }
    assert!(!unbroken.passes.session.recent_magnitudes.is_empty());
    assert!(unbroken.state() == restored.state());
}

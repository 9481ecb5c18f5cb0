//! `--weights`: each form stays near the stored weights, runs alike on every device, and survives a compiled folder.

use std::fs;
use std::sync::{Arc, Mutex};

use anekit::{DType, Event, Graph, LanguageModel, Model, Options, Profile, Tensor, Weights, compile};
use rand::{Rng, SeedableRng};

use crate::language::{expected, mean_distance};
use crate::{cpu, fixture, message, sim};

const FORMS: [(Weights, &str); 2] =
    [(Weights::Int8, "constexpr_affine_dequantize"), (Weights::Int4, "constexpr_lut_to_dense")];

/// Bell-shaped numbers whose rows differ a thousandfold in size, as they do once batch norms are folded in.
fn uneven(shape: &[usize], seed: u64) -> Tensor {
    let (mut random, depth) =
        (rand_chacha::ChaCha8Rng::seed_from_u64(seed), shape[1..].iter().product::<usize>());
    let number = |at: usize| {
        (0..4).map(|_| random.random_range(-0.3f32..0.3)).sum::<f32>() / 10f32.powi((at / depth % 4) as i32)
    };
    Tensor::from_f32(shape, (0..shape[0] * depth).map(number).collect()).unwrap()
}

fn one_layer(kind: &str, input: &[usize], weight: &Tensor) -> Graph {
    let mut graph = Graph::new();
    let (x, outputs) = (graph.input("x", DType::Fp32, input).unwrap(), weight.shape()[0]);
    let (weight, bias) = (graph.constant(weight), graph.constant(&uneven(&[outputs], 2)));
    let y = graph.op(kind, [("x", x.into()), ("weight", weight.into()), ("bias", bias.into())]).unwrap();
    graph.output("y", y).unwrap();
    graph
}

fn relative_error(actual: &[f32], exact: &[f32]) -> f32 {
    let error: f32 = actual.iter().zip(exact).map(|(actual, exact)| (actual - exact).powi(2)).sum();
    (error / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt()
}

#[test]
fn every_channel_of_a_graph_keeps_its_precision_through_a_compiled_folder() {
    let x = uneven(&[1, 19, 12, 12], 0);
    let graph = one_layer("conv", x.shape(), &uneven(&[9, 19, 3, 3], 1));
    let run = |model: anekit::Result<Model>| model.unwrap().run(&[("x", x.clone())]).unwrap()["y"].to_f32();
    let exact = run(Model::from_graph(&graph, &cpu()));
    // Rounding a normal distribution to the best 16 levels leaves 9.7% of it.
    for ((form, op), bounds) in FORMS.into_iter().zip([0.001..0.01, 0.03..0.125]) {
        let compressed = run(Model::from_graph(&graph, &cpu().weights(form)));
        for (actual, exact) in compressed.chunks(100).zip(exact.chunks(100)) {
            let error = relative_error(actual, exact);
            assert!(bounds.contains(&error), "{form}: {error}");
        }
        let folder = tempfile::tempdir().unwrap();
        let (source, plan) = (folder.path().join("layer.mil"), folder.path().join("plan"));
        fs::write(&source, graph.to_mil()).unwrap();
        compile(&source, &plan, &sim("m4").weights(form)).unwrap();
        assert!(fs::read_to_string(plan.join("programs/000/model.mil")).unwrap().contains(op));
        assert_eq!(run(Model::load(&plan, &cpu())), compressed);
        assert!(relative_error(&run(Model::load(&plan, &sim("m4"))), &compressed) < 0.003);
    }
}

#[test]
fn a_language_model_scores_alike_on_both_devices_and_after_compiling() {
    for name in ["llama", "gpt2"] {
        let (model, expected) = (fixture("models").join(name), expected(name));
        let score = |model: &std::path::Path, options: Options| {
            LanguageModel::load(model, &options).unwrap().score(&expected.text, None).unwrap().logprobs
        };
        for ((form, op), tolerance) in FORMS.into_iter().zip([0.05, 16.0 * 0.05]) {
            let (compressed, folder) = (score(&model, cpu().weights(form)), tempfile::tempdir().unwrap());
            let distance = mean_distance(&compressed, &expected.logprobs);
            assert!((1e-4..tolerance).contains(&distance), "{name}, {form}: {distance}");
            compile(&model, folder.path(), &sim("m4").weights(form)).unwrap();
            assert!(fs::read_to_string(folder.path().join("programs/000/model.mil")).unwrap().contains(op));
            assert_eq!(score(folder.path(), cpu()), compressed);
            let distance = mean_distance(&score(folder.path(), sim("m4")), &compressed);
            assert!(distance < 0.03, "{name}, {form} on sim: {distance}");
        }
    }
}

#[test]
fn zeros_stay_zeros_and_a_weight_that_is_not_finite_is_refused() {
    for (form, _) in FORMS {
        let load = |number: f32| {
            let weight = Tensor::from_f32(&[3, 1], vec![0.0, number, 0.0]).unwrap();
            Model::from_graph(&one_layer("linear", &[1, 1], &weight), &cpu().weights(form))
        };
        for number in [0.0, 1e-12, 3.0, 1e12] {
            let outputs =
                load(number).unwrap().run(&[("x", Tensor::from_f32(&[1, 1], vec![1.0]).unwrap())]).unwrap();
            for ((actual, bias), weight) in
                outputs["y"].to_f32().iter().zip(uneven(&[3], 2).to_f32()).zip([0.0, number, 0.0])
            {
                assert!(
                    (actual - bias - weight).abs() <= 0.01 * weight + 1e-7,
                    "{form}: {actual} for {weight} + {bias}"
                );
            }
        }
        assert!(message(load(f32::NAN)).contains("a weight is NaN"));
    }
}

#[test]
fn a_profile_counts_products_and_no_expansion_of_their_weights() {
    let (x, profile) = (uneven(&[1, 40], 0), Profile::new());
    for (form, _) in FORMS {
        let graph = one_layer("linear", x.shape(), &uneven(&[8, 40], 1));
        let mut model = Model::from_graph(&graph, &cpu().weights(form).profile(&profile)).unwrap();
        profile.clear();
        (0..3).for_each(|_| _ = model.run(&[("x", x.clone())]).unwrap());
        assert_eq!(
            Vec::from_iter(profile.by_op().iter().map(|time| (time.op.as_str(), time.calls))),
            [("linear", 3)]
        );
    }
}

#[test]
fn converting_and_lowering_report_their_progress_to_the_end() {
    let heard = Arc::new(Mutex::new([Vec::new(), Vec::new()]));
    let shared = heard.clone();
    let options = sim("m4").weights(Weights::Int8).cache(false).on_event(move |event| match event {
        Event::Convert { done, total, .. } => shared.lock().unwrap()[0].push((done, total)),
        Event::Lower { done, total, .. } => shared.lock().unwrap()[1].push((done as u64, total as u64)),
        _ => {}
    });
    let folder = tempfile::tempdir().unwrap();
    compile(fixture("models/llama"), folder.path(), &options).unwrap();
    for steps in &*heard.lock().unwrap() {
        let [(0, _), between @ .., (done, total)] = &steps[..] else { panic!("{steps:?}") };
        assert!(done == total && between.iter().any(|(done, total)| (1..*total).contains(done)), "{steps:?}");
    }
}

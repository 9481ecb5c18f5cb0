//! What the guard does from one call to the next. `tests/conformance/test_guard.py` has the faults that it must mend.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anekit::{DType, Event, Graph, Guard, Model, Options, Outputs, Placement, Result, Samples, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::samples::CACHED_ATTENTION;
use crate::{cpu, fixture, message};

const WIDTH: usize = 64;

/// Without the cache, which would remember what earlier runs of these tests checked.
fn sim() -> Options {
    crate::sim("m4").cache(false)
}

fn matrix(rows: usize, element: impl Fn(usize, usize) -> f32) -> Tensor {
    Tensor::from_f32(&[rows, WIDTH], (0..rows * WIDTH).map(|at| element(at / WIDTH, at % WIDTH)).collect())
        .unwrap()
}

fn wave(size: f32) -> Tensor {
    matrix(4, |row, column| size * ((1 + row * WIDTH + column * column) as f32).sin())
}

fn two_layers() -> Result<Graph> {
    let mut graph = Graph::new();
    let x = graph.input("x", DType::Fp32, &[4, WIDTH])?;
    let weight = graph.constant(&matrix(WIDTH, |row, column| ((row * row + 3 * column) as f32).cos() / 8.0));
    let hidden = graph.linear(x, weight, None).and_then(|sums| graph.relu(sums))?;
    graph.linear(hidden, weight, None).and_then(|y| graph.output("y", y))?;
    Ok(graph)
}

/// The outputs, and how far they are from the CPU's.
fn run(model: &mut Model, graph: &Graph, x: Tensor) -> Result<(Outputs, f64)> {
    let inputs = [("x", x)];
    let outputs = model.run(&inputs)?;
    let expected = Model::from_graph(graph, &cpu())?.run(&inputs)?["y"].to_f64();
    let apart: f64 =
        outputs["y"].to_f64().iter().zip(&expected).map(|(one, other)| (one - other).powi(2)).sum();
    let error = (apart / expected.iter().map(|x| x * x).sum::<f64>()).sqrt();
    Ok((outputs, error))
}

#[test]
fn a_call_is_checked_when_its_inputs_leave_the_range_upwards_or_downwards() -> Result<()> {
    let graph = two_layers()?;
    let mut model = Model::from_graph(&graph, &sim())?;
    for (size, is_new) in
        [(1.0, true), (2.0, false), (0.5, false), (1e7, true), (1e-7, true), (1.0, false), (2e7, false)]
    {
        let (outputs, error) = run(&mut model, &graph, wave(size))?;
        assert_eq!((outputs.was_checked(), outputs.engine_mac_fraction()), (is_new, 1.0), "{size}");
        assert!(error < 0.005 && outputs.warnings().is_empty(), "{size}: {error}");
    }
    let one_quiet_row = matrix(4, |row, column| (column as f32).sin() * if row == 2 { 1e-4 } else { 1.0 });
    assert!(run(&mut model, &graph, one_quiet_row)?.0.was_checked());
    Ok(())
}

#[test]
fn an_overflow_that_would_come_out_as_a_plausible_number_is_seen() -> Result<()> {
    // The first layer sums its inputs, which cancel in the first call. The norm would turn an infinity into numbers.
    let mut graph = Graph::new();
    let x = graph.input("x", DType::Fp32, &[4, WIDTH])?;
    let weight = graph.constant(&matrix(WIDTH, |row, column| (1280 + 64 * (row * column % 5)) as f32));
    let sums = graph.linear(x, weight, None)?;
    let y = graph.op("layer_norm", [("x", sums.into()), ("axes", vec![-1].into())])?;
    graph.output("y", y)?;
    let signs = |negatives: usize| {
        matrix(4, move |_, column| if column % 2 == 0 && column < 2 * negatives { -1.0 } else { 1.0 })
    };

    let mut model = Model::from_graph(&graph, &sim().placement(Placement::Auto))?;
    run(&mut model, &graph, signs(WIDTH / 2))?;
    let (outputs, error) = run(&mut model, &graph, signs(1))?;
    assert!(outputs.was_checked() && error < 0.01 && outputs.engine_mac_fraction() == 1.0, "{error}");
    let (_, unguarded) =
        run(&mut Model::from_graph(&graph, &sim().guard(Guard::Off))?, &graph, signs(1).clone())?;
    assert!(unguarded.total_cmp(&0.1).is_gt(), "{unguarded}");
    Ok(())
}

#[test]
fn a_softmax_of_huge_scores_is_not_trusted_for_one_lucky_call() -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut noise = |rows: usize, size: f32| {
        let numbers = (0..rows * WIDTH).map(|_| random.random_range(-size..size));
        Tensor::from_f32(&[rows, WIDTH], numbers.collect())
    };
    let mut graph = Graph::new();
    let x = graph.input("x", DType::Fp32, &[4, WIDTH])?;
    let weight = graph.constant(&noise(WIDTH, 1.0)?);
    let scores = graph.linear(x, weight, None)?;
    graph.op("softmax", [("x", scores.into())]).and_then(|y| graph.output("y", y))?;
    let mut guarded = Model::from_graph(&graph, &sim().placement(Placement::Auto))?;
    let mut unguarded = Model::from_graph(&graph, &sim().guard(Guard::Off))?;
    let mut wrong = Vec::new();
    for call in 0..300 {
        let x = noise(4, 1000.0)?;
        assert!(run(&mut guarded, &graph, x.clone())?.1 < 0.05, "call {call}");
        wrong.extend((run(&mut unguarded, &graph, x)?.1 > 0.05).then_some(call));
    }
    assert!(wrong.len() < 30 && wrong[0] > 2, "{wrong:?}");
    Ok(())
}

#[test]
fn the_plans_that_one_model_compiles_are_bounded() -> Result<()> {
    let plans = Arc::new(AtomicUsize::new(0));
    let counted = plans.clone();
    let options = sim().on_event(move |event| {
        if let Event::Compile { done: 0, .. } = event {
            counted.fetch_add(1, Ordering::Relaxed);
        }
    });
    let graph = two_layers()?;
    let mut model = Model::from_graph(&graph, &options)?;
    let mut on_cpu = 0;
    for power in (-25..=30).step_by(2) {
        let (outputs, error) = run(&mut model, &graph, wave(10f32.powi(power)))?;
        assert!(error < 0.05 || !outputs.warnings().is_empty(), "{power}: {error}");
        if outputs.engine_mac_fraction() == 0.0 {
            assert!(error == 0.0 && outputs.warnings()[0].contains("the CPU took this call"), "{power}");
            on_cpu += 1;
        }
    }
    // One was loaded before there was data.
    assert_eq!(plans.load(Ordering::Relaxed), 13);
    assert!(on_cpu > 0);
    Ok(())
}

#[test]
fn a_compiled_folder_is_watched_but_not_changed() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (source, compiled) = (folder.path().join("model.mil"), folder.path().join("compiled"));
    let graph = two_layers()?;
    std::fs::write(&source, graph.to_mil()).unwrap();
    anekit::compile(&source, &compiled, &sim().samples(Samples::arrays([vec![("x", wave(1.0))]])))?;
    let heard = Arc::new(Mutex::new(Vec::new()));
    let warnings = heard.clone();
    let options = sim().on_event(move |event| {
        if let Event::Warning(warning) = event {
            warnings.lock().unwrap().push(warning.to_string());
        }
    });
    let mut model = Model::load(&compiled, &options)?;
    assert!(run(&mut model, &graph, wave(1.0))?.0.warnings().is_empty());
    for is_new in [true, false] {
        let (outputs, error) = run(&mut model, &graph, wave(3000.0))?;
        let [warning] = outputs.warnings() else { panic!("{outputs:?}") };
        assert!(
            warning.contains("goes wrong at linear `") && warning.contains("compile it again"),
            "{warning}"
        );
        assert!(error.total_cmp(&0.05).is_gt() && outputs.was_checked() == is_new, "{error}");
        assert_eq!(*heard.lock().unwrap(), outputs.warnings());
    }
    assert!(run(&mut model, &graph, wave(1.0))?.0.warnings().is_empty());
    let (outputs, error) = run(&mut Model::load(&compiled, &sim().guard(Guard::Off))?, &graph, wave(3000.0))?;
    assert!(error.total_cmp(&0.05).is_gt() && outputs.warnings().is_empty() && !outputs.was_checked());
    Ok(())
}

#[test]
fn a_program_that_runs_as_it_is_written_is_never_guarded() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (source, compiled) = (folder.path().join("model.mil"), folder.path().join("compiled"));
    let ty = "tensor<fp16, [1, 4, 1, 64]>";
    let text = format!("program(1.3) {{ func main<ios18>({ty} x) {{ {ty} y = softplus(x = x); }} -> (y); }}");
    std::fs::write(&source, text).unwrap();
    anekit::compile(&source, &compiled, &sim().as_is(true))?;
    for (model, options) in [(source, sim().as_is(true)), (compiled, sim())] {
        let outputs = Model::load(model, &options)?
            .run(&[("x", Tensor::from_f32(&[1, 4, 1, 64], vec![20.0; 256])?)])?;
        assert!(outputs["y"].to_f32()[0] == 0.0 && outputs.warnings().is_empty() && !outputs.was_checked());
    }
    Ok(())
}

#[test]
fn caches_keep_what_they_hold_when_a_new_plan_moves_them_to_the_host() -> Result<()> {
    let mut model = Model::from_mil(CACHED_ATTENTION, &sim())?;
    let mut total = 0.0;
    for (position, (value, share)) in
        [(6.0, 1.0), (2.0, 1.0), (400.0, 1.0), (1e6, 0.0), (-1e6, 0.0)].into_iter().enumerate()
    {
        let filled = |number| Tensor::from_f32(&[1, 1, 64], vec![number; 64]);
        let positions = Tensor::from_i32(&[1, 1], vec![position as i32])?;
        let outputs =
            model.run(&[("x", filled(value)?), ("query", filled(0.0)?), ("positions", positions)])?;
        total += value;
        let mean = total / (position + 1) as f32;
        assert!((outputs["y"].to_f32()[0] - mean).abs() < 0.005 * mean, "{position}: {outputs:?}");
        assert_eq!(outputs.engine_mac_fraction(), share, "{position}");
    }
    Ok(())
}

#[test]
fn a_folder_with_a_watch_and_a_deciding_input_still_loads() -> Result<()> {
    let inputs = |shape: Vec<i32>| {
        let x = Tensor::from_f32(&[4], vec![300.0, -400.0, 500.0, 1200.0]).unwrap();
        [("x", x), ("shape", Tensor::from_i32(&[2], shape).unwrap())]
    };
    for options in [cpu(), sim()] {
        let mut model = Model::load(fixture("plans/v2-watched"), &options)?;
        let outputs = model.run(&inputs(vec![2, 2]))?;
        assert_eq!(outputs["y"].shape(), [2]);
        for (actual, length) in outputs["y"].to_f32().into_iter().zip([500.0, 1300.0]) {
            assert!((actual - length).abs() <= 0.002 * length && outputs.warnings().is_empty(), "{actual}");
        }
        assert!(message(model.run(&inputs(vec![1, 4]))).contains("input `shape` decides a shape"));
    }
    Ok(())
}

#[test]
fn samples_are_refused_where_they_would_be_ignored() {
    let options = sim().samples(Samples::text("Some words"));
    let refusals = [
        message(anekit::LanguageModel::load(fixture("models/llama"), &options)),
        message(anekit::Embedder::load(fixture("encoders/bert"), &options)),
        message(anekit::verify(fixture("models/llama"), &options, &anekit::VerifyOptions::new())),
    ];
    assert!(refusals.iter().all(|refusal| refusal.contains("`samples` does not apply")), "{refusals:?}");
}

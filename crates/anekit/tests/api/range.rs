//! Values at which the chip's plain forms go wrong, and which lowering must get right.

use anekit::{DType, Graph, Guard, Model, Options, Result, Tensor, Value};

use crate::message;

/// The guard would repair a fault in lowering before these tests saw it.
fn sim(chip: &str) -> Options {
    crate::sim(chip).guard(Guard::Off)
}

fn run(
    options: &Options,
    x: &Tensor,
    build: impl Fn(&mut Graph, Value) -> Result<Value>,
) -> Result<(Vec<f32>, usize)> {
    let mut graph = Graph::new();
    let input = graph.input("x", x.dtype(), x.shape())?;
    let y = build(&mut graph, input)?;
    graph.output("y", y)?;
    let mut model = Model::from_graph(&graph, options)?;
    Ok((model.run(&[("x", x.clone())])?["y"].to_f32(), model.plan().unwrap().entries[0].dispatches))
}

fn halves(shape: &[usize], values: Vec<f32>) -> Tensor {
    Tensor::from_f32(shape, values).unwrap().cast(DType::Fp16)
}

fn assert_close((actual, dispatches): (Vec<f32>, usize), expected: &[f32]) {
    assert_eq!((actual.len(), dispatches), (expected.len(), 1));
    assert!(
        actual
            .iter()
            .zip(expected)
            .all(|(actual, expected)| (actual - expected).abs() <= 3e-3 * expected.abs()),
        "{actual:?} for {expected:?}"
    );
}

#[test]
fn a_sum_past_the_accumulators_ceiling() {
    let x = halves(&[1, 33], vec![1000.0; 33]);
    let by_constant = |graph: &mut Graph, x| {
        graph.op("matmul", [("x", Value::into(x)), ("y", halves(&[33, 1], vec![1.0; 33]).into())])
    };
    assert_eq!(run(&sim("m4").as_is(true), &x, by_constant).unwrap().0, [f32::INFINITY]);
    assert_close(run(&sim("m4"), &x, by_constant).unwrap(), &[33000.0]);
    let by_itself = |graph: &mut Graph, x: Value| {
        graph.op("matmul", [("x", x.into()), ("y", x.into()), ("transpose_y", true.into())])
    };
    assert_close(run(&sim("m4"), &halves(&[1, 4], vec![100.0; 4]), by_itself).unwrap(), &[40000.0]);
}

#[test]
fn products_below_the_accumulators_step() {
    let x = halves(&[1, 1024], vec![0.001; 1024]);
    let build = |graph: &mut Graph, x: Value| {
        graph.op("linear", [("x", x.into()), ("weight", halves(&[1, 1024], vec![0.001; 1024]).into())])
    };
    assert_eq!(run(&sim("m1").as_is(true), &x, build).unwrap().0, [0.0]);
    assert_close(run(&sim("m1"), &x, build).unwrap(), &[0.001024]);
}

#[test]
fn norms_across_the_whole_range() {
    for size in [1e-3, 1.0, 24000.0, 65000.0] {
        let x = halves(&[1, 4], vec![size, -size, -size, -size]);
        let norm = |kind| {
            move |graph: &mut Graph, x: Value| {
                graph.op(kind, [("x", x.into()), ("axes", vec![-1].into()), ("epsilon", 1e-6.into())])
            }
        };
        let (rms, deviation) =
            (size / (size * size + 1e-6).sqrt(), size / (0.75 * size * size + 1e-6).sqrt());
        assert_close(run(&sim("m1"), &x, norm("rms_norm")).unwrap(), &[rms, -rms, -rms, -rms]);
        assert_close(
            run(&sim("m1"), &x, norm("layer_norm")).unwrap(),
            &[1.5, -0.5, -0.5, -0.5].map(|part| part * deviation),
        );
    }
}

#[test]
fn a_width_slice_on_an_older_chip() {
    let x = halves(&[1, 2], vec![1.0, 5000.0]);
    let build = |graph: &mut Graph, x: Value| {
        graph
            .op("slice_by_size", [("x", x.into()), ("begin", vec![0, 1].into()), ("size", vec![1, 1].into())])
    };
    assert_eq!(run(&sim("m2").as_is(true), &x, build).unwrap().0, [f32::INFINITY]);
    assert_eq!(run(&sim("m4").as_is(true), &x, build).unwrap().0, [5000.0]);
    assert_close(run(&sim("m2"), &x, build).unwrap(), &[5000.0]);
}

#[test]
fn numbers_that_fp16_cannot_hold() {
    let (small, huge) =
        (Tensor::from_f32(&[1, 1], vec![0.01]).unwrap(), Tensor::from_f32(&[1, 1], vec![1e6]).unwrap());
    let weighted =
        |graph: &mut Graph, x: Value| graph.op("linear", [("x", x.into()), ("weight", huge.clone().into())]);
    assert_close(run(&sim("m4"), &small, weighted).unwrap(), &[10000.0]);
    let scaled = |graph: &mut Graph, x: Value| graph.op("mul", [("x", x.into()), ("y", 1e6.into())]);
    assert_eq!(run(&sim("m4"), &small, scaled).unwrap(), (vec![10000.0], 0));
    assert!(
        message(run(&sim("m4"), &huge, Graph::relu))
            .contains("it holds 1000000, which fp16 cannot represent")
    );
}

#[test]
fn an_output_head_wider_than_the_chip_allows_is_tiled() {
    let weights: Vec<f32> = (0..70_000).map(|row| (row % 97 + 1) as f32).collect();
    let build = |graph: &mut Graph, x: Value| {
        graph.op("linear", [("x", x.into()), ("weight", halves(&[70_000, 1], weights.clone()).into())])
    };
    assert!(message(run(&sim("m1").as_is(true), &halves(&[1, 1], vec![1.0]), build)).contains("R-DIM"));
    assert_close(run(&sim("m1"), &halves(&[1, 1], vec![1.0]), build).unwrap(), &weights);
}

#[test]
fn softplus_and_log_softmax_of_large_numbers() {
    for chip in ["m1", "m2", "m3", "m4", "m5"] {
        let softplus = |graph: &mut Graph, x: Value| graph.op("softplus", [("x", x.into())]);
        let x = halves(&[1, 3], vec![10.0, 11.0, 50.0]);
        assert_close(run(&sim(chip), &x, softplus).unwrap(), &[10.0, 11.0, 50.0]);
        let log_softmax =
            |graph: &mut Graph, x| graph.softmax(x).and_then(|share| graph.op("log", [("x", share.into())]));
        let x = halves(&[1, 3], vec![0.0, 0.0, 50.0]);
        assert_close(run(&sim(chip), &x, log_softmax).unwrap(), &[-50.0, -50.0, 0.0]);
    }
}

#[test]
fn means_and_lengths_across_the_whole_range() {
    for size in [1e-4, 1.0, 1000.0] {
        let x = halves(&[1, 1, 14, 600], vec![size; 14 * 600]);
        let pool = |graph: &mut Graph, x: Value| {
            graph.op(
                "avg_pool",
                [("x", x.into()), ("kernel_sizes", vec![14, 600].into()), ("pad_type", "valid".into())],
            )
        };
        assert_close(run(&sim("m1"), &x, pool).unwrap(), &[size]);
        let length = |graph: &mut Graph, x: Value| graph.op("reduce_l2_norm", [("x", x.into())]);
        assert_close(run(&sim("m1"), &halves(&[100], vec![size; 100]), length).unwrap(), &[10.0 * size]);
    }
}

#[test]
fn sines_of_large_angles() {
    let angles: Vec<f32> =
        (-2000..2000).map(|step| (step as f32 / 8.0) * if step % 7 == 0 { 8.0 } else { 1.0 }).collect();
    for (kind, exact) in [("sin", f32::sin as fn(f32) -> f32), ("cos", f32::cos), ("atan", f32::atan)] {
        let build = |graph: &mut Graph, x: Value| graph.op(kind, [("x", x.into())]);
        let (actual, dispatches) = run(&sim("m1"), &halves(&[4000], angles.clone()), build).unwrap();
        let worst = actual
            .iter()
            .zip(&angles)
            .map(|(actual, &angle)| (actual - exact(angle)).abs())
            .fold(0.0, f32::max);
        assert!(dispatches == 1 && worst < 0.01, "{kind}: {worst}");
    }
}

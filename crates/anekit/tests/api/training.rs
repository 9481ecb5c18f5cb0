//! Training a graph of one's own.

use anekit::{DType, Graph, Model, Result, Tensor, TrainOptions, Trainer, Value};

use crate::{cpu, message, sim};

fn wave(shape: &[usize], pitch: f32) -> Tensor {
    Tensor::from_f32(shape, (0..shape.iter().product()).map(|at| (at as f32 * pitch).sin() / 2.0).collect())
        .unwrap()
}

fn small_cnn() -> Result<(Graph, Value)> {
    let mut graph = Graph::new();
    let (mut x, labels) =
        (graph.input("images", DType::Fp32, &[4, 1, 8, 8])?, graph.input("labels", DType::Int32, &[4])?);
    for (name, inputs, pool) in [("first", 1, "max_pool"), ("second", 4, "avg_pool")] {
        let (weight, bias) = (
            graph.parameter(name, &wave(&[4, inputs, 3, 3], 1.1))?,
            graph.parameter(&format!("{name}_bias"), &wave(&[4], 2.0))?,
        );
        x = graph.op(
            "conv",
            [("x", x.into()), ("weight", weight.into()), ("bias", bias.into()), ("pad_type", "same".into())],
        )?;
        x = graph.relu(x)?;
        x = graph.op(
            pool,
            [("x", x.into()), ("kernel_sizes", vec![2, 2].into()), ("strides", vec![2, 2].into())],
        )?;
    }
    let (flat, head) = (
        graph.op("reshape", [("x", x.into()), ("shape", vec![4, -1].into())])?,
        graph.parameter("head", &wave(&[3, 16], 0.9))?,
    );
    let logits = graph.linear(flat, head, None)?;
    let loss = graph.cross_entropy(logits, labels)?;
    Ok((graph, loss))
}

#[test]
fn a_cnn_has_the_same_gradients_on_the_engine_and_learns_there() -> Result<()> {
    let (mut graph, loss) = small_cnn()?;
    let batch =
        [("images", wave(&[4, 1, 8, 8], 0.37)), ("labels", Tensor::from_i32(&[4], vec![0, 2, 1, 2])?)];
    let settings = TrainOptions::new().learning_rate(0.03);
    let (mut on_cpu, mut on_sim) =
        (Trainer::new(&graph, loss, &cpu(), &settings)?, Trainer::new(&graph, loss, &sim("m1"), &settings)?);
    assert_eq!(on_sim.cost().unwrap().engine_mac_fraction, 1.0);
    for ((name, actual), (_, expected)) in on_sim.gradients(&batch)?.iter().zip(on_cpu.gradients(&batch)?) {
        let size = expected.to_f32().iter().fold(0f32, |size, x| size.max(x.abs()));
        assert!(
            actual
                .to_f32()
                .iter()
                .zip(expected.to_f32())
                .all(|(actual, expected)| (actual - expected).abs() < 0.02 * size),
            "{name}"
        );
    }
    let first = on_sim.step(&batch)?.loss;
    (0..60).try_for_each(|_| on_sim.step(&batch).map(drop))?;
    assert!(on_sim.loss(&batch)? < first / 10.0);
    // A model sees the parameters as constants, at their first values.
    graph.output("loss", loss)?;
    assert!((Model::from_graph(&graph, &cpu())?.run(&batch)?["loss"].to_f32()[0] - first).abs() < 0.01);
    Ok(())
}

#[test]
fn the_gradient_of_a_determinant_on_the_engine_is_pytorchs() -> Result<()> {
    let matrix = Tensor::from_f32(&[3, 3], vec![0.5, -1.0, 2.0, 1.5, 0.25, -0.75, -2.0, 1.0, 3.0])?;
    // From `torch.linalg.det` and its `backward`.
    let expected = [1.5, -3.0, 2.0, 5.0, 5.5, 1.5, 0.25, 3.375, 1.625];
    let mut graph = Graph::new();
    let matrix = graph.parameter("matrix", &matrix)?;
    let loss = graph.op("det", [("x", matrix.into())])?;
    for chip in ["m1", "m4"] {
        let mut trainer = Trainer::new(&graph, loss, &sim(chip), &TrainOptions::new())?;
        assert_eq!(trainer.cost().unwrap().engine_mac_fraction, 1.0, "{chip}");
        let gradient = trainer.gradients(&[])?[0].1.to_f32();
        assert_eq!(gradient.len(), expected.len());
        for (actual, expected) in gradient.into_iter().zip(expected) {
            assert!((actual - expected).abs() < 0.02, "{chip}: {actual} for {expected}");
        }
    }
    Ok(())
}

#[test]
fn an_overflow_that_cancels_itself_still_skips_the_step() -> Result<()> {
    // The gradient that reaches the norm is 100 times the loss scale. Infinity minus itself would be 0 inside it.
    let mut graph = Graph::new();
    let (x, weight) =
        (graph.input("x", DType::Fp32, &[2, 8])?, graph.parameter("weight", &wave(&[8, 8], 1.3))?);
    let hidden = graph.linear(x, weight, None)?;
    let normed = graph.op("layer_norm", [("x", hidden.into()), ("axes", vec![1].into())])?;
    let large = graph.op("mul", [("x", normed.into()), ("y", 100.0.into())])?;
    let loss = graph.op("reduce_sum", [("x", large.into())])?;
    let (mut trainer, batch) =
        (Trainer::new(&graph, loss, &sim("m4"), &TrainOptions::new())?, [("x", wave(&[2, 8], 0.7))]);
    let (first, second) = (trainer.step(&batch)?, trainer.step(&batch)?);
    assert!(first.skipped && second.skipped && second.loss_scale == first.loss_scale / 2.0);
    assert_eq!(trainer.parameters()[0].1, wave(&[8, 8], 1.3));
    assert!(!trainer.step(&batch)?.skipped && trainer.skipped_steps() == 2);
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let (mut graph, loss) = small_cnn()?;
    let mut trainer = Trainer::new(&graph, loss, &cpu(), &TrainOptions::new())?;
    let (before, labels) =
        (trainer.parameters(), |class| ("labels", Tensor::from_i32(&[4], vec![class; 4]).unwrap()));
    assert!(message(trainer.step(&[labels(0)])).contains("input `images`"));
    assert!(
        message(trainer.step(&[("images", wave(&[4, 1, 8, 8], 1.0)), labels(3)]))
            .contains("not one of the 3 classes")
    );
    assert!(
        message(trainer.step(&[("images", wave(&[4, 1, 8, 8], f32::NAN)), labels(0)])).contains("diverged")
    );
    assert_eq!(trainer.parameters(), before);
    let spare = graph.parameter("spare", &wave(&[2], 1.0))?;
    assert!(
        message(Trainer::new(&graph, loss, &cpu(), &TrainOptions::new()))
            .contains("does not depend on the parameter `spare`")
    );
    assert!(message(Trainer::new(&graph, spare, &cpu(), &TrainOptions::new())).contains("must be one float"));
    Ok(())
}

#[test]
fn a_gradient_that_outgrows_fp16_on_the_host_skips_the_step() -> Result<()> {
    // The host's gather adds 40 gradients, each the loss scale, into one row.
    let mut graph = Graph::new();
    let (x, weight) =
        (graph.input("x", DType::Fp32, &[1, 8])?, graph.parameter("weight", &wave(&[8, 8], 1.3))?);
    let hidden = graph.linear(x, weight, None)?;
    let copies = graph.op("gather", [("x", hidden.into()), ("indices", vec![0; 40].into())])?;
    let loss = graph.op("reduce_sum", [("x", copies.into())])?;
    let mut trainer = Trainer::new(&graph, loss, &sim("m4"), &TrainOptions::new())?;
    let batch = [("x", wave(&[1, 8], 0.7))];
    assert!(trainer.step(&batch)?.skipped && !trainer.step(&batch)?.skipped);
    Ok(())
}

//! Forms that random chains seldom reach, and where the planner puts things.

use anekit::{DType, Graph, Model, Operand, Placement, Result, Tensor, Value};

use super::{CHIPS, Case, assert_agrees, cpu, integers, sim};

fn binary(graph: &mut Graph, kind: &str, x: Value, y: impl Into<Operand>) -> Result<Value> {
    graph.op(kind, [("x", x.into()), ("y", y.into())])
}

/// The text of the programs that a graph compiles to.
fn program_text(graph: &Graph, chip: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (model, compiled) = (folder.path().join("model.mil"), folder.path().join("compiled"));
    std::fs::write(&model, graph.to_mil()).unwrap();
    let summary = anekit::compile(&model, &compiled, &sim(chip)).unwrap();
    summary
        .programs
        .iter()
        .map(|program| std::fs::read_to_string(compiled.join(program).join("model.mil")).unwrap())
        .collect()
}

/// Self-attention as PyTorch's exporters write it, with the least fp32 number for the keys that are padding.
fn encoder(tokens: usize) -> Result<Case> {
    let (mut case, heads, size) = (Case::new(1), 2, 8);
    let x = case.input(&[1, tokens, heads * size])?;
    let hidden = (0..tokens).map(|key| if key < tokens / 2 { 0.0 } else { f32::MIN }).collect();
    case.inputs.push(("mask".into(), Tensor::from_f32(&[1, 1, 1, tokens], hidden)?));
    let mask = case.graph.input("mask", DType::Fp32, &[1, 1, 1, tokens])?;
    let mut project = |order: [usize; 4]| {
        let weight = case.parameter(&[heads * size; 2], 1.0)?;
        let projected = case.graph.linear(x, weight, None)?;
        let split = case
            .graph
            .op("reshape", [("x", projected.into()), ("shape", integers(&[1, tokens, heads, size]))])?;
        case.graph.op("transpose", [("x", split.into()), ("perm", integers(&order))])
    };
    let (query, key, value) = (project([0, 2, 1, 3])?, project([0, 2, 3, 1])?, project([0, 2, 1, 3])?);
    let graph = &mut case.graph;
    let scores = graph.matmul(query, key).and_then(|scores| binary(graph, "mul", scores, 0.35))?;
    let weights = graph.add(scores, mask).and_then(|masked| graph.softmax(masked))?;
    let mixed = graph.matmul(weights, value)?;
    let by_token = graph.op("transpose", [("x", mixed.into()), ("perm", integers(&[0, 2, 1, 3]))])?;
    let merged =
        graph.op("reshape", [("x", by_token.into()), ("shape", integers(&[1, tokens, heads * size]))])?;
    graph.output("y", merged)?;
    Ok(case)
}

#[test]
fn an_encoders_attention_needs_no_transpose() -> Result<()> {
    let case = encoder(19)?;
    CHIPS.iter().for_each(|chip| assert_agrees(&case.graph, &case.batch(), chip, 0.005, "attention"));
    assert!(!program_text(&case.graph, "m1").contains("transpose("));
    Ok(())
}

#[test]
fn long_attention_is_tiled() -> Result<()> {
    let case = encoder(1100)?;
    ["m1", "m4"]
        .iter()
        .for_each(|chip| assert_agrees(&case.graph, &case.batch(), chip, 0.005, "long attention"));
    assert!(program_text(&case.graph, "m4").matches("softmax(").count() > 2);
    Ok(())
}

#[test]
fn rounding_and_logic_are_exact() -> Result<()> {
    let x = Tensor::from_f32(&[2, 9], (-9..9).map(|step| step as f32 / 4.0).collect())?;
    let mut graph = Graph::new();
    let input = graph.input("x", DType::Fp32, x.shape())?;
    for kind in ["floor", "ceil", "sign"] {
        graph.op(kind, [("x", input.into())]).and_then(|y| graph.output(kind, y))?;
    }
    binary(&mut graph, "floor_div", input, 0.5).and_then(|y| graph.output("floor_div", y))?;
    binary(&mut graph, "pow", input, 3.0).and_then(|y| graph.output("cube", y))?;
    graph
        .op(
            "cumsum",
            [("x", input.into()), ("axis", 0.into()), ("exclusive", true.into()), ("reverse", true.into())],
        )
        .and_then(|y| graph.output("cumsum", y))?;
    let (low, other) =
        (binary(&mut graph, "less", input, 1.0)?, binary(&mut graph, "not_equal", input, 0.0)?);
    for kind in ["logical_and", "logical_or", "logical_xor"] {
        let both = binary(&mut graph, kind, low, other)?;
        graph.op("logical_not", [("x", both.into())]).and_then(|y| graph.output(kind, y))?;
    }
    CHIPS.iter().for_each(|chip| assert_agrees(&graph, &[("x", x.clone())], chip, 0.0, "exact ops"));
    Ok(())
}

#[test]
fn tensors_longer_than_an_axis_may_be() -> Result<()> {
    let mut case = Case::new(2);
    let (x, weight) = (case.input(&[1, 2, 20_000])?, case.parameter(&[3, 2], 1.0)?);
    let graph = &mut case.graph;
    let normalised = graph.op("layer_norm", [("x", x.into()), ("axes", integers(&[1, 2]))])?;
    let by_position = graph.op("transpose", [("x", normalised.into()), ("perm", integers(&[0, 2, 1]))])?;
    let y = graph.linear(by_position, weight, None)?;
    graph
        .op("reduce_mean", [("x", y.into()), ("axes", integers(&[1]))])
        .and_then(|mean| graph.output("mean", mean))?;
    graph.output("y", y)?;
    assert_agrees(&case.graph, &case.batch(), "m1", 0.005, "long tensors");
    Ok(())
}

#[test]
fn int8_activations_pass_through_from_the_m4_on() -> Result<()> {
    let mut graph = Graph::new();
    let x = Tensor::from_f32(&[1, 40], (0..40).map(|step| step as f32 * 1.03125 - 20.0).collect())?;
    let input = graph.input("x", DType::Fp32, x.shape())?;
    let codes = graph.op(
        "quantize",
        [("input", input.into()), ("scale", 0.15625.into()), ("output_dtype", "int8".into())],
    )?;
    graph
        .op("dequantize", [("input", codes.into()), ("scale", 0.15625.into())])
        .and_then(|y| graph.output("y", y))?;
    graph.output("codes", codes)?;
    for (chip, passes) in [("m2", false), ("m4", true)] {
        assert_agrees(&graph, &[("x", x.clone())], chip, 0.0, "int8 activations");
        assert_eq!(program_text(&graph, chip).contains("= quantize("), passes);
    }
    Ok(())
}

#[test]
fn an_island_goes_to_the_engine_only_if_it_repays_a_dispatch() -> Result<()> {
    let dispatches = |rows: usize, placement| -> Result<usize> {
        let mut case = Case::new(3);
        let (x, weight) = (case.input(&[rows, 512])?, case.parameter(&[512, 512], 0.1)?);
        let graph = &mut case.graph;
        let product = graph.op("tan", [("x", x.into())]).and_then(|x| graph.linear(x, weight, None))?;
        graph.op("tan", [("x", product.into())]).and_then(|y| graph.output("y", y))?;
        Ok(Model::from_graph(graph, &sim("m4").placement(placement))?.plan().unwrap().entries[0].dispatches)
    };
    assert_eq!(
        [
            dispatches(1, Placement::Auto)?,
            dispatches(1, Placement::Engine)?,
            dispatches(256, Placement::Auto)?
        ],
        [0, 1, 1]
    );
    Ok(())
}

#[test]
fn weights_that_no_scale_fits_stay_on_the_host_with_a_reason() -> Result<()> {
    let mut graph = Graph::new();
    let (x, weight) =
        (graph.input("x", DType::Fp32, &[1, 1])?, graph.constant(&Tensor::from_f32(&[1, 1], vec![1e12])?));
    let positive = graph.relu(x)?;
    graph.linear(positive, weight, None).and_then(|y| graph.output("y", y))?;
    let mut model = Model::from_graph(&graph, &sim("m4").guard(anekit::Guard::Off))?;
    let entry = model.plan().unwrap().entries[0].clone();
    assert!(entry.dispatches == 1 && entry.host_ops[0].reason.contains("too large for fp16"), "{entry:?}");
    let input = [("x", Tensor::from_f32(&[1, 1], vec![2.0])?)];
    assert_eq!(
        model.run(&input)?["y"].to_f32(),
        Model::from_graph(&graph, &cpu())?.run(&input)?["y"].to_f32()
    );
    Ok(())
}

#[test]
fn a_program_with_too_many_ports_is_split() -> Result<()> {
    let mut case = Case::new(4);
    let mut sum = case.input(&[4])?;
    for _ in 0..300 {
        sum = case.input(&[4]).and_then(|term| binary(&mut case.graph, "maximum", sum, term))?;
    }
    case.graph.output("y", sum)?;
    let entry = Model::from_graph(&case.graph, &sim("m4"))?.plan().unwrap().entries[0].clone();
    assert_eq!((entry.dispatches, entry.host_ops.len()), (2, 0));
    Ok(())
}

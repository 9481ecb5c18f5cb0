//! Faults that users of other tools hit: `verify` names each as it is written, and finds none once lowered.

use anekit::{
    Cause, DType, Graph, Guard, Options, Result, Tensor, Value, Verification, VerifyOptions, verify_graph,
};

use crate::{fixture, sim};

fn halves(shape: &[usize], values: &[f32]) -> Tensor {
    let values = values.iter().copied().cycle().take(shape.iter().product()).collect();
    Tensor::from_f32(shape, values).unwrap().cast(DType::Fp16)
}

type Build<'a> = &'a dyn Fn(&mut Graph, Value) -> Result<Value>;

fn verified(options: &Options, x: &Tensor, build: Build) -> Verification {
    let mut graph = Graph::new();
    let input = graph.input("x", x.dtype(), x.shape()).unwrap();
    let y = build(&mut graph, input).unwrap();
    graph.output("y", y).unwrap();
    verify_graph(&graph, options, &VerifyOptions::new().input("x", x.clone())).unwrap()
}

#[track_caller]
fn assert_fault(options: &Options, x: &Tensor, build: Build, op: &str, cause: Cause) -> String {
    let found = verified(options, x, build);
    let divergence = found.first_divergence.as_ref().unwrap_or_else(|| panic!("{found}"));
    assert_eq!((&divergence.op[..], divergence.cause), (op, cause), "{found}");
    divergence.message.clone()
}

#[track_caller]
fn assert_repaired(chip: &str, x: &Tensor, build: Build, op: &str, cause: Cause) {
    assert_fault(&sim(chip).as_is(true), x, build, op, cause);
    for guard in [Guard::Off, Guard::On] {
        let lowered = verified(&sim(chip).guard(guard), x, build);
        assert!(lowered.ok() && !lowered.layers.is_empty(), "{lowered}");
    }
}

/// An op that Apple's compiler only takes with an epsilon.
fn guarded(graph: &mut Graph, kind: &str, x: Value) -> Result<Value> {
    graph.op(kind, [("x", x.into()), ("epsilon", 1e-30.into())])
}

fn unary(graph: &mut Graph, op: &str, x: Value) -> Result<Value> {
    graph.op(op, [("x", x.into())])
}

fn by_weight(graph: &mut Graph, x: Value, weight: f32) -> Result<Value> {
    let weight = graph.constant(&halves(&[4, graph.shape(x)?[1]], &[weight]));
    graph.linear(x, weight, None)
}

fn reduce(graph: &mut Graph, op: &str, x: Value) -> Result<Value> {
    let axes = Tensor::from_i32(&[1], vec![-1])?;
    graph.op(op, [("x", x.into()), ("axes", axes.into()), ("keep_dims", true.into())])
}

fn slice(graph: &mut Graph, x: Value, start: i32) -> Result<Value> {
    let [begin, size] = [vec![0, start], vec![1, 2]].map(|list| Tensor::from_i32(&[2], list).unwrap());
    graph.op("slice_by_size", [("x", x.into()), ("begin", begin.into()), ("size", size.into())])
}

#[test]
fn sums_out_of_range() {
    assert_repaired(
        "m4",
        &halves(&[1, 33], &[1000.0]),
        &|g, x| by_weight(g, x, 1.0),
        "linear",
        Cause::SumCeiling,
    );
    assert_repaired(
        "m1",
        &halves(&[1, 512], &[0.001]),
        &|g, x| by_weight(g, x, 0.001),
        "linear",
        Cause::LostProducts,
    );
    let cancelling = halves(&[1, 4], &[2e4, 2e4, -2e4, -1e4]);
    let message = assert_fault(
        &sim("m4").as_is(true),
        &cancelling,
        &|g, x| by_weight(g, x, 1.0),
        "linear",
        Cause::SumCeiling,
    );
    assert!(message.contains("partial sum"), "{message}");
}

#[test]
fn functions_out_of_range() {
    let x = halves(&[1, 3], &[10.0, 11.0, 50.0]);
    assert_repaired("m4", &x, &|g, x| unary(g, "softplus", x), "softplus", Cause::TableError);
    let x = halves(&[1, 3], &[0.0, 0.0, 50.0]);
    let by_difference: Build = &|g, x| {
        let total = reduce(g, "reduce_log_sum_exp", x)?;
        g.op("sub", [("x", x.into()), ("y", total.into())])
    };
    assert_repaired("m4", &x, by_difference, "reduce_log_sum_exp", Cause::Overflow);
    assert_repaired(
        "m4",
        &x,
        &|g, x| g.softmax(x).and_then(|shares| guarded(g, "log", shares)),
        "log",
        Cause::Underflow,
    );
}

#[test]
fn slices_on_the_last_axis() {
    let x = halves(&[1, 4], &[1.0, 5000.0, 3.0, 4.0]);
    assert_repaired("m2", &x, &|g, x| slice(g, x, 1), "slice_by_size", Cause::SliceSaturation);
    assert!(verified(&sim("m4").as_is(true), &x, &|g, x| slice(g, x, 1)).ok());
    let joined: Build = &|g, x| {
        let parts = vec![slice(g, x, 2)?, slice(g, x, 1)?];
        g.op("concat", [("values", parts.into()), ("axis", 1.into())])
    };
    for chip in ["m1", "m3"] {
        assert_repaired(chip, &halves(&[1, 4], &[1.0, 2.0, 3.0]), joined, "concat", Cause::WrongElements);
    }
}

#[test]
fn a_textbook_rms_norm_overflows_at_the_square() {
    let mut values = vec![1.0; 64];
    values[3] = 24_000.0;
    let norm: Build = &|g, x| {
        let squares = unary(g, "square", x)?;
        let mean = reduce(g, "reduce_mean", squares)?;
        let scale = guarded(g, "rsqrt", mean)?;
        g.mul(x, scale)
    };
    assert_repaired("m4", &halves(&[1, 64], &values), norm, "square", Cause::Overflow);
}

#[test]
fn weights_that_the_engine_cannot_use() {
    let as_is = sim("m4").as_is(true);
    let message = assert_fault(
        &as_is,
        &halves(&[1, 4], &[0.001]),
        &|g, x| by_weight(g, x, 1e6),
        "linear",
        Cause::Overflow,
    );
    assert!(message.contains("is infinite"), "{message}");
    let int8 = |blocks: usize| {
        move |g: &mut Graph, x: Value| {
            let data = Tensor::from_bytes(DType::Int8, &[2, 4], (1..=8).collect())?;
            let scale = halves(&[2, blocks], &[0.01, 0.02]);
            let weight =
                g.op("constexpr_blockwise_shift_scale", [("data", data.into()), ("scale", scale.into())])?;
            g.linear(x, weight, None)
        }
    };
    assert!(verified(&as_is, &halves(&[1, 4], &[4094.0]), &int8(1)).ok());
    assert_repaired("m4", &halves(&[1, 4], &[4096.0]), &int8(1), "linear", Cause::Int8Saturation);
    assert_repaired("m4", &halves(&[1, 4], &[1.0]), &int8(2), "linear", Cause::BlockScales);
}

#[test]
fn a_mask_counts_only_where_it_is_ignored() {
    let (x, mask) =
        (halves(&[1, 2, 2], &[-9.0, 8.0, 7.0, -6.0]), halves(&[1, 2, 2], &[-65504.0, 0.0, 0.0, -65504.0]));
    let fused: Build = &|g, x| {
        let operands =
            [("query", x.into()), ("key", x.into()), ("value", x.into()), ("attn_mask", mask.clone().into())];
        g.op("scaled_dot_product_attention", operands)
    };
    for chip in ["m1", "m4"] {
        assert_repaired(chip, &x, fused, "scaled_dot_product_attention", Cause::MaskIgnored);
    }
    // A negative score plus the mask is minus infinity, which is what was meant.
    let spelt: Build = &|g, x| {
        g.op("add", [("x", x.into()), ("y", mask.clone().into())]).and_then(|scores| g.softmax(scores))
    };
    assert!(verified(&sim("m4").as_is(true), &halves(&[1, 2, 2], &[-100.0]), spelt).ok());
}

#[test]
fn blames_the_op_that_makes_an_error_and_not_the_one_that_shows_it() {
    let as_is = sim("m4").as_is(true);
    let centred: Build = &|g, x| {
        let gate = unary(g, "sigmoid", x)?;
        g.op("sub", [("x", gate.into()), ("y", halves(&[], &[0.75]).into())])
    };
    assert_fault(&as_is, &halves(&[1, 4], &[1.25]), centred, "sigmoid", Cause::TableError);
    // The sums are 4% off, which is within the tolerance, but all of it is one op's doing.
    assert_fault(
        &as_is,
        &halves(&[1, 64], &[3.0 / 256.0]),
        &|g, x| by_weight(g, x, 4.15 / 256.0),
        "linear",
        Cause::LostProducts,
    );
    // Infinity in, 1 out: the overflow reaches no output, and only the layer shows it.
    let hidden: Build = &|g, x| g.mul(x, x).and_then(|squares| unary(g, "tanh", squares));
    let found = verified(&as_is, &halves(&[1, 4], &[300.0]), hidden);
    assert!(found.ok() && found.layers[0].error.is_infinite(), "{found}");
    let unheld = Tensor::from_f32(&[1, 2], vec![1e6, 1.0]).unwrap();
    assert_fault(&sim("m4").guard(Guard::Off), &unheld, &|g, x| g.relu(x), "input", Cause::Overflow);
}

#[test]
fn healthy_language_models_and_stored_plans_are_ok() {
    for (model, chip) in
        [("models/gpt2", "m1"), ("models/qwen3", "m4"), ("plans/v1-graph", ""), ("plans/v1-language", "")]
    {
        let options = if chip.is_empty() { crate::cpu().device(anekit::Device::Sim) } else { sim(chip) };
        let found = anekit::verify(fixture(model), &options, &VerifyOptions::new()).unwrap();
        assert!(found.ok() && !found.layers.is_empty(), "{model}: {found}");
    }
}

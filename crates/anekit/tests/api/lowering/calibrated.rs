//! Scales chosen from sample data.

use anekit::{Graph, Guard, Model, PlanSummary, Result, Samples, Tensor, Value};

use super::{Case, cpu, sim};
use crate::message;

/// The plan, the text of its programs, and its error on `sim` relative to the output of `cpu`.
fn compile(case: &Case, is_calibrated: bool) -> Result<(PlanSummary, String, f64)> {
    let folder = tempfile::tempdir().unwrap();
    let (model, compiled, options) =
        (folder.path().join("model.mil"), folder.path().join("compiled"), sim("m4").guard(Guard::Off));
    std::fs::write(&model, case.graph.to_mil()).unwrap();
    let summary = match is_calibrated {
        true => anekit::compile_calibrated(&model, &compiled, &Samples::arrays([case.batch()]), &options)?,
        false => anekit::compile(&model, &compiled, &options)?,
    };
    let text = |program| std::fs::read_to_string(compiled.join(program).join("model.mil")).unwrap();
    let actual = Model::load(&compiled, &options)?.run(&case.batch())?["y"].to_f64();
    let expected = Model::from_graph(&case.graph, &cpu())?.run(&case.batch())?["y"].to_f64();
    let apart: f64 = actual.iter().zip(&expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    let error = (apart / expected.iter().map(|x| x * x).sum::<f64>()).sqrt();
    Ok((summary.clone(), summary.programs.iter().map(text).collect(), error))
}

/// Two linear layers with weights of the given sizes, and something between them.
fn layers(sizes: [f32; 2], between: impl Fn(&mut Graph, Value) -> Result<Value>) -> Result<Case> {
    let mut case = Case::new(5);
    let x = case.input(&[4, 32])?;
    let (first, bias) = (case.parameter(&[32, 32], sizes[0])?, case.parameter(&[32], sizes[0])?);
    let second = case.parameter(&[8, 32], sizes[1])?;
    let graph = &mut case.graph;
    let hidden = graph.linear(x, first, Some(bias)).and_then(|hidden| between(graph, hidden))?;
    graph.linear(hidden, second, None).and_then(|y| graph.output("y", y))?;
    Ok(case)
}

#[test]
fn products_lose_their_run_time_scaling() -> Result<()> {
    let case = layers([0.2, 0.2], Graph::relu)?;
    let ((_, plain, _), (_, calibrated, error)) = (compile(&case, false)?, compile(&case, true)?);
    assert!(plain.contains("reduce_max(") && !calibrated.contains("reduce_max(") && error < 2e-3, "{error}");
    Ok(())
}

#[test]
fn values_beyond_fp16_are_scaled_and_stay_on_the_engine() -> Result<()> {
    let squared: fn(&mut Graph, Value) -> _ = |graph, x| graph.mul(x, x);
    let normalised = |graph: &mut Graph, x: Value| {
        let twice = graph.add(x, x)?;
        graph.op("layer_norm", [("x", twice.into()), ("axes", vec![-1].into())])
    };
    for case in [
        layers([6e4, 1e-5], Graph::relu)?,
        layers([1e-7, 6e4], Graph::relu)?,
        layers([300.0, 1e-4], squared)?,
        layers([3e4, 1.0], normalised)?,
    ] {
        let ((_, _, before), (plan, _, after)) = (compile(&case, false)?, compile(&case, true)?);
        assert!(before.total_cmp(&0.03).is_gt() || before.is_nan(), "{before}");
        assert!(after < 3e-3 && plan.entries[0].host_ops.is_empty(), "{after} {plan:?}");
    }
    Ok(())
}

#[test]
fn a_layer_that_no_scale_suits_stays_on_the_host() -> Result<()> {
    let case = layers([4.0, 1e-4], |graph, x| graph.op("exp", [("x", x.into())]))?;
    let (plan, _, error) = compile(&case, true)?;
    let entry = &plan.entries[0];
    assert!(
        error < 0.02 && entry.host_ops.iter().any(|op| op.op == "exp" && op.reason.contains("sample data")),
        "{error} {plan:?}"
    );
    Ok(())
}

/// Attention as exporters write it, over projections whose weights have the given sizes.
fn attention([query, key, value]: [f32; 3]) -> Result<Case> {
    let mut case = Case::new(5);
    let x = case.input(&[6, 32])?;
    let mut project = |size| {
        let weight = case.parameter(&[32, 32], size)?;
        case.graph.linear(x, weight, None)
    };
    let operands = [("x", project(query)?.into()), ("y", project(key)?.into()), ("transpose_y", true.into())];
    let values = project(value)?;
    let last = case.parameter(&[8, 32], value.recip())?;
    let graph = &mut case.graph;
    let scores = graph.op("matmul", operands)?;
    let weights = graph.softmax(scores)?;
    let attended = graph.matmul(weights, values)?;
    let y = graph.linear(attended, last, None)?;
    graph.output("y", y)?;
    Ok(case)
}

#[test]
fn attention_is_scaled_or_else_stays_on_the_host() -> Result<()> {
    let (plan, _, error) = compile(&attention([6e4, 1e-6, 6e4])?, true)?;
    assert!(error < 0.01 && plan.entries[0].host_ops.is_empty(), "{error} {plan:?}");
    let (plan, _, error) = compile(&attention([300.0, 300.0, 1.0])?, true)?;
    let host_ops: Vec<_> = plan.entries[0].host_ops.iter().map(|op| op.op.as_str()).collect();
    assert!(error < 0.01 && host_ops == ["attention"], "{error} {plan:?}");
    Ok(())
}

#[test]
fn samples_that_say_nothing_are_refused() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model.mil");
    std::fs::write(&model, layers([1.0, 1.0], Graph::relu)?.graph.to_mil()).unwrap();
    let refusal = |samples| {
        message(anekit::compile_calibrated(&model, folder.path().join("out"), &samples, &sim("m4")))
    };
    assert!(refusal(Samples::text("Some words")).contains("takes arrays"));
    assert!(refusal(Samples::arrays([])).contains("no sample"));
    assert!(
        refusal(Samples::arrays([vec![("x0", Tensor::from_f32(&[4, 32], vec![f32::NAN; 128])?)]]))
            .contains("NaN")
    );
    Ok(())
}

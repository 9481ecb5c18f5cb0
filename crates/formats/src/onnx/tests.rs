//! A divided graph against the whole one.

use anekit_mil::{Tensor, reference};
use rand::{Rng, SeedableRng};

use super::*;

const LAYERS: usize = 6;

fn node(op: &str, inputs: &[&str], output: &str) -> schema::Node {
    let mut attribute = Vec::new();
    if op == "Concat" {
        let kind = schema::AttributeKind::Int as i32;
        attribute.push(schema::Attribute { name: "axis".into(), kind, ..Default::default() });
    }
    let input = inputs.iter().map(|&name| name.into()).collect();
    schema::Node { op_type: op.into(), input, output: vec![output.into()], attribute, ..Default::default() }
}

fn port(name: String) -> schema::ValueInfo {
    let tensor = Some(schema::TensorType { elem_type: 1, shape: None });
    schema::ValueInfo { name, ty: Some(schema::Type { tensor }) }
}

/// Each layer attends to a past of its own. The last squares its scores where the others do not.
fn decoder() -> Model {
    let mut graph = schema::Graph::default();
    graph.input.push(port("h0".into()));
    for layer in 0..LAYERS {
        let [h, past, new, all, keys, scores, bent, mixed] =
            ["h", "past", "new", "all", "keys", "scores", "bent", "mixed"]
                .map(|name| format!("{name}{layer}"));
        graph.input.push(port(past.clone()));
        graph.output.push(port(all.clone()));
        graph.node.extend([
            node("Tanh", &[&h], &new),
            node("Concat", &[&past, &new], &all),
            node("Transpose", &[&all], &keys),
            node("MatMul", &[&h, &keys], &scores),
            node(if layer + 1 == LAYERS { "Mul" } else { "Add" }, &[&scores, &scores], &bent),
            node("MatMul", &[&bent, &all], &mixed),
            node("Cos", &["h0"], &format!("early{layer}")),
            node("Mul", &[&mixed, &format!("early{layer}")], &format!("h{}", layer + 1)),
        ]);
    }
    graph.output.push(port(format!("h{LAYERS}")));
    let opset_import = vec![schema::Opset { domain: String::new(), version: 21 }];
    let model = schema::Model { graph: Some(graph), opset_import, ..Default::default() };
    Model::new(File::parse(Bytes::new(model.encode_to_vec()), None).unwrap()).unwrap()
}

fn shapes(data: &[Tensor]) -> Vec<Vec<usize>> {
    data.iter().map(|tensor| tensor.shape().to_vec()).collect()
}

fn evaluate(part: &Part, data: &[Tensor]) -> Vec<Tensor> {
    let Ok(Translation::Done { function, .. }) = part.translate(&shapes(data), data) else {
        panic!("it translates")
    };
    reference::evaluate(&function, data, &mut Default::default()).unwrap()
}

#[test]
fn layers_that_are_alike_share_the_stage_that_a_past_reaches() {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let mut step = |past: usize| {
        let mut matrix =
            |rows: usize| Tensor::new([rows, 4], (0..4 * rows).map(|_| random.random::<f32>()).collect());
        (0..=LAYERS).map(|input| matrix(if input == 0 { 1 } else { past })).collect::<Vec<_>>()
    };
    let model = decoder();
    let (split, _) = model.whole.divide(&shapes(&step(2)), &step(3)).unwrap();
    let varying: Vec<_> = split.steps.iter().skip(1).step_by(2).map(|step| step.stage).collect();
    assert_eq!(varying.len(), LAYERS);
    assert!(
        varying[..LAYERS - 1].iter().all(|&stage| stage == varying[0]) && varying[LAYERS - 1] != varying[0]
    );

    // What could be computed at the start waits for its reader, or it could not be fused with that.
    assert_eq!(split.parts[0].nodes.len(), 1);

    for past in [0, 1, 4, 9] {
        let data = step(past);
        let mut values = data.clone();
        for step in &split.steps {
            let inputs: Vec<_> = step.inputs.iter().map(|&input| values[input].clone()).collect();
            values.extend(evaluate(&split.parts[step.stage], &inputs));
        }
        let outputs: Vec<_> = split.outputs.iter().map(|&output| values[output].clone()).collect();
        assert_eq!(outputs, evaluate(&model.whole, &data));
    }
}

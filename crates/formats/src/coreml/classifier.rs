//! A classifier's last op gives a label and a dictionary. We give tensors instead.

use anekit_mil::{
    DType, Function, Literal, Op, OpKind, Payload, Result, Tensor, TensorType, ValueId, invalid,
};

fn classes(function: &Function, op: &Op) -> Vec<String> {
    fn collect(payload: &Payload, labels: &mut Vec<String>) {
        match payload {
            Payload::Word(label) | Payload::Text(label) => labels.push(label.clone()),
            Payload::List(items) | Payload::Tuple(items) => {
                items.iter().for_each(|item| collect(item, labels))
            }
            Payload::Dict(_) => {}
        }
    }
    let mut labels = Vec::new();
    if let Some(Literal::Structured(_, payload)) =
        op.arg("classes").and_then(|classes| function[classes].constant.as_ref())
    {
        collect(payload, &mut labels);
    }
    labels
}

pub(super) fn labels(function: &Function) -> Vec<String> {
    function
        .computations()
        .find(|op| op.kind == OpKind::Classify)
        .map_or(Vec::new(), |op| classes(function, op))
}

/// The label becomes its position among the classes, or the class itself if classes are integers. The
/// dictionary becomes a vector of probabilities.
pub(super) fn replace(function: &mut Function) -> Result<()> {
    let Some(position) = function.body.ops.iter().position(|op| op.kind == OpKind::Classify) else {
        return Ok(());
    };
    let op = function.body.ops[position].clone();
    let labels = classes(function, &op);
    let scores = op.arg("probabilities");
    let (Some((scores, (dtype, _))), &[label, table], 1..) = (
        scores.and_then(|scores| Some((scores, function[scores].ty.dims()?))),
        &op.results[..],
        labels.len(),
    ) else {
        return Err(
            invalid!("needs `probabilities`, a list of `classes`, and two results").in_op(function, &op)
        );
    };
    let inline = |function: &mut Function, tensor: Tensor| {
        function.add_value(String::new(), tensor.ty().clone().into(), Some(Literal::Tensor(tensor)))
    };
    let step = |kind: OpKind, args: &[(&str, ValueId)], result| {
        Op::new(
            kind,
            args.iter().map(|&(name, value)| (name.into(), vec![value])).collect(),
            vec![result],
            op.origin.clone(),
        )
    };
    let is_numbered = function[label].ty.dims().is_some_and(|(dtype, _)| dtype.is_integer());
    let numbers = if is_numbered {
        labels.iter().map(|label| label.parse::<i64>().ok()).collect::<Option<Vec<_>>>()
    } else {
        None
    };
    let shape = inline(function, Tensor::new([1], vec![labels.len() as i32]));
    let index_type = TensorType::new(DType::Int32, []);
    function[table].ty = TensorType::new(dtype, [labels.len()]).into();
    let mut steps = vec![step(OpKind::Reshape, &[("shape", shape), ("x", scores)], table)];
    if let Some(numbers) = numbers {
        let index = function.add_value(format!("{}_position", function[label].name), index_type.into(), None);
        let numbers = inline(function, Tensor::new([numbers.len()], numbers));
        function[label].ty = TensorType::new(DType::Int64, []).into();
        steps.extend([
            step(OpKind::ReduceArgmax, &[("x", table)], index),
            step(OpKind::Gather, &[("indices", index), ("x", numbers)], label),
        ]);
    } else {
        function[label].ty = index_type.into();
        steps.push(step(OpKind::ReduceArgmax, &[("x", table)], label));
    }
    function.body.ops.splice(position..=position, steps);
    Ok(())
}

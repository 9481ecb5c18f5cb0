//! Losses for classification.

use anekit_mil::{DType, OpKind, Result, ensure};

use super::{Definition, Node, Value, op, several};

const ATTRIBUTES: &str = "ignore_index reduction";

pub const OPS: &[Definition] = &[
    op("NegativeLogLikelihoodLoss", 3, ATTRIBUTES, |node| loss(node, node.input(0)?)).in_fp32(),
    several("SoftmaxCrossEntropyLoss", 3, ATTRIBUTES, |node| {
        let log_probabilities = node.input(0)?.log_softmax(1)?;
        Ok(vec![loss(node, log_probabilities)?, log_probabilities])
    })
    .in_fp32(),
];

fn loss<'a>(node: Node<'a>, log_probabilities: Value<'a>) -> Result<Value<'a>> {
    let labels = node.input(1)?.cast(DType::Int64)?;
    ensure!(
        labels.rank() + 1 == log_probabilities.rank(),
        "labels of {:?} do not fit scores of {:?}",
        labels.shape(),
        log_probabilities.shape()
    );
    let counts = labels.differs(node.exact_int("ignore_index")?.unwrap_or(i64::MIN) as f64)?;
    let labels = labels.only_where(counts, 0.0)?;
    let weights = match node.optional(2)? {
        Some(weights) => weights.gather(0, labels)?.only_where(counts, 0.0)?,
        None => counts.cast(log_probabilities.dtype())?,
    };
    let chosen = log_probabilities.gather_along(1, labels.insert_axis(1)?)?.pick(1, 0)?;
    let losses = chosen.negate()?.mul(weights)?.only_where(counts, 0.0)?;
    let total = |terms: Value<'a>| terms.flatten()?.reduce(OpKind::ReduceSum, &[0])?.reshape(&[]);
    match node.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => total(losses)?.div(total(weights)?),
        "sum" => total(losses),
        _ => Ok(losses),
    }
}

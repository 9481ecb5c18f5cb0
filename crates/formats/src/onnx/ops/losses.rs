//! Losses for classification.

use anekit_mil::{DType, OpKind, Result, args, ensure};

use super::{Definition, Node, Value, op, several};

const ATTRIBUTES: &str = "ignore_index reduction";
const REDUCTIONS: &[&str] = &["mean", "sum", "none"];

pub const OPS: &[Definition] = &[
    op("NegativeLogLikelihoodLoss", 3, ATTRIBUTES, |node| loss(node, node.input(0)?)).in_fp32(),
    several("SoftmaxCrossEntropyLoss", 3, ATTRIBUTES, |node| {
        let log_probabilities = node.input(0)?.log_softmax(1)?;
        let is_plain = node.optional(2)?.is_none() && node.choice("reduction", REDUCTIONS)? == "mean";
        let loss = if node.emitter.is_training() && is_plain {
            fused(node)?
        } else {
            loss(node, log_probabilities)?
        };
        Ok(vec![loss, log_probabilities])
    })
    .in_fp32(),
];

/// The op that trainers use, which is taken in fp32 and has its gradient in one step.
fn fused(node: Node) -> Result<Value> {
    let scores = node.input(0)?;
    let logits = scores.move_axis(1, scores.shape_from_rank(2)?.len() - 1)?;
    let labels = node.input(1)?.cast(DType::Int64)?;
    let targets = labels.only_where(counted(node, labels)?, -1.0)?;
    node.emitter.op(OpKind::CrossEntropy, args![logits = logits, targets = targets])
}

fn counted<'a>(node: Node<'a>, labels: Value<'a>) -> Result<Value<'a>> {
    labels.differs(node.exact_int("ignore_index")?.unwrap_or(i64::MIN) as f64)
}

fn loss<'a>(node: Node<'a>, log_probabilities: Value<'a>) -> Result<Value<'a>> {
    let labels = node.input(1)?.cast(DType::Int64)?;
    ensure!(
        labels.rank() + 1 == log_probabilities.rank(),
        "labels of {:?} do not fit scores of {:?}",
        labels.shape(),
        log_probabilities.shape()
    );
    let counts = counted(node, labels)?;
    let labels = labels.only_where(counts, 0.0)?;
    let weights = match node.optional(2)? {
        Some(weights) => weights.gather(0, labels)?.only_where(counts, 0.0)?,
        None => counts.cast(log_probabilities.dtype())?,
    };
    let chosen = log_probabilities.gather_along(1, labels.insert_axis(1)?)?.pick(1, 0)?;
    let losses = chosen.negate()?.mul(weights)?.only_where(counts, 0.0)?;
    let total = |terms: Value<'a>| terms.flatten()?.reduce(OpKind::ReduceSum, &[0])?.reshape(&[]);
    match node.choice("reduction", REDUCTIONS)? {
        "mean" => total(losses)?.div(total(weights)?),
        "sum" => total(losses),
        _ => Ok(losses),
    }
}

//! Products that are decomposed into `matmul`: Einstein sums and MIL's attention.

use std::collections::HashMap;

use super::decomposition::Decomposer;
use super::matrix::Matmul;
use super::{OpDef, Role, attribute, param, tensor};
use crate::{DType, OpKind, Result, ValueId, args, bail, ensure, shape};

const MAX_OPERANDS: usize = 64;

/// MIL allows two equations. This takes any that numpy does.
pub(super) const EINSUM: OpDef =
    OpDef::composite(&[param("values", Role::Variadic), attribute("equation")], einsum);

pub(super) const SCALED_DOT_PRODUCT_ATTENTION: OpDef = OpDef::composite(
    &[tensor("query"), tensor("key"), tensor("value"), tensor("attn_mask").optional()],
    attention,
);

fn attention(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let query = s.get("query")?;
    let key = s.get("key")?;
    let value = s.get("value")?;
    let ty = s.call.float("query")?;
    // Scaling first keeps the sums small.
    let query = s.with(OpKind::Mul, query, (ty.width() as f64).sqrt().recip())?;
    let mut scores = s.op(OpKind::Matmul, args![x = query, y = key, transpose_y = true])?;
    if let Some(mut mask) = s.optional("attn_mask")? {
        if s.dtype(mask) == DType::Bool {
            let [seen, hidden] = [0.0, f64::NEG_INFINITY].map(|offset| s.scalar(ty.dtype, offset));
            mask = s.op(OpKind::Select, args![cond = mask, a = seen, b = hidden])?;
        }
        let mask = s.cast(mask, ty.dtype)?;
        scores = s.binary(OpKind::Add, scores, mask)?;
    }
    let weights = s.unary(OpKind::Softmax, scores)?;
    Ok(vec![s.binary(OpKind::Matmul, weights, value)?])
}

/// An exact product of integers, which the float kernels cannot give.
pub(super) fn integer_matmul(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let product = Matmul::of(&s.call)?;
    let depth_last = |s: &mut Decomposer, name, shape: &[usize], swap: bool, spare: i32| {
        let operand = s.get(name)?;
        let mut order = (0..shape.len()).collect::<Vec<_>>();
        if swap {
            order.swap(shape.len() - 2, shape.len() - 1);
        }
        let matrix = s.reshape(operand, shape)?;
        let matrix = s.transpose(matrix, &order)?;
        s.op(OpKind::ExpandDims, args![x = matrix, axes = &[spare][..]])
    };
    let x = depth_last(s, "x", &product.x_shape, product.transpose_x, -2)?;
    let y = depth_last(s, "y", &product.y_shape, !product.transpose_y, -3)?;
    let terms = s.binary(OpKind::Mul, x, y)?;
    let sums = s.op(OpKind::ReduceSum, args![x = terms, axes = &[-1][..]])?;
    Ok(vec![s.reshape(sums, &s.call.infer()?[0].shape)?])
}

/// A letter's code, or for an axis under `...` a small number that grows toward the last axis.
type Label = usize;

/// A tensor with a label for each axis.
struct Term {
    value: ValueId,
    labels: Vec<Label>,
}

fn labels(text: &str, rank: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) =
        text.split_once("...").map_or((text, None), |(before, after)| (before, Some(after)));
    let letters = |text: &str| {
        ensure!(text.bytes().all(|letter| letter.is_ascii_alphabetic()), "{text:?} must be letters");
        Ok(text.bytes().map(Label::from).collect::<Vec<_>>())
    };
    let first = letters(before)?;
    let last = letters(after.unwrap_or_default())?;
    let unnamed = if after.is_some() { rank(first.len() + last.len()) } else { 0 };
    Ok(first.into_iter().chain(shape::MAX_RANK - unnamed..shape::MAX_RANK).chain(last).collect())
}

fn einsum(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let equation = s.call.text_or("equation", "")?.replace(' ', "");
    let operands = s.list("values")?;
    let (inputs, output) =
        equation.split_once("->").map_or((&*equation, None), |(inputs, output)| (inputs, Some(output)));
    ensure!(operands.len() <= MAX_OPERANDS, "has {} operands; the limit is {MAX_OPERANDS}", operands.len());
    ensure!(
        inputs.split(',').count() == operands.len(),
        "{equation:?} does not have {} operands",
        operands.len()
    );
    let mut terms = Vec::new();
    let mut extents = HashMap::new();
    for (text, value) in inputs.split(',').zip(operands) {
        let shape = s.shape(value);
        let labels = labels(text, |named| shape.len().saturating_sub(named))?;
        ensure!(labels.len() == shape.len(), "{text:?} does not describe {shape:?}");
        for (&label, &extent) in labels.iter().zip(&shape) {
            let known = extents.entry(label).or_insert(1);
            ensure!(
                *known == extent || *known == 1 || extent == 1,
                "{equation:?} pairs axes of {known} and {extent} elements"
            );
            *known = if extent == 1 { *known } else { extent };
        }
        terms.push(Term { value, labels });
    }
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let wanted = match output {
        Some(text) => labels(text, |_| extents.keys().filter(|&&label| label < shape::MAX_RANK).count())?,
        None => all
            .chunk_by(|a, b| a == b)
            .filter(|run| run.len() == 1 || run[0] < shape::MAX_RANK)
            .map(|run| run[0])
            .collect(),
    };
    let is_fresh =
        |(at, label): (usize, &Label)| extents.contains_key(label) && !wanted[..at].contains(label);
    ensure!(
        wanted.iter().enumerate().all(is_fresh),
        "the result of {equation:?} repeats a letter or has a new one"
    );
    let mut total: Option<Term> = None;
    while !terms.is_empty() {
        let term = terms.remove(0).without_repeats(s)?;
        let mut later: Vec<_> = terms.iter().flat_map(|term| &term.labels).chain(&wanted).copied().collect();
        total = Some(match total {
            None => term.summed(s, &later)?,
            Some(left) => {
                let needed = later.clone();
                later.extend(&left.labels);
                let right = term.summed(s, &later)?;
                left.times(s, right, &needed)?
            }
        });
    }
    let Some(total) = total else { bail!("needs an operand") };
    let shape: Vec<_> = wanted.iter().map(|label| extents[label]).collect();
    Ok(vec![total.arranged(s, &wanted, &shape)?])
}

impl Term {
    /// Takes the diagonal wherever a label occurs twice.
    fn without_repeats(mut self, s: &mut Decomposer) -> Result<Self> {
        while let Some((first, second)) = (0..self.labels.len()).find_map(|second| {
            Some((self.labels[..second].iter().position(|&label| label == self.labels[second])?, second))
        }) {
            let shape = s.shape(self.value);
            let side = shape[first];
            ensure!(side == shape[second], "a diagonal needs equal axes, not {side} and {}", shape[second]);
            let mut order: Vec<_> =
                (0..shape.len()).filter(|&axis| axis != first && axis != second).collect();
            let flat: Vec<_> = order.iter().map(|&axis| shape[axis]).chain([side * side]).collect();
            self.labels = order.iter().chain([&first]).map(|&axis| self.labels[axis]).collect();
            order.extend([first, second]);
            let square = s.shuffle(self.value, &shape, &order, &flat)?;
            self.value = s.every(square, flat.len() - 1, 0, side + 1, side)?;
        }
        Ok(self)
    }

    /// Sums over the axes that are not `needed`, and drops those of extent 1, which only broadcast.
    fn summed(self, s: &mut Decomposer, needed: &[Label]) -> Result<Self> {
        let shape = s.shape(self.value);
        let (kept, dropped): (Vec<_>, Vec<_>) =
            (0..shape.len()).partition(|&axis| shape[axis] != 1 && needed.contains(&self.labels[axis]));
        let value = if dropped.iter().all(|&axis| shape[axis] == 1) {
            s.reshape(self.value, &kept.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())?
        } else {
            s.op(OpKind::ReduceSum, args![x = self.value, axes = &dropped[..]])?
        };
        Ok(Self { value, labels: kept.into_iter().map(|axis| self.labels[axis]).collect() })
    }

    /// Puts the axes in the order of `labels`, and views the result as `shape`.
    fn arranged(&self, s: &mut Decomposer, labels: &[Label], shape: &[usize]) -> Result<ValueId> {
        let order: Vec<_> =
            labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect();
        s.shuffle(self.value, &s.shape(self.value), &order, shape)
    }

    fn times(self, s: &mut Decomposer, right: Self, needed: &[Label]) -> Result<Self> {
        let left = self.summed(s, &[needed, &right.labels].concat())?;
        let extents: HashMap<_, _> = [&left, &right]
            .iter()
            .flat_map(|term| term.labels.iter().copied().zip(s.shape(term.value)))
            .collect();
        let (shared, rows): (Vec<_>, Vec<_>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let (batch, depth): (Vec<_>, Vec<_>) = shared.into_iter().partition(|label| needed.contains(label));
        let columns: Vec<_> =
            right.labels.iter().copied().filter(|label| !left.labels.contains(label)).collect();
        let matrix = |s: &mut Decomposer, term: &Self, groups: [&[Label]; 3]| {
            term.arranged(
                s,
                &groups.concat(),
                &groups.map(|group| group.iter().map(|label| extents[label]).product()),
            )
        };
        let x = matrix(s, &left, [&batch, &rows, &depth])?;
        let y = matrix(s, &right, [&batch, &depth, &columns])?;
        let product = s.binary(OpKind::Matmul, x, y)?;
        let labels = [batch, rows, columns].concat();
        Ok(Self {
            value: s.reshape(product, &labels.iter().map(|label| extents[label]).collect::<Vec<_>>())?,
            labels,
        })
    }
}

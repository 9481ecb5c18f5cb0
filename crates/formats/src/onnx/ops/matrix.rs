//! Matrix products.

use anekit_mil::{DType, OpKind, Result, args, bail, ensure};

use super::weight::{Use, Weight};
use super::{ANY, Definition, Node, Value, op};

pub const OPS: &[Definition] = &[
    op("MatMul", 2, "", |node| product(node, node.input(0)?, node.input(1)?)),
    op("Gemm", 3, "alpha beta transA transB", gemm),
    op("Det", 1, "", |node| node.input(0)?.unary(OpKind::Det)),
    op("Einsum", ANY, "equation", einsum),
];

/// `x` times a matrix that has its outputs first, or last if it `is_transposed`.
pub fn linear<'a>(
    node: Node<'a>,
    x: Value<'a>,
    matrix: Value<'a>,
    is_transposed: bool,
    bias: Option<Value<'a>>,
) -> Result<Value<'a>> {
    let weight = Weight::new(
        node,
        matrix,
        Use { kind: OpKind::Linear, is_transposed, takes_offsets: x.is_rounded() },
    )?;
    if !weight.is_in_blocks() {
        return times(x, weight, bias);
    }
    // `cpu` multiplies blocks by an input that it rounds to 8 bits. A second product makes up for what that drops.
    let rounded = x.emitter.once(OpKind::BlockRound, x.id)?;
    times(rounded, weight, bias)?.add(times(x.sub(rounded)?, weight, None)?)
}

pub fn times<'a>(x: Value<'a>, weight: Weight<'a>, bias: Option<Value<'a>>) -> Result<Value<'a>> {
    weight
        .apply(bias, x.axis(-1)?, |weight, bias| x.apply(OpKind::Linear, args![weight = weight, bias = bias]))
}

pub fn is_weight(value: Value) -> bool {
    value.rank() == 2 && value.count() > 0 && value.dtype().is_float() && value.is_constant()
}

/// The product as numpy defines it, in which a vector counts as a row on the left and a column on the right.
pub fn product<'a>(node: Node<'a>, x: Value<'a>, y: Value<'a>) -> Result<Value<'a>> {
    let left = x.shape_from_rank(1)?;
    let right = y.shape_from_rank(1)?;
    ensure!(
        left[left.len() - 1] == right[right.len().saturating_sub(2)],
        "cannot multiply {left:?} by {right:?}"
    );
    ensure!(x.dtype() == y.dtype(), "cannot multiply {} by {}", x.ty(), y.ty());
    match (left.len(), right.len()) {
        _ if is_weight(y) => linear(node, x, y, true, None),
        (_, 1) => product(node, x, y.insert_axis(1)?).and_then(|column| column.pick(column.rank() - 1, 0)),
        (1, _) => x.insert_axis(0)?.matmul(y).and_then(|row| row.pick(row.rank() - 2, 0)),
        _ => x.matmul(y),
    }
}

fn gemm(node: Node) -> Result<Value> {
    let [x, y] = node.inputs()?;
    let alpha = node.float("alpha", 1.0)?;
    let beta = node.float("beta", 1.0)?;
    let is_transposed = node.flag("transB", false)?;
    let last = x.axis(-1)?;
    let x = if node.flag("transA", false)? { x.move_axis(last, last.saturating_sub(1))? } else { x };
    let right = y.dims::<2>()?;
    let (depth, columns) = if is_transposed { (right[1], right[0]) } else { (right[0], right[1]) };
    ensure!(depth == x.ty().width(), "cannot multiply {:?} by {:?}", x.shape(), [depth, columns]);
    let scaled = |value: Value<'_>, factor: f64| {
        let value = node.emitter.value(value.id);
        if x.dtype().is_float() || factor.fract() == 0.0 {
            value.scale(factor)
        } else {
            bail!("a factor of {factor} needs floats")
        }
    };
    let mut addend = match node.optional(2)? {
        Some(addend) if beta != 0.0 => Some(scaled(addend, beta)?),
        _ => None,
    };
    let product = if is_weight(y) {
        let is_bias =
            |addend: &mut Value| alpha == 1.0 && addend.ty().width() == columns && addend.count() == columns;
        let bias = addend
            .take_if(|addend| addend.constant().is_some() && is_bias(addend))
            .map(Value::flatten)
            .transpose()?;
        linear(node, x, y, !is_transposed, bias)?
    } else {
        x.apply(OpKind::Matmul, args![y = y, transpose_y = is_transposed])?
    };
    scaled(product, alpha)?.add_optional(addend)
}

/// An axis of an einsum term. The axes under an ellipsis are numbered from the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Broadcast(std::cmp::Reverse<usize>),
    Letter(char),
}

struct Term<'a> {
    value: Value<'a>,
    labels: Vec<Label>,
}

/// The labels of a term, whose ellipsis, if it has one, stands for `hidden` axes.
fn labels(term: &str, hidden: usize) -> Result<Vec<Label>> {
    let (before, after, hidden) =
        term.split_once("...").map_or((term, "", 0), |(before, after)| (before, after, hidden));
    ensure!(
        before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic()),
        "the term {term:?} is malformed"
    );
    let broadcast = (0..hidden).rev().map(|axis| Label::Broadcast(std::cmp::Reverse(axis)));
    Ok(before.chars().map(Label::Letter).chain(broadcast).chain(after.chars().map(Label::Letter)).collect())
}

impl<'a> Term<'a> {
    fn new(value: Value<'a>, text: &str) -> Result<Self> {
        let labels = labels(text, value.rank().saturating_sub(labels(text, 0)?.len()))?;
        ensure!(labels.len() == value.rank(), "the term {text:?} does not fit {:?}", value.shape());
        let mut term = Self { value, labels };
        // A repeated label takes the diagonal.
        for axis in (0..value.rank()).rev() {
            if let Some(twin) = term.labels[..axis].iter().position(|&label| label == term.labels[axis]) {
                let on_diagonal = term
                    .value
                    .positions(axis, DType::Int32)?
                    .equals(term.value.positions(twin, DType::Int32)?)?;
                term.value = term.value.only_where(on_diagonal, 0.0)?;
                term.sum(axis)?;
            }
        }
        Ok(term)
    }

    fn sum(&mut self, axis: usize) -> Result<()> {
        self.value = self.value.reduce(OpKind::ReduceSum, &[axis])?.pick(axis, 0)?;
        self.labels.remove(axis);
        Ok(())
    }

    fn sum_all_but(&mut self, is_kept: impl Fn(&Label) -> bool) -> Result<()> {
        (0..self.labels.len())
            .rev()
            .try_for_each(|axis| if is_kept(&self.labels[axis]) { Ok(()) } else { self.sum(axis) })
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn extents(&self, labels: &[Label]) -> Vec<usize> {
        self.axes(labels).into_iter().map(|axis| self.value.shape()[axis]).collect()
    }

    /// As a stack of matrices.
    fn matrices(&self, stack: &[Label], rows: &[Label], columns: &[Label]) -> Result<Value<'a>> {
        let matrix = [rows, columns].map(|labels| self.extents(labels).iter().product());
        self.value
            .permute(&self.axes(&[stack, rows, columns].concat()))?
            .reshape(&[&self.extents(stack)[..], &matrix].concat())
    }

    /// The product, summed over the labels that are not `needed` later.
    fn contract(mut self, mut other: Self, needed: &[Label]) -> Result<Self> {
        self.sum_all_but(|label| needed.contains(label) || other.labels.contains(label))?;
        other.sum_all_but(|label| needed.contains(label) || self.labels.contains(label))?;
        let (shared, rows): (Vec<_>, Vec<_>) =
            self.labels.iter().partition(|label| other.labels.contains(label));
        let (stack, depth): (Vec<_>, Vec<_>) = shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<_> = other.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let product =
            self.matrices(&stack, &rows, &depth)?.matmul(other.matrices(&stack, &depth, &columns)?)?;
        let shape =
            [&product.shape()[..stack.len()], &self.extents(&rows), &other.extents(&columns)].concat();
        Ok(Self { value: product.reshape(&shape)?, labels: [stack, rows, columns].concat() })
    }
}

fn einsum(node: Node) -> Result<Value> {
    let equation = node.text("equation")?.unwrap_or_default().replace(' ', "");
    let (texts, wanted) =
        equation.split_once("->").map_or((&*equation, None), |(texts, wanted)| (texts, Some(wanted)));
    let texts: Vec<_> = texts.split(',').collect();
    let inputs = node.all_inputs()?;
    ensure!(texts.len() == inputs.len(), "the equation {equation:?} does not have {} terms", inputs.len());
    let mut terms = inputs
        .into_iter()
        .zip(&texts)
        .map(|(input, text)| Term::new(input, text))
        .collect::<Result<Vec<_>>>()?;
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    all.dedup();
    let wanted = match wanted {
        Some(text) => labels(text, all.iter().filter(|label| matches!(label, Label::Broadcast(_))).count())?,
        None => all
            .iter()
            .copied()
            .filter(|label| !matches!(label, Label::Letter(letter) if equation.matches(*letter).count() > 1))
            .collect(),
    };
    let mut result = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let needed: Vec<_> =
            wanted.iter().chain(terms.iter().flat_map(|term| &term.labels)).copied().collect();
        result = result.contract(next, &needed)?;
    }
    result.sum_all_but(|label| wanted.contains(label))?;
    ensure!(
        result.labels.len() == wanted.len(),
        "the result of {equation:?} repeats a label, or has one that no input has"
    );
    result.value.permute(&result.axes(&wanted))
}

//! How the ops that compute carry padding from their operands to their results.
//!
//! Each rule labels axes, as an `einsum` does. Axes of one label must be padded alike, and one without a label not at all.

use std::collections::HashMap;

use anekit_mil::OpKind;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::movement::Pad;
use anekit_mil::ops::{Class, Role, layout, reduction};

use super::{Line, Ops, Places, Prover, Values};

pub(super) type Labels = Vec<Option<usize>>;

/// Labels for the axes that have no place in a result.
const SUMMED: usize = 100;
const KEYS: usize = 101;

/// Each axis with its own index as its label, but for those that `is_closed` to padding.
pub(super) fn labels(rank: usize, is_closed: impl Fn(usize) -> bool) -> Labels {
    (0..rank).map(|axis| (!is_closed(axis)).then_some(axis)).collect()
}

/// The labels of an operand of `rank` axes that is broadcast to a tensor with these.
fn last(labels: &[Option<usize>], rank: usize) -> Option<Labels> {
    Some(labels[labels.len().checked_sub(rank)?..].to_vec())
}

/// The line of each label.
pub(super) struct Lines(HashMap<usize, Line>);

impl Lines {
    fn padded(&self, label: usize) -> Option<&Line> {
        self.0.get(&label).filter(|line| !line.is_whole())
    }
}

impl Prover<'_> {
    pub(super) fn by_rule(&mut self, op: Ops) -> Option<Places> {
        let rank = self.rank(op.result())?;
        match (op.small.op.kind, op.small.op.kind.class()?) {
            (OpKind::DynamicRound, _) => None,
            (OpKind::Quantize | OpKind::Dequantize, _) => self.carry(op, "input", labels(rank, |_| false)),
            (_, Class::Elementwise) => self.elementwise(op),
            (OpKind::Linear, _) => self.carry(op, "x", labels(rank, |axis| axis + 1 == rank)),
            (OpKind::Matmul, _) => self.matmul(op),
            (OpKind::Attention, _) => self.attention(op),
            (OpKind::Rope, _) => self.rope(op),
            (OpKind::Conv, _) => self.convolution(op),
            (OpKind::ConvTranspose, _) | (_, Class::Pooling | Class::Resize) => {
                self.carry(op, "x", labels(rank, |axis| axis > 0 || rank < 3))
            }
            (OpKind::Pad, _) => {
                let margins = Pad::of(&op.small).ok()?.margins;
                self.carry(op, "x", labels(rank, |axis| margins[axis] != [0, 0]))
            }
            (OpKind::Transpose, _) => {
                let lines = self.solve_for(op, &[("x", labels(rank, |_| false))])?;
                let order = layout::permutation(&op.small).ok()?;
                self.result(op, &lines, &order.into_iter().map(Some).collect::<Labels>())
            }
            (OpKind::LayerNorm | OpKind::RmsNorm, _) => {
                let axes = reduction::axes(&op.small).ok()?;
                self.carry(op, "x", labels(rank, |axis| axes.contains(&axis)))
            }
            (OpKind::Topk | OpKind::Argsort, _) => {
                let sorted = op.small.axis_or("axis", -1, "x").ok()?;
                self.carry(op, "x", labels(rank, |axis| axis == sorted))
            }
            (OpKind::Softmax, _) => self.softmax(op),
            (OpKind::Cumsum, _) => self.cumulative_sum(op),
            (OpKind::Det, _) => None,
            (_, Class::Reduction) => self.reduction(op),
            _ => self.movement(op),
        }
    }

    /// The line of each label, if the operands agree on them.
    pub(super) fn solve(&self, operands: &[(Values, Labels)]) -> Option<Lines> {
        let is_broadcast = |value, axis| self.extents(value, axis).large == 1;
        let mut lines = HashMap::new();
        // A constant can only be compared, so the computed operands decide.
        let (computed, constant): (Vec<_>, Vec<_>) =
            operands.iter().partition(|(value, _)| self.places.contains_key(value));
        for (value, labels) in computed.into_iter().chain(constant) {
            if self.rank(*value)? != labels.len() {
                return None;
            }
            let mut places = Vec::new();
            for (axis, label) in labels.iter().enumerate() {
                let extents = self.extents(*value, axis);
                let own = || match self.places.get(value) {
                    Some(known) => known.0[axis].clone(),
                    None => self.guess_line(extents),
                };
                places.push(match label.filter(|_| !is_broadcast(*value, axis)) {
                    Some(label) => lines.entry(label).or_insert_with(own).clone(),
                    None => Some(own()).filter(Line::is_whole)?,
                });
            }
            if !self.lies_at(*value, &Places(places)) {
                return None;
            }
        }
        Some(Lines(lines))
    }

    /// As [`solve`](Self::solve), for an op whose other operands must be the same in both functions.
    pub(super) fn solve_for(&self, op: Ops, operands: &[(&str, Labels)]) -> Option<Lines> {
        let names: Vec<_> = operands.iter().map(|(name, _)| *name).collect();
        if !self.is_rest_same(op, &names) {
            return None;
        }
        let values = operands.iter().map(|(name, labels)| Some((op.operand(name)?, labels.clone())));
        self.solve(&values.collect::<Option<Vec<_>>>()?)
    }

    pub(super) fn result(&self, op: Ops, lines: &Lines, labels: &[Option<usize>]) -> Option<Places> {
        let line = |(axis, label): (usize, &Option<usize>)| match label.and_then(|label| lines.0.get(&label))
        {
            Some(line) => Some(line.clone()),
            None => Some(self.guess_line(self.extents(op.result(), axis))).filter(Line::is_whole),
        };
        (self.rank(op.result())? == labels.len()).then_some(())?;
        labels.iter().enumerate().map(line).collect::<Option<_>>().map(Places)
    }

    /// For an op whose result has the labels of its one operand.
    fn carry(&self, op: Ops, operand: &str, labels: Labels) -> Option<Places> {
        self.result(op, &self.solve_for(op, &[(operand, labels.clone())])?, &labels)
    }

    fn elementwise(&self, op: Ops) -> Option<Places> {
        let result = labels(self.rank(op.result())?, |_| false);
        let mut operands = Vec::new();
        for param in op.small.definition().ok()?.params.iter().filter(|param| param.role == Role::Tensor) {
            if let Some(operand) = op.operand(param.name) {
                operands.push((param.name, last(&result, self.rank(operand)?)?));
            }
        }
        self.result(op, &self.solve_for(op, &operands)?, &result)
    }

    fn convolution(&self, op: Ops) -> Option<Places> {
        let kernel = &op.small.ty("weight").ok()?.shape;
        let strides = op.small.integers_or("strides", vec![1; kernel.len() - 2]).ok()?;
        // With any margin the result would be longer than `x`, which is checked for every result.
        let is_pointwise = |axis: usize| axis >= 2 && kernel[axis] == 1 && strides[axis - 2] == 1;
        self.carry(op, "x", labels(kernel.len(), |axis| axis > 0 && !is_pointwise(axis)))
    }

    fn rope(&self, op: Ops) -> Option<Places> {
        let rows = labels(3, |axis| axis == 2);
        let operands = ["x", "cos", "sin"].map(|name| (name, rows.clone()));
        self.result(op, &self.solve_for(op, &operands)?, &rows)
    }

    fn matmul(&mut self, op: Ops) -> Option<Places> {
        let product = Matmul::of(&op.small).ok()?;
        let result = labels(product.batch.len() + 2, |_| false);
        let (batch, &[rows, columns]) = result.split_last_chunk()?;
        let labelled = |name, mut matrix: [Option<usize>; 2], is_transposed| {
            if is_transposed {
                matrix.reverse();
            }
            let rank = self.rank(op.operand(name)?).filter(|&rank| rank >= 2)?;
            Some((name, last(&[batch, &matrix].concat(), rank)?))
        };
        let operands = [
            labelled("x", [rows, Some(SUMMED)], product.transpose_x)?,
            labelled("y", [Some(SUMMED), columns], product.transpose_y)?,
        ];
        let lines = self.solve_for(op, &operands)?;
        if let Some(line) = lines.padded(SUMMED) {
            let mut vanishes = |(name, labels): &(&str, Labels)| {
                let axis = labels.iter().position(|&label| label == Some(SUMMED))?;
                self.probe.vanishes(op.large.op.arg(name)?, axis, line)
            };
            operands.iter().find_map(&mut vanishes)?;
        }
        self.result(op, &lines, &result)
    }

    fn attention(&mut self, op: Ops) -> Option<Places> {
        if op.small.has("positions") || op.small.has("visible") {
            return None;
        }
        let rank = self.rank(op.result())?;
        let result = labels(rank, |axis| axis + 1 == rank);
        let (batch, &[queries, _]) = result.split_last_chunk()?;
        let keys = [batch, &[Some(KEYS), None]].concat();
        let heads = if op.small.has("heads") { &[None][..] } else { &[] };
        let scores = [batch, heads, &[queries, Some(KEYS)]].concat();
        let mut operands = Vec::new();
        for (name, labels) in [("query", &result), ("key", &keys), ("value", &keys), ("mask", &scores)] {
            if let Some(operand) = op.operand(name) {
                operands.push((name, last(labels, self.rank(operand)?)?));
            }
        }
        let lines = self.solve_for(op, &operands)?;
        let places = self.result(op, &lines, &result)?;
        let query_line = &places.0[rank - 2];
        let is_causal = op.small.flag("causal").ok()?;
        // One query stands at the last key, and sees them all.
        if is_causal && (query_line.extent > 1 || op.small.has("window")) {
            let is_unpadded = query_line.is_whole() && lines.padded(KEYS).is_none();
            let is_hidden = lines.padded(KEYS) == Some(query_line) && query_line.is_padded_at_end();
            return (is_unpadded || is_hidden).then_some(places);
        }
        if lines.padded(KEYS).is_some() {
            let mask = op.operand("mask")?;
            self.probe.hides(mask.large, self.rank(mask)?.checked_sub(1)?, {
                let line = |label: &Option<usize>| label.and_then(|label| lines.0.get(&label)).cloned();
                last(&scores, self.rank(mask)?)?.iter().map(line).collect()
            })?;
        }
        Some(places)
    }

    fn softmax(&mut self, op: Ops) -> Option<Places> {
        let axis = reduction::softmax_axis(&op.small).ok()?;
        let places = self.carry(op, "x", labels(self.rank(op.result())?, |_| false))?;
        if !places.0[axis].is_whole() {
            self.probe.hides(op.operand("x")?.large, axis, places.0.iter().cloned().map(Some).collect())?;
        }
        Some(places)
    }

    fn cumulative_sum(&mut self, op: Ops) -> Option<Places> {
        let axis = op.small.axis_or("axis", 0, "x").ok()?;
        let places = self.carry(op, "x", labels(self.rank(op.result())?, |_| false))?;
        let line = &places.0[axis];
        let ends_before_padding = line.is_padded_at_end() && !op.small.flag("reverse").ok()?;
        if !line.is_whole() && !ends_before_padding {
            self.probe.vanishes(op.operand("x")?.large, axis, line)?;
        }
        Some(places)
    }

    fn reduction(&mut self, op: Ops) -> Option<Places> {
        let x = op.operand("x")?;
        let rank = self.rank(x)?;
        let axes = match op.small.op.kind {
            OpKind::ReduceArgmax | OpKind::ReduceArgmin => vec![op.small.axis_or("axis", -1, "x").ok()?],
            _ => reduction::axes(&op.small).ok()?,
        };
        let is_sum = op.small.op.kind == OpKind::ReduceSum;
        let lines = self.solve_for(op, &[("x", labels(rank, |axis| !is_sum && axes.contains(&axis)))])?;
        for &axis in &axes {
            if let Some(line) = lines.padded(axis) {
                self.probe.vanishes(x.large, axis, line)?;
            }
        }
        let mut result = labels(rank, |axis| axes.contains(&axis));
        if self.rank(op.result())? < rank {
            result.retain(Option::is_some);
        }
        self.result(op, &lines, &result)
    }
}

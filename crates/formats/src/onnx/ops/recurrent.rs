//! RNN, GRU and LSTM, unrolled.

use anekit_mil::{DType, OpKind, Result, args, bail, ensure};

use super::elementwise::{hard_sigmoid, thresholded, with_alpha};
use super::indexing::reverse_prefixes;
use super::matrix::times;
use super::quantized::Grid;
use super::weight::{Use, Weight};
use super::{Definition, Node, Value, several};
use crate::onnx::value::stack;

macro_rules! attributes {
    ($more:literal) => {
        concat!("activation_alpha activation_beta activations clip direction hidden_size layout", $more)
    };
}

pub const OPS: &[Definition] = &[
    several("RNN", 6, attributes!(""), |node| unroll(node, Kind::Plain)),
    several("GRU", 6, attributes!(" linear_before_reset"), |node| unroll(node, Kind::Gru)),
    several("LSTM", 8, attributes!(" input_forget"), |node| unroll(node, Kind::Lstm)),
    several(
        "com.microsoft.DynamicQuantizeLSTM",
        12,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
        |node| unroll(node, Kind::Lstm),
    ),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Gru,
    Lstm,
}

struct Activation {
    name: String,
    alpha: f64,
    beta: f64,
}

impl Activation {
    /// Those of all directions. Each takes from the lists of alphas and betas only what it needs.
    fn all(node: Node, defaults: &[&str], directions: usize) -> Result<Vec<Self>> {
        let names = node
            .texts("activations")?
            .unwrap_or_else(|| defaults.repeat(directions).into_iter().map(Into::into).collect());
        ensure!(
            names.len() >= defaults.len() * directions,
            "it needs {} activations, not {}",
            defaults.len() * directions,
            names.len()
        );
        let [alphas, betas] = ["activation_alpha", "activation_beta"].map(|name| node.floats(name));
        let mut alphas = alphas?.unwrap_or_default().iter();
        let mut betas = betas?.unwrap_or_default().iter();
        let activation = |name: String| {
            let name = name.to_lowercase();
            let (alpha, beta) = match name.as_str() {
                "leakyrelu" => (Some(0.01), None),
                "elu" | "thresholdedrelu" => (Some(1.0), None),
                "affine" => (Some(1.0), Some(0.0)),
                "scaledtanh" => (Some(1.0), Some(1.0)),
                "hardsigmoid" => (Some(0.2), Some(0.5)),
                _ => (None, None),
            };
            let take = |default: Option<f32>, given: &mut std::slice::Iter<f32>| match default {
                Some(default) => f64::from(given.next().copied().unwrap_or(default)),
                None => 0.0,
            };
            Self { name, alpha: take(alpha, &mut alphas), beta: take(beta, &mut betas) }
        };
        Ok(names.into_iter().map(activation).collect())
    }

    fn apply<'a>(&self, x: Value<'a>) -> Result<Value<'a>> {
        match self.name.as_str() {
            "sigmoid" => x.unary(OpKind::Sigmoid),
            "tanh" => x.unary(OpKind::Tanh),
            "relu" => x.unary(OpKind::Relu),
            "softsign" => x.unary(OpKind::Softsign),
            "softplus" => x.unary(OpKind::Softplus),
            "leakyrelu" => with_alpha(x, OpKind::LeakyRelu, self.alpha),
            "elu" => with_alpha(x, OpKind::Elu, self.alpha),
            "thresholdedrelu" => thresholded(x, self.alpha),
            "affine" => x.mul(self.alpha)?.add(self.beta),
            "scaledtanh" => x.mul(self.beta)?.tanh()?.mul(self.alpha),
            "hardsigmoid" => hard_sigmoid(x, self.alpha, self.beta),
            other => bail!("the activation {other:?} is not supported"),
        }
    }
}

/// One direction's recurrence.
struct Cell<'a, 'b> {
    node: Node<'a>,
    kind: Kind,
    /// For a GRU, the rows of the two gates and then those of the candidate.
    recurrence: Vec<(Matrix<'a>, Option<Value<'a>>)>,
    peepholes: Option<[Value<'a>; 3]>,
    activations: &'b [Activation],
}

#[derive(Clone, Copy)]
enum Matrix<'a> {
    Floats(Value<'a>),
    /// What it multiplies is rounded first.
    Quantized(Weight<'a>),
}

/// Whether the node has scales, and so weights of integers with their outputs last.
fn is_quantized(node: Node) -> bool {
    node.item(8).is_ok()
}

/// One direction's quantised weight, from input 1 or 2.
fn quantized(node: Node, input: usize, direction: usize) -> Result<Matrix> {
    let own = |input: usize| {
        let whole = node.input(input)?;
        // A part of the first axis lies where the whole does, so it is known again for other shapes.
        let Some(stored) = whole.constant() else { bail!("its weights and scales must be constants") };
        let shape = whole.shape_from_rank(1)?;
        ensure!(direction < shape[0], "its input {input} is {shape:?}, which lacks a direction");
        let part = || stored.narrow(0, direction, 1).reshape(&shape[1..]);
        Ok(node.emitter.tensor(node.scope.store().derived(&format!("part {direction}"), &[&stored], part)))
    };
    node.input(input)?.dims::<3>()?;
    let floats = Grid::along(node, own(2 * input + 6)?, own(2 * input + 7)?, 1).dequantize(own(input)?)?;
    let usage = Use { kind: OpKind::Linear, is_transposed: true, takes_offsets: true };
    Weight::new(node, floats, usage).map(Matrix::Quantized)
}

fn rounded_product<'a>(x: Value<'a>, weight: Weight<'a>, bias: Option<Value<'a>>) -> Result<Value<'a>> {
    // The first state is usually zeros, and a product with a compressed weight is never folded.
    if x.constant().is_some_and(|x| x.bytes().iter().all(|&byte| byte == 0)) {
        return x.filled(&[weight.outputs()], 0.0)?.add_optional(bias);
    }
    times(x.rounded()?, weight, bias)
}

fn affine<'a>(x: Value<'a>, (matrix, bias): (Matrix<'a>, Option<Value<'a>>)) -> Result<Value<'a>> {
    let weight = match matrix {
        Matrix::Floats(weight) => weight,
        Matrix::Quantized(weight) => return rounded_product(x, weight, bias),
    };
    if weight.constant().is_some() && bias.is_none_or(|bias| bias.constant().is_some()) {
        x.apply(OpKind::Linear, args![weight = weight, bias = bias])
    } else {
        x.matmul_transposed(weight)?.add_optional(bias)
    }
}

impl<'a> Cell<'a, '_> {
    fn activate(&self, which: usize, x: Value<'a>) -> Result<Value<'a>> {
        let limit = self.node.float("clip", f64::INFINITY)?;
        self.activations[which].apply(if limit.is_finite() { x.clamp(-limit, limit)? } else { x })
    }

    /// The next hidden state, and an LSTM's next cell state, from the input's share of the gates.
    fn step(&self, input: Value<'a>, state: &[Value<'a>]) -> Result<Vec<Value<'a>>> {
        let hidden = state[0];
        let size = state[0].ty().width();
        let recurrent = affine(hidden, self.recurrence[0])?;
        match self.kind {
            Kind::Plain => Ok(vec![self.activate(0, input.add(recurrent)?)?]),
            Kind::Gru => {
                let [update, reset] =
                    self.activate(0, input.narrow(1, 0, 2 * size)?.add(recurrent)?)?.chunks(1)?;
                let remembered = if self.node.flag("linear_before_reset", false)? {
                    affine(hidden, self.recurrence[1])?.mul(reset)?
                } else {
                    affine(hidden.mul(reset)?, self.recurrence[1])?
                };
                let candidate = self.activate(1, input.narrow(1, 2 * size, size)?.add(remembered)?)?;
                Ok(vec![candidate.add(update.mul(hidden.sub(candidate)?)?)?])
            }
            Kind::Lstm => {
                let gates = input.add(recurrent)?.chunks::<4>(1)?;
                let gate = |index: usize, cell: Value<'a>| {
                    let peek = self.peepholes.map(|peepholes| cell.mul(peepholes[index])).transpose()?;
                    self.activate(0, gates[index].add_optional(peek)?)
                };
                let admit = gate(0, state[1])?;
                let keep = if self.node.flag("input_forget", false)? {
                    admit.taken_from(1.0)?
                } else {
                    gate(2, state[1])?
                };
                let cell = keep.mul(state[1])?.add(admit.mul(self.activate(1, gates[3])?)?)?;
                Ok(vec![gate(1, cell)?.mul(self.activations[2].apply(cell)?)?, cell])
            }
        }
    }

    /// The hidden state of every step, `[steps, batch, size]`, and the last state. Steps past an item's length
    /// give zeros and leave its state alone.
    fn run(
        &self,
        inputs: Value<'a>,
        mut state: Vec<Value<'a>>,
        lengths: Option<Value<'a>>,
    ) -> Result<(Value<'a>, Vec<Value<'a>>)> {
        let mut outputs = Vec::new();
        for step in 0..inputs.shape()[0] {
            let next = self.step(inputs.pick(0, step)?, &state)?;
            match lengths.map(|lengths| lengths.along(0, 2)?.above(step as f64)).transpose()? {
                Some(is_live) => {
                    outputs.push(next[0].only_where(is_live, 0.0)?);
                    state = next
                        .iter()
                        .zip(state)
                        .map(|(next, old)| next.only_where(is_live, old))
                        .collect::<Result<_>>()?;
                }
                None => {
                    outputs.push(next[0]);
                    state = next;
                }
            }
        }
        Ok((stack(&outputs, 0)?, state))
    }
}

fn unroll(node: Node, kind: Kind) -> Result<Vec<Value>> {
    let (gates, states, defaults): (_, _, &[_]) = match kind {
        Kind::Plain => (1, 1, &["Tanh"]),
        Kind::Gru => (3, 1, &["Sigmoid", "Tanh"]),
        Kind::Lstm => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
    };
    let direction = node.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let directions = 1 + usize::from(direction == "bidirectional");
    let batch_axis = usize::from(!node.flag("layout", false)?);
    let activations = Activation::all(node, defaults, directions)?;
    let [x, weights, recurrences] = node.inputs()?;
    let x = x.move_axis(batch_axis, 1)?;
    let [steps, batch, _] = x.dims()?;
    let [_, rows, columns] = recurrences.dims()?;
    let size = node.count("hidden_size", Some(if is_quantized(node) { rows } else { columns }))?;
    anekit_mil::ops::check_steps(steps)?;
    let expected =
        if is_quantized(node) { [directions, size, gates * size] } else { [directions, gates * size, size] };
    ensure!(
        recurrences.shape() == expected,
        "the recurrence weights must be {expected:?}, not {:?}",
        recurrences.shape()
    );
    let is_whole = |lengths: &Value| {
        lengths
            .constant()
            .is_some_and(|lengths| lengths.to_f64().iter().all(|&length| length == steps as f64))
    };
    let lengths = node
        .optional(4)?
        .filter(|lengths| !is_whole(lengths))
        .map(|lengths| lengths.cast(DType::Int64))
        .transpose()?;
    let mut results = vec![Vec::new(); 1 + states];
    for index in 0..directions {
        let own = |input| node.optional(input)?.map(|value| value.pick(0, index)).transpose();
        let biases = own(3)?.map(|biases| biases.chunks::<2>(0)).transpose()?;
        let rows = |start, length| {
            let bias = biases.map(|biases| biases[1].narrow(0, start, length)).transpose()?;
            if is_quantized(node) {
                return Ok((quantized(node, 2, index)?, bias));
            }
            Ok((Matrix::Floats(recurrences.pick(0, index)?.narrow(0, start, length)?), bias))
        };
        let parts: &[_] =
            if kind == Kind::Gru { &[(0, 2 * size), (2 * size, size)] } else { &[(0, gates * size)] };
        let cell = Cell {
            node,
            kind,
            recurrence: parts.iter().map(|&(start, length)| rows(start, length)).collect::<Result<_>>()?,
            peepholes: own(7)?.map(|peepholes| peepholes.chunks(0)).transpose()?,
            activations: &activations[index * defaults.len()..],
        };
        let initial = |input| match node.optional(input)? {
            Some(state) => state.pick(1 - batch_axis, index)?.reshape(&[batch, size]),
            None => x.filled(&[batch, size], 0.0),
        };
        let oriented = |sequence: Value<'_>| match (node.emitter.value(sequence.id), lengths) {
            (sequence, _) if index == 0 && direction != "reverse" => Ok(sequence),
            (sequence, Some(lengths)) => reverse_prefixes(sequence, lengths, 1, 0),
            (sequence, None) => sequence.reverse(0),
        };
        let matrix = if is_quantized(node) {
            quantized(node, 1, index)?
        } else {
            Matrix::Floats(weights.pick(0, index)?)
        };
        let inputs = affine(oriented(x)?, (matrix, biases.map(|biases| biases[0])))?;
        let (outputs, last) =
            cell.run(inputs, (5..5 + states).map(initial).collect::<Result<_>>()?, lengths)?;
        for (parts, part) in results.iter_mut().zip([oriented(outputs)?].into_iter().chain(last)) {
            parts.push(part);
        }
    }
    let outputs = stack(&results[0], 1)?;
    let outputs = if batch_axis == 0 { outputs.move_axis(2, 0) } else { Ok(outputs) };
    [outputs].into_iter().chain(results[1..].iter().map(|parts| stack(parts, 1 - batch_axis))).collect()
}

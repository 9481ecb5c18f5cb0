//! LSTM, GRU and plain recurrent layers, decomposed by unrolling.
//!
//! `x` is `[steps, batch, inputs]`. The input's share in every gate is one product over all steps.

use super::activation::hard_sigmoid;
use super::decomposition::Decomposer;
use super::{Call, OpDef, Param, option, tensor};
use crate::{OpKind, Result, TensorType, ValueId, args, bail, ensure};

/// The longest sequence that is unrolled.
pub const MAX_STEPS: usize = 16_384;

macro_rules! layer {
    ($($param:expr),*) => {{
        const PARAMS: &[Param] = &[
            tensor("x"), tensor("initial_h"), tensor("weight_ih"), tensor("weight_hh"), tensor("bias").optional(),
            option("direction"), option("output_sequence"), option("activation"), $($param),*
        ];
        OpDef::composite(PARAMS, unroll).with_types(layer_type).with_macs(|call| {
            let layer = Layer::of(call)?;
            let rows = call.ty("x")?.rows();
            Ok(layer.passes.len() * rows * (call.ty("weight_ih")?.count() + call.ty("weight_hh")?.count()))
        })
    }};
}

pub(super) const RNN: OpDef = layer!();

pub(super) const GRU: OpDef =
    layer!(option("recurrent_activation"), option("reset_after"), tensor("input_bias").optional());

pub(super) const LSTM: OpDef = layer!(
    tensor("initial_c"),
    tensor("peephole").optional(),
    tensor("weight_ih_back").optional(),
    tensor("weight_hh_back").optional(),
    tensor("bias_back").optional(),
    tensor("peephole_back").optional(),
    option("recurrent_activation"),
    option("cell_activation"),
    option("clip")
);

/// Refuses a sequence that is too long to unroll.
pub fn check_steps(steps: usize) -> Result<()> {
    ensure!(
        steps <= MAX_STEPS,
        "the sequence has {steps} steps; the limit is {MAX_STEPS}, so run it in parts"
    );
    Ok(())
}

struct Layer {
    steps: usize,
    batch: usize,
    hidden: usize,
    /// For each direction, how its weights' names end, and whether it runs backward.
    passes: &'static [(&'static str, bool)],
}

impl Layer {
    fn of(call: &Call) -> Result<Self> {
        let x = call.float("x")?;
        let kind = call.op.kind;
        let [steps @ (1..), batch, inputs] = x.shape[..] else {
            bail!("`x` must be [steps, batch, inputs] with at least one step, not {:?}", x.shape)
        };
        check_steps(steps)?;
        let passes: &[_] = match call.text_or("direction", "forward")? {
            "forward" => &[("", false)],
            "reverse" => &[("", true)],
            "bidirectional" if kind == OpKind::Lstm => &[("", false), ("_back", true)],
            other => {
                bail!("`direction` must be forward, reverse or, for an lstm, bidirectional, not {other:?}")
            }
        };
        let hidden = call.ty("weight_hh")?.width();
        let rows = hidden
            * if kind == OpKind::Lstm {
                4
            } else if kind == OpKind::Gru {
                3
            } else {
                1
            };
        for (suffix, _) in passes {
            for (stem, shape) in [("weight_ih", [rows, inputs]), ("weight_hh", [rows, hidden])] {
                let name = format!("{stem}{suffix}");
                call.id(&name).and(call.check_optional(&name, &shape))?;
            }
            call.check_optional(&format!("bias{suffix}"), &[rows])?;
            call.check_optional(&format!("peephole{suffix}"), &[3 * hidden])?;
        }
        call.check_optional("input_bias", &[rows])?;
        call.check_optional("initial_h", &[batch, passes.len() * hidden])?;
        call.check_optional("initial_c", &[batch, passes.len() * hidden])?;
        Ok(Self { steps, batch, hidden, passes })
    }
}

fn layer_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let Layer { steps, batch, hidden, passes } = Layer::of(call)?;
    let kept = if call.flag("output_sequence")? { steps } else { 1 };
    let width = passes.len() * hidden;
    let mut types = vec![x.with_shape([kept, batch, width]), x.with_shape([batch, width])];
    types.extend(call.has("initial_c").then(|| x.with_shape([batch, width])));
    Ok(types)
}

fn unroll(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let layer @ Layer { batch, hidden, passes, .. } = Layer::of(&s.call)?;
    let mut by_pass = Vec::new();
    for (index, &(_, backward)) in passes.iter().enumerate() {
        let (states, cell) = one_direction(s, &layer, index)?;
        let last = states[states.len() - 1];
        let mut kept = if s.call.flag("output_sequence")? { states } else { vec![last] };
        if backward {
            kept.reverse();
        }
        let count = kept.len();
        let joined = s.concat(kept, 0)?;
        by_pass.push(
            [s.reshape(joined, &[count, batch, hidden])?, last].into_iter().chain(cell).collect::<Vec<_>>(),
        );
    }
    let join = |result: usize| {
        s.concat(by_pass.iter().map(|results| results[result]).collect(), if result == 0 { 2 } else { 1 })
    };
    (0..by_pass[0].len()).map(join).collect()
}

/// What a step needs besides its input and the state.
struct Cell {
    hidden: usize,
    weight: ValueId,
    /// Added to the hidden state's product, where that differs from adding it to the input's.
    bias: Option<ValueId>,
    peephole: Option<ValueId>,
}

/// The hidden state after each step, in the order of running, and an LSTM's last cell state.
fn one_direction(s: &mut Decomposer, layer: &Layer, index: usize) -> Result<(Vec<ValueId>, Option<ValueId>)> {
    let &Layer { steps, batch, hidden, .. } = layer;
    let (suffix, backward) = layer.passes[index];
    let x = s.get("x")?;
    let ty = s.call.ty("x")?;
    let operand =
        |s: &mut Decomposer, name: &str| s.optional(name)?.map(|value| s.cast(value, ty.dtype)).transpose();
    let initial = |s: &mut Decomposer, name| {
        operand(s, name)?.map(|state| s.narrow(state, 1, index * hidden, hidden)).transpose()
    };
    let mut h = initial(s, "initial_h")?.unwrap_or(x);
    let mut c = initial(s, "initial_c")?;
    let mut cell = Cell {
        hidden,
        weight: s.get(&format!("weight_hh{suffix}"))?,
        bias: operand(s, &format!("bias{suffix}"))?,
        peephole: operand(s, &format!("peephole{suffix}"))?,
    };
    let input_bias = match operand(s, "input_bias")? {
        None if !s.call.flag("reset_after")? => cell.bias.take(),
        own => own,
    };
    let rows = s.reshape(x, &[steps * batch, ty.width()])?;
    let weight = s.get(&format!("weight_ih{suffix}"))?;
    let inputs = s.op(OpKind::Linear, args![x = rows, weight = weight, bias = input_bias])?;
    let mut states = Vec::new();
    for step in 0..steps {
        let input = s.narrow(inputs, 0, if backward { steps - 1 - step } else { step } * batch, batch)?;
        h = match &mut c {
            Some(c) => cell.lstm(s, input, h, c)?,
            None if s.call.op.kind == OpKind::Gru => cell.gru(s, input, h)?,
            None => {
                let sum = cell.sums(s, input, h)?;
                activate(s, sum, "activation")?
            }
        };
        states.push(h);
    }
    Ok((states, c))
}

fn activate(s: &mut Decomposer, x: ValueId, name: &str) -> Result<ValueId> {
    match s
        .call
        .text_or(name, if name == "recurrent_activation" { "sigmoid" } else { "tanh" })?
        .to_lowercase()
        .as_str()
    {
        "sigmoid" => s.unary(OpKind::Sigmoid, x),
        "relu" => s.unary(OpKind::Relu, x),
        "tanh" | "scaled_tanh" => s.unary(OpKind::Tanh, x),
        "hard_sigmoid" => hard_sigmoid(s, x, 0.2, 0.5),
        "linear" => Ok(x),
        other => {
            bail!("`{name}` must be sigmoid, tanh, relu, scaled_tanh, hard_sigmoid or linear, not {other:?}")
        }
    }
}

impl Cell {
    fn sums(&self, s: &mut Decomposer, input: ValueId, h: ValueId) -> Result<ValueId> {
        let product = s.op(OpKind::Linear, args![x = h, weight = self.weight, bias = self.bias])?;
        s.binary(OpKind::Add, product, input)
    }

    /// One gate's part of an axis that holds all the gates.
    fn part(&self, s: &mut Decomposer, all: ValueId, axis: usize, gate: usize) -> Result<ValueId> {
        s.narrow(all, axis, gate * self.hidden, self.hidden)
    }

    /// The gates are input, forget, output and cell.
    fn lstm(&self, s: &mut Decomposer, input: ValueId, h: ValueId, c: &mut ValueId) -> Result<ValueId> {
        let sums = self.sums(s, input, h)?;
        let gate = |s: &mut Decomposer, index: usize, c: ValueId| {
            let mut sum = self.part(s, sums, 1, index)?;
            if let Some(peephole) = self.peephole {
                let weights = self.part(s, peephole, 0, index)?;
                let glimpse = s.binary(OpKind::Mul, c, weights)?;
                sum = s.binary(OpKind::Add, sum, glimpse)?;
            }
            activate(s, sum, "recurrent_activation")
        };
        let admit = gate(s, 0, *c)?;
        let keep = gate(s, 1, *c)?;
        let candidate = self.part(s, sums, 1, 3)?;
        let candidate = activate(s, candidate, "cell_activation")?;
        let kept = s.binary(OpKind::Mul, keep, *c)?;
        let admitted = s.binary(OpKind::Mul, admit, candidate)?;
        *c = s.binary(OpKind::Add, kept, admitted)?;
        if s.call.has("clip") {
            let limit = s.call.number_or("clip", 0.0)?;
            *c = s.clip(*c, -limit, limit)?;
        }
        let show = gate(s, 2, *c)?;
        let content = activate(s, *c, "activation")?;
        s.binary(OpKind::Mul, show, content)
    }

    /// The gates are reset, candidate and update.
    fn gru(&self, s: &mut Decomposer, input: ValueId, h: ValueId) -> Result<ValueId> {
        let product = |s: &mut Decomposer, gate: usize, h: ValueId| {
            let weight = self.part(s, self.weight, 0, gate)?;
            let bias = self.bias.map(|bias| self.part(s, bias, 0, gate)).transpose()?;
            s.op(OpKind::Linear, args![x = h, weight = weight, bias = bias])
        };
        let finish = |s: &mut Decomposer, gate: usize, product: ValueId, activation: &str| {
            let input = self.part(s, input, 1, gate)?;
            let sum = s.binary(OpKind::Add, product, input)?;
            activate(s, sum, activation)
        };
        let reset = product(s, 0, h)?;
        let update = product(s, 2, h)?;
        let reset = finish(s, 0, reset, "recurrent_activation")?;
        let update = finish(s, 2, update, "recurrent_activation")?;
        let remembered = if s.call.flag("reset_after")? {
            let whole = product(s, 1, h)?;
            s.binary(OpKind::Mul, reset, whole)?
        } else {
            let kept = s.binary(OpKind::Mul, reset, h)?;
            product(s, 1, kept)?
        };
        let candidate = finish(s, 1, remembered, "activation")?;
        let change = s.binary(OpKind::Sub, h, candidate)?;
        let change = s.binary(OpKind::Mul, update, change)?;
        s.binary(OpKind::Add, candidate, change)
    }
}

//! Branches, loops and states.

use std::collections::HashMap;

use super::{Call, OpDef, Role, param, tensor};
use crate::{Block, Context, DType, Function, OpKind, Result, Tensor, TensorType, ValueId, bail, ensure};

/// How often the loops within one op may go round, together. A loop that never ends is stopped here.
pub const MAX_ITERATIONS: usize = 100_000;

pub(super) const COND: OpDef = OpDef::new(&[tensor("pred")], cond_type, evaluate);
pub(super) const WHILE_LOOP: OpDef = OpDef::new(&[param("loop_vars", Role::Variadic)], loop_type, evaluate);

pub(super) const READ_STATE: OpDef = OpDef::new(
    &[tensor("input")],
    |call| {
        ensure!(call.function[call.id("input")?].ty.is_state(), "`input` must be a state");
        Ok(vec![call.ty("input")?.clone()])
    },
    |call| Ok(vec![call.tensor("input")?.clone()]),
);

pub(super) const WRITE_STATE: OpDef = OpDef::new(
    &[param("input", Role::WrittenState), tensor("data")],
    |call| {
        let state = call.ty("input")?;
        let data = call.ty("data")?;
        ensure!(state == data, "the state is {state}, but `data` is {data}");
        Ok(Vec::new())
    },
    |call| Ok(vec![call.tensor("data")?.cast(call.ty("input")?.dtype)]),
);

/// A `cond`'s two branches, or a `while_loop`'s condition and body.
pub fn blocks(op: &crate::Op) -> Result<[&Block; 2]> {
    match &op.blocks[..] {
        [first, second] => Ok([first, second]),
        blocks => bail!("needs two blocks, not {}", blocks.len()),
    }
}

pub fn check_predicate(types: &[TensorType]) -> Result<()> {
    match types {
        [ty] if ty.dtype == DType::Bool && ty.count() == 1 => Ok(()),
        _ => bail!("the condition must be one bool, not {}", listed(types)),
    }
}

fn listed(types: &[TensorType]) -> String {
    format!("({})", types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
}

fn types(call: &Call, values: &[ValueId]) -> Result<Vec<TensorType>> {
    let fixed = |&value: &ValueId| match call.function[value].ty.tensor() {
        Some(ty) => Ok(ty.clone()),
        None => bail!("`{}` needs a fixed shape", call.function[value].name),
    };
    values.iter().map(fixed).collect()
}

fn cond_type(call: &Call) -> Result<Vec<TensorType>> {
    check_predicate(&[call.ty("pred")?.clone()])?;
    let [first, second] = blocks(call.op)?;
    ensure!(first.inputs.is_empty() && second.inputs.is_empty(), "a branch takes no inputs");
    let first = types(call, &first.outputs)?;
    let second = types(call, &second.outputs)?;
    ensure!(
        first == second,
        "the branches give {} and {}; they must agree, unless constants decide the condition",
        listed(&first),
        listed(&second)
    );
    Ok(first)
}

fn loop_type(call: &Call) -> Result<Vec<TensorType>> {
    let [condition, body] = blocks(call.op)?;
    let start = types(call, call.op.list("loop_vars"))?;
    check_predicate(&types(call, &condition.outputs)?)?;
    for variables in [&condition.inputs, &body.inputs, &body.outputs] {
        let later = types(call, variables)?;
        ensure!(
            later == start,
            "the loop's variables go from {} to {}; they may only change shape if constants decide when it ends",
            listed(&start),
            listed(&later)
        );
    }
    Ok(start)
}

fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let known = |operand| Some((operand, call.value(operand).ok()?.clone()));
    let values = call.op.operands().filter_map(known).collect();
    Scope { function: call.function, values, iterations: 0 }.op(call.op)
}

/// Evaluates a function without states, and without rounding its outputs.
pub(super) fn run_body(function: &Function, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
    Scope { function, values: HashMap::new(), iterations: 0 }.block(&function.body, arguments)
}

/// The values within one op, kept apart so that its cost does not depend on the function around it.
struct Scope<'a> {
    function: &'a Function,
    values: HashMap<ValueId, Tensor>,
    iterations: usize,
}

impl Scope<'_> {
    fn read(&self, ids: &[ValueId]) -> Result<Vec<Tensor>> {
        let read = |&id: &ValueId| match self.values.get(&id).or(self.function.constant(id)) {
            Some(tensor) => Ok(tensor.clone()),
            None => bail!("`{}` must be a tensor", self.function[id].name),
        };
        ids.iter().map(read).collect()
    }

    fn block(&mut self, block: &Block, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.values.extend(block.inputs.iter().copied().zip(arguments));
        for op in block.ops.iter().filter(|op| op.kind != OpKind::Const) {
            let results = self.op(op).in_op(self.function, op)?;
            self.values.extend(op.results.iter().copied().zip(results));
        }
        self.read(&block.outputs)
    }

    fn op(&mut self, op: &crate::Op) -> Result<Vec<Tensor>> {
        let holds = |condition: Vec<Tensor>| condition[0].integer(0) != 0;
        match op.kind {
            OpKind::Cond => {
                let [first, second] = blocks(op)?;
                self.block(if holds(self.read(op.list("pred"))?) { first } else { second }, Vec::new())
            }
            OpKind::WhileLoop => {
                let [condition, body] = blocks(op)?;
                let mut variables = self.read(op.list("loop_vars"))?;
                while holds(self.block(condition, variables.clone())?) {
                    self.iterations += 1;
                    ensure!(
                        self.iterations <= MAX_ITERATIONS,
                        "the loop has not ended after {MAX_ITERATIONS} iterations, which is the limit"
                    );
                    variables = self.block(body, variables)?;
                }
                Ok(variables)
            }
            _ => {
                let call = Call::with_locals(self.function, op, &self.values);
                ensure!(call.written_states().is_empty(), "a state cannot be written in a branch or a loop");
                call.evaluate()
            }
        }
    }
}

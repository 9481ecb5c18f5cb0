//! Plain evaluation, op by op: the twin that every fast path is tested against.
//!
//! Whatever their declared type, floats pass between ops as fp32. Only `cast` and the outputs round.

use std::collections::HashMap;

use crate::ops::Call;
use crate::{Context, Function, Result, Tensor, ValueId, ensure, invalid};

/// The contents of states, by name. One that is missing starts as zeros.
pub type States = HashMap<String, Tensor>;

/// Evaluates a function of fixed shapes on its [arguments](Function::arguments), in order.
pub fn evaluate(function: &Function, arguments: &[Tensor], states: &mut States) -> Result<Vec<Tensor>> {
    check_arguments(function, arguments)?;
    let mut values = vec![None; function.values.len()];
    for (input, tensor) in function.arguments().zip(arguments) {
        values[input.0] = Some(tensor.clone());
    }
    for state in function.states() {
        let content = states.get(&function[state].name).cloned();
        values[state.0] = Some(content.unwrap_or_else(|| Tensor::zeros(function.ty(state).clone())));
    }
    for op in function.computations() {
        let call = Call::with_values(function, op, &values);
        let results = call.evaluate().in_op(function, op)?;
        for (target, tensor) in op.results.iter().copied().chain(call.written_states()).zip(results) {
            values[target.0] = Some(tensor);
        }
    }
    states.extend(
        function.states().filter_map(|state| Some((function[state].name.clone(), values[state.0].clone()?))),
    );
    outputs(function, &values)
}

/// Picks a function's outputs from its computed values, in their declared types.
pub fn outputs(function: &Function, values: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
    let output = |&id: &ValueId| match values[id.0].as_ref().or(function.constant(id)) {
        Some(tensor) => Ok(tensor.cast(function.ty(id).dtype)),
        None => Err(invalid!("the output `{}` is not a tensor", function[id].name)),
    };
    function.body.outputs.iter().map(output).collect()
}

/// Checks that there is a tensor of the declared shape for each argument.
pub fn check_arguments(function: &Function, arguments: &[Tensor]) -> Result<()> {
    let expected = function.arguments().count();
    ensure!(
        arguments.len() == expected,
        "`{}` takes {expected} inputs, not {}",
        function.name,
        arguments.len()
    );
    for (input, tensor) in function.arguments().zip(arguments) {
        let name = &function[input].name;
        let declared = function.ty(input);
        ensure!(tensor.shape() == declared.shape, "input `{name}` must be {declared}, not {}", tensor.ty());
    }
    Ok(())
}

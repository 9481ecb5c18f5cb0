//! Differentiating an op by way of its spelling, for one that stays whole everywhere else.

use std::collections::HashMap;

use anekit_mil::ops::{Call, Decomposed};
use anekit_mil::{Arg, Builder, Literal, Result, ValueId};

/// Appends the spelling of `call`, an op of one result. `operands` are its own, as values of `builder`.
pub fn inline(builder: &mut Builder, call: &Call, operands: Vec<(&str, Arg)>) -> Result<ValueId> {
    let mut outer = HashMap::new();
    for (name, arg) in operands {
        if let Arg::Values(values) = arg {
            outer.extend(call.op.list(name).iter().copied().zip(values));
        }
    }
    let Decomposed { function, arguments } = call.decomposed()?;
    let inputs = function.body.inputs.iter().copied();
    let mut copies: HashMap<_, _> = inputs.zip(arguments.iter().map(|argument| outer[argument])).collect();
    for op in function.computations() {
        let mut operands = Vec::new();
        for (name, values) in &op.args {
            let copy = |value: &ValueId| match &function[*value].constant {
                Some(literal) => shared_constant(builder, literal),
                None => copies[value],
            };
            operands.push((name.as_str(), Arg::Values(values.iter().map(copy).collect())));
        }
        let results = builder.op_with_results(op.kind, operands)?;
        copies.extend(op.results.iter().copied().zip(results));
    }
    Ok(copies[&function.body.outputs[0]])
}

/// Each layer's spelling makes its own causal mask, which is large. Equal ones become one.
fn shared_constant(builder: &mut Builder, literal: &Literal) -> ValueId {
    let known = builder.function().values.iter().position(|value| value.constant.as_ref() == Some(literal));
    known.map_or_else(|| builder.constant(literal.clone()), ValueId)
}

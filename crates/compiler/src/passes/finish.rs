//! The last pass over a program for the engine.

use std::collections::HashSet;

use anekit_mil::ops::has_operands_as_attributes;
use anekit_mil::{Function, Literal, Op};

/// A function as all the programs known to run are written: nothing in it goes unread, and each op repeats its
/// result's name as an attribute.
pub fn finished(function: &Function) -> Function {
    let mut function = function.clone();
    let mut ops = std::mem::take(&mut function.body.ops);
    for op in &mut ops {
        // Such an op spells its operands out, which would leave their named constants unread.
        if has_operands_as_attributes(op.kind, op.args.iter().map(|(name, _)| name.as_str())) {
            for operand in op.args.iter_mut().flat_map(|(_, operands)| operands) {
                let named = function[*operand].clone();
                *operand = function.add_value(String::new(), named.ty, named.constant);
            }
        }
    }
    function.body.ops = ops;
    let mut function = super::prune(&function);
    let read: HashSet<_> = function.body.ops.iter().flat_map(Op::operands).collect();
    function.body.inputs.retain(|input| read.contains(input));
    for op in &mut function.body.ops {
        op.attributes = vec![("name".into(), Literal::Text(function.values[op.results[0].0].name.clone()))];
    }
    function
}

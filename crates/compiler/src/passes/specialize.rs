//! Makes constants of the inputs whose values decide shapes, such as the target of a reshape.

use anekit_mil::ops::Role;
use anekit_mil::{Block, Function, Literal, OpKind, Result, Tensor, ensure, invalid};

/// The most elements in an input that is made a constant. Each new value means compiling again.
const MOST_ELEMENTS: usize = 1024;

/// The small inputs whose values reach a parameter that must be a constant.
pub fn shape_inputs(function: &Function) -> Vec<String> {
    let mut decides = vec![false; function.values.len()];
    mark(&function.body, &mut decides);
    let is_small = |input| function[input].ty.tensor().is_none_or(|ty| ty.count() <= MOST_ELEMENTS);
    let inputs = function.arguments().filter(|&input| decides[input.0] && is_small(input));
    inputs.map(|input| function[input].name.clone()).collect()
}

fn mark(block: &Block, decides: &mut [bool]) {
    for op in block.ops.iter().rev() {
        for inner in op.blocks.iter() {
            mark(inner, decides);
        }
        let mut defined = op.results.iter().chain(op.blocks.iter().flat_map(|inner| &inner.inputs));
        // These read only their operand's shape.
        let reads_values = !matches!(op.kind, OpKind::Shape | OpKind::FillLike);
        if reads_values && defined.any(|value| decides[value.0]) {
            for operand in op.operands() {
                decides[operand.0] = true;
            }
        }
        let params = op.kind.definition().map_or(&[][..], |definition| definition.params);
        for param in params.iter().filter(|param| param.role == Role::Attribute) {
            for value in op.list(param.name).iter() {
                decides[value.0] = true;
            }
        }
    }
}

/// Replaces every use of the named inputs by these values. The inputs stay, unread.
pub fn specialize(function: &Function, values: &[(&str, &Tensor)]) -> Result<Function> {
    let mut special = function.clone();
    let mut constants = std::collections::HashMap::new();
    for &(name, tensor) in values {
        let input = function.arguments().find(|&input| function[input].name == name);
        let input = input.ok_or_else(|| invalid!("there is no input named `{name}`"))?;
        let declared = &function[input].ty;
        let tensor = declared.dims().map_or(tensor.clone(), |(dtype, _)| tensor.cast(dtype));
        ensure!(declared.admits(tensor.ty()), "input `{name}` must be {declared}, not {}", tensor.ty());
        ensure!(
            tensor.count() <= MOST_ELEMENTS,
            "the values of input `{name}` decide shapes, so it may have at most {MOST_ELEMENTS} elements, not {}",
            tensor.count()
        );
        constants.insert(
            input,
            special.add_value(String::new(), tensor.ty().clone().into(), Some(Literal::Tensor(tensor))),
        );
    }
    for op in special.body.ops.iter_mut() {
        op.replace_operands(&|value| constants.get(&value).copied().unwrap_or(value));
    }
    Ok(special)
}

//! Rewrites of portable graphs that hold for every device.

use std::collections::HashMap;

use anekit_mil::ops::Call;
use anekit_mil::{
    Context, DType, Function, Literal, Op, Result, TensorType, Type, ValueId, bail, ensure, shape,
};

/// Gives the named inputs new shapes, infers every other type from them, and simplifies. After this every
/// op is one that we know and every value has a fixed shape.
pub fn fix_shapes(function: &Function, shapes: &[(&str, &[usize])]) -> Result<Function> {
    let mut function = prune(function);
    for input in function.body.inputs.clone() {
        let value = &mut function[input];
        if let Some(((_, shape), (dtype, _))) =
            shapes.iter().find(|(name, _)| *name == value.name).zip(value.ty.dims())
        {
            shape::checked_count(shape).at(|| format!("input `{}`", value.name))?;
            value.ty = TensorType::new(dtype, *shape).into();
        }
        match &value.ty {
            ty if ty.tensor().is_some_and(|ty| ty.dtype != DType::String) => {}
            ty @ Type::Flexible(..) => {
                bail!("input `{0}` is {ty}; fix its shape with --shape {0}=...", value.name)
            }
            ty => bail!("input `{}` is {ty}, which is not supported", value.name),
        }
    }
    for index in 0..function.body.ops.len() {
        infer_and_fold(&mut function, index).at(|| function.describe(&function.body.ops[index]))?;
    }
    for output in function.body.outputs.iter().map(|&output| &function[output]) {
        let is_numeric = matches!(&output.ty, Type::Tensor(ty) if ty.dtype != DType::String);
        ensure!(is_numeric, "output `{}` is {}, which is not supported", output.name, output.ty);
    }
    Ok(prune(&function))
}

/// Sets an op's result types and, if all its operands are constants, replaces it by its value.
fn infer_and_fold(function: &mut Function, index: usize) -> Result<()> {
    let op = function.body.ops[index].clone();
    if op.kind == "const" {
        return Ok(());
    }
    let types = Call::new(function, &op).infer()?;
    ensure!(types.len() == op.results.len(), "gives {} results, not {}", types.len(), op.results.len());
    op.results.iter().zip(types).for_each(|(&result, ty)| function[result].ty = ty.into());
    let call = Call::new(function, &op);
    // Plain evaluation is slow, so anything heavy is left for a device.
    let is_light = call.macs() < 1 << 20;
    if op.results.len() == 1 && op.operands().all(|operand| function[operand].constant.is_some()) && is_light
    {
        let value = call.evaluate()?[0].cast(call.result_type().dtype);
        function[op.results[0]].constant = Some(Literal::Tensor(value));
        function.body.ops[index] = Op::new("const", Vec::new(), op.results, op.origin);
    }
    Ok(())
}

/// Drops the ops that affect neither an output nor a state.
pub fn prune(function: &Function) -> Function {
    let mut live = vec![false; function.values.len()];
    function.body.outputs.iter().for_each(|output| live[output.0] = true);
    let mut kept = Vec::new();
    for op in function.body.ops.iter().rev().filter(|op| op.kind != "const") {
        let touches_state = op.operands().any(|operand| function[operand].ty.is_state());
        if touches_state || op.results.iter().any(|result| live[result.0]) {
            op.operands().for_each(|operand| live[operand.0] = true);
            kept.push(op);
        }
    }
    kept.reverse();
    extract(function, &function.body.inputs, &kept, &function.body.outputs)
}

/// A function of just `ops`, which keep their names. Constants come along, and any other value from
/// outside is added to `inputs`. Nested blocks are dropped, since no op that we can run has any.
pub fn extract(function: &Function, inputs: &[ValueId], ops: &[&Op], outputs: &[ValueId]) -> Function {
    let mut part = Function { opset: function.opset.clone(), ..Function::new(&function.name) };
    let mut copies = HashMap::new();
    let mut copy = |part: &mut Function, id: ValueId, is_result: bool| {
        *copies.entry(id).or_insert_with(|| {
            let value = function[id].clone();
            let (is_inline, is_constant) = (value.name.is_empty(), value.constant.is_some());
            let copy = part.add_value(value.name, value.ty, value.constant);
            if is_constant && !is_inline {
                part.body.ops.push(Op::new("const", Vec::new(), vec![copy], Default::default()));
            } else if !is_constant && !is_result {
                part.body.inputs.push(copy);
            }
            copy
        })
    };
    inputs.iter().for_each(|&input| _ = copy(&mut part, input, false));
    for op in ops {
        let mut args = op.args.clone();
        args.iter_mut()
            .flat_map(|(_, values)| values)
            .for_each(|value| *value = copy(&mut part, *value, false));
        let results = op.results.iter().map(|&result| copy(&mut part, result, true)).collect();
        part.body.ops.push(Op::new(&op.kind, args, results, op.origin.clone()));
    }
    part.body.outputs = outputs.iter().map(|&output| copy(&mut part, output, false)).collect();
    part
}

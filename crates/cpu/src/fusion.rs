//! Groups a function's ops into steps: a product with the elementwise ops that follow it.

use anekit_mil::ops::Call;
use anekit_mil::{Function, OpKind, ValueId};

use crate::channel_last::{ChannelLastOps, has_empty_tensor};
use crate::pointwise::{Activation, Binary};

/// Work done on a product's tile before it is stored.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    Activate(Activation),
    /// With a number, a vector along the last axis, or a value of the same shape.
    Combine(Binary, ValueId),
}

#[derive(Debug)]
pub struct Step {
    /// The indices of its ops. The first one leads, and the last one gives the results.
    pub ops: Vec<usize>,
    /// One for each op but the first.
    pub epilogues: Vec<Epilogue>,
}

impl Step {
    fn of(index: usize) -> Self {
        Self { ops: vec![index], epilogues: Vec::new() }
    }
}

/// A step for each op.
pub fn unfused_steps(function: &Function) -> Vec<Step> {
    let ops = function.body.ops.iter().enumerate();
    ops.filter(|(_, op)| op.kind != OpKind::Const).map(|(index, _)| Step::of(index)).collect()
}

pub fn steps(function: &Function, channel_last: &ChannelLastOps) -> Vec<Step> {
    let ops = &function.body.ops;
    let only_readers = only_readers(function);
    let mut is_taken = vec![false; ops.len()];
    let mut steps = Vec::new();
    for (index, op) in ops.iter().enumerate() {
        if is_taken[index] || op.kind == OpKind::Const {
            continue;
        }
        let mut step = Step::of(index);
        if takes_epilogues(&Call::new(function, op), channel_last) {
            let mut value = op.results[0];
            while let Some(reader) = only_readers[value.0]
                && !is_taken[reader]
                && let Some(epilogue) = epilogue(&Call::new(function, &ops[reader]), value)
            {
                step.ops.push(reader);
                step.epilogues.push(epilogue);
                is_taken[reader] = true;
                value = ops[reader].results[0];
            }
        }
        steps.push(step);
    }
    // A fused step runs where its last op stood, when all the values that it reads exist.
    steps.sort_by_key(|step| step.ops.last().copied());
    steps
}

/// For each value that is used once, and not as an output, the index of the op that reads it.
fn only_readers(function: &Function) -> Vec<Option<usize>> {
    let uses = function.use_counts();
    let mut readers = vec![None; function.values.len()];
    for (index, op) in function.body.ops.iter().enumerate() {
        for operand in op.operands().filter(|operand| uses[operand.0] == 1) {
            readers[operand.0] = Some(index);
        }
    }
    readers
}

fn takes_epilogues(call: &Call, channel_last: &ChannelLastOps) -> bool {
    if has_empty_tensor(call) {
        return false;
    }
    match call.op.kind {
        OpKind::Linear => true,
        // An epilogue counts the rows and columns of one matrix.
        OpKind::Matmul => call.ty("y").is_ok_and(|y| y.rank() == 2),
        _ => call.op.results.first().is_some_and(|result| channel_last.contains_key(result)),
    }
}

/// What `reader` does to `product`, if that can be done to a tile.
fn epilogue(reader: &Call, product: ValueId) -> Option<Epilogue> {
    if let Some(activation) = Activation::of(reader) {
        return Some(Epilogue::Activate(activation));
    }
    let operation = Binary::of(reader)?;
    let other = reader.op.operands().find(|&operand| operand != product)?;
    let whole = reader.result_type();
    let part = reader.function.ty(other);
    let is_in_order = operation.commutes() || reader.op.arg("x") == Some(product);
    let keeps_type = whole == reader.function.ty(product);
    let is_addressable = part.rows() == 1 || part.count() == whole.count();
    (is_in_order && keeps_type && is_addressable).then_some(Epilogue::Combine(operation, other))
}

#[cfg(test)]
mod tests {
    use anekit_mil::{Builder, DType, OpKind, Tensor, TensorType, args};

    #[test]
    fn a_gated_feed_forward_with_its_residual_is_three_steps() -> anekit_mil::Result<()> {
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(DType::Fp32, [2, 4]))?;
        let weight = builder.tensor(Tensor::new([4, 4], vec![1f32; 16]));
        let gate = builder.op(OpKind::Linear, args![x = x, weight = weight])?;
        let gate = builder.op(OpKind::Silu, args![x = gate])?;
        let up = builder.op(OpKind::Linear, args![x = x, weight = weight])?;
        let gated = builder.op(OpKind::Mul, args![x = gate, y = up])?;
        let down = builder.op(OpKind::Linear, args![x = gated, weight = weight])?;
        let sum = builder.op(OpKind::Add, args![x = x, y = down])?;
        builder.output("y", sum)?;
        assert_eq!(ops_per_step(builder)?, [1, 3, 2]);
        Ok(())
    }

    #[test]
    fn a_residual_block_is_its_convolutions_between_two_transposes() -> anekit_mil::Result<()> {
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(DType::Fp32, [1, 4, 3, 3]))?;
        let weight = builder.tensor(Tensor::new([4, 4, 1, 1], vec![1f32; 16]));
        let y = builder.op(OpKind::Conv, args![x = x, weight = weight])?;
        let y = builder.op(OpKind::Relu, args![x = y])?;
        let y = builder.op(OpKind::Conv, args![x = y, weight = weight])?;
        let y = builder.op(OpKind::Add, args![x = x, y = y])?;
        let y = builder.op(OpKind::Relu, args![x = y])?;
        builder.output("y", y)?;
        assert_eq!(ops_per_step(builder)?, [1, 2, 3, 1]);
        Ok(())
    }

    fn ops_per_step(builder: Builder) -> anekit_mil::Result<Vec<usize>> {
        let mut function = builder.finish();
        let channel_last = crate::channel_last::rewrite(&mut function)?;
        Ok(super::steps(&function, &channel_last).iter().map(|step| step.ops.len()).collect())
    }
}

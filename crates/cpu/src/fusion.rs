//! Groups a function's ops into steps: a leading op with the chain of elementwise ops that follow it.
//!
//! A chain may branch and join again, as `x * clip(x + 3)` does, if only its last value is read from outside.

use anekit_mil::ops::{Call, Class, reduction};
use anekit_mil::{DType, Function, OpKind, ValueId};

use crate::channel_last::{ChannelLastOps, has_empty_tensor};
use crate::kernels::reductions::along_and_after;
use crate::pointwise::{Activation, Affine, Binary};
use crate::stages::{Instruction, SLOTS};

/// Work done on a leading op's result before it is stored.
pub type Epilogue = Instruction<Partner>;

/// An operand from outside a chain.
#[derive(Clone, Copy, Debug)]
pub struct Partner {
    pub value: ValueId,
    /// The value whose shape it is broadcast to.
    pub result: ValueId,
}

#[derive(Debug)]
pub struct Step {
    /// The indices of its ops. The first one leads, and the last one gives the results.
    pub ops: Vec<usize>,
    /// If the leading op is elementwise too, the operand to which the epilogues do all the work.
    pub source: Option<ValueId>,
    pub epilogues: Vec<Epilogue>,
}

/// A step for each op.
pub fn unfused_steps(function: &Function) -> Vec<Step> {
    let ops = function.body.ops.iter().enumerate();
    ops.filter(|(_, op)| op.kind != OpKind::Const).map(|(index, _)| Step::of(function, vec![index])).collect()
}

pub fn steps(function: &Function, channel_last: &ChannelLastOps) -> Vec<Step> {
    let ops = &function.body.ops;
    let readers = readers(function);
    let mut is_taken = vec![false; ops.len()];
    let mut steps = Vec::new();
    for (index, op) in ops.iter().enumerate() {
        if is_taken[index] || op.kind == OpKind::Const {
            continue;
        }
        let chain = if takes_epilogues(&Call::new(function, op), channel_last) {
            longest_chain(function, index, &readers, &is_taken)
        } else {
            vec![index]
        };
        for &member in &chain {
            is_taken[member] = true;
        }
        steps.push(Step::of(function, chain));
    }
    // A fused step runs where its last op stood, when all the values that it reads exist.
    steps.sort_by_key(|step| step.ops.last().copied());
    steps
}

/// For each computed value, the indices of the ops that read it. An output is read by one past the last.
fn readers(function: &Function) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); function.values.len()];
    for (index, op) in function.body.ops.iter().enumerate() {
        for operand in op.operands().filter(|&operand| function[operand].constant.is_none()) {
            readers[operand.0].push(index);
        }
    }
    for output in &function.body.outputs {
        readers[output.0].push(function.body.ops.len());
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
        OpKind::LayerNorm | OpKind::RmsNorm => {
            let ty = call.result_type();
            reduction::axes(call).is_ok_and(|axes| along_and_after(ty, &axes).is_some())
        }
        kind if kind.is(Class::Resize) => true,
        _ if source(call).is_some() => true,
        _ => call.op.results.first().is_some_and(|result| channel_last.contains_key(result)),
    }
}

/// The operand that an elementwise op starts from, if it has a kernel.
fn source(call: &Call) -> Option<ValueId> {
    // Alone, a cast to fp16 can store half as much.
    if call.op.kind == OpKind::Cast && call.result_type().dtype != DType::Fp32 {
        return None;
    }
    if Activation::of(call).is_some() {
        return Activation::operand(call.op);
    }
    let operation = Binary::of(call)?;
    let x = call.op.arg("x")?;
    let y = call.op.arg("y")?;
    let starts_from_y =
        operation.reversed().is_some() && call.function.ty(y).count() > call.function.ty(x).count();
    Some(if starts_from_y { y } else { x })
}

/// The leader and as many of the ops after it as can share its step.
fn longest_chain(
    function: &Function,
    leader: usize,
    readers: &[Vec<usize>],
    is_taken: &[bool],
) -> Vec<usize> {
    let ops = &function.body.ops;
    let count = function.ty(ops[leader].results[0]).count();
    let mut chain = vec![leader];
    let mut closed_length = 1;
    let mut waiting = readers[ops[leader].results[0].0].clone();
    while chain.len() < SLOTS
        && let Some(&next) = waiting.iter().min()
        && is_taken.get(next) == Some(&false)
        && can_follow(&Call::new(function, &ops[next]), count)
    {
        chain.push(next);
        waiting.retain(|&reader| reader != next);
        if waiting.is_empty() {
            closed_length = chain.len();
        }
        waiting.extend(&readers[ops[next].results[0].0]);
    }
    chain.truncate(closed_length);
    chain
}

/// Whether an op makes each of `count` elements from those in the same place.
fn can_follow(call: &Call, count: usize) -> bool {
    let is_elementwise = match Binary::of(call) {
        // An op that cannot be reversed must have the chain's value on its left.
        Some(operation) => {
            operation.reversed().is_some()
                || call.op.arg("y").is_some_and(|y| call.function.constant(y).is_some())
        }
        None => call.op.kind.is(Class::Reshape) || Activation::of(call).is_some(),
    };
    is_elementwise && call.result_type().count() == count
}

impl Step {
    fn of(function: &Function, ops: Vec<usize>) -> Self {
        let calls = || ops.iter().map(|&index| Call::new(function, &function.body.ops[index]));
        let leader = Call::new(function, &function.body.ops[ops[0]]);
        let source = if has_empty_tensor(&leader) { None } else { source(&leader) };
        let mut epilogues = Vec::new();
        if let Some(source) = source {
            push_op(&mut epilogues, &leader, source, &[]);
        }
        // The slot of a value is its place here.
        let mut made = Vec::new();
        for (position, call) in calls().enumerate() {
            if let Some(&current) = made.last() {
                let is_read_later = calls().skip(position + 1).any(|later| reads(&later, current));
                if is_read_later {
                    epilogues.push(Epilogue::Keep(position - 1));
                }
                let slot = made.iter().rposition(|&value| reads(&call, value)).expect("it reads the chain");
                if made[slot] != current {
                    epilogues.push(Epilogue::Recall(slot));
                }
                push_op(&mut epilogues, &call, made[slot], &made);
            }
            made.extend(call.op.results.first());
        }
        Self { ops, source, epilogues: with_hard_swishes(epilogues) }
    }
}

fn reads(call: &Call, value: ValueId) -> bool {
    call.op.operands().any(|operand| operand == value)
}

/// Appends what an op does to `current`, which is one of its operands. The values in `kept` are in slots.
fn push_op(epilogues: &mut Vec<Epilogue>, call: &Call, current: ValueId, kept: &[ValueId]) {
    let epilogue = match Binary::of(call) {
        Some(operation) => combination(call, operation, current, kept),
        None => Epilogue::Activate(Activation::of(call).unwrap_or(Activation::Identity)),
    };
    match (epilogues.last_mut(), epilogue) {
        (_, Epilogue::Activate(Activation::Identity)) => {}
        (
            Some(Epilogue::Activate(Activation::Affine(first))),
            Epilogue::Activate(Activation::Affine(second)),
        ) if first.shift == 0.0 && second.slope == 1.0 => {
            first.shift = second.shift;
        }
        _ => epilogues.push(epilogue),
    }
}

fn combination(call: &Call, operation: Binary, current: ValueId, kept: &[ValueId]) -> Epilogue {
    let [x, y] = ["x", "y"].map(|name| call.op.arg(name).expect("a binary op has both"));
    let (operation, other) = match operation.reversed() {
        Some(reversed) if x != current => (reversed, x),
        _ => (operation, y),
    };
    let number = call.function.constant(other).filter(|tensor| tensor.count() == 1);
    if let Some(activation) = number.and_then(|number| operation.with_number(number.to_f32()[0])) {
        return Epilogue::Activate(activation);
    }
    if other == current && kept.contains(&other) {
        return Epilogue::Activate(Activation::WithItself(operation));
    }
    match kept.iter().position(|&value| value == other) {
        Some(slot) => Epilogue::CombineKept(operation, slot),
        None => Epilogue::Combine(operation, Partner { value: other, result: call.op.results[0] }),
    }
}

/// Makes one pass of each `x * clip(a * x + b)`, and of the scaling that follows it.
fn with_hard_swishes(epilogues: Vec<Epilogue>) -> Vec<Epilogue> {
    let mut merged = Vec::new();
    let mut rest = &epilogues[..];
    while let [first, others @ ..] = rest {
        let (epilogue, after) = hard_swish(rest).unwrap_or((*first, others));
        merged.push(epilogue);
        rest = after;
    }
    merged
}

/// The hard swish that some epilogues start with, and the rest of them.
fn hard_swish(epilogues: &[Epilogue]) -> Option<(Epilogue, &[Epilogue])> {
    use Instruction::{Activate, CombineKept, Keep, Recall};
    let (start, mut rest) = epilogues.split_first_chunk()?;
    let &[
        Keep(slot),
        Activate(Activation::Affine(gate)),
        Activate(Activation::Clip(low, high)),
        CombineKept(Binary::Mul, factor),
    ] = start
    else {
        return None;
    };
    let reads_slot = |later: &Epilogue| matches!(*later, Recall(kept) | CombineKept(_, kept) if kept == slot);
    if factor != slot || rest.iter().any(reads_slot) {
        return None;
    }
    let mut scaling = Affine::IDENTITY;
    if let [Activate(Activation::Divide(divisor)), after @ ..] = rest
        && divisor.recip().is_normal()
    {
        scaling.slope = divisor.recip();
        rest = after;
    }
    if let [Activate(Activation::Affine(affine)), after @ ..] = rest {
        scaling = Affine { slope: scaling.slope * affine.slope, shift: affine.shift };
        rest = after;
    }
    Some((Activate(Activation::HardSwish { gate, low, high, scaling }), rest))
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

    #[test]
    fn a_chain_branches_only_if_it_joins_again() -> anekit_mil::Result<()> {
        for (is_gate_read, expected) in [(false, &[5][..]), (true, &[1, 2, 2])] {
            let mut builder = Builder::new("main");
            let x = builder.input("x", TensorType::new(DType::Fp32, [2, 4]))?;
            let x = builder.op(OpKind::Linear, args![x = x, weight = Tensor::new([4, 4], vec![1f32; 16])])?;
            let gate = builder.op(OpKind::Add, args![x = x, y = 3f32])?;
            let gate = builder.op(OpKind::Clip, args![x = gate, alpha = 0f32, beta = 6f32])?;
            let y = builder.op(OpKind::Mul, args![x = x, y = gate])?;
            let y = builder.op(OpKind::RealDiv, args![x = y, y = 6f32])?;
            builder.output("y", y)?;
            if is_gate_read {
                builder.output("gate", gate)?;
            }
            assert_eq!(ops_per_step(builder)?, expected);
        }
        Ok(())
    }

    fn ops_per_step(builder: Builder) -> anekit_mil::Result<Vec<usize>> {
        let mut function = builder.finish();
        let channel_last = crate::channel_last::rewrite(&mut function)?;
        Ok(super::steps(&function, &channel_last).iter().map(|step| step.ops.len()).collect())
    }
}

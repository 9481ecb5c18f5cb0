//! Groups a function's ops into steps, folding what follows a `linear` into it.

use anekit_mil::ops::Call;
use anekit_mil::{Function, ValueId};

use crate::kernels::elementwise::{Activation, Binary};

/// Work done on a product's tile before it is stored.
#[derive(Clone, Copy, Debug)]
pub enum Tail {
    Activate(Activation),
    /// Add or multiply by a value of the same shape.
    Combine(Binary, ValueId),
}

#[derive(Debug)]
pub struct Step {
    /// The index of the leading op.
    pub op: usize,
    pub tails: Vec<Tail>,
    pub results: Vec<ValueId>,
    /// Values that no later step reads.
    pub last_uses: Vec<ValueId>,
}

/// Without `fuse`, each op is a step.
pub fn steps(function: &Function, fuse: bool) -> Vec<Step> {
    let ops = &function.body.ops;
    let mut readers = vec![Vec::new(); function.values.len()];
    for (index, op) in ops.iter().enumerate() {
        op.operands().for_each(|operand| readers[operand.0].push(index));
    }
    // A fused step runs where its last op stood, when all the values that it reads exist.
    let mut placed: Vec<Option<Step>> = ops.iter().map(|_| None).collect();
    let mut absorbed = vec![false; ops.len()];
    for (index, op) in ops.iter().enumerate() {
        if absorbed[index] || op.kind == "const" {
            continue;
        }
        let mut step =
            Step { op: index, tails: Vec::new(), results: op.results.clone(), last_uses: Vec::new() };
        let mut position = index;
        while fuse
            && op.kind == "linear"
            && op.operands().all(|operand| function.ty(operand).count() > 0)
            && !function.body.outputs.contains(&step.results[0])
            && let [reader] = readers[step.results[0].0][..]
            && !absorbed[reader]
            && let Some(tail) = tail(&Call::new(function, &ops[reader]), step.results[0])
        {
            step.tails.push(tail);
            step.results.clone_from(&ops[reader].results);
            (absorbed[reader], position) = (true, reader);
        }
        placed[position] = Some(step);
    }
    let mut steps: Vec<_> = placed.into_iter().flatten().collect();
    mark_last_uses(function, &mut steps);
    steps
}

fn tail(reader: &Call, product: ValueId) -> Option<Tail> {
    if let Some(activation) = Activation::of(reader) {
        return Some(Tail::Activate(activation));
    }
    let operation = Binary::of(reader).filter(|operation| matches!(operation, Binary::Add | Binary::Mul))?;
    let other = reader.op.operands().find(|&operand| operand != product)?;
    (reader.function.ty(other) == reader.function.ty(product)).then_some(Tail::Combine(operation, other))
}

fn mark_last_uses(function: &Function, steps: &mut [Step]) {
    let mut needed = vec![false; function.values.len()];
    function.body.outputs.iter().for_each(|output| needed[output.0] = true);
    for step in steps.iter_mut().rev() {
        let combined = step.tails.iter().filter_map(|tail| match tail {
            Tail::Combine(_, other) => Some(*other),
            Tail::Activate(_) => None,
        });
        let read = function.body.ops[step.op].operands().chain(combined);
        step.last_uses = read.filter(|value| !std::mem::replace(&mut needed[value.0], true)).collect();
    }
}

#[cfg(test)]
mod tests {
    use anekit_mil::{Builder, DType, Tensor, TensorType, args};

    #[test]
    fn a_gated_feed_forward_with_its_residual_is_three_steps() -> anekit_mil::Result<()> {
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(DType::Fp32, [2, 4]))?;
        let weight = builder.tensor(Tensor::new([4, 4], vec![1f32; 16]));
        let gate = builder.op("linear", args![x = x, weight = weight])?;
        let gate = builder.op("silu", args![x = gate])?;
        let up = builder.op("linear", args![x = x, weight = weight])?;
        let gated = builder.op("mul", args![x = gate, y = up])?;
        let down = builder.op("linear", args![x = gated, weight = weight])?;
        let sum = builder.op("add", args![x = x, y = down])?;
        builder.output("y", sum)?;
        let tails: Vec<_> =
            super::steps(&builder.finish(), true).iter().map(|step| step.tails.len()).collect();
        assert_eq!(tails, [0, 2, 1]);
        Ok(())
    }
}

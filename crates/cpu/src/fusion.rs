//! Groups a function's ops into steps: a product with the elementwise ops that follow it, or a whole attention.

use anekit_mil::ops::Call;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::reduction::softmax_axis;
use anekit_mil::{Function, ValueId};

use crate::kernels::elementwise::{Activation, Binary};
use crate::layout::{Turned, has_empty_tensor};

/// Work done on a product's tile before it is stored.
#[derive(Clone, Copy, Debug)]
pub enum Tail {
    Activate(Activation),
    /// With a number, a vector along the last axis, or a value of the same shape.
    Combine(Binary, ValueId),
}

/// What follows the `matmul` of queries and keys in an attention that is spelt out.
#[derive(Debug)]
pub struct SpeltAttention {
    pub scale: f32,
    pub mask: Option<ValueId>,
    pub values: ValueId,
    /// The product of the shares and the values.
    pub mixing: Matmul,
}

#[derive(Debug)]
pub struct Step {
    /// The indices of its ops. The first one leads, and the last one gives the results.
    pub ops: Vec<usize>,
    pub tails: Vec<Tail>,
    pub attention: Option<SpeltAttention>,
}

struct Readers<'a> {
    function: &'a Function,
    by_value: Vec<Vec<usize>>,
    absorbed: Vec<bool>,
}

impl<'a> Readers<'a> {
    /// The one op that reads the result of a chain of ops, its index, and that result.
    fn next(&self, chain: &[usize]) -> Option<(Call<'a>, usize, ValueId)> {
        let body = &self.function.body;
        let value = body.ops[*chain.last()?].results[0];
        let [reader] = self.by_value[value.0][..] else { return None };
        let is_free = !self.absorbed[reader] && !body.outputs.contains(&value);
        is_free.then(|| (Call::new(self.function, &body.ops[reader]), reader, value))
    }
}

/// Without `fuse`, each op is a step.
pub fn steps(function: &Function, turned: &Turned, fuse: bool) -> Vec<Step> {
    let ops = &function.body.ops;
    let mut readers = Readers {
        function,
        by_value: vec![Vec::new(); function.values.len()],
        absorbed: vec![false; ops.len()],
    };
    for (index, op) in ops.iter().enumerate() {
        op.operands().for_each(|operand| readers.by_value[operand.0].push(index));
    }
    let mut steps = Vec::new();
    for (index, op) in ops.iter().enumerate() {
        if readers.absorbed[index] || op.kind == "const" {
            continue;
        }
        let mut step = Step { ops: vec![index], tails: Vec::new(), attention: None };
        let call = Call::new(function, op);
        let takes_tails = match op.kind.as_str() {
            _ if !fuse || has_empty_tensor(&call) => false,
            "linear" => true,
            "matmul" => {
                step = attention(&call, index, &readers).unwrap_or(step);
                // Tails count the rows and columns of one matrix.
                step.attention.is_none() && call.ty("y").is_ok_and(|y| y.rank() == 2)
            }
            _ => op.results.first().is_some_and(|result| turned.contains_key(result)),
        };
        while takes_tails
            && let Some((reader, index, value)) = readers.next(&step.ops)
            && let Some(tail) = tail(&reader, value)
        {
            step.tails.push(tail);
            step.ops.push(index);
        }
        step.ops.iter().for_each(|&op| readers.absorbed[op] = true);
        steps.push(step);
    }
    // A fused step runs where its last op stood, when all the values that it reads exist.
    steps.sort_by_key(|step| step.ops.last().copied());
    steps
}

/// The operation and the other operand of an op that leaves `value`'s shape as it is.
fn combination(reader: &Call, value: ValueId) -> Option<(Binary, ValueId)> {
    let operation = Binary::of(reader)?;
    let other = reader.op.operands().find(|&operand| operand != value)?;
    let is_in_order = operation.commutes() || reader.op.arg("x") == Some(value);
    (is_in_order && reader.result_type() == reader.function.ty(value)).then_some((operation, other))
}

fn tail(reader: &Call, product: ValueId) -> Option<Tail> {
    if let Some(activation) = Activation::of(reader) {
        return Some(Tail::Activate(activation));
    }
    let (operation, other) = combination(reader, product)?;
    let (whole, part) = (reader.result_type(), reader.function.ty(other));
    (part.rows() == 1 || part.count() == whole.count()).then_some(Tail::Combine(operation, other))
}

/// Recognises `matmul`, an optional scale, an optional mask, `softmax`, `matmul`.
fn attention(scoring: &Call, index: usize, readers: &Readers) -> Option<Step> {
    let (function, product) = (scoring.function, Matmul::of(scoring).ok()?);
    let (mut ops, mut scale, mut mask, mut is_normalised) = (vec![index], 1.0, None, false);
    if product.transpose_x || scoring.result_type().rank() != product.batch.len() + 2 {
        return None;
    }
    loop {
        let (reader, index, value) = readers.next(&ops)?;
        let number = |other| {
            function.constant(other).filter(|number| number.count() == 1).map(|number| number.to_f32()[0])
        };
        ops.push(index);
        match (reader.op.kind.as_str(), combination(&reader, value)) {
            ("identity", _) => {}
            ("matmul", _) if is_normalised => {
                let (mixing, values) = (Matmul::of(&reader).ok()?, reader.op.arg("y")?);
                let fits = values != value
                    && !mixing.transpose_x
                    && mixing.batch == product.batch
                    && !has_empty_tensor(&reader);
                let attention = Some(SpeltAttention { scale, mask, values, mixing });
                return fits.then_some(Step { ops, tails: Vec::new(), attention });
            }
            _ if is_normalised => return None,
            ("softmax", _) if softmax_axis(&reader).ok()? + 1 == reader.result_type().rank() => {
                is_normalised = true
            }
            _ if mask.is_some() => return None,
            (_, Some((Binary::Mul, other))) => scale *= number(other)?,
            (_, Some((Binary::Div, other))) => scale /= number(other)?,
            (_, Some((Binary::Add, other))) if function.ty(other).width() == product.columns => {
                mask = Some(other)
            }
            _ => return None,
        }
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
        assert_eq!(ops_per_step(builder)?, [1, 3, 2]);
        Ok(())
    }

    #[test]
    fn a_residual_block_is_its_convolutions_between_two_transposes() -> anekit_mil::Result<()> {
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(DType::Fp32, [1, 4, 3, 3]))?;
        let weight = builder.tensor(Tensor::new([4, 4, 1, 1], vec![1f32; 16]));
        let y = builder.op("conv", args![x = x, weight = weight])?;
        let y = builder.op("relu", args![x = y])?;
        let y = builder.op("conv", args![x = y, weight = weight])?;
        let y = builder.op("add", args![x = x, y = y])?;
        let y = builder.op("relu", args![x = y])?;
        builder.output("y", y)?;
        assert_eq!(ops_per_step(builder)?, [1, 2, 3, 1]);
        Ok(())
    }

    #[test]
    fn masked_attention_is_one_step() -> anekit_mil::Result<()> {
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(DType::Fp32, [2, 4, 4]))?;
        let y = builder.op("matmul", args![x = x, y = x, transpose_y = true])?;
        let y = builder.op("mul", args![x = y, y = 0.5f32])?;
        let y = builder.op("add", args![x = y, y = x])?;
        let y = builder.op("softmax", args![x = y])?;
        let y = builder.op("matmul", args![x = y, y = x])?;
        builder.output("y", y)?;
        assert_eq!(ops_per_step(builder)?, [5]);
        Ok(())
    }

    fn ops_per_step(builder: Builder) -> anekit_mil::Result<Vec<usize>> {
        let mut function = builder.finish();
        let turned = crate::layout::turn_images(&mut function)?;
        Ok(super::steps(&function, &turned, true).iter().map(|step| step.ops.len()).collect())
    }
}

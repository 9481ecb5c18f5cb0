//! Runs a function op by op. Every value is fp16, and none is ever a NaN or a negative zero.

use anekit_compiler::{Chip, rules};

use anekit_mil::ops::{Call, layout};
use anekit_mil::{Context, DType, Function, Literal, Result, Tensor, ValueId, bail, ensure, f16, reference};

use crate::machine::Machine;
use crate::{elementwise, products, reductions, tables};

pub type Kernel = fn(&Machine, &Call) -> Result<Tensor>;

pub struct Interpreter {
    function: Function,
    machine: Machine,
    /// For each op that does work, its kernel and the values that die with it.
    steps: Vec<(Kernel, Vec<ValueId>)>,
}

impl Interpreter {
    /// Refuses a function that the chip would.
    pub fn new(mut function: Function, machine: Machine) -> Result<Self> {
        let flexible = function.values.iter().find(|value| value.ty.tensor().is_none());
        ensure!(flexible.is_none(), "the engine needs every shape fixed (R-STATIC)");
        for value in &mut function.values {
            match &mut value.constant {
                Some(Literal::Tensor(tensor)) if tensor.dtype() == DType::Fp16 => *tensor = admit(tensor),
                _ => {}
            }
        }
        let mut needed = vec![false; function.values.len()];
        function.body.outputs.iter().for_each(|output| needed[output.0] = true);
        let mut steps = Vec::new();
        for op in function.body.ops.iter().rev().filter(|op| op.kind != "const") {
            let call = Call::new(&function, op);
            let kernel =
                call.infer().and_then(|_| kernel(&call, machine.chip)).at(|| function.describe(op))?;
            steps.push((
                kernel,
                op.operands().filter(|value| !std::mem::replace(&mut needed[value.0], true)).collect(),
            ));
        }
        steps.reverse();
        rules::enforce(&function, machine.chip)?;
        Ok(Self { function, machine, steps })
    }

    pub fn run(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let function = &self.function;
        let mut values = vec![None; function.values.len()];
        for (&input, tensor) in function.body.inputs.iter().zip(inputs) {
            values[input.0] = Some(admit(&tensor).reshape(function.ty(input).shape.clone()));
        }
        for (op, (kernel, last_uses)) in function.computations().zip(&self.steps) {
            let call = Call::with_values(function, op, &values);
            let result = kernel(&self.machine, &call).at(|| function.describe(op))?;
            self.machine.observer.iter().for_each(|observe| observe(&call, std::slice::from_ref(&result)));
            values[op.results[0].0] = Some(result);
            last_uses.iter().for_each(|value| values[value.0] = None);
        }
        reference::outputs(function, &values)
    }
}

/// A tensor as the engine reads it: a NaN is positive infinity (N-NAN), and zero has no sign (N-ZERO).
fn admit(tensor: &Tensor) -> Tensor {
    let tensor = tensor.cast(DType::Fp16);
    let entered = |half: f16| match half.to_bits() {
        0x8000 => f16::ZERO,
        bits if bits & 0x7FFF > 0x7C00 => f16::INFINITY,
        _ => half,
    };
    if halves(&tensor).iter().fold(true, |same, &half| same & (entered(half).to_bits() == half.to_bits())) {
        return tensor;
    }
    Tensor::new(tensor.shape(), halves(&tensor).iter().copied().map(entered).collect())
}

pub fn halves(tensor: &Tensor) -> &[f16] {
    tensor.as_slice().expect("the simulator holds every value as fp16")
}

/// A float operand, in fp16 even if it is a constant of another type.
pub fn operand(call: &Call, name: &str) -> Result<Tensor> {
    let tensor = call.tensor(name)?;
    Ok(if tensor.dtype() == DType::Fp16 { tensor.clone() } else { admit(tensor) })
}

fn kernel(call: &Call, chip: Chip) -> Result<Kernel> {
    let moved: Kernel = |_, call| Ok(call.evaluate()?.remove(0).cast(DType::Fp16));
    Ok(match call.op.kind.as_str() {
        "conv" => products::conv,
        "matmul" => products::matmul,
        "linear" => products::linear,
        "softmax" => reductions::softmax,
        "layer_norm" => reductions::layer_norm,
        "reduce_sum" | "reduce_mean" | "reduce_max" | "reduce_min" => reductions::reduce,
        // An fp32 port is converted as it is read or written.
        "cast" => |_, call| operand(call, "x"),
        _ if rules::is_offset_width_slice(call) && rules::SLICE_SATURATION.applies_to(chip) => |_, call| {
            // The values pass through a format that is 16 times larger (N-SLICE).
            let saturate =
                |half: f16| if half.to_f32().abs() > 4094.0 { f16::INFINITY.copysign(half) } else { half };
            let slice = call.evaluate()?.remove(0).cast(DType::Fp16);
            Ok(Tensor::new(slice.shape(), halves(&slice).iter().copied().map(saturate).collect()))
        },
        kind if layout::is_reshape(kind)
            || layout::is_slice(kind)
            || matches!(kind, "transpose" | "concat") =>
        {
            moved
        }
        kind if elementwise::is_binary(kind) => elementwise::binary,
        kind if tables::is_unary(kind) => elementwise::unary,
        kind => {
            bail!("the engine has no {kind}; run without --as-is to have it rewritten or kept on the host")
        }
    })
}

//! Runs a function op by op. Every float is fp16, and no op makes a NaN or a negative zero.

use std::collections::HashMap;

use anekit_compiler::rules;
use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{Context, Function, Op, OpKind, Result, Tensor, ValueId, f16, not_primitive, reference};

use crate::elementwise::{self, binary, unary};
use crate::fp16::{admit, operand, rounded};
use crate::functions::Unary;
use crate::machine::Machine;
use crate::weights::{self, Constants};
use crate::{late_scales, products, reductions};

/// The largest magnitude that survives a format with four more fraction bits (N-SLICE, R-INT8-RANGE).
pub const SATURATION: f32 = 4094.0;

type Kernel = fn(&Machine, &Call) -> Result<Tensor>;

pub struct Interpreter {
    function: Function,
    /// The kernels that are expanded as they are used.
    compressed: HashMap<ValueId, Compressed>,
    steps: Vec<Step>,
}

struct Step {
    op: usize,
    /// Without one, the result is the exact one, rounded.
    kernel: Option<Kernel>,
    /// Activations above [`SATURATION`] enter as infinity.
    saturates: bool,
    last_uses: Vec<ValueId>,
}

impl Interpreter {
    /// Refuses a function that the chip would.
    pub fn new(mut function: Function, machine: &Machine, constants: &mut Constants) -> Result<Self> {
        rules::enforce(&function, machine.chip)?;
        let flexible = function.values.iter().find(|value| value.ty.tensor().is_none());
        if flexible.is_some() {
            return Err(rules::broken("R-STATIC", "the engine needs every shape fixed"));
        }
        if machine.scales_late {
            late_scales::rewrite(&mut function);
        }
        let saturating = rules::saturating(&function, machine.chip);
        let compressed = constants.bake(&mut function)?;
        let is_weight =
            |value: &ValueId| function[*value].constant.is_some() || compressed.contains_key(value);
        let is_baked = |op: &Op| op.results.first().is_some_and(is_weight);
        let mut needed = vec![false; function.values.len()];
        function.body.outputs.iter().for_each(|output| needed[output.0] = true);
        let mut steps = Vec::new();
        for (index, op) in function.body.ops.iter().enumerate().rev().filter(|(_, op)| !is_baked(op)) {
            let call = Call::new(&function, op);
            call.infer().in_op(&function, op)?;
            steps.push(Step {
                op: index,
                kernel: kernel(&call),
                saturates: op.results.iter().any(|result| saturating.contains(result)),
                last_uses: op
                    .operands()
                    .filter(|value| !std::mem::replace(&mut needed[value.0], true))
                    .collect(),
            });
        }
        steps.reverse();
        Ok(Self { function, compressed, steps })
    }

    pub fn run(&self, machine: &Machine, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let function = &self.function;
        let mut values = vec![None; function.values.len()];
        let mut ports = HashMap::new();
        for (&input, tensor) in function.body.inputs.iter().zip(inputs) {
            let tensor = tensor.reshape(function.ty(input).shape.clone());
            values[input.0] = Some(admit(&tensor));
            ports.insert(input, tensor);
        }
        machine.observer.iter().for_each(|observer| observer.begin());
        for step in &self.steps {
            let op = &function.body.ops[step.op];
            let weight = op.arg("weight");
            if let Some((weight, kernel)) = weight.and_then(|weight| self.compressed.get_key_value(&weight)) {
                values[weight.0].get_or_insert_with(|| weights::expand(&machine.threads, kernel));
            }
            let results = self.step(machine, step, &mut values, &ports).in_op(function, op)?;
            for (result, tensor) in op.results.iter().zip(results) {
                values[result.0] = Some(tensor);
            }
            machine
                .observer
                .iter()
                .for_each(|observer| observer.see(&Call::with_values(function, op, &values)));
            if let Some(kernel) = weight.and_then(|weight| function.constant(weight)) {
                kernel.bytes().release();
            }
            step.last_uses.iter().for_each(|value| values[value.0] = None);
        }
        reference::outputs(function, &values)
    }

    fn step(
        &self,
        machine: &Machine,
        step: &Step,
        values: &mut [Option<Tensor>],
        ports: &HashMap<ValueId, Tensor>,
    ) -> Result<Vec<Tensor>> {
        let op = &self.function.body.ops[step.op];
        let is_product = rules::PRODUCTS.contains(&op.kind);
        let as_it_enters = |operand: ValueId| {
            if step.saturates && !self.compressed.contains_key(&operand) {
                values[operand.0].as_ref().map(saturate)
            } else if is_product {
                // The multipliers read a NaN in a port as a number, sign and all.
                ports.get(&operand).cloned()
            } else {
                None
            }
        };
        let changed: Vec<_> =
            op.operands().filter_map(|operand| Some((operand, as_it_enters(operand)?))).collect();
        // Other readers of these operands must still get them as they were.
        let kept: Vec<_> = changed
            .into_iter()
            .map(|(operand, tensor)| (operand, values[operand.0].replace(tensor)))
            .collect();
        let call = Call::with_values(&self.function, op, values);
        let results = match step.kernel {
            Some(kernel) => vec![kernel(machine, &call)?],
            None => call.evaluate()?.iter().map(rounded).collect(),
        };
        kept.into_iter().rev().for_each(|(operand, tensor)| values[operand.0] = tensor);
        Ok(results)
    }
}

fn saturate(tensor: &Tensor) -> Tensor {
    let limit =
        |&half: &f16| if half.to_f32().abs() > SATURATION { f16::INFINITY.copysign(half) } else { half };
    match tensor.as_slice() {
        Some(halves) => Tensor::new(tensor.shape(), halves.iter().map(limit).collect()),
        None => tensor.clone(),
    }
}

/// The chip's own arithmetic for an op. An op without any is given the exact result, rounded.
fn kernel(call: &Call) -> Option<Kernel> {
    if !call.result_type().dtype.is_float() {
        return None;
    }
    Some(match call.op.kind {
        OpKind::Conv => products::conv,
        OpKind::ConvTranspose => products::conv_transpose,
        OpKind::Matmul => products::matmul,
        OpKind::Linear => products::linear,
        OpKind::Einsum => products::einsum,
        OpKind::ScaledDotProductAttention => products::attention,
        OpKind::Softmax => reductions::softmax,
        OpKind::LayerNorm => reductions::layer_norm,
        OpKind::ReduceSum | OpKind::ReduceMean | OpKind::ReduceMax | OpKind::ReduceMin => reductions::reduce,
        OpKind::ReduceLogSum | OpKind::ReduceLogSumExp => reductions::log_sum,
        // An fp32 port is converted as it is read or written.
        OpKind::Cast => |_, call| operand(call, "x"),
        OpKind::RealDiv => elementwise::divide,
        OpKind::Pow => elementwise::power,
        OpKind::Add => |machine, call| binary(machine, call, |x, y| x + y),
        OpKind::Sub => |machine, call| binary(machine, call, |x, y| x - y),
        OpKind::Mul => |machine, call| binary(machine, call, |x, y| x * y),
        OpKind::Maximum => |machine, call| binary(machine, call, f32::max),
        OpKind::Minimum => |machine, call| binary(machine, call, f32::min),
        OpKind::Abs => |machine, call| unary(machine, call, Unary::Abs),
        OpKind::Relu => |machine, call| unary(machine, call, Unary::Relu),
        OpKind::Square => |machine, call| unary(machine, call, Unary::Square),
        OpKind::Round => |machine, call| unary(machine, call, Unary::Round),
        OpKind::Sigmoid => |machine, call| unary(machine, call, Unary::Sigmoid),
        OpKind::Tanh => |machine, call| unary(machine, call, Unary::Tanh),
        OpKind::Silu => |machine, call| unary(machine, call, Unary::Silu),
        OpKind::Exp2 => |machine, call| unary(machine, call, Unary::Exp2),
        OpKind::Exp => |machine, call| unary(machine, call, Unary::Exp),
        OpKind::Log => |machine, call| unary(machine, call, Unary::Log),
        OpKind::Sqrt => |machine, call| unary(machine, call, Unary::Sqrt),
        OpKind::Rsqrt => |machine, call| unary(machine, call, Unary::Rsqrt),
        OpKind::Inverse => |machine, call| unary(machine, call, Unary::Inverse),
        OpKind::Atan => |machine, call| unary(machine, call, Unary::Atan),
        OpKind::Sin => |machine, call| unary(machine, call, Unary::Sin),
        OpKind::Cos => |machine, call| unary(machine, call, Unary::Cos),
        OpKind::Erf => |machine, call| unary(machine, call, Unary::Erf),
        OpKind::Softplus => |machine, call| unary(machine, call, Unary::Softplus),
        OpKind::Softsign => |machine, call| unary(machine, call, Unary::Softsign),
        OpKind::Gelu => elementwise::gelu,
        // These only move or compare elements, or nobody has published how the chip rounds them, or no chip has them.
        OpKind::Identity
        | OpKind::Sign
        | OpKind::Ceil
        | OpKind::Floor
        | OpKind::Tan
        | OpKind::Asin
        | OpKind::Acos
        | OpKind::Sinh
        | OpKind::Cosh
        | OpKind::Atanh
        | OpKind::FloorDiv
        | OpKind::Mod
        | OpKind::Clip
        | OpKind::LeakyRelu
        | OpKind::Equal
        | OpKind::NotEqual
        | OpKind::Less
        | OpKind::LessEqual
        | OpKind::Greater
        | OpKind::GreaterEqual
        | OpKind::LogicalAnd
        | OpKind::LogicalOr
        | OpKind::LogicalXor
        | OpKind::LogicalNot
        | OpKind::Select
        | OpKind::MaxPool
        | OpKind::AvgPool
        | OpKind::PoolGrad
        | OpKind::Unfold
        | OpKind::UnfoldGrad
        | OpKind::UpsampleNearestNeighbor
        | OpKind::UpsampleBilinear
        | OpKind::ResizeNearestNeighbor
        | OpKind::ResizeBilinear
        | OpKind::Resize
        | OpKind::Resample
        | OpKind::Det
        | OpKind::ReduceProd
        | OpKind::ReduceL2Norm
        | OpKind::RmsNorm
        | OpKind::Cumsum
        | OpKind::ReduceArgmax
        | OpKind::ReduceArgmin
        | OpKind::Argsort
        | OpKind::Topk
        | OpKind::Reshape
        | OpKind::ExpandDims
        | OpKind::Squeeze
        | OpKind::Transpose
        | OpKind::SliceBySize
        | OpKind::SliceByIndex
        | OpKind::Crop
        | OpKind::Concat
        | OpKind::Pad
        | OpKind::Tile
        | OpKind::SlidingWindows
        | OpKind::BandPart
        | OpKind::ReverseSequence
        | OpKind::SliceUpdate
        | OpKind::Gather
        | OpKind::GatherAlongAxis
        | OpKind::GatherNd
        | OpKind::Scatter
        | OpKind::ScatterAlongAxis
        | OpKind::ScatterNd
        | OpKind::Shape
        | OpKind::Fill
        | OpKind::Range1d
        | OpKind::OneHot
        | OpKind::NonZero
        | OpKind::Cond
        | OpKind::WhileLoop
        | OpKind::ReadState
        | OpKind::WriteState
        | OpKind::Quantize
        | OpKind::Dequantize
        | OpKind::DynamicRound
        | OpKind::BlockRound
        | OpKind::ConstexprAffineDequantize
        | OpKind::ConstexprBlockwiseShiftScale
        | OpKind::ConstexprCast
        | OpKind::ConstexprLutToDense
        | OpKind::ConstexprSparseToDense
        | OpKind::ConstexprLutToSparse
        | OpKind::ConstexprSparseBlockwiseShiftScale
        | OpKind::Rope
        | OpKind::CacheWrite
        | OpKind::ShortConv
        | OpKind::DeltaRule
        | OpKind::Attention
        | OpKind::CrossEntropy
        | OpKind::CrossEntropyGrad
        | OpKind::ActivationGrad
        | OpKind::NormGrad
        | not_primitive!() => return None,
    })
}

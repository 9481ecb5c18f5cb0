//! A chip that sums a compressed weight's codes first, and applies each output channel's scale afterwards.

use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::Source;
use anekit_mil::{DType, Function, Literal, Op, Result, Tensor, ValueId, text};

const SCALED: [&str; 2] = ["constexpr_affine_dequantize", "constexpr_blockwise_shift_scale"];

/// Turns each convolution by scaled codes into one by the bare codes, and a multiplication. It expects one scale
/// for each output channel, and each weight to be used once.
pub fn rewrite(source: &Source) -> Result<Source> {
    let mut program = text::parse(&source.text)?;
    blob::load(&mut program, |_| Ok(source.weights.clone()))?;
    for function in &mut program.functions {
        for op in std::mem::take(&mut function.body.ops) {
            append(function, op);
        }
    }
    let weights = blob::store(&mut program, WEIGHT_FILE, |tensor| tensor.count() > 16);
    Ok(Source { text: text::print(&program), weights })
}

fn append(function: &mut Function, mut op: Op) {
    let Some(scales) = op.arg("weight").and_then(|weight| take_scales(function, weight)) else {
        return function.body.ops.push(op);
    };
    let result = op.results[0];
    let sum =
        function.add_value(format!("{}_codes", function[result].name), function[result].ty.clone(), None);
    let factor = inline(function, scales.reshape([1, scales.count(), 1, 1]));
    let arguments = vec![("x".into(), vec![sum]), ("y".into(), vec![factor])];
    let scaling = Op::new("mul", arguments, vec![result], op.origin.clone());
    op.results = vec![sum];
    function.body.ops.extend([op, scaling]);
}

/// Leaves ones in their place.
fn take_scales(function: &mut Function, weight: ValueId) -> Option<Tensor> {
    let is_maker = |op: &Op| op.results == [weight] && SCALED.contains(&op.kind.as_str());
    let maker = function.body.ops.iter().position(is_maker)?;
    let old = function.body.ops[maker].arg("scale")?;
    let scales = function.constant(old)?.clone();
    let ones = inline(function, Tensor::new(scales.shape(), vec![1f32; scales.count()]).cast(DType::Fp16));
    function.body.ops[maker].replace_operands(&|value| if value == old { ones } else { value });
    Some(scales)
}

fn inline(function: &mut Function, tensor: Tensor) -> ValueId {
    function.add_value(String::new(), tensor.ty().clone().into(), Some(Literal::Tensor(tensor)))
}

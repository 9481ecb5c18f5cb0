//! Chains of elementwise ops, casts and logic.

use anekit_mil::{DType, OpKind, Tensor, TensorType, ValueId, args};

use crate::case::{Case, compare, compare_some};

#[test]
fn functions_of_one_number_and_selection() {
    compare(|case| {
        let shape = [case.size(3), case.size(3000)];
        let x = case.input(&shape);
        let other = case.input(&shape[1..]);
        let y = case.builder.op(OpKind::Exp, args![x = x])?;
        match case.pick(&[
            OpKind::Abs,
            OpKind::Square,
            OpKind::Sqrt,
            OpKind::Rsqrt,
            OpKind::Inverse,
            OpKind::Log,
            OpKind::Sin,
            OpKind::Cos,
            OpKind::Erf,
            OpKind::Softplus,
            OpKind::Softsign,
            OpKind::Exp2,
            OpKind::Atan,
            OpKind::Gelu,
            OpKind::Pow,
            OpKind::Select,
        ]) {
            OpKind::Gelu => case.builder.op(OpKind::Gelu, args![x = x, mode = "SIGMOID_APPROXIMATION"]),
            OpKind::Pow => case.builder.op(OpKind::Pow, args![x = y, y = [2f32, 3.0, -0.7][shape[0] - 1]]),
            OpKind::Select => {
                let cond = case.builder.op(OpKind::Less, args![x = other, y = 0f32])?;
                case.builder.op(OpKind::Select, args![cond = cond, a = 7f32, b = x])
            }
            kind => case.builder.op(kind, args![x = y]),
        }
    });
}

#[test]
fn broadcasting_arithmetic_and_activations() {
    compare(|case| {
        let full = [case.size(3), case.size(4), case.size(40)];
        let shapes =
            [(); 2].map(|_| full.map(|extent| case.pick(&[extent, extent, 1]))[case.size(4) - 1..].to_vec());
        let x = case.input(&shapes[0]);
        let y = case.input(&shapes[1]);
        let kind = case.pick(&[OpKind::Add, OpKind::Sub, OpKind::Mul, OpKind::RealDiv]);
        let x = case.builder.op(OpKind::Gelu, args![x = x, mode = "TANH_APPROXIMATION"])?;
        let y = case.builder.op(OpKind::Exp, args![x = y])?;
        case.builder.op(kind, args![x = x, y = y])
    });
}

#[test]
fn activations_far_from_zero() {
    compare_some(24, |case| {
        let scale = case.pick(&[8f32, 120.0, 1e30]);
        let x = case.input(&[2000]);
        let x = case.builder.op(OpKind::Mul, args![x = x, y = scale])?;
        let kind = case.pick(&[OpKind::Silu, OpKind::Sigmoid, OpKind::Gelu]);
        case.builder.op(kind, args![x = x])
    });
}

#[test]
fn chains_that_branch_and_join() {
    compare_some(200, |case| {
        let shape = [case.size(3), case.size(90), case.size(40)];
        let mut values = vec![case.input(&shape)];
        if case.size(2) == 1 {
            let weight = case.weight(&[shape[2], shape[2]]);
            values[0] = case.builder.op(OpKind::Linear, args![x = values[0], weight = weight])?;
        }
        for _ in 0..case.size(20) {
            let recent = &values[values.len().saturating_sub(3)..];
            let x = case.pick(recent);
            let narrower = case.narrower(&shape);
            let y = match case.size(3) {
                1 => case.pick(recent),
                2 => case.input(&narrower),
                _ => case.builder.tensor(Tensor::scalar(0.75f32)),
            };
            let (x, y) = case.pick(&[(x, y), (y, x)]);
            let kind = case.pick(&[OpKind::Add, OpKind::Sub, OpKind::Mul, OpKind::Maximum]);
            let mut value = case.builder.op(kind, args![x = x, y = y])?;
            if case.size(2) == 1 {
                value = case.builder.op(OpKind::Tanh, args![x = value])?;
            }
            values.push(value);
        }
        let last = values[values.len() - 1];
        let earlier = case.pick(&values);
        case.builder.op(OpKind::Add, args![x = last, y = earlier])
    });
}

#[test]
fn hard_swishes_in_each_spelling() {
    compare(|case| {
        let count = case.size(3000);
        let x = case.input(&[count]);
        let x = case.builder.op(OpKind::Mul, args![x = x, y = 5f32])?;
        let mut gate = x;
        if case.size(2) == 1 {
            gate = case.builder.op(OpKind::Mul, args![x = gate, y = 0.2f32])?;
        }
        gate = case.builder.op(OpKind::Add, args![x = gate, y = 0.5f32])?;
        gate = case.builder.op(OpKind::Clip, args![x = gate, alpha = 0f32, beta = 1f32])?;
        let mut y = case.builder.op(OpKind::Mul, args![x = x, y = gate])?;
        for kind in [OpKind::RealDiv, OpKind::Mul, OpKind::Sub] {
            if case.size(2) == 1 {
                y = case.builder.op(kind, args![x = y, y = 6f32])?;
            }
        }
        let other = case.pick(&[x, y, gate]);
        case.builder.op(OpKind::Add, args![x = y, y = other])
    });
}

/// Quarters from `-most` to `most`, as nearly as the type holds them.
fn numbers(case: &mut Case, dtype: DType, shape: &[usize], most: f64) -> ValueId {
    let numbers = case.tensor(shape).to_f64().into_iter().map(|x| (4.0 * most * x).round() / 4.0);
    case.given(Tensor::from_numbers(TensorType::new(dtype, shape), numbers))
}

#[test]
fn casts_and_rounding() {
    use DType::{Bool, Fp16, Fp32, Int8, Int16, Int32, Int64, UInt8};
    compare_some(200, |case| {
        let dtypes = [Fp32, Fp32, Fp16, Int8, UInt8, Int16, Int32, Int64, Bool];
        let dtype = case.pick(&dtypes);
        let count = case.size(9000);
        let mut y = numbers(case, dtype, &[count], 300.0);
        if dtype == Fp32 {
            y = case.builder.op(OpKind::Mul, args![x = y, y = 17f32])?;
            let kind =
                case.pick(&[OpKind::Floor, OpKind::Ceil, OpKind::Round, OpKind::Sign, OpKind::Identity]);
            y = case.builder.op(kind, args![x = y])?;
        }
        for _ in 0..case.size(2) {
            let dtype = case.pick(&dtypes);
            y = case.builder.op(OpKind::Cast, args![x = y, dtype = dtype.name()])?;
        }
        Ok(y)
    });
}

#[test]
fn comparisons_logic_and_integer_arithmetic() {
    use OpKind::{Add, Equal, Greater, GreaterEqual, Less, LessEqual, Mul, NotEqual, Sub};
    compare_some(200, |case| {
        let full = [case.size(3), case.size(60), case.size(80)];
        let dtype = case.pick(&[DType::Fp32, DType::Int32, DType::Int64]);
        let operand = |case: &mut Case| {
            let shape = case.narrower(&full);
            numbers(case, dtype, &shape, 3.0)
        };
        let operands = args![x = operand(case), y = operand(case)];
        let kind = case.pick(&[Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual, Add, Sub, Mul]);
        let y = case.builder.op(kind, operands)?;
        if case.builder.ty(y).dtype != DType::Bool {
            return Ok(y);
        }
        let operands = args![x = operand(case), y = operand(case)];
        let other = case.builder.op(Less, operands)?;
        let other = case.builder.op(OpKind::LogicalNot, args![x = other])?;
        let kind = case.pick(&[OpKind::LogicalAnd, OpKind::LogicalOr, OpKind::LogicalXor]);
        case.builder.op(kind, args![x = y, y = other])
    });
}

#[test]
fn static_quantisation() {
    compare(|case| {
        let dtype = case.pick(&[DType::UInt8, DType::Int8, DType::Int16]);
        let zero = Tensor::from_numbers(TensorType::new(dtype, []), [case.size(100) as f64]);
        let count = case.size(9000);
        let x = case.input(&[count]);
        let operands =
            args![input = x, scale = 0.005f32, zero_point = zero.clone(), output_dtype = dtype.name()];
        let mut codes = case.builder.op(OpKind::Quantize, operands)?;
        match case.size(3) {
            1 => return Ok(codes),
            2 => codes = case.builder.op(OpKind::Tile, args![x = codes, reps = [2]])?,
            _ => {}
        }
        case.builder.op(OpKind::Dequantize, args![input = codes, scale = 0.01f32, zero_point = zero])
    });
}

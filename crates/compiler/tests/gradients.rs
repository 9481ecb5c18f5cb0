//! Every gradient rule against finite differences of the plain evaluation.

use anekit_compiler::autodiff::differentiate;
use anekit_compiler::{Chip, PlanOptions, plan};
use anekit_mil::{Arg, Builder, DType, Function, OpKind, Tensor, TensorType, args, reference};

/// Distinct numbers from 0.2 to 1.2 in magnitude, so that no step crosses a kink or a tie.
fn numbers(shape: &[usize], salt: usize, signed: bool) -> Tensor {
    let number = |at: usize| {
        (0.2 + ((at + salt) * 37 % 101) as f32 / 101.0)
            * if signed && (at + salt).is_multiple_of(3) { -1.0 } else { 1.0 }
    };
    Tensor::new(shape, (0..shape.iter().product()).map(number).collect())
}

/// The loss is a weighted sum of one op's result; each of `inputs` is a parameter.
fn objective<'a>(
    kind: OpKind,
    inputs: &[(&'a str, &[usize])],
    mut operands: Vec<(&'a str, Arg)>,
) -> Function {
    let mut builder = Builder::new("main");
    let ids: Vec<_> = inputs
        .iter()
        .map(|(name, shape)| builder.input(name, TensorType::new(DType::Fp32, *shape)).unwrap())
        .collect();
    match kind {
        OpKind::Concat => operands.extend(args![values = ids]),
        _ => operands.extend(inputs.iter().zip(ids).map(|((name, _), id)| (*name, id.into()))),
    }
    let y = builder.op(kind, operands).unwrap();
    let weighted =
        builder.op(OpKind::Mul, args![x = y, y = numbers(&builder.ty(y).shape.clone(), 50, true)]).unwrap();
    let loss = builder.op(OpKind::ReduceSum, args![x = weighted]).unwrap();
    builder.output("loss", loss).unwrap();
    builder.finish()
}

fn check(kind: OpKind, inputs: &[(&str, &[usize])], operands: Vec<(&str, Arg)>) {
    const STEP: f32 = 4e-3;
    let function = objective(kind, inputs, operands);
    let signed = ![OpKind::Log, OpKind::Sqrt, OpKind::Rsqrt, OpKind::Pow].contains(&kind);
    let values: Vec<_> =
        inputs.iter().enumerate().map(|(index, (_, shape))| numbers(shape, 7 * index, signed)).collect();
    let backward =
        differentiate(&function, &inputs.iter().map(|(name, _)| *name).collect::<Vec<_>>()).unwrap();
    let run = |function: &Function, values: &[Tensor]| {
        reference::evaluate(function, values, &mut Default::default()).unwrap()
    };
    let results = run(&backward, &[&values[..], &[Tensor::scalar(2f32)]].concat());
    assert!(
        (results[0].to_f32()[0] - run(&function, &values)[0].to_f32()[0]).abs() < 1e-4,
        "{kind}: the loss changed"
    );
    for (index, gradient) in results[1..].iter().enumerate() {
        assert_eq!(gradient.shape(), inputs[index].1);
        for (at, doubled) in gradient.to_f32().iter().enumerate() {
            let loss = |step: f32| {
                let mut values = values.clone();
                let mut moved = values[index].to_f32().into_owned();
                moved[at] += step;
                values[index] = Tensor::new(inputs[index].1, moved);
                run(&function, &values)[0].to_f32()[0]
            };
            let slope = (loss(STEP) - loss(-STEP)) / (2.0 * STEP);
            assert!(
                (doubled / 2.0 - slope).abs() < 3e-3 * (1.0 + slope.abs()),
                "{kind}, {} at {at}: {doubled} / 2 for {slope}",
                inputs[index].0
            );
        }
    }
}

#[test]
fn elementwise() {
    for kind in [
        OpKind::Relu,
        OpKind::Silu,
        OpKind::Gelu,
        OpKind::Tanh,
        OpKind::Sigmoid,
        OpKind::Softplus,
        OpKind::Exp,
        OpKind::Log,
        OpKind::Sqrt,
        OpKind::Square,
        OpKind::Identity,
    ] {
        check(kind, &[("x", &[2, 5])], vec![]);
    }
    for kind in [OpKind::Abs, OpKind::Sin, OpKind::Cos, OpKind::Erf, OpKind::Rsqrt, OpKind::Inverse] {
        check(kind, &[("x", &[2, 5])], vec![]);
    }
    for kind in [OpKind::Exp2, OpKind::Sinh, OpKind::Cosh, OpKind::Tan, OpKind::Atan, OpKind::Softsign] {
        check(kind, &[("x", &[2, 5])], vec![]);
    }
    // These need numbers below 1, which the first two are.
    for kind in [OpKind::Asin, OpKind::Acos, OpKind::Atanh, OpKind::Floor, OpKind::Sign] {
        check(kind, &[("x", &[2])], vec![]);
    }
    check(OpKind::Pow, &[("x", &[2, 3]), ("y", &[3])], vec![]);
    for mode in ["TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"] {
        check(OpKind::Gelu, &[("x", &[9])], args![mode = mode]);
    }
    for exponent in [2f32, -0.5, 3.0].into_iter() {
        check(OpKind::Pow, &[("x", &[5])], args![y = exponent]);
    }
    check(OpKind::Cast, &[("x", &[5])], args![dtype = "fp32"]);
    for kind in [OpKind::Add, OpKind::Sub, OpKind::Mul, OpKind::RealDiv, OpKind::Maximum, OpKind::Minimum] {
        check(kind, &[("x", &[2, 1, 3]), ("y", &[4, 1])], vec![]);
    }
}

#[test]
fn pieces_and_choices() {
    check(OpKind::Clip, &[("x", &[2, 5])], args![alpha = -0.1f32, beta = 2f32]);
    for alpha in [0.25f32, 3.0].into_iter() {
        check(OpKind::LeakyRelu, &[("x", &[9])], args![alpha = alpha]);
    }
    check(OpKind::Pad, &[("x", &[2, 3])], args![pad = [1, 0, 0, 2]]);
    check(OpKind::ReduceLogSumExp, &[("x", &[2, 3])], args![axes = [0]]);
    let cond = Tensor::new([3], vec![1, 0, 1]).cast(DType::Bool);
    check(OpKind::Select, &[("a", &[2, 3]), ("b", &[1])], args![cond = cond]);
}

#[test]
fn products() {
    check(OpKind::Linear, &[("x", &[2, 3, 4]), ("weight", &[5, 4]), ("bias", &[5])], vec![]);
    check(OpKind::Linear, &[("x", &[4])], args![weight = numbers(&[5, 4], 3, true).cast(DType::Bf16)]);
    for (transpose_x, transpose_y) in [(false, false), (false, true), (true, false), (true, true)] {
        let x = if transpose_x { [2, 1, 4, 3] } else { [2, 1, 3, 4] };
        let y = if transpose_y { [2, 5, 4] } else { [2, 4, 5] };
        check(
            OpKind::Matmul,
            &[("x", &x), ("y", &y)],
            args![transpose_x = transpose_x, transpose_y = transpose_y],
        );
    }
    check(OpKind::Matmul, &[("x", &[4]), ("y", &[4, 2])], vec![]);
    check(OpKind::Matmul, &[("x", &[3, 4]), ("y", &[4])], vec![]);
}

#[test]
fn convolution_and_pooling() {
    check(
        OpKind::Conv,
        &[("x", &[2, 2, 4, 4]), ("weight", &[3, 2, 3, 2]), ("bias", &[3])],
        args![pad_type = "same"],
    );
    check(
        OpKind::Conv,
        &[("x", &[2, 4, 7]), ("weight", &[6, 2, 2]), ("bias", &[6])],
        args![groups = 2, strides = [2], dilations = [2]],
    );
    let window = || args![kernel_sizes = [2, 3], strides = [1, 2], pad_type = "same"];
    check(OpKind::MaxPool, &[("x", &[2, 2, 4, 5])], window());
    check(OpKind::AvgPool, &[("x", &[2, 2, 4, 5])], window());
    check(
        OpKind::AvgPool,
        &[("x", &[1, 2, 4, 5])],
        [window(), args![exclude_padding_from_average = true]].concat(),
    );
}

#[test]
fn convolutions_of_every_kind() {
    let strided = || args![strides = [2, 3], dilations = [2, 1], pad_type = "custom", pad = [1, 2, 0, 1]];
    let image = ("x", &[2, 2, 5, 7][..]);
    check(OpKind::Conv, &[image, ("weight", &[3, 2, 2, 2])], strided());
    check(
        OpKind::Conv,
        &[image, ("weight", &[2, 1, 3, 2]), ("bias", &[2])],
        [strided(), args![groups = 2]].concat(),
    );
    check(OpKind::Conv, &[image], [strided(), args![weight = numbers(&[3, 2, 2, 2], 5, true)]].concat());
    check(OpKind::Conv, &[("x", &[1, 1, 20]), ("weight", &[2, 1, 17])], vec![]);

    let small = ("x", &[2, 2, 2, 3][..]);
    check(
        OpKind::ConvTranspose,
        &[small, ("weight", &[2, 3, 2, 2]), ("bias", &[3])],
        args![strides = [2, 2]],
    );
    check(
        OpKind::ConvTranspose,
        &[small, ("weight", &[2, 2, 3, 2])],
        [strided(), args![groups = 2]].concat(),
    );
    let longer = args![strides = [2], pad_type = "custom", pad = [1, 1], output_shape = [1, 1, 6]];
    check(OpKind::ConvTranspose, &[("x", &[1, 2, 3]), ("weight", &[2, 1, 3]), ("bias", &[1])], longer);
}

#[test]
fn pools_that_overhang() {
    for kind in [OpKind::MaxPool, OpKind::AvgPool] {
        check(kind, &[("x", &[1, 2, 8])], args![kernel_sizes = [3], strides = [2], ceil_mode = true]);
        check(kind, &[("x", &[1, 1, 7, 5])], args![kernel_sizes = [2, 2], strides = [3, 2]]);
    }
}

#[test]
fn resizing() {
    let image = [("x", &[1, 2, 3, 4][..])];
    let factors = || args![scale_factor_height = 2, scale_factor_width = 3];
    check(OpKind::UpsampleNearestNeighbor, &image, factors());
    for aligned in [false, true] {
        check(OpKind::UpsampleBilinear, &image, [factors(), args![align_corners = aligned]].concat());
    }
    for kind in [OpKind::ResizeBilinear, OpKind::ResizeNearestNeighbor] {
        check(kind, &image, args![target_size_height = 5, target_size_width = 3]);
    }
}

#[test]
fn copies_and_indices() {
    let x = [("x", &[3, 5][..])];
    check(OpKind::SliceByIndex, &x, args![begin = [0, 1], end = [3, 5], stride = [2, 3]]);
    check(
        OpKind::SliceByIndex,
        &x,
        args![begin = [2, 4], end = [0, 0], stride = Tensor::new([2], vec![-1, -2])],
    );
    check(OpKind::Tile, &x, args![reps = [2, 3]]);
    check(OpKind::BandPart, &x, args![lower = 1, upper = 0]);
    check(OpKind::Cumsum, &x, args![axis = 1, exclusive = true]);
    check(OpKind::ReduceL2Norm, &x, args![axes = [1]]);
    for mode in ["reflect", "replicate"] {
        check(OpKind::Pad, &x, args![pad = [1, 0, 2, 1], mode = mode]);
    }
    let indices = || args![indices = Tensor::new([3, 2], vec![2, 0, 1, 4, 0, 3])];
    check(OpKind::GatherAlongAxis, &x, [indices(), args![axis = 1]].concat());
    check(OpKind::GatherNd, &x, indices());
    for mode in ["add", "update"] {
        let along = [indices(), args![axis = 1, mode = mode]].concat();
        check(OpKind::ScatterAlongAxis, &[("data", &[3, 5]), ("updates", &[3, 2])], along);
        check(
            OpKind::ScatterNd,
            &[("data", &[3, 5]), ("updates", &[3])],
            [indices(), args![mode = mode]].concat(),
        );
    }
}

#[test]
fn reductions_norms_and_the_loss() {
    check(OpKind::ReduceSum, &[("x", &[2, 3, 4])], args![axes = [0, 2]]);
    check(OpKind::ReduceMean, &[("x", &[2, 3, 4])], args![axes = [1], keep_dims = true]);
    check(OpKind::ReduceMax, &[("x", &[2, 3, 4])], args![axes = [0, 2]]);
    check(OpKind::ReduceMin, &[("x", &[2, 3, 4])], args![axes = [1]]);
    check(OpKind::Softmax, &[("x", &[2, 3, 4])], args![axis = 1]);
    check(OpKind::RmsNorm, &[("x", &[3, 6]), ("gamma", &[6])], args![axes = [1], epsilon = 0.1f32]);
    check(
        OpKind::LayerNorm,
        &[("x", &[2, 3, 4]), ("gamma", &[2, 4]), ("beta", &[2, 4])],
        args![axes = [0, 2]],
    );
    check(OpKind::CrossEntropy, &[("logits", &[3, 5])], args![targets = Tensor::new([3], vec![4, -1, 0])]);
}

#[test]
fn movement() {
    check(OpKind::Reshape, &[("x", &[2, 6])], args![shape = [3, 4]]);
    check(OpKind::ExpandDims, &[("x", &[2, 3])], args![axes = [1]]);
    check(OpKind::Squeeze, &[("x", &[2, 1])], vec![]);
    check(OpKind::Transpose, &[("x", &[2, 3, 4])], args![perm = [1, 2, 0]]);
    check(OpKind::SliceBySize, &[("x", &[4, 5])], args![begin = [1, 0], size = [2, 3]]);
    check(
        OpKind::SliceByIndex,
        &[("x", &[4, 5])],
        args![begin = [3, 1], end = [4, 5], squeeze_mask = [1, 0]],
    );
    check(OpKind::Concat, &[("a", &[2, 1]), ("b", &[2, 3])], args![axis = 1]);
    check(
        OpKind::Gather,
        &[("x", &[2, 4, 3])],
        args![indices = Tensor::new([1, 3], vec![2, -1, 2]), axis = 1],
    );
    check(
        OpKind::Rope,
        &[("x", &[1, 3, 8])],
        args![cos = numbers(&[1, 3, 4], 1, true), sin = numbers(&[1, 3, 4], 2, true)],
    );
    check(
        OpKind::Rope,
        &[("x", &[1, 3, 12])],
        args![cos = numbers(&[1, 3, 6], 1, true), sin = numbers(&[1, 3, 6], 2, true), channels = 4],
    );
}

#[test]
fn determinants() {
    for shape in [&[1, 1][..], &[2, 2], &[2, 3, 3], &[2, 1, 4, 4]] {
        check(OpKind::Det, &[("x", shape)], vec![]);
    }
}

#[test]
fn the_gradient_of_a_determinant_is_pytorchs_and_fits_the_engine() {
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp32, [3, 3])).unwrap();
    let loss = builder.op(OpKind::Det, args![x = x]).unwrap();
    builder.output("loss", loss).unwrap();
    let backward = differentiate(&builder.finish(), &["x"]).unwrap();

    // The expected numbers are those of `torch.linalg.det` and its `backward`.
    let x = Tensor::new([3, 3], vec![0.5f32, -1.0, 2.0, 1.5, 0.25, -0.75, -2.0, 1.0, 3.0]);
    let results =
        reference::evaluate(&backward, &[x, Tensor::scalar(1f32)], &mut Default::default()).unwrap();
    assert_eq!(*results[0].to_f32(), [7.75]);
    assert_eq!(*results[1].to_f32(), [1.5, -3.0, 2.0, 5.0, 5.5, 1.5, 0.25, 3.375, 1.625]);

    let options = PlanOptions { force_engine: true, training: true, ..PlanOptions::new(Chip::base(4)) };
    let plan = plan(&[backward], &options).unwrap();
    let on_host: Vec<_> = plan.entries[0].host_ops().collect();
    assert!(on_host.is_empty(), "{on_host:?}");
}

#[test]
fn an_op_without_a_gradient_is_named() {
    let message = differentiate(&objective(OpKind::ReduceProd, &[("x", &[3])], vec![]), &["x"])
        .unwrap_err()
        .to_string();
    assert!(message.contains("`reduce_prod` has no gradient"), "{message}");
}

#[test]
fn attention() {
    let cross = [("query", &[2, 2, 3][..]), ("key", &[4, 3]), ("value", &[2, 4, 2]), ("mask", &[2, 1, 4])];
    check(OpKind::Attention, &cross, vec![]);
    let grouped =
        [("query", &[2, 3, 8][..]), ("key", &[2, 3, 4]), ("value", &[1, 3, 4]), ("mask", &[4, 1, 3])];
    check(OpKind::Attention, &grouped, args![heads = 4]);
    check(OpKind::Attention, &grouped[..3], args![heads = 4, causal = true, window = 2, scale = 0.9f32]);
}

//! Each rewrite must leave the ops expected, and results equal to plain evaluation of the graph as written.

use anekit_mil::reference::{States, evaluate};
use anekit_mil::text::{parse, print};
use anekit_mil::{Builder, OpKind, Program, Tensor, args, verify};
use rand::{Rng, SeedableRng};

use super::*;

fn random(shape: &[usize], seed: u64) -> Tensor {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    Tensor::new(shape, (0..shape.iter().product()).map(|_| random.random_range(0.25f32..2.0)).collect())
}

fn kinds(function: &Function) -> String {
    function.computations().map(|op| op.kind.name()).collect::<Vec<_>>().join(" ")
}

fn assert_simplifies(function: &Function, arguments: &[Tensor], expected: &str) {
    let fixed = fix_shapes(function, &[]).unwrap();
    assert_eq!(kinds(&fixed), expected);
    verify(&parse(&print(&Program::new(vec![fixed.clone()]))).unwrap().functions[0]).unwrap();
    let [before, after] =
        [function, &fixed].map(|function| evaluate(function, arguments, &mut States::new()).unwrap());
    for (before, after) in before.iter().zip(&after) {
        assert_eq!(before.ty(), after.ty());
        let is_close =
            before.to_f64().iter().zip(after.to_f64()).all(|(a, b)| (a - b).abs() <= 1e-4 * a.abs().max(1.0));
        assert!(is_close, "{expected}: {before:?} became {after:?}");
    }
}

/// Builds a formula in postfix over `x`, `[2, 4, 3, 6]`. `channels`, `columns` and `plane` are constants.
fn formula(words: &str) -> Result<Function> {
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp32, [2, 4, 3, 6]))?;
    let mut stack: Vec<ValueId> = Vec::new();
    for (seed, word) in (0..).zip(words.split_whitespace()) {
        let mut pop = || stack.pop().unwrap();
        let value = match word {
            "x" => x,
            "channels" => builder.tensor(random(&[4, 1, 1], seed)),
            "columns" => builder.tensor(random(&[6], seed)),
            "plane" => builder.tensor(random(&[3, 6], seed)),
            "matrix" => builder.tensor(random(&[6, 6], seed)),
            "again" => *stack.last().unwrap(),
            "add" | "sub" | "mul" | "real_div" | "pow" | "matmul" => {
                builder.op(OpKind::from_name(word), args![y = pop(), x = pop()])?
            }
            "reduce_mean" | "reduce_sum" => {
                builder.op(OpKind::from_name(word), args![x = pop(), axes = [3], keep_dims = true])?
            }
            "conv" | "conv_transpose" => builder.op(
                OpKind::from_name(word),
                args![x = pop(), weight = random(&[4, 2, 1, 1], seed), groups = 2],
            )?,
            "batch_norm" => builder.op(
                OpKind::from_name(word),
                args![x = pop(), mean = random(&[4], 1), variance = random(&[4], 2), gamma = random(&[4], 3)],
            )?,
            "transpose" => builder.op(OpKind::from_name(word), args![x = pop(), perm = [1, 2, 0, 3]])?,
            "fp16" | "fp32" | "fp64" => builder.op(OpKind::Cast, args![x = pop(), dtype = word])?,
            _ => match word.parse::<f32>() {
                Ok(number) => builder.tensor(Tensor::scalar(number)),
                Err(_) => builder.op(OpKind::from_name(word), args![x = pop()])?,
            },
        };
        stack.push(value);
    }
    builder.output("y", stack[0])?;
    Ok(builder.finish())
}

#[test]
fn spelt_out_forms_come_back_whole_and_near_misses_do_not() {
    let centred = "x x reduce_mean sub";
    let layer_norm =
        format!("{centred} again 2 pow reduce_mean 1e-3 add sqrt real_div columns mul columns add");
    let cases = [
        (layer_norm.as_str(), "layer_norm"),
        ("x x x mul reduce_sum 0.16666667 mul 0.5 add -0.5 pow mul columns mul", "rms_norm"),
        ("x x square reduce_mean rsqrt mul plane mul", "rms_norm mul"),
        ("x x square reduce_sum rsqrt mul", "square reduce_sum rsqrt mul"),
        ("x x 1.4142135 real_div erf 1 add mul 0.5 mul", "gelu"),
        ("x 0.5 mul x x 3 pow 0.044715 mul add 0.7978846 mul tanh 1 add mul", "gelu"),
        ("x x 1.5 real_div erf 1 add mul 0.5 mul", "real_div erf add mul mul"),
        ("x 1.702 mul sigmoid x mul", "gelu"),
        ("x x sigmoid mul", "silu"),
        ("x exp x sigmoid mul", "exp sigmoid mul"),
        ("x softmax log", "reduce_log_sum_exp sub"),
        ("x exp 1 add log", "softplus"),
        ("x conv batch_norm", "conv"),
        ("x conv_transpose channels real_div channels sub", "conv_transpose"),
        ("x conv columns mul", "conv mul"),
        ("x conv again channels mul add", "conv mul add"),
        ("x matrix matmul columns add 0.125 mul", "linear"),
        ("x transpose transpose transpose relu", "relu"),
        ("x fp64 fp32 identity relu", "relu"),
        ("x fp16 fp32", "cast cast"),
        ("x plane columns add mul", "mul"),
    ];
    for (words, expected) in cases {
        assert_simplifies(&formula(words).unwrap(), &[random(&[2, 4, 3, 6], 99)], expected);
    }
}

fn function(signature: &str, body: &str) -> Function {
    parse(&format!("program(1.3) {{ func main<ios18>({signature}) {{\n{body}; }}"))
        .unwrap()
        .functions
        .remove(0)
}

fn doubling(limit: &str) -> Function {
    let body = format!(
        "int32 n, fp32 y = while_loop(loop_vars = (int32(0), x))
            (int32 i, fp32 v) {{ bool goes_on = less(x = i, y = {limit}); }} -> (goes_on)
            (int32 i, fp32 v) {{ int32 j = add(x = i, y = step); fp32 w = add(x = v, y = v); }} -> (j, w);
        }} -> (y, n)"
    );
    function("fp32 x, int32 count", &format!("int32 step = const()[val = int32(1)]; {body}"))
}

#[test]
fn a_loop_is_unrolled_only_if_constants_end_it() {
    let arguments = [Tensor::scalar(1.5f32), Tensor::scalar(4)];
    assert_simplifies(&doubling("int32(3)"), &arguments, "add add add");
    assert_simplifies(&doubling("int32(0)"), &arguments, "identity");
    assert_simplifies(&doubling("count"), &arguments, "while_loop");
    let run = |count: i32| {
        evaluate(&doubling("count"), &[arguments[0].clone(), Tensor::scalar(count)], &mut States::new())
    };
    assert_eq!(run(4).unwrap(), [Tensor::scalar(24f32), Tensor::scalar(4)]);
    assert!(run(i32::MAX).unwrap_err().to_string().contains("has not ended after 100000 iterations"));
}

#[test]
fn names_and_origins_survive() {
    let body = "tensor<fp32, [?, 2]> bent = elu(x = x, alpha = fp32(1));\ntensor<fp32, [?, 2]> y = tanh(x = bent);\n} -> (y, x, y)";
    let fixed = fix_shapes(&function("tensor<fp32, [?, 2]> x", body), &[("x", &[5, 2])]).unwrap();
    let ops: Vec<_> = fixed.computations().collect();
    assert!(ops.len() > 2 && ops[..ops.len() - 1].iter().all(|op| op.origin.line == Some(2)));
    assert_eq!(fixed.describe(ops[ops.len() - 2]), "line 2: add `bent`");
    assert_eq!(
        fixed.body.outputs.iter().map(|&output| &fixed[output].name).collect::<Vec<_>>(),
        ["y", "x", "y"]
    );
}

#[test]
fn an_input_that_decides_a_shape_is_specialised() {
    let body = "tensor<int32, [1]> n = shape(x = x); tensor<int32, [1]> rest = floor_div(x = n, y = rows);
        tensor<int32, [2]> wanted = concat(values = (rows, rest), axis = int32(0));
        tensor<fp32, [?, ?]> y = reshape(x = x, shape = wanted); } -> (y)";
    let general = function("tensor<fp32, [6]> x, tensor<int32, [1]> rows", body);
    assert_eq!(shape_inputs(&general), ["rows"]);
    assert!(fix_shapes(&general, &[]).unwrap_err().to_string().contains("`shape` must be a constant"));
    let fixed =
        fix_shapes(&specialize(&general, &[("rows", &Tensor::new([1], vec![3]))]).unwrap(), &[]).unwrap();
    assert_eq!(
        (kinds(&fixed).as_str(), &fixed.ty(fixed.body.outputs[0]).shape[..]),
        ("reshape", &[3, 2][..])
    );
}

#[test]
fn a_lifted_state_gives_what_the_state_does() {
    let body = "fp32 old = read_state(input = s); fp32 sum = add(x = old, y = x); write_state(input = s, data = sum);
        fp32 new = read_state(input = s); fp32 y = mul(x = old, y = new); } -> (y)";
    let stateful = function("state<fp32> s, fp32 x", body);
    let (lifted, list) = lift_states(&stateful).unwrap();
    assert_eq!(list, [LiftedState { input: "s".into(), output: "s_next".into() }]);
    let lifted = fix_shapes(&lifted, &[]).unwrap();
    let mut states = States::new();
    let mut carried = Tensor::scalar(0f32);
    for (x, expected) in
        [(2f32, 0f32), (3.0, 10.0), (1.0, 30.0)].map(|(x, y)| (Tensor::scalar(x), Tensor::scalar(y)))
    {
        let outputs = evaluate(&lifted, &[carried, x.clone()], &mut States::new()).unwrap();
        assert_eq!([&outputs[0], &evaluate(&stateful, &[x], &mut states).unwrap()[0]], [&expected; 2]);
        carried = outputs[1].clone();
    }
}

#[test]
fn a_weight_stays_compressed_only_where_it_streams() {
    let body = "tensor<fp32, [2, 2]> w = constexpr_affine_dequantize()[axis = int32(0), scale = fp32(0.5), zero_point = int8(0),
            quantized_data = tensor<int8, [2, 2]>([1, 2, 3, 4])];
        tensor<fp32, [2, 2]> product = linear(x = x, weight = w); tensor<fp32, [2, 2]> y = mul(x = product, y = w); } -> (y)";
    let weighted = function("tensor<fp32, [2, 2]> x", body);
    assert_simplifies(&weighted, &[random(&[2, 2], 0)], "constexpr_affine_dequantize linear mul");
    let fixed = fix_shapes(&weighted, &[]).unwrap();
    let dense = fixed.constant(fixed.computations().last().unwrap().arg("y").unwrap()).unwrap();
    assert_eq!(*dense.to_f32(), [0.5, 1.0, 1.5, 2.0]);
}

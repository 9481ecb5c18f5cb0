//! Proofs against plain evaluation: whatever is proved must be true, and the usual masks must be provable.

use anekit_mil::{Tensor, reference, text};
use rand::{Rng, SeedableRng};

use super::*;
use crate::passes;

const WIDTH: usize = 4;

/// `x` is `[batch, length, 4]` and `keep` is `[batch, length]`. In `body`, `B` and `L` are those extents.
fn function(body: &str, [batch, length]: [usize; 2]) -> Function {
    let mut ops = String::new();
    for line in format!("{PRELUDE}; {body}").split(';') {
        ops += &format!("tensor<fp32, [?]> {line};\n")
            .replace('B', &batch.to_string())
            .replace('L', &length.to_string());
    }
    let inputs = format!("tensor<fp32, [{batch}, {length}, 4]> x, tensor<fp32, [{batch}, {length}]> keep");
    let source = format!("program(1.3) {{ func main<ios18>({inputs}) {{ {ops} }} -> (y); }}");
    passes::fix_shapes(&text::parse(&source).unwrap().functions[0], &[]).unwrap()
}

const PRELUDE: &str = "
    h = linear(x = x, weight = tensor<fp32, [4, 4]>([[1, 0, 2, 0], [0, 1, 0, -1], [0.5, 0.5, 0, 0], [0, 0, 1, 1]]));
    rows = reshape(x = keep, shape = tensor<int32, [3]>([B, L, 1]));
    columns = reshape(x = keep, shape = tensor<int32, [3]>([B, 1, L]));
    hidden = sub(x = columns, y = fp32(1));
    mask = mul(x = hidden, y = fp32(10000));
    scores = matmul(x = h, y = h, transpose_y = bool(true))";

/// Each body, with whether it allows padding of the batch and of the length.
const CASES: &[(&str, [bool; 2])] = &[
    ("y = tanh(x = h)", [true, true]),
    ("s = add(x = scores, y = mask); w = softmax(x = s); y = matmul(x = w, y = h)", [true, true]),
    ("w = softmax(x = scores); y = matmul(x = w, y = h)", [true, false]),
    ("s = add(x = scores, y = columns); w = softmax(x = s); y = matmul(x = w, y = h)", [true, false]),
    (
        "c = equal(x = columns, y = fp32(0)); s = select(cond = c, a = fp32(-1e30), b = scores); w = softmax(x = s);
         y = matmul(x = w, y = h)",
        [true, true],
    ),
    ("y = matmul(x = scores, y = h)", [true, false]),
    ("m = mul(x = h, y = rows); y = reduce_sum(x = m, axes = tensor<int32, [1]>([1]))", [true, true]),
    ("m = mul(x = h, y = rows); y = reduce_mean(x = m, axes = tensor<int32, [1]>([1]))", [true, false]),
    ("y = reduce_max(x = h, axes = tensor<int32, [1]>([0]))", [false, true]),
    ("y = mul(x = h, y = fp32(L))", [true, false]),
    ("y = cumsum(x = h, axis = int32(1))", [true, true]),
    ("y = cumsum(x = h, axis = int32(1), reverse = bool(true))", [true, false]),
    ("y = reverse(x = h, axes = tensor<int32, [1]>([1]))", [true, true]),
    ("y = slice_by_size(x = h, begin = tensor<int32, [3]>([0, 0, 0]), size = tensor<int32, [3]>([B, 1, 4]))", [true, true]),
    ("y = slice_by_size(x = h, begin = tensor<int32, [3]>([0, -1, 0]), size = tensor<int32, [3]>([B, 1, 4]))", [true, false]),
    ("y = gather(x = h, indices = tensor<int32, [2]>([1, 0]), axis = int32(1))", [true, true]),
    ("y = gather(x = h, indices = tensor<int32, [2]>([-1, 0]), axis = int32(1))", [true, false]),
    ("i = argsort(x = x, axis = int32(2)); y = gather_along_axis(x = h, indices = i, axis = int32(2))", [true, true]),
    ("i = argsort(x = x, axis = int32(1)); y = gather_along_axis(x = h, indices = i, axis = int32(1))", [true, false]),
    ("y = concat(values = (h, x), axis = int32(1))", [true, true]),
    ("y = tile(x = h, reps = tensor<int32, [3]>([2, 2, 1]))", [true, true]),
    ("f = reshape(x = h, shape = tensor<int32, [2]>([-1, 2])); y = relu(x = f)", [true, true]),
    ("f = reshape(x = h, shape = tensor<int32, [3]>([L, B, 4])); y = softmax(x = f, axis = int32(0))", [false, false]),
    ("y = layer_norm(x = h, axes = tensor<int32, [2]>([1, 2]))", [true, false]),
    (
        "t = transpose(x = h, perm = tensor<int32, [3]>([0, 2, 1]));
         y = conv(x = t, weight = tensor<fp32, [1, 4, 1]>([[[1], [2], [3], [4]]]))",
        [true, true],
    ),
    (
        "t = transpose(x = h, perm = tensor<int32, [3]>([0, 2, 1]));
         y = conv(x = t, weight = tensor<fp32, [1, 4, 2]>([[[1, 1], [2, 1], [3, 1], [4, 1]]]), pad_type = string(\"same\"))",
        [true, false],
    ),
];

/// Whether the padding is proved harmless, which it must then be on random numbers.
fn is_proved(
    body: &str,
    small: [usize; 2],
    large: [usize; 2],
    keeps: impl Fn(usize) -> bool,
    seed: u64,
) -> bool {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let count = large[0] * large[1];
    let x = (0..count * WIDTH).map(|_| random.random_range(-1f32..1.0)).collect();
    let keep = (0..count).map(|at| f32::from(at % large[1] < small[1] && keeps(at % large[1]))).collect();
    let padded = [Tensor::new([large[0], large[1], WIDTH], x), Tensor::new(large, keep)];
    let inputs = [
        Places::of_box(&[small[0], small[1], WIDTH], padded[0].shape(), &[0; 3]),
        Places::of_box(&small, &large, &[0; 2]),
    ];
    let evaluate = |function, arguments: &[Tensor]| {
        reference::evaluate(function, arguments, &mut Default::default()).unwrap()
    };
    let (small, large) = (function(body, small), function(body, large));
    let Some(proof) = prove(&small, &large, &inputs) else { return false };
    if !proof.conditions.hold(&evaluate(&proof.conditions.masks, &padded)) {
        return false;
    }
    let expected = evaluate(&small, &[inputs[0].take(&padded[0]), inputs[1].take(&padded[1])]).remove(0);
    let actual = proof.outputs[0].take(&evaluate(&large, &padded)[0]);
    assert_eq!(actual.shape(), expected.shape(), "{body}");
    let errors = actual.to_f64().into_iter().zip(expected.to_f64()).map(|(one, other)| (one - other).abs());
    assert!(errors.fold(0.0, f64::max) < 1e-5, "{body}: {actual:?} is not {expected:?}");
    true
}

#[test]
fn padding_is_proved_harmless_where_it_is_and_nowhere_else() {
    for (seed, &(body, [by_batch, by_length])) in (0..).zip(CASES) {
        let proved = [[4, 5], [3, 8], [4, 8]].map(|large| is_proved(body, [3, 5], large, |at| at != 2, seed));
        assert_eq!(proved, [by_batch, by_length, by_batch && by_length], "{body}");
    }
}

#[test]
fn a_row_that_its_mask_hides_altogether_would_attend_to_the_padding() {
    assert!(!is_proved(CASES[1].0, [3, 5], [3, 8], |_| false, 0));
}

//! Every kernel, on every instruction set of this processor, against the op's plain definition.

use anekit_cpu::{Cpu, Isa, States, Threads};
use anekit_mil::{Builder, DType, Result, Tensor, TensorType, Type, ValueId, args, reference};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// A random graph and its inputs.
struct Case {
    builder: Builder,
    inputs: Vec<Tensor>,
    random: rand_chacha::ChaCha8Rng,
}

impl Case {
    fn size(&mut self, most: usize) -> usize {
        self.random.random_range(1..=most)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn tensor(&mut self, shape: &[usize]) -> Tensor {
        Tensor::new(
            shape,
            (0..shape.iter().product()).map(|_| self.random.random_range(-1f32..1.0)).collect(),
        )
    }

    fn given(&mut self, tensor: Tensor) -> ValueId {
        let value = self.builder.input(&format!("input{}", self.inputs.len()), tensor.ty().clone()).unwrap();
        self.inputs.push(tensor);
        value
    }

    fn input(&mut self, shape: &[usize]) -> ValueId {
        let tensor = self.tensor(shape);
        self.given(tensor)
    }

    fn maybe(&mut self, shape: &[usize]) -> Option<Tensor> {
        self.pick(&[true, false]).then(|| self.tensor(shape))
    }
}

/// Builds many cases and runs each twice, so that the second run sees used buffers and states.
fn compare(build: impl Fn(&mut Case) -> Result<ValueId>) {
    let engines: Vec<_> =
        Isa::available().into_iter().map(|isa| (isa, Cpu::with_isa(Threads::new(2), isa))).collect();
    for seed in 0..60 {
        let mut case = Case {
            builder: Builder::new("main"),
            inputs: Vec::new(),
            random: SeedableRng::seed_from_u64(seed),
        };
        let result = build(&mut case).unwrap();
        case.builder.output("result", result).unwrap();
        let function = case.builder.finish();
        let later = |input: &Tensor| match input.as_slice::<i32>() {
            Some(positions) => {
                Tensor::new(input.shape(), positions.iter().map(|at| at + positions.len() as i32).collect())
            }
            None => input.clone(),
        };
        let calls = [case.inputs.clone(), case.inputs.iter().map(later).collect()];
        let mut states = reference::States::new();
        let expected = calls
            .each_ref()
            .map(|inputs| reference::evaluate(&function, inputs, &mut states).unwrap()[0].to_f64());
        for (isa, cpu) in &engines {
            let (executable, mut states) = (cpu.prepare(function.clone()).unwrap(), States::default());
            for (inputs, expected) in calls.iter().zip(&expected) {
                let actual = executable.run(inputs, &mut states).unwrap()[0].to_f64();
                assert_eq!(actual.len(), expected.len());
                for (actual, expected) in actual.iter().zip(expected) {
                    assert!(
                        (actual - expected).abs() <= 1e-4 * (1.0 + expected.abs()),
                        "{isa:?}, seed {seed}: {actual} for {expected}"
                    );
                }
            }
        }
    }
}

#[test]
fn linear_with_every_weight_type_and_fused_tail() {
    compare(|case| {
        let (rows, depth, columns) = (case.size(30), case.size(150), case.size(100));
        let (x, bias) = (case.input(&[1, rows, depth]), case.maybe(&[columns]));
        let weight = case.tensor(&[columns, depth]).cast(case.pick(&[DType::Fp32, DType::Fp16, DType::Bf16]));
        let weight = if case.size(4) == 1 { case.given(weight) } else { case.builder.tensor(weight) };
        let mut y = case.builder.op("linear", args![x = x, weight = weight, bias = bias])?;
        for _ in 1..case.size(4) {
            let other = case.input(&[1, rows, columns]);
            y = match case.pick(&["add", "mul", "sub", "silu", "gelu", "relu", "tanh", "sigmoid"]) {
                kind @ ("add" | "mul" | "sub") => case.builder.op(kind, args![x = other, y = y])?,
                kind => case.builder.op(kind, args![x = y])?,
            };
        }
        Ok(y)
    });
}

#[test]
fn matmul_with_transposes_and_broadcast_batches() {
    compare(|case| {
        let (rows, depth, columns) = (case.size(20), case.size(80), case.size(50));
        let (transpose_x, transpose_y) = (case.pick(&[true, false]), case.pick(&[true, false]));
        let (x_batch, y_batch) = (case.pick(&[[2, 1], [2, 3], [1, 1]]), case.pick(&[[3], [1]]));
        let x = case.input(&[x_batch, if transpose_x { [depth, rows] } else { [rows, depth] }].concat());
        let y = case
            .input(&[&y_batch[..], &if transpose_y { [columns, depth] } else { [depth, columns] }].concat());
        case.builder.op("matmul", args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])
    });
}

#[test]
fn conv_with_groups_strides_and_padding() {
    compare(|case| {
        let (batch, groups, inputs, outputs) = (case.size(2), case.size(2), case.size(5), case.size(15));
        let (height, width, strides) = (case.size(2), case.size(2), [case.size(2), 1]);
        let (x, bias) = (case.input(&[batch, groups * inputs, 6, 7]), case.maybe(&[groups * outputs]));
        let (weight, pad_type) =
            (case.tensor(&[groups * outputs, inputs, height, width]), case.pick(&["same", "valid"]));
        case.builder.op(
            "conv",
            args![
                x = x,
                weight = weight,
                bias = bias,
                groups = groups,
                strides = strides,
                pad_type = pad_type
            ],
        )
    });
}

#[test]
fn broadcasting_arithmetic_and_activations() {
    compare(|case| {
        let full = [case.size(3), case.size(4), case.size(40)];
        let shapes =
            [(); 2].map(|_| full.map(|extent| case.pick(&[extent, extent, 1]))[case.size(4) - 1..].to_vec());
        let (x, y, kind) =
            (case.input(&shapes[0]), case.input(&shapes[1]), case.pick(&["add", "sub", "mul", "real_div"]));
        let x = case.builder.op("gelu", args![x = x, mode = "TANH_APPROXIMATION"])?;
        let y = case.builder.op("exp", args![x = y])?;
        case.builder.op(kind, args![x = x, y = y])
    });
}

#[test]
fn norms_and_softmax() {
    compare(|case| {
        let (rows, width) = (case.size(200), case.size(70));
        let (x, gamma, beta) = (case.input(&[rows, width]), case.maybe(&[width]), case.maybe(&[width]));
        match case.size(3) {
            1 => case.builder.op("softmax", args![x = x]),
            2 => case.builder.op("rms_norm", args![x = x, axes = [1], gamma = gamma]),
            _ => case.builder.op("layer_norm", args![x = x, axes = [1], gamma = gamma, beta = beta]),
        }
    });
}

#[test]
fn rope_and_cached_attention() {
    compare(|case| {
        let (rows, size, key_heads, group) = (case.size(40), 2 * case.size(24), case.size(2), case.size(3));
        let (slots, window, heads) = (2 * rows + case.size(9) - 1, case.size(80), key_heads * group);
        let [query, key, value, cos, sin] =
            [heads, key_heads, key_heads, 1, 1].map(|heads| case.input(&[1, rows, heads * size]));
        let positions = case.given(Tensor::new([1, rows], (0..rows as i32).collect()));
        let cache = Type::State(Box::new(TensorType::new(DType::Fp32, [1, slots, key_heads * size]).into()));
        let (key_cache, value_cache) =
            (case.builder.input("keys", cache.clone())?, case.builder.input("values", cache)?);
        let query = case.builder.op("rope", args![x = query, cos = cos, sin = sin])?;
        let mut operands = args![query = query, key = key, value = value, positions = positions];
        operands.extend(args![
            key_cache = key_cache,
            value_cache = value_cache,
            heads = heads,
            window = window
        ]);
        case.builder.op("attention", operands)
    });
}

#[test]
fn the_loss_and_the_backward_composites() {
    compare(|case| {
        let (rows, width) = (case.size(200), case.size(70));
        let (x, gradient) = (case.input(&[rows, width]), case.input(&[rows, width]));
        let mut indices =
            |below: usize| Tensor::new([rows], (0..rows).map(|_| case.size(below + 1) as i32 - 2).collect());
        let (targets, places) = (indices(width), indices(rows));
        let (activation, norm) =
            (case.pick(&["relu", "silu", "gelu"]), case.pick(&["rms_norm", "layer_norm"]));
        let (kind, operands) = match case.size(7) {
            1 => ("cross_entropy", args![logits = x, targets = targets]),
            2 => ("cross_entropy_grad", args![logits = x, targets = targets, gradient = 100f32]),
            3 | 4 => (
                "activation_grad",
                args![x = x, gradient = gradient, of = activation, mode = "TANH_APPROXIMATION"],
            ),
            5 => ("norm_grad", args![x = x, gradient = gradient, of = norm, axes = [1], epsilon = 0.01f32]),
            6 => ("reduce_sum", args![x = x, axes = [case.size(2) - 1]]),
            _ => ("scatter", args![data = x, indices = places, updates = gradient, mode = "add"]),
        };
        case.builder.op(kind, operands)
    });
}

#[test]
fn transposes() {
    compare(|case| {
        let shape = [case.size(3), case.size(70), case.size(70)];
        let (x, perm) = (case.input(&shape), case.pick(&[[0, 2, 1], [0, 2, 1], [2, 1, 0], [1, 0, 2]]));
        case.builder.op("transpose", args![x = x, perm = perm])
    });
}

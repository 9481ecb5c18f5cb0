//! Every kernel, on every instruction set of this processor, against the op's plain definition.

use anekit_cpu::{Cpu, Isa, States, Threads};
use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Builder, DType, Result, Tensor, TensorType, Type, ValueId, args, reference};
use rand::seq::{IndexedRandom, SliceRandom};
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

    /// A weight in any of the forms that kernels take.
    fn weight(&mut self, shape: &[usize]) -> ValueId {
        let floats = self.tensor(shape);
        let codes = |dtype| {
            Tensor::from_integers(
                TensorType::new(dtype, shape),
                floats.to_f64().iter().map(|x| (x * 127.0) as i128),
            )
        };
        let (codes, coding) = match self.size(6) {
            1 => return self.given(floats),
            2 => {
                let scales = self.tensor(&shape[..1]).to_f32().iter().map(|scale| scale / 512.0).collect();
                (codes(DType::Int8), Coding::Scales(Tensor::new(&shape[..1], scales)))
            }
            3 => (codes(DType::UInt4), Coding::Table(self.tensor(&[16]))),
            _ => {
                let dtype = self.pick(&[DType::Fp32, DType::Fp16, DType::Bf16]);
                return self.builder.tensor(floats.cast(dtype));
            }
        };
        Compressed { codes, coding }.emit(&mut self.builder).unwrap()
    }

    /// Follows `y` with a few ops that can be fused or that keep its layout.
    fn tails(&mut self, mut y: ValueId) -> Result<ValueId> {
        for _ in 1..self.size(4) {
            let full = self.builder.ty(y).shape.clone();
            let broadcast: Vec<_> = full.iter().map(|&extent| self.pick(&[extent, 1])).collect();
            let shape = self.pick(&[&full[..], &broadcast, &broadcast[1..], &[]]);
            let other = self.tensor(shape);
            let other = if self.size(2) == 1 { self.given(other) } else { self.builder.tensor(other) };
            let (left, right) = self.pick(&[(y, other), (other, y)]);
            let kinds = [
                "add",
                "mul",
                "sub",
                "maximum",
                "minimum",
                "silu",
                "gelu",
                "relu",
                "tanh",
                "sigmoid",
                "clip",
                "leaky_relu",
            ];
            y = match self.pick(&kinds) {
                kind @ ("add" | "mul" | "sub" | "maximum" | "minimum") => {
                    self.builder.op(kind, args![x = left, y = right])?
                }
                "clip" => self.builder.op("clip", args![x = y, alpha = -0.5f32, beta = 2f32])?,
                kind => self.builder.op(kind, args![x = y])?,
            };
        }
        Ok(y)
    }

    fn maybe(&mut self, shape: &[usize]) -> Option<Tensor> {
        self.pick(&[true, false]).then(|| self.tensor(shape))
    }
}

/// Builds many cases and runs each twice, so that the second run sees used buffers and states.
fn compare(build: impl Fn(&mut Case) -> Result<ValueId>) {
    compare_some(80, build);
}

fn compare_some(cases: u64, build: impl Fn(&mut Case) -> Result<ValueId>) {
    let engines: Vec<_> =
        Isa::available().into_iter().map(|isa| (isa, Cpu::with_isa(Threads::new(2), isa))).collect();
    for seed in 0..cases {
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
            let prepare = if seed % 5 == 4 { Cpu::prepare_unfused } else { Cpu::prepare };
            let (executable, mut states) = (prepare(cpu, function.clone()).unwrap(), States::default());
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
        let [rows, depth, columns] =
            case.pick(&[[2, 150, 100], [30, 150, 100], [900, 9, 40]]).map(|most| case.size(most));
        let (x, bias) = (case.input(&[1, rows, depth]), case.maybe(&[columns]));
        let weight = case.weight(&[columns, depth]);
        let y = case.builder.op("linear", args![x = x, weight = weight, bias = bias])?;
        case.tails(y)
    });
}

#[test]
fn products_deep_enough_to_be_summed_in_slices() {
    compare_some(16, |case| {
        let (rows, depth, columns) = (12 + case.size(6), 1000 + case.size(1300), case.size(40));
        let (x, bias) = (case.input(&[rows, depth]), case.maybe(&[columns]));
        let weight = case.weight(&[columns, depth]);
        let y = case.builder.op("linear", args![x = x, weight = weight, bias = bias])?;
        case.tails(y)
    });
}

#[test]
fn one_row_by_int8_weights() {
    compare_some(20, |case| {
        let shape = [case.size(70), 2 * case.size(100)];
        let codes =
            Tensor::new(shape, (0..shape[0] * shape[1]).map(|_| case.random.random::<i8>()).collect());
        let coding = Coding::Scales(Tensor::new([shape[0]], vec![0.002f32; shape[0]]));
        let (x, weight) = (case.input(&[1, shape[1]]), Compressed { codes, coding }.emit(&mut case.builder)?);
        case.builder.op("linear", args![x = x, weight = weight])
    });
}

#[test]
fn matmul_with_transposes_and_broadcast_batches() {
    compare(|case| {
        let (rows, depth, columns) = (case.size(20), case.size(80), case.size(50));
        let (transpose_x, transpose_y) = (case.pick(&[true, false]), case.pick(&[true, false]));
        let (x_batch, y_batch) = (case.pick(&[[2, 1], [2, 3], [1, 1]]), case.pick(&[&[3][..], &[1], &[]]));
        let x = case.input(&[x_batch, if transpose_x { [depth, rows] } else { [rows, depth] }].concat());
        let y =
            case.input(&[y_batch, &if transpose_y { [columns, depth] } else { [depth, columns] }].concat());
        let y = case
            .builder
            .op("matmul", args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])?;
        case.tails(y)
    });
}

#[test]
fn convolutions_of_every_kind() {
    compare(|case| {
        let (groups, inputs, outputs) = match case.size(4) {
            1 => (case.size(70), 1, 1),
            2 => (case.size(3), case.size(5), case.size(35)),
            _ => (1, case.size(40), case.size(35)),
        };
        let (kind, axes) = (case.pick(&["conv", "conv", "conv_transpose"]), case.size(2));
        let mut each = |most: usize| (0..axes).map(|_| case.size(most)).collect::<Vec<_>>();
        let (kernel, strides, dilations, pad) = (each(3), each(2), each(2), [each(2), each(2)].concat());
        let channels = if kind == "conv" { [groups * outputs, inputs] } else { [groups * inputs, outputs] };
        let shape = [case.size(2), groups * inputs, 6, 5];
        let (x, bias) = (case.input(&shape[..2 + axes]), case.maybe(&[groups * outputs]));
        let (weight, pad_type) =
            (case.weight(&[&channels[..], &kernel].concat()), case.pick(&["same", "valid", "custom"]));
        let mut operands = args![x = x, weight = weight, bias = bias, groups = groups, pad_type = pad_type];
        operands.extend(args![strides = &strides[..], dilations = &dilations[..], pad = &pad[..]]);
        let y = case.builder.op(kind, operands)?;
        case.tails(y)
    });
}

#[test]
fn convolutions_deep_enough_to_be_summed_in_slices() {
    compare_some(12, |case| {
        let kind = case.pick(&["conv", "conv", "conv_transpose"]);
        let (groups, outputs, kernel) = (case.size(2), case.size(3), case.pick(&[[1, 1], [3, 2], [2, 3]]));
        let inputs = 1030 + case.size(90);
        let (inputs, channels) = match kind {
            "conv" => (inputs / kernel[1], [groups * outputs, inputs / kernel[1]]),
            _ => (inputs, [groups * inputs, outputs]),
        };
        let (x, bias) = (case.input(&[1, groups * inputs, 4, 4]), case.maybe(&[groups * outputs]));
        let weight = case.weight(&[channels, kernel].concat());
        let operands = args![x = x, weight = weight, bias = bias, groups = groups, pad_type = "same"];
        let y = case.builder.op(kind, operands)?;
        case.tails(y)
    });
}

#[test]
fn winograd_convolution() {
    compare_some(15, |case| {
        let (inputs, outputs, pad) =
            (case.pick(&[32, 37, 70]), 31 + case.size(3), [(); 4].map(|_| case.size(2) - 1));
        let shape = [1, inputs, 8 + case.size(2), 8 + case.size(2)];
        let (x, bias, weight) =
            (case.input(&shape), case.maybe(&[outputs]), case.weight(&[outputs, inputs, 3, 3]));
        let y = case
            .builder
            .op("conv", args![x = x, weight = weight, bias = bias, pad_type = "custom", pad = pad])?;
        case.tails(y)
    });
}

#[test]
fn pooling_and_the_ops_that_follow_its_layout() {
    compare(|case| {
        let shape = [case.size(2), case.size(40), 3 + case.size(5), 3 + case.size(5)];
        let (x, kind, flag) =
            (case.input(&shape), case.pick(&["max_pool", "avg_pool"]), case.pick(&[true, false]));
        let mut operands = args![
            x = x,
            pad_type = "custom",
            pad = [(); 4].map(|_| case.size(2) - 1),
            ceil_mode = case.size(2) == 1
        ];
        operands.extend(args![kernel_sizes = [1 + case.size(2), 2], strides = [case.size(3), case.size(2)]]);
        operands.extend(args![exclude_padding_from_average = (kind == "avg_pool").then_some(flag)]);
        let y = case.builder.op(kind, operands)?;
        let (y, axis) = (case.tails(y)?, case.size(4) - 1);
        let axes = case.pick(&[&[2usize, 3][..], &[1], &[2], &[3], &[0, 2], &[1, 2, 3]]);
        match case.pick(&["concat", "transpose", "softmax", "reduce_mean", "reduce_max", "reduce_sum"]) {
            "concat" => case.builder.op("concat", args![values = vec![y, y], axis = axis, interleave = flag]),
            "transpose" => case.builder.op("transpose", args![x = y, perm = [2, 0, 3, 1]]),
            "softmax" => case.builder.op("softmax", args![x = y, axis = axis]),
            kind => case.builder.op(kind, args![x = y, axes = axes, keep_dims = flag]),
        }
    });
}

#[test]
fn attention_that_is_spelt_out() {
    compare(|case| {
        let (rows, slots, size, width) = (case.size(40), case.size(100), case.size(70), case.size(40));
        let (heads, turns) = (case.pick(&[1, 3, 4]), [(); 2].map(|_| case.pick(&[true, false])));
        let key_heads = case.pick(&[heads, 1]);
        let query = case.input(&[2, heads, rows, size]);
        let keys =
            case.input(&if turns[0] { [2, key_heads, slots, size] } else { [2, key_heads, size, slots] });
        let values =
            case.input(&if turns[1] { [2, key_heads, width, slots] } else { [2, key_heads, slots, width] });
        let mut y = case.builder.op("matmul", args![x = query, y = keys, transpose_y = turns[0]])?;
        if let Some(kind) = case.pick(&[Some("mul"), Some("real_div"), None]) {
            y = case.builder.op(kind, args![x = y, y = 3f32])?;
        }
        if let Some(shape) =
            case.pick(&[Some(&[2, 1, 1, slots][..]), Some(&[rows, slots]), Some(&[slots]), None])
        {
            let hide =
                |(at, &x): (usize, &f32)| if x < 0.0 && at % slots > 0 { f32::NEG_INFINITY } else { x };
            let mask = case.tensor(shape).to_f32().iter().enumerate().map(hide).collect();
            y = case.builder.op("add", args![x = Tensor::new(shape, mask), y = y])?;
        }
        let shares = case.builder.op("softmax", args![x = y])?;
        case.builder.op("matmul", args![x = shares, y = values, transpose_y = turns[1]])
    });
}

#[test]
fn functions_of_one_number_and_selection() {
    compare(|case| {
        let shape = [case.size(3), case.size(3000)];
        let (x, other) = (case.input(&shape), case.input(&shape[1..]));
        let y = case.builder.op("exp", args![x = x])?;
        match case.pick(&[
            "abs", "square", "sqrt", "rsqrt", "inverse", "log", "sin", "cos", "erf", "gelu", "pow", "select",
        ]) {
            "gelu" => case.builder.op("gelu", args![x = x, mode = "SIGMOID_APPROXIMATION"]),
            "pow" => case.builder.op("pow", args![x = y, y = [2f32, 3.0, -0.7][shape[0] - 1]]),
            "select" => {
                let cond = case.builder.op("less", args![x = other, y = 0f32])?;
                case.builder.op("select", args![cond = cond, a = 7f32, b = x])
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
        // One row late in the cache sees several segments of it.
        let (rows, start, window) = case.pick(&[(rows, 0, 80), (1, 300, 400)]);
        let (slots, window, heads) =
            (start + 2 * rows + case.size(9) - 1, case.size(window), key_heads * group);
        let [query, key, value, cos, sin] =
            [heads, key_heads, key_heads, 1, 1].map(|heads| case.input(&[1, rows, heads * size]));
        let positions = case.given(Tensor::new([1, rows], (start as i32..(start + rows) as i32).collect()));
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
        let (mut shape, mut perm) = ([3, 6, 40, 70].map(|most| case.size(most)), [0, 1, 2, 3]);
        shape.shuffle(&mut case.random);
        perm.shuffle(&mut case.random);
        let x = case.input(&shape);
        case.builder.op("transpose", args![x = x, perm = perm])
    });
}

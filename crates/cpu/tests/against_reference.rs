//! Every kernel, on every instruction set of this processor, against the op's plain definition.

use anekit_cpu::{Cpu, Isa, States, Threads};
use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::ops::transformer::{recurrence, visible};
use anekit_mil::{Arg, Builder, DType, OpKind, Result, Tensor, TensorType, Type, ValueId, args, reference};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

/// A random graph and its inputs.
struct Case {
    builder: Builder,
    inputs: Vec<Tensor>,
    random: rand_chacha::ChaCha8Rng,
}

impl Case {
    fn new(seed: u64) -> Self {
        Self { builder: Builder::new("main"), inputs: Vec::new(), random: SeedableRng::seed_from_u64(seed) }
    }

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
    fn epilogues(&mut self, mut y: ValueId) -> Result<ValueId> {
        for _ in 1..self.size(4) {
            let full = self.builder.ty(y).shape.clone();
            let broadcast: Vec<_> = full.iter().map(|&extent| self.pick(&[extent, 1])).collect();
            let shape = self.pick(&[&full[..], &broadcast, &broadcast[1..], &[]]);
            let other = self.tensor(shape);
            let other = if self.size(2) == 1 { self.given(other) } else { self.builder.tensor(other) };
            let (left, right) = self.pick(&[(y, other), (other, y)]);
            let kinds = [
                OpKind::Add,
                OpKind::Mul,
                OpKind::Sub,
                OpKind::Maximum,
                OpKind::Minimum,
                OpKind::Silu,
                OpKind::Gelu,
                OpKind::Relu,
                OpKind::Tanh,
                OpKind::Sigmoid,
                OpKind::Clip,
                OpKind::LeakyRelu,
            ];
            y = match self.pick(&kinds) {
                kind @ (OpKind::Add | OpKind::Mul | OpKind::Sub | OpKind::Maximum | OpKind::Minimum) => {
                    self.builder.op(kind, args![x = left, y = right])?
                }
                OpKind::Clip => self.builder.op(OpKind::Clip, args![x = y, alpha = -0.5f32, beta = 2f32])?,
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
        let mut case = Case::new(seed);
        let result = build(&mut case).unwrap();
        case.builder.output("result", result).unwrap();
        let function = case.builder.finish();
        let later = |input: &Tensor| match input.as_slice::<i32>() {
            Some(positions) => {
                // A word of `visible` may have any bits.
                let moved = positions.iter().map(|at| at.wrapping_add(positions.len() as i32));
                Tensor::new(input.shape(), moved.collect())
            }
            None => input.clone(),
        };
        let calls = [case.inputs.clone(), case.inputs.iter().map(later).collect()];
        let mut states = reference::States::new();
        let expected = calls
            .each_ref()
            .map(|inputs| reference::evaluate(&function, inputs, &mut states).unwrap().remove(0));
        for (isa, cpu) in &engines {
            let prepare = if seed % 5 == 4 { Cpu::prepare_unfused } else { Cpu::prepare };
            let executable = prepare(cpu, function.clone()).unwrap();
            let mut states = States::default();
            for (inputs, expected) in calls.iter().zip(&expected) {
                let actual = executable.run(inputs, &mut states).unwrap();
                assert_close(&actual[0], expected, &format!("{isa:?}, seed {seed}"));
            }
        }
    }
}

fn assert_close(actual: &Tensor, expected: &Tensor, case: &str) {
    assert_eq!(actual.shape(), expected.shape(), "{case}");
    for (actual, expected) in actual.to_f64().into_iter().zip(expected.to_f64()) {
        assert!(
            (actual - expected).abs() <= 1e-4 * (1.0 + expected.abs()),
            "{case}: {actual} for {expected}"
        );
    }
}

#[test]
fn linear_with_every_weight_type_and_epilogue() {
    compare(|case| {
        let [rows, depth, columns] =
            case.pick(&[[2, 150, 100], [30, 150, 100], [900, 9, 40]]).map(|most| case.size(most));
        let x = case.input(&[1, rows, depth]);
        let bias = case.maybe(&[columns]);
        let weight = case.weight(&[columns, depth]);
        let y = case.builder.op(OpKind::Linear, args![x = x, weight = weight, bias = bias])?;
        case.epilogues(y)
    });
}

#[test]
fn products_deep_enough_to_be_summed_in_slices() {
    compare_some(16, |case| {
        let rows = 12 + case.size(6);
        let depth = 1000 + case.size(1300);
        let columns = case.size(40);
        let x = case.input(&[rows, depth]);
        let bias = case.maybe(&[columns]);
        let weight = case.weight(&[columns, depth]);
        let y = case.builder.op(OpKind::Linear, args![x = x, weight = weight, bias = bias])?;
        case.epilogues(y)
    });
}

#[test]
fn one_row_by_int8_weights() {
    compare_some(20, |case| {
        let shape = [case.size(70), 2 * case.size(100)];
        let codes =
            Tensor::new(shape, (0..shape[0] * shape[1]).map(|_| case.random.random::<i8>()).collect());
        let coding = Coding::Scales(Tensor::new([shape[0]], vec![0.002f32; shape[0]]));
        let x = case.input(&[1, shape[1]]);
        let weight = Compressed { codes, coding }.emit(&mut case.builder)?;
        case.builder.op(OpKind::Linear, args![x = x, weight = weight])
    });
}

#[test]
fn matmul_with_transposes_and_broadcast_batches() {
    compare(|case| {
        let rows = case.size(20);
        let depth = case.size(80);
        let columns = case.size(50);
        let transpose_x = case.pick(&[true, false]);
        let transpose_y = case.pick(&[true, false]);
        let x_batch = case.pick(&[[2, 1], [2, 3], [1, 1]]);
        let y_batch = case.pick(&[&[3][..], &[1], &[]]);
        let x = case.input(&[x_batch, if transpose_x { [depth, rows] } else { [rows, depth] }].concat());
        let y =
            case.input(&[y_batch, &if transpose_y { [columns, depth] } else { [depth, columns] }].concat());
        let y = case
            .builder
            .op(OpKind::Matmul, args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])?;
        case.epilogues(y)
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
        let kind = case.pick(&[OpKind::Conv, OpKind::Conv, OpKind::ConvTranspose]);
        let axes = case.size(2);
        let mut each = |most: usize| (0..axes).map(|_| case.size(most)).collect::<Vec<_>>();
        let kernel = each(3);
        let strides = each(2);
        let dilations = each(2);
        let pad = [each(2), each(2)].concat();
        let channels =
            if kind == OpKind::Conv { [groups * outputs, inputs] } else { [groups * inputs, outputs] };
        let shape = [case.size(2), groups * inputs, 6, 5];
        let x = case.input(&shape[..2 + axes]);
        let bias = case.maybe(&[groups * outputs]);
        let weight = case.weight(&[&channels[..], &kernel].concat());
        let pad_type = case.pick(&["same", "valid", "custom"]);
        let mut operands = args![x = x, weight = weight, bias = bias, groups = groups, pad_type = pad_type];
        operands.extend(args![strides = &strides[..], dilations = &dilations[..], pad = &pad[..]]);
        let y = case.builder.op(kind, operands)?;
        case.epilogues(y)
    });
}

#[test]
fn convolutions_deep_enough_to_be_summed_in_slices() {
    compare_some(12, |case| {
        let kind = case.pick(&[OpKind::Conv, OpKind::Conv, OpKind::ConvTranspose]);
        let groups = case.size(2);
        let outputs = case.size(3);
        let kernel = case.pick(&[[1, 1], [3, 2], [2, 3]]);
        let inputs = 1030 + case.size(90);
        let (inputs, channels) = match kind {
            OpKind::Conv => (inputs / kernel[1], [groups * outputs, inputs / kernel[1]]),
            _ => (inputs, [groups * inputs, outputs]),
        };
        let x = case.input(&[1, groups * inputs, 4, 4]);
        let bias = case.maybe(&[groups * outputs]);
        let weight = case.weight(&[channels, kernel].concat());
        let operands = args![x = x, weight = weight, bias = bias, groups = groups, pad_type = "same"];
        let y = case.builder.op(kind, operands)?;
        case.epilogues(y)
    });
}

#[test]
fn winograd_convolution() {
    compare_some(15, |case| {
        let inputs = case.pick(&[32, 37, 70]);
        let outputs = 31 + case.size(3);
        let pad = [(); 4].map(|_| case.size(2) - 1);
        let shape = [1, inputs, 8 + case.size(2), 8 + case.size(2)];
        let x = case.input(&shape);
        let bias = case.maybe(&[outputs]);
        let weight = case.weight(&[outputs, inputs, 3, 3]);
        let y = case
            .builder
            .op(OpKind::Conv, args![x = x, weight = weight, bias = bias, pad_type = "custom", pad = pad])?;
        case.epilogues(y)
    });
}

#[test]
fn pooling_and_the_ops_that_follow_its_layout() {
    compare(|case| {
        let shape = [case.size(2), case.size(40), 3 + case.size(5), 3 + case.size(5)];
        let x = case.input(&shape);
        let kind = case.pick(&[OpKind::MaxPool, OpKind::AvgPool]);
        let flag = case.pick(&[true, false]);
        let mut operands = args![
            x = x,
            pad_type = "custom",
            pad = [(); 4].map(|_| case.size(2) - 1),
            ceil_mode = case.size(2) == 1
        ];
        operands.extend(args![kernel_sizes = [1 + case.size(2), 2], strides = [case.size(3), case.size(2)]]);
        operands.extend(args![exclude_padding_from_average = (kind == OpKind::AvgPool).then_some(flag)]);
        let y = case.builder.op(kind, operands)?;
        let y = case.epilogues(y)?;
        let axis = case.size(4) - 1;
        let axes = case.pick(&[&[2usize, 3][..], &[1], &[2], &[3], &[0, 2], &[1, 2, 3]]);
        match case.pick(&[
            OpKind::Concat,
            OpKind::Transpose,
            OpKind::Softmax,
            OpKind::ReduceMean,
            OpKind::ReduceMax,
            OpKind::ReduceSum,
        ]) {
            OpKind::Concat => {
                case.builder.op(OpKind::Concat, args![values = vec![y, y], axis = axis, interleave = flag])
            }
            OpKind::Transpose => case.builder.op(OpKind::Transpose, args![x = y, perm = [2, 0, 3, 1]]),
            OpKind::Softmax => case.builder.op(OpKind::Softmax, args![x = y, axis = axis]),
            kind => case.builder.op(kind, args![x = y, axes = axes, keep_dims = flag]),
        }
    });
}

/// Attention over tensors, with each choice of batch, heads, mask and causality.
fn attention_over_tensors(case: &mut Case) -> Result<ValueId> {
    let queries = case.size(30);
    let keys = queries + case.size(50) - 1;
    let head_size = case.size(70);
    let value_size = case.size(40);
    let (heads, key_heads) = case.pick(&[(None, 1), (Some(1), 1), (Some(3), 3), (Some(4), 2), (Some(3), 1)]);
    let head_count = heads.unwrap_or(1);
    let batch = case.pick(&[&[][..], &[2], &[2, 2]]);
    let mut operand = |rows: usize, width: usize, may_broadcast: bool| {
        let mut own = batch.to_vec();
        if may_broadcast && !own.is_empty() {
            own[0] = case.pick(&[1, 2]);
        }
        case.input(&[&own[..], &[rows, width]].concat())
    };
    let mut operands = args![
        query = operand(queries, head_count * head_size, true),
        key = operand(keys, key_heads * head_size, true),
        value = operand(keys, key_heads * value_size, false),
        heads = heads,
        scale = case.pick(&[None, Some(0.4f32)]),
    ];
    let is_causal = case.pick(&[true, false]);
    if is_causal {
        let window = case.size(2 * keys);
        operands.extend(args![causal = true, window = case.pick(&[None, Some(window)])]);
    }
    if is_causal && case.pick(&[true, false]) {
        let shape = [batch, &[queries]].concat();
        let positions = (0..shape.iter().product()).map(|_| case.size(keys) as i32 - 1).collect();
        operands.extend(args![positions = Tensor::new(shape, positions)]);
    }
    if case.pick(&[true, false]) {
        let scores = [batch, heads.as_slice(), &[queries, keys]].concat();
        let first_axis = case.size(scores.len()) - 1;
        let shape: Vec<_> =
            scores[first_axis..].iter().map(|&extent| case.pick(&[extent, extent, 1])).collect();
        let mut mask = case.tensor(&shape).to_f32().into_owned();
        // Each row keeps its first key, so that no query is left with none.
        if !is_causal {
            let hidden = mask.chunks_mut(shape[shape.len() - 1]).flat_map(|row| &mut row[1..]);
            hidden.filter(|number| **number < 0.0).for_each(|number| *number = f32::NEG_INFINITY);
        }
        operands.extend(args![mask = Tensor::new(shape, mask)]);
    }
    case.builder.op(OpKind::Attention, operands)
}

#[test]
fn attention() {
    compare(attention_over_tensors);
}

#[test]
fn attention_is_the_same_as_its_spelling() {
    let cpu = Cpu::new(Threads::new(2));
    for seed in 0..80 {
        let mut case = Case::new(seed);
        let result = attention_over_tensors(&mut case).unwrap();
        let whole = case.builder.finish_with(vec![result]);
        let spelt = Call::new(&whole, whole.body.ops.last().unwrap()).decomposed().unwrap().function;
        assert!(spelt.computations().all(|op| op.kind != OpKind::Attention));
        let expected = reference::evaluate(&spelt, &case.inputs, &mut reference::States::new()).unwrap();
        let actual = cpu.prepare(whole).unwrap().run(&case.inputs, &mut States::default()).unwrap();
        assert_close(&actual[0], &expected[0], &format!("seed {seed}"));
    }
}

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
fn norms_and_softmax() {
    compare(|case| {
        let rows = case.size(200);
        let width = case.size(70);
        let x = case.input(&[rows, width]);
        let gamma = case.maybe(&[width]);
        let beta = case.maybe(&[width]);
        match case.size(3) {
            1 => case.builder.op(OpKind::Softmax, args![x = x]),
            2 => case.builder.op(OpKind::RmsNorm, args![x = x, axes = [1], gamma = gamma]),
            _ => case.builder.op(OpKind::LayerNorm, args![x = x, axes = [1], gamma = gamma, beta = beta]),
        }
    });
}

#[test]
fn rope() {
    compare(|case| {
        let rows = case.size(40);
        let size = 2 * case.size(24);
        let shape = [case.size(2), rows, case.size(4) * size];
        let operands = args![
            x = case.input(&shape),
            cos = case.input(&[1, rows, size]),
            sin = case.input(&[1, rows, size]),
            channels = size.min(2 * case.size(24))
        ];
        case.builder.op(OpKind::Rope, operands)
    });
}

fn state(builder: &mut Builder, name: &str, shape: [usize; 3]) -> ValueId {
    builder.input(name, Type::State(Box::new(TensorType::new(DType::Fp32, shape).into()))).unwrap()
}

/// The operands that say where a recurrence's state is, in either form.
fn recurrent_state(case: &mut Case, rows: usize, width: usize) -> Vec<(&'static str, Arg)> {
    let slots = case.size(4);
    let mut operands = args![state = state(&mut case.builder, "state", [1, slots, width])];
    let forms: &[&[(&str, i32)]] =
        &[&[("positions", -1)], &[("sources", recurrence::PADDING), ("slots", -2)]];
    for &(name, least) in case.pick(forms) {
        let numbers = (0..rows).map(|_| case.random.random_range(least..slots as i32)).collect();
        operands.push((name, Tensor::new([1, rows], numbers).into()));
    }
    operands
}

#[test]
fn short_convolutions() {
    compare(|case| {
        let [rows, channels, taps] = [case.size(20), case.size(70), 1 + case.size(4)];
        let mut operands =
            args![x = case.input(&[1, rows, channels]), kernel = case.tensor(&[taps, channels])];
        operands.extend(recurrent_state(case, rows, (taps - 1) * channels));
        case.builder.op(OpKind::ShortConv, operands)
    });
}

#[test]
fn delta_rules() {
    compare(|case| {
        let [rows, key_heads, key_size, value_size] = [12, 2, 20, 40].map(|most| case.size(most));
        let heads = key_heads * case.size(3);
        let decay = case.input(&[1, rows, heads]);
        let mut operands = args![
            query = case.input(&[1, rows, key_heads * key_size]),
            key = case.input(&[1, rows, key_heads * key_size]),
            value = case.input(&[1, rows, heads * value_size]),
            log_decay = case.builder.op(OpKind::Sub, args![x = decay, y = 1f32])?,
            rate = case.input(&[1, rows, heads]),
            key_heads = key_heads
        ];
        operands.extend(recurrent_state(case, rows, heads * key_size * value_size));
        case.builder.op(OpKind::DeltaRule, operands)
    });
}

#[test]
fn attention_over_caches() {
    compare(|case| {
        let batch = case.size(2);
        let size = case.size(48);
        let key_heads = case.size(2);
        let heads = key_heads * case.size(3);
        // One row late in the cache sees several segments of it.
        let many = case.size(30);
        let (rows, start, longest_window) = case.pick(&[(many, 0, 80), (1, 300, 400)]);
        let slots = start + 3 * rows + case.size(9);
        // The second sequence is one token ahead, or has not begun, so that its rows are padding.
        let second_start = case.pick(&[start as i32 + 1, -1000]);
        let positions = [start as i32, second_start].into_iter().flat_map(|first| (first..).take(rows));
        let positions = case.given(Tensor::new([batch, rows], positions.take(batch * rows).collect()));
        let query = case.input(&[batch, rows, heads * size]);
        let mut operands = args![query = query, positions = positions, causal = true, heads = heads];
        operands.extend(args![window = case.size(longest_window)]);
        for name in ["key", "value"] {
            let cache = state(&mut case.builder, name, [batch, slots, key_heads * size]);
            let x = case.input(&[batch, rows, key_heads * size]);
            let mut written =
                case.builder.op(OpKind::CacheWrite, args![cache = cache, x = x, slots = positions])?;
            // Read in place, as a tensor, or from the state.
            match case.size(6) {
                1 => written = case.builder.op(OpKind::Identity, args![x = written])?,
                2 => written = cache,
                _ => {}
            }
            operands.push((name, written.into()));
        }
        if case.size(4) == 1 {
            operands.extend(args![mask = case.tensor(&[rows, slots])]);
        }
        case.builder.op(OpKind::Attention, operands)
    });
}

#[test]
fn attention_over_the_slots_that_each_row_names() {
    compare(|case| {
        let size = case.size(48);
        let key_heads = case.size(2);
        let heads = key_heads * case.size(3);
        let most_rows = case.pick(&[8, 40]);
        let rows = case.size(most_rows);
        let slots = rows + case.size(600);
        // A row sees a few runs, some with gaps. The rest of the cache is other conversations'.
        let mut words = vec![0; rows * slots.div_ceil(visible::WORD)];
        for words in words.chunks_mut(slots.div_ceil(visible::WORD)) {
            for _ in 1..case.size(4) {
                let run = (case.size(slots) - 1..slots).take(case.size(70)).step_by(case.size(3));
                run.for_each(|slot| visible::show(words, slot));
            }
        }
        let words = case.given(Tensor::new([1, rows, slots.div_ceil(visible::WORD)], words));
        let mut operands =
            args![query = case.input(&[1, rows, heads * size]), visible = words, heads = heads];
        let every_slot = case.builder.tensor(Tensor::new([1, slots], (0..slots as i32).rev().collect()));
        for name in ["key", "value"] {
            let cache = state(&mut case.builder, name, [1, slots, key_heads * size]);
            let x = case.input(&[1, slots, key_heads * size]);
            let written =
                case.builder.op(OpKind::CacheWrite, args![cache = cache, x = x, slots = every_slot])?;
            operands.push((name, written.into()));
        }
        case.builder.op(OpKind::Attention, operands)
    });
}

#[test]
fn a_copy_of_the_states_goes_its_own_way() -> Result<()> {
    let mut builder = Builder::new("main");
    let cache = state(&mut builder, "cache", [1, 3, 1]);
    let x = builder.input("x", TensorType::new(DType::Fp32, [1, 1, 1]))?;
    let slots = builder.input("slots", TensorType::new(DType::Int32, [1, 1]))?;
    let written = builder.op(OpKind::CacheWrite, args![cache = cache, x = x, slots = slots])?;
    let executable = Cpu::new(Threads::new(1)).prepare(builder.finish_with(vec![written]))?;
    let write = |states: &mut States, slot: i32, number: f32| -> Result<Vec<f64>> {
        let arguments = [Tensor::new([1, 1, 1], vec![number]), Tensor::new([1, 1], vec![slot])];
        Ok(executable.run(&arguments, states)?[0].to_f64())
    };
    let mut original = States::default();
    write(&mut original, 0, 5.0)?;
    let mut copy = original.clone();
    assert_eq!(write(&mut copy, 1, 6.0)?, [5.0, 6.0, 0.0]);
    assert_eq!(write(&mut original, 2, 7.0)?, [5.0, 0.0, 7.0]);
    assert!(write(&mut original, 3, 8.0).unwrap_err().to_string().contains("past the end"));
    Ok(())
}

#[test]
fn the_loss_and_the_backward_composites() {
    compare(|case| {
        let rows = case.size(200);
        let width = case.size(70);
        let x = case.input(&[rows, width]);
        let gradient = case.input(&[rows, width]);
        let mut indices =
            |below: usize| Tensor::new([rows], (0..rows).map(|_| case.size(below + 1) as i32 - 2).collect());
        let targets = indices(width);
        let places = indices(rows);
        let activation = case.pick(&[OpKind::Relu, OpKind::Silu, OpKind::Gelu]);
        let norm = case.pick(&[OpKind::RmsNorm, OpKind::LayerNorm]);
        let (kind, operands) = match case.size(7) {
            1 => (OpKind::CrossEntropy, args![logits = x, targets = targets]),
            2 => (OpKind::CrossEntropyGrad, args![logits = x, targets = targets, gradient = 100f32]),
            3 | 4 => (
                OpKind::ActivationGrad,
                args![x = x, gradient = gradient, of = activation.name(), mode = "TANH_APPROXIMATION"],
            ),
            5 => (
                OpKind::NormGrad,
                args![x = x, gradient = gradient, of = norm.name(), axes = [1], epsilon = 0.01f32],
            ),
            6 => (OpKind::ReduceSum, args![x = x, axes = [case.size(2) - 1]]),
            _ => (OpKind::Scatter, args![data = x, indices = places, updates = gradient, mode = "add"]),
        };
        case.builder.op(kind, operands)
    });
}

#[test]
fn transposes() {
    compare(|case| {
        let mut shape = [3, 6, 40, 70].map(|most| case.size(most));
        let mut perm = [0, 1, 2, 3];
        shape.shuffle(&mut case.random);
        perm.shuffle(&mut case.random);
        let x = case.input(&shape);
        case.builder.op(OpKind::Transpose, args![x = x, perm = perm])
    });
}

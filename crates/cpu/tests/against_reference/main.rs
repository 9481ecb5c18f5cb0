//! Every kernel, on every instruction set of this processor, against the op's plain definition.

mod axes;
mod case;
mod elementwise;
mod images;
mod products;

use anekit_cpu::{Cpu, States, Threads};
use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::{recurrence, visible};
use anekit_mil::{Arg, Builder, DType, OpKind, Result, Tensor, TensorType, Type, ValueId, args, reference};
use rand::Rng;

use crate::case::{Case, assert_close, compare};

/// Attention over tensors, with each choice of batch, heads, mask and causality.
fn attention_over_tensors(case: &mut Case) -> Result<ValueId> {
    let most_queries = case.pick(&[2, 30]);
    let queries = case.size(most_queries);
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
fn attention_over_repeated_heads() {
    compare(|case| {
        let [batch, key_heads, group, queries, keys, size] = [2, 3, 6, 2, 70, 80].map(|most| case.size(most));
        let heads = key_heads * group;
        let mut operands = args![query = case.input(&[batch, heads, queries, size])];
        for name in ["key", "value"] {
            let x = case.input(&[batch, key_heads, 1, keys, size]);
            // Only the first is how exporters repeat heads.
            let reps = case.pick(&[[1, 1, group, 1, 1], [1, 1, group, 1, 1], [1, group, 1, 1, 1]]);
            let x = case.builder.op(OpKind::Tile, args![x = x, reps = reps])?;
            let x = case.builder.op(OpKind::Reshape, args![x = x, shape = [batch, heads, keys, size]])?;
            operands.push((name, x.into()));
        }
        let mask = case.narrower(&[batch, heads, queries, keys]);
        operands.extend(args![mask = case.maybe(&mask)]);
        case.builder.op(OpKind::Attention, operands)
    });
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

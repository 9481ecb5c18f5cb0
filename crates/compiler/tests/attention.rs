//! How attention is recognised, which form of it devices see, and where the planner puts it and its caches.

use std::collections::BTreeSet;
use std::sync::Arc;

use anekit_compiler::plan::{Step, View};
use anekit_compiler::{Chip, Plan, PlanOptions, passes, plan};
use anekit_mil::reference::{States, evaluate};
use anekit_mil::{Builder, DType, Function, Op, OpKind, Result, Tensor, TensorType, Type, ValueId, args};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const WIDTH: usize = 16;

fn floats(random: &mut ChaCha8Rng, shape: &[usize]) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(|_| random.random_range(-1f32..1.0)).collect())
}

fn kinds(function: &Function) -> Vec<OpKind> {
    function.computations().map(|op| op.kind).collect()
}

/// Attention in one of the ways that exporters write it.
fn spelt_out(random: &mut ChaCha8Rng) -> Result<Function> {
    let mut builder = Builder::new("main");
    let key_heads = *[3, 1].choose(random).unwrap();
    let mut input = |name, shape: [usize; 4]| builder.input(name, TensorType::new(DType::Fp32, shape));
    let query = input("query", [2, 3, 4, 8])?;
    let key = input("key", [2, 5, key_heads, 8])?;
    let transposes_values = random.random();
    let value = input("value", if transposes_values { [2, key_heads, 6, 5] } else { [2, key_heads, 5, 6] })?;

    let transposes_keys: bool = random.random();
    let order = if transposes_keys { [0, 2, 1, 3] } else { [0, 2, 3, 1] };
    let mut key = builder.op(OpKind::Transpose, args![x = key, perm = order])?;
    if random.random() {
        key = builder.op(OpKind::Mul, args![x = key, y = 0.6f32])?;
    }
    let mut scores = builder.op(OpKind::Matmul, args![x = query, y = key, transpose_y = transposes_keys])?;
    match random.random_range(0..3) {
        0 => scores = builder.op(OpKind::Mul, args![x = 3f32, y = scores])?,
        1 => scores = builder.op(OpKind::RealDiv, args![x = scores, y = 3f32])?,
        _ => {}
    }
    if let Some(shape) =
        *[Some(&[2, 1, 1, 5][..]), Some(&[2, 3, 4, 5]), Some(&[4, 1]), None].choose(random).unwrap()
    {
        let mask = builder.input("mask", TensorType::new(DType::Fp32, shape))?;
        let operands =
            if random.random() { args![x = scores, y = mask] } else { args![x = mask, y = scores] };
        scores = builder.op(OpKind::Add, operands)?;
    }
    let weights = builder.op(OpKind::Softmax, args![x = scores])?;
    let result =
        builder.op(OpKind::Matmul, args![x = weights, y = value, transpose_y = transposes_values])?;
    builder.output("result", result)?;
    Ok(builder.finish())
}

#[test]
fn attention_that_is_spelt_out_becomes_one_op_with_the_same_result() -> Result<()> {
    for seed in 0..100 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let function = spelt_out(&mut random)?;
        let fused = passes::fix_shapes(&function, &[])?;
        anekit_mil::verify(&fused)?;
        let mut work = kinds(&fused);
        work.retain(|&kind| kind != OpKind::Transpose);
        assert_eq!(work, [OpKind::Attention], "seed {seed}");

        let inputs: Vec<_> =
            function.arguments().map(|input| floats(&mut random, &function.ty(input).shape)).collect();
        let expected = evaluate(&function, &inputs, &mut States::new())?[0].to_f64();
        let actual = evaluate(&fused, &inputs, &mut States::new())?[0].to_f64();
        assert_eq!(actual.len(), expected.len());
        assert!(
            actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-5),
            "seed {seed}"
        );
    }
    Ok(())
}

#[test]
fn attention_whose_weights_are_wanted_stays_spelt_out() -> Result<()> {
    let mut function = spelt_out(&mut ChaCha8Rng::seed_from_u64(0))?;
    let weights = function.computations().find(|op| op.kind == OpKind::Softmax).unwrap().results[0];
    function.body.outputs.push(weights);
    assert!(!kinds(&passes::fix_shapes(&function, &[])?).contains(&OpKind::Attention));
    Ok(())
}

fn cache(builder: &mut Builder, name: &str, slots: usize) -> Result<ValueId> {
    builder.input(name, Type::State(Box::new(TensorType::new(DType::Fp32, [1, slots, WIDTH]).into())))
}

/// Two layers of a decoder, whose attention has the form that compiled folders hold.
fn decoder(name: &str, rows: usize, slots: usize) -> Result<Function> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut builder = Builder::new(name);
    let mut x = builder.input("x", TensorType::new(DType::Fp32, [1, rows, WIDTH]))?;
    let positions = builder.input("positions", TensorType::new(DType::Int32, [1, rows]))?;
    for layer in 0..2 {
        builder.origin.layer = Some(layer);
        let mut operands = args![
            key_cache = cache(&mut builder, &format!("keys_{layer}"), slots)?,
            value_cache = cache(&mut builder, &format!("values_{layer}"), slots)?,
            positions = positions,
            heads = 2,
        ];
        let mut linear = |builder: &mut Builder, x| {
            builder.op(OpKind::Linear, args![x = x, weight = floats(&mut random, &[WIDTH, WIDTH])])
        };
        for name in ["query", "key", "value"] {
            operands.push((name, linear(&mut builder, x)?.into()));
        }
        let attended = builder.op(OpKind::Attention, operands)?;
        x = linear(&mut builder, attended)?;
    }
    builder.output("y", x)?;
    passes::fix_shapes(&builder.finish(), &[])
}

#[test]
fn an_attention_that_names_its_caches_becomes_two_writes_and_an_attention() -> Result<()> {
    let mut work = kinds(&decoder("main", 3, 8)?);
    work.retain(|&kind| kind != OpKind::Linear);
    assert_eq!(work, [OpKind::CacheWrite, OpKind::CacheWrite, OpKind::Attention].repeat(2));
    Ok(())
}

fn plan_decoder(slots: usize, options: &PlanOptions) -> Result<Plan> {
    let plan = plan(&[decoder("prefill", 3, slots)?, decoder("decode", 1, slots)?], options)?;
    plan.validate()?;
    Ok(plan)
}

/// Checks that each entry has the caches of `host_layers` and their ops on the host, and all else on the engine.
fn assert_host_attention(plan: &Plan, host_layers: &[usize], reason: &str) {
    let caches = |on_host: bool| -> BTreeSet<_> {
        let layers = (0..2).filter(|layer| host_layers.contains(layer) == on_host);
        layers.flat_map(|layer| [format!("keys_{layer}"), format!("values_{layer}")]).collect()
    };
    for entry in &plan.entries {
        let mut on_host = BTreeSet::new();
        let mut on_engine = BTreeSet::new();
        for step in &entry.steps {
            match step {
                Step::Host { function, .. } => {
                    let function = &plan.host_functions[*function];
                    on_host.extend(function.states().map(|state| function[state].name.clone()));
                }
                Step::Engine { inputs, .. } => {
                    let caches = inputs.iter().filter(|input| matches!(input.view, View::Cache { .. }));
                    on_engine.extend(caches.map(|input| input.value.name.clone()));
                }
            }
        }
        assert_eq!(on_host, caches(true), "{}", entry.name);
        assert_eq!(on_engine, caches(false), "{}", entry.name);
        let host_ops: Vec<_> = entry.host_ops().map(|op| op.op.as_str()).collect();
        assert_eq!(host_ops, ["cache_write", "cache_write", "attention"].repeat(host_layers.len()));
        assert!(entry.host_ops().all(|op| op.reason.contains(reason)), "{:?}", entry.host_ops().next());
    }
}

fn vetoing(is_vetoed: impl Fn(&Function, &Op) -> bool + Send + Sync + 'static) -> PlanOptions {
    let mut options = PlanOptions::new(Chip::base(4));
    options.vetoes.push(Arc::new(move |function, op| is_vetoed(function, op).then(|| "vetoed".into())));
    options
}

#[test]
fn a_vetoed_attention_takes_only_its_caches_to_the_host() -> Result<()> {
    let options = vetoing(|_, op| op.kind == OpKind::Attention);
    assert_host_attention(&plan_decoder(8, &options)?, &[0, 1], "vetoed");
    Ok(())
}

#[test]
fn a_veto_in_one_entry_moves_the_cache_in_all() -> Result<()> {
    for entry in ["prefill", "decode"] {
        for kind in [OpKind::Attention, OpKind::CacheWrite] {
            let options = vetoing(move |function, op| {
                function.name == entry && op.kind == kind && op.origin.layer == Some(1)
            });
            assert_host_attention(&plan_decoder(8, &options)?, &[1], "vetoed");
        }
    }
    Ok(())
}

#[test]
fn caches_too_long_for_the_engine_are_kept_by_the_host() -> Result<()> {
    assert_host_attention(&plan_decoder(1 << 17, &PlanOptions::new(Chip::base(1)))?, &[0, 1], "R-");
    Ok(())
}

#[test]
fn the_smallest_programs_keep_an_attention_with_its_writes() -> Result<()> {
    let options = PlanOptions { ops_per_program: Some(1), ..PlanOptions::new(Chip::base(4)) };
    let plan = plan_decoder(8, &options)?;
    assert_host_attention(&plan, &[], "");
    assert_eq!(plan.entries[0].dispatches(), 10);
    Ok(())
}

#[test]
fn operands_that_do_not_fit_are_refused() -> Result<()> {
    let mut builder = Builder::new("main");
    let mut input = |name, shape: &[usize]| builder.input(name, TensorType::new(DType::Fp32, shape));
    let x = input("x", &[2, 4, 12])?;
    let short = input("short", &[2, 3, 12])?;
    let narrow = input("narrow", &[2, 4, 8])?;
    let vector = input("vector", &[12])?;
    for (operands, message) in [
        (args![key = x, value = short], "4 keys but 3 values"),
        (args![key = vector, value = x], "`key` must be [batch.., sequence, channels]"),
        (args![key = x, value = x, heads = 5], "not a positive multiple of the 5 heads"),
        (args![key = narrow, value = narrow, heads = 3], "3 query heads cannot share 2"),
        (args![key = x, value = x, mask = short], "must broadcast to the scores"),
        (args![key = x, value = x, window = 2], "need `causal`"),
        (args![key = short, value = short, causal = true], "cannot stand at the last of 3 keys"),
        (args![key = x, value = x, causal = true, positions = Tensor::new([1], vec![0])], "int32 [2, 4]"),
    ] {
        let error = builder.op(OpKind::Attention, [args![query = x], operands].concat()).unwrap_err();
        assert!(error.to_string().contains(message), "{message}: {error}");
    }
    Ok(())
}

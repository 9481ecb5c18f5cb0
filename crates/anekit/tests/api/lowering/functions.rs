//! Functions that lowering spells out, against exact values.

use anekit::{DType, Graph, Model, Operand, Options, Result, Tensor, Value};
use anekit_mil::f16;
use anekit_mil::ops::elementwise::{Gelu, sigmoid};

use super::{CHIPS, sim};

type Build<'a> = &'a dyn Fn(&mut Graph, Value) -> Result<Value>;

fn run(options: &Options, numbers: &[f64], build: Build) -> Result<Vec<f64>> {
    let x =
        Tensor::from_f32(&[numbers.len()], numbers.iter().map(|&x| x as f32).collect())?.cast(DType::Fp16);
    let mut graph = Graph::new();
    let input = graph.input("x", DType::Fp16, x.shape())?;
    build(&mut graph, input).and_then(|y| graph.output("y", y))?;
    let mut model = Model::from_graph(&graph, options)?;
    assert!(model.plan().unwrap().entries[0].host_ops.is_empty(), "{:?}", model.plan());
    Ok(model.run(&[("x", x)])?["y"].to_f64())
}

fn half(number: f32) -> Result<Tensor> {
    Ok(Tensor::from_f32(&[], vec![number])?.cast(DType::Fp16))
}

fn binary(graph: &mut Graph, kind: &str, x: Value, y: impl Into<Operand>) -> Result<Value> {
    graph.op(kind, [("x", x.into()), ("y", y.into())])
}

/// The figures that the manual gives. `--nocapture` prints them.
#[test]
fn what_is_spelt_out_beats_the_engines_own_table() -> Result<()> {
    let inputs: Vec<_> =
        (-6144..=6144).map(|step| f16::from_f64(f64::from(step) / 1024.0).to_f64()).collect();
    let cases = [
        ("sigmoid", sigmoid as fn(f64) -> f64),
        ("silu", |x| x * sigmoid(x)),
        ("gelu", |x| Gelu::Exact.apply(x)),
    ];
    for (kind, exact) in cases {
        let error = |options: Options| -> Result<f64> {
            let actual = run(&options, &inputs, &|graph, x| graph.op(kind, [("x", x.into())]))?;
            // Relative to the result, where fp16 itself is coarser than the tables.
            let errors =
                actual.iter().zip(&inputs).map(|(y, &x)| (y - exact(x)).abs() / exact(x).abs().max(1.0));
            Ok(errors.fold(0.0, f64::max))
        };
        let (own, spelt_out) = (error(sim("m6").as_is(true))?, error(sim("m6"))?);
        println!("{kind}: {own:.4} from its table, {spelt_out:.4} spelt out");
        assert!(3.0 * spelt_out < own, "{kind}: {spelt_out} against {own}");
    }
    Ok(())
}

#[test]
fn gates_are_wholly_open_or_shut_far_from_zero() -> Result<()> {
    let inputs = [-65504.0, -300.0, -20.0, 20.0, 300.0, 65504.0];
    for kind in ["silu", "gelu"] {
        let actual = run(&sim("m4"), &inputs, &|graph, x| graph.op(kind, [("x", x.into())]))?;
        assert_eq!(actual, inputs.map(|x| x.max(0.0)), "{kind}");
    }
    Ok(())
}

#[test]
fn round_takes_ties_to_even_for_every_number() -> Result<()> {
    let inputs: Vec<_> =
        (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f64()).filter(|x| x.is_finite()).collect();
    let actual = run(&sim("m5"), &inputs, &|graph, x| graph.op("round", [("x", x.into())]))?;
    let wrong: Vec<_> = inputs.iter().zip(actual).filter(|(x, y)| x.round_ties_even() != *y).collect();
    assert!(wrong.is_empty(), "{wrong:?}");
    Ok(())
}

#[test]
fn floor_division_is_exact_although_the_reciprocal_is_not() -> Result<()> {
    let inputs: Vec<_> = (-300..=300).map(f64::from).collect();
    for divisor in [3.0, 7.0, -11.0, 49.0] {
        let by_constant: Build = &|graph, x| binary(graph, "floor_div", x, half(divisor)?);
        let by_tensor: Build = &|graph, x| {
            let zeros = binary(graph, "sub", x, x)?;
            binary(graph, "add", zeros, half(divisor)?)
                .and_then(|divisor| binary(graph, "floor_div", x, divisor))
        };
        let expected: Vec<_> = inputs.iter().map(|x| (x / f64::from(divisor)).floor()).collect();
        assert_eq!(run(&sim("m5"), &inputs, by_constant)?, expected, "{divisor}");
        assert_eq!(run(&sim("m5"), &inputs, by_tensor)?, expected, "{divisor}");
    }
    Ok(())
}

#[test]
fn a_power_by_a_tensor_keeps_the_sign_of_its_base() -> Result<()> {
    let (bases, exponents) = ([-2.0, -2.0, -3.0, 0.0, 0.0, 1.5], [2f32, 3.0, -1.0, 0.0, 2.0, 0.5]);
    let build: Build =
        &|graph, x| binary(graph, "pow", x, Tensor::from_f32(&[6], exponents.to_vec())?.cast(DType::Fp16));
    for chip in CHIPS {
        for ((actual, base), exponent) in
            run(&sim(chip), &bases, build)?.into_iter().zip(bases).zip(exponents)
        {
            let expected = f64::powf(base, exponent.into());
            assert!((actual - expected).abs() <= 3e-3 * expected.abs(), "{base}^{exponent} is not {actual}");
        }
    }
    Ok(())
}

#[test]
fn select_passes_infinities_on_and_hides_them() -> Result<()> {
    let build: Build = &|graph, x| {
        let is_large = binary(graph, "greater", x, half(1.0)?)?;
        graph.op(
            "select",
            [("cond", is_large.into()), ("a", half(f32::NEG_INFINITY)?.into()), ("b", x.into())],
        )
    };
    let low = f64::NEG_INFINITY;
    assert_eq!(run(&sim("m4"), &[0.25, 3.0, f64::INFINITY, low], build)?, [0.25, low, low, low]);
    Ok(())
}

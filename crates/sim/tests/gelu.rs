//! The closer form of the exact GELU, which a speech model's plan asks for.

mod support;

use anekit_compiler::{Chip, PlanOptions, plan};
use anekit_cpu::Threads;
use anekit_mil::ops::elementwise::Gelu;
use anekit_mil::{Builder, DType, OpKind, Result, TensorType, args, f16};
use anekit_sim::Simulator;

fn gelu(inputs: &[f32], close_gelu: bool) -> Result<Vec<f32>> {
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp16, [inputs.len()]))?;
    let y = builder.op(OpKind::Gelu, args![x = x])?;
    builder.output("y", y)?;
    let options = PlanOptions { force_engine: true, close_gelu, ..PlanOptions::new(Chip::DEFAULT) };
    let plan = plan(&[builder.finish()], &options)?;
    support::run(&Simulator::new(plan.chip, Threads::new(1)), &plan, inputs, inputs.len())
}

#[test]
fn its_error_has_no_bias_where_most_of_a_layers_values_lie() -> Result<()> {
    let inputs: Vec<_> = (-1024..-512).map(|step| f16::from_f32(step as f32 / 256.0).to_f32()).collect();
    let bias = |close_gelu| -> Result<f64> {
        let results = gelu(&inputs, close_gelu)?;
        let errors = results.iter().zip(&inputs).map(|(&y, &x)| f64::from(y) - Gelu::Exact.apply(x.into()));
        Ok(errors.sum::<f64>().abs() / inputs.len() as f64)
    };
    let (usual, close) = (bias(false)?, bias(true)?);
    assert!(close < 2.6e-5 && usual > 2e-4, "{close} against {usual}");
    Ok(())
}

#[test]
fn it_is_wholly_open_or_shut_far_from_zero() -> Result<()> {
    let inputs = [-65504.0, -300.0, -20.0, -11.0, 11.0, 20.0, 300.0, 65504.0];
    assert_eq!(gelu(&inputs, true)?, inputs.map(|x| x.max(0.0)));
    Ok(())
}

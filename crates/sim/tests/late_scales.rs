//! Nobody knows whether the chip applies the scale of int8 weights before or after a sum. Lowering must suit both.

mod support;

use anekit_compiler::{Chip, PlanOptions, plan, plan_as_is};
use anekit_cpu::Threads;
use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{
    Builder, DType, Function, OpKind, Program, Result, Tensor, TensorType, args, f16, reference,
};
use anekit_sim::Simulator;

/// One output of a product with a row of inputs, which a norm may come before.
fn product(codes: &[i8], scale: f32, after_norm: bool) -> Result<Function> {
    let mut builder = Builder::new("main");
    let shape = [1, codes.len(), 1, 1];
    let coding = Coding::Scales(Tensor::new([1], vec![f16::from_f32(scale)]));
    let weight = Compressed { codes: Tensor::new(shape, codes.to_vec()), coding };
    let y = if after_norm {
        let x = builder.input("x", TensorType::new(DType::Fp16, [1, codes.len()]))?;
        let x = builder.op(OpKind::RmsNorm, args![x = x, axes = [1], epsilon = 0f32])?;
        let weight = weight.reshape(&shape[..2]).emit(&mut builder)?;
        builder.op(OpKind::Linear, args![x = x, weight = weight])?
    } else {
        let x = builder.input("x", TensorType::new(DType::Fp16, shape))?;
        let weight = weight.emit(&mut builder)?;
        builder.op(OpKind::Conv, args![x = x, weight = weight])?
    };
    builder.output("y", y)?;
    Ok(builder.finish())
}

/// The first output on a chip that scales early, and on one that scales late.
fn both_ways(plan: &anekit_compiler::Plan, inputs: &[f32]) -> Result<[f32; 2]> {
    let early = Simulator::new(plan.chip, Threads::new(1));
    let late = early.clone().with_late_scales();
    Ok([support::run(&early, plan, inputs, 1)?[0], support::run(&late, plan, inputs, 1)?[0]])
}

fn as_written(function: &Function) -> Result<anekit_compiler::Plan> {
    plan_as_is(&Program::new(vec![function.clone()]), function, function, Chip::DEFAULT)
}

#[test]
fn a_late_scale_gives_the_product_that_cadamcat_saw_on_an_m5() -> Result<()> {
    let codes = [
        2, -2, 4, -7, 1, 0, -6, -3, 3, 1, -6, 0, -2, -6, -6, 1, 5, 5, 5, 6, 7, 3, -8, -1, 1, 2, -3, 4, -2, 0,
        2, -7,
    ];
    let steps: [i8; 32] = [
        -42, -7, 5, 25, -2, 6, 18, 6, -34, 10, -7, 6, 8, 28, 10, 1, 7, 7, -17, -7, -27, -83, 60, -7, -8, -24,
        15, -16, -9, 18, 3, 42,
    ];
    let plan = as_written(&product(&codes, 245.0 / 32768.0, false)?)?;
    let [early, late] = both_ways(&plan, &steps.map(|step| f32::from(step) / 256.0))?;
    assert_eq!(late, -981.0 / 16384.0);
    assert_ne!(early, late);
    Ok(())
}

#[test]
fn lowered_products_are_right_either_way() -> Result<()> {
    // Every term has the same sign, so the codes' sum is as large as it can be.
    let codes: Vec<i8> = (0..4096).map(|at| [127, -100, 90][at % 3]).collect();
    let signs = |size: f32| codes.iter().map(|code| size * f32::from(code.signum())).collect::<Vec<_>>();
    let [_, unprotected] = both_ways(&as_written(&product(&codes, 1e-4, false)?)?, &signs(1.0))?;
    assert!(unprotected.is_infinite());
    for (chip, after_norm) in [(1, false), (3, true), (4, true), (5, false)] {
        for (scale, size) in [(1e-4, 1.0), (1e-4, 1000.0), (0.1, 1.0 / 1024.0), (1e-6, 30_000.0)] {
            let function = product(&codes, scale, after_norm)?;
            let inputs = signs(size);
            let x = Tensor::new(function.ty(function.body.inputs[0]).shape.clone(), inputs.clone());
            let exact = reference::evaluate(&function, &[x], &mut Default::default())?[0].to_f32()[0];
            let options = PlanOptions { force_engine: true, ..PlanOptions::new(Chip::base(chip)) };
            for actual in both_ways(&plan(&[function], &options)?, &inputs)? {
                assert!(
                    (actual / exact - 1.0).abs() < 0.004,
                    "M{chip}, {scale} by {size}: {actual} for {exact}"
                );
            }
        }
    }
    Ok(())
}

//! How the entries of a plan share programs and weights.

use std::collections::{BTreeMap, BTreeSet};

use anekit_compiler::compress::{self, Settings, WeightFormat};
use anekit_compiler::plan::Step;
use anekit_compiler::{Chip, Plan, PlanOptions, lower_alone, passes, plan};
use anekit_mil::device::Source;
use anekit_mil::{Builder, DType, Function, Literal, OpKind, Result, Tensor, TensorType, args, blob, text};

const WIDTH: usize = 128;
const LAYERS: usize = 4;

fn weights() -> Vec<Tensor> {
    let number = |layer: usize, index: usize| ((index * (layer + 3)) as f32).sin() / 8.0;
    let weight = |layer| (0..WIDTH * WIDTH).map(|index| number(layer, index)).collect();
    (0..LAYERS).map(|layer| Tensor::new([WIDTH, WIDTH], weight(layer))).collect()
}

fn layers(rows: usize, weights: &[Tensor]) -> Result<Function> {
    let mut builder = Builder::new(&format!("rows_{rows}"));
    let mut x = builder.input("x", TensorType::new(DType::Fp32, [rows, weights[0].ty().width()]))?;
    for (layer, weight) in weights.iter().enumerate() {
        builder.origin.layer = Some(layer);
        x = builder.op(OpKind::Linear, args![x = x, weight = weight.clone()])?;
        x = builder.op(OpKind::Relu, args![x = x])?;
    }
    builder.output("y", x)?;
    passes::fix_shapes(&builder.finish(), &[])
}

fn options() -> PlanOptions {
    PlanOptions { force_engine: true, layers_per_program: Some(2), ..PlanOptions::new(Chip::DEFAULT) }
}

fn ladder(rows: &[usize], weights: &[Tensor], options: &PlanOptions) -> Result<Plan> {
    let functions = rows.iter().map(|&rows| layers(rows, weights)).collect::<Result<Vec<_>>>()?;
    let plan = plan(&functions, options)?;
    plan.validate()?;
    Ok(plan)
}

fn calls(plan: &Plan, entry: usize) -> Vec<(usize, Option<&str>)> {
    let steps = plan.entries[entry].steps.iter();
    let calls = steps.filter_map(|step| match step {
        Step::Engine { program, function, .. } => Some((*program, function.as_deref())),
        Step::Host { .. } => None,
    });
    calls.collect()
}

/// A function with its weights, whatever it is called and wherever they lie.
fn loaded(source: &Source, name: &str) -> Result<Function> {
    let mut program = text::parse(&source.text)?;
    blob::load(&mut program, |_| Ok(source.weights.clone()))?;
    Ok(Function { name: String::new(), ..program.function(name).unwrap().clone() })
}

#[test]
fn entries_are_functions_over_one_copy_of_the_weights() -> Result<()> {
    let weights = weights();
    let rows = [64, 128, 256];
    let shared = ladder(&rows, &weights, &options())?;
    let apart = ladder(&rows, &weights, &PlanOptions { separate_programs: true, ..options() })?;
    assert_eq!(shared.resident_weight_bytes(), ladder(&[64], &weights, &options())?.resident_weight_bytes());
    assert_eq!(apart.resident_weight_bytes(), 3 * shared.resident_weight_bytes());
    for (entry, name) in ["procedure000", "procedure001", "procedure002"].into_iter().enumerate() {
        assert_eq!(calls(&shared, entry), [(0, Some(name)), (1, Some(name))]);
        assert_eq!(calls(&apart, entry), [(2 * entry, None), (2 * entry + 1, None)]);
        for part in 0..2 {
            assert_eq!(text::parse(&shared.programs[part].text)?.functions[entry].name, name);
            assert!(
                loaded(&shared.programs[part], name)? == loaded(&apart.programs[2 * entry + part], "main")?
            );
        }
    }
    Ok(())
}

#[test]
fn equal_weights_at_new_addresses_are_stored_once() -> Result<()> {
    let rebuilt = plan(&[layers(64, &weights())?, layers(128, &weights())?], &options())?;
    assert_eq!(
        rebuilt.resident_weight_bytes(),
        ladder(&[64], &weights(), &options())?.resident_weight_bytes()
    );
    Ok(())
}

#[test]
fn entries_that_are_lowered_alike_call_one_function() -> Result<()> {
    // Both are padded to 64 lanes.
    let plan = ladder(&[40, 50], &weights(), &options())?;
    assert_eq!([calls(&plan, 0), calls(&plan, 1)], [[(0, None), (1, None)]; 2]);
    Ok(())
}

#[test]
fn a_step_that_names_a_missing_function_is_refused() -> Result<()> {
    let mut plan = ladder(&[64, 128], &weights(), &options())?;
    plan.programs[1].text = plan.programs[1].text.replace("procedure001", "other");
    assert!(plan.validate().unwrap_err().to_string().contains("no function `procedure001`"));
    Ok(())
}

fn settings(format: WeightFormat, outline: bool) -> Settings {
    Settings { format: Some(format), is_for_engine: false, threads: 1, spares_head: false, outline }
}

fn compressed(weights: &[Tensor], format: WeightFormat, outline: bool) -> Result<Vec<Function>> {
    let mut functions = vec![layers(64, weights)?, layers(128, weights)?];
    compress::weights(&mut functions, &settings(format, outline))?;
    Ok(functions)
}

/// The type of the blob at each offset that holds a kernel.
fn kernels(source: &Source) -> Result<Vec<TensorType>> {
    let mut program = text::parse(&source.text)?;
    let blobs = blob::literals(&mut program).into_iter().filter_map(|literal| match literal {
        Literal::Blob(blob) if blob.ty.count() == WIDTH * WIDTH => Some((blob.offset, blob.ty.clone())),
        _ => None,
    });
    Ok(blobs.collect::<BTreeMap<_, _>>().into_values().collect())
}

#[test]
fn an_outline_has_the_kernels_of_the_real_plan_and_reads_no_weight() -> Result<()> {
    // Whatever read these would refuse them, and whatever compared them would find them equal.
    let poisoned: Vec<_> =
        (0..LAYERS).map(|_| Tensor::new([WIDTH, WIDTH], vec![f32::NAN; WIDTH * WIDTH])).collect();
    let outline_options = PlanOptions { outline: true, ..options() };
    for format in [WeightFormat::Fp16, WeightFormat::Int8, WeightFormat::Int4] {
        let real = plan(&compressed(&weights(), format, false)?, &options())?;
        let outline = plan(&compressed(&poisoned, format, true)?, &outline_options)?;
        assert_eq!((outline.programs.len(), outline.resident_weight_bytes()), (2, 0));
        for (outline, real) in outline.programs.iter().zip(&real.programs) {
            assert_eq!(kernels(outline)?, kernels(real)?, "{format:?}");
        }
    }
    let function = layers(64, &poisoned)?;
    let first = function.body.ops.iter().position(|op| op.kind == OpKind::Linear).unwrap();
    assert!(lower_alone(&function, &[first], &options()).is_err());
    assert!(lower_alone(&function, &[first], &outline_options)?.weights.is_empty());
    Ok(())
}

#[test]
fn entries_of_any_widths_cut_a_kernel_alike() -> Result<()> {
    let weights = [Tensor::zeros(TensorType::new(DType::Fp16, [2048, 8192]))];
    let parts = |rows: &[usize], format| -> Result<usize> {
        let mut functions = rows.iter().map(|&rows| layers(rows, &weights)).collect::<Result<Vec<_>>>()?;
        compress::weights(&mut functions, &settings(format, true))?;
        let plan = plan(&functions, &PlanOptions { outline: true, ..options() })?;
        let mut program = text::parse(&plan.programs[0].text)?;
        let offsets = blob::literals(&mut program).into_iter().filter_map(|literal| match literal {
            Literal::Blob(blob) if blob.ty.count() > 1 << 20 => Some(blob.offset),
            _ => None,
        });
        Ok(offsets.collect::<BTreeSet<_>>().len())
    };
    assert_ne!(
        parts(&[128], WeightFormat::Int8)?,
        parts(&[8], WeightFormat::Int8)?,
        "alone, the width decides"
    );
    assert_eq!(parts(&[128, 8], WeightFormat::Int8)?, 1);
    // In fp16 this size streams slowly, as do its halves.
    assert_eq!(parts(&[128, 8], WeightFormat::Fp16)?, 3);
    Ok(())
}

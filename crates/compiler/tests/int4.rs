//! What samples of a layer's inputs do for 4-bit weights.

use anekit_compiler::compress::{Conversion, Inputs, Samples, Settings, WeightFormat};
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{Builder, DType, Function, OpKind, Result, Tensor, TensorType, args, reference};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const WIDTH: usize = 96;
const ROWS: usize = 200;
/// Enough of them for the fit to believe most of what they show.
const PIECES: usize = 40;

fn uniform(random: &mut ChaCha8Rng, shape: [usize; 2]) -> Tensor {
    Tensor::new(shape, (0..shape[0] * shape[1]).map(|_| random.random_range(-1f32..1.0)).collect())
}

/// Every channel is as loud as any other, but they move in eights.
fn correlated(random: &mut ChaCha8Rng) -> Tensor {
    let shared = uniform(random, [ROWS, WIDTH / 8]);
    let numbers =
        shared.to_f32().iter().flat_map(|&x| [x; 8]).map(|x| x + random.random_range(-0.1..0.1)).collect();
    Tensor::new([ROWS, WIDTH], numbers)
}

fn products(weights: &[Tensor]) -> Result<Function> {
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp32, [ROWS, WIDTH]))?;
    for (index, weight) in weights.iter().enumerate() {
        let y = builder.op(OpKind::Linear, args![x = x, weight = weight.clone()])?;
        builder.output(&format!("y{index}"), y)?;
    }
    Ok(builder.finish())
}

fn converted(function: &Function, samples: &Samples) -> Result<Function> {
    let format = Some(WeightFormat::Int4);
    let settings = Settings { format, is_for_engine: false, threads: 2, spares_head: false, outline: false };
    let mut functions = [function.clone()];
    let conversion = Conversion::new(&functions, &settings);
    let results = conversion.run(&functions, samples, &|_, _| {})?;
    conversion.apply(&mut functions, &results);
    let [function] = functions;
    Ok(function)
}

fn inputs(rows: &Tensor) -> Inputs {
    let (piece, peak) = Inputs::prepared(rows);
    Inputs { pieces: vec![piece; PIECES], file: None, peak }
}

#[test]
fn roundings_make_up_for_one_another_on_inputs_that_the_fit_has_not_seen() -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let weight = uniform(&mut random, [40, WIDTH]);
    let function = products(std::slice::from_ref(&weight))?;
    let unseen = [correlated(&mut random)];
    let result = |function: &Function| {
        Ok(reference::evaluate(function, &unseen, &mut Default::default())?[0].to_f64())
    };
    let exact = result(&function)?;
    let error = |samples: &Samples| -> Result<f64> {
        let rounded: Vec<f64> = result(&converted(&function, samples)?)?;
        Ok(rounded.iter().zip(&exact).map(|(rounded, exact)| (rounded - exact).powi(2)).sum())
    };
    let fitted = error(&Samples::from([(weight.identity(), inputs(&correlated(&mut random)))]))?;
    let nearest = error(&Samples::new())?;
    assert!(fitted < 0.5 * nearest, "{fitted} against {nearest}");
    Ok(())
}

#[test]
fn int8_goes_first_to_a_matrix_with_an_outsized_input_and_stays_within_five_bits() -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let weights: Vec<_> = (0..9).map(|_| uniform(&mut random, [8, WIDTH])).collect();
    let ordinary = correlated(&mut random);
    let mut outsized = ordinary.to_f32().into_owned();
    outsized[5] = 1e4;
    let mut samples: Samples = weights.iter().map(|weight| (weight.identity(), inputs(&ordinary))).collect();
    samples.insert(weights[6].identity(), inputs(&Tensor::new([ROWS, WIDTH], outsized)));

    let function = converted(&products(&weights)?, &samples)?;
    let linears = function.computations().filter(|op| op.kind == OpKind::Linear);
    let bits: Vec<_> = linears
        .map(|op| Compressed::of(&function, op.arg("weight").unwrap()).unwrap().codes.dtype().bits())
        .collect();
    assert_eq!((bits[6], bits.iter().sum::<usize>()), (8, 7 * 4 + 2 * 8));
    Ok(())
}

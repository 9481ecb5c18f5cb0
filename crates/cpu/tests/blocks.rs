//! Products with block weights, on every instruction set of this processor, against their plain reading.

use anekit_cpu::{Cpu, Isa, States, Threads};
use anekit_mil::{BlockForm, Builder, Bytes, DType, Function, OpKind, Result, Tensor, TensorType, args, f16};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Any bits make a block, as long as its fp16 numbers are finite.
fn weight(random: &mut ChaCha8Rng, form: BlockForm, shape: [usize; 2], fill: Option<u8>) -> Tensor {
    let ty = TensorType::new(DType::Blocks(form), shape);
    let mut bytes: Vec<u8> =
        (0..ty.dtype.bytes(ty.count())).map(|_| fill.unwrap_or(random.random())).collect();
    for block in bytes.chunks_mut(form.bytes()) {
        for &at in form.halves() {
            block[at..at + 2].copy_from_slice(&f16::from_f32(random.random_range(-1.0..1.0)).to_le_bytes());
        }
    }
    Tensor::from_bytes(ty, Bytes::new(bytes)).unwrap()
}

/// With a bias, which must be added once however the depth is cut.
fn layer(x: &Tensor, weight: &Tensor) -> Result<Function> {
    let mut builder = Builder::new("main");
    let x = builder.input("x", x.ty().clone())?;
    let bias = Tensor::new([weight.shape()[0]], vec![1f32; weight.shape()[0]]);
    let product = builder.op(OpKind::Linear, args![x = x, weight = weight.clone(), bias = bias])?;
    builder.output("y", product)?;
    Ok(builder.finish())
}

/// Each 32 numbers become multiples of a 127th of the largest.
fn rounded(x: &[f32]) -> Vec<f32> {
    let round = |group: &[f32]| {
        let largest = group.iter().fold(1e-33f32, |largest, x| largest.max(x.abs()));
        Vec::from_iter(group.iter().map(|x| (x * (127.0 / largest)).round_ties_even() * (largest / 127.0)))
    };
    x.chunks(32).flat_map(round).collect()
}

fn compare(x: &Tensor, weight: &Tensor) {
    let depth = x.ty().width();
    let (left, right) = (rounded(&x.to_f32()), weight.to_f32());
    for isa in Isa::available() {
        let executable = Cpu::with_isa(Threads::new(2), isa).prepare(layer(x, weight).unwrap()).unwrap();
        let actual = executable.run(std::slice::from_ref(x), &mut States::default()).unwrap().remove(0);
        let pairs = left.chunks(depth).flat_map(|row| right.chunks(depth).map(move |column| (row, column)));
        for (index, (actual, (row, column))) in actual.to_f64().into_iter().zip(pairs).enumerate() {
            let products = row.iter().zip(column).map(|(&x, &weight)| f64::from(x) * f64::from(weight));
            let (sum, size) =
                products.fold((1.0, 1.0), |(sum, size), product| (sum + product, size + product.abs()));
            // A code and its offset are added apart, so rounding follows the largest that a weight can be.
            let tolerance = 1e-5 * size + 1e-3;
            let case = format!("{isa:?}, {} by {}, element {index}", x.ty(), weight.ty());
            assert!((actual - sum).abs() < tolerance, "{case}: {actual}, not {sum}");
        }
    }
}

fn uniform(random: &mut ChaCha8Rng, shape: [usize; 2]) -> Tensor {
    Tensor::new(shape, (0..shape[0] * shape[1]).map(|_| random.random_range(-1f32..1.0)).collect())
}

#[test]
fn every_form_gives_the_product_of_the_rounded_rows() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for &form in BlockForm::ALL {
        for rows in [1, 2, 3, 4, 5, 13] {
            // Small blocks need not fill their last span.
            let depth = form.weights() * random.random_range(1..=600 / form.weights());
            let columns = random.random_range(1..=40);
            compare(&uniform(&mut random, [rows, depth]), &weight(&mut random, form, [columns, depth], None));
        }
    }
}

#[test]
fn the_largest_codes_and_integers_overflow_nothing() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for &form in BlockForm::ALL {
        for (rows, fill, x) in
            [(1, 0xff, 1f32), (3, 0xff, -1.0), (1, 0x80, -1.0), (3, 0x80, -1.0), (3, 0x7f, 1.0)]
        {
            compare(
                &Tensor::new([rows, 256], vec![x; rows * 256]),
                &weight(&mut random, form, [2, 256], Some(fill)),
            );
        }
    }
}

#[test]
fn a_depth_that_is_cut_adds_up() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    compare(&uniform(&mut random, [300, 1312]), &weight(&mut random, BlockForm::Q4_0, [2, 1312], None));
}

#[test]
fn a_nan_reaches_its_own_row_alone() {
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let weight = weight(&mut random, BlockForm::Q8_0, [1, 64], None);
    for rows in [2, 4] {
        let mut floats = vec![0.5; rows * 64];
        floats[40] = f32::NAN;
        let x = Tensor::new([rows, 64], floats);
        let executable = Cpu::new(Threads::new(1)).prepare(layer(&x, &weight).unwrap()).unwrap();
        let results = executable.run(&[x], &mut States::default()).unwrap()[0].to_f64();
        assert!(results[0].is_nan() && results[1..].iter().all(|result| result.is_finite()), "{results:?}");
    }
}

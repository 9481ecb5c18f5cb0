//! The programs that the suites time: chains of square products, with data whose result can be checked.

use anekit_mil::{
    Builder, DType, Error, Function, Literal, OpKind, Result, Tensor, TensorType, ValueId, args, f16,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Positions lie in rows of this width.
const WIDTH: usize = 64;
const CHECKED_POSITIONS: usize = 4;
/// Activations have a deviation of 1 at most, so int8 at this step reaches four deviations.
const INT8_STEP: f32 = 1.0 / 32.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Conv,
    Matmul,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Supply {
    Constant,
    Runtime,
    /// Constant int8 weights, with int8 activations between the layers.
    Int8,
}

/// `depth` layers that each apply the same `channels` x `channels` weight at every position.
#[derive(Clone, Copy)]
pub struct Workload {
    pub form: Form,
    pub weights: Supply,
    pub channels: usize,
    pub positions: usize,
    pub depth: usize,
    pub seed: u64,
}

/// A workload with its data.
pub struct Case {
    pub workload: Workload,
    pub function: Function,
    /// In the order of the function's inputs.
    pub inputs: Vec<(&'static str, Tensor)>,
    /// `[outputs, inputs]`.
    weight: Tensor,
}

impl Workload {
    pub fn conv(channels: usize, positions: usize, depth: usize) -> Self {
        Self { form: Form::Conv, weights: Supply::Constant, channels, positions, depth, seed: 0 }
    }

    pub fn operations(&self) -> f64 {
        2.0 * (self.channels.pow(2) * self.depth) as f64 * self.positions as f64
    }

    pub fn weight_bytes(&self) -> f64 {
        self.channels.pow(2) as f64 * if self.weights == Supply::Int8 { 1.0 } else { 2.0 }
    }

    pub fn activation_bytes(&self) -> f64 {
        2.0 * (self.channels * self.positions) as f64
    }

    /// Operations for each byte of the weight, the input and the output.
    pub fn intensity(&self) -> f64 {
        self.operations() / (self.weight_bytes() + 2.0 * self.activation_bytes())
    }

    /// The same form of program, small enough to simulate.
    pub fn reduced(self) -> Self {
        Self { channels: self.channels.min(512), positions: WIDTH, depth: self.depth.min(8), ..self }
    }

    pub fn case(self) -> Result<Case> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        let shape = match self.form {
            Form::Conv => [1, self.channels, self.positions / WIDTH, WIDTH],
            Form::Matmul => [1, 1, self.positions, self.channels],
        };
        let data = (0..self.channels * self.positions).map(|_| random.random_range(-1.7..1.7f32)).collect();
        let mut inputs = vec![("x", Tensor::new(shape, data).cast(DType::Fp16))];
        let weight = self.weight(&mut random);
        let operand = match self.form {
            Form::Conv => weight.reshape([self.channels, self.channels, 1, 1]),
            Form::Matmul => weight.transpose().reshape([1, 1, self.channels, self.channels]),
        };
        if self.weights == Supply::Runtime {
            inputs.push(("w", operand.clone()));
        }
        Ok(Case { workload: self, function: self.function(inputs[0].1.ty(), operand)?, inputs, weight })
    }

    /// A Hadamard matrix with random signs. It has no zeros for the engine to skip, and for a power of two it is
    /// orthogonal, so that values keep their size through any chain.
    fn weight(&self, random: &mut ChaCha8Rng) -> Tensor {
        let size = self.magnitude();
        let [rows, columns] =
            [(); 2].map(|()| (0..self.channels).map(|_| random.random_range(0..2)).collect::<Vec<u32>>());
        let mut elements = Vec::with_capacity(self.channels.pow(2));
        for (row, flip) in rows.iter().enumerate() {
            let sign = |(column, other): (usize, &u32)| ((row & column).count_ones() + flip + other) % 2;
            elements.extend(columns.iter().enumerate().map(|column| [size, -size][sign(column) as usize]));
        }
        Tensor::new([self.channels; 2], elements)
    }

    fn magnitude(&self) -> f16 {
        f16::from_f32((self.channels as f32).sqrt().recip())
    }

    fn function(&self, input: &TensorType, operand: Tensor) -> Result<Function> {
        let mut builder = Builder::new("main");
        let mut x = builder.input("x", input.clone())?;
        let weight = match self.weights {
            Supply::Constant => builder.tensor(operand),
            Supply::Runtime => builder.input("w", operand.ty().clone())?,
            Supply::Int8 => self.int8_weight(&mut builder, &operand)?,
        };
        for layer in 0..self.depth {
            if self.weights == Supply::Int8 && layer > 0 {
                let scale = f16::from_f32(INT8_STEP);
                x = builder.op(OpKind::Quantize, args![input = x, scale = scale, output_dtype = "int8"])?;
                x = builder.op(OpKind::Dequantize, args![input = x, scale = scale])?;
            }
            x = match self.form {
                Form::Conv => builder.op(
                    OpKind::Conv,
                    args![
                        x = x,
                        weight = weight,
                        strides = [1, 1],
                        pad_type = "valid",
                        pad = [0; 4],
                        dilations = [1, 1],
                        groups = 1
                    ],
                )?,
                Form::Matmul => builder
                    .op(OpKind::Matmul, args![x = x, y = weight, transpose_x = false, transpose_y = false])?,
            };
        }
        builder.output("y", x)?;
        let mut function = builder.finish();
        // All the programs that are known to run name each op.
        for op in &mut function.body.ops {
            op.attributes.push(("name".into(), Literal::Text(function.values[op.results[0].0].name.clone())));
        }
        Ok(function)
    }

    fn int8_weight(&self, builder: &mut Builder, weight: &Tensor) -> Result<ValueId> {
        const CODE: i8 = 64;
        let codes = weight.to_f32().iter().map(|&number| if number > 0.0 { CODE } else { -CODE }).collect();
        let codes = Tensor::new(weight.shape(), codes);
        let scale = self.magnitude() / f16::from(CODE);
        let operands =
            args![quantized_data = codes, zero_point = Tensor::scalar(0i8), scale = scale, axis = 0];
        builder.op(OpKind::ConstexprAffineDequantize, operands)
    }
}

impl Case {
    /// Compares the output at a few positions with plain loops in fp32.
    pub fn check(&self, output: &Tensor) -> Result<()> {
        let Workload { form, weights, channels, positions, depth, .. } = self.workload;
        let input = &self.inputs[0].1;
        if output.shape() != input.shape() {
            return Err(Error::system(format!("the output has the wrong shape, {:?}", output.shape())));
        }
        let weight = self.weight.to_f32();
        let input = input.to_f32();
        let output = output.to_f32();
        let mut expected = Vec::new();
        let mut actual = Vec::new();
        for position in (0..CHECKED_POSITIONS).map(|index| index * (positions - 1) / (CHECKED_POSITIONS - 1))
        {
            let index = |channel| match form {
                Form::Conv => channel * positions + position,
                Form::Matmul => position * channels + channel,
            };
            let mut x: Vec<_> = (0..channels).map(|channel| input[index(channel)]).collect();
            for _ in 0..depth {
                x = weight.chunks(channels).map(|row| row.iter().zip(&x).map(|(w, x)| w * x).sum()).collect();
            }
            expected.extend(x);
            actual.extend((0..channels).map(|channel| output[index(channel)]));
        }
        // Each layer's rounding is independent of the others'. An unrelated result has an error of 1 or more.
        let each_layer = if weights == Supply::Int8 { 0.02 } else { 0.002 };
        compare(&actual, &expected, 0.01 + each_layer * (depth as f64).sqrt())
    }
}

/// Fails if the error, as a share of the expected values' root mean square, is above `tolerance`.
pub fn compare(actual: &[f32], expected: &[f32], tolerance: f64) -> Result<()> {
    let error: f64 =
        actual.iter().zip(expected).map(|(actual, expected)| f64::from(actual - expected).powi(2)).sum();
    let error = (error / expected.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>()).sqrt();
    if actual.len() == expected.len() && error <= tolerance {
        return Ok(());
    }
    Err(Error::system(format!(
        "the output is wrong: its relative error is {error:.3}, where {tolerance:.3} is allowed"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_passes_the_plain_evaluation_and_fails_anything_else() {
        let kinds =
            [(Form::Conv, Supply::Int8), (Form::Conv, Supply::Runtime), (Form::Matmul, Supply::Constant)];
        for (form, weights) in kinds {
            let case = Workload { form, weights, ..Workload::conv(32, 128, 5) }.case().unwrap();
            let inputs: Vec<_> = case.inputs.iter().map(|(_, tensor)| tensor.clone()).collect();
            let output = anekit_mil::reference::evaluate(&case.function, &inputs, &mut Default::default())
                .unwrap()
                .remove(0);
            case.check(&output).unwrap();
            let mut skewed = output.to_f32().into_owned();
            skewed.rotate_left(1);
            let not_numbers = vec![f32::NAN; output.count()];
            for wrong in [skewed, not_numbers, vec![0.0; output.count()]] {
                assert!(case.check(&Tensor::new(output.shape(), wrong)).is_err());
            }
        }
    }
}

//! Constants as the multipliers get them: expanded, and in fp16 (N-TYPE).
//!
//! A model's weights are too many to copy. So the kernels of convolutions stay in their file, and compressed ones are
//! expanded only while they are used.

use std::collections::{HashMap, HashSet};

use anekit_cpu::Threads;
use anekit_mil::halves::narrow;
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::{Call, Class};
use anekit_mil::{Context, DType, Function, Literal, OpKind, Result, Tensor, TensorType, ValueId, f16};

use crate::fp16::{admit, halves};

/// About as many weights as one thread expands at a time.
const STRETCH: usize = 1 << 14;

/// What has been made of the constants of one program, whose functions share them.
#[derive(Default)]
pub struct Constants {
    /// By a constant's identity and whether it is a kernel: the constant, which keeps its address, and what it became.
    admitted: HashMap<((usize, TensorType), bool), [Tensor; 2]>,
}

impl Constants {
    /// Makes every weight a constant that is ready for use, but for the compressed kernels, which it returns.
    pub fn bake(&mut self, function: &mut Function) -> Result<HashMap<ValueId, Compressed>> {
        let kernels = kernels(function);
        let mut compressed = Compressed::all(function);
        compressed.retain(|value, _| kernels.contains(value) && function.ty(*value).dtype == DType::Fp16);
        for index in 0..function.body.ops.len() {
            let op = function.body.ops[index].clone();
            if op.kind.is(Class::Weight) && !op.results.iter().any(|result| compressed.contains_key(result)) {
                let call = Call::new(function, &op);
                let tensors = call.infer().and_then(|_| call.evaluate()).in_op(function, &op)?;
                for (&result, tensor) in op.results.iter().zip(tensors) {
                    function[result].constant = Some(Literal::Tensor(tensor.cast(function.ty(result).dtype)));
                }
            }
        }
        for (index, value) in function.values.iter_mut().enumerate() {
            if let Some(Literal::Tensor(tensor)) = &mut value.constant
                && tensor.dtype() == DType::Fp16
            {
                *tensor = self.admit(tensor, kernels.contains(&ValueId(index)));
            }
        }
        Ok(compressed)
    }

    fn admit(&mut self, tensor: &Tensor, is_kernel: bool) -> Tensor {
        let [_, admitted] = self.admitted.entry((tensor.identity(), is_kernel)).or_insert_with(|| {
            let admitted = if is_kernel { admit_kernel(tensor) } else { admit(tensor) };
            tensor.bytes().release();
            [tensor.clone(), admitted]
        });
        admitted.clone()
    }
}

/// The values that are read only as the weights of convolutions.
fn kernels(function: &Function) -> HashSet<ValueId> {
    let mut other_uses = function.use_counts();
    let convolutions = function.computations().filter(|op| op.kind == OpKind::Conv);
    let weights: Vec<_> = convolutions.filter_map(|op| op.arg("weight")).collect();
    weights.iter().for_each(|weight| other_uses[weight.0] -= 1);
    weights.into_iter().filter(|weight| other_uses[weight.0] == 0).collect()
}

/// The sign of a zero changes no sum, so only a NaN calls for a copy.
fn admit_kernel(kernel: &Tensor) -> Tensor {
    let largest =
        halves(kernel).iter().fold(0, |largest, half| largest.max((half.to_bits() & 0x7FFF) as i16));
    if largest as u16 > f16::INFINITY.to_bits() { admit(kernel) } else { kernel.clone() }
}

pub fn expand(threads: &Threads, kernel: &Compressed) -> Tensor {
    let depth = kernel.depth();
    // Integers, because zeros of those are not written before they are used.
    let mut bits = vec![0u16; kernel.codes.count()];
    threads.for_chunks(&mut bits, STRETCH.next_multiple_of(depth), |start, bits| {
        let mut floats = vec![0.0; bits.len()];
        kernel.read_rows(start / depth, &mut floats);
        narrow(&floats, bytemuck::cast_slice_mut(bits));
    });
    kernel.codes.bytes().release();
    let expanded = Tensor::new::<f16>(kernel.codes.shape(), bytemuck::allocation::cast_vec(bits));
    let is_finite = kernel.coding.numbers().to_f32().iter().all(|number| number.is_finite());
    if is_finite { expanded } else { admit(&expanded) }
}

#[cfg(test)]
mod tests {
    use anekit_mil::ops::compressed::Coding;
    use anekit_mil::{Builder, args};

    use super::*;

    const SHAPE: [usize; 4] = [700, 33, 1, 1];

    fn convolution(weight: impl FnOnce(&mut Builder) -> Result<ValueId>) -> Result<(Function, ValueId)> {
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(DType::Fp16, [1, SHAPE[1], 1, 8]))?;
        let weight = weight(&mut builder)?;
        let y = builder.op(OpKind::Conv, args![x = x, weight = weight])?;
        builder.output("y", y)?;
        let function = builder.finish();
        let weight = function.computations().find_map(|op| op.arg("weight")).unwrap();
        Ok((function, weight))
    }

    fn numbers(dtype: DType, shape: &[usize], number: impl Fn(usize) -> f64) -> Tensor {
        let ty = TensorType::new(dtype, shape);
        Tensor::from_numbers(ty.clone(), (0..ty.count()).map(number))
    }

    #[test]
    fn a_compressed_kernel_is_expanded_late_to_what_its_op_gives() -> Result<()> {
        let halves = |count| numbers(DType::Fp16, &[count], |index| (index as f64 - 4.0) / 37.0);
        for (dtype, coding) in
            [(DType::Int8, Coding::Scales(halves(700))), (DType::UInt4, Coding::Table(halves(16)))]
        {
            let codes = numbers(dtype, &SHAPE, |index| (index * 7 % 23) as f64 - 5.0);
            let (mut function, weight) = convolution(|builder| Compressed { codes, coding }.emit(builder))?;
            let op = function.computations().next().unwrap();
            let expected = Call::new(&function, op).evaluate()?[0].cast(DType::Fp16);
            let late = Constants::default().bake(&mut function)?;
            assert!(function.constant(weight).is_none());
            assert_eq!(admit(&expand(&Threads::new(2), &late[&weight])), admit(&expected));
        }
        Ok(())
    }

    #[test]
    fn a_dense_kernel_is_copied_only_for_a_nan_and_once_for_all_functions() -> Result<()> {
        for (odd_one, is_copied) in [(-0.0, false), (f64::NAN, true)] {
            let kernel = numbers(DType::Fp16, &SHAPE, |index| if index == 9 { odd_one } else { 1.0 });
            let mut constants = Constants::default();
            let mut baked = || -> Result<Tensor> {
                let (mut function, weight) = convolution(|builder| Ok(builder.tensor(kernel.clone())))?;
                constants.bake(&mut function)?;
                Ok(function.constant(weight).unwrap().clone())
            };
            let first = baked()?;
            assert_eq!(first.identity() != kernel.identity(), is_copied);
            assert_eq!(halves(&first)[9].is_infinite(), is_copied);
            assert_eq!(baked()?.identity(), first.identity());
        }
        Ok(())
    }
}

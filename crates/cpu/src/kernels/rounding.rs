//! `dynamic_round`, for readers that want floats.

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Levels;

use super::{TASK_ELEMENTS, elementwise};
use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::pointwise::Activation;
use crate::stages::Stage;

pub fn dynamic_round(machine: &Machine, call: &Call) -> Result<Buffer> {
    let x = call.tensor("x")?;
    let (Levels { scale, zero }, _) = levels(machine, &x.to_f32());
    let steps =
        [Activation::Quantize { scale, zero, low: 0.0, high: 255.0 }, Activation::Dequantize { scale, zero }];
    Ok(elementwise::chain(machine, x, call.result_type(), &steps.map(Stage::Activate)))
}

/// The levels that cover some numbers, and whether a NaN was left out.
pub fn levels(machine: &Machine, floats: &[f32]) -> (Levels, bool) {
    /// The bits of a float that is not negative order as integers do, and any NaN's lie past infinity's.
    const INFINITY: u32 = f32::INFINITY.to_bits();
    const SIGN: u32 = 1 << 31;
    let mut extremes = vec![(0i32, 0u32); floats.len().div_ceil(TASK_ELEMENTS)];
    machine.threads.for_chunks(&mut extremes, 1, |index, extremes| {
        let part = &floats[index * TASK_ELEMENTS..floats.len().min((index + 1) * TASK_ELEMENTS)];
        machine.isa.vectorized(
            #[inline(always)]
            || {
                // As signed integers the positive floats are the largest, and as unsigned ones the negative.
                let widen = |(most, least): (i32, u32), x: &f32| {
                    (most.max(x.to_bits() as i32), least.max(x.to_bits()))
                };
                extremes[0] = part.iter().fold((0, SIGN), widen);
            },
        );
    });
    let most = extremes.iter().map(|&(most, _)| most as u32).max().unwrap_or(0);
    let least = extremes.iter().map(|&(_, least)| least).max().unwrap_or(SIGN);
    if most > INFINITY || least > SIGN + INFINITY {
        return (Levels::of(floats), true);
    }
    (Levels::covering(f32::from_bits(least), f32::from_bits(most)), false)
}

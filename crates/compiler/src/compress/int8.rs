//! int8 with a scale for each output channel and no zero point, which is the form that every chip accepts.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Result, Tensor};

use super::{largest, storable};

const LARGEST_CODE: f32 = 127.0;

pub fn quantise(weight: &Tensor) -> Result<Compressed> {
    let outputs = weight.shape()[0];
    let mut row = vec![0.0; weight.count() / outputs];
    let scale = |output: usize| {
        weight.read_f32(output * row.len(), &mut row);
        Ok(largest(&row)? / LARGEST_CODE)
    };
    let scales = storable((0..outputs).map(scale).collect::<Result<_>>()?);
    let mut codes = vec![0i8; weight.count()];
    for (output, (codes, &scale)) in codes.chunks_mut(row.len()).zip(&*scales.to_f32()).enumerate() {
        if scale >= f32::MIN_POSITIVE {
            weight.read_f32(output * row.len(), &mut row);
            let factor = scale.recip();
            for (code, weight) in codes.iter_mut().zip(&row) {
                *code = nearest(weight * factor);
            }
        }
    }
    Ok(Compressed { codes: Tensor::new(weight.shape(), codes), coding: Coding::Scales(scales) })
}

/// Adding `3 << 22` leaves the nearest integer in a float's low bits. Unlike `round`, this vectorises everywhere.
fn nearest(number: f32) -> i8 {
    (number.clamp(-LARGEST_CODE, LARGEST_CODE) + (3 << 22) as f32).to_bits() as i8
}

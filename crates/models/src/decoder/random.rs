//! Initial values. Each depends only on the seed, the parameter's name and its place, not on threads.

use std::f32::consts::TAU;
use std::thread;

use anekit_mil::{Error, Result, Tensor};

use super::slot::Slot;

/// The least work that repays a thread. It is even, since values are drawn in pairs.
const SHARE: usize = 1 << 16;

pub fn normal(slot: &Slot, seed: u64, deviation: f32) -> Result<Tensor> {
    // Box and Muller's transform.
    fill(slot, seed, |[first, second]| {
        let radius = deviation * (-2.0 * (1.0 - first).ln()).sqrt();
        let (sin, cos) = (TAU * second).sin_cos();
        [radius * cos, radius * sin]
    })
}

pub fn uniform(slot: &Slot, seed: u64, bound: f32) -> Result<Tensor> {
    fill(slot, seed, |pair| pair.map(|unit| bound * (2.0 * unit - 1.0)))
}

/// `shape` turns two numbers that are uniform in [0, 1) into two values.
fn fill(slot: &Slot, seed: u64, shape: impl Fn([f32; 2]) -> [f32; 2] + Sync) -> Result<Tensor> {
    let (name, dimensions) = (slot.name(), slot.ty().shape);
    let count: usize = dimensions.iter().product();
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(|_| {
        Error::system(format!(
            "there is no memory for `{name}`, of shape {dimensions:?}; use a smaller model"
        ))
    })?;
    values.resize(count, 0.0);
    let stream = name.bytes().fold(split_mix(seed, 0), |state, byte| split_mix(state, byte.into()));
    let draw = |start: usize, share: &mut [f32]| {
        for (pair, index) in share.chunks_mut(2).zip(start as u64 / 2..) {
            let bits = split_mix(stream, index);
            let units = [bits as u32, (bits >> 32) as u32].map(|half| (half >> 8) as f32 / (1 << 24) as f32);
            pair.iter_mut().zip(shape(units)).for_each(|(value, drawn)| *value = drawn);
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let length = count.div_ceil(threads).next_multiple_of(SHARE);
    thread::scope(|scope| {
        for (index, share) in values.chunks_mut(length).enumerate() {
            scope.spawn(move || draw(index * length, share));
        }
    });
    Ok(Tensor::new(dimensions, values))
}

/// An output of the SplitMix64 generator, which can be had without those before it.
fn split_mix(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

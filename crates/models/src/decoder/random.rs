//! Initial values. Each depends only on the seed, the parameter's name and its place, not on threads.

use std::f32::consts::TAU;

use anekit_mil::{Error, Result, Tensor};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::layers::ParameterInput;

/// The least work that repays a task. It is even, since values are drawn in pairs.
const SHARE: usize = 1 << 16;

pub fn normal(input: &ParameterInput, seed: u64, deviation: f32) -> Result<Tensor> {
    // Box and Muller's transform.
    fill(input, seed, |[first, second]| {
        let radius = deviation * (-2.0 * (1.0 - first).ln()).sqrt();
        let (sin, cos) = (TAU * second).sin_cos();
        [radius * cos, radius * sin]
    })
}

pub fn uniform(input: &ParameterInput, seed: u64, bound: f32) -> Result<Tensor> {
    fill(input, seed, |pair| pair.map(|unit| bound * (2.0 * unit - 1.0)))
}

/// `shape` turns two numbers that are uniform in [0, 1) into two values.
fn fill(input: &ParameterInput, seed: u64, shape: impl Fn([f32; 2]) -> [f32; 2] + Sync) -> Result<Tensor> {
    let name = input.name();
    let dimensions = input.ty().shape;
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
    // The global pool would outlive the call, and would hang in a process that was forked afterwards.
    let pool = ThreadPoolBuilder::new().num_threads(count.div_ceil(SHARE).min(available_threads())).build();
    let pool = pool.map_err(|error| Error::system(format!("cannot start threads: {error}")))?;
    pool.install(|| {
        values.par_chunks_mut(SHARE).enumerate().for_each(|(index, share)| draw(index * SHARE, share))
    });
    Ok(Tensor::new(dimensions, values))
}

fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// An output of the SplitMix64 generator, which can be had without those before it.
fn split_mix(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

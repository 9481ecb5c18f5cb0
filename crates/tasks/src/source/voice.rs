//! A made-up voice, on which a speech model is tried before a user gives it any sound.
//!
//! It says nothing, but has the pitch, the vowels, the hisses and the pauses of speech, so that the model's values are
//! about as large as they will be.

use std::f32::consts::{PI, TAU};

use anekit_formats::sound::RATE;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const SECONDS: usize = 20;
/// The first three resonances of some vowels, in hertz, from Peterson and Barney (1952).
const VOWELS: [[f32; 3]; 5] = [
    [270.0, 2290.0, 3010.0],
    [530.0, 1840.0, 2480.0],
    [730.0, 1090.0, 2440.0],
    [570.0, 840.0, 2410.0],
    [300.0, 870.0, 2240.0],
];
const BANDWIDTH: f32 = 90.0;
const ROOM_NOISE: f32 = 0.001;

pub fn babble() -> Vec<f32> {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let mut samples = Vec::new();
    while samples.len() < SECONDS * RATE {
        for _ in 0..random.random_range(3..12) {
            if random.random_bool(0.4) {
                samples.extend(hiss(random));
            }
            samples.extend(vowel(random));
        }
        samples.resize(samples.len() + random.random_range(RATE / 10..RATE), 0.0);
    }
    samples.iter_mut().for_each(|sample| *sample += random.random_range(-ROOM_NOISE..ROOM_NOISE));
    samples
}

fn hiss(random: &mut ChaCha8Rng) -> Vec<f32> {
    let noise = (0..RATE / 12).map(|_| random.random_range(-1.0..1.0)).collect();
    swelling(resonate(noise, random.random_range(3000.0..6000.0), 1500.0), 0.05)
}

fn vowel(random: &mut ChaCha8Rng) -> Vec<f32> {
    let period = RATE / random.random_range(100..220);
    let pulses =
        (0..random.random_range(RATE / 10..RATE / 4)).map(|at| f32::from(at % period == 0)).collect();
    let resonances = VOWELS[random.random_range(0..VOWELS.len())];
    let voiced = resonances.into_iter().fold(pulses, |sound, hertz| resonate(sound, hertz, BANDWIDTH));
    swelling(voiced, random.random_range(0.1..0.5))
}

/// A filter of two poles.
fn resonate(mut samples: Vec<f32>, hertz: f32, bandwidth: f32) -> Vec<f32> {
    let radius = (-PI * bandwidth / RATE as f32).exp();
    let feedback = 2.0 * radius * (TAU * hertz / RATE as f32).cos();
    let mut earlier = [0.0; 2];
    for sample in &mut samples {
        *sample += feedback * earlier[0] - radius * radius * earlier[1];
        earlier = [*sample, earlier[0]];
    }
    samples
}

/// The sound rises from nothing to about `peak`, and dies away.
fn swelling(samples: Vec<f32>, peak: f32) -> Vec<f32> {
    let gain = peak / samples.iter().map(|sample| sample.abs()).fold(0.0, f32::max);
    let envelope = |at: usize| (PI * at as f32 / samples.len() as f32).sin();
    samples.iter().enumerate().map(|(at, sample)| sample * gain * envelope(at)).collect()
}

//! Tells a room's hiss and hum from speech, which the larger Whisper models cannot: they write "Thank you." for it.

use anekit_mil::Tensor;
use anekit_models::speech::{DECIBELS, HOP};

/// Levels are averaged over this share of the frequencies, ...
const BANDS: usize = 8;
/// ... and over so many frames, which are a syllable long.
const BLOCK: usize = 20;
/// By chance, noise rises about 2 dB above its usual level. Speech that can be made out at all rises far more.
const MOST_RISE_DB: f32 = 3.0;
/// Anything shorter could be one long vowel.
const FEWEST_BLOCKS: usize = 5;

/// Whether no band ever rises above its usual level, in the features of a window that holds so many samples.
pub fn is_steady(features: &Tensor, samples: usize) -> bool {
    let frames = features.ty().width();
    let blocks = frames.min(samples / HOP) / BLOCK;
    let is_steady = |band: &[f32]| {
        let level = |block: usize| {
            let sum: f32 = band.chunks(frames).flat_map(|row| &row[block * BLOCK..][..BLOCK]).sum();
            DECIBELS * sum / (band.len() / frames * BLOCK) as f32
        };
        let mut levels: Vec<_> = (0..blocks).map(level).collect();
        levels.sort_by(f32::total_cmp);
        levels[blocks - 1] - levels[blocks / 4] < MOST_RISE_DB
    };
    let band = features.ty().rows().div_ceil(BANDS) * frames;
    blocks >= FEWEST_BLOCKS && features.to_f32().chunks(band).all(is_steady)
}

#[cfg(test)]
mod tests {
    use anekit_models::speech::Features;
    use rand::{Rng, SeedableRng};

    use super::is_steady;
    use crate::source::babble;

    #[test]
    fn hiss_rumble_and_hum_are_steady_and_a_voice_below_them_is_not() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let voice = babble();
        let hiss: Vec<f32> = voice.iter().map(|_| random.random_range(-0.1..0.1)).collect();
        let rumble = hiss.iter().scan(0.0, |sum, step| {
            *sum = 0.99 * *sum + 0.2 * step;
            Some(*sum)
        });
        let hum = hiss.iter().enumerate().map(|(at, hiss)| 0.1 * (at as f32 * 0.02).sin() + 0.02 * hiss);
        for mels in [80, 128] {
            let features = Features::new(mels, 3000);
            for noise in [hiss.clone(), rumble.clone().collect(), hum.clone().collect()] {
                assert!(is_steady(&features.of(&noise), noise.len()));
                let both: Vec<_> =
                    noise.iter().zip(&voice).map(|(noise, voice)| noise + 0.2 * voice).collect();
                assert!(!is_steady(&features.of(&both), both.len()));
            }
        }
    }
}

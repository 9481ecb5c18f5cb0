//! The log-mel spectrogram that Whisper hears.

use std::f64::consts::TAU;
use std::sync::Arc;

use anekit_formats::sound::RATE;
use anekit_mil::Tensor;
use realfft::{RealFftPlanner, RealToComplex};

/// The samples from one frame to the next.
pub const HOP: usize = 160;
/// The samples in a frame.
const LENGTH: usize = 400;
const LEAST_POWER: f32 = 1e-10;
/// Anything more than so many powers of ten below a window's loudest is raised to that.
const DECADES: f32 = 8.0;
/// The levels are moved and scaled so that one unit is this many decibels.
pub const DECIBELS: f32 = 40.0;

pub struct Features {
    frames: usize,
    hann: Vec<f32>,
    filters: Vec<Filter>,
    transform: Arc<dyn RealToComplex<f32>>,
}

/// A triangle over the frequencies from `first` on.
struct Filter {
    first: usize,
    weights: Vec<f32>,
}

impl Features {
    pub fn new(mels: usize, frames: usize) -> Self {
        let hann =
            (0..LENGTH).map(|at| (0.5 - 0.5 * (TAU * at as f64 / LENGTH as f64).cos()) as f32).collect();
        let transform = RealFftPlanner::new().plan_fft_forward(LENGTH);
        Self { frames, hann, filters: (0..mels).map(|index| Filter::new(index, mels)).collect(), transform }
    }

    /// The samples in a window.
    pub fn window(&self) -> usize {
        self.frames * HOP
    }

    /// `[1, mels, frames]` for the window that `samples` start. If they are too few, silence follows.
    pub fn of(&self, samples: &[f32]) -> Tensor {
        let last = self.window() - 1;
        // Frames are centred, and the window is mirrored at its ends.
        let sample = |padded: usize| {
            let at = padded.abs_diff(LENGTH / 2);
            samples.get(at.min(2 * last - at)).copied().unwrap_or(0.0)
        };
        let mut levels = vec![LEAST_POWER.log10(); self.filters.len() * self.frames];
        let mut frame = self.transform.make_input_vec();
        let mut spectrum = self.transform.make_output_vec();
        let mut scratch = self.transform.make_scratch_vec();
        let with_sound = (samples.len() + LENGTH).div_ceil(HOP).min(self.frames);
        for index in 0..with_sound {
            for (offset, (place, weight)) in frame.iter_mut().zip(&self.hann).enumerate() {
                *place = weight * sample(index * HOP + offset);
            }
            self.transform
                .process_with_scratch(&mut frame, &mut spectrum, &mut scratch)
                .expect("the buffers are the transform's own");
            for (row, Filter { first, weights }) in levels.chunks_mut(self.frames).zip(&self.filters) {
                let power: f32 =
                    spectrum[*first..].iter().zip(weights).map(|(bin, weight)| weight * bin.norm_sqr()).sum();
                row[index] = power.clamp(LEAST_POWER, f32::MAX).log10();
            }
        }
        let floor = levels.iter().copied().fold(f32::MIN, f32::max) - DECADES;
        let scaled = levels.into_iter().map(|level| (level.max(floor) + 4.0) / 4.0).collect();
        Tensor::new([1, self.filters.len(), self.frames], scaled)
    }
}

impl Filter {
    /// One of `count` triangles of equal area, whose corners are evenly spaced in mels.
    fn new(index: usize, count: usize) -> Self {
        let highest = mels_of(RATE as f64 / 2.0);
        let [low, peak, high] =
            [0, 1, 2].map(|corner| hertz_of(highest * (index + corner) as f64 / (count + 1) as f64));
        let step = RATE as f64 / LENGTH as f64;
        let first = (low / step).ceil() as usize;
        let weight = |hertz: f64| {
            let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
            (height * 2.0 / (high - low)) as f32
        };
        let frequencies = (first..=LENGTH / 2).map(|bin| bin as f64 * step).take_while(|&hertz| hertz < high);
        Self { first, weights: frequencies.map(weight).collect() }
    }
}

// Slaney's scale is linear up to 15 mels at 1000 Hz. Above that, 27 mels are a factor of 6.4.
fn mels_of(hertz: f64) -> f64 {
    if hertz < 1000.0 { hertz * 0.015 } else { 15.0 + 27.0 * (hertz / 1000.0).log(6.4) }
}

fn hertz_of(mels: f64) -> f64 {
    if mels < 15.0 { mels / 0.015 } else { 1000.0 * 6.4f64.powf((mels - 15.0) / 27.0) }
}

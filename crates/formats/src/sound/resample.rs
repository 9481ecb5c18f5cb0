//! Brings a stream of samples to [`RATE`], without a shift in time.

use std::ops::RangeInclusive;

use anekit_mil::{Error, Result, ensure};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};

use super::{Piece, RATE};

/// From below a telephone's to the highest that recorders have.
const RATES: RangeInclusive<u32> = 1000..=768_000;
/// The filter is as long as a chunk, and a longer one has a sharper edge.
const CHUNKS_A_SECOND: usize = 25;

pub fn check_rate(rate: u32) -> Result<()> {
    let (least, most) = RATES.into_inner();
    ensure!(RATES.contains(&rate), "the sample rate must be from {least} to {most} Hz, not {rate}");
    Ok(())
}

#[derive(Default)]
pub struct Resampler(Option<Stretch>);

/// A stretch of sound at one rate.
struct Stretch {
    rate: u32,
    filter: Fft<f32>,
    waiting: Vec<f32>,
    /// The samples that have come in.
    taken: usize,
    /// Those that the filter has made, the first of which are only its delay.
    made: usize,
}

impl Resampler {
    pub fn push(&mut self, piece: &Piece, output: &mut Vec<f32>) -> Result<()> {
        if self.0.as_ref().is_some_and(|stretch| stretch.rate != piece.rate) {
            self.finish(output)?;
        }
        if piece.rate as usize == RATE {
            output.extend(&piece.samples);
            return Ok(());
        }
        let stretch = match &mut self.0 {
            Some(stretch) => stretch,
            none => none.insert(Stretch::new(piece.rate)?),
        };
        stretch.waiting.extend(&piece.samples);
        stretch.taken += piece.samples.len();
        stretch.convert(output)
    }

    /// Gives out what the filter still holds.
    pub fn finish(&mut self, output: &mut Vec<f32>) -> Result<()> {
        let Some(mut stretch) = self.0.take() else { return Ok(()) };
        while stretch.made < stretch.wanted().end {
            stretch.waiting.resize(stretch.filter.input_frames_next(), 0.0);
            stretch.convert(output)?;
        }
        Ok(())
    }
}

impl Stretch {
    fn new(rate: u32) -> Result<Self> {
        check_rate(rate)?;
        let from = rate as usize;
        let window = WindowFunction::BlackmanHarris2;
        let filter = Fft::new_custom(from, RATE, from / CHUNKS_A_SECOND, 1, 1, window, FixedSync::Both);
        Ok(Self { rate, filter: filter.map_err(failed)?, waiting: Vec::new(), taken: 0, made: 0 })
    }

    /// The filter's results that stand for the samples so far.
    fn wanted(&self) -> std::ops::Range<usize> {
        let delay = self.filter.output_delay();
        delay..delay + (self.taken * RATE).div_ceil(self.rate as usize)
    }

    /// Converts the whole chunks that wait.
    fn convert(&mut self, output: &mut Vec<f32>) -> Result<()> {
        let wanted = self.wanted();
        let length = self.filter.input_frames_next();
        for chunk in self.waiting.chunks_exact(length) {
            let input = InterleavedSlice::new(chunk, 1, length).map_err(failed)?;
            for sample in self.filter.process(&input, None).map_err(failed)?.take_data() {
                if wanted.contains(&self.made) {
                    output.push(sample);
                }
                self.made += 1;
            }
        }
        self.waiting.drain(..self.waiting.len() / length * length);
        Ok(())
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::system(format!("cannot resample: {error}"))
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use crate::sound::{RATE, Sound};

    fn tone(hertz: f64, rate: usize, count: usize) -> Vec<f32> {
        (0..count).map(|at| (TAU * hertz * at as f64 / rate as f64).sin() as f32).collect()
    }

    fn resampled(hertz: f64, rate: usize) -> Vec<f32> {
        let mut samples = Vec::new();
        let mut sound = Sound::of_samples(tone(hertz, rate, 3 * rate), rate as u32).unwrap();
        sound.fill(&mut samples, usize::MAX).unwrap();
        samples
    }

    #[test]
    fn a_tone_keeps_its_length_and_its_phase_at_any_rate() {
        let expected = tone(300.0, RATE, 3 * RATE);
        for rate in [8000, 11_025, 16_000, 22_050, 44_100, 44_101, 48_000, 192_000] {
            let samples = resampled(300.0, rate);
            assert_eq!(samples.len(), expected.len(), "{rate}");
            let inner = samples.iter().zip(&expected).skip(RATE / 10).take(2 * RATE);
            let worst = inner.map(|(ours, exact)| (ours - exact).abs()).fold(0.0, f32::max);
            // A filter of an odd length is half a sample early or late.
            assert!(worst < 0.13, "{rate}: {worst}");
        }
    }

    #[test]
    fn a_tone_too_high_for_the_new_rate_leaves_no_alias() {
        let samples = resampled(9000.0, 44_100);
        assert!(samples[RATE..2 * RATE].iter().all(|sample| sample.abs() < 1e-4));
    }
}

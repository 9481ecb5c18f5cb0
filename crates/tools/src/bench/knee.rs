//! Finds the size from which each byte of a working set costs more.
//!
//! A call's time is taken to be a fixed cost plus a cost for each byte, which may step up once. The notch in the
//! weight stream also slows a call, but only at its own sizes, so those points are kept out of the fit.

/// A smaller step is within what two runs of one sweep differ by.
const LEAST_SLOWDOWN: f64 = 1.25;
/// A step must last this long, or it is one slow point.
const LEAST_SIDE: usize = 3;
/// A step must leave at most this share of the error that remains without one.
const MOST_ERROR_LEFT: f64 = 0.5;
const FIXED_COST_STEPS: usize = 50;

#[derive(Clone, Copy)]
pub struct Sample {
    pub size: f64,
    pub ms: f64,
    pub is_in_notch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Knee {
    /// The last size before the step, and the first after it.
    pub between: [f64; 2],
    pub slowdown: f64,
}

#[derive(Debug)]
pub struct Findings {
    pub knee: Option<Knee>,
    /// For each sample in the notch, its size and how many times slower it is than the fit.
    pub notches: Vec<(f64, f64)>,
}

struct Fit {
    fixed_ms: f64,
    /// The cost of a unit of size before the step, and from it on.
    rates: [f64; 2],
    /// The index of the first sample after the step.
    step: usize,
    error: f64,
}

/// `samples` are in order of size. `None` if they are too few to show a step.
pub fn analyse(samples: &[Sample]) -> Option<Findings> {
    let (notches, clear): (Vec<Sample>, Vec<Sample>) = samples.iter().partition(|sample| sample.is_in_notch);
    let steps = LEAST_SIDE..=clear.len().checked_sub(LEAST_SIDE)?;
    let flat = best_fit(&clear, 0..=0)?;
    let stepped = best_fit(&clear, steps)?;
    let slowdown = stepped.rates[1] / stepped.rates[0];
    let between = [clear[stepped.step - 1].size, clear[stepped.step].size];
    let is_knee = slowdown >= LEAST_SLOWDOWN && stepped.error <= MOST_ERROR_LEFT * flat.error;
    let fit = if is_knee { stepped } else { flat };
    let compare = |sample: &Sample| {
        let rate = fit.rates[usize::from(sample.size > between[0])];
        (sample.size, sample.ms / (fit.fixed_ms + rate * sample.size))
    };
    Some(Findings {
        knee: is_knee.then_some(Knee { between, slowdown }),
        notches: notches.iter().map(compare).collect(),
    })
}

fn best_fit(samples: &[Sample], steps: std::ops::RangeInclusive<usize>) -> Option<Fit> {
    let fastest = samples.iter().map(|sample| sample.ms).fold(f64::MAX, f64::min);
    let fixed_costs = (0..FIXED_COST_STEPS).map(|share| fastest * share as f64 / FIXED_COST_STEPS as f64);
    let fits = steps.flat_map(|step| fixed_costs.clone().map(move |fixed_ms| fit(samples, step, fixed_ms)));
    fits.min_by(|left, right| left.error.total_cmp(&right.error))
}

/// Least absolute error in the logarithm, so that one disturbed timing counts for little.
fn fit(samples: &[Sample], step: usize, fixed_ms: f64) -> Fit {
    let fit_side = |side: &[Sample]| {
        let error = |rate: f64| {
            side.iter().map(|sample| ((fixed_ms + rate * sample.size) / sample.ms).ln().abs()).sum()
        };
        let rates = side.iter().map(|sample| (sample.ms - fixed_ms) / sample.size);
        rates.map(|rate| (rate, error(rate))).min_by(|left: &(f64, f64), right| left.1.total_cmp(&right.1))
    };
    let after = fit_side(&samples[step..]).unwrap_or_default();
    let before = fit_side(&samples[..step]).unwrap_or((after.0, 0.0));
    Fit { fixed_ms, rates: [before.0, after.0], step, error: before.1 + after.1 }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const SIZES: [f64; 14] = [0.5, 1.2, 2.1, 3.3, 4.7, 8.4, 13.1, 16.8, 18.9, 25.7, 33.6, 42.5, 52.4, 75.5];
    const NOTCHES: [f64; 2] = [16.8, 33.6];

    /// The floor and the stream of an M4, with noise of up to 6% and a notch that is 2.5 times slower.
    fn sweep(random: &mut ChaCha8Rng, knee: f64, slowdown: f64) -> Vec<Sample> {
        let sample = |size| {
            let is_in_notch = NOTCHES.contains(&size);
            let cost = if size > knee { slowdown } else { 1.0 } * if is_in_notch { 2.5 } else { 1.0 };
            Sample { size, ms: (0.095 + cost * size / 56.0) * random.random_range(0.94..1.06), is_in_notch }
        };
        SIZES.map(sample).into()
    }

    #[test]
    fn recovers_a_planted_knee_from_noisy_times() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..20 {
            for knee in [4.0, 6.0, 10.0, 20.0, 32.0] {
                let slowdown = random.random_range(1.8..3.0);
                let found = analyse(&sweep(&mut random, knee, slowdown)).unwrap().knee.expect("a knee");
                assert!((found.between[0]..found.between[1]).contains(&knee), "{found:?} for {knee}");
                assert!((found.slowdown / slowdown).ln().abs() < 0.4, "{found:?} for {slowdown}");
            }
        }
    }

    #[test]
    fn takes_neither_the_notch_nor_one_slow_point_for_a_knee() {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        for round in 0..100 {
            let mut samples = sweep(&mut random, f64::MAX, 1.0);
            samples[[1, 4, 6, 9, 13][round % 5]].ms *= 1.6;
            let Findings { knee, notches } = analyse(&samples).unwrap();
            assert_eq!(knee, None, "round {round}");
            assert!(
                notches.len() == 2 && notches.iter().all(|notch| (1.8..2.7).contains(&notch.1)),
                "{notches:?}"
            );
        }
        assert!(analyse(&sweep(&mut random, 2.0, 2.0)[..5]).is_none());
    }
}

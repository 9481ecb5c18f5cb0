//! Judges a tensor's small channels on their own scale, as a detector's scores must be beside its boxes.
//!
//! Any axis may be that of the channels. But a channel can also be small by chance, where terms cancel, or because it
//! lies in the tail of a sigmoid or under a ReLU. Such a one has the absolute error of the others, and is not wrong.

use super::measure::Sums;

/// A shorter channel is too often small by chance.
const FEWEST_ELEMENTS: usize = 4;
/// Channels whose peaks are within this factor are judged together.
const SPAN: f32 = 64.0;
/// Smaller ones are a kind of their own if a gap of this factor sets them apart, ...
const GAP: f32 = 8.0;
/// ... or if at least one channel in so many is among them.
const COMMON: usize = 8;
/// Below this share of a tensor's peak, the CPU's own rounding could be all that there is.
const NOISE: f64 = 1e-6;

#[derive(Clone, Debug)]
pub struct QuietChannels {
    pub axis: usize,
    pub count: usize,
    pub badness: f64,
}

pub fn worst(shape: &[usize], actual: &[f32], expected: &[f32]) -> Option<QuietChannels> {
    let mut found = Vec::new();
    for (axis, &channels) in shape.iter().enumerate() {
        if channels > 1 && expected.len() / channels >= FEWEST_ELEMENTS {
            let run = shape[axis + 1..].iter().product();
            found.extend(Axis { axis, channels, run, actual, expected }.quiet_groups());
        }
    }
    found.into_iter().max_by(|one, other| one.badness.total_cmp(&other.badness))
}

struct Axis<'a> {
    axis: usize,
    channels: usize,
    /// How many neighbouring elements belong to one channel.
    run: usize,
    actual: &'a [f32],
    expected: &'a [f32],
}

impl Axis<'_> {
    fn quiet_groups(&self) -> Vec<QuietChannels> {
        let mut peaks = vec![0f32; self.channels];
        for block in self.expected.chunks(self.channels * self.run) {
            for (peak, run) in peaks.iter_mut().zip(block.chunks(self.run)) {
                *peak =
                    run.iter().filter(|number| number.is_finite()).fold(*peak, |peak, x| peak.max(x.abs()));
            }
        }
        let mut order: Vec<_> = (0..self.channels).filter(|&channel| peaks[channel] > 0.0).collect();
        order.sort_by(|&one, &other| peaks[other].total_cmp(&peaks[one]));
        let mut groups = Vec::new();
        let mut start = 0;
        while start < order.len() {
            let top = peaks[order[start]];
            let group = &order[start..];
            let group = &group[..group.partition_point(|&channel| peaks[channel] * SPAN > top)];
            let is_apart =
                start > 0 && (peaks[order[start - 1]] >= GAP * top || group.len() * COMMON >= order.len());
            if is_apart {
                groups.extend(self.judge(group, peaks[order[0]].into()));
            }
            start += group.len().max(1);
        }
        groups
    }

    fn judge(&self, group: &[usize], tensor_peak: f64) -> Option<QuietChannels> {
        let mut sums = Sums::default();
        let (mut positive, mut negative) = (0, 0);
        for block in (0..self.expected.len()).step_by(self.channels * self.run) {
            for index in group.iter().flat_map(|channel| (block + channel * self.run..).take(self.run)) {
                let expected = self.expected[index];
                if expected.is_finite() {
                    sums.add(self.actual[index], expected);
                    positive += usize::from(expected > 0.0);
                    negative += usize::from(expected < 0.0);
                }
            }
        }
        let is_rectified = 2 * (positive + negative) <= sums.count;
        // Numbers of one sign may be the tail of a probability or a gate, whose scale is 1.
        let floor = if positive == 0 || negative == 0 { tensor_peak.min(1.0) } else { NOISE * tensor_peak };
        (!is_rectified).then(|| QuietChannels {
            axis: self.axis,
            count: group.len(),
            badness: sums.badness(floor),
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Of `[3, 40]`, whose rows are made from noise between -1 and 1.
    fn badness(rows: [fn(f32) -> f32; 3], spoil: fn(f32) -> f32) -> f64 {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let expected: Vec<_> = (0..120).map(|at| rows[at / 40](random.random_range(-1.0..1.0))).collect();
        let actual: Vec<_> =
            (0..120).map(|at| if at < 80 { expected[at] } else { spoil(expected[at]) }).collect();
        worst(&[3, 40], &actual, &expected).map_or(0.0, |quiet| quiet.badness)
    }

    #[test]
    fn a_small_channel_is_held_to_its_own_scale() {
        let found = badness([|x| 600.0 * x, |x| 600.0 * x, |x| 0.01 * x], |x| 1.1 * x);
        assert!((found - 0.1).abs() < 1e-3, "{found}");
        assert!(badness([|x| 600.0 * x, |x| 600.0 * x, |x| 0.5 + 0.5 * x], |_| 0.5) > 0.2);
    }

    #[test]
    fn the_tail_of_a_sigmoid_and_a_nearly_dead_relu_may_be_lost() {
        assert!(badness([f32::abs, f32::abs, |x| 1e-9 * x.exp()], |_| 0.0) < 1e-8);
        assert_eq!(badness([|x| 3000.0 * x, |x| 3000.0 * x, |x| (9.0 * x - 6.0).max(0.0)], |x| x + 1.0), 0.0);
    }
}

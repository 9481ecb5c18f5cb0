//! The magnitudes of one call, and the ranges of them in which a plan has been checked.

use std::collections::BTreeMap;

use anekit_mil::Tensor;
use serde::{Deserialize, Serialize};

use crate::compare::largest;

/// An input's spread is taken over whole rows of at least this many elements, as fewer can be close by chance.
const BLOCK: usize = 64;

/// One magnitude of a call.
#[derive(Clone, Debug)]
pub struct Gauge {
    name: String,
    size: f32,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// An input's peak. A check vouches only for those near it, since a model can go wrong between two that it gets
    /// right.
    Input,
    /// Only a smaller one is a risk.
    Spread,
    /// Whatever lies between two checks is taken for checked.
    Inner,
    /// 1 if an input has numbers that some ops fail on. A check with them vouches for calls without.
    Flag,
}

impl Gauge {
    /// For a value that a program has measured itself.
    pub fn of_peak(name: &str, size: f32) -> Self {
        Self { name: format!("peak of {name}"), size, kind: Kind::Inner }
    }

    /// Each of a plan's entries has functions of its own, so a check of one says nothing of another.
    pub fn of_entry(entry: usize) -> Self {
        Self { name: format!("entry {entry}"), size: 1.0, kind: Kind::Flag }
    }

    /// For a value that the host has.
    pub fn of_value(name: &str, tensor: &Tensor) -> Option<Self> {
        tensor.dtype().is_float().then(|| Self {
            name: name.into(),
            size: largest(tensor),
            kind: Kind::Inner,
        })
    }

    /// An input's peak, the least spread among its rows, and whether it has numbers that some ops fail on.
    ///
    /// The spread is small where one row is far quieter than the rest, and where all sit on a large offset.
    pub fn of_input(index: usize, tensor: &Tensor) -> Vec<Self> {
        if !tensor.dtype().is_float() {
            return Vec::new();
        }
        let numbers = tensor.to_f32();
        let mut whole = Extremes::NONE;
        let mut spread = f32::INFINITY;
        let block = BLOCK.next_multiple_of(tensor.ty().width().max(1));
        for numbers in numbers.chunks(block) {
            let extremes = Extremes::of(numbers);
            if extremes.highest > extremes.lowest && numbers.len() == block {
                spread = spread.min(extremes.highest - extremes.lowest);
            }
            whole = whole.with(extremes);
        }
        let gauge = |what: &str, size, kind| Self { name: format!("input {index} {what}"), size, kind };
        let flag = |what, holds: bool| gauge(what, f32::from(holds), Kind::Flag);
        vec![
            gauge("peak", whole.highest.max(-whole.lowest).max(0.0), Kind::Input),
            gauge("spread", spread.min(f32::MAX), Kind::Spread),
            flag("negative", whole.lowest < 0.0),
            flag("zero", whole.has_zero),
            flag("infinity", whole.has_infinity),
            flag("nan", whole.has_nan),
        ]
    }
}

/// Of the finite numbers.
#[derive(Clone, Copy)]
struct Extremes {
    lowest: f32,
    highest: f32,
    has_zero: bool,
    has_infinity: bool,
    has_nan: bool,
}

impl Extremes {
    const NONE: Self =
        Self { lowest: f32::MAX, highest: f32::MIN, has_zero: false, has_infinity: false, has_nan: false };

    /// Every call's inputs pass through here. Integers in the order of the floats let the loop be vectorised.
    fn of(numbers: &[f32]) -> Self {
        let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
        let (mut lowest, mut highest, mut least_size) = (i32::MAX, i32::MIN, i32::MAX);
        for number in numbers {
            let bits = number.to_bits().cast_signed();
            lowest = lowest.min(flip(bits));
            highest = highest.max(flip(bits));
            least_size = least_size.min(bits & i32::MAX);
        }
        let [lowest, highest] = [lowest, highest].map(|bits| f32::from_bits(flip(bits).cast_unsigned()));
        if lowest.is_finite() && highest.is_finite() {
            return Self { lowest, highest, has_zero: least_size == 0, ..Self::NONE };
        }
        Self::one_by_one(numbers)
    }

    fn one_by_one(numbers: &[f32]) -> Self {
        let of_one = |&number: &f32| match number {
            _ if number.is_nan() => Self { has_nan: true, ..Self::NONE },
            _ if number.is_infinite() => Self { has_infinity: true, ..Self::NONE },
            _ => Self { lowest: number, highest: number, has_zero: number == 0.0, ..Self::NONE },
        };
        numbers.iter().map(of_one).fold(Self::NONE, Self::with)
    }

    fn with(self, other: Self) -> Self {
        Self {
            lowest: self.lowest.min(other.lowest),
            highest: self.highest.max(other.highest),
            has_zero: self.has_zero || other.has_zero,
            has_infinity: self.has_infinity || other.has_infinity,
            has_nan: self.has_nan || other.has_nan,
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ranges(BTreeMap<String, Vec<Interval>>);

/// Zero and infinity are each an interval of their own. The latter is stored as the largest float, for JSON's sake.
type Interval = [f32; 2];

/// What a check says of magnitudes on the safe side of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Right,
    Wrong,
}

impl Ranges {
    pub fn covers(&self, gauges: &[Gauge]) -> bool {
        gauges.iter().all(|gauge| self.factor_outside(gauge) == 1.0)
    }

    /// Grows with how far a call is from anything that has been checked.
    pub fn distance(&self, gauges: &[Gauge]) -> f32 {
        gauges.iter().map(|gauge| self.factor_outside(gauge).ln()).sum()
    }

    fn factor_outside(&self, gauge: &Gauge) -> f32 {
        let size = gauge.size.min(f32::MAX);
        let factor = |&[low, high]: &Interval| match size {
            _ if size < low => low / size,
            _ if size > high => size / high,
            _ => 1.0,
        };
        self.0.get(&gauge.name).into_iter().flatten().map(factor).fold(f32::MAX, f32::min)
    }

    /// Takes in a call that has been checked, and those whose inputs are up to `slack` times larger or smaller.
    pub fn widen(&mut self, gauges: &[Gauge], slack: f32, verdict: Verdict) {
        for Gauge { name, size, kind } in gauges {
            let size = size.min(f32::MAX);
            let is_right = verdict == Verdict::Right;
            // An inner value may go with the square of the input.
            let new = match kind {
                Kind::Spread if is_right => [size / (slack * slack), f32::MAX],
                _ if size == 0.0 || size == f32::MAX => [size; 2],
                Kind::Input => [size / slack, size * slack],
                Kind::Flag if is_right => [0.0, size],
                _ => [size / (slack * slack), size * slack],
            };
            let mut joined = [new[0], new[1].min(f32::MAX)];
            let is_ordinary = |&[low, high]: &Interval| high > 0.0 && low < f32::MAX;
            let bridges = *kind != Kind::Input && is_ordinary(&new);
            let intervals = self.0.entry(name.clone()).or_default();
            intervals.retain(|old| {
                let joins = (old[0] <= new[1] && new[0] <= old[1]) || (bridges && is_ordinary(old));
                if joins {
                    joined = [joined[0].min(old[0]), joined[1].max(old[1])];
                }
                !joins
            });
            intervals.push(joined);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    fn wave(offset: f32, size: f32) -> Vec<Gauge> {
        Gauge::of_input(
            0,
            &Tensor::new([4, 64], (0..256).map(|at| offset + size * (at as f32).sin()).collect()),
        )
    }

    #[test]
    fn a_check_vouches_for_inputs_like_its_own_and_no_others() {
        let mut ranges = Ranges::default();
        ranges.widen(&wave(0.0, 1.0), 4.0, Verdict::Right);
        ranges.widen(&wave(0.0, 1000.0), 4.0, Verdict::Right);
        let covered = [1e-3, 0.3, 3.0, 30.0, 300.0, 1e5, 0.0].map(|size| ranges.covers(&wave(0.0, size)));
        assert_eq!(covered, [false, true, true, false, true, false, false]);
        assert!(!ranges.covers(&wave(1.0, 1e-3)) && !ranges.covers(&wave(f32::NAN, 1.0)));
    }

    #[test]
    fn an_inner_value_is_covered_between_two_checks_but_not_at_zero_or_infinity() {
        let mut ranges = Ranges::default();
        let inner = |size| [Gauge::of_peak("y", size)];
        ranges.widen(&inner(1.0), 2.0, Verdict::Right);
        ranges.widen(&inner(1000.0), 2.0, Verdict::Right);
        let covered = [0.0, 0.1, 30.0, 3000.0, f32::INFINITY].map(|size| ranges.covers(&inner(size)));
        assert_eq!(covered, [false, false, true, false, false]);
    }

    #[test]
    fn the_vectorised_extremes_are_the_plain_ones() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let fields = |x: Extremes| (x.lowest, x.highest, x.has_zero, x.has_infinity, x.has_nan);
        for length in 1..300 {
            let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN];
            let number = |_| match special.get(random.random_range(0..8 * length)) {
                Some(&number) => number,
                None => f32::from_bits(random.random::<u32>() & !(1 << 23)),
            };
            let numbers: Vec<_> = (0..length).map(number).collect();
            assert_eq!(fields(Extremes::of(&numbers)), fields(Extremes::one_by_one(&numbers)), "{numbers:?}");
        }
    }
}

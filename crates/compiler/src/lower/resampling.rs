//! Resizing and running sums, one axis at a time where the engine's own op will not do.

use anekit_mil::ops::Call;
use anekit_mil::ops::resize::{self, Tap};
use anekit_mil::{OpKind, Result, args, ensure};

use super::Lowerer;
use super::layout::engine_shape;
use super::storage::Storage;

/// A running sum is a triangular matrix, whose size grows with the square of this.
const LONGEST_RUNNING_SUM: usize = 2048;

/// How often each of `extent` elements is repeated, if that is all that the taps do.
fn repeats(taps: &[Tap], extent: usize) -> Option<usize> {
    let times = taps.len() / extent;
    let is_copy = |(place, tap): (usize, &Tap)| tap.low == place / times && tap.share == 0.0;
    (times * extent == taps.len() && taps.iter().enumerate().all(is_copy)).then_some(times)
}

/// The twos and threes whose product is `factor`, if it has no other prime.
fn twos_and_threes(mut factor: usize) -> Option<Vec<usize>> {
    let mut primes = Vec::new();
    while factor > 1 {
        let prime = [2, 3].into_iter().find(|&prime| factor.is_multiple_of(prime))?;
        primes.push(prime);
        factor /= prime;
    }
    Some(primes)
}

impl Lowerer<'_, '_> {
    /// The engine's own op has been seen to double and to triple both axes, by the nearest neighbour. Other whole
    /// factors are copies, and the rest are matrices of weights.
    pub(super) fn resize(&mut self, call: &Call) -> Result<Storage> {
        let source = call.id("x")?;
        let shape = &call.ty("x")?.shape;
        let taps = resize::taps(call)?;
        let factors: Vec<_> = taps.iter().map(|(axis, taps)| repeats(taps, shape[*axis])).collect();
        if let [Some(down), Some(across)] = factors[..]
            && down == across
            && let Some(steps) = twos_and_threes(down)
            && engine_shape(shape)[2..] == shape[shape.len() - 2..]
        {
            let mut x = self.plain_as(source, engine_shape(shape))?;
            for step in steps {
                let arguments = args![x = x, scale_factor_height = step, scale_factor_width = step];
                x = self.emit(OpKind::UpsampleNearestNeighbor, arguments)?;
            }
            return Ok(Storage::Plain(x));
        }
        let mut x = self.placed(source, shape)?;
        let terms = |&Tap { low, high, share }: &Tap| match share {
            0.0 => vec![(low, 1.0)],
            _ => vec![(low, 1.0 - share), (high, share)],
        };
        for ((axis, taps), factor) in taps.into_iter().zip(factors) {
            x = match factor {
                Some(times @ 2..) => {
                    let (tensor, along) = self.expose(&x, axis)?;
                    x.with(self.stretch(tensor, along, times)?, axis, taps.len())
                }
                _ => self.blend(x, axis, &taps.iter().map(terms).collect::<Vec<_>>())?,
            };
        }
        self.storage_of(x)
    }

    pub(super) fn cumsum(&mut self, call: &Call) -> Result<Storage> {
        let shape = &call.float("x")?.shape;
        let axis = call.axis_or("axis", 0, "x")?;
        let length = shape[axis];
        let skip = usize::from(call.flag("exclusive")?);
        let is_reversed = call.flag("reverse")?;
        ensure!(
            length <= LONGEST_RUNNING_SUM,
            "the engine has no cumsum, and a matrix for {length} terms is too large"
        );
        self.repaired("R-OP", "it is a product with a triangular matrix");
        let terms = |place: usize| if is_reversed { place + skip..length } else { 0..place + 1 - skip };
        let weights: Vec<_> =
            (0..length).map(|place| terms(place).map(|term| (term, 1.0)).collect()).collect();
        let x = self.placed(call.id("x")?, shape)?;
        let sums = self.blend(x, axis, &weights)?;
        self.storage_of(sums)
    }
}

//! Scales that sample data fixes beforehand, in place of the maxima that are otherwise taken at run time.

use anekit_mil::ops::Call;
use anekit_mil::{Result, ValueId};

use super::Lowerer;
use super::kernel::{Kernel, Scaling};
use super::matmul::Factor;
use super::range::{LARGEST_SCALE, Range, least_precise_scale};
use crate::calibration::{Observed, USUAL_PEAK};
use crate::rules::SUM_CEILING;

/// A sum gives up headroom, as far as this peak, if its small results would otherwise lose digits.
const HIGHEST_PEAK: f64 = 4.0 * USUAL_PEAK;
/// With int8 weights the worst possible sum must fit, and it does for inputs up to this many times those seen.
const INT8_HEADROOM: f64 = 16.0;
/// Beside a larger input, the rounding of subnormal weights is coarser than the accumulator's step.
const LARGEST_PLAIN_INPUT: f64 = 1024.0;

/// Beside values this many times the root of a norm's epsilon, even a row an eighth their size is within 0.2% without it.
const DWARFING: f64 = 128.0;

fn power_of_two_below(number: f64) -> f64 {
    number.log2().floor().exp2()
}

impl Lowerer<'_, '_> {
    /// The sizes of a value, if the op being lowered may rely on them.
    pub(super) fn trusted(&self, value: ValueId) -> Option<Observed> {
        let scales = self.analysis.options.scales.as_ref()?;
        let name = |value: ValueId| &self.source()[value].name;
        if scales.is_careful(name(self.source_op()?.results[0])) {
            return None;
        }
        scales.observed(name(value))
    }

    /// Whether a norm of `x` can do without its epsilon. Only a language model's inputs are all of one kind, so that no
    /// row is far quieter than those that were seen.
    pub(super) fn dwarfs_epsilon(&self, x: ValueId, epsilon: f64) -> bool {
        let is_large = |observed: Observed| observed.typical >= DWARFING * epsilon.sqrt();
        self.analysis.options.outputs_are_logits && self.trusted(x).is_some_and(is_large)
    }

    /// Drops the scale that a product's worst case allows, and so the op that undoes it, if its sums are large enough as
    /// they are. Apple's compiler is slow on a language model's many ops.
    pub(super) fn without_needless_scale(&self, call: &Call, kernel: &Kernel, scaling: Scaling) -> Scaling {
        let is_precise = |sums: Observed| least_precise_scale(kernel.depth(), sums.typical) <= 0.5;
        let is_needless = self.analysis.options.outputs_are_logits
            && !kernel.is_int8()
            && scaling.weights > 1.0
            && self.trusted(call.op.results[0]).is_some_and(is_precise);
        if is_needless { Scaling { weights: 1.0, ..scaling } } else { scaling }
    }

    /// A scale of at most `most` for sums of `depth` terms, under which they neither overflow nor lose digits.
    /// It is 1 if that will do, which saves an op.
    fn sum_scale(&mut self, result: ValueId, depth: usize, coarseness: f64, most: f64) -> Option<f64> {
        let Observed { peak, typical, .. } = self.trusted(result)?;
        let least = (coarseness * least_precise_scale(depth, typical)).max(LARGEST_SCALE.recip());
        let [usual, highest] =
            [USUAL_PEAK, HIGHEST_PEAK].map(|limit| power_of_two_below(most.min(limit / peak)));
        let scale = [usual.min(1.0), usual, highest].into_iter().find(|&scale| scale >= least)?;
        self.note_ceiling(result, SUM_CEILING / scale);
        Some(scale)
    }

    /// The scaling of a product with constant weights.
    pub(super) fn fixed_scaling(&mut self, call: &Call, kernel: &Kernel) -> Option<Scaling> {
        let x = call.op.arg("x")?;
        let result = call.op.results[0];
        let input = self.trusted(x)?;
        let typical = self.trusted(result)?.typical;
        if kernel.is_int8() {
            let bound = INT8_HEADROOM * input.peak;
            let scaling = self.scaling(kernel, &Range::Near(bound)).ok()?;
            if scaling.total() < least_precise_scale(kernel.depth(), typical) {
                return None;
            }
            self.note_ceiling(x, bound);
            return Some(scaling);
        }
        let most = self.scaling(kernel, &Range::TotalAtMost(1.0)).ok()?.weights;
        let coarseness = (input.peak / LARGEST_PLAIN_INPUT).max(1.0);
        let weights = self.sum_scale(result, kernel.depth(), coarseness, most)?;
        // An attention scales its values by this, so that their ceiling is that of a sum at the usual peak.
        let worst_sum = self.trusted(result)?.peak * SUM_CEILING / USUAL_PEAK / 2.0;
        Some(Scaling { input: 1.0, weights, worst_sum })
    }

    /// A product of two computed tensors. The scale goes on the one that has room for it.
    pub(super) fn fixed_product(
        &mut self,
        call: &Call,
        mut factors: [Factor; 2],
        depth: usize,
        is_flipped: bool,
    ) -> Result<Option<ValueId>> {
        let (Some(x), Some(y)) = (self.trusted(call.id("x")?), self.trusted(call.id("y")?)) else {
            return Ok(None);
        };
        let most = (HIGHEST_PEAK / x.peak.min(y.peak)).min(LARGEST_SCALE);
        let Some(scale) = self.sum_scale(call.op.results[0], depth, 1.0, most) else { return Ok(None) };
        let scaled = &mut factors[usize::from((y.peak < x.peak) == (scale > 1.0))];
        scaled.tensor = self.scale(scaled.tensor, scale)?;
        let sums = self.oriented(factors[0], factors[1], is_flipped)?;
        self.restore(sums, scale, &[]).map(Some)
    }

    /// The scale for values that are to be mixed by weights which add up to 1.
    pub(super) fn mixing_scale(&self, value: ValueId) -> Option<f64> {
        let Observed { peak, typical, .. } = self.trusted(value)?;
        let scale = power_of_two_below(USUAL_PEAK / peak).min(LARGEST_SCALE);
        (typical * scale >= 1.0).then_some(scale)
    }
}

//! Products of two tensors, each taken as it lies, since `matmul` can transpose either at no cost.

use anekit_mil::ops::Call;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{Result, ValueId, shape};

use super::Lowerer;
use super::axes::Placed;
use super::layout::{Layout, engine_shape};
use super::range::{Range, scale_for};
use super::storage::Storage;
use crate::rules::SUM_CEILING;

/// A batch of matrices on the engine, and whether the product must transpose them.
#[derive(Clone, Copy)]
pub struct Factor {
    pub tensor: ValueId,
    pub is_transposed: bool,
}

impl Lowerer<'_, '_> {
    pub(super) fn matmul(&mut self, call: &Call) -> Result<Storage> {
        let product = Matmul::of(call)?;
        let source = call.id("x")?;
        let weight = call.id("y")?;
        if let (&[rows, columns], false) = (&product.y_shape[..], product.transpose_x) {
            if self.analysis.is_baked(weight) {
                let kernel = self.kernel(weight, [rows, columns, 1, 1])?;
                let transposed = || {
                    kernel
                        .expanded()
                        .within_outputs("transposed", false, |weights| weights.permute(&[1, 0, 2, 3]))
                };
                return self.dense(call, if product.transpose_y { kernel.clone() } else { transposed() });
            } else if self.analysis.options.training && call.ty("y")?.rank() == 2 {
                return self.by_runtime_weight(source, weight, product.transpose_y);
            }
        }
        let are_matrices = product.x_shape.len() == 2 && call.ty("y")?.rank() == 2;
        if self.analysis.options.training && are_matrices && !product.transpose_y {
            return self.over_rows(call, product);
        }
        self.repaired("R-MAC-RANGE", "its operands are scaled so that no sum overflows");
        let x = self.factor(call, "x")?;
        let y = self.factor(call, "y")?;
        if self.analysis.scores.all.contains(&call.op.results[0]) && !self.analysis.options.training {
            return Ok(Storage::Plain(self.scores(x, y)?));
        }
        // Values that came channel-first are mixed into a result that is channel-first again.
        let is_flipped = !self.layout(weight)?.is_plain();
        let is_mixture = matches!(self.analysis.ranges.get(&source), Some(Range::TotalAtMost(1.0)));
        let result = if self.analysis.options.training {
            self.scaled_product(call, [x, y], is_flipped)?
        } else if is_mixture && !product.transpose_x {
            let (values, restore) = self.mixable(weight, y)?;
            let sums = self.oriented(x, values, is_flipped)?;
            restore.apply(self, sums, is_flipped)?
        } else if let Some(result) = self.fixed_product(call, [x, y], product.depth, is_flipped)? {
            result
        } else if is_flipped {
            self.normalised_product(y.tensor, x.tensor, [!y.is_transposed, !x.is_transposed])?
        } else {
            self.normalised_product(x.tensor, y.tensor, [x.is_transposed, y.is_transposed])?
        };
        self.product_storage(&product, result, is_flipped)
    }

    pub(super) fn product_storage(
        &mut self,
        product: &Matmul,
        result: ValueId,
        is_flipped: bool,
    ) -> Result<Storage> {
        let shape = [product.batch.iter().product(), product.rows, product.columns];
        self.storage(result, Layout::ordered(&shape, if is_flipped { &[0, 2, 1] } else { &[0, 1, 2] }))
    }

    /// One operand of a `matmul`, with its batch on the first two axes: the product's whole batch, or none.
    pub(super) fn factor(&mut self, call: &Call, name: &str) -> Result<Factor> {
        let product = Matmul::of(call)?;
        let value = call.id(name)?;
        let (own, transposes) = if name == "x" {
            (&product.x_shape, product.transpose_x)
        } else {
            (&product.y_shape, product.transpose_y)
        };
        let mut own = shape::with_rank(own, product.batch.len() + 2);
        let mut order: Vec<_> = (0..own.len()).collect();
        let rows = own.len() - 2;
        let columns = own.len() - 1;
        let stored = self.layout(value)?.order(&own).unwrap_or_default();
        let is_swapped = own[rows] > 1
            && stored.into_iter().rfind(|&axis| own[axis] > 1) == Some(rows)
            && own[columns] > 1;
        if is_swapped {
            order.swap(rows, columns);
        }
        let folded = |own: &[usize]| {
            let (&planes, items) = own[..rows].split_last().unwrap_or((&1, &[]));
            [items.iter().product(), planes, own[order[rows]], own[order[columns]]]
        };
        let mut tensor = self.arranged(value, &Layout::ordered(&own, &order), folded(&own))?;
        if own[..rows] != product.batch && own[..rows].iter().any(|&extent| extent > 1) {
            let placed = Placed { tensor, shape: own.clone(), order: order.clone() };
            own[..rows].copy_from_slice(&product.batch);
            tensor = self.tiled(placed, &own).and_then(|tiled| self.reshape(tiled.tensor, folded(&own)))?;
        }
        Ok(Factor { tensor, is_transposed: transposes != is_swapped })
    }

    /// A product on its way to a softmax, for which the accumulator's step is fine enough. Halving one operand
    /// lets the sum reach the end of the fp16 range.
    fn scores(&mut self, x: Factor, y: Factor) -> Result<ValueId> {
        let halved = Factor { tensor: self.scale(y.tensor, 0.5)?, ..y };
        let half = self.oriented(x, halved, false)?;
        self.scale(half, 2.0)
    }

    /// The product of two factors, or its transpose.
    pub(super) fn oriented(&mut self, x: Factor, y: Factor, is_flipped: bool) -> Result<ValueId> {
        if is_flipped {
            self.product(y.tensor, x.tensor, [!y.is_transposed, !x.is_transposed])
        } else {
            self.product(x.tensor, y.tensor, [x.is_transposed, y.is_transposed])
        }
    }

    /// Scales values that are to be mixed by weights which add up to 1. No sum is larger than a value, and
    /// unscaled, their products with small weights would vanish.
    pub(super) fn mixable(&mut self, value: ValueId, y: Factor) -> Result<(Factor, Unscaling)> {
        // Under a looser bound than this, the values may be far smaller than it says.
        let known = self.analysis.ranges.get(&value).map(|range| scale_for(range.largest()));
        let (tensor, unscaling) =
            match known.filter(|&scale| scale >= 16.0).or_else(|| self.mixing_scale(value)) {
                Some(scale) => {
                    self.note_ceiling(value, SUM_CEILING / scale);
                    (y.tensor, Unscaling { scale, divisor: None })
                }
                None => {
                    let (bounded, divisor) =
                        self.normalise(y.tensor, &[if y.is_transposed { 3 } else { 2 }])?;
                    (bounded, Unscaling { scale: scale_for(1.0), divisor: Some(divisor) })
                }
            };
        Ok((Factor { tensor: self.scale(tensor, unscaling.scale)?, ..y }, unscaling))
    }
}

/// How to undo [`Lowerer::mixable`] on a product.
#[derive(Clone, Copy)]
pub struct Unscaling {
    scale: f64,
    /// One for each of the product's columns.
    divisor: Option<ValueId>,
}

impl Unscaling {
    pub fn apply(self, lowerer: &mut Lowerer, sums: ValueId, is_flipped: bool) -> Result<ValueId> {
        let by_column = |divisor| {
            let [items, planes, rows, columns] = lowerer.shape(divisor);
            let matrix = if is_flipped { [rows * columns, 1] } else { [1, rows * columns] };
            lowerer.reshape(divisor, engine_shape(&[items, planes, matrix[0], matrix[1]]))
        };
        let divisor = self.divisor.map(by_column).transpose()?;
        lowerer.restore(sums, self.scale, divisor.as_slice())
    }
}

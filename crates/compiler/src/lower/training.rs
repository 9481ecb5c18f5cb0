//! What a training program has beside its ops: a scale for each product, and the sums of earlier batches.
//!
//! Gradients span many more orders of magnitude than the engine's sums do, and drift as a run goes on. So each product
//! multiplies one operand by a power of two that comes in through a port, and its result by the inverse. The program
//! returns the largest magnitude of both, from which the runtime chooses the next scale.
//!
//! The engine never makes a NaN, so an overflow could vanish a few ops later. Each program therefore also returns the
//! largest of all the other magnitudes that went into a product or a norm.

use anekit_mil::ops::Call;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{DType, Op, OpKind, Result, TensorType, ValueId};

use super::dynamic::tiles;
use super::matmul::Factor;
use super::storage::Storage;
use super::{LANES, Lowerer};
use crate::plan::{Named, View};

#[derive(Default)]
pub struct ScaledProducts {
    /// How many of the program's ops may ask for a scale.
    room: usize,
    made: Vec<ScaledProduct>,
}

struct ScaledProduct {
    /// The result of the portable op.
    value: ValueId,
    operand_peak: ValueId,
    /// One for each tile of the result.
    result_peaks: Vec<ValueId>,
}

impl ScaledProducts {
    pub fn among(ops: &[&Op]) -> Self {
        let room = ops.iter().filter(|op| matches!(op.kind, OpKind::Linear | OpKind::Matmul)).count();
        Self { room, made: Vec::new() }
    }
}

impl Lowerer<'_, '_> {
    /// Multiplies an operand of the current product by its scale. Also gives the factor that undoes that.
    pub(super) fn scaled_operand(&mut self, x: ValueId) -> Result<(ValueId, ValueId)> {
        let value = self.source_op().expect("a product is being lowered").results[0];
        let operand_peak = self.peak(x)?;
        let index = self.products.made.len();
        self.products.made.push(ScaledProduct { value, operand_peak, result_peaks: Vec::new() });

        let shape = [1, 2 * self.products.room, 1, LANES];
        let port = self.port(self.about_products("scales", shape), View::Scales, shape)?;
        let column = self.narrow(port, 3, 0, 1)?;
        let scale = self.narrow(column, 1, 2 * index, 1)?;
        let inverse = self.narrow(column, 1, 2 * index + 1, 1)?;
        Ok((self.binary(OpKind::Mul, x, scale)?, inverse))
    }

    /// Names a port after the program's first product, which no other program has.
    fn about_products(&self, what: &str, shape: [usize; 4]) -> Named {
        let first = &self.source()[self.products.made[0].value].name;
        Named { name: format!("{what} from {first}"), ty: TensorType::new(DType::Fp16, shape) }
    }

    /// The largest magnitude in a tensor, as `[1, 1, 1, 1]`.
    fn peak(&mut self, x: ValueId) -> Result<ValueId> {
        let x = self.before_reshape(x);
        let sizes = if self.unsigned.contains(&x) { x } else { self.unary(OpKind::Abs, x)? };
        // Each result of a reduction has a price, so the longest axis goes first.
        let mut axes = [0, 1, 2, 3];
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.shape(x)[axis]));
        axes.into_iter().try_fold(sizes, |x, axis| self.reduce(OpKind::ReduceMax, x, axis))
    }

    /// In training, has the program return the largest magnitude of a product's result.
    pub(super) fn watch(&mut self, y: ValueId) -> Result<ValueId> {
        if !self.analysis.options.training {
            return Ok(y);
        }
        let peak = self.peak(y)?;
        let current = self.source_op().map(|op| op.results[0]);
        match self.products.made.last_mut() {
            Some(product) if Some(product.value) == current => product.result_peaks.push(peak),
            _ => self.magnitudes.push(peak),
        }
        Ok(y)
    }

    /// The multipliers read an infinity as 65536, so the operand that is not scaled must be looked at too.
    fn watch_operand(&mut self, x: ValueId) -> Result<()> {
        if !self.is_constant(x) {
            let peak = self.peak(x)?;
            self.magnitudes.push(peak);
        }
        Ok(())
    }

    /// Adds the ports for the magnitudes that have been taken.
    pub(super) fn export_magnitudes(&mut self, beside: ValueId) -> Result<()> {
        if !self.products.made.is_empty() {
            let mut peaks = Vec::new();
            for index in 0..self.products.made.len() {
                let ScaledProduct { operand_peak, result_peaks, .. } = &self.products.made[index];
                peaks.extend([*operand_peak, self.largest(&result_peaks.clone())?]);
            }
            let column = self.join(&peaks, 1)?;
            let rows = self.repeat(column, 3, LANES)?;
            self.return_as(self.about_products("magnitudes", self.shape(rows)), View::Magnitudes, rows)?;
        }
        if !self.magnitudes.is_empty() {
            let magnitudes = std::mem::take(&mut self.magnitudes);
            let peak = self.largest(&magnitudes)?;
            let row = self.repeat(peak, 3, LANES)?;
            self.output(beside, View::Peak, row)?;
        }
        Ok(())
    }

    /// The largest element of some tensors that hold no negative number.
    fn largest(&mut self, tensors: &[ValueId]) -> Result<ValueId> {
        self.unsigned.extend(tensors);
        let first = self.peak(tensors[0])?;
        tensors[1..].iter().try_fold(first, |largest, &next| {
            let next = self.peak(next)?;
            if next == largest { Ok(largest) } else { self.binary(OpKind::Maximum, largest, next) }
        })
    }

    /// Adds to a gradient, which is about to be returned as `output`, the sum of those of the step's earlier batches.
    pub(super) fn with_earlier_batches(&mut self, value: Named, output: &str, x: ValueId) -> Result<ValueId> {
        let earlier = self.port(value, View::Sum { output: output.into() }, self.shape(x))?;
        self.binary(OpKind::Add, x, earlier)
    }

    /// A product of two batches of matrices, or its transpose.
    pub(super) fn scaled_product(
        &mut self,
        call: &Call,
        mut factors: [Factor; 2],
        is_flipped: bool,
    ) -> Result<ValueId> {
        // A gradient is small, and so has room for a large scale. Otherwise fewer elements are less work.
        let values = [call.id("x")?, call.id("y")?];
        let merit = |&index: &usize| {
            let tensor = factors[index].tensor;
            let is_gradient = self.analysis.gradients.contains(&values[index]);
            (self.is_constant(tensor), !is_gradient, self.builder.ty(tensor).count())
        };
        let chosen = (0..2).min_by_key(merit).expect("there are two");
        self.watch_operand(factors[1 - chosen].tensor)?;
        let (scaled, inverse) = self.scaled_operand(factors[chosen].tensor)?;
        factors[chosen].tensor = scaled;
        let sums = self.oriented(factors[0], factors[1], is_flipped)?;
        self.restore(sums, 1.0, &[inverse])
    }

    /// The transpose of one `[rows, channels]` matrix times another: a weight's gradient. Both are channel-first
    /// already, so nothing need be transposed.
    pub(super) fn over_rows(
        &mut self,
        call: &Call,
        Matmul { rows: outputs, depth, columns, .. }: Matmul,
    ) -> Result<Storage> {
        let mut operand = |name| {
            let padded = self.channels(call.id(name)?, depth)?;
            self.narrow(padded, 3, 0, depth)
        };
        let x = operand("x")?;
        let y = operand("y")?;
        self.watch_operand(y)?;
        let (x, inverse) = self.scaled_operand(x)?;
        let y = self.reshape(y, [1, 1, columns, depth])?;
        let mut parts = Vec::new();
        for (start, length) in tiles(outputs) {
            let tile = self.narrow(x, 1, start, length)?;
            let tile = self.reshape(tile, [1, 1, length, depth])?;
            let sums = self.product(tile, y, [false, true])?;
            let sums = self.reshape(sums, [1, length, 1, columns])?;
            parts.push(self.restore(sums, 1.0, &[inverse])?);
        }
        Ok(Storage::Plain(self.join(&parts, 1)?))
    }
}

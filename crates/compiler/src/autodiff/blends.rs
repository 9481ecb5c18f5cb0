//! Gradients of ops that make each position of an axis from a few fixed positions of it: resizing, averaging and
//! mirrored padding. Such an op is a matrix, and its gradient is that matrix transposed.

use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::ops::movement::Pad;
use anekit_mil::ops::resize::{self, Tap};
use anekit_mil::ops::{Call, windows};
use anekit_mil::{OpKind, Result, Tensor, TensorType, ValueId, args};

use super::Tape;

/// A larger matrix is nearly all zeros, so the host adds up its terms instead.
const LARGEST_MATRIX: usize = 1 << 20;

/// One entry of the matrix.
struct Term {
    position: usize,
    source: usize,
    weight: f64,
}

impl Tape {
    pub(super) fn unresize(&mut self, call: &Call, mut gradient: ValueId) -> Result<ValueId> {
        for (axis, taps) in resize::taps(call)? {
            let mut terms = Vec::new();
            for (position, Tap { low, high, share }) in taps.into_iter().enumerate() {
                terms.push(Term { position, source: low, weight: 1.0 - share });
                terms.push(Term { position, source: high, weight: share });
            }
            gradient = self.unblend(gradient, axis, call.ty("x")?.shape[axis], &terms)?;
        }
        Ok(gradient)
    }

    pub(super) fn average_pool(&mut self, call: &Call, mut gradient: ValueId) -> Result<ValueId> {
        let geometry = windows::geometry(call)?;
        let skips_padding = call.flag("exclude_padding_from_average")?;
        let point =
            Window { input: 1, output: 1, size: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };
        let spatial = 2..call.ty("x")?.rank();
        for (axis, window) in spatial.rev().zip([geometry.width, geometry.height]) {
            let along = Conv { height: point, width: window, ..geometry };
            let mut terms = Vec::new();
            for position in 0..window.output {
                let weight = (windows::divisor(&along, position, skips_padding) as f64).recip();
                let sources = (0..window.size).filter_map(|tap| window.source(position, tap));
                terms.extend(sources.map(|source| Term { position, source, weight }));
            }
            gradient = self.unblend(gradient, axis, window.input, &terms)?;
        }
        Ok(gradient)
    }

    pub(super) fn unpad(&mut self, call: &Call, mut gradient: ValueId) -> Result<ValueId> {
        let pad = Pad::of(call)?;
        for (axis, &extent) in call.ty("x")?.shape.iter().enumerate() {
            if pad.margins[axis] == [0, 0] {
                continue;
            }
            gradient = match pad.sources(axis, extent).collect::<Option<Vec<_>>>() {
                Some(sources) => self.uncopy(gradient, axis, extent, &sources)?,
                None => self.narrow(gradient, axis, pad.margins[axis][0], extent)?,
            };
        }
        Ok(gradient)
    }

    /// The gradient of copying the elements at `sources` along an axis of `extent`.
    pub(super) fn uncopy(
        &mut self,
        gradient: ValueId,
        axis: usize,
        extent: usize,
        sources: &[usize],
    ) -> Result<ValueId> {
        let term = |(position, &source)| Term { position, source, weight: 1.0 };
        let terms: Vec<_> = sources.iter().enumerate().map(term).collect();
        self.unblend(gradient, axis, extent, &terms)
    }

    fn unblend(&mut self, gradient: ValueId, axis: usize, extent: usize, terms: &[Term]) -> Result<ValueId> {
        let shape = self.shape(gradient);
        let last = shape.len() - 1;
        let mut exchange: Vec<_> = (0..shape.len()).collect();
        exchange.swap(axis, last);
        let rows = self.permute(gradient, &exchange)?;
        let dtype = self.builder.ty(gradient).dtype;
        let sums = if extent * shape[axis] <= LARGEST_MATRIX {
            let mut matrix = vec![0.0; extent * shape[axis]];
            for term in terms {
                matrix[term.source * shape[axis] + term.position] += term.weight;
            }
            let weight = Tensor::from_numbers(TensorType::new(dtype, [extent, shape[axis]]), matrix);
            self.builder.op(OpKind::Linear, args![x = rows, weight = weight])?
        } else {
            let positions =
                Tensor::new([terms.len()], terms.iter().map(|term| term.position as i32).collect());
            let sources = Tensor::new([terms.len()], terms.iter().map(|term| term.source as i32).collect());
            let weights = terms.iter().map(|term| term.weight);
            let weights = Tensor::from_numbers(TensorType::new(dtype, [terms.len()]), weights);
            let picked =
                self.builder.op(OpKind::Gather, args![x = rows, indices = positions, axis = last])?;
            let updates = self.builder.op(OpKind::Mul, args![x = picked, y = weights])?;
            let mut shape = self.shape(rows);
            shape[last] = extent;
            let data = self.filled(rows, &shape, 0.0);
            let operands =
                args![data = data, indices = sources, updates = updates, axis = last, mode = "add"];
            self.builder.op(OpKind::Scatter, operands)?
        };
        self.permute(sums, &exchange)
    }
}

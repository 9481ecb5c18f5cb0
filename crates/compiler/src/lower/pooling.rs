//! Pooling, from the small windows and strides that the engine has been seen to take.

use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::ops::{Call, windows};
use anekit_mil::{OpKind, Result, Tensor, ValueId, args, f16};

use super::Lowerer;
use super::axes::Placed;
use super::linear::point;
use super::storage::Storage;
use crate::rules::MAX_POOL_WIDTH;
use crate::witness::LARGEST_AVERAGE;

/// How far the last window reaches past the input, which under `ceil_mode` can be further than the padding.
fn overhang(window: Window) -> usize {
    ((window.output - 1) * window.stride + window.size).saturating_sub(window.pad_before + window.input)
}

fn is_global(window: Window) -> bool {
    window.output == 1 && window.pad_before == 0 && window.size == window.input
}

impl Lowerer<'_, '_> {
    pub(super) fn pool(&mut self, call: &Call) -> Result<Storage> {
        let geometry @ Conv { height, width, .. } = windows::geometry(call)?;
        let takes_largest = call.op.kind == OpKind::MaxPool;
        let skips_padding = !takes_largest && call.flag("exclude_padding_from_average")?;
        let shape = [geometry.batch, geometry.group_inputs, height.input, width.input];
        let source = call.id("x")?;
        let mut x = self.plain_as(source, shape)?;
        let largest = if takes_largest { MAX_POOL_WIDTH } else { LARGEST_AVERAGE };
        if height.size.max(width.size) > largest {
            self.repaired("R-POOL", "it is done one axis at a time, without a large window");
        } else if !is_global(height) || !is_global(width) {
            let y = self.small_pool(call.op.kind, x, [height, width])?;
            return Ok(Storage::Plain(if takes_largest {
                y
            } else {
                self.recount(y, &geometry, skips_padding)?
            }));
        }
        if is_global(height) && is_global(width) && !takes_largest {
            return self.exact_mean(source, x, &[2, 3]).map(Storage::Plain);
        }
        for (axis, window) in [(2, height), (3, width)] {
            x = match (is_global(window), takes_largest) {
                (true, true) => self.reduce(OpKind::ReduceMax, x, axis)?,
                (true, false) => self.exact_mean(source, x, &[axis])?,
                (false, true) => self.long_maximum(x, axis, window)?,
                (false, false) => {
                    let along = Conv { height: point(1), width: window, ..geometry };
                    self.long_average(x, axis, &along, skips_padding)?
                }
            };
        }
        Ok(Storage::Plain(x))
    }

    /// The engine's own op, with even padding and a stride of 1 or 2, between whatever else the windows need.
    /// An average counts its padding.
    fn small_pool(&mut self, kind: OpKind, mut x: ValueId, windows: [Window; 2]) -> Result<ValueId> {
        let is_average = kind == OpKind::AvgPool;
        let mut pad = [0; 4];
        let mut strides = [1; 2];
        for (axis, window) in windows.into_iter().enumerate() {
            if overhang(window) <= window.pad_before && window.pad_before < window.size {
                pad[2 * axis..][..2].fill(window.pad_before);
            } else {
                let neutral = if is_average { 0.0 } else { f16::MIN.into() };
                x = self.margins(x, axis + 2, [window.pad_before, overhang(window)], neutral)?;
            }
            if window.size > 1 && window.stride.is_multiple_of(2) {
                strides[axis] = 2;
            }
        }
        let arguments = args![
            x = x,
            kernel_sizes = windows.map(|window| window.size),
            strides = strides,
            pad_type = if pad == [0; 4] { "valid" } else { "custom" },
            pad = pad,
            ceil_mode = false,
            exclude_padding_from_average = is_average.then_some(false)
        ];
        let mut y =
            if windows.iter().all(|window| window.size == 1) { x } else { self.emit(kind, arguments)? };
        for (axis, window) in windows.into_iter().enumerate() {
            y = self.strided(y, axis + 2, 0, window.stride / strides[axis], window.output)?;
        }
        self.unsigned.extend(self.unsigned.contains(&x).then_some(y));
        Ok(y)
    }

    /// Corrects averages that have counted padding which the op leaves out.
    fn recount(&mut self, averages: ValueId, geometry: &Conv, skips_padding: bool) -> Result<ValueId> {
        let factor = |position| {
            geometry.taps() as f32 / windows::divisor(geometry, position, skips_padding).max(1) as f32
        };
        let factors: Vec<_> = (0..geometry.positions()).map(factor).collect();
        if factors.iter().all(|&factor| factor == 1.0) {
            return Ok(averages);
        }
        let shape = [1, 1, geometry.height.output, geometry.width.output];
        let factors = self.constant(&Tensor::new(shape, factors), shape)?;
        self.binary(OpKind::Mul, averages, factors)
    }

    /// The largest of the largest: each small window lengthens the reach of the next.
    fn long_maximum(&mut self, x: ValueId, axis: usize, window: Window) -> Result<ValueId> {
        let mut x = self.margins(x, axis, [window.pad_before, overhang(window)], f16::MIN.into())?;
        let mut left = window.size;
        loop {
            let mut windows = [2, 3].map(|axis| point(self.shape(x)[axis]));
            let along = &mut windows[axis - 2];
            if left <= MAX_POOL_WIDTH {
                *along = Window { size: left, stride: window.stride, output: window.output, ..*along };
                return self.small_pool(OpKind::MaxPool, x, windows);
            }
            *along = Window { size: MAX_POOL_WIDTH, output: along.input + 1 - MAX_POOL_WIDTH, ..*along };
            x = self.small_pool(OpKind::MaxPool, x, windows)?;
            left -= MAX_POOL_WIDTH - 1;
        }
    }

    /// A matrix of weights. `along` has the axis's window as its width.
    fn long_average(
        &mut self,
        x: ValueId,
        axis: usize,
        along: &Conv,
        skips_padding: bool,
    ) -> Result<ValueId> {
        let window = along.width;
        let terms = |position| {
            let share = (windows::divisor(along, position, skips_padding) as f64).recip();
            (0..window.size).filter_map(|tap| Some((window.source(position, tap)?, share))).collect()
        };
        let weights: Vec<_> = (0..window.output).map(terms).collect();
        let averaged = self.blend(Placed::plain(x, &self.shape(x)), axis, &weights)?;
        self.reshape(averaged.tensor, averaged.shape.try_into().expect("it has rank 4"))
    }
}

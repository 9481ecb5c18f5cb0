//! Pooling, resizing and running sums, one axis at a time where the engine's own op will not do.

use anekit_mil::ops::convolution::Window;
use anekit_mil::ops::resize::{self, Tap};
use anekit_mil::ops::{Call, windows};
use anekit_mil::{Result, ValueId, args, ensure, f16};

use super::Lowerer;
use super::axes::Placed;
use super::forms::Form;
use super::linear::point;

/// The largest window that every report on pooling accepts.
const LARGEST_WINDOW: usize = 13;
/// A running sum is a triangular matrix, whose size grows with the square of this.
const LONGEST_RUNNING_SUM: usize = 2048;

/// How far the last window reaches past the input, which under `ceil_mode` can be further than the padding.
fn overhang(window: Window) -> usize {
    ((window.output - 1) * window.stride + window.size).saturating_sub(window.pad_before + window.input)
}

impl Lowerer<'_, '_> {
    pub(super) fn pool(&mut self, call: &Call) -> Result<Form> {
        let (geometry, takes_largest) = (windows::geometry(call)?, call.op.kind == "max_pool");
        let windows @ [height, width] = [geometry.height, geometry.width];
        let skips_padding = !takes_largest && call.flag("exclude_padding_from_average")?;
        let shape = [geometry.batch, geometry.group_inputs, height.input, width.input];
        let mut x = self.plain_as(call.id("x")?, shape)?;
        let is_global =
            |window: Window| window.output == 1 && window.pad_before == 0 && window.size == window.input;
        // An average counts padding or not, but never an overhang beyond it.
        let is_native = |window: Window| {
            window.size <= LARGEST_WINDOW
                && (takes_largest || skips_padding || overhang(window) <= window.pad_after)
        };
        if windows.into_iter().all(is_native) && !windows.into_iter().all(is_global) {
            return Ok(Form::Plain(self.native_pool(call, x, windows)?));
        }
        if windows.iter().any(|window| window.size > LARGEST_WINDOW) {
            self.repaired("R-POOL", "it is done one axis at a time, without a large window");
        }
        for (axis, window) in [(2, height), (3, width)] {
            x = match (is_global(window), takes_largest) {
                (true, true) => self.reduce("reduce_max", x, axis)?,
                (true, false) => self.exact_mean(x, axis)?,
                (false, true) => self.long_maximum(call, x, axis, window)?,
                (false, false) => {
                    let along =
                        anekit_mil::ops::convolution::Conv { height: point(1), width: window, ..geometry };
                    let terms = |position| {
                        let share = (windows::divisor(&along, position, skips_padding) as f64).recip();
                        (0..window.size)
                            .filter_map(|tap| Some((window.source(position, tap)?, share)))
                            .collect()
                    };
                    let weights: Vec<_> = (0..window.output).map(terms).collect();
                    let averaged = self.blend(Placed::plain(x, &self.shape(x)), axis, &weights)?;
                    self.reshape(averaged.tensor, averaged.shape.try_into().expect("it has rank 4"))?
                }
            };
        }
        Ok(Form::Plain(x))
    }

    fn native_pool(&mut self, call: &Call, x: ValueId, [height, width]: [Window; 2]) -> Result<ValueId> {
        let pad = [height.pad_before, overhang(height), width.pad_before, overhang(width)];
        let skips_padding =
            (call.op.kind == "avg_pool").then(|| call.flag("exclude_padding_from_average")).transpose()?;
        let arguments = args![
            x = x,
            kernel_sizes = [height.size, width.size],
            strides = [height.stride, width.stride],
            pad_type = if pad == [0; 4] { "valid" } else { "custom" },
            pad = pad,
            ceil_mode = false,
            exclude_padding_from_average = skips_padding
        ];
        let y = self.emit(&call.op.kind, arguments)?;
        self.unsigned.extend(self.unsigned.contains(&x).then_some(y));
        Ok(y)
    }

    /// The largest of the largest: each small window lengthens the reach of the next.
    fn long_maximum(&mut self, call: &Call, x: ValueId, axis: usize, window: Window) -> Result<ValueId> {
        let mut x = self.margins(x, axis, [window.pad_before, overhang(window)], f16::MIN.into())?;
        let mut left = window.size;
        loop {
            let (size, is_last) = (left.min(LARGEST_WINDOW), left <= LARGEST_WINDOW);
            let (stride, input) = (if is_last { window.stride } else { 1 }, self.shape(x)[axis]);
            let mut windows = [point(self.shape(x)[2]), point(self.shape(x)[3])];
            windows[axis - 2] = Window { size, stride, output: (input - size) / stride + 1, ..point(input) };
            x = self.native_pool(call, x, windows)?;
            if is_last {
                return self.narrow(x, axis, 0, window.output);
            }
            left -= size - 1;
        }
    }

    /// Whole factors of the nearest neighbour are the engine's own op. Nobody has compared its other ones with a
    /// reference, so they are matrices of weights.
    pub(super) fn resize(&mut self, call: &Call) -> Result<Form> {
        let (source, shape, taps) = (call.id("x")?, &call.ty("x")?.shape, resize::taps(call)?);
        let factor = |(axis, taps): &(usize, Vec<Tap>)| {
            let factor =
                Some(taps.len() / shape[*axis]).filter(|factor| factor * shape[*axis] == taps.len())?;
            taps.iter()
                .enumerate()
                .all(|(place, tap)| tap.low == place / factor && tap.share == 0.0)
                .then_some(factor)
        };
        if let Some(&[down, across]) = taps.iter().map(factor).collect::<Option<Vec<_>>>().as_deref() {
            let x = self.plain_as(source, super::layout::engine_shape(shape))?;
            if self.shape(x)[2..] == shape[shape.len() - 2..] {
                let arguments = args![x = x, scale_factor_height = down, scale_factor_width = across];
                return Ok(Form::Plain(self.emit("upsample_nearest_neighbor", arguments)?));
            }
        }
        let mut x = self.placed(source, shape)?;
        let terms = |&Tap { low, high, share }: &Tap| match share {
            0.0 => vec![(low, 1.0)],
            _ => vec![(low, 1.0 - share), (high, share)],
        };
        for (axis, taps) in taps {
            x = self.blend(x, axis, &taps.iter().map(terms).collect::<Vec<_>>())?;
        }
        self.form_of(x)
    }

    pub(super) fn cumsum(&mut self, call: &Call) -> Result<Form> {
        let (shape, axis) = (&call.float("x")?.shape, call.axis_or("axis", 0, "x")?);
        let (length, skip, is_reversed) =
            (shape[axis], usize::from(call.flag("exclusive")?), call.flag("reverse")?);
        ensure!(
            length <= LONGEST_RUNNING_SUM,
            "the engine has no cumsum, and a matrix for {length} terms is too large"
        );
        self.repaired("R-OP", "it is a product with a triangular matrix");
        let terms = |place: usize| if is_reversed { place + skip..length } else { 0..place + 1 - skip };
        let weights: Vec<_> =
            (0..length).map(|place| terms(place).map(|term| (term, 1.0)).collect()).collect();
        let x = self.placed(call.id("x")?, shape)?;
        self.blend(x, axis, &weights).and_then(|sums| self.form_of(sums))
    }
}

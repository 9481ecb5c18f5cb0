//! Convolution by 3x3 kernels in Winograd's F(2x2, 3x3): 16 products for a square of four outputs, not 36.
//!
//! Its transforms only add, subtract and halve, so it is about as exact as the direct sum. Larger squares
//! would save more, and lose a digit.

use std::array::from_fn;
use std::ops::Range;

use anekit_mil::ops::convolution::Conv;

use super::Job;
use crate::gemm::{CHUNK, Line, MAX_ROWS, PANEL, Panels, Sink, Strip, Sweep, Tile, Vector, VectorLoop};
use crate::stages;

pub const TAPS: usize = 9;
pub const POINTS: usize = 16;
/// The floats between the strips of two points, which would otherwise fall into the same sets of the cache.
const GAP: usize = 16;

/// With fewer channels the transforms cost what the products save. With fewer squares, the larger weights do.
pub fn pays(conv: &Conv) -> bool {
    let is_plain =
        [conv.height, conv.width].iter().all(|axis| (axis.size, axis.stride, axis.dilation) == (3, 1, 1));
    is_plain
        && conv.groups == 1
        && conv.group_inputs.min(conv.group_outputs) >= 24
        && conv.batch * conv.positions() >= 48
}

/// `left + sign * right`.
fn mix(left: &Line, sign: f32, right: &Line) -> Line {
    let mut result = *left;
    result.iter_mut().zip(right).for_each(|(x, y)| *x += sign * y);
    result
}

/// Turns a panel of `[channel][tap]` into one of `[point][channel]`.
pub fn transform_weights(source: &[f32], target: &mut [Line]) {
    let spread = |[a, b, c]: [&Line; 3]| {
        let ends = mix(a, 1.0, c);
        let halve = |line: Line| mix(&[0.0; PANEL], 0.5, &line);
        [*a, halve(mix(&ends, 1.0, b)), halve(mix(&ends, -1.0, b)), *c]
    };
    let kernels = source.as_chunks::<PANEL>().0.as_chunks::<TAPS>().0;
    for (channel, taps) in kernels.iter().enumerate() {
        let rows = [0, 3, 6].map(|first| spread([&taps[first], &taps[first + 1], &taps[first + 2]]));
        for x in 0..4 {
            for (y, line) in spread([&rows[0][x], &rows[1][x], &rows[2][x]]).iter().enumerate() {
                target[(4 * y + x) * kernels.len() + channel] = *line;
            }
        }
    }
}

/// The item, row and column of the first output of each of some squares.
#[inline(always)]
fn corners(conv: &Conv, squares: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
    let high = conv.height.output.next_multiple_of(2);
    let wide = conv.width.output.next_multiple_of(2);
    let line = 2 * squares.start / wide;
    let first = [2 * line / high, 2 * line % high, 2 * squares.start % wide];
    let next = move |&[item, top, left]: &[usize; 3]| match (top + 2 < high, left + 2 < wide) {
        (_, true) => Some([item, top, left + 2]),
        (true, false) => Some([item, top + 2, 0]),
        (false, false) => Some([item + 1, 0, 0]),
    };
    std::iter::successors(Some(first), next).take(squares.len())
}

/// Writes the strips of the 16 points, with a row for each of some squares.
struct TransformInputs<'a> {
    job: &'a Job<'a>,
    /// A pixel of padding.
    zeros: &'a [f32],
    squares: Range<usize>,
    packed: &'a mut [f32],
}

impl VectorLoop for TransformInputs<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Conv { height, width, group_inputs: channels, .. } = *self.job.conv;
        let rows = self.squares.len();
        let point_length = self.packed.len() / POINTS;
        assert!(Strip::length(rows, channels) <= point_length);
        for (row, [item, top, left]) in corners(self.job.conv, self.squares).enumerate() {
            let mut pixels = [[self.zeros.as_ptr(); 4]; 4];
            for (down, pixels) in pixels.iter_mut().enumerate() {
                let Some(line) = height.source(top, down) else { continue };
                let line = &self.job.x[(item * height.input + line) * width.input * channels..]
                    [..width.input * channels];
                for (across, pixel) in pixels.iter_mut().enumerate() {
                    if let Some(column) = width.source(left, across) {
                        *pixel = line.as_ptr().wrapping_add(column * channels);
                    }
                }
            }
            for channel in (0..channels).step_by(V::LANES) {
                let lanes = V::LANES.min(channels - channel);
                // SAFETY: the caller has the instructions, each pixel has these channels, and a chunk is whole registers.
                unsafe {
                    // Only the lower rows are new to the cache.
                    for pixel in pixels[2..].iter().flat_map(|pixels| &pixels[2..]) {
                        V::prefetch(pixel.wrapping_add(channel + 8 * channels).cast());
                    }
                    let mut across = [[V::splat(0.0); 4]; 4];
                    for (across, pixels) in across.iter_mut().zip(&pixels) {
                        for (x, pixel) in across.iter_mut().zip(pixels) {
                            *x = V::load_some(pixel.add(channel), lanes);
                        }
                        *across = spread_inputs(*across);
                    }
                    let target = self
                        .packed
                        .as_mut_ptr()
                        .add((channel / CHUNK * rows + row) * CHUNK + channel % CHUNK);
                    let [a, b, c, d] = across;
                    for x in 0..4 {
                        for (y, point) in spread_inputs([a[x], b[x], c[x], d[x]]).into_iter().enumerate() {
                            point.store(target.add((4 * y + x) * point_length));
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn spread_inputs<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
    // SAFETY: the caller has the instructions.
    unsafe { [a.subtract(c), b.add(c), c.subtract(b), b.subtract(d)] }
}

#[inline(always)]
unsafe fn gather_outputs<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 2] {
    // SAFETY: the caller has the instructions.
    unsafe { [a.add(b).add(c), b.subtract(c).subtract(d)] }
}

/// Stores some columns of some squares, which no other task has, from the tiles of the 16 points.
struct TransformOutputs<'a> {
    conv: &'a Conv,
    squares: Range<usize>,
    columns: Range<usize>,
    points: &'a [Tile; POINTS],
    bias: &'a Line,
    outputs: &'a mut Tile,
    sink: &'a Sink<'a>,
}

impl VectorLoop for TransformOutputs<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Conv { height, width, .. } = *self.conv;
        let rows = self.squares.len();
        let mut places = [0; MAX_ROWS];
        let mut filled = 0;
        for (row, [item, top, left]) in corners(self.conv, self.squares).enumerate() {
            // An output past the edge gets the line of the next one, which overwrites it.
            let mut lines = [0; 4];
            for (corner, line) in lines.iter_mut().enumerate() {
                let [y, x] = [top + corner / 2, left + corner % 2];
                *line = filled;
                places[filled] = (item * height.output + y) * width.output + x;
                filled += usize::from(y < height.output && x < width.output);
            }
            for lane in (0..PANEL).step_by(V::LANES) {
                // SAFETY: the caller has the instructions, and a line is whole registers.
                unsafe {
                    let bias = V::load_f32(self.bias.as_ptr().add(lane));
                    let mut across = [[bias; 2]; 4];
                    for (across, tiles) in across.iter_mut().zip(self.points.as_chunks::<4>().0) {
                        let mut points = [bias; 4];
                        for (point, tile) in points.iter_mut().zip(tiles) {
                            *point = V::load_f32(tile.0[row].as_ptr().add(lane));
                        }
                        *across = gather_outputs(points);
                    }
                    let [a, b, c, d] = across;
                    let first = gather_outputs([a[0], b[0], c[0], d[0]]);
                    let second = gather_outputs([a[1], b[1], c[1], d[1]]);
                    for (line, output) in lines.into_iter().zip([first[0], second[0], first[1], second[1]]) {
                        output.add(bias).store(self.outputs.0[line].as_mut_ptr().add(lane));
                    }
                }
            }
            if filled + 4 > MAX_ROWS || row + 1 == rows {
                // SAFETY: no other task has these squares and columns, and squares do not overlap.
                unsafe { self.sink.store(self.outputs, &places[..filled], self.columns.clone()) };
                filled = 0;
            }
        }
    }
}

impl Job<'_> {
    /// The weights must have been [transformed](transform_weights).
    pub(super) fn convolve_by_squares(&self, weights: Panels, result: &mut [f32]) {
        let Self { machine, conv, .. } = *self;
        let isa = machine.isa;
        let (bias, stages) = stages::split_bias(self.stages, self.channels);
        let sink = &Sink::new(isa, result, self.channels, stages);
        let squares = conv.batch * conv.height.output.div_ceil(2) * conv.width.output.div_ceil(2);
        let channels = conv.group_inputs;
        let height = isa.strip_height(squares);
        let squares_of = |strip: usize| strip * height..squares.min((strip + 1) * height);
        let sweep = Sweep {
            strips: squares.div_ceil(height),
            strip_length: POINTS * (Strip::length(height, channels) + GAP),
            panels: conv.group_outputs.div_ceil(PANEL),
            right_bytes: weights.bytes.len(),
        };
        let zeros = &vec![0.0; channels];
        let pack = |strip: usize, packed: &mut [f32]| {
            isa.run(TransformInputs { job: self, zeros, squares: squares_of(strip), packed });
        };
        machine.sweep(sweep, &pack, &|panel, strips, packed| {
            let shares = strips.len();
            let mut floats = machine.buffers.take(shares * POINTS * MAX_ROWS * PANEL);
            let points: &mut [[Tile; POINTS]] = bytemuck::cast_slice_mut(&mut floats);
            let columns = panel * PANEL..conv.group_outputs.min((panel + 1) * PANEL);
            // A point's weights meet every strip while they are in cache, which a whole panel may overflow.
            for point in 0..POINTS {
                let right = weights.steps((panel * POINTS + point) * channels, channels);
                for (share, (strip, tiles)) in strips.clone().zip(&mut *points).enumerate() {
                    let packed = &packed[(share * POINTS + point) * sweep.strip_length / POINTS..];
                    let left = Strip::new(packed, squares_of(strip).len(), channels);
                    isa.tile(left, right, right.upcoming(channels, share, shares), &mut tiles[point]);
                }
            }
            let bias =
                &from_fn(|lane| bias.and_then(|bias| bias.get(columns.start + lane)).copied().unwrap_or(0.0));
            let outputs = &mut Tile::new();
            for (squares, points) in strips.map(squares_of).zip(&*points) {
                isa.run(TransformOutputs {
                    conv,
                    squares,
                    columns: columns.clone(),
                    points,
                    bias,
                    outputs,
                    sink,
                });
            }
        });
    }
}

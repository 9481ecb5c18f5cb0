//! Convolution by 3x3 kernels in Winograd's F(2x2, 3x3): 16 products for a square of four outputs, not 36.
//!
//! Its transforms only add, subtract and halve, so it is about as exact as the direct sum. Larger squares
//! would save more, and lose a digit.

use anekit_mil::ops::convolution::Conv;

use crate::gemm::{CHUNK, Line, MAX_ROWS, Machine, PANEL, Panels, Sink, Strip, Sweep, Tile};

pub const TAPS: usize = 9;
pub const POINTS: usize = 16;

/// With fewer channels the transforms cost what the products save. With fewer squares, the larger weights do.
pub fn pays(conv: &Conv) -> bool {
    let is_plain =
        [conv.height, conv.width].iter().all(|axis| (axis.size, axis.stride, axis.dilation) == (3, 1, 1));
    is_plain
        && conv.groups == 1
        && conv.group_inputs.min(conv.group_outputs) >= 32
        && conv.batch * conv.positions() >= 48
}

/// `left + sign * right`.
#[inline(always)]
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

/// The item, row and column of a square's first output.
fn corner(conv: &Conv, square: usize) -> [usize; 3] {
    let high = conv.height.output.div_ceil(2);
    let wide = conv.width.output.div_ceil(2);
    [square / (high * wide), square / wide % high * 2, square % wide * 2]
}

#[inline(always)]
fn spread_inputs([a, b, c, d]: [&Line; 4]) -> [Line; 4] {
    [mix(a, -1.0, c), mix(b, 1.0, c), mix(c, -1.0, b), mix(b, -1.0, d)]
}

/// Writes a square's row in each of the strips of the 16 points.
#[inline(always)]
fn transform_inputs(conv: &Conv, x: &[f32], square: usize, [row, rows]: [usize; 2], packed: &mut [f32]) {
    let [item, top, left] = corner(conv, square);
    let channels = conv.group_inputs;
    let height = conv.height;
    let width = conv.width;
    let point_length = packed.len() / POINTS;
    let pixels: [Option<&[f32]>; POINTS] = std::array::from_fn(|point| {
        let pixel = (item * height.input + height.source(top, point / 4)?) * width.input
            + width.source(left, point % 4)?;
        Some(&x[pixel * channels..][..channels])
    });
    for first in (0..channels).step_by(PANEL) {
        let mut spare;
        let mut lines = [&[0.0; PANEL]; POINTS];
        if first + PANEL <= channels {
            for (line, pixel) in lines.iter_mut().zip(pixels) {
                *line = pixel.and_then(|pixel| pixel[first..].first_chunk()).unwrap_or(line);
            }
        } else {
            spare = [[0.0; PANEL]; POINTS];
            for (line, pixel) in spare.iter_mut().zip(pixels) {
                pixel.inspect(|pixel| line[..channels - first].copy_from_slice(&pixel[first..]));
            }
            lines = spare.each_ref();
        }
        let lines = lines.as_chunks::<4>().0;
        let across = [
            spread_inputs(lines[0]),
            spread_inputs(lines[1]),
            spread_inputs(lines[2]),
            spread_inputs(lines[3]),
        ];
        let start = (first / CHUNK * rows + row) * CHUNK + first % CHUNK;
        for x in 0..4 {
            for (y, line) in
                spread_inputs([&across[0][x], &across[1][x], &across[2][x], &across[3][x]]).iter().enumerate()
            {
                packed[(4 * y + x) * point_length + start..][..PANEL].copy_from_slice(line);
            }
        }
    }
}

#[inline(always)]
fn gather_outputs([a, b, c, d]: [&Line; 4]) -> [Line; 2] {
    [mix(&mix(a, 1.0, b), 1.0, c), mix(&mix(b, -1.0, c), -1.0, d)]
}

/// The four outputs of the square in one row of the points' tiles.
#[inline(always)]
fn transform_outputs(points: &[Tile; POINTS], row: usize) -> [[Line; 2]; 2] {
    let mut across = [[[0.0; PANEL]; 2]; 4];
    for (pair, [a, b, c, d]) in across.iter_mut().zip(points.as_chunks().0) {
        *pair = gather_outputs([&a.0[row], &b.0[row], &c.0[row], &d.0[row]]);
    }
    let [a, b, c, d] = &across;
    [gather_outputs([&a[0], &b[0], &c[0], &d[0]]), gather_outputs([&a[1], &b[1], &c[1], &d[1]])]
}

/// Convolves a channel-last `x` by transformed weights.
pub fn convolve(machine: &Machine, conv: &Conv, x: &[f32], weights: Panels, sink: &Sink) {
    let squares = conv.batch * conv.height.output.div_ceil(2) * conv.width.output.div_ceil(2);
    let isa = machine.isa;
    let channels = conv.group_inputs;
    let height = machine.isa.strip_height(squares);
    let squares_of = |strip: usize| strip * height..squares.min((strip + 1) * height);
    let sweep = Sweep {
        strips: squares.div_ceil(height),
        strip_length: POINTS * Strip::length(height, channels),
        panels: conv.group_outputs.div_ceil(PANEL),
        right_bytes: weights.bytes.len(),
    };
    let pack = |strip: usize, packed: &mut [f32]| {
        let squares = squares_of(strip);
        isa.vectorized(
            #[inline(always)]
            || {
                for (row, square) in squares.clone().enumerate() {
                    transform_inputs(conv, x, square, [row, squares.len()], packed);
                }
            },
        );
    };
    machine.sweep(sweep, &pack, &|panel, strips, packed| {
        let shares = strips.len();
        let mut outputs = Tile::new();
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
        for (squares, points) in strips.map(squares_of).zip(&*points) {
            let mut places = [0; MAX_ROWS];
            let mut filled = 0;
            for (row, square) in squares.clone().enumerate() {
                let [item, top, left] = corner(conv, square);
                isa.vectorized(
                    #[inline(always)]
                    || {
                        let lines = transform_outputs(points, row);
                        for y in top..conv.height.output.min(top + 2) {
                            for x in left..conv.width.output.min(left + 2) {
                                outputs.0[filled] = lines[x - left][y - top];
                                places[filled] = (item * conv.height.output + y) * conv.width.output + x;
                                filled += 1;
                            }
                        }
                    },
                );
                if filled + 4 > MAX_ROWS || square + 1 == squares.end {
                    // SAFETY: a sweep visits each strip of each panel once, and squares do not overlap.
                    unsafe {
                        sink.store(&mut outputs, &places[..std::mem::take(&mut filled)], columns.clone())
                    };
                }
            }
        }
    });
}

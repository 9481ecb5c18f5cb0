//! Transposes a block of floats, for operands that arrive the other way round.

/// Sets `target[column * target_stride + row]` to `source[row * source_stride + column]`.
pub fn transpose(
    source: &[f32],
    source_stride: usize,
    [rows, columns]: [usize; 2],
    target: &mut [f32],
    target_stride: usize,
) {
    let whole_rows = rows / 4 * 4;
    let whole_columns = columns / 4 * 4;
    for column in (0..whole_columns).step_by(4) {
        for row in (0..whole_rows).step_by(4) {
            let line = |offset: usize| {
                *source[(row + offset) * source_stride + column..]
                    .first_chunk()
                    .expect("the block is in bounds")
            };
            for (offset, line) in square([line(0), line(1), line(2), line(3)]).iter().enumerate() {
                target[(column + offset) * target_stride + row..][..4].copy_from_slice(line);
            }
        }
    }
    for row in 0..rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..columns {
            target[column * target_stride + row] = source[row * source_stride + column];
        }
    }
}

#[inline(always)]
fn square(lines: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    #[cfg(target_arch = "x86_64")]
    {
        let [mut a, mut b, mut c, mut d] = lines.map(bytemuck::cast);
        // SAFETY: every x86-64 processor has SSE.
        unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
        [a, b, c, d].map(bytemuck::cast)
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::array::from_fn(|column| lines.map(|line| line[column]))
}

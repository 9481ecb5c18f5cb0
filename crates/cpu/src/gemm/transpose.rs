//! Transposes a block of floats, for operands that arrive the other way round.

/// Sets `target[column * target_stride + row]` to `source[row * source_stride + column]`.
pub fn transpose(
    source: &[f32],
    source_stride: usize,
    [rows, columns]: [usize; 2],
    target: &mut [f32],
    target_stride: usize,
) {
    // Pictures come with three channels, and masks go with two.
    match (rows, columns) {
        (2, _) if target_stride == 2 => return interleave::<2>(source, source_stride, columns, target),
        (3, _) if target_stride == 3 => return interleave::<3>(source, source_stride, columns, target),
        (_, 2) if source_stride == 2 => return deal::<2>(source, rows, target, target_stride),
        (_, 3) if source_stride == 3 => return deal::<3>(source, rows, target, target_stride),
        _ => {}
    }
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

fn interleave<const ROWS: usize>(source: &[f32], stride: usize, columns: usize, target: &mut [f32]) {
    let rows: [_; ROWS] = std::array::from_fn(|row| &source[row * stride..][..columns]);
    for (column, target) in target.as_chunks_mut().0[..columns].iter_mut().enumerate() {
        *target = rows.map(|row| row[column]);
    }
}

fn deal<const COLUMNS: usize>(source: &[f32], rows: usize, target: &mut [f32], stride: usize) {
    let rows = &source.as_chunks::<COLUMNS>().0[..rows];
    for column in 0..COLUMNS {
        target[column * stride..].iter_mut().zip(rows).for_each(|(target, row)| *target = row[column]);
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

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
    if rows == 0 || columns == 0 {
        return;
    }
    let source = &source[..(rows - 1) * source_stride + columns];
    let target = &mut target[..(columns - 1) * target_stride + rows];
    if rows < 4 || columns < 4 {
        for row in 0..rows {
            for column in 0..columns {
                target[column * target_stride + row] = source[row * source_stride + column];
            }
        }
        return;
    }
    // The last square of each side overlaps the one before it.
    let starts = |extent: usize| (0..extent.div_ceil(4)).map(move |index| (4 * index).min(extent - 4));
    for column in starts(columns) {
        for row in starts(rows) {
            // SAFETY: the square lies within the block, which both slices were cut to hold.
            unsafe {
                let source = source.as_ptr().add(row * source_stride + column);
                let target = target.as_mut_ptr().add(column * target_stride + row);
                let lines =
                    std::array::from_fn(|line| source.add(line * source_stride).cast::<[f32; 4]>().read());
                for (index, line) in square(lines).into_iter().enumerate() {
                    target.add(index * target_stride).cast::<[f32; 4]>().write(line);
                }
            }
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
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 processor has NEON, and the lines are sixteen floats.
    unsafe {
        let columns = std::arch::aarch64::vld4q_f32(lines.as_flattened().as_ptr());
        [columns.0, columns.1, columns.2, columns.3].map(bytemuck::cast)
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    std::array::from_fn(|column| lines.map(|line| line[column]))
}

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
    #[cfg(target_arch = "x86_64")]
    if rows >= 16 && columns >= 16 && is_x86_feature_detected!("avx512f") {
        // SAFETY: the instructions are present, and both slices were cut to hold the block.
        return unsafe { by_cache_lines(source, source_stride, [rows, columns], target, target_stride) };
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

/// Squares of sixteen read and write each cache line once, so rows that evict one another cost nothing.
///
/// # Safety
/// AVX-512 must be available, and both slices must hold the block, whose sides must be 16 or more.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn by_cache_lines(
    source: &[f32],
    source_stride: usize,
    [rows, columns]: [usize; 2],
    target: &mut [f32],
    target_stride: usize,
) {
    use std::arch::x86_64::*;

    let starts = |extent: usize| (0..extent.div_ceil(16)).map(move |index| (16 * index).min(extent - 16));
    let lower_halves = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let upper_halves = _mm512_add_epi32(lower_halves, _mm512_set1_epi32(8));
    for column in starts(columns) {
        for row in starts(rows) {
            let mut lines = [_mm512_setzero_ps(); 16];
            for (index, line) in lines.iter_mut().enumerate() {
                // SAFETY: the square lies within the block.
                *line =
                    unsafe { _mm512_loadu_ps(source.as_ptr().add((row + index) * source_stride + column)) };
            }
            // Each riffle rotates the eight bits of an element's place by one, so four exchange its row and its column.
            for _ in 0..4 {
                let before = lines;
                for index in 0..8 {
                    lines[2 * index] = _mm512_permutex2var_ps(before[index], lower_halves, before[index + 8]);
                    lines[2 * index + 1] =
                        _mm512_permutex2var_ps(before[index], upper_halves, before[index + 8]);
                }
            }
            for (index, &line) in lines.iter().enumerate() {
                // SAFETY: as above.
                unsafe {
                    _mm512_storeu_ps(target.as_mut_ptr().add((column + index) * target_stride + row), line)
                };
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

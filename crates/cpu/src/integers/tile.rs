//! The loops that round a strip and multiply it by a panel, sized for each instruction set.

use anekit_mil::ops::compressed::Levels;

use super::lanes::Sums;
use crate::gemm::{Integers, Isa, Line, PANEL, PREFETCH_DISTANCE, Tile, Vector};

/// The part of a row that lies together in a strip.
pub const CHUNK_BYTES: usize = 64;
type Chunk = [u8; CHUNK_BYTES];

/// For each column of a panel, what its sum starts from and what makes that a result.
#[repr(align(64))]
pub struct Finish {
    pub starts: [i32; PANEL],
    pub scales: Line,
    pub bias: Line,
}

/// Each function needs the instruction set that it was chosen for.
pub struct Kernel {
    /// The most rows in a strip.
    pub rows: usize,
    pub word_depth: usize,
    pub code_offset: u8,
    /// Fills a strip from rows of the given depth.
    pub encode: unsafe fn(&[f32], usize, Levels, &mut [Chunk]),
    /// Sets a tile to a strip of the given rows times a panel.
    pub multiply: unsafe fn(usize, &[u8], &[u8], &Finish, &mut Tile),
}

impl Kernel {
    pub fn new(isa: Isa) -> Self {
        match isa.integers() {
            #[cfg(target_arch = "x86_64")]
            Integers::Vnni => vnni::KERNEL,
            #[cfg(target_arch = "x86_64")]
            Integers::AvxVnni => avx_vnni::KERNEL,
            #[cfg(target_arch = "x86_64")]
            Integers::Avx2 => avx2::KERNEL,
            #[cfg(target_arch = "aarch64")]
            Integers::Neon => neon::KERNEL,
            Integers::Portable => portable::KERNEL,
        }
    }
}

/// What lies past the depth is left as it is, since its weights are zeros.
#[inline(always)]
fn encode<S: Sums>(floats: &[f32], depth: usize, levels: Levels, strip: &mut [Chunk]) {
    /// Adding this leaves a small number's nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let Levels { scale, zero } = levels;
    let offset = (zero as u8).wrapping_sub(S::CODE_OFFSET);
    let code = |x: f32| {
        let steps = x / scale;
        let raised = if steps > -zero { steps } else { -zero };
        let within = if raised < 255.0 - zero { raised } else { 255.0 - zero };
        ((within + ROUNDER).to_bits() as u8).wrapping_add(offset)
    };
    let fill = |chunk: &mut Chunk, floats: &[f32]| {
        if S::WORD_DEPTH == 4 {
            chunk.iter_mut().zip(floats).for_each(|(target, &x)| *target = code(x));
        } else {
            let halves = chunk.as_chunks_mut().0.iter_mut();
            halves.zip(floats).for_each(|(target, &x)| *target = u16::from(code(x)).to_ne_bytes());
        }
    };
    let rows = floats.len() / depth;
    let length = super::chunk_depth(S::WORD_DEPTH);
    for (row, floats) in floats.chunks_exact(depth).enumerate() {
        for (index, floats) in floats.chunks(length).enumerate() {
            fill(&mut strip[index * rows + row], floats);
        }
    }
}

/// Goes through the panel's columns `WIDTH` registers at a time.
///
/// # Safety
/// `S`'s instructions must be available.
#[inline(always)]
unsafe fn multiply<S: Sums, const ROWS: usize, const WIDTH: usize>(
    strip: &[u8],
    panel: &[u8],
    finish: &Finish,
    tile: &mut Tile,
) {
    let lanes = S::Floats::LANES;
    let step_bytes = PANEL * S::WORD_DEPTH;
    assert_eq!(strip.len() / (4 * ROWS) * step_bytes, panel.len());
    // SAFETY: both operands have the same steps, and the registers lie within a line.
    unsafe {
        for column in (0..PANEL).step_by(WIDTH * lanes) {
            let mut starts = [S::splat(0); WIDTH];
            for (part, start) in starts.iter_mut().enumerate() {
                *start = S::load(finish.starts.as_ptr().add(column + part * lanes));
            }
            let mut sums = [starts; ROWS];
            let mut right = panel.as_ptr().add(column * S::WORD_DEPTH);
            for chunks in strip.chunks_exact(ROWS * CHUNK_BYTES) {
                for word in (0..CHUNK_BYTES).step_by(4) {
                    for line in (0..WIDTH * lanes * S::WORD_DEPTH).step_by(64) {
                        S::Floats::prefetch(right.wrapping_add(PREFETCH_DISTANCE + line));
                    }
                    let mut weights = starts;
                    for (part, weight) in weights.iter_mut().enumerate() {
                        *weight = S::load_weights(right.add(part * lanes * S::WORD_DEPTH));
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let codes = S::splat(
                            chunks.as_ptr().add(row * CHUNK_BYTES + word).cast::<i32>().read_unaligned(),
                        );
                        for (sum, &weight) in sums.iter_mut().zip(&weights) {
                            *sum = sum.add_products(codes, weight);
                        }
                    }
                    right = right.wrapping_add(step_bytes);
                }
            }
            for (line, sums) in tile.0.iter_mut().zip(&sums) {
                for (part, sum) in sums.iter().enumerate() {
                    let column = column + part * lanes;
                    let bias = S::Floats::load_f32(finish.bias.as_ptr().add(column));
                    let scales = S::Floats::load_f32(finish.scales.as_ptr().add(column));
                    bias.add(sum.to_floats().multiply(scales)).store(line.as_mut_ptr().add(column));
                }
            }
        }
    }
}

/// Declares an instruction set's kernel, with the heights that its tiles can have and their width in registers.
macro_rules! kernel {
    ($(#[$features:meta])? $name:ident, $sums:ty, $($rows:literal)+ => $width:literal) => {
        mod $name {
            use super::*;

            $(#[$features])?
            unsafe fn encode(floats: &[f32], depth: usize, levels: Levels, strip: &mut [Chunk]) {
                super::encode::<$sums>(floats, depth, levels, strip);
            }

            $(#[$features])?
            unsafe fn multiply(rows: usize, strip: &[u8], panel: &[u8], finish: &Finish, tile: &mut Tile) {
                match rows {
                    // SAFETY: the caller's promise is the same.
                    $($rows => unsafe { super::multiply::<$sums, $rows, $width>(strip, panel, finish, tile) },)+
                    _ => unreachable!("a strip of {rows} rows"),
                }
            }

            pub const KERNEL: Kernel = Kernel {
                rows: [$($rows),+].len(),
                word_depth: <$sums>::WORD_DEPTH,
                code_offset: <$sums>::CODE_OFFSET,
                encode,
                multiply,
            };
        }
    };
}

#[cfg(target_arch = "x86_64")]
kernel!(#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")] vnni, std::arch::x86_64::__m512i, 1 2 3 4 5 6 7 8 9 10 11 12 => 2);
#[cfg(target_arch = "x86_64")]
kernel!(#[target_feature(enable = "avx2,fma,avxvnni")] avx_vnni, crate::integers::lanes::AvxVnni, 1 2 3 4 5 6 => 2);
#[cfg(target_arch = "x86_64")]
kernel!(#[target_feature(enable = "avx2,fma")] avx2, std::arch::x86_64::__m256i, 1 2 3 4 5 6 => 2);
#[cfg(target_arch = "aarch64")]
kernel!(#[target_feature(enable = "dotprod")] neon, std::arch::aarch64::uint32x4_t, 1 2 3 4 5 6 => 4);
kernel!(portable, [i32; 4], 1 2 => 2);

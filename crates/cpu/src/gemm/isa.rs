//! The instruction sets that have a tile kernel, chosen at run time.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use anekit_mil::{DType, bf16, f16};

use super::tile::{self, Nibble, Weight};
use super::vector::{Palette, VectorLoop};
use super::{Line, Panels, Strip, Tile, Upcoming};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// AVX2, with the products of bytes that came with AVX-512.
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// The instructions that multiply bytes.
#[derive(Clone, Copy)]
pub enum Integers {
    #[cfg(target_arch = "x86_64")]
    Vnni,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// Calls a function in the module of an instruction set.
macro_rules! dispatch {
    ($isa:expr, $($call:tt)+) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => avx512::$($call)+,
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni | Kind::Avx2 => avx2::$($call)+,
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => neon::$($call)+,
            Kind::Portable => portable::$($call)+,
        }
    };
}

impl Isa {
    /// Those of this processor, fastest first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let has_avx2 = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (Kind::AvxVnni, has_avx2 && is_x86_feature_detected!("avxvnni")),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, has_avx2),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, std::arch::is_aarch64_feature_detected!("neon")),
            (Kind::Portable, true),
        ];
        candidates.into_iter().filter(|(_, present)| *present).map(|(kind, _)| Self(kind)).collect()
    }

    /// Not every processor with these floats has the same instructions for bytes.
    pub(crate) fn integers(self) -> Integers {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512
                if is_x86_feature_detected!("avx512vnni")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl") =>
            {
                Integers::Vnni
            }
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni => Integers::AvxVnni,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 | Kind::Avx2 => Integers::Avx2,
            #[cfg(target_arch = "aarch64")]
            Kind::Neon if std::arch::is_aarch64_feature_detected!("dotprod") => Integers::Neon,
            _ => Integers::Portable,
        }
    }

    /// The most rows in a tile.
    pub(crate) fn rows(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => 12,
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni | Kind::Avx2 => 6,
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => 6,
            Kind::Portable => 4,
        }
    }

    /// The height that cuts `rows` into the fewest strips, and those most evenly.
    pub(crate) fn strip_height(self, rows: usize) -> usize {
        rows.div_ceil(rows.div_ceil(self.rows()))
    }

    /// Whether a panel that will meet this many rows is better converted to fp32 first, and so only once.
    pub(crate) fn widens_first(self, dtype: DType, rows: usize) -> bool {
        match dtype {
            DType::Fp32 => false,
            // Their conversion hides among the multiplications of a tall enough tile.
            DType::Fp16 | DType::Bf16 => self.rows() <= 6 && rows > 3 * self.rows(),
            _ => rows > NARROW_ROWS,
        }
    }

    /// Sets the first rows of `tile` to `strip` times the first steps of `panel`.
    #[inline]
    pub(crate) fn tile(self, strip: Strip, panel: Panels, upcoming: Upcoming, tile: &mut Tile) {
        let bytes = panel.steps(0, strip.depth()).bytes.as_ptr();
        let palette = panel.palette;
        // SAFETY: an `Isa` is only made for instructions that are present, and both operands hold the depth.
        unsafe {
            match panel.dtype {
                DType::Fp32 => dispatch!(self, multiply::<f32>(strip, bytes, palette, upcoming, tile)),
                DType::Fp16 => dispatch!(self, multiply::<f16>(strip, bytes, palette, upcoming, tile)),
                DType::Bf16 => dispatch!(self, multiply::<bf16>(strip, bytes, palette, upcoming, tile)),
                DType::Int8 => dispatch!(self, multiply_narrow::<i8>(strip, bytes, palette, upcoming, tile)),
                DType::UInt4 => {
                    dispatch!(self, multiply_narrow::<Nibble>(strip, bytes, palette, upcoming, tile))
                }
                other => unreachable!("{other} weights are converted before they are packed"),
            }
        }
    }

    /// A way to multiply one row by such weights in integers, if that is faster here.
    pub(crate) fn fixed_point(self, dtype: DType, depth: usize) -> Option<FixedPoint> {
        #[cfg(target_arch = "x86_64")]
        if matches!(self.0, Kind::AvxVnni | Kind::Avx2) && dtype == DType::Int8 && depth.is_multiple_of(2) {
            return Some(FixedPoint {
                // SAFETY: an `Isa` is only made for instructions that are present.
                encode: |strip, depth| unsafe { super::fixed::encode(strip, depth) },
                // SAFETY: as above.
                multiply: |strip, panel, line| unsafe { super::fixed::multiply(strip, panel, line) },
            });
        }
        let _ = (dtype, depth);
        None
    }

    /// Fills `target` with the first steps of `panel`.
    pub(crate) fn widen(self, panel: Panels, target: &mut [Line]) {
        let bytes = panel.steps(0, target.len()).bytes.as_ptr();
        let palette = panel.palette;
        // SAFETY: as in `tile`.
        unsafe {
            match panel.dtype {
                DType::Fp16 => dispatch!(self, widen::<f16>(bytes, palette, target)),
                DType::Bf16 => dispatch!(self, widen::<bf16>(bytes, palette, target)),
                DType::Int8 => dispatch!(self, widen::<i8>(bytes, palette, target)),
                DType::UInt4 => dispatch!(self, widen::<Nibble>(bytes, palette, target)),
                other => unreachable!("{other} weights are never widened"),
            }
        }
    }

    /// Calls `work`, whose loops get this instruction set if it is marked `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorized(self, work: impl FnOnce()) {
        // SAFETY: an `Isa` is only made for instructions that are present.
        unsafe { dispatch!(self, call(work)) }
    }

    /// Runs `work` on this instruction set's registers.
    #[inline(always)]
    pub(crate) fn run(self, work: impl VectorLoop) {
        // SAFETY: an `Isa` is only made for instructions that are present.
        unsafe { dispatch!(self, run(work)) }
    }
}

#[derive(Clone, Copy)]
pub struct FixedPoint {
    /// Changes a packed strip of the given depth.
    pub encode: fn(&mut [f32], usize),
    /// Sets a line to that strip times a panel.
    pub multiply: fn(&[f32], &[u8], &mut Line),
}

/// The most rows that meet int8 or 4-bit weights as they are stored.
const NARROW_ROWS: usize = 2;

/// Declares an instruction set's kernels, with the registers of columns that a tile takes at once: for up to
/// [`NARROW_ROWS`] rows, and for more.
macro_rules! kernels {
    ($(#[$features:meta])? $name:ident, $vector:ty, 1 2 => $wide:literal, $($rows:literal)+ => $width:literal) => {
        mod $name {
            use super::*;

            $(#[$features])?
            pub unsafe fn multiply_narrow<W: Weight>(strip: Strip, panel: *const u8, palette: &Palette, upcoming: Upcoming, tile: &mut Tile) {
                let left = strip.as_ptr();
                let depth = strip.depth();
                // SAFETY: the caller's promise is the same.
                unsafe {
                    match strip.rows() {
                        1 => tile::multiply::<$vector, W, 1, $wide>(left, panel, palette, depth, upcoming, tile),
                        2 => tile::multiply::<$vector, W, 2, $wide>(left, panel, palette, depth, upcoming, tile),
                        rows => unreachable!("a strip of {rows} rows"),
                    }
                }
            }

            $(#[$features])?
            pub unsafe fn multiply<W: Weight>(strip: Strip, panel: *const u8, palette: &Palette, upcoming: Upcoming, tile: &mut Tile) {
                let left = strip.as_ptr();
                let depth = strip.depth();
                // SAFETY: the caller's promise is the same.
                unsafe {
                    match strip.rows() {
                        $($rows => tile::multiply::<$vector, W, $rows, $width>(left, panel, palette, depth, upcoming, tile),)+
                        _ => multiply_narrow::<W>(strip, panel, palette, upcoming, tile),
                    }
                }
            }

            $(#[$features])?
            pub unsafe fn widen<W: Weight>(panel: *const u8, palette: &Palette, target: &mut [Line]) {
                // SAFETY: the caller's promise is the same.
                unsafe { tile::widen::<$vector, W>(panel, palette, target) }
            }

            $(#[$features])?
            pub unsafe fn call(work: impl FnOnce()) {
                work()
            }

            $(#[$features])?
            pub unsafe fn run(work: impl VectorLoop) {
                // SAFETY: the caller's promise is the same.
                unsafe { work.run::<$vector>() }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
kernels!(#[target_feature(enable = "avx512f")] avx512, __m512, 1 2 => 2, 3 4 5 6 7 8 9 10 11 12 => 2);
#[cfg(target_arch = "x86_64")]
kernels!(#[target_feature(enable = "avx2,fma,f16c")] avx2, __m256, 1 2 => 4, 3 4 5 6 => 2);
#[cfg(target_arch = "aarch64")]
kernels!(neon, float32x4_t, 1 2 => 8, 3 4 5 6 => 4);
kernels!(portable, [f32; 4], 1 2 => 4, 3 4 => 2);

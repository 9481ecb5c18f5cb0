//! The loops of one form on one instruction set, chosen at run time.

use anekit_mil::BlockForm;

use super::forms;
use super::lanes::{self, Codes};
use super::loops::{self, Unpacked};
use super::rounding::Rounded;
use crate::gemm::{Integers, Isa, Line, PANEL};

/// Where each column of a panel has some span.
pub type Columns = [*const u8; PANEL];
type Tile = unsafe fn(usize, &[Rounded], &[Unpacked], &mut [Line]);

/// Each function needs the instruction set that it was chosen for, and what its loop asks.
#[derive(Clone, Copy)]
pub struct Kernel {
    /// The most rows in a tile.
    pub rows: usize,
    pub round: unsafe fn(&mut Rounded, &[f32], usize),
    /// A row times each column.
    pub dots: unsafe fn(&[Rounded], &[*const u8], &mut Line),
    pub unpack: unsafe fn(&Columns, usize, &mut Unpacked),
    /// It takes the number of rows first.
    pub tile: Tile,
}

impl Kernel {
    pub fn new(isa: Isa, form: BlockForm) -> Self {
        match isa.integers() {
            #[cfg(target_arch = "x86_64")]
            Integers::Vnni => vnni::kernel(form),
            #[cfg(target_arch = "x86_64")]
            Integers::AvxVnni | Integers::Avx2 => avx2::kernel(form),
            #[cfg(target_arch = "aarch64")]
            Integers::Neon => neon::kernel(form),
            Integers::Portable => portable::kernel(form),
        }
    }
}

/// Declares an instruction set's kernels, with the heights that its tiles can have.
macro_rules! kernels {
    ($(#[$features:meta])? $name:ident, $lanes:ty, $($rows:literal)+) => {
        mod $name {
            use super::*;

            $(#[$features])?
            unsafe fn round(target: &mut Rounded, floats: &[f32], runs_per_scale: usize) {
                target.set(floats, runs_per_scale);
            }

            $(#[$features])?
            unsafe fn dots<const FORM: usize>(row: &[Rounded], columns: &[*const u8], line: &mut Line) {
                for (sum, &column) in line.iter_mut().zip(columns) {
                    // SAFETY: the caller's promise is the same.
                    *sum = unsafe { loops::dot::<$lanes>(const { BlockForm::ALL[FORM] }, row, column) };
                }
            }

            $(#[$features])?
            unsafe fn unpack<const FORM: usize>(columns: &Columns, ahead: usize, target: &mut Unpacked) {
                // SAFETY: the caller's promise is the same.
                unsafe { loops::unpack::<$lanes>(const { BlockForm::ALL[FORM] }, columns, ahead, target) }
            }

            $(#[$features])?
            unsafe fn tile<const RANGE: usize, const RUNS: usize>(rows: usize, strip: &[Rounded], panel: &[Unpacked], lines: &mut [Line]) {
                let range = [Codes::Nibbles, Codes::Small, Codes::Bytes][RANGE];
                match rows {
                    // SAFETY: the caller's promise is the same.
                    $($rows => unsafe { loops::tile::<$lanes, $rows>(range, RUNS, strip, panel, lines) },)+
                    _ => unreachable!("a strip of {rows} rows"),
                }
            }

            pub fn kernel(form: BlockForm) -> Kernel {
                by_form!(form, [$($rows),+].len(), Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q8_OFFSET Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS)
            }
        }
    };
}

/// Makes the form a constant. Forms with codes and scales alike share their tile.
macro_rules! by_form {
    ($form:expr, $rows:expr, $($name:ident)+) => {
        match $form {
            $(BlockForm::$name => Kernel {
                rows: $rows,
                round,
                dots: dots::<{ BlockForm::$name as usize }>,
                unpack: unpack::<{ BlockForm::$name as usize }>,
                tile: tile::<{ forms::range(BlockForm::$name) as usize }, { forms::runs_per_scale(BlockForm::$name) }>,
            },)+
        }
    };
}

#[cfg(target_arch = "x86_64")]
kernels!(#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")] vnni, std::arch::x86_64::__m512i, 1 2 3 4 5 6);
#[cfg(target_arch = "x86_64")]
kernels!(#[target_feature(enable = "avx2,fma,f16c")] avx2, std::arch::x86_64::__m256i, 1 2 3 4);
#[cfg(target_arch = "aarch64")]
kernels!(#[target_feature(enable = "dotprod")] neon, lanes::NeonPair, 1 2 3 4);
kernels!(portable, lanes::Portable, 1);

//! The register operations that products with blocks need, on each instruction set.

/// The range of a form's codes, which decides the cheapest way to multiply them.
#[derive(Clone, Copy, PartialEq)]
pub enum Codes {
    /// From 0 to 15.
    Nibbles,
    /// From 0 to 63.
    Small,
    /// Any signed byte, plus [`Lanes::BIAS`].
    Bytes,
}

/// A register of `RUNS` runs of 16 bytes, which are codes, or four integers or floats.
///
/// Of an array with an item for each run, only the first `RUNS` count. Every method needs its instruction set.
pub trait Lanes: Copy {
    const RUNS: usize;
    const FLOATS: usize = 4 * Self::RUNS;
    /// What makes a signed code fit [`dot`](Self::dot).
    const BIAS: u8 = 0;

    unsafe fn load(source: *const u8) -> Self;
    unsafe fn store(self, target: *mut u8);
    unsafe fn splat(word: u32) -> Self;
    /// Each run from its own address.
    unsafe fn gather(sources: [*const u8; 4]) -> Self;
    /// The words of each run, by that run's count.
    unsafe fn shift_right(self, counts: [u32; 4]) -> Self;
    unsafe fn shift_left(self, count: u32) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    /// 16 in each byte whose bit is set.
    unsafe fn sixteens(bits: [u16; 4]) -> Self;
    /// The byte of `table`'s run that each code picks.
    unsafe fn look_up(self, table: Self) -> Self;
    /// Transposes the words of four registers, within each run.
    unsafe fn transpose(four: [Self; 4]) -> [Self; 4];

    /// Adds four products to each word, of codes and of integers from -127 to 127. At most eight calls may add up.
    unsafe fn dot(self, codes: Self, integers: Self, range: Codes) -> Self;
    /// The floats for what `dot` has added up.
    unsafe fn total(self, range: Codes) -> Self;
    unsafe fn multiply(self, other: Self) -> Self;
    /// `self + left * right`.
    unsafe fn add_product(self, left: Self, right: Self) -> Self;
    /// The sum of the floats.
    unsafe fn sum(self) -> f32;
    /// One fp16 number throughout.
    unsafe fn of_half(half: u16) -> Self;
    /// Part `part` of 16 floats, made of eight fp16 numbers that each stand twice. They lie `stride` bytes apart.
    unsafe fn of_halves(first: *const u8, stride: usize, part: usize) -> Self;
    /// Part `part` of 16 floats, made of as many signed bytes.
    unsafe fn of_bytes(bytes: [u64; 2], part: usize) -> Self;
    /// The same, of eight signed bytes that each stand twice.
    unsafe fn of_pairs(bytes: u64, part: usize) -> Self;
    /// Fills the runs with one float each, from the `quarter`-th quarter of this register.
    unsafe fn spread(self, quarter: usize) -> Self;
    /// Never faults, whatever the address.
    unsafe fn prefetch(_address: *const u8) {}
    /// Into the second-level cache only.
    unsafe fn prefetch_far(_address: *const u8) {}
}

/// Implements [`Lanes`] with one expression for each method.
macro_rules! lanes {
    ($ty:ty, $(const $constant:ident: $constant_ty:ty = $value:expr;)+
     $(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)+) => {
        impl Lanes for $ty {
            $(const $constant: $constant_ty = $value;)+
            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name($($parameters)*) $(-> $result)? {
                    // SAFETY: the trait's callers provide the instruction set and valid pointers.
                    unsafe { $body }
                }
            )+
        }
    };
}

/// The same bits as another type.
#[inline(always)]
fn cast<A: bytemuck::Pod, B: bytemuck::Pod>(bits: A) -> B {
    bytemuck::must_cast(bits)
}

/// The first or the last four of eight numbers that lie `stride` bytes apart.
#[inline(always)]
unsafe fn four_halves(first: *const u8, stride: usize, part: usize) -> u64 {
    // SAFETY: the caller has all eight.
    let half =
        |index: usize| unsafe { first.add((4 * part + index) * stride).cast::<u16>().read_unaligned() };
    u64::from(half(0)) | u64::from(half(1)) << 16 | u64::from(half(2)) << 32 | u64::from(half(3)) << 48
}

/// The two rounds of interleaving that transpose four words by four.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! transposed {
    ($four:expr, $low_32:ident, $high_32:ident, $low_64:ident, $high_64:ident) => {{
        let [a, b, c, d] = $four;
        let [ab_low, cd_low] = [cast($low_32(a, b)), cast($low_32(c, d))];
        let [ab_high, cd_high] = [cast($high_32(a, b)), cast($high_32(c, d))];
        [
            cast($low_64(ab_low, cd_low)),
            cast($high_64(ab_low, cd_low)),
            cast($low_64(ab_high, cd_high)),
            cast($high_64(ab_high, cd_high)),
        ]
    }};
}

// After the macros, so that these see them.
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub use neon::{NeonPair, sdot};
pub use portable::Portable;

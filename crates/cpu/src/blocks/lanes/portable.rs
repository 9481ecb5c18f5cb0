//! Plain loops, for any other processor.

use std::array::from_fn;

use anekit_mil::f16;

use super::{Codes, Lanes, cast, four_halves};

pub type Portable = [u32; 8];

#[inline(always)]
fn bytes_of(words: Portable) -> [u8; 32] {
    cast(words)
}

#[inline(always)]
fn floats_of(words: Portable) -> [f32; 8] {
    cast(words)
}

lanes! {
    Portable,
    const RUNS: usize = 2;
    fn load(source: *const u8) -> Self = source.cast::<Self>().read_unaligned();
    fn store(self, target: *mut u8) = target.cast::<Self>().write_unaligned(self);
    fn splat(word: u32) -> Self = [word; 8];
    fn gather(sources: [*const u8; 4]) -> Self = cast([0, 1].map(|run| sources[run].cast::<[u8; 16]>().read()));
    fn shift_right(self, counts: [u32; 4]) -> Self = from_fn(|word| self[word] >> counts[word / 4]);
    fn shift_left(self, count: u32) -> Self = self.map(|word| word << count);
    fn and(self, other: Self) -> Self = from_fn(|word| self[word] & other[word]);
    fn xor(self, other: Self) -> Self = from_fn(|word| self[word] ^ other[word]);
    fn sixteens(bits: [u16; 4]) -> Self = cast::<[u8; 32], _>(from_fn(|byte| (bits[byte / 16] >> (byte % 16) & 1) as u8 * 16));
    fn look_up(self, table: Self) -> Self = cast(bytes_of(self).map(|code| bytes_of(table)[usize::from(code & 15)]));
    fn transpose(four: [Self; 4]) -> [Self; 4] = from_fn(|index| from_fn(|word| four[word % 4][word / 4 * 4 + index]));
    fn dot(self, codes: Self, integers: Self, _range: Codes) -> Self = from_fn(|word| {
        let pairs = codes[word].to_le_bytes().into_iter().zip(integers[word].to_le_bytes());
        self[word].wrapping_add_signed(pairs.map(|(left, right)| i32::from(left as i8) * i32::from(right as i8)).sum())
    });
    fn total(self, _range: Codes) -> Self = self.map(|word| (word as i32 as f32).to_bits());
    fn multiply(self, other: Self) -> Self = from_fn(|word| (floats_of(self)[word] * floats_of(other)[word]).to_bits());
    fn add_product(self, left: Self, right: Self) -> Self =
        from_fn(|word| (floats_of(self)[word] + floats_of(left)[word] * floats_of(right)[word]).to_bits());
    fn sum(self) -> f32 = floats_of(self).iter().sum();
    fn of_half(half: u16) -> Self = [f16::from_bits(half).to_f32().to_bits(); 8];
    fn of_halves(first: *const u8, stride: usize, part: usize) -> Self =
        from_fn(|word| Self::of_half((four_halves(first, stride, part) >> (word / 2 * 16)) as u16)[0]);
    fn of_bytes(bytes: [u64; 2], part: usize) -> Self = bytes[part].to_le_bytes().map(|byte| f32::from(byte as i8).to_bits());
    fn of_pairs(bytes: u64, part: usize) -> Self = from_fn(|word| f32::from(bytes.to_le_bytes()[4 * part + word / 2] as i8).to_bits());
    fn spread(self, quarter: usize) -> Self = from_fn(|word| self[2 * quarter + word / 4]);
}

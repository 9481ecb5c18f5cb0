//! Weights that are quantised in blocks along their rows, laid out as in a GGUF file.
//!
//! The layouts and the table of the `IQ4` forms are those of ggml. This is their plain reading, one weight at a time.

use half::f16;

/// The weights in a block of the small forms, and in one of the others.
const SMALL: usize = 32;
const LARGE: usize = 256;

/// What the codes of the `IQ4` forms stand for.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

macro_rules! forms {
    ($($(#[$doc:meta])* $variant:ident $weights:ident $bytes:literal $halves:expr;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[allow(non_camel_case_types)]
        pub enum BlockForm {
            $($(#[$doc])* $variant,)+
        }

        impl BlockForm {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($variant),)+ }
            }

            /// The weights in a block.
            pub const fn weights(self) -> usize {
                match self { $(Self::$variant => $weights,)+ }
            }

            /// The bytes of a block.
            pub const fn bytes(self) -> usize {
                match self { $(Self::$variant => $bytes,)+ }
            }

            /// Where a block has its fp16 numbers: a scale, and perhaps an offset. All its other bits are integers.
            pub const fn halves(self) -> &'static [usize] {
                match self { $(Self::$variant => &$halves,)+ }
            }
        }
    };
}

forms! {
    Q4_0 SMALL 18 [0];
    Q4_1 SMALL 20 [0, 2];
    Q5_0 SMALL 22 [0];
    Q5_1 SMALL 24 [0, 2];
    Q8_0 SMALL 34 [0];
    /// As `Q4_1`, with a byte for each code. ggml has no such form, and MLX's wider codes need it.
    Q8_OFFSET SMALL 36 [0, 2];
    Q2_K LARGE 84 [80, 82];
    Q3_K LARGE 110 [108];
    Q4_K LARGE 144 [0, 2];
    Q5_K LARGE 176 [0, 2];
    Q6_K LARGE 210 [208];
    IQ4_NL SMALL 18 [0];
    IQ4_XS LARGE 136 [0];
}

impl BlockForm {
    /// Whether all the weights of these blocks are finite.
    pub fn is_finite(self, blocks: &[u8]) -> bool {
        let is_finite = |block: &[u8]| self.halves().iter().all(|&at| half_at(block, at).is_finite());
        blocks.chunks_exact(self.bytes()).all(is_finite)
    }

    /// Fills `target` with the weights of `blocks` from `start` on.
    pub fn read(self, blocks: &[u8], start: usize, mut target: &mut [f32]) {
        let mut skipped = start % self.weights();
        let mut weights = [0.0; LARGE];
        for block in blocks[start / self.weights() * self.bytes()..].chunks_exact(self.bytes()) {
            let count = target.len().min(self.weights() - skipped);
            if count == 0 {
                break;
            }
            self.expand(block, &mut weights);
            let (filled, rest) = target.split_at_mut(count);
            filled.copy_from_slice(&weights[skipped..skipped + count]);
            (target, skipped) = (rest, 0);
        }
    }

    /// A block is made of runs of 16 weights, each with one scale and one offset.
    fn expand(self, block: &[u8], weights: &mut [f32; LARGE]) {
        let scale = half_at(block, self.halves()[0]).to_f32();
        let second = self.halves().get(1).map_or(0.0, |&at| half_at(block, at).to_f32());
        for (run, weights) in weights[..self.weights()].as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let (scale, offset) = self.scale_and_offset(block, run, scale, second);
            let codes = self.codes(block, run);
            for index in 0..16 {
                weights[index] = scale * f32::from(codes[index]) + offset;
            }
        }
    }

    fn scale_and_offset(self, block: &[u8], run: usize, scale: f32, second: f32) -> (f32, f32) {
        let group = run / 2;
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::IQ4_NL => (scale, 0.0),
            Self::Q4_1 | Self::Q5_1 | Self::Q8_OFFSET => (scale, second),
            Self::Q2_K => (scale * f32::from(block[run] & 15), -second * f32::from(block[run] >> 4)),
            Self::Q3_K => {
                let low = block[96 + run % 8] >> (run / 8 * 4) & 15;
                let high = block[104 + run % 4] >> (run / 4 * 2) & 3;
                (scale * (f32::from(low | high << 4) - 32.0), 0.0)
            }
            Self::Q4_K | Self::Q5_K => {
                // Six bits each. The last four groups keep their top two above those of the first four.
                let [factor, minimum] = [0, 1].map(|which| {
                    let first = block[4 + 4 * which + group % 4];
                    if group < 4 {
                        first & 63
                    } else {
                        block[8 + group] >> (4 * which) & 15 | first >> 6 << 4
                    }
                });
                (scale * f32::from(factor), -second * f32::from(minimum))
            }
            Self::Q6_K => (scale * f32::from(block[192 + run] as i8), 0.0),
            Self::IQ4_XS => {
                let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
                let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
                (scale * (f32::from(low | high << 4) - 32.0), 0.0)
            }
        }
    }

    /// The integers that a run's scale multiplies.
    fn codes(self, block: &[u8], run: usize) -> [i16; 16] {
        let (group, side) = (run / 2, run % 2);
        let field = |at: usize, shift: usize, bits: usize| {
            let mut codes = [0; 16];
            let bytes = &block[at..at + 16];
            for index in 0..16 {
                codes[index] = i16::from(bytes[index]) >> shift & ((1 << bits) - 1);
            }
            codes
        };
        let fifth_bits = |at: usize| {
            let bits = u16::from_le_bytes([block[at + 2 * side], block[at + 2 * side + 1]]);
            std::array::from_fn(|index| (bits >> index & 1) as i16)
        };
        let level = |code: i16| i16::from(IQ4_LEVELS[code as usize]);
        let two_bits = |at: usize| field(at + group / 4 * 32 + 16 * side, group % 4 * 2, 2);
        let four_bits = |at: usize| field(at + group / 2 * 32 + 16 * side, group % 2 * 4, 4);
        // The low bits, then the high bits with their place value, and the code that stands for zero.
        let (mut codes, high, place, zero) = match self {
            Self::Q4_0 => (field(2, 4 * side, 4), [0; 16], 0, 8),
            Self::Q4_1 => return field(4, 4 * side, 4),
            Self::Q5_0 => (field(6, 4 * side, 4), fifth_bits(2), 16, 16),
            Self::Q5_1 => (field(8, 4 * side, 4), fifth_bits(4), 16, 0),
            Self::Q8_0 => return field(2 + 16 * side, 0, 8).map(|code| i16::from(code as i8)),
            Self::Q8_OFFSET => return field(4 + 16 * side, 0, 8),
            Self::Q2_K => return two_bits(16),
            Self::Q3_K => (two_bits(32), field(16 * side, group, 1), 4, 4),
            Self::Q4_K => return four_bits(16),
            Self::Q5_K => (four_bits(48), field(16 + 16 * side, group, 1), 16, 0),
            Self::Q6_K => {
                let low = field(group / 4 * 64 + group % 2 * 32 + 16 * side, group % 4 / 2 * 4, 4);
                (low, two_bits(128), 16, 32)
            }
            Self::IQ4_NL => return field(2, 4 * side, 4).map(level),
            Self::IQ4_XS => return field(8 + 16 * group, 4 * side, 4).map(level),
        };
        for index in 0..16 {
            codes[index] += high[index] * place - zero;
        }
        codes
    }
}

fn half_at(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}

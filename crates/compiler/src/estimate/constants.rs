//! The model's unknowns, with what is assumed of each before any measurement, and their fitted values.
//!
//! A chip's quantity is a product of factors: one for all chips, a trend over generations, one for Pro and
//! larger, one for the generation and one for the chip. So a chip with few timings borrows from the others.

use std::sync::LazyLock;

use crate::Chip;

const FITTED: &str = include_str!("../../data/fitted.csv");
/// The generations that the published timings cover.
pub const GENERATIONS: usize = Chip::LATEST_GENERATION as usize;
const CHIP_FACTORS: usize = 3 + 2 * GENERATIONS;

macro_rules! unknowns {
    ($name:ident { $($(#[$doc:meta])* $variant:ident = $guess:literal,)+ }) => {
        #[derive(Clone, Copy, Debug)]
        pub enum $name {
            $($(#[$doc])* $variant,)+
        }

        impl $name {
            const GUESSES: &[(Self, f64)] = &[$((Self::$variant, $guess)),+];
        }
    };
}

unknowns!(PerChip {
    DispatchMs = 0.1,
    Tflops = 12.0,
    StreamGbPerS = 60.0,
    CopyGbPerS = 10.0,
    EnergyScale = 1.0,
});

unknowns!(Shared {
    /// The dispatch cost of the `e5rt` route, relative to the in-memory one.
    E5rtDispatch = 1.0,
    Int8Gain = 1.5,
    /// The M5 rounds 3x3 convolutions differently, as a Winograd transform would.
    Conv3x3Gain = 1.2,
    /// Loading a weight into the multipliers costs as much as applying it to this many positions.
    WeightLoadPositions = 8.0,
    /// Reading an element for an elementwise op costs as much as this many multiply-adds.
    ElementMacs = 150.0,
    /// Each result of a reduction costs as much as reading this many elements.
    ReductionElements = 32.0,
    /// The fixed time of a task of a product with constant weights, and that of any other task.
    ProductTaskMicroseconds = 0.2,
    OtherTaskMicroseconds = 0.2,
    TileMb = 2.0,
    Notch = 2.0,
    /// Expanding a compressed weight takes as long as this many multiply-adds, however few its bits.
    ExpansionMacs = 64.0,
    Overlap = 3.0,
    AwakeWatts = 1.0,
    PicojoulesPerFlop = 0.4,
    PicojoulesPerByte = 20.0,
});

/// What is assumed of an unknown's logarithm.
#[cfg_attr(not(test), expect(dead_code, reason = "only the fit reads the assumptions"))]
pub struct Prior {
    pub name: String,
    pub mean: f64,
    pub deviation: f64,
}

pub fn priors() -> Vec<Prior> {
    let mut priors = Vec::new();
    let mut assume = |name, guess: f64, deviation| priors.push(Prior { name, mean: guess.ln(), deviation });
    for &(quantity, guess) in PerChip::GUESSES {
        assume(format!("{quantity:?}"), guess, 1.0);
        assume(format!("{quantity:?} per generation"), 1.0, 0.3);
        // All chips of a generation have the same engine; their memory differs.
        let by_tier = if matches!(quantity, PerChip::Tflops) { 0.1 } else { 0.25 };
        assume(format!("{quantity:?} Pro"), 1.0, by_tier);
        for number in 1..=GENERATIONS {
            assume(format!("{quantity:?} M{number}"), 1.0, 0.25);
        }
        for number in 1..=GENERATIONS {
            assume(format!("{quantity:?} M{number} Pro"), 1.0, by_tier);
        }
    }
    for &(constant, guess) in Shared::GUESSES.iter() {
        assume(format!("{constant:?}"), guess, 1.0);
    }
    priors
}

/// The unknowns' values, in the order of [`priors`].
#[derive(Clone)]
pub struct Constants(pub Vec<f64>);

impl Constants {
    pub fn fitted() -> &'static Self {
        static CONSTANTS: LazyLock<Constants> =
            LazyLock::new(|| Constants(priors().iter().map(|prior| fitted_value(&prior.name)).collect()));
        &CONSTANTS
    }

    pub fn per_chip(&self, quantity: PerChip, generation: u8, is_base: bool) -> f64 {
        let (common, by_generation) = self.0[quantity as usize * CHIP_FACTORS..].split_at(3);
        let index = usize::from(generation) - 1;
        let tier = if is_base { 1.0 } else { common[2] * by_generation[GENERATIONS + index] };
        common[0] * common[1].powi(i32::from(generation) - 3) * by_generation[index] * tier
    }

    pub fn shared(&self, constant: Shared) -> f64 {
        self.0[PerChip::GUESSES.len() * CHIP_FACTORS + constant as usize]
    }
}

pub const INTERVAL_NAMES: [&str; 2] = ["IntervalLow", "IntervalHigh"];

pub fn fitted_interval() -> [f64; 2] {
    INTERVAL_NAMES.map(fitted_value)
}

fn fitted_value(name: &str) -> f64 {
    let value = FITTED.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(','));
    value.and_then(|value| value.parse().ok()).expect("the fit writes every unknown")
}

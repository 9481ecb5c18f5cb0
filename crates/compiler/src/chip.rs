//! The chips that we can compile for.

use std::fmt;
use std::str::FromStr;

use anekit_mil::{Error, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Chip {
    series: Series,
    /// 4 for the M4, 18 for the A18.
    number: u8,
    tier: Tier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Series {
    M,
    A,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    Base,
    Pro,
    Max,
    Ultra,
}

const TIERS: [(Tier, &str); 4] =
    [(Tier::Base, ""), (Tier::Pro, "pro"), (Tier::Max, "max"), (Tier::Ultra, "ultra")];
/// Apple's compiler calls the M1 `h13`, and counts up from there.
const H_CODE_OFFSET: u8 = 12;
/// The first chip of its series in a Mac. Its engine reports `h17`, as the M5's does.
const A18: u8 = 18;
const A_SERIES_OFFSET: u8 = A18 - 5;
/// A name further ahead of the chips that we know is more likely a slip of the finger than a chip.
const GENERATIONS_AHEAD: u8 = 2;

impl Chip {
    pub const LATEST_GENERATION: u8 = 6;
    /// What to compile for away from a Mac.
    pub const DEFAULT: Self = Self::base(4);
    pub const LATEST: Self = Self::base(Self::LATEST_GENERATION);

    pub const fn base(number: u8) -> Self {
        Self { series: Series::M, number, tier: Tier::Base }
    }

    pub fn tier(self) -> Tier {
        self.tier
    }

    /// The M-series chip whose rules hold for this one. A chip that is later than any we know gets the newest.
    pub fn generation(self) -> u8 {
        self.own_generation().min(Self::LATEST_GENERATION)
    }

    fn own_generation(self) -> u8 {
        match self.series {
            Series::M => self.number,
            Series::A => self.number - A_SERIES_OFFSET,
        }
    }

    /// Whether anyone has reported on this chip's engine.
    pub fn is_known(self) -> bool {
        match self.series {
            Series::M => self.number <= Self::LATEST_GENERATION,
            Series::A => self.number == A18,
        }
    }

    /// Whether it was made for a phone, and so has a phone's memory whatever its tier.
    pub fn is_a_series(self) -> bool {
        self.series == Series::A
    }

    /// The chip that a Mac or a stored plan names, however late it is.
    pub fn named(name: &str) -> Option<Self> {
        let plain = name.to_lowercase().replace([' ', '-', '_'], "");
        let (letter, rest) = plain.trim_start_matches("apple").split_at_checked(1)?;
        let (digits, suffix) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
        let number: u8 = digits.parse().ok()?;
        let tier = || TIERS.iter().find(|(_, name)| *name == suffix).map(|&(tier, _)| tier);
        match letter {
            "m" if number > 0 => Some(Self { series: Series::M, number, tier: tier()? }),
            "a" if number >= A18 => Some(Self { series: Series::A, number, tier: tier()? }),
            "h" if number > H_CODE_OFFSET => Self::of_target(number - H_CODE_OFFSET, suffix),
            _ => None,
        }
    }

    /// The chip for a target of Apple's compiler, such as `h16g`.
    fn of_target(number: u8, suffix: &str) -> Option<Self> {
        let tier = match suffix {
            "" => Tier::Base,
            // The base M6 reports `h18g`.
            "g" if number >= 6 => Tier::Base,
            "g" | "s" => Tier::Pro,
            "c" => Tier::Max,
            "d" => Tier::Ultra,
            _ => return None,
        };
        Some(Self { series: Series::M, number, tier })
    }
}

fn unknown(name: &str) -> Error {
    invalid!(
        "unknown chip {name:?}; use m1 to m{0} or a18, alone or with -pro, -max or -ultra; m{0} serves any later chip",
        Chip::LATEST_GENERATION
    )
}

impl FromStr for Chip {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let is_plausible = |chip: &Self| chip.own_generation() <= Self::LATEST_GENERATION + GENERATIONS_AHEAD;
        Self::named(name).filter(is_plausible).ok_or_else(|| unknown(name))
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = if self.is_a_series() { 'a' } else { 'm' };
        match TIERS[self.tier as usize].1 {
            "" => write!(f, "{letter}{}", self.number),
            suffix => write!(f, "{letter}{}-{suffix}", self.number),
        }
    }
}

impl TryFrom<String> for Chip {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        Self::named(&name).ok_or_else(|| unknown(&name))
    }
}

impl From<Chip> for String {
    fn from(chip: Chip) -> Self {
        chip.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_marketing_names_and_compiler_targets() {
        for (name, chip, generation) in [
            ("m1", "m1", 1),
            ("M4 Pro", "m4-pro", 4),
            ("Apple M2 Ultra", "m2-ultra", 2),
            ("h16g", "m4-pro", 4),
            ("H13", "m1", 1),
            ("h18g", "m6", 6),
            ("Apple A18 Pro", "a18-pro", 5),
        ] {
            let parsed: Chip = name.parse().unwrap();
            assert_eq!((parsed.to_string().as_str(), parsed.generation()), (chip, generation));
            assert!(parsed.is_known());
        }
        for name in ["m9", "m44", "m0", "m4-mini", "", "h12", "a17", "é4"] {
            assert!(name.parse::<Chip>().is_err(), "{name}");
        }
    }

    #[test]
    fn a_later_chip_gets_the_newest_rules_and_keeps_its_name() {
        for name in ["m7", "m12-max", "a19-pro", "a25"] {
            let chip = Chip::try_from(name.to_string()).unwrap();
            assert_eq!((chip.to_string().as_str(), chip.generation()), (name, Chip::LATEST_GENERATION));
            assert!(!chip.is_known());
        }
        assert_eq!("m7".parse::<Chip>().ok(), Chip::named("Apple M7"));
    }
}

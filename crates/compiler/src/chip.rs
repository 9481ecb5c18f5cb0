//! The chips that we can compile for.

use std::fmt;
use std::str::FromStr;

use anekit_mil::{Error, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Chip {
    /// 1 for M1, and so on.
    generation: u8,
    tier: Tier,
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
const FIRST_H_CODE: u8 = 13;

impl Chip {
    pub const LATEST_GENERATION: u8 = 5;
    /// What to compile for away from a Mac.
    pub const DEFAULT: Self = Self { generation: 4, tier: Tier::Base };
    /// A program that this chip takes obeys the rules of all the others.
    pub const STRICTEST: Self = Self { generation: 1, tier: Tier::Base };

    pub fn tier(self) -> Tier {
        self.tier
    }

    pub fn generation(self) -> u8 {
        self.generation
    }
}

impl FromStr for Chip {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let plain = name.to_lowercase().replace([' ', '-', '_'], "");
        let plain = plain.trim_start_matches("apple");
        let mut chips = (1..=Self::LATEST_GENERATION)
            .flat_map(|generation| TIERS.map(|(tier, _)| Self { generation, tier }));
        let is_named = |chip: &Self| {
            let suffixes: &[&str] = match chip.tier {
                Tier::Base => &[""],
                Tier::Pro => &["g", "s"],
                Tier::Max => &["c"],
                Tier::Ultra => &["d"],
            };
            let code = FIRST_H_CODE + chip.generation - 1;
            chip.to_string().replace('-', "") == plain
                || suffixes.iter().any(|suffix| format!("h{code}{suffix}") == plain)
        };
        chips.find(is_named).ok_or_else(|| {
            invalid!(
                "unknown chip {name:?}; use m1 to m{}, alone or with -pro, -max or -ultra",
                Self::LATEST_GENERATION
            )
        })
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = TIERS[self.tier as usize].1;
        write!(f, "m{}{}{suffix}", self.generation, if suffix.is_empty() { "" } else { "-" })
    }
}

impl TryFrom<String> for Chip {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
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
        for (name, chip) in [
            ("m1", "m1"),
            ("M4 Pro", "m4-pro"),
            ("Apple M2 Ultra", "m2-ultra"),
            ("h16g", "m4-pro"),
            ("H13", "m1"),
        ] {
            assert_eq!(name.parse::<Chip>().unwrap().to_string(), chip);
        }
        assert!(["m9", "m4-mini", "", "h12"].iter().all(|name| name.parse::<Chip>().is_err()));
    }
}

//! Whether a plan's weights fit into what a Neural Engine can map.

use anekit_compiler::{Chip, Plan, Tier};
use anekit_mil::{Message, message};

use crate::names::{CONTEXT, DEVICE_CPU, WEIGHTS};

pub const EVIDENCE: &str = "oMLX on M3 Ultra, where loading more fails with 0x20004";
const ONE_ENGINE: u64 = 4 << 30;

/// An Ultra has been seen to fill each of its two engines. Nobody has reported that of the M6's two.
fn mappable_bytes(chip: Chip) -> u64 {
    if chip.tier() == Tier::Ultra { 2 * ONE_ENGINE } else { ONE_ENGINE }
}

/// A plan has more weights than a chip can map.
pub struct Excess {
    pub cause: String,
    pub ways_out: Message,
}

impl Excess {
    pub fn of(plan: &Plan, chip: Chip) -> Option<Self> {
        let resident = plan.resident_weight_bytes();
        let limit = mappable_bytes(chip);
        if resident <= limit {
            return None;
        }
        let cause = format!(
            "the plan keeps {:.1} GiB of weights in memory, and the Neural Engine of an {chip} maps about {} GiB",
            resident as f64 / f64::from(1 << 30),
            limit >> 30
        );
        let fewer_bits = message!("use {} or {}", WEIGHTS.to("int8"), WEIGHTS.to("int4"));
        // A shorter context means fewer entries, which saves weights only if each has a copy.
        let ways_out = if plan.entries.len() > 1 && !plan.shares_programs() {
            message!("{fewer_bits}, a smaller {CONTEXT}, or {DEVICE_CPU}")
        } else {
            message!("{fewer_bits}, or {DEVICE_CPU}")
        };
        Some(Self { cause, ways_out })
    }
}

#[cfg(test)]
mod tests {
    use anekit_mil::Bytes;
    use anekit_mil::device::Source;

    use super::*;

    #[test]
    fn an_engine_maps_four_gibibytes_and_an_ultra_twice_as_much() {
        let program = Source { text: String::new(), weights: Bytes::new(vec![0u8; 64 << 20]) };
        let plan =
            |programs| Plan::new(Chip::DEFAULT, vec![program.clone(); programs], Vec::new(), Vec::new());
        let excess = |programs, chip: &str| Excess::of(&plan(programs), chip.parse().unwrap());
        assert!(excess(64, "m4").is_none() && excess(128, "m3-ultra").is_none());
        assert!(excess(65, "m6").is_some() && excess(129, "m3-ultra").is_some());
        let Excess { cause, ways_out } = excess(96, "m4-max").unwrap();
        assert!(cause.contains("6.0 GiB") && cause.contains("m4-max maps about 4 GiB"), "{cause}");
        assert_eq!(ways_out.settings().count(), 3);
    }
}

//! Whether a plan fits into what a Neural Engine can map, and into a Mac's memory.

use anekit_compiler::plan::{Entry, Step};
use anekit_compiler::{Chip, Plan, Tier};
use anekit_mil::{Message, message};

use crate::names::{CONTEXT, DEVICE_CPU, WEIGHTS};

pub const EVIDENCE: &str = "oMLX on M3 Ultra, where loading more fails with 0x20004";
const ONE_ENGINE: u64 = 4 << 30;

/// An Ultra has been seen to fill each of its two engines. Nobody has reported that of the M6's two.
fn mappable_bytes(chip: Chip) -> u64 {
    if chip.tier() == Tier::Ultra { 2 * ONE_ENGINE } else { ONE_ENGINE }
}

/// A plan needs more memory than there is.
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

    /// What the engine reads cannot be paged out.
    pub fn over_memory(plan: &Plan, memory: u64) -> Option<Self> {
        let weights = plan.resident_weight_bytes();
        let caches = plan.entries.iter().map(cache_bytes).max().unwrap_or(0);
        if weights + caches <= memory {
            return None;
        }
        let [weights, caches, memory] =
            [weights, caches, memory].map(|bytes| bytes as f64 / f64::from(1 << 30));
        Some(Self {
            cause: format!(
                "the plan needs {weights:.1} GiB for its weights and {caches:.1} GiB for its caches, and this Mac has \
                 {memory:.1} GiB"
            ),
            ways_out: message!("use a smaller {CONTEXT}, {} or {}", WEIGHTS.to("int8"), WEIGHTS.to("int4")),
        })
    }
}

fn cache_bytes(entry: &Entry) -> u64 {
    let ports = entry.steps.iter().flat_map(|step| match step {
        Step::Engine { inputs, .. } => &inputs[..],
        Step::Host { .. } => &[],
    });
    let caches = ports.filter(|binding| binding.view.is_state());
    caches.map(|cache| cache.port.ty.dtype.bytes(cache.port.ty.count()) as u64).sum()
}

#[cfg(test)]
mod tests {
    use anekit_mil::Bytes;
    use anekit_mil::device::Source;

    use super::*;
    use crate::executable::tests::language_module;
    use crate::{Job, Settings};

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

    #[test]
    fn the_caches_count_against_a_macs_memory() -> anekit_mil::Result<()> {
        let module = language_module(256)?;
        let job = Job::of_module(&module, None)?;
        let plan = job.plan(Chip::DEFAULT, &Settings::default())?;
        // Two layers have keys and values of 16 channels.
        let needed = plan.resident_weight_bytes() + 2 * 2 * 16 * 256 * 2;
        assert!(Excess::over_memory(&plan, needed).is_none());
        assert!(Excess::over_memory(&plan, needed - 1).unwrap().cause.contains("for its caches"));
        Ok(())
    }
}

//! Looks at each of the engine's ops as the simulator runs it: how near it is to a limit, and whether it is at fault.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anekit_compiler::{Plan, rules};
use anekit_mil::Result;
use anekit_mil::module::Purpose;
use anekit_mil::ops::Call;
use anekit_runtime::compare::{Comparison, Seen, largest};
use anekit_sim::SATURATION;

use super::cause::{Fault, is_product, saturating_peak};

/// By the names of the model's values.
#[derive(Default)]
pub struct Findings {
    /// The greatest share used of a limit that is lower than fp16's, by the ops that make a value.
    pub loads: HashMap<String, f64>,
    pub faults: HashMap<String, Fault>,
}

/// Makes one pass, and looks for the faults of the ops that make `suspects`.
pub fn simulate(
    comparison: &Comparison,
    plan: &Plan,
    purpose: Purpose,
    suspects: &[String],
) -> Result<(Seen, Findings)> {
    let findings = Arc::new(Mutex::new(Findings::default()));
    let (shared, suspects) = (findings.clone(), suspects.to_vec());
    let inspector = Box::new(move |call: &Call, served: &str, saturates| {
        let findings = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        findings.add_load(call, served, saturates);
        if suspects.iter().any(|suspect| suspect == served) {
            findings.add_fault(call, served, saturates);
        }
    });
    let seen = comparison.simulate_layers(plan, purpose, Some(inspector))?;
    let findings = std::mem::take(&mut *findings.lock().unwrap_or_else(PoisonError::into_inner));
    Ok((seen, findings))
}

impl Findings {
    fn add_load(&mut self, call: &Call, served: &str, saturates: bool) {
        let Some(result) = call.op.results.first().and_then(|&result| call.value(result).ok()) else {
            return;
        };
        let limits = [
            is_product(call.op.kind).then(|| f64::from(largest(result)) / rules::SUM_CEILING),
            saturates.then(|| f64::from(saturating_peak(call, result) / SATURATION)),
        ];
        for load in limits.into_iter().flatten() {
            let known = self.loads.entry(served.into()).or_default();
            *known = known.max(load);
        }
    }

    fn add_fault(&mut self, call: &Call, served: &str, saturates: bool) {
        let worst = self.faults.get(served).map_or(0.0, |fault| fault.error);
        if worst.is_finite() {
            let fault = Fault::of(call, saturates).filter(|fault| fault.error > worst);
            self.faults.extend(fault.map(|fault| (served.into(), fault)));
        }
    }
}

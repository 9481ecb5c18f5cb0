//! Where the CPU's time goes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anekit_cpu::Observation;

/// Collects the time of every op that runs on the CPU, for the models loaded with it in their
/// `Options::profile`. On `ane` and `sim`, those are the ops that stay on the host.
///
/// A product's time includes the bias, activation and residual that are fused into it. Clones share their record.
#[derive(Clone, Debug, Default)]
pub struct Profile(Arc<Mutex<Record>>);

/// Calls and time, by kind of op and then by name.
type Record = HashMap<String, HashMap<String, (u64, Duration)>>;

/// The time spent in an op, or in all the ops of a kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpTime {
    /// The kind of op, as MIL names it.
    pub op: String,
    /// Its layer in the model, or else its result. Empty for a whole kind.
    pub name: String,
    /// How many times it ran.
    pub calls: u64,
    /// The time of all those calls.
    pub time: Duration,
}

impl Profile {
    /// An empty record.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forgets what has run so far.
    pub fn clear(&self) {
        self.lock().clear();
    }

    /// Each op, slowest first.
    pub fn by_name(&self) -> Vec<OpTime> {
        let record = self.lock();
        slowest_first(record.iter().flat_map(|(op, names)| {
            names.iter().map(|(name, &(calls, time))| OpTime {
                op: op.clone(),
                name: name.clone(),
                calls,
                time,
            })
        }))
    }

    /// Each kind of op, slowest first.
    pub fn by_op(&self) -> Vec<OpTime> {
        slowest_first(self.lock().iter().map(|(op, names)| OpTime {
            op: op.clone(),
            name: String::new(),
            calls: names.values().map(|entry| entry.0).sum(),
            time: names.values().map(|entry| entry.1).sum(),
        }))
    }

    pub(crate) fn record(&self, step: &Observation) {
        let mut record = self.lock();
        let (calls, time) = entry(entry(&mut record, step.kind), step.name);
        *calls += 1;
        *time += step.time;
    }

    fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Allocates a key only the first time.
fn entry<'a, T: Default>(map: &'a mut HashMap<String, T>, key: &str) -> &'a mut T {
    if !map.contains_key(key) {
        map.insert(key.into(), T::default());
    }
    map.get_mut(key).expect("it is there now")
}

fn slowest_first(times: impl Iterator<Item = OpTime>) -> Vec<OpTime> {
    let mut times: Vec<_> = times.collect();
    times.sort_by_key(|entry| std::cmp::Reverse(entry.time));
    times
}

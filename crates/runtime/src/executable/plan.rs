//! A variant on an engine, which is slow to compile. So it serves every call that it can, padding those with rows.

use anekit_compiler::Plan;
use anekit_mil::module::Entry;
use anekit_mil::{Result, Tensor, invalid};

use super::Backend;
use super::signature::{Request, Signature};
use crate::any::AnyEngine;
use crate::{Outcome, PlanSummary, Runner, Session, Want, summarise};

pub struct OnEngine {
    signature: Signature,
    sizes: Sizes,
    runner: Runner<AnyEngine>,
    summary: PlanSummary,
}

enum Sizes {
    /// The plan's entry for just the signature's shapes.
    Exact { entry: usize },
    /// The largest is first.
    Padded { buckets: Vec<Bucket>, padding: Vec<i32> },
}

struct Bucket {
    rows: usize,
    /// Its entry in the plan.
    entry: usize,
}

impl OnEngine {
    pub fn new(entry: &Entry, signature: Signature, plan: &Plan, runner: Runner<AnyEngine>) -> Result<Self> {
        let sizes = match &entry.rows {
            None => Sizes::Exact { entry: plan_entry(plan, &entry.name)? },
            Some(rows) => {
                let mut buckets = Vec::new();
                for bucket in &rows.buckets {
                    buckets.push(Bucket { rows: bucket.rows, entry: plan_entry(plan, bucket.name)? });
                }
                Sizes::Padded { buckets, padding: rows.padding.clone() }
            }
        };
        Ok(Self { signature, sizes, runner, summary: summarise(plan) })
    }
}

impl Backend for OnEngine {
    fn serves(&self, request: &Request) -> bool {
        match self.sizes {
            Sizes::Exact { .. } => self.signature.fits(request),
            Sizes::Padded { .. } => self.signature.entry == request.entry,
        }
    }

    fn run(&mut self, arguments: &[Tensor], want: Want, session: &mut Session) -> Result<Outcome> {
        let (buckets, padding) = match &self.sizes {
            Sizes::Exact { entry } => return self.runner.run(*entry, arguments, want, session),
            Sizes::Padded { buckets, padding } => (buckets, padding),
        };
        let rows = arguments[0].count();
        let smallest = buckets.iter().rfind(|bucket| bucket.rows >= rows);
        let bucket = smallest.ok_or_else(|| invalid!("the plan cannot take {rows} rows in one call"))?;
        let padded = pad(arguments, padding, bucket.rows);
        let mut outcome = self.runner.run(bucket.entry, &padded, want, session)?;
        let first = if want == Want::LastRow { rows - 1 } else { 0 };
        for output in &mut outcome.outputs {
            if output.shape().get(1) != Some(&bucket.rows) {
                return Err(invalid!("the plan gives {:?} for {} rows", output.shape(), bucket.rows));
            }
            *output = output.narrow(1, first, rows - first);
        }
        Ok(outcome)
    }

    fn plan(&self) -> Option<(&PlanSummary, u64)> {
        Some((&self.summary, self.runner.host_bytes()))
    }
}

/// The index of a plan's entry.
pub fn plan_entry(plan: &Plan, name: &str) -> Result<usize> {
    let index = plan.entries.iter().position(|entry| entry.name == name);
    index.ok_or_else(|| invalid!("the plan has no entry `{name}`"))
}

/// Lengthens each of the first arguments to `[1, rows]` with its number in `padding`.
pub fn pad(arguments: &[Tensor], padding: &[i32], rows: usize) -> Vec<Tensor> {
    let mut padded = arguments.to_vec();
    for (argument, &filler) in padded.iter_mut().zip(padding) {
        let mut numbers: Vec<_> = argument.integers().map(|number| number as i32).collect();
        numbers.resize(rows, filler);
        *argument = Tensor::new([1, rows], numbers);
    }
    padded
}

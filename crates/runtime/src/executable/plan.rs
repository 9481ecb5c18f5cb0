//! A variant on an engine, which is slow to compile. So it serves every call that it can, padding those with rows.

use anekit_compiler::Plan;
use anekit_mil::module::{Entry, Invocation, Rows};
use anekit_mil::{Result, Tensor, invalid};

use super::Backend;
use super::signature::{Request, Signature};
use crate::any::AnyEngine;
use crate::guard::{Context, Guarded};
use crate::{Job, Outcome, PlanSummary, Runner, Session, Want, summarise};

pub struct OnEngine {
    signature: Signature,
    /// Present if calls of any length are padded. The job then has a function for each bucket.
    rows: Option<Rows>,
    plans: Plans,
}

enum Plans {
    Guarded(Box<Guarded>),
    /// `entries` has the plan's entry for each of the job's functions.
    One {
        runner: Box<Runner<AnyEngine>>,
        entries: Vec<usize>,
        summary: PlanSummary,
    },
}

impl OnEngine {
    /// `None` if the target has turned to the CPU. Without data, some plan is loaded all the same.
    pub fn new(
        entry: &Entry,
        signature: Signature,
        job: Job,
        has_data: bool,
        context: &mut Context,
    ) -> Result<Option<Self>> {
        let plans = if job.is_guarded(context.target.settings()) {
            let job = job.with_built_in_samples(entry, context.target.settings())?;
            let loads_now = !has_data || !job.samples.is_empty();
            let mut guarded = Guarded::new(job, context)?;
            if loads_now {
                guarded.load(context)?;
            }
            Plans::Guarded(guarded.into())
        } else {
            let names: Vec<_> = job.functions.iter().map(|function| function.name.clone()).collect();
            let Some((plan, runner)) = context.target.load(job, context.make_room)? else { return Ok(None) };
            let entries = names.iter().map(|name| plan_entry(&plan, name)).collect::<Result<_>>()?;
            Plans::One { runner: runner.into(), entries, summary: summarise(&plan) }
        };
        Ok(context.target.is_engine().then(|| Self { signature, rows: entry.rows.clone(), plans }))
    }

    /// The call of one of the job's functions that does for these arguments.
    fn invocation(&self, arguments: &[Tensor]) -> Result<Invocation> {
        let Some(Rows { buckets, padding, .. }) = &self.rows else {
            return Ok(Invocation::new(arguments.into()));
        };
        let rows = arguments[0].count();
        let fitting = buckets.iter().enumerate().filter(|(_, bucket)| bucket.holds(arguments));
        let smallest = fitting.min_by_key(|(_, bucket)| bucket.rows());
        let (entry, bucket) =
            smallest.ok_or_else(|| invalid!("the plan cannot take {rows} rows in one call"))?;
        Ok(Invocation { entry, arguments: pad(arguments, padding, bucket.rows()), rows: Some(rows) })
    }
}

impl Backend for OnEngine {
    fn serves(&self, request: &Request) -> bool {
        match self.rows {
            None => self.signature.fits(request),
            Some(_) => self.signature.entry == request.entry,
        }
    }

    fn prepare(&mut self, arguments: &[Tensor], session: &Session, context: &mut Context) -> Result<()> {
        let call = self.invocation(arguments)?;
        match &mut self.plans {
            Plans::Guarded(guarded) => guarded.prepare(call, session, context),
            Plans::One { .. } => Ok(()),
        }
    }

    fn run(
        &mut self,
        arguments: &[Tensor],
        want: Want,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Outcome> {
        let call = self.invocation(arguments)?;
        let want = match (want, call.rows) {
            (Want::All, Some(rows)) => Want::Rows { first: 0, count: rows },
            (Want::LastRow, Some(rows)) => Want::Rows { first: rows - 1, count: 1 },
            _ => want,
        };
        match &mut self.plans {
            Plans::Guarded(guarded) => guarded.run(call, want, session, context),
            Plans::One { runner, entries, .. } => {
                runner.run(entries[call.entry], &call.arguments, want, session)
            }
        }
    }

    fn is_guarded(&self) -> bool {
        matches!(self.plans, Plans::Guarded(_))
    }

    fn plan(&self) -> Option<(&PlanSummary, u64)> {
        match &self.plans {
            Plans::Guarded(guarded) => guarded.plan(),
            Plans::One { runner, summary, .. } => Some((summary, runner.host_bytes())),
        }
    }
}

/// The index of a plan's entry.
pub fn plan_entry(plan: &Plan, name: &str) -> Result<usize> {
    let index = plan.entries.iter().position(|entry| entry.name == name);
    index.ok_or_else(|| invalid!("the plan has no entry `{name}`"))
}

/// Lengthens each of the first arguments to `[1, rows, ...]`, as [`Rows::padding`] says.
pub fn pad(arguments: &[Tensor], padding: &[Option<i32>], rows: usize) -> Vec<Tensor> {
    let mut padded = arguments.to_vec();
    for (argument, filler) in padded.iter_mut().zip(padding) {
        let given = argument.shape()[1];
        let last = argument.narrow(1, given - 1, 1);
        let row = filler.map_or(last.clone(), |filler| Tensor::new(last.shape(), vec![filler; last.count()]));
        *argument = Tensor::concat(&[vec![argument.clone()], vec![row; rows - given]].concat(), 1);
    }
    padded
}

//! A variant on an engine, which is slow to compile. So it serves every call that it can, padding those with rows.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_compiler::Plan;
use anekit_mil::module::{Entry, Invocation, Rows};
use anekit_mil::{Fault, Module, Result, Tensor, invalid};

use super::signature::{Request, Signature};
use super::variants::Backend;
use crate::any::AnyEngine;
use crate::guard::{Context, Guarded};
use crate::summary::summarise_one;
use crate::{HostBytes, Job, Outcome, PlanSummary, Runner, Session, Want, summarise};

pub struct OnEngine {
    reach: Reach,
    plans: Holding,
}

/// The calls that a variant serves.
enum Reach {
    /// With the index of the job's function for them.
    Like(Signature, usize),
    /// Those of every entry, of which these are the rows. The job is [that of the module](Job::of_module).
    All(Vec<Option<Rows>>),
}

enum Holding {
    Own(Plans),
    /// With the summary of the one function that this variant calls.
    Shared(SharedPlans, PlanSummary),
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

impl Plans {
    /// `None` if the target has turned to the CPU. A guarded job waits for its first call, unless it `loads_now`.
    fn new(job: Job, loads_now: bool, context: &mut Context) -> Result<Option<Self>> {
        let plans = if job.is_guarded(context.target.settings()) {
            let mut guarded = Guarded::new(job, context)?;
            if loads_now {
                guarded.load(context)?;
            }
            Self::Guarded(guarded.into())
        } else {
            let names: Vec<_> = job.functions.iter().map(|function| function.name.clone()).collect();
            let Some((plan, runner)) = context.target.load(job, context.make_room)? else { return Ok(None) };
            let entries = names.iter().map(|name| plan_entry(&plan, name)).collect::<Result<_>>()?;
            Self::One { runner: runner.into(), entries, summary: summarise(&plan) }
        };
        Ok(context.target.is_engine().then_some(plans))
    }
}

/// A compiled folder's plan, of which each variant calls one function.
#[derive(Clone)]
pub struct SharedPlans {
    plans: Arc<Mutex<Plans>>,
    summaries: Arc<[PlanSummary]>,
}

impl SharedPlans {
    /// `None` if the target has turned to the CPU.
    pub fn load(job: Job, context: &mut Context) -> Result<Option<Self>> {
        let stored = job.stored.as_ref().ok_or_else(|| invalid!("the compiled functions have no plan"))?;
        let summary = |name: &String| Ok(summarise_one(stored, plan_entry(stored, name)?));
        let summaries =
            job.functions.iter().map(|function| summary(&function.name)).collect::<Result<_>>()?;
        let plans = match Plans::new(job.clone(), true, context) {
            Err(error) if error.fault() == Some(Fault::SeveralFunctions) => {
                context
                    .target
                    .settings()
                    .note(format_args!("{error}; giving each function a program of its own"));
                Plans::new(Job { separate_programs: true, ..job }, true, context)?
            }
            plans => plans?,
        };
        Ok(plans.map(|plans| Self { plans: Arc::new(plans.into()), summaries }))
    }

    fn lock(&self) -> MutexGuard<'_, Plans> {
        self.plans.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl OnEngine {
    /// `None` if the target has turned to the CPU. Without data, some plan is loaded all the same.
    pub fn new(
        module: &Module,
        entry: &Entry,
        signature: Signature,
        job: Job,
        has_data: bool,
        context: &mut Context,
    ) -> Result<Option<Self>> {
        let job = job.with_built_in_samples(entry, context.target.settings())?;
        let loads_now = !has_data || !job.samples.is_empty();
        let reach = if module.is_one_plan() {
            Reach::All(module.entries.iter().map(|entry| entry.rows.clone()).collect())
        } else {
            Reach::Like(signature, 0)
        };
        Ok(Plans::new(job, loads_now, context)?.map(|plans| Self { reach, plans: Holding::Own(plans) }))
    }

    pub fn sharing(plans: &SharedPlans, signature: Signature, function: usize) -> Self {
        let summary = plans.summaries[function].clone();
        Self { reach: Reach::Like(signature, function), plans: Holding::Shared(plans.clone(), summary) }
    }

    fn with_plans<T>(&mut self, work: impl FnOnce(&mut Plans) -> T) -> T {
        match &mut self.plans {
            Holding::Own(plans) => work(plans),
            Holding::Shared(shared, _) => work(&mut shared.lock()),
        }
    }

    /// The call of one of the job's functions that does for these arguments.
    fn invocation(&self, entry: usize, arguments: &[Tensor]) -> Result<Invocation> {
        let entries = match &self.reach {
            Reach::Like(_, function) => {
                return Ok(Invocation { entry: *function, ..Invocation::new(arguments.into()) });
            }
            Reach::All(entries) => entries,
        };
        let functions = |rows: &Option<Rows>| rows.as_ref().map_or(1, |rows| rows.buckets.len());
        let first = entries[..entry].iter().map(functions).sum();
        let Some(Rows { buckets, padding, .. }) = &entries[entry] else {
            return Ok(Invocation { entry: first, ..Invocation::new(arguments.into()) });
        };
        let rows = arguments[0].count();
        let fitting = buckets.iter().enumerate().filter(|(_, bucket)| bucket.holds(arguments));
        let smallest = fitting.min_by_key(|(_, bucket)| bucket.rows());
        let (index, bucket) =
            smallest.ok_or_else(|| invalid!("the plan cannot take {rows} rows in one call"))?;
        Ok(Invocation {
            entry: first + index,
            arguments: pad(arguments, padding, bucket.rows()),
            rows: Some(rows),
        })
    }
}

impl Backend for OnEngine {
    fn serves(&self, request: &Request) -> bool {
        match &self.reach {
            Reach::Like(signature, _) => signature.fits(request),
            Reach::All(_) => true,
        }
    }

    fn prepare(
        &mut self,
        entry: usize,
        arguments: &[Tensor],
        session: &Session,
        context: &mut Context,
    ) -> Result<()> {
        let call = self.invocation(entry, arguments)?;
        self.with_plans(|plans| match plans {
            Plans::Guarded(guarded) => guarded.prepare(call, session, context),
            Plans::One { .. } => Ok(()),
        })
    }

    fn run(
        &mut self,
        entry: usize,
        arguments: &[Tensor],
        want: Want,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Outcome> {
        let call = self.invocation(entry, arguments)?;
        let want = match (want, call.rows) {
            (Want::All, Some(rows)) => Want::Rows { first: 0, count: rows },
            (Want::LastRow, Some(rows)) => Want::Rows { first: rows - 1, count: 1 },
            _ => want,
        };
        self.with_plans(|plans| match plans {
            Plans::Guarded(guarded) => guarded.run(call, want, session, context),
            Plans::One { runner, entries, .. } => {
                runner.run(entries[call.entry], &call.arguments, want, session)
            }
        })
    }

    fn is_guarded(&self) -> bool {
        match &self.plans {
            Holding::Own(plans) => matches!(plans, Plans::Guarded(_)),
            Holding::Shared(shared, _) => matches!(*shared.lock(), Plans::Guarded(_)),
        }
    }

    fn plan(&self) -> Option<(&PlanSummary, HostBytes)> {
        match &self.plans {
            Holding::Own(Plans::Guarded(guarded)) => guarded.plan(),
            Holding::Own(Plans::One { runner, summary, .. }) => Some((summary, runner.host_bytes())),
            // Only a training step's are asked for.
            Holding::Shared(_, summary) => Some((summary, HostBytes::default())),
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

//! Makes sure that the engine's answer is the CPU's, or says that it is not.
//!
//! A call whose magnitudes lie in no range that has been checked also runs on the CPU. That gives the right answer, and
//! the sizes from which a plan gets its fixed scales. Any other call is only watched.
//!
//! fp16 cannot span all the inputs that one model may get, so a variant has a *band* for each range that needed a plan
//! of its own. A band vouches only for calls like those on which that very plan was compared with the CPU.

mod band;
mod check;
mod ranges;
mod reach;
mod repair;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anekit_mil::module::{Invocation, Trial};
use anekit_mil::{ErrorKind, Result, Tensor, message};
use band::Band;
pub use check::tune;
pub use ranges::Gauge;

use crate::call::rows_of;
use crate::host::HostFunction;
use crate::loader::{MakeRoom, Shelf};
use crate::names::{AS_IS, DEVICE_CPU, PLACEMENT_ENGINE, SAMPLES};
use crate::{Device, HostBytes, Job, Outcome, Placement, PlanSummary, Session, Settings, Target, Want};

/// A plan that is further off than this is repaired, ...
const AIM: f64 = 0.02;
/// ... and one that stays further off than this is not trusted.
pub const LIMIT: f64 = 0.04;
/// How many plans a variant may have, and how many it may compile while it is loaded.
const MOST_PLANS: usize = 12;

/// What a variant may use besides its own.
pub struct Context<'a> {
    pub target: &'a mut Target,
    pub make_room: MakeRoom<'a>,
}

pub struct Guarded {
    job: Job,
    /// The most recently used is first.
    bands: Vec<Band>,
    plans_made: usize,
    shelf: Option<Shelf>,
    /// By entry, for the calls that `auto` takes from the engine.
    on_cpu: HashMap<usize, HostFunction>,
    has_left_engine: bool,
    /// A language model's last arguments with their gauges, since its adapter is the same from token to token.
    kept: HashMap<usize, (Tensor, Vec<Gauge>)>,
    last_warning: Option<String>,
}

/// What the engine made of a call.
struct Answer {
    outcome: Result<Outcome>,
    /// What is wrong with it, if it is not to be trusted.
    fault: Option<String>,
}

impl Guarded {
    /// A job with samples is checked on them now, unless the cache says that it has been.
    pub fn new(job: Job, context: &mut Context) -> Result<Self> {
        let shelf = context.target.shelf(&job)?;
        let bands = shelf
            .as_ref()
            .and_then(|shelf| shelf.cache.get(&shelf.ranges))
            .map_or_else(Vec::new, |(bands, _)| bands);
        let mut guarded = Self {
            job,
            bands,
            plans_made: 0,
            shelf,
            on_cpu: HashMap::new(),
            has_left_engine: false,
            kept: HashMap::new(),
            last_warning: None,
        };
        if guarded.bands.is_empty() && !guarded.job.samples.is_empty() {
            guarded.check(None, context)?;
        }
        Ok(guarded)
    }

    /// The plan that was used last, with the bytes that the host copies in a call.
    pub fn plan(&self) -> Option<(&PlanSummary, HostBytes)> {
        let loaded = self.bands.first()?.loaded.as_ref()?;
        Some((&loaded.summary, loaded.runner.host_bytes()))
    }

    /// Loads a plan before there is data, so that a model which the engine will not take fails now. That is the one
    /// last used or, if none has been, one that allows for any input.
    pub fn load(&mut self, context: &mut Context) -> Result<()> {
        if self.bands.is_empty() && !self.has_left_engine {
            self.bands.push(Band::new(None));
        }
        self.load_first(context).map(drop)
    }

    /// Does the check that a call with these inputs would, and loads its plan.
    pub fn prepare(&mut self, call: Invocation, session: &Session, context: &mut Context) -> Result<()> {
        let inputs = self.input_gauges(&call);
        if let Some(index) = self.bands.iter().position(|band| band.knows(&inputs)) {
            self.bands[..=index].rotate_right(1);
            self.load_first(context)?;
        } else if !self.has_left_engine {
            self.check(Some(Trial::after(session.caches()?, call)), context)?;
        }
        Ok(())
    }

    pub fn run(
        &mut self,
        call: Invocation,
        want: Want,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Outcome> {
        let answer = match self.run_watched(&call, want, session, context)? {
            None if !self.has_left_engine => self.run_checked(&call, want, session, context)?,
            answer => answer,
        };
        let settings = context.target.settings();
        match answer {
            Some(Answer { outcome, fault: None }) => outcome,
            Some(Answer { outcome, fault: Some(fault) }) if settings.device != Device::Auto => {
                // The CPU took these inputs, so an error only means that the engine has no answer at all.
                let fault =
                    if outcome.is_ok() { fault } else { format!("{fault}, so the CPU took this call") };
                let warning = settings.spelt(warning(&fault, &self.job, settings));
                if self.is_news(&warning) {
                    settings.warn(&warning);
                }
                let outcome = outcome.or_else(|_| self.run_on_cpu(&call, want, session, context))?;
                Ok(Outcome { warnings: vec![warning], ..outcome })
            }
            Some(Answer { fault: Some(fault), .. }) => {
                if self.is_news(&fault) {
                    settings
                        .note(format_args!("using cpu for inputs like these, since on the engine {fault}"));
                }
                // Moving the caches to and fro would cost more than the engine saves.
                if self.has_caches() {
                    self.leave_engine();
                }
                self.run_on_cpu(&call, want, session, context)
            }
            None => self.run_on_cpu(&call, want, session, context),
        }
    }

    /// `None` if the call has magnitudes that no band has been checked for.
    fn run_watched(
        &mut self,
        call: &Invocation,
        want: Want,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Option<Answer>> {
        let inputs = self.input_gauges(call);
        for index in 0..self.bands.len() {
            if !self.bands[index].knows(&inputs) {
                continue;
            }
            self.bands[..=index].rotate_right(1);
            let Some(outcome) = self.run_first(call, want, session, context)? else { break };
            let gauges = [&inputs[..], outcome.as_ref().map_or(&[], |outcome| &outcome.gauges)].concat();
            let band = &self.bands[0];
            if let Some(fault) = band.fault(&gauges) {
                return Ok(Some(Answer { outcome, fault: Some(fault.into()) }));
            }
            if outcome.is_ok() && band.has_been_right() && band.checked.covers(&gauges) {
                return Ok(Some(Answer { outcome, fault: None }));
            }
        }
        Ok(None)
    }

    /// `None` if the target has turned to the CPU.
    fn run_checked(
        &mut self,
        call: &Invocation,
        want: Want,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Option<Answer>> {
        // A run that has just been abandoned wrote only the slots that this call writes again.
        let trial = Trial::after(session.caches()?, call.clone());
        let Some(mut answer) = self.check(Some(trial), context)? else { return Ok(None) };
        if self.has_caches() || want != Want::All {
            let Some(outcome) = self.run_first(call, want, session, context)? else { return Ok(None) };
            answer.outcome = outcome;
        }
        answer.outcome = answer.outcome.map(|outcome| Outcome { was_checked: true, ..outcome });
        Ok(Some(answer))
    }

    /// Runs the first band. The inner error is bad input, which may only be a value that this plan cannot take.
    fn run_first(
        &mut self,
        call: &Invocation,
        want: Want,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Option<Result<Outcome>>> {
        let Some(loaded) = self.load_first(context)? else { return Ok(None) };
        match loaded.runner.run(loaded.entries[call.entry], &call.arguments, want, session) {
            Err(error) if error.kind() != ErrorKind::Input => Err(error),
            outcome => Ok(Some(outcome)),
        }
    }

    /// `None` if the target has turned to the CPU.
    fn load_first(&mut self, context: &mut Context) -> Result<Option<&mut band::Loaded>> {
        let Some((first, others)) = self.bands.split_first_mut() else { return Ok(None) };
        let mut make_room =
            || others.iter_mut().rev().any(|band| band.loaded.take().is_some()) || (context.make_room)();
        if first.load(&self.job, context.target, &mut make_room)?.is_none() {
            self.leave_engine();
        }
        Ok(self.bands.first_mut().and_then(|band| band.loaded.as_mut()))
    }

    fn leave_engine(&mut self) {
        self.has_left_engine = true;
        self.bands.clear();
    }

    fn run_on_cpu(
        &mut self,
        call: &Invocation,
        want: Want,
        session: &mut Session,
        context: &Context,
    ) -> Result<Outcome> {
        let function = match self.on_cpu.entry(call.entry) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(HostFunction::new(&context.target.cpu, self.job.functions[call.entry].clone())?)
            }
        };
        let all = function.run(&call.arguments, session)?;
        let outputs = match want {
            Want::Nothing => Vec::new(),
            Want::Rows { first, count } => {
                all.iter().map(|output| rows_of(output, first, count)).collect::<Result<_>>()?
            }
            _ => all,
        };
        Ok(Outcome { outputs, ..Outcome::default() })
    }

    fn has_caches(&self) -> bool {
        self.job.functions.iter().any(|function| function.states().next().is_some())
    }

    fn input_gauges(&mut self, call: &Invocation) -> Vec<Gauge> {
        let mut gauges = Vec::new();
        if self.job.functions.len() > 1 {
            gauges.push(Gauge::of_entry(call.entry));
        }
        // The functions of a graph may be stages, whose inputs have nothing to do with one another.
        let earlier: usize =
            self.job.functions[..call.entry].iter().map(|function| function.body.inputs.len()).sum();
        for (index, argument) in call.arguments.iter().enumerate() {
            if !self.job.purpose.gives_logits() {
                gauges.extend(Gauge::of_input(earlier + index, argument));
                continue;
            }
            if self.kept.get(&index).is_none_or(|(kept, _)| kept.identity() != argument.identity()) {
                self.kept.insert(index, (argument.clone(), Gauge::of_input(index, argument)));
            }
            gauges.extend_from_slice(&self.kept[&index].1);
        }
        gauges
    }

    /// A listener hears of a fault once, and not for each token.
    fn is_news(&mut self, fault: &str) -> bool {
        self.last_warning.replace(fault.into()).is_none_or(|last| last != fault)
    }

    fn save(&self, settings: &Settings) {
        if let Some(Shelf { cache, ranges, .. }) = &self.shelf {
            let names: Vec<_> = self.job.functions.iter().map(|function| function.name.as_str()).collect();
            let description =
                format!("where {} has been checked; plans: {}", names.join(" and "), self.bands.len());
            cache.put(ranges, &description, &self.bands, &[], settings);
        }
    }
}

/// A fault, with the way out.
fn warning(fault: &str, job: &Job, settings: &Settings) -> anekit_mil::Message {
    let way_out = if job.stored.is_some() {
        message!("run the original model, or compile it again with such data as {SAMPLES}")
    } else if job.as_written.is_some() {
        message!("drop {AS_IS}, so that lowering picks a safe form")
    } else if settings.placement == Placement::Engine {
        message!("drop {PLACEMENT_ENGINE}, so that the host can take the ops at fault")
    } else {
        message!("use {DEVICE_CPU}")
    };
    message!("the engine parts from the CPU on inputs like these: {fault}; {way_out}")
}

//! Compares a plan with the CPU on some calls, and makes a better one if it will not do.

use anekit_compiler::calibration::Tuning;
use anekit_compiler::{Chip, Plan};
use anekit_mil::Result;
use anekit_mil::module::Trial;

use super::band::Band;
use super::ranges::Gauge;
use super::repair::{Diagnosis, Repairer};
use super::{AIM, Answer, Context, Guarded, LIMIT, MOST_PLANS, warning};
use crate::compare::{Comparison, Pass};
use crate::loader::Shelf;
use crate::{Job, Settings, Target};

/// The plan that the guard would make from a job's samples, found on the simulator, with a warning if it is wrong.
pub fn tune(job: &Job, chip: Chip, settings: &Settings) -> Result<(Plan, Option<String>)> {
    let target = Target::simulator(settings);
    let comparison = Comparison::with_neighbours(&target, &job.functions, &job.samples)?;
    let calibration = comparison.calibration()?.clone();
    let tuning = job.is_tunable().then(|| Tuning { calibration, ..Tuning::default() });
    let plan = job.tuned(tuning.clone()).plan_by_tuning(chip, settings)?;
    if comparison.simulate(&plan, job.purpose)?.badness() <= AIM {
        return Ok((plan, None));
    }
    drop(plan);
    let repairer = Repairer { job, comparison: &comparison, chip, settings };
    let repaired = match tuning {
        Some(tuning) => repairer.repair(tuning)?,
        None => repairer.diagnose(None)?,
    };
    let warning =
        (repaired.badness > LIMIT).then(|| settings.spelt(warning(&repaired.account, job, settings)));
    Ok((repaired.plan, warning))
}

/// How the first band fared.
struct Attempt {
    pass: Pass,
    /// Present if the simulator has looked into that plan.
    diagnosis: Option<Diagnosis>,
}

impl Attempt {
    fn badness(&self) -> f64 {
        match &self.diagnosis {
            Some(diagnosis) if diagnosis.has_close_call => diagnosis.badness,
            _ => self.pass.badness(),
        }
    }
}

impl Guarded {
    /// Checks a call, or else the job's samples, and leaves the best band for it first. `None` if the target has turned
    /// to the CPU.
    pub(super) fn check(&mut self, call: Option<Trial>, context: &mut Context) -> Result<Option<Answer>> {
        let job = self.job.clone();
        if let Some(call) = &call
            && self.choose_nearest(call)
        {
            let trials = std::slice::from_ref(call);
            let comparison = Comparison::with_neighbours(context.target, &job.functions, trials)?;
            let Some(attempt) = self.attempt(&comparison, context)? else { return Ok(None) };
            let can_plan = job.is_tunable() && self.plans_made < MOST_PLANS;
            if !can_plan || self.bands[0].will_do(attempt.badness(), comparison.calibration()?) {
                return self.conclude(attempt, &comparison, context).map(Some);
            }
            if job.samples.is_empty() {
                return self.plan_anew(&comparison, context);
            }
        }
        // A new plan has been checked for nothing, so it starts from the samples.
        let trials: Vec<_> = job.samples.iter().cloned().chain(call).collect();
        self.plan_anew(&Comparison::with_neighbours(context.target, &job.functions, &trials)?, context)
    }

    /// Puts first the band that has been checked nearest to a call, and says whether there is one.
    fn choose_nearest(&mut self, trial: &Trial) -> bool {
        // A plan that was only loaded for want of data has fewer fixed scales than data allows.
        if self.job.is_tunable() {
            self.bands.retain(|band| band.tuning.is_some());
        }
        let inputs = self.input_gauges(&trial.calls[0]);
        let distance = |&index: &usize| self.bands[index].checked.distance(&inputs);
        let nearest = (0..self.bands.len()).min_by(|one, other| distance(one).total_cmp(&distance(other)));
        nearest.inspect(|&index| self.bands[..=index].rotate_right(1)).is_some()
    }

    fn plan_anew(&mut self, comparison: &Comparison, context: &mut Context) -> Result<Option<Answer>> {
        let tuning = self.new_tuning(comparison, context.target.settings())?;
        self.add_band(tuning.clone());
        let Some(mut attempt) = self.attempt(comparison, context)? else { return Ok(None) };
        if attempt.badness() > AIM
            && let Some(tuning) = tuning
        {
            let diagnosis = self.repairer(comparison, context).repair(tuning)?;
            if diagnosis.tuning != self.bands[0].tuning {
                self.bands[0] = Band::new(diagnosis.tuning.clone());
                let Some(repaired) = self.attempt(comparison, context)? else { return Ok(None) };
                attempt = repaired;
            }
            attempt.diagnosis = Some(diagnosis);
        }
        self.conclude(attempt, comparison, context).map(Some)
    }

    /// A model that reads tokens has no input whose size could choose among bands, so its one plan is widened.
    fn new_tuning(&mut self, comparison: &Comparison, settings: &Settings) -> Result<Option<Tuning>> {
        if !self.job.is_tunable() {
            return Ok(None);
        }
        let is_new_shape = self.bands.is_empty();
        let has_one_plan = self.has_caches() || !self.job.samples.is_empty();
        let earlier = if has_one_plan { self.bands.pop().and_then(|band| band.tuning) } else { None };
        let mut tuning = earlier.unwrap_or_default();
        tuning.calibration.widen(comparison.calibration()?);
        if is_new_shape && let Some(Shelf { cache, sizes: Some(key), .. }) = &self.shelf {
            if let Some((of_last_shape, _)) = cache.get(key) {
                tuning.calibration = tuning.calibration.leaning_on(&of_last_shape);
            }
            cache.put(
                key,
                "the sizes that a model's next shape starts from",
                &tuning.calibration,
                &[],
                settings,
            );
        }
        Ok(Some(tuning))
    }

    fn add_band(&mut self, tuning: Option<Tuning>) {
        self.plans_made += 1;
        self.bands.truncate(MOST_PLANS - 1);
        self.bands.insert(0, Band::new(tuning));
    }

    fn attempt(&mut self, comparison: &Comparison, context: &mut Context) -> Result<Option<Attempt>> {
        let Some(loaded) = self.load_first(context)? else { return Ok(None) };
        Ok(Some(Attempt {
            pass: comparison.outputs_of(&mut loaded.runner, &loaded.entries)?,
            diagnosis: None,
        }))
    }

    fn repairer<'a>(&'a self, comparison: &'a Comparison, context: &'a Context) -> Repairer<'a> {
        let settings = context.target.settings();
        let chip = self.job.stored.as_ref().map_or_else(|| settings.chosen_chip(), |plan| plan.chip);
        Repairer { job: &self.job, comparison, chip, settings }
    }

    /// Records the first band's verdict, and gives its answer to the last call.
    fn conclude(
        &mut self,
        mut attempt: Attempt,
        comparison: &Comparison,
        context: &Context,
    ) -> Result<Answer> {
        if attempt.badness() > LIMIT && attempt.diagnosis.is_none() {
            attempt.diagnosis =
                Some(self.repairer(comparison, context).diagnose(self.bands[0].tuning.clone())?);
        }
        let mut calls: Vec<Vec<Gauge>> = Vec::new();
        for (call, outcome) in comparison.calls().zip(&attempt.pass.outcomes) {
            let inner = outcome.iter().flat_map(|outcome| outcome.gauges.iter().cloned());
            calls.push(self.input_gauges(call).into_iter().chain(inner).collect());
        }
        let settings = context.target.settings();
        let badness = attempt.badness();
        if attempt.diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.has_close_call) {
            settings.note("an output differs from the CPU's where a choice between nearly equal numbers fell the other way");
        }
        let fault = attempt.diagnosis.filter(|_| badness > LIMIT).map(|diagnosis| diagnosis.account);
        match &fault {
            Some(account) => self.bands[0].reject(&calls, account.clone()),
            None => self.bands[0].accept(&calls, badness, comparison.calibration()?),
        }
        self.save(settings);
        let outcome = attempt.pass.outcomes.pop().expect("a check has a call");
        Ok(Answer { outcome, fault })
    }
}

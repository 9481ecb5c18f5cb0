//! What the engine is to run, in a form that can be planned again with other options.

use std::borrow::Cow;
use std::sync::Arc;

use anekit_compiler::calibration::Tuning;
use anekit_compiler::{Chip, Plan, PlanOptions, passes};
use anekit_mil::module::{Bucket, Entry, Purpose, Trial};
use anekit_mil::{Function, Module, Program, Result};

use crate::folder::{Refusal, note_lowering_again};
use crate::{Guard, Placement, Settings, guard};

/// A small speech model's layer takes little more time for a token than a dispatch does, so all of them share one program.
const SPEECH_LAYERS: usize = 6;

#[derive(Clone)]
pub struct Job {
    /// Functions of fixed shapes, each of which becomes an entry of the plan. Without any, only `stored` can run.
    pub functions: Vec<Function>,
    pub purpose: Purpose,
    /// A program whose one function goes to the engine as it is written. `functions` then has it with its shapes.
    pub as_written: Option<Program>,
    /// A compiled folder's plan. The functions are only lowered if its programs will not do.
    pub stored: Option<Plan>,
    /// Calls like those to come, from which a plan gets its scales.
    pub samples: Vec<Trial>,
    /// What such calls have shown.
    pub tuning: Option<Tuning>,
    /// See [`PlanOptions::separate_programs`].
    pub separate_programs: bool,
    /// See [`PlanOptions::outline`].
    pub outline: bool,
}

impl Job {
    pub fn new(functions: Vec<Function>, purpose: Purpose) -> Self {
        Self {
            functions,
            purpose,
            as_written: None,
            stored: None,
            samples: Vec::new(),
            tuning: None,
            separate_programs: false,
            outline: false,
        }
    }

    /// The job for an entry, of which `fixed` is the function for one set of shapes.
    pub fn of_function(module: &Module, entry: &Entry, fixed: &Function, stored: Option<Plan>) -> Self {
        let function = Function {
            name: entry.name.clone(),
            ..passes::fold_long_axes(&passes::without_dynamic_rounding(fixed))
        };
        Self { as_written: module.as_written.clone(), stored, ..Self::new(vec![function], module.purpose) }
    }

    /// The job for all of a module's [compiled functions](Module::compiled).
    pub fn of_compiled(module: &Module, stored: Option<Plan>) -> Self {
        let functions = module
            .compiled
            .iter()
            .map(|known| passes::fold_long_axes(&passes::without_dynamic_rounding(&known.function)));
        Self { stored, ..Self::new(functions.collect(), module.purpose) }
    }

    /// The job for a module that [is one plan](Module::is_one_plan): a function for each bucket of each entry in turn,
    /// and one for an entry that has none.
    pub fn of_module(module: &Module, stored: Option<Plan>) -> Result<Self> {
        let mut job = Self { stored, ..Self::new(Vec::new(), module.purpose) };
        for entry in &module.entries {
            let mut buckets = vec![Bucket { name: entry.name.clone(), shapes: Vec::new() }];
            if let Some(rows) = &entry.rows {
                buckets.clone_from(&rows.buckets);
                job.separate_programs |= rows.separate_programs;
            }
            for Bucket { name, shapes } in buckets {
                let fixed = entry.definition.fix(&shapes, &[])?.required()?;
                job.functions.push(Function { name, ..fixed.function });
            }
        }
        Ok(job)
    }

    /// Adds the entry's built-in samples, if it has any and is to be guarded.
    pub fn with_built_in_samples(mut self, entry: &Entry, settings: &Settings) -> Result<Self> {
        if let Some(built_in) = entry.built_in.as_ref().filter(|_| self.is_guarded(settings)) {
            self.samples.splice(..0, built_in(&self.functions)?);
        }
        Ok(self)
    }

    /// Whether data can change the plan.
    pub(crate) fn is_tunable(&self) -> bool {
        self.stored.is_none() && self.as_written.is_none()
    }

    pub(crate) fn tuned(&self, tuning: Option<Tuning>) -> Self {
        Self { tuning, ..self.clone() }
    }

    /// Training has a watch of its own, and a program that runs as it is written is its author's business.
    pub fn is_guarded(&self, settings: &Settings) -> bool {
        let is_stored_as_written = self.stored.as_ref().is_some_and(|plan| plan.is_as_written);
        settings.guard == Guard::On
            && self.purpose != Purpose::Training
            && self.as_written.is_none()
            && !is_stored_as_written
    }

    /// The functions as the planner is to get them, and its options.
    pub(crate) fn planning(
        &self,
        chip: Chip,
        settings: &Settings,
    ) -> Result<(Cow<'_, [Function]>, PlanOptions)> {
        let mut options = PlanOptions {
            layers_per_program: settings.layers_per_program,
            force_engine: settings.placement == Placement::Engine,
            outputs_are_logits: self.purpose.gives_logits(),
            training: self.purpose == Purpose::Training,
            watch: self.is_guarded(settings),
            separate_programs: self.separate_programs,
            outline: self.outline,
            progress: settings.lowering_progress(),
            ..PlanOptions::new(chip)
        };
        if self.purpose == Purpose::Speech {
            options.fewest_layers = SPEECH_LAYERS;
            // With the usual form, the 32 layers of Whisper's largest encoder end 8% off.
            options.close_gelu = true;
        }
        let Some(tuning) = &self.tuning else { return Ok((Cow::Borrowed(&self.functions), options)) };
        let (functions, scales) = tuning.apply(&self.functions)?;
        Ok((functions.into(), PlanOptions { scales: Some(Arc::new(scales)), ..options }))
    }

    /// A new plan, whether or not one is stored.
    pub(crate) fn plan_with(&self, functions: &[Function], options: &PlanOptions) -> Result<Plan> {
        match &self.as_written {
            Some(program) => {
                anekit_compiler::plan_as_is(program, &program.functions[0], &functions[0], options.chip)
            }
            None => anekit_compiler::plan(functions, options),
        }
    }

    /// The plan that a device would be given first: the stored one if it is still sound, or else a new one. If that is
    /// wrong on the samples, the listener is warned.
    pub fn plan(&self, chip: Chip, settings: &Settings) -> Result<Plan> {
        let (plan, warning) = self.plan_and_warning(chip, settings)?;
        if let Some(warning) = warning {
            settings.warn(&warning);
        }
        Ok(plan)
    }

    /// As [`plan`](Self::plan), for a caller that reports the warning itself.
    pub fn plan_and_warning(&self, chip: Chip, settings: &Settings) -> Result<(Plan, Option<String>)> {
        if !self.samples.is_empty() {
            return guard::tune(self, chip, settings);
        }
        Ok((self.plan_by_tuning(chip, settings)?, None))
    }

    pub(crate) fn plan_by_tuning(&self, mut chip: Chip, settings: &Settings) -> Result<Plan> {
        if let Some(stored) = &self.stored {
            let Some(refusal) = Refusal::of(stored, stored.chip) else { return Ok(stored.clone()) };
            note_lowering_again(refusal, settings);
            chip = stored.chip;
        }
        let (functions, options) = self.planning(chip, settings)?;
        self.plan_with(&functions, &options)
    }
}

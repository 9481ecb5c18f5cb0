//! What the engine is to run, in a form that can be planned again with other options.

use anekit_compiler::{Chip, Plan, PlanOptions};
use anekit_mil::module::{Entry, Purpose, Rows};
use anekit_mil::{Function, Module, Program, Result};

use crate::folder::{Refusal, note_lowering_again};
use crate::{Placement, Settings};

pub struct Job {
    /// Functions of fixed shapes, each of which becomes an entry of the plan. Without any, only `stored` can run.
    pub functions: Vec<Function>,
    pub purpose: Purpose,
    /// A program whose one function goes to the engine as it is written. `functions` then has it with its shapes.
    pub as_written: Option<Program>,
    /// A compiled folder's plan. The functions are only lowered if its programs will not do.
    pub stored: Option<Plan>,
}

impl Job {
    pub fn new(functions: Vec<Function>, purpose: Purpose) -> Self {
        Self { functions, purpose, as_written: None, stored: None }
    }

    /// The job for an entry, of which `fixed` is the function for one set of shapes.
    pub fn of_function(module: &Module, entry: &Entry, fixed: &Function, stored: Option<Plan>) -> Self {
        let function = Function { name: entry.name.clone(), ..fixed.clone() };
        Self {
            functions: vec![function],
            purpose: module.purpose,
            as_written: module.as_written.clone(),
            stored,
        }
    }

    /// The job for all the buckets of an entry. They make one plan, so that they share weights and caches.
    pub fn of_buckets(module: &Module, entry: &Entry, rows: &Rows, stored: Option<Plan>) -> Result<Self> {
        let mut functions = Vec::new();
        for bucket in &rows.buckets {
            let shapes = vec![vec![1, bucket.rows]; rows.padding.len()];
            let fixed = entry.definition.fix(&shapes, &[])?.required()?;
            functions.push(Function { name: bucket.name.into(), ..fixed.function });
        }
        Ok(Self { stored, ..Self::new(functions, module.purpose) })
    }

    pub fn plan_options(&self, chip: Chip, settings: &Settings) -> PlanOptions {
        PlanOptions {
            layers_per_program: settings.layers_per_program,
            force_engine: settings.placement == Placement::Engine,
            outputs_are_logits: self.purpose == Purpose::Language,
            training: self.purpose == Purpose::Training,
            ..PlanOptions::new(chip)
        }
    }

    /// A new plan, whether or not one is stored.
    pub fn plan_with(&self, options: &PlanOptions) -> Result<Plan> {
        match &self.as_written {
            Some(program) => {
                anekit_compiler::plan_as_is(program, &program.functions[0], &self.functions[0], options.chip)
            }
            None => anekit_compiler::plan(&self.functions, options),
        }
    }

    /// The plan that a device would be given first: the stored one if it is still sound, or else a new one.
    pub fn plan(&self, chip: Chip, settings: &Settings) -> Result<Plan> {
        let Some(stored) = &self.stored else {
            return self.plan_with(&self.plan_options(chip, settings));
        };
        let Some(refusal) = Refusal::of(stored, stored.chip) else { return Ok(stored.clone()) };
        note_lowering_again(refusal, settings);
        self.plan_with(&self.plan_options(stored.chip, settings))
    }
}

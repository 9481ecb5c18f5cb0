//! What the engine is to run, in a form that can be planned again with other options.

use anekit_compiler::{Chip, Plan, PlanOptions};
use anekit_mil::{Function, Program, Result};

use crate::folder::{Refusal, note_lowering_again};
use crate::{Options, Placement};

pub enum Job {
    /// From a compiled folder, whose `graph` can be lowered again if its programs will not do.
    Planned { plan: Plan, graph: Option<Box<Job>> },
    /// A program whose one function goes to the engine as written; `fixed` is it with its shapes inferred.
    AsIs { program: Program, fixed: Function },
    /// Functions of fixed shapes, each of which becomes an entry.
    Lowered { entries: Vec<Function>, purpose: Purpose },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Graph,
    Language,
    Training,
}

impl Job {
    pub fn plan_options(&self, chip: Chip, options: &Options) -> PlanOptions {
        let is_for = |wanted| matches!(self, Self::Lowered { purpose, .. } if *purpose == wanted);
        PlanOptions {
            layers_per_program: options.layers_per_program,
            force_engine: options.placement == Placement::Engine,
            outputs_are_logits: is_for(Purpose::Language),
            training: is_for(Purpose::Training),
            ..PlanOptions::new(chip)
        }
    }

    pub fn plan_with(&self, options: &PlanOptions) -> Result<Plan> {
        match self {
            Self::Planned { plan, .. } => Ok(plan.clone()),
            Self::AsIs { program, fixed } => {
                anekit_compiler::plan_as_is(program, &program.functions[0], fixed, options.chip)
            }
            Self::Lowered { entries, .. } => anekit_compiler::plan(entries, options),
        }
    }

    pub fn plan(&self, chip: Chip, options: &Options) -> Result<Plan> {
        if let Self::Planned { plan, graph: Some(graph) } = self
            && let Some(refusal) = Refusal::of(plan, plan.chip)
        {
            note_lowering_again(refusal, options);
            return graph.plan(plan.chip, options);
        }
        self.plan_with(&self.plan_options(chip, options))
    }
}

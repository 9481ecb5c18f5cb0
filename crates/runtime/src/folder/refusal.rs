//! A folder from an earlier release may hold a form that Apple's compiler has since been seen to refuse.

use std::fmt;

use anekit_compiler::rules::{self, Rule};
use anekit_compiler::{Chip, Plan};
use anekit_mil::text;

use super::program_folder;
use crate::Settings;
use crate::names::SAMPLES;

/// The first rule that a stored plan breaks.
pub struct Refusal {
    pub program: usize,
    pub rule: &'static Rule,
}

impl Refusal {
    /// Text that does not parse is damaged rather than refused, and loading it says so.
    pub fn of(plan: &Plan, chip: Chip) -> Option<Self> {
        plan.programs.iter().enumerate().find_map(|(program, source)| {
            let functions = text::parse(&source.text).ok()?.functions;
            let errors = functions.iter().flat_map(|function| rules::errors(function, chip));
            errors.map(|error| Self { program, rule: error.rule }).next()
        })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rule { statement, id, .. } = self.rule;
        write!(f, "{} holds a refused form: {statement} ({id})", program_folder(self.program))
    }
}

pub fn note_lowering_again(reason: impl fmt::Display, settings: &Settings) {
    settings.note(format_args!(
        "lowering the compiled folder again from its graph, without any scales from {SAMPLES}; compile the \
         original model again to avoid that. The cause: {reason}"
    ));
}

//! What a program must obey to run on the engine, one row to a rule.
//!
//! The planner keeps an op on the host when its lowering would break a rule, and no program reaches a
//! device, real or simulated, without passing them. Nobody here has measured any of this: each row
//! names the project that did.

mod hazards;
mod operands;
mod ops;
mod ports;
mod shapes;
mod site;
mod support;
mod weights;

use std::collections::HashSet;
use std::fmt;

use anekit_mil::{Defect, Error, Function, Op, OpKind, Origin, Place, Result, TensorType, ValueId, invalid};
pub use hazards::{INT8_RANGE, MASK_IGNORED, PRODUCTS, SLICE_CONCAT, SLICE_SATURATION, SUM_CEILING};
pub(crate) use operands::ROUNDINGS;
pub use ops::{SLICE_INPUT, SQUARE};
pub use shapes::SOFTMAX_LENGTH;
pub(crate) use site::{Graph, Site};
pub use support::TRIGONOMETRY;
pub use weights::{AFFINE_WEIGHTS, BLOCK_SCALES};

use crate::Chip;

/// The greatest height, width or matmul extent that every chip takes.
pub const MAX_EXTENT: usize = 16384;
pub const MAX_CHANNELS: usize = 65536;
/// The most terms in one of a matmul's sums: their bytes must fit 65,536.
pub const MAX_DEPTH: usize = 32768;
/// The widest window of a max pool.
pub const MAX_POOL_WIDTH: usize = 8;
/// The most weight bytes in one program that every report agrees on.
pub const MAX_PROGRAM_BYTES: usize = 2_000_000_000;
/// The smallest surface that every report agrees will work (R-MIN-SURFACE, measured by Orion).
pub const MIN_SURFACE_BYTES: usize = 49_152;

/// Chips by their [generation](Chip::generation): 1 for M1, and so on.
type Generations = &'static [u8];

const ALL: Generations = &[1, 2, 3, 4, 5, 6];
const NONE: Generations = &[];
const _: () =
    assert!(ALL.len() == Chip::LATEST_GENERATION as usize, "each rule needs a verdict on the new chip");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The chip was seen to reject the form or to get it wrong, and nobody reports running it.
    Error,
    /// The reports disagree on this chip, it is untested, the fault depends on values, or our runtime avoids it.
    Warning,
}

pub struct Rule {
    pub id: &'static str,
    /// Where breaking it is an error.
    pub errors: Generations,
    /// Where else it is a warning.
    pub warnings: Generations,
    pub statement: &'static str,
    pub fix: &'static str,
    pub evidence: &'static str,
    test: Test,
    /// What a reader calls it, if it is refused before there is a function to test.
    defect: Option<Defect>,
}

/// Says whether something breaks the rule.
enum Test {
    /// Given the type of each input and of each computed value.
    Tensor(fn(&TensorType) -> bool),
    /// Given each input and output.
    Port(fn(&Graph, ValueId) -> bool),
    /// `None` where the op lacks what the rule is about.
    Op(fn(&Site) -> Option<bool>),
    Function(fn(&Function) -> bool),
    /// The reader of the text or of the weight file refuses it.
    Reading,
}

impl Rule {
    /// A rule that is a warning on every chip.
    const fn new(id: &'static str, [statement, fix, evidence]: [&'static str; 3], test: Test) -> Self {
        Self { id, errors: NONE, warnings: ALL, statement, fix, evidence, test, defect: None }
    }

    const fn read_as(self, defect: Defect) -> Self {
        Self { defect: Some(defect), ..self }
    }

    const fn error_on(self, errors: Generations) -> Self {
        Self { errors, ..self }
    }

    const fn warning_on(self, warnings: Generations) -> Self {
        Self { warnings, ..self }
    }

    /// An error on some chips, where the others are known to differ.
    const fn only_on(self, errors: Generations) -> Self {
        self.error_on(errors).warning_on(NONE)
    }

    pub fn severity(&self, chip: Chip) -> Option<Severity> {
        let levels = [(&self.errors, Severity::Error), (&self.warnings, Severity::Warning)];
        levels.into_iter().find(|(chips, _)| chips.contains(&chip.generation())).map(|(_, level)| level)
    }

    pub fn applies_to(&self, chip: Chip) -> bool {
        self.severity(chip).is_some()
    }
}

/// The result of each op whose values pass through a format that holds no more than 4094.
pub fn saturating(function: &Function, chip: Chip) -> HashSet<ValueId> {
    let findings = findings(function, chip, [&SLICE_SATURATION, &INT8_RANGE].into_iter());
    findings.iter().filter_map(|finding| finding.value).collect()
}

pub fn all() -> impl Iterator<Item = &'static Rule> {
    ports::RULES.iter().chain(on_forms()).chain(hazards::RULES)
}

/// The rules whose warnings neither our runtime nor any choice of values avoids.
fn on_forms() -> impl Iterator<Item = &'static Rule> {
    [shapes::RULES, support::RULES, ops::RULES, operands::RULES, weights::RULES].into_iter().flatten()
}

/// An error for breaking the rule with this id. Its message ends with the id.
pub fn broken(id: &'static str, message: impl fmt::Display) -> Error {
    debug_assert!(all().any(|rule| rule.id == id), "there is no rule {id}");
    invalid!("{message} ({id})").with_rule(id)
}

/// The id of the rule that an error is about: its own, or that of the defect which a reader found.
pub fn id_of(error: &Error) -> Option<&'static str> {
    match error.defect() {
        Some(defect) => all().find(|rule| rule.defect == Some(defect)).map(|rule| rule.id),
        None => error.rule(),
    }
}

/// The row of the rule that an error is about. Of several with one id, it is the first that holds for `chip`.
pub fn broken_by(error: &Error, chip: Chip) -> Option<&'static Rule> {
    let id = id_of(error)?;
    all().filter(|rule| rule.id == id).min_by_key(|rule| !rule.applies_to(chip))
}

pub struct Finding {
    pub rule: &'static Rule,
    pub severity: Severity,
    /// The input or result at fault, unless it is the whole function.
    pub value: Option<ValueId>,
    /// The kind of op that makes it.
    pub op: Option<OpKind>,
    pub origin: Origin,
    /// Says what is at fault, and its type.
    pub subject: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.origin.to_string();
        let Rule { statement, id, fix, .. } = self.rule;
        let colon = if origin.is_empty() { "" } else { ": " };
        write!(f, "{origin}{colon}{}: {statement} ({id}); {fix}", self.subject)
    }
}

/// Every rule that a function breaks on `chip`. Its types need be neither fixed nor right.
pub fn check(function: &Function, chip: Chip) -> Vec<Finding> {
    findings(function, chip, all())
}

/// The part of [`check`] that refuses a function.
pub fn errors(function: &Function, chip: Chip) -> Vec<Finding> {
    findings(function, chip, all().filter(|rule| rule.severity(chip) == Some(Severity::Error)))
}

/// The part of [`check`] that a report holds against a function's forms: its errors, and the forms in doubt.
pub fn objections(function: &Function, chip: Chip) -> Vec<Finding> {
    let others = ports::RULES.iter().chain(hazards::RULES);
    let errors = others.filter(|rule| rule.severity(chip) == Some(Severity::Error));
    findings(function, chip, errors.chain(on_forms()))
}

/// Why the chip would reject the function, if it would.
pub fn first_error(function: &Function, chip: Chip) -> Option<String> {
    errors(function, chip).first().map(|finding| format!("{} ({})", finding.rule.statement, finding.rule.id))
}

/// Fails, listing the first few errors, if the chip would reject the function. The error's fields are the first's.
pub fn enforce(function: &Function, chip: Chip) -> Result<()> {
    let errors = errors(function, chip);
    let Some(first) = errors.first() else { return Ok(()) };
    let lines: String = errors.iter().take(10).map(|error| format!("\n  {error}")).collect();
    let place = Place {
        origin: first.origin.clone(),
        op: first.op,
        value: first.value.map(|value| function[value].name.clone()),
        blob: None,
        complaint: first.rule.statement.into(),
    };
    let error = invalid!("the engine of an {chip} would reject this program:{lines}");
    Err(error.with_rule(first.rule.id).with_place(place))
}

fn findings(function: &Function, chip: Chip, rules: impl Iterator<Item = &'static Rule>) -> Vec<Finding> {
    let graph = Graph::new(function);
    let body = &function.body;
    let sites: Vec<_> = function.computations().map(|op| graph.site(op)).collect();
    let mut findings = Vec::new();
    for (rule, severity) in rules.filter_map(|rule| Some((rule, rule.severity(chip)?))) {
        let mut report = |value: Option<ValueId>, op: Option<&Op>| {
            let origin = op.map(|op| op.origin.clone());
            let kind = op.map(|op| op.kind);
            let subject = match (value.map(|value| &function[value]), kind.map(OpKind::name)) {
                (Some(value), kind) => {
                    format!("{} `{}` is {}", kind.unwrap_or("input"), value.name, value.ty)
                }
                (None, Some(kind)) => kind.into(),
                (None, None) => format!("function `{}`", function.name),
            };
            findings.push(Finding {
                rule,
                severity,
                value,
                op: kind,
                origin: origin.unwrap_or_default(),
                subject,
            });
        };
        let mut report_value = |&value: &ValueId| report(Some(value), graph.producer(value));
        match rule.test {
            Test::Tensor(breaks) => {
                let computed =
                    sites.iter().filter(|site| !site.is_weight()).flat_map(|site| &site.op.results);
                let values = body.inputs.iter().chain(computed);
                values
                    .filter(|&&value| function[value].ty.tensor().is_some_and(breaks))
                    .for_each(report_value);
            }
            Test::Port(breaks) => {
                let ports = body.inputs.iter().chain(&body.outputs);
                ports.filter(|&&port| breaks(&graph, port)).for_each(&mut report_value);
            }
            Test::Op(breaks) => {
                for site in sites.iter().filter(|site| breaks(site) == Some(true)) {
                    report(site.op.results.first().copied(), Some(site.op));
                }
            }
            Test::Function(breaks) if breaks(function) => report(None, None),
            Test::Function(_) | Test::Reading => {}
        }
    }
    findings
}

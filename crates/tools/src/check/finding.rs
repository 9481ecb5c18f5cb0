//! One thing that a check found, and the places that findings come from.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anekit_compiler::plan::{Callee, HostOp, Repair, SourceOp, Step};
use anekit_compiler::{Plan, rules, witness};
use anekit_mil::ops::Class;
use anekit_mil::{Error, ErrorKind, Function, Op, OpKind, Origin, Place, Result, Setting, text};
use anekit_runtime::Wrapper;
use anekit_runtime::capacity::{self, Excess};
use anekit_runtime::folder::{Refusal, program_folder};

use crate::Chip;

/// The `rule` of an op whose operands or declared type are wrong, and of one that stays on the host.
const TYPE: &str = "TYPE";
const HOST: &str = "HOST";
/// The `rule` of a form that Apple's compiler is not known to accept.
const UNWITNESSED: &str = "UNWITNESSED";

/// The `rule` of a plan that is wrong on the samples.
const WRONG: &str = "WRONG";

/// The `rule` of a plan with more weights than the engine maps.
const TOO_LARGE: &str = "TOO-LARGE";

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// The chip would reject the program, or get it wrong whatever its inputs.
    Error,
    /// It may: the reports disagree, this chip is untested, or it depends on the values.
    Warning,
    /// Lowering repaired an op, left it on the host, or gave it a form that has no witness.
    Note,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["error", "warning", "note"][*self as usize])
    }
}

/// One place where a model meets a rule of one chip.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// An id such as `R-DIM`; `TYPE` for an ill-formed op; `HOST` for one on the host for no rule's sake;
    /// `UNWITNESSED` for a form that Apple's compiler is not known to accept; `WRONG` for a wrong answer on the samples;
    /// `TOO-LARGE` for more weights than the engine maps.
    pub rule: String,
    /// How much it matters.
    pub severity: Severity,
    /// The chip that it holds for.
    pub chip: Chip,
    /// The layer or the value at fault, or else the function.
    pub name: String,
    /// The kind of op, such as `conv`.
    pub op: Option<String>,
    /// Its line in the MIL text, from 1.
    pub line: Option<usize>,
    /// What is wrong, or what was done about it.
    pub message: String,
    /// What to do.
    pub fix: String,
    /// Who saw this on which chip.
    pub evidence: Option<String>,
    /// The part of the message that is the same wherever the rule is met.
    pub(super) gist: String,
    /// The offset of the blob at fault, by which its line can be found.
    pub(super) blob: Option<u64>,
}

impl Finding {
    fn new(rule: &str, severity: Severity, chip: Chip, gist: String) -> Self {
        Self {
            rule: rule.into(),
            severity,
            chip,
            name: String::new(),
            op: None,
            line: None,
            message: gist.clone(),
            fix: String::new(),
            evidence: None,
            gist,
            blob: None,
        }
    }

    fn with_advice(self, rule: &rules::Rule) -> Self {
        Self { fix: rule.fix.into(), evidence: Some(rule.evidence.into()), ..self }
    }

    fn at(self, origin: &Origin, value: &str, op: Option<&str>) -> Self {
        let name = origin.scope.as_deref().unwrap_or(value).into();
        Self { name, line: origin.line, op: op.map(String::from), ..self }
    }

    fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.gist), ..self }
    }

    /// Sets the place, and begins the message with it.
    fn about_op(self, origin: &Origin, value: &str, op: &str) -> Self {
        let placed = self.at(origin, value, Some(op));
        let subject = format!("{op} `{}`", placed.name);
        placed.about(subject)
    }

    pub(super) fn of_rules(function: &Function, chip: Chip) -> Vec<Self> {
        rules::check(function, *chip.inner())
            .iter()
            .map(|broken| Self::of_rule(function, broken, chip))
            .collect()
    }

    pub(super) fn of_rule(function: &Function, broken: &rules::Finding, chip: Chip) -> Self {
        let rules::Finding { rule, value, op, origin, subject, .. } = broken;
        let severity =
            if broken.severity == rules::Severity::Error { Severity::Error } else { Severity::Warning };
        let name = value.map_or(&function.name, |value| &function[value].name);
        let finding = Self::new(rule.id, severity, chip, rule.statement.into());
        finding.with_advice(rule).at(origin, name, op.map(OpKind::name)).about(subject)
    }

    pub(super) fn of_type_fault(function: &Function, op: &Op, fault: &Error, chip: Chip) -> Self {
        let name = op.results.first().map_or(op.kind.name(), |&result| &function[result].name);
        Self::ill_formed(fault.to_string(), chip).about_op(&op.origin, name, op.kind.name())
    }

    fn ill_formed(message: String, chip: Chip) -> Self {
        let fix = "correct the op, its operands or the type that is declared for it".into();
        Self { fix, ..Self::new(TYPE, Severity::Error, chip, message) }
    }

    /// The finding in an error that is the model's fault: one about a rule, or about an op at a known line.
    pub(super) fn of_refusal(error: &Error, chip: Chip) -> Option<Self> {
        if error.kind() != ErrorKind::Input {
            return None;
        }
        let place = match error.place() {
            Some(place) => place.clone(),
            None => Place { complaint: error.message().clone(), ..Place::default() },
        };
        let gist = place.complaint.to_string();
        let finding = match rules::broken_by(error, *chip.inner()) {
            Some(rule) => Self::new(rule.id, Severity::Error, chip, gist).with_advice(rule),
            None if place.op.is_some() && place.origin.line.is_some() => Self::ill_formed(gist, chip),
            None => return None,
        };
        let finding = Self { blob: place.blob, ..finding };
        let value = place.value.as_deref().unwrap_or("main");
        Some(match place.op {
            Some(op) => finding.about_op(&place.origin, value, op.name()),
            None => finding.at(&place.origin, value, None),
        })
    }

    pub(super) fn of_wrong_answer(warning: String, chip: Chip) -> Self {
        let fix = "`anekit verify` gives the error of each layer, and the cause".into();
        Self { name: "main".into(), fix, ..Self::new(WRONG, Severity::Warning, chip, warning) }
    }

    pub(super) fn of_excess(plan: &Plan, chip: Chip, spelling: fn(&Setting) -> String) -> Option<Self> {
        let Excess { cause, ways_out } = Excess::of(plan, *chip.inner())?;
        Some(Self {
            name: "main".into(),
            fix: ways_out.spelt(spelling),
            evidence: Some(capacity::EVIDENCE.into()),
            ..Self::new(TOO_LARGE, Severity::Warning, chip, cause)
        })
    }

    /// A compiled folder with a refused form runs all the same, so this is only a note.
    pub(super) fn of_stored_refusal(refusal: &Refusal, chip: Chip) -> Self {
        let gist = format!("{refusal}, so the folder is lowered again from its graph when it is loaded");
        let finding = Self::new(refusal.rule.id, Severity::Note, chip, gist).with_advice(refusal.rule);
        Self {
            name: program_folder(refusal.program),
            fix: "compile the original model again".into(),
            ..finding
        }
    }

    /// The forms in a lowered plan that nobody has seen `chip` accept.
    pub(super) fn of_doubts(plan: &Plan, chip: Chip) -> Result<Vec<Self>> {
        let mut findings = Vec::new();
        for (index, source) in plan.programs.iter().enumerate() {
            let program = text::parse(&source.text)?;
            for Callee { name, trace, .. } in plan.functions(index) {
                let Some(function) = program.function(name) else { continue };
                let results = function.computations().filter_map(|op| op.results.first());
                let served: HashMap<_, _> = results.zip(&trace.ops).collect();
                for witness::Doubt { value, reason, evidence } in witness::doubts(function, *chip.inner()) {
                    let finding = Self {
                        fix: "run `anekit doctor --only forms` on a Mac, which tries every form".into(),
                        evidence: evidence.map(String::from),
                        ..Self::new(UNWITNESSED, Severity::Note, chip, reason)
                    };
                    // An older compiled folder does not record which layer an op serves.
                    findings.push(match value.and_then(|value| served.get(&value)) {
                        Some(SourceOp { value, origin, op }) => finding.about_op(origin, value, op),
                        None => Self { name: program_folder(index), ..finding }.about(program_folder(index)),
                    });
                }
            }
        }
        let mut seen = HashSet::new();
        findings.retain(|finding| seen.insert((finding.message.clone(), finding.line)));
        Ok(findings)
    }

    /// What lowering repaired, and what it left on the host.
    pub(super) fn of_plan(plan: &Plan, chip: Chip) -> Vec<Self> {
        let evidence: HashMap<_, _> = rules::all().map(|rule| (rule.id, rule.evidence)).collect();
        let note = |rule: &str, gist, fix: &str| Self {
            fix: fix.into(),
            evidence: evidence.get(rule).map(|&evidence| evidence.into()),
            ..Self::new(rule, Severity::Note, chip, gist)
        };
        let repaired = |Repair { value, op, origin, rule, action }: &Repair| {
            note(rule, format!("repaired, as {action}"), "none is needed").about_op(origin, value, op)
        };
        let on_host = |(HostOp { name, op, reason, rule }, made): (&HostOp, &Op)| {
            let rule = rule.as_deref().unwrap_or(HOST);
            let finding =
                note(rule, format!("stays on the host, because {reason}"), "none is needed: it runs in fp32");
            finding.about_op(&made.origin, name, op)
        };
        let mut findings = Vec::new();
        for entry in &plan.entries {
            for step in &entry.steps {
                if let Step::Host { function, ops } = step {
                    let made = plan.host_functions[*function].computations();
                    findings
                        .extend(ops.iter().zip(made.filter(|op| !op.kind.is(Class::Weight))).map(on_host));
                }
            }
            findings.extend(entry.repairs.iter().map(repaired));
        }
        // A language model's entries have the same layers.
        let mut seen = HashSet::new();
        findings.retain(|finding| seen.insert((finding.message.clone(), finding.line)));
        findings
    }
}

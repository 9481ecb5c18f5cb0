//! The forms that lowering may emit, and who has seen Apple's compiler accept each.
//!
//! The table is `data/forms.tsv`. An op needs a row for its arguments, and one for each class of shape that it falls
//! in. A witness on one chip counts for the others, until a report contradicts it: such a report is a
//! [rule](crate::rules).

mod classes;
mod samples;

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use anekit_mil::{Function, OpKind, ValueId};
pub use classes::{
    LARGEST_AVERAGE, LARGEST_DILATED_KERNEL, LARGEST_GROUPED_KERNEL, LARGEST_KERNEL, MOST_BRANCHES,
    MOST_DILATION, MOST_PADDING, MOST_STRIDE, MOST_TERMS, MOST_TERMS_BY_CONSTANT, SWAPS,
};
pub use samples::Samples;

use crate::Chip;
use crate::rules::{self, Graph};

const TABLE: &str = include_str!("../../data/forms.tsv");

/// An op, with one thing about it on which Apple's compiler may decide.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub op: OpKind,
    pub feature: Feature,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Feature {
    /// The names of its arguments, each with its kind unless it is a computed tensor or an attribute.
    Arguments(String),
    /// A class of shapes or of attributes.
    Class(String),
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.feature {
            Feature::Arguments(arguments) => write!(f, "{}({arguments})", self.op),
            Feature::Class(class) => write!(f, "{} with {class}", self.op),
        }
    }
}

pub struct Row {
    pub form: Form,
    /// Each source with its chips, as `data/README.md` explains. Empty if nobody has seen the form accepted.
    pub witnesses: &'static str,
    /// An op of this form, for [`Samples`].
    sample: &'static str,
}

/// The table, with a row for each of the ops that share a line.
pub fn rows() -> &'static [Row] {
    static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| TABLE.lines().skip(1).flat_map(parse).collect());
    &ROWS
}

fn parse(line: &'static str) -> impl Iterator<Item = Row> {
    let [ops, arguments, class, witnesses, sample] = line.split('\t').collect::<Vec<_>>()[..] else {
        panic!("a line of forms.tsv has five cells: {line}")
    };
    let feature =
        if class.is_empty() { Feature::Arguments(arguments.into()) } else { Feature::Class(class.into()) };
    ops.split(' ').map(move |op| Row {
        form: Form { op: OpKind::from_name(op), feature: feature.clone() },
        witnesses,
        sample,
    })
}

impl Form {
    pub fn row(&self) -> Option<&'static Row> {
        static INDEX: LazyLock<HashMap<&Form, &Row>> =
            LazyLock::new(|| rows().iter().map(|row| (&row.form, row)).collect());
        INDEX.get(self).copied()
    }
}

/// Every form in a program for the engine, with the result of the op that has it. Its weights need not be loaded.
pub fn forms(function: &Function) -> Vec<(ValueId, Form)> {
    let graph = Graph::new(function);
    let mut forms = Vec::new();
    for op in &function.body.ops {
        let Some(&result) = op.results.first() else { continue };
        let features = classes::features(graph.site(op));
        forms.extend(features.into_iter().map(|feature| (result, Form { op: op.kind, feature })));
    }
    forms
}

/// A form that a chip is not known to accept.
pub struct Doubt {
    /// The result of the op that has it.
    pub value: Option<ValueId>,
    pub reason: String,
    /// The report against it, if there is one.
    pub evidence: Option<&'static str>,
}

/// The forms in a program that have no witness, or whose witnesses a report on this chip contradicts.
pub fn doubts(function: &Function, chip: Chip) -> Vec<Doubt> {
    let mut doubts = Vec::new();
    for (value, form) in forms(function) {
        let reason = match form.row() {
            Some(row) if !row.witnesses.is_empty() => continue,
            Some(_) => format!("nobody is known to have compiled {form}"),
            None => format!("{form} is not in the table of witnessed forms"),
        };
        doubts.push(Doubt { value: Some(value), reason, evidence: None });
    }
    for rules::Finding { rule, severity, value, .. } in rules::objections(function, chip) {
        if severity == rules::Severity::Warning {
            let reason = format!("{} ({})", rule.statement, rule.id);
            doubts.push(Doubt { value, reason, evidence: Some(rule.evidence) });
        }
    }
    doubts
}

//! File tests: each graph in `tests/fixtures/lowering` beside what Apple's compiler would get for it, chip by chip.
//!
//! `INSTA_UPDATE=always cargo test -p anekit-compiler --test lowering` writes the `.snap` files again. The weight files
//! are left out on purpose, so that seeded numbers stand in.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anekit_compiler::plan::HostOp;
use anekit_compiler::witness::{self, Samples};
use anekit_compiler::{Chip, Plan, PlanOptions, passes, plan, rules, written};
use anekit_mil::{Function, Program, text};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/lowering");
/// The graphs that need a form without a witness.
const UNWITNESSED: [&str; 2] = ["conv-deep-groups", "matmul-many"];

fn chips() -> impl Iterator<Item = Chip> {
    (1..=Chip::LATEST_GENERATION).map(Chip::base)
}

fn graphs() -> Vec<PathBuf> {
    let files = std::fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "mil")).collect()
}

fn name(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

/// The start of a name says that the graph is part of a training step, or of a language model's layer.
fn plans(path: &Path) -> Vec<Plan> {
    let program = anekit_formats::coreml::open_for_analysis(path).unwrap().program;
    let mut function = passes::fix_shapes(&program.functions[0], &[]).unwrap();
    if name(path).starts_with("layer-") {
        for op in function.body.ops.iter_mut() {
            op.origin.layer = Some(0);
        }
    }
    let training = name(path).starts_with("training-");
    let options = |chip| PlanOptions { force_engine: true, training, ..PlanOptions::new(chip) };
    chips().map(|chip| plan(std::slice::from_ref(&function), &options(chip)).unwrap()).collect()
}

fn functions(plan: &Plan) -> impl Iterator<Item = Function> {
    plan.programs.iter().flat_map(|program| text::parse(&program.text).unwrap().functions)
}

fn describe(plan: &Plan) -> String {
    let mut description = String::new();
    for op in plan.entries[0].host_ops() {
        writeln!(description, "On the host: {}, because {}", op.op, op.reason).unwrap();
    }
    for program in &plan.programs {
        let digest = blake3::hash(&program.weights).to_hex();
        writeln!(description, "{}Weights: {} bytes, {}", program.text, program.weights.len(), &digest[..16])
            .unwrap();
    }
    description
}

/// Each distinct lowering, under the chips that get it.
fn listing(plans: &[Plan]) -> String {
    let mut families: Vec<(String, String)> = Vec::new();
    for plan in plans {
        let description = describe(plan);
        match families.iter_mut().find(|(_, known)| *known == description) {
            Some((chips, _)) => write!(chips, " {}", plan.chip).unwrap(),
            None => families.push((plan.chip.to_string(), description)),
        }
    }
    families.iter().map(|(chips, description)| format!("=== {chips}\n{description}")).collect()
}

#[test]
fn each_graph_lowers_to_its_file_in_forms_that_the_table_has() {
    let mut emitted = HashSet::new();
    for path in graphs() {
        let name = name(&path);
        let plans = plans(&path);
        insta::with_settings!({snapshot_path => FOLDER, prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!(name, listing(&plans));
        });
        for plan in &plans {
            for op in plan.entries[0].host_ops() {
                assert_eq!(op.rule.as_deref(), Some("R-DIM"), "{name}: {}", op.reason);
            }
            for function in functions(plan) {
                let doubts: Vec<_> =
                    witness::doubts(&function, plan.chip).into_iter().map(|doubt| doubt.reason).collect();
                assert_eq!(
                    !doubts.is_empty(),
                    UNWITNESSED.contains(&name),
                    "{name} on {}: {doubts:?}",
                    plan.chip
                );
                emitted.extend(witness::forms(&function).into_iter().map(|(_, form)| form));
            }
        }
    }
    // The ops that share a line of the table share their lowering too.
    let is_shown = |row: &witness::Row| emitted.iter().any(|form| form.feature == row.form.feature);
    let unused: Vec<_> =
        witness::rows().iter().filter(|row| !is_shown(row)).map(|row| row.form.to_string()).collect();
    assert!(unused.is_empty(), "no graph shows {unused:#?}");
}

#[test]
fn each_sample_has_the_form_of_its_row_and_breaks_no_rule() {
    for row in witness::rows() {
        for chip in chips() {
            let samples = Samples::new(&[row], chip).unwrap_or_else(|error| panic!("{}: {error}", row.form));
            let function =
                &text::parse(&written(Program::new(vec![samples.function])).text).unwrap().functions[0];
            let forms: Vec<_> = witness::forms(function).into_iter().map(|(_, form)| form).collect();
            assert!(forms.contains(&row.form), "{}: {forms:?}", row.form);
            assert!(forms.iter().all(|form| form.row().is_some()), "{}: {forms:?}", row.form);
            rules::enforce(function, chip).unwrap();
        }
    }
}

#[test]
fn each_witness_is_a_credited_source_with_its_chips() {
    let credits = include_str!("../data/README.md");
    let mut forms = HashSet::new();
    for row in witness::rows() {
        assert!(forms.insert(&row.form), "{} has two rows", row.form);
        for witness in row.witnesses.split_terminator("; ") {
            let (source, chips) = witness.split_once(' ').unwrap();
            assert!(credits.contains(&format!("| `{source}` |")), "{witness}");
            assert!(chips.split(' ').all(|chip| chip.parse::<Chip>().is_ok()), "{witness}");
        }
    }
}

#[test]
fn forms_that_were_refused_or_never_tried_have_no_row() {
    let half = "tensor<fp16, [1, 2, 4, 16]>";
    let integers = |list: &str| format!("tensor<int32, [{}]>([{list}])", list.split(',').count());
    for op in [
        "log(x = x)".to_string(),
        "real_div(x = fp16(1), y = x)".into(),
        "add(x = x, y = fp16(-inf))".into(),
        "softmax(x = x, axis = int32(-2))".into(),
        format!("reverse(x = x, axes = {})", integers("1")),
        format!("tile(x = x, reps = {})", integers("1, 1, 1, 1")),
    ] {
        let program = format!("program(1.3) {{ func main<ios18>({half} x) {{ {half} y = {op}; }} -> (y); }}");
        let forms = witness::forms(&text::parse(&program).unwrap().functions[0]);
        assert!(forms.iter().any(|(_, form)| form.row().is_none()), "{op}");
    }
}

/// The content of each fenced block of `docs/lowering.md` that is in this language.
fn manual_blocks(language: &str) -> Vec<String> {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/lowering.md")).unwrap();
    let fence = format!("```{language}\n");
    let starts = manual.split(&fence).skip(1);
    starts.map(|rest| rest.split_once("```").unwrap().0.to_string()).collect()
}

/// A program's ops as the manual shows them, without the lines of constants and the `name` attributes.
fn abridged(program: &str) -> String {
    let mut lines = String::new();
    for line in program.lines().map(str::trim).filter(|line| !line.contains("= const()")) {
        if let Some((op, _)) = line.split_once("[name = ") {
            writeln!(lines, "    {op};").unwrap();
        } else if line.starts_with("func ") || line.starts_with("} ->") {
            writeln!(lines, "{line}").unwrap();
        }
    }
    lines
}

#[test]
fn the_manual_shows_its_example_as_it_is_lowered() {
    let [graph, lowered] = &manual_blocks("mil")[..] else { panic!("the manual has a graph and a program") };
    let function = passes::fix_shapes(&text::parse(graph).unwrap().functions[0], &[]).unwrap();
    let plan = plan(&[function], &PlanOptions::new(Chip::base(4))).unwrap();
    let program = &plan.programs[0].text;
    let steps = serde_json::to_value(&plan.entries[0].steps).unwrap();
    assert!(*lowered == abridged(program), "the program is:\n{}", abridged(program));
    let shown: serde_json::Value = serde_json::from_str(&manual_blocks("json")[0]).unwrap();
    assert!(shown == steps, "the steps are:\n{steps:#}");
}

#[test]
fn a_host_op_that_was_stored_without_its_rule_keeps_it() {
    let rule = |reason: &str| {
        let stored = serde_json::json!({"name": "y", "op": "tan", "reason": reason});
        serde_json::from_value::<HostOp>(stored).unwrap().rule
    };
    assert_eq!(rule("the engine has no tan (R-OP)").as_deref(), Some("R-OP"));
    assert_eq!(rule("it would need tile(reps, x)"), None);
}

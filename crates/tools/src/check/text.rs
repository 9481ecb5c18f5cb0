//! A model's MIL text: the faults that would keep it from loading, and its lines for showing.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anekit_formats::{files, output};
use anekit_mil::{self as mil, Context, Function, Program, Result};
use anekit_tasks::internal::ReadOptions;

use super::Finding;
use crate::{Chip, Options};

#[derive(Clone, Debug)]
pub struct Text {
    pub path: PathBuf,
    lines: Vec<String>,
    program: Result<Program>,
    /// The line that declares each function, by its name and by the names of its inputs.
    declarations: HashMap<String, usize>,
}

/// A program with a fault gets a report without its weights being read. They are inputs all the same, even if the
/// text does not parse.
fn note_weight_files(path: &Path, text: &str) {
    let names: BTreeSet<_> =
        text.split('"').filter_map(|string| mil::blob::relative_path(string).ok()).collect();
    for name in names.iter() {
        output::note_input(&path.with_file_name(name));
    }
}

impl Text {
    /// The text of a model that is MIL text, or a folder with one.
    pub fn of_model(model: &Path) -> Result<Option<Self>> {
        let path = if model.is_dir() { model.join("model.mil") } else { model.into() };
        if !path.is_file() || path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("mil"))
        {
            return Ok(None);
        }
        let text = files::read_text(&path)?;
        note_weight_files(&path, &text);
        let lines = text.lines().map(String::from).collect();
        let program = mil::text::parse(&text);
        let mut declarations = HashMap::new();
        let headers = (1..).zip(text.lines()).filter(|(_, line)| line.trim_start().starts_with("func "));
        for (function, (line, _)) in program.iter().flat_map(|program| &program.functions).zip(headers) {
            for name in
                function.body.inputs.iter().map(|&input| &function[input].name).chain([&function.name])
            {
                declarations.entry(name.clone()).or_insert(line);
            }
        }
        Ok(Some(Self { path, lines, program, declarations }))
    }

    /// Every ill-formed op, where loading would name only a few. If there is one, also what the rules say of
    /// the program as it is, since the check can go no further.
    pub fn faults(&self, chip: Chip, options: &Options) -> Result<Vec<Finding>> {
        let program = match &self.program {
            Ok(program) => program,
            Err(error) => {
                let finding = Finding::of_refusal(error, chip).ok_or_else(|| error.clone());
                return Ok(vec![finding.at(|| self.path.display())?]);
            }
        };
        let only = || if let [only] = &program.functions[..] { Some(only) } else { None };
        let chosen = options.chosen_function().map(|name| program.function(name));
        let Some(function) = chosen.unwrap_or_else(|| program.function("main").or_else(only)) else {
            return Ok(Vec::new());
        };
        let mut findings = type_faults(function, chip, options.is_as_is());
        if !findings.is_empty() {
            let is_about_shape = |finding: &Finding| finding.rule == "R-GROUPS";
            let broken = Finding::of_rules(function, chip).into_iter();
            findings.extend(broken.filter(|finding| options.is_as_is() || is_about_shape(finding)));
        }
        Ok(findings)
    }

    /// Finds a line for what has no op: an input, the whole function, or a blob.
    pub fn locate(&self, finding: &mut Finding) {
        if finding.line.is_some() {
            return;
        }
        if let Some(offset) = finding.blob {
            let ending = format!("({offset}))");
            let names_it = |line: &String| line.contains("BLOBFILE") && line.contains(&ending);
            finding.line = self.lines.iter().position(names_it).map(|index| index + 1);
        } else if finding.op.is_none() {
            finding.line = self.declarations.get(&finding.name).copied();
        }
    }

    pub fn line(&self, number: usize) -> Option<&str> {
        Some(self.lines.get(number.checked_sub(1)?)?.trim())
    }
}

fn type_faults(function: &Function, chip: Chip, as_is: bool) -> Vec<Finding> {
    let fault = |op: &mil::Op| {
        // As it is, an op that we do not know has a rule to answer to. Lowering resolves some with blocks.
        let known = mil::ops::Call::new(function, op).definition().map(drop);
        let checked = if as_is || !op.blocks.is_empty() { Ok(()) } else { known };
        let fault = checked.and_then(|()| mil::check_types(function, op)).err()?;
        Some(Finding::of_type_fault(function, op, &fault, chip))
    };
    function.computations().filter_map(fault).collect()
}

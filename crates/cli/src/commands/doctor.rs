//! `anekit doctor`.

use std::ffi::OsString;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anekit::doctor::{self, Check, Class, Status, Survey};
use serde_json::json;

use crate::console::{print, print_line, say};
use crate::failure::{Failure, Outcome};
use crate::settings::Settings;

/// Makes a child run one experiment, with the flags that its parent was given.
const EXPERIMENT: &str = "ANEKIT_DOCTOR_EXPERIMENT";

#[derive(clap::Args)]
pub struct Arguments {
    /// List the framework's classes and methods, in place of the experiments
    #[arg(long, conflicts_with = "only")]
    classes: bool,
    /// Run only these experiments
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = clap::builder::PossibleValuesParser::new(doctor::experiments()))]
    only: Vec<String>,
    /// Also write the report to this file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(arguments: Arguments, settings: &Settings, command_line: &[OsString]) -> Outcome {
    if let Ok(name) = std::env::var(EXPERIMENT) {
        return print_line(json!(doctor::experiment(&name, &settings.options())?));
    }
    let output = crate::output::claim(arguments.output.as_deref(), "--output", &[])?;
    let mut survey = doctor::survey(&settings.options())?;
    let classes = if arguments.classes { doctor::classes().unwrap_or_default() } else { Vec::new() };
    if survey.can_experiment && !arguments.classes && settings.device != anekit::Device::Cpu {
        for name in doctor::experiments()
            .filter(|name| arguments.only.is_empty() || arguments.only.iter().any(|only| only == name))
        {
            say(format_args!("running {name}"));
            let check = in_child(name, command_line)
                .map_err(|error| Failure::System(format!("cannot start the experiment {name}: {error}")))?;
            survey.checks.push(check);
        }
    }

    let report = report(&survey, &classes);
    if let Some(file) = &output {
        file.write(report.as_bytes())?;
    }
    if settings.json {
        let mut object = json!(survey);
        object["version"] = env!("CARGO_PKG_VERSION").into();
        if arguments.classes {
            object["classes"] = json!(classes);
        }
        print_line(object)?;
    } else {
        print(report)?;
    }
    // Having no engine is an answer. Having one that misbehaves, or a changed interface, is a no.
    let is_wrong = |check: &Check| {
        matches!(check.status, Status::Failed | Status::Crashed)
            && (check.name != "engine" || survey.can_experiment)
    };
    if survey.checks.iter().any(is_wrong) { Err(Failure::AnswerIsNo) } else { Ok(()) }
}

/// An experiment that can take long stops itself: `forms` after ten minutes, and the others after one.
fn time_limit(experiment: &str) -> Duration {
    Duration::from_secs(if experiment == "forms" { 900 } else { 120 })
}

fn in_child(name: &str, command_line: &[OsString]) -> std::io::Result<Check> {
    let mut output = tempfile::tempfile()?;
    let mut errors = tempfile::tempfile()?;
    let mut child = std::process::Command::new(&command_line[0])
        .args(&command_line[1..])
        .env(EXPERIMENT, name)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(errors.try_clone()?)
        .spawn()?;
    let started = Instant::now();
    let ending = loop {
        if let Some(status) = child.try_wait()? {
            break format!("it ended with {status}");
        } else if started.elapsed() > time_limit(name) {
            child.kill().and_then(|()| child.wait())?;
            break format!("it was stopped after {:?}", time_limit(name));
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    let output = read_back(&mut output)?;
    let errors = read_back(&mut errors)?;
    let last_words: String = errors.lines().last().unwrap_or_default().chars().take(300).collect();
    Ok(serde_json::from_str(&output)
        .unwrap_or_else(|_| Check::new(name, Status::Crashed, format!("{ending} {last_words}").trim())))
}

fn read_back(file: &mut File) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Markdown that also reads well in a terminal.
fn report(survey: &Survey, classes: &[Class]) -> String {
    let mut text = format!(
        "# anekit {} on {} {}\n\n",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
        std::env::consts::ARCH
    );
    let mut line = |line: std::fmt::Arguments| writeln!(text, "{line}").expect("a string takes any text");
    match &survey.reason {
        None => line(format_args!("The Neural Engine is available.\n")),
        Some(reason) => line(format_args!("The Neural Engine is not available: {reason}.\n")),
    }
    if survey.machine.chip.is_some() {
        for (name, value) in json!(survey.machine).as_object().into_iter().flatten() {
            let value =
                if value.is_null() { "unavailable".into() } else { value.to_string().replace('"', "") };
            line(format_args!("- {}: {value}", name.replace('_', " ")));
        }
    }
    if survey.checks.len() > 1 {
        line(format_args!("\n```"));
        for Check { name, status, detail, .. } in &survey.checks {
            line(format_args!("{:<8}{name}: {detail}", format!("{status:?}").to_lowercase()));
        }
        for Class { name, methods, .. } in classes {
            line(format_args!("\n{name}"));
            methods.iter().for_each(|method| line(format_args!("    {method}")));
        }
        line(format_args!("```"));
    }
    text
}

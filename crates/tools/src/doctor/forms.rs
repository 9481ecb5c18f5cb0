//! Tries every form that lowering can emit on this Mac's compiler, and compares its numbers with the exact ones.
//!
//! A process only has so many compiles, and each failure costs a wait. So many forms share a program, and only a
//! program that fails is halved.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anekit_apple::Limits;
use anekit_compiler::Chip;
use anekit_compiler::witness::{self, Row, Samples};
use anekit_mil::device::Engine;
use anekit_mil::{Fault, Result};
use anekit_runtime::any::AnyEngine;
use anekit_tasks::internal::ReadOptions;

use super::Status::{Failed, Noted, Passed};
use super::experiments::Finding;
use super::programs::{Sample, open};
use crate::Options;

const FORMS_PER_PROGRAM: usize = 24;
const PATIENCE: Duration = Duration::from_secs(600);
/// A share of an output's largest element, above what tables and sums lose and far below a wrong form's error.
const TOLERANCE: f32 = 0.02;

pub fn run(options: &Options) -> Finding {
    let engine = open(options, options.settings().for_apple())?;
    let chip = options.settings().chosen_chip();
    let mut trusted = Vec::new();
    let mut doubted = Vec::new();
    for row in witness::rows() {
        let is_doubted = !witness::doubts(&Samples::new(&[row], chip)?.function, chip).is_empty();
        if is_doubted { &mut doubted } else { &mut trusted }.push(row);
    }
    // The forms in doubt are the likeliest to fail, so each is alone. Halves wait until every form has had a turn.
    let mut programs: VecDeque<_> = trusted.chunks(FORMS_PER_PROGRAM).chain(doubted.chunks(1)).collect();
    let mut faults = Vec::new();
    let mut compiled = 0;
    let budget = Limits::current()?.compiles;
    let started = Instant::now();
    while anekit_apple::usage().compiles < budget
        && started.elapsed() < PATIENCE
        && let Some(rows) = programs.pop_front()
    {
        compiled += 1;
        match errors(&engine, rows, chip) {
            Ok(errors) => {
                let wrong = rows.iter().zip(errors).filter(|(_, error)| *error > TOLERANCE);
                faults.extend(wrong.map(|(&row, error)| (row, format!("is off by {:.0}%", 100.0 * error))));
            }
            Err(error) if error.fault() == Some(Fault::Full) => return Err(error),
            Err(error) if rows.len() == 1 => faults.push((rows[0], format!("fails ({error})"))),
            Err(_) => programs.extend(rows.chunks(rows.len().div_ceil(2))),
        }
    }
    let unsettled: Vec<_> = programs.into_iter().flatten().map(|row| row.form.to_string()).collect();
    let right = witness::rows().len() - faults.len() - unsettled.len();
    let mut detail =
        format!("{right} of {} forms compile and are right, in {compiled} programs", witness::rows().len());
    let is_doubted = |row: &Row| doubted.iter().any(|doubted| doubted.form == row.form);
    for (row, fault) in &faults {
        let remark = if is_doubted(row) { ", which was in doubt," } else { "" };
        detail += &format!("; {}{remark} {fault}", row.form);
    }
    if !unsettled.is_empty() {
        detail += &format!("; the compiles or the time ran out before settling {}", unsettled.join(", "));
    }
    let status = if !unsettled.is_empty() || faults.iter().any(|(row, _)| !is_doubted(row)) {
        Failed
    } else if faults.is_empty() {
        Passed
    } else {
        Noted
    };
    Ok((status, detail))
}

/// Runs one program of these rows. Gives each one's largest error, over the largest element of its exact result.
fn errors(engine: &AnyEngine, rows: &[&Row], chip: Chip) -> Result<Vec<f32>> {
    let Samples { function, inputs, outputs } = Samples::new(rows, chip)?;
    let sample = Sample::of(vec![function]);
    let errors = sample.errors(engine, &engine.load(&sample.source)?, |port| inputs[&port.name].clone())?;
    Ok(outputs.iter().map(|output| errors[output]).collect())
}

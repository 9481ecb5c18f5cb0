//! Fits the constants to `data/measurements.csv`, and cross-validates the result.
//!
//! `ANEKIT_REFIT=1 cargo test -p anekit-compiler --lib fit -- --nocapture` rewrites `data/fitted.csv` and
//! prints the errors. Without the variable, the test checks that the file is what the fit gives.

mod measurements;
mod programs;

use std::collections::BTreeSet;

use measurements::Measurement;

use super::Machine;
use super::constants::{Constants, GENERATIONS, INTERVAL_NAMES, PerChip, fitted_interval, priors};

const FOLDS: usize = 10;
const ITERATIONS: usize = 20;
/// How far two timings of the same work commonly lie apart, as a log ratio.
const NOISE: f64 = 0.07;
/// Shortens each step, which the kinks in the model would otherwise make overshoot.
const DAMPING: f64 = 3.0;

/// The log ratios of prediction to measurement: every time, then every power.
fn residuals(logs: &[f64], rows: &[&Measurement]) -> Vec<f64> {
    let constants = Constants(logs.iter().map(|log| log.exp()).collect());
    let machines: Vec<_> = rows.iter().map(|row| (row, Machine::with(&constants, row.chip))).collect();
    let times = machines.iter().map(|(row, machine)| row.predicted_ms(machine) / row.ms);
    let powers = machines
        .iter()
        .filter_map(|(row, machine)| row.watts.map(|watts| row.predicted_watts(machine) / watts));
    times.chain(powers).map(f64::ln).collect()
}

/// Gauss-Newton from the priors, with Cauchy weights so that one odd timing does not bend the rest.
fn fit(rows: &[&Measurement]) -> Vec<f64> {
    const NUDGE: f64 = 1e-4;
    let priors = priors();
    let mut logs: Vec<_> = priors.iter().map(|prior| prior.mean).collect();
    for _ in 0..ITERATIONS {
        let errors = residuals(&logs, rows);
        let slope = |unknown: usize| {
            let mut nudged = logs.clone();
            nudged[unknown] += NUDGE;
            residuals(&nudged, rows)
                .iter()
                .zip(&errors)
                .map(|(after, before)| (after - before) / NUDGE)
                .collect()
        };
        let slopes: Vec<Vec<f64>> = (0..logs.len()).map(slope).collect();
        let weights: Vec<_> =
            errors.iter().map(|error| 1.0 / (NOISE * NOISE + error * error / 2.0)).collect();
        let dot = |left: &[f64], right: &[f64]| -> f64 {
            (0..weights.len()).map(|row| weights[row] * left[row] * right[row]).sum()
        };
        let equation = |unknown: usize| {
            let precision = priors[unknown].deviation.powi(-2);
            let mut terms: Vec<_> = slopes.iter().map(|other| dot(&slopes[unknown], other)).collect();
            terms[unknown] += precision + DAMPING;
            terms.push(dot(&slopes[unknown], &errors) + precision * (logs[unknown] - priors[unknown].mean));
            terms
        };
        let step = solve((0..logs.len()).map(equation).collect());
        for (log, step) in logs.iter_mut().zip(step) {
            *log -= 0.7 * step;
        }
    }
    logs
}

/// Solves a positive definite system, whose rows each end with their right-hand side.
fn solve(mut rows: Vec<Vec<f64>>) -> Vec<f64> {
    for pivot in 0..rows.len() {
        let unit: Vec<_> = rows[pivot].iter().map(|term| term / rows[pivot][pivot]).collect();
        for row in &mut rows {
            let factor = row[pivot];
            for (term, unit) in row.iter_mut().zip(&unit) {
                *term -= factor * unit;
            }
        }
        rows[pivot] = unit;
    }
    rows.iter().map(|row| row[row.len() - 1]).collect()
}

/// The residuals of the times and of the powers, each predicted by a fit that saw its workload on no chip.
fn cross_validate(all: &[Measurement]) -> [Vec<f64>; 2] {
    let workloads: Vec<_> = BTreeSet::from_iter(all.iter().map(|row| &row.workload)).into_iter().collect();
    let mut times = Vec::new();
    let mut powers = Vec::new();
    for fold in 0..FOLDS {
        let is_held_out =
            |row: &&Measurement| workloads.binary_search(&&row.workload).unwrap() % FOLDS == fold;
        let (held_out, rest): (Vec<_>, Vec<_>) = all.iter().partition(is_held_out);
        let mut errors = residuals(&fit(&rest), &held_out);
        powers.extend(errors.split_off(held_out.len()));
        times.extend(errors);
    }
    println!("{} timings of {} workloads, {} with power", times.len(), workloads.len(), powers.len());
    [times, powers]
}

fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).ceil() as usize]
}

fn print_chips(constants: &Constants) {
    for (generation, is_base) in
        (1..=GENERATIONS as u8).flat_map(|generation| [(generation, true), (generation, false)])
    {
        let quantities = [PerChip::DispatchMs, PerChip::Tflops, PerChip::StreamGbPerS, PerChip::CopyGbPerS];
        let values = quantities.map(|quantity| constants.per_chip(quantity, generation, is_base));
        println!("M{generation}{}: {quantities:?} = {values:.3?}", if is_base { "" } else { " Pro" });
    }
}

#[test]
fn the_fit_is_repeatable_and_predicts_workloads_that_it_has_not_seen() {
    let all = measurements::steady();
    let constants = Constants(fit(&all.iter().collect::<Vec<_>>()).iter().map(|log| log.exp()).collect());
    print_chips(&constants);
    let [times, powers] = cross_validate(&all);
    let error = |logs: &[f64], share| quantile(logs.iter().map(|log| (log.exp() - 1.0).abs()), share);
    for (name, logs) in [("time", &times), ("power", &powers)] {
        println!("{name}: median error {:.3}, nine in ten within {:.3}", error(logs, 0.5), error(logs, 0.9));
    }
    assert!(error(&times, 0.5) <= 0.06 && error(&times, 0.9) <= 0.25);

    let interval = [0.05, 0.95].map(|share| quantile(times.iter().map(|log| (-log).exp()), share));
    let values = constants.0.iter().chain(&interval);
    let names = priors().into_iter().map(|prior| prior.name).chain(INTERVAL_NAMES.map(String::from));
    if std::env::var_os("ANEKIT_REFIT").is_some() {
        let lines: String = names.zip(values).map(|(name, value)| format!("{name},{value:.4}\n")).collect();
        return std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/data/fitted.csv"), lines).unwrap();
    }
    let stored = Constants::fitted().0.iter().copied().chain(fitted_interval());
    for ((name, value), stored) in names.zip(values).zip(stored) {
        assert!(
            (value / stored - 1.0).abs() < 0.02,
            "{name} fits as {value}, not {stored}; set ANEKIT_REFIT=1"
        );
    }
}

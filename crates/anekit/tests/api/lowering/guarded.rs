//! One loaded random graph, given inputs of every size.

use anekit::{Model, Placement, Result, Tensor};
use rand::seq::SliceRandom;

use super::{CHIPS, Case, cpu, seeds, sim};

fn error(actual: &Tensor, expected: &Tensor) -> f64 {
    let (actual, expected) = (actual.to_f64(), expected.to_f64());
    let apart: f64 = actual.iter().zip(&expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    if apart == 0.0 { 0.0 } else { (apart / expected.iter().map(|x| x * x).sum::<f64>()).sqrt() }
}

#[derive(Debug, Default)]
struct Tally {
    calls: usize,
    warned: usize,
    on_engine: usize,
    /// Of the calls with new numbers of a size that the graph had met.
    familiar: usize,
    familiar_checked: usize,
    wrong: Vec<String>,
}

impl Case {
    fn draw(&mut self, size: f32) -> Vec<(String, Tensor)> {
        let inputs = self.inputs.clone();
        inputs.into_iter().map(|(name, tensor)| (name, self.tensor(tensor.shape(), size))).collect()
    }
}

fn try_every_size(seed: u64, tally: &mut Tally) -> Result<()> {
    let (mut case, values) = Case::chain(seed)?;
    case.graph.output("y", values[6])?;
    let placement = if seed.is_multiple_of(2) { Placement::Auto } else { Placement::Engine };
    let options = sim(CHIPS[seed as usize / 2 % CHIPS.len()]).placement(placement).cache(false);
    let mut model = Model::from_graph(&case.graph, &options)?;
    let mut reference = Model::from_graph(&case.graph, &cpu())?;
    let mut sizes: Vec<_> = (-6..=6).map(|power| 10f32.powi(power)).collect();
    sizes.shuffle(&mut case.random);
    let first: Vec<_> = sizes.iter().map(|&size| case.draw(size)).collect();
    let fresh: Vec<_> = sizes.iter().map(|&size| case.draw(size)).collect();
    for (round, calls) in [&first, &first, &fresh].into_iter().enumerate() {
        for (call, size) in calls.iter().zip(&sizes) {
            let inputs: Vec<_> = call.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
            let outputs = model.run(&inputs)?;
            let error = error(&outputs["y"], &reference.run(&inputs)?["y"]);
            let context = format!("seed {seed}, round {round}, size {size:e}");
            if error.total_cmp(&0.05).is_gt() && outputs.warnings().is_empty() {
                tally.wrong.push(format!("{context}: {error:.3} off"));
            }
            assert!(round != 1 || !outputs.was_checked(), "{context} ran on the CPU twice");
            tally.calls += 1;
            tally.warned += usize::from(!outputs.warnings().is_empty());
            tally.on_engine += usize::from(outputs.engine_mac_fraction() > 0.0);
            tally.familiar += usize::from(round == 2);
            tally.familiar_checked += usize::from(round == 2 && outputs.was_checked());
        }
    }
    Ok(())
}

#[test]
fn no_call_is_wrong_without_a_warning_and_none_is_checked_twice() -> Result<()> {
    let mut tally = Tally::default();
    for seed in 0..seeds(60) {
        try_every_size(seed, &mut tally)?;
    }
    println!("{tally:#?}");
    assert!(tally.wrong.is_empty(), "{tally:#?}");
    // Warning of everything, checking everything or leaving the engine would meet the rest.
    assert!(tally.warned * 20 < tally.calls && tally.familiar_checked * 10 < tally.familiar, "{tally:#?}");
    assert!(tally.on_engine * 2 > tally.calls, "{tally:#?}");
    Ok(())
}

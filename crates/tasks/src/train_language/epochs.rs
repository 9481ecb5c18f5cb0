//! The order in which a run meets its data, when it meets all of it once in each epoch.
//!
//! A resumed run works this out again from its seed, so the order must never change.

use std::collections::BTreeSet;

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::settings::Recipe;
use super::tokens::Span;

/// The spans that share one sequence.
pub type Sequence = Vec<Span>;

pub struct Epochs {
    spans: Vec<Span>,
    /// The epoch that was last asked for, from 0, and the steps before it.
    number: usize,
    steps_before: usize,
    sequences: Vec<Sequence>,
}

impl Epochs {
    /// There must be a span, and each must fit a sequence.
    pub fn new(spans: Vec<Span>, recipe: &Recipe) -> Self {
        Self { sequences: shuffle_and_pack(&spans, recipe, 0), spans, number: 0, steps_before: 0 }
    }

    /// How many steps the first `count` epochs take. Each packs differently, so their lengths may differ.
    pub fn steps(&self, recipe: &Recipe, count: usize) -> usize {
        (0..count).map(|number| steps_for(&shuffle_and_pack(&self.spans, recipe, number), recipe)).sum()
    }

    /// The sequences of a step, which is no earlier than the last that was asked for. An epoch's last may have fewer.
    pub fn step(&mut self, recipe: &Recipe, step: usize) -> Vec<Sequence> {
        while step > self.steps_before + steps_for(&self.sequences, recipe) {
            self.steps_before += steps_for(&self.sequences, recipe);
            self.number += 1;
            self.sequences = shuffle_and_pack(&self.spans, recipe, self.number);
        }
        let first = (step - self.steps_before - 1) * recipe.step_sequences();
        self.sequences[first..].iter().take(recipe.step_sequences()).cloned().collect()
    }
}

fn steps_for(sequences: &[Sequence], recipe: &Recipe) -> usize {
    sequences.len().div_ceil(recipe.step_sequences())
}

fn shuffle_and_pack(spans: &[Span], recipe: &Recipe, epoch: usize) -> Vec<Sequence> {
    let mut random = ChaCha8Rng::seed_from_u64(recipe.seed);
    random.set_stream(epoch as u64);
    let sequences = pack(&shuffled(spans.to_vec(), &mut random), recipe.sequence);
    // Packing moves the short spans towards the start.
    shuffled(sequences, &mut random)
}

/// A library's shuffle may give another order in its next version.
fn shuffled<T>(items: Vec<T>, random: &mut ChaCha8Rng) -> Vec<T> {
    let mut keyed: Vec<_> = items.into_iter().map(|item| (random.next_u64(), item)).collect();
    keyed.sort_by_key(|(key, _)| *key);
    keyed.into_iter().map(|(_, item)| item).collect()
}

/// Puts each span into the fullest sequence of this `length` that has room for it.
pub fn pack(spans: &[Span], length: usize) -> Vec<Sequence> {
    let mut sequences: Vec<Sequence> = Vec::new();
    // The room that each sequence has left, and its index.
    let mut open = BTreeSet::new();
    for &span in spans {
        let fullest = open.range((span.width(), 0)..).next().copied();
        let (room, index) = fullest.unwrap_or((length, sequences.len()));
        if fullest.is_none() {
            sequences.push(Vec::new());
        }
        sequences[index].push(span);
        open.remove(&(room, index));
        open.insert((room - span.width(), index));
    }
    sequences
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_has_every_span_once_in_an_order_of_its_own() {
        let spans: Vec<_> = (0..100).map(|start| Span { start, length: 2 + start as usize % 31 }).collect();
        let recipe = Recipe { sequence: 32, batch: 2, accumulate: 2, ..Recipe::default() };
        let mut epochs = Epochs::new(spans.clone(), &recipe);
        let mut orders = BTreeSet::new();
        for epoch in 0..3 {
            let mut order = Vec::new();
            for step in epochs.steps(&recipe, epoch) + 1..=epochs.steps(&recipe, epoch + 1) {
                let starts = |sequences: Vec<Sequence>| -> Vec<_> {
                    assert!(
                        sequences.iter().all(|one| one.iter().map(|span| span.width()).sum::<usize>() <= 32)
                    );
                    sequences.concat().iter().map(|span| span.start).collect()
                };
                let in_turn = starts(epochs.step(&recipe, step));
                let resumed = starts(Epochs::new(spans.clone(), &recipe).step(&recipe, step));
                assert_eq!(in_turn, resumed);
                order.extend(in_turn);
            }
            assert!(orders.insert(order.clone()));
            order.sort();
            assert_eq!(order, Vec::from_iter(0..100));
        }
        // The widths add up to 1,516, which is 12 full steps.
        assert!(epochs.steps(&recipe, 1) <= 14);
    }
}

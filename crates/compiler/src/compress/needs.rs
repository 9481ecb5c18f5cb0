//! How much a language model loses when one of its matrices has 4 bits and not 8.
//!
//! Every matrix gets about the same relative error, so what differs is where that error goes. The ratios follow the
//! Fisher information of SmolLM2-360M's matrices. Measuring it for each model would take a backward pass.

use std::collections::HashSet;

use anekit_mil::{Function, Op, OpKind, ValueId};

use super::Inputs;

/// Keys and queries decide where attention looks, through an exponential.
const KEYS: f64 = 5.0;
const QUERIES: f64 = 1.5;
/// No later block can repair what the last one writes.
const LAST_BLOCK: f64 = 8.0;
/// A few such matrices make the huge values of the first token, on which every later attention rests.
const OUTSIZED_INPUT: f64 = 100.0;
const OUTSIZED_PEAK: f32 = 20.0;

pub struct Needs {
    keys: HashSet<ValueId>,
    queries: HashSet<ValueId>,
    /// The results of the products after the last attention.
    last: HashSet<ValueId>,
}

impl Needs {
    pub fn new(function: &Function) -> Self {
        let after_attention = function.body.ops.iter().rev().take_while(|op| op.kind != OpKind::Attention);
        let last = after_attention.flat_map(|op| op.results.iter().copied()).collect();
        Self { keys: sources(function, "key"), queries: sources(function, "query"), last }
    }

    /// Relative to an ordinary matrix, whatever their sizes.
    pub fn of(&self, product: &Op, inputs: &Inputs) -> f64 {
        let result = &product.results[0];
        let roles = [
            (inputs.peak > OUTSIZED_PEAK, OUTSIZED_INPUT),
            (self.last.contains(result), LAST_BLOCK),
            (self.keys.contains(result), KEYS),
            (self.queries.contains(result), QUERIES),
        ];
        roles.into_iter().find_map(|(has, need)| has.then_some(need)).unwrap_or(1.0)
    }
}

/// The values from which an operand of any attention is made, back to the nearest products.
fn sources(function: &Function, operand: &str) -> HashSet<ValueId> {
    let mut sources = HashSet::new();
    for op in function.body.ops.iter().rev() {
        if op.kind == OpKind::Attention {
            sources.extend(op.arg(operand));
        } else if op.kind != OpKind::Linear && op.results.iter().any(|result| sources.contains(result)) {
            sources.extend(op.operands());
        }
    }
    sources
}

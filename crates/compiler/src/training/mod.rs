//! The function that a trainer calls for each batch: the forward and backward pass, arranged so that little has to
//! pass between the host and the engine.
//!
//! Lowering and the runtime see only the function, so the names of its ports tell them what may stay in a surface.

mod head;

use std::ops::Range;

use anekit_mil::ops::Call;
use anekit_mil::{Function, OpKind, Result, ValueId};

use crate::{autodiff, passes};

const KEPT: &str = "kept_";
const SUMMED: &str = "summed_";

/// The engine adds up this many batches at most. Its sums are fp16, which would come to swallow a further term.
pub const MOST_SUMMED_BATCHES: usize = 32;

/// Whether an input is the same for all the batches of a step.
pub fn is_kept(input: &str) -> bool {
    input.starts_with(KEPT)
}

/// Whether only an output's sum over the batches of a step is wanted.
pub fn is_summed(output: &str) -> bool {
    output.starts_with(SUMMED)
}

#[derive(Clone, Copy)]
pub struct Arrangement {
    /// A wide output head and its loss are taken in tiles, so that the logits never leave the engine.
    pub tiles_head: bool,
    /// A step has several batches.
    pub sums_batches: bool,
}

/// Some rows of a parameter.
#[derive(Clone)]
pub struct Tile {
    pub parameter: usize,
    pub rows: Range<usize>,
}

/// A part of a parameter's gradient.
#[derive(Clone, Copy)]
pub enum Term {
    /// One output, with the elements from `first` on.
    Dense { parameter: usize, first: usize },
    /// Two outputs: the indices of some rows, and what to add to each. A lookup's gradient is nothing more.
    Rows { parameter: usize },
}

impl Term {
    fn parameter(self) -> usize {
        let (Self::Dense { parameter, .. } | Self::Rows { parameter }) = self;
        parameter
    }

    fn outputs(self) -> usize {
        if matches!(self, Self::Dense { .. }) { 1 } else { 2 }
    }
}

pub struct BothPasses {
    /// It takes the inputs of the forward function, then the tiles, and then the loss scale. It returns the loss,
    /// then the terms, and then the next value of each buffer.
    pub function: Function,
    pub tiles: Vec<Tile>,
    pub terms: Vec<Term>,
}

impl BothPasses {
    /// `parameters` names inputs of `forward`, whose shapes must be fixed. After the loss it returns its `buffers`.
    pub fn new(
        forward: &Function,
        parameters: &[&str],
        buffers: usize,
        arrangement: Arrangement,
    ) -> Result<Self> {
        let tiled = if arrangement.tiles_head { head::in_tiles(forward, parameters)? } else { None };
        let (forward, tiles) = tiled.unwrap_or_else(|| (forward.clone(), Vec::new()));
        let tile_inputs = &forward.body.inputs[forward.body.inputs.len() - tiles.len()..];
        let mut trained = parameters.to_vec();
        trained.extend(tile_inputs.iter().map(|&input| forward[input].name.as_str()));
        let mut function = autodiff::differentiate_keeping(&forward, &trained, buffers)?;

        let buffers = function.body.outputs.split_off(1 + trained.len());
        let gradients = function.body.outputs.split_off(1);
        let mut terms = Vec::new();
        let mut dense = Vec::new();
        for (index, mut gradient) in gradients.into_iter().enumerate() {
            let tile = index.checked_sub(parameters.len()).map(|tile| &tiles[tile]);
            let parameter = tile.map_or(index, |tile| tile.parameter);
            let mut lookups = Vec::new();
            while let Some([earlier, indices, rows]) = added_rows(&function, gradient) {
                lookups.push([indices, rows]);
                gradient = earlier;
            }
            if lookups.is_empty() || function.constant(gradient).is_none() {
                let first = tile
                    .map_or(0, |tile| tile.rows.start * (function.ty(gradient).count() / tile.rows.len()));
                terms.push(Term::Dense { parameter, first });
                dense.push(gradient);
                function.body.outputs.push(gradient);
            }
            for lookup in lookups {
                terms.push(Term::Rows { parameter });
                function.body.outputs.extend(lookup);
            }
        }
        function.body.outputs.extend(buffers);
        if !arrangement.sums_batches {
            dense.clear();
        }
        name_ports(&mut function, &trained, &dense);
        Ok(Self { function: passes::prune(&function), tiles, terms })
    }

    /// How many of the parameters' elements have a gradient that is one output, and so is ready as it comes.
    pub fn whole_elements(&self) -> usize {
        let mut outputs = self.function.body.outputs[1..].iter();
        let mut elements = 0;
        for term in &self.terms {
            let output = outputs.nth(term.outputs() - 1).expect("each term has its outputs");
            if self.terms.iter().filter(|other| other.parameter() == term.parameter()).count() == 1 {
                elements += self.function.ty(*output).count();
            }
        }
        elements
    }
}

/// If a value is a table with some rows added to it: that table, the indices and the rows.
fn added_rows(function: &Function, value: ValueId) -> Option<[ValueId; 3]> {
    let op = function.computations().find(|op| op.kind == OpKind::Scatter && op.results == [value])?;
    let call = Call::new(function, op);
    if call.integer_or("axis", 0).ok()? != 0 || call.text_or("mode", "add").ok()? != "add" {
        return None;
    }
    Some([op.arg("data")?, op.arg("indices")?, op.arg("updates")?])
}

fn name_ports(function: &mut Function, trained: &[&str], summed: &[ValueId]) {
    let mut kept = function.body.inputs.clone();
    kept.retain(|&input| trained.contains(&function[input].name.as_str()));
    // A value that is returned twice, or is not computed, is needed as it is too.
    let is_single = |value: &ValueId| {
        let returns = function.body.outputs.iter().filter(|&output| output == value).count();
        returns == 1 && function.constant(*value).is_none() && !function.body.inputs.contains(value)
    };
    let summed: Vec<_> = summed.iter().copied().filter(is_single).collect();
    for index in 0..function.values.len() {
        let value = ValueId(index);
        let name = &mut function[value].name;
        if kept.contains(&value) {
            name.insert_str(0, KEPT);
        } else if summed.contains(&value) {
            name.insert_str(0, SUMMED);
        } else if is_kept(name) || is_summed(name) {
            *name = format!("data_{index}_{name}");
        }
    }
}

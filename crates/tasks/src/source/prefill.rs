//! Chooses how many tokens of a prompt an engine takes at once.
//!
//! A wider call spreads the weights' stream over more tokens, until arithmetic or attention's scores bound it. But a
//! prompt's last chunk pays for all its padding.

use anekit_compiler::estimate::engine_ms;
use anekit_compiler::{Chip, LANES, PlanOptions, lower_alone};
use anekit_mil::ops::Class;
use anekit_mil::{Function, Op, OpKind, Result, text};

use super::ladder::MOST_ROWS;

/// Twice the width must be this many times as fast for each token.
const WORTHWHILE: f64 = 1.15;

/// `function` makes the model's for a number of rows, on a rung of so many `slots`.
pub fn choose_rows(chip: Chip, slots: usize, function: impl Fn(usize) -> Result<Function>) -> Result<usize> {
    let mut rows = LANES;
    if slots < 4 * rows {
        return Ok(rows);
    }
    let mut token_ms = first_layer_ms(&function(rows)?, chip) / rows as f64;
    while 2 * rows <= MOST_ROWS.min(slots / 2) {
        let wider_ms = first_layer_ms(&function(2 * rows)?, chip) / (2 * rows) as f64;
        if wider_ms * WORTHWHILE >= token_ms {
            break;
        }
        (rows, token_ms) = (2 * rows, wider_ms);
    }
    Ok(rows)
}

/// Of the first layer that has attention. Infinite if the engine cannot take that whole.
fn first_layer_ms(function: &Function, chip: Chip) -> f64 {
    let attention = function.computations().find(|op| op.kind == OpKind::Attention);
    let first = attention.and_then(|op| op.origin.layer).unwrap_or(0);
    // An attention is lowered together with its writes, and a product with its weights.
    let is_lowered = |op: &Op| {
        op.origin.layer == Some(first) && op.kind != OpKind::CacheWrite && !op.kind.is(Class::Weight)
    };
    let layer: Vec<_> =
        (0..function.body.ops.len()).filter(|&index| is_lowered(&function.body.ops[index])).collect();
    let options = PlanOptions { outline: true, ..PlanOptions::new(chip) };
    let program = lower_alone(function, &layer, &options).and_then(|source| text::parse(&source.text));
    program.map_or(f64::INFINITY, |program| {
        let lowered = &program.functions[0];
        engine_ms(lowered, &Vec::from_iter(lowered.computations()), chip)
    })
}

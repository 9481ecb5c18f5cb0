//! Chooses how many tokens of a prompt an engine takes at once.
//!
//! A wider call spreads the weights' stream over more tokens, until arithmetic or attention's scores bound it. But a
//! prompt's last chunk pays for all its padding.

use anekit_compiler::estimate::engine_ms;
use anekit_compiler::{Chip, LANES, PlanOptions, lower_alone};
use anekit_mil::{Function, Result, text};

use super::ladder::MOST_ROWS;

/// Twice the width must be this many times as fast for each token.
const WORTHWHILE: f64 = 1.15;

/// `function` makes the model's for a number of rows, on a rung of so many `slots`.
pub fn choose_rows(chip: Chip, slots: usize, function: impl Fn(usize) -> Result<Function>) -> Result<usize> {
    let token_ms = |rows| Ok(layer_ms(&function(rows)?, chip).map(|ms| ms / rows as f64));
    let mut rows = LANES;
    let mut best = None;
    while 2 * rows <= MOST_ROWS.min(slots / 2) {
        let present: Result<_> = best.map_or_else(|| token_ms(rows), |ms| Ok(Some(ms)));
        match (present?, token_ms(2 * rows)?) {
            (Some(present), Some(wider)) if wider * WORTHWHILE <= present => best = Some(wider),
            _ => break,
        }
        rows *= 2;
    }
    Ok(rows)
}

/// The estimated time of the first layer, unless the engine cannot take it whole.
fn layer_ms(function: &Function, chip: Chip) -> Option<f64> {
    let ops = function.body.ops.iter().enumerate();
    let layer: Vec<_> = ops.filter(|(_, op)| op.origin.layer == Some(0)).map(|(index, _)| index).collect();
    let source =
        lower_alone(function, &layer, &PlanOptions { outline: true, ..PlanOptions::new(chip) }).ok()?;
    let lowered = text::parse(&source.text).ok()?.functions.pop()?;
    Some(engine_ms(&lowered, &Vec::from_iter(lowered.computations()), chip))
}

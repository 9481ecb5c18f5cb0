//! What the ops that carry a state from token to token share: where each row finds its state, and where it leaves it.
//!
//! The `state` is `[1, slots, width]`. As a model is written it has one slot, and the op has `positions`: a row at
//! position 0 starts from zeros, any other goes on from the row before it, and a negative one is padding.
//!
//! In place of that, `sources` and `slots` say for each row which state it goes on from, and in which slot the state
//! after it is kept. A caller that never writes a slot which it still needs can go back to that point, can keep several
//! conversations, and can repeat a call.

use super::cache_slots;
use crate::ops::Call;
use crate::{Op, OpKind, Result, Tensor, bail, ensure};

/// What `sources` may hold besides a slot.
pub const START: i32 = -1;
pub const ROW_BEFORE: i32 = -2;
pub const PADDING: i32 = -3;

/// Eight conversations each have a state, and a pass of eight rows makes as many more.
pub const WORKING_SLOTS: usize = 16;
/// The slots that keep earlier states are as many as fit in so many numbers, within these bounds.
const SPARE_ELEMENTS: usize = 32 << 20;
const FEWEST_SPARE_SLOTS: usize = 8;
pub const MOST_SPARE_SLOTS: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// Zeros.
    Start,
    RowBefore,
    Slot(usize),
    /// The row changes nothing, and its result is that of the row before it.
    Padding,
}

/// One row of a call.
#[derive(Clone, Copy)]
pub struct Step {
    pub source: Source,
    /// Where the state after it is kept, if anywhere.
    pub slot: Option<usize>,
}

pub fn is_recurrence(op: &Op) -> bool {
    matches!(op.kind, OpKind::ShortConv | OpKind::DeltaRule)
}

/// How many slots a model gets whose states, in all its layers, have so many numbers. Compiled folders rest on this.
pub fn slots_for(elements: usize) -> usize {
    let spare = (SPARE_ELEMENTS / elements.max(1)).clamp(FEWEST_SPARE_SLOTS, MOST_SPARE_SLOTS);
    WORKING_SLOTS + (1 << spare.ilog2())
}

pub fn steps(call: &Call) -> Result<Vec<Step>> {
    if call.has("positions") {
        return Ok(in_one_slot(call.tensor("positions")?));
    }
    let capacity = call.ty("state")?.shape[1];
    let slots = cache_slots(call.tensor("slots")?, capacity)?;
    let step = |(source, slot): (i128, Option<usize>)| {
        let source = match i32::try_from(source) {
            Ok(START) => Source::Start,
            Ok(ROW_BEFORE) => Source::RowBefore,
            Ok(PADDING) => Source::Padding,
            Ok(slot @ 0..) if (slot as usize) < capacity => Source::Slot(slot as usize),
            _ => bail!("`sources` has {source}, but the state has {capacity} slots"),
        };
        Ok(Step { source, slot })
    };
    call.tensor("sources")?.integers().zip(slots).map(step).collect()
}

fn in_one_slot(positions: &Tensor) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut last = None;
    for (row, position) in positions.integers().enumerate() {
        let source = match position {
            ..0 => Source::Padding,
            0 => Source::Start,
            _ if last.is_none() => Source::Slot(0),
            _ => Source::RowBefore,
        };
        if source != Source::Padding {
            last = Some(row);
        }
        steps.push(Step { source, slot: None });
    }
    if let Some(last) = last {
        steps[last].slot = Some(0);
    }
    steps
}

/// The rows and the width of an operand that has a row for each token.
pub(super) fn rows_and_width(call: &Call, name: &str) -> Result<[usize; 2]> {
    match call.float(name)?.shape[..] {
        [1, rows @ (1..), width @ (1..)] => Ok([rows, width]),
        ref shape => bail!("`{name}` must be [1, rows, channels] and not empty, but is {shape:?}"),
    }
}

/// Checks the operands that all these ops have.
pub(super) fn check(call: &Call, rows: usize, state_width: usize) -> Result<()> {
    let state = &call.float("state")?.shape;
    ensure!(
        matches!(state[..], [1, (1..), width] if width == state_width),
        "`state` must be [1, slots, {state_width}], not {state:?}"
    );
    let given = ["positions", "sources", "slots"].into_iter().filter(|name| call.has(name));
    let given: Vec<_> = given.collect();
    ensure!(
        given == ["positions"] || given == ["sources", "slots"],
        "it needs either `positions`, or `sources` and `slots`"
    );
    for name in given {
        let ty = call.ty(name)?;
        ensure!(
            ty.dtype.is_integer() && ty.shape == [1, rows],
            "`{name}` must be int32 [1, {rows}], not {ty}"
        );
    }
    Ok(())
}

/// The op's result and its new state. `advance` takes a state past one row, and gives that row's result.
pub(super) fn evaluate(call: &Call, advance: impl Fn(usize, &mut [f64]) -> Vec<f64>) -> Result<Vec<Tensor>> {
    let ty = call.ty("state")?;
    let width = ty.width();
    let mut kept = call.numbers("state")?;
    let mut state = vec![0.0; width];
    let mut result = Vec::new();
    let mut last_row = vec![0.0; call.result_type().width()];
    for (row, Step { source, slot }) in steps(call)?.into_iter().enumerate() {
        match source {
            Source::Start => state.fill(0.0),
            Source::Slot(slot) => state.copy_from_slice(&kept[slot * width..][..width]),
            Source::RowBefore | Source::Padding => {}
        }
        if source != Source::Padding {
            last_row = advance(row, &mut state);
        }
        result.extend_from_slice(&last_row);
        if let Some(slot) = slot {
            kept[slot * width..][..width].copy_from_slice(&state);
        }
    }
    let mut results = call.result(result)?;
    results.push(Tensor::from_numbers(ty.clone(), kept));
    Ok(results)
}

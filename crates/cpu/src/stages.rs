//! Runs a chain of elementwise ops over a few numbers at a time, so that those stay in the nearest cache.

use std::cell::RefCell;
use std::ops::Range;

use crate::gemm::{Isa, Line, MAX_ROWS, PANEL};
use crate::pointwise::{Activation, Binary};
use crate::view::Operand;

/// The most ops in a chain. The result of each has a slot, in which it can be kept for a later one.
pub const SLOTS: usize = 16;
/// The floats that go through the stages together.
const BLOCK: usize = 1024;
const _: () = assert!(MAX_ROWS * PANEL <= BLOCK);

/// One change to the current value of a chain. `Other` is an operand from outside it.
#[derive(Clone, Copy, Debug)]
pub enum Instruction<Other> {
    Activate(Activation),
    Combine(Binary, Other),
    /// Copies the current value to a slot.
    Keep(usize),
    /// Goes on from the value in a slot.
    Recall(usize),
    CombineKept(Binary, usize),
}

pub type Stage<'a> = Instruction<Operand<'a>>;

#[repr(align(64))]
struct Scratch {
    slots: [[f32; BLOCK]; SLOTS],
    partners: [Line; MAX_ROWS],
}

thread_local! {
    static SCRATCH: RefCell<Box<Scratch>> =
        RefCell::new(Box::new(Scratch { slots: [[0.0; BLOCK]; SLOTS], partners: [[0.0; PANEL]; MAX_ROWS] }));
}

/// Takes off a first stage that adds a number to each of `width` columns, for a kernel that does so in registers.
pub fn split_bias<'a>(stages: &'a [Stage<'a>], width: usize) -> (Option<&'a [f32]>, &'a [Stage<'a>]) {
    if let [Stage::Combine(Binary::Add, operand), rest @ ..] = stages
        && let Some(bias) = operand.pattern()
        && bias.len() == width
    {
        return (Some(bias), rest);
    }
    (None, stages)
}

/// Applies the stages to the elements of a result from `start` on.
pub fn apply(isa: Isa, stages: &[Stage], start: usize, floats: &mut [f32]) {
    if stages.is_empty() {
        return;
    }
    SCRATCH.with_borrow_mut(|scratch| {
        isa.vectorized(
            #[inline(always)]
            || {
                for (index, block) in floats.chunks_mut(BLOCK).enumerate() {
                    for stage in stages {
                        let Stage::Combine(operation, operand) = stage else {
                            apply_within(isa, stage, block, scratch);
                            continue;
                        };
                        operand.pair(
                            start + index * BLOCK,
                            block,
                            #[inline(always)]
                            |part, partners| operation.apply(part, partners),
                        );
                    }
                }
            },
        );
    });
}

/// Applies the stages to the lines of a tile, which are some `columns` of some `rows` of a result of `width` columns.
pub fn apply_to_tile(
    isa: Isa,
    stages: &[Stage],
    lines: &mut [Line],
    rows: &[usize],
    columns: Range<usize>,
    width: usize,
) {
    if stages.is_empty() {
        return;
    }
    SCRATCH.with_borrow_mut(|scratch| {
        isa.vectorized(
            #[inline(always)]
            || {
                let floats = lines.as_flattened_mut();
                for stage in stages {
                    let Stage::Combine(operation, operand) = stage else {
                        apply_within(isa, stage, floats, scratch);
                        continue;
                    };
                    // One long loop is always vectorised. Line by line, that is down to luck.
                    let partners = &mut scratch.partners[..rows.len()];
                    for (line, row) in partners.iter_mut().zip(rows) {
                        let start = row * width + columns.start;
                        match operand.pattern() {
                            Some(&[only]) => line.fill(only),
                            Some(pattern) if pattern.len() == width => {
                                copy_line(&pattern[columns.clone()], line)
                            }
                            Some(pattern) if pattern.len() >= start + columns.len() => {
                                copy_line(&pattern[start..][..columns.len()], line)
                            }
                            _ => operand.read(start, &mut line[..columns.len()]),
                        }
                    }
                    operation.apply(floats, partners.as_flattened());
                }
            },
        );
    });
}

/// Applies a stage that reads nothing from outside the chain.
#[inline(always)]
fn apply_within(isa: Isa, stage: &Stage, floats: &mut [f32], scratch: &mut Scratch) {
    let length = floats.len();
    match *stage {
        Stage::Activate(activation) => activation.apply(isa, floats),
        Stage::Keep(slot) => scratch.slots[slot][..length].copy_from_slice(floats),
        Stage::Recall(slot) => floats.copy_from_slice(&scratch.slots[slot][..length]),
        Stage::CombineKept(operation, slot) => operation.apply(floats, &scratch.slots[slot][..length]),
        Stage::Combine(..) => unreachable!("the caller knows where its partners are"),
    }
}

/// Copies as much as both have, which is nearly always a whole line.
#[inline(always)]
pub fn copy_line(source: &[f32], target: &mut [f32]) {
    match (source.first_chunk::<PANEL>(), target.first_chunk_mut()) {
        (Some(source), Some(target)) => *target = *source,
        _ => target.iter_mut().zip(source).for_each(|(target, source)| *target = *source),
    }
}

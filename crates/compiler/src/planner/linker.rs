//! Gathers lowered functions into programs, and writes those.
//!
//! The engine keeps a program's weights in memory once, however many functions it has. So the parts of different
//! entries that read the same weights become functions of one program.

use std::collections::{HashMap, HashSet};

use anekit_mil::device::Source;
use anekit_mil::{Bytes, Function, Program, Result, text};

use super::weights::{WeightId, Weights};
use crate::PlanOptions;
use crate::lower::Kernels;
use crate::rules::MAX_PROGRAM_BYTES;

/// Which engine step of which entry a function was lowered for.
#[derive(Clone, Copy)]
pub struct Dispatch {
    pub entry: usize,
    pub ordinal: usize,
}

struct Unit {
    functions: Vec<Function>,
    weights: HashSet<WeightId>,
    /// Of its first function.
    dispatch: Dispatch,
}

pub struct Linker {
    units: Vec<Unit>,
    weights: Weights,
    keeps_apart: bool,
}

/// The only names that programs of several functions have been seen with. They sort as they are declared.
fn procedure(index: usize) -> String {
    format!("procedure{index:03}")
}

impl Linker {
    pub fn new(options: &PlanOptions) -> Self {
        Self {
            units: Vec::new(),
            weights: Weights::new(options.outline),
            keeps_apart: options.separate_programs,
        }
    }

    /// Gives the index of the function's program, and its name there if that comes to have several.
    pub fn add(&mut self, function: Function, kernels: &Kernels, dispatch: Dispatch) -> (usize, String) {
        let mut alone = Program::new(vec![function]);
        let weights = self.weights.adopt(&mut alone, kernels);
        let function = alone.functions.remove(0);
        for (program, unit) in self.units.iter().enumerate() {
            if let Some(index) = unit.functions.iter().position(|known| *known == function) {
                return (program, procedure(index));
            }
        }
        let program = self.counterpart(&weights, dispatch).unwrap_or_else(|| {
            self.units.push(Unit { functions: Vec::new(), weights: HashSet::new(), dispatch });
            self.units.len() - 1
        });
        let unit = &mut self.units[program];
        unit.weights.extend(weights);
        unit.functions.push(function);
        (program, procedure(unit.functions.len() - 1))
    }

    /// The program of an earlier entry that holds most of these weights, or else the one for the same step.
    fn counterpart(&self, weights: &HashSet<WeightId>, dispatch: Dispatch) -> Option<usize> {
        if self.keeps_apart {
            return None;
        }
        let likeness = |unit: &Unit| {
            let shared = self.weights.bytes(unit.weights.intersection(weights));
            (shared, unit.dispatch.ordinal == dispatch.ordinal)
        };
        let can_join = |unit: &Unit| {
            unit.dispatch.entry < dispatch.entry
                && self.weights.bytes(unit.weights.union(weights)) <= MAX_PROGRAM_BYTES
                && likeness(unit) != (0, false)
        };
        let candidates = self.units.iter().enumerate().filter(|(_, unit)| can_join(unit));
        candidates.max_by_key(|(_, unit)| likeness(unit)).map(|(program, _)| program)
    }

    pub fn has_several_functions(&self, program: usize) -> bool {
        self.units[program].functions.len() > 1
    }

    pub fn programs(&self) -> usize {
        self.units.len()
    }

    /// Calls `on_written` after each program. Programs with the same weights share their bytes.
    pub fn write(self, mut on_written: impl FnMut()) -> Result<Vec<Source>> {
        let mut files: HashMap<Vec<WeightId>, Bytes> = HashMap::new();
        let mut sources = Vec::new();
        for Unit { mut functions, .. } in self.units {
            if functions.len() > 1 {
                for (index, function) in functions.iter_mut().enumerate() {
                    function.name = procedure(index);
                }
            }
            let mut program = Program::new(functions);
            let order = self.weights.lay_out(&mut program);
            let weights = files.get(&order).cloned().map_or_else(|| self.weights.file(&order), Ok)?;
            files.insert(order, weights.clone());
            sources.push(Source { text: text::print(&program), weights });
            on_written();
        }
        Ok(sources)
    }
}

//! The answers of the `cpu` device itself.
//!
//! A comparison runs each op alone, to see every value, while that device and a plan's host steps fuse them. The two round
//! differently, and a model that takes the phase of a silent frequency makes that into another answer. Either is right.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anekit_cpu::Cpu;
use anekit_mil::module::Invocation;
use anekit_mil::{Function, Result, Tensor};

use crate::Session;
use crate::any::AnySurface;
use crate::host::HostFunction;

/// Worked out only for calls on which a plan seems wrong.
#[derive(Default)]
pub struct FusedAnswers {
    /// By the address of the call, which a comparison holds for as long as it lives.
    known: RefCell<HashMap<usize, Vec<Tensor>>>,
}

impl FusedAnswers {
    /// `function` must have no states.
    pub fn of(&self, cpu: &Cpu, function: &Function, call: &Invocation) -> Result<Vec<Tensor>> {
        match self.known.borrow_mut().entry(std::ptr::from_ref(call).addr()) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => {
                let fused = HostFunction::new(cpu, function.clone())?;
                let mut session = Session::<AnySurface>::with_caches(&Default::default());
                Ok(place.insert(fused.run(&call.arguments, &mut session)?).clone())
            }
        }
    }
}

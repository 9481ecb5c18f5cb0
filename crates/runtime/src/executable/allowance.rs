//! Which shapes of an entry get a plan. Apple's runtime allows a process about a hundred compiles.

use super::signature::{Request, Signature};

/// So many shapes get a plan when they are first met, which is all that most programs have.
const AT_FIRST_SIGHT: usize = 4;
/// Any other gets one after this many calls on the CPU, ...
const CALLS_OF_A_HABIT: usize = 2;
/// ... until so many have one.
const MOST_SHAPES: usize = 16;

#[derive(Default)]
pub struct Allowance {
    compiled: Vec<Signature>,
}

impl Allowance {
    /// For exact shapes, which have had so many calls on the CPU.
    pub fn admits(&self, request: &Request, calls: usize) -> bool {
        let is_due = self.compiled.len() < AT_FIRST_SIGHT || calls >= CALLS_OF_A_HABIT;
        self.has_compiled(request) || (is_due && self.has_room())
    }

    /// For shapes that stand for many.
    pub fn admits_bucket(&self, request: &Request) -> bool {
        self.has_compiled(request) || self.has_room()
    }

    pub fn spend(&mut self, signature: Signature) {
        if !self.compiled.contains(&signature) {
            self.compiled.push(signature);
        }
    }

    /// Then the plan comes from the caches, however often it is dropped.
    fn has_compiled(&self, request: &Request) -> bool {
        self.compiled.iter().any(|signature| signature.fits(request))
    }

    /// Half of the process's compiles are left for other models, and for the guard.
    fn has_room(&self) -> bool {
        let is_in_budget =
            |limits: anekit_apple::Limits| 2 * anekit_apple::usage().compiles < limits.compiles;
        self.compiled.is_empty()
            || (self.compiled.len() < MOST_SHAPES && anekit_apple::Limits::current().is_ok_and(is_in_budget))
    }
}

//! Checks that every value is defined once and before its uses, and that declared types are right.
//!
//! An op that we do not know, or whose shapes depend on run-time data, is taken at its word: it is
//! refused later, and only if something tries to run it.

use crate::ops::Call;
use crate::{Block, Error, Function, Op, Result, ValueId, ensure};

const MOST_FAULTS_SHOWN: usize = 20;

/// Reports all of a function's faults at once, one to a line.
pub fn verify(function: &Function) -> Result<()> {
    let defined = function.values.iter().map(|value| value.name.is_empty()).collect();
    let mut verifier = Verifier { function, defined, faults: Vec::new() };
    verifier.block(&function.body);
    let mut faults = verifier.faults;
    if faults.len() > MOST_FAULTS_SHOWN {
        let hidden = faults.split_off(MOST_FAULTS_SHOWN).len();
        faults.push(format!("and {hidden} more"));
    }
    if faults.is_empty() { Ok(()) } else { Err(Error::input(faults.join("\n"))) }
}

struct Verifier<'a> {
    function: &'a Function,
    defined: Vec<bool>,
    faults: Vec<String>,
}

impl Verifier<'_> {
    fn block(&mut self, block: &Block) {
        block.inputs.iter().for_each(|&input| self.define(input));
        for op in &block.ops {
            op.operands().for_each(|operand| self.require(operand));
            op.blocks.iter().for_each(|inner| self.block(inner));
            op.results.iter().for_each(|&result| self.define(result));
            if let Err(fault) = check_types(self.function, op) {
                self.faults.push(format!("{}: {fault}", self.function.describe(op)));
            }
        }
        block.outputs.iter().for_each(|&output| self.require(output));
    }

    fn define(&mut self, value: ValueId) {
        if std::mem::replace(&mut self.defined[value.0], true) {
            self.faults.push(format!("`{}` is defined twice", self.function[value].name));
        }
    }

    fn require(&mut self, value: ValueId) {
        if !self.defined[value.0] {
            self.faults.push(format!("`{}` is used before it is defined", self.function[value].name));
        }
    }
}

/// Checks one op's operands, and the types that are declared for its results.
pub fn check_types(function: &Function, op: &Op) -> Result<()> {
    let call = Call::new(function, op);
    if !call.is_inferable() {
        return Ok(());
    }
    let inferred = call.infer()?;
    let (made, declared) = (inferred.len(), op.results.len());
    ensure!(made == declared, "gives {made} results, but {declared} are declared");
    for (&result, ty) in op.results.iter().zip(&inferred) {
        let declared = &function[result].ty;
        ensure!(declared.admits(ty), "gives {ty}, but is declared as {declared}");
    }
    Ok(())
}

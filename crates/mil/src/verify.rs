//! Checks that every value is defined once and before its uses, and that declared types are right.
//!
//! An op that we do not know, or whose shapes depend on run-time data, is taken at its word: it is
//! refused later, and only if something tries to run it.

use crate::ops::Call;
use crate::{Block, Error, Function, Op, Result, ValueId, ensure, invalid};

const MOST_FAULTS_SHOWN: usize = 20;

/// Reports all of a function's faults at once, one to a line. The error's fields are those of the first.
pub fn verify(function: &Function) -> Result<()> {
    let defined = function.values.iter().map(|value| value.name.is_empty()).collect();
    let mut verifier = Verifier { function, defined, faults: Vec::new() };
    verifier.block(&function.body);
    let Some(first) = verifier.faults.first() else { return Ok(()) };
    let mut lines: Vec<_> = verifier.faults.iter().take(MOST_FAULTS_SHOWN).map(Error::to_string).collect();
    if verifier.faults.len() > MOST_FAULTS_SHOWN {
        lines.push(format!("and {} more", verifier.faults.len() - MOST_FAULTS_SHOWN));
    }
    Err(first.clone().with_message(lines.join("\n")))
}

struct Verifier<'a> {
    function: &'a Function,
    defined: Vec<bool>,
    faults: Vec<Error>,
}

impl Verifier<'_> {
    fn block(&mut self, block: &Block) {
        for &input in block.inputs.iter() {
            self.define(input);
        }
        for op in &block.ops {
            for operand in op.operands() {
                self.require(operand);
            }
            for inner in op.blocks.iter() {
                self.block(inner);
            }
            for &result in op.results.iter() {
                self.define(result);
            }
            if let Err(fault) = check_types(self.function, op) {
                self.faults.push(fault.in_op(self.function, op));
            }
        }
        for &output in block.outputs.iter() {
            self.require(output);
        }
    }

    fn define(&mut self, value: ValueId) {
        if std::mem::replace(&mut self.defined[value.0], true) {
            self.faults.push(invalid!("`{}` is defined twice", self.function[value].name));
        }
    }

    fn require(&mut self, value: ValueId) {
        if !self.defined[value.0] {
            self.faults.push(invalid!("`{}` is used before it is defined", self.function[value].name));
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
    let made = inferred.len();
    let declared = op.results.len();
    ensure!(made == declared, "gives {made} results, but {declared} are declared");
    for (&result, ty) in op.results.iter().zip(&inferred) {
        let declared = &function[result].ty;
        ensure!(declared.admits(ty), "gives {ty}, but is declared as {declared}");
    }
    Ok(())
}

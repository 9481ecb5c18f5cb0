//! Copies of parts of a function.

use std::collections::HashMap;

use anekit_mil::{Block, Function, Op, OpKind, ValueId};

/// Drops the ops that affect neither an output nor a state.
pub fn prune(function: &Function) -> Function {
    let mut live = vec![false; function.values.len()];
    let kept = live_ops(function, &function.body, &mut live);
    extract(
        function,
        &function.body.inputs,
        &kept.iter().map(AsRef::as_ref).collect::<Vec<_>>(),
        &function.body.outputs,
    )
}

fn live_ops<'a>(function: &Function, block: &'a Block, live: &mut [bool]) -> Vec<std::borrow::Cow<'a, Op>> {
    for output in block.outputs.iter() {
        live[output.0] = true;
    }
    let mut kept = Vec::new();
    for op in block.ops.iter().rev().filter(|op| op.kind != OpKind::Const) {
        let touches_state = op.operands().any(|operand| function[operand].ty.is_state());
        if touches_state || op.results.iter().any(|result| live[result.0]) {
            let mut op = std::borrow::Cow::Borrowed(op);
            for index in 0..op.blocks.len() {
                let ops = live_ops(function, &op.blocks[index], live)
                    .into_iter()
                    .map(|op| op.into_owned())
                    .collect();
                op.to_mut().blocks[index].ops = ops;
            }
            for operand in op.operands() {
                live[operand.0] = true;
            }
            kept.push(op);
        }
    }
    kept.reverse();
    kept
}

/// A function of just `ops`, which keep their names. Constants come along, and any other value from
/// outside is added to `inputs`.
pub fn extract(function: &Function, inputs: &[ValueId], ops: &[&Op], outputs: &[ValueId]) -> Function {
    let part = Function { opset: function.opset.clone(), ..Function::new(&function.name) };
    let mut copier = Copier { function, part, copies: HashMap::new() };
    copier.part.body.outputs = copier.body(inputs, ops.iter().copied(), outputs);
    copier.part
}

/// One function with the inputs, the ops and the outputs of several, to be looked at and never run.
pub fn side_by_side(functions: &[&Function]) -> Function {
    let mut whole = Function::new("whole");
    for function in functions {
        let mut copier = Copier { function, part: whole, copies: HashMap::new() };
        let outputs = copier.body(&function.body.inputs, function.computations(), &function.body.outputs);
        whole = copier.part;
        whole.body.outputs.extend(outputs);
    }
    whole
}

struct Copier<'a> {
    function: &'a Function,
    part: Function,
    copies: HashMap<ValueId, ValueId>,
}

impl Copier<'_> {
    /// Appends the inputs and the ops, and gives the copies of the outputs.
    fn body<'o>(
        &mut self,
        inputs: &[ValueId],
        ops: impl Iterator<Item = &'o Op>,
        outputs: &[ValueId],
    ) -> Vec<ValueId> {
        self.values(inputs, false);
        for op in ops {
            let copy = self.op(op);
            self.part.body.ops.push(copy);
        }
        self.values(outputs, false)
    }

    fn values(&mut self, ids: &[ValueId], are_defined_here: bool) -> Vec<ValueId> {
        let Self { function, part, copies } = self;
        let mut copy = |id: ValueId| {
            let value = function[id].clone();
            let is_inline = value.name.is_empty();
            let is_constant = value.constant.is_some();
            let copy = part.add_value(value.name, value.ty, value.constant);
            if is_constant && !is_inline {
                part.body.ops.push(Op::new(OpKind::Const, Vec::new(), vec![copy], Default::default()));
            } else if !is_constant && !are_defined_here {
                part.body.inputs.push(copy);
            }
            copy
        };
        ids.iter().map(|&id| *copies.entry(id).or_insert_with(|| copy(id))).collect()
    }

    fn op(&mut self, op: &Op) -> Op {
        let args = op.args.iter().map(|(name, values)| (name.clone(), self.values(values, false))).collect();
        let blocks = op.blocks.iter().map(|block| self.block(block)).collect();
        Op { blocks, ..Op::new(op.kind, args, self.values(&op.results, true), op.origin.clone()) }
    }

    fn block(&mut self, block: &Block) -> Block {
        let inputs = self.values(&block.inputs, true);
        let ops = block.ops.iter().filter(|op| op.kind != OpKind::Const).map(|op| self.op(op)).collect();
        Block { inputs, ops, outputs: self.values(&block.outputs, false) }
    }
}

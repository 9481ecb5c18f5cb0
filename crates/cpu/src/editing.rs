//! What the rewrites of a function share. Every value keeps its id and type, though some are no longer computed.

use anekit_mil::ops::Class;
use anekit_mil::{Function, Literal, Op, OpKind, Tensor, TensorType, ValueId};

/// A new value with the name of another, which it stands for.
pub fn sibling(function: &mut Function, value: ValueId, ty: TensorType) -> ValueId {
    function.add_value(function[value].name.clone(), ty.into(), None)
}

pub fn set_operand(op: &mut Op, name: &str, value: ValueId) {
    op.args.retain(|(other, _)| other != name);
    op.args.push((name.into(), vec![value]));
}

pub fn set_attribute(function: &mut Function, op: &mut Op, name: &str, tensor: Tensor) {
    let value = function.add_value(String::new(), tensor.ty().clone().into(), Some(Literal::Tensor(tensor)));
    set_operand(op, name, value);
}

pub fn integers(list: &[usize]) -> Tensor {
    Tensor::new([list.len()], list.iter().map(|&number| number as i32).collect())
}

pub fn push_reshape(function: &mut Function, x: ValueId, result: ValueId) -> &mut Op {
    let shape = integers(&function.ty(result).shape);
    push(function, OpKind::Reshape, x, ("shape", shape), result)
}

pub fn push_transpose<'a>(
    function: &'a mut Function,
    x: ValueId,
    order: &[usize],
    result: ValueId,
) -> &'a mut Op {
    push(function, OpKind::Transpose, x, ("perm", integers(order)), result)
}

fn push<'a>(
    function: &'a mut Function,
    kind: OpKind,
    x: ValueId,
    (name, attribute): (&str, Tensor),
    result: ValueId,
) -> &'a mut Op {
    let mut op = Op::new(kind, vec![("x".into(), vec![x])], vec![result], Default::default());
    set_attribute(function, &mut op, name, attribute);
    function.body.ops.push(op);
    function.body.ops.last_mut().expect("it was just pushed")
}

/// Drops the ops whose work their readers have taken over.
pub fn drop_unread(function: &mut Function) {
    let mut uses = function.use_counts();
    let ops = &mut function.body.ops;
    let mut is_kept = vec![true; ops.len()];
    for (op, is_kept) in ops.iter().zip(&mut is_kept).rev() {
        let may_be_taken_over = op.kind.is(Class::Reshape)
            || matches!(op.kind, OpKind::Transpose | OpKind::Pad | OpKind::Tile | OpKind::DynamicRound);
        if may_be_taken_over && op.results.iter().all(|result| uses[result.0] == 0) {
            op.operands().for_each(|operand| uses[operand.0] -= 1);
            *is_kept = false;
        }
    }
    let mut is_kept = is_kept.into_iter();
    ops.retain(|_| is_kept.next() == Some(true));
}

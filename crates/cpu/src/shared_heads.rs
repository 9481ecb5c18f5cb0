//! Spares a decoder's step the copies of its key and value heads.
//!
//! Where several query heads share a key head, exporters repeat the whole past for each of them. With one token, those
//! queries can just as well be several rows of one head.

use std::collections::HashMap;

use anekit_mil::ops::{Call, Class};
use anekit_mil::{Function, Op, OpKind, ValueId};

use crate::editing;

pub fn rewrite(function: &mut Function) {
    let ops = &function.body.ops;
    if !ops.iter().any(|op| op.kind == OpKind::Tile) {
        return;
    }
    let is_move = |op: &&Op| op.kind == OpKind::Tile || op.kind.is(Class::Reshape);
    let moves: HashMap<_, _> = ops.iter().filter(is_move).map(|op| (op.results[0], op)).collect();
    let found: Vec<_> = ops.iter().map(|op| unrepeated_operands(&Call::new(function, op), &moves)).collect();
    for (mut op, found) in std::mem::take(&mut function.body.ops).into_iter().zip(found) {
        let Some([query, key, value]) = found else {
            function.body.ops.push(op);
            continue;
        };
        let &[batch, heads, _, _] = &function.ty(query).shape[..] else { unreachable!("it was matched") };
        let key_heads = function.ty(key).shape[1];
        let keys = function.ty(key).shape[3];
        let group = heads / key_heads;
        let reshaped = |function: &mut Function, value: ValueId, rows: usize| {
            let ty = function.ty(value);
            editing::sibling(function, value, ty.with_shape([batch, key_heads, rows, ty.width()]))
        };
        for (name, source, rows) in [("query", query, group), ("key", key, keys), ("value", value, keys)] {
            let operand = reshaped(function, source, rows);
            editing::push_reshape(function, source, operand);
            editing::set_operand(&mut op, name, operand);
        }
        let result = op.results[0];
        let grouped = reshaped(function, result, group);
        function.body.ops.push(Op { results: vec![grouped], ..op });
        editing::push_reshape(function, grouped, result);
    }
}

/// The query of an attention for one token, with its key and value as `[batch, key heads, 1, keys, size]`.
fn unrepeated_operands(call: &Call, moves: &HashMap<ValueId, &Op>) -> Option<[ValueId; 3]> {
    let is_plain =
        |(name, _): &(String, _)| matches!(name.as_str(), "query" | "key" | "value" | "mask" | "scale");
    if call.op.kind != OpKind::Attention || !call.op.args.iter().all(is_plain) {
        return None;
    }
    let &[batch, heads, 1, _] = &call.ty("query").ok()?.shape[..] else { return None };
    let has_mask_for_each_head = call.ty("mask").is_ok_and(|mask| mask.shape.iter().rev().nth(2) > Some(&1));
    let unrepeated = |name| {
        let reshape = moves.get(&call.op.arg(name)?).filter(|op| op.kind != OpKind::Tile)?;
        let tile = moves.get(&reshape.arg("x")?).filter(|op| op.kind == OpKind::Tile)?;
        let source = tile.arg("x")?;
        let &[items, key_heads @ (1..), 1, keys, size] = &call.function.ty(source).shape[..] else {
            return None;
        };
        let is_repeated = call.function.ty(tile.results[0]).shape
            == [batch, key_heads, heads / key_heads, keys, size]
            && call.ty(name).ok()?.shape == [items, heads, keys, size];
        (is_repeated && items == batch).then_some((source, key_heads))
    };
    let (key, key_heads) = unrepeated("key")?;
    let (value, value_heads) = unrepeated("value")?;
    (key_heads == value_heads && !has_mask_for_each_head).then_some([call.op.arg("query")?, key, value])
}

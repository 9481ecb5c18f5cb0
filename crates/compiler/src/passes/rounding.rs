//! Takes the rounding of activations out of a dynamically quantised model.

use std::collections::HashMap;

use anekit_mil::{Block, Function, OpKind};

/// The function without its `dynamic_round` ops. An engine computes in fp16, so it would pay for them and gain nothing.
pub fn without_dynamic_rounding(function: &Function) -> Function {
    let mut function = function.clone();
    drop_rounding(&mut function.body);
    function
}

fn drop_rounding(block: &mut Block) {
    let mut unrounded = HashMap::new();
    for mut op in std::mem::take(&mut block.ops) {
        op.replace_operands(&|value| unrounded.get(&value).copied().unwrap_or(value));
        op.blocks.iter_mut().for_each(drop_rounding);
        if let (OpKind::DynamicRound, Some(x), &[result]) = (op.kind, op.arg("x"), &op.results[..]) {
            if !block.outputs.contains(&result) {
                unrounded.insert(result, x);
                continue;
            }
            // An output must keep its name.
            op.kind = OpKind::Identity;
        }
        block.ops.push(op);
    }
}

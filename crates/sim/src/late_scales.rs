//! The other reading of the evidence on int8 weights: the codes are summed, and the scale applies afterwards.
//!
//! One dot product from an M5 Pro (cadamcat/llms-on-apple-neural-engine) matches only so. Its inputs were integers
//! too, so it may be a path of its own, and the simulator takes it only when asked.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{DType, Function, Literal, Op, OpKind, Tensor, ValueId};

/// Turns each convolution by scaled codes into one by the codes, a product with the scales and a sum with its bias.
pub fn rewrite(function: &mut Function) {
    let weights = Compressed::all(function);
    for mut op in std::mem::take(&mut function.body.ops) {
        let weight = op.arg("weight").and_then(|weight| weights.get(&weight));
        let (OpKind::Conv, Some(Compressed { codes, coding: Coding::Scales(scales) })) = (op.kind, weight)
        else {
            function.body.ops.push(op);
            continue;
        };
        let result = op.results[0];
        let by_channel = [vec![scales.count()], vec![1; codes.ty().rank() - 2]].concat();
        let mut later = vec![(OpKind::Mul, scales.clone())];
        later.extend(
            op.arg("bias").and_then(|bias| function.constant(bias)).map(|bias| (OpKind::Add, bias.clone())),
        );
        op.args.retain(|(name, _)| name != "weight" && name != "bias");
        op.args.push(("weight".into(), vec![constant(function, codes)]));
        for (kind, numbers) in later {
            let partial = function.add_value(String::new(), function[result].ty.clone(), None);
            let operand = constant(function, &numbers.reshape(by_channel.clone()));
            let args = vec![("x".into(), vec![partial]), ("y".into(), vec![operand])];
            let next = Op::new(kind, args, vec![result], op.origin.clone());
            function.body.ops.push(Op { results: vec![partial], ..op });
            op = next;
        }
        function.body.ops.push(op);
    }
}

fn constant(function: &mut Function, tensor: &Tensor) -> ValueId {
    let literal = Literal::Tensor(tensor.cast(DType::Fp16));
    function.add_value(String::new(), literal.ty(), Some(literal))
}

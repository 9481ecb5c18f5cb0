//! Stores a graph's weights in fewer bits.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anekit_mil::{Context, DType, Function, Literal, Result, Tensor};

use crate::lower::to_fp16;

/// Stores the constant weights of `linear` and `conv` ops as fp16.
pub fn weights_to_fp16(functions: &mut [Function]) -> Result<()> {
    let mut converted: HashMap<_, (Tensor, Tensor)> = HashMap::new();
    for function in functions {
        for index in 0..function.body.ops.len() {
            let op = &function.body.ops[index];
            let Some(id) = op.arg("weight") else { continue };
            let Some(weight) = function.constant(id).filter(|weight| weight.dtype() != DType::Fp16).cloned()
            else {
                continue;
            };
            let (_, halves) = match converted.entry(weight.identity()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert((weight.clone(), to_fp16(&weight).at(|| function.describe(op))?))
                }
            };
            let halves = Literal::Tensor(halves.clone());
            let copy = function.add_value(String::new(), halves.ty(), Some(halves));
            let args = &mut function.body.ops[index].args;
            args.iter_mut().filter(|(name, _)| name == "weight").for_each(|(_, values)| *values = vec![copy]);
        }
    }
    Ok(())
}

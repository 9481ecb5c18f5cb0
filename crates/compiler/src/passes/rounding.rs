//! Takes the integer arithmetic out of a dynamically quantised model.

use std::collections::HashMap;

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{Block, DType, Function, Literal, Op, OpKind, Tensor, ValueId, derived};

/// The function without its `dynamic_round` and `block_round` ops. An engine computes in fp16, so it would pay for them
/// and gain nothing.
///
/// A weight with zero points comes as int8 codes and a term beside their product. The two cancel too much for fp16,
/// so they become one weight of floats. So do weights in blocks, beside which `cpu` rounds activations too.
pub fn without_dynamic_rounding(function: &Function) -> Function {
    let mut function = function.clone();
    expand_blocks(&mut function);
    let has_merged = merge_offsets(&mut function) | drop_remainders(&mut function);
    drop_rounding(&mut function.body);
    if has_merged { super::prune(&function) } else { function }
}

fn expand_blocks(function: &mut Function) {
    let products = function.body.ops.iter().filter(|op| op.kind == OpKind::Linear);
    let weights: Vec<_> = products.filter_map(|op| op.arg("weight")).collect();
    for weight in weights {
        if let Some(blocks) = function.constant(weight).filter(|tensor| tensor.dtype().is_blocks()) {
            let halves = derived::tensor("fp16", &[blocks], || blocks.cast(DType::Fp16));
            function[weight].ty = halves.ty().clone().into();
            function[weight].constant = Some(Literal::Tensor(halves));
        }
    }
}

fn drop_rounding(block: &mut Block) {
    let mut unrounded = HashMap::new();
    for mut op in std::mem::take(&mut block.ops) {
        op.replace_operands(&|value| unrounded.get(&value).copied().unwrap_or(value));
        op.blocks.iter_mut().for_each(drop_rounding);
        if let (OpKind::DynamicRound | OpKind::BlockRound, Some(x), &[result]) =
            (op.kind, op.arg("x"), &op.results[..])
        {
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

/// Rewrites `linear(block_round(x)) + linear(x - block_round(x))` as its first term, and says whether there was any.
fn drop_remainders(function: &mut Function) -> bool {
    let graph = Graph::of(function);
    let sums = function.body.ops.iter().enumerate();
    let found: Vec<_> =
        sums.filter_map(|(position, sum)| Some((position, graph.main_term(sum)?.clone()))).collect();
    for (position, product) in found.iter().cloned() {
        let sum = &mut function.body.ops[position];
        *sum = Op { results: std::mem::take(&mut sum.results), ..product };
    }
    !found.is_empty()
}

/// Rewrites `product(x, codes) + product(x, row) * offsets` as one product, and says whether there was any.
fn merge_offsets(function: &mut Function) -> bool {
    let graph = Graph::of(function);
    let sums = function.body.ops.iter().enumerate();
    let found: Vec<_> = sums.filter_map(|(position, sum)| Some((position, graph.shifted(sum)?))).collect();
    // The steps of a recurrence share their weight.
    let mut merged = HashMap::new();
    for (position, Shifted { mut product, weight, row, offsets }) in found.iter().cloned() {
        let offsets = Tensor::new([offsets.len()], offsets);
        let sources = [&weight.codes, weight.coding.numbers(), &row, &offsets];
        let floats = derived::tensor("shifted", &sources, || {
            shifted_weight(&weight, &row.to_f32(), &offsets.to_f32())
        });
        let id = *merged.entry(floats.identity()).or_insert_with(|| {
            function.add_value(String::new(), floats.ty().clone().into(), Some(Literal::Tensor(floats)))
        });
        for (_, operands) in product.args.iter_mut().filter(|(name, _)| name == "weight") {
            *operands = vec![id];
        }
        let sum = &mut function.body.ops[position];
        *sum = Op { results: std::mem::take(&mut sum.results), ..product };
    }
    !found.is_empty()
}

fn shifted_weight(weight: &Compressed, row: &[f32], offsets: &[f32]) -> Tensor {
    let mut numbers = vec![0.0; weight.codes.count()];
    weight.read_rows(0, &mut numbers);
    for (numbers, offset) in numbers.chunks_mut(row.len()).zip(offsets.iter().cycle()) {
        for (number, factor) in numbers.iter_mut().zip(row) {
            *number += offset * factor;
        }
    }
    Tensor::new(weight.codes.shape(), numbers).cast(weight.ty().dtype)
}

/// A product whose weight is to get `row` times an offset added to each of its outputs.
#[derive(Clone)]
struct Shifted {
    product: Op,
    weight: Compressed,
    row: Tensor,
    /// One, or one for each output.
    offsets: Vec<f32>,
}

struct Graph<'a> {
    function: &'a Function,
    producers: HashMap<ValueId, &'a Op>,
}

impl<'a> Graph<'a> {
    fn of(function: &'a Function) -> Self {
        let producers = function.body.ops.iter().filter_map(|op| Some((*op.results.first()?, op))).collect();
        Self { function, producers }
    }

    /// The product of a rounded input, if `sum` adds that of the remainder to it.
    fn main_term(&self, sum: &Op) -> Option<&'a Op> {
        let made_by = |op: &Op, name: &str, kind: OpKind| self.operand(op, name).filter(|op| op.kind == kind);
        let main = made_by(sum, "x", OpKind::Linear)?;
        let rest = made_by(sum, "y", OpKind::Linear)?;
        let rounding = made_by(main, "x", OpKind::BlockRound)?;
        let remainder = made_by(rest, "x", OpKind::Sub)?;
        let is_remainder = remainder.arg("x") == rounding.arg("x") && remainder.arg("y") == main.arg("x");
        (sum.kind == OpKind::Add && is_remainder && rest.arg("bias").is_none()).then_some(main)
    }

    fn operand(&self, op: &Op, name: &str) -> Option<&'a Op> {
        self.producers.get(&op.arg(name)?).copied()
    }

    fn shifted(&self, sum: &Op) -> Option<Shifted> {
        if sum.kind != OpKind::Add {
            return None;
        }
        let product = self.operand(sum, "x").filter(|op| matches!(op.kind, OpKind::Linear | OpKind::Conv))?;
        if self.operand(product, "x")?.kind != OpKind::DynamicRound {
            return None;
        }
        let weight = Compressed::made_by(self.function, self.operand(product, "weight")?)?;
        let mut term = self.operand(sum, "y")?;
        let mut offsets = vec![1.0];
        // Simplification moves a single offset into the row.
        if term.kind == OpKind::Mul {
            let factors = self.function.constant(term.arg("y")?)?;
            let axis = if product.kind == OpKind::Conv { 1 } else { factors.ty().rank().checked_sub(1)? };
            let is_by_output =
                factors.count() == weight.outputs() && factors.shape().get(axis) == Some(&factors.count());
            if factors.count() != 1 && !is_by_output {
                return None;
            }
            offsets = factors.to_f32().into_owned();
            term = self.operand(term, "x")?;
        }
        let row = self.function.constant(term.arg("weight")?)?;
        let is_one_output = row.shape().split_first() == Some((&1, &weight.codes.shape()[1..]));
        let keeps_type = self.function[sum.results[0]].ty == self.function[product.results[0]].ty;
        let fits = is_one_output && keeps_type && self.is_like(term, product);
        fits.then(|| Shifted { product: product.clone(), weight, row: row.clone(), offsets })
    }

    /// Whether `term` is `product` but for its weight, and has no bias.
    fn is_like(&self, term: &Op, product: &Op) -> bool {
        let is_same = |name: &str| match (term.arg(name), product.arg(name)) {
            (Some(one), Some(other)) if one != other => {
                self.function[one].constant.is_some()
                    && self.function[one].constant == self.function[other].constant
            }
            (one, other) => one == other,
        };
        let names = term.args.iter().chain(&product.args).map(|(name, _)| name.as_str());
        let mut shared = names.filter(|name| !["weight", "bias"].contains(name));
        term.kind == product.kind && term.arg("bias").is_none() && shared.all(is_same)
    }
}

//! Recognises attention that an exporter spelt out, so that devices only need to know the `attention` op.
//!
//! ```text
//! scores  = matmul(query, key)
//! scores  = scores * number            any number of these, or divisions
//! scores  = scores + mask              optional
//! weights = softmax(scores, axis = -1)
//! result  = matmul(weights, value)
//! ```
//!
//! Casts between float types may come anywhere.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::{Call, layout, reduction};
use anekit_mil::{Function, Literal, Op, OpKind, Origin, Tensor, ValueId, derived};

use super::prune;

/// The engine scales the queries before the product, and by a larger factor they might leave the range of fp16.
const LARGEST_SCALE: f64 = 128.0;

/// Also prunes the function, whose shapes must be fixed.
pub fn fuse_attention(function: &Function) -> Function {
    let mut function = prune(function);
    let mut matches = Graph::of(&function).matches();
    if matches.is_empty() {
        return function;
    }
    let ops = std::mem::take(&mut function.body.ops);
    let names = function.values.iter().map(|value| value.name.clone()).collect();
    let mut rewriter = Rewriter { function, names };
    for op in ops {
        match op.results.first().and_then(|result| matches.remove(result)) {
            Some(found) => rewriter.attention(found, op),
            None => rewriter.function.body.ops.push(op),
        }
    }
    prune(&rewriter.function)
}

/// The operands of one attention.
struct Match {
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Option<ValueId>,
    scale: f64,
}

/// A value, and the order of its axes that has a row for each token.
struct Operand {
    value: ValueId,
    order: Vec<usize>,
}

struct Graph<'a> {
    function: &'a Function,
    /// The op behind each value that has one reader. Only such an op can become part of another.
    private_producers: HashMap<ValueId, &'a Op>,
}

impl<'a> Graph<'a> {
    fn of(function: &'a Function) -> Self {
        let uses = function.use_counts();
        let mut private_producers = HashMap::new();
        for op in function.computations() {
            if let [result] = op.results[..]
                && uses[result.0] == 1
            {
                private_producers.insert(result, op);
            }
        }
        Self { function, private_producers }
    }

    /// By the result of their last product.
    fn matches(&self) -> HashMap<ValueId, Match> {
        let products = self.function.computations().filter(|op| op.kind == OpKind::Matmul);
        products
            .filter_map(|op| Some((op.results[0], self.attention(&Call::new(self.function, op))?)))
            .collect()
    }

    fn attention(&self, last: &Call) -> Option<Match> {
        let weights = last.op.arg("x")?;
        let product = matrix_product(last)?;
        let weighs_whole_batch = self.function.ty(weights).shape.starts_with(&product.batch)
            && self.function.ty(weights).rank() == product.batch.len() + 2;
        if product.transpose_x || !weighs_whole_batch {
            return None;
        }
        let softmax = self.producer(weights)?;
        if softmax.op.kind != OpKind::Softmax
            || reduction::softmax_axis(&softmax).ok()? != product.batch.len() + 1
        {
            return None;
        }
        let (scores, mask) = self.unmasked(softmax.op.arg("x")?);
        let (first, scale) = self.scaled_product(scores)?;
        let scoring = matrix_product(&first)?;
        // PyTorch's exporters put part of the scale on the keys, after they are transposed.
        let (key, key_scale) = self.unscaled(first.op.arg("y")?);
        let scale = scale * key_scale;
        let query = first.op.arg("x")?;
        if scale <= 0.0 || scale > LARGEST_SCALE || self.function.ty(query).dtype != last.result_type().dtype
        {
            return None;
        }
        Some(Match {
            query: self.operand(query, scoring.transpose_x),
            key: self.operand(key, !scoring.transpose_y),
            value: self.operand(last.op.arg("y")?, product.transpose_y),
            mask,
            scale,
        })
    }

    /// The op that makes a value for its one reader, looking through casts between float types.
    fn producer(&self, value: ValueId) -> Option<Call<'a>> {
        let mut op = *self.private_producers.get(&value)?;
        while matches!(op.kind, OpKind::Cast | OpKind::Identity) {
            let x = op.arg("x")?;
            if !self.function.ty(x).dtype.is_float() {
                return None;
            }
            op = self.private_producers.get(&x)?;
        }
        Some(Call::new(self.function, op))
    }

    /// The scores before a mask is added, and that mask if there is one.
    fn unmasked(&self, masked: ValueId) -> (ValueId, Option<ValueId>) {
        if let Some(sum) = self.producer(masked)
            && sum.op.kind == OpKind::Add
            && let Some((x, y)) = sum.op.arg("x").zip(sum.op.arg("y"))
        {
            for (scores, mask) in [(x, y), (y, x)] {
                let keeps_shape = self.function.ty(scores).shape == sum.result_type().shape;
                if keeps_shape && self.scaled_product(scores).is_some() {
                    return (scores, Some(mask));
                }
            }
        }
        (masked, None)
    }

    /// The `matmul` that `scores` is a multiple of, and the factor.
    fn scaled_product(&self, mut scores: ValueId) -> Option<(Call<'a>, f64)> {
        let mut scale = 1.0;
        loop {
            let call = self.producer(scores)?;
            if call.op.kind == OpKind::Matmul {
                return Some((call, scale));
            }
            let (x, factor) = self.scaling(&call)?;
            scores = x;
            scale *= factor;
        }
    }

    /// What a value is a multiple of, and the factor.
    fn unscaled(&self, value: ValueId) -> (ValueId, f64) {
        let producer = self.private_producers.get(&value).map(|op| Call::new(self.function, op));
        let scaling = producer.and_then(|call| self.scaling(&call));
        // A large factor may be what brings the value into the range of fp16.
        scaling.filter(|(_, factor)| (1.0 / 64.0..=1.0).contains(factor)).unwrap_or((value, 1.0))
    }

    /// The operand and the factor of an op that multiplies or divides by one number.
    fn scaling(&self, call: &Call) -> Option<(ValueId, f64)> {
        let x = call.op.arg("x")?;
        let y = call.op.arg("y")?;
        let (scaled, factor) = match (call.op.kind, self.number(x), self.number(y)) {
            (OpKind::Mul, _, Some(factor)) => (x, factor),
            (OpKind::Mul, Some(factor), _) => (y, factor),
            (OpKind::RealDiv, _, Some(divisor)) => (x, divisor.recip()),
            _ => return None,
        };
        let keeps_type = self.function.ty(scaled) == call.result_type();
        (keeps_type && factor.is_finite()).then_some((scaled, factor))
    }

    fn number(&self, value: ValueId) -> Option<f64> {
        let constant = self.function.constant(value)?;
        (constant.count() == 1).then(|| constant.to_f64()[0])
    }

    /// A transpose that makes a transposed operand is merged with the one that undoes it.
    fn operand(&self, value: ValueId, is_transposed: bool) -> Operand {
        let rank = self.function.ty(value).rank();
        let mut operand = Operand { value, order: (0..rank).collect() };
        if !is_transposed {
            return operand;
        }
        if let Some(op) = self.private_producers.get(&value)
            && op.kind == OpKind::Transpose
            && let Some(x) = op.arg("x")
            && let Ok(order) = layout::permutation(&Call::new(self.function, op))
        {
            operand = Operand { value: x, order };
        }
        operand.order.swap(rank - 2, rank - 1);
        operand
    }
}

/// The sizes of a product of float matrices that are not empty.
fn matrix_product(call: &Call) -> Option<Matmul> {
    let is_matrix = |name| call.float(name).is_ok_and(|ty| ty.rank() >= 2 && ty.count() > 0);
    if is_matrix("x") && is_matrix("y") { Matmul::of(call).ok() } else { None }
}

struct Rewriter {
    function: Function,
    names: HashSet<String>,
}

impl Rewriter {
    /// Appends an attention in the place of its `last` product.
    fn attention(&mut self, found: Match, last: Op) {
        let mut operands = vec![
            ("query", self.reordered(found.query, &last.origin)),
            ("key", self.reordered(found.key, &last.origin)),
            ("value", self.reordered(found.value, &last.origin)),
            ("scale", self.constant(Tensor::scalar(found.scale as f32))),
        ];
        operands.extend(found.mask.map(|mask| ("mask", mask)));
        self.push(OpKind::Attention, operands, last.results[0], &last.origin);
    }

    fn reordered(&mut self, Operand { value, order }: Operand, origin: &Origin) -> ValueId {
        if order.is_sorted() {
            return value;
        }
        if let Some(constant) = self.function.constant(value) {
            let permuted =
                derived::tensor(&format!("permuted {order:?}"), &[constant], || constant.permute(&order));
            return self.constant(permuted);
        }
        let ty = self.function.ty(value);
        let ty = ty.with_shape(order.iter().map(|&axis| ty.shape[axis]).collect::<Vec<_>>());
        let mut name = self.function[value].name.clone();
        while !self.names.insert(name.clone()) {
            name += "_transposed";
        }
        let result = self.function.add_value(name, ty.into(), None);
        let perm = self.constant(Tensor::new([order.len()], order.iter().map(|&axis| axis as i32).collect()));
        self.push(OpKind::Transpose, vec![("x", value), ("perm", perm)], result, origin);
        result
    }

    fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.function.add_value(String::new(), tensor.ty().clone().into(), Some(Literal::Tensor(tensor)))
    }

    fn push(&mut self, kind: OpKind, mut operands: Vec<(&str, ValueId)>, result: ValueId, origin: &Origin) {
        operands.sort();
        let args = operands.into_iter().map(|(name, value)| (name.into(), vec![value])).collect();
        self.function.body.ops.push(Op::new(kind, args, vec![result], origin.clone()));
    }
}

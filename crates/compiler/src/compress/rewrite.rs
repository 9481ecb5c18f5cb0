//! Puts new weights into a function, with the ops that undo their scaling.

use std::collections::HashSet;

use anekit_mil::{Arg, Function, Literal, Op, OpKind, Origin, Tensor, Type, ValueId, args};

use super::{Replacement, Stored};
use crate::passes;

/// `replacement` is asked about each op, by its index.
pub fn replace<'a>(function: &Function, replacement: impl Fn(usize) -> Option<&'a Replacement>) -> Function {
    let names = function.values.iter().map(|value| value.name.clone()).collect();
    let mut writer = Writer { function: function.clone(), names, origin: Origin::default() };
    for (index, op) in std::mem::take(&mut writer.function.body.ops).into_iter().enumerate() {
        match replacement(index) {
            Some(replacement) if op.kind == OpKind::Gather => writer.table(op, replacement.weight.data()),
            Some(replacement) => writer.product(op, replacement),
            None => writer.function.body.ops.push(op),
        }
    }
    passes::prune(&writer.function)
}

struct Writer {
    function: Function,
    names: HashSet<String>,
    origin: Origin,
}

impl Writer {
    fn table(&mut self, mut op: Op, table: &Tensor) {
        let rows = op.results[0];
        self.function[rows].ty = table.ty().with_shape(self.function.ty(rows).shape.clone()).into();
        set(&mut op, "x", Some(self.literal(Literal::Tensor(table.clone()))));
        self.function.body.ops.push(op);
    }

    fn product(&mut self, mut op: Op, replacement: &Replacement) {
        self.origin = op.origin.clone();
        let result = op.results[0];
        let ty = self.function[op.results[0]].ty.clone();
        let stem = self.function[result].name.clone();
        let weight = match &replacement.weight {
            Stored::Dense(tensor) => self.literal(Literal::Tensor(tensor.clone())),
            Stored::Compressed(compressed) => {
                let weight = self.value(&stem, "weight", compressed.ty().into());
                let (kind, operands) = compressed.definition();
                self.push(kind, operands, weight)
            }
        };
        set(&mut op, "weight", Some(weight));
        // Channels are the last axis of a `linear`, and the second of a `conv`.
        let (dtype, dims) = ty.dims().expect("a product gives a tensor");
        let trailing = vec![1; if op.kind == OpKind::Linear { 0 } else { dims.len() - 2 }];
        let per_channel = |numbers: &[f32]| {
            Tensor::new([&[numbers.len()], &trailing[..]].concat(), numbers.to_vec()).cast(dtype)
        };
        if let Some((factors, x)) = replacement.input_factors.as_ref().zip(op.arg("x")) {
            let scaled = self.value(&stem, "input", self.function[x].ty.clone());
            set(&mut op, "x", Some(self.push(OpKind::Mul, args![x = x, y = per_channel(factors)], scaled)));
        }
        let Some(factors) = &replacement.output_factors else { return self.function.body.ops.push(op) };

        let mut later = vec![(OpKind::Mul, Arg::from(per_channel(factors)))];
        let mut constant = replacement.correction.clone();
        if let Some(bias) = op.arg("bias") {
            if let Some(bias) = self.function.constant(bias) {
                let sums = constant.get_or_insert_with(|| vec![0.0; factors.len()]);
                for (sum, bias) in sums.iter_mut().zip(&*bias.to_f32()) {
                    *sum += bias;
                }
            } else {
                let like = per_channel(factors).ty().clone();
                let cast = self.value(&stem, "bias", like.with_shape([factors.len()]).into());
                self.push(OpKind::Cast, args![x = bias, dtype = dtype.name()], cast);
                let shaped = self.value(&stem, "bias", like.clone().into());
                later.push((
                    OpKind::Add,
                    self.push(OpKind::Reshape, args![x = cast, shape = &like.shape[..]], shaped).into(),
                ));
            }
        }
        later.extend(constant.map(|numbers| (OpKind::Add, per_channel(&numbers).into())));
        set(&mut op, "bias", None);
        let mut x = self.value(&stem, "unscaled", ty.clone());
        let count = later.len();
        self.function.body.ops.push(Op { results: vec![x], ..op });
        for (index, (kind, y)) in later.into_iter().enumerate() {
            let next = if index + 1 == count { result } else { self.value(&stem, "scaled", ty.clone()) };
            x = self.push(kind, vec![("x", x.into()), ("y", y)], next);
        }
    }

    fn value(&mut self, stem: &str, role: &str, ty: Type) -> ValueId {
        let mut name = format!("{stem}_{role}");
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        self.function.add_value(name, ty, None)
    }

    fn literal(&mut self, literal: Literal) -> ValueId {
        self.function.add_value(String::new(), literal.ty(), Some(literal))
    }

    fn push(&mut self, kind: OpKind, operands: Vec<(&str, Arg)>, result: ValueId) -> ValueId {
        let operands = operands.into_iter().filter_map(|(name, operand)| match operand {
            Arg::Values(values) => Some((name.into(), values)),
            Arg::Literal(literal) => Some((name.into(), vec![self.literal(literal)])),
            Arg::Absent => None,
        });
        let op = Op::new(kind, operands.collect(), vec![result], self.origin.clone());
        self.function.body.ops.push(op);
        result
    }
}

/// Changes or removes an operand that the op has.
fn set(op: &mut Op, name: &str, value: Option<ValueId>) {
    op.args.retain(|(other, _)| other != name || value.is_some());
    op.args
        .iter_mut()
        .filter(|(other, _)| other == name)
        .for_each(|(_, values)| *values = Vec::from_iter(value));
}

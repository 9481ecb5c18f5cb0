//! Replaces an op by a simpler one, given the ops that make its operands. What falls unused is left for pruning.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::{Arg, DType, Function, Op, OpKind, Tensor, TensorType, ValueId, args};

use super::{activations, layout, norms, products};

pub(super) type Args = Vec<(&'static str, Arg)>;

pub(super) enum Rewrite {
    /// The result is a value that exists already.
    Same(ValueId),
    Op(OpKind, Args),
    /// The op with some of its arguments changed.
    Amended(Op, Args),
    /// A `linear` of `x` whose weight is the transpose of a constant.
    Linear(ValueId, ValueId),
    /// `x` minus another op's result.
    Difference(ValueId, OpKind, Args),
}

type Rule = fn(&Graph, &Call) -> Option<Rewrite>;

const RULES: &[Rule] = &[
    layout::idle,
    layout::merged,
    activations::gated,
    activations::logarithm,
    norms::norm,
    norms::gain_and_offset,
    products::constant_matmul,
    products::scale_and_bias,
];

/// The function as rewritten so far.
pub(super) struct Graph {
    pub function: Function,
    producers: HashMap<ValueId, usize>,
    uses: HashMap<ValueId, usize>,
}

pub(super) fn simplify(mut function: Function) -> Function {
    let ops = std::mem::take(&mut function.body.ops);
    let outputs: HashSet<_> = function.body.outputs.iter().copied().collect();
    let mut uses = HashMap::new();
    for value in ops.iter().flat_map(Op::operands).chain(outputs.iter().copied()) {
        *uses.entry(value).or_default() += 1;
    }
    let mut names: HashSet<_> = function.values.iter().map(|value| value.name.clone()).collect();
    let mut graph = Graph { function, producers: HashMap::new(), uses };
    let mut aliases = HashMap::new();
    let mut transposes = HashMap::new();
    for mut op in ops.into_iter().filter(|op| op.kind != OpKind::Const) {
        op.replace_operands(&|value| aliases.get(&value).copied().unwrap_or(value));
        let call = Call::new(&graph.function, &op);
        let rules = if op.results.len() == 1 { RULES } else { &[] };
        match rules.iter().find_map(|rule| rule(&graph, &call)) {
            None => graph.push(op),
            Some(Rewrite::Same(value)) if outputs.contains(&op.results[0]) => {
                graph.replace(op, OpKind::Identity, args![x = value])
            }
            Some(Rewrite::Same(value)) => {
                *graph.uses.entry(value).or_default() += graph.uses[&op.results[0]] - 1;
                aliases.insert(op.results[0], value);
            }
            Some(Rewrite::Op(kind, args)) => graph.replace(op, kind, args),
            Some(Rewrite::Linear(x, matrix)) => {
                let weight = *transposes.entry(matrix).or_insert_with(|| graph.transposed(matrix));
                graph.replace(op, OpKind::Linear, args![x = x, weight = weight]);
            }
            Some(Rewrite::Amended(producer, args)) => {
                let amended = Op { results: op.results, ..producer };
                graph.amend(amended, args);
            }
            Some(Rewrite::Difference(x, kind, args)) => {
                let mut name = graph.function[op.results[0]].name.clone();
                while !names.insert(name.clone()) {
                    name += "_total";
                }
                graph.amend(Op::new(kind, Vec::new(), Vec::new(), op.origin.clone()), args);
                let y = graph.add_result_to_last(name);
                graph.replace(op, OpKind::Sub, args![x = x, y = y]);
            }
        }
    }
    graph.function
}

impl Graph {
    fn push(&mut self, op: Op) {
        self.producers.extend(op.results.iter().map(|&result| (result, self.function.body.ops.len())));
        self.function.body.ops.push(op);
    }

    fn replace(&mut self, op: Op, kind: OpKind, args: Args) {
        self.amend(Op::new(kind, Vec::new(), op.results, op.origin), args);
    }

    fn amend(&mut self, mut op: Op, args: Args) {
        for (name, arg) in args {
            let values = match arg {
                Arg::Values(values) => values,
                Arg::Literal(literal) => {
                    vec![self.function.add_value(String::new(), literal.ty(), Some(literal))]
                }
                Arg::Absent => continue,
            };
            // The op that read these before may live on, so they never count as read by one op alone.
            for &value in values.iter() {
                *self.uses.entry(value).or_default() += 1;
            }
            op.args.retain(|(known, _)| known != name);
            op.args.push((name.into(), values));
        }
        op.args.sort();
        self.push(op);
    }

    /// Makes a constant's transpose, for all the ops that read it to share.
    fn transposed(&mut self, matrix: ValueId) -> ValueId {
        let stored = self.function.constant(matrix).expect("only constants are transposed");
        let tensor = anekit_mil::derived::tensor("transposed", &[stored], || stored.transpose());
        let value = self.function.add_value(
            String::new(),
            tensor.ty().clone().into(),
            Some(anekit_mil::Literal::Tensor(tensor)),
        );
        self.uses.insert(value, self.uses[&matrix] - 1);
        value
    }

    fn add_result_to_last(&mut self, name: String) -> ValueId {
        let last = self.function.body.ops.len() - 1;
        let mut types =
            Call::new(&self.function, &self.function.body.ops[last]).infer().expect("rules make sound ops");
        let result = self.function.add_value(name, types.remove(0).into(), None);
        self.function.body.ops[last].results.push(result);
        result
    }

    pub fn ty(&self, value: ValueId) -> &TensorType {
        self.function.ty(value)
    }

    pub fn producer(&self, value: ValueId) -> Option<Call<'_>> {
        Some(Call::new(&self.function, &self.function.body.ops[*self.producers.get(&value)?]))
    }

    pub fn made_by(&self, value: ValueId, kind: OpKind) -> Option<Call<'_>> {
        self.producer(value).filter(|call| call.op.kind == kind)
    }

    /// The `x` of the op of this kind that makes `value`.
    pub fn under(&self, value: ValueId, kind: OpKind) -> Option<ValueId> {
        self.made_by(value, kind)?.op.arg("x")
    }

    pub fn is_read_once(&self, value: ValueId) -> bool {
        self.uses.get(&value) == Some(&1)
    }

    pub fn number(&self, value: ValueId) -> Option<f64> {
        self.function.constant(value).filter(|tensor| tensor.count() == 1).map(|tensor| tensor.to_f64()[0])
    }

    /// The other operand and the number, if an op of this kind makes `value` from them.
    pub fn with_number(&self, value: ValueId, kind: OpKind) -> Option<(ValueId, f64)> {
        let call = self.made_by(value, kind)?;
        arrangements(&call).find_map(|(x, y)| Some((x, self.number(y)?)))
    }
}

/// A binary op's operands, and again swapped if their order does not matter.
pub(super) fn arrangements(call: &Call) -> impl Iterator<Item = (ValueId, ValueId)> + use<> {
    let pair = call.op.arg("x").zip(call.op.arg("y"));
    let commutes = matches!(call.op.kind, OpKind::Add | OpKind::Mul);
    let swapped = if commutes { pair.map(|(x, y)| (y, x)) } else { None };
    pair.into_iter().chain(swapped)
}

/// Whether a constant is `wanted`, as nearly as its type and a few written digits allow.
pub(super) fn is_near(actual: f64, wanted: f64, dtype: DType) -> bool {
    (actual - wanted).abs() <= wanted.abs() * if dtype.bits() <= 16 { 2e-3 } else { 2e-5 }
}

/// A constant as one vector for the `axes` of `shape`, if it is the same all along the other axes.
pub(super) fn along(constant: &Tensor, shape: &[usize], axes: &[usize]) -> Option<Tensor> {
    let own = anekit_mil::shape::with_rank(constant.shape(), shape.len());
    let spread: Vec<_> =
        (0..shape.len()).map(|axis| if axes.contains(&axis) { shape[axis] } else { 1 }).collect();
    let fits =
        own.len() == shape.len() && own.iter().zip(&spread).all(|(own, spread)| own == spread || *own == 1);
    fits.then(|| {
        constant
            .reshape(own)
            .broadcast_to(&spread)
            .reshape(axes.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())
    })
}

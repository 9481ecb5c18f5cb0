//! Reverse-mode differentiation of portable graphs. It runs before lowering, so any graph trains on any device.

mod blends;
mod convolution;
mod expand;
mod indexing;
mod rules;
mod spelt;
mod windows;

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::{
    Arg, Builder, Context, Function, OpKind, Result, Tensor, TensorType, ValueId, args, bail, ensure,
};

use crate::passes;

/// Differentiates a function of fixed shapes, whose first output is the loss, with respect to the named inputs.
///
/// The result takes one more input, a number that every gradient is multiplied by. It returns the loss and
/// then the gradient of each parameter. A backward op keeps the origin of its forward op.
pub fn differentiate(function: &Function, parameters: &[&str]) -> Result<Function> {
    differentiate_keeping(function, parameters, 0)
}

/// As [`differentiate`], but the `kept` outputs after the loss are returned too, after the gradients.
///
/// Any outputs beyond those only mark values that pass no gradient back.
pub fn differentiate_keeping(function: &Function, parameters: &[&str], kept: usize) -> Result<Function> {
    ensure!(function.body.outputs.len() > kept, "a function to be trained gives its loss first");
    let loss = function.body.outputs[0];
    let ty = function.ty(loss);
    ensure!(
        ty.count() == 1 && ty.dtype.is_float(),
        "the loss must be one float, not {ty}; reduce it with reduce_mean"
    );
    let active = dependents(function, parameters, &function.body.outputs[1 + kept..]);
    let (mut builder, outputs) = expand::rebuild(function, &active)?;
    let loss = outputs[0];
    let (kept, detached) = outputs[1..].split_at(kept);
    let forward = builder.function().clone();
    // These names must not be those of the caller's inputs.
    let taken = |name: &String| forward.body.inputs.iter().any(|&input| forward[input].name == *name);
    let unused = |stem: &str| {
        (0..)
            .map(|length| stem.to_string() + &"_".repeat(length))
            .find(|name| !taken(name))
            .expect("names never end")
    };
    let seed = builder.input(&unused("loss_scale"), ty.clone())?;
    let active = dependents(&forward, parameters, detached);
    let mut tape = Tape { active, gradients: HashMap::from([(loss, seed)]), ..Tape::new(builder) };
    for op in forward.body.ops.iter().rev() {
        if let Some(&gradient) = op
            .results
            .first()
            .filter(|result| tape.active.contains(result))
            .and_then(|result| tape.gradients.get(result))
        {
            tape.builder.origin = op.origin.clone();
            tape.propagate(&Call::new(&forward, op), gradient).in_op(&forward, op)?;
        }
    }
    tape.builder.output(&unused("loss"), loss)?;
    for (index, name) in parameters.iter().enumerate() {
        let input = forward.body.inputs.iter().find(|&&input| forward[input].name == *name);
        let Some(&gradient) = input.and_then(|input| tape.gradients.get(input)) else {
            bail!("the loss does not depend on the parameter `{name}`; use it, or make it a constant");
        };
        tape.builder.output(&unused(&format!("gradient_{index}")), gradient)?;
    }
    for (index, &value) in kept.iter().enumerate() {
        tape.builder.output(&unused(&format!("kept_{index}")), value)?;
    }
    passes::fix_shapes_of_any_size(&tape.builder.finish(), &[])
}

/// The float values that depend on a parameter, other than through a `detached` one.
fn dependents(function: &Function, parameters: &[&str], detached: &[ValueId]) -> HashSet<ValueId> {
    let mut active: HashSet<_> =
        function.arguments().filter(|&input| parameters.contains(&function[input].name.as_str())).collect();
    for op in function.computations() {
        let is_detached = op.results.iter().any(|result| detached.contains(result));
        if !is_detached && op.operands().any(|operand| active.contains(&operand)) {
            active.extend(op.results.iter().filter(|&&result| function.ty(result).dtype.is_float()));
        }
    }
    active
}

struct Tape {
    builder: Builder,
    active: HashSet<ValueId>,
    /// For each forward value, the sum of what has come back to it so far.
    gradients: HashMap<ValueId, ValueId>,
    /// Each is made once, as some are as large as a vocabulary's table.
    zeros: HashMap<TensorType, Tensor>,
}

impl Tape {
    fn new(builder: Builder) -> Self {
        Self { builder, active: HashSet::new(), gradients: HashMap::new(), zeros: HashMap::new() }
    }

    /// Adds to an operand's gradient, making the term only if the operand needs one.
    fn give(
        &mut self,
        operand: Option<ValueId>,
        term: impl FnOnce(&mut Self) -> Result<ValueId>,
    ) -> Result<()> {
        let Some(operand) = operand.filter(|operand| self.active.contains(operand)) else { return Ok(()) };
        let term = term(self)?;
        let ty = self.builder.ty(operand).clone();
        let mut term = self.reshape(term, &ty.shape)?;
        if self.builder.ty(term).dtype != ty.dtype {
            term = self.builder.op(OpKind::Cast, args![x = term, dtype = ty.dtype.name()])?;
        }
        if let Some(&earlier) = self.gradients.get(&operand) {
            term = self.binary(OpKind::Add, earlier, term)?;
        }
        self.gradients.insert(operand, term);
        Ok(())
    }

    fn shape(&self, value: ValueId) -> Vec<usize> {
        self.builder.ty(value).shape.clone()
    }

    fn unary(&mut self, kind: OpKind, x: ValueId) -> Result<ValueId> {
        self.builder.op(kind, args![x = x])
    }

    fn binary(&mut self, kind: OpKind, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.builder.op(kind, args![x = x, y = y])
    }

    /// A constant of `like`'s element type with one number throughout.
    fn filled(&mut self, like: ValueId, shape: &[usize], number: f64) -> ValueId {
        let ty = TensorType::new(self.builder.ty(like).dtype, shape);
        let count = ty.count();
        self.builder.tensor(if number == 0.0 {
            self.zeros.entry(ty.clone()).or_insert_with(|| Tensor::zeros(ty)).clone()
        } else {
            Tensor::from_numbers(ty, std::iter::repeat_n(number, count))
        })
    }

    fn with_number(&mut self, kind: OpKind, x: ValueId, number: f64) -> Result<ValueId> {
        let y = self.filled(x, &[], number);
        self.binary(kind, x, y)
    }

    fn reshape(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.shape(x) == shape {
            Ok(x)
        } else {
            self.builder.op(OpKind::Reshape, args![x = x, shape = shape])
        }
    }

    fn narrow(&mut self, x: ValueId, axis: usize, start: usize, length: usize) -> Result<ValueId> {
        let mut begin = vec![0; self.shape(x).len()];
        let mut size = self.shape(x);
        (begin[axis], size[axis]) = (start, length);
        self.builder.op(OpKind::SliceBySize, args![x = x, begin = &begin[..], size = &size[..]])
    }

    /// Undoes a broadcast from `shape`.
    fn sum_to(&mut self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        let wide = self.shape(x);
        let narrow = anekit_mil::shape::with_rank(shape, wide.len());
        let axes: Vec<_> = (0..wide.len()).filter(|&axis| narrow[axis] != wide[axis]).collect();
        if axes.is_empty() {
            Ok(x)
        } else {
            self.builder.op(OpKind::ReduceSum, args![x = x, axes = &axes[..], keep_dims = true])
        }
    }

    /// A composite that takes the forward op's operands, the gradient, and perhaps the forward op's kind.
    fn composite(
        &mut self,
        kind: OpKind,
        call: &Call,
        gradient: ValueId,
        of: Option<OpKind>,
    ) -> Result<ValueId> {
        let mut operands: Vec<_> =
            call.op.args.iter().map(|(name, values)| (name.as_str(), Arg::Values(values.clone()))).collect();
        operands.extend(args![gradient = gradient, of = of.map(OpKind::name)]);
        self.builder.op(kind, operands)
    }
}

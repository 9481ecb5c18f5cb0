//! Rewrites the cross entropy of a wide linear layer so that its logits are made and reduced a tile at a time.
//!
//! A row's loss depends only on the log-sum-exp of the other logits, less its target's. So the host gets one
//! number for each tile, and takes the same cross entropy over those. With the target apart from the rest, a
//! probability near 1 keeps its distance from 1, which fp16 would round away.

use std::collections::HashMap;

use anekit_mil::ops::Class;
use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Arg, Builder, DType, Function, Op, OpKind, Result, Tensor, TensorType, ValueId, args};

use super::Tile;
use crate::passes;

/// fp16 holds every place in a tile exactly, and a tile's weights are about as many as a layer's.
const CLASSES: usize = 2048;
/// Added to the target's logit, so that it does not count among the others.
const HIDDEN: f32 = -16384.0;

struct Head<'a> {
    linear: &'a Op,
    /// What is done to each logit afterwards, such as a cap.
    functions: Vec<&'a Op>,
    loss: &'a Op,
    classes: usize,
}

/// What the host makes of the targets. Each has an element or a row for each of them.
#[derive(Clone, Copy)]
struct Targets {
    /// 0, which is where the target's logit will be, or negative for a row that is left out.
    classes: ValueId,
    tiles: ValueId,
    places: ValueId,
    weights: ValueId,
    biases: Option<ValueId>,
}

/// The function with one more input for each tile of a trained weight or bias. `None` if it has no such head.
pub fn in_tiles(function: &Function, parameters: &[&str]) -> Result<Option<(Function, Vec<Tile>)>> {
    let Some(head) = Head::of(function, parameters) else { return Ok(None) };
    let builder = Builder::new(&function.name);
    let mut rewriter = Rewriter { function, parameters, builder, values: HashMap::new(), tiles: Vec::new() };
    for &input in &function.body.inputs {
        let own = rewriter.builder.input(&function[input].name, function[input].ty.clone())?;
        rewriter.values.insert(input, own);
    }
    let given = head.loss.arg("targets").expect("the op has been verified");
    let mut targets = None;
    for op in function.computations() {
        // As early as may be, since work for the host would otherwise cut a program in two.
        if targets.is_none() && (rewriter.values.contains_key(&given) || function.constant(given).is_some()) {
            targets = Some(rewriter.targets(&head, given)?);
        }
        let results = match targets {
            Some(targets) if std::ptr::eq(op, head.loss) => vec![rewriter.loss(&head, targets)?],
            _ => rewriter.op(op, None)?,
        };
        rewriter.values.extend(op.results.iter().copied().zip(results));
    }
    for &output in &function.body.outputs {
        let own = rewriter.value(output);
        rewriter.builder.output(&function[output].name, own)?;
    }
    Ok(Some((passes::prune(rewriter.builder.function()), rewriter.tiles)))
}

impl<'a> Head<'a> {
    fn of(function: &'a Function, parameters: &[&str]) -> Option<Self> {
        let producer = |value| function.computations().find(|op| op.results == [value]);
        let is_number = |value| function.constant(value).is_some_and(|constant| constant.count() == 1);
        let loss = function.computations().find(|op| op.kind == OpKind::CrossEntropy)?;
        let logits = function.ty(loss.arg("logits")?);
        let mut functions = Vec::new();
        let mut op = producer(loss.arg("logits")?)?;
        while op.kind != OpKind::Linear {
            let x = op.arg("x")?;
            let is_function = op.kind.is(Class::Elementwise)
                && op.operands().all(|operand| operand == x || is_number(operand));
            if is_function {
                functions.insert(0, op);
            } else if !op.kind.is(Class::Reshape) {
                return None;
            }
            op = producer(x)?;
        }
        let can_be_cut = |value: ValueId| match function.constant(value) {
            Some(constant) => matches!(constant.dtype(), DType::Fp16 | DType::Bf16 | DType::Fp32),
            None => parameters.contains(&function[value].name.as_str()) || int8(function, value).is_some(),
        };
        let sums = function.ty(op.results[0]);
        let suits = logits.width() > CLASSES
            && sums.width() == logits.width()
            && [sums.dtype, logits.dtype] == [DType::Fp32; 2]
            && ["weight", "bias"].into_iter().filter_map(|name| op.arg(name)).all(can_be_cut)
            && function.computations().all(|op| op.blocks.is_empty());
        suits.then_some(Self { linear: op, functions, loss, classes: logits.width() })
    }
}

/// A compressed head is in this form, as four bits would cost it too much.
fn int8(function: &Function, weight: ValueId) -> Option<Compressed> {
    Compressed::of(function, weight).filter(|weight| matches!(weight.coding, Coding::Scales(_)))
}

struct Rewriter<'a> {
    function: &'a Function,
    parameters: &'a [&'a str],
    builder: Builder,
    /// The copy of each value.
    values: HashMap<ValueId, ValueId>,
    tiles: Vec<Tile>,
}

impl Rewriter<'_> {
    fn value(&mut self, value: ValueId) -> ValueId {
        match &self.function[value].constant {
            Some(literal) => self.builder.constant(literal.clone()),
            None => self.values[&value],
        }
    }

    /// Copies an op, perhaps with another `x`.
    fn op(&mut self, op: &Op, x: Option<ValueId>) -> Result<Vec<ValueId>> {
        self.builder.origin = op.origin.clone();
        let mut operands = Vec::new();
        for (name, values) in &op.args {
            let own = |&value: &ValueId| match x {
                Some(x) if op.arg("x") == Some(value) => x,
                _ => self.value(value),
            };
            operands.push((name.as_str(), Arg::Values(values.iter().map(own).collect())));
        }
        self.builder.op_with_results(op.kind, operands)
    }

    fn targets(&mut self, head: &Head, given: ValueId) -> Result<Targets> {
        self.builder.origin = head.loss.origin.clone();
        let rows = self.function.ty(given).count();
        let given = self.value(given);
        let given = self.builder.op(OpKind::Cast, args![x = given, dtype = "int32"])?;
        let given = self.reshape(given, [rows])?;
        let classes = self.builder.op(OpKind::Minimum, args![x = given, y = 0])?;
        let indices = self.builder.op(OpKind::Maximum, args![x = given, y = 0])?;
        // These are looked up, since whatever is computed from cast integers stays on the host.
        let mut by_class = |number: fn(usize) -> usize| {
            let numbers = (0..head.classes).map(|class| number(class) as f32).collect();
            let table = self.builder.tensor(Tensor::new([head.classes], numbers));
            self.look_up(table, indices)
        };
        let tiles = by_class(|class| class / CLASSES)?;
        let places = by_class(|class| class % CLASSES)?;
        let weights = self.rows_of(head.linear.arg("weight").expect("the op has been verified"), indices)?;
        let biases = head.linear.arg("bias").map(|bias| self.rows_of(bias, indices)).transpose()?;
        Ok(Targets { classes, tiles, places, weights, biases })
    }

    /// Some rows of a weight or a bias. Only those are expanded if it is compressed.
    fn rows_of(&mut self, whole: ValueId, indices: ValueId) -> Result<ValueId> {
        let Some(Compressed { codes, coding }) = int8(self.function, whole) else {
            let whole = self.value(whole);
            return self.look_up(whole, indices);
        };
        let [codes, scales] = [codes, coding.numbers().clone()].map(|table| self.builder.tensor(table));
        let (codes, scales) = (self.look_up(codes, indices)?, self.look_up(scales, indices)?);
        self.builder.op(OpKind::Mul, args![x = codes, y = scales])
    }

    /// A matrix of fp32, with a row for each index.
    fn look_up(&mut self, table: ValueId, indices: ValueId) -> Result<ValueId> {
        let rows = self.builder.ty(indices).count();
        let found = self.builder.op(OpKind::Gather, args![x = table, indices = indices, axis = 0])?;
        let found = self.builder.op(OpKind::Cast, args![x = found, dtype = "fp32"])?;
        self.reshape(found, [rows, self.builder.ty(found).count() / rows])
    }

    fn loss(&mut self, head: &Head, targets: Targets) -> Result<ValueId> {
        self.builder.origin = head.linear.origin.clone();
        let x = self.value(head.linear.arg("x").expect("the op has been verified"));
        let rows = self.builder.ty(x).rows();
        let x = self.reshape(x, [rows, self.builder.ty(x).width()])?;

        let terms = self.builder.op(OpKind::Mul, args![x = x, y = targets.weights])?;
        let mut logit = self.builder.op(OpKind::ReduceSum, args![x = terms, axes = [1], keep_dims = true])?;
        if let Some(biases) = targets.biases {
            logit = self.builder.op(OpKind::Add, args![x = logit, y = biases])?;
        }
        let logit = self.finished(head, logit)?;
        let mut scores = vec![self.builder.tensor(Tensor::zeros(TensorType::new(DType::Fp32, [1, rows])))];

        let is_place = self.one_hot(targets.places, rows)?;
        for first in (0..head.classes).step_by(CLASSES) {
            let classes = first..head.classes.min(first + CLASSES);
            let weight = self.cut(head.linear.arg("weight"), &classes)?;
            let bias = self.cut(head.linear.arg("bias"), &classes)?;
            let logits = self.builder.op(OpKind::Linear, args![x = x, weight = weight, bias = bias])?;
            let logits = self.finished(head, logits)?;
            // GPT-2's logits are all near -100, where fp16 has steps of 0.06. This also keeps a row's gradients at a sum of 0.
            let logits = self.builder.op(OpKind::Sub, args![x = logits, y = logit])?;

            let number = self.builder.tensor(Tensor::scalar((first / CLASSES) as f32));
            let is_here = self.is_equal(targets.tiles, number)?;
            let penalty = self.builder.op(OpKind::Mul, args![x = is_here, y = HIDDEN])?;
            let is_place = self
                .builder
                .op(OpKind::SliceBySize, args![x = is_place, begin = [0, 0], size = [rows, classes.len()]])?;
            let penalties = self.builder.op(OpKind::Mul, args![x = is_place, y = penalty])?;
            let others = self.builder.op(OpKind::Add, args![x = logits, y = penalties])?;
            scores.push(
                self.builder.op(OpKind::ReduceLogSumExp, args![x = others, axes = [1], keep_dims = true])?,
            );
        }

        let scores: Vec<_> =
            scores.into_iter().map(|score| self.reshape(score, [1, rows])).collect::<Result<_>>()?;
        let scores = self.builder.op(OpKind::Concat, args![values = scores, axis = 0])?;
        let scores = self.builder.op(OpKind::Transpose, args![x = scores, perm = [1, 0]])?;
        self.builder.origin = head.loss.origin.clone();
        self.builder.op(OpKind::CrossEntropy, args![logits = scores, targets = targets.classes])
    }

    /// Applies the head's functions to a matrix of sums.
    fn finished(&mut self, head: &Head, mut logits: ValueId) -> Result<ValueId> {
        let shape = [self.builder.ty(logits).rows(), self.builder.ty(logits).width()];
        for function in &head.functions {
            logits = self.op(function, Some(logits))?[0];
        }
        self.builder.origin = head.linear.origin.clone();
        self.reshape(logits, shape)
    }

    /// `[rows, CLASSES]`. It is made transposed, which is how the engine holds the logits.
    fn one_hot(&mut self, places: ValueId, rows: usize) -> Result<ValueId> {
        let all = Tensor::new([CLASSES, 1], (0..CLASSES).map(|place| place as f32).collect());
        let all = self.builder.tensor(all);
        let places = self.reshape(places, [1, rows])?;
        let is_place = self.is_equal(places, all)?;
        self.builder.op(OpKind::Transpose, args![x = is_place, perm = [1, 0]])
    }

    /// 1 where two whole numbers are equal, and 0 elsewhere.
    fn is_equal(&mut self, x: ValueId, y: ValueId) -> Result<ValueId> {
        let difference = self.builder.op(OpKind::Sub, args![x = x, y = y])?;
        let distance = self.builder.op(OpKind::Abs, args![x = difference])?;
        let nearness = self.builder.op(OpKind::Sub, args![x = 1f32, y = distance])?;
        self.builder.op(OpKind::Relu, args![x = nearness])
    }

    /// Some rows of a weight or a bias: a constant if it is frozen, and otherwise a new input.
    fn cut(&mut self, whole: Option<ValueId>, rows: &std::ops::Range<usize>) -> Result<Option<ValueId>> {
        let Some(whole) = whole else { return Ok(None) };
        if let Some(constant) = self.function.constant(whole) {
            return Ok(Some(self.builder.tensor(constant.narrow(0, rows.start, rows.len()))));
        }
        if let Some(compressed) = int8(self.function, whole) {
            return compressed.narrow(rows.start, rows.len()).emit(&mut self.builder).map(Some);
        }
        let name = &self.function[whole].name;
        let parameter = self.parameters.iter().position(|known| known == name).expect("the head can be cut");
        self.tiles.push(Tile { parameter, rows: rows.clone() });
        let TensorType { dtype, mut shape } = self.function.ty(whole).clone();
        shape[0] = rows.len();
        self.builder
            .input(&format!("{name}_from_row_{}", rows.start), TensorType::new(dtype, shape))
            .map(Some)
    }

    fn reshape<const N: usize>(&mut self, x: ValueId, shape: [usize; N]) -> Result<ValueId> {
        if self.builder.ty(x).shape == shape {
            return Ok(x);
        }
        self.builder.op(OpKind::Reshape, args![x = x, shape = shape])
    }
}

//! Building a graph in Rust.

use std::sync::atomic::{AtomicU64, Ordering};

use anekit_formats::onnx::Noise;
use anekit_mil::{
    self as mil, Arg, Builder, Literal, Op, OpKind, Program, TensorType, ValueId, ensure, text,
};

use crate::train::Objective;
use crate::{DType, Result, Tensor};

/// A parameter's name, the function's input that takes it, and its first value.
pub type NamedParameter = (String, String, mil::Tensor);

/// A graph under construction. Each call checks its operands, so an error points at the line that caused it.
pub struct Graph {
    builder: Builder,
    id: u64,
    /// Inputs of the builder that are parameters, with their values.
    parameters: Vec<(ValueId, mil::Tensor)>,
    /// Inputs of the builder that are the masks of dropouts, with their rates.
    masks: Vec<(ValueId, f32)>,
}

/// An input, a constant or a result in one [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    graph: u64,
    id: ValueId,
}

/// An argument of [`Graph::op`], made with `into()` from a value, a list of values, a tensor, a number,
/// a list of integers, a bool or a string.
#[derive(Clone, Debug)]
pub struct Operand(Content);

#[derive(Clone, Debug)]
enum Content {
    Values(Vec<Value>),
    Literal(Arg),
}

macro_rules! operand_from {
    ($($ty:ty: $value:ident => $content:expr;)+) => {
        $(impl From<$ty> for Operand { fn from($value: $ty) -> Self { Self($content) } })+
    };
}

operand_from! {
    Value: value => Content::Values(vec![value]);
    Vec<Value>: values => Content::Values(values);
    Tensor: tensor => Content::Literal(tensor.0.into());
    f32: number => Content::Literal(number.into());
    i32: number => Content::Literal(number.into());
    Vec<i32>: numbers => Content::Literal(numbers[..].into());
    bool: flag => Content::Literal(flag.into());
    &str: word => Content::Literal(word.into());
}

impl Default for Graph {
    fn default() -> Self {
        static GRAPHS: AtomicU64 = AtomicU64::new(0);
        Self {
            builder: Builder::new("main"),
            id: GRAPHS.fetch_add(1, Ordering::Relaxed),
            parameters: Vec::new(),
            masks: Vec::new(),
        }
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares an input. A name has ASCII letters, digits and `_`, and does not start with a digit.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<Value> {
        let id = self.builder.input(name, TensorType::new(dtype.inner(), shape))?;
        Ok(self.wrap(id))
    }

    /// An fp32 weight that a [`Trainer`](crate::Trainer) changes. To a [`Model`](crate::Model) it is a constant.
    pub fn parameter(&mut self, name: &str, value: &Tensor) -> Result<Value> {
        let input = self.input(name, DType::Fp32, value.shape())?;
        self.parameters.push((input.id, value.cast(DType::Fp32).0));
        Ok(input)
    }

    /// A constant, such as a weight.
    pub fn constant(&mut self, tensor: &Tensor) -> Value {
        let id = self.builder.tensor(tensor.0.clone());
        self.wrap(id)
    }

    /// Appends any supported op that has one result, by its name and argument names in MIL.
    ///
    /// ```
    /// # let mut graph = anekit::Graph::new();
    /// let x = graph.input("x", anekit::DType::Fp32, &[2, 3])?;
    /// let sums = graph.op("reduce_sum", [("x", x.into()), ("axes", vec![1].into())])?;
    /// assert_eq!(graph.shape(sums)?, [2]);
    /// # Ok::<(), anekit::Error>(())
    /// ```
    pub fn op<'a>(
        &mut self,
        kind: &str,
        arguments: impl IntoIterator<Item = (&'a str, Operand)>,
    ) -> Result<Value> {
        let argument = |(name, Operand(content))| match content {
            Content::Literal(literal) => Ok((name, literal)),
            Content::Values(values) => Ok((
                name,
                Arg::Values(values.into_iter().map(|value| self.unwrap(value)).collect::<Result<_>>()?),
            )),
        };
        let arguments = arguments.into_iter().map(argument).collect::<Result<_>>()?;
        let id = self.builder.op(OpKind::from_name(kind), arguments)?;
        Ok(self.wrap(id))
    }

    /// `x + y`, broadcast as in numpy.
    pub fn add(&mut self, x: Value, y: Value) -> Result<Value> {
        self.op("add", [("x", x.into()), ("y", y.into())])
    }

    /// `x * y`, broadcast as in numpy.
    pub fn mul(&mut self, x: Value, y: Value) -> Result<Value> {
        self.op("mul", [("x", x.into()), ("y", y.into())])
    }

    /// The matrix product, as numpy's `@`.
    pub fn matmul(&mut self, x: Value, y: Value) -> Result<Value> {
        self.op("matmul", [("x", x.into()), ("y", y.into())])
    }

    /// `x` times the transpose of `weight`, which is `[outputs, inputs]`, plus `bias`.
    pub fn linear(&mut self, x: Value, weight: Value, bias: Option<Value>) -> Result<Value> {
        let bias = bias.map(|bias| ("bias", bias.into()));
        self.op("linear", [("x", x.into()), ("weight", weight.into())].into_iter().chain(bias))
    }

    /// `max(x, 0)`.
    pub fn relu(&mut self, x: Value) -> Result<Value> {
        self.op("relu", [("x", x.into())])
    }

    /// Softmax over the last axis.
    pub fn softmax(&mut self, x: Value) -> Result<Value> {
        self.op("softmax", [("x", x.into())])
    }

    /// In a [`Trainer`](crate::Trainer)'s steps, zeroes each element with the probability `rate` and divides the others
    /// by `1 - rate`. Anywhere else it is `x`.
    pub fn dropout(&mut self, x: Value, rate: f32) -> Result<Value> {
        ensure!((0.0..=1.0).contains(&rate), "the rate of a dropout must be from 0 to 1, not {rate}");
        let ty = self.builder.ty(self.unwrap(x)?).clone();
        ensure!(ty.dtype.is_float(), "dropout takes floats, not {ty}");
        let mask = self.builder.input(&format!("anekit_dropout_{}", self.masks.len()), ty)?;
        self.masks.push((mask, rate));
        self.mul(x, self.wrap(mask))
    }

    /// The mean over rows of `-log(softmax(logits)[target])`, leaving out rows whose target is negative.
    pub fn cross_entropy(&mut self, logits: Value, targets: Value) -> Result<Value> {
        self.op("cross_entropy", [("logits", logits.into()), ("targets", targets.into())])
    }

    /// Returns a value from the graph under a name.
    pub fn output(&mut self, name: &str, value: Value) -> Result<()> {
        Ok(self.builder.output(name, self.unwrap(value)?)?)
    }

    /// The type of a value's elements.
    pub fn dtype(&self, value: Value) -> Result<DType> {
        // Types narrower than a byte are widened wherever they come out.
        Ok(DType::of(self.builder.ty(self.unwrap(value)?).dtype).unwrap_or(DType::Int8))
    }

    /// A value's shape.
    pub fn shape(&self, value: Value) -> Result<&[usize]> {
        Ok(&self.builder.ty(self.unwrap(value)?).shape)
    }

    /// The graph as MIL text, with its constants written out. [`Model::from_mil`](crate::Model::from_mil) reads it.
    pub fn to_mil(&self) -> String {
        text::print(&self.program())
    }

    pub(crate) fn of_builder(builder: Builder) -> Self {
        Self { builder, ..Self::default() }
    }

    pub(crate) fn program(&self) -> Program {
        let mut function = self.builder.function().clone();
        function.body.inputs.retain(|&input| !self.is_mask(input));
        for op in &mut function.body.ops {
            if op.arg("y").is_some_and(|y| self.is_mask(y)) {
                op.kind = OpKind::Identity;
                op.args.retain(|(name, _)| name == "x");
            }
        }
        for (id, value) in &self.parameters {
            function.body.inputs.retain(|input| input != id);
            function[*id].constant = Some(Literal::Tensor(value.clone()));
        }
        let constants = self
            .parameters
            .iter()
            .map(|(id, _)| Op::new(OpKind::Const, Vec::new(), vec![*id], Default::default()));
        function.body.ops.splice(0..0, constants);
        Program::new(vec![function])
    }

    /// The function that gives `loss`, with the parameters as inputs.
    pub(crate) fn objective(&self, loss: Value) -> Result<Objective> {
        let mut function = self.builder.function().clone();
        function.body.outputs = vec![self.unwrap(loss)?];
        let named = |(id, value): &(ValueId, mil::Tensor)| {
            (function[*id].name.clone(), function[*id].name.clone(), value.clone())
        };
        let parameters = self.parameters.iter().map(named).collect();
        function.body.inputs.sort_by_key(|&input| self.is_mask(input));
        let noise = self.masks.iter().map(|&(_, rate)| Noise::Dropout(rate)).collect();
        Ok(Objective { noise, fingerprint: self.fingerprint(), ..Objective::plain(function, parameters) })
    }

    /// A checksum of the ops, the constants of floats, and the parameters' names and shapes. Checkpoints store it.
    /// Integers are left out, so that the batch may have another size.
    fn fingerprint(&self) -> u32 {
        let function = self.builder.function();
        let mut checksum = crc32fast::Hasher::new();
        for op in function.computations() {
            checksum.update(op.kind.name().as_bytes());
            let constants = op.operands().filter_map(|operand| function.constant(operand));
            for constant in constants.filter(|constant| constant.dtype().is_float()) {
                checksum.update(constant.bytes());
            }
        }
        for (id, value) in &self.parameters {
            checksum.update(format!("{}{:?}", function[*id].name, value.shape()).as_bytes());
        }
        checksum.finalize()
    }

    fn is_mask(&self, value: ValueId) -> bool {
        self.masks.iter().any(|&(mask, _)| mask == value)
    }

    fn wrap(&self, id: ValueId) -> Value {
        Value { graph: self.id, id }
    }

    fn unwrap(&self, value: Value) -> Result<ValueId> {
        ensure!(value.graph == self.id, "this value belongs to another graph");
        Ok(value.id)
    }
}

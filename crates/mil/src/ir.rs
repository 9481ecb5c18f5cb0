//! Programs in typed SSA form. Values are indices into their function, so analyses are plain vectors.

use std::collections::HashSet;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use crate::{DType, OpKind, Result, Tensor, TensorType, Type, bail, ensure, ops};

/// How scalars are spelt: `tensor<int32, []>` in `program(1.0)`, `int32` in `program(1.3)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    V1_0,
    V1_3,
}

pub type Attributes = Vec<(String, Literal)>;

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub dialect: Dialect,
    pub attributes: Attributes,
    pub functions: Vec<Function>,
}

impl Program {
    /// A program with the header that has most often been given to the Neural Engine's compiler.
    pub fn new(functions: Vec<Function>) -> Self {
        let build_info = [
            ("coremlc-component-MIL", "3510.2.1"),
            ("coremlc-version", "3505.4.1"),
            ("coremltools-component-milinternal", ""),
            ("coremltools-version", "9.0"),
        ];
        let entries = build_info.map(|(key, value)| (Payload::Text(key.into()), Payload::Text(value.into())));
        let string = || Box::new(Type::Tensor(TensorType::new(DType::String, [])));
        let literal = Literal::Structured(Type::Dict(string(), string()), Payload::Dict(entries.into()));
        Self { dialect: Dialect::V1_3, attributes: vec![("buildInfo".into(), literal)], functions }
    }

    pub fn function(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.name == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub usize);

#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    /// Empty for a literal written inline as an argument.
    pub name: String,
    pub ty: Type,
    /// The content of an inline literal or of a `const` op.
    pub constant: Option<Literal>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub name: String,
    pub opset: String,
    pub attributes: Attributes,
    pub values: Vec<Value>,
    pub body: Block,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Block {
    pub inputs: Vec<ValueId>,
    pub ops: Vec<Op>,
    pub outputs: Vec<ValueId>,
}

impl Function {
    pub fn new(name: &str) -> Self {
        let name = name.into();
        let opset = "ios18".into();
        Self { name, opset, attributes: Vec::new(), values: Vec::new(), body: Block::default() }
    }

    pub fn add_value(&mut self, name: String, ty: Type, constant: Option<Literal>) -> ValueId {
        self.values.push(Value { name, ty, constant });
        ValueId(self.values.len() - 1)
    }

    /// Moves the data that files hold in attributes to where the IR has it: a `const`'s value to its result,
    /// and the operands of a compressed weight from before ios18 to its arguments.
    pub fn adopt_attributes(&mut self, op: &mut Op) -> Result<()> {
        if op.kind == OpKind::Const {
            let position = op.attributes.iter().position(|(name, _)| name == "val");
            let (Some(position), &[result], [], []) =
                (position, &op.results[..], &op.args[..], &op.blocks[..])
            else {
                bail!("a const has one result, no arguments and a `val` attribute");
            };
            let (_, literal) = op.attributes.remove(position);
            let declared = &self[result].ty;
            let actual = literal.ty();
            ensure!(*declared == actual, "this const is declared as {declared}, but its value is {actual}");
            self[result].constant = Some(literal);
        } else if ops::has_operands_as_attributes(
            op.kind,
            op.attributes.iter().map(|(name, _)| name.as_str()),
        ) {
            for (name, literal) in op.attributes.extract_if(.., |(name, _)| name != "name") {
                op.args.push((name, vec![self.add_value(String::new(), literal.ty(), Some(literal))]));
            }
        }
        Ok(())
    }

    /// The type of a value in a function whose shapes have been fixed.
    ///
    /// # Panics
    /// If the value is not a tensor of known shape.
    pub fn ty(&self, value: ValueId) -> &TensorType {
        self[value].ty.tensor().expect("shapes are fixed before a function is compiled or run")
    }

    pub fn constant(&self, value: ValueId) -> Option<&Tensor> {
        match &self[value].constant {
            Some(Literal::Tensor(tensor)) => Some(tensor),
            _ => None,
        }
    }

    /// The inputs that a caller supplies: all but the states.
    pub fn arguments(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.body.inputs.iter().copied().filter(|&input| !self[input].ty.is_state())
    }

    pub fn states(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.body.inputs.iter().copied().filter(|&input| self[input].ty.is_state())
    }

    /// The ops that do work: all but `const`.
    pub fn computations(&self) -> impl Iterator<Item = &Op> {
        self.body.ops.iter().filter(|op| op.kind != OpKind::Const)
    }

    /// For each value, how often it is an operand or an output.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        for value in self.body.ops.iter().flat_map(Op::operands).chain(self.body.outputs.iter().copied()) {
            counts[value.0] += 1;
        }
        counts
    }

    /// Names an op for a message: where it came from, its kind and its result.
    pub fn describe(&self, op: &Op) -> String {
        let result = op.results.first().map(|&result| format!(" `{}`", self[result].name));
        let what = format!("{}{}", op.kind, result.unwrap_or_default());
        match op.origin.to_string() {
            origin if origin.is_empty() => what,
            origin => format!("{origin}: {what}"),
        }
    }
}

impl Index<ValueId> for Function {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }
}

impl IndexMut<ValueId> for Function {
    fn index_mut(&mut self, id: ValueId) -> &mut Value {
        &mut self.values[id.0]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Op {
    pub kind: OpKind,
    /// Named operands. Only a variadic parameter has more than one value.
    pub args: Vec<(String, Vec<ValueId>)>,
    pub results: Vec<ValueId>,
    pub attributes: Attributes,
    pub blocks: Vec<Block>,
    pub origin: Origin,
}

impl Op {
    pub fn new(
        kind: OpKind,
        args: Vec<(String, Vec<ValueId>)>,
        results: Vec<ValueId>,
        origin: Origin,
    ) -> Self {
        Self { kind, args, results, attributes: Vec::new(), blocks: Vec::new(), origin }
    }

    pub fn list(&self, name: &str) -> &[ValueId] {
        self.args.iter().find(|(arg, _)| arg == name).map_or(&[], |(_, values)| values)
    }

    pub fn arg(&self, name: &str) -> Option<ValueId> {
        self.list(name).first().copied()
    }

    /// Every value that the op reads: its arguments, and what its blocks take from outside.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.args.iter().flat_map(|(_, values)| values.iter().copied()).chain(self.captures())
    }

    /// Changes what the op and its blocks read.
    pub fn replace_operands(&mut self, new: &impl Fn(ValueId) -> ValueId) {
        self.args.iter_mut().flat_map(|(_, values)| values).for_each(|value| *value = new(*value));
        for block in &mut self.blocks {
            for op in block.ops.iter_mut() {
                op.replace_operands(new);
            }
            for output in block.outputs.iter_mut() {
                *output = new(*output);
            }
        }
    }

    fn captures(&self) -> Vec<ValueId> {
        if self.blocks.is_empty() {
            return Vec::new();
        }
        let mut seen = HashSet::new();
        let mut captures = Vec::new();
        for block in &self.blocks {
            seen.extend(block.inputs.iter().chain(block.ops.iter().flat_map(|op| &op.results)).copied());
            let read = block.ops.iter().flat_map(Op::operands).chain(block.outputs.iter().copied());
            captures.extend(read.filter(|&value| seen.insert(value)));
        }
        captures
    }
}

/// Where an op came from. Passes hand it on, so that any message can name the user's line or layer.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Origin {
    pub line: Option<usize>,
    /// A layer path such as `model.layers.3.mlp.down_proj`.
    pub scope: Option<Arc<str>>,
    /// Which of a model's repeated layers the op belongs to.
    pub layer: Option<usize>,
}

/// An origin is no part of a program's meaning, so all compare equal.
impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.scope, self.line) {
            (Some(scope), _) => f.write_str(scope),
            (None, Some(line)) => write!(f, "line {line}"),
            (None, None) => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Literal {
    Tensor(Tensor),
    Text(String),
    /// A tensor that is still in its weight file.
    Blob(BlobRef),
    /// Any other value, such as the header's dictionary, kept as it was written.
    Structured(Type, Payload),
}

impl Literal {
    pub fn ty(&self) -> Type {
        match self {
            Self::Tensor(tensor) => tensor.ty().clone().into(),
            Self::Text(_) => TensorType::new(DType::String, []).into(),
            Self::Blob(blob) => blob.ty.clone().into(),
            Self::Structured(ty, _) => ty.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BlobRef {
    pub ty: TensorType,
    pub path: String,
    /// The position of the blob's record, not of its data.
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    Word(String),
    Text(String),
    List(Vec<Payload>),
    Tuple(Vec<Payload>),
    Dict(Vec<(Payload, Payload)>),
}

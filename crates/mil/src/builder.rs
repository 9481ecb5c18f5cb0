//! Builds a function op by op, checking types at each call.

use std::collections::{HashMap, HashSet};

use crate::ops::Call;
use crate::{
    Block, Context, DType, Function, Literal, Op, OpKind, Origin, Result, Tensor, TensorType, Type, ValueId,
    ensure, f16, invalid, shape,
};

/// An operand: values already in the function, or a literal that becomes a named `const`.
#[derive(Clone, Debug)]
pub enum Arg {
    Values(Vec<ValueId>),
    Literal(Literal),
    Absent,
}

/// Named operands for [`Builder::op`]: `args![x = input, axis = -1]`.
#[macro_export]
macro_rules! args {
    ($($name:ident = $value:expr),* $(,)?) => { vec![$((stringify!($name), $crate::Arg::from($value))),*] };
}

macro_rules! arg_from {
    ($($ty:ty: $value:ident => $arg:expr;)+) => {
        $(impl From<$ty> for Arg { fn from($value: $ty) -> Self { $arg } })+
    };
}

arg_from! {
    ValueId: value => Arg::Values(vec![value]);
    Vec<ValueId>: values => Arg::Values(values);
    Tensor: tensor => Arg::Literal(Literal::Tensor(tensor));
    &str: text => Arg::Literal(Literal::Text(text.into()));
    bool: flag => Tensor::from_integers(TensorType::new(DType::Bool, []), [flag.into()]).into();
    i32: number => Tensor::scalar(number).into();
    usize: number => Tensor::scalar(saturate(number)).into();
    f32: number => Tensor::scalar(number).into();
    f16: number => Tensor::scalar(number).into();
    &[i32]: numbers => Tensor::new([numbers.len()], numbers.to_vec()).into();
    &[usize]: numbers => Tensor::new([numbers.len()], numbers.iter().copied().map(saturate).collect()).into();
}

fn saturate(number: usize) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}

impl<const N: usize> From<[usize; N]> for Arg {
    fn from(numbers: [usize; N]) -> Self {
        numbers.as_slice().into()
    }
}

impl<T: Into<Arg>> From<Option<T>> for Arg {
    fn from(value: Option<T>) -> Self {
        value.map_or(Arg::Absent, Into::into)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum ConstantKey {
    Content(TensorType, Vec<u8>),
    Identity((usize, TensorType)),
}

#[derive(Clone)]
pub struct Builder {
    function: Function,
    names: HashMap<String, ValueId>,
    constants: HashMap<ConstantKey, ValueId>,
    ports: HashSet<ValueId>,
    reserved: HashSet<String>,
    /// Given to every op made from now on.
    pub origin: Origin,
}

impl Builder {
    pub fn new(name: &str) -> Self {
        let function = Function::new(name);
        Self {
            function,
            names: HashMap::new(),
            constants: HashMap::new(),
            ports: HashSet::new(),
            reserved: HashSet::new(),
            origin: Origin::default(),
        }
    }

    pub fn function(&self) -> &Function {
        &self.function
    }

    pub fn ty(&self, value: ValueId) -> &TensorType {
        self.function.ty(value)
    }

    pub fn input(&mut self, name: &str, ty: impl Into<Type>) -> Result<ValueId> {
        let ty = ty.into();
        let tensor = ty.tensor().ok_or_else(|| invalid!("input `{name}` needs a fixed shape"))?;
        shape::checked_count(&tensor.shape).at(|| format!("input `{name}`"))?;
        self.vacate(name)?;
        let value = self.function.add_value(name.into(), ty, None);
        self.names.insert(name.into(), value);
        self.function.body.inputs.push(value);
        self.ports.insert(value);
        Ok(value)
    }

    /// A named `const`. Equal small constants, and views of the same weights, are made once.
    pub fn constant(&mut self, literal: Literal) -> ValueId {
        let key = match &literal {
            Literal::Tensor(tensor) if tensor.count() > 16 => Some(ConstantKey::Identity(tensor.identity())),
            Literal::Tensor(tensor) => {
                Some(ConstantKey::Content(tensor.ty().clone(), tensor.bytes().to_vec()))
            }
            Literal::Text(text) => {
                Some(ConstantKey::Content(TensorType::new(DType::String, []), text.clone().into()))
            }
            _ => None,
        };
        if let Some(&known) = key.as_ref().and_then(|key| self.constants.get(key)) {
            return known;
        }
        let value = self.distinct_constant(literal);
        self.constants.extend(key.map(|key| (key, value)));
        value
    }

    /// A named `const` that no other use shares.
    pub fn distinct_constant(&mut self, literal: Literal) -> ValueId {
        let value = self.named_value("const", literal.ty(), Some(literal));
        self.function.body.ops.push(Op::new(OpKind::Const, Vec::new(), vec![value], self.origin.clone()));
        value
    }

    pub fn tensor(&mut self, tensor: Tensor) -> ValueId {
        self.constant(Literal::Tensor(tensor))
    }

    /// Appends an op that has one result.
    pub fn op(&mut self, kind: OpKind, args: Vec<(&str, Arg)>) -> Result<ValueId> {
        let results = self.op_with_results(kind, args)?;
        ensure!(results.len() == 1, "{kind} has {} results where one was expected", results.len());
        Ok(results[0])
    }

    pub fn op_with_results(&mut self, kind: OpKind, args: Vec<(&str, Arg)>) -> Result<Vec<ValueId>> {
        self.control(kind, args, Vec::new())
    }

    /// Appends a `cond` with its two branches, or a `while_loop` with its condition and its body.
    pub fn control(
        &mut self,
        kind: OpKind,
        mut args: Vec<(&str, Arg)>,
        blocks: Vec<Block>,
    ) -> Result<Vec<ValueId>> {
        // Apple's tools write arguments in alphabetical order.
        args.sort_by_key(|(name, _)| *name);
        let args = args.into_iter().filter_map(|(name, arg)| match arg {
            Arg::Values(values) => Some((name.to_string(), values)),
            Arg::Literal(literal) => Some((name.to_string(), vec![self.constant(literal)])),
            Arg::Absent => None,
        });
        let op = Op { blocks, ..Op::new(kind, args.collect(), Vec::new(), self.origin.clone()) };
        let types = Call::new(&self.function, &op).infer().in_op(&self.function, &op)?;
        Ok(self.append(op, types))
    }

    /// Appends an op whose results are known to have these types.
    pub fn append(&mut self, mut op: Op, types: Vec<TensorType>) -> Vec<ValueId> {
        op.results = types.into_iter().map(|ty| self.named_value(op.kind.name(), ty.into(), None)).collect();
        let results = op.results.clone();
        self.function.body.ops.push(op);
        results
    }

    /// Makes a block for [`control`](Self::control) of the ops that `fill` appends. It gets the block's
    /// inputs and returns its outputs. Constants stay outside, where later ops can share them.
    pub fn block(
        &mut self,
        inputs: &[TensorType],
        fill: impl FnOnce(&mut Self, &[ValueId]) -> Result<Vec<ValueId>>,
    ) -> Result<Block> {
        let first = self.function.body.ops.len();
        let inputs: Vec<_> =
            inputs.iter().map(|ty| self.named_value("variable", ty.clone().into(), None)).collect();
        let outputs = fill(self, &inputs)?;
        let ops = self.function.body.ops.extract_if(first.., |op| op.kind != OpKind::Const).collect();
        Ok(Block { inputs, ops, outputs })
    }

    /// Returns `value` under `name`, through an `identity` if it must keep the name it has.
    pub fn output(&mut self, name: &str, mut value: ValueId) -> Result<()> {
        self.vacate(name)?;
        if self.is_port(value) || self.function[value].constant.is_some() {
            value = self.op(OpKind::Identity, args![x = value])?;
            self.vacate(name)?;
        }
        self.rename(value, name.into());
        self.function.body.outputs.push(value);
        self.ports.insert(value);
        Ok(())
    }

    pub fn finish(self) -> Function {
        self.function
    }

    /// Ends the function with these outputs, under the names that they have.
    pub fn finish_with(mut self, outputs: Vec<ValueId>) -> Function {
        self.function.body.outputs = outputs;
        self.function
    }

    pub fn is_port(&self, value: ValueId) -> bool {
        self.ports.contains(&value)
    }

    /// Keeps these names from being made up, so that they can be [suggested](Self::suggest_name) later.
    pub fn reserve_names(&mut self, names: impl IntoIterator<Item = String>) {
        self.reserved.extend(names);
    }

    /// Gives a value this name, if it is free and the value's own was made up.
    pub fn suggest_name(&mut self, value: ValueId, name: &str) {
        let is_made_up = !self.is_port(value) && !self.reserved.contains(&self.function[value].name);
        if is_made_up && crate::text::is_identifier(name) && !self.names.contains_key(name) {
            self.rename(value, name.into());
        }
    }

    /// Gives a value this name, taking it from any inner value that has it.
    pub fn claim_name(&mut self, value: ValueId, name: &str) -> Result<()> {
        self.vacate(name)?;
        self.rename(value, name.into());
        Ok(())
    }

    /// Makes `name` available for an input or output, renaming any inner value that has it.
    fn vacate(&mut self, name: &str) -> Result<()> {
        ensure!(
            crate::text::is_identifier(name),
            "{name:?} cannot name a value: use ASCII letters, digits and `_`, and do not start with a digit"
        );
        if let Some(&holder) = self.names.get(name) {
            ensure!(!self.is_port(holder), "two inputs or outputs are named `{name}`");
            self.rename(holder, self.fresh_name("value"));
        }
        Ok(())
    }

    fn rename(&mut self, value: ValueId, name: String) {
        self.names.remove(&self.function[value].name);
        self.names.insert(name.clone(), value);
        self.function[value].name = name;
    }

    fn fresh_name(&self, stem: &str) -> String {
        let mut candidates = (self.function.values.len()..).map(|number| format!("{stem}_{number}"));
        candidates
            .find(|name| !self.names.contains_key(name) && !self.reserved.contains(name))
            .expect("the candidates never end")
    }

    fn named_value(&mut self, stem: &str, ty: Type, constant: Option<Literal>) -> ValueId {
        let name = self.fresh_name(stem);
        let value = self.function.add_value(name.clone(), ty, constant);
        self.names.insert(name, value);
        value
    }
}

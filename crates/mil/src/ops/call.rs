//! An op together with its operands: what type rules, evaluation and lowering all read.

use std::collections::HashMap;

use super::{Class, OpDef, OpKind, Role, decomposition};
use crate::{
    DType, Function, Literal, Op, Result, Tensor, TensorType, ValueId, bail, ensure, invalid, shape,
};

/// What plain evaluation may hold for each element of a result, as it widens operands to f64.
const WORKING_BYTES: usize = 24;

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub function: &'a Function,
    pub op: &'a Op,
    /// Run-time values by index. Constants are found in the function instead.
    values: &'a [Option<Tensor>],
    /// The values within a branch, a loop or a decomposition.
    locals: Option<&'a HashMap<ValueId, Tensor>>,
}

impl<'a> Call<'a> {
    pub fn new(function: &'a Function, op: &'a Op) -> Self {
        Self::with_values(function, op, &[])
    }

    pub fn with_values(function: &'a Function, op: &'a Op, values: &'a [Option<Tensor>]) -> Self {
        Self { function, op, values, locals: None }
    }

    pub(super) fn with_locals(
        function: &'a Function,
        op: &'a Op,
        locals: &'a HashMap<ValueId, Tensor>,
    ) -> Self {
        Self { locals: Some(locals), ..Self::new(function, op) }
    }

    pub fn definition(&self) -> Result<&'static OpDef> {
        self.op.kind.definition().ok_or_else(|| {
            invalid!("the op `{}` is not supported; docs/ops.md lists those that are", self.op.kind)
        })
    }

    /// Whether the op is known, its operands have fixed shapes and its attributes are at hand.
    pub fn is_inferable(&self) -> bool {
        let is_loaded = |&value: &ValueId| {
            matches!(self.function[value].constant, Some(Literal::Tensor(_) | Literal::Text(_)))
        };
        self.definition().is_ok_and(|definition| {
            let mut attributes = definition.params.iter().filter(|param| param.role == Role::Attribute);
            let is_at_hand = |operand: ValueId| {
                let value = &self.function[operand];
                // Small integers may be read as bounds or counts, whatever their parameter's role.
                let is_unread =
                    matches!(&value.constant, Some(Literal::Blob(blob)) if blob.ty.dtype == DType::Int32);
                value.ty.tensor().is_some() && !is_unread
            };
            self.op.blocks.is_empty()
                && self.op.operands().all(is_at_hand)
                && !self.is_moving_open_slice()
                && attributes.all(|param| self.op.list(param.name).iter().all(is_loaded))
        })
    }

    /// A slice to the end from a position that is not yet known has no shape yet.
    fn is_moving_open_slice(&self) -> bool {
        self.op.kind == OpKind::SliceBySize
            && self.is_composite()
            && self.integers("size").is_ok_and(|size| size.contains(&-1))
    }

    pub fn infer(&self) -> Result<Vec<TensorType>> {
        let definition = self.definition()?;
        ensure!(
            self.op.blocks.is_empty() || matches!(self.op.kind, OpKind::Cond | OpKind::WhileLoop),
            "takes no blocks"
        );
        self.check_arguments(definition)?;
        let types = (definition.infer)(self)?;
        types.iter().try_for_each(|ty| shape::checked_count(&ty.shape).map(drop))?;
        Ok(types)
    }

    fn check_arguments(&self, definition: &OpDef) -> Result<()> {
        for (index, (name, values)) in self.op.args.iter().enumerate() {
            let Some(param) = definition.params.iter().find(|param| param.name == name) else {
                let known: Vec<_> = definition.params.iter().map(|param| param.name).collect();
                bail!("there is no parameter `{name}`; the parameters are {}", known.join(", "));
            };
            ensure!(self.op.args[..index].iter().all(|(other, _)| other != name), "`{name}` is given twice");
            ensure!(
                values.len() == 1 || param.role == Role::Variadic,
                "`{name}` takes one value, not {}",
                values.len()
            );
            for value in values.iter().map(|&value| &self.function[value]) {
                let Some(ty) = value.ty.tensor() else {
                    bail!("`{name}` needs a fixed shape, not {}", value.ty)
                };
                let (fits, needed) = match param.role {
                    Role::Attribute => {
                        (value.constant.is_some(), "a constant, or follow from the inputs' shapes")
                    }
                    Role::WrittenState => (value.ty.is_state(), "a state"),
                    Role::Packed => (ty.dtype != DType::String, "a tensor of numbers"),
                    _ => (
                        ty.dtype != DType::String && ty.dtype.bits() >= 8,
                        "a tensor of numbers, 8 bits or wider",
                    ),
                };
                ensure!(fits, "`{name}` must be {needed}");
            }
        }
        match definition.params.iter().find(|param| param.required && !self.has(param.name)) {
            Some(missing) => bail!("the argument `{}` is missing", missing.name),
            None => Ok(()),
        }
    }

    /// The results, then the new contents of the [written states](Self::written_states).
    pub fn evaluate(&self) -> Result<Vec<Tensor>> {
        if !self.op.kind.is(Class::Reshape) {
            let results = self.op.results.iter().filter_map(|&result| self.function[result].ty.tensor());
            shape::check_memory(WORKING_BYTES * results.map(TensorType::count).sum::<usize>())?;
        }
        if self.is_composite() { decomposition::evaluate(self) } else { (self.definition()?.evaluate)(self) }
    }

    pub fn macs(&self) -> usize {
        self.definition().and_then(|definition| (definition.macs)(self)).unwrap_or(0)
    }

    pub fn written_states(&self) -> Vec<ValueId> {
        let params = self.op.kind.definition().map_or(&[][..], |definition| definition.params);
        params
            .iter()
            .filter(|param| param.role == Role::WrittenState)
            .filter_map(|param| self.op.arg(param.name))
            .collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.op.arg(name).is_some()
    }

    pub fn id(&self, name: &str) -> Result<ValueId> {
        self.op.arg(name).ok_or_else(|| invalid!("the argument `{name}` is missing"))
    }

    pub fn ty(&self, name: &str) -> Result<&'a TensorType> {
        let ty = &self.function[self.id(name)?].ty;
        ty.tensor().ok_or_else(|| invalid!("`{name}` needs a fixed shape, not {ty}"))
    }

    /// The type of an operand that must hold floats.
    pub fn float(&self, name: &str) -> Result<&'a TensorType> {
        let ty = self.ty(name)?;
        ensure!(ty.dtype.is_float(), "`{name}` must hold floats, not {}", ty.dtype);
        Ok(ty)
    }

    /// Checks the shape of an optional float operand, such as a bias.
    pub fn check_optional(&self, name: &str, shape: &[usize]) -> Result<()> {
        if self.has(name) {
            let actual = &self.float(name)?.shape;
            ensure!(actual == shape, "`{name}` must have the shape {shape:?}, not {actual:?}");
        }
        Ok(())
    }

    pub fn result_type(&self) -> &'a TensorType {
        self.function.ty(self.op.results[0])
    }

    pub fn value(&self, id: ValueId) -> Result<&'a Tensor> {
        let local = self.locals.and_then(|locals| locals.get(&id));
        let known = local.or(self.values.get(id.0).and_then(Option::as_ref)).or(self.function.constant(id));
        known.ok_or_else(|| invalid!("`{}` must be a tensor whose value is known", self.function[id].name))
    }

    pub fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.value(self.id(name)?)
    }

    pub fn numbers(&self, name: &str) -> Result<Vec<f64>> {
        Ok(self.tensor(name)?.to_f64())
    }

    /// An optional operand's elements, or `count` copies of `default`.
    pub fn numbers_or(&self, name: &str, default: f64, count: usize) -> Result<Vec<f64>> {
        if self.has(name) { self.numbers(name) } else { Ok(vec![default; count]) }
    }

    pub fn number_or(&self, name: &str, default: f64) -> Result<f64> {
        match self.numbers_or(name, default, 1)?[..] {
            [number] => Ok(number),
            _ => bail!("`{name}` must be one number"),
        }
    }

    /// An attribute that is one number, or else the default that the op's definition gives it.
    pub fn number(&self, name: &str) -> Result<f64> {
        let param = self.definition()?.params.iter().find(|param| param.name == name);
        match param.and_then(|param| param.default) {
            Some(default) => self.number_or(name, default),
            None if self.has(name) => self.number_or(name, 0.0),
            None => bail!("the argument `{name}` is missing"),
        }
    }

    /// The op that a gradient op is the gradient of. Any other op gives its own kind.
    pub fn forward_kind(&self) -> Result<OpKind> {
        if self.has("of") { self.text_or("of", "").map(OpKind::from_name) } else { Ok(self.op.kind) }
    }

    pub fn integers(&self, name: &str) -> Result<Vec<i64>> {
        let tensor = self.tensor(name)?;
        ensure!(!tensor.dtype().is_float(), "`{name}` must hold integers, not {}", tensor.dtype());
        // Keeps later arithmetic from overflowing; no extent comes near the bound.
        Ok((0..tensor.count()).map(|index| tensor.integer(index).clamp(-1 << 31, 1 << 31) as i64).collect())
    }

    /// An optional list, which must be as long as its default.
    pub fn integers_or(&self, name: &str, default: Vec<i64>) -> Result<Vec<i64>> {
        if !self.has(name) {
            return Ok(default);
        }
        let integers = self.integers(name)?;
        ensure!(
            integers.len() == default.len(),
            "`{name}` must have {} entries, not {}",
            default.len(),
            integers.len()
        );
        Ok(integers)
    }

    pub fn integer_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.integers_or(name, vec![default])?[0])
    }

    /// The axis of `operand` that an optional attribute names.
    pub fn axis_or(&self, name: &str, default: i64, operand: &str) -> Result<usize> {
        shape::axis(self.integer_or(name, default)?, self.ty(operand)?.rank())
    }

    /// An optional count, which must be at least 1.
    pub fn positive_or(&self, name: &str, default: usize) -> Result<usize> {
        let count = self.integer_or(name, default as i64)?;
        ensure!(count > 0, "`{name}` must be positive, not {count}");
        Ok(count as usize)
    }

    /// An optional bool that defaults to false.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.integer_or(name, 0)? != 0)
    }

    pub fn text_or(&self, name: &str, default: &'a str) -> Result<&'a str> {
        match self.op.arg(name).map(|id| &self.function[id].constant) {
            None => Ok(default),
            Some(Some(Literal::Text(text))) => Ok(text),
            Some(_) => bail!("`{name}` must be a string"),
        }
    }

    /// Makes the op's one result from integers, which wrap round as in numpy.
    pub fn exact_result(&self, integers: impl IntoIterator<Item = i128>) -> Result<Vec<Tensor>> {
        let is_bool = self.result_type().dtype == DType::Bool;
        let stored =
            integers.into_iter().map(|integer| if is_bool { (integer != 0).into() } else { integer });
        Ok(vec![Tensor::from_integers(self.result_type().clone(), stored)])
    }

    /// Makes the op's one result from exact numbers. Floats become fp32, whatever type is declared.
    pub fn result(&self, numbers: impl IntoIterator<Item = f64>) -> Result<Vec<Tensor>> {
        let declared = self.result_type();
        let dtype = if declared.dtype.is_float() { DType::Fp32 } else { declared.dtype };
        Ok(vec![Tensor::from_numbers(TensorType::new(dtype, declared.shape.clone()), numbers)])
    }
}

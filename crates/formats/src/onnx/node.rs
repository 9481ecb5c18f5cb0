//! One node as its translation sees it: inputs as MIL values, attributes by name, and the opset in force.

use anekit_mil::{DType, Result, Tensor, ValueId, bail, ensure, invalid};

use super::emitter::Emitter;
use super::schema::{self, Attribute, AttributeKind};
use super::tensors::element_type;
use super::value::{Value, bounded};
use super::walk::Scope;

/// What a name in a graph stands for. A sequence exists only during translation, as a list of tensors.
#[derive(Clone)]
pub enum Item {
    Tensor(ValueId),
    Sequence(Vec<ValueId>),
}

impl From<Value<'_>> for Item {
    fn from(value: Value) -> Self {
        Self::Tensor(value.id)
    }
}

impl Item {
    pub fn tensor(&self) -> Result<ValueId> {
        match self {
            Self::Tensor(id) => Ok(*id),
            Self::Sequence(_) => bail!("expected a tensor, not a sequence"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub scope: &'a Scope<'a>,
    pub emitter: &'a Emitter,
    pub opset: i64,
    pub items: &'a [Option<Item>],
    pub attributes: &'a [(&'a str, &'a Attribute)],
    pub outputs: &'a [String],
}

impl<'a> Node<'a> {
    pub fn item(self, index: usize) -> Result<&'a Item> {
        self.items.get(index).and_then(Option::as_ref).ok_or_else(|| invalid!("its input {index} is missing"))
    }

    pub fn input(self, index: usize) -> Result<Value<'a>> {
        Ok(self.emitter.value(self.item(index)?.tensor()?))
    }

    pub fn optional(self, index: usize) -> Result<Option<Value<'a>>> {
        self.item(index).is_ok().then(|| self.input(index)).transpose()
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(self) -> Result<[Value<'a>; N]> {
        let mut inputs = [self.input(0)?; N];
        for (index, input) in inputs.iter_mut().enumerate() {
            *input = self.input(index)?;
        }
        Ok(inputs)
    }

    /// The inputs of an op that takes one or more.
    pub fn all_inputs(self) -> Result<Vec<Value<'a>>> {
        (0..self.items.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// Every input, or `None` for one that is left out.
    pub fn given(self) -> Result<Vec<Option<Value<'a>>>> {
        (0..self.items.len()).map(|index| self.optional(index)).collect()
    }

    /// Refuses inputs that we do not implement, each given by its position and its name.
    pub fn refuse_inputs(self, inputs: &[(usize, &str)]) -> Result<()> {
        for &(index, name) in inputs {
            ensure!(self.item(index).is_err(), "the input `{name}` is not supported");
        }
        Ok(())
    }

    /// Refuses an attribute unless it has its default, which optimisers write out.
    pub fn only(self, name: &str, default: i64) -> Result<()> {
        let value = self.int(name, default)?;
        ensure!(value == default, "`{name}` = {value} is not supported");
        Ok(())
    }

    pub fn wants(self, output: usize) -> bool {
        self.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    fn attribute(self, name: &str, kind: AttributeKind) -> Result<Option<&'a Attribute>> {
        let found = self.attributes.iter().find(|(other, _)| *other == name).map(|(_, attribute)| *attribute);
        ensure!(
            found.is_none_or(|attribute| attribute.kind == kind as i32),
            "the attribute `{name}` must be of type {}",
            format!("{kind:?}").to_uppercase()
        );
        Ok(found)
    }

    pub fn has(self, name: &str) -> bool {
        self.attributes.iter().any(|(other, _)| *other == name)
    }

    pub fn exact_int(self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, AttributeKind::Int)?.map(|attribute| attribute.i))
    }

    pub fn int(self, name: &str, default: i64) -> Result<i64> {
        Ok(self.exact_int(name)?.map_or(default, bounded))
    }

    pub fn required_int(self, name: &str) -> Result<i64> {
        self.exact_int(name)?.map(bounded).ok_or_else(|| missing(name))
    }

    /// An attribute that must be at least 1.
    pub fn count(self, name: &str, default: Option<usize>) -> Result<usize> {
        let count =
            default.map_or_else(|| self.required_int(name), |default| self.int(name, default as i64))?;
        ensure!(count > 0, "`{name}` must be positive, not {count}");
        Ok(count as usize)
    }

    pub fn flag(self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    pub fn float(self, name: &str, default: f64) -> Result<f64> {
        Ok(self.attribute(name, AttributeKind::Float)?.map_or(default, |attribute| attribute.f.into()))
    }

    pub fn exact_ints(self, name: &str) -> Result<Option<&'a [i64]>> {
        Ok(self.attribute(name, AttributeKind::Ints)?.map(|attribute| &attribute.ints[..]))
    }

    pub fn ints(self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.exact_ints(name)?.map(|ints| ints.iter().copied().map(bounded).collect()))
    }

    /// A list of `length` entries, each at least `least`, which is also their default.
    pub fn sizes(self, name: &str, length: usize, least: usize) -> Result<Vec<usize>> {
        let sizes = self.ints(name)?.unwrap_or(vec![least as i64; length]);
        ensure!(
            sizes.len() == length && sizes.iter().all(|&size| size >= least as i64),
            "`{name}` must have {length} entries of at least {least}, not {sizes:?}"
        );
        Ok(sizes.into_iter().map(|size| size as usize).collect())
    }

    /// A list that older opsets give as an attribute and newer ones as an input.
    pub fn list(self, name: &str, input: usize) -> Result<Option<Vec<i64>>> {
        match self.optional(input)? {
            Some(_) if self.has(name) => bail!("`{name}` is given both as an attribute and as an input"),
            Some(value) => value.known_integers().map(Some),
            None => self.ints(name),
        }
    }

    pub fn required_list(self, name: &str, input: usize) -> Result<Vec<i64>> {
        self.list(name, input)?.ok_or_else(|| missing(name))
    }

    pub fn floats(self, name: &str) -> Result<Option<&'a [f32]>> {
        Ok(self.attribute(name, AttributeKind::Floats)?.map(|attribute| &attribute.floats[..]))
    }

    pub fn text(self, name: &str) -> Result<Option<String>> {
        let attribute = self.attribute(name, AttributeKind::String)?;
        Ok(attribute.map(|attribute| String::from_utf8_lossy(&attribute.s).into_owned()))
    }

    pub fn texts(self, name: &str) -> Result<Option<Vec<String>>> {
        let decode = |text: &Vec<u8>| String::from_utf8_lossy(text).into_owned();
        Ok(self
            .attribute(name, AttributeKind::Strings)?
            .map(|attribute| attribute.strings.iter().map(decode).collect()))
    }

    /// A string that must be one of `choices`, of which the first is the default.
    pub fn choice(self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let Some(text) = self.text(name)? else { return Ok(choices[0]) };
        let choice = choices.iter().copied().find(|choice| *choice == text);
        choice.ok_or_else(|| {
            invalid!("`{name}` = {text:?} is not supported; use one of {}", choices.join(", "))
        })
    }

    /// An attribute that names an element type. 0 stands for none.
    pub fn dtype(self, name: &str) -> Result<Option<DType>> {
        self.exact_int(name)?.filter(|&code| code != 0).map(element_type).transpose()
    }

    pub fn tensor(self, name: &str) -> Result<Option<Tensor>> {
        let stored =
            self.attribute(name, AttributeKind::Tensor)?.and_then(|attribute| attribute.t.as_deref());
        stored.map(|stored| self.scope.store().tensor(stored)).transpose()
    }

    pub fn graph(self, name: &str) -> Result<&'a schema::Graph> {
        let graph = self.attribute(name, AttributeKind::Graph)?.and_then(|attribute| attribute.g.as_deref());
        graph.ok_or_else(|| missing(name))
    }
}

pub fn missing(attribute: &str) -> anekit_mil::Error {
    invalid!("`{attribute}` is missing")
}

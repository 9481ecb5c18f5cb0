//! An op and its neighbours, as the rules see them. Nothing here fails on a flexible or ill-typed program.

use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::{Call, Class};
use anekit_mil::{Function, Literal, Op, OpKind, TensorType, ValueId};

pub struct Graph<'a> {
    pub function: &'a Function,
    producers: Vec<Option<&'a Op>>,
    readers: Vec<Vec<&'a Op>>,
    pub has_conv: bool,
}

impl<'a> Graph<'a> {
    pub fn new(function: &'a Function) -> Self {
        let count = function.values.len();
        let mut producers = vec![None; count];
        let mut readers = vec![Vec::new(); count];
        for op in &function.body.ops {
            for result in op.results.iter() {
                producers[result.0] = Some(op);
            }
            for operand in op.operands() {
                readers[operand.0].push(op);
            }
        }
        Self {
            function,
            producers,
            readers,
            has_conv: function.computations().any(|op| op.kind == OpKind::Conv),
        }
    }

    pub fn producer(&self, value: ValueId) -> Option<&'a Op> {
        self.producers[value.0]
    }

    pub fn readers(&self, value: ValueId) -> &[&'a Op] {
        &self.readers[value.0]
    }

    pub fn ty(&self, value: ValueId) -> Option<&'a TensorType> {
        self.function[value].ty.tensor()
    }

    pub fn site(&'a self, op: &'a Op) -> Site<'a> {
        Site { graph: self, op }
    }

    /// Whether the value is fixed when the program is compiled.
    pub fn is_baked(&self, value: ValueId) -> bool {
        self.function[value].constant.is_some()
            || self.producer(value).is_some_and(|op| self.site(op).is_weight())
    }
}

#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub graph: &'a Graph<'a>,
    pub op: &'a Op,
}

impl<'a> Site<'a> {
    pub fn is(self, kinds: &[OpKind]) -> bool {
        kinds.contains(&self.op.kind)
    }

    /// This op, if it is of one of these kinds.
    pub fn of(self, kinds: &[OpKind]) -> Option<Self> {
        self.is(kinds).then_some(self)
    }

    /// Whether the op expands a compressed weight.
    pub fn is_weight(self) -> bool {
        self.op.kind.is(Class::Weight)
    }

    /// Whether an operand is there, and is fixed when the program is compiled.
    pub fn is_baked(self, name: &str) -> bool {
        self.op.arg(name).is_some_and(|value| self.graph.is_baked(value))
    }

    pub fn has(self, name: &str) -> bool {
        self.op.arg(name).is_some()
    }

    pub fn ty(self, name: &str) -> Option<&'a TensorType> {
        self.graph.ty(self.op.arg(name)?)
    }

    pub fn shape(self, name: &str) -> Option<&'a [usize]> {
        Some(&self.ty(name)?.shape)
    }

    pub fn result(self) -> Option<&'a TensorType> {
        self.graph.ty(*self.op.results.first()?)
    }

    /// The elements of an operand that is a constant.
    pub fn numbers(self, name: &str) -> Option<Vec<f64>> {
        Some(self.graph.function.constant(self.op.arg(name)?)?.to_f64())
    }

    pub fn number(self, name: &str) -> Option<f64> {
        self.numbers(name)?.first().copied()
    }

    pub fn text(self, name: &str) -> Option<&'a str> {
        match &self.graph.function[self.op.arg(name)?].constant {
            Some(Literal::Text(text)) => Some(text),
            _ => None,
        }
    }

    /// The op that makes `value`, looking past any that only reshape it.
    pub fn behind(self, mut value: ValueId) -> Option<Self> {
        // The bound keeps a check linear in a program that is one long chain of reshapes.
        for _ in 0..8 {
            let producer = self.graph.producer(value)?;
            if !producer.kind.is(Class::Reshape) {
                return Some(self.graph.site(producer));
            }
            value = producer.arg("x")?;
        }
        None
    }

    pub fn source(self, name: &str) -> Option<Self> {
        self.behind(self.op.arg(name)?)
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        self.op.operands().filter_map(move |operand| self.behind(operand))
    }

    pub fn readers(self) -> impl Iterator<Item = Self> {
        let readers = self.op.results.iter().flat_map(move |&result| self.graph.readers(result));
        readers.map(move |op| self.graph.site(op))
    }

    /// The rows, the summed terms and the columns of a matmul.
    pub fn matrices(self) -> Option<[usize; 3]> {
        let product = Matmul::of(&self.of(&[OpKind::Matmul])?.call()?).ok()?;
        Some([product.rows, product.depth, product.columns])
    }

    /// The op with its operands, if their types are fixed and fit it.
    pub fn call(self) -> Option<Call<'a>> {
        let call = Call::new(self.graph.function, self.op);
        (call.is_inferable() && call.infer().is_ok()).then_some(call)
    }
}

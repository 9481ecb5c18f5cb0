//! The op table. Each op is declared once, with its parameters, type rule, plain evaluation and work.
//!
//! Names and meanings are MIL's (see coremltools' op reference), except for the composites in
//! [`transformer`] and [`training`], which exist only in portable graphs.

mod call;
pub mod compressed;
pub mod convolution;
pub mod elementwise;
pub mod layout;
pub mod matrix;
pub mod reduction;
pub mod training;
pub mod transformer;
mod windows;

use std::collections::HashMap;
use std::sync::LazyLock;

pub use call::Call;

use crate::{Result, Tensor, TensorType};

pub struct OpDef {
    pub name: &'static str,
    pub params: &'static [Param],
    /// Checks the operands and gives the results' types.
    infer: fn(&Call) -> Result<Vec<TensorType>>,
    /// Gives the results, then the new content of each state that the op writes.
    evaluate: fn(&Call) -> Result<Vec<Tensor>>,
    /// Counts multiply-adds.
    macs: fn(&Call) -> Result<usize>,
}

impl OpDef {
    const fn new(
        name: &'static str,
        params: &'static [Param],
        infer: fn(&Call) -> Result<Vec<TensorType>>,
        evaluate: fn(&Call) -> Result<Vec<Tensor>>,
    ) -> Self {
        Self { name, params, infer, evaluate, macs: |_| Ok(0) }
    }

    const fn with_macs(self, macs: fn(&Call) -> Result<usize>) -> Self {
        Self { macs, ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Tensor,
    /// A tensor whose elements may be narrower than a byte.
    Packed,
    /// Any number of tensors.
    Variadic,
    /// Must be a constant.
    Attribute,
    /// A state that the op updates.
    WrittenState,
}

#[derive(Clone, Copy)]
pub struct Param {
    pub name: &'static str,
    pub role: Role,
    pub required: bool,
}

const fn param(name: &'static str, role: Role) -> Param {
    Param { name, role, required: true }
}

const fn tensor(name: &'static str) -> Param {
    param(name, Role::Tensor)
}

pub const fn packed(name: &'static str) -> Param {
    param(name, Role::Packed)
}

const fn attribute(name: &'static str) -> Param {
    param(name, Role::Attribute)
}

/// An attribute that has a default.
const fn option(name: &'static str) -> Param {
    attribute(name).optional()
}

impl Param {
    const fn optional(self) -> Self {
        Self { required: false, ..self }
    }
}

/// Every op that we know, by family.
pub fn all() -> impl Iterator<Item = &'static OpDef> {
    [
        elementwise::OPS,
        layout::OPS,
        matrix::OPS,
        convolution::OPS,
        compressed::OPS,
        reduction::OPS,
        transformer::OPS,
        windows::OPS,
        training::OPS,
    ]
    .into_iter()
    .flatten()
}

pub fn lookup(kind: &str) -> Option<&'static OpDef> {
    static TABLE: LazyLock<HashMap<&str, &OpDef>> = LazyLock::new(|| all().map(|op| (op.name, op)).collect());
    TABLE.get(kind).copied()
}

pub(crate) fn is_variadic(kind: &str, name: &str) -> bool {
    lookup(kind)
        .is_some_and(|op| op.params.iter().any(|param| param.name == name && param.role == Role::Variadic))
}

/// The type rule of an op whose result is like its float operand `x`.
fn like_float_x(call: &Call) -> Result<Vec<TensorType>> {
    Ok(vec![call.float("x")?.clone()])
}

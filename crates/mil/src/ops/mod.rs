//! The ops. Each has a row in the `table`, and a definition in its family's file: its parameters, type rule,
//! plain evaluation and work.
//!
//! Names and meanings are MIL's (see coremltools' op reference), except for the composites in
//! [`transformer`] and [`training`], which exist only in portable graphs.

pub mod activation;
mod call;
pub mod compressed;
mod contraction;
pub mod control;
pub mod convolution;
mod creation;
mod decomposition;
pub mod elementwise;
mod indexing;
mod kind;
pub mod layout;
mod logic;
pub mod matrix;
pub mod movement;
mod normalization;
mod ordering;
mod rearranging;
mod recurrent;
pub mod reduction;
pub mod resize;
mod table;
pub mod training;
pub mod transformer;
mod volume;
pub mod windows;

pub use call::Call;
pub use decomposition::Decomposed;
use decomposition::{Decompose, Decomposition};
pub use kind::{Class, Magnitude, UnknownName};
pub use recurrent::check_steps;
pub use table::{FAMILIES, OpKind};

use crate::{Result, Tensor, TensorType};

pub struct OpDef {
    pub params: &'static [Param],
    /// Checks the operands and gives the results' types.
    infer: fn(&Call) -> Result<Vec<TensorType>>,
    /// Gives the results, then the new content of each state that the op writes.
    evaluate: fn(&Call) -> Result<Vec<Tensor>>,
    /// Counts multiply-adds.
    macs: fn(&Call) -> Result<usize>,
    /// The op in simpler ones. Where it applies, it takes the place of `evaluate`.
    decomposition: Option<Decomposition>,
    /// Whether the decomposition always applies.
    is_composite: bool,
}

impl OpDef {
    const fn new(
        params: &'static [Param],
        infer: fn(&Call) -> Result<Vec<TensorType>>,
        evaluate: fn(&Call) -> Result<Vec<Tensor>>,
    ) -> Self {
        Self { params, infer, evaluate, macs: |_| Ok(0), decomposition: None, is_composite: false }
    }

    /// An op that its decomposition defines.
    const fn composite(params: &'static [Param], decompose: Decompose) -> Self {
        let definition =
            Self::new(params, decomposition::types, decomposition::evaluate).with_macs(decomposition::macs);
        Self { is_composite: true, ..definition.decomposed_when(|_| true, decompose) }
    }

    const fn decomposed_when(self, applies: fn(&Call) -> bool, decompose: Decompose) -> Self {
        Self { decomposition: Some(Decomposition { applies, decompose }), ..self }
    }

    /// Gives a composite a type rule that is quicker than decomposing it.
    const fn with_types(self, infer: fn(&Call) -> Result<Vec<TensorType>>) -> Self {
        Self { infer, ..self }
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
    /// The number that stands for it when it is left out. [`Call::number`] reads this.
    pub default: Option<f64>,
}

const fn param(name: &'static str, role: Role) -> Param {
    Param { name, role, required: true, default: None }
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

/// An attribute that may be left out.
const fn option(name: &'static str) -> Param {
    attribute(name).optional()
}

/// An attribute that is one number, with its default.
const fn number(name: &'static str, default: f64) -> Param {
    Param { default: Some(default), ..option(name) }
}

impl Param {
    const fn optional(self) -> Self {
        Self { required: false, ..self }
    }
}

/// Whether MIL text and protobufs hold this op's operands as attributes, as the weight forms of ios16 do.
pub fn has_operands_as_attributes<'a>(kind: OpKind, mut names: impl Iterator<Item = &'a str>) -> bool {
    match kind {
        OpKind::ConstexprAffineDequantize | OpKind::ConstexprCast => true,
        OpKind::ConstexprLutToDense | OpKind::ConstexprSparseToDense => names.any(|name| name == "shape"),
        _ => false,
    }
}

pub(crate) fn is_variadic(kind: OpKind, name: &str) -> bool {
    kind.definition()
        .is_some_and(|op| op.params.iter().any(|param| param.name == name && param.role == Role::Variadic))
}

/// The type rule of an op whose result is like its float operand `x`.
fn like_float_x(call: &Call) -> Result<Vec<TensorType>> {
    Ok(vec![call.float("x")?.clone()])
}

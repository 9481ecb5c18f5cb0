//! The weight of a `linear` or a `conv`, in the most compact form that the file allows.

use anekit_mil::{OpKind, Result};

use super::{Node, Value};
use crate::onnx::weights::ByChannel;

/// A weight with its outputs first.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    value: Value<'a>,
    /// What zero points add to every weight of each output.
    offsets: Option<Value<'a>>,
}

/// What a weight is for.
#[derive(Clone, Copy)]
pub struct Use {
    pub kind: OpKind,
    /// The file has the outputs last.
    pub is_transposed: bool,
    /// Zero points may be [kept apart](Weight::apply). Their term cancels much of the sum, which would cost an engine
    /// digits. So that is only done beside a `dynamic_round`, with which an engine takes it out again.
    pub takes_offsets: bool,
}

impl<'a> Weight<'a> {
    pub fn new(
        node: Node<'a>,
        value: Value<'a>,
        Use { kind, is_transposed, takes_offsets }: Use,
    ) -> Result<Self> {
        let emitter = node.emitter;
        let whole = |value| Ok(Self { value, offsets: None });
        if let Some(stored) = emitter.quantized(value.id) {
            if (takes_offsets || stored.is_centred())
                && let Some(ByChannel { weight, offsets }) = stored.by_channel(is_transposed)
            {
                let (kind, args) = weight.definition();
                let offsets = offsets.map(|offsets| emitter.tensor(offsets));
                return Ok(Self { value: emitter.unfolded(kind, args)?, offsets });
            }
            if kind == OpKind::Linear
                && let Some(blocks) = stored.in_blocks(is_transposed)
            {
                return whole(emitter.tensor(blocks));
            }
        }
        match value.constant() {
            _ if !is_transposed => whole(value),
            Some(constant) => whole(emitter.tensor(node.scope.store().transposed(&constant))),
            None => whole(value.permute(&[1, 0])?),
        }
    }

    pub fn is_in_blocks(self) -> bool {
        self.value.dtype().is_blocks()
    }

    pub fn outputs(self) -> usize {
        self.value.ty().rows()
    }

    /// The result of `product`, which takes a weight and a bias, and whose outputs lie along `axis`.
    ///
    /// Codes that stay int8 have no zero points, so those are a term of their own: the sum of the inputs that meet,
    /// times each output's offset.
    pub fn apply(
        self,
        bias: Option<Value<'a>>,
        axis: usize,
        product: impl Fn(Value<'a>, Option<Value<'a>>) -> Result<Value<'a>>,
    ) -> Result<Value<'a>> {
        let result = product(self.value, bias)?;
        let Some(offsets) = self.offsets else { return Ok(result) };
        let ones = offsets.filled(&[&[1], &self.value.shape()[1..]].concat(), 1.0)?;
        result.add(product(ones, None)?.mul(offsets.along(axis, result.rank())?)?)
    }
}

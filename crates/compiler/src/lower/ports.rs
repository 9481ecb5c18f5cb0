//! A program's inputs and outputs.

use std::collections::HashSet;

use anekit_mil::{DType, Error, OpKind, Result, TensorType, ValueId, args};

use super::Lowerer;
use super::layout::{Layout, engine_shape, fits};
use super::storage::{Copies, Storage};
use crate::plan::{Binding, Named, View};
use crate::rules;

/// Whether fp16 can stand for a type. A model that asks for fp64 means it.
pub fn check_type(dtype: DType) -> Result<()> {
    let is_held =
        matches!(dtype, DType::Fp16 | DType::Bf16 | DType::Fp32 | DType::Bool | DType::Int8 | DType::UInt8);
    if !is_held {
        return Err(no_arithmetic(dtype));
    }
    Ok(())
}

pub(super) fn no_arithmetic(dtype: DType) -> Error {
    rules::broken("R-DTYPE", format!("the engine has no {dtype} arithmetic"))
}

impl Lowerer<'_, '_> {
    /// The ways in which a value is stored, without any new copy by the host.
    pub(super) fn known_copies(&mut self, value: ValueId) -> Result<Copies> {
        if !self.copies.contains_key(&value)
            && let Some(bindings) = self.analysis.exported.get(&value).cloned()
        {
            let port = |Binding { port, view, .. }: &Binding| {
                self.input(value, view.clone(), port.ty.shape[..].try_into().expect("ports have rank 4"))
            };
            let tiles = bindings.iter().map(port).collect::<Result<Vec<_>>>()?;
            let storage = match bindings[0].view {
                View::Channels { rows, .. } => Storage::Channels { rows, tiles },
                _ => Storage::Plain(tiles[0]),
            };
            self.copies.insert(value, vec![storage]);
        }
        Ok(self.copies.get(&value).cloned().unwrap_or_default())
    }

    /// A view of a value, from a port of this shape, without the lanes that the program has no use for.
    pub(super) fn input(&mut self, value: ValueId, view: View, shape: [usize; 4]) -> Result<ValueId> {
        let lanes = if let View::Channels { rows, .. } = view { self.lanes(rows) } else { shape[3] };
        let port = self.port(Named::of(self.source(), value), view, shape)?;
        self.narrow(port, 3, 0, lanes)
    }

    /// Repeats the lanes of a channel-first tensor until it has a width that every report on ports accepts.
    pub(super) fn as_wide_as_a_port(&mut self, x: ValueId) -> Result<ValueId> {
        let [.., lanes] = self.shape(x);
        let width = lanes.next_multiple_of(self.analysis.lane_multiple);
        let repeated = self.repeat(x, 3, width.div_ceil(lanes))?;
        self.narrow(repeated, 3, 0, width)
    }

    /// Ports are numbered, so their sorted and declared orders agree.
    pub(super) fn port(&mut self, value: Named, view: View, shape: [usize; 4]) -> Result<ValueId> {
        if !matches!(view, View::Placement | View::Mask { .. } | View::Visible) {
            check_type(value.ty.dtype)?;
        }
        let is_same = |binding: &Binding| {
            binding.value.name == value.name && binding.view == view && binding.port.ty.shape == shape
        };
        if let Some(index) = self.inputs.iter().position(is_same) {
            return Ok(self.builder.function().body.inputs[index]);
        }
        let port =
            Named { name: format!("in_{:03}", self.inputs.len()), ty: TensorType::new(DType::Fp16, shape) };
        let input = self.builder.input(&port.name, port.ty.clone())?;
        self.inputs.push(Binding { port, value, view });
        Ok(input)
    }

    pub(super) fn output(&mut self, value: ValueId, view: View, result: ValueId) -> Result<()> {
        self.return_as(Named::of(self.source(), value), view, result)
    }

    pub(super) fn return_as(&mut self, value: Named, view: View, mut result: ValueId) -> Result<()> {
        let name = format!("out_{:03}", self.outputs.len());
        if self.analysis.summed.contains(value.name.as_str()) && !view.is_peak() {
            result = self.with_earlier_batches(value.clone(), &name, result)?;
        }
        // A port needs a computed value of its own.
        if self.builder.is_port(result) {
            result = self.copy(result)?;
        }
        let port = Named { name, ty: self.builder.ty(result).clone() };
        self.returned.push((result, self.source_op().expect("an output is asked for by an op")));
        self.outputs.push(Binding { port, value, view });
        Ok(())
    }

    /// Names the outputs, now that their readers are known. One that is read, or is returned twice, goes through
    /// `identity` (R-OUT-READ).
    pub(super) fn return_outputs(&mut self) -> Result<()> {
        let returned = std::mem::take(&mut self.returned);
        let mut results = HashSet::new();
        let mut taken: HashSet<_> =
            returned.iter().map(|&(result, _)| result).filter(|&result| !results.insert(result)).collect();
        for op in self.builder.function().body.ops.iter().rev() {
            if results.contains(&op.results[0]) || taken.contains(&op.results[0]) {
                taken.extend(op.operands());
            }
        }
        for (index, (mut result, op)) in returned.into_iter().enumerate() {
            self.attribute_to(op);
            if taken.contains(&result) {
                result = self.builder.op(OpKind::Identity, args![x = result])?;
            }
            self.builder.output(&self.outputs[index].port.name, result)?;
        }
        Ok(())
    }

    /// Returns a value as it was first stored, if the host can read that.
    pub(super) fn export(&mut self, value: ValueId) -> Result<Vec<Binding>> {
        let first = self.outputs.len();
        match self.any_storage(value)? {
            Storage::Channels { rows, tiles } if self.shape(tiles[0])[3] > 1 || tiles.len() > 1 => {
                let mut first_channel = 0;
                for tile in tiles {
                    let tile = self.as_wide_as_a_port(tile)?;
                    self.output(value, View::Channels { rows, first_channel }, tile)?;
                    first_channel += self.shape(tile)[1];
                }
            }
            _ => {
                let ty = self.source().ty(value);
                let stored = self.stored(value)?;
                let layout = self.layout(value)?;
                let plain = self.rearrange(stored, &layout, &Layout::plain(ty.count()))?;
                // `[1, channels, 1, width]` is the proven shape for a port, and each of its rows is padded.
                let [.., rows, width] = self.shape(plain);
                let width = [width, rows, ty.count()].into_iter().find(|&width| width > 1).unwrap_or(1);
                let proven = [1, ty.count() / width, 1, width];
                let plain = self
                    .reshape(plain, if fits(proven) { proven } else { engine_shape(&self.shape(plain)) })?;
                self.output(value, View::Plain, plain)?
            }
        }
        Ok(self.outputs[first..].to_vec())
    }
}

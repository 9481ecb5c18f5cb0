//! The two forms of weight that stay compressed: the chip streams them, and `cpu` reads them as they are.

use std::collections::HashMap;

use super::table::Table;
use super::{Affine, codes};
use crate::ops::{Call, Class};
use crate::{Arg, Builder, DType, Function, Op, OpKind, Result, Tensor, TensorType, ValueId, args, shape};

/// A weight of at least two axes, the first of which is its output channels. Cloning it shares its data.
#[derive(Clone, Debug, PartialEq)]
pub struct Compressed {
    /// In the weight's shape: int8 with scales, uint4 with a table.
    pub codes: Tensor,
    pub coding: Coding,
}

/// What the codes mean. Each holds a vector of floats, whose type is the weight's.
#[derive(Clone, Debug, PartialEq)]
pub enum Coding {
    /// A factor for each output channel.
    Scales(Tensor),
    /// The 16 numbers that the codes pick from.
    Table(Tensor),
}

impl Coding {
    pub fn numbers(&self) -> &Tensor {
        let (Self::Scales(numbers) | Self::Table(numbers)) = self;
        numbers
    }

    fn map(&self, change: impl FnOnce(&Tensor) -> Tensor) -> Self {
        match self {
            Self::Scales(scales) => Self::Scales(change(scales)),
            Self::Table(table) => Self::Table(change(table)),
        }
    }
}

impl Compressed {
    /// Searches for the op that makes `value`. For many values, use [`all`](Self::all).
    pub fn of(function: &Function, value: ValueId) -> Option<Self> {
        Self::made_by(function, function.body.ops.iter().find(|op| op.results == [value])?)
    }

    /// Every compressed weight of a function's body.
    pub fn all(function: &Function) -> HashMap<ValueId, Self> {
        let entry = |op: &Op| Some((*op.results.first()?, Self::made_by(function, op)?));
        function.body.ops.iter().filter_map(entry).collect()
    }

    /// The result of `op`, if it is a well-formed `constexpr_*` op of a form that streams.
    pub fn made_by(function: &Function, op: &Op) -> Option<Self> {
        let call = Call::new(function, op);
        if !op.kind.is(Class::Weight) || !call.is_inferable() {
            return None;
        }
        let [ty] = &call.infer().ok()?[..] else { return None };
        if ty.rank() < 2 || ty.count() == 0 || !ty.dtype.is_float() {
            return None;
        }
        let tensor = |name| call.tensor(name).ok();
        let data = match op.kind {
            OpKind::ConstexprLutToDense => {
                let table = Table::of_dense(&call).ok()?;
                let lut = tensor("lut")?;
                let is_one_table = table.indices.dtype == DType::UInt4 && lut.count() == 16;
                let codes = Tensor::from_bytes(table.indices, tensor("indices")?.bytes().clone()).ok()?;
                return is_one_table.then(|| Self { codes, coding: Coding::Table(lut.reshape([16])) });
            }
            OpKind::ConstexprAffineDequantize => {
                let Affine { axis, zeros, .. } = Affine::of(&call, "quantized_data").ok()?;
                let is_by_channel = axis.unwrap_or(0) == 0 && zeros.iter().all(|&zero| zero == 0.0);
                if !is_by_channel {
                    return None;
                }
                tensor("quantized_data")?
            }
            OpKind::ConstexprBlockwiseShiftScale => {
                let scale = tensor("scale")?;
                let is_centred =
                    !call.has("offset") || tensor("offset")?.bytes().iter().all(|&byte| byte == 0);
                let is_by_channel =
                    scale.count() == 1 || scale.shape()[0] == ty.shape[0] && scale.count() == ty.shape[0];
                if !is_centred || !is_by_channel {
                    return None;
                }
                tensor("data")?
            }
            _ => return None,
        };
        let scale = tensor("scale")?;
        let coding = Coding::Scales(scale.reshape([scale.count()]).broadcast_to(&ty.shape[..1]));
        (data.dtype() == DType::Int8).then(|| Self { codes: data.clone(), coding })
    }

    /// The type of the dense weight.
    pub fn ty(&self) -> TensorType {
        self.coding.numbers().ty().with_shape(self.codes.shape())
    }

    pub fn outputs(&self) -> usize {
        self.codes.shape()[0]
    }

    /// The weights of one output channel.
    pub fn depth(&self) -> usize {
        self.codes.count() / self.outputs()
    }

    /// The bytes that it takes.
    pub fn bytes(&self) -> usize {
        self.codes.bytes().len() + self.coding.numbers().bytes().len()
    }

    /// Fills `target` with the weights of output channels from `first` on.
    pub fn read_rows(&self, first: usize, target: &mut [f32]) {
        let depth = self.depth();
        let positions = first * depth..first * depth + target.len();
        match &self.coding {
            Coding::Scales(scales) => {
                let mut factors = vec![0.0; target.len().div_ceil(depth)];
                scales.read_f32(first, &mut factors);
                let rows = target.chunks_mut(depth).zip(self.codes.bytes()[positions].chunks(depth));
                for ((row, codes), factor) in rows.zip(factors) {
                    for (weight, &code) in row.iter_mut().zip(codes) {
                        *weight = f32::from(code as i8) * factor;
                    }
                }
            }
            Coding::Table(table) => {
                let mut entries = [0.0; 16];
                table.read_f32(0, &mut entries);
                let bytes = self.codes.bytes();
                if positions.start.is_multiple_of(2) && positions.end.is_multiple_of(2) {
                    for (weights, pair) in
                        target.as_chunks_mut().0.iter_mut().zip(&bytes[positions.start / 2..])
                    {
                        *weights = [entries[usize::from(pair & 15)], entries[usize::from(pair >> 4)]];
                    }
                    return;
                }
                for (weight, code) in target.iter_mut().zip(codes::fields(bytes, 4, positions)) {
                    *weight = entries[usize::from(code)];
                }
            }
        }
    }

    /// The weight in fp32.
    pub fn dense(&self) -> Tensor {
        let mut weights = vec![0.0; self.codes.count()];
        self.read_rows(0, &mut weights);
        Tensor::new(self.codes.shape(), weights)
    }

    /// Some output channels. They share this weight's data, unless they start in the middle of a byte.
    pub fn narrow(&self, first: usize, outputs: usize) -> Self {
        let Coding::Scales(scales) = &self.coding else {
            let ty = self.codes.ty().with_shape([&[outputs], &self.codes.shape()[1..]].concat());
            let start = first * self.depth();
            let count = ty.count();
            let bytes = self.codes.bytes();
            let is_whole_bytes = start.is_multiple_of(2) && count.is_multiple_of(2);
            let codes = match bytes.window(start / 2, count / 2) {
                Some(window) if is_whole_bytes => {
                    Tensor::from_bytes(ty, window).expect("the window holds the channels")
                }
                _ => Tensor::from_integers(ty, codes::fields(bytes, 4, start..start + count).map(i128::from)),
            };
            return Self { codes, coding: self.coding.clone() };
        };
        Self {
            codes: self.codes.narrow(0, first, outputs),
            coding: Coding::Scales(scales.narrow(0, first, outputs)),
        }
    }

    /// # Panics
    /// If the new shape has other output channels or another number of elements.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        assert_eq!(shape[0], self.outputs(), "the output channels must stay first");
        Self { codes: self.codes.reshape(shape), coding: self.coding.clone() }
    }

    /// The weight times `factor`, with its scales or table rounded to `dtype`. The codes are shared.
    pub fn scaled(&self, factor: f64, dtype: DType) -> Self {
        let coding = self.coding.map(|numbers| {
            let scaled = numbers.to_f64().into_iter().map(|number| number * factor);
            Tensor::from_numbers(TensorType::new(dtype, numbers.shape()), scaled)
        });
        Self { codes: self.codes.clone(), coding }
    }

    /// The op that makes this weight, in the form that ANEForge runs on the chip.
    pub fn definition(&self) -> (OpKind, Vec<(&'static str, Arg)>) {
        let codes = self.codes.clone();
        match &self.coding {
            Coding::Scales(scales) => (
                OpKind::ConstexprAffineDequantize,
                args![
                    axis = 0,
                    quantized_data = codes,
                    scale = scales.clone(),
                    zero_point = Tensor::scalar(0i8)
                ],
            ),
            Coding::Table(table) => {
                let lut = table.reshape(shape::with_rank(&[16, 1], codes.ty().rank() + 2));
                (OpKind::ConstexprLutToDense, args![indices = codes, lut = lut])
            }
        }
    }

    pub fn emit(&self, builder: &mut Builder) -> Result<ValueId> {
        let (kind, args) = self.definition();
        builder.op(kind, args)
    }
}

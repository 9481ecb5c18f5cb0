//! The op that expands a compressed weight on the engine.

use anekit_mil::ops::compressed::Coding;
use anekit_mil::{Arg, Builder, DType, Literal, OpKind, Result, Tensor, TensorType, ValueId, args};

use crate::Chip;
use crate::rules::AFFINE_WEIGHTS;

/// The two ways to write int8 weights with a scale for each output. Each chip gets one that it has been seen to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Int8Op {
    /// The older op, which the M2 streams where it would expand the other.
    Affine,
    Blockwise,
}

impl Int8Op {
    pub fn of(chip: Chip) -> Self {
        if AFFINE_WEIGHTS.applies_to(chip) { Self::Blockwise } else { Self::Affine }
    }

    /// `codes` are a kernel's, so they have four axes.
    pub fn emit(self, codes: Literal, coding: &Coding, builder: &mut Builder) -> Result<ValueId> {
        let codes = Arg::Literal(codes);
        let scales = match coding {
            Coding::Scales(scales) => scales,
            Coding::Table(table) => {
                let lut = table.reshape([1, 1, 1, 1, 16, 1]);
                return builder.op(OpKind::ConstexprLutToDense, args![indices = codes, lut = lut]);
            }
        };
        match self {
            Self::Affine => {
                let zeros = Tensor::zeros(TensorType::new(DType::Int8, scales.shape()));
                let arguments =
                    args![axis = 0, quantized_data = codes, scale = scales.clone(), zero_point = zeros];
                builder.op(OpKind::ConstexprAffineDequantize, arguments)
            }
            Self::Blockwise => {
                let scales = scales.reshape([scales.count(), 1, 1, 1]);
                builder.op(OpKind::ConstexprBlockwiseShiftScale, args![data = codes, scale = scales])
            }
        }
    }
}

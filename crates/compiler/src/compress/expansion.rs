//! The op that expands a compressed weight on the engine.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Builder, DType, OpKind, Result, Tensor, TensorType, ValueId, args};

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

    pub fn emit(self, weight: &Compressed, builder: &mut Builder) -> Result<ValueId> {
        let Coding::Scales(scales) = &weight.coding else { return weight.emit(builder) };
        let codes = weight.codes.clone();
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

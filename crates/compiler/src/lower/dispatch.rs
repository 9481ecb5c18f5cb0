//! Which method lowers each op, or why none does.
//!
//! The match has no `_` arm, so that a new op does not compile until it has been placed here.

use anekit_mil::ops::Call;
use anekit_mil::{Error, OpKind, Result, bail, not_primitive};

use super::Lowerer;
use super::storage::Storage;
use crate::rules;

pub(super) fn no_such_op(kind: OpKind) -> Error {
    rules::broken("R-OP", format!("the engine has no {kind}"))
}

impl Lowerer<'_, '_> {
    /// Emits the engine's ops for one portable op, and says how its result is stored.
    pub(super) fn dispatch(&mut self, call: &Call) -> Result<Storage> {
        let kind = call.op.kind;
        match kind {
            OpKind::Linear => self.linear(call),
            OpKind::Matmul => self.matmul(call),
            OpKind::Conv => self.conv(call),
            OpKind::ConvTranspose => self.conv_transpose(call),
            OpKind::MaxPool | OpKind::AvgPool => self.pool(call),
            OpKind::Rope => self.rope(call),
            OpKind::Attention => self.attention(call),
            OpKind::CacheWrite => self.fill_state(call),
            OpKind::RmsNorm | OpKind::LayerNorm => self.norm(call),
            OpKind::NormGrad => self.norm_grad(call),
            OpKind::Softmax => self.softmax(call),
            OpKind::Det => self.determinant(call),
            OpKind::Cumsum => self.cumsum(call),
            OpKind::Transpose => self.transpose(call),
            OpKind::Concat => self.concat(call),
            OpKind::Gather => self.gather(call),
            OpKind::Pad => self.pad(call),
            OpKind::Tile => self.tile(call),
            OpKind::SliceUpdate => self.slice_update(call),
            OpKind::Quantize => self.quantize(call),
            OpKind::Dequantize => self.dequantize(call),
            // The engine computes in fp16, and gains nothing from coarser numbers.
            OpKind::DynamicRound | OpKind::BlockRound => self.any_storage(call.id("x")?),
            OpKind::SliceBySize | OpKind::SliceByIndex | OpKind::Crop => self.slice(call),
            // How a value is stored does not depend on its shape.
            OpKind::Identity | OpKind::Reshape | OpKind::ExpandDims | OpKind::Squeeze => {
                self.any_storage(call.id("x")?)
            }
            OpKind::UpsampleNearestNeighbor
            | OpKind::UpsampleBilinear
            | OpKind::ResizeNearestNeighbor
            | OpKind::ResizeBilinear
            | OpKind::Resize => self.resize(call),
            OpKind::ReduceSum
            | OpKind::ReduceMean
            | OpKind::ReduceMax
            | OpKind::ReduceMin
            | OpKind::ReduceL2Norm
            | OpKind::ReduceLogSumExp => self.reduction(call),
            OpKind::Abs
            | OpKind::Atan
            | OpKind::Cast
            | OpKind::Ceil
            | OpKind::Clip
            | OpKind::Cos
            | OpKind::Erf
            | OpKind::Exp
            | OpKind::Exp2
            | OpKind::Floor
            | OpKind::Gelu
            | OpKind::Inverse
            | OpKind::LeakyRelu
            | OpKind::Log
            | OpKind::LogicalNot
            | OpKind::Relu
            | OpKind::Round
            | OpKind::Rsqrt
            | OpKind::Sigmoid
            | OpKind::Sign
            | OpKind::Silu
            | OpKind::Sin
            | OpKind::Softplus
            | OpKind::Softsign
            | OpKind::Sqrt
            | OpKind::Square
            | OpKind::Tanh => self.function(call),
            OpKind::Add
            | OpKind::Sub
            | OpKind::Mul
            | OpKind::RealDiv
            | OpKind::FloorDiv
            | OpKind::Maximum
            | OpKind::Minimum
            | OpKind::Pow
            | OpKind::Equal
            | OpKind::NotEqual
            | OpKind::Greater
            | OpKind::GreaterEqual
            | OpKind::Less
            | OpKind::LessEqual
            | OpKind::LogicalAnd
            | OpKind::LogicalOr
            | OpKind::LogicalXor
            | OpKind::Select
            | OpKind::ActivationGrad => self.elementwise(call),
            OpKind::CrossEntropy | OpKind::CrossEntropyGrad => {
                bail!("the loss is taken in fp32, from integer targets")
            }
            OpKind::ShortConv | OpKind::DeltaRule => bail!("it goes token by token, with a state in fp32"),
            OpKind::Resample | OpKind::Unfold | OpKind::UnfoldGrad | OpKind::PoolGrad => {
                bail!("no form of {kind} is known to be right on the engine")
            }
            OpKind::Tan
            | OpKind::Asin
            | OpKind::Acos
            | OpKind::Sinh
            | OpKind::Cosh
            | OpKind::Atanh
            | OpKind::Mod
            | OpKind::ReduceProd
            | OpKind::ReduceArgmax
            | OpKind::ReduceArgmin
            | OpKind::Argsort
            | OpKind::Topk
            | OpKind::SlidingWindows
            | OpKind::BandPart
            | OpKind::ReverseSequence
            | OpKind::GatherAlongAxis
            | OpKind::GatherNd
            | OpKind::Scatter
            | OpKind::ScatterAlongAxis
            | OpKind::ScatterNd
            | OpKind::Shape
            | OpKind::Fill
            | OpKind::Range1d
            | OpKind::OneHot
            | OpKind::NonZero
            | OpKind::Cond
            | OpKind::WhileLoop
            | OpKind::ReadState
            | OpKind::WriteState
            | OpKind::ConstexprAffineDequantize
            | OpKind::ConstexprBlockwiseShiftScale
            | OpKind::ConstexprCast
            | OpKind::ConstexprLutToDense
            | OpKind::ConstexprSparseToDense
            | OpKind::ConstexprLutToSparse
            | OpKind::ConstexprSparseBlockwiseShiftScale
            | not_primitive!() => Err(no_such_op(kind)),
        }
    }
}

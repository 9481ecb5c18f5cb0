//! The ops that ONNX Runtime's quantiser and optimisers write. They mean what its CPU kernels compute.

mod attention;
mod embedding;
mod fused;
mod grouped_attention;
mod low_bits;
mod qlinear;

use super::Definition;

pub const FAMILIES: [&[Definition]; 6] =
    [attention::OPS, embedding::OPS, fused::OPS, grouped_attention::OPS, low_bits::OPS, qlinear::OPS];

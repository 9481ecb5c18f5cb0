//! Quantisation, and the ops that expand compressed weights.

use super::OpDef;

pub const OPS: &[OpDef] = &[];

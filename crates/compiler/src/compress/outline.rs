//! Replacements that have the types of real ones, for a model that is only to be costed.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{DType, Tensor, TensorType};

use super::{Replacement, Stored, WeightFormat, storable};

/// Neither 0 nor 1, so that no pass drops the op that applies it.
const NOMINAL: f32 = 0.5;

pub fn replacement(shape: &[usize], format: WeightFormat, has_statistics: bool) -> Replacement {
    let outputs = shape[0];
    let depth = shape[1..].iter().product();
    let zeros = |dtype| Tensor::placeholder(TensorType::new(dtype, shape));
    let nominal = |count| vec![NOMINAL; count];
    let coded = |dtype, coding| Stored::Compressed(Compressed { codes: zeros(dtype), coding });
    match format {
        WeightFormat::Fp16 => Stored::Dense(zeros(DType::Fp16)).into(),
        WeightFormat::Int8 => coded(DType::Int8, Coding::Scales(storable(nominal(outputs)))).into(),
        WeightFormat::Int4 => Replacement {
            weight: coded(DType::UInt4, Coding::Table(storable(nominal(16)))),
            input_factors: has_statistics.then(|| nominal(depth)),
            output_factors: Some(nominal(outputs)),
            correction: has_statistics.then(|| nominal(outputs)),
        },
    }
}

//! What takes a weight's place.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{DType, Tensor};

use super::WeightFormat;

/// What stands for `weight * x`: `output_factors * (weight * (input_factors * x)) + correction`.
#[derive(Clone)]
pub struct Replacement {
    pub weight: Stored,
    pub input_factors: Option<Vec<f32>>,
    pub output_factors: Option<Vec<f32>>,
    pub correction: Option<Vec<f32>>,
}

#[derive(Clone)]
pub enum Stored {
    Dense(Tensor),
    Compressed(Compressed),
}

impl From<Stored> for Replacement {
    fn from(weight: Stored) -> Self {
        Self { weight, input_factors: None, output_factors: None, correction: None }
    }
}

fn vector(numbers: Option<Vec<f32>>) -> Tensor {
    let numbers = numbers.unwrap_or_default();
    Tensor::new([numbers.len()], numbers)
}

fn numbers(vector: &Tensor) -> Option<Vec<f32>> {
    (vector.count() > 0).then(|| vector.to_f32().into_owned())
}

impl Replacement {
    /// The form in which it can be stored. What it lacks is an empty tensor.
    pub fn into_tensors(self) -> [Tensor; 5] {
        let [data, coding] = self.weight.tensors();
        [data, coding, vector(self.input_factors), vector(self.output_factors), vector(self.correction)]
    }

    pub fn from_tensors([data, coding, input_factors, output_factors, correction]: &[Tensor; 5]) -> Self {
        let coded = |coding| Stored::Compressed(Compressed { codes: data.clone(), coding });
        Self {
            weight: match data.dtype() {
                DType::Int8 => coded(Coding::Scales(coding.clone())),
                DType::UInt4 => coded(Coding::Table(coding.clone())),
                _ => Stored::Dense(data.clone()),
            },
            input_factors: numbers(input_factors),
            output_factors: numbers(output_factors),
            correction: numbers(correction),
        }
    }
}

impl Stored {
    pub fn data(&self) -> &Tensor {
        let (Self::Dense(data) | Self::Compressed(Compressed { codes: data, .. })) = self;
        data
    }

    pub fn dense(&self) -> Tensor {
        match self {
            Self::Dense(tensor) => tensor.clone(),
            Self::Compressed(compressed) => compressed.dense(),
        }
    }

    /// Its data, and what codes stand for.
    pub fn tensors(&self) -> [Tensor; 2] {
        match self {
            Self::Dense(tensor) => [tensor.clone(), vector(None)],
            Self::Compressed(Compressed { codes, coding }) => [codes.clone(), coding.numbers().clone()],
        }
    }

    pub fn is_in(&self, format: WeightFormat) -> bool {
        match self {
            Self::Dense(tensor) => format == WeightFormat::Fp16 && tensor.dtype() == DType::Fp16,
            Self::Compressed(Compressed { coding: Coding::Scales(_), .. }) => format == WeightFormat::Int8,
            Self::Compressed(_) => format == WeightFormat::Int4,
        }
    }
}

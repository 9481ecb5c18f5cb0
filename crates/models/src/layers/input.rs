//! How a parameter is stored, and how it is named when it enters a graph as an input.

use anekit_mil::{DType, TensorType};

/// One of `count` equal shares of a stored tensor's outputs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    pub index: usize,
    pub count: usize,
}

impl Part {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    /// A gain or a bias, widened to fp32.
    Vector { length: usize },
    /// `[outputs, inputs]` in its stored type. If `transposed`, it is stored the other way round.
    Matrix { outputs: usize, inputs: usize, transposed: bool },
    /// A convolution's kernel for each channel, as fp32 `[taps, channels]`.
    Taps { taps: usize, channels: usize },
    /// A convolution's kernel over all channels, `[outputs, inputs, taps]` in its stored type.
    Kernel { outputs: usize, inputs: usize, taps: usize },
}

impl Shape {
    pub fn matrix(outputs: usize, inputs: usize) -> Self {
        Self::Matrix { outputs, inputs, transposed: false }
    }

    /// The shape of the whole tensor in a file, of which this is one part.
    pub fn stored(self, Part { count, .. }: Part) -> Vec<usize> {
        match self {
            Self::Vector { length } => vec![count * length],
            Self::Matrix { outputs, inputs, transposed: false } => vec![count * outputs, inputs],
            Self::Matrix { outputs, inputs, transposed: true } => vec![inputs, count * outputs],
            Self::Taps { taps, channels } => vec![count * channels, 1, taps],
            Self::Kernel { outputs, inputs, taps } => vec![count * outputs, inputs, taps],
        }
    }
}

/// A parameter that is an input of the graph, so that it can change without a compile.
#[derive(Clone, PartialEq)]
pub struct ParameterInput {
    /// The tensor's name in a checkpoint or an adapter.
    pub tensor: String,
    pub shape: Shape,
    pub part: Part,
}

impl ParameterInput {
    /// The tensor's name, and after it the index of a part.
    pub fn name(&self) -> String {
        match self.part {
            Part::WHOLE => self.tensor.clone(),
            Part { index, .. } => format!("{}.{index}", self.tensor),
        }
    }

    pub fn input_name(&self) -> String {
        self.name().replace('.', "_")
    }

    pub fn ty(&self) -> TensorType {
        match self.shape {
            Shape::Vector { length } => TensorType::new(DType::Fp32, [length]),
            Shape::Matrix { outputs, inputs, .. } => TensorType::new(DType::Fp32, [outputs, inputs]),
            Shape::Taps { taps, channels } => TensorType::new(DType::Fp32, [taps, channels]),
            Shape::Kernel { outputs, inputs, taps } => TensorType::new(DType::Fp32, [outputs, inputs, taps]),
        }
    }
}

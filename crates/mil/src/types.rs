//! The types of MIL values.

use crate::DType;

/// A tensor type whose every dimension is known. A scalar has rank 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl TensorType {
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn with_shape(&self, shape: impl Into<Vec<usize>>) -> Self {
        Self::new(self.dtype, shape)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The extent of the last axis; 1 for a scalar.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The product of all axes but the last.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }
}

impl std::fmt::Display for TensorType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Tensor(TensorType),
    /// A tensor with at least one dimension that is only known at run time.
    Flexible(DType, Vec<Option<usize>>),
    /// A tensor that persists between calls and that ops may update.
    State(Box<Type>),
    List(Box<Type>, Option<usize>),
    Dict(Box<Type>, Box<Type>),
    Tuple(Vec<Type>),
}

impl Type {
    pub fn from_dims(dtype: DType, dims: Vec<Option<usize>>) -> Self {
        match dims.iter().copied().collect::<Option<Vec<_>>>() {
            Some(shape) => Self::Tensor(TensorType::new(dtype, shape)),
            None => Self::Flexible(dtype, dims),
        }
    }

    /// The fixed tensor type of a tensor or of a state's content.
    pub fn tensor(&self) -> Option<&TensorType> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::State(content) => content.tensor(),
            _ => None,
        }
    }

    /// The element type and dimensions of a fixed or flexible tensor.
    pub fn dims(&self) -> Option<(DType, Vec<Option<usize>>)> {
        match self {
            Self::Tensor(tensor) => Some((tensor.dtype, tensor.shape.iter().copied().map(Some).collect())),
            Self::Flexible(dtype, dims) => Some((*dtype, dims.clone())),
            _ => None,
        }
    }

    /// Whether a tensor of the given type may stand where this type is declared.
    pub fn admits(&self, actual: &TensorType) -> bool {
        let Some((dtype, dims)) = self.dims() else { return false };
        dtype == actual.dtype
            && dims.len() == actual.rank()
            && dims.iter().zip(&actual.shape).all(|(dim, extent)| dim.is_none_or(|dim| dim == *extent))
    }

    pub fn is_state(&self) -> bool {
        matches!(self, Self::State(_))
    }
}

impl From<TensorType> for Type {
    fn from(tensor: TensorType) -> Self {
        Self::Tensor(tensor)
    }
}

//! The norms of encoders, one of which no decoder has.

use anekit_mil::{OpKind, Result, ValueId, args};

use crate::layers::{self, Layers, Part, Shape};

#[derive(Clone, Copy)]
pub enum Norm {
    Layer { epsilon: f32, has_bias: bool },
    Rms { epsilon: f32 },
}

impl Norm {
    pub fn apply(self, layers: &mut Layers, path: &str, x: ValueId) -> Result<ValueId> {
        let Self::Layer { epsilon, has_bias: false } = self else {
            return layers.norm(path, x, self.shared());
        };
        layers.enter(path);
        let shape = Shape::Vector { length: layers.builder.ty(x).width() };
        let last_axis = layers.builder.ty(x).rank() - 1;
        let gamma = layers.parameter(path, "weight", shape, Part::WHOLE)?;
        layers.op(OpKind::LayerNorm, args![x = x, axes = [last_axis], gamma = gamma, epsilon = epsilon])
    }

    /// The nearest of the norms that all models share.
    pub fn shared(self) -> layers::Norm {
        match self {
            Self::Layer { epsilon, .. } => layers::Norm::Layer { epsilon },
            Self::Rms { epsilon } => layers::Norm::Rms { epsilon },
        }
    }
}

//! An ONNX graph's translations as the runtime takes them, whether they are of the whole or of its stages.

use std::sync::Arc;

use anekit_compiler::passes;
use anekit_formats::onnx::{Part, Split, Translation};
use anekit_mil::module::{Definition, Fixed, Fixing};
use anekit_mil::stages::{Stage, Stages};
use anekit_mil::{Result, Tensor};

use super::compression::compress_weights;
use crate::Options;

struct OnnxStage {
    part: Part,
    options: Options,
}

impl Definition for OnnxStage {
    fn fix(&self, shapes: &[Vec<usize>], data: &[Tensor]) -> Result<Fixing> {
        fixed(self.part.translate(shapes, data)?, &self.options)
    }

    fn flexible_axes(&self) -> Vec<Vec<usize>> {
        if self.options.shapes.is_empty() { self.part.flexible_axes() } else { Vec::new() }
    }

    fn divide(&self, earlier: &[Vec<usize>], data: &[Tensor]) -> Option<(Stages, Vec<usize>)> {
        divided(&self.part, earlier, data, &self.options)
    }
}

pub(super) fn fixed(translation: Translation, options: &Options) -> Result<Fixing> {
    match translation {
        Translation::Done { function, deciding } => {
            let mut function = passes::fix_shapes(&function, &[])?;
            compress_weights(&mut function, options)?;
            Ok(Fixing::Done(Fixed { function, deciding }))
        }
        Translation::NeedsData(error) => Ok(Fixing::NeedsData(error)),
        Translation::InStages(split) => Ok(Fixing::InStages(stages(split, options))),
    }
}

pub(super) fn divided(
    part: &Part,
    earlier: &[Vec<usize>],
    data: &[Tensor],
    options: &Options,
) -> Option<(Stages, Vec<usize>)> {
    part.divide(earlier, data).map(|(split, deciding)| (stages(split, options), deciding))
}

fn stages(Split { parts, steps, outputs }: Split, options: &Options) -> Stages {
    let stage = |part: Part| Stage {
        is_for_host: part.is_worked_out(),
        definition: Arc::new(OnnxStage { part, options: options.clone() }),
    };
    Stages { stages: parts.into_iter().map(stage).collect(), steps, outputs }
}

//! The choice of a task's kernel.

use anekit_mil::ops::transformer::InPlaceWrites;
use anekit_mil::ops::{Call, Class};
use anekit_mil::{OpKind, Result, Tensor};

use super::{Task, Weight};
use crate::buffers::Buffer;
use crate::channel_last::Geometry;
use crate::fusion::{Epilogue, Partner};
use crate::gemm::Machine;
use crate::integers;
use crate::kernels::{
    attention, casts, elementwise, images, logic, movement, norm, optional_floats, ordering, products,
    recurrences, reductions, resample, resize, rope, rounding, softmax, training,
};
use crate::pointwise::Binary;
use crate::stages::Stage;
use crate::states::States;
use crate::view::Operand;
use crate::weights::Matrix;

impl Task {
    /// What is done to each sum: the scale of an int8 weight, the bias, then the epilogues.
    fn stages<'a>(&'a self, call: &Call<'a>, weight: Option<&'a Matrix>) -> Result<Vec<Stage<'a>>> {
        let count = call.result_type().count();
        let mut stages = Vec::new();
        if let Some(scales) = weight.and_then(|weight| weight.scales.as_deref())
            && !call.has(integers::LEVELS)
        {
            stages.push(Stage::Combine(Binary::Mul, Operand::periodic(scales.into(), count)));
        }
        if let Some(bias) = optional_floats(call, "bias")? {
            stages.push(Stage::Combine(Binary::Add, Operand::periodic(bias, count)));
        }
        for &epilogue in &self.step.epilogues {
            stages.push(match epilogue {
                Epilogue::Activate(activation) => Stage::Activate(activation),
                Epilogue::Keep(slot) => Stage::Keep(slot),
                Epilogue::Recall(slot) => Stage::Recall(slot),
                Epilogue::CombineKept(operation, slot) => Stage::CombineKept(operation, slot),
                Epilogue::Combine(operation, Partner { value, result }) => {
                    let other = call.value(value)?;
                    let shape = &call.function.ty(result).shape;
                    Stage::Combine(operation, Operand::new(other.to_f32(), other.shape(), shape))
                }
            });
        }
        Ok(stages)
    }

    pub fn run(
        &self,
        machine: &Machine,
        call: &Call,
        writes: &InPlaceWrites,
        states: &mut States,
    ) -> Result<Vec<Tensor>> {
        let packed_now;
        let weight = match &self.weight {
            None => None,
            Some(Weight::Packed(matrix)) => Some(matrix),
            Some(Weight::Unpacked(request)) => {
                packed_now = request.pack_now(machine);
                Some(&packed_now)
            }
        };
        let stages = || self.stages(call, weight);
        let finish = |buffer: Buffer| buffer.into_tensor(&call.function.ty(self.results[0]).shape);
        let result = match call.op.kind {
            // Plain evaluation cannot see the states, so these never go there.
            OpKind::CacheWrite => Some(attention::cache_write(call, states)?),
            OpKind::Attention => Some(finish(attention::attention(machine, call, writes, states)?)),
            OpKind::ShortConv => Some(finish(recurrences::short_conv(machine, call, states)?)),
            OpKind::DeltaRule => Some(finish(recurrences::delta_rule(machine, call, states)?)),
            _ if self.is_empty => None,
            OpKind::DynamicRound if self.results.len() == 2 => return integers::encode(machine, call),
            OpKind::Cast if self.step.ops.len() == 1 => casts::cast(machine, call)?,
            OpKind::Topk => return ordering::topk(call)?.map_or_else(|| call.evaluate(), Ok),
            OpKind::Transpose => Some(movement::transpose(machine, call)?),
            OpKind::Pad => movement::pad(machine, call)?,
            kind if kind.is(Class::Slice) => movement::slice(machine, call)?,
            OpKind::ReduceArgmax | OpKind::ReduceArgmin => ordering::position_of_extreme(machine, call)?,
            _ => match self.run_in_floats(machine, call, weight, stages)? {
                Some(buffer) => {
                    Some(casts::as_declared(machine, finish(buffer), call.function.ty(self.results[0])))
                }
                None => logic::run(machine, call)?,
            },
        };
        result.map_or_else(|| call.evaluate(), |tensor| Ok(vec![tensor]))
    }

    /// Runs the kernels whose result is a new buffer of floats, among which are all that take epilogues.
    fn run_in_floats<'a>(
        &self,
        machine: &Machine,
        call: &Call,
        weight: Option<&Matrix>,
        stages: impl Fn() -> Result<Vec<Stage<'a>>>,
    ) -> Result<Option<Buffer>> {
        if let Some(source) = self.step.source {
            return Ok(Some(elementwise::chain(
                machine,
                call.value(source)?,
                call.result_type(),
                &stages()?,
            )));
        }
        Ok(match (&self.geometry, call.op.kind) {
            (Some(Geometry::Windows(conv)), _) => {
                let run = if self.is_channel_last { images::run } else { images::run_channel_first };
                Some(run(machine, call, conv, weight, &stages()?)?)
            }
            (Some(Geometry::Resized(axes)), _) => {
                Some(resize::resize(machine, call.tensor("x")?, axes, &stages()?))
            }
            (_, OpKind::Linear) => Some(match weight {
                Some(weight) if call.has(integers::LEVELS) => {
                    integers::linear(machine, call, weight, &stages()?)?
                }
                _ => products::linear(machine, call, weight, &stages()?)?,
            }),
            (_, OpKind::DynamicRound) => Some(rounding::dynamic_round(machine, call)?),
            (_, OpKind::Matmul) => Some(products::matmul(machine, call, &stages()?)?),
            (_, OpKind::RmsNorm | OpKind::LayerNorm) => norm::norm(machine, call, &stages()?)?,
            (_, OpKind::Softmax) => Some(softmax::softmax(machine, call)?),
            (_, OpKind::Gather) => movement::gather(machine, call)?,
            (_, OpKind::Cumsum) => ordering::cumsum(machine, call)?,
            (_, OpKind::Resample) => resample::resample(machine, call)?,
            (_, OpKind::Rope) => Some(rope::rope(machine, call)?),
            (_, OpKind::Concat) => movement::concat(machine, call)?,
            (_, OpKind::Tile) => movement::tile(machine, call)?,
            (_, OpKind::Select) => elementwise::select(machine, call)?,
            (_, OpKind::CrossEntropy) => Some(training::cross_entropy(machine, call)?),
            (_, OpKind::CrossEntropyGrad) => Some(training::cross_entropy_grad(machine, call)?),
            (_, OpKind::Scatter) => Some(training::scatter(machine, call)?),
            (_, OpKind::ActivationGrad) => training::activation_grad(machine, call)?,
            (_, OpKind::NormGrad) => training::norm_grad(machine, call)?,
            (_, kind) if reductions::has_kernel(kind) => reductions::reduce(machine, call)?,
            _ => None,
        })
    }
}

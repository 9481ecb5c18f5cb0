//! A step with all that can be made ready for it in advance, and the choice of its kernel.

use std::collections::HashMap;

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::transformer::InPlaceWrites;
use anekit_mil::ops::{Call, Class};
use anekit_mil::{Function, Op, OpKind, Result, Tensor, ValueId};

use crate::buffers::Buffer;
use crate::channel_last::{self, ChannelLastOps, Geometry};
use crate::fusion::{Epilogue, Partner, Step};
use crate::gemm::{Isa, Machine};
use crate::integers;
use crate::kernels::{
    attention, casts, elementwise, images, logic, movement, norm, optional_floats, products, recurrences,
    reductions, resize, rope, rounding, softmax, training,
};
use crate::pointwise::Binary;
use crate::stages::Stage;
use crate::states::States;
use crate::view::Operand;
use crate::weights::{Conversion, Matrix, Order, Request};

pub struct Task {
    step: Step,
    pub results: Vec<ValueId>,
    /// Values that no later task reads.
    pub last_uses: Vec<ValueId>,
    is_empty: bool,
    /// For an op on images.
    geometry: Option<Geometry>,
    /// Those images come and go channel-last.
    is_channel_last: bool,
    weight: Option<Weight>,
}

pub enum Weight {
    Packed(Matrix),
    /// It is packed each time that it is used, so that it takes no memory in between.
    Unpacked(Request),
}

/// What is known of a function's values beyond their types.
pub struct Findings {
    pub channel_last: ChannelLastOps,
    pub compressed: HashMap<ValueId, Compressed>,
}

impl Task {
    pub fn all(
        isa: Isa,
        function: &Function,
        steps: Vec<Step>,
        Findings { channel_last, compressed }: &Findings,
        writes: &InPlaceWrites,
        pack: impl FnOnce(&[&Request]) -> Result<Vec<Weight>>,
    ) -> Result<Vec<Self>> {
        let mut tasks: Vec<_> =
            steps.into_iter().map(|step| Self::new(function, step, channel_last)).collect();
        tasks.retain(|task| !writes.contains(task.leading_op(function)));
        let requests: Vec<_> = tasks.iter().map(|task| task.request(isa, function, compressed)).collect();
        let mut weights = pack(&requests.iter().flatten().collect::<Vec<_>>())?.into_iter();
        for (task, request) in tasks.iter_mut().zip(&requests) {
            if request.is_some() {
                task.weight = weights.next();
            }
        }

        let mut is_needed = vec![false; function.values.len()];
        for output in &function.body.outputs {
            is_needed[output.0] = true;
        }
        let mut kept = Vec::new();
        for mut task in tasks.into_iter().rev() {
            // A compressed weight that is only read packed is never expanded.
            if task
                .results
                .first()
                .is_some_and(|result| compressed.contains_key(result) && !is_needed[result.0])
            {
                continue;
            }
            for value in task.operands(function, writes) {
                if !is_needed[value.0] && function[value].constant.is_none() {
                    task.last_uses.push(value);
                }
                is_needed[value.0] = true;
            }
            kept.push(task);
        }
        kept.reverse();
        Ok(kept)
    }

    fn new(function: &Function, step: Step, channel_last: &ChannelLastOps) -> Self {
        let call = Call::new(function, &function.body.ops[step.ops[0]]);
        let rewritten = call.op.results.first().and_then(|result| channel_last.get(result));
        let as_convolution = images::of_small_linear(&call).map(Geometry::Windows);
        let rewritten = rewritten.or(as_convolution.as_ref());
        let results = function.body.ops[step.ops[step.ops.len() - 1]].results.clone();
        Self {
            step,
            results,
            last_uses: Vec::new(),
            is_empty: channel_last::has_empty_tensor(&call),
            geometry: rewritten.cloned().or_else(|| channel_last::geometry(&call)),
            is_channel_last: rewritten.is_some(),
            weight: None,
        }
    }

    pub fn leading_op<'a>(&self, function: &'a Function) -> &'a Op {
        &function.body.ops[self.step.ops[0]]
    }

    /// The values that it reads when it runs, which a weight that is packed already is not.
    fn operands(&self, function: &Function, writes: &InPlaceWrites) -> Vec<ValueId> {
        let ops = self.step.ops.iter().map(|&op| &function.body.ops[op]);
        let mut operands: Vec<_> = ops.flat_map(|op| writes.operands(op)).collect();
        if self.weight.is_some()
            && let Some(weight) = self.leading_op(function).arg("weight")
            && let Some(place) = operands.iter().position(|&value| value == weight)
        {
            operands.swap_remove(place);
        }
        operands
    }

    /// How to pack the leading op's weight, if it has one that is constant. Blocks are read as they are.
    fn request(
        &self,
        isa: Isa,
        function: &Function,
        compressed: &HashMap<ValueId, Compressed>,
    ) -> Option<Request> {
        if self.is_empty {
            return None;
        }
        let op = self.leading_op(function);
        let weight = op.arg("weight")?;
        let (tensor, coding) = match compressed.get(&weight) {
            Some(Compressed { codes, coding }) => (codes.clone(), Some(coding.clone())),
            None => (function.constant(weight)?.clone(), None),
        };
        if tensor.dtype().is_blocks() {
            return None;
        }
        if let Some(Geometry::Windows(conv)) = &self.geometry {
            return Some(images::request(op.kind, conv, tensor, coding));
        }
        let order = match op.arg(integers::LEVELS) {
            Some(_) => Order::Words(integers::Kernel::new(isa).word_depth),
            None => Order::Taps(1),
        };
        (op.kind == OpKind::Linear).then_some(Request {
            tensor,
            coding,
            conversion: Conversion::None,
            groups: 1,
            order,
        })
    }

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
            OpKind::Transpose => Some(movement::transpose(machine, call)?),
            OpKind::Pad => movement::pad(machine, call)?,
            kind if kind.is(Class::Slice) => movement::slice(machine, call)?,
            OpKind::ReduceArgmax | OpKind::ReduceArgmin => reductions::position_of_extreme(machine, call)?,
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
            (_, OpKind::Rope) => Some(rope::rope(machine, call)?),
            (_, OpKind::Concat) => movement::concat(machine, call)?,
            (_, OpKind::Tile) => movement::tile(machine, call)?,
            (_, OpKind::Select) => elementwise::select(machine, call)?,
            (_, OpKind::CrossEntropy) => Some(training::cross_entropy(machine, call)?),
            (_, OpKind::CrossEntropyGrad) => Some(training::cross_entropy_grad(machine, call)?),
            (_, OpKind::Scatter) => Some(training::scatter(machine, call)?),
            (_, OpKind::ActivationGrad) => training::activation_grad(machine, call)?,
            (_, OpKind::NormGrad) => training::norm_grad(machine, call)?,
            (_, OpKind::ReduceSum | OpKind::ReduceMean | OpKind::ReduceL2Norm) => {
                reductions::reduce(machine, call)?
            }
            (_, OpKind::ReduceMax | OpKind::ReduceMin) => reductions::reduce(machine, call)?,
            _ => None,
        })
    }
}

//! A step with all that can be made ready for it in advance, and the choice of its kernel.

use std::collections::HashMap;

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::transformer::InPlaceWrites;
use anekit_mil::{Function, Op, OpKind, Result, Tensor, ValueId};

use crate::channel_last::{self, ChannelLastOps};
use crate::fusion::{Epilogue, Step};
use crate::gemm::{Machine, Stage};
use crate::kernels::{
    attention, elementwise, images, movement, norm, optional_floats, products, recurrences, reductions, rope,
    training,
};
use crate::pointwise::Binary;
use crate::states::States;
use crate::weights::{Matrix, Order, Request};

pub struct Task {
    step: Step,
    pub results: Vec<ValueId>,
    /// Values that no later task reads.
    pub last_uses: Vec<ValueId>,
    is_empty: bool,
    /// For an op on images.
    geometry: Option<Conv>,
    /// Those images come and go channel-last.
    is_channel_last: bool,
    weight: Option<Weight>,
}

pub enum Weight {
    Packed(Matrix),
    /// It is packed each time that it is used, so that it takes no memory in between.
    Unpacked(Request),
}

impl Task {
    pub fn all(
        function: &Function,
        steps: Vec<Step>,
        channel_last: &ChannelLastOps,
        writes: &InPlaceWrites,
        pack: impl FnOnce(&[&Request]) -> Result<Vec<Weight>>,
    ) -> Result<Vec<Self>> {
        let compressed = Compressed::all(function);
        let mut tasks: Vec<_> =
            steps.into_iter().map(|step| Self::new(function, step, channel_last)).collect();
        tasks.retain(|task| !writes.contains(task.leading_op(function)));
        let requests: Vec<_> = tasks.iter().map(|task| task.request(function, &compressed)).collect();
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
        let rewritten = call.op.results.first().and_then(|result| channel_last.get(result)).copied();
        let results = function.body.ops[step.ops[step.ops.len() - 1]].results.clone();
        Self {
            step,
            results,
            last_uses: Vec::new(),
            is_empty: channel_last::has_empty_tensor(&call),
            geometry: rewritten.or_else(|| channel_last::geometry(&call)),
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
    fn request(&self, function: &Function, compressed: &HashMap<ValueId, Compressed>) -> Option<Request> {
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
        if let Some(conv) = &self.geometry {
            return Some(images::request(op.kind, conv, tensor, coding));
        }
        (op.kind == OpKind::Linear).then_some(Request { tensor, coding, groups: 1, order: Order::Taps(1) })
    }

    /// What is done to each sum: the scale of an int8 weight, the bias, then the epilogues.
    fn stages<'a>(&'a self, call: &Call<'a>, weight: Option<&'a Matrix>) -> Result<Vec<Stage<'a>>> {
        let mut stages = Vec::new();
        if let Some(scales) = weight.and_then(|weight| weight.scales.as_deref()) {
            stages.push(Stage::Combine(Binary::Mul, scales.into()));
        }
        if let Some(bias) = optional_floats(call, "bias")? {
            stages.push(Stage::Combine(Binary::Add, bias));
        }
        for epilogue in &self.step.epilogues {
            stages.push(match *epilogue {
                Epilogue::Activate(activation) => Stage::Activate(activation),
                Epilogue::Combine(operation, other) => Stage::Combine(operation, call.value(other)?.to_f32()),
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
        if let Some(conv) = &self.geometry {
            let run = if self.is_channel_last { images::run } else { images::run_channel_first };
            return Ok(vec![run(machine, call, conv, weight, &self.stages(call, weight)?)?]);
        }
        let result = match call.op.kind {
            // Plain evaluation cannot see the states, so these never go there.
            OpKind::CacheWrite => return Ok(vec![attention::cache_write(call, states)?]),
            OpKind::Attention => Some(attention::attention(machine, call, writes, states)?),
            OpKind::ShortConv => Some(recurrences::short_conv(machine, call, states)?),
            OpKind::DeltaRule => Some(recurrences::delta_rule(machine, call, states)?),
            _ if self.is_empty => None,
            OpKind::Linear => Some(products::linear(machine, call, weight, &self.stages(call, weight)?)?),
            OpKind::Matmul => Some(products::matmul(machine, call, &self.stages(call, weight)?)?),
            OpKind::Transpose => return Ok(vec![movement::transpose(machine, call)?]),
            OpKind::Rope => Some(rope::rope(machine, call)?),
            OpKind::RmsNorm | OpKind::LayerNorm => norm::norm(machine, call)?,
            OpKind::Softmax => return Ok(vec![norm::softmax(machine, call)?]),
            OpKind::CrossEntropy => Some(training::cross_entropy(machine, call)?),
            OpKind::CrossEntropyGrad => Some(training::cross_entropy_grad(machine, call)?),
            OpKind::Scatter => Some(training::scatter(machine, call)?),
            OpKind::ActivationGrad => training::activation_grad(machine, call)?,
            OpKind::NormGrad => training::norm_grad(machine, call)?,
            OpKind::ReduceSum | OpKind::ReduceMean | OpKind::ReduceMax => reductions::reduce(machine, call)?,
            OpKind::Select => elementwise::select(machine, call)?,
            _ => elementwise::run(machine, call)?,
        };
        match result {
            Some(buffer) => Ok(vec![buffer.into_tensor(&call.function.ty(self.results[0]).shape)]),
            None => call.evaluate(),
        }
    }
}

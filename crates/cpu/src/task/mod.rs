//! A step with all that can be made ready for it in advance.

mod dispatch;

use std::collections::HashMap;

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::transformer::InPlaceWrites;
use anekit_mil::{Function, Op, OpKind, Result, ValueId};

use crate::channel_last::{self, ChannelLastOps, Geometry};
use crate::fusion::Step;
use crate::gemm::Isa;
use crate::integers;
use crate::kernels::images;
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
}

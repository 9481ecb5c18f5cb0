//! A step with all that can be made ready for it in advance, and the choice of its kernel.

use std::collections::HashMap;

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::convolution::Conv;
use anekit_mil::{Function, Result, Tensor, ValueId};

use crate::States;
use crate::fusion::{Step, Tail};
use crate::gemm::{Machine, Stage};
use crate::kernels::elementwise::Binary;
use crate::kernels::{
    attention, elementwise, images, movement, norm, optional_floats, products, reductions, training,
};
use crate::layout::{self, Turned};
use crate::weights::{Matrix, Order, Request};

pub struct Task {
    pub step: Step,
    pub results: Vec<ValueId>,
    /// Values that no later task reads.
    pub last_uses: Vec<ValueId>,
    is_empty: bool,
    /// For an op on images: its geometry, and whether they come and go channel-last.
    geometry: Option<(Conv, bool)>,
    weight: Option<Matrix>,
}

impl Task {
    pub fn all(
        function: &Function,
        steps: Vec<Step>,
        turned: &Turned,
        pack: impl FnOnce(&[&Request]) -> Result<Vec<Matrix>>,
    ) -> Result<Vec<Self>> {
        let compressed = Compressed::all(function);
        let mut tasks: Vec<_> = steps.into_iter().map(|step| Self::new(function, step, turned)).collect();
        let requests: Vec<_> = tasks.iter().map(|task| task.request(function, &compressed)).collect();
        let mut matrices = pack(&requests.iter().flatten().collect::<Vec<_>>())?.into_iter();
        for (task, request) in tasks.iter_mut().zip(&requests) {
            task.weight = request.as_ref().and_then(|_| matrices.next());
        }

        let mut needed = vec![false; function.values.len()];
        function.body.outputs.iter().for_each(|output| needed[output.0] = true);
        tasks.reverse();
        tasks.retain_mut(|task| {
            // A compressed weight that is only read packed is never expanded.
            if task.results.first().is_some_and(|weight| compressed.contains_key(weight) && !needed[weight.0])
            {
                return false;
            }
            let ops = task.step.ops.iter().map(|&op| &function.body.ops[op]);
            let packed = task.weight.as_ref().and(function.body.ops[task.step.ops[0]].arg("weight"));
            let mut read: Vec<_> = ops.flat_map(|op| op.operands()).collect();
            if let Some(place) = read.iter().position(|&value| Some(value) == packed) {
                read.swap_remove(place);
            }
            read.retain(|value| {
                !std::mem::replace(&mut needed[value.0], true) && function[*value].constant.is_none()
            });
            task.last_uses = read;
            true
        });
        tasks.reverse();
        Ok(tasks)
    }

    fn new(function: &Function, step: Step, turned: &Turned) -> Self {
        let call = Call::new(function, &function.body.ops[step.ops[0]]);
        let geometry = match call.op.results.first().and_then(|result| turned.get(result)) {
            Some(&conv) => Some((conv, true)),
            None => layout::geometry(&call).map(|conv| (conv, false)),
        };
        let results = function.body.ops[step.ops[step.ops.len() - 1]].results.clone();
        Self {
            step,
            results,
            last_uses: Vec::new(),
            is_empty: layout::has_empty_tensor(&call),
            geometry,
            weight: None,
        }
    }

    /// How to pack the leading op's weight, if it has one that is constant.
    fn request(&self, function: &Function, compressed: &HashMap<ValueId, Compressed>) -> Option<Request> {
        let op = &function.body.ops[self.step.ops[0]];
        let weight = op.arg("weight").filter(|_| !self.is_empty)?;
        let (tensor, coding) = match compressed.get(&weight) {
            Some(Compressed { codes, coding }) => (codes.clone(), Some(coding.clone())),
            None => (function.constant(weight)?.clone(), None),
        };
        match &self.geometry {
            Some((conv, _)) => Some(images::request(&op.kind, conv, tensor, coding)),
            None => {
                (op.kind == "linear").then_some(Request { tensor, coding, groups: 1, order: Order::Taps(1) })
            }
        }
    }

    /// What is done to each sum: the scale of an int8 weight, the bias, then the tails.
    fn stages<'a>(&'a self, call: &Call<'a>) -> Result<Vec<Stage<'a>>> {
        let scales = self.weight.as_ref().and_then(|weight| weight.scales.as_deref());
        let mut stages = Vec::from_iter(scales.map(|scales| Stage::Combine(Binary::Mul, scales.into())));
        stages.extend(optional_floats(call, "bias")?.map(|bias| Stage::Combine(Binary::Add, bias)));
        for tail in &self.step.tails {
            stages.push(match *tail {
                Tail::Activate(activation) => Stage::Activate(activation),
                Tail::Combine(operation, other) => Stage::Combine(operation, call.value(other)?.to_f32()),
            });
        }
        Ok(stages)
    }

    pub fn run(&self, machine: &Machine, call: &Call, states: &mut States) -> Result<Vec<Tensor>> {
        let weight = self.weight.as_ref();
        if let Some((conv, is_turned)) = &self.geometry {
            let run = if *is_turned { images::run } else { images::run_channel_first };
            return Ok(vec![run(machine, call, conv, weight, &self.stages(call)?)?]);
        }
        let result = match call.op.kind.as_str() {
            _ if self.is_empty => None,
            "linear" => Some(products::linear(machine, call, weight, &self.stages(call)?)?),
            "matmul" => Some(match &self.step.attention {
                Some(rest) => attention::spelt(machine, call, rest)?,
                None => products::matmul(machine, call, &self.stages(call)?)?,
            }),
            "transpose" => return Ok(vec![movement::transpose(machine, call)?]),
            "attention" => Some(attention::cached(machine, call, states)?),
            "rope" => Some(attention::rope(machine, call)?),
            "rms_norm" | "layer_norm" => norm::norm(machine, call)?,
            "softmax" => return Ok(vec![norm::softmax(machine, call)?]),
            "cross_entropy" => Some(training::cross_entropy(machine, call)?),
            "cross_entropy_grad" => Some(training::cross_entropy_grad(machine, call)?),
            "scatter" => Some(training::scatter(machine, call)?),
            "activation_grad" => training::activation_grad(machine, call)?,
            "norm_grad" => training::norm_grad(machine, call)?,
            "reduce_sum" | "reduce_mean" | "reduce_max" => reductions::reduce(machine, call)?,
            "select" => elementwise::select(machine, call)?,
            _ => elementwise::run(machine, call)?,
        };
        match result {
            Some(buffer) => Ok(vec![buffer.into_tensor(&call.function.ty(self.results[0]).shape)]),
            None => call.evaluate(),
        }
    }
}

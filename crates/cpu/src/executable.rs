//! Prepares functions and runs them step by step.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use std::time::{Duration, Instant};

use anekit_mil::ops::Call;
use anekit_mil::{Context, Function, Op, Result, Tensor, ValueId, reference};

use crate::fusion::{self, Step};
use crate::gemm::Machine;
use crate::kernels::{attention, elementwise, norm, products, training};
use crate::weights::{Packed, Weights};
use crate::{Isa, Threads};

/// The engine. Its clones, and all that they prepare, share threads, buffers and packed weights.
#[derive(Clone)]
pub struct Cpu {
    machine: Machine,
    weights: Arc<Mutex<Weights>>,
}

/// The contents of states, by name, in the layout that their kernel wants. They start as zeros.
#[derive(Default)]
pub struct States(pub(crate) HashMap<String, Vec<f32>>);

pub struct Executable {
    machine: Machine,
    function: Function,
    steps: Vec<(Step, Option<Packed>)>,
}

/// A step that has just run.
pub struct Observation<'a> {
    /// Its leading op.
    pub op: &'a Op,
    /// The values that it made, which are those of its last op.
    pub results: &'a [ValueId],
    /// Their contents. Floats are fp32 as a rule, whatever type is declared.
    pub tensors: &'a [Tensor],
    pub time: Duration,
}

impl Cpu {
    pub fn new(threads: Threads) -> Self {
        Self::with_isa(threads, Isa::available()[0])
    }

    pub fn with_isa(threads: Threads, isa: Isa) -> Self {
        Self { machine: Machine { isa, threads, buffers: Default::default() }, weights: Default::default() }
    }

    /// Prepares a function whose shapes are fixed.
    pub fn prepare(&self, function: Function) -> Result<Executable> {
        self.prepare_with(function, true)
    }

    /// As [`prepare`](Self::prepare), but with a step for each op, so that an observer sees every value.
    pub fn prepare_unfused(&self, function: Function) -> Result<Executable> {
        self.prepare_with(function, false)
    }

    fn prepare_with(&self, function: Function, fuse: bool) -> Result<Executable> {
        let steps = fusion::steps(&function, fuse);
        let matrix = |step: &Step| {
            let op = &function.body.ops[step.op];
            function.constant(op.arg("weight")?).filter(|weight| op.kind == "linear" && weight.count() > 0)
        };
        let matrices: Vec<_> = steps.iter().filter_map(matrix).collect();
        let mut weights = self.weights.lock().unwrap_or_else(PoisonError::into_inner);
        let mut packed = weights.pack(&matrices, &self.machine.threads)?.into_iter();
        let with_weights = |step| {
            let packed = matrix(&step).and_then(|_| packed.next());
            (step, packed)
        };
        let steps = steps.into_iter().map(with_weights).collect();
        Ok(Executable { machine: self.machine.clone(), function, steps })
    }
}

impl Executable {
    pub fn function(&self) -> &Function {
        &self.function
    }

    /// Runs the function on its [arguments](Function::arguments), in order.
    pub fn run(&self, arguments: &[Tensor], states: &mut States) -> Result<Vec<Tensor>> {
        self.run_observed(arguments, states, &mut |_| {})
    }

    /// As [`run`](Self::run), showing each step to `observe`.
    pub fn run_observed(
        &self,
        arguments: &[Tensor],
        states: &mut States,
        observe: &mut dyn FnMut(Observation),
    ) -> Result<Vec<Tensor>> {
        let function = &self.function;
        reference::check_arguments(function, arguments)?;
        let mut values = vec![None; function.values.len()];
        for (input, tensor) in function.arguments().zip(arguments) {
            values[input.0] = Some(tensor.clone());
        }
        for (step, packed) in &self.steps {
            let op = &function.body.ops[step.op];
            let call = Call::with_values(function, op, &values);
            let started = Instant::now();
            let results = self.step(&call, step, packed.as_ref(), states).at(|| function.describe(op))?;
            observe(Observation { op, results: &step.results, tensors: &results, time: started.elapsed() });
            for (result, tensor) in step.results.iter().zip(results) {
                values[result.0] = Some(tensor);
            }
            step.last_uses.iter().for_each(|value| values[value.0] = None);
        }
        reference::outputs(function, &values)
    }

    fn step(
        &self,
        call: &Call,
        step: &Step,
        packed: Option<&Packed>,
        states: &mut States,
    ) -> Result<Vec<Tensor>> {
        let machine = &self.machine;
        let has_empty_operand = call.op.operands().any(|operand| call.function.ty(operand).count() == 0);
        let result = match call.op.kind.as_str() {
            _ if has_empty_operand => None,
            "linear" => Some(products::linear(machine, call, packed, &step.tails)?),
            "matmul" => Some(products::matmul(machine, call)?),
            "transpose" => products::transpose(machine, call)?,
            "conv" => Some(products::conv(machine, call)?),
            "attention" => Some(attention::attention(machine, call, states)?),
            "rope" => Some(attention::rope(machine, call)?),
            "rms_norm" | "layer_norm" => norm::norm(machine, call)?,
            "softmax" => norm::softmax(machine, call)?,
            "cross_entropy" => Some(training::cross_entropy(machine, call)?),
            "cross_entropy_grad" => Some(training::cross_entropy_grad(machine, call)?),
            "scatter" => Some(training::scatter(machine, call)?),
            "activation_grad" => training::activation_grad(machine, call)?,
            "norm_grad" => training::norm_grad(machine, call)?,
            "reduce_sum" => training::reduce_sum(machine, call)?,
            _ => elementwise::run(machine, call)?,
        };
        match result {
            Some(buffer) => Ok(vec![buffer.into_tensor(&call.result_type().shape)]),
            None => call.evaluate(),
        }
    }
}

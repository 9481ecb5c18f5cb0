//! Prepares functions and runs them step by step.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::transformer::InPlaceWrites;
use anekit_mil::{Context, Function, Op, Result, Tensor, ValueId, reference};

use crate::channel_last::{self, ChannelLastOps};
use crate::fusion::{self, Step};
use crate::gemm::{Isa, Machine};
use crate::states::States;
use crate::task::{Findings, Task, Weight};
use crate::threads::Threads;
use crate::weights::{Request, Weights};
use crate::{editing, integers, shared_heads};

type Watcher = Arc<dyn Fn(&Observation) + Send + Sync>;

/// The engine. Its clones, and all that they prepare, share threads, buffers and packed weights.
#[derive(Clone)]
pub struct Cpu {
    machine: Machine,
    weights: Arc<Mutex<Weights>>,
    watcher: Option<Watcher>,
}

pub struct Executable {
    machine: Machine,
    watcher: Option<Watcher>,
    function: Function,
    writes: InPlaceWrites,
    tasks: Vec<Task>,
}

/// A step that has just run.
pub struct Observation<'a> {
    /// Its leading op.
    pub op: &'a Op,
    /// The name of that op's kind.
    pub kind: &'a str,
    /// Its layer, or else the name of its result.
    pub name: &'a str,
    /// The values of [`Executable::function`] that it made, which are those of its last op.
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
        let machine = Machine { isa, threads, buffers: Default::default() };
        Self { machine, weights: Default::default(), watcher: None }
    }

    /// Shows `watcher` every step of all that is prepared from now on.
    pub fn watched(self, watcher: impl Fn(&Observation) + Send + Sync + 'static) -> Self {
        Self { watcher: Some(Arc::new(watcher)), ..self }
    }

    pub fn unwatched(&self) -> Self {
        Self { watcher: None, ..self.clone() }
    }

    /// Prepares a function whose shapes are fixed.
    pub fn prepare(&self, mut function: Function) -> Result<Executable> {
        let compressed = Compressed::all(&function);
        integers::rewrite(&mut function, &compressed);
        shared_heads::rewrite(&mut function);
        let channel_last = channel_last::rewrite(&mut function)?;
        editing::drop_unread(&mut function);
        let steps = fusion::steps(&function, &channel_last);
        let mut weights = self.weights.lock().unwrap_or_else(PoisonError::into_inner);
        self.executable(function, steps, &Findings { channel_last, compressed }, |requests| {
            Ok(weights.pack(requests, &self.machine.threads)?.into_iter().map(Weight::Packed).collect())
        })
    }

    /// As [`prepare`](Self::prepare), but with the ops as they are and a step for each, so that an observer
    /// sees every value but the compressed weights and the caches.
    ///
    /// Such a function runs only a few times, so it keeps no packed copy of its weights.
    pub fn prepare_unfused(&self, function: Function) -> Result<Executable> {
        let steps = fusion::unfused_steps(&function);
        let findings =
            Findings { channel_last: ChannelLastOps::new(), compressed: Compressed::all(&function) };
        self.executable(function, steps, &findings, |requests| {
            Ok(requests.iter().map(|&request| Weight::Unpacked(request.clone())).collect())
        })
    }

    fn executable(
        &self,
        function: Function,
        steps: Vec<Step>,
        findings: &Findings,
        pack: impl FnOnce(&[&Request]) -> Result<Vec<Weight>>,
    ) -> Result<Executable> {
        let writes = InPlaceWrites::of(&function);
        let tasks = Task::all(self.machine.isa, &function, steps, findings, &writes, pack)?;
        Ok(Executable {
            machine: self.machine.clone(),
            watcher: self.watcher.clone(),
            function,
            writes,
            tasks,
        })
    }
}

impl Executable {
    /// The function as it runs: it has the values and ports that it was given with, and perhaps other ops.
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
        for task in &self.tasks {
            let op = task.leading_op(function);
            let started = Instant::now();
            let call = Call::with_values(function, op, &values);
            let tensors =
                task.run(&self.machine, &call, &self.writes, states).at(|| function.describe(op))?;
            let result = task.results.first().map(|&result| function[result].name.as_str());
            let name = op.origin.scope.as_deref().or(result).unwrap_or_default();
            let observation = Observation {
                op,
                kind: op.kind.name(),
                name,
                results: &task.results,
                tensors: &tensors,
                time: started.elapsed(),
            };
            if let Some(watcher) = &self.watcher {
                watcher(&observation);
            }
            observe(observation);
            for (result, tensor) in task.results.iter().zip(tensors) {
                values[result.0] = Some(tensor);
            }
            for value in &task.last_uses {
                values[value.0] = None;
            }
        }
        reference::outputs(function, &values)
    }
}

//! Makes plans: places each op, cuts the graph into steps, and lowers the engine's steps to programs.

mod partition;

use std::collections::HashSet;
use std::sync::Arc;

use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::Source;
use anekit_mil::ops::Call;
use anekit_mil::{Context, Function, Op, Program, Result, ValueId, ensure, text};

use crate::lower::{self, Knowledge};
use crate::plan::{Binding, Entry, HostOp, Named, Plan, Run, Served, Step, Trace, View};
use crate::{Chip, passes, rules};

/// Says why an op must stay on the host although it can be lowered, if it must.
pub type Veto = Arc<dyn Fn(&Function, &Op) -> Option<String> + Send + Sync>;

#[derive(Clone)]
pub struct PlanOptions {
    pub chip: Chip,
    /// By default, as few as keep a model's layers within five programs, and at least three.
    pub layers_per_program: Option<usize>,
    /// The most portable ops in one program.
    pub ops_per_program: Option<usize>,
    /// Use the engine even for work too small to repay a dispatch.
    pub force_engine: bool,
    /// The outputs only feed a softmax, so each row may be shifted to where fp16 is most exact.
    pub outputs_are_logits: bool,
    /// The function is a forward and a backward pass: products are scaled at run time, and watched for overflow.
    pub training: bool,
    pub vetoes: Vec<Veto>,
}

impl PlanOptions {
    pub fn new(chip: Chip) -> Self {
        let (force_engine, outputs_are_logits, training, vetoes) = Default::default();
        Self {
            chip,
            layers_per_program: None,
            ops_per_program: None,
            force_engine,
            outputs_are_logits,
            training,
            vetoes,
        }
    }
}

/// Plans one entry for each function, named after it. Their shapes must be [fixed](passes::fix_shapes).
pub fn plan(functions: &[Function], options: &PlanOptions) -> Result<Plan> {
    let mut plan = Plan::new(options.chip, Vec::new(), Vec::new(), Vec::new());
    for function in functions {
        let mut entry = entry(function);
        let mut knowledge = Knowledge::new(function, options);
        for part in partition::partition(function, &mut knowledge, options)? {
            let macs = macs(function, part.ops.iter().copied());
            let step = match part.host_reasons {
                Some(reasons) => {
                    entry.host_macs += macs;
                    plan.add_host_step(function, &part.ops, &part.outputs, reasons)
                }
                None => {
                    entry.engine_macs += macs;
                    let lowered = lower::lower(&mut knowledge, &part.ops, &part.outputs)?;
                    rules::enforce(&lowered.function, options.chip)?;
                    let program = plan.add_program(Program::new(vec![lowered.function]));
                    plan.sources.resize(plan.programs.len(), Vec::new());
                    plan.sources[program].push(run(function, plan.entries.len(), &part.ops));
                    entry.repairs.extend(lowered.repairs);
                    Step::Engine {
                        program,
                        inputs: lowered.inputs,
                        outputs: lowered.outputs,
                        trace: lowered.trace,
                    }
                }
            };
            entry.steps.push(step);
        }
        plan.entries.push(entry);
    }
    Ok(plan)
}

/// One program of just these ops, given by their indices in `body.ops`, to find which of them a compiler rejects.
/// It returns every result that none of them uses.
pub fn lower_alone(function: &Function, ops: &[usize], options: &PlanOptions) -> Result<Source> {
    let ops: Vec<_> = ops.iter().map(|&index| &function.body.ops[index]).collect();
    let used: HashSet<_> = ops.iter().flat_map(|op| op.operands()).collect();
    let outputs: Vec<_> =
        ops.iter().flat_map(|op| &op.results).copied().filter(|result| !used.contains(result)).collect();
    let lowered = lower::lower(&mut Knowledge::new(function, options), &ops, &outputs)?;
    let mut plan = Plan::new(options.chip, Vec::new(), Vec::new(), Vec::new());
    let program = plan.add_program(Program::new(vec![lowered.function]));
    Ok(plan.programs.swap_remove(program))
}

fn run(function: &Function, entry: usize, ops: &[&Op]) -> Run {
    let members: HashSet<_> = ops.iter().map(|&op| std::ptr::from_ref(op)).collect();
    let all = function.body.ops.iter().enumerate();
    Run {
        entry,
        ops: all
            .filter(|(_, op)| members.contains(&std::ptr::from_ref(*op)))
            .map(|(index, _)| index)
            .collect(),
        layers: ops.iter().filter_map(|op| op.origin.layer).collect::<HashSet<_>>().len(),
    }
}

/// A plan that hands a function to the engine unchanged, but for its weights, which go into one file.
/// `function` is the one as written, and `fixed` the same after [`passes::fix_shapes`].
pub fn plan_as_is(program: &Program, function: &Function, fixed: &Function, chip: Chip) -> Result<Plan> {
    for op in function.computations() {
        Call::new(function, op).infer().at(|| function.describe(op))?;
    }
    let flexible = function.values.iter().find(|value| value.ty.tensor().is_none());
    ensure!(
        flexible.is_none(),
        "the engine needs every shape fixed (R-STATIC); run without --as-is to have that done"
    );
    rules::enforce(function, chip)?;
    let mut plan = Plan::new(chip, Vec::new(), Vec::new(), Vec::new());
    let functions = vec![Function { name: "main".into(), ..function.clone() }];
    let program = plan.add_program(Program {
        functions,
        dialect: program.dialect,
        attributes: program.attributes.clone(),
    });
    let bind = |ports: &[Named]| {
        ports
            .iter()
            .map(|port| Binding { port: port.clone(), value: port.clone(), view: View::Plain })
            .collect()
    };
    let mut entry = Entry { engine_macs: macs(function, function.computations()), ..entry(fixed) };
    let trace =
        Trace { ops: function.computations().map(|op| Served::of(function, op)).collect(), taps: Vec::new() };
    entry.steps.push(Step::Engine {
        program,
        inputs: bind(&entry.inputs),
        outputs: bind(&entry.outputs),
        trace,
    });
    plan.entries.push(entry);
    Ok(plan)
}

fn entry(function: &Function) -> Entry {
    Entry {
        name: function.name.clone(),
        inputs: function.arguments().map(|input| Named::of(function, input)).collect(),
        outputs: function.body.outputs.iter().map(|&output| Named::of(function, output)).collect(),
        steps: Vec::new(),
        engine_macs: 0,
        host_macs: 0,
        repairs: Vec::new(),
    }
}

fn macs<'a>(function: &Function, ops: impl Iterator<Item = &'a Op>) -> u64 {
    ops.map(|op| Call::new(function, op).macs() as u64).sum()
}

impl Plan {
    fn add_host_step(
        &mut self,
        function: &Function,
        ops: &[&Op],
        outputs: &[ValueId],
        reasons: Vec<String>,
    ) -> Step {
        let name = format!("host_{}", self.host_functions.len());
        self.host_functions.push(Function { name, ..passes::extract(function, &[], ops, outputs) });
        let describe = |(op, reason): (&&Op, String)| {
            let name = op.origin.scope.as_deref().unwrap_or(&function[op.results[0]].name).to_string();
            HostOp { name, op: op.kind.clone(), reason }
        };
        Step::Host {
            function: self.host_functions.len() - 1,
            ops: ops.iter().zip(reasons).map(describe).collect(),
        }
    }

    /// Adds a program, sharing its weights, or the whole of it, with an equal one.
    fn add_program(&mut self, mut program: Program) -> usize {
        let mut weights = blob::store(&mut program, WEIGHT_FILE, |tensor| {
            tensor.count() >= 64 || (tensor.dtype().is_float() && tensor.ty().rank() > 0)
        });
        if let Some(twin) = self.programs.iter().find(|other| *other.weights == *weights) {
            weights = twin.weights.clone();
        }
        let text = text::print(&program);
        let known = self
            .programs
            .iter()
            .position(|other| other.weights.as_ptr() == weights.as_ptr() && other.text == text);
        known.unwrap_or_else(|| {
            self.programs.push(Source { text, weights });
            self.programs.len() - 1
        })
    }
}

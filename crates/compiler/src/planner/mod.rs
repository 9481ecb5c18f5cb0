//! Makes plans: places each op, cuts the graph into steps, and lowers the engine's steps to programs.

mod partition;
mod placement;

use std::collections::{HashMap, HashSet};

use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::Source;
use anekit_mil::ops::Call;
use anekit_mil::{Context, DType, Function, Op, Program, Result, Setting, ValueId, invalid, message, text};

use self::partition::Part;
use self::placement::{HostStates, Placement};
use crate::lower::{self, Analysis, Reason, Refusal};
use crate::plan::{Binding, Entry, HostOp, Named, Order, Plan, Run, SourceOp, Step, Tap, Trace, View};
use crate::{Chip, PlanOptions, passes, rules};

/// Plans one entry for each function, named after it. Their shapes must be [fixed](passes::fix_shapes).
pub fn plan(functions: &[Function], options: &PlanOptions) -> Result<Plan> {
    let mut host_states = HostStates::new();
    // An entry may move a state to the host that an earlier one has on the engine. Then all are planned again.
    loop {
        let known = host_states.len();
        let plan = plan_entries(functions, options, &mut host_states);
        if host_states.len() == known || functions.len() == 1 {
            return Ok(plan);
        }
    }
}

fn plan_entries(functions: &[Function], options: &PlanOptions, host_states: &mut HostStates) -> Plan {
    let mut plan = Plan::new(options.chip, Vec::new(), Vec::new(), Vec::new());
    for function in functions {
        let mut analysis = Analysis::new(function, options);
        let mut placement = Placement::new(function, &mut analysis, options, host_states);
        let mut cuts = HashSet::new();
        // An op can fail beside others though it passed alone, for its weights or the layout that it is given.
        // Each round moves at least one op to the host or halves a program, so the rounds end.
        loop {
            if !options.force_engine {
                placement.drop_preludes();
                placement.drop_islands(&analysis);
            }
            analysis.restart();
            let mut attempt = plan.clone();
            let parts = partition::partition(&placement, &analysis, &cuts);
            let refused = attempt.add_entry(function, &mut analysis, parts);
            if refused.is_empty() {
                plan = attempt;
                break;
            }
            let mut reasons = HashMap::new();
            for (ops, refusals) in refused {
                let has_culprit = refusals.iter().any(|refusal| refusal.value.is_some());
                if !has_culprit && ops.len() > 1 {
                    cuts.insert(ops[ops.len() / 2].results[0]);
                    continue;
                }
                for Refusal { value, reason } in
                    refusals.into_iter().filter(|refusal| refusal.value.is_some() == has_culprit)
                {
                    reasons
                        .entry(value.unwrap_or_else(|| function[ops[0].results[0]].name.clone()))
                        .or_insert(reason);
                }
            }
            placement.refuse(reasons);
        }
        placement.note_host_states(host_states);
    }
    plan
}

/// One program of just these ops, given by their indices in `body.ops`, to find which of them a compiler rejects.
/// It returns every result that none of them uses.
pub fn lower_alone(function: &Function, ops: &[usize], options: &PlanOptions) -> Result<Source> {
    let ops: Vec<_> = ops.iter().map(|&index| &function.body.ops[index]).collect();
    let mut analysis = Analysis::new(function, options);
    let used: HashSet<_> = ops.iter().flat_map(|op| analysis.writes.operands(op)).collect();
    let outputs: Vec<_> =
        ops.iter().flat_map(|op| &op.results).copied().filter(|result| !used.contains(result)).collect();
    let lowered = lower::lower(&mut analysis, &ops, &outputs)
        .map_err(|refusals| invalid!("{}", refusals[0].reason.text))?;
    Ok(written(Program::new(vec![lowered.function])))
}

/// A program as Apple's compiler gets it: text, and one weight file.
pub fn written(mut program: Program) -> Source {
    // Only attributes have been seen as tensors in the text.
    let weights = blob::store(&mut program, WEIGHT_FILE, |tensor| {
        tensor.count() >= 64
            || (tensor.ty().rank() > 0 && !matches!(tensor.dtype(), DType::Int32 | DType::Bool))
    });
    Source { text: text::print(&program), weights }
}

fn run(indices: &HashMap<ValueId, usize>, entry: usize, ops: &[&Op]) -> Run {
    Run {
        entry,
        ops: ops.iter().map(|op| indices[&op.results[0]]).collect(),
        layers: ops.iter().filter_map(|op| op.origin.layer).collect::<HashSet<_>>().len(),
    }
}

/// A plan that hands a function to the engine unchanged, but for its weights, which go into one file.
/// `function` is the one as written, and `fixed` the same after [`passes::fix_shapes`].
pub fn plan_as_is(program: &Program, function: &Function, fixed: &Function, chip: Chip) -> Result<Plan> {
    for op in function.computations() {
        Call::new(function, op).infer().in_op(function, op)?;
    }
    let flexible = function.values.iter().find(|value| value.ty.tensor().is_none());
    if flexible.is_some() {
        let error = rules::broken("R-STATIC", "the engine needs every shape fixed");
        let advice = message!("{error}; run without {} to have that done", Setting::new("as_is"));
        return Err(error.with_message(advice));
    }
    rules::enforce(function, chip)?;
    let mut plan = Plan { is_as_written: true, ..Plan::new(chip, Vec::new(), Vec::new(), Vec::new()) };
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
    // Each value is its own.
    let tap = |&result: &ValueId| {
        let value = Named::of(function, result);
        Tap { tiles: vec![value.name.clone()], value, order: Order::Plain, scale: 1.0, saturates: false }
    };
    let trace = Trace {
        taps: function.computations().flat_map(|op| &op.results).map(tap).collect(),
        ops: function.computations().map(|op| SourceOp::of(function, op)).collect(),
        ..Trace::default()
    };
    entry.steps.push(Step::Engine {
        program,
        function: None,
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
    /// Adds a step for each part, and returns the parts that make no program, with the reasons.
    fn add_entry<'a>(
        &mut self,
        function: &'a Function,
        analysis: &mut Analysis<'a>,
        parts: Vec<Part<'a>>,
    ) -> Vec<(Vec<&'a Op>, Vec<Refusal>)> {
        let mut entry = entry(function);
        let mut refused = Vec::new();
        let results = function
            .body
            .ops
            .iter()
            .enumerate()
            .filter_map(|(index, op)| Some((*op.results.first()?, index)));
        let indices: HashMap<_, _> = results.collect();
        for Part { ops, outputs, host_reasons } in parts {
            let macs = macs(function, ops.iter().copied());
            if let Some(reasons) = host_reasons {
                entry.host_macs += macs;
                entry.steps.push(self.add_host_step(function, analysis, &ops, &outputs, reasons));
                continue;
            }
            match lower::lower(analysis, &ops, &outputs) {
                Ok(lower::Lowered { function, inputs, outputs, trace, repairs }) => {
                    let program = self.add_program(Program::new(vec![function]));
                    self.sources.resize(self.programs.len(), Vec::new());
                    self.sources[program].push(run(&indices, self.entries.len(), &ops));
                    entry.engine_macs += macs;
                    entry.repairs.extend(repairs);
                    entry.steps.push(Step::Engine { program, function: None, inputs, outputs, trace });
                }
                Err(refusals) => refused.push((ops, refusals)),
            }
        }
        self.entries.push(entry);
        refused
    }
    fn add_host_step(
        &mut self,
        function: &Function,
        analysis: &Analysis,
        ops: &[&Op],
        outputs: &[ValueId],
        reasons: Vec<Reason>,
    ) -> Step {
        let name = format!("host_{}", self.host_functions.len());
        let mut seen = HashSet::new();
        let baked = ops
            .iter()
            .flat_map(|op| op.operands())
            .filter(|&value| analysis.is_baked(value) && seen.insert(value));
        let with_weights: Vec<_> =
            baked.filter_map(|value| analysis.producer(value)).chain(ops.iter().copied()).collect();
        self.host_functions.push(Function { name, ..passes::extract(function, &[], &with_weights, outputs) });
        let describe = |(op, reason): (&&Op, Reason)| {
            let name = op.origin.scope.as_deref().unwrap_or(analysis.original(op.results[0]).0).to_string();
            HostOp { name, op: op.kind.to_string(), reason: reason.text, rule: reason.rule.map(String::from) }
        };
        Step::Host {
            function: self.host_functions.len() - 1,
            ops: ops.iter().zip(reasons).map(describe).collect(),
        }
    }

    /// Adds a program, sharing its weights, or the whole of it, with an equal one.
    fn add_program(&mut self, program: Program) -> usize {
        let Source { text, mut weights } = written(program);
        if let Some(twin) = self.programs.iter().find(|other| *other.weights == *weights) {
            weights = twin.weights.clone();
        }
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

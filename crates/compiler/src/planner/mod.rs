//! Makes plans: places each op, cuts the graph into steps, and lowers the engine's steps to programs.

mod in_fp32;
mod linker;
mod partition;
mod placement;
mod weights;

use std::collections::{HashMap, HashSet};

use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::Source;
use anekit_mil::ops::Call;
use anekit_mil::{Context, Function, Op, Program, Result, Setting, ValueId, invalid, message, text};

use self::linker::{Dispatch, Linker};
use self::partition::Part;
use self::placement::{HostStates, Placement};
use crate::lower::{self, Analysis, Kernels, Lowered, Reason, Refusal};
use crate::plan::{Binding, Entry, HostOp, Named, Order, Plan, Run, SourceOp, Step, Tap, Trace, View};
use crate::{Chip, PlanOptions, passes, rules};

/// Plans one entry for each function, named after it. Their shapes must be [fixed](passes::fix_shapes).
pub fn plan(functions: &[Function], options: &PlanOptions) -> Result<Plan> {
    let mut host_states = HostStates::new();
    let mut kernels = Kernels::for_entries(functions.len());
    let progress = |done, total| options.progress.iter().for_each(|progress| progress(done, total));
    // An entry may move a state to the host that an earlier one has on the engine. Then all are planned again.
    loop {
        let known = host_states.len();
        let mut draft = Draft::new(options);
        for (index, function) in functions.iter().enumerate() {
            // Until the programs are known, writing them counts as one step.
            progress(index, functions.len() + 1);
            let mut analysis = Analysis::new(function, options);
            analysis.kernels = kernels;
            let parts = lower_entry(function, &mut analysis, options, &mut host_states);
            draft.add_entry(function, &analysis, parts);
            kernels = analysis.kernels;
        }
        if host_states.len() == known || functions.len() == 1 {
            let total = functions.len() + draft.linker.programs();
            let mut done = functions.len();
            progress(done, total);
            return draft.finish(|| {
                done += 1;
                progress(done, total);
            });
        }
    }
}

/// The parts of a function in order, each with its lowered form if it is the engine's.
type Parts<'a> = Vec<(Part<'a>, Option<Lowered>)>;

fn lower_entry<'a>(
    function: &'a Function,
    analysis: &mut Analysis<'a>,
    options: &'a PlanOptions,
    host_states: &mut HostStates,
) -> Parts<'a> {
    let mut placement = Placement::new(function, analysis, options, host_states);
    let mut cuts = HashSet::new();
    // An op can fail beside others though it passed alone, for its weights or the layout that it is given.
    // Each round moves at least one op to the host or halves a program, so the rounds end.
    loop {
        if !options.force_engine {
            placement.drop_preludes();
            placement.drop_islands(analysis);
        }
        placement.keep_caches_whole();
        analysis.restart();
        let mut parts = Parts::new();
        let mut refused = Vec::new();
        for part in partition::partition(&placement, analysis, &cuts) {
            if part.host_reasons.is_some() {
                parts.push((part, None));
                continue;
            }
            match lower::lower(analysis, &part.ops, &part.outputs) {
                Ok(lowered) => parts.push((part, Some(lowered))),
                Err(refusals) => refused.push((part.ops, refusals)),
            }
        }
        if refused.is_empty() {
            placement.note_host_states(host_states);
            return parts;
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
    let mut linker = Linker::new(options);
    linker.add(lowered.function, &analysis.kernels, Dispatch { entry: 0, ordinal: 0 });
    Ok(linker.write(|| {})?.remove(0))
}

/// A program as Apple's compiler gets it: text, and one weight file.
pub fn written(mut program: Program) -> Source {
    let weights = blob::store(&mut program, WEIGHT_FILE, weights::belongs_in_file);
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
    plan.programs.push(written(Program {
        functions,
        dialect: program.dialect,
        attributes: program.attributes.clone(),
    }));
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
        program: 0,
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

/// A plan whose programs are yet to be written.
struct Draft {
    plan: Plan,
    linker: Linker,
}

impl Draft {
    fn new(options: &PlanOptions) -> Self {
        Self {
            plan: Plan::new(options.chip, Vec::new(), Vec::new(), Vec::new()),
            linker: Linker::new(options),
        }
    }

    fn add_entry(&mut self, function: &Function, analysis: &Analysis, parts: Parts) {
        let mut entry = entry(function);
        let results = function
            .body
            .ops
            .iter()
            .enumerate()
            .filter_map(|(index, op)| Some((*op.results.first()?, index)));
        let indices: HashMap<_, _> = results.collect();
        for (Part { ops, outputs, host_reasons }, lowered) in parts {
            let macs = macs(function, ops.iter().copied());
            let Some(Lowered { function: lowered, inputs, outputs, trace, repairs }) = lowered else {
                let reasons = host_reasons.unwrap_or_default();
                entry.host_macs += macs;
                entry.steps.push(self.add_host_step(function, analysis, &ops, &outputs, reasons));
                continue;
            };
            let dispatch = Dispatch { entry: self.plan.entries.len(), ordinal: entry.dispatches() };
            let (program, name) = self.linker.add(lowered, &analysis.kernels, dispatch);
            self.plan.sources.resize(self.linker.programs(), Vec::new());
            self.plan.sources[program].push(run(&indices, dispatch.entry, &ops));
            entry.engine_macs += macs;
            entry.repairs.extend(repairs);
            entry.steps.push(Step::Engine { program, function: Some(name), inputs, outputs, trace });
        }
        self.plan.entries.push(entry);
    }

    fn add_host_step(
        &mut self,
        function: &Function,
        analysis: &Analysis,
        ops: &[&Op],
        outputs: &[ValueId],
        reasons: Vec<Reason>,
    ) -> Step {
        let name = format!("host_{}", self.plan.host_functions.len());
        let mut seen = HashSet::new();
        let baked = ops
            .iter()
            .flat_map(|op| op.operands())
            .filter(|&value| analysis.is_baked(value) && seen.insert(value));
        let with_weights: Vec<_> =
            baked.filter_map(|value| analysis.producer(value)).chain(ops.iter().copied()).collect();
        self.plan
            .host_functions
            .push(Function { name, ..passes::extract(function, &[], &with_weights, outputs) });
        let describe = |(op, reason): (&&Op, Reason)| {
            let name = op.origin.scope.as_deref().unwrap_or(analysis.original(op.results[0]).0).to_string();
            HostOp { name, op: op.kind.to_string(), reason: reason.text, rule: reason.rule.map(String::from) }
        };
        Step::Host {
            function: self.plan.host_functions.len() - 1,
            ops: ops.iter().zip(reasons).map(describe).collect(),
        }
    }

    fn finish(self, on_written: impl FnMut()) -> Result<Plan> {
        let Self { mut plan, linker } = self;
        for step in plan.entries.iter_mut().flat_map(|entry| &mut entry.steps) {
            if let Step::Engine { program, function, .. } = step
                && !linker.has_several_functions(*program)
            {
                *function = None;
            }
        }
        plan.programs = linker.write(on_written)?;
        Ok(plan)
    }
}

//! Runs the same calls on the CPU and by a plan, and measures how far they part. The guard and `verify` share this.

mod channels;
mod flow;
mod frames;
mod fused;
mod layers;
mod measure;
mod neighbours;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;

use anekit_compiler::calibration::Calibration;
use anekit_compiler::{Plan, passes};
use anekit_mil::device::Engine;
use anekit_mil::module::{Invocation, Purpose, Trial};
use anekit_mil::ops::Magnitude;
use anekit_mil::{ErrorKind, Function, OpKind, Result, Tensor, ValueId};
use anekit_sim::Simulator;
pub use channels::QuietChannels;
pub use flow::Flow;
use fused::FusedAnswers;
pub use layers::{Inspector, Seen};
use layers::{Thinning, Watcher};
pub use measure::{Measure, Measures, largest, percent};

use crate::any::AnySurface;
use crate::host::HostFunction;
use crate::{Outcome, Runner, Session, Target, Want, plan_entry};

/// An output that is further off than this is also compared with [the `cpu` device's](FusedAnswers).
const DOUBTFUL: f64 = 0.02;

pub struct Comparison<'a> {
    target: Target,
    functions: &'a [Function],
    references: Vec<HostFunction>,
    trials: Cow<'a, [Trial]>,
    expected: OnceCell<Expected>,
    fused: FusedAnswers,
    function: OnceCell<Function>,
}

struct Expected {
    calibration: Calibration,
    /// For each call that is compared.
    outputs: Vec<Vec<Tensor>>,
}

/// One pass of a plan over the calls.
pub struct Pass {
    pub outputs: Measures,
    /// For each call. An error is a value that the engine could not take.
    pub outcomes: Vec<Result<Outcome>>,
}

impl Pass {
    /// What is held to a tolerance.
    pub fn badness(&self) -> f64 {
        if self.outcomes.iter().any(Result::is_err) {
            return f64::INFINITY;
        }
        self.outputs.values().map(Measure::badness).fold(0.0, f64::max)
    }
}

impl<'a> Comparison<'a> {
    /// `functions` give the right answers. They are named as a plan's entries are.
    pub fn new(target: &Target, functions: &'a [Function], trials: &'a [Trial]) -> Result<Self> {
        let target = target.without_profile();
        let prepare = |function: &Function| HostFunction::unfused(&target.cpu, function.clone());
        let references = functions.iter().map(prepare).collect::<Result<_>>()?;
        Ok(Self {
            target,
            functions,
            references,
            trials: trials.into(),
            expected: OnceCell::new(),
            fused: FusedAnswers::default(),
            function: OnceCell::new(),
        })
    }

    /// For a verdict on all calls like the last. It runs the CPU now, so bad input is reported before anything is
    /// compiled for it.
    pub fn with_neighbours(target: &Target, functions: &'a [Function], trials: &'a [Trial]) -> Result<Self> {
        let alone = Self::new(target, functions, trials)?;
        let neighbours = neighbours::of_last(alone.function(), trials, alone.calibration()?);
        if neighbours.is_empty() {
            return Ok(alone);
        }
        let together =
            Self { trials: [&neighbours, trials].concat().into(), ..Self::new(target, functions, &[])? };
        // A model may refuse its inputs in another order.
        Ok(if together.expected().is_ok() { together } else { alone })
    }

    /// The sizes of all the values on the CPU.
    pub fn calibration(&self) -> Result<&Calibration> {
        Ok(&self.expected()?.calibration)
    }

    /// The calls that a [`Pass`] makes.
    pub fn calls(&self) -> impl Iterator<Item = &Invocation> {
        self.compared().flat_map(|trial| &trial.calls)
    }

    /// The ops that those run. Sizes of one function have the same names, so the last that is called stands for all.
    pub fn function(&self) -> &Function {
        self.function.get_or_init(|| {
            let output =
                |function: &'a Function| function.body.outputs.first().map(|&first| &function[first].name);
            let mut parts: Vec<&Function> = Vec::new();
            for function in self.calls().map(|call| &self.functions[call.entry]) {
                parts.retain(|&earlier| output(earlier) != output(function));
                parts.push(function);
            }
            match parts[..] {
                [] => self.functions[0].clone(),
                [only] => only.clone(),
                _ => passes::side_by_side(&parts),
            }
        })
    }

    fn compared(&self) -> impl Iterator<Item = &Trial> {
        self.trials.iter().filter(|trial| !trial.is_for_ranges_only)
    }

    fn expected(&self) -> Result<&Expected> {
        if let Some(expected) = self.expected.get() {
            return Ok(expected);
        }
        let mut expected = Expected { calibration: Calibration::default(), outputs: Vec::new() };
        for trial in self.trials.iter() {
            let mut session = Session::<AnySurface>::with_caches(&trial.caches);
            for call in &trial.calls {
                let observe = &mut |name: &str, tensor: &Tensor| expected.calibration.observe(name, tensor);
                let outputs =
                    self.references[call.entry].run_observed(&call.arguments, &mut session, observe)?;
                expected.outputs.extend((!trial.is_for_ranges_only).then_some(outputs));
            }
        }
        Ok(self.expected.get_or_init(|| expected))
    }

    /// Compares the outputs alone, which any device shows. `entries` has the plan's entry for each function.
    pub fn outputs_of<E: Engine>(&self, runner: &mut Runner<E>, entries: &[usize]) -> Result<Pass> {
        let mut expected = self.expected()?.outputs.iter();
        let mut pass = Pass { outputs: Measures::new(), outcomes: Vec::new() };
        for trial in self.compared() {
            let mut session = Session::with_caches(&trial.caches);
            for (call, expected) in trial.calls.iter().zip(&mut expected) {
                let outcome = runner.run(entries[call.entry], &call.arguments, Want::All, &mut session);
                self.add_outcome(&mut pass, call, outcome, expected)?;
            }
        }
        Ok(pass)
    }

    /// As [`outputs_of`](Self::outputs_of), on the simulator.
    pub fn simulate(&self, plan: &Plan, purpose: Purpose) -> Result<Pass> {
        let simulator = Simulator::new(plan.chip, self.target.threads.clone());
        let mut runner = Runner::load(simulator, &self.target.cpu, plan, purpose)?;
        self.outputs_of(&mut runner, &self.entries(plan)?)
    }

    /// Also compares each value as the simulator makes it, which takes the memory of all the values of a call. Without
    /// an inspector, only some of a large call's are compared.
    pub fn simulate_layers(
        &self,
        plan: &Plan,
        purpose: Purpose,
        inspector: Option<Inspector>,
    ) -> Result<Seen> {
        let wants_all = inspector.is_some();
        let watcher = Arc::new(Watcher::new(plan.chip, self.function(), inspector));
        let simulator = Simulator::new(plan.chip, self.target.threads.clone()).with_observer(watcher.clone());
        let mut runner = Runner::load(simulator, &self.target.cpu, plan, purpose)?;
        let entries = self.entries(plan)?;
        let mut pass = Pass { outputs: Measures::new(), outcomes: Vec::new() };
        for trial in self.compared() {
            let mut on_cpu = Session::<AnySurface>::with_caches(&trial.caches);
            let mut session = Session::with_caches(&trial.caches);
            for call in &trial.calls {
                let mut values = HashMap::new();
                let mut thinning = Thinning::of(&self.functions[call.entry]);
                let keep = &mut |name: &str, tensor: &Tensor| {
                    watcher.note_peak(name, tensor, call.rows);
                    if wants_all || thinning.keeps(tensor) {
                        values.insert(name.into(), tensor.clone());
                    }
                };
                let expected =
                    self.references[call.entry].run_observed(&call.arguments, &mut on_cpu, keep)?;
                watcher.expect(values, &plan.entries[entries[call.entry]], call.rows);
                let outcome = runner.run(entries[call.entry], &call.arguments, Want::All, &mut session);
                self.add_outcome(&mut pass, call, outcome, &expected)?;
            }
        }
        Ok(watcher.finish(pass))
    }

    /// The plan's entry for each function.
    pub fn entries(&self, plan: &Plan) -> Result<Vec<usize>> {
        self.functions.iter().map(|function| plan_entry(plan, &function.name)).collect()
    }

    fn add_outcome(
        &self,
        pass: &mut Pass,
        call: &Invocation,
        outcome: Result<Outcome>,
        expected: &[Tensor],
    ) -> Result<()> {
        let function = &self.functions[call.entry];
        match &outcome {
            Ok(Outcome { outputs, .. }) => {
                for (index, (&output, actual)) in function.body.outputs.iter().zip(outputs).enumerate() {
                    let [mut actual, expected] =
                        [actual, &expected[index]].map(|tensor| comparable(tensor, call.rows, true));
                    if frames::are_encoded(function, output) {
                        actual = Cow::Owned(frames::without_strays(&actual, &expected));
                    }
                    let mut measure = measure_for(function, output);
                    let known = pass.outputs.entry(function[output].name.clone()).or_insert(measure.clone());
                    // The tokens of a text are judged together. Otherwise the worst call counts.
                    if call.rows.is_some() {
                        known.add(&actual, &expected, false);
                        continue;
                    }
                    measure.add(&actual, &expected, false);
                    if measure.badness() > DOUBTFUL && function.states().next().is_none() {
                        let mut second = measure_for(function, output);
                        second.add(&actual, &self.fused.of(&self.target.cpu, function, call)?[index], false);
                        if second.badness() < measure.badness() / 2.0 {
                            measure = second;
                        }
                    }
                    if measure.badness() >= known.badness() {
                        *known = measure;
                    }
                }
            }
            // The CPU has taken the same call, so nothing else is wrong with it.
            Err(error) if error.kind() == ErrorKind::Input => {}
            Err(error) => return Err(error.clone()),
        }
        pass.outcomes.push(outcome);
        Ok(())
    }
}

fn measure_for(function: &Function, output: ValueId) -> Measure {
    if function[output].name == "logits" && function.ty(output).width() == 1 {
        return Measure::of_scores();
    }
    let mut value = output;
    for op in function.body.ops.iter().rev().filter(|op| op.kind != OpKind::Const) {
        match op.arg("x").filter(|_| op.results == [value]) {
            Some(_) if op.kind == OpKind::Sigmoid => return Measure::of_probabilities(),
            Some(x) if op.kind.magnitude() == Magnitude::Bounded || op.kind == OpKind::Cast => value = x,
            _ => {}
        }
    }
    Measure::default()
}

/// Drops a language model's rows of padding, and centres its logits, which lowering may shift.
fn comparable(tensor: &Tensor, rows: Option<usize>, is_output: bool) -> Cow<'_, Tensor> {
    let (Some(rows), &[1, padded, ..]) = (rows, tensor.shape()) else { return Cow::Borrowed(tensor) };
    let tensor = tensor.narrow(1, 0, rows.min(padded));
    if !is_output {
        return Cow::Owned(tensor);
    }
    let mut logits = tensor.to_f32().into_owned();
    for row in logits.chunks_exact_mut(tensor.ty().width()) {
        let mean = row.iter().filter(|logit| logit.is_finite()).sum::<f32>() / row.len() as f32;
        row.iter_mut().for_each(|logit| *logit -= mean);
    }
    Cow::Owned(Tensor::new(tensor.shape(), logits))
}

//! Lowers portable ops to the fp16, rank-4 forms that others have run on the engine.
//!
//! Whether an op can run there is found by trying: it is lowered alone and the result is put to the
//! [rules](crate::rules). So a limit is stated only there, and a refusal here is just an error whose
//! message becomes the reason for a host step. So is a form that the table of [witnesses](crate::witness) lacks.

mod analysis;
mod arithmetic;
mod attention;
mod axes;
mod cached_attention;
mod convolution;
mod dispatch;
mod dynamic;
mod elementwise;
mod emit;
mod fixed;
mod functions;
mod kernel;
mod layout;
mod linear;
mod matmul;
mod movement;
mod norms;
mod pooling;
mod ports;
mod products;
mod quantized;
mod range;
mod recipe;
mod record;
mod reductions;
mod resampling;
mod rope;
mod slices;
mod states;
mod storage;
mod training;
mod transposes;
mod vectors;
mod watch;

use std::collections::{HashMap, HashSet};

pub use analysis::Analysis;
use anekit_mil::ops::Call;
use anekit_mil::{Builder, Error, Function, Op, OpKind, Result, ValueId, ensure, f16};
pub use range::least_precise_scale;
pub use recipe::{Kernels, Recipe};
use record::Record;
use storage::{Copies, Storage};
use training::ScaledProducts;

use crate::passes::finished;
use crate::plan::{Binding, Repair, Trace};
use crate::{Chip, estimate, rules, witness};

/// Channel-first tensors are padded to a multiple of this width, which every report on ports accepts.
pub const LANES: usize = 64;
/// Inside a program that decodes, they are this wide. It is the narrowest width in Apple's guide to Core AI.
pub const DECODE_LANES: usize = 8;

pub struct Lowered {
    pub function: Function,
    pub inputs: Vec<Binding>,
    pub outputs: Vec<Binding>,
    pub trace: Trace,
    pub repairs: Vec<Repair>,
}

/// Why an op stays on the host.
#[derive(Clone)]
pub struct Reason {
    pub text: String,
    /// The id of the rule that the op would break, if that is why.
    pub rule: Option<&'static str>,
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        Self { text: error.to_string(), rule: error.rule() }
    }
}

impl From<String> for Reason {
    fn from(text: String) -> Self {
        Self { text, rule: None }
    }
}

impl From<&str> for Reason {
    fn from(text: &str) -> Self {
        text.to_string().into()
    }
}

/// Why some ops, each of which the engine takes alone, do not make a program together.
pub struct Refusal {
    /// The name of the first result of the op at fault, unless it is the program as a whole.
    pub value: Option<String>,
    pub reason: Reason,
}

struct Lowerer<'a, 'k> {
    analysis: &'k mut Analysis<'a>,
    builder: Builder,
    /// What the width of a channel-first tensor is a multiple of.
    lane_multiple: usize,
    copies: HashMap<ValueId, Copies>,
    /// Ops already made, by kind and operands, so that asking twice costs nothing.
    made: HashMap<(String, Vec<ValueId>), ValueId>,
    /// Where in the builder's function each computed tensor is made.
    producers: HashMap<ValueId, usize>,
    inputs: Vec<Binding>,
    outputs: Vec<Binding>,
    /// For each output, the tensor that it returns and the op that asked for it.
    returned: Vec<(ValueId, &'a Op)>,
    /// The caches whose new columns are among the outputs.
    updated_caches: HashSet<ValueId>,
    /// Every largest magnitude taken so far.
    magnitudes: Vec<ValueId>,
    products: ScaledProducts,
    /// Tensors that hold no negative number.
    unsigned: HashSet<ValueId>,
    /// Only shapes matter, so weights are not read.
    is_trial: bool,
    record: Record<'a>,
}

/// Why an op cannot run on the engine, if it cannot.
pub fn obstacle<'a>(analysis: &mut Analysis<'a>, op: &'a Op) -> Option<Reason> {
    let refusals = Lowerer::new(analysis, true).program(&[op], &op.results).err()?;
    refusals.into_iter().next().map(|refusal| refusal.reason)
}

/// Makes one program that breaks no rule.
pub fn lower<'a>(
    analysis: &mut Analysis<'a>,
    ops: &[&'a Op],
    outputs: &[ValueId],
) -> Result<Lowered, Vec<Refusal>> {
    Lowerer::new(analysis, false).program(ops, outputs)
}

impl<'a, 'k> Lowerer<'a, 'k> {
    fn new(analysis: &'k mut Analysis<'a>, is_trial: bool) -> Self {
        Self {
            lane_multiple: analysis.lane_multiple,
            analysis,
            builder: Builder::new("main"),
            copies: HashMap::new(),
            made: HashMap::new(),
            producers: HashMap::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            returned: Vec::new(),
            updated_caches: HashSet::new(),
            magnitudes: Vec::new(),
            products: ScaledProducts::default(),
            unsigned: HashSet::new(),
            is_trial,
            record: Record::default(),
        }
    }

    fn chip(&self) -> Chip {
        self.analysis.options.chip
    }

    fn source(&self) -> &'a Function {
        self.analysis.source
    }

    /// Goes on past an op that fails, as if the host had run it, so that one attempt finds them all.
    fn program(mut self, ops: &[&'a Op], outputs: &[ValueId]) -> Result<Lowered, Vec<Refusal>> {
        let source = self.source();
        let refusal = |value: Option<&ValueId>, error: Error| Refusal {
            value: value.map(|&value| source[value].name.clone()),
            reason: error.into(),
        };
        if ops.iter().any(|op| self.analysis.decodes(op)) {
            self.lane_multiple = DECODE_LANES;
        }
        self.products = ScaledProducts::among(ops);
        let mut refusals = Vec::new();
        for &op in ops {
            self.attribute_to(op);
            if let Err(error) = self.op(op) {
                refusals.push(refusal(op.results.first(), error));
            }
        }
        if !refusals.is_empty() {
            return Err(refusals);
        }
        for output in outputs {
            self.attribute_to(self.analysis.producer(*output).expect("an output is an op's result"));
            let bindings = self.export(*output).map_err(|error| vec![refusal(Some(output), error)])?;
            if !self.is_trial {
                self.analysis.exported.insert(*output, bindings);
            }
        }
        if !self.is_trial {
            self.analysis.stored_caches.extend(&self.updated_caches);
        }
        if self.analysis.options.training {
            self.export_magnitudes(ops[0].results[0]).map_err(|error| vec![refusal(None, error)])?;
        }
        if self.analysis.options.watch && !self.is_trial {
            self.export_peaks(ops).map_err(|error| vec![refusal(None, error)])?;
        }
        self.return_outputs().map_err(|error| vec![refusal(None, error)])?;
        self.finish()
    }

    fn op(&mut self, op: &'a Op) -> Result<()> {
        let call = &Call::new(self.source(), op);
        let is_empty = |value| call.function.ty(value).count() == 0;
        if op.results.len() != 1 || !op.blocks.is_empty() {
            return Err(dispatch::no_such_op(op.kind));
        }
        if is_empty(op.results[0]) || (op.kind != OpKind::Concat && op.operands().any(is_empty)) {
            return Err(rules::broken("R-ZERO-DIM", "no dimension may be 0"));
        }
        ensure!(!op.operands().all(|operand| self.analysis.is_baked(operand)), "it depends on no input");
        self.lay_down(op)?;
        let storage = self.dispatch(call)?;
        if let Storage::Plain(tensor) | Storage::Permuted(tensor, _) = storage {
            ensure!(!self.is_constant(tensor), "it depends on no input");
        }
        ports::check_type(call.result_type().dtype)?;
        if call.result_type().rank() > 5 {
            self.repaired("R-RANK", "its axes are folded into four");
        }
        self.analysis.pass_on_range(call);
        for value in op.operands().chain([op.results[0]]) {
            self.note_ceiling(value, f16::MAX.into());
        }
        self.copies.insert(op.results[0], vec![storage]);
        Ok(())
    }

    /// Calls `lower` with the choice for which the estimator expects the least time. The first wins a tie.
    fn cheapest<T: Copy, const N: usize>(
        &mut self,
        choices: &[T],
        operands: [ValueId; N],
        lower: impl Fn(&mut Lowerer, [ValueId; N], T) -> Result<ValueId>,
    ) -> Result<ValueId> {
        if choices.len() == 1 || self.is_trial {
            return lower(self, operands, choices[0]);
        }
        let mut best = (f64::INFINITY, choices[0]);
        for &choice in choices {
            let chip = self.analysis.options.chip;
            let types = operands.map(|operand| self.builder.ty(operand).clone());
            let mut trial = Lowerer::new(self.analysis, true);
            let mut inputs = operands;
            for (index, ty) in types.into_iter().enumerate() {
                inputs[index] = trial.builder.input(&format!("in_{index}"), ty)?;
            }
            let result = lower(&mut trial, inputs, choice)?;
            trial.builder.output("out", result)?;
            let function = crate::passes::prune(trial.builder.function());
            let ms = estimate::engine_ms(&function, &function.computations().collect::<Vec<_>>(), chip);
            if ms < best.0 {
                best = (ms, choice);
            }
        }
        lower(self, operands, best.1)
    }

    fn finish(mut self) -> Result<Lowered, Vec<Refusal>> {
        let function = finished(self.builder.function());
        let trace = self.trace(&function);
        let faults = faults(&function, self.chip());
        if !faults.is_empty() {
            let sources: HashMap<_, _> =
                function.computations().map(|op| op.results[0]).zip(self.served(&function)).collect();
            let refusal = |(value, reason): (Option<ValueId>, Reason)| Refusal {
                value: value
                    .and_then(|value| Some(self.source()[sources.get(&value)?.results[0]].name.clone())),
                reason,
            };
            return Err(faults.into_iter().map(refusal).collect());
        }
        let read: HashSet<_> = function.body.inputs.iter().map(|&input| &function[input].name).collect();
        self.inputs.retain(|input| read.contains(&input.port.name));
        Ok(Lowered {
            function,
            inputs: self.inputs,
            outputs: self.outputs,
            trace,
            repairs: self.record.repairs,
        })
    }
}

/// The rules that a program breaks or, if it breaks none, its forms that are not in the table. Each comes with the value at fault.
fn faults(function: &Function, chip: Chip) -> Vec<(Option<ValueId>, Reason)> {
    let mut faults = Vec::new();
    for finding in rules::errors(function, chip) {
        faults.push((finding.value, rules::broken(finding.rule.id, finding.rule.statement).into()));
    }
    if !faults.is_empty() {
        return faults;
    }
    for (value, form) in witness::forms(function) {
        if form.row().is_none() {
            faults.push((Some(value), format!("it would need {form}, which has no witness").into()));
        }
    }
    faults
}

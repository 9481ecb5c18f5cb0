//! Lowers portable ops to the fp16, rank-4 forms that others have run on the engine.
//!
//! Whether an op can run there is found by trying: it is lowered alone and the result is put to the
//! [rules](crate::rules). So a limit is stated only there, and a refusal here is just an error whose
//! message becomes the reason for a host step. So is a form that the table of [witnesses](crate::witness) lacks.

mod arithmetic;
mod attention;
mod axes;
mod convolution;
mod dynamic;
mod elementwise;
mod emit;
mod forms;
mod functions;
mod kernel;
mod knowledge;
mod layout;
mod linear;
mod matmul;
mod mixing;
mod movement;
mod norms;
mod pooling;
mod ports;
mod products;
mod quantized;
mod range;
mod record;
mod reductions;
mod resampling;
mod slices;
mod spelling;
mod transposes;
mod vectors;

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::layout::{is_reshape, is_slice};
use anekit_mil::ops::{Call, resize};
use anekit_mil::{Builder, Function, Op, Result, ValueId, bail, ensure};

pub use emit::finished;
pub(crate) use emit::to_fp16;
use forms::{Form, Forms};
pub use knowledge::{Knowledge, Scores};
use record::Record;
pub(crate) use spelling::Spelling;

use crate::plan::{Binding, Repair, Trace};
use crate::{Chip, estimate, rules, witness};

/// Channel-first tensors are padded to a multiple of this width, which every report on ports accepts.
pub const LANES: usize = 64;

pub struct Lowered {
    pub function: Function,
    pub inputs: Vec<Binding>,
    pub outputs: Vec<Binding>,
    pub trace: Trace,
    pub repairs: Vec<Repair>,
}

/// Why some ops, each of which the engine takes alone, do not make a program together.
pub struct Refusal {
    /// The name of the first result of the op at fault, unless it is the program as a whole.
    pub value: Option<String>,
    pub reason: String,
}

struct Lowerer<'a, 'k> {
    knowledge: &'k mut Knowledge<'a>,
    builder: Builder,
    forms: HashMap<ValueId, Forms>,
    /// Ops already made, by kind and operands, so that asking twice costs nothing.
    made: HashMap<(String, Vec<ValueId>), ValueId>,
    /// Where in the builder's function each computed tensor is made.
    makers: HashMap<ValueId, usize>,
    inputs: Vec<Binding>,
    outputs: Vec<Binding>,
    /// For each output, the tensor that it returns and the op that asked for it.
    returned: Vec<(ValueId, &'a Op)>,
    /// Every largest magnitude taken so far.
    magnitudes: Vec<ValueId>,
    /// Tensors that hold no negative number.
    unsigned: HashSet<ValueId>,
    /// Only shapes matter, so weights are not read.
    is_trial: bool,
    record: Record<'a>,
}

/// Why an op cannot run on the engine, if it cannot.
pub fn obstacle<'a>(knowledge: &mut Knowledge<'a>, op: &'a Op) -> Option<String> {
    let refusals = Lowerer::new(knowledge, true).program(&[op], &op.results).err()?;
    refusals.into_iter().next().map(|refusal| refusal.reason)
}

/// Makes one program that breaks no rule.
pub fn lower<'a>(
    knowledge: &mut Knowledge<'a>,
    ops: &[&'a Op],
    outputs: &[ValueId],
) -> Result<Lowered, Vec<Refusal>> {
    Lowerer::new(knowledge, false).program(ops, outputs)
}

impl<'a, 'k> Lowerer<'a, 'k> {
    fn new(knowledge: &'k mut Knowledge<'a>, is_trial: bool) -> Self {
        Self {
            knowledge,
            builder: Builder::new("main"),
            forms: HashMap::new(),
            made: HashMap::new(),
            makers: HashMap::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            returned: Vec::new(),
            magnitudes: Vec::new(),
            unsigned: HashSet::new(),
            is_trial,
            record: Record::default(),
        }
    }

    fn chip(&self) -> Chip {
        self.knowledge.options.chip
    }

    fn source(&self) -> &'a Function {
        self.knowledge.source
    }

    /// Goes on past an op that fails, as if the host had run it, so that one attempt finds them all.
    fn program(mut self, ops: &[&'a Op], outputs: &[ValueId]) -> Result<Lowered, Vec<Refusal>> {
        let source = self.source();
        let refusal = |value: Option<&ValueId>, error: anekit_mil::Error| Refusal {
            value: value.map(|&value| source[value].name.clone()),
            reason: error.to_string(),
        };
        let mut refusals = Vec::new();
        let mixings = mixing::find(self.knowledge, ops, outputs);
        let absorbed: HashSet<_> =
            mixings.values().flat_map(|mixing| &mixing.absorbed).map(|op| op.results[0]).collect();
        for &op in ops.iter().filter(|op| !op.results.iter().any(|result| absorbed.contains(result))) {
            self.serve(op);
            refusals.extend(self.op(op, &mixings).err().map(|error| refusal(op.results.first(), error)));
        }
        for output in outputs.iter().filter(|_| refusals.is_empty()) {
            self.serve(self.knowledge.maker(*output).expect("an output is an op's result"));
            let bindings = self.export(*output).map_err(|error| vec![refusal(Some(output), error)])?;
            if !self.is_trial {
                self.knowledge.exported.insert(*output, bindings);
            }
        }
        if !refusals.is_empty() {
            return Err(refusals);
        } else if self.knowledge.options.training && !self.magnitudes.is_empty() {
            self.export_peak(ops[0].results[0]).map_err(|error| vec![refusal(None, error)])?;
        }
        self.return_outputs().map_err(|error| vec![refusal(None, error)])?;
        self.finish()
    }

    fn op(&mut self, op: &'a Op, mixings: &HashMap<ValueId, mixing::Mixing>) -> Result<()> {
        let call = &Call::new(self.source(), op);
        let is_empty = |value| call.function.ty(value).count() == 0;
        let kind = op.kind.as_str();
        ensure!(op.results.len() == 1 && op.blocks.is_empty(), "the engine has no {kind} (R-OP)");
        ensure!(
            !is_empty(op.results[0]) && (kind == "concat" || !op.operands().any(is_empty)),
            "no dimension may be 0 (R-ZERO-DIM)"
        );
        ensure!(!op.operands().all(|operand| self.knowledge.is_baked(operand)), "it depends on no input");
        self.lay_down(op)?;
        let form: Form = match kind {
            "linear" => self.linear(call)?,
            "matmul" => match mixings.get(&op.results[0]) {
                Some(mixing) => self.mixing(call, mixing)?,
                None => self.matmul(call)?,
            },
            "conv" => self.conv(call)?,
            "conv_transpose" => self.conv_transpose(call)?,
            "max_pool" | "avg_pool" => self.pool(call)?,
            "rope" => self.rope(call)?,
            "attention" => self.attention(call)?,
            "rms_norm" | "layer_norm" => self.norm(call)?,
            "norm_grad" => self.norm_grad(call)?,
            "softmax" => self.softmax(call)?,
            "cumsum" => self.cumsum(call)?,
            "transpose" => self.transpose(call)?,
            "concat" => self.concat(call)?,
            "gather" => self.gather(call)?,
            "pad" => self.pad(call)?,
            "tile" => self.tile(call)?,
            "slice_update" => self.slice_update(call)?,
            "quantize" => self.quantize(call)?,
            "dequantize" => self.dequantize(call)?,
            _ if is_slice(kind) => self.slice(call)?,
            // A form does not depend on the value's shape.
            _ if is_reshape(kind) => self.any_form(call.id("x")?)?,
            _ if resize::is_resize(kind) => self.resize(call)?,
            _ if reductions::handles(kind) => self.reduction(call)?,
            _ if functions::handles(kind) => self.function(call)?,
            _ if elementwise::handles(kind) => self.elementwise(call)?,
            "cross_entropy" | "cross_entropy_grad" => {
                bail!("the loss is taken in fp32, from integer targets")
            }
            "resample" | "unfold" | "unfold_grad" | "pool_grad" => {
                bail!("no form of {kind} is known to be right on the engine")
            }
            _ => bail!("the engine has no {kind} (R-OP)"),
        };
        if let Form::Plain(tensor) | Form::Permuted(tensor, _) = form {
            ensure!(!self.is_constant(tensor), "it depends on no input");
        }
        ports::check_type(call.result_type().dtype)?;
        if call.result_type().rank() > 5 {
            self.repaired("R-RANK", "its axes are folded into four");
        }
        self.knowledge.pass_on_range(call);
        self.forms.insert(op.results[0], vec![form]);
        Ok(())
    }

    /// Calls `lower` with the choice for which the estimator expects the least time. The first wins a tie.
    fn cheapest<T: Copy, const N: usize>(
        &mut self,
        choices: &[T],
        operands: [ValueId; N],
        lower: impl Fn(&mut Lowerer, [ValueId; N], T) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let mut best = (f64::INFINITY, choices[0]);
        for &choice in choices.iter().filter(|_| choices.len() > 1 && !self.is_trial) {
            let (chip, types) =
                (self.knowledge.options.chip, operands.map(|operand| self.builder.ty(operand).clone()));
            let mut trial = Lowerer::new(self.knowledge, true);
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
        let mut faults: Vec<_> = rules::errors(&function, self.chip())
            .into_iter()
            .map(|finding| (finding.value, format!("{} ({})", finding.rule.statement, finding.rule.id)))
            .collect();
        if faults.is_empty() {
            let unlisted = witness::forms(&function).into_iter().filter(|(_, form)| form.row().is_none());
            faults.extend(
                unlisted.map(|(value, form)| {
                    (Some(value), format!("it would need {form}, which has no witness"))
                }),
            );
        }
        if !faults.is_empty() {
            let served: HashMap<_, _> =
                function.computations().map(|op| op.results[0]).zip(&trace.ops).collect();
            let refusal = |(value, reason): (Option<ValueId>, String)| Refusal {
                value: value.and_then(|value| Some(served.get(&value)?.value.clone())),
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

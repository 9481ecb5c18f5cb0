//! Lowers portable ops to the fp16, rank-4 forms that others have run on the engine.
//!
//! Whether an op can run there is found by trying: it is lowered alone and the result is put to the
//! [rules](crate::rules). So a limit is stated only there, and a refusal here is just an error whose
//! message becomes the reason for a host step.

mod attention;
mod dynamic;
mod elementwise;
mod emit;
mod forms;
mod movement;
mod products;
mod range;
mod record;
mod reductions;

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::{Call, layout};
use anekit_mil::{Builder, Context, Function, Op, Result, ValueId, bail, ensure};

pub(crate) use emit::to_fp16;
use forms::{Form, Forms};
use range::Range;
use record::Record;

use crate::PlanOptions;
use crate::plan::{Binding, Repair, Trace};
use crate::rules;

/// Channel-first tensors are padded to a multiple of this width, which every report on ports accepts.
pub const LANES: usize = 64;

/// What is known of a function's values, carried from one of its programs to the next.
pub struct Knowledge<'a> {
    source: &'a Function,
    options: &'a PlanOptions,
    /// Values that lead to an op which works channel-first, and so are best brought in that way.
    prefer_channels: HashSet<ValueId>,
    ranges: HashMap<ValueId, Range>,
    /// How earlier programs returned their results. Reading one the same way needs no copy.
    exported: HashMap<ValueId, Vec<Binding>>,
}

impl<'a> Knowledge<'a> {
    pub fn new(source: &'a Function, options: &'a PlanOptions) -> Self {
        let mut prefer_channels = HashSet::new();
        for op in source.body.ops.iter().rev() {
            let channel_first: &[&str] = match op.kind.as_str() {
                "linear" | "rms_norm" | "layer_norm" | "norm_grad" => &["x", "gradient"],
                "rope" | "attention" => &["x", "cos", "sin", "query", "key", "value"],
                "matmul" if options.training && op.arg("y").is_some_and(|y| source.ty(y).rank() == 2) => {
                    if Call::new(source, op).flag("transpose_x").is_ok_and(|transposed| transposed) {
                        &["x", "y"]
                    } else {
                        &["x"]
                    }
                }
                _ if !op.results.iter().any(|result| prefer_channels.contains(result)) => &[],
                kind if elementwise::handles(kind) || layout::is_reshape(kind) || kind == "cast" => {
                    &["x", "y", "gradient"]
                }
                _ => &[],
            };
            prefer_channels.extend(channel_first.iter().filter_map(|name| op.arg(name)));
        }
        Self { source, options, prefer_channels, ranges: HashMap::new(), exported: HashMap::new() }
    }
}

pub struct Lowered {
    pub function: Function,
    pub inputs: Vec<Binding>,
    pub outputs: Vec<Binding>,
    pub trace: Trace,
    pub repairs: Vec<Repair>,
}

struct Lowerer<'a, 'k> {
    knowledge: &'k mut Knowledge<'a>,
    builder: Builder,
    forms: HashMap<ValueId, Forms>,
    /// Ops already made, by kind and operands, so that asking twice costs nothing.
    made: HashMap<(String, Vec<ValueId>), ValueId>,
    inputs: Vec<Binding>,
    outputs: Vec<Binding>,
    /// Every largest magnitude taken so far.
    magnitudes: Vec<ValueId>,
    /// Only shapes matter, so large weights are not prepared.
    is_trial: bool,
    record: Record<'a>,
}

/// Why an op cannot run on the engine, if it cannot.
pub fn obstacle<'a>(knowledge: &mut Knowledge<'a>, op: &'a Op) -> Option<String> {
    let chip = knowledge.options.chip;
    let lowered = match Lowerer::new(knowledge, true).op_alone(op) {
        Ok(lowered) => lowered,
        Err(refusal) => return Some(refusal.to_string()),
    };
    rules::first_error(&lowered.function, chip)
}

/// Makes one program of ops that have no [`obstacle`].
pub fn lower<'a>(knowledge: &mut Knowledge<'a>, ops: &[&'a Op], outputs: &[ValueId]) -> Result<Lowered> {
    let source = knowledge.source;
    let mut lowerer = Lowerer::new(knowledge, false);
    for op in ops {
        lowerer.op(op).at(|| source.describe(op))?;
    }
    for &output in outputs {
        let bindings = lowerer.export(output)?;
        lowerer.knowledge.exported.insert(output, bindings);
    }
    if lowerer.knowledge.options.training && !lowerer.magnitudes.is_empty() {
        lowerer.export_peak(ops[0].results[0])?;
    }
    Ok(lowerer.finish())
}

impl<'a, 'k> Lowerer<'a, 'k> {
    fn new(knowledge: &'k mut Knowledge<'a>, is_trial: bool) -> Self {
        let (forms, made, inputs, outputs, magnitudes, record) = Default::default();
        Self {
            knowledge,
            builder: Builder::new("main"),
            forms,
            made,
            inputs,
            outputs,
            magnitudes,
            is_trial,
            record,
        }
    }

    fn source(&self) -> &'a Function {
        self.knowledge.source
    }

    fn op_alone(mut self, op: &'a Op) -> Result<Lowered> {
        self.op(op)?;
        self.export(op.results[0])?;
        Ok(self.finish())
    }

    fn op(&mut self, op: &'a Op) -> Result<()> {
        self.serve(op);
        let call = &Call::new(self.source(), op);
        let result = call.result_type();
        ensure!(result.dtype.is_float(), "the engine has no {} arithmetic", result.dtype);
        let is_empty = |value| call.function.ty(value).count() == 0;
        ensure!(!op.operands().any(is_empty) && result.count() > 0, "no dimension may be 0 (R-ZERO-DIM)");
        let form: Form = match op.kind.as_str() {
            "linear" => self.linear(call)?,
            "matmul" => self.matmul(call)?,
            "conv" => self.conv(call)?,
            "rope" => self.rope(call)?,
            "attention" => self.attention(call)?,
            "rms_norm" | "layer_norm" => self.norm(call)?,
            "norm_grad" => self.norm_grad(call)?,
            "softmax" => self.softmax(call)?,
            "reduce_sum" | "reduce_mean" | "reduce_max" | "reduce_min" => self.reduction(call)?,
            "transpose" => self.transpose(call)?,
            "concat" => self.concat(call)?,
            kind if layout::is_slice(kind) => self.slice(call)?,
            // Everything is fp16 here, and a form does not depend on the value's shape.
            kind if layout::is_reshape(kind) || kind == "cast" => self.any_form(call.id("x")?)?,
            kind if elementwise::handles(kind) => self.elementwise(call)?,
            kind @ ("gather" | "scatter") => bail!("the engine has no {kind}"),
            "cross_entropy" | "cross_entropy_grad" => {
                bail!("the loss is taken in fp32, from integer targets")
            }
            kind => bail!("no form of {kind} is known to be right on the engine"),
        };
        self.forms.insert(op.results[0], vec![form]);
        Ok(())
    }

    fn finish(self) -> Lowered {
        let function = crate::passes::prune(self.builder.function());
        let (trace, repairs) = (self.trace(&function), self.record.repairs);
        Lowered {
            function: emit::with_name_attributes(function),
            inputs: self.inputs,
            outputs: self.outputs,
            trace,
            repairs,
        }
    }
}

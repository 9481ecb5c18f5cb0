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
mod dynamic;
mod elementwise;
mod emit;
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
mod record;
mod reductions;
mod resampling;
mod rope;
mod slices;
mod storage;
mod transposes;
mod vectors;

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::{Builder, Function, Op, OpKind, Result, ValueId, bail, ensure, not_primitive};

pub use analysis::Analysis;
use record::Record;
use storage::{Copies, Storage};

use crate::passes::finished;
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
    analysis: &'k mut Analysis<'a>,
    builder: Builder,
    copies: HashMap<ValueId, Copies>,
    /// Ops already made, by kind and operands, so that asking twice costs nothing.
    made: HashMap<(String, Vec<ValueId>), ValueId>,
    /// Where in the builder's function each computed tensor is made.
    producers: HashMap<ValueId, usize>,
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
pub fn obstacle<'a>(analysis: &mut Analysis<'a>, op: &'a Op) -> Option<String> {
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
            analysis,
            builder: Builder::new("main"),
            copies: HashMap::new(),
            made: HashMap::new(),
            producers: HashMap::new(),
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
        self.analysis.options.chip
    }

    fn source(&self) -> &'a Function {
        self.analysis.source
    }

    /// Goes on past an op that fails, as if the host had run it, so that one attempt finds them all.
    fn program(mut self, ops: &[&'a Op], outputs: &[ValueId]) -> Result<Lowered, Vec<Refusal>> {
        let source = self.source();
        let refusal = |value: Option<&ValueId>, error: anekit_mil::Error| Refusal {
            value: value.map(|&value| source[value].name.clone()),
            reason: error.to_string(),
        };
        let mut refusals = Vec::new();
        for &op in ops {
            self.attribute_to(op);
            refusals.extend(self.op(op).err().map(|error| refusal(op.results.first(), error)));
        }
        for output in outputs.iter().filter(|_| refusals.is_empty()) {
            self.attribute_to(self.analysis.producer(*output).expect("an output is an op's result"));
            let bindings = self.export(*output).map_err(|error| vec![refusal(Some(output), error)])?;
            if !self.is_trial {
                self.analysis.exported.insert(*output, bindings);
            }
        }
        if !refusals.is_empty() {
            return Err(refusals);
        } else if self.analysis.options.training && !self.magnitudes.is_empty() {
            self.export_peak(ops[0].results[0]).map_err(|error| vec![refusal(None, error)])?;
        }
        self.return_outputs().map_err(|error| vec![refusal(None, error)])?;
        self.finish()
    }

    fn op(&mut self, op: &'a Op) -> Result<()> {
        let call = &Call::new(self.source(), op);
        let is_empty = |value| call.function.ty(value).count() == 0;
        let kind = op.kind;
        ensure!(op.results.len() == 1 && op.blocks.is_empty(), "the engine has no {kind} (R-OP)");
        ensure!(
            !is_empty(op.results[0]) && (kind == OpKind::Concat || !op.operands().any(is_empty)),
            "no dimension may be 0 (R-ZERO-DIM)"
        );
        ensure!(!op.operands().all(|operand| self.analysis.is_baked(operand)), "it depends on no input");
        self.lay_down(op)?;
        let storage: Storage = match kind {
            OpKind::Linear => self.linear(call)?,
            OpKind::Matmul => self.matmul(call)?,
            OpKind::Conv => self.conv(call)?,
            OpKind::ConvTranspose => self.conv_transpose(call)?,
            OpKind::MaxPool | OpKind::AvgPool => self.pool(call)?,
            OpKind::Rope => self.rope(call)?,
            OpKind::Attention => self.attention(call)?,
            OpKind::RmsNorm | OpKind::LayerNorm => self.norm(call)?,
            OpKind::NormGrad => self.norm_grad(call)?,
            OpKind::Softmax => self.softmax(call)?,
            OpKind::Cumsum => self.cumsum(call)?,
            OpKind::Transpose => self.transpose(call)?,
            OpKind::Concat => self.concat(call)?,
            OpKind::Gather => self.gather(call)?,
            OpKind::Pad => self.pad(call)?,
            OpKind::Tile => self.tile(call)?,
            OpKind::SliceUpdate => self.slice_update(call)?,
            OpKind::Quantize => self.quantize(call)?,
            OpKind::Dequantize => self.dequantize(call)?,
            OpKind::SliceBySize | OpKind::SliceByIndex | OpKind::Crop => self.slice(call)?,
            // How a value is stored does not depend on its shape.
            OpKind::Identity | OpKind::Reshape | OpKind::ExpandDims | OpKind::Squeeze => {
                self.any_storage(call.id("x")?)?
            }
            OpKind::UpsampleNearestNeighbor
            | OpKind::UpsampleBilinear
            | OpKind::ResizeNearestNeighbor
            | OpKind::ResizeBilinear
            | OpKind::Resize => self.resize(call)?,
            OpKind::ReduceSum
            | OpKind::ReduceMean
            | OpKind::ReduceMax
            | OpKind::ReduceMin
            | OpKind::ReduceL2Norm
            | OpKind::ReduceLogSumExp => self.reduction(call)?,
            OpKind::Abs
            | OpKind::Atan
            | OpKind::Cast
            | OpKind::Ceil
            | OpKind::Clip
            | OpKind::Cos
            | OpKind::Erf
            | OpKind::Exp
            | OpKind::Exp2
            | OpKind::Floor
            | OpKind::Gelu
            | OpKind::Inverse
            | OpKind::LeakyRelu
            | OpKind::Log
            | OpKind::LogicalNot
            | OpKind::Relu
            | OpKind::Round
            | OpKind::Rsqrt
            | OpKind::Sigmoid
            | OpKind::Sign
            | OpKind::Silu
            | OpKind::Sin
            | OpKind::Softplus
            | OpKind::Softsign
            | OpKind::Sqrt
            | OpKind::Square
            | OpKind::Tanh => self.function(call)?,
            OpKind::Add
            | OpKind::Sub
            | OpKind::Mul
            | OpKind::RealDiv
            | OpKind::FloorDiv
            | OpKind::Maximum
            | OpKind::Minimum
            | OpKind::Pow
            | OpKind::Equal
            | OpKind::NotEqual
            | OpKind::Greater
            | OpKind::GreaterEqual
            | OpKind::Less
            | OpKind::LessEqual
            | OpKind::LogicalAnd
            | OpKind::LogicalOr
            | OpKind::LogicalXor
            | OpKind::Select
            | OpKind::ActivationGrad => self.elementwise(call)?,
            OpKind::CrossEntropy | OpKind::CrossEntropyGrad => {
                bail!("the loss is taken in fp32, from integer targets")
            }
            OpKind::Resample | OpKind::Unfold | OpKind::UnfoldGrad | OpKind::PoolGrad => {
                bail!("no form of {kind} is known to be right on the engine")
            }
            OpKind::Tan
            | OpKind::Asin
            | OpKind::Acos
            | OpKind::Sinh
            | OpKind::Cosh
            | OpKind::Atanh
            | OpKind::Mod
            | OpKind::ReduceProd
            | OpKind::ReduceArgmax
            | OpKind::ReduceArgmin
            | OpKind::Argsort
            | OpKind::Topk
            | OpKind::SlidingWindows
            | OpKind::BandPart
            | OpKind::ReverseSequence
            | OpKind::GatherAlongAxis
            | OpKind::GatherNd
            | OpKind::Scatter
            | OpKind::ScatterAlongAxis
            | OpKind::ScatterNd
            | OpKind::Shape
            | OpKind::Fill
            | OpKind::Range1d
            | OpKind::OneHot
            | OpKind::NonZero
            | OpKind::Cond
            | OpKind::WhileLoop
            | OpKind::ReadState
            | OpKind::WriteState
            | OpKind::CacheWrite
            | OpKind::ConstexprAffineDequantize
            | OpKind::ConstexprBlockwiseShiftScale
            | OpKind::ConstexprCast
            | OpKind::ConstexprLutToDense
            | OpKind::ConstexprSparseToDense
            | OpKind::ConstexprLutToSparse
            | OpKind::ConstexprSparseBlockwiseShiftScale
            | not_primitive!() => bail!("the engine has no {kind} (R-OP)"),
        };
        if let Storage::Plain(tensor) | Storage::Permuted(tensor, _) = storage {
            ensure!(!self.is_constant(tensor), "it depends on no input");
        }
        ports::check_type(call.result_type().dtype)?;
        if call.result_type().rank() > 5 {
            self.repaired("R-RANK", "its axes are folded into four");
        }
        self.analysis.pass_on_range(call);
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
        let mut best = (f64::INFINITY, choices[0]);
        for &choice in choices.iter().filter(|_| choices.len() > 1 && !self.is_trial) {
            let (chip, types) =
                (self.analysis.options.chip, operands.map(|operand| self.builder.ty(operand).clone()));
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

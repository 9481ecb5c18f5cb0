//! Rewrites a function so that its values are carried times powers of two that suit fp16 and the engine's sums.
//!
//! Most ops commute with a scale, and weights absorb one, so a chain of convolutions needs no op for it. Where an op
//! needs the true value, a `mul` restores it; if fp16 cannot hold that, the `mul` and the op are for the host.

use std::collections::{BTreeSet, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::Attention;
use anekit_mil::{DType, Function, Literal, Op, OpKind, Result, Tensor, ValueId, args, f16};

use super::groups::{Groups, PRODUCTS, Span, by_number, is_scalable, tied_operands, tied_values};
use super::obstacles::obstacles;
use super::versions::{ScaledWeights, Versions};
use super::{Observed, REPAIRED, Scales};
use crate::passes;
use crate::scores::Scores;

/// A score this far below 0 is masked out, and how far does not matter.
const MASKED: f64 = 1024.0;

/// The new function gives the same results. What lowering must know of it is added to `scales`.
pub fn rescale(
    source: &Function,
    on_host: &BTreeSet<String>,
    scales: &mut Scales,
    weights: &mut ScaledWeights,
) -> Result<Function> {
    let scores = Scores::of(source).all;
    disregard_masks(source, &scores, scales);
    let is_repaired =
        |op: &Op| op.results.first().is_some_and(|&result| on_host.contains(&source[result].name));
    let is_score = |op: &Op| op.results.first().is_some_and(|result| scores.contains(result));
    let groups = Groups::new(source, &scales.calibration, |op| is_repaired(op) || is_score(op));
    let mut scaler =
        Scaler { source, groups, versions: Versions::new(source, scales, weights), scores: &scores };
    let mut repaired = Vec::new();
    for op in &source.body.ops {
        scaler.versions.origin = op.origin.clone();
        if !is_repaired(op) {
            scaler.op(op)?;
            continue;
        }
        // The host undoes the operands' scales too, as the engine would round an input that it passed through.
        let first = scaler.versions.function.body.ops.len();
        scaler.push_unscaled(op);
        repaired.extend(scaler.versions.function.body.ops[first..].iter().map(|op| op.results[0]));
    }
    for &output in &source.body.outputs {
        scaler.versions.unscaled(output);
    }
    let function = scaler.versions.function;
    scales
        .on_host
        .extend(repaired.into_iter().map(|result| (function[result].name.clone(), REPAIRED.into())));
    let function = passes::prune(&function);
    scales.on_host.extend(obstacles(&function, scales));
    Ok(function)
}

/// Lowering clamps a mask, so its hugely negative numbers are no part of a value's range.
fn disregard_masks(source: &Function, scores: &HashSet<ValueId>, scales: &mut Scales) {
    let products = source.computations().filter(|op| Call::new(source, op).macs() > 0);
    let sums: HashSet<_> = products.flat_map(|op| &op.results).collect();
    for score in scores.iter().filter(|score| !sums.contains(score)) {
        if let Some(observed) = scales.calibration.0.get_mut(&source[*score].name) {
            let peak = observed.highest.max(observed.peak.min(MASKED));
            *observed = Observed { peak, typical: observed.typical.min(peak), ..*observed };
        }
    }
}

struct Scaler<'a> {
    source: &'a Function,
    groups: Groups,
    versions: Versions<'a>,
    /// These stay unscaled.
    scores: &'a HashSet<ValueId>,
}

/// How one op is to be scaled.
struct Form {
    /// An operand that is not named is unscaled.
    operands: Vec<(&'static str, f64)>,
    /// An attribute's new value.
    attribute: Option<(&'static str, f64)>,
    result: f64,
}

impl Form {
    fn new(operands: &[(&'static str, f64)], result: f64) -> Self {
        Self { operands: operands.into(), attribute: None, result }
    }

    fn with(self, name: &'static str, number: f64) -> Self {
        Self { attribute: Some((name, number)), ..self }
    }

    fn scale_of(&self, name: &str) -> f64 {
        self.operands.iter().find(|(scaled, _)| *scaled == name).map_or(1.0, |&(_, scale)| scale)
    }
}

impl Scaler<'_> {
    fn span(&self, value: ValueId) -> Span {
        Span::of(self.versions.scales.observed(&self.source[value].name))
    }

    /// The scale at which a value is best read: the one that it has, unless that leaves it out of range.
    fn reading_scale(&mut self, value: ValueId) -> f64 {
        if self.source[value].ty.is_state() {
            return 1.0;
        }
        let span = self.span(value);
        let first = self.versions.first_scale(value);
        if span.suits(first) {
            return first;
        }
        let shared = self.groups.scale(value, first);
        if span.suits(shared) { shared } else { span.ideal() }
    }

    fn operand_scale(&mut self, call: &Call, name: &str) -> Result<f64> {
        Ok(self.reading_scale(call.id(name)?))
    }

    /// The scale for a result that would come out at `natural` if its operands were taken as they are.
    fn result_scale(&mut self, result: ValueId, natural: f64) -> f64 {
        if self.scores.contains(&result) {
            return 1.0;
        }
        let shared = self.groups.scale(result, natural);
        if self.span(result).suits(natural) { natural } else { shared }
    }

    fn free_scale(&mut self, result: ValueId) -> f64 {
        if self.scores.contains(&result) { 1.0 } else { self.groups.free_scale(result) }
    }

    fn op(&mut self, op: &Op) -> Result<()> {
        let call = &Call::new(self.source, op);
        if self.absorb_factor(call) {
            return Ok(());
        }
        let is_float = |name| op.arg(name).is_none_or(|value| is_scalable(self.source, value));
        let form = match (&op.results[..], tied_values(self.source, op)) {
            ([result], Some(values)) if !self.scores.contains(result) => Some(self.tied(op, &values)),
            (&[result], None) if is_scalable(self.source, result) && is_float("x") && is_float("query") => {
                self.form(call, result)?
            }
            _ => None,
        };
        match form {
            Some(form) if form.result != 1.0 || form.operands.iter().any(|&(_, scale)| scale != 1.0) => {
                self.push_scaled(op, &form)
            }
            _ => self.push_unscaled(op),
        }
        Ok(())
    }

    /// Drops a product with one positive number, if the result may as well be carried times its inverse. That saves the
    /// op, and an error that all the elements would share.
    fn absorb_factor(&mut self, call: &Call) -> bool {
        let Some((x, factor)) = by_number(call) else { return false };
        let result = call.op.results[0];
        if !is_scalable(self.source, result)
            || self.scores.contains(&result)
            || self.source.ty(x) != call.result_type()
        {
            return false;
        }
        let present = self.reading_scale(x);
        let scale = present / factor;
        let is_absorbed = factor > 0.0
            && scale != 1.0
            && self.span(result).suits(scale)
            && self.groups.adopt(result, scale);
        if is_absorbed {
            let x = self.versions.at(x, present, DType::Fp32);
            let same = self.versions.make(result, scale);
            self.versions.push(OpKind::Identity, args![x = x], same);
        }
        is_absorbed
    }

    /// An op whose operands and result all have their group's scale.
    fn tied(&mut self, op: &Op, values: &[ValueId]) -> Form {
        let computed = values.iter().find(|&&value| !self.versions.is_baked(value));
        let scale = computed.map_or(1.0, |&value| self.groups.scale(value, self.versions.first_scale(value)));
        let operands: Vec<_> = tied_operands(op).iter().map(|&name| (name, scale)).collect();
        Form::new(&operands, if values.contains(&op.results[0]) { scale } else { 1.0 })
    }

    fn form(&mut self, call: &Call, result: ValueId) -> Result<Option<Form>> {
        let number = |name| {
            let constant = self.source.constant(call.op.arg(name)?)?;
            (constant.count() == 1).then(|| constant.to_f64()[0])
        };
        Ok(Some(match call.op.kind {
            kind if PRODUCTS.contains(&kind) => self.product(call, result)?,
            OpKind::Mul | OpKind::Matmul => self.multiplication(call, result)?,
            OpKind::RealDiv => self.quotient(call, result)?,
            OpKind::Square => self.power(call, result, 2.0)?,
            OpKind::Sqrt => self.power(call, result, 0.5)?,
            OpKind::Pow => match number("y") {
                None | Some(0.0) => return Ok(None),
                Some(exponent) => self.power(call, result, exponent)?,
            },
            kind @ (OpKind::Rsqrt | OpKind::Inverse) => {
                let form = self.power(call, result, if kind == OpKind::Rsqrt { -0.5 } else { -1.0 })?;
                let epsilon = call.number("epsilon")? * form.scale_of("x");
                form.with("epsilon", epsilon)
            }
            // Taking a scale off again costs digits near 1, so this is only for values that need one.
            OpKind::Log if !self.span(call.id("x")?).suits(1.0) => {
                let x = self.operand_scale(call, "x")?;
                Form::new(&[("x", x)], 1.0).with("epsilon", call.number("epsilon")? * x)
            }
            OpKind::LayerNorm | OpKind::RmsNorm => {
                // A norm is right for any large value that fp16 holds, so making one smaller first gains nothing.
                let made = self.versions.first_scale(call.id("x")?);
                let is_held =
                    (1.0..f64::from(f16::MAX) / 2.0).contains(&(self.span(call.id("x")?).peak() * made));
                let x = if is_held { made } else { self.operand_scale(call, "x")? };
                let gain = self.gain_scale(call, result);
                let form = Form::new(&[("x", x), ("gamma", gain), ("beta", gain)], gain);
                form.with("epsilon", call.number("epsilon")? * x * x)
            }
            OpKind::Attention => {
                let query = self.operand_scale(call, "query")?;
                let key = self.operand_scale(call, "key")?;
                let value = self.operand_scale(call, "value")?;
                let scale = Attention::of(call)?.scale / (query * key);
                Form::new(&[("query", query), ("key", key), ("value", value)], value).with("scale", scale)
            }
            _ => return Ok(None),
        }))
    }

    /// A norm whose result joins a residual stream, as Gemma's do, has that stream's scale in its constant gain.
    fn gain_scale(&mut self, call: &Call, result: ValueId) -> f64 {
        let is_constant = |value| self.source.constant(value).is_some();
        let can_scale =
            call.op.arg("gamma").is_some_and(is_constant) && call.op.arg("beta").is_none_or(is_constant);
        if can_scale && self.groups.needs_scale(result) { self.free_scale(result) } else { 1.0 }
    }

    fn product(&mut self, call: &Call, result: ValueId) -> Result<Form> {
        let x = self.operand_scale(call, "x")?;
        if self.versions.is_baked(call.id("weight")?) {
            let wanted = self.free_scale(result);
            return Ok(Form::new(&[("x", x), ("weight", wanted / x), ("bias", wanted)], wanted));
        }
        let mut form = self.balanced(call, ["x", "weight"], result)?;
        form.operands.push(("bias", form.result));
        Ok(form)
    }

    fn multiplication(&mut self, call: &Call, result: ValueId) -> Result<Form> {
        for [varying, fixed] in [["x", "y"], ["y", "x"]] {
            let Some(constant) = self.source.constant(call.id(fixed)?) else { continue };
            // The engine takes one number of any size, but a tensor's small elements would lose digits.
            if constant.count() == 1 || !self.span(result).suits(self.operand_scale(call, varying)?) {
                let x = self.operand_scale(call, varying)?;
                let wanted = self.free_scale(result);
                return Ok(Form::new(&[(varying, x), (fixed, wanted / x)], wanted));
            }
        }
        self.balanced(call, ["x", "y"], result)
    }

    /// Two factors as they are if their product is then in range, and else with equal peaks.
    fn balanced(&mut self, call: &Call, names: [&'static str; 2], result: ValueId) -> Result<Form> {
        let [left, right] = names;
        let mut x = self.operand_scale(call, left)?;
        let y = self.operand_scale(call, right)?;
        let wanted = self.result_scale(result, x * y);
        let ratio = self.span(call.id(right)?).peak() / self.span(call.id(left)?).peak();
        if wanted != x * y && ratio.is_normal() {
            x = (wanted * ratio).sqrt().log2().round().exp2();
        }
        Ok(Form::new(&[(left, x), (right, wanted / x)], wanted))
    }

    fn quotient(&mut self, call: &Call, result: ValueId) -> Result<Form> {
        let x = self.operand_scale(call, "x")?;
        let y = self.operand_scale(call, "y")?;
        let wanted = self.result_scale(result, x / y);
        Ok(Form::new(&[("x", x), ("y", x / wanted)], wanted))
    }

    fn power(&mut self, call: &Call, result: ValueId, exponent: f64) -> Result<Form> {
        let x = self.operand_scale(call, "x")?;
        let natural = x.powf(exponent);
        // A root narrows a range, so it is the operand that the scale must suit.
        let wanted = if exponent.abs() < 1.0 { natural } else { self.result_scale(result, natural) };
        let x = if wanted == natural { x } else { wanted.powf(exponent.recip()).log2().round().exp2() };
        Ok(Form::new(&[("x", x)], x.powf(exponent)))
    }

    fn push_unscaled(&mut self, op: &Op) {
        // This covers the values that blocks capture too.
        for operand in op.operands() {
            self.versions.unscaled(operand);
        }
        self.versions.function.body.ops.push(op.clone());
    }

    fn push_scaled(&mut self, op: &Op, form: &Form) {
        let mut new = op.clone();
        if let Some((name, _)) = form.attribute {
            new.args.retain(|(known, _)| known != name);
        }
        if op.kind == OpKind::Cast {
            new.kind = OpKind::Identity;
            new.args.retain(|(name, _)| name == "x");
        }
        for (name, operands) in &mut new.args {
            let scale = form.scale_of(name);
            for operand in operands {
                *operand = match name.as_str() {
                    _ if !is_scalable(self.source, *operand) => self.versions.unscaled(*operand),
                    "weight" => self.versions.weights(*operand, scale),
                    _ => self.versions.at(*operand, scale, DType::Fp32),
                };
            }
        }
        if let Some((name, number)) = form.attribute {
            let attribute = self.versions.constant(Literal::Tensor(Tensor::scalar(number as f32)));
            new.args.push((name.into(), vec![attribute]));
        }
        let result = op.results[0];
        if op.kind == OpKind::Log {
            let shifted = self.versions.scratch(result, "shifted");
            self.versions.function.body.ops.push(Op { results: vec![shifted], ..new });
            return self.versions.shifted(shifted, -form.scale_of("x").ln(), result);
        }
        if is_scalable(self.source, result) {
            new.results[0] = self.versions.make(result, form.result);
        }
        self.versions.function.body.ops.push(new);
    }
}

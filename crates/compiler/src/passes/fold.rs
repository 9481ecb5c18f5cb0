//! Copies a function op by op: infers types, computes constants, follows the control flow that constants
//! decide, and replaces composites by their spellings.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::{Call, Class, Decomposed, Role, control};
use anekit_mil::{
    Arg, Block, Builder, Context, DType, Function, Literal, Op, OpKind, Origin, Result, Tensor, TensorType,
    ValueId, args, derived, ensure, f16, invalid,
};

/// Plain evaluation is slow. Heavy products of constants may take this many multiply-adds in all, and any more are
/// left for the host.
const MOST_FOLDED_MACS: usize = 1 << 28;
const HEAVY_MACS: usize = 1 << 20;
/// How many elements folding may add to a function's constants, as `fill` and `tile` do.
const MOST_ADDED_ELEMENTS: usize = 1 << 26;
/// How many ops unrolling may copy. What is left of a loop then runs on the host.
const MOST_UNROLLED_OPS: usize = 200_000;
/// How many ops a function may have once its composites are spelt out, beyond those it came with.
const MOST_ADDED_OPS: usize = 2_000_000;

pub(super) fn fold(function: &Function) -> Result<Function> {
    let mut builder = Builder::new(&function.name);
    builder.reserve_names(function.values.iter().map(|value| value.name.clone()));
    let mut source = Source::new(function, true);
    for &input in &function.body.inputs {
        source.copies[input.0] = Some(builder.input(&function[input].name, function[input].ty.clone())?);
    }
    let mut folder = Folder {
        builder: &mut builder,
        state: &mut State {
            compressed: HashMap::new(),
            spare_elements: MOST_ADDED_ELEMENTS,
            spare_macs: MOST_FOLDED_MACS,
            spare_unrolling: MOST_UNROLLED_OPS,
            most_ops: 4 * function.values.len() + MOST_ADDED_OPS,
        },
        is_in_block: false,
    };
    folder.ops(&mut source, &function.body)?;
    let outputs = folder.outputs(&mut source)?;
    Ok(Function { opset: function.opset.clone(), ..builder.finish_with(outputs) })
}

/// A function being copied, and the copy of each of its values.
struct Source<'a> {
    function: &'a Function,
    copies: Vec<Option<ValueId>>,
    /// False for a spelling, whose ops stand for the user's composite.
    is_users: bool,
}

impl<'a> Source<'a> {
    fn new(function: &'a Function, is_users: bool) -> Self {
        Self { function, copies: vec![None; function.values.len()], is_users }
    }

    fn bind(&mut self, values: &[ValueId], copies: &[ValueId]) -> Result<()> {
        super::check_result_count(copies.len(), values.len())?;
        for (value, &copy) in values.iter().zip(copies) {
            self.copies[value.0] = Some(copy);
        }
        Ok(())
    }
}

struct State {
    /// Weights left compressed, each with its dense constant once something has needed that.
    compressed: HashMap<ValueId, (Compressed, Option<ValueId>)>,
    spare_elements: usize,
    spare_macs: usize,
    spare_unrolling: usize,
    most_ops: usize,
}

struct Folder<'a> {
    builder: &'a mut Builder,
    state: &'a mut State,
    is_in_block: bool,
}

impl Folder<'_> {
    fn value(&mut self, source: &mut Source, id: ValueId) -> Result<ValueId> {
        if let Some(copy) = source.copies[id.0] {
            return Ok(copy);
        }
        let value = &source.function[id];
        let literal = value
            .constant
            .clone()
            .ok_or_else(|| invalid!("`{}` is used before it is defined", value.name))?;
        let copy = self.builder.constant(literal);
        if source.is_users {
            self.builder.suggest_name(copy, &value.name);
        }
        Ok(*source.copies[id.0].insert(copy))
    }

    fn values(&mut self, source: &mut Source, ids: &[ValueId]) -> Result<Vec<ValueId>> {
        ids.iter().map(|&id| self.value(source, id)).collect()
    }

    /// Each output as a value of its own, under its own name.
    fn outputs(&mut self, source: &mut Source) -> Result<Vec<ValueId>> {
        let function = source.function;
        let mut named: HashSet<_> = function.body.inputs.iter().copied().collect();
        let mut taken: HashSet<_> = self.builder.function().body.inputs.iter().copied().collect();
        for &output in function.body.outputs.iter().filter(|&&output| named.insert(output)) {
            let mut copy = self.value(source, output).map(|copy| self.dense(copy))?;
            if let Some(literal) = self.builder.function()[copy].constant.clone() {
                copy = self.builder.distinct_constant(literal);
            } else if !taken.insert(copy) {
                copy = self.builder.op(OpKind::Identity, args![x = copy])?;
            }
            self.builder.claim_name(copy, &function[output].name)?;
            source.copies[output.0] = Some(copy);
        }
        self.values(source, &function.body.outputs)
    }

    fn ops(&mut self, source: &mut Source, block: &Block) -> Result<()> {
        let function = source.function;
        for op in block.ops.iter().filter(|op| op.kind != OpKind::Const) {
            if source.is_users {
                self.builder.origin = op.origin.clone();
            }
            let results =
                self.op(source, op).and_then(|results| source.bind(&op.results, &results).map(|()| results));
            if !source.is_users {
                results?;
                continue;
            }
            for (&result, copy) in op.results.iter().zip(results.in_op(function, op)?) {
                self.builder.suggest_name(copy, &function[result].name);
            }
        }
        Ok(())
    }

    /// Copies a block's ops to where we are, and gives its outputs.
    fn inline(&mut self, source: &mut Source, block: &Block, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        ensure!(
            inputs.len() == block.inputs.len(),
            "a block takes {} inputs, not {}",
            block.inputs.len(),
            inputs.len()
        );
        source.bind(&block.inputs, inputs)?;
        self.ops(source, block)?;
        self.values(source, &block.outputs)
    }

    /// Copies a block as a block, to be run by plain evaluation.
    fn nest(&mut self, source: &mut Source, block: &Block, inputs: &[TensorType]) -> Result<Block> {
        self.builder.block(inputs, |builder, inputs| {
            let mut folder = Folder { builder, state: self.state, is_in_block: true };
            let outputs = folder.inline(source, block, inputs)?;
            Ok(outputs.into_iter().map(|output| folder.dense(output)).collect())
        })
    }

    fn op(&mut self, source: &mut Source, op: &Op) -> Result<Vec<ValueId>> {
        ensure!(
            self.builder.function().body.ops.len() <= self.state.most_ops,
            "unrolling adds more than {MOST_ADDED_OPS} ops, which is the limit; use shorter sequences"
        );
        match op.kind {
            OpKind::Cond => return self.cond(source, op),
            OpKind::WhileLoop => return self.while_loop(source, op),
            _ => ensure!(op.blocks.is_empty(), "takes no blocks"),
        }
        let args = op.args.iter().map(|(name, values)| Ok((name.clone(), self.values(source, values)?)));
        let args = args.collect::<Result<_>>()?;
        let mut copy = Op::new(op.kind, args, Vec::new(), self.builder.origin.clone());
        self.expand_weights(&mut copy)?;
        self.restore_mask_factor(&mut copy);
        let call = Call::new(self.builder.function(), &copy);
        let types = call.infer()?;
        if call.is_composite() {
            let Decomposed { function, arguments } = call.decomposed()?;
            return self.inline(&mut Source::new(&function, false), &function.body, &arguments);
        }
        let results = self.builder.append(copy, types);
        Ok(self.fold_last()?.unwrap_or(results))
    }

    /// Only the weight of a `linear` or a `conv` can stay compressed. A composite's parts decide for themselves.
    fn expand_weights(&mut self, op: &mut Op) -> Result<()> {
        let call = Call::new(self.builder.function(), op);
        let params = call.definition()?.params;
        let is_composite = call.is_composite();
        let streams = matches!(op.kind, OpKind::Linear | OpKind::Conv) && !self.is_in_block;
        for (name, values) in &mut op.args {
            let is_attribute = params.iter().any(|param| param.name == name && param.role == Role::Attribute);
            if is_attribute || !(is_composite || streams && name == "weight") {
                for value in values.iter_mut() {
                    *value = self.dense(*value);
                }
            }
        }
        Ok(())
    }

    /// Converting `(1 - keep) * finfo.min` to fp16 makes the factor minus infinity, and 0 times that is a NaN. The least
    /// number of fp16 does what the model meant.
    fn restore_mask_factor(&mut self, op: &mut Op) {
        if op.kind != OpKind::Mul {
            return;
        }
        for operand in op.args.iter_mut().flat_map(|(_, operands)| operands) {
            let Some(factor) = self.builder.function().constant(*operand) else { continue };
            if factor.as_slice().is_some_and(|halves: &[f16]| halves.contains(&f16::NEG_INFINITY)) {
                let finite = factor.to_f32().iter().map(|number| number.max(f16::MIN.into())).collect();
                *operand = self.builder.tensor(Tensor::new(factor.shape(), finite).cast(DType::Fp16));
            }
        }
    }

    fn dense(&mut self, value: ValueId) -> ValueId {
        match self.state.compressed.get_mut(&value) {
            Some((weight, dense)) => {
                let expand = || weight.dense().cast(weight.ty().dtype);
                let sources = [&weight.codes, weight.coding.numbers()];
                *dense.get_or_insert_with(|| self.builder.tensor(derived::tensor("dense", &sources, expand)))
            }
            None => value,
        }
    }

    /// The results of the op just appended as constants, if they are. That op is then left for pruning.
    fn fold_last(&mut self) -> Result<Option<Vec<ValueId>>> {
        let function = self.builder.function();
        let op = function.body.ops.last().expect("an op was just appended");
        if let Some(weight) = Compressed::made_by(function, op) {
            self.state.compressed.insert(op.results[0], (weight, None));
            return Ok(None);
        }
        let call = Call::new(function, op);
        let is_known =
            op.kind == OpKind::Shape || op.operands().all(|operand| function[operand].constant.is_some());
        if !is_known {
            return Ok(None);
        }
        if call.macs() >= HEAVY_MACS {
            let Some(spare) = self.state.spare_macs.checked_sub(call.macs()) else { return Ok(None) };
            self.state.spare_macs = spare;
        }
        let elements = |values: &mut dyn Iterator<Item = ValueId>| {
            values.map(|value| function.ty(value).count()).sum::<usize>()
        };
        let added = elements(&mut op.results.iter().copied()).saturating_sub(elements(&mut op.operands()));
        // Weights must be expanded whatever their size, and shape arithmetic must never be starved.
        if !op.kind.is(Class::Weight) && added > 1024 {
            let Some(spare) = self.state.spare_elements.checked_sub(added) else { return Ok(None) };
            self.state.spare_elements = spare;
        }
        let values = derived::fold(&call)?;
        Ok(Some(values.into_iter().map(|value| self.builder.constant(Literal::Tensor(value))).collect()))
    }

    fn types(&self, values: &[ValueId]) -> Result<Vec<TensorType>> {
        let function = self.builder.function();
        let fixed = |&value: &ValueId| {
            function[value]
                .ty
                .tensor()
                .cloned()
                .ok_or_else(|| invalid!("`{}` must be a tensor", function[value].name))
        };
        values.iter().map(fixed).collect()
    }

    /// A condition's value, if constants decide it.
    fn decided(&self, condition: &[ValueId]) -> Result<Option<bool>> {
        control::check_predicate(&self.types(condition)?)?;
        Ok(self.builder.function().constant(condition[0]).map(|value| value.integer(0) != 0))
    }

    fn control(
        &mut self,
        kind: OpKind,
        arg: (&str, Vec<ValueId>),
        blocks: Vec<Block>,
        origin: Origin,
    ) -> Result<Vec<ValueId>> {
        self.builder.origin = origin;
        let values = arg.1.into_iter().map(|value| self.dense(value)).collect();
        self.builder.control(kind, vec![(arg.0, Arg::Values(values))], blocks)
    }

    fn cond(&mut self, source: &mut Source, op: &Op) -> Result<Vec<ValueId>> {
        let [first, second] = control::blocks(op)?;
        let predicate = self.values(source, op.list("pred"))?;
        if let Some(holds) = self.decided(&predicate)? {
            return self.inline(source, if holds { first } else { second }, &[]);
        }
        let blocks = vec![self.nest(source, first, &[])?, self.nest(source, second, &[])?];
        self.control(OpKind::Cond, ("pred", predicate), blocks, op.origin.clone())
    }

    fn while_loop(&mut self, source: &mut Source, op: &Op) -> Result<Vec<ValueId>> {
        let [condition, body] = control::blocks(op)?;
        let mut variables = self.values(source, op.list("loop_vars"))?;
        while let Some(spare) =
            self.state.spare_unrolling.checked_sub(1 + condition.ops.len() + body.ops.len())
        {
            self.state.spare_unrolling = spare;
            let goes_on = self.inline(source, condition, &variables)?;
            match self.decided(&goes_on)? {
                Some(true) => variables = self.inline(source, body, &variables)?,
                Some(false) => return Ok(variables),
                None => break,
            }
        }
        let types = self.types(&variables)?;
        let blocks = vec![self.nest(source, condition, &types)?, self.nest(source, body, &types)?];
        self.control(OpKind::WhileLoop, ("loop_vars", variables), blocks, op.origin.clone())
    }
}

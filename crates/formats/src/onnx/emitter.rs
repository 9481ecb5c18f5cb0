//! The MIL function under construction. An op on constants is evaluated at once, so a shape is a constant
//! by the time that a later node asks for it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use anekit_mil::ops::{Call, Class};
use anekit_mil::{
    Arg, Context, DType, Function, Literal, Op, OpKind, Origin, Result, Setting, Tensor, TensorType, ValueId,
    args, bail, derived, ensure, invalid,
};

use super::division::{Types, address};
use super::node::Item;
use super::part::{Crossing, DRAW};
use super::ports::Names;
use super::value::Value;
use super::weights::Quantized;
use super::{Translation, schema};

/// The most elements of an input whose values may decide a shape or a branch.
const MOST_DECIDING_ELEMENTS: usize = 4096;
/// The most elements of a constant that translation makes from nothing, such as a range or a table of indices.
const MOST_MADE_ELEMENTS: usize = 1 << 26;
/// Bounds unrolling. Folded ops count too.
const MOST_STEPS: usize = 1 << 20;
/// Plain evaluation is slow, so heavier ops are left to a device even when their operands are constants.
const MOST_FOLDED_MACS: usize = 1 << 22;

pub struct Emitter {
    state: RefCell<State>,
    steps: Cell<usize>,
    lacked_data: Cell<bool>,
    /// A value that decides a shape may take any work, and any input. Otherwise that needs a stage of its own.
    works_out_anything: bool,
    needs_stages: Cell<bool>,
    types: RefCell<Option<Types>>,
}

struct State {
    function: Function,
    names: Names,
    /// A number that no other stage of the graph has, which keeps their values' names apart.
    stage: Option<usize>,
    origin: Origin,
    /// The position of the op that computes each value.
    makers: HashMap<ValueId, usize>,
    /// The inputs' names in the file.
    input_names: Vec<String>,
    /// The inputs' data, and what has been worked out from it.
    known: Vec<Option<Tensor>>,
    deciding: BTreeSet<usize>,
    /// The values that carry a name from the file.
    named: BTreeSet<ValueId>,
    /// Constants that are stored as integers. Each gets its floats when something first asks for them.
    quantized: HashMap<ValueId, Quantized>,
    /// The floats that each `DynamicQuantizeLinear` was given.
    unrounded: HashMap<Rounded, ValueId>,
    /// The results of the ops that are made [once](Emitter::once).
    shared: HashMap<(OpKind, ValueId), ValueId>,
}

/// The results of a `DynamicQuantizeLinear`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rounded {
    pub codes: ValueId,
    pub scale: ValueId,
    pub zero_point: ValueId,
}

/// The elements of a constant that translation is about to make.
pub fn made_count(shape: &[usize]) -> Result<usize> {
    let count = anekit_mil::shape::checked_count(shape)?;
    ensure!(
        count <= MOST_MADE_ELEMENTS,
        "it needs a constant of {shape:?}; the limit is {MOST_MADE_ELEMENTS} elements"
    );
    Ok(count)
}

impl State {
    fn add(&mut self, stem: &str, ty: TensorType) -> ValueId {
        let number = self.function.values.len();
        let name = self.names.claim(&match self.stage {
            Some(stage) => format!("{stem}_{stage}_{number}"),
            None => format!("{stem}_{number}"),
        });
        self.function.add_value(name, ty.into(), None)
    }

    fn constant(&mut self, literal: Literal) -> ValueId {
        let id = self.add("const", literal.ty().tensor().expect("a tensor or a string").clone());
        self.define(id, literal);
        id
    }

    fn define(&mut self, id: ValueId, literal: Literal) {
        self.function[id].constant = Some(literal);
        self.function.body.ops.push(Op::new(OpKind::Const, Vec::new(), vec![id], self.origin.clone()));
    }

    /// Gives a quantised constant its floats. Any other value stays as it is.
    fn expand(&mut self, id: ValueId) {
        if self.function[id].constant.is_none()
            && let Some(stored) = self.quantized.get(&id)
        {
            self.define(id, Literal::Tensor(stored.floats()));
        }
    }

    /// Types an op and gives it results, without placing it in the function.
    fn prepare(&mut self, kind: OpKind, mut args: Vec<(&str, Arg)>) -> Result<Op> {
        args.sort_by_key(|(name, _)| *name);
        let mut op = Op::new(kind, Vec::new(), Vec::new(), self.origin.clone());
        for (name, arg) in args {
            match arg {
                Arg::Values(values) => {
                    values.iter().for_each(|&value| self.expand(value));
                    op.args.push((name.into(), values));
                }
                Arg::Literal(literal) => op.args.push((name.into(), vec![self.constant(literal)])),
                Arg::Absent => {}
            }
        }
        let types = Call::new(&self.function, &op).infer()?;
        op.results = types.into_iter().map(|ty| self.add(kind.name(), ty)).collect();
        Ok(op)
    }

    fn place(&mut self, op: Op) -> Vec<ValueId> {
        let results = op.results.clone();
        self.makers.extend(results.iter().map(|&result| (result, self.function.body.ops.len())));
        self.function.body.ops.push(op);
        results
    }

    fn folded(&self, op: &Op) -> Result<Option<Vec<Tensor>>> {
        let function = &self.function;
        let types = op.results.iter().map(|&result| function.ty(result));
        let made = types.clone().map(TensorType::count).max().unwrap_or(0);
        if made == 0 {
            return Ok(Some(types.cloned().map(Tensor::zeros).collect()));
        }
        let read = op.operands().map(|operand| function.ty(operand).count()).sum();
        let call = Call::new(function, op);
        let is_constant = op.operands().all(|operand| function[operand].constant.is_some());
        if !is_constant || made > MOST_MADE_ELEMENTS.max(read) || call.macs() > MOST_FOLDED_MACS {
            return Ok(None);
        }
        derived::fold(&call).map(Some)
    }

    /// The positions of the ops, not yet evaluated, that a value is computed by, and the inputs that they read.
    fn ancestry(&self, value: ValueId) -> (BTreeSet<usize>, BTreeSet<usize>) {
        let mut ops = BTreeSet::new();
        let mut inputs = BTreeSet::new();
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            match self.makers.get(&value) {
                None if value.0 < self.input_names.len() => _ = inputs.insert(value.0),
                Some(&maker) if self.known.get(value.0).is_none_or(Option::is_none) && ops.insert(maker) => {
                    pending.extend(self.function.body.ops[maker].operands());
                }
                _ => {}
            }
        }
        (ops, inputs)
    }

    fn large_input(&self, inputs: &BTreeSet<usize>) -> Option<usize> {
        inputs
            .iter()
            .copied()
            .find(|&input| self.function.ty(ValueId(input)).count() > MOST_DECIDING_ELEMENTS)
    }
}

impl Emitter {
    pub fn new(names: Names, stage: Option<usize>, works_out_anything: bool) -> Self {
        let state = State {
            function: Function::new("main"),
            names,
            stage,
            origin: Origin::default(),
            makers: HashMap::new(),
            input_names: Vec::new(),
            known: Vec::new(),
            deciding: BTreeSet::new(),
            named: BTreeSet::new(),
            quantized: HashMap::new(),
            unrounded: HashMap::new(),
            shared: HashMap::new(),
        };
        Self {
            state: state.into(),
            steps: Cell::new(0),
            lacked_data: Cell::new(false),
            works_out_anything,
            needs_stages: Cell::new(false),
            types: None.into(),
        }
    }

    pub fn value(&self, id: ValueId) -> Value<'_> {
        Value { emitter: self, id }
    }

    /// Declares the next input. All of them come before any other value.
    pub fn input(&self, input: &Crossing, ty: TensorType, data: Option<&Tensor>) -> ValueId {
        let state = &mut *self.state.borrow_mut();
        let id = state.function.add_value(input.identifier.clone(), ty.into(), None);
        state.function.body.inputs.push(id);
        state.input_names.push(input.name.escape_debug().to_string());
        state.known.push(data.cloned());
        id
    }

    /// The data of an input, for which alone the translation then holds.
    pub fn deciding_input(&self, id: ValueId) -> Tensor {
        let state = &mut *self.state.borrow_mut();
        state.deciding.insert(id.0);
        state.known[id.0].clone().expect("a stage is translated with its data")
    }

    /// The seed, the number of the call, and a number that no other draw of this call has.
    pub fn next_draw(&self) -> Result<[u64; 3]> {
        let input = self.state.borrow().input_names.iter().position(|name| name == DRAW);
        let draw = self.known(ValueId(input.ok_or_else(|| invalid!("there is no seed to draw from"))?))?;
        let place = self.state.borrow().stage.unwrap_or(0) * MOST_STEPS + self.steps.get();
        Ok([draw.integer(0) as u64, draw.integer(1) as u64, place as u64])
    }

    pub fn output(&self, output: &Crossing, mut id: ValueId) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        if let Some(port) = &output.port {
            let ty = state.function.ty(id);
            ensure!(
                ty.dtype == port.dtype,
                "output `{}` is declared as {port}, but the graph gives {ty}",
                port.name.escape_debug()
            );
        }
        if !state.makers.contains_key(&id) || state.function.body.outputs.contains(&id) {
            let copy = state.prepare(OpKind::Identity, args![x = id])?;
            id = state.place(copy)[0];
        }
        state.function[id].name = output.identifier.clone();
        state.function.body.outputs.push(id);
        Ok(())
    }

    pub fn finish(self) -> Translation {
        let State { function, deciding, .. } = self.state.into_inner();
        Translation::Done { function, deciding: deciding.into_iter().collect() }
    }

    pub fn lacked_data(&self) -> bool {
        self.lacked_data.get()
    }

    pub fn needs_stages(&self) -> bool {
        self.needs_stages.get()
    }

    pub fn record_types(&self) {
        self.types.replace(Some(Types::new()));
    }

    pub fn note_types(&self, node: &schema::Node, results: &[Item]) {
        if let Some(types) = &mut *self.types.borrow_mut() {
            types.insert(
                address(node),
                results.iter().map(|item| Some(self.ty(item.tensor().ok()?))).collect(),
            );
        }
    }

    pub fn recorded_types(&self) -> Types {
        self.types.take().unwrap_or_default()
    }

    /// Ascribes the ops that follow to a node of the file.
    pub fn enter(&self, node: &str) {
        self.state.borrow_mut().origin.scope = Some(node.into());
    }

    /// Counts work toward the limit on unrolling.
    pub fn step(&self) -> Result<()> {
        self.steps.set(self.steps.get() + 1);
        ensure!(
            self.steps.get() <= MOST_STEPS,
            "the graph unrolls to more than {MOST_STEPS} steps, which is the limit"
        );
        Ok(())
    }

    /// Names a computed value after the first value of the file that it stands for.
    pub fn name(&self, id: ValueId, name: &str) {
        let state = &mut *self.state.borrow_mut();
        if id.0 >= state.input_names.len() && state.named.insert(id) {
            state.function[id].name = state.names.claim(name);
        }
    }

    pub fn ty(&self, id: ValueId) -> TensorType {
        self.state.borrow().function.ty(id).clone()
    }

    pub fn constant_of(&self, id: ValueId) -> Option<Tensor> {
        let state = &mut *self.state.borrow_mut();
        state.expand(id);
        state.function.constant(id).cloned()
    }

    pub fn tensor(&self, tensor: Tensor) -> Value<'_> {
        self.value(self.state.borrow_mut().constant(Literal::Tensor(tensor)))
    }

    /// A constant whose element at each row-major position is given by `element`.
    pub fn table(
        &self,
        dtype: DType,
        shape: &[usize],
        element: impl FnMut(usize) -> f64,
    ) -> Result<Value<'_>> {
        Ok(self.tensor(Tensor::from_numbers(
            TensorType::new(dtype, shape),
            (0..made_count(shape)?).map(element),
        )))
    }

    pub fn op(&self, kind: OpKind, args: Vec<(&str, Arg)>) -> Result<Value<'_>> {
        Ok(self.op_with_results(kind, args)?[0])
    }

    pub fn op_with_results(&self, kind: OpKind, args: Vec<(&str, Arg)>) -> Result<Vec<Value<'_>>> {
        self.step()?;
        let state = &mut *self.state.borrow_mut();
        let op = state.prepare(kind, args)?;
        let results = match state.folded(&op)? {
            Some(tensors) => {
                tensors.into_iter().map(|tensor| state.constant(Literal::Tensor(tensor))).collect()
            }
            None => state.place(op),
        };
        Ok(results.into_iter().map(|id| self.value(id)).collect())
    }

    /// An op on constants that is to stay an op, as a compressed weight is.
    pub fn unfolded(&self, kind: OpKind, args: Vec<(&str, Arg)>) -> Result<Value<'_>> {
        let state = &mut *self.state.borrow_mut();
        let op = state.prepare(kind, args)?;
        Ok(self.value(state.place(op)[0]))
    }

    /// An op of one operand, which all who ask for it share.
    pub fn once(&self, kind: OpKind, x: ValueId) -> Result<Value<'_>> {
        if let Some(&result) = self.state.borrow().shared.get(&(kind, x)) {
            return Ok(self.value(result));
        }
        let result = self.op(kind, args![x = x])?;
        self.state.borrow_mut().shared.insert((kind, x), result.id);
        Ok(result)
    }

    pub fn is_made_by(&self, id: ValueId, kind: OpKind) -> bool {
        let state = self.state.borrow();
        state.makers.get(&id).is_some_and(|&maker| state.function.body.ops[maker].kind == kind)
    }

    pub fn remember_rounded(&self, rounded: Rounded, floats: ValueId) {
        self.state.borrow_mut().unrounded.insert(rounded, floats);
    }

    pub fn unrounded(&self, rounded: Rounded) -> Option<Value<'_>> {
        self.state.borrow().unrounded.get(&rounded).map(|&floats| self.value(floats))
    }

    /// The floats that a quantised constant stands for. They are not worked out unless something reads them.
    pub fn dequantized(&self, stored: Quantized) -> Value<'_> {
        let state = &mut *self.state.borrow_mut();
        let id = state.add("const", stored.ty());
        state.quantized.insert(id, stored);
        self.value(id)
    }

    pub fn quantized(&self, id: ValueId) -> Option<Quantized> {
        self.state.borrow().quantized.get(&id).cloned()
    }

    /// Whether a value depends on no input that is too large to specialise on.
    pub fn is_knowable(&self, id: ValueId) -> bool {
        let state = self.state.borrow();
        self.works_out_anything || state.large_input(&state.ancestry(id).1).is_none()
    }

    /// The elements of a value that decides a shape or a branch. If they depend on inputs, they are worked out
    /// from the data, and the translation holds for that data only.
    pub fn known(&self, id: ValueId) -> Result<Tensor> {
        if let Some(constant) = self.constant_of(id) {
            return Ok(constant);
        }
        let state = &mut *self.state.borrow_mut();
        let (ops, inputs) = state.ancestry(id);
        let has_product = || ops.iter().any(|&op| state.function.body.ops[op].kind.is(Class::Product));
        let is_work = state.large_input(&inputs).is_some() || (!inputs.is_empty() && has_product());
        if is_work && !self.works_out_anything {
            self.needs_stages.set(true);
            bail!("a shape or a branch here depends on what the graph computes");
        }
        if let Some(&input) = inputs.iter().find(|&&input| state.known[input].is_none()) {
            self.lacked_data.set(true);
            bail!(
                "a shape or a branch here depends on the values of input `{}`; give them with {}",
                state.input_names[input],
                Setting::new("samples")
            );
        }
        state.deciding.extend(inputs);
        state.known.resize(state.function.values.len(), None);
        for op in ops.into_iter().map(|position| &state.function.body.ops[position]) {
            let call = Call::with_values(&state.function, op, &state.known);
            let results = call.evaluate().in_op(&state.function, op)?;
            for (result, tensor) in op.results.iter().zip(results) {
                state.known[result.0] = Some(tensor);
            }
        }
        Ok(state.known[id.0]
            .as_ref()
            .expect("its ops have just run")
            .cast(state.function.ty(id).dtype)
            .kept())
    }
}

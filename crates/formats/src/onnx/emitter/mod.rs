//! The MIL function under construction. An op on constants is evaluated at once, so a shape is a constant
//! by the time that a later node asks for it.

mod deciding;
mod training;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use anekit_mil::ops::Call;
use anekit_mil::{
    Arg, DType, Function, Literal, Op, OpKind, Origin, Result, Tensor, TensorType, ValueId, args, derived,
    ensure,
};

use super::division::{Types, address};
use super::node::Item;
use super::part::Crossing;
use super::ports::Names;
use super::value::Value;
use super::weights::Quantized;
use super::{Translation, schema};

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
    training: Option<training::Training>,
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
            training: None,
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
}

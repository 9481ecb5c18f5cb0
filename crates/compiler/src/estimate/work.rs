//! What each op asks of the engine, whatever the chip.

use std::collections::{HashMap, HashSet};

use anekit_mil::device::Layout;
use anekit_mil::ops::{Call, Class};
use anekit_mil::{Function, Literal, Op, OpKind, TensorType, ValueId};

use super::fusion::{Role, roles};

/// The on-chip memory that Apple's compiler plans with, on every Mac.
const WORKING_SET_BYTES: f64 = 2.0 * 1024.0 * 1024.0;
/// On the chip a row is padded to 16 bytes: the M6's times are linear in the elements at widths of 40, 48 and 56.
const ROW_ELEMENTS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// The hardware tasks of the op's pass. A view has none, nor has an op that is a part of another's pass.
    pub tasks: usize,
    /// How many matrices after the first a product of two run-time operands has.
    pub further_heads: usize,
    pub macs: f64,
    /// How many positions each weight is applied to. Without weights, the positions of a channel.
    pub positions: f64,
    pub has_int8_activations: bool,
    pub is_dense_3x3: bool,
    /// Elements that the elementwise and reduction unit reads, counted for each time that it does.
    pub elements: f64,
    /// The results of a reduction, each of which must be started and finished.
    pub reductions: f64,
    /// How many constants are read, and the bits that each takes in memory.
    pub weights: f64,
    pub weight_bits: f64,
    /// The weights are integers with a scale, which not every chip streams as they are.
    pub has_integer_weights: bool,
    /// An earlier op of the program has read the same constants.
    pub repeats_weights: bool,
    /// Each core's share of the weights is near a multiple of 1 MiB, where streaming slows.
    pub is_in_notch: bool,
    /// The size of a product's input, which must share the chip's memory with its weights.
    pub input_bytes: f64,
    /// Activations that cross to or from memory: ports, and values too large to stay on the chip.
    pub activation_bytes: f64,
    /// Whether the published timings cover ops of this kind well.
    pub is_measured_kind: bool,
}

impl Work {
    pub fn weight_bytes(&self) -> f64 {
        self.weights * self.weight_bits / 8.0
    }
}

/// The work of each of `ops`, run as one program that returns `outputs`.
pub fn work(function: &Function, ops: &[&Op], outputs: &[ValueId]) -> Vec<Work> {
    let mut counter = Counter {
        function,
        works: Vec::new(),
        origins: HashMap::new(),
        makers: HashMap::new(),
        seen_inputs: HashSet::new(),
        seen_weights: HashSet::new(),
    };
    for (op, role) in ops.iter().zip(roles(function, ops, outputs)) {
        counter.add(op, role);
        op.results.iter().filter(|result| outputs.contains(result)).for_each(|&port| counter.write(port));
    }
    counter.works
}

/// Where a value's elements are to be had.
#[derive(Clone, Copy)]
enum Origin {
    Constant,
    Port(ValueId),
    /// The index of the op whose pass makes them.
    Pass(usize),
}

#[derive(PartialEq, Eq, Hash)]
enum Storage<'a> {
    Memory(usize),
    File(&'a str, u64),
    Value(ValueId),
}

struct Counter<'a> {
    function: &'a Function,
    works: Vec<Work>,
    origins: HashMap<ValueId, Origin>,
    makers: HashMap<ValueId, &'a Op>,
    seen_inputs: HashSet<ValueId>,
    seen_weights: HashSet<Storage<'a>>,
}

impl<'a> Counter<'a> {
    fn add(&mut self, op: &'a Op, role: Role) {
        let nothing = Work { is_measured_kind: true, ..Work::default() };
        let (work, origin) = match role {
            Role::Constant => (nothing, Origin::Constant),
            Role::Free(operand) => (nothing, self.origin(operand)),
            Role::Pass { tasks, chained } => (self.pass(op, tasks, chained), Origin::Pass(self.works.len())),
        };
        self.works.push(work);
        for &result in &op.results {
            self.origins.insert(result, origin);
            self.makers.insert(result, op);
        }
    }

    fn pass(&mut self, op: &Op, tasks: usize, chained: Option<ValueId>) -> Work {
        let (constants, variables): (Vec<_>, Vec<_>) =
            op.operands().partition(|&value| matches!(self.origin(value), Origin::Constant));
        let macs = Call::new(self.function, op).macs() as f64;
        let weight =
            ["weight", "y", "x"].iter().filter_map(|name| op.arg(name)).find(|id| constants.contains(id));
        let mut work = match weight {
            _ if macs == 0.0 => self.planar(op, tasks, chained, &constants),
            Some(weight) => self.product(op, macs, weight, variables[0]),
            None => self.run_time_product(op, macs, variables[0]),
        };
        work.tasks = tasks;
        for value in variables.into_iter().filter(|&value| Some(value) != chained) {
            work.activation_bytes += self.read(value, &work);
        }
        if work.elements > 0.0 {
            work.activation_bytes += op.results.iter().map(|&result| self.spilled_bytes(result)).sum::<f64>();
        }
        work
    }

    /// The bytes that `reader` takes from memory for one operand.
    fn read(&mut self, value: ValueId, reader: &Work) -> f64 {
        match self.origin(value) {
            Origin::Port(port) if self.seen_inputs.insert(value) => {
                self.port_bytes(port) * self.count(value) / self.count(port).max(1.0)
            }
            // Long chains of large convolutions run at the peak rate, so they must be tiled on the chip.
            Origin::Pass(index) if self.works[index].elements == 0.0 && reader.elements == 0.0 => 0.0,
            _ => self.spilled_bytes(value),
        }
    }

    /// Charges an output to the pass that makes it, unless that pass writes to memory anyway.
    fn write(&mut self, port: ValueId) {
        let index = match self.origin(port) {
            Origin::Pass(index) => index,
            _ => self.works.len() - 1,
        };
        if self.works[index].elements == 0.0 || self.spilled_bytes(port) == 0.0 {
            self.works[index].activation_bytes += self.port_bytes(port);
        }
    }

    fn product(&mut self, op: &Op, macs: f64, weight: ValueId, input: ValueId) -> Work {
        let call = Call::new(self.function, op);
        let shape = &self.function.ty(weight).shape;
        let weights = self.count(weight);
        let is_matrix_on_right = op.kind == OpKind::Matmul && !call.flag("transpose_y").unwrap_or(false);
        let outputs = if is_matrix_on_right { shape.last() } else { shape.first() }.copied().unwrap_or(1);
        let is_unstrided = || call.integers_or("strides", vec![1, 1]).is_ok_and(|strides| strides == [1, 1]);
        let has_integer_weights = self.is_made_by(weight, OpKind::ConstexprAffineDequantize)
            || self.is_made_by(weight, OpKind::ConstexprBlockwiseShiftScale);
        // Convolutions gain from int8 weights, but the only timings of a matmul by them are those of fp16.
        let is_expanded_first = has_integer_weights && op.kind == OpKind::Matmul;
        Work {
            macs,
            positions: macs / weights.max(1.0),
            has_int8_activations: self.is_dequantized(input),
            is_dense_3x3: op.kind == OpKind::Conv
                && matches!(shape[..], [_, inputs, 3, 3] if inputs > 1)
                && is_unstrided(),
            weights,
            weight_bits: if is_expanded_first { 16.0 } else { self.stored_bits(weight) },
            has_integer_weights,
            repeats_weights: !self.seen_weights.insert(self.storage(weight)),
            is_in_notch: is_in_notch(outputs, weights as usize / outputs.max(1)),
            input_bytes: 2.0 * self.count(input),
            is_measured_kind: true,
            ..Work::default()
        }
    }

    fn run_time_product(&self, op: &Op, macs: f64, first: ValueId) -> Work {
        // The second operand is first rearranged into the form of weights.
        let elements = self.count(op.arg("weight").or(op.arg("y")).unwrap_or(first));
        let shape = &self.function.ty(op.results[0]).shape;
        let heads = if op.kind == OpKind::Matmul { shape.iter().rev().skip(2).product() } else { 1_usize };
        let further_heads = heads.saturating_sub(1);
        Work { further_heads, macs, positions: macs / elements, elements, ..Work::default() }
    }

    fn planar(&mut self, op: &Op, tasks: usize, chained: Option<ValueId>, constants: &[ValueId]) -> Work {
        let result = op.results[0];
        let variables = op.operands().filter(|value| !constants.contains(value));
        let largest = variables.chain([result]).max_by_key(|&value| self.padded_count(value) as usize);
        let plane = if op.kind.is(Class::Slice) { result } else { largest.unwrap_or(result) };
        let reads = match op.kind.class() {
            Some(Class::Normalization { passes }) => usize::from(passes),
            // One reader serves the operands in turn, and each further task goes over the plane again.
            Some(Class::Elementwise) => {
                let is_read =
                    |&value: &ValueId| !constants.contains(&value) || self.count(value) == self.count(plane);
                let operands = op.operands().filter(is_read).count() - usize::from(chained.is_some());
                operands.max(1) + tasks - 1
            }
            _ => 1,
        };
        let shape = self.function[plane].ty.tensor().map_or(&[][..], |ty| &ty.shape);
        let table = constants.iter().max_by_key(|&&value| self.count(value) as usize);
        Work {
            positions: shape.iter().rev().take(2).product::<usize>() as f64,
            elements: reads as f64 * self.padded_count(plane),
            reductions: if op.kind.is(Class::Reduction) { self.count(result) } else { 0.0 },
            weights: constants.iter().map(|&value| self.count(value)).sum(),
            weight_bits: 16.0,
            repeats_weights: table.is_some_and(|&value| !self.seen_weights.insert(self.storage(value))),
            ..Work::default()
        }
    }

    fn origin(&self, value: ValueId) -> Origin {
        match self.origins.get(&value) {
            Some(&origin) => origin,
            None if self.function[value].constant.is_some() => Origin::Constant,
            None => Origin::Port(value),
        }
    }

    fn is_made_by(&self, value: ValueId, kind: OpKind) -> bool {
        self.makers.get(&value).is_some_and(|op| op.kind == kind)
    }

    fn is_dequantized(&self, value: ValueId) -> bool {
        match self.makers.get(&value) {
            Some(op) if op.kind.is(Class::Reshape) || op.kind.is(Class::Slice) => {
                op.arg("x").is_some_and(|x| self.is_dequantized(x))
            }
            _ => self.is_made_by(value, OpKind::Dequantize),
        }
    }

    /// The bits of a weight in memory, with its share of any tables, masks and scales.
    fn stored_bits(&self, weight: ValueId) -> f64 {
        match self.makers.get(&weight) {
            Some(op) if op.kind.is(Class::Weight) => {
                (self.packed_bits(weight) / self.count(weight)).min(16.0)
            }
            _ => 16.0,
        }
    }

    fn packed_bits(&self, value: ValueId) -> f64 {
        match self.makers.get(&value) {
            Some(op) if op.kind.is(Class::Weight) => op.operands().map(|part| self.packed_bits(part)).sum(),
            _ => self.function[value].ty.tensor().map_or(0, |ty| ty.count() * ty.dtype.bits()) as f64,
        }
    }

    fn storage(&self, value: ValueId) -> Storage<'a> {
        match (&self.function[value].constant, self.makers.get(&value)) {
            (Some(Literal::Tensor(tensor)), _) => Storage::Memory(tensor.identity().0),
            (Some(Literal::Blob(blob)), _) => Storage::File(&blob.path, blob.offset),
            (_, Some(op)) => {
                let largest = op.operands().max_by_key(|&operand| self.count(operand) as usize);
                largest.map_or(Storage::Value(value), |operand| self.storage(operand))
            }
            _ => Storage::Value(value),
        }
    }

    fn count(&self, value: ValueId) -> f64 {
        self.function[value].ty.tensor().map_or(0, TensorType::count) as f64
    }

    /// The elements of a value on the chip, with the padding of its rows.
    fn padded_count(&self, value: ValueId) -> f64 {
        let padded = |ty: &TensorType| ty.rows() * ty.width().next_multiple_of(ROW_ELEMENTS);
        self.function[value].ty.tensor().map_or(0, padded) as f64
    }

    fn port_bytes(&self, value: ValueId) -> f64 {
        let row = |ty: &TensorType| ty.dtype.bytes(ty.width()).next_multiple_of(Layout::ROW_ALIGNMENT);
        self.function[value].ty.tensor().map_or(0, |ty| ty.rows() * row(ty)) as f64
    }

    fn spilled_bytes(&self, value: ValueId) -> f64 {
        let bytes = 2.0 * self.padded_count(value);
        if bytes > WORKING_SET_BYTES { bytes } else { 0.0 }
    }
}

/// Whether a core's share of an fp16 matrix is within 16 KiB of a multiple of 1 MiB.
pub fn is_in_notch(outputs: usize, inputs: usize) -> bool {
    const CORES: usize = 16;
    const PERIOD: usize = 1 << 20;
    const MARGIN: usize = 16 << 10;
    let core_bytes = outputs.div_ceil(CORES) * inputs * 2;
    core_bytes + MARGIN >= PERIOD && (core_bytes + MARGIN) % PERIOD <= 2 * MARGIN
}

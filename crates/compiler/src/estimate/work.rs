//! What each op asks of the engine, whatever the chip.

use std::collections::{HashMap, HashSet};

use anekit_mil::device::Layout;
use anekit_mil::ops::{Call, Class};
use anekit_mil::{DType, Function, Literal, Op, OpKind, TensorType, ValueId};

/// The on-chip memory that Apple's compiler plans with, on every Mac.
const WORKING_SET_BYTES: f64 = 2.0 * 1024.0 * 1024.0;
/// A product's pass also applies a scale, a bias and an activation.
const MOST_FUSED: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Whether the op is a pass of its own, and not a view or a part of another's.
    pub is_pass: bool,
    pub macs: f64,
    /// How many positions each weight is applied to.
    pub positions: f64,
    pub has_int8_activations: bool,
    pub is_dense_3x3: bool,
    /// Elements through the elementwise and reduction unit, counted for each time that they pass.
    pub elements: f64,
    /// How many constants are read, and the bits that each takes in memory.
    pub weights: f64,
    pub weight_bits: f64,
    /// An earlier op of the program has read the same constants.
    pub repeats_weights: bool,
    /// Each core's share of the weights is near a multiple of 1 MiB, where streaming slows.
    pub is_in_notch: bool,
    /// The size of a product's input, which must share the chip's memory with its weights.
    pub input_bytes: f64,
    /// Activations that cross to or from memory: ports, and values too large to stay on the chip.
    pub activation_bytes: f64,
    /// Whether the published timings cover ops of this kind.
    pub is_measured_kind: bool,
}

impl Work {
    pub fn weight_bytes(&self) -> f64 {
        self.weights * self.weight_bits / 8.0
    }
}

pub(super) fn is_free(kind: OpKind) -> bool {
    kind.is(Class::Reshape) || kind.is(Class::Weight) || kind == OpKind::Const
}

fn is_table_or_sparse(kind: OpKind) -> bool {
    matches!(
        kind,
        OpKind::ConstexprLutToDense
            | OpKind::ConstexprLutToSparse
            | OpKind::ConstexprSparseToDense
            | OpKind::ConstexprSparseBlockwiseShiftScale
    )
}

/// The work of each of `ops`, run as one program that returns `outputs`.
pub fn work(function: &Function, ops: &[&Op], outputs: &[ValueId]) -> Vec<Work> {
    let mut counter = Counter {
        function,
        outputs: outputs.iter().copied().collect(),
        readers: HashMap::new(),
        made: HashMap::new(),
        seen_inputs: HashSet::new(),
        seen_weights: HashSet::new(),
    };
    ops.iter().flat_map(|op| op.operands()).for_each(|value| *counter.readers.entry(value).or_default() += 1);
    ops.iter().map(|op| counter.op(op)).collect()
}

/// How a value came to be.
#[derive(Clone, Copy)]
enum Made<'a> {
    /// By a product with constant weights, and this many ops fused into it.
    Product(usize),
    /// By expanding compressed constants.
    Weights(&'a Op),
    FromInt8,
    Otherwise,
}

#[derive(PartialEq, Eq, Hash)]
enum Storage<'a> {
    Memory(usize),
    File(&'a str, u64),
    Value(ValueId),
}

struct Counter<'a> {
    function: &'a Function,
    outputs: HashSet<ValueId>,
    readers: HashMap<ValueId, usize>,
    made: HashMap<ValueId, Made<'a>>,
    seen_inputs: HashSet<ValueId>,
    seen_weights: HashSet<Storage<'a>>,
}

impl<'a> Counter<'a> {
    fn op(&mut self, op: &'a Op) -> Work {
        let (constants, variables): (Vec<_>, Vec<_>) =
            op.operands().partition(|&value| self.is_constant(value));
        let Some(&result) = op.results.first() else { return Work::default() };
        if variables.is_empty() {
            self.made.insert(result, Made::Weights(op));
            return Work::default();
        }
        let first = self.made.get(&variables[0]).copied();
        let macs = Call::new(self.function, op).macs() as f64;
        let (mut work, made) = match (op.kind, first) {
            _ if macs > 0.0 => self.product(op, macs, &constants, &variables),
            (OpKind::Dequantize, _) => (Work::default(), Made::FromInt8),
            (kind, _)
                if is_free(kind) || matches!(kind, OpKind::Cast | OpKind::Quantize) || self.is_view(op) =>
            {
                (Work::default(), first.unwrap_or(Made::Otherwise))
            }
            (_, Some(Made::Product(fused))) if fused < MOST_FUSED && self.can_fuse(op, &variables) => {
                (Work::default(), Made::Product(fused + 1))
            }
            _ => (self.planar(op, &constants, &variables), Made::Otherwise),
        };
        for &value in &variables {
            work.activation_bytes += match self.made.get(&value) {
                None if self.seen_inputs.insert(value) => self.port_bytes(value),
                None | Some(Made::Otherwise) if work.is_pass => self.spilled_bytes(value),
                // Long chains of large convolutions run at the peak rate, so they must be tiled on the chip.
                _ if work.elements > 0.0 => self.spilled_bytes(value),
                _ => 0.0,
            };
        }
        for &result in &op.results {
            self.made.insert(result, made);
            work.activation_bytes += match self.outputs.contains(&result) {
                true => self.port_bytes(result),
                false if work.elements > 0.0 => self.spilled_bytes(result),
                false => 0.0,
            };
        }
        work.is_measured_kind |= !work.is_pass;
        work
    }

    fn product(
        &mut self,
        op: &Op,
        macs: f64,
        constants: &[ValueId],
        variables: &[ValueId],
    ) -> (Work, Made<'a>) {
        let weight =
            ["weight", "y", "x"].iter().filter_map(|name| op.arg(name)).find(|id| constants.contains(id));
        let Some(weight) = weight else {
            // The second operand is first rearranged into the form of weights.
            let elements = self.count(op.arg("weight").or(op.arg("y")).unwrap_or(variables[0]));
            let work = Work { is_pass: true, macs, positions: macs / elements, elements, ..Work::default() };
            return (work, Made::Otherwise);
        };
        let shape = &self.function.ty(weight).shape;
        let weights = self.count(weight);
        let is_matrix_on_right =
            op.kind == OpKind::Matmul && !Call::new(self.function, op).flag("transpose_y").unwrap_or(false);
        let outputs = if is_matrix_on_right { shape.last() } else { shape.first() }.copied().unwrap_or(1);

        let is_unstrided = || {
            Call::new(self.function, op)
                .integers_or("strides", vec![1, 1])
                .is_ok_and(|strides| strides == [1, 1])
        };
        let work = Work {
            is_pass: true,
            macs,
            positions: macs / weights.max(1.0),
            has_int8_activations: matches!(self.made.get(&variables[0]), Some(Made::FromInt8)),
            is_dense_3x3: op.kind == OpKind::Conv
                && matches!(shape[..], [_, inputs, 3, 3] if inputs > 1)
                && is_unstrided(),
            weights,
            weight_bits: self.streamed_bits(weight),
            repeats_weights: !self.seen_weights.insert(self.storage(weight)),
            is_in_notch: is_in_notch(outputs, weights as usize / outputs.max(1)),
            input_bytes: 2.0 * self.count(variables[0]),
            is_measured_kind: true,
            ..Work::default()
        };
        (work, Made::Product(0))
    }

    fn planar(&self, op: &Op, constants: &[ValueId], variables: &[ValueId]) -> Work {
        let passes = match op.kind.class() {
            Some(Class::Normalization { passes }) => f64::from(passes),
            _ => 1.0,
        };
        let sizes = variables.iter().chain(&op.results).map(|&value| self.padded_count(value));
        let elements = if op.kind.is(Class::Slice) {
            self.padded_count(op.results[0])
        } else {
            sizes.fold(0.0, f64::max)
        };
        let weights = constants.iter().map(|&value| self.count(value)).sum();
        Work { is_pass: true, elements: passes * elements, weights, weight_bits: 16.0, ..Work::default() }
    }

    /// Whole rows can be addressed in place, so only a cut or a join along the width moves data.
    fn is_view(&self, op: &Op) -> bool {
        let width = |value| self.function[value].ty.tensor().map(TensorType::width);
        let source = op.arg("x").or(op.arg("values"));
        (op.kind.is(Class::Slice) || matches!(op.kind, OpKind::Concat | OpKind::Split))
            && source.is_some_and(|source| width(source) == width(op.results[0]))
    }

    fn can_fuse(&self, op: &Op, variables: &[ValueId]) -> bool {
        let mixes_elements = match op.kind.class() {
            Some(Class::Normalization { .. } | Class::Pooling) => true,
            _ => matches!(
                op.kind,
                OpKind::Transpose
                    | OpKind::Reverse
                    | OpKind::Cumsum
                    | OpKind::ReduceL1Norm
                    | OpKind::ReduceL2Norm
            ),
        };
        matches!(*variables, [x] if self.readers[&x] == 1 && self.count(x) == self.count(op.results[0]))
            && !mixes_elements
    }

    fn is_constant(&self, value: ValueId) -> bool {
        self.function[value].constant.is_some() || matches!(self.made.get(&value), Some(Made::Weights(_)))
    }

    /// The bits of a weight in memory. Reports agree on a gain only for tables and sparse weights.
    fn streamed_bits(&self, weight: ValueId) -> f64 {
        match self.made.get(&weight) {
            Some(Made::Weights(op)) if is_table_or_sparse(op.kind) => {
                let types = op.operands().filter_map(|operand| self.function[operand].ty.tensor());
                let bits: usize = types.map(|ty| ty.count() * ty.dtype.bits()).sum();
                (bits as f64 / self.count(weight)).min(16.0)
            }
            _ => 16.0,
        }
    }

    fn storage(&self, value: ValueId) -> Storage<'a> {
        match (&self.function[value].constant, self.made.get(&value)) {
            (Some(Literal::Tensor(tensor)), _) => Storage::Memory(tensor.identity().0),
            (Some(Literal::Blob(blob)), _) => Storage::File(&blob.path, blob.offset),
            (_, Some(Made::Weights(op))) => {
                let largest = op.operands().max_by_key(|&operand| self.count(operand) as usize);
                largest.map_or(Storage::Value(value), |operand| self.storage(operand))
            }
            _ => Storage::Value(value),
        }
    }

    fn count(&self, value: ValueId) -> f64 {
        self.function[value].ty.tensor().map_or(0, TensorType::count) as f64
    }

    /// The elements of a value with the padding of its rows.
    fn padded_count(&self, value: ValueId) -> f64 {
        let padded = |ty: &TensorType| ty.rows() * ty.width().next_multiple_of(Layout::ROW_ALIGNMENT / 2);
        self.function[value].ty.tensor().map_or(0, padded) as f64
    }

    fn port_bytes(&self, value: ValueId) -> f64 {
        let dtype = self.function[value].ty.tensor().map_or(DType::Fp16, |ty| ty.dtype);
        self.padded_count(value) * dtype.bits() as f64 / 8.0
    }

    fn spilled_bytes(&self, value: ValueId) -> f64 {
        Some(2.0 * self.padded_count(value)).filter(|&bytes| bytes > WORKING_SET_BYTES).unwrap_or(0.0)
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

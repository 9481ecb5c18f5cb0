//! Which ops Apple's compiler puts into one pass over the data, and how many hardware tasks each pass takes.
//!
//! The counts are those that mil-hwx-compiler read from programs compiled for the M1 and the M2; the tests hold
//! its table. That elementwise ops pair up, and take a product's result as it is made, is from 751K's study of the M6.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::{Call, Class};
use anekit_mil::{Function, Op, OpKind, TensorType, ValueId};

/// What becomes of one op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It makes a constant.
    Constant,
    /// Its result is this operand in another guise: a view of it, or the work of a neighbouring pass.
    Free(ValueId),
    Pass {
        tasks: usize,
        /// An operand that comes straight from a product, without being stored.
        chained: Option<ValueId>,
    },
}

/// The part of the engine that a value comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unit {
    Port,
    Product { has_constant_weights: bool },
    Reduction,
    Elementwise,
    Other,
}

impl Unit {
    fn is_product(self) -> bool {
        matches!(self, Self::Product { .. })
    }

    /// How many one-input ops can follow in the same pass.
    fn room(self) -> usize {
        match self {
            // A scale, a bias and an activation.
            Self::Product { .. } => 3,
            // A norm's epsilon and its root.
            Self::Reduction => 2,
            Self::Elementwise => 1,
            Self::Port | Self::Other => 0,
        }
    }
}

#[derive(Clone, Copy)]
struct Source {
    unit: Unit,
    /// How many ops have joined the pass that made the value.
    joined: usize,
    has_activation: bool,
    /// The whole value goes to one op and nowhere else, so it need not be stored.
    is_private: bool,
}

impl Source {
    fn new(unit: Unit) -> Self {
        Self { unit, joined: 0, has_activation: false, is_private: true }
    }
}

/// An elementwise op that has one run-time operand.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OneInput {
    ByScalar,
    ByChannel,
    Clamp,
    /// A function that is looked up in a table.
    Table,
}

/// The role of each of `ops`, run as one program that returns `outputs`.
pub fn roles(function: &Function, ops: &[&Op], outputs: &[ValueId]) -> Vec<Role> {
    let mut readers: HashMap<_, Vec<_>> = HashMap::new();
    for &op in ops {
        for value in op.operands().collect::<HashSet<_>>() {
            readers.entry(value).or_default().push(op.kind);
        }
    }
    outputs.iter().for_each(|output| drop(readers.remove(output)));
    let sole_readers = readers.into_iter().filter(|(_, kinds)| kinds.len() == 1);
    let mut fuser = Fuser {
        function,
        sole_readers: sole_readers.map(|(value, kinds)| (value, kinds[0])).collect(),
        expanded: HashSet::new(),
        sources: HashMap::new(),
        staged: HashSet::new(),
    };
    ops.iter().map(|op| fuser.place(op)).collect()
}

/// Whether an op moves no data on any device.
pub fn is_free(kind: OpKind) -> bool {
    kind.is(Class::Reshape) || kind.is(Class::Weight) || kind == OpKind::Const
}

struct Fuser<'a> {
    function: &'a Function,
    sole_readers: HashMap<ValueId, OpKind>,
    /// Constants that ops make, such as expanded weights.
    expanded: HashSet<ValueId>,
    sources: HashMap<ValueId, Source>,
    /// Values that have been brought into the multipliers' layout.
    staged: HashSet<ValueId>,
}

impl Fuser<'_> {
    fn place(&mut self, op: &Op) -> Role {
        let variables: Vec<_> = op.operands().filter(|&value| !self.is_constant(value)).collect();
        if variables.is_empty() || op.results.is_empty() {
            self.expanded.extend(&op.results);
            return Role::Constant;
        }
        let (role, source) = match self.without_a_pass(op, &variables) {
            Some(source) => (Role::Free(variables[0]), source),
            None => {
                let (tasks, unit) = self.tasks(op, &variables);
                (Role::Pass { tasks, chained: self.chained(op, &variables) }, Source::new(unit))
            }
        };
        for &result in &op.results {
            let is_private = source.is_private && self.sole_readers.contains_key(&result);
            self.sources.insert(result, Source { is_private, ..source });
        }
        role
    }

    /// Where the result comes from, if the op needs no pass of its own.
    fn without_a_pass(&self, op: &Op, variables: &[ValueId]) -> Option<Source> {
        let source = self.source(variables[0]);
        if is_free(op.kind) || matches!(op.kind, OpKind::Cast | OpKind::Quantize | OpKind::Dequantize) {
            return Some(source);
        }
        if self.is_view(op) {
            return Some(Source { is_private: false, ..source });
        }
        let step = self.one_input(op, variables);
        if let Some(joined) = step.and_then(|step| join(source, step)) {
            return Some(joined);
        }
        // A reduction can square or clamp its operand as it reads it.
        let is_square =
            op.kind == OpKind::Square || (op.kind == OpKind::Mul && matches!(*variables, [x, y] if x == y));
        let is_simple = is_square || matches!(step, Some(OneInput::ByScalar | OneInput::Clamp));
        let is_reduced = self.sole_readers.get(&op.results[0]).is_some_and(|kind| kind.is(Class::Reduction));
        (is_simple && is_reduced).then_some(source)
    }

    fn tasks(&mut self, op: &Op, variables: &[ValueId]) -> (usize, Unit) {
        let follows_product = self.source(variables[0]).unit.is_product();
        if Call::new(self.function, op).macs() > 0 {
            let needs_staging = !follows_product && self.staged.insert(variables[0]);
            return (
                1 + usize::from(needs_staging),
                Unit::Product { has_constant_weights: variables.len() == 1 },
            );
        }
        match (op.kind, op.kind.class()) {
            (OpKind::Softmax, _) => (6 - usize::from(follows_product), Unit::Other),
            (_, Some(Class::Normalization { .. })) => (3, Unit::Other),
            (_, Some(Class::Reduction)) => (1, Unit::Reduction),
            (OpKind::Pow, _) => (3, Unit::Elementwise),
            (OpKind::RealDiv, _) => (2, Unit::Elementwise),
            (_, Some(Class::Elementwise)) => {
                let needs_staging = self.broadcasts(op) || self.meets_port_after_product(variables);
                (1 + usize::from(needs_staging), Unit::Elementwise)
            }
            _ => (1, Unit::Other),
        }
    }

    fn chained(&self, op: &Op, variables: &[ValueId]) -> Option<ValueId> {
        if !op.kind.is(Class::Elementwise) {
            return None;
        }
        variables.iter().copied().find(|&value| {
            let source = self.source(value);
            source.unit.is_product() && source.is_private
        })
    }

    fn broadcasts(&self, op: &Op) -> bool {
        let is_scalar = |value| self.is_constant(value) && self.count(value) <= 1;
        op.operands().any(|value| !is_scalar(value) && self.count(value) < self.count(op.results[0]))
    }

    /// The port must then be brought into the layout of the product's result.
    fn meets_port_after_product(&self, variables: &[ValueId]) -> bool {
        let has = |unit| variables.iter().any(|&value| self.source(value).unit == unit);
        has(Unit::Port) && has(Unit::Product { has_constant_weights: true })
    }

    fn one_input(&self, op: &Op, variables: &[ValueId]) -> Option<OneInput> {
        let [x] = *variables else { return None };
        if !op.kind.is(Class::Elementwise) || self.count(x) != self.count(op.results[0]) {
            return None;
        }
        let long_axes = |ty: &TensorType| ty.shape.iter().filter(|&&extent| extent > 1).count();
        let constants = op.operands().filter(|&value| value != x);
        let varying_axes =
            constants.filter_map(|value| self.function[value].ty.tensor()).map(long_axes).max();
        match (op.kind, varying_axes.unwrap_or(0)) {
            (OpKind::Add | OpKind::Sub | OpKind::Mul, 0) => Some(OneInput::ByScalar),
            (OpKind::Add | OpKind::Sub | OpKind::Mul | OpKind::BatchNorm, 1) => Some(OneInput::ByChannel),
            (OpKind::Relu | OpKind::Abs | OpKind::Clip | OpKind::Maximum | OpKind::Minimum, 0) => {
                Some(OneInput::Clamp)
            }
            (OpKind::Pow, _) => None,
            (_, 0) => Some(OneInput::Table),
            _ => None,
        }
    }

    /// Whole rows can be addressed in place, so only a cut or a join along the width moves data.
    fn is_view(&self, op: &Op) -> bool {
        let width = |value| self.function[value].ty.tensor().map(TensorType::width);
        let source = op.arg("x").or(op.arg("values"));
        (op.kind.is(Class::Slice) || matches!(op.kind, OpKind::Concat | OpKind::Split))
            && source.is_some_and(|source| width(source) == width(op.results[0]))
    }

    fn source(&self, value: ValueId) -> Source {
        self.sources.get(&value).copied().unwrap_or(Source::new(Unit::Port))
    }

    fn is_constant(&self, value: ValueId) -> bool {
        self.function[value].constant.is_some() || self.expanded.contains(&value)
    }

    fn count(&self, value: ValueId) -> usize {
        self.function[value].ty.tensor().map_or(0, TensorType::count)
    }
}

/// The pass that made `source`, with `step` at its end, if it can take that.
fn join(source: Source, step: OneInput) -> Option<Source> {
    let is_activation = matches!(step, OneInput::Clamp | OneInput::Table);
    let is_able = match source.unit {
        Unit::Product { .. } => !(is_activation && source.has_activation),
        Unit::Reduction => step != OneInput::ByChannel,
        _ => matches!(step, OneInput::ByScalar | OneInput::Clamp),
    };
    let has_room = source.is_private && source.joined < source.unit.room();
    let has_activation = source.has_activation || is_activation;
    (is_able && has_room).then_some(Source { joined: source.joined + 1, has_activation, ..source })
}

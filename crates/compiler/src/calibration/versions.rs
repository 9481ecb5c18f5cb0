//! A function under construction, in which each of the model's values may be held at several scales.
//!
//! Whatever is scaled is typed fp32, since a scaled constant need not fit the model's own type. On the engine a cast
//! between floats is no op at all.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{Arg, Bytes, DType, Function, Literal, Op, OpKind, Origin, Tensor, TensorType, ValueId};

use super::Scales;
use super::obstacles::is_held;

/// The largest factor that fp16 holds, as it does its inverse.
const LARGEST_FACTOR: f64 = 16384.0;

/// Scaled copies of constants, by the original and the bits of the scale, which the functions of a plan share.
pub type ScaledWeights = HashMap<((usize, TensorType), u64), Tensor>;

#[derive(Clone, Copy)]
struct Version {
    scale: f64,
    value: ValueId,
}

pub struct Versions<'a> {
    source: &'a Function,
    /// Starts with the source's values, each of which stands for itself unscaled.
    pub function: Function,
    pub scales: &'a mut Scales,
    weights: &'a mut ScaledWeights,
    compressed: HashMap<ValueId, Compressed>,
    names: HashSet<String>,
    /// A source value's versions so far, first the one that it was made as.
    known: HashMap<ValueId, Vec<Version>>,
    /// The origin of the ops that are added.
    pub origin: Origin,
}

impl<'a> Versions<'a> {
    pub fn new(source: &'a Function, scales: &'a mut Scales, weights: &'a mut ScaledWeights) -> Self {
        let mut function = source.clone();
        function.body.ops.clear();
        Self {
            source,
            function,
            scales,
            weights,
            compressed: Compressed::all(source),
            names: source.values.iter().map(|value| value.name.clone()).collect(),
            known: HashMap::new(),
            origin: Origin::default(),
        }
    }

    /// The scale that a source value was made with.
    pub fn first_scale(&self, value: ValueId) -> f64 {
        self.known.get(&value).map_or(1.0, |versions| versions[0].scale)
    }

    /// The value in which an op is to leave a source value times `scale`.
    pub fn make(&mut self, value: ValueId, scale: f64) -> ValueId {
        let made = self.variant(value, scale, DType::Fp32);
        self.known.insert(value, vec![Version { scale, value: made }]);
        made
    }

    /// A source value as the model has it.
    pub fn unscaled(&mut self, value: ValueId) -> ValueId {
        if self.known.contains_key(&value) {
            self.at(value, 1.0, self.source.ty(value).dtype);
        }
        value
    }

    /// A source value times `scale`, as `dtype`.
    pub fn at(&mut self, value: ValueId, scale: f64, dtype: DType) -> ValueId {
        if let Some(tensor) = self.source.constant(value) {
            let is_same = scale == 1.0 && dtype == tensor.dtype();
            return if is_same { value } else { self.scaled_constant(tensor, scale, dtype) };
        }
        let versions = self.known.entry(value).or_insert_with(|| vec![Version { scale: 1.0, value }]);
        let is_wanted =
            |version: &&Version| version.scale == scale && self.function.ty(version.value).dtype == dtype;
        if let Some(version) = versions.iter().find(is_wanted) {
            return version.value;
        }
        let first = versions[0];
        let made = if self.function.ty(first.value).dtype != DType::Fp32 && scale != 1.0 {
            let wide = self.at(value, 1.0, DType::Fp32);
            self.multiply(value, Version { scale: 1.0, value: wide }, scale)
        } else if dtype == DType::Fp32 && scale != first.scale {
            self.multiply(value, first, scale)
        } else {
            let x = if dtype == DType::Fp32 { first.value } else { self.at(value, scale, DType::Fp32) };
            let result = self.variant(value, scale, dtype);
            self.push(OpKind::Cast, anekit_mil::args![x = x, dtype = dtype.name()], result)
        };
        self.known.entry(value).or_default().push(Version { scale, value: made });
        made
    }

    /// Takes a version to another scale: in steps that the engine can take if it holds both, and else in one.
    fn multiply(&mut self, value: ValueId, mut version: Version, scale: f64) -> ValueId {
        let peak = self.scales.observed(&self.source[value].name).map_or(0.0, |observed| observed.peak);
        let is_for_engine = is_held(peak * version.scale) && is_held(peak * scale);
        while version.scale != scale {
            let whole = scale / version.scale;
            let factor =
                if is_for_engine { whole.clamp(LARGEST_FACTOR.recip(), LARGEST_FACTOR) } else { whole };
            let next = if factor == whole { scale } else { version.scale * factor };
            let result = self.variant(value, next, DType::Fp32);
            let operands = anekit_mil::args![x = version.value, y = factor as f32];
            version = Version { scale: next, value: self.push(OpKind::Mul, operands, result) };
        }
        version.value
    }

    /// A product's constant weights times `scale`, in any type, since a product takes them as they come.
    pub fn weights(&mut self, value: ValueId, scale: f64) -> ValueId {
        if let Some(compressed) = self.compressed.get(&value) {
            if scale == 1.0 {
                return value;
            }
            let (kind, operands) = compressed.scaled(scale, DType::Fp32).definition();
            let result = self.variant(value, scale, DType::Fp32);
            return self.push(kind, operands, result);
        }
        match self.source.constant(value).map(Tensor::dtype) {
            Some(_) if scale == 1.0 => value,
            // It has the range of fp32, in half the memory.
            Some(DType::Bf16) if scale.log2().fract() == 0.0 => self.at(value, scale, DType::Bf16),
            _ => self.at(value, scale, DType::Fp32),
        }
    }

    pub fn is_baked(&self, value: ValueId) -> bool {
        self.source.constant(value).is_some() || self.compressed.contains_key(&value)
    }

    fn scaled_constant(&mut self, tensor: &Tensor, scale: f64, dtype: DType) -> ValueId {
        let key = ((tensor.identity().0, TensorType::new(dtype, tensor.shape())), scale.to_bits());
        let scaled = self.weights.entry(key).or_insert_with(|| {
            let scaled = times(tensor, scale, dtype);
            // Without room on the disk it stays in memory, and writing the programs reports that.
            scaled.spooled().unwrap_or(scaled)
        });
        let scaled = scaled.clone();
        self.constant(Literal::Tensor(scaled))
    }

    pub fn constant(&mut self, literal: Literal) -> ValueId {
        self.function.add_value(String::new(), literal.ty(), Some(literal))
    }

    /// The value that stands for a source value times `scale`, as `dtype`.
    fn variant(&mut self, value: ValueId, scale: f64, dtype: DType) -> ValueId {
        let original = &self.source[value].name;
        let ty = self.source.ty(value);
        if scale == 1.0 && dtype == ty.dtype {
            return value;
        }
        let direction = if scale < 1.0 { "down" } else { "up" };
        let mut name = format!("{original}_{direction}{}", scale.log2().abs().round());
        // The functions of a plan share what is known by name.
        let is_another = |name: &str| {
            self.scales.originals.get(name).is_some_and(|known| (&known.0, known.1) != (original, scale))
        };
        while is_another(&name) || !self.names.insert(name.clone()) {
            name.push('_');
        }
        if let Some(observed) = self.scales.calibration.get(original) {
            self.scales.calibration.merge(&name, observed.times(scale));
        }
        self.scales.originals.insert(name.clone(), (original.clone(), scale));
        self.function.add_value(name, TensorType::new(dtype, ty.shape.clone()).into(), None)
    }

    pub fn push(&mut self, kind: OpKind, operands: Vec<(&str, Arg)>, result: ValueId) -> ValueId {
        let mut args = Vec::new();
        for (name, operand) in operands {
            match operand {
                Arg::Values(values) => args.push((name.into(), values)),
                Arg::Literal(literal) => args.push((name.into(), vec![self.constant(literal)])),
                Arg::Absent => {}
            }
        }
        self.function.body.ops.push(Op::new(kind, args, vec![result], self.origin.clone()));
        result
    }

    /// Appends `x + term`, which is a source value itself.
    pub fn shifted(&mut self, x: ValueId, term: f64, value: ValueId) {
        let result = self.make(value, 1.0);
        self.push(OpKind::Add, anekit_mil::args![x = x, y = term as f32], result);
    }

    /// A value that is none of the model's.
    pub fn scratch(&mut self, beside: ValueId, role: &str) -> ValueId {
        let mut name = format!("{}_{role}", self.source[beside].name);
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        let ty = TensorType::new(DType::Fp32, self.source.ty(beside).shape.clone());
        self.function.add_value(name, ty.into(), None)
    }
}

/// Works a piece at a time, since a whole matrix in fp32 may be very large.
fn times(tensor: &Tensor, scale: f64, dtype: DType) -> Tensor {
    const PIECE: usize = 1 << 16;
    let mut bytes = Vec::with_capacity(dtype.bytes(tensor.count()));
    for start in (0..tensor.count()).step_by(PIECE) {
        let mut numbers = vec![0.0; PIECE.min(tensor.count() - start)];
        tensor.read_f32(start, &mut numbers);
        numbers.iter_mut().for_each(|number| *number = (f64::from(*number) * scale) as f32);
        bytes.extend_from_slice(Tensor::new([numbers.len()], numbers).cast(dtype).bytes());
    }
    tensor.bytes().release();
    Tensor::from_bytes(TensorType::new(dtype, tensor.shape()), Bytes::new(bytes)).expect("the pieces fill it")
}

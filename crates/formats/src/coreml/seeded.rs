//! Stand-ins for weights whose file is missing, so that a graph can still be checked and costed.

use std::collections::{HashMap, HashSet};

use anekit_mil::{Bytes, DType, Function, Literal, Program, Result, Tensor, TensorType, ValueId, ensure};

/// The most elements that are made up for one model.
const MOST_ELEMENTS: usize = 1 << 31;

/// Replaces each weight in a missing file, and says whether there was one.
pub(super) fn fill(program: &mut Program, is_missing: impl Fn(&str) -> Result<bool>) -> Result<bool> {
    let mut wanted = Vec::new();
    let mut files = HashMap::new();
    for (index, function) in program.functions.iter().enumerate() {
        for (value, content) in function.values.iter().enumerate() {
            let Some(Literal::Blob(blob)) = &content.constant else { continue };
            if !files.contains_key(&blob.path) {
                files.insert(&blob.path, is_missing(&blob.path)?);
            }
            wanted.extend(files[&blob.path].then(|| (index, ValueId(value), blob.clone())));
        }
    }
    let distinct: HashSet<_> =
        wanted.iter().map(|(_, _, blob)| (&blob.path, blob.offset, &blob.ty)).collect();
    let total: usize = distinct.iter().map(|(_, _, ty)| ty.count()).sum();
    ensure!(
        total <= MOST_ELEMENTS,
        "{total} weights are missing, and at most {MOST_ELEMENTS} are made up; supply the weight file"
    );
    let uses: Vec<_> = program.functions.iter().map(uses).collect();
    let mut random = Random(1);
    let mut made = HashMap::new();
    for (index, value, blob) in &wanted {
        let make = || random.tensor(&blob.ty, uses[*index].get(value).copied().unwrap_or(Use::Weight));
        let tensor = made.entry((&blob.path, blob.offset, &blob.ty)).or_insert_with(make).clone();
        program.functions[*index][*value].constant = Some(Literal::Tensor(tensor));
    }
    Ok(!wanted.is_empty())
}

/// What a weight is for, as far as that limits its values.
#[derive(Clone, Copy)]
enum Use {
    Weight,
    /// Near 1, and positive.
    Gain,
    /// Brings small integers down to the size of weights.
    Scale,
    Zero,
    /// Has this many bits set.
    Mask(usize),
}

fn uses(function: &Function) -> HashMap<ValueId, Use> {
    let mut uses = HashMap::new();
    for op in function.computations() {
        let data = op
            .arg("nonzero_data")
            .or(op.arg("indices_nonzero_data"))
            .and_then(|data| function[data].ty.tensor());
        for (name, values) in &op.args {
            let role = match (name.as_str(), data) {
                ("gamma" | "variance", _) => Use::Gain,
                ("scale", _) => Use::Scale,
                ("zero_point" | "offset", _) => Use::Zero,
                ("mask" | "data_mask" | "indices_mask", Some(data)) => Use::Mask(data.count()),
                _ => continue,
            };
            uses.extend(values.iter().map(|&value| (value, role)));
        }
    }
    uses
}

/// A linear congruential generator: quick, and the same everywhere.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    fn tensor(&mut self, ty: &TensorType, role: Use) -> Tensor {
        let (centre, reach) = match role {
            Use::Gain => (1.0, 0.25),
            Use::Scale => (1e-3, 2.5e-4),
            _ if ty.rank() < 2 => (0.0, 0.1),
            _ => (0.0, (ty.shape[0] as f32 / ty.count().max(1) as f32).sqrt()),
        };
        let bytes = 0..ty.dtype.bytes(ty.count());
        let bytes: Vec<u8> = match role {
            Use::Mask(set) => {
                bytes.map(|at| ((1u16 << set.saturating_sub(8 * at).min(8)) - 1) as u8).collect()
            }
            Use::Zero => return Tensor::zeros(ty.clone()),
            _ if ty.dtype.is_float() => {
                let numbers = (0..ty.count())
                    .map(|_| centre + reach * (self.next() as f32 / (1u32 << 31) as f32 - 1.0));
                return Tensor::new(ty.shape.clone(), numbers.collect()).cast(ty.dtype);
            }
            // Wider integers are indices or counts, for which only 0 is safe.
            _ if ty.dtype.bits() > 8 || ty.dtype == DType::Bool => return Tensor::zeros(ty.clone()),
            _ => bytes.map(|_| (self.next() >> 24) as u8).collect(),
        };
        Tensor::from_bytes(ty.clone(), Bytes::new(bytes)).expect("as many bytes as the type takes")
    }
}

//! Writing keys and values to a cache.

use std::collections::HashMap;

use crate::ops::{Call, OpDef, Role, param, tensor};
use crate::{Function, Op, OpKind, Result, Tensor, TensorType, ValueId, ensure};

/// Stores the rows of `x`, `[batch, rows, width]`, in the state `cache`, `[batch, slots, width]`, and gives the
/// whole cache. `slots`, `[batch, rows]`, says where each row goes. A row whose slot is negative is padding, and
/// is not stored. Without `slots`, `x` fills the whole cache.
pub(in crate::ops) const CACHE_WRITE: OpDef = OpDef::new(
    &[param("cache", Role::WrittenState), tensor("x"), tensor("slots").optional()],
    types,
    evaluate,
);

fn types(call: &Call) -> Result<Vec<TensorType>> {
    let cache = call.float("cache")?;
    ensure!(
        cache.rank() == 3 && cache.count() > 0,
        "`cache` must be [batch, slots, width] and not empty, but is {:?}",
        cache.shape
    );
    let batch = cache.shape[0];
    let width = cache.width();
    let x = call.float("x")?;
    ensure!(
        x.rank() == 3 && x.shape[0] == batch && x.width() == width,
        "`x` must be [{batch}, rows, {width}] to fit the cache, not {:?}",
        x.shape
    );
    if !call.has("slots") {
        ensure!(x.shape == cache.shape, "without `slots`, `x` must be {:?}, not {:?}", cache.shape, x.shape);
        return Ok(vec![cache.clone()]);
    }
    let slots = call.ty("slots")?;
    ensure!(
        slots.dtype.is_integer() && slots.shape == x.shape[..2],
        "`slots` must be int32 {:?}, not {slots}",
        &x.shape[..2]
    );
    Ok(vec![cache.clone()])
}

fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let ty = call.ty("cache")?;
    let capacity = ty.shape[1];
    let width = ty.width();
    let rows = call.ty("x")?.shape[1];
    let slots =
        if call.has("slots") { cache_slots(call.tensor("slots")?, capacity)? } else { every_slot(ty) };
    let mut cache = call.numbers("cache")?;
    for (index, row) in call.numbers("x")?.chunks_exact(width).enumerate() {
        let Some(slot) = slots[index] else { continue };
        let item = index / rows;
        cache[(item * capacity + slot) * width..][..width].copy_from_slice(row);
    }
    let mut results = call.result(cache.iter().copied())?;
    results.push(Tensor::from_numbers(ty.clone(), cache));
    Ok(results)
}

/// Each row's cache slot, or `None` for padding.
pub fn cache_slots(positions: &Tensor, slots: usize) -> Result<Vec<Option<usize>>> {
    let slot = |position: i128| {
        ensure!(position < slots as i128, "position {position} is past the end of a cache of {slots}");
        Ok(usize::try_from(position).ok())
    };
    positions.integers().map(slot).collect()
}

/// The slot of each row of a write that fills a cache of this type.
pub fn every_slot(cache: &TensorType) -> Vec<Option<usize>> {
    (0..cache.shape[1]).map(Some).cycle().take(cache.rows()).collect()
}

/// The operands of a `cache_write` that names its slots.
#[derive(Clone, Copy, Debug)]
pub struct CacheWrite {
    pub cache: ValueId,
    pub x: ValueId,
    pub slots: ValueId,
}

impl CacheWrite {
    pub fn of(op: &Op) -> Option<Self> {
        if op.kind != OpKind::CacheWrite {
            return None;
        }
        Some(Self { cache: op.arg("cache")?, x: op.arg("x")?, slots: op.arg("slots")? })
    }
}

/// The `cache_write`s whose results need never be made, by those results.
///
/// The result of a write is a whole cache, which is too large to copy for each token. If only `attention` reads it,
/// and no other op touches the state, a device does the write as part of that attention, which then reads the cache
/// where it lies. Several attentions may share a write, since doing it again changes nothing.
#[derive(Default)]
pub struct InPlaceWrites(HashMap<ValueId, CacheWrite>);

impl InPlaceWrites {
    pub fn of(function: &Function) -> Self {
        let uses = function.use_counts();
        let mut writes = HashMap::new();
        let mut readers: HashMap<ValueId, usize> = HashMap::new();
        for op in function.computations() {
            if let Some(write) = CacheWrite::of(op) {
                writes.insert(op.results[0], write);
            }
            // Keys and values are laid out differently, so one cache cannot be both.
            if op.kind != OpKind::Attention || op.arg("key") == op.arg("value") {
                continue;
            }
            for operand in ["key", "value"].into_iter().filter_map(|name| op.arg(name)) {
                *readers.entry(operand).or_default() += 1;
            }
        }
        writes
            .retain(|result, write| readers.get(result) == Some(&uses[result.0]) && uses[write.cache.0] == 1);
        Self(writes)
    }

    pub fn get(&self, result: ValueId) -> Option<CacheWrite> {
        self.0.get(&result).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, op: &Op) -> bool {
        op.results.iter().any(|result| self.0.contains_key(result))
    }

    /// What an op reads, with the operands of a write that it does in place of that write's result.
    pub fn operands(&self, op: &Op) -> Vec<ValueId> {
        let mut operands = Vec::new();
        for operand in op.operands() {
            match self.get(operand) {
                Some(write) => operands.extend([write.cache, write.x, write.slots]),
                None => operands.push(operand),
            }
        }
        operands
    }
}

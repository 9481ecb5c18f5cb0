//! The gated delta rule: attention whose memory is one matrix for each head, however long the text.

use super::recurrence::{self, rows_and_width};
use crate::ops::matrix::dot;
use crate::ops::{Call, OpDef, Role, attribute, param, tensor};
use crate::{Result, Tensor, TensorType, ensure, shape};

/// For each row and head, with the query and the key brought to length 1:
///
/// ```text
/// memory *= exp(log_decay)
/// memory += key ⊗ rate * (value - key · memory)
/// result  = query · memory / sqrt(key size)
/// ```
///
/// | Operand | Shape |
/// |---|---|
/// | `query`, `key` | `[1, rows, key heads * key size]`. Neighbouring heads share a key head |
/// | `value` and the result | `[1, rows, heads * value size]` |
/// | `log_decay`, `rate` | `[1, rows, heads]` |
///
/// It is a [recurrence], whose state is the memories, as `[heads, key size, value size]`.
pub(in crate::ops) const DELTA_RULE: OpDef = OpDef::new(
    &[
        tensor("query"),
        tensor("key"),
        tensor("value"),
        tensor("log_decay"),
        tensor("rate"),
        attribute("key_heads"),
        param("state", Role::WrittenState),
        tensor("positions").optional(),
        tensor("sources").optional(),
        tensor("slots").optional(),
    ],
    types,
    evaluate,
)
.with_macs(macs);

/// The sizes of a `delta_rule`.
#[derive(Clone, Copy)]
pub struct DeltaRule {
    pub rows: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl DeltaRule {
    /// Added to the square of a query's or a key's length.
    pub const EPSILON: f64 = 1e-6;

    pub fn of(call: &Call) -> Result<Self> {
        let [rows, heads] = rows_and_width(call, "rate")?;
        let [_, key_width] = rows_and_width(call, "key")?;
        let [_, value_width] = rows_and_width(call, "value")?;
        let key_heads = call.positive_or("key_heads", 1)?;
        ensure!(heads.is_multiple_of(key_heads), "{heads} heads cannot share {key_heads} key heads");
        let key_size = key_width / key_heads;
        let value_size = value_width / heads;
        call.check_optional("query", &[1, rows, key_heads * key_size])?;
        call.check_optional("key", &[1, rows, key_heads * key_size])?;
        call.check_optional("value", &[1, rows, heads * value_size])?;
        call.check_optional("log_decay", &[1, rows, heads])?;
        recurrence::check(call, rows, shape::checked_count(&[heads, key_size, value_size])?)?;
        Ok(Self { rows, heads, key_heads, key_size, value_size })
    }

    /// Where a head's query or key starts.
    pub fn key_start(&self, row: usize, head: usize) -> usize {
        (row * self.key_heads + head / (self.heads / self.key_heads)) * self.key_size
    }
}

fn types(call: &Call) -> Result<Vec<TensorType>> {
    DeltaRule::of(call)?;
    Ok(vec![call.ty("value")?.clone()])
}

/// Each number of a memory is read for the key, is changed, and is read for the query.
fn macs(call: &Call) -> Result<usize> {
    Ok((3 * DeltaRule::of(call)?.rows).saturating_mul(call.ty("state")?.width()))
}

fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let rule @ DeltaRule { heads, key_size, value_size, .. } = DeltaRule::of(call)?;
    let queries = call.numbers("query")?;
    let keys = call.numbers("key")?;
    let values = call.numbers("value")?;
    let log_decays = call.numbers("log_decay")?;
    let rates = call.numbers("rate")?;
    let recall = |memory: &[f64], cue: &[f64], channel: usize| -> f64 {
        (0..key_size).map(|line| cue[line] * memory[line * value_size + channel]).sum()
    };
    recurrence::evaluate(call, |row, state| {
        let mut result = Vec::new();
        for (head, memory) in state.chunks_exact_mut(key_size * value_size).enumerate() {
            let query = unit(&queries[rule.key_start(row, head)..][..key_size]);
            let key = unit(&keys[rule.key_start(row, head)..][..key_size]);
            let place = row * heads + head;
            memory.iter_mut().for_each(|number| *number *= log_decays[place].exp());
            for channel in 0..value_size {
                let error = values[place * value_size + channel] - recall(memory, &key, channel);
                for line in 0..key_size {
                    memory[line * value_size + channel] += key[line] * rates[place] * error;
                }
                result.push(recall(memory, &query, channel) / (key_size as f64).sqrt());
            }
        }
        result
    })
}

fn unit(vector: &[f64]) -> Vec<f64> {
    let length = (dot(vector, vector) + DeltaRule::EPSILON).sqrt();
    vector.iter().map(|number| number / length).collect()
}

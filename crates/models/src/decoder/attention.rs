//! Causal attention over whole sequences, without a cache, in ops that each have a gradient.

use anekit_mil::{Builder, Result, Tensor, ValueId, args, f16};

use super::config::{Block, Config};
use super::parameters::Parameters;

/// The rows of an activation: `batch` sequences of equal length, one after another.
#[derive(Clone, Copy)]
pub struct Batch {
    pub batch: usize,
    pub sequence: usize,
}

pub fn attend(
    builder: &mut Builder,
    parameters: &mut Parameters,
    [query, key, value]: [ValueId; 3],
    config: &Config,
    block: &Block,
    Batch { batch, sequence }: Batch,
) -> Result<ValueId> {
    let Config { heads, key_heads, head_size, .. } = *config;
    let window = block.window.unwrap_or(sequence).min(sequence);
    let mask = parameters.derived(&format!("mask {window}"), [sequence, sequence], || mask(sequence, window));
    let split = |builder: &mut Builder, x, heads: usize| {
        let x = turn(builder, x, [1, batch, sequence, heads * head_size])?;
        reshape(builder, x, [1, batch * heads, head_size, sequence])
    };
    // The queries that share a key head are stacked, so keys and values are never repeated.
    let grouped = |width| [1, batch * key_heads, heads / key_heads * sequence, width];

    let query = builder.op("mul", args![x = query, y = block.attention_scale])?;
    let query = split(builder, query, heads)?;
    let query = transpose(builder, query)?;
    let query = reshape(builder, query, grouped(head_size))?;
    let (key, value) = (split(builder, key, key_heads)?, split(builder, value, key_heads)?);

    let scores = builder.op("matmul", args![x = query, y = key, transpose_x = false, transpose_y = false])?;
    let scores = reshape(builder, scores, [1, batch * heads, sequence, sequence])?;
    let scores = builder.op("add", args![x = scores, y = mask])?;
    let shares = builder.op("softmax", args![x = scores, axis = -1])?;
    let shares = reshape(builder, shares, grouped(sequence))?;
    let mixed =
        builder.op("matmul", args![x = shares, y = value, transpose_x = false, transpose_y = true])?;

    let mixed = turn(builder, mixed, [1, batch * heads, sequence, head_size])?;
    let mixed = turn(builder, mixed, [1, batch, heads * head_size, sequence])?;
    builder.op("reshape", args![x = mixed, shape = [1, batch * sequence, heads * head_size]])
}

/// Hidden scores get the least fp16 rather than an infinity, which the engine does not carry safely.
fn mask(sequence: usize, window: usize) -> Tensor {
    let row = |query: usize| {
        let is_seen = move |key: usize| key <= query && query - key < window;
        (0..sequence).map(move |key| if is_seen(key) { 0.0 } else { f16::MIN.to_f32() })
    };
    Tensor::new([1, 1, sequence, sequence], (0..sequence).flat_map(row).collect())
}

fn reshape(builder: &mut Builder, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
    builder.op("reshape", args![x = x, shape = shape])
}

fn transpose(builder: &mut Builder, x: ValueId) -> Result<ValueId> {
    builder.op("transpose", args![x = x, perm = [0, 1, 3, 2]])
}

/// Reshapes, then swaps the last two axes.
fn turn(builder: &mut Builder, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
    let x = reshape(builder, x, shape)?;
    transpose(builder, x)
}

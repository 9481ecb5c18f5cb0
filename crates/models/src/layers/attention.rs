//! Attention between the projections, in the ways that models use it.

use anekit_mil::{OpKind, Result, ValueId, args};

use super::Layers;

#[derive(Clone, Copy)]
pub struct Attention {
    pub heads: usize,
    pub scale: f32,
    /// How many tokens a causal query sees, its own included, if not all before it.
    pub window: Option<usize>,
    pub visibility: Visibility,
}

/// Which keys a query sees.
#[derive(Clone, Copy)]
pub enum Visibility {
    /// Those up to its own position, in keys and values that are whole caches, as `cache_write` gives them.
    Stored { positions: ValueId },
    /// Those up to its own row. The rows are whole sequences of this length, one after another.
    Causal { sequence: usize },
    /// All of them.
    All,
    /// All of its sequence, with this added to the scores.
    Masked(ValueId),
}

impl Layers<'_> {
    pub fn attention(&mut self, [query, key, value]: [ValueId; 3], attention: Attention) -> Result<ValueId> {
        let mut operands = args![heads = attention.heads, scale = attention.scale, window = attention.window];
        match attention.visibility {
            Visibility::Stored { positions } => {
                operands.extend(args![
                    query = query,
                    key = key,
                    value = value,
                    positions = positions,
                    causal = true
                ]);
                self.op(OpKind::Attention, operands)
            }
            Visibility::Causal { sequence } => {
                let shape = self.builder.ty(query).shape.clone();
                for (name, x) in [("query", query), ("key", key), ("value", value)] {
                    let ty = self.builder.ty(x);
                    let by_sequence = [ty.rows() / sequence, sequence, ty.width()];
                    operands.push((name, self.reshape(x, &by_sequence)?.into()));
                }
                operands.extend(args![causal = true]);
                let result = self.op(OpKind::Attention, operands)?;
                self.reshape(result, &shape)
            }
            Visibility::All => {
                operands.extend(args![query = query, key = key, value = value]);
                self.op(OpKind::Attention, operands)
            }
            Visibility::Masked(mask) => {
                operands.extend(args![query = query, key = key, value = value, mask = mask]);
                self.op(OpKind::Attention, operands)
            }
        }
    }
}

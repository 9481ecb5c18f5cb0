//! Attention between the projections, in the ways that models use it.

use anekit_mil::{Arg, OpKind, Result, Tensor, ValueId, args};

use super::Layers;

/// Added to a score that must not count. It is the least fp16, as the engine does not carry an infinity safely.
const HIDDEN: i32 = -65504;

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
    /// Those of its sequence that `mask` does not hide. The rows lie as for `Causal`.
    Packed { sequence: usize, mask: ValueId },
    /// All of them.
    All,
    /// All of its sequence, with this added to the scores.
    Masked(ValueId),
}

impl Layers<'_> {
    pub fn attention(&mut self, [query, key, value]: [ValueId; 3], attention: Attention) -> Result<ValueId> {
        let mut operands = args![heads = attention.heads, scale = attention.scale];
        match attention.visibility {
            Visibility::Stored { positions } => {
                operands.extend(args![
                    query = query,
                    key = key,
                    value = value,
                    positions = positions,
                    causal = true,
                    window = attention.window
                ]);
                self.op(OpKind::Attention, operands)
            }
            Visibility::Causal { sequence } => {
                operands.extend(args![causal = true, window = attention.window]);
                self.attention_by_sequence([query, key, value], sequence, operands)
            }
            Visibility::Packed { sequence, mask } => {
                operands.extend(args![mask = mask]);
                self.attention_by_sequence([query, key, value], sequence, operands)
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

    fn attention_by_sequence(
        &mut self,
        [query, key, value]: [ValueId; 3],
        sequence: usize,
        mut operands: Vec<(&str, Arg)>,
    ) -> Result<ValueId> {
        let shape = self.builder.ty(query).shape.clone();
        for (name, x) in [("query", query), ("key", key), ("value", value)] {
            let ty = self.builder.ty(x);
            let by_sequence = [ty.rows() / sequence, sequence, ty.width()];
            operands.push((name, self.reshape(x, &by_sequence)?.into()));
        }
        let result = self.op(OpKind::Attention, operands)?;
        self.reshape(result, &shape)
    }

    /// The mask for [`Visibility::Packed`], from `positions` that start again at 0 with each text of a sequence.
    ///
    /// A query at position `p` sees itself and the `p` keys before it, as far as they lie within any `window`.
    pub fn packed_mask(
        &mut self,
        positions: ValueId,
        sequence: usize,
        window: Option<usize>,
    ) -> Result<ValueId> {
        // No position reaches this far back.
        let never = sequence as i32;
        let distance = |at: usize| match (at / sequence).checked_sub(at % sequence) {
            Some(distance) if distance < window.unwrap_or(sequence) => distance as i32,
            _ => never,
        };
        let distances = Tensor::new([sequence, sequence], (0..sequence * sequence).map(distance).collect());
        let batch = self.builder.ty(positions).count() / sequence;
        let reach = self.reshape(positions, &[batch, 1, sequence, 1])?;
        let is_seen = self.op(OpKind::GreaterEqual, args![x = reach, y = distances])?;
        // In integers it stays on the host, and so is a plain input of every program.
        let mask = self.op(OpKind::Select, args![cond = is_seen, a = 0, b = HIDDEN])?;
        self.op(OpKind::Cast, args![x = mask, dtype = "fp32"])
    }
}

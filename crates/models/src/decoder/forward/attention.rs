//! A block's attention, from its projections to its output.

use anekit_mil::{OpKind, Result, ValueId, args};

use super::{Model, Past};
use crate::decoder::config::{Config, SelfAttention};
use crate::decoder::families::Projections;
use crate::layers::{Attention, Linear, Part, Visibility};

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

/// The input of a block's projections.
struct Source<'a> {
    path: &'a str,
    x: ValueId,
    /// Of the queries, the keys and the values.
    widths: [usize; 3],
    /// The result of a fused layer, once it has been made.
    fused: Option<ValueId>,
}

impl Model<'_> {
    pub(super) fn attention(
        &mut self,
        path: &str,
        index: usize,
        x: ValueId,
        own: &SelfAttention,
    ) -> Result<ValueId> {
        let Config { names, hidden, heads, biases, extras, .. } = *self.config;
        let scope = format!("{path}.{}", names.attention);
        let query_width = heads * own.head_size * (1 + usize::from(extras.gates_attention));
        let key_width = own.key_heads * own.head_size;
        let mut source = Source { path, x, widths: [query_width, key_width, key_width], fused: None };

        let mut query = self.project(&mut source, QUERY)?;
        let mut gate = None;
        if extras.gates_attention {
            gate = Some(self.layers.alternate_runs(query, own.head_size, 1)?);
            query = self.layers.alternate_runs(query, own.head_size, 0)?;
        }
        let (query, [key, value]) = match own.cache_of {
            Some(owner) => (self.position(&scope, query, QUERY, own)?, self.keys_and_values[&owner]),
            None => {
                let key = self.project(&mut source, KEY)?;
                let mut value = if own.values_are_keys { key } else { self.project(&mut source, VALUE)? };
                let query = self.position(&scope, query, QUERY, own)?;
                let key = self.position(&scope, key, KEY, own)?;
                if extras.normalises_values {
                    value = self.layers.unit_heads(value, own.head_size, self.config.norm.epsilon())?;
                }
                (query, self.remember(index, [key, value])?)
            }
        };
        let visibility = match self.past {
            Past::InStates(_) => Visibility::Stored { positions: self.positions },
            Past::InRows { sequence, is_packed: false } => Visibility::Causal { sequence },
            Past::InRows { sequence, is_packed: true } => {
                Visibility::Packed { sequence, mask: self.packed_masks[&own.window] }
            }
        };
        let attention = Attention { heads, scale: own.scale, window: own.window, visibility };
        let mut attended = self.layers.attention([query, key, value], attention)?;
        if let Some(gate) = gate {
            let share = self.layers.op(OpKind::Sigmoid, args![x = gate])?;
            attended = self.layers.op(OpKind::Mul, args![x = attended, y = share])?;
        }
        let output = self.projection(hidden, biases.attention_output);
        self.layers.linear(&format!("{path}.{}", names.attention_output), attended, output)
    }

    /// The queries, the keys or the values.
    fn project(&mut self, source: &mut Source, which: usize) -> Result<ValueId> {
        let Source { path, x, widths, .. } = *source;
        let linear = self.projection(widths[which], self.config.biases.query_key_value);
        let name = match self.config.names.query_key_value {
            Projections::Separate(names) => {
                return self.layers.linear(&format!("{path}.{}", names[which]), x, linear);
            }
            Projections::Fused(name) => format!("{path}.{name}"),
        };
        if widths[QUERY] == widths[KEY] {
            return self.layers.linear(&name, x, Linear { part: Part { index: which, count: 3 }, ..linear });
        }
        let all = match source.fused {
            Some(all) => all,
            None => self.layers.linear(&name, x, Linear { outputs: widths.iter().sum(), ..linear })?,
        };
        source.fused = Some(all);
        self.layers.channels(all, widths[..which].iter().sum(), widths[which])
    }

    /// Normalises and rotates the queries or the keys, as far as the model does either.
    fn position(
        &mut self,
        scope: &str,
        mut x: ValueId,
        which: usize,
        own: &SelfAttention,
    ) -> Result<ValueId> {
        if let Some(norms) = self.config.names.head_norms {
            x = self.layers.head_norm(
                &format!("{scope}.{}", norms[which]),
                x,
                own.head_size,
                self.config.norm,
            )?;
        }
        self.layers.enter(scope);
        let Some(rope) = own.rope else { return Ok(x) };
        let rotation = self.rotations[rope];
        self.layers.op(
            OpKind::Rope,
            args![x = x, cos = rotation.cos, sin = rotation.sin, channels = rotation.channels],
        )
    }

    /// All the keys and values that the queries may see. They are kept for any later block that shares them.
    fn remember(&mut self, index: usize, mut both: [ValueId; 2]) -> Result<[ValueId; 2]> {
        if let Past::InStates(states) = &self.past {
            for (x, &cache) in both.iter_mut().zip(&states[index]) {
                *x = self
                    .layers
                    .op(OpKind::CacheWrite, args![cache = cache, x = *x, slots = self.positions])?;
            }
        }
        self.keys_and_values.insert(index, both);
        Ok(both)
    }
}

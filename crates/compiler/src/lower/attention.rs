//! Attention as two products around a softmax. The engine's own fused op ignores its mask (R-SDPA-MASK).
//!
//! The scores are the largest tensor of a transformer, so they are taken in tiles that stay on the chip.

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::Attention;
use anekit_mil::{OpKind, Result, ValueId, bail, ensure, shape};

use super::Lowerer;
use super::axes::Placed;
use super::layout::Layout;
use super::matmul::Factor;
use super::storage::Storage;

/// Scores of fewer elements than this fit the chip's working set.
const WORKING_SET_ELEMENTS: usize = 1 << 20;
/// More tiles than this would slow Apple's compiler for little gain.
const MOST_TILES: usize = 48;
/// The engine's tensors here are `[items, heads, rows, columns]`.
const HEAD_AXIS: usize = 1;
const ROW_AXIS: usize = 2;

/// How many heads, and how many queries, are taken at once.
#[derive(Clone, Copy)]
struct Tile {
    heads: usize,
    queries: usize,
}

#[derive(Clone, Copy)]
struct Operands {
    query: Factor,
    key: Factor,
    value: Factor,
    mask: Option<ValueId>,
    /// The result is made with a row for each channel, not for each query.
    is_flipped: bool,
}

impl Lowerer<'_, '_> {
    pub(super) fn attention(&mut self, call: &Call) -> Result<Storage> {
        let attention = Attention::of(call)?;
        if call.op.operands().any(|operand| call.function[operand].ty.is_state()) {
            return self.attention_to_states(call, &attention);
        }
        let writes = &self.analysis.writes;
        match (writes.get(call.id("key")?), writes.get(call.id("value")?)) {
            (Some(key), Some(value)) => self.cached_attention(call, &attention, key, value),
            (None, None) => self.uncached_attention(call, &attention),
            _ => bail!("only one of its keys and its values is a cache"),
        }
    }

    fn uncached_attention(&mut self, call: &Call, attention: &Attention) -> Result<Storage> {
        ensure!(!call.has("positions") && !call.has("visible"), "it has positions, but writes no caches");
        self.repaired("R-MAC-RANGE", "its values are scaled so that small attention weights count");
        let values = call.id("value")?;
        let mut query = self.by_head(call.id("query")?, attention, attention.heads)?;
        let mut key = self.by_head(call.id("key")?, attention, attention.key_heads)?;
        let value = self.by_head(values, attention, attention.key_heads)?;
        key.is_transposed = !key.is_transposed;
        // Scaled before the product, a score overflows only where fp16 could not tell it from its neighbours.
        query.tensor = self.times(query.tensor, attention.scale)?;
        let (value, unscaling) = self.mixable(values, value)?;
        let mask = self.score_mask(call, attention)?;
        // Values that came channel-first give a result that is channel-first again.
        let is_flipped = !self.layout(values)?.is_plain();

        let scores = four_axes(&attention.score_shape());
        let tensors = [query.tensor, key.tensor, value.tensor, mask.unwrap_or(query.tensor)];
        let sums = self.cheapest(&tiles(scores), tensors, |this, tensors, tile| {
            let operands = Operands {
                query: Factor { tensor: tensors[0], ..query },
                key: Factor { tensor: tensors[1], ..key },
                value: Factor { tensor: tensors[2], ..value },
                mask: mask.and(Some(tensors[3])),
                is_flipped,
            };
            this.attend_in_tiles(operands, scores, tile)
        })?;
        let result = unscaling.apply(self, sums, is_flipped)?;
        let shape = [attention.items(), attention.queries, attention.heads, attention.value_size];
        let order = if is_flipped { [0, 2, 3, 1] } else { [0, 2, 1, 3] };
        self.storage(result, Layout::ordered(&shape, &order))
    }

    /// A query, key or value of `heads` heads as a matrix of tokens for each query head and each item of the batch.
    /// The matrices are taken as they lie, since a product can transpose them at no cost.
    fn by_head(&mut self, value: ValueId, attention: &Attention, heads: usize) -> Result<Factor> {
        let batch_axes = attention.batch.len();
        let declared = shape::with_rank(&self.source().ty(value).shape, batch_axes + 2);
        let batch = &declared[..batch_axes];
        let rows = declared[batch_axes];
        let size = declared[batch_axes + 1] / heads;
        // The axis of one element is where a key head is repeated for the query heads that share it.
        let own = [batch, &[rows, heads, 1, size]].concat();
        let [row_axis, head_axis, repeat_axis, channel_axis] = std::array::from_fn(|axis| batch_axes + axis);

        let stored_order = self.layout(value)?.order(&own).unwrap_or_default();
        let innermost = stored_order.into_iter().rfind(|&axis| own[axis] > 1);
        let is_transposed = innermost == Some(row_axis) && size > 1;
        let matrix_axes = if is_transposed { [channel_axis, row_axis] } else { [row_axis, channel_axis] };
        let order: Vec<_> = (0..batch_axes).chain([head_axis, repeat_axis]).chain(matrix_axes).collect();
        let engine_shape = |batch: &[usize], heads: usize| {
            let heads: &[usize] = if attention.has_head_axis { &[heads] } else { &[] };
            four_axes(&[batch, heads, &matrix_axes.map(|axis| own[axis])].concat())
        };
        let mut tensor = self.arranged(value, &Layout::ordered(&own, &order), engine_shape(batch, heads))?;

        // A product broadcasts one matrix to all its batch, but nothing between that and the whole.
        let is_one_matrix = heads == 1 && batch.iter().all(|&extent| extent == 1);
        if !is_one_matrix {
            let whole = attention.batched(&[rows, heads, attention.heads / heads, size]);
            let repeated = self.tiled(Placed { tensor, shape: own.clone(), order }, &whole)?;
            tensor = self.reshape(repeated.tensor, engine_shape(&attention.batch, attention.heads))?;
        }
        Ok(Factor { tensor, is_transposed })
    }

    /// All that is added to the scores.
    fn score_mask(&mut self, call: &Call, attention: &Attention) -> Result<Option<ValueId>> {
        let given = call.op.arg("mask").map(|mask| self.given_mask(mask, attention)).transpose()?;
        let Some(window) = attention.window else { return Ok(given) };
        let shape = [1, 1, attention.queries, attention.keys];
        let causal = self.once(format!("causal {shape:?} {window}"), &[], |this| {
            this.constant(&attention.causal_mask(window)?, shape)
        })?;
        match given {
            Some(given) => self.binary(OpKind::Add, given, causal).map(Some),
            None => Ok(Some(causal)),
        }
    }

    fn given_mask(&mut self, mask: ValueId, attention: &Attention) -> Result<ValueId> {
        let scores = shape::with_rank(&attention.score_shape(), 4);
        let own = shape::with_rank(&self.source().ty(mask).shape, scores.len());
        let tensor = self.plain_as(mask, four_axes(&own))?;
        // The axes that become one can only be broadcast together.
        let merged = scores.len() - 3;
        if own[..merged].iter().all(|&extent| extent == 1) {
            return Ok(tensor);
        }
        let whole = [&scores[..merged], &own[merged..]].concat();
        let repeated = self.tiled(Placed::plain(tensor, &own), &whole)?;
        self.reshape(repeated.tensor, four_axes(&whole))
    }

    fn attend_in_tiles(&mut self, operands: Operands, scores: [usize; 4], tile: Tile) -> Result<ValueId> {
        let [_, heads, queries, _] = scores;
        let mut by_head = Vec::new();
        for first_head in (0..heads).step_by(tile.heads) {
            let mut of_heads = operands;
            let factors = [&mut of_heads.query.tensor, &mut of_heads.key.tensor, &mut of_heads.value.tensor];
            for tensor in factors.into_iter().chain(&mut of_heads.mask) {
                *tensor = self.tile_of(*tensor, HEAD_AXIS, first_head, tile.heads)?;
            }
            let mut by_query = Vec::new();
            for first_query in (0..queries).step_by(tile.queries) {
                by_query.push(self.attend(of_heads, first_query, tile.queries)?);
            }
            by_head.push(self.join(&by_query, ROW_AXIS + usize::from(operands.is_flipped))?);
        }
        self.join(&by_head, HEAD_AXIS)
    }

    /// The weighted sums of the values, for at most `count` queries from `first` on.
    fn attend(&mut self, operands: Operands, first: usize, count: usize) -> Result<ValueId> {
        let Operands { mut query, key, value, mask, is_flipped } = operands;
        query.tensor =
            self.tile_of(query.tensor, ROW_AXIS + usize::from(query.is_transposed), first, count)?;
        let mut scores = self.oriented(query, key, false)?;
        if let Some(mask) = mask {
            let mask = self.tile_of(mask, ROW_AXIS, first, count)?;
            scores = self.binary(OpKind::Add, scores, mask)?;
        }
        let weights = Factor { tensor: self.softmax_along(scores, 3)?, is_transposed: false };
        self.oriented(weights, value, is_flipped)
    }

    /// At most `count` elements along an axis. An axis of one element is broadcast, and serves every tile.
    fn tile_of(&mut self, x: ValueId, axis: usize, first: usize, count: usize) -> Result<ValueId> {
        match self.shape(x)[axis] {
            1 => Ok(x),
            extent => self.cut(x, axis, first, count.min(extent - first)),
        }
    }
}

/// Merges all but the last three axes.
fn four_axes(shape: &[usize]) -> [usize; 4] {
    let padded = shape::with_rank(shape, 4);
    let (merged, &[planes, rows, columns]) = padded.split_last_chunk().expect("it has four axes or more");
    [merged.iter().product(), planes, rows, columns]
}

/// The ways to cut scores of this shape. The first is not to cut them.
fn tiles([items, heads, queries, keys]: [usize; 4]) -> Vec<Tile> {
    let mut tiles = vec![Tile { heads, queries }];
    if items * heads * queries * keys <= WORKING_SET_ELEMENTS {
        return tiles;
    }
    for most_rows in [queries, 512, 256, 128].into_iter().filter(|&most| most <= queries) {
        let even_share = queries.div_ceil(queries.div_ceil(most_rows));
        let rows = even_share.next_multiple_of(32).min(queries);
        let head_elements = items * rows * keys.next_multiple_of(32);
        let fitting_heads = (WORKING_SET_ELEMENTS / head_elements).clamp(1, heads);
        if heads.div_ceil(fitting_heads) * queries.div_ceil(rows) <= MOST_TILES {
            tiles.push(Tile { heads: fitting_heads, queries: rows });
        }
    }
    tiles
}

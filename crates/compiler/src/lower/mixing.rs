//! Attention that a model spells out: a product, scales, masks, a softmax and a second product. Lowered as
//! one, its scores are made once and can be taken in tiles that stay on the chip.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::{Call, reduction};
use anekit_mil::{Op, OpKind, Result, ValueId};

use super::layout::engine_shape;
use super::matmul::Factor;
use super::storage::Storage;
use super::{Analysis, Lowerer};

/// Scores of fewer elements than this fit the chip's working set.
const WORKING_SET_ELEMENTS: usize = 1 << 20;
/// More tiles than this would slow Apple's compiler for little gain.
const MOST_TILES: usize = 48;

pub struct Mixing<'a> {
    scores: &'a Op,
    scale: f64,
    mask: Option<ValueId>,
    /// Every op but the last product.
    pub absorbed: Vec<&'a Op>,
}

/// The mixings within `ops`, by the result of their last product.
pub fn find<'a>(
    analysis: &Analysis<'a>,
    ops: &[&'a Op],
    outputs: &[ValueId],
) -> HashMap<ValueId, Mixing<'a>> {
    let mut readers: HashMap<_, usize> = HashMap::new();
    ops.iter()
        .flat_map(|op| op.operands())
        .chain(outputs.iter().copied())
        .for_each(|value| *readers.entry(value).or_default() += 1);
    let private: HashSet<_> =
        ops.iter().flat_map(|op| &op.results).filter(|value| readers.get(value) == Some(&1)).collect();
    let producer = |value: ValueId| analysis.producer(value).filter(|_| private.contains(&value));
    let products = ops.iter().filter(|op| op.kind == OpKind::Matmul && !analysis.options.training);
    products
        .filter_map(|op| Some((op.results[0], trace_back(&Call::new(analysis.source, op), producer)?)))
        .collect()
}

fn trace_back<'a>(mix: &Call, producer: impl Fn(ValueId) -> Option<&'a Op>) -> Option<Mixing<'a>> {
    let function = mix.function;
    let (mut value, product) = (mix.id("x").ok()?, Matmul::of(mix).ok()?);
    let shape = &function.ty(value).shape;
    if product.transpose_x
        || !(2..=4).contains(&shape.len())
        || product.y_shape.len() < 2
        || shape[..shape.len() - 2] != product.batch
    {
        return None;
    }
    let (mut scale, mut mask, mut absorbed, mut is_weight) = (1.0, None, Vec::new(), true);
    loop {
        let op = producer(value)
            .filter(|_| function.ty(value).shape == *shape && function.ty(value).dtype.is_float())?;
        let call = Call::new(function, op);
        let number = |name| {
            function
                .constant(op.arg(name)?)
                .filter(|tensor| tensor.count() == 1)
                .map(|tensor| tensor.to_f64()[0])
        };
        absorbed.push(op);
        let mut next = "x";
        match (op.kind, is_weight) {
            (OpKind::Cast | OpKind::Identity, _) => {}
            (OpKind::Softmax, true) if reduction::softmax_axis(&call).ok()? + 1 == shape.len() => {
                is_weight = false
            }
            (OpKind::Add, false) if mask.is_none() && scale == 1.0 => {
                let is_scores = |name| {
                    op.arg(name).and_then(&producer).is_some()
                        && call.ty(name).is_ok_and(|ty| ty.shape == *shape)
                };
                next = if is_scores("x") { "x" } else { "y" };
                mask = op.arg(if next == "x" { "y" } else { "x" });
            }
            (OpKind::Mul, false) if number("x").is_some() => (next, scale) = ("y", scale * number("x")?),
            (OpKind::Mul, false) => scale *= number("y")?,
            (OpKind::RealDiv, false) => scale /= number("y")?,
            (OpKind::Matmul, false) if call.ty("x").ok()?.rank() > 1 && call.ty("y").ok()?.rank() > 1 => {
                return (1.0 / 64.0..=1.0).contains(&scale).then_some(Mixing {
                    scores: op,
                    scale,
                    mask,
                    absorbed,
                });
            }
            _ => return None,
        }
        value = op.arg(next)?;
    }
}

/// How many heads, and how many queries, are taken at once.
#[derive(Clone, Copy)]
struct Tile {
    heads: usize,
    queries: usize,
}

fn tiles([items, heads, queries, keys]: [usize; 4]) -> Vec<Tile> {
    let mut tiles = vec![Tile { heads, queries }];
    if items * heads * queries * keys > WORKING_SET_ELEMENTS {
        for most in [queries, 512, 256, 128].into_iter().filter(|&most| most <= queries) {
            let rows = queries.div_ceil(queries.div_ceil(most)).next_multiple_of(32).min(queries);
            let fitting = (WORKING_SET_ELEMENTS / (items * rows * keys.next_multiple_of(32))).clamp(1, heads);
            if heads.div_ceil(fitting) * queries.div_ceil(rows) <= MOST_TILES {
                tiles.push(Tile { heads: fitting, queries: rows });
            }
        }
    }
    tiles
}

impl Lowerer<'_, '_> {
    pub(super) fn mixing(&mut self, call: &Call, mixing: &Mixing) -> Result<Storage> {
        self.repaired("R-MAC-RANGE", "its values are scaled so that small attention weights count");
        let (scores, source) = (Call::new(call.function, mixing.scores), call.id("y")?);
        let (query, key, value) =
            (self.factor(&scores, "x")?, self.factor(&scores, "y")?, self.factor(call, "y")?);
        // Scaled before the product, a score overflows only where fp16 could not tell it from its neighbours.
        let scaled = self.scale(query.tensor, mixing.scale)?;
        let (value, unscaling) = self.mixable(source, value)?;
        let own_shape = |value| {
            let padded = anekit_mil::shape::with_rank(&call.function.ty(value).shape, 4);
            padded.try_into().unwrap_or_else(|shape: Vec<_>| engine_shape(&shape))
        };
        let shape @ [_, heads, queries, _] = own_shape(call.id("x")?);
        let mask = mixing.mask.map(|mask| self.plain_as(mask, own_shape(mask))).transpose()?;
        let is_flipped = !self.layout(source)?.is_plain();
        let lower = |this: &mut Lowerer, [scaled, keys, values, masks]: [ValueId; 4], tile: Tile| {
            // An axis of one element is broadcast, and serves every tile.
            let part =
                |this: &mut Lowerer, x, axis: usize, first: usize, most: usize| match this.shape(x)[axis] {
                    1 => Ok(x),
                    extent => this.cut(x, axis, first, most.min(extent - first)),
                };
            let mut by_head = Vec::new();
            for head in (0..heads).step_by(tile.heads) {
                let [scaled, keys, values, masks] =
                    [scaled, keys, values, masks].map(|x| part(this, x, 1, head, tile.heads));
                let (scaled, masks) = (scaled?, masks?);
                let (key, value) = (Factor { tensor: keys?, ..key }, Factor { tensor: values?, ..value });
                let mut by_query = Vec::new();
                for first in (0..queries).step_by(tile.queries) {
                    let tensor =
                        part(this, scaled, 2 + usize::from(query.is_transposed), first, tile.queries)?;
                    let mut scores = this.oriented(Factor { tensor, ..query }, key, false)?;
                    if mask.is_some() {
                        scores = part(this, masks, 2, first, tile.queries)
                            .and_then(|mask| this.binary(OpKind::Add, scores, mask))?;
                    }
                    let tensor = this.softmax_along(scores, 3)?;
                    by_query.push(this.oriented(
                        Factor { tensor, is_transposed: false },
                        value,
                        is_flipped,
                    )?);
                }
                by_head.push(this.join(&by_query, 2 + usize::from(is_flipped))?);
            }
            this.join(&by_head, 1)
        };
        let sums =
            self.cheapest(&tiles(shape), [scaled, key.tensor, value.tensor, mask.unwrap_or(scaled)], lower)?;
        let mixed = unscaling.apply(self, sums, is_flipped)?;
        self.product_storage(&Matmul::of(call)?, mixed, is_flipped)
    }
}

//! The sizes in which a language model is called.
//!
//! An engine reads every slot of a cache, whether or not it is in use. So it gets a function for each *rung* of a short
//! ladder of cache sizes, in two widths: a wide one for prompts, and one of eight rows for decoding.

use anekit_compiler::passes::{self, CachePool};
use anekit_compiler::{DECODE_LANES, Plan};
use anekit_mil::module::Bucket;
use anekit_mil::ops::transformer::recurrence::{PADDING, ROW_BEFORE, START, Source, Step};
use anekit_mil::ops::transformer::visible::{self, WORD};
use anekit_mil::{Function, Result, Tensor};
use anekit_runtime::pad;

/// The most rows in a call. That is enough to use each weight many times, and few enough for activations to stay in a
/// processor's cache.
pub const MOST_ROWS: usize = 256;
/// Below this, a cache costs too little beside the weights to be worth two more functions.
const LOWEST_RUNG: usize = 512;
/// Functions compile slowly, so the rungs are far apart.
const STEP: usize = 4;

#[derive(Clone)]
pub struct Ladder {
    pub pools: Vec<CachePool>,
    /// How many slots each recurrent state has, if the model has any. That is the same on every rung.
    pub state_slots: Option<usize>,
    /// The lowest is first, and the last holds the context.
    pub rungs: Vec<Rung>,
    pub decode_rows: usize,
    /// The calls name no slots, since each token's is its position. Older compiled folders are so.
    pub is_positional: bool,
}

#[derive(Clone, PartialEq)]
pub struct Rung {
    /// For each pool.
    pub slots: Vec<usize>,
    pub prefill_rows: usize,
}

/// One token of a call.
pub struct Row<'a> {
    pub token: u32,
    pub position: usize,
    /// Its row in the tables of positions, which as a rule is its position.
    pub table_row: usize,
    /// For each pool, the slot of each position of the token's conversation.
    pub slots: &'a [Vec<u32>],
    /// Present if the model has recurrent states.
    pub state: Option<Step>,
}

/// The first position that a token at `position` sees.
pub fn first_seen(pool: &CachePool, position: usize) -> usize {
    pool.window.map_or(0, |window| (position + 1).saturating_sub(window))
}

impl Ladder {
    /// One rung, for a device on which unused slots cost nothing. `model` is one of its functions, with fixed shapes.
    pub fn single(model: &Function, context: usize) -> Result<Self> {
        let pools = passes::cache_pools(model)?;
        let slots = |pool: &CachePool| {
            let needed = pool.window.map_or(context, |window| (window + MOST_ROWS).next_power_of_two());
            needed.min(context).next_multiple_of(WORD)
        };
        let rungs = vec![Rung { slots: pools.iter().map(slots).collect(), prefill_rows: MOST_ROWS }];
        let state_slots = passes::state_slots(model);
        Ok(Self { pools, state_slots, rungs, decode_rows: DECODE_LANES, is_positional: false })
    }

    pub fn with_lower_rungs(mut self) -> Self {
        let top = self.top().clone();
        let sizes = std::iter::successors(Some(LOWEST_RUNG), |size| Some(size * STEP));
        let lower = sizes.take_while(|&size| size < top.size()).map(|size| Rung {
            slots: top.slots.iter().map(|&slots| slots.min(size)).collect(),
            ..top.clone()
        });
        self.rungs.splice(..0, lower);
        self
    }

    pub fn without_lower_rungs(mut self) -> Self {
        self.rungs.drain(..self.rungs.len() - 1);
        self
    }

    /// The ladder that a plan was made for. `None` if it has none that suits the model, whose single rung is `whole`.
    pub fn of_plan(plan: &Plan, whole: Self, context: usize) -> Option<Self> {
        let shapes =
            |entry: usize| plan.entries.get(entry).map(|entry| entry.inputs.iter().map(|input| &input.ty));
        let rows = |entry| {
            shapes(entry)?.next()?.shape.get(1).copied().filter(|rows| (1..=MOST_ROWS).contains(rows))
        };
        let decode_rows = rows(1)?;
        if shapes(0)?.len() == 2 {
            let caches = whole.pools.into_iter().flat_map(|pool| pool.caches).collect();
            let rungs = vec![Rung { slots: vec![context], prefill_rows: rows(0)? }];
            return Some(Self {
                pools: vec![CachePool { window: None, caches }],
                state_slots: None,
                rungs,
                decode_rows,
                is_positional: true,
            });
        }
        let mut rungs = Vec::new();
        for prefill in (0..plan.entries.len()).step_by(2) {
            if shapes(prefill)?.len() != whole.shapes(whole.top(), 1).len() {
                return None;
            }
            let visible = shapes(prefill)?.skip(3).step_by(2).take(whole.pools.len());
            let slots = visible.map(|visible| visible.width().saturating_mul(WORD));
            let rung = Rung { slots: slots.collect(), prefill_rows: rows(prefill)? };
            let is_within = |(&slots, &most): (&usize, &usize)| (1..=most).contains(&slots);
            if !rung.slots.iter().zip(&whole.top().slots).all(is_within) {
                return None;
            }
            rungs.push(rung);
        }
        (rungs.last()?.slots == whole.top().slots).then_some(Self { rungs, decode_rows, ..whole })
    }

    pub fn top(&self) -> &Rung {
        self.rungs.last().expect("a ladder has a rung")
    }

    /// The lowest rung that has so many slots in each pool.
    pub fn rung_with(&self, slots: &[usize]) -> Option<usize> {
        self.rungs.iter().position(|rung| rung.slots.iter().zip(slots).all(|(has, needed)| has >= needed))
    }

    /// The rung on which one conversation's `rows` tokens follow `position` others.
    pub fn rung_at(&self, position: usize, rows: usize) -> usize {
        let needed: Vec<_> =
            self.pools.iter().map(|pool| position - first_seen(pool, position) + rows).collect();
        self.rung_with(&needed).unwrap_or(self.rungs.len() - 1)
    }

    /// Prefill and then decode, for each rung. Compiled folders hold these names.
    pub fn buckets(&self) -> Vec<Bucket> {
        let mut buckets = Vec::new();
        for (index, rung) in self.rungs.iter().enumerate() {
            for (name, rows) in [("prefill", rung.prefill_rows), ("decode", self.decode_rows)] {
                let name = if index == 0 { name.into() } else { format!("{name}_{}", rung.size()) };
                buckets.push(Bucket { name, shapes: self.shapes(rung, rows) });
            }
        }
        buckets
    }

    /// The places of a rung's prefill and decode among the buckets.
    pub fn entries(rung: usize) -> [usize; 2] {
        [2 * rung, 2 * rung + 1]
    }

    /// Those of `tokens` and `positions`, of each pool's `slots` and `visible`, and of any recurrences' `sources` and `slots`.
    pub fn shapes(&self, rung: &Rung, rows: usize) -> Vec<Vec<usize>> {
        let of_pools = rung.slots.iter().flat_map(|slots| [vec![1, rows], vec![1, rows, slots / WORD]]);
        let mut shapes = vec![vec![1, rows]; 2];
        shapes.extend(of_pools.filter(|_| !self.is_positional));
        if self.state_slots.is_some() {
            shapes.extend(vec![vec![1, rows]; 2]);
        }
        shapes
    }

    /// A padding row has the slot -1, which leaves no trace in the caches.
    pub fn padding(&self) -> Vec<Option<i32>> {
        if self.is_positional {
            return vec![None, Some(-1)];
        }
        let mut padding = [vec![None, None], [Some(-1), None].repeat(self.pools.len())].concat();
        if self.state_slots.is_some() {
            padding.extend([Some(PADDING), Some(-1)]);
        }
        padding
    }

    pub fn inputs(&self, rung: usize, rows: &[Row]) -> Vec<Tensor> {
        let each =
            |number: &dyn Fn(&Row) -> i32| Tensor::new([1, rows.len()], rows.iter().map(number).collect());
        let mut inputs = vec![each(&|row| row.token as i32), each(&|row| row.table_row as i32)];
        if self.is_positional {
            return inputs;
        }
        for (index, pool) in self.pools.iter().enumerate() {
            let width = self.rungs[rung].slots[index] / WORD;
            let mut words = vec![0; rows.len() * width];
            for (row, words) in rows.iter().zip(words.chunks_exact_mut(width)) {
                for &slot in &row.slots[index][first_seen(pool, row.position)..=row.position] {
                    visible::show(words, slot as usize);
                }
            }
            inputs.push(each(&|row| row.slots[index][row.position] as i32));
            inputs.push(Tensor::new([1, rows.len(), width], words));
        }
        if self.state_slots.is_some() {
            inputs.push(each(&|row| row.state.map_or(PADDING, |state| number_of(state.source))));
            inputs.push(each(&|row| row.state.and_then(|state| state.slot).map_or(-1, |slot| slot as i32)));
        }
        inputs
    }

    /// The inputs for `tokens[start..]`, padded to `width`, if all of `tokens` are read on one rung and alone.
    pub fn inputs_alone(&self, rung: usize, tokens: &[u32], start: usize, width: usize) -> Vec<Tensor> {
        let in_a_ring = |slots: &usize| (0..tokens.len()).map(|position| (position % slots) as u32).collect();
        let slots: Vec<_> = self.rungs[rung].slots.iter().map(in_a_ring).collect();
        let row = |position| {
            let source = match position {
                0 => Source::Start,
                _ if position == start => Source::Slot(0),
                _ => Source::RowBefore,
            };
            let state = Some(Step { source, slot: (position + 1 == tokens.len()).then_some(0) });
            Row { token: tokens[position], position, table_row: position, slots: &slots, state }
        };
        pad(&self.inputs(rung, &Vec::from_iter((start..tokens.len()).map(row))), &self.padding(), width)
    }
}

/// How the input `sources` says it.
fn number_of(source: Source) -> i32 {
    match source {
        Source::Start => START,
        Source::RowBefore => ROW_BEFORE,
        Source::Slot(slot) => slot as i32,
        Source::Padding => PADDING,
    }
}

impl Rung {
    /// The slots of its largest pool.
    pub fn size(&self) -> usize {
        self.slots.iter().copied().max().unwrap_or(0)
    }
}

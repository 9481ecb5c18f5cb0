//! Keeps the keys and values of several conversations in one session's caches.
//!
//! Each position of a conversation has a slot in each pool, and conversations that begin alike share those slots. One
//! that nobody is answering stays where it is until its slots are needed. It is then *shelved* in the host's memory, so
//! that the others need not climb the ladder for its sake. Recurrent states stay where they are, as [`snapshots`].

use std::collections::HashMap;

use anekit_mil::module::Caches;
use anekit_mil::ops::transformer::recurrence::Step;
use anekit_mil::ops::transformer::visible::WORD;
use anekit_mil::{Result, Tensor, invalid};
use anekit_runtime::Session;
use anekit_runtime::folder::Limits;

use super::snapshots::{self, Holder, Snapshots};
use crate::source::{Ladder, MOST_ROWS, Row, first_seen};

/// The most conversations that are kept beside the open ones.
const MOST_KEPT: usize = 16;
/// A conversation that loses no more than this by being continued, such as its end token, is not kept as it was.
const SHORT_TAIL: usize = 8;
/// Each move copies the caches, so a lower rung must have this much to spare.
const ROOM_TO_DESCEND: usize = 64;
/// The slot of a position that has left a pool's window and been forgotten.
const GONE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub struct Id(u64);

#[derive(Clone)]
struct Conversation {
    id: Id,
    /// Those whose keys and values are kept.
    tokens: Vec<u32>,
    /// For each pool, the slot of each position.
    slots: Vec<Vec<u32>>,
    snapshots: Snapshots,
    /// It has the rotary angles of a text that is past [`Limits::short_context`].
    is_long: bool,
    /// If it is shelved, the caches that its slots refer to.
    shelf: Option<Caches>,
    is_open: bool,
    /// For each call that had one, where its tokens began, and its warning.
    warnings: Vec<(usize, String)>,
}

pub struct Conversations {
    pub session: Session,
    pub ladder: Ladder,
    rung: usize,
    /// The shelves together hold no more tokens than the context.
    limits: Limits,
    /// The one that was opened or closed last is last.
    all: Vec<Conversation>,
    opened: u64,
}

impl Conversation {
    fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.slots.iter_mut().for_each(|slots| slots.truncate(length));
        self.snapshots.truncate(length);
        self.warnings.retain(|&(first, _)| first < length);
    }

    /// How many of `tokens` it can supply to a call that goes on from there.
    fn shared_with(&self, tokens: &[u32], is_long: bool, ladder: &Ladder) -> usize {
        if self.is_long != is_long {
            return 0;
        }
        let mut length = self.tokens.iter().zip(tokens).take_while(|(own, other)| own == other).count();
        if ladder.state_slots.is_some() {
            length = self.snapshots.latest(length);
        }
        let mut pools = ladder.pools.iter().zip(&self.slots);
        let is_whole = pools.all(|(pool, slots)| !slots[first_seen(pool, length)..length].contains(&GONE));
        if is_whole { length } else { 0 }
    }
}

impl Conversations {
    pub fn new(ladder: Ladder, limits: Limits) -> Self {
        Self { session: Session::default(), ladder, rung: 0, limits, all: Vec::new(), opened: 0 }
    }

    /// Starts a conversation from the longest start of `tokens` that any other has. One more token is to follow those.
    pub fn open(&mut self, tokens: &[u32]) -> Id {
        let id = Id(self.opened);
        self.opened += 1;
        let is_long = self.is_long(tokens.len() + 1);
        let merit = |(index, other): (usize, &Conversation)| {
            (other.shared_with(tokens, is_long, &self.ladder), other.shelf.is_none(), index)
        };
        let mut conversation = match self.all.iter().enumerate().map(merit).max() {
            Some((shared @ 1.., _, index)) => {
                let source = &self.all[index];
                let is_continued = !source.is_open && source.tokens.len() - shared <= SHORT_TAIL.min(shared);
                let mut start = if is_continued { self.all.remove(index) } else { source.clone() };
                start.truncate(shared);
                start
            }
            _ => Conversation {
                id,
                tokens: Vec::new(),
                slots: vec![Vec::new(); self.ladder.pools.len()],
                snapshots: Snapshots::default(),
                is_long,
                shelf: None,
                is_open: true,
                warnings: Vec::new(),
            },
        };
        (conversation.id, conversation.is_open) = (id, true);
        // Alone in the caches, a conversation gets its positions as its slots.
        if self.ladder.is_positional {
            self.all.clear();
        }
        self.all.push(conversation);
        id
    }

    fn is_long(&self, length: usize) -> bool {
        self.limits.short_context.is_some_and(|short| length > short)
    }

    /// Says that a conversation will reach this length. If that changes its rotary angles, it must be read again.
    pub fn expect(&mut self, id: Id, length: usize) {
        let is_long = self.is_long(length);
        let index = self.index(id);
        let conversation = &mut self.all[index];
        if is_long && !conversation.is_long {
            conversation.truncate(0);
            conversation.is_long = true;
        }
    }

    /// How many tokens can follow a text of this length before its rotary angles change.
    pub fn room_after(&self, length: usize) -> usize {
        self.limits.short_context.and_then(|short| short.checked_sub(length)).unwrap_or(usize::MAX)
    }

    /// Keeps a conversation for as long as there is room.
    pub fn close(&mut self, id: Id) {
        let conversation = Conversation { is_open: false, ..self.all.remove(self.index(id)) };
        let has_it = |other: &Conversation| {
            other.shared_with(&conversation.tokens, conversation.is_long, &self.ladder)
                == conversation.tokens.len()
        };
        if !self.all.iter().any(has_it) {
            self.all.push(conversation);
        }
        if self.all.iter().filter(|other| !other.is_open).count() > MOST_KEPT {
            let oldest = self.all.iter().position(|other| !other.is_open);
            self.all.remove(oldest.expect("some are closed"));
        }
    }

    pub fn close_all(&mut self) {
        while let Some(open) = self.all.iter().find(|conversation| conversation.is_open) {
            self.close(open.id);
        }
    }

    /// Forgets all that is cached. The open conversations are empty again.
    pub fn clear(&mut self) {
        self.all.retain(|conversation| conversation.is_open);
        for conversation in &mut self.all {
            conversation.truncate(0);
            conversation.shelf = None;
        }
    }

    fn index(&self, id: Id) -> usize {
        self.all.iter().position(|conversation| conversation.id == id).expect("an open conversation is kept")
    }

    /// How many of its tokens are cached.
    pub fn length(&self, id: Id) -> usize {
        self.all[self.index(id)].tokens.len()
    }

    pub fn truncate(&mut self, id: Id, length: usize) {
        let index = self.index(id);
        self.all[index].truncate(length);
    }

    /// Notes the warnings of the call that brought a conversation's last `count` tokens.
    pub fn warn(&mut self, id: Id, count: usize, warnings: &[String]) {
        let index = self.index(id);
        let conversation = &mut self.all[index];
        let first = conversation.tokens.len() - count;
        conversation.warnings.extend(warnings.iter().map(|warning| (first, warning.clone())));
    }

    /// Adds to `known` the warnings of the calls that made what is cached, since whatever follows rests on that.
    pub fn add_warnings(&self, id: Id, known: &mut Vec<String>) {
        for (_, warning) in &self.all[self.index(id)].warnings {
            if !known.contains(warning) {
                known.push(warning.clone());
            }
        }
    }

    /// Whether the caches can hold the open conversations while some of them grow by so many tokens.
    pub fn can_hold(&self, growths: &[usize]) -> bool {
        self.ladder.rung_with(&self.needs(growths)).is_some()
    }

    /// How many of a conversation's next `count` tokens one call takes.
    pub fn chunk(&self, count: usize) -> usize {
        // The rung decides the width, and a wider chunk may need a higher rung.
        let fits = |rows: usize| {
            self.rung_for(&[rows]).is_some_and(|rung| rows <= self.ladder.rungs[rung].prefill_rows)
        };
        let widths = self.ladder.rungs.iter().map(|rung| rung.prefill_rows.min(count));
        widths.filter(|&rows| fits(rows)).max().unwrap_or(1)
    }

    /// For each pool, the slots that the open conversations cannot do without.
    fn needs(&self, growths: &[usize]) -> Vec<usize> {
        let need = |(index, pool): (usize, &_)| {
            let held = self.held(index, |conversation| first_seen(pool, conversation.tokens.len()));
            // What leaves a window during a long prompt makes room for the next chunk.
            let most = if pool.window.is_some() { MOST_ROWS } else { usize::MAX };
            held + growths.iter().map(|&growth| growth.min(most)).sum::<usize>()
        };
        self.ladder.pools.iter().enumerate().map(need).collect()
    }

    /// How many slots of a pool the open conversations have, from the position `first` on.
    fn held(&self, pool: usize, first: impl Fn(&Conversation) -> usize) -> usize {
        let mut is_used = vec![false; self.ladder.rungs[self.rung].slots[pool]];
        let mut count = 0;
        for conversation in self.all.iter().filter(|conversation| conversation.is_open) {
            for &slot in conversation.slots[pool][first(conversation)..].iter().filter(|&&slot| slot != GONE)
            {
                let is_shared =
                    conversation.shelf.is_none() && std::mem::replace(&mut is_used[slot as usize], true);
                count += usize::from(!is_shared);
            }
        }
        count
    }

    fn rung_for(&self, growths: &[usize]) -> Option<usize> {
        let needs = self.needs(growths);
        let lowest = self.ladder.rung_with(&needs)?;
        let with_room: Vec<_> = needs.iter().map(|need| need + ROOM_TO_DESCEND).collect();
        let roomy = self.ladder.rung_with(&with_room).unwrap_or(self.rung);
        Some(lowest.max(roomy.min(self.rung)))
    }

    /// For each slot of a pool, whether any conversation has it.
    fn used(&self, pool: usize) -> Vec<bool> {
        let mut is_used = vec![false; self.ladder.rungs[self.rung].slots[pool]];
        let in_place = self.all.iter().filter(|conversation| conversation.shelf.is_none());
        for &slot in in_place.flat_map(|conversation| &conversation.slots[pool]).filter(|&&slot| slot != GONE)
        {
            is_used[slot as usize] = true;
        }
        is_used
    }

    /// Gives each conversation slots for its new tokens, and makes the inputs of the call that fills them.
    pub fn extend(&mut self, additions: &[(Id, &[u32])]) -> Result<Vec<Tensor>> {
        self.make_room(&Vec::from_iter(additions.iter().map(|(_, tokens)| tokens.len())))?;
        for pool in 0..self.ladder.pools.len() {
            let mut is_used = self.used(pool);
            for &(id, tokens) in additions {
                let index = self.index(id);
                let slots = &mut self.all[index].slots[pool];
                for _ in tokens {
                    let slot = free_slot(&is_used, slots.last().copied());
                    is_used[slot] = true;
                    slots.push(slot as u32);
                }
            }
        }
        let mut states = self.extend_states(additions)?.into_iter();
        for &(id, tokens) in additions {
            let index = self.index(id);
            self.all[index].tokens.extend(tokens);
        }
        let mut rows = Vec::new();
        for &(id, added) in additions {
            let Conversation { tokens, slots, is_long, .. } = &self.all[self.index(id)];
            let row = |position| {
                let has_second_row = *is_long && !self.is_long(position + 1);
                let table_row = if has_second_row { self.limits.context + position } else { position };
                Row { token: tokens[position], position, table_row, slots, state: states.next() }
            };
            rows.extend((tokens.len() - added.len()..tokens.len()).map(row));
        }
        Ok(self.ladder.inputs(self.rung, &rows))
    }

    /// Says for each new token where its recurrent states come from and go to, if the model has any.
    fn extend_states(&mut self, additions: &[(Id, &[u32])]) -> Result<Vec<Step>> {
        let Some(slots) = self.ladder.state_slots else { return Ok(Vec::new()) };
        let to_keep = |&(id, tokens): &(Id, &[u32])| {
            snapshots::rows_to_keep(self.length(id), tokens.len(), self.ladder.decode_rows, slots)
        };
        let kept: Vec<_> = additions.iter().map(to_keep).collect();
        let needed = kept.iter().flatten().filter(|&&is_kept| is_kept).count();
        let holders = self.all.iter_mut().map(|Conversation { snapshots, tokens, is_open, .. }| Holder {
            snapshots,
            length: tokens.len(),
            is_open: *is_open,
        });
        let free = snapshots::free_slots(&mut Vec::from_iter(holders), slots, needed);
        let mut free =
            free.ok_or_else(|| invalid!("the states cannot hold these conversations"))?.into_iter();
        let mut rows = Vec::new();
        for (&(id, _), is_kept) in additions.iter().zip(&kept) {
            let index = self.index(id);
            rows.extend(self.all[index].snapshots.extend(is_kept, &mut free));
        }
        Ok(rows)
    }

    fn make_room(&mut self, growths: &[usize]) -> Result<()> {
        let rung =
            self.rung_for(growths).ok_or_else(|| invalid!("the caches cannot hold these conversations"))?;
        let new: usize = growths.iter().sum();
        for pool in 0..self.ladder.pools.len() {
            // Forgetting waits until now, since a conversation may yet be taken up from an earlier point.
            if self.held(pool, |_| 0) + new > self.ladder.rungs[rung].slots[pool] {
                for conversation in self.all.iter_mut().filter(|conversation| conversation.is_open) {
                    let first = first_seen(&self.ladder.pools[pool], conversation.tokens.len());
                    conversation.slots[pool][..first].fill(GONE);
                }
            }
        }
        let is_short = |pool| self.used(pool).iter().filter(|&&is_used| !is_used).count() < new;
        let needs_shelf =
            self.all.iter().any(|conversation| conversation.is_open && conversation.shelf.is_some());
        if rung != self.rung || needs_shelf || (0..self.ladder.pools.len()).any(is_short) {
            self.move_to(rung)?;
        }
        Ok(())
    }

    /// Shelves the closed conversations, and puts the open ones into the first slots of a rung.
    fn move_to(&mut self, rung: usize) -> Result<()> {
        let mut present = Caches::new();
        for name in self.ladder.pools.iter().flat_map(|pool| &pool.caches) {
            present.extend(self.session.take_cache(name)?.map(|rows| (name.clone(), rows)));
        }
        let mut room = self.limits.context;
        for index in (0..self.all.len()).rev().filter(|&index| !self.all[index].is_open).collect::<Vec<_>>() {
            let conversation = &mut self.all[index];
            let Some(left) = room.checked_sub(conversation.tokens.len()) else {
                self.all.remove(index);
                continue;
            };
            room = left;
            if conversation.shelf.is_none() {
                conversation.shelf = Some(gather(&self.ladder, &present, &mut [&mut *conversation])?);
            }
        }
        let mut open: Vec<_> = self.all.iter_mut().filter(|conversation| conversation.is_open).collect();
        self.session.put_caches(gather(&self.ladder, &present, &mut open)?);
        open.into_iter().for_each(|conversation| conversation.shelf = None);
        self.rung = rung;
        Ok(())
    }
}

/// The slot after `last` if that is free, and else one in a free run. The CPU skips the runs of which a token sees nothing.
fn free_slot(is_used: &[bool], last: Option<u32>) -> usize {
    let next = last.map(|last| last as usize + 1).filter(|&next| is_used.get(next) == Some(&false));
    let in_free_run = || is_used.chunks(WORD).position(|run| !run.contains(&true)).map(|run| run * WORD);
    let any = || is_used.iter().position(|&is_used| !is_used);
    next.or_else(in_free_run).or_else(any).expect("room has been made")
}

/// Caches with just the rows of these conversations, whose slots are changed to match. Each has its rows on its shelf,
/// or else in `present`.
fn gather(ladder: &Ladder, present: &Caches, conversations: &mut [&mut Conversation]) -> Result<Caches> {
    let mut gathered = Caches::new();
    for (index, pool) in ladder.pools.iter().enumerate() {
        let mut moved = HashMap::new();
        // For each conversation, the old slots that no earlier one shares.
        let mut own = Vec::new();
        for (number, conversation) in conversations.iter_mut().enumerate() {
            let place = conversation.shelf.as_ref().map(|_| number);
            let mut old = Vec::new();
            for slot in conversation.slots[index].iter_mut().filter(|slot| **slot != GONE) {
                let next = moved.len() as u32;
                *slot = *moved.entry((place, *slot)).or_insert_with(|| {
                    old.push(*slot as usize);
                    next
                });
            }
            own.push(old);
        }
        for name in &pool.caches {
            let mut parts = Vec::new();
            for (conversation, old) in conversations.iter().zip(&own).filter(|(_, old)| !old.is_empty()) {
                let rows = conversation.shelf.as_ref().unwrap_or(present).get(name);
                let rows = rows.filter(|rows| old.iter().all(|&slot| slot < rows.shape()[0]));
                let rows = rows
                    .ok_or_else(|| invalid!("the plan does not write `{name}`; compile the model again"))?;
                let width = rows.ty().width();
                let part = rows.take_runs(&[old.len(), width], old.iter().map(|slot| slot * width), width);
                // The engine and the CPU keep different types, and a model can move from one to the other.
                parts.push(part.cast(parts.first().map_or(part.dtype(), Tensor::dtype)));
            }
            if !parts.is_empty() {
                gathered.insert(name.clone(), Tensor::concat(&parts, 0));
            }
        }
    }
    Ok(gathered)
}

//! The points from which a conversation can go on, if its model has recurrent layers.
//!
//! A recurrent state cannot be wound back. So a call never writes over one, but leaves *snapshots* of the states in free
//! slots. When the slots run out, snapshots are thinned so that they lie closer together near a conversation's end.

use anekit_mil::ops::transformer::recurrence::{MOST_SPARE_SLOTS, Source, Step, WORKING_SLOTS};

/// The states after some lengths of one conversation, the shortest first.
#[derive(Clone, Default)]
pub struct Snapshots(Vec<Snapshot>);

#[derive(Clone, Copy)]
struct Snapshot {
    length: usize,
    slot: usize,
}

/// A conversation, as far as it has a claim to slots.
pub struct Holder<'a> {
    pub snapshots: &'a mut Snapshots,
    pub length: usize,
    pub is_open: bool,
}

impl Snapshots {
    /// The longest length, up to `most`, that the conversation can go on from.
    pub fn latest(&self, most: usize) -> usize {
        self.0.iter().map(|snapshot| snapshot.length).rfind(|&length| length <= most).unwrap_or(0)
    }

    pub fn truncate(&mut self, length: usize) {
        self.0.retain(|snapshot| snapshot.length <= length);
    }

    /// The rows that follow the last snapshot. Each row that `is_kept` leaves a new one, in the next of the `free` slots.
    pub fn extend(&mut self, is_kept: &[bool], free: &mut impl Iterator<Item = usize>) -> Vec<Step> {
        let (start, mut source) =
            self.0.last().map_or((0, Source::Start), |last| (last.length, Source::Slot(last.slot)));
        let mut rows = Vec::new();
        for (length, &is_kept) in (start + 1..).zip(is_kept) {
            let slot = is_kept.then(|| free.next().expect("enough slots have been freed"));
            self.0.extend(slot.map(|slot| Snapshot { length, slot }));
            rows.push(Step { source, slot });
            source = Source::RowBefore;
        }
        rows
    }
}

/// Which of `count` rows after `start` tokens leave a snapshot, if there are so many `slots` in all.
///
/// In a pass of decoding all do, since a draft may be right up to any of them. Of a prompt, the last two do: a
/// conversation goes on from the one, and the same prompt again from the other. The rest take half the spare slots at most.
pub fn rows_to_keep(start: usize, count: usize, decode_rows: usize, slots: usize) -> Vec<bool> {
    let stride = MOST_SPARE_SLOTS / (slots - WORKING_SLOTS);
    let is_kept =
        |row: usize| count <= decode_rows || row + 2 >= count || (start + row + 1).is_multiple_of(stride);
    (0..count).map(is_kept).collect()
}

/// The `count` of all the `slots` that are missed least, which their holders give up. The oldest holder is first.
///
/// `None` if the open conversations cannot spare so many.
pub fn free_slots(holders: &mut [Holder], slots: usize, count: usize) -> Option<Vec<usize>> {
    let mut worths = vec![0.0; slots];
    for (age, holder) in holders.iter().rev().enumerate() {
        for snapshot in &holder.snapshots.0 {
            worths[snapshot.slot] = holder.worth(snapshot.length, age).max(worths[snapshot.slot]);
        }
    }
    let mut free: Vec<_> = (0..slots).filter(|&slot| worths[slot].is_finite()).collect();
    free.sort_by(|&one, &other| worths[one].total_cmp(&worths[other]));
    let free = free.get(..count)?.to_vec();
    let mut is_freed = vec![false; slots];
    free.iter().for_each(|&slot| is_freed[slot] = true);
    for holder in holders {
        holder.snapshots.0.retain(|snapshot| !is_freed[snapshot.slot]);
    }
    Some(free)
}

impl Holder<'_> {
    /// A snapshot at a multiple of 2ⁿ is worth the same for as long as it is about 2ⁿ tokens from the end. `age` counts
    /// the conversations that have been used since.
    fn worth(&self, length: usize, age: usize) -> f64 {
        let distance = self.length - length;
        if distance == 0 && self.is_open {
            return f64::INFINITY;
        }
        let span = if distance == 0 { length } else { 1 << length.trailing_zeros() };
        span as f64 / ((distance + 1) * (age + 1)) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With as few slots as a large model has.
    #[test]
    fn a_long_conversation_keeps_snapshots_at_every_scale() {
        const SLOTS: usize = WORKING_SLOTS + 8;
        let mut snapshots = Snapshots::default();
        let mut length = 0;
        for count in [[256; 12].as_slice(), &[1; 300], &[8; 20]].concat() {
            let is_kept = rows_to_keep(length, count, 8, SLOTS);
            let needed = is_kept.iter().filter(|&&is_kept| is_kept).count();
            let holder = Holder { snapshots: &mut snapshots, length, is_open: true };
            let free = free_slots(&mut [holder], SLOTS, needed).unwrap();
            let rows = snapshots.extend(&is_kept, &mut free.into_iter());
            assert!(rows.iter().filter_map(|row| row.slot).all(|slot| Source::Slot(slot) != rows[0].source));
            length += count;
            assert_eq!(snapshots.latest(usize::MAX), length);
        }
        for back in [1, 5, 20, 100, 400, 1500] {
            let lost = length - back - snapshots.latest(length - back);
            assert!(lost <= 2 * back, "going back {back} tokens loses {lost} more");
        }
    }
}

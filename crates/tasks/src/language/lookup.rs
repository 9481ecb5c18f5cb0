//! Guesses the next tokens from what followed the same ones earlier in the text.
//!
//! A longer match is likelier to go on. How much likelier depends on the task, so it is learnt from each token as it
//! comes, whether or not that was drafted.

/// The chance that a match of each length goes on, before anything is known of the text. Longer ones count as the last.
const PRIORS: [f32; 8] = [0.12, 0.25, 0.4, 0.5, 0.6, 0.65, 0.7, 0.8];
/// How many outcomes a prior counts for.
const PRIOR_WEIGHT: f32 = 4.0;
/// Older outcomes fade by this factor, since an answer can turn from quoting to prose.
const MEMORY: f32 = 0.95;

#[derive(Default)]
pub struct Lookup {
    /// For each length, how often a match went on, and how often there was one.
    outcomes: [[f32; 2]; PRIORS.len()],
}

/// Where the end of a text occurred before.
struct Match {
    /// The place of the token that followed.
    next: usize,
    length: usize,
}

impl Lookup {
    /// At most `most` tokens, as long as all of them are right with a chance of `least_chance` or more.
    pub fn draft(&self, tokens: &[u32], most: usize, least_chance: f32) -> Vec<u32> {
        let mut draft = Vec::new();
        let Some(Match { next, length }) = longest_match(tokens) else { return draft };
        let mut chance = 1.0;
        for step in 0..most {
            chance *= self.chance((length + step).min(PRIORS.len()));
            if chance < least_chance {
                break;
            }
            // A match that reaches the end of the text goes round again.
            draft.push(tokens[next + step % (tokens.len() - next)]);
        }
        draft
    }

    /// Takes note that `token` followed `tokens`.
    pub fn learn(&mut self, tokens: &[u32], token: u32) {
        if let Some(Match { next, length }) = longest_match(tokens) {
            let [hits, tries] = &mut self.outcomes[length - 1];
            *hits = MEMORY * *hits + f32::from(tokens[next] == token);
            *tries = MEMORY * *tries + 1.0;
        }
    }

    fn chance(&self, length: usize) -> f32 {
        let [hits, tries] = self.outcomes[length - 1];
        (hits + PRIOR_WEIGHT * PRIORS[length - 1]) / (tries + PRIOR_WEIGHT)
    }
}

/// The latest of the longest.
fn longest_match(tokens: &[u32]) -> Option<Match> {
    let matching = |next: usize| {
        let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(PRIORS.len());
        Match { next, length: pairs.take_while(|(earlier, last)| earlier == last).count() }
    };
    (1..tokens.len()).map(matching).filter(|found| found.length > 0).max_by_key(|found| found.length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_longest_match_and_goes_round_a_cycle() {
        let lookup = Lookup::default();
        assert_eq!(lookup.draft(&[1, 2, 3, 4, 5, 9, 2, 7, 1, 2], 3, 0.0), [3, 4, 5]);
        assert_eq!(lookup.draft(&[8, 1, 2, 1, 2], 5, 0.0), [1, 2, 1, 2, 1]);
        assert_eq!(lookup.draft(&[1, 2, 3], 5, 0.0), [0; 0]);
    }

    #[test]
    fn it_drafts_more_after_hits_and_nothing_after_misses() {
        let text = [1, 2, 3, 4, 5, 6, 1, 2, 3];
        let drafted_after = |token| {
            let mut lookup = Lookup::default();
            (0..10).for_each(|_| lookup.learn(&text, token));
            lookup.draft(&text, 7, 0.3).len()
        };
        assert_eq!(
            [drafted_after(9), Lookup::default().draft(&text, 7, 0.3).len(), drafted_after(4)],
            [0, 1, 2]
        );
    }
}

//! Which token may come next. The rules are those that OpenAI decodes Whisper with.

use anekit_models::speech::Vocabulary;

const BARRED: f32 = f32::NEG_INFINITY;

/// Bars the tokens that cannot follow `said`, which is the text so far.
pub fn apply(vocabulary: &Vocabulary, has_timestamps: bool, said: &[u32], logits: &mut [f32]) {
    let first_time = vocabulary.first_time as usize;
    let defaults = &vocabulary.defaults;
    let at_start = if said.is_empty() { &defaults.begin_suppress_tokens[..] } else { &[] };
    for &token in defaults.suppress_tokens.iter().chain(at_start) {
        if let Some(logit) = usize::try_from(token).ok().and_then(|token| logits.get_mut(token)) {
            *logit = BARRED;
        }
    }
    logits[vocabulary.end as usize + 1..first_time].fill(BARRED);
    let (words, times) = logits.split_at_mut(first_time);
    if !has_timestamps {
        return times.fill(BARRED);
    }
    let from_end = |back: usize| said.len().checked_sub(back).map(|index| vocabulary.time(said[index]));
    let earliest = match (from_end(2), from_end(1)) {
        (_, None) => {
            words.fill(BARRED);
            times
                .iter_mut()
                .skip(vocabulary.latest_start.saturating_add(1))
                .for_each(|logit| *logit = BARRED);
            0
        }
        // A segment has just been closed. The next one opens, or the text ends.
        (Some(None), Some(Some(closed))) => {
            words[..vocabulary.end as usize].fill(BARRED);
            closed
        }
        // One has just been opened.
        (_, Some(Some(_))) => times.len(),
        // A segment takes some time, so that a window always moves on.
        (_, Some(None)) => {
            said.iter().rev().find_map(|&token| vocabulary.time(token)).map_or(0, |opened| opened + 1)
        }
    };
    times[..earliest].fill(BARRED);
    // The chance that a segment ends here is spread over many times.
    if log_sum(times) > largest(words) {
        words.fill(BARRED);
    }
}

fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(BARRED, f32::max)
}

/// The logarithm of the sum of the exponentials.
pub fn log_sum(logits: &[f32]) -> f32 {
    /// Nearly all of a vocabulary is so far below its best token that it adds nothing.
    const NEGLIGIBLE: f32 = 20.0;
    let largest = largest(logits);
    let counted = logits.iter().filter(|&&logit| logit > largest - NEGLIGIBLE);
    largest + counted.map(|logit| (logit - largest).exp()).sum::<f32>().ln()
}

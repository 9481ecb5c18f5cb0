//! Cuts a window's tokens at their timestamps, and decides where the next window starts.

use std::ops::Range;

use anekit_formats::sound::RATE;

use super::window::{Window, cut_in};

/// The samples from one timestamp to the next.
const TICK: usize = RATE / 50;
/// How far a timestamp may be from the sound that it marks, ...
const ERROR: usize = RATE / 4;
/// ... or one of whole seconds, as many of the subtitles that Whisper learnt from have.
const ROUNDED_ERROR: usize = RATE * 3 / 4;

/// Talk has about four tokens a second. Fewer than this, over so many samples, suggest that a sentence was left out.
const FEWEST_TOKENS_A_SECOND: f32 = 2.5;
const SHORTEST_JUDGED: usize = 4 * RATE;

#[derive(Debug, PartialEq)]
pub struct Span {
    /// Of the window's samples.
    pub samples: Range<usize>,
    pub tokens: Vec<u32>,
}

/// The spans that are settled, and how many samples they settle. That is never 0.
pub fn split(tokens: &[u32], first_time: u32, window: &Window) -> (Vec<Span>, usize) {
    let mut spans = Vec::new();
    let mut open = Span { samples: 0..window.length, tokens: Vec::new() };
    for &token in tokens {
        let Some(ticks) = token.checked_sub(first_time) else {
            open.tokens.push(token);
            continue;
        };
        let time = (ticks as usize * TICK).min(window.length);
        if !open.tokens.is_empty() {
            spans.push(Span { samples: open.samples.start..time, tokens: std::mem::take(&mut open.tokens) });
        }
        open.samples.start = time;
    }
    let Some(last) = spans.last() else {
        spans.extend(Some(open).filter(|open| !open.tokens.is_empty()));
        return (spans, window.length);
    };
    let has_heard_all = open.tokens.is_empty() && last.samples.end + error(last) >= window.end_of_speech();
    if has_heard_all && window.is_closed {
        return (spans, window.length);
    }
    if has_heard_all && spans.len() > 1 {
        // The window's edge may have gone through its last word.
        spans.pop();
    }
    let settled = seam(&mut spans, window);
    (spans, settled.clamp(1, window.length))
}

/// Whisper may pass over a sentence, above all one that is said twice. This finds a span with too little text for the
/// sound since the one before, and a pause in that, at which to end the window for another try.
pub fn earlier_end(spans: &[Span], window: &Window) -> Option<usize> {
    let mut start = 0;
    for span in spans {
        let stretch = start..span.samples.end;
        start = stretch.end;
        let overlap =
            |pause: &Range<usize>| pause.end.min(stretch.end).saturating_sub(pause.start.max(stretch.start));
        let sound = stretch.len() - window.pauses.iter().map(overlap).sum::<usize>();
        let seconds = sound as f32 / RATE as f32;
        if sound < SHORTEST_JUDGED || span.tokens.len() as f32 >= FEWEST_TOKENS_A_SECOND * seconds {
            continue;
        }
        let is_inside =
            |pause: &&Range<usize>| stretch.start + RATE < pause.start && pause.end + RATE < stretch.end;
        if let Some(pause) = window.pauses.iter().filter(is_inside).max_by_key(|pause| pause.len()) {
            return Some(cut_in(pause));
        }
    }
    None
}

fn error(span: &Span) -> usize {
    if span.samples.end.is_multiple_of(RATE) { ROUNDED_ERROR } else { ERROR }
}

/// A window that starts within a word repeats it or loses it. So the next one starts after the last span that ends at a
/// pause, and the spans after that are dropped, unless they are most of this window.
fn seam(spans: &mut Vec<Span>, window: &Window) -> usize {
    let last = spans.last().map_or(window.length, |last| last.samples.end);
    for (index, span) in spans.iter().enumerate().rev().take_while(|(_, span)| 2 * span.samples.end >= last) {
        let pause = window.pause_near(span.samples.end, error(span));
        if let Some(cut) = pause.filter(|pause| pause.start > span.samples.start).map(cut_in) {
            // What is taken for a long pause may be a far quieter voice.
            let cut = cut.min(span.samples.end + RATE);
            spans.truncate(index + 1);
            return cut;
        }
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_TIME: u32 = 1000;

    /// A number with a point is a timestamp in seconds, and any other stands for so many tokens of text.
    fn tokens(script: &str) -> Vec<u32> {
        let of_word = |word: &str| match word.parse() {
            Ok(count) => vec![7; count],
            Err(_) => vec![FIRST_TIME + (word.parse::<f32>().unwrap() * 50.0).round() as u32],
        };
        script.split(' ').flat_map(of_word).collect()
    }

    fn samples(seconds: f32) -> usize {
        (seconds * 50.0).round() as usize * TICK
    }

    fn window(is_closed: bool, pauses: &[[f32; 2]]) -> Window {
        let pauses = pauses.iter().map(|&[start, end]| samples(start)..samples(end)).collect();
        Window { length: 30 * RATE, is_closed, audible: 0..30 * RATE, pauses }
    }

    /// The spans that are kept, and the seconds that are settled.
    fn outcome(script: &str, window: &Window) -> (usize, f32) {
        let (spans, settled) = split(&tokens(script), FIRST_TIME, window);
        (spans.len(), settled as f32 / RATE as f32)
    }

    #[test]
    fn a_window_that_was_heard_to_its_closing_pause_is_settled() {
        let closed = window(true, &[[27.3, 30.0]]);
        assert_eq!(outcome("0.0 40 12.5 13.0 50 27.0", &closed), (2, 30.0));
        assert_eq!(outcome("90", &closed), (1, 30.0));
        assert_eq!(outcome("0.0", &closed), (0, 30.0));
    }

    #[test]
    fn the_next_window_follows_the_last_timestamp_if_the_model_stops_early_or_is_cut_off() {
        assert_eq!(outcome("0.0 40 12.5", &window(true, &[])), (1, 12.5));
        assert_eq!(outcome("0.0 40 12.5 13.0 50", &window(true, &[])), (1, 12.5));
        assert_eq!(outcome("0.0 40 12.5 13.0 50 29.9", &window(false, &[])), (1, 12.5));
    }

    #[test]
    fn a_seam_moves_to_a_pause_as_far_as_its_timestamp_may_be_off() {
        let open = window(false, &[[14.1, 14.5], [25.6, 26.2]]);
        assert_eq!(outcome("0.0 40 14.2 14.2 40 25.0 25.0", &open), (2, 26.0));
        assert_eq!(outcome("0.0 40 14.2 14.2 40 25.1 25.1", &open), (1, 14.3));
    }

    #[test]
    fn too_little_text_for_its_sound_shortens_the_window() {
        let window = window(true, &[[6.0, 11.0], [17.0, 30.0]]);
        let end = |script| earlier_end(&split(&tokens(script), FIRST_TIME, &window).0, &window);
        assert_eq!(end("0.0 21 17.0"), Some(samples(10.8)));
        assert_eq!(end("0.0 42 17.0"), None);
    }
}

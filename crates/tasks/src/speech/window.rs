//! What the level of a window's sound tells: where it is silent, and where speech pauses.

use std::ops::Range;

use anekit_formats::sound::RATE;

const FRAME: usize = RATE / 50;
/// The power of a frame at 70 dB below full scale, which is a few steps of 16-bit sound.
const SILENCE: f32 = 1e-7;
/// A pause is 25 dB below the loud frames of its window, ...
const PAUSE: f32 = 0.003;
/// ... for longer than a mouth closes within a word.
const SHORTEST_PAUSE: usize = RATE / 5;
/// One of this length is as likely to end a sentence as any longer one.
const LONG_PAUSE: usize = RATE / 2;
/// A window starts so long before the sound that it is for.
pub const LEAD: usize = RATE / 5;

/// The sound that the model hears at once. Positions are in samples.
#[derive(Clone)]
pub struct Window {
    /// Without the silence that pads it.
    pub length: usize,
    /// It ends with the sound or in a pause, and so not within a word.
    pub is_closed: bool,
    /// From the first frame that is not silent to the last.
    pub audible: Range<usize>,
    pub pauses: Vec<Range<usize>>,
}

impl Window {
    /// The window that starts `samples`, of at most `most`. It ends early, if there is a pause near its end.
    ///
    /// `None` if all is silent. Whisper makes up words for silence, so it is not shown any.
    pub fn of(samples: &[f32], most: usize) -> Option<Self> {
        let length = samples.len().min(most);
        let powers: Vec<_> = samples[..length].chunks(FRAME).map(power).collect();
        let first = powers.iter().position(|&power| power > SILENCE)?;
        let last = powers.iter().rposition(|&power| power > SILENCE)?;
        let audible = first * FRAME..length.min((last + 1) * FRAME);
        let mut window = Self { length, is_closed: samples.len() <= most, audible, pauses: pauses(&powers) };
        let late = window.pauses.iter().filter(|pause| pause.end > most - most / 4);
        if !window.is_closed
            && let Some(pause) = late.max_by_key(|pause| pause.len().min(LONG_PAUSE))
        {
            (window.length, window.is_closed) = (cut_in(pause), true);
        }
        Some(window)
    }

    /// The pause that a position is in, or the nearest one within `reach` of it.
    pub fn pause_near(&self, position: usize, reach: usize) -> Option<&Range<usize>> {
        let distance = |pause: &&Range<usize>| position.clamp(pause.start, pause.end).abs_diff(position);
        self.pauses.iter().filter(|pause| distance(pause) <= reach).min_by_key(distance)
    }

    /// Where the last pause starts, if the window ends in one, and otherwise where the window ends.
    pub fn end_of_speech(&self) -> usize {
        self.pause_near(self.length, 0).map_or(self.length, |pause| pause.start)
    }
}

/// Where in a pause the next window is best started.
pub fn cut_in(pause: &Range<usize>) -> usize {
    pause.end - LEAD.min(pause.len() / 2)
}

fn pauses(powers: &[f32]) -> Vec<Range<usize>> {
    let mut audible: Vec<_> = powers.iter().copied().filter(|&power| power > SILENCE).collect();
    audible.sort_by(f32::total_cmp);
    let threshold = SILENCE.max(PAUSE * audible[audible.len() * 9 / 10]);
    let is_quiet = |power: &f32| *power <= threshold;
    let mut pauses = Vec::new();
    let mut start = 0;
    for run in powers.chunk_by(|one, next| is_quiet(one) == is_quiet(next)) {
        let end = start + run.len() * FRAME;
        if is_quiet(&run[0]) && end - start >= SHORTEST_PAUSE {
            pauses.push(start..end);
        }
        start = end;
    }
    pauses
}

/// About its mean, since some recorders add an offset.
fn power(frame: &[f32]) -> f32 {
    let mean = frame.iter().sum::<f32>() / frame.len() as f32;
    frame.iter().map(|sample| (sample - mean).powi(2)).sum::<f32>() / frame.len() as f32
}

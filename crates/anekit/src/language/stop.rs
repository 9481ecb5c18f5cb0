//! Ends generated text at the first of some stop sequences.

/// Holds back whatever may yet turn out to be the start of a stop sequence.
pub struct Stops<'a> {
    sequences: &'a [String],
    held: String,
}

impl<'a> Stops<'a> {
    pub fn new(sequences: &'a [String]) -> Self {
        Self { sequences, held: String::new() }
    }

    /// The text that is now safe to show, and whether a stop sequence follows it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        let mut text = std::mem::take(&mut self.held) + piece;
        if let Some(start) = self.sequences.iter().filter_map(|stop| text.find(stop.as_str())).min() {
            text.truncate(start);
            return (text, true);
        }
        let is_prefix = |&start: &usize| self.sequences.iter().any(|stop| stop.starts_with(&text[start..]));
        let start = text.char_indices().map(|(start, _)| start).find(is_prefix).unwrap_or(text.len());
        self.held = text.split_off(start);
        (text, false)
    }

    /// As [`push`](Self::push), for the last piece.
    pub fn finish(mut self, piece: &str) -> (String, bool) {
        let (text, has_stopped) = self.push(piece);
        (text + &self.held, has_stopped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_what_cutting_the_whole_text_would_however_it_arrives() {
        let sequences = ["aab".to_string(), "é\n".into()];
        for (whole, expected) in
            [("xaaaby", "xa"), ("caféé\nno", "café"), ("ends in aa", "ends in aa"), ("aab", "")]
        {
            for size in 1..=4 {
                let (letters, mut stops, mut shown): (Vec<_>, _, _) =
                    (whole.chars().collect(), Stops::new(&sequences), String::new());
                let has_stopped = letters.chunks(size).any(|piece| {
                    let (text, has_stopped) = stops.push(&String::from_iter(piece));
                    shown += &text;
                    has_stopped
                });
                assert_eq!((shown + &stops.finish("").0, has_stopped), (expected.into(), whole != expected));
            }
        }
    }
}

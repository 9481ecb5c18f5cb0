//! Ends generated text at the first of some stop sequences.

/// Holds back whatever may yet turn out to be the start of a stop sequence.
pub struct Stops {
    sequences: Vec<String>,
    held: String,
    /// For each character of `held`, whether it is text. The others spell a special token.
    is_text: Vec<bool>,
}

impl Stops {
    pub fn new(sequences: Vec<String>) -> Self {
        Self { sequences, held: String::new(), is_text: Vec::new() }
    }

    /// The text that is now safe to show, and whether a stop sequence follows it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        self.hold(piece, true)
    }

    /// As [`push`](Self::push), for a special token. It is never shown, and only a sequence that spells all of it
    /// sees it.
    pub fn push_special(&mut self, spelling: &str) -> (String, bool) {
        let is_awaited = self.sequences.iter().any(|stop| stop.contains(spelling));
        self.hold(if is_awaited { spelling } else { "" }, false)
    }

    /// As [`push`](Self::push), for the last piece.
    pub fn finish(mut self, piece: &str) -> (String, bool) {
        let (text, has_stopped) = self.push(piece);
        (text + &self.release(self.held.len()), has_stopped)
    }

    fn hold(&mut self, piece: &str, is_text: bool) -> (String, bool) {
        self.held += piece;
        self.is_text.extend(piece.chars().map(|_| is_text));
        if let Some(start) = self.sequences.iter().filter_map(|stop| self.held.find(stop.as_str())).min() {
            let text = self.release(start);
            self.release(self.held.len());
            return (text, true);
        }
        let is_prefix =
            |&start: &usize| self.sequences.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let start =
            self.held.char_indices().map(|(start, _)| start).find(is_prefix).unwrap_or(self.held.len());
        (self.release(start), false)
    }

    /// Gives up the first `bytes` of what is held, and returns the text among them.
    fn release(&mut self, bytes: usize) -> String {
        let is_text = self.is_text.drain(..self.held[..bytes].chars().count());
        self.held
            .drain(..bytes)
            .zip(is_text)
            .filter_map(|(letter, is_text)| is_text.then_some(letter))
            .collect()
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
                    (whole.chars().collect(), Stops::new(sequences.to_vec()), String::new());
                let has_stopped = letters.chunks(size).any(|piece| {
                    let (text, has_stopped) = stops.push(&String::from_iter(piece));
                    shown += &text;
                    has_stopped
                });
                assert_eq!((shown + &stops.finish("").0, has_stopped), (expected.into(), whole != expected));
            }
        }
    }

    #[test]
    fn a_special_token_can_be_part_of_a_sequence_but_is_never_shown() {
        let mut stops = Stops::new(vec!["<start>user".into(), "end".into()]);
        assert_eq!(stops.push_special("<end>"), ("".into(), false));
        assert_eq!(stops.push_special("<start>"), ("".into(), false));
        assert_eq!(stops.push("us"), ("".into(), false));
        assert_eq!(stops.push("a"), ("usa".into(), false));
        stops.push_special("<start>");
        assert_eq!(stops.push("users"), ("".into(), true));
    }
}

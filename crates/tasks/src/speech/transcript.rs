//! What was said and when, and its forms as subtitles.

/// The text of a sound.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// All the segments, joined as their language joins words.
    pub text: String,
    /// The code of the spoken language. `None` if it was to be detected, and nothing was said.
    pub language: Option<String>,
    /// The seconds of sound that it covers.
    pub duration: f64,
    /// In order.
    pub segments: Vec<Segment>,
    /// Why the engine's answer is not to be trusted. As a rule there are none.
    pub warnings: Vec<String>,
}

/// About a sentence. The last four fields describe the whole window that it came from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// In seconds from the start of the sound.
    pub start: f64,
    /// In seconds too.
    pub end: f64,
    /// Without spaces around it.
    pub text: String,
    /// The ids of the text.
    pub tokens: Vec<u32>,
    /// That of the attempt which was kept.
    pub temperature: f32,
    /// The mean log-probability of the tokens. Below -1, the text is a guess.
    pub avg_logprob: f32,
    /// How well the text compresses. Above 2.4, it repeats itself.
    pub compression_ratio: f32,
    /// How likely the model finds it that nothing is said.
    pub no_speech_prob: f32,
}

impl Transcript {
    /// As SubRip subtitles.
    pub fn to_srt(&self) -> String {
        let cue = |(index, segment): (usize, &Segment)| {
            // SubRip has no escapes. A word joiner, which is invisible, keeps players from seeing markup.
            let text = segment
                .line()
                .replace('<', "<\u{2060}")
                .replace('{', "{\u{2060}")
                .replace("-->", "--\u{2060}>");
            format!("{}\n{}\n{text}\n\n", index + 1, segment.times(','))
        };
        self.segments.iter().enumerate().map(cue).collect()
    }

    /// As WebVTT subtitles.
    pub fn to_vtt(&self) -> String {
        let cue = |segment: &Segment| {
            let text = segment.line().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            format!("{}\n{text}\n\n", segment.times('.'))
        };
        ["WEBVTT\n\n".into()].into_iter().chain(self.segments.iter().map(cue)).collect()
    }
}

impl Segment {
    /// A blank line would end a cue.
    fn line(&self) -> String {
        self.text.replace(char::is_control, " ")
    }

    fn times(&self, point: char) -> String {
        let clock = |seconds: f64| {
            let ms = (seconds * 1000.0).round() as u64;
            let (hours, minutes, seconds) = (ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60);
            format!("{hours:02}:{minutes:02}:{seconds:02}{point}{:03}", ms % 1000)
        };
        format!("{} --> {}", clock(self.start), clock(self.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subtitles_have_their_clocks_and_text_stays_text() {
        let segment = Segment {
            start: 59.9996,
            end: 36_061.02,
            text: "<i>R&D\n\n1 --> 2".into(),
            tokens: Vec::new(),
            temperature: 0.0,
            avg_logprob: 0.0,
            compression_ratio: 0.0,
            no_speech_prob: 0.0,
        };
        let transcript = Transcript { segments: vec![segment], ..Transcript::default() };
        assert_eq!(
            transcript.to_srt(),
            "1\n00:01:00,000 --> 10:01:01,020\n<\u{2060}i>R&D  1 --\u{2060}> 2\n\n"
        );
        assert_eq!(
            transcript.to_vtt(),
            "WEBVTT\n\n00:01:00.000 --> 10:01:01.020\n&lt;i&gt;R&amp;D  1 --&gt; 2\n\n"
        );
    }
}

//! The tokens that steer Whisper, and how its publisher wants it decoded.

use std::path::Path;

use anekit_mil::{Context, Result, bail, ensure, invalid};

use super::languages;
use crate::json::Keys;
use crate::text::{GENERATION_FILE, TOKENIZER_FILE};
use crate::{GenerationDefaults, Tokenizer};

/// The models for English alone have one token fewer than this.
const MULTILINGUAL_SIZE: usize = 51865;
const ENGLISH: &str = "en";

/// The ids run in this order: text, `end`, the other control tokens, and from `first_time` on the timestamps.
pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    pub end: u32,
    pub start: u32,
    pub transcribe: u32,
    pub translate: u32,
    /// It opens a prompt.
    pub previous: u32,
    pub no_speech: u32,
    pub no_timestamps: u32,
    pub first_time: u32,
    /// How many ticks into a window its first segment may start.
    pub latest_start: usize,
    pub languages: Vec<Language>,
    /// Otherwise it knows only English, and is told neither a language nor a task.
    pub is_multilingual: bool,
    /// What a fine-tuned model was saved to do.
    pub default_language: Option<Language>,
    pub translates_by_default: bool,
    pub defaults: GenerationDefaults,
}

#[derive(Clone)]
pub struct Language {
    pub code: String,
    pub token: u32,
}

impl Vocabulary {
    /// `size` is the model's number of logits.
    pub fn load(folder: &Path, size: usize) -> Result<Self> {
        let tokenizer = Tokenizer::load(folder)?;
        let foreign = || {
            let file = folder.join(TOKENIZER_FILE);
            invalid!(
                "{} lacks Whisper's control tokens; copy the original model's file there",
                file.display()
            )
        };
        let id = |name: &str| tokenizer.id_of(&format!("<|{name}|>")).ok_or_else(foreign);
        let [end, start, translate, transcribe, previous, no_timestamps] =
            ["endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "notimestamps"]
                .map(id);
        let [end, start, translate, transcribe, previous, no_timestamps] =
            [end?, start?, translate?, transcribe?, previous?, no_timestamps?];
        let no_speech = id("nospeech").or_else(|_| id("nocaptions"))?;
        let order =
            [end, start, translate, transcribe, previous, no_speech, no_timestamps, no_timestamps + 2];
        ensure!(
            order.is_sorted() && (no_timestamps as usize) + 2 < size,
            "the control tokens of {} do not fit the model's {size} tokens; they do not belong together",
            folder.join(TOKENIZER_FILE).display()
        );
        let language =
            |token| Some(Language { code: languages::code(&tokenizer.special_spelling(token)?), token });
        let languages: Vec<_> = (start + 1..translate).filter_map(language).collect();
        if languages.is_empty() {
            return Err(foreign());
        }

        let mut vocabulary = Self {
            end,
            start,
            transcribe,
            translate,
            previous,
            no_speech,
            no_timestamps,
            first_time: no_timestamps + 1,
            latest_start: 50,
            languages,
            is_multilingual: size >= MULTILINGUAL_SIZE,
            default_language: None,
            translates_by_default: false,
            defaults: GenerationDefaults::load(folder)?,
            tokenizer,
        };
        let path = folder.join(GENERATION_FILE);
        vocabulary.configure(Keys::read_optional(&path)?.unwrap_or_default()).at(|| path.display())?;
        Ok(vocabulary)
    }

    fn configure(&mut self, mut keys: Keys) -> Result<()> {
        self.latest_start = keys.take("max_initial_timestamp_index")?.unwrap_or(self.latest_start);
        self.is_multilingual = keys.take("is_multilingual")?.unwrap_or(self.is_multilingual);
        if !self.is_multilingual {
            self.languages = vec![Language { code: ENGLISH.into(), ..self.languages[0].clone() }];
            self.default_language = self.languages.first().cloned();
        }
        // Older models force the language and the task by their tokens, and newer ones name them.
        let forced: Vec<(usize, Option<u32>)> = keys.take("forced_decoder_ids")?.unwrap_or_default();
        self.defaults.unsupported.retain(|key| key != "forced_decoder_ids");
        let is_forced = |token| forced.iter().any(|&(_, forced)| forced == Some(token));
        if let Some(name) = keys.take::<String>("language")? {
            self.default_language = Some(self.language(&name)?);
        } else if let Some(language) = self.languages.iter().find(|language| is_forced(language.token)) {
            self.default_language = Some(language.clone());
        }
        self.translates_by_default = match keys.take::<String>("task")? {
            Some(task) => task == "translate",
            None => is_forced(self.translate),
        };
        Ok(())
    }

    /// One of the model's languages, by its code or its English name.
    pub fn language(&self, name: &str) -> Result<Language> {
        let code = languages::code(name);
        if let Some(language) = self.languages.iter().find(|language| language.code == code) {
            return Ok(language.clone());
        }
        ensure!(self.is_multilingual, "this model knows only English, not {name:?}; use one without `.en`");
        let mut codes: Vec<_> = self.languages.iter().map(|language| language.code.as_str()).collect();
        codes.sort_unstable();
        bail!(
            "this model does not know the language {name:?}; use an English name, or one of {}",
            codes.join(" ")
        )
    }

    /// The tokens that say what is to be written.
    pub fn opening(&self, language: &Language, translates: bool) -> Vec<u32> {
        let task = if translates { self.translate } else { self.transcribe };
        if self.is_multilingual { vec![self.start, language.token, task] } else { vec![self.start] }
    }

    /// The tokens of a text, in which the spelling of a control token or a timestamp is only text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for piece in text.split_inclusive('<') {
            tokens.extend(self.tokenizer.encode(piece, false)?);
        }
        tokens.retain(|&token| token < self.end);
        Ok(tokens)
    }

    /// The text of some tokens, without their timestamps.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text: Vec<_> = tokens.iter().copied().filter(|&token| token < self.end).collect();
        self.tokenizer.decode(&text)
    }

    /// How many ticks into the window a token stands for, if it is a timestamp.
    pub fn time(&self, token: u32) -> Option<usize> {
        token.checked_sub(self.first_time).map(|ticks| ticks as usize)
    }
}

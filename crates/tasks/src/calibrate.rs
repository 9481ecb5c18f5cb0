//! A user's sample data, as the calls from which a plan gets its shapes and its scales.

use anekit_mil::module::Trial;
use anekit_mil::{self as mil, Context, Result, bail, ensure};
use anekit_models::Tokenizer;
use anekit_runtime::Job;

use crate::source::{GraphSource, LanguageSource, Source, SpeechSource};
use crate::{Audio, Tensor};

/// More text than this adds time and little else.
const MOST_TOKENS: usize = 4096;

/// Data like that which a model will be given, for [`Options::samples`](crate::Options::samples).
#[derive(Clone, Debug)]
pub struct Samples(Content);

#[derive(Clone, Debug)]
enum Content {
    Arrays(Vec<Vec<(String, Tensor)>>),
    Text(String),
    Sound(Vec<f32>),
}

impl Samples {
    /// For a graph: the named inputs of one or more calls. A model is compiled for each of their shapes.
    pub fn arrays<'a>(calls: impl IntoIterator<Item = Vec<(&'a str, Tensor)>>) -> Self {
        let owned = |call: Vec<(&str, Tensor)>| {
            call.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect()
        };
        Self(Content::Arrays(calls.into_iter().map(owned).collect()))
    }

    /// For a language model: a text, of which the first 4096 tokens are used.
    pub fn text(text: impl Into<String>) -> Self {
        Self(Content::Text(text.into()))
    }

    /// For a speech model: a recording, of which the first 30 seconds are used.
    pub fn audio(audio: Audio) -> crate::Result<Self> {
        Ok(Self(Content::Sound(audio.first_window()?)))
    }

    fn kind(&self) -> &'static str {
        match self.0 {
            Content::Arrays(_) => "arrays",
            Content::Text(_) => "text",
            Content::Sound(_) => "sound",
        }
    }

    /// The data of each call of a graph, in the order and the types of its inputs.
    pub(crate) fn admitted(&self, graph: &GraphSource) -> Result<Vec<Vec<mil::Tensor>>> {
        let Content::Arrays(calls) = &self.0 else {
            bail!("this model takes arrays as its samples, not {}", self.kind())
        };
        ensure!(!calls.is_empty(), "there is no sample to calibrate with");
        let admit = |(index, call): (usize, &Vec<(String, Tensor)>)| {
            let named: Vec<_> = call.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
            let data = graph.admit(&named, index as u64);
            if calls.len() == 1 { data } else { data.at(|| format!("sample {}", index + 1)) }
        };
        calls.iter().enumerate().map(admit).collect()
    }

    /// The job for these samples. A graph's interface learns the values that its function now holds for.
    pub(crate) fn job(&self, source: &mut Source) -> Result<Job> {
        match source {
            Source::Graph(graph) => self.graph_job(graph),
            Source::Language(language) => Ok(Job { samples: self.reading(language)?, ..language.job()? }),
            Source::Speech(speech) => Ok(Job { samples: vec![self.hearing(speech)?], ..speech.job()? }),
        }
    }

    fn graph_job(&self, graph: &mut GraphSource) -> Result<Job> {
        let calls = self.admitted(graph)?;
        for (port, tensor) in calls.iter().flat_map(|data| graph.interface.inputs.iter().zip(data)) {
            let is_all_nan = tensor.count() > 0 && tensor.to_f32().iter().all(|number| number.is_nan());
            ensure!(
                !is_all_nan,
                "the sample of `{}` is all NaN, so it says nothing of the model's range",
                port.name().escape_debug()
            );
        }
        graph.job_for(&calls)
    }

    fn hearing(&self, speech: &SpeechSource) -> Result<Trial> {
        let Content::Sound(samples) = &self.0 else {
            bail!("a speech model takes a sound file as its sample, not {}", self.kind())
        };
        speech.trial(samples)
    }

    fn reading(&self, language: &LanguageSource) -> Result<Vec<Trial>> {
        let Content::Text(text) = &self.0 else {
            bail!("a language model takes a text as its sample, not {}", self.kind())
        };
        let tokens =
            Tokenizer::load(&language.folder)?.encode_start([Ok(text.as_str())], true, MOST_TOKENS)?;
        ensure!(!tokens.is_empty(), "the text to calibrate with is empty");
        Ok(language.reader()?.trials(&tokens))
    }
}

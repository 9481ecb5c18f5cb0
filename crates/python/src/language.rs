//! Language models.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anekit::{Finish, GenerateOptions, Message, Prompt};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::settings::{configure, options};
use crate::task::{Task, lock, record, wait};

type ScoreFields = (Vec<u32>, Vec<f32>, f64, Vec<String>);

#[pyclass(frozen, module = "anekit._native")]
pub struct LanguageModel {
    model: Arc<Mutex<anekit::LanguageModel>>,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    context: usize,
    #[pyo3(get)]
    has_chat_template: bool,
}

#[derive(FromPyObject)]
enum PromptArgument {
    Raw(String),
    Chat(Vec<(String, String)>),
}

impl From<PromptArgument> for Prompt {
    fn from(prompt: PromptArgument) -> Self {
        match prompt {
            PromptArgument::Raw(text) => Self::raw(text),
            PromptArgument::Chat(turns) => Self::chat(
                turns.into_iter().map(|(role, content)| Message::new(role, content)).collect::<Vec<_>>(),
            ),
        }
    }
}

#[pymethods]
impl LanguageModel {
    #[new]
    fn new(py: Python, model: PathBuf, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = options(keywords)?;
        let model = wait(py, move || anekit::LanguageModel::load(model, &options))?;
        Ok(Self {
            device: model.device().to_string(),
            context: model.context(),
            has_chat_template: model.has_chat_template(),
            model: Arc::new(model.into()),
        })
    }

    fn stream(&self, prompt: PromptArgument, keywords: &Bound<PyDict>) -> PyResult<Task> {
        let options = configure! { keywords, options = GenerateOptions::new();
            max_tokens: usize => options.max_tokens(max_tokens),
            temperature: f32 => options.temperature(temperature),
            top_p: f32 => options.top_p(top_p),
            top_k: usize => options.top_k(top_k),
            seed: u64 => options.seed(seed),
            ignore_eos: bool => options.ignore_eos(ignore_eos),
            stop: Vec<String> => stop.into_iter().fold(options, GenerateOptions::stop),
        };
        let model = self.model.clone();
        Task::start(move |update, stop| {
            let generation = lock(&model).stream(&prompt.into(), &options.cancel_on(stop), |text| {
                update(record!(text = text.to_string()));
                ControlFlow::Continue(())
            })?;
            let anekit::Generation {
                text,
                prompt_tokens,
                tokens,
                prefill_tokens_per_s,
                decode_tokens_per_s,
                decode_passes,
                warnings,
                ..
            } = generation;
            let finish = match generation.finish {
                Finish::End => "end",
                Finish::MaxTokens => "max_tokens",
                Finish::Context => "context",
                Finish::StopSequence => "stop",
                _ => "stopped",
            };
            Ok(record!(
                text,
                prompt_tokens,
                tokens,
                finish,
                prefill_tokens_per_s,
                decode_tokens_per_s,
                decode_passes,
                warnings
            ))
        })
    }

    fn score(&self, py: Python, text: String, max_tokens: Option<usize>) -> PyResult<ScoreFields> {
        let model = self.model.clone();
        wait(py, move || {
            lock(&model)
                .score(&text, max_tokens)
                .map(|score| (score.tokens, score.logprobs, score.perplexity, score.warnings))
        })
    }
}

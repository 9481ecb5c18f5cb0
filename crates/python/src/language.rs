//! Language models.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anekit::{Finish, GenerateOptions, Logprob, Message, Prompt, Tool, ToolCall, ToolChoice};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::settings::{configure, options, word};
use crate::task::{Task, lock, raise, record, wait};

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
    Chat(Vec<MessageArgument>),
    Ids(Vec<u32>),
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct MessageArgument {
    role: String,
    content: String,
    name: Option<String>,
    reasoning_content: Option<String>,
    /// Each with its id, its name and its arguments.
    tool_calls: Vec<(String, String, String)>,
    tool_call_id: Option<String>,
}

impl From<PromptArgument> for Prompt {
    fn from(prompt: PromptArgument) -> Self {
        match prompt {
            PromptArgument::Raw(text) => Self::raw(text),
            PromptArgument::Chat(turns) => Self::chat(Vec::from_iter(turns.into_iter().map(Message::from))),
            PromptArgument::Ids(ids) => Self::ids(ids),
        }
    }
}

impl From<MessageArgument> for Message {
    fn from(turn: MessageArgument) -> Self {
        let mut message = Self::new(turn.role, turn.content);
        message.name = turn.name;
        message.reasoning = turn.reasoning_content;
        message.tool_call_id = turn.tool_call_id;
        for (id, name, arguments) in turn.tool_calls {
            message.tool_calls.push(ToolCall::new(id, name, arguments));
        }
        message
    }
}

/// Tools and variables come as JSON.
fn with_offer(prompt: Prompt, keywords: &Bound<PyDict>) -> PyResult<Prompt> {
    Ok(configure! { keywords, prompt = prompt;
        tools: Vec<String> => prompt.tools(tools.into_iter().map(word).collect::<PyResult<Vec<Tool>>>()?),
        tool_choice: String => prompt.tool_choice(match tool_choice.as_str() {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "required" => ToolChoice::Required,
            _ => ToolChoice::Named(tool_choice),
        }),
        parallel_tool_calls: bool => prompt.parallel_tool_calls(parallel_tool_calls),
        thinking: bool => prompt.thinking(thinking),
        chat_template_kwargs: String => prompt.template_variables(&chat_template_kwargs).map_err(raise)?,
    })
}

/// Each token's id and log-probability, with the likeliest at its place.
fn logprob_fields(logprobs: &[Logprob]) -> Vec<(u32, f32, BTreeMap<u32, f32>)> {
    let top = |one: &Logprob| one.top.iter().map(|other| (other.token, other.logprob)).collect();
    logprobs.iter().map(|one| (one.token, one.logprob, top(one))).collect()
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

    fn stream(
        &self,
        prompt: PromptArgument,
        offer: &Bound<PyDict>,
        keywords: &Bound<PyDict>,
    ) -> PyResult<Task> {
        let prompt = with_offer(prompt.into(), offer)?;
        let is_told_of_thinking = offer.get_item("thinking")?.is_some_and(|thinking| !thinking.is_none());
        let options = configure! { keywords, options = GenerateOptions::new().separate_reasoning(is_told_of_thinking);
            max_tokens: usize => options.max_tokens(max_tokens),
            temperature: f32 => options.temperature(temperature),
            top_p: f32 => options.top_p(top_p),
            top_k: usize => options.top_k(top_k),
            min_p: f32 => options.min_p(min_p),
            repetition_penalty: f32 => options.repetition_penalty(repetition_penalty),
            logit_bias: BTreeMap<u32, f32> => logit_bias.into_iter().fold(options, |all, (id, bias)| all.logit_bias(id, bias)),
            logprobs: usize => options.logprobs(logprobs),
            schema: String => options.schema(word(schema)?),
            seed: u64 => options.seed(seed),
            ignore_eos: bool => options.ignore_eos(ignore_eos),
            stop: Vec<String> => stop.into_iter().fold(options, GenerateOptions::stop),
        };
        let model = self.model.clone();
        Task::start(move |update, stop| {
            let generation = lock(&model).stream(&prompt, &options.cancel_on(stop), |text| {
                update(record!(text = text.to_string()));
                ControlFlow::Continue(())
            })?;
            let logprobs = logprob_fields(&generation.logprobs);
            let calls = generation.tool_calls.into_iter();
            let tool_calls = Vec::from_iter(calls.map(|call| (call.id, call.name, call.arguments)));
            let anekit::Generation {
                reasoning: reasoning_content,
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
                warnings,
                reasoning_content,
                tool_calls,
                logprobs,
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

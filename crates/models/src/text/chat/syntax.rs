//! How each family of models writes its thoughts and its calls of tools.
//!
//! A fine-tuned model may have another's template, so the template decides and not the architecture.

use serde_json::Value;

use super::python_json;
use super::values::GEMMA_QUOTES;

/// The markers round a model's thoughts.
pub struct Thoughts {
    pub open: &'static str,
    pub close: &'static str,
    /// Markers round the answer that follows, which are no part of it.
    pub answer_tags: &'static [&'static str],
}

impl Thoughts {
    /// What nearly all models write, even some whose template does not say so.
    pub const USUAL: Self = Self { open: "<think>", close: "</think>", answer_tags: &[] };
    const GEMMA: Self = Self { open: "<|channel>thought", close: "<channel|>", answer_tags: &[] };
    const GRANITE: Self = Self { answer_tags: &["<response>", "</response>"], ..Self::USUAL };
    const MISTRAL: Self = Self { open: "[THINK]", close: "[/THINK]", answer_tags: &[] };

    pub(super) fn of(template: &str) -> Option<&'static Self> {
        let is_named = |thoughts: &&Self| {
            let has_markers = template.contains(thoughts.open) || template.contains(thoughts.close);
            has_markers && thoughts.answer_tags.iter().all(|tag| template.contains(tag))
        };
        [&Self::GEMMA, &Self::MISTRAL, &Self::GRANITE, &Self::USUAL].into_iter().find(is_named)
    }
}

/// Calls are `open`, `before_first`, the calls with `between` them, `after_last` and `close`.
///
/// The parts spell a call whose arguments are JSON, since a schema can only be enforced on that. A family that has
/// another notation gets its nearest equivalent.
pub struct CallSyntax {
    /// Empty where a call is bare JSON, and the whole answer.
    pub open: &'static str,
    pub before_first: &'static str,
    /// `None` if a turn has room for one call only.
    pub between: Option<&'static str>,
    pub after_last: &'static str,
    /// Empty where the calls go on to the end of the answer.
    pub close: &'static str,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub after_arguments: &'static str,
    /// The special tokens that calls may hold besides `open` and `close`.
    pub inner_markers: &'static [&'static str],
    /// A token that may announce a bare call, and says nothing more.
    pub announcement: Option<&'static str>,
    pub(super) notation: Notation,
    pub(super) has_short_ids: bool,
}

/// How a model writes a call of its own accord.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Notation {
    /// `{"name": "f", "arguments": {"a": 1}}`, alone or in a list.
    Json,
    /// `f[ARGS]{"a": 1}`
    NameThenJson,
    /// `<function=f><parameter=a>1</parameter></function>`
    Xml,
    /// `call:f{a:1}`
    Gemma,
    /// `[f(a=1)]`
    Python,
}

/// Qwen2.5, Qwen3, SmolLM3, Granite 4 and Hermes.
const HERMES: CallSyntax = CallSyntax {
    open: "<tool_call>",
    before_first: "\n",
    between: Some("\n</tool_call>\n<tool_call>\n"),
    after_last: "\n",
    close: "</tool_call>",
    before_name: "{\"name\": \"",
    before_arguments: "\", \"arguments\": ",
    after_arguments: "}",
    inner_markers: &[],
    announcement: None,
    notation: Notation::Json,
    has_short_ids: false,
};

/// What the system message asks of a model whose template knows no tools. SmolLM2 was trained on it.
pub(super) const TAUGHT: CallSyntax =
    CallSyntax { before_first: "[", between: Some(", "), after_last: "]", ..HERMES };

const QWEN_3_5: CallSyntax = CallSyntax { notation: Notation::Xml, ..HERMES };

const LLAMA_3: CallSyntax = CallSyntax {
    open: "",
    before_first: "",
    between: None,
    after_last: "",
    close: "",
    before_arguments: "\", \"parameters\": ",
    announcement: Some("<|python_tag|>"),
    ..HERMES
};

const GRANITE_3: CallSyntax = CallSyntax { open: "<|tool_call|>", close: "", ..TAUGHT };

const MISTRAL_LIST: CallSyntax = CallSyntax { open: "[TOOL_CALLS]", has_short_ids: true, ..GRANITE_3 };

const MISTRAL_NAMED: CallSyntax = CallSyntax {
    before_first: "",
    between: Some("[TOOL_CALLS]"),
    after_last: "",
    before_name: "",
    before_arguments: "[ARGS]",
    after_arguments: "",
    inner_markers: &["[ARGS]", "[CALL_ID]"],
    notation: Notation::NameThenJson,
    ..MISTRAL_LIST
};

const GEMMA_4: CallSyntax = CallSyntax {
    open: "<|tool_call>",
    before_first: "",
    between: Some("<tool_call|><|tool_call>"),
    after_last: "",
    close: "<tool_call|>",
    before_name: "call:",
    before_arguments: "",
    after_arguments: "",
    inner_markers: &GEMMA_QUOTES,
    notation: Notation::Gemma,
    ..HERMES
};

const FUNCTION_GEMMA: CallSyntax = CallSyntax {
    open: "<start_function_call>",
    between: Some("<end_function_call><start_function_call>"),
    close: "<end_function_call>",
    ..GEMMA_4
};

const LFM_2: CallSyntax = CallSyntax {
    open: "<|tool_call_start|>",
    close: "<|tool_call_end|>",
    notation: Notation::Python,
    ..TAUGHT
};

/// The first whose sign a template holds is its syntax.
const SIGNS: [(&str, &CallSyntax); 10] = [
    ("<parameter=", &QWEN_3_5),
    ("<|tool_call>", &GEMMA_4),
    ("<start_function_call>", &FUNCTION_GEMMA),
    ("[ARGS]", &MISTRAL_NAMED),
    ("[TOOL_CALLS]", &MISTRAL_LIST),
    ("<|tool_call_start|>", &LFM_2),
    ("List of tools: ", &LFM_2),
    ("<|tool_call|>", &GRANITE_3),
    ("<tool_call>", &HERMES),
    ("\"parameters\": ", &LLAMA_3),
];

impl CallSyntax {
    pub(super) fn of(template: &str) -> &'static Self {
        SIGNS.iter().find(|(sign, _)| template.contains(sign)).map_or(&HERMES, |(_, syntax)| syntax)
    }

    /// Whether a call is JSON with no marker before it.
    pub fn is_bare(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether the parts spell just what the model would write anyway.
    pub fn is_native_json(&self) -> bool {
        matches!(self.notation, Notation::Json | Notation::NameThenJson)
    }

    /// The calls of an earlier turn, for a template that leaves them to the message's text.
    pub(super) fn write(&self, calls: &[Value]) -> String {
        let calls: Vec<_> = calls.iter().map(|call| self.write_call(&call["function"])).collect();
        let calls = calls.join(self.between.unwrap_or("\n"));
        [self.open, self.before_first, &calls, self.after_last, self.close].concat()
    }

    fn write_call(&self, function: &Value) -> String {
        if self.notation == Notation::Python {
            return as_python(function);
        }
        let name = function["name"].as_str().unwrap_or_default();
        let arguments = python_json::dumps(&function["arguments"]);
        [self.before_name, name, self.before_arguments, &arguments, self.after_arguments].concat()
    }
}

pub(super) fn as_python(function: &Value) -> String {
    let arguments = function["arguments"].as_object().into_iter().flatten();
    let keywords: Vec<_> =
        arguments.map(|(key, value)| format!("{key}={}", python_json::dumps(value))).collect();
    format!("{}({})", function["name"].as_str().unwrap_or_default(), keywords.join(", "))
}

//! `anekit generate`.

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anekit::{Finish, GenerateOptions, Generation, LanguageModel, Message, Options, Piece, Prompt, Schema};
use anekit_formats::files;
use serde_json::json;

use super::{DecodingFlags, ModelFlag, SpecialTokensFlag, ThinkingFlag};
use crate::console::{print_line, print_verbatim, say, say_faintly};
use crate::failure::{Failure, Outcome};
use crate::profile::ProfileFlag;
use crate::settings::{Settings, given};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to ask [default: read from standard input]
    prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "thinking"])]
    raw: bool,
    #[command(flatten)]
    flags: GenerationFlags,
    #[command(flatten)]
    profile: ProfileFlag,
}

#[derive(clap::Args)]
pub struct GenerationFlags {
    #[command(flatten)]
    pub(super) model: ModelFlag,
    #[command(flatten)]
    special_tokens: SpecialTokensFlag,
    #[command(flatten)]
    decoding: DecodingFlags,
    #[command(flatten)]
    thinking: ThinkingFlag,
    /// A system message to put first
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Answer with JSON that obeys the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// The most new tokens [default: 512]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample from the likeliest tokens that add up to this probability [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Sample from this many of the likeliest tokens; 0 for all [default: the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the tokens that are at least this share as likely as the likeliest [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Above 1, make the tokens so far less likely to come again [default: the model's]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// End the text just before this; repeatable
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Go on past the model's end token
    #[arg(long)]
    ignore_eos: bool,
}

/// Refuses a prompt that was too large to be read to its end.
pub fn refuse_oversized(bytes: usize) -> Outcome {
    if bytes <= Prompt::MAX_BYTES {
        return Ok(());
    }
    let limit = Prompt::MAX_BYTES >> 20;
    Err(Failure::Input(format!(
        "the prompt is over {limit} MiB, which is more than any context holds; shorten it"
    )))
}

impl GenerationFlags {
    pub fn load(&self, options: Options) -> Outcome<LanguageModel> {
        self.model.load_with(self.special_tokens.options(self.decoding.options(options)))
    }

    /// The conversation before the user's first message.
    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new("system", text)).collect()
    }

    pub fn prompt(&self, messages: Vec<Message>) -> Prompt {
        given(Prompt::chat(messages), self.thinking.is_on(), Prompt::thinking)
    }

    /// This reads the schema, whose faults should show before a model has loaded.
    pub fn options(&self) -> Outcome<GenerateOptions> {
        let mut options = GenerateOptions::new().ignore_eos(self.ignore_eos);
        options = given(options, self.max_tokens, GenerateOptions::max_tokens);
        options = given(options, self.temperature, GenerateOptions::temperature);
        options = given(options, self.top_p, GenerateOptions::top_p);
        options = given(options, self.top_k, GenerateOptions::top_k);
        options = given(options, self.min_p, GenerateOptions::min_p);
        options = given(options, self.repetition_penalty, GenerateOptions::repetition_penalty);
        options = given(options, self.seed, GenerateOptions::seed);
        options =
            given(options, self.schema.as_deref().map(read_schema).transpose()?, GenerateOptions::schema);
        options = self.stop.iter().fold(options, GenerateOptions::stop);
        Ok(options.separate_reasoning(self.thinking.is_on().is_some()))
    }

    /// Generates, showing the answer as it comes unless JSON is wanted.
    pub fn answer(
        &self,
        model: &mut LanguageModel,
        prompt: &Prompt,
        options: &GenerateOptions,
        settings: &Settings,
    ) -> Outcome<Generation> {
        let generation =
            if settings.json { model.generate(prompt, options)? } else { show(model, prompt, options)? };
        match generation.finish {
            Finish::Context => say(format_args!(
                "note: stopped because the context of {} tokens is full; --context sets it",
                model.context()
            )),
            Finish::MaxTokens if self.max_tokens.is_none() || self.schema.is_some() => say(format_args!(
                "note: stopped after {} tokens; --max-tokens allows more",
                generation.tokens.len()
            )),
            _ => {}
        }
        Ok(generation)
    }
}

fn read_schema(path: &Path) -> Outcome<Schema> {
    let text = files::read_start(path, Schema::MAX_BYTES)?;
    text.parse().map_err(|error| Failure::Input(format!("{}: {error}", path.display())))
}

/// The text goes to stdout, and any thoughts to stderr.
fn show(model: &mut LanguageModel, prompt: &Prompt, options: &GenerateOptions) -> Outcome<Generation> {
    let mut shown = Ok(());
    let mut is_thinking = false;
    let generation = model.stream_pieces(prompt, options, |piece| {
        match piece {
            Piece::Reasoning(thought) => {
                is_thinking = true;
                say_faintly(thought);
            }
            Piece::Text(text) => {
                if std::mem::take(&mut is_thinking) {
                    say("\n");
                }
                shown = print_verbatim(text);
            }
            _ => {}
        }
        if shown.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    shown?;
    if is_thinking {
        say("");
    }
    print_line("")?;
    Ok(generation)
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let text = match arguments.prompt {
        Some(text) => text,
        None if std::io::stdin().is_terminal() => {
            return Err(Failure::Input(
                "give a prompt, as in: anekit generate \"Why is the sky blue?\"".into(),
            ));
        }
        None => files::read_start("/dev/stdin".as_ref(), Prompt::MAX_BYTES)?,
    };
    refuse_oversized(text.len())?;
    if text.is_empty() && !arguments.raw {
        return Err(Failure::Input("the prompt is empty; give the model something to answer".into()));
    }
    let options = arguments.flags.options()?;
    let mut model = arguments.flags.load(arguments.profile.options(settings.options()))?;
    let mut messages = arguments.flags.opening();
    let prompt = if arguments.raw {
        Prompt::raw(text)
    } else if !model.has_chat_template() && messages.is_empty() {
        say("note: this model has no chat template, so it continues the prompt as with --raw");
        Prompt::raw(text)
    } else {
        messages.push(Message::new("user", text));
        arguments.flags.prompt(messages)
    };
    let (generation, timings) =
        arguments.profile.watch(|| arguments.flags.answer(&mut model, &prompt, &options, settings));
    let generation = generation?;
    if let Some(timings) = &timings {
        timings.show(model.device());
    }
    if !settings.json {
        return Ok(());
    }
    let finish = match generation.finish {
        Finish::End => "end",
        Finish::MaxTokens => "max_tokens",
        Finish::Context => "context",
        Finish::StopSequence => "stop",
        _ => "stopped",
    };
    let mut result = json!({
        "text": generation.text,
        "reasoning_content": generation.reasoning,
        "prompt_tokens": generation.prompt_tokens,
        "tokens": generation.tokens,
        "finish": finish,
        "device": model.device().to_string(),
        "prefill_tokens_per_s": generation.prefill_tokens_per_s,
        "decode_tokens_per_s": generation.decode_tokens_per_s,
        "decode_passes": generation.decode_passes,
        "warnings": generation.warnings,
    });
    if let Some(timings) = &timings {
        result["profile"] = timings.json();
    }
    print_line(result)
}

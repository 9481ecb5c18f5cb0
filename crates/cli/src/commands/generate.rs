//! `anekit generate`.

use std::io::IsTerminal;
use std::ops::ControlFlow;

use anekit::{Finish, GenerateOptions, Generation, LanguageModel, Message, Options, Prompt};
use anekit_formats::files;
use serde_json::json;

use super::{DecodingFlags, ModelFlag, SpecialTokensFlag};
use crate::console::{print_line, print_verbatim, say};
use crate::failure::{Failure, Outcome};
use crate::profile::ProfileFlag;
use crate::settings::{Settings, given};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to ask [default: read from standard input]
    prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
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
    /// A system message to put first
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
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

    /// Generates, showing the text as it comes unless JSON is wanted.
    pub fn answer(
        &self,
        model: &mut LanguageModel,
        prompt: &Prompt,
        settings: &Settings,
    ) -> Outcome<Generation> {
        let mut options = GenerateOptions::new().ignore_eos(self.ignore_eos);
        options = given(options, self.max_tokens, GenerateOptions::max_tokens);
        options = given(options, self.temperature, GenerateOptions::temperature);
        options = given(options, self.top_p, GenerateOptions::top_p);
        options = given(options, self.top_k, GenerateOptions::top_k);
        options = given(options, self.seed, GenerateOptions::seed);
        options = self.stop.iter().fold(options, GenerateOptions::stop);
        let mut shown = Ok(());
        let generation = model.stream(prompt, &options, |text| {
            shown = if settings.json { Ok(()) } else { print_verbatim(text) };
            if shown.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        shown?;
        if !settings.json {
            print_line("")?;
        }
        match generation.finish {
            Finish::Context => say(format_args!(
                "note: stopped because the context of {} tokens is full; --context sets it",
                model.context()
            )),
            Finish::MaxTokens if self.max_tokens.is_none() => say(format_args!(
                "note: stopped after {} tokens; --max-tokens allows more",
                generation.tokens.len()
            )),
            _ => {}
        }
        Ok(generation)
    }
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
    let mut model = arguments.flags.load(arguments.profile.options(settings.options()))?;
    let mut messages = arguments.flags.opening();
    let prompt = if arguments.raw {
        Prompt::raw(text)
    } else if !model.has_chat_template() && messages.is_empty() {
        say("note: this model has no chat template, so it continues the prompt as with --raw");
        Prompt::raw(text)
    } else {
        messages.push(Message::new("user", text));
        Prompt::chat(messages)
    };
    let (generation, timings) =
        arguments.profile.watch(|| arguments.flags.answer(&mut model, &prompt, settings));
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

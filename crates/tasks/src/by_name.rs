//! Settings as names and texts, for callers in C and ONNX Runtime, which have no builders. The names are Python's keywords.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use anekit_mil::{Setting, bail, invalid};

use crate::{GenerateOptions, Options, Prompt, Result, TranscribeOptions};

/// A builder whose methods can be called by name.
pub trait ByName: Sized {
    const NAMES: &[&str];

    fn set(self, name: &str, value: &str) -> Result<Self>;
}

/// Each line has a name, what parses its text, and an expression in which the name stands for the parsed value.
macro_rules! by_name {
    ($builder:ident: $ty:ty; $($name:ident: $parse:expr => $set:expr,)+) => {
        impl ByName for $ty {
            const NAMES: &[&str] = &[$(stringify!($name)),+];

            fn set(self, name: &str, value: &str) -> Result<Self> {
                let $builder = self;
                match name {
                    $(stringify!($name) => {
                        let $name = $parse(value).map_err(|why| misfit(name, why))?;
                        Ok($set)
                    })+
                    _ => bail!("there is no option `{}`; use one of {}", name.escape_debug(), Self::NAMES.join(", ")),
                }
            }
        }
    };
}

by_name! { options: Options;
    device: str::parse => options.device(device),
    runtime: str::parse => options.runtime(runtime),
    chip: str::parse => options.chip(chip),
    placement: str::parse => options.placement(placement),
    guard: str::parse => options.guard(guard),
    weights: str::parse => options.weights(weights),
    threads: count => options.threads(threads),
    context: count => options.context(context),
    draft: str::parse => options.draft(draft),
    adapter: PathBuf::from_str => options.adapter(adapter),
    layers_per_program: count => options.layers_per_program(layers_per_program),
    function: String::from_str => options.function(function),
    shape: parse_shape => options.shape(shape.0, &shape.1),
    seed: count => options.seed(seed),
    as_is: flag => options.as_is(as_is),
    parse_special_tokens: flag => options.parse_special_tokens(parse_special_tokens),
    cache: flag => options.cache(cache),
}

by_name! { prompt: Prompt;
    thinking: flag => prompt.thinking(thinking),
}

by_name! { options: GenerateOptions;
    max_tokens: count => options.max_tokens(max_tokens),
    temperature: number => options.temperature(temperature),
    top_p: number => options.top_p(top_p),
    top_k: count => options.top_k(top_k),
    min_p: number => options.min_p(min_p),
    repetition_penalty: number => options.repetition_penalty(repetition_penalty),
    seed: count => options.seed(seed),
    stop: String::from_str => options.stop(stop),
    ignore_eos: flag => options.ignore_eos(ignore_eos),
    schema: str::parse => options.schema(schema),
}

by_name! { options: TranscribeOptions;
    language: String::from_str => options.language(language),
    translate: flag => options.translate(translate),
    prompt: String::from_str => options.prompt(prompt),
    timestamps: flag => options.timestamps(timestamps),
    temperature: number => options.temperature(temperature),
}

fn misfit(name: &str, why: impl Display) -> anekit_mil::Error {
    invalid!("the option `{name}` cannot take this value: {why}")
}

fn count<T: FromStr>(text: &str) -> Result<T, &'static str> {
    text.parse().map_err(|_| "write a whole number that is not negative")
}

fn number(text: &str) -> Result<f32, &'static str> {
    text.parse().map_err(|_| "write a number with a decimal point, such as 0.5")
}

fn flag(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "true" | "on" | "1" => Ok(true),
        "false" | "off" | "0" => Ok(false),
        _ => Err("write true or false"),
    }
}

/// An input's name and its extents.
pub fn parse_shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    let parsed = text.split_once('=').and_then(|(name, shape)| {
        let extents = shape
            .split(['x', 'X', ','])
            .map(|extent| extent.trim().parse().ok().filter(|&extent| extent > 0));
        Some((name.to_string(), extents.collect::<Option<_>>()?))
    });
    parsed.ok_or("write the input's name and its positive extents, as in tokens=1x128")
}

/// How a message names a setting to such a caller.
pub fn as_option(setting: &Setting) -> String {
    match setting.value() {
        Some(value) => format!("`{}={value}`", setting.name()),
        None => format!("`{}`", setting.name()),
    }
}

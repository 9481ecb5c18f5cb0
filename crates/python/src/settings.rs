//! Keyword arguments, applied to the library's builders. `None` leaves the default.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use anekit::{Draft, Options};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::spelling::as_keyword;
use crate::task::{InputError, listen, raise};

pub fn word<T: FromStr<Err = anekit::Error>>(word: String) -> PyResult<T> {
    word.parse().map_err(raise)
}

pub fn unknown(name: &str, known: &[&str]) -> PyErr {
    PyTypeError::new_err(format!("there is no option `{name}`; the options are {}", known.join(", ")))
}

pub fn misfit(name: &str, error: PyErr) -> PyErr {
    InputError::new_err(format!("the option `{name}` cannot take this value ({error})"))
}

/// Applies each keyword by the expression for its name, in which the name stands for its value.
macro_rules! configure {
    ($keywords:expr, $builder:ident = $start:expr; $($name:ident: $ty:ty => $set:expr,)+) => {{
        let mut $builder = $start;
        for (key, value) in $keywords.iter() {
            let key: String = key.extract()?;
            $builder = match key.as_str() {
                $(stringify!($name) if value.is_none() => $builder,
                stringify!($name) => {
                    let $name = value.extract::<$ty>().map_err(|error| $crate::settings::misfit(&key, error.into()))?;
                    $set
                })+
                _ => return Err($crate::settings::unknown(&key, &[$(stringify!($name)),+])),
            };
        }
        $builder
    }};
}
pub(crate) use configure;

#[derive(FromPyObject)]
enum Shapes {
    One(Vec<usize>),
    Several(Vec<Vec<usize>>),
}

impl Shapes {
    fn add_to(&self, options: Options, input: &str) -> Options {
        match self {
            Self::One(shape) => options.shape(input, shape),
            Self::Several(shapes) => {
                shapes.iter().fold(options, |options, shape| options.shape(input, shape))
            }
        }
    }
}

pub fn options(keywords: &Bound<PyDict>) -> PyResult<Options> {
    Ok(configure! { keywords, options = Options::new().spell_settings(as_keyword).on_event(listen);
        device: String => options.device(word(device)?),
        runtime: String => options.runtime(word(runtime)?),
        chip: String => options.chip(word(chip)?),
        placement: String => options.placement(word(placement)?),
        guard: String => options.guard(word(guard)?),
        weights: String => options.weights(word(weights)?),
        threads: usize => options.threads(threads),
        context: usize => options.context(context),
        draft: PathBuf => options.draft(draft.to_str().and_then(|word| word.parse().ok()).unwrap_or(Draft::Model(draft))),
        adapter: PathBuf => options.adapter(adapter),
        layers_per_program: usize => options.layers_per_program(layers_per_program),
        function: String => options.function(function),
        shapes: BTreeMap<String, Shapes> => shapes.iter().fold(options, |all, (name, shapes)| shapes.add_to(all, name)),
        as_is: bool => options.as_is(as_is),
        parse_special_tokens: bool => options.parse_special_tokens(parse_special_tokens),
        cache: bool => options.cache(cache),
    })
}

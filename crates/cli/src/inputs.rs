//! The `--input` flag.

use std::path::Path;

use anekit::{Audio, Options, Prompt, Samples, Tensor};
use anekit_formats::files;

use crate::failure::{Failure, Outcome};
use crate::{arrays, pictures};

const SOUND_ENDINGS: &[&str] =
    &["aac", "aif", "aiff", "caf", "flac", "m4a", "mp3", "mp4", "oga", "ogg", "wav"];

/// For the commands that plan a model without running it.
#[derive(clap::Args)]
pub struct SampleFlag {
    /// Sample data, for shapes, branches and ranges: FILE.npz or NAME=FILE.npy, repeatable; for a language model, a text
    /// file; for a speech model, a sound file
    #[arg(long, short, value_name = "INPUT")]
    input: Vec<String>,
}

impl SampleFlag {
    pub fn options(&self, options: Options) -> Outcome<Options> {
        with_samples(options, &self.input)
    }
}

/// A name that comes again starts the next sample.
pub fn with_samples(options: Options, flags: &[String]) -> Outcome<Options> {
    if flags.is_empty() {
        return Ok(options);
    }
    if let Some(audio) = audio(flags)? {
        return Ok(options.samples(Samples::audio(audio)?));
    }
    if let Some(text) = text(flags)? {
        return Ok(options.samples(Samples::text(text)));
    }
    let inputs = read(flags)?;
    let mut calls: Vec<Vec<(&str, Tensor)>> = Vec::new();
    for (name, tensor) in inputs.named() {
        match calls.last_mut().filter(|call| call.iter().all(|(other, _)| *other != name)) {
            Some(call) => call.push((name, tensor)),
            None => calls.push(vec![(name, tensor)]),
        }
    }
    Ok(options.samples(Samples::arrays(calls)))
}

pub struct Inputs(Vec<(String, Tensor)>);

impl Inputs {
    pub fn named(&self) -> Vec<(&str, Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect()
    }
}

/// Reads each `FILE.npz`, `NAME=FILE.npy`, `NAME=FILE.png` or `NAME=FILE.jpg`.
pub fn read(flags: &[String]) -> Outcome<Inputs> {
    let mut inputs = Vec::new();
    for flag in flags {
        match split(flag) {
            Some((name, file)) if pictures::recognises(file) => {
                inputs.push((name.into(), pictures::read(file)?))
            }
            Some((name, file)) => inputs.push((name.into(), arrays::read_npy(file)?)),
            None if flag.ends_with(".npy") || pictures::recognises(flag.as_ref()) => {
                return Err(Failure::Input(format!("say which input {flag} is, as in --input NAME={flag}")));
            }
            None => inputs.extend(arrays::read_npz(flag.as_ref())?),
        }
    }
    Ok(Inputs(inputs))
}

/// A name and a file. Either may hold a `=` itself, so the first split that leaves a file wins.
fn split(flag: &str) -> Option<(&str, &Path)> {
    if Path::new(flag).exists() {
        return None;
    }
    let mut splits = flag.match_indices('=').map(|(at, _)| (&flag[..at], Path::new(&flag[at + 1..])));
    splits.clone().find(|(_, file)| file.exists()).or(splits.next())
}

/// The sound of a lone input that has such a name.
pub fn audio(flags: &[String]) -> Outcome<Option<Audio>> {
    let [input] = flags else { return Ok(None) };
    let ending = Path::new(input).extension().unwrap_or_default();
    let is_sound = SOUND_ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known));
    Ok(is_sound.then(|| Audio::open(input)).transpose()?)
}

/// The text of a lone input that names no array or image. One word is a file's name, so that a mistyped
/// name is not taken for the text.
pub fn text(flags: &[String]) -> Outcome<Option<String>> {
    let [input] = flags else { return Ok(None) };
    let path = Path::new(input);
    let lower = input.to_lowercase();
    if [".npz", ".npy", ".png", ".jpg", ".jpeg"].iter().any(|ending| lower.ends_with(ending)) {
        return Ok(None);
    }
    let is_prose = !path.exists() && input.contains(char::is_whitespace) && !lower.ends_with(".txt");
    // Only as much of the text is used as a context holds.
    Ok(Some(if is_prose { input.clone() } else { files::read_start(path, Prompt::MAX_BYTES)? }))
}

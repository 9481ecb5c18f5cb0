//! `anekit transcribe`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anekit::{Audio, Device, TranscribeOptions, Transcriber, Transcript, Transcription};
use anekit_formats::output::{File, Inputs, make_folder};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use crate::console::{print_line, print_verbatim, say};
use crate::failure::{Failure, Outcome};
use crate::settings::{Settings, given};
use crate::{escapes, output};

const STANDARD_INPUT: &str = "-";

#[derive(clap::Args)]
pub struct Arguments {
    /// WAV, FLAC, MP3, M4A or Ogg Vorbis, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// A Whisper model: a Hugging Face id or folder, or a compiled folder
    #[arg(long, short, default_value = Transcriber::DEFAULT)]
    model: PathBuf,
    /// The spoken language, such as de or German, or auto [default: detected from the first speech]
    #[arg(long, short)]
    language: Option<String>,
    /// Write English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// A text that shows the model names, terms and a style
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Whether the model marks where its segments start and end [default: on, but for 10 seconds of sound or less]
    #[arg(long, value_name = "on|off", value_parser = ["on", "off"], hide_possible_values = true)]
    timestamps: Option<String>,
    /// The temperature of the first attempt at each window, from 0 to 1 [default: 0]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// What to write [default: as the name of --output ends, else text]
    #[arg(long, short)]
    format: Option<Format>,
    /// Write to this file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write a file for each sound into this folder, under the sound's name
    #[arg(long, value_name = "DIR", conflicts_with = "output")]
    output_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    #[value(alias = "txt")]
    Text,
    Srt,
    Vtt,
    Json,
}

impl Format {
    fn extension(self) -> &'static str {
        ["txt", "srt", "vtt", "json"][self as usize]
    }

    fn of_name(path: &Path) -> Option<Self> {
        clap::ValueEnum::from_str(path.extension()?.to_str()?, true).ok()
    }
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let format = arguments.format(settings)?;
    let inputs = Inputs::watch(arguments.files.iter().chain([&arguments.model]));
    let destinations = arguments.destinations(format, &inputs)?;
    let options = arguments.options();
    let mut model = None;
    let mut failures = Vec::new();
    for (path, destination) in arguments.files.iter().zip(destinations) {
        let destination = arguments.claim(destination.as_deref())?;
        // A mistyped name should show before a model is downloaded, and should not cost the other files their turn.
        let audio = match open(path) {
            Ok(audio) => audio,
            Err(error) => {
                failures.push(error);
                continue;
            }
        };
        let model = match &mut model {
            Some(model) => model,
            unloaded => unloaded.insert(Transcriber::load(&arguments.model, &settings.options())?),
        };
        let prints_lines = format == Format::Text && destination.is_none();
        if prints_lines && arguments.files.len() > 1 {
            print_line(format_args!("==> {} <==", escapes::name(&path.to_string_lossy())))?;
        }
        let (device, bar) = (model.device(), progress_bar(path, audio.duration()));
        let mut transcription = model.start(audio, &options)?;
        let failure = follow(&mut transcription, &bar, prints_lines)?;
        bar.finish_and_clear();
        if let Some(error) = failure {
            failures.push(error);
            continue;
        }
        let transcript = transcription.into_transcript();
        if transcript.segments.is_empty() {
            say(format_args!("note: no speech was found in {}", path.display()));
        }
        let summary = describe(path, &transcript, device);
        match destination {
            Some(file) => {
                file.write(written(&transcript, &summary, format).as_bytes())?;
                if settings.json {
                    print_line(summary)?
                } else {
                    print_line(format_args!("wrote {}", file.path().display()))?
                }
            }
            None if prints_lines => {}
            None => print_verbatim(&written(&transcript, &summary, format))?,
        }
    }
    let last = failures.pop();
    failures.iter().for_each(|error| say(format_args!("error: {error}")));
    last.map_or(Ok(()), |error| Err(error.into()))
}

impl Arguments {
    fn options(&self) -> TranscribeOptions {
        let mut options =
            given(TranscribeOptions::new(), self.language.as_ref(), TranscribeOptions::language);
        options = given(options, self.translate.then_some(true), TranscribeOptions::translate);
        options = given(options, self.prompt.as_ref(), TranscribeOptions::prompt);
        options = given(options, self.temperature, TranscribeOptions::temperature);
        given(options, self.timestamps.as_ref().map(|word| word == "on"), TranscribeOptions::timestamps)
    }

    fn format(&self, settings: &Settings) -> Outcome<Format> {
        let usual = if settings.json { Format::Json } else { Format::Text };
        let format = self.format.or(self.output.as_deref().and_then(Format::of_name)).unwrap_or(usual);
        let is_printed = self.output.is_none() && self.output_dir.is_none();
        if is_printed && settings.json && format != Format::Json {
            return Err(Failure::Input(
                "--json prints JSON alone; give --output too, or drop --format".into(),
            ));
        }
        let is_one_file =
            self.output.is_some() || (is_printed && matches!(format, Format::Srt | Format::Vtt));
        if is_one_file && self.files.len() > 1 {
            return Err(Failure::Input(
                "each sound needs a file of its own; name a folder with --output-dir".into(),
            ));
        }
        Ok(format)
    }

    /// For each sound, the file to write, unless it is printed. All are checked now, before the first is written.
    fn destinations(&self, format: Format, inputs: &Inputs) -> Outcome<Vec<Option<PathBuf>>> {
        let Some(folder) = &self.output_dir else { return Ok(vec![self.output.clone(); self.files.len()]) };
        make_folder(folder, "--output-dir", inputs)?;
        let mut sounds = HashMap::new();
        let mut paths = Vec::new();
        for sound in &self.files {
            let name = sound.file_name().filter(|&name| name != STANDARD_INPUT).unwrap_or("stdin".as_ref());
            let path = folder.join(name).with_extension(format.extension());
            // A Mac's disk does not tell upper case from lower.
            if let Some(other) = sounds.insert(path.to_string_lossy().to_lowercase(), sound) {
                let [other, sound, path] = [other, sound, &path].map(|path| path.display());
                return Err(Failure::Input(format!(
                    "{other} and {sound} would both be written to {path}; transcribe them apart"
                )));
            }
            self.claim(Some(&path))?;
            paths.push(Some(path));
        }
        Ok(paths)
    }

    fn claim(&self, path: Option<&Path>) -> Outcome<Option<File>> {
        output::claim(path, if self.output.is_some() { "--output" } else { "--output-dir" }, &[])
    }
}

fn open(path: &Path) -> anekit::Result<Audio> {
    if path == STANDARD_INPUT {
        Audio::from_reader("standard input", std::io::stdin())
    } else {
        Audio::open(path)
    }
}

/// It counts seconds of sound.
fn progress_bar(path: &Path, seconds: Option<f64>) -> ProgressBar {
    let (bar, template) = match seconds {
        Some(seconds) => (ProgressBar::new(seconds.ceil() as u64), "{msg} {wide_bar} {pos}/{len} s {eta}"),
        None => (ProgressBar::no_length(), "{msg} {pos} s"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    bar.with_style(style).with_message(escapes::name(&name).into_owned())
}

/// Runs a transcription to its end, or to the error that it gives.
fn follow(
    transcription: &mut Transcription,
    bar: &ProgressBar,
    prints_lines: bool,
) -> Outcome<Option<anekit::Error>> {
    loop {
        bar.set_position(transcription.transcript().duration as u64);
        match transcription.advance() {
            Ok(Some(segments)) if prints_lines => bar.suspend(|| print_verbatim(&lines(segments)))?,
            Ok(Some(_)) => {}
            ended => return Ok(ended.err()),
        }
    }
}

fn lines(segments: &[anekit::Segment]) -> String {
    segments.iter().map(|segment| format!("{}\n", segment.text)).collect()
}

fn written(transcript: &Transcript, summary: &Value, format: Format) -> String {
    match format {
        Format::Text => lines(&transcript.segments),
        Format::Srt => transcript.to_srt(),
        Format::Vtt => transcript.to_vtt(),
        Format::Json => format!("{summary}\n"),
    }
}

fn describe(path: &Path, transcript: &Transcript, device: Device) -> Value {
    let segments = transcript.segments.iter();
    let segments =
        segments.map(|segment| json!({"start": segment.start, "end": segment.end, "text": segment.text}));
    json!({
        "file": path.to_string_lossy(),
        "text": transcript.text,
        "language": transcript.language,
        "duration": transcript.duration,
        "segments": segments.collect::<Vec<_>>(),
        "device": device.to_string(),
        "warnings": transcript.warnings,
    })
}

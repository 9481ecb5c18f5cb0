//! What a model's name or path leads to: one of the ways to make a module, and perhaps a plan already made for it.

mod built_in;
mod calls;
mod compression;
mod context;
mod fitting;
mod graph;
mod interface;
mod ladder;
mod language;
mod picture;
mod prefill;
mod shaping;
pub mod speech;
mod stages;
mod voice;

use std::path::{Path, PathBuf};

use anekit_compiler::Plan;
use anekit_formats::{coreml, gguf, onnx, output};
use anekit_mil::{Context, Program, Result, bail, ensure};
use anekit_models::encoder::{self, Encoder};
use anekit_models::speech::Whisper;
use anekit_models::{Decoder, Wanted, hub};
use anekit_runtime::Job;
use anekit_runtime::folder::{self, Contents};
pub use built_in::SAMPLE;
pub use compression::compress_like_decoder;
pub use graph::GraphSource;
pub use interface::{Interface, Port};
pub use ladder::{Ladder, MOST_ROWS, Row, first_seen};
pub use language::{LanguageSource, SCORE, text_inputs};
pub use speech::SpeechSource;
pub use voice::babble;

use crate::Options;
use crate::names::{ADAPTER, CHIP, CONTEXT, LAYERS_PER_PROGRAM, MODEL, SAMPLES, WEIGHTS};

/// Files that people try, which hold no graph or none that we read.
const UNSUPPORTED: [&str; 5] = ["safetensors", "bin", "pt", "pth", "tflite"];

pub enum Source {
    Graph(GraphSource),
    Language(LanguageSource),
    Speech(SpeechSource),
}

/// The folder or GGUF file of a Hugging Face model, downloaded if need be.
pub fn locate(model: &Path, wanted: Wanted, options: &Options) -> Result<PathBuf> {
    hub::resolve(model, wanted, &|event| match event {
        hub::Event::Download { file, done, total } => options.settings.report_download(file, done, total),
        hub::Event::Note(note) => options.note(note),
    })
}

impl Source {
    /// `wanted` only decides the advice for a model of an unknown family.
    pub fn open(model: &Path, wanted: Wanted, options: &Options) -> Result<Self> {
        Self::open_with(model, wanted, options, coreml::open)
    }

    /// As [`open`](Self::open), but a MIL or Core ML model whose weight file is missing gets made-up weights.
    pub fn open_for_analysis(model: &Path, options: &Options) -> Result<Self> {
        Self::open_with(model, Wanted::Any, options, coreml::open_for_analysis)
    }

    /// As [`open_for_analysis`](Self::open_for_analysis), but without samples a language or speech model is only an outline. Its
    /// `config.json` will then do, alone or in a folder without weights.
    pub fn open_for_costing(model: &Path, options: &Options) -> Result<Self> {
        let options = &Options { outline: options.samples.is_none(), ..options.clone() };
        let config = Decoder::lone_config(model).filter(|_| !model.join(folder::MANIFEST).is_file());
        let Some(config) = config else { return Self::open_for_analysis(model, options) };
        options.validate()?;
        if let Some(setting) = options.given(&[ADAPTER, SAMPLES]) {
            bail!("{setting} needs the model's weights, and {} is only its config", config.display());
        }
        let folder = config.parent().unwrap_or(model).into();
        if let Some(whisper) = Whisper::outline(&config)? {
            return SpeechSource::of_whisper(whisper, folder, options).map(Self::Speech);
        }
        LanguageSource::of_decoder(Decoder::outline(&config, options.context)?, folder, options)
            .map(Self::Language)
    }

    pub fn of_program(program: Program, options: &Options) -> Result<Self> {
        GraphSource::of_program(program, options).map(Self::Graph)
    }

    fn open_with(
        model: &Path,
        wanted: Wanted,
        options: &Options,
        read: fn(&Path) -> Result<coreml::CoreMl>,
    ) -> Result<Self> {
        options.validate()?;
        output::finish_update(model)?;
        if model.join(folder::MANIFEST).is_file() {
            return Self::of_compiled_folder(model, options);
        }
        if gguf::recognises(model) {
            return Self::of_hub_model(model, wanted, options);
        }
        if onnx::recognises(model) {
            return GraphSource::of_onnx(onnx::Model::open(model)?, options).map(Self::Graph);
        }
        let extension = model.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        ensure!(
            !UNSUPPORTED.contains(&extension.as_str()),
            "cannot load {}: .{extension} files are not supported; give a MIL, Core ML, ONNX or GGUF model, a Hugging Face \
             id or folder, or a compiled folder",
            model.display()
        );
        ensure!(
            !(model.is_file() && model.ends_with("config.json")),
            "{} is only a model's config, which is enough for an estimate; name the folder that holds its weights",
            model.display()
        );
        if model.is_file() || coreml::recognises(model) {
            return GraphSource::of_core_ml(read(model)?, options).map(Self::Graph);
        }
        Self::of_hub_model(model, wanted, options)
    }

    fn of_compiled_folder(path: &Path, options: &Options) -> Result<Self> {
        let contents = folder::load(path, &options.settings)?;
        refuse_changes(&contents, options)?;
        let Contents { program, plan, language, is_speech, interface } = contents;
        if is_speech {
            return SpeechSource::of_compiled(path, program, plan, options).map(Self::Speech);
        }
        match language {
            Some(limits) => {
                LanguageSource::of_compiled(path, program, plan, limits, options).map(Self::Language)
            }
            None => GraphSource::of_compiled(path, program, plan, interface, options).map(Self::Graph),
        }
    }

    fn of_hub_model(model: &Path, wanted: Wanted, options: &Options) -> Result<Self> {
        let folder = locate(model, wanted, options)?;
        ensure!(
            matches!(wanted, Wanted::LanguageModel | Wanted::Any) || !gguf::recognises(&folder),
            "{} is a GGUF file, of which only language models are read; {}",
            model.display(),
            wanted.advice()
        );
        let transformer = encoder::transformer_folder(&folder);
        wanted.refuse_unknown_family(&transformer).at(|| folder.display())?;
        if anekit_models::speech::recognises(&folder) {
            return SpeechSource::of_whisper(Whisper::load(&folder)?, folder, options).map(Self::Speech);
        }
        if wanted.takes_as_encoder(&folder) {
            let encoder = Encoder::load(&folder, wanted, options.adapter.as_deref())?;
            return GraphSource::of_encoder(encoder, transformer, options).map(Self::Graph);
        }
        let context = context::choose(&folder, options);
        let decoder = match options.adapter.as_deref() {
            Some(adapter) if options.merges_adapter => Decoder::load_merged(&folder, context, adapter)?,
            adapter => Decoder::load_adapted(&folder, context, adapter)?,
        };
        LanguageSource::of_decoder(decoder, folder, options).map(Self::Language)
    }

    /// A compiled folder's plan.
    pub fn stored(&self) -> Option<&Plan> {
        match self {
            Self::Graph(graph) => graph.stored.as_ref(),
            Self::Language(language) => language.stored.as_ref(),
            Self::Speech(speech) => speech.stored.as_ref(),
        }
    }

    /// Takes that plan away, so that a job is to make a new one.
    pub fn take_stored(&mut self) -> Option<Plan> {
        match self {
            Self::Graph(graph) => graph.stored.take(),
            Self::Language(language) => language.stored.take(),
            Self::Speech(speech) => speech.stored.take(),
        }
    }

    /// The job for any kind of model, with its shapes and its samples from the options if they have any.
    pub fn job(&mut self, options: &Options) -> Result<Job> {
        match (&options.samples, &mut *self) {
            (Some(samples), _) => {
                let job = samples.job(self)?;
                self.with_built_in_samples(job, options)
            }
            (None, Self::Graph(graph)) => graph.job_for(&[]),
            (None, Self::Language(language)) => language.job(),
            (None, Self::Speech(speech)) => speech.job(),
        }
    }

    /// Adds the text or the sound on which a model is tried when it is loaded, if it takes either.
    pub fn with_built_in_samples(&self, job: Job, options: &Options) -> Result<Job> {
        let module = match self {
            Self::Graph(graph) => graph.module(),
            Self::Language(language) => language.module()?,
            Self::Speech(speech) => speech.module(false)?,
        };
        job.with_built_in_samples(&module.entries[0], &options.settings)
    }

    /// The user's name for an input or an output of a function. Any other name is returned as it is.
    pub fn port_name<'a>(&'a self, identifier: &'a str) -> &'a str {
        let Self::Graph(GraphSource { interface, .. }) = self else { return identifier };
        let mut ports = interface.inputs.iter().chain(&interface.outputs);
        ports.find(|port| port.identifier == identifier).map_or(identifier, |port| port.name())
    }
}

/// Refuses the options that a folder would have to be compiled again for.
fn refuse_changes(contents: &Contents<Interface>, options: &Options) -> Result<()> {
    let refuse = |how: &str, setting| {
        bail!("this folder was compiled {how}; drop {setting}, or compile the original model again with it")
    };
    if options.adapter.is_some() {
        bail!(
            "a compiled folder cannot take an adapter; give the original model as {MODEL}, compile that with \
             {ADAPTER}, or drop it"
        );
    }
    let chip = contents.plan.chip;
    if options.settings.chip.is_some_and(|asked| asked.generation() != chip.generation()) {
        return refuse(&format!("for {chip}"), CHIP);
    }
    if let Some(limits) = contents.language
        && options.context.is_some_and(|asked| asked != limits.context)
    {
        return refuse(&format!("with a context of {}", limits.context), CONTEXT);
    }
    match options.given(&[LAYERS_PER_PROGRAM, WEIGHTS]) {
        Some(setting) => refuse("already", setting),
        None => Ok(()),
    }
}

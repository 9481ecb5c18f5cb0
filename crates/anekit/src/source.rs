//! What a model's name or path leads to: a portable program, and perhaps a plan already made for it.

mod interface;
mod picture;
mod shaping;

use std::path::{Path, PathBuf};

use anekit_compiler::{LANES, Plan, passes};
use anekit_formats::{coreml, onnx, output};
use anekit_mil::{Context, Function, Program, Result, bail, ensure, invalid};
use anekit_models::encoder::{self, Encoder};
use anekit_models::{Adapter, Decoder, Wanted, hub};

pub use interface::{Interface, Port};
pub use shaping::Fixed;

use crate::compression::{compress_language_model, compress_weights};
use crate::job::{Job, Purpose};
use crate::{Event, Options, Weights, folder};

/// A language model's functions: logits for every position, and for the last alone.
pub const SCORE: &str = "score";
pub const NEXT: &str = "next";
/// A language model's entries on the engine, and how many tokens each takes.
pub const LANGUAGE_ENTRIES: [(&str, usize); 2] = [("prefill", LANES), ("decode", 1)];

pub struct Source {
    /// Empty for a format that is translated for each set of shapes.
    pub program: Program,
    format: Format,
    /// A graph's inputs and outputs.
    pub interface: Interface,
    /// Where the tokenizer of a language model or an encoder is.
    pub text_folder: Option<PathBuf>,
    /// Present for a language model.
    pub language: Option<Language>,
    /// The values of a language model's inputs after `tokens` and `positions`.
    pub adapter: Option<Adapter>,
    /// Present for a compiled folder.
    pub plan: Option<Plan>,
}

enum Format {
    /// MIL or Core ML, with what the model says about each function's inputs.
    Mil {
        descriptions: Vec<coreml::Description>,
        default_function: String,
    },
    Onnx(Box<onnx::Model>),
    Encoder(Box<Encoder>),
}

#[derive(Clone)]
pub struct Language {
    /// Where the tokenizer and the generation settings are.
    pub folder: PathBuf,
    pub context: usize,
    pub max_context: usize,
}

/// The folder of a Hugging Face model, downloaded if need be.
pub fn locate(model: &Path, wanted: Wanted, options: &Options) -> Result<PathBuf> {
    hub::resolve(model, wanted, &|event| match event {
        hub::Event::Download { file, done, total } => options.emit(Event::Download { file, done, total }),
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

    fn open_with(
        model: &Path,
        wanted: Wanted,
        options: &Options,
        read: fn(&Path) -> Result<coreml::CoreMl>,
    ) -> Result<Self> {
        options.validate()?;
        output::finish_update(model)?;
        let extension = model.extension().map(|extension| extension.to_ascii_lowercase());
        let source = if model.join(folder::MANIFEST).is_file() {
            folder::load(model, options)?
        } else if onnx::recognises(model) {
            let model = onnx::Model::open(model)?;
            Self::translated(Interface::of_onnx(&model), Format::Onnx(model.into()))
        } else if let Some(kind @ ("gguf" | "safetensors" | "bin" | "pt" | "pth" | "tflite")) =
            extension.as_ref().and_then(|name| name.to_str())
        {
            bail!(
                "cannot load {}: .{kind} files are not supported; give a MIL, Core ML or ONNX model, a Hugging Face id or folder, or a compiled folder",
                model.display()
            );
        } else if model.is_file() || coreml::recognises(model) {
            let coreml::CoreMl { program, descriptions, default_function, seeded_weights, .. } = read(model)?;
            if seeded_weights {
                options.note("the model's weight file is missing, so seeded weights stand in for it");
            }
            Self { format: Format::Mil { descriptions, default_function }, ..Self::of_graph(program) }
        } else {
            Self::of_hub_model(model, wanted, options)?
        };
        source.with_options(options)
    }

    pub fn of_graph(program: Program) -> Self {
        let only = program.functions.first().filter(|_| program.functions.len() == 1);
        let default_function = only.map_or("main", |function| &function.name).into();
        Self {
            program,
            format: Format::Mil { descriptions: Vec::new(), default_function },
            interface: Interface::default(),
            text_folder: None,
            language: None,
            adapter: None,
            plan: None,
        }
    }

    fn translated(interface: Interface, format: Format) -> Self {
        Self { interface, format, ..Self::of_graph(Program::new(Vec::new())) }
    }

    /// A compiled folder's content. Older folders, and those of language models, record no interface.
    pub fn of_plan(
        folder: &Path,
        program: Program,
        plan: Plan,
        language: Option<Language>,
        interface: Option<Interface>,
    ) -> Result<Self> {
        let interface = interface.map(|interface| interface.fixed_as(&program.functions[0])).transpose()?;
        Ok(Self {
            plan: Some(plan),
            language,
            text_folder: Some(folder.into()),
            interface: interface.unwrap_or_default(),
            ..Self::of_graph(program)
        })
    }

    fn of_hub_model(model: &Path, wanted: Wanted, options: &Options) -> Result<Self> {
        let folder = locate(model, wanted, options)?;
        let transformer = encoder::transformer_folder(&folder);
        wanted.refuse_unknown_family(&transformer).at(|| folder.display())?;
        if encoder::recognises(&transformer) {
            let encoder = Encoder::load(&folder)?;
            encoder.notes.iter().for_each(|note| options.note(note));
            let source = Self::translated(Interface::of_encoder(&encoder)?, Format::Encoder(encoder.into()));
            return Ok(Self { text_folder: Some(transformer), ..source });
        }
        let Decoder { program, adapter, context, max_context, notes, .. } =
            Decoder::load_adapted(&folder, options.context, options.adapter.as_deref())?;
        notes.iter().for_each(|note| options.note(note));
        Ok(Self {
            text_folder: Some(folder.clone()),
            language: Some(Language { folder, context, max_context }),
            adapter,
            ..Self::of_graph(program)
        })
    }

    /// Applies the options that change the program, and refuses those that cannot apply to it.
    pub fn with_options(mut self, options: &Options) -> Result<Self> {
        options.validate()?;
        if options.adapter.is_some() {
            ensure!(self.language.is_some(), "--adapter only applies to a language model");
            ensure!(
                self.plan.is_none(),
                "a compiled folder cannot take an adapter; give the original model as --model, or drop --adapter"
            );
        }
        if let Some(plan) = &self.plan {
            let context = self.language.as_ref().map(|language| language.context);
            let conflicts = [
                (
                    options.chip.is_some_and(|chip| chip.0.generation() != plan.chip.generation()),
                    format!("for {}", plan.chip),
                    "--chip",
                ),
                (
                    context.is_some() && options.context.is_some() && options.context != context,
                    format!("with a context of {}", context.unwrap_or(0)),
                    "--context",
                ),
                (options.layers_per_program.is_some(), "already".into(), "--layers-per-program"),
                (options.weights != Weights::Stored, "already".into(), "--weights"),
            ];
            if let Some((_, how, flag)) = conflicts.iter().find(|conflict| conflict.0) {
                bail!(
                    "this folder was compiled {how}; drop {flag}, or compile the original model again with it"
                );
            }
        }
        if self.language.is_some() {
            let graph_only = [
                (options.as_is, "--as-is"),
                (!options.shapes.is_empty(), "--shape"),
                (options.function.is_some(), "--function"),
            ];
            if let Some((_, flag)) = graph_only.iter().find(|flag| flag.0) {
                bail!("{flag} does not apply to a language model");
            }
            compress_language_model(&mut self, options)?;
            return Ok(self);
        }
        ensure!(options.context.is_none(), "--context only applies to a language model");
        ensure!(
            !options.as_is || options.weights == Weights::Stored,
            "--weights changes a program, so it cannot go with --as-is"
        );
        if let Format::Mil { default_function, .. } = &self.format {
            self.keep_function(&options.function.as_ref().unwrap_or(default_function).clone(), options)?;
        } else {
            ensure!(
                !options.as_is,
                "--as-is takes MIL as it is written, and this model is not MIL; drop the flag"
            );
            ensure!(
                options.function.as_ref().is_none_or(|name| name == "main"),
                "this model has only the function `main`; drop --function"
            );
        }
        self.flagged_shapes(options)?;
        Ok(self)
    }

    /// Drops the other functions, and turns this one's states into inputs and outputs unless it is to stay as it is.
    fn keep_function(&mut self, name: &str, options: &Options) -> Result<()> {
        let names: Vec<_> = self.program.functions.iter().map(|function| function.name.clone()).collect();

        self.program.functions.retain(|function| function.name == name);
        ensure!(
            !self.program.functions.is_empty(),
            "there is no function `{name}`; choose one of {} with --function",
            names.join(", ")
        );
        let function = &mut self.program.functions[0];
        ensure!(!function.body.outputs.is_empty(), "the function `{name}` has no outputs");
        if !self.interface.outputs.is_empty() {
            return Ok(());
        }
        let mut states = Vec::new();
        if !options.as_is && function.states().next().is_some() {
            (*function, states) = passes::lift_states(function)?;
        }
        self.interface = Interface::of_function(function, states.into_iter().map(Into::into).collect())?;
        if let Some(description) = self.description().cloned() {
            self.interface.describe(&description);
        }
        Ok(())
    }

    /// What a Core ML model says about the chosen function.
    fn description(&self) -> Option<&coreml::Description> {
        let Format::Mil { descriptions, .. } = &self.format else { return None };
        descriptions.iter().find(|description| description.function == self.graph().name)
    }

    /// The one function of a source that is MIL and not a language model.
    pub fn graph(&self) -> &Function {
        &self.program.functions[0]
    }

    /// One of a language model's functions, for a number of tokens.
    pub fn language_function(&self, name: &str, tokens: usize) -> Result<Function> {
        let function =
            self.program.function(name).ok_or_else(|| invalid!("the model has no function `{name}`"))?;
        passes::fix_shapes(function, &[("tokens", &[1, tokens]), ("positions", &[1, tokens])])
    }

    pub fn language_job(&self) -> Result<Job> {
        let entry = |&(name, tokens): &(&str, usize)| {
            Ok(Function { name: name.into(), ..self.language_function(SCORE, tokens)? })
        };
        let entries = LANGUAGE_ENTRIES.iter().map(entry).collect::<Result<_>>()?;
        Ok(self.unless_compiled(Job::Lowered { entries, purpose: Purpose::Language }))
    }

    /// The job for `fixed`, which is the graph with its shapes fixed.
    pub fn graph_job(&self, fixed: &Function, options: &Options) -> Job {
        let fixed = Function { name: "main".into(), ..fixed.clone() };
        if options.as_is && self.plan.is_none() {
            return Job::AsIs { program: self.program.clone(), fixed };
        }
        self.unless_compiled(Job::Lowered { entries: vec![fixed], purpose: Purpose::Graph })
    }

    /// A compiled folder's plan comes before a job that lowers its graph.
    fn unless_compiled(&self, job: Job) -> Job {
        match &self.plan {
            Some(plan) => Job::Planned { plan: plan.clone(), graph: Some(job.into()) },
            None => job,
        }
    }

    /// The job for any kind of model, when there is no data to take shapes from.
    pub fn job(&self, options: &Options) -> Result<Job> {
        match self.language {
            Some(_) => self.language_job(),
            None => Ok(self.graph_job(&self.fixed_graph(options)?, options)),
        }
    }
}

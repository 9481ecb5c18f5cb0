//! A model that takes arrays and gives arrays: MIL, Core ML, ONNX or a text encoder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anekit_compiler::{Plan, passes};
use anekit_formats::{coreml, onnx};
use anekit_mil::module::{CarriedState, Compiled, Purpose};
use anekit_mil::{Bytes, Function, Module, Program, Result, bail, ensure};
use anekit_models::TOKENIZER_FILE;
use anekit_models::encoder::Encoder;
use anekit_runtime::{Job, folder};

use super::{Interface, built_in};
use crate::names::{ADAPTER, AS_IS, CONTEXT, DRAFT, FUNCTION, WEIGHTS};
use crate::{Options, Weights};

#[derive(Clone)]
pub struct GraphSource {
    pub interface: Interface,
    /// Where an encoder's tokenizer is.
    pub text_folder: Option<PathBuf>,
    /// A compiled folder's plan.
    pub stored: Option<Plan>,
    /// That plan's functions, if it was made for several sets of shapes or for stages.
    pub(super) compiled: Vec<Compiled>,
    pub(super) format: Arc<Format>,
    /// Those that change the graph are applied each time that its shapes are fixed.
    pub(crate) options: Options,
}

pub(super) enum Format {
    /// A program of just the chosen function, with what a Core ML model says about that.
    Mil {
        program: Program,
        description: Option<coreml::Description>,
    },
    Onnx(Box<onnx::Model>),
    Encoder(Box<Encoder>),
}

impl GraphSource {
    pub fn of_program(program: Program, options: &Options) -> Result<Self> {
        let default_function = default_function(&program);
        Self::of_mil(program, &default_function, Vec::new(), options)
    }

    pub(super) fn of_core_ml(model: coreml::CoreMl, options: &Options) -> Result<Self> {
        if model.seeded_weights {
            options.note("the model's weight file is missing, so seeded weights stand in for it");
        }
        Self::of_mil(model.program, &model.default_function, model.descriptions, options)
    }

    pub(crate) fn of_onnx(model: onnx::Model, options: &Options) -> Result<Self> {
        check_options_without_mil(options)?;
        Self::new(Interface::of_onnx(&model), Format::Onnx(model.into()), options)
    }

    pub(super) fn of_encoder(encoder: Encoder, text_folder: PathBuf, options: &Options) -> Result<Self> {
        for note in &encoder.notes {
            options.note(note);
        }
        // The encoder has taken its adapter in.
        let options = &Options { adapter: None, ..options.clone() };
        check_options_without_mil(options)?;
        let source = Self::new(Interface::of_encoder(&encoder)?, Format::Encoder(encoder.into()), options)?;
        Ok(Self { text_folder: Some(text_folder), ..source })
    }

    /// Older folders record no interface, so theirs is that of the function.
    pub(super) fn of_compiled(
        path: &Path,
        mut program: Program,
        plan: Plan,
        interface: Option<Interface>,
        options: &Options,
    ) -> Result<Self> {
        let damaged = |error| folder::damaged(path, error);
        let source = match interface {
            None => Self::of_program(program, options)?,
            Some(Interface { stages: Some(stages), .. }) => {
                let weights = stages.weights.parse().map_err(|error| folder::damaged(path, error))?;
                let model = onnx::Model::open(&path.join(folder::STAGED_MODEL))?;
                let source = Self::of_onnx(model, &options.clone().weights(weights))?;
                Self { compiled: compiled(&program, stages.decided).map_err(damaged)?, ..source }
            }
            Some(interface) => {
                let mut interface = interface.fixed_as(&program.functions[0]).map_err(damaged)?;
                let mut several = Vec::new();
                if program.functions.len() > 1 {
                    several =
                        compiled(&program, vec![Vec::new(); program.functions.len()]).map_err(damaged)?;
                    program
                        .functions
                        .drain(1..)
                        .try_for_each(|other| interface.widen_for(&other))
                        .map_err(damaged)?;
                }
                check_options(options)?;
                let default_function = default_function(&program);
                keep_function(&mut program, &default_function, options)?;
                Self {
                    compiled: several,
                    ..Self::new(interface, Format::Mil { program, description: None }, options)?
                }
            }
        };
        Ok(Self { stored: Some(plan), text_folder: Some(path.into()), ..source })
    }

    fn of_mil(
        mut program: Program,
        default_function: &str,
        descriptions: Vec<coreml::Description>,
        options: &Options,
    ) -> Result<Self> {
        check_options(options)?;
        keep_function(&mut program, default_function, options)?;
        let function = &mut program.functions[0];
        let mut states = Vec::new();
        if !options.as_is && function.states().next().is_some() {
            let (lifted, names) = passes::lift_states(function)?;
            *function = lifted;
            states.extend(
                names.into_iter().map(|state| CarriedState { input: state.input, output: state.output }),
            );
        }
        let mut interface = Interface::of_function(function, states)?;
        let description = descriptions.into_iter().find(|description| description.function == function.name);
        if let Some(description) = &description {
            interface.describe(description);
        }
        Self::new(interface, Format::Mil { program, description }, options)
    }

    fn new(interface: Interface, format: Format, options: &Options) -> Result<Self> {
        let source = Self {
            interface,
            text_folder: None,
            stored: None,
            compiled: Vec::new(),
            format: format.into(),
            options: options.clone(),
        };
        source.shape_sets()?;
        Ok(source)
    }

    /// The program that the engine is to get just as it is written, if the options ask for that.
    pub fn as_written(&self) -> Option<&Program> {
        match &*self.format {
            Format::Mil { program, .. } if self.options.as_is && self.stored.is_none() => Some(program),
            _ => None,
        }
    }

    /// Whether it may meet shapes that it has not been told of, each of which would be lowered.
    pub(crate) fn has_varying_shapes(&self) -> bool {
        let is_all_compiled = self.stored.is_some() && !matches!(*self.format, Format::Onnx(_));
        !is_all_compiled && self.as_written().is_none()
    }

    /// The file that a folder must hold beside the plan, if the graph runs in stages.
    pub(crate) fn staged_model(&self) -> Result<Option<Bytes>> {
        match &*self.format {
            Format::Onnx(model) if self.interface.stages.is_some() => model.self_contained().map(Some),
            _ => Ok(None),
        }
    }

    pub fn module(&self) -> Module {
        let definition = Self { stored: None, ..self.clone() };
        let mut module = Module {
            carried: self.interface.states.clone(),
            as_written: self.as_written().cloned(),
            compiled: self.compiled.clone(),
            ..Module::new("main", Arc::new(definition), Purpose::Graph)
        };
        // An encoder may come without its tokenizer, for those who bring their own tokens.
        if let Some((folder, settings)) = self.text_folder.clone().zip(self.interface.text.clone())
            && folder.join(TOKENIZER_FILE).is_file()
        {
            module.entries[0].built_in = Some(built_in::of_encoder(folder, settings));
        }
        module
    }

    /// The job for `fixed`, which is the graph with its shapes fixed.
    pub fn job(&self, fixed: &Function) -> Job {
        let module = self.module();
        Job::of_function(&module, &module.entries[0], fixed, self.stored.clone())
    }
}

fn compiled(program: &Program, decided: Vec<Vec<(usize, Vec<f64>)>>) -> Result<Vec<Compiled>> {
    ensure!(decided.len() == program.functions.len(), "its stages are not its graph's");
    let functions = program.functions.iter().zip(decided);
    functions
        .map(|(function, decided)| Ok(Compiled { function: passes::fix_shapes(function, &[])?, decided }))
        .collect()
}

fn default_function(program: &Program) -> String {
    match &program.functions[..] {
        [only] => only.name.clone(),
        _ => "main".into(),
    }
}

/// Drops all the functions but the one that the options choose.
fn keep_function(program: &mut Program, default: &str, options: &Options) -> Result<()> {
    let name = options.function.as_deref().unwrap_or(default);
    let names: Vec<_> = program.functions.iter().map(|function| function.name.clone()).collect();
    program.functions.retain(|function| function.name == name);
    let Some(function) = program.functions.first() else {
        bail!("there is no function `{name}`; choose one of {} with {FUNCTION}", names.join(", "));
    };
    ensure!(!function.body.outputs.is_empty(), "the function `{name}` has no outputs");
    Ok(())
}

fn check_options(options: &Options) -> Result<()> {
    options.validate()?;
    ensure!(
        options.adapter.is_none(),
        "{ADAPTER} only applies to a language model or a text encoder from Hugging Face"
    );
    if let Some(setting) = options.given(&[CONTEXT, DRAFT]) {
        bail!("{setting} only applies to a language model");
    }
    ensure!(
        !options.as_is || options.weights == Weights::Stored,
        "{WEIGHTS} changes a program, so it cannot go with {AS_IS}"
    );
    Ok(())
}

fn check_options_without_mil(options: &Options) -> Result<()> {
    check_options(options)?;
    ensure!(!options.as_is, "{AS_IS} takes MIL as it is written, and this model is not MIL; drop it");
    ensure!(
        options.function.as_ref().is_none_or(|name| name == "main"),
        "this model has only the function `main`; drop {FUNCTION}"
    );
    Ok(())
}

//! Core ML models: `.mlmodelc`, `.mlpackage`, `.mlmodel`, and the MIL text that they come down to.

mod bundle;
mod classifier;
mod description;
mod literals;
mod package;
mod pipeline;
mod protobuf;
mod schema;
mod seeded;

use std::path::{Path, PathBuf};

use anekit_mil::{Context, Program, Result, blob, verify};

pub use description::{Description, Feature, Image, Shapes};
pub use package::write_package;

use crate::files;

/// The kind of file or folder that a model came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    Text,
    Compiled,
    Package,
    Protobuf,
}

pub struct CoreMl {
    /// A pipeline's stages are joined into one function.
    pub program: Program,
    /// The function to run when none is asked for, or `main` if the model does not say.
    pub default_function: String,
    /// One for each function, in order.
    pub descriptions: Vec<Description>,
    /// Some weights were missing and have been made up, so only the model's form means anything.
    pub seeded_weights: bool,
    pub container: Container,
    /// How many programs the model is a pipeline of; 1 for any other.
    pub stages: usize,
    /// The folder that `@model_path` stands for.
    pub folder: PathBuf,
}

impl CoreMl {
    pub fn description(&self, function: &str) -> Option<&Description> {
        self.descriptions.iter().find(|description| description.function == function)
    }
}

/// Whether a path is meant as a Core ML model or as MIL text, by its name or by what a folder holds.
pub fn recognises(path: &Path) -> bool {
    bundle::container(path).is_some()
}

/// Reads a model as it is written: its weights stay in their files, and nothing is verified.
/// A file of any other name is taken for MIL text.
pub fn read(path: &Path) -> Result<CoreMl> {
    let container = bundle::container(path).unwrap_or(Container::Text);
    let (stage, folder) = bundle::read(path, container)?;
    assemble(stage, container, folder).at(|| path.display())
}

/// Reads the content of an `.mlmodel` file, as [`read`] does.
pub fn read_protobuf(bytes: &[u8]) -> Result<CoreMl> {
    assemble(protobuf::read(bytes)?, Container::Protobuf, PathBuf::new())
}

/// Reads a model with its weights, and verifies it.
pub fn open(path: &Path) -> Result<CoreMl> {
    complete(read(path)?).at(|| path.display())
}

/// As [`open`], but weights whose file is missing are made up from a fixed seed.
pub fn open_for_analysis(path: &Path) -> Result<CoreMl> {
    let mut model = read(path)?;
    let is_missing = |file: &str| Ok(!files::is_listed(&model.folder.join(blob::relative_path(file)?)));
    model.seeded_weights = seeded::fill(&mut model.program, is_missing).at(|| path.display())?;
    complete(model).at(|| path.display())
}

fn complete(mut model: CoreMl) -> Result<CoreMl> {
    files::load_weights(&mut model.program, &model.folder)?;
    for function in &mut model.program.functions {
        classifier::replace(function)?;
        verify(function)?;
    }
    Ok(model)
}

/// A program with what its container says about it.
struct Stage {
    program: Program,
    interface: schema::ModelDescription,
    count: usize,
}

fn assemble(
    Stage { program, interface, count }: Stage,
    container: Container,
    folder: PathBuf,
) -> Result<CoreMl> {
    let inputs = interface.inputs_by_function();
    let describe = |function| description::describe(function, &inputs);
    let descriptions = program.functions.iter().map(describe).collect::<Result<_>>()?;
    let default_function = match &program.functions[..] {
        [only] => only.name.clone(),
        _ if interface.default_function.is_empty() => "main".into(),
        _ => interface.default_function.clone(),
    };
    Ok(CoreMl {
        program,
        default_function,
        descriptions,
        seeded_weights: false,
        container,
        stages: count,
        folder,
    })
}

//! A model as the runtime takes it, whatever file it came from and whatever device it is for.
//!
//! Devices only run functions of fixed shapes, and some formats cannot even be translated until the shapes are known.
//! So a module holds no functions, but a [`Definition`] of each, which gives the function for any shapes. All of those
//! share their weights, since a tensor is shared when it is cloned, and they share states by name.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::stages::Stages;
use crate::{Error, Function, Program, Result, Tensor, ValueId, invalid};

#[derive(Clone)]
pub struct Module {
    pub entries: Vec<Entry>,
    pub purpose: Purpose,
    /// The states that pass through the functions as plain values. Key/value caches are not among them: they stay
    /// inputs of a state type, so that each device can keep them in its own layout.
    pub carried: Vec<CarriedState>,
    /// How many sets of shapes are worth keeping ready at one time.
    pub shapes_kept: usize,
    /// Calls may have any shapes, so an engine pads them where it can and leaves rare ones to the CPU.
    pub shapes_vary: bool,
    /// The functions of a stored plan, if it was made for several sets of shapes or for stages.
    pub compiled: Vec<Compiled>,
    /// A program that the engine is to get just as it is written, in place of the one entry's lowering.
    pub as_written: Option<Program>,
}

/// One way to call a module.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub definition: Arc<dyn Definition>,
    /// Present if the entry reads a sequence some rows at a time, so that a call may be padded.
    pub rows: Option<Rows>,
    /// Present if the model reads text or sound, so that it can be tried before a user gives it any.
    pub built_in: Option<BuiltIn>,
}

/// Makes sample calls of the functions that a device is to compile.
pub type BuiltIn = Arc<dyn Fn(&[Function]) -> Result<Vec<Trial>> + Send + Sync>;

/// What key/value caches hold, by name, as `[slots, channels]`. Slots past those are zeros.
pub type Caches = HashMap<String, Tensor>;

/// Calls that follow one another in one session, on which a plan is made and compared with the CPU.
#[derive(Clone)]
pub struct Trial {
    /// As they are before the first call.
    pub caches: Caches,
    pub calls: Vec<Invocation>,
    /// The calls are too many to simulate, so they only run on the CPU.
    pub is_for_ranges_only: bool,
}

/// A call of one of the functions that a device compiles.
#[derive(Clone)]
pub struct Invocation {
    pub entry: usize,
    pub arguments: Vec<Tensor>,
    /// For an entry with [`Rows`], how many are not padding.
    pub rows: Option<usize>,
}

impl Trial {
    pub fn new(calls: Vec<Invocation>) -> Self {
        Self { caches: Caches::new(), calls, is_for_ranges_only: false }
    }

    pub fn after(caches: Caches, call: Invocation) -> Self {
        Self { caches, ..Self::new(vec![call]) }
    }
}

impl Invocation {
    /// Of the only function.
    pub fn new(arguments: Vec<Tensor>) -> Self {
        Self { entry: 0, arguments, rows: None }
    }
}

/// Makes one function for any shapes that it allows.
pub trait Definition: Send + Sync {
    /// `data` holds every input, or is empty if only the shapes are known yet.
    fn fix(&self, shapes: &[Vec<usize>], data: &[Tensor]) -> Result<Fixing>;

    /// For each input, the axes that may have other extents than a call gives them.
    fn flexible_axes(&self) -> Vec<Vec<usize>> {
        Vec::new()
    }

    /// Stages of which few have other shapes for this data than for the `earlier` shapes, if there are such. They hold
    /// only while the inputs that are listed beside them keep their values.
    fn divide(&self, _earlier: &[Vec<usize>], _data: &[Tensor]) -> Option<(Stages, Vec<usize>)> {
        None
    }
}

pub enum Fixing {
    Done(Fixed),
    /// The values of an input decide a shape or a branch, and none were given.
    NeedsData(Error),
    /// A size depends on what the graph computes, so no one function will do.
    InStages(Stages),
}

/// A function of fixed shapes.
pub struct Fixed {
    pub function: Function,
    /// The inputs whose values decided a shape or a branch, so that the function holds for those values only.
    pub deciding: Vec<usize>,
}

/// One of the functions of a stored plan.
#[derive(Clone)]
pub struct Compiled {
    pub function: Function,
    /// The inputs that decided its shapes, with their values.
    pub decided: Vec<(usize, Vec<f64>)>,
}

impl Compiled {
    pub fn new(fixed: Fixed, data: &[Tensor]) -> Self {
        let decided = fixed.deciding.iter().map(|&input| (input, data[input].to_f64())).collect();
        Self { function: fixed.function, decided }
    }

    /// Whether it does what a function for this data does. In one model, the values that it takes and gives tell that.
    pub fn is(&self, fixed: &Fixed, data: &[Tensor]) -> bool {
        let (own, other) = (&self.function, &fixed.function);
        let are_alike = |ones: &[ValueId], others: &[ValueId]| {
            let is_alike = |(&one, &another): (&ValueId, &ValueId)| {
                own[one].name == other[another].name && own[one].ty == other[another].ty
            };
            ones.len() == others.len() && ones.iter().zip(others).all(is_alike)
        };
        let holds = |(input, values): &(usize, Vec<f64>)| {
            data.get(*input).is_some_and(|given| given.to_f64() == *values)
        };
        are_alike(&own.body.inputs, &other.body.inputs)
            && are_alike(&own.body.outputs, &other.body.outputs)
            && self.decided.iter().all(holds)
    }
}

/// The sizes of an entry whose first inputs, and whose outputs, are `[1, rows, ...]`.
#[derive(Clone)]
pub struct Rows {
    /// What each of those inputs holds in a padding row, which must leave no trace in the states. `None` repeats the
    /// last row, so that padding has no magnitudes of its own.
    pub padding: Vec<Option<i32>>,
    /// The sizes to compile, for a device that compiles each one.
    pub buckets: Vec<Bucket>,
    /// Each bucket gets programs of its own, for an engine that refuses several functions in one.
    pub separate_programs: bool,
    /// The same function with the outputs of the last row alone, which spares any other device the rest.
    pub last_row: Arc<dyn Definition>,
}

#[derive(Clone)]
pub struct Bucket {
    /// Its name in a plan.
    pub name: String,
    /// Those of the inputs that have rows.
    pub shapes: Vec<Vec<usize>>,
}

impl Bucket {
    pub fn rows(&self) -> usize {
        self.shapes[0][1]
    }

    /// Whether padding can give these arguments the bucket's shapes.
    pub fn holds(&self, arguments: &[Tensor]) -> bool {
        let holds = |(shape, argument): (&Vec<usize>, &Tensor)| {
            argument.shape()[1] <= shape[1] && argument.shape()[2..] == shape[2..]
        };
        self.shapes.iter().zip(arguments).all(holds)
    }
}

/// What a module is for, as far as that changes how it is planned or run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Graph,
    /// Its outputs only feed a softmax, and it is called for each token with some inputs that stay the same.
    Language,
    /// As `Language`, with an encoder as a further entry, which fills the states that each token reads.
    Speech,
    /// A forward and a backward pass, in which an overflow is reported so that the step can be skipped.
    Training,
}

/// A state that a function takes as `input` and gives back as `output`, after its own outputs. It starts as zeros.
///
/// Compiled folders store this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CarriedState {
    pub input: String,
    pub output: String,
}

impl Purpose {
    pub fn gives_logits(self) -> bool {
        matches!(self, Self::Language | Self::Speech)
    }
}

impl Module {
    /// Whether the entries share caches, and so are compiled together. Any that has no rows then has fixed shapes.
    pub fn is_one_plan(&self) -> bool {
        self.entries.iter().any(|entry| entry.rows.is_some())
    }

    /// A module of one entry, without states.
    pub fn new(name: &str, definition: Arc<dyn Definition>, purpose: Purpose) -> Self {
        let entry = Entry { name: name.into(), definition, rows: None, built_in: None };
        Self {
            entries: vec![entry],
            purpose,
            carried: Vec::new(),
            shapes_kept: 1,
            shapes_vary: false,
            compiled: Vec::new(),
            as_written: None,
        }
    }
}

/// A function whose shapes are fixed already.
impl Definition for Function {
    fn fix(&self, _: &[Vec<usize>], _: &[Tensor]) -> Result<Fixing> {
        Ok(Fixing::Done(Fixed { function: self.clone(), deciding: Vec::new() }))
    }
}

impl Fixing {
    /// The function, for a caller that has given all the data that it has.
    pub fn required(self) -> Result<Fixed> {
        match self {
            Self::Done(fixed) => Ok(fixed),
            Self::NeedsData(error) => Err(error),
            Self::InStages(_) => Err(invalid!("a size in this model depends on what it computes")),
        }
    }
}

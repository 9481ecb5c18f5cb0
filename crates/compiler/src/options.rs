//! What the planner and lowering are asked for.

use std::sync::Arc;

use anekit_mil::{Function, Op};

use crate::Chip;
use crate::calibration::Scales;

/// Espresso runs three fused layers on hardware; fewer would only add dispatches.
const FEWEST_LAYERS: usize = 3;

/// Says why an op must stay on the host although it can be lowered, if it must.
pub type Veto = Arc<dyn Fn(&Function, &Op) -> Option<String> + Send + Sync>;

/// Hears how many steps of some work are done, and how many there are.
pub type Progress = Arc<dyn Fn(usize, usize) + Send + Sync>;

#[derive(Clone)]
pub struct PlanOptions {
    pub chip: Chip,
    /// By default, as few as keep a model's layers within five programs, and at least `fewest_layers`.
    pub layers_per_program: Option<usize>,
    pub fewest_layers: usize,
    /// The most portable ops in one program.
    pub ops_per_program: Option<usize>,
    /// Use the engine even for work too small to repay a dispatch.
    pub force_engine: bool,
    /// The outputs only feed a softmax, so each row may be shifted to where fp16 is most exact.
    pub outputs_are_logits: bool,
    /// The exact GELU takes three ops more, and is twenty times as near. Otherwise only a repair asks for that.
    pub close_gelu: bool,
    /// The function is a forward and a backward pass: products take their scales from a port, and are watched.
    pub training: bool,
    pub vetoes: Vec<Veto>,
    /// What sample data showed, for fixed scales in place of those taken at run time.
    pub scales: Option<Arc<Scales>>,
    /// Each program also returns the largest magnitude of a few of its values.
    pub watch: bool,
    /// Each entry gets programs of its own, and so its own copy of the weights, in place of functions in shared ones.
    pub separate_programs: bool,
    /// The plan is only to be costed, so no weight is read, and the programs name weights that they do not hold.
    pub outline: bool,
    /// A step is an entry that is lowered, or a program that is written.
    pub progress: Option<Progress>,
}

impl PlanOptions {
    pub fn new(chip: Chip) -> Self {
        Self {
            chip,
            layers_per_program: None,
            fewest_layers: FEWEST_LAYERS,
            ops_per_program: None,
            force_engine: false,
            outputs_are_logits: false,
            close_gelu: false,
            training: false,
            vetoes: Vec::new(),
            scales: None,
            watch: false,
            separate_programs: false,
            outline: false,
            progress: None,
        }
    }
}

//! Runs an entry as several stages, for either of two reasons.
//!
//! A graph with a size that depends on data has no single function, so it always runs in stages. And when only some of a
//! graph's shapes change from call to call, as a decoder's past does, the CPU *divides* it, so that only the stages which
//! those shapes reach are prepared again.

use std::collections::VecDeque;
use std::sync::Arc;

use anekit_mil::ops::Class;
use anekit_mil::stages::Stages;
use anekit_mil::{Function, Result, Tensor};

use super::signature::Request;
use super::{Action, Callable, Caller, Executable, Role};
use crate::summary::in_turn;
use crate::{Outcome, Placement, Settings, Want};

/// On an engine, shapes that come again within this many calls may be on their way to a plan.
const RECENT_CALLS: usize = 32;
/// How many sets of changing inputs an entry is divided for.
const MOST_DIVISIONS: usize = 4;

/// Whether a stage is worth a dispatch.
pub fn is_for_engine(stage: &Function, settings: &Settings) -> bool {
    let is_forced = settings.placement == Placement::Engine;
    stage.computations().any(|op| is_forced || op.kind.is(Class::Product))
}

/// Stages, with the executable's entry for the first of them. The others follow it.
pub struct Staged {
    stages: Stages,
    first_entry: usize,
}

#[derive(Default)]
pub struct Route {
    always: Option<Arc<Staged>>,
    divisions: Vec<Division>,
    /// The shapes of the last calls that found no plan and no function, the newest first.
    recent: VecDeque<Vec<Vec<usize>>>,
}

struct Division {
    /// For each input, whether its shape changes.
    changes: Vec<bool>,
    /// The inputs whose values chose the branch that was divided.
    deciding: Vec<(usize, Tensor)>,
    /// `None` if those changes reach too much of the graph.
    staged: Option<Arc<Staged>>,
}

impl Route {
    pub fn always(&self) -> Option<Arc<Staged>> {
        self.always.clone()
    }
}

impl Executable {
    pub(super) fn run_in_stages_from_now_on(&mut self, entry: usize, stages: Stages) {
        self.entries[entry].route.always = Some(self.adopt(stages, Role::Stage));
    }

    fn adopt(&mut self, stages: Stages, role: Role) -> Arc<Staged> {
        let first_entry = self.entries.len();
        for stage in &stages.stages {
            let role = if stage.is_for_host { Role::OnCpu } else { role };
            self.entries.push(Callable::new(stage.definition.clone(), role));
        }
        Arc::new(Staged { stages, first_entry })
    }

    /// The stages in which the CPU is to run new shapes, if they differ from the last in few inputs.
    pub(super) fn division(&mut self, request: &Request) -> Option<Arc<Staged>> {
        let Callable { definition, role, route, .. } = &mut self.entries[request.entry];
        if !self.module.shapes_vary || *role == Role::OnCpu {
            return None;
        }
        let shapes = request.owned_shapes();
        let recurs = route.recent.contains(&shapes);
        let earlier = route.recent.iter().find(|earlier| **earlier != shapes).cloned();
        route.recent.truncate(RECENT_CALLS - 1);
        route.recent.push_front(shapes.clone());
        let earlier = earlier.filter(|_| !(recurs && self.target.is_engine()))?;
        let changes: Vec<_> = earlier.iter().zip(&shapes).map(|(earlier, shape)| earlier != shape).collect();
        let fits = |division: &&Division| {
            division.changes == changes
                && division.deciding.iter().all(|(input, value)| request.data[*input] == *value)
        };
        if let Some(division) = route.divisions.iter().find(fits) {
            return division.staged.clone();
        }
        if !changes.contains(&false) || route.divisions.len() == MOST_DIVISIONS {
            return None;
        }
        let (stages, deciding) = definition.divide(&earlier, request.data).unzip();
        let deciding =
            deciding.into_iter().flatten().map(|input| (input, request.data[input].kept())).collect();
        let staged = stages.map(|stages| self.adopt(stages, Role::OnCpu));
        if staged.is_some() && self.target.is_engine() {
            self.note_rare_shapes();
        }
        self.entries[request.entry].route.divisions.push(Division {
            changes,
            deciding,
            staged: staged.clone(),
        });
        staged
    }

    pub(super) fn in_stages(
        &mut self,
        action: Action,
        Staged { stages, first_entry }: &Staged,
        request: &Request,
        caller: &mut Caller,
    ) -> Result<Outcome> {
        let action = if action == Action::Prepare { Action::PrepareAndRun } else { action };
        let mut whole = Outcome::default();
        let mut engine_macs = 0.0;
        let mut plans = Vec::new();
        let outputs = stages.walk(request.data, |step, data| {
            let entry = first_entry + step.stage;
            self.staged_plan = None;
            let outcome = self.act(action, &Request::new(entry, &data, Want::All), caller)?;
            plans.push((
                self.staged_plan.take().or_else(|| self.variants.newest_plan().cloned()),
                outcome.macs,
            ));
            whole.macs += outcome.macs;
            engine_macs += outcome.engine_mac_fraction * outcome.macs as f64;
            // Without any multiply-adds, the share says whether the engine did anything.
            whole.engine_mac_fraction = whole.engine_mac_fraction.max(outcome.engine_mac_fraction);
            whole.warnings.extend(outcome.warnings);
            whole.was_checked |= outcome.was_checked;
            whole.choices.extend(outcome.choices);
            if stages.stages[step.stage].is_for_host {
                whole
                    .choices
                    .extend(outcome.outputs.iter().filter(|output| !output.dtype().is_float()).cloned());
            }
            Ok(outcome.outputs)
        })?;
        if whole.macs > 0 {
            whole.engine_mac_fraction = engine_macs / whole.macs as f64;
        }
        self.staged_plan = in_turn(&plans);
        Ok(Outcome { outputs, ..whole })
    }
}

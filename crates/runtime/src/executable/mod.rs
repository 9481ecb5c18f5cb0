//! A module made ready for one device.
//!
//! Devices run fixed shapes, so an executable keeps a *variant* for each set of shapes that it met lately. A variant
//! is either a function on the CPU or a plan on an engine, and past `Executable::backend` nothing knows which.
//!
//! A call of a graph may first be [padded](buckets) to shapes that have a variant, or run [in stages](staged), each of
//! which is an entry with variants of its own.

mod allowance;
mod buckets;
mod carried;
mod cpu;
mod notes;
mod padded;
mod plan;
mod signature;
mod staged;
#[cfg(test)]
pub mod tests;
mod variants;
mod whole;

use std::sync::{Arc, LazyLock};

use anekit_compiler::Plan;
use anekit_mil::module::{Definition, Fixed, Fixing};
use anekit_mil::ops::Call;
use anekit_mil::{Module, Result, Tensor};

use self::allowance::Allowance;
use self::carried::Carried;
use self::cpu::OnCpu;
use self::notes::Notes;
use self::padded::Paddings;
use self::plan::{OnEngine, SharedPlans};
pub use self::plan::{pad, plan_entry};
use self::signature::{Request, Signature};
use self::staged::Route;
pub use self::staged::is_for_engine;
use self::variants::{Backend, Variant, Variants};
use self::whole::Whole;
use crate::guard::Context;
use crate::{Capabilities, HostBytes, Job, Outcome, PlanSummary, Session, Target, Want};

/// Each plan has its weights on the engine. Those of earlier shapes may take one part in this many of the memory.
const SHARE_OF_MEMORY: u64 = 8;
static MEMORY: LazyLock<u64> = LazyLock::new(|| anekit_cpu::physical_memory() as u64);

pub struct Executable {
    module: Module,
    /// The module's entries, and then the stages that any have been parted into.
    entries: Vec<Callable>,
    /// A compiled folder's plan, which an engine tries before it lowers anything.
    stored: Option<Plan>,
    /// That plan once it is loaded, if it has [several functions](Module::compiled).
    compiled: Option<SharedPlans>,
    target: Target,
    variants: Variants,
    /// The plans of the last call that ran in stages, as one.
    staged_plan: Option<PlanSummary>,
    whole: Whole,
    notes: Notes,
}

/// An entry, with what its calls so far have shown.
struct Callable {
    definition: Arc<dyn Definition>,
    role: Role,
    allowance: Allowance,
    paddings: Paddings,
    route: Route,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Entry,
    /// It goes to the engine if it has work for one.
    Stage,
    OnCpu,
}

impl Callable {
    fn new(definition: Arc<dyn Definition>, role: Role) -> Self {
        let paddings = Paddings::new(definition.flexible_axes());
        Self { definition, role, allowance: Allowance::default(), paddings, route: Route::default() }
    }
}

/// What a caller wants done about a call.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Run,
    /// Do whatever a run would do first, and compile these shapes however rare they are.
    Prepare,
    /// Both, for a stage, whose outputs decide what else is to be prepared.
    PrepareAndRun,
}

impl Executable {
    /// Nothing is compiled until shapes are known.
    pub fn new(module: Module, stored: Option<Plan>, target: Target) -> Self {
        let entries = module.entries.iter().map(|entry| Callable::new(entry.definition.clone(), Role::Entry));
        Self {
            entries: entries.collect(),
            module,
            stored,
            compiled: None,
            target,
            variants: Variants::default(),
            staged_plan: None,
            whole: Whole::default(),
            notes: Notes::default(),
        }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn capabilities(&self) -> Capabilities {
        self.target.capabilities()
    }

    /// Whether the engine's answers are compared with the CPU's.
    pub fn is_guarded(&self) -> bool {
        self.variants.iter().any(|variant| variant.backend.is_guarded())
    }

    /// The plan that was used last. `None` on the CPU, and until there is one.
    pub fn plan(&self) -> Option<&PlanSummary> {
        self.staged_plan.as_ref().or_else(|| Some(self.variants.last_plan()?.0))
    }

    /// The bytes that the host copies to and from that plan's surfaces.
    pub fn host_bytes(&self) -> Option<HostBytes> {
        Some(self.variants.last_plan()?.1)
    }

    /// Makes an entry ready for inputs of these shapes, unless their values are needed too.
    pub fn prepare_shapes(&mut self, entry: usize, shapes: &[Vec<usize>]) -> Result<()> {
        let shapes = shapes.iter().map(Vec::as_slice).collect();
        let request = Request { entry, shapes, data: &[], want: Want::All };
        match self.fix(&request)? {
            Fixing::Done(fixed) => self.add_variant(&request, fixed, true)?,
            Fixing::NeedsData(_) | Fixing::InStages(_) => {}
        }
        self.note_host_ops();
        Ok(())
    }

    /// Makes an entry ready for a call like this one, which [`call`](Self::call) otherwise does itself.
    pub fn prepare(&mut self, session: &Session, entry: usize, data: &[Tensor], want: Want) -> Result<()> {
        // Only stages are run, and those have no states.
        let blank = &mut Session::default();
        let caller = &mut Caller::Preparing(session, blank);
        let prepared = self.act(Action::Prepare, &Request::new(entry, data, want), caller);
        self.note_host_ops();
        prepared.map(drop)
    }

    /// Calls one of the module's entries, by its index, on a tensor for each input that is not a state.
    pub fn call(
        &mut self,
        session: &mut Session,
        entry: usize,
        data: &[Tensor],
        want: Want,
    ) -> Result<Outcome> {
        let outcome = self.act(Action::Run, &Request::new(entry, data, want), &mut Caller::Calling(session));
        self.note_host_ops();
        outcome
    }

    /// Finds the way for a call. One that is only prepared may have no outputs.
    fn act(&mut self, action: Action, request: &Request, caller: &mut Caller) -> Result<Outcome> {
        if let Some(stages) = self.entries[request.entry].route.always() {
            let outcome = self.in_stages(action, &stages, request, caller)?;
            let is_stage = self.entries[request.entry].role != Role::Entry;
            return if is_stage { Ok(outcome) } else { self.judge_whole(request, outcome) };
        }
        if let Some(outcome) = self.padded(action, request, caller)? {
            return Ok(outcome);
        }
        let known = self.variants.find(request);
        let rare_calls = known.map_or(Some(0), |variant| variant.rare_calls);
        let compiles = rare_calls.is_some_and(|calls| self.compiles(action, request, calls));
        if known.is_some() && !compiles {
            return self.on_variant(action, request, caller);
        }
        if !compiles && let Some(stages) = self.division(request) {
            return self.in_stages(Action::Run, &stages, request, caller);
        }
        match self.fix(request)? {
            Fixing::InStages(stages) => {
                self.run_in_stages_from_now_on(request.entry, stages);
                self.act(action, request, caller)
            }
            fixing => {
                self.add_variant(request, fixing.required()?, compiles)?;
                self.on_variant(action, request, caller)
            }
        }
    }

    /// Whether shapes that have had so many calls on the CPU, and no plan, are to get one.
    fn compiles(&self, action: Action, request: &Request, calls: usize) -> bool {
        let Callable { role, allowance, .. } = &self.entries[request.entry];
        let is_due = !self.module.shapes_vary || action != Action::Run || allowance.admits(request, calls);
        self.target.is_engine() && *role != Role::OnCpu && is_due
    }

    /// Acts on the variant for a call, which has leave to drop the others if it must load a plan.
    fn on_variant(&mut self, action: Action, request: &Request, caller: &mut Caller) -> Result<Outcome> {
        let mut variant = self.variants.take(request).expect("the caller has found or added one");
        let make_room = &mut || self.variants.drop_oldest_plan();
        let outcome =
            variant.act(action, request, caller, &mut Context { target: &mut self.target, make_room });
        self.variants.put_first(variant);
        outcome
    }

    fn fix(&self, request: &Request) -> Result<Fixing> {
        let rows = self.module.entries.get(request.entry).and_then(|entry| entry.rows.as_ref());
        let definition = match rows {
            Some(rows) if cpu::scope(request.want) == Want::LastRow => &rows.last_row,
            _ => &self.entries[request.entry].definition,
        };
        definition.fix(&request.owned_shapes(), request.data)
    }

    /// Without `compiles`, an engine gets the function only if a compiled folder holds it.
    fn add_variant(&mut self, request: &Request, fixed: Fixed, compiles: bool) -> Result<()> {
        drop(self.variants.take(request));
        // A function of constants alone is the answer to one call.
        let is_spent = fixed.function.computations().next().is_none() && !fixed.deciding.is_empty();
        // The engine limits how many programs are loaded at once, so the old ones go first.
        let most = if is_spent { 1 } else { self.module.shapes_kept };
        let most_bytes = if self.module.shapes_vary { *MEMORY / SHARE_OF_MEMORY } else { u64::MAX };
        self.variants.make_way(request.entry, most, most_bytes);
        let carried = Carried::new(&fixed.function, &self.module.carried);
        let macs = fixed.function.computations().map(|op| Call::new(&fixed.function, op).macs() as u64).sum();
        let role = self.entries[request.entry].role;
        let suits_engine = match role {
            Role::Entry => true,
            Role::Stage => is_for_engine(&fixed.function, self.target.settings()),
            Role::OnCpu => false,
        };
        let (backend, is_rare) = self.backend(request, fixed, suits_engine, compiles)?;
        let rare_calls = is_rare.then_some(0);
        self.variants.put_first(Variant { entry: request.entry, carried, macs, backend, rare_calls });
        Ok(())
    }

    /// The one fork between the CPU and the engines. Also says whether it is the CPU only while the shapes are rare.
    fn backend(
        &mut self,
        request: &Request,
        fixed: Fixed,
        suits_engine: bool,
        compiles: bool,
    ) -> Result<(Box<dyn Backend>, bool)> {
        let signature = Signature::new(request, &fixed.deciding);
        let mut is_rare = false;
        if self.target.is_engine() && suits_engine {
            let compiled = self.module.compiled.iter().position(|known| known.is(&fixed, request.data));
            is_rare = !compiles && compiled.is_none();
            if is_rare {
                self.note_rare_shapes();
            } else if let Some(backend) = self.on_engine(request, &fixed, signature.clone(), compiled)? {
                return Ok((Box::new(backend), false));
            }
        }
        Ok((Box::new(OnCpu::new(&self.target.cpu, signature, fixed.function, request.want)?), is_rare))
    }

    /// `compiled` is the function's place among [those of the stored plan](Module::compiled).
    fn on_engine(
        &mut self,
        request: &Request,
        fixed: &Fixed,
        signature: Signature,
        compiled: Option<usize>,
    ) -> Result<Option<OnEngine>> {
        self.note_dropped_rounding(&fixed.function);
        self.whole.is_due = true;
        let Self { module, stored, target, variants, .. } = self;
        let context = &mut Context { target, make_room: &mut || variants.drop_oldest_plan() };
        if let Some(function) = compiled {
            if self.compiled.is_none() {
                self.compiled = SharedPlans::load(Job::of_compiled(module, stored.clone()), context)?;
            }
            return Ok(self.compiled.as_ref().map(|plans| OnEngine::sharing(plans, signature, function)));
        }
        // A stage goes by the name of the graph's one entry.
        let entry = module.entries.get(request.entry).unwrap_or(&module.entries[0]);
        let stored = stored.clone().filter(|_| module.compiled.is_empty());
        let job = if module.is_one_plan() {
            Job::of_module(module, stored)?
        } else {
            Job::of_function(module, entry, &fixed.function, stored)
        };
        if module.shapes_vary {
            self.entries[request.entry].allowance.spend(signature.clone());
        }
        OnEngine::new(module, entry, signature, job, !request.data.is_empty(), context)
    }
}

/// The session of a call.
enum Caller<'a> {
    Calling(&'a mut Session),
    /// One that must not change, and a blank one for whatever has to run.
    Preparing(&'a Session, &'a mut Session),
}

impl Caller<'_> {
    fn session(&self) -> &Session {
        match self {
            Self::Calling(session) => session,
            Self::Preparing(session, _) => session,
        }
    }

    fn session_to_run_in(&mut self) -> &mut Session {
        match self {
            Self::Calling(session) => session,
            Self::Preparing(_, blank) => blank,
        }
    }
}

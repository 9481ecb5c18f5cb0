//! A module made ready for one device.
//!
//! Devices run fixed shapes, so an executable keeps a *variant* for each set of shapes that it met lately. A variant
//! is either a function on the CPU or a plan on an engine, and past `Executable::backend` nothing knows which.

mod carried;
mod cpu;
mod plan;
mod signature;
#[cfg(test)]
pub mod tests;

use anekit_compiler::Plan;
use anekit_mil::module::{Fixed, Fixing, Purpose};
use anekit_mil::{Module, Result, Tensor};

use self::carried::Carried;
use self::cpu::OnCpu;
use self::plan::OnEngine;
pub use self::plan::{pad, plan_entry};
use self::signature::{Request, Signature};
use crate::guard::Context;
use crate::{Capabilities, Job, Outcome, PlanSummary, Session, Target, Want};

pub struct Executable {
    module: Module,
    /// A compiled folder's plan, which an engine tries before it lowers anything.
    stored: Option<Plan>,
    target: Target,
    /// The most recently used is first.
    variants: Vec<Variant>,
    /// How many ops on the host the last note told of.
    noted: Option<usize>,
}

struct Variant {
    carried: Carried,
    backend: Box<dyn Backend>,
}

trait Backend: Send {
    fn serves(&self, request: &Request) -> bool;
    /// Takes the function's arguments, the carried states among them.
    fn run(
        &mut self,
        entry: usize,
        arguments: &[Tensor],
        want: Want,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<Outcome>;

    /// Does whatever a run with these arguments would do first.
    fn prepare(
        &mut self,
        _entry: usize,
        _arguments: &[Tensor],
        _session: &Session,
        _context: &mut Context,
    ) -> Result<()> {
        Ok(())
    }

    fn is_guarded(&self) -> bool {
        false
    }

    /// For a plan, its summary and the bytes that the host copies in a call.
    fn plan(&self) -> Option<(&PlanSummary, u64)> {
        None
    }
}

impl Executable {
    /// Nothing is compiled until shapes are known.
    pub fn new(module: Module, stored: Option<Plan>, target: Target) -> Self {
        Self { module, stored, target, variants: Vec::new(), noted: None }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn capabilities(&self) -> Capabilities {
        self.target.capabilities()
    }

    /// Whether the variant that was used last compares the engine's answers with the CPU's.
    pub fn is_guarded(&self) -> bool {
        self.variants.first().is_some_and(|variant| variant.backend.is_guarded())
    }

    /// The plan that was used last. `None` on the CPU, and until there is one.
    pub fn plan(&self) -> Option<&PlanSummary> {
        let (summary, _) = self.variants.first()?.backend.plan()?;
        Some(summary)
    }

    /// The bytes that the host copies to and from that plan's surfaces in a call.
    pub fn host_bytes(&self) -> Option<u64> {
        let (_, bytes) = self.variants.first()?.backend.plan()?;
        Some(bytes)
    }

    /// Makes an entry ready for inputs of these shapes, unless their values are needed too.
    pub fn prepare_shapes(&mut self, entry: usize, shapes: &[Vec<usize>]) -> Result<()> {
        let shapes = shapes.iter().map(Vec::as_slice).collect();
        let request = Request { entry, shapes, data: &[], want: Want::All };
        match self.fix(&request)? {
            Fixing::Done(fixed) => self.add_variant(&request, fixed)?,
            Fixing::NeedsData(_) => {}
        }
        self.note_host_ops();
        Ok(())
    }

    /// Makes an entry ready for a call like this one, which [`call`](Self::call) otherwise does itself.
    pub fn prepare(&mut self, session: &Session, entry: usize, data: &[Tensor], want: Want) -> Result<()> {
        self.with_variant(entry, data, want, |Variant { carried, backend }, context| {
            backend.prepare(entry, &carried.arguments(data, session), session, context)
        })
    }

    /// Calls one of the module's entries, by its index, on a tensor for each input that is not a state.
    pub fn call(
        &mut self,
        session: &mut Session,
        entry: usize,
        data: &[Tensor],
        want: Want,
    ) -> Result<Outcome> {
        self.with_variant(entry, data, want, |Variant { carried, backend }, context| {
            let arguments = carried.arguments(data, session);
            let mut outcome = backend.run(entry, &arguments, want, session, context)?;
            if want == Want::All {
                carried.keep(&mut outcome.outputs, session);
            }
            Ok(outcome)
        })
    }

    /// Gives `work` the variant for a call, and leave to drop the others if it must load a plan.
    fn with_variant<T>(
        &mut self,
        entry: usize,
        data: &[Tensor],
        want: Want,
        work: impl FnOnce(&mut Variant, &mut Context) -> Result<T>,
    ) -> Result<T> {
        let request = Request { entry, shapes: data.iter().map(Tensor::shape).collect(), data, want };
        let known = self.variants.iter().position(|variant| variant.backend.serves(&request));
        if known.is_none() {
            let fixed = self.fix(&request)?.required()?;
            self.add_variant(&request, fixed)?;
        }
        let mut variant = self.variants.remove(known.unwrap_or(0));
        let make_room = &mut || self.variants.pop().is_some();
        let done = work(&mut variant, &mut Context { target: &mut self.target, make_room });
        self.variants.insert(0, variant);
        self.note_host_ops();
        done
    }

    fn fix(&self, request: &Request) -> Result<Fixing> {
        let entry = &self.module.entries[request.entry];
        let definition = match &entry.rows {
            Some(rows) if cpu::scope(request.want) == Want::LastRow => &rows.last_row,
            _ => &entry.definition,
        };
        let shapes: Vec<_> = request.shapes.iter().map(|shape| shape.to_vec()).collect();
        definition.fix(&shapes, request.data)
    }

    fn add_variant(&mut self, request: &Request, fixed: Fixed) -> Result<()> {
        // The engine limits how many programs are loaded at once, so the old ones go first.
        self.variants.truncate(self.module.shapes_kept - 1);
        let carried = Carried::new(&fixed.function, &self.module.carried);
        let backend = self.backend(request, fixed)?;
        self.variants.insert(0, Variant { carried, backend });
        Ok(())
    }

    /// The one fork between the CPU and the engines.
    fn backend(&mut self, request: &Request, fixed: Fixed) -> Result<Box<dyn Backend>> {
        let entry = &self.module.entries[request.entry];
        let signature = || Signature::new(request, &fixed.deciding);
        if self.target.is_engine() {
            let job = if self.module.is_one_plan() {
                Job::of_module(&self.module, self.stored.clone())?
            } else {
                Job::of_function(&self.module, entry, &fixed.function, self.stored.clone())
            };
            let context =
                &mut Context { target: &mut self.target, make_room: &mut || self.variants.pop().is_some() };
            if let Some(backend) =
                OnEngine::new(&self.module, signature(), job, !request.data.is_empty(), context)?
            {
                return Ok(Box::new(backend));
            }
        }
        Ok(Box::new(OnCpu::new(&self.target.cpu, signature(), fixed.function, request.want)?))
    }

    /// Says so when a graph's plan has other ops on the host than the last one had.
    fn note_host_ops(&mut self) {
        let entry = self.plan().and_then(|plan| plan.entries.first());
        let Some(ops) = entry.filter(|_| self.module.purpose == Purpose::Graph).map(|entry| &entry.host_ops)
        else {
            return;
        };
        let Some(first) = ops.first() else { return };
        if self.noted != Some(ops.len()) {
            self.target.settings().note(format_args!(
                "ops on the host: {}, first {} `{}`, because {}; compile lists them all",
                ops.len(),
                first.op,
                first.name,
                first.reason
            ));
            self.noted = Some(ops.len());
        }
    }
}

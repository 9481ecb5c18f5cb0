//! The variants that an executable keeps, and which of them go when there are too many.

use anekit_mil::{Result, Tensor};

use super::carried::Carried;
use super::signature::Request;
use super::{Action, Caller};
use crate::guard::Context;
use crate::{HostBytes, Outcome, PlanSummary, Session, Want};

pub trait Backend: Send {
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

    /// For a plan, its summary and the bytes that the host copies.
    fn plan(&self) -> Option<(&PlanSummary, HostBytes)> {
        None
    }
}

pub struct Variant {
    pub entry: usize,
    pub carried: Carried,
    pub macs: u64,
    pub backend: Box<dyn Backend>,
    /// If it is on the CPU only because its shapes are rare, how many calls it has had.
    pub rare_calls: Option<usize>,
}

impl Variant {
    pub(super) fn act(
        &mut self,
        action: Action,
        request: &Request,
        caller: &mut Caller,
        context: &mut Context,
    ) -> Result<Outcome> {
        let Request { entry, data, want, .. } = *request;
        let arguments = self.carried.arguments(data, caller.session());
        if action == Action::Prepare {
            self.backend.prepare(entry, &arguments, caller.session(), context)?;
            return Ok(Outcome { macs: self.macs, ..Outcome::default() });
        }
        let session = caller.session_to_run_in();
        let mut outcome = self.backend.run(entry, &arguments, want, session, context)?;
        if want == Want::All {
            self.carried.keep(&mut outcome.outputs, session);
        }
        self.rare_calls = self.rare_calls.map(|calls| calls + 1);
        Ok(Outcome { macs: self.macs, ..outcome })
    }

    fn resident_bytes(&self) -> Option<u64> {
        Some(self.backend.plan()?.0.resident_weight_bytes)
    }
}

/// The most recently used is first.
#[derive(Default)]
pub struct Variants(Vec<Variant>);

impl Variants {
    pub fn iter(&self) -> impl Iterator<Item = &Variant> {
        self.0.iter()
    }

    pub fn find(&self, request: &Request) -> Option<&Variant> {
        self.0.iter().find(|variant| variant.backend.serves(request))
    }

    pub fn take(&mut self, request: &Request) -> Option<Variant> {
        let index = self.0.iter().position(|variant| variant.backend.serves(request))?;
        Some(self.0.remove(index))
    }

    pub fn put_first(&mut self, variant: Variant) {
        self.0.insert(0, variant);
    }

    pub fn last_plan(&self) -> Option<(&PlanSummary, HostBytes)> {
        self.0.iter().find_map(|variant| variant.backend.plan())
    }

    /// The plan of the variant that was used last, if it has one.
    pub fn newest_plan(&self) -> Option<&PlanSummary> {
        Some(self.0.first()?.backend.plan()?.0)
    }

    /// Says whether there was one.
    pub fn drop_oldest_plan(&mut self) -> bool {
        let oldest = self.0.iter().rposition(|variant| variant.backend.plan().is_some());
        oldest.map(|index| self.0.remove(index)).is_some()
    }

    /// Leaves room for one more among an entry's `most` variants. A run of rare shapes does not push out the plans.
    pub fn make_way(&mut self, entry: usize, most: usize, most_bytes: u64) {
        let mut bytes = 0;
        let (mut plans, mut functions) = (0, 0);
        self.0.retain(|variant| {
            if variant.entry != entry {
                return true;
            }
            let Some(resident) = variant.resident_bytes() else {
                functions += 1;
                return functions < most;
            };
            // The last plan stays whatever its size, as the next variant may be one on the CPU.
            bytes += if plans == 0 { 0 } else { resident };
            plans += 1;
            plans < most && bytes <= most_bytes
        });
    }
}

//! Runs a call on the plan of a larger [bucket](super::buckets), where padding is proved not to change its answer.

use std::collections::VecDeque;
use std::sync::Arc;

use anekit_compiler::padding::{self, Proof};
use anekit_compiler::passes;
use anekit_mil::module::{Fixed, Fixing};
use anekit_mil::{ErrorKind, Result, Tensor};

use super::buckets::{Bucket, CHOICES};
use super::signature::{Request, Signature};
use super::{Action, Caller, Executable, Role, is_for_engine};
use crate::host::HostFunction;
use crate::{Outcome, Session};

/// What a mask may hold where it hides: as a rule 0, but 1 if it marks the padding, and this if it is added to scores.
const FILLERS: [f64; 3] = [0.0, 1.0, -1e4];
/// A choice of axes that has failed for this many shapes, and never held, is given up.
const MOST_FAILURES: usize = 3;
const PROOFS_KEPT: usize = 512;
const BUCKETS_KEPT: usize = 16;

/// What is known of the padding of one entry.
pub struct Paddings {
    flexible: Vec<Vec<usize>>,
    /// For each of [`CHOICES`], until it has held.
    failures: [Option<usize>; CHOICES.len()],
    /// The newest first, as are the buckets' functions.
    proofs: VecDeque<(Signature, Option<Padding>)>,
    buckets: VecDeque<(Signature, Arc<Fixed>)>,
}

struct Padding {
    bucket: Bucket,
    proof: Proof,
    /// The inputs that the masks are made from.
    masking: Vec<usize>,
    /// Those inputs as they last were when the conditions held, and the filler that they held with.
    accepted: Option<(Vec<Tensor>, f64)>,
}

impl Paddings {
    pub fn new(flexible: Vec<Vec<usize>>) -> Self {
        Self {
            flexible,
            failures: [Some(0); CHOICES.len()],
            proofs: VecDeque::new(),
            buckets: VecDeque::new(),
        }
    }

    /// The buckets that are worth trying, each with its choice.
    fn candidates(&self, data: &[Tensor]) -> Vec<(usize, Bucket)> {
        let mut candidates: Vec<(usize, Bucket)> = Vec::new();
        for (choice, &axes) in CHOICES.iter().enumerate() {
            let is_hopeless = self.failures[choice].is_some_and(|failures| failures >= MOST_FAILURES);
            if !is_hopeless
                && let Some(bucket) = Bucket::of(data, &self.flexible, axes)
                && candidates.iter().all(|(_, known)| *known != bucket)
            {
                candidates.push((choice, bucket));
            }
        }
        candidates
    }
}

impl Padding {
    fn pad(&self, data: &[Tensor], filler: f64) -> Vec<Tensor> {
        let pad =
            |(input, tensor)| self.bucket.pad(input, tensor, self.masking.contains(&input).then_some(filler));
        data.iter().enumerate().map(pad).collect()
    }

    /// The padded inputs, if some filler meets the proof's conditions.
    fn inputs(&mut self, data: &[Tensor], cpu: &anekit_cpu::Cpu) -> Option<Vec<Tensor>> {
        let masks: Vec<_> = self.masking.iter().map(|&input| data[input].clone()).collect();
        if let Some((_, filler)) = self.accepted.as_ref().filter(|(accepted, _)| *accepted == masks) {
            return Some(self.pad(data, *filler));
        }
        let conditions = &self.proof.conditions;
        let function = HostFunction::unfused(&cpu.unwatched(), conditions.masks.clone()).ok()?;
        let (padded, filler) = FILLERS.into_iter().find_map(|filler| {
            let padded = self.pad(data, filler);
            let masks = function.run(&padded, &mut <Session>::default()).ok()?;
            conditions.hold(&masks).then_some((padded, filler))
        })?;
        self.accepted = Some((masks, filler));
        Some(padded)
    }
}

impl Executable {
    /// `None` if the call is to keep its shapes.
    pub(super) fn padded(
        &mut self,
        action: Action,
        request: &Request,
        caller: &mut Caller,
    ) -> Result<Option<Outcome>> {
        let entry = &self.entries[request.entry];
        let may_pad = self.module.shapes_vary && self.module.carried.is_empty() && entry.role != Role::OnCpu;
        let has_plan = || self.variants.find(request).is_some_and(|variant| variant.rare_calls.is_none());
        if !self.target.is_engine() || !may_pad || has_plan() {
            return Ok(None);
        }
        let Some(index) = self.proof_for(request) else { return Ok(None) };
        let (_, Some(padding)) = &mut self.entries[request.entry].paddings.proofs[index] else {
            return Ok(None);
        };
        let Some(data) = padding.inputs(request.data, &self.target.cpu) else { return Ok(None) };
        let outputs = padding.proof.outputs.clone();
        let padded = Request::new(request.entry, &data, request.want);
        if self.variants.find(&padded).is_none_or(|variant| variant.rare_calls.is_some()) {
            if action == Action::Run && !self.entries[request.entry].allowance.admits_bucket(&padded) {
                return Ok(None);
            }
            let fixed = self.fix(&padded)?.required()?;
            self.add_variant(&padded, fixed, true)?;
        }
        match self.on_variant(action, &padded, caller) {
            // Padding may reach past the end of a table. If the call itself is at fault, it fails again unpadded.
            Err(error) if error.kind() == ErrorKind::Input => Ok(None),
            outcome => {
                let outcome = outcome?;
                let outputs =
                    outputs.iter().zip(&outcome.outputs).map(|(places, output)| places.take(output));
                Ok(Some(Outcome { outputs: outputs.collect(), ..outcome }))
            }
        }
    }

    /// The index of what has been proved for a call's shapes.
    fn proof_for(&mut self, request: &Request) -> Option<usize> {
        let paddings = &self.entries[request.entry].paddings;
        if let Some(known) = paddings.proofs.iter().position(|(signature, _)| signature.fits(request)) {
            return Some(known);
        }
        let candidates = paddings.candidates(request.data);
        if candidates.is_empty() {
            return None;
        }
        let exact = self.fix_for_engine(request)?;
        let is_idle = self.entries[request.entry].role == Role::Stage
            && !is_for_engine(&exact.function, self.target.settings());
        let is_compiled = self.module.compiled.iter().any(|known| known.is(&exact, request.data));
        let mut padding = None;
        for (choice, bucket) in candidates.into_iter().filter(|_| !is_compiled) {
            padding = if is_idle { None } else { self.prove(request, &exact, bucket) };
            let failures = &mut self.entries[request.entry].paddings.failures[choice];
            *failures = failures.filter(|_| padding.is_none()).map(|failures| failures + 1);
            if padding.is_some() {
                break;
            }
        }
        let proofs = &mut self.entries[request.entry].paddings.proofs;
        proofs.truncate(PROOFS_KEPT - 1);
        proofs.push_front((Signature::new(request, &exact.deciding), padding));
        Some(0)
    }

    fn prove(&mut self, request: &Request, exact: &Fixed, bucket: Bucket) -> Option<Padding> {
        let data: Vec<_> =
            request.data.iter().enumerate().map(|(input, tensor)| bucket.pad(input, tensor, None)).collect();
        let large = self.bucket_function(&Request::new(request.entry, &data, request.want))?;
        // The proof is kept for the values that decided the exact function, so no others may decide the bucket's.
        let is_unpadded = |input: &usize| data[*input].shape() == request.shapes[*input];
        if large.deciding != exact.deciding || !large.deciding.iter().all(is_unpadded) {
            return None;
        }
        let proof = padding::prove(&exact.function, &large.function, &bucket.places(request.data))?;
        Some(Padding { bucket, masking: proof.conditions.inputs(), proof, accepted: None })
    }

    fn bucket_function(&mut self, request: &Request) -> Option<Arc<Fixed>> {
        let buckets = &self.entries[request.entry].paddings.buckets;
        if let Some((_, fixed)) = buckets.iter().find(|(signature, _)| signature.fits(request)) {
            return Some(fixed.clone());
        }
        let fixed = Arc::new(self.fix_for_engine(request)?);
        let buckets = &mut self.entries[request.entry].paddings.buckets;
        buckets.truncate(BUCKETS_KEPT - 1);
        buckets.push_front((Signature::new(request, &fixed.deciding), fixed.clone()));
        Some(fixed)
    }

    /// `None` if the model does not take these shapes as one function.
    fn fix_for_engine(&self, request: &Request) -> Option<Fixed> {
        let Ok(Fixing::Done(fixed)) = self.fix(request) else { return None };
        Some(Fixed { function: passes::without_dynamic_rounding(&fixed.function), ..fixed })
    }
}

//! A variant on the CPU, which is quick to prepare. So each computes just what its calls want, and none is padded.

use anekit_compiler::passes;
use anekit_cpu::Cpu;
use anekit_mil::{Function, Result, Tensor};

use super::signature::{Request, Signature};
use super::variants::Backend;
use crate::guard::Context;
use crate::host::HostFunction;
use crate::{Outcome, Session, Want};

pub struct OnCpu {
    signature: Signature,
    scope: Want,
    function: HostFunction,
}

/// What is computed for a call. One row of outputs costs little, so a call that wants none shares that variant.
pub fn scope(want: Want) -> Want {
    match want {
        Want::Nothing => Want::LastRow,
        Want::Batch { .. } => Want::All,
        _ => want,
    }
}

impl OnCpu {
    pub fn new(cpu: &Cpu, signature: Signature, mut function: Function, want: Want) -> Result<Self> {
        if want == Want::FirstOutput {
            function.body.outputs.truncate(1);
            // With the backward pass gone, nothing else reads an attention's weights.
            function = passes::fuse_attention(&function);
        }
        Ok(Self { signature, scope: scope(want), function: HostFunction::new(cpu, function)? })
    }
}

impl Backend for OnCpu {
    fn serves(&self, request: &Request) -> bool {
        self.scope == scope(request.want) && self.signature.fits(request)
    }

    fn run(
        &mut self,
        _entry: usize,
        arguments: &[Tensor],
        want: Want,
        session: &mut Session,
        _: &mut Context,
    ) -> Result<Outcome> {
        let mut outputs = self.function.run(arguments, session)?;
        if want == Want::Nothing {
            outputs.clear();
        }
        Ok(Outcome { outputs, ..Outcome::default() })
    }
}

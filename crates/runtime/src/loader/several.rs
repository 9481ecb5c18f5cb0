//! Programs of several functions, which few reports vouch for.
//!
//! When one is refused, nothing says whether an op is at fault or the sharing is. So the loader gives up at once, with
//! [`Fault::SeveralFunctions`], and its caller asks for separate programs.

use anekit_compiler::Plan;
use anekit_mil::{Error, Fault, Result, message};

use super::rejection::may_work_round;
use super::{Failure, Loader};
use crate::cache::Key;

fn refusal(cause: &str, when: &str) -> Error {
    Error::system(message!("a program of several functions was refused{when}: {cause}"))
        .with_fault(Some(Fault::SeveralFunctions))
}

impl Loader<'_> {
    /// `subject` is the digest of a job, or those of a stored plan's programs.
    pub(super) fn refusal_key(&self, subject: &str) -> Key {
        Key::new("refusal", &[&self.machine, subject])
    }

    /// Fails if an earlier start met a refusal, since each costs a wait for Apple's compiler.
    pub(super) fn refuse_as_before(&self, key: Option<&Key>) -> Result<()> {
        let remembered = key.and_then(|key| self.cache.as_ref()?.get::<String>(key));
        let Some((cause, _)) = remembered else { return Ok(()) };
        Err(refusal(&cause, " in an earlier run (`anekit cache clear` forgets that)"))
    }

    /// Fails, and remembers why, if what failed is a program of several functions.
    pub(super) fn refuse_several(&self, plan: &Plan, failure: &Failure, key: Option<&Key>) -> Result<()> {
        // A wrong offset in the weight file gives wrong numbers, and no error.
        let is_refused = may_work_round(&failure.error) || failure.error.fault() == Some(Fault::WrongResult);
        if !is_refused || !plan.has_several_functions(failure.program) {
            return Ok(());
        }
        let cause = failure.error.to_string();
        if let Some((cache, key)) = self.cache.as_ref().zip(key) {
            let description = format!("of a program of several functions, on {}", self.machine);
            cache.put(key, &description, &cause, &[], self.settings);
        }
        Err(refusal(&cause, ""))
    }
}

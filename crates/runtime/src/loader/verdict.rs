//! Whether a program passed its [first run](crate::first_run) on this Mac, kept between starts.

use anekit_compiler::plan::Binding;
use anekit_mil::device::Source;
use anekit_mil::{Error, Fault, Result};
use anekit_sim::Simulator;

use super::Loader;
use crate::any::{AnyEngine, Loaded};
use crate::cache::Key;
use crate::first_run::{self, Reference};

/// What was wrong, if anything.
type Verdict = Option<String>;

fn judge(verdict: Verdict, when: &str) -> Result<()> {
    let Some(mismatch) = verdict else { return Ok(()) };
    let message = format!(
        "the Neural Engine failed the first-run check{when}: {mismatch}; please report this with the output of \
         `anekit doctor`"
    );
    Err(Error::system(message).with_fault(Some(Fault::WrongResult)))
}

impl Loader<'_> {
    /// The simulator needs no verdicts.
    fn verdict_key(&self, source: &Source, function: &str) -> Option<Key> {
        let AnyEngine::Ane(engine) = &self.engine else { return None };
        let route = format!("{:?}", engine.route());
        Some(Key::new("verdict", &[&self.machine, &route, &source.digest(), function]))
    }

    fn stored_outcome(&self, key: &Key) -> Option<Result<()>> {
        let (verdict, _) = self.cache.as_ref()?.get(key)?;
        Some(judge(verdict, " in an earlier run (`anekit cache clear` forgets that)"))
    }

    /// Fails if an earlier start found the function wrong, so that it need not be compiled again.
    pub fn refuse_known_failure(&self, source: &Source, function: &str) -> Result<()> {
        self.verdict_key(source, function).and_then(|key| self.stored_outcome(&key)).unwrap_or(Ok(()))
    }

    /// What the functions of a program are [checked](Self::check) against.
    pub fn reference<'s>(&self, source: &'s Source) -> Reference<'s> {
        Reference::new(source, Simulator::new(self.running_chip(), self.threads.clone()))
    }

    /// Fails if the Neural Engine gets a function wrong, now or when it was first tried.
    pub fn check(
        &self,
        loaded: &Loaded,
        reference: &Reference,
        function: &str,
        bindings: &[Binding],
    ) -> Result<()> {
        let Some(key) = self.verdict_key(reference.source, function) else { return Ok(()) };
        if let Some(outcome) = self.stored_outcome(&key) {
            return outcome;
        }
        let run = || first_run::mismatch(&self.engine, loaded, reference, function, bindings);
        let verdict = run()?;
        // A failure is stored until macOS changes, so it must not rest on one run.
        if let Some(mismatch) = &verdict
            && run()?.is_none()
        {
            self.settings.note(format!(
                "a program failed the first-run check once and then passed, so it is checked again at the next \
                 start: {mismatch}"
            ));
            return Ok(());
        }
        if let Some(cache) = &self.cache {
            let outcome = if verdict.is_none() { "passed" } else { "failed" };
            cache.put(&key, &format!("{outcome} on {}", self.machine), &verdict, &[], self.settings);
        }
        judge(verdict, "")
    }
}

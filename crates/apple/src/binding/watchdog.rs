//! Time limits on calls into Apple's runtime that block.
//!
//! Such a call cannot be interrupted. So a helper thread makes it while the caller waits, and a caller that gives up
//! leaves the helper with all that the call uses. That is freed if the call ever returns.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anekit_mil::{Error, Result};

use super::lock;

/// Shared, so that making the same call again allocates nothing.
pub type Call = Arc<dyn Fn() -> Result<()> + Send + Sync>;

static IDLE: Mutex<Vec<Arc<Helper>>> = Mutex::new(Vec::new());

/// Watches one kind of call.
pub struct Watchdog {
    /// What the calls do, for messages.
    action: &'static str,
    /// The variable that sets their time limit.
    variable: &'static str,
    /// The helpers of the calls that were given up. Each ends when its call returns.
    overdue: Mutex<Vec<Weak<Helper>>>,
}

#[derive(Default)]
struct Helper {
    state: Mutex<State>,
    called: Condvar,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    call: Option<Call>,
    outcome: Option<Result<()>>,
    is_abandoned: bool,
}

impl Watchdog {
    pub const fn new(action: &'static str, variable: &'static str) -> Self {
        Self { action, variable, overdue: Mutex::new(Vec::new()) }
    }

    /// Fails while a call that was given up has not returned, since the next would only hang behind it.
    pub fn check(&self) -> Result<()> {
        let mut overdue = lock(&self.overdue);
        overdue.retain(|helper| helper.strong_count() > 0);
        if overdue.is_empty() {
            return Ok(());
        }
        Err(Error::system(format!(
            "cannot {}: Apple's runtime did not answer an earlier call, and still has not; wait, or start again",
            self.action
        )))
    }

    pub fn call(&self, timeout: Duration, call: Call) -> Result<()> {
        let idle = lock(&IDLE).pop();
        let helper = idle.map_or_else(Helper::start, Ok)?;
        lock(&helper.state).call = Some(call);
        helper.called.notify_one();
        let mut state = helper.wait(timeout);
        if let Some(outcome) = state.outcome.take() {
            drop(state);
            lock(&IDLE).push(helper);
            return outcome;
        }
        state.is_abandoned = true;
        lock(&self.overdue).push(Arc::downgrade(&helper));
        Err(Error::system(format!(
            "cannot {}: Apple's runtime did not answer within {timeout:.1?}, so the call is given up; try again \
             when the Mac is less busy, or raise {}",
            self.action, self.variable
        )))
    }

    /// As [`call`](Self::call), for a call that gives a value. One that comes too late is dropped by the helper.
    pub fn call_once<T: Send + 'static>(
        &self,
        timeout: Duration,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let call = Mutex::new(Some(call));
        let value = Arc::new(Mutex::new(None));
        let slot = value.clone();
        let keep_value = move || {
            let call = lock(&call).take().expect("a helper makes each call once");
            call().map(|made| *lock(&slot) = Some(made))
        };
        self.call(timeout, Arc::new(keep_value))?;
        Ok(lock(&value).take().expect("a call that succeeds leaves its value"))
    }
}

impl Helper {
    fn start() -> Result<Arc<Self>> {
        let helper = Arc::new(Self::default());
        let own = helper.clone();
        match std::thread::Builder::new().name("anekit-call".into()).spawn(move || own.serve()) {
            Ok(_) => Ok(helper),
            Err(error) => Err(Error::system(format!("cannot start a thread for the Neural Engine: {error}"))),
        }
    }

    /// Waits in slices, so that a long pause of the whole process, as after Ctrl-Z, uses up only one of them.
    fn wait(&self, timeout: Duration) -> MutexGuard<'_, State> {
        const SLICES: u32 = 8;
        let mut state = lock(&self.state);
        for _ in 0..SLICES {
            let waited =
                self.returned.wait_timeout_while(state, timeout / SLICES, |state| state.outcome.is_none());
            (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        }
        state
    }

    fn serve(&self) {
        loop {
            let waited = self.called.wait_while(lock(&self.state), |state| state.call.is_none());
            let call = waited.unwrap_or_else(PoisonError::into_inner).call.take().expect("it was waited for");
            // This drops the call too, so that the caller is left as the last owner of what it used.
            let outcome = catch_unwind(AssertUnwindSafe(move || call()))
                .unwrap_or_else(|_| Err(Error::system("a call into Apple's runtime panicked")));
            let mut state = lock(&self.state);
            if state.is_abandoned {
                return;
            }
            state.outcome = Some(outcome);
            drop(state);
            self.returned.notify_one();
        }
    }
}

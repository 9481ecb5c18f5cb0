//! Long work runs on a thread of its own, while the caller waits without the GIL and watches for Ctrl-C.
//!
//! No Rust thread ever calls into Python, so work that was left behind cannot trouble an interpreter that is
//! shutting down.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anekit::{ErrorKind, Event};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::spelling::as_keyword;

pyo3::import_exception!(anekit._errors, InputError);
pyo3::import_exception!(anekit._errors, DeviceError);

const POLL: Duration = Duration::from_millis(25);
/// Converting this many weights can take long enough to deserve a word.
const SLOW_TO_CONVERT: u64 = 100_000_000;
/// As much as a main thread has.
const STACK: usize = 8 << 20;

static NOTES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn raise(error: anekit::Error) -> PyErr {
    let message = error.spelt(as_keyword);
    match error.kind() {
        ErrorKind::Input => InputError::new_err(message),
        _ => DeviceError::new_err(message),
    }
}

pub fn listen(event: Event) {
    match event {
        Event::Note(note) | Event::Warning(note) => lock(&NOTES).push(note.into()),
        Event::Download { file, done: 0, total, .. } => {
            lock(&NOTES).push(format!("downloading {file} ({} MB)", total.div_ceil(1 << 20)))
        }
        Event::Convert { done: 0, total, .. } if total >= SLOW_TO_CONVERT => {
            lock(&NOTES).push(format!("converting {} million weights", total / 1_000_000))
        }
        _ => {}
    }
}

pub fn log_notes(py: Python) -> PyResult<()> {
    let notes = std::mem::take(&mut *lock(&NOTES));
    notes.into_iter().try_for_each(|note| {
        py.import("logging")?
            .call_method1("getLogger", ("anekit",))?
            .call_method1("warning", (note,))
            .map(drop)
    })
}

fn spawn(work: impl FnOnce() + Send + 'static) -> PyResult<()> {
    let spawned = std::thread::Builder::new().name("anekit-python".into()).stack_size(STACK).spawn(work);
    spawned.map(drop).map_err(|error| DeviceError::new_err(format!("cannot start a thread: {error}")))
}

fn receive<T: Send>(py: Python, receiver: &Mutex<Receiver<anekit::Result<T>>>) -> PyResult<T> {
    loop {
        let received = py.detach(|| lock(receiver).recv_timeout(POLL));
        log_notes(py)?;
        match received {
            Ok(result) => return result.map_err(raise),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(DeviceError::new_err("the work ended without a result"));
            }
        }
    }
}

/// After Ctrl-C the work goes on unseen, and whatever it holds is busy until it ends.
pub fn wait<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> anekit::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    spawn(move || drop(sender.send(work())))?;
    receive(py, &Mutex::new(receiver))
}

/// Makes a Python object once the GIL is held.
pub type Deferred = Box<dyn for<'py> FnOnce(Python<'py>) -> PyResult<Bound<'py, PyAny>> + Send>;

/// A [`Deferred`] dict of some variables, by their names.
macro_rules! record {
    ($($name:ident $(= $value:expr)?),+ $(,)?) => {{
        $($(let $name = $value;)?)+
        $crate::task::deferred(move |fields| {
            $(fields.set_item(stringify!($name), $name)?;)+
            Ok(())
        })
    }};
}
pub(crate) use record;

pub fn deferred(fill: impl FnOnce(&Bound<PyDict>) -> PyResult<()> + Send + 'static) -> Deferred {
    Box::new(move |py| {
        let fields = PyDict::new(py);
        fill(&fields).and(Ok(fields.into_any()))
    })
}

/// Work that reports as it goes, and that can be told to stop. Dropping it does that too.
#[pyclass(frozen, module = "anekit._native")]
pub struct Task {
    updates: Mutex<Receiver<anekit::Result<(bool, Deferred)>>>,
    stop: Arc<AtomicBool>,
}

impl Task {
    pub fn start(
        work: impl FnOnce(&dyn Fn(Deferred), Arc<AtomicBool>) -> anekit::Result<Deferred> + Send + 'static,
    ) -> PyResult<Self> {
        let (sender, updates) = mpsc::channel();
        let stop = Arc::<AtomicBool>::default();
        let flag = stop.clone();
        spawn(move || {
            let result = work(&|update| drop(sender.send(Ok((false, update)))), flag);
            let _ = sender.send(result.map(|result| (true, result)));
        })?;
        Ok(Self { updates: Mutex::new(updates), stop })
    }
}

#[pymethods]
impl Task {
    /// Whether the work has ended, and its result or else its next update.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<(bool, Bound<'py, PyAny>)> {
        let (has_ended, update) = receive(py, &self.updates)?;
        Ok((has_ended, update(py)?))
    }

    fn stop(&self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop();
    }
}

//! Options by name, the callback for events, and cancelling.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_mil::{bail, ensure};
use anekit_runtime as runtime;
use anekit_tasks::internal::{ByName, as_option};
use anekit_tasks::{GenerateOptions, Prompt, TranscribeOptions};

use crate::arguments::{given, place, text};
use crate::status::{Outcome, Status, c_string, cancelled, status_of};

/// Each setting of these adds a value. Any other option has one.
const LISTS: [&str; 2] = ["shape", "stop"];

/// The options for loading a model, or for one kind of call. A function refuses any that it has no use for.
#[derive(Default)]
pub struct Options {
    chosen: Mutex<Chosen>,
    is_cancelled: Arc<AtomicBool>,
}

#[derive(Clone, Default)]
struct Chosen {
    values: Vec<(String, String)>,
    listener: Option<Listener>,
}

pub type EventKind = i32;

/// A choice that was made for the user, or something else worth knowing.
pub const ANEKIT_EVENT_NOTE: EventKind = 1;
/// The engine's answer is not the CPU's.
pub const ANEKIT_EVENT_WARNING: EventKind = 2;
/// Bytes of the file that `text` names have been fetched.
pub const ANEKIT_EVENT_DOWNLOAD: EventKind = 3;
/// Steps have been done of the work that `text` names, such as "compiling".
pub const ANEKIT_EVENT_PROGRESS: EventKind = 4;

/// Something to show a user who waits. Later versions may add kinds.
#[repr(C)]
pub struct Event {
    pub kind: EventKind,
    pub text: *const c_char,
    pub done: u64,
    pub total: u64,
}

pub type EventCallback = Option<unsafe extern "C" fn(event: *const Event, context: *mut c_void)>;

#[derive(Clone, Copy)]
pub(crate) struct Listener {
    callback: unsafe extern "C" fn(*const Event, *mut c_void),
    context: *mut c_void,
}

// SAFETY: the header says that the callback runs on whichever thread uses the model.
unsafe impl Send for Listener {}
// SAFETY: as for `Send`.
unsafe impl Sync for Listener {}

impl Listener {
    pub fn tell(self, event: runtime::Event) {
        use runtime::Event::*;

        let (kind, text, done, total) = match event {
            Note(text) => (ANEKIT_EVENT_NOTE, text, 0, 0),
            Warning(text) => (ANEKIT_EVENT_WARNING, text, 0, 0),
            Download { file, done, total, .. } => (ANEKIT_EVENT_DOWNLOAD, file, done, total),
            Convert { done, total, .. } => (ANEKIT_EVENT_PROGRESS, "converting", done, total),
            Lower { done, total, .. } => (ANEKIT_EVENT_PROGRESS, "lowering", done as u64, total as u64),
            Compile { done, total, .. } => (ANEKIT_EVENT_PROGRESS, "compiling", done as u64, total as u64),
            _ => return,
        };
        let text = c_string(text);
        // SAFETY: the caller gave the two for this.
        unsafe { (self.callback)(&Event { kind, text: text.as_ptr(), done, total }, self.context) };
    }
}

impl Options {
    fn set(&self, name: &str, value: &str) -> Outcome {
        check(name, value)?;
        let values = &mut self.chosen().values;
        values.retain(|(known, _)| known != name || LISTS.contains(&name));
        values.push((name.into(), value.into()));
        Ok(())
    }

    fn chosen(&self) -> MutexGuard<'_, Chosen> {
        self.chosen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The options as they were when a call began, so that they may be changed or freed during it.
#[derive(Default)]
pub(crate) struct Snapshot {
    chosen: Chosen,
    pub is_cancelled: Arc<AtomicBool>,
}

impl Snapshot {
    /// Null stands for the defaults.
    unsafe fn of(options: *const Options, function: &str, names: &[&str]) -> Outcome<Self> {
        if options.is_null() {
            return Ok(Self::default());
        }
        // SAFETY: the caller vouches for it.
        let options = unsafe { given(options, "options") }?;
        let snapshot = Self { chosen: options.chosen().clone(), is_cancelled: options.is_cancelled.clone() };
        if let Some((name, _)) =
            snapshot.chosen.values.iter().find(|(name, _)| !names.contains(&name.as_str()))
        {
            let own = if names.is_empty() { "none".into() } else { names.join(", ") };
            bail!(
                "the option `{name}` does not apply to {function}, which takes {own}; give it options of its own"
            );
        }
        snapshot.check_cancelled()?;
        Ok(snapshot)
    }

    pub unsafe fn for_loading(options: *const Options) -> Outcome<(anekit_tasks::Options, Option<Listener>)> {
        // SAFETY: the caller vouches for it.
        let snapshot = unsafe { Self::of(options, "anekit_load", anekit_tasks::Options::NAMES) }?;
        let mut loading = snapshot.apply(anekit_tasks::Options::new().spell_settings(as_option))?;
        if let Some(listener) = snapshot.chosen.listener {
            loading = loading.on_event(move |event| listener.tell(event));
        }
        Ok((loading, snapshot.chosen.listener))
    }

    /// For a function that takes the options of these names.
    pub unsafe fn for_call(options: *const Options, function: &str, names: &[&str]) -> Outcome<Self> {
        // SAFETY: the caller vouches for it.
        let snapshot = unsafe { Self::of(options, function, names) }?;
        ensure!(
            snapshot.chosen.listener.is_none(),
            "the callback for events belongs to the options of anekit_load; give {function} options of its own"
        );
        Ok(snapshot)
    }

    /// Sets those that are the builder's.
    pub fn apply<Builder: ByName>(&self, mut builder: Builder) -> Outcome<Builder> {
        for (name, value) in
            self.chosen.values.iter().filter(|(name, _)| Builder::NAMES.contains(&name.as_str()))
        {
            builder = builder.set(name, value)?;
        }
        Ok(builder)
    }

    pub fn check_cancelled(&self) -> Outcome {
        if self.is_cancelled.load(Ordering::Relaxed) { Err(cancelled()) } else { Ok(()) }
    }
}

/// Refuses what no function would take.
fn check(name: &str, value: &str) -> Outcome {
    let names =
        [anekit_tasks::Options::NAMES, Prompt::NAMES, GenerateOptions::NAMES, TranscribeOptions::NAMES];
    let mut names = names.concat();
    names.sort_unstable();
    names.dedup();
    ensure!(
        names.contains(&name),
        "there is no option `{}`; use one of {}",
        name.escape_debug(),
        names.join(", ")
    );
    let chosen = Chosen { values: vec![(name.into(), value.into())], listener: None };
    let alone = Snapshot { chosen, ..Snapshot::default() };
    alone.apply(anekit_tasks::Options::new())?;
    alone.apply(Prompt::raw(""))?;
    alone.apply(GenerateOptions::new())?;
    alone.apply(TranscribeOptions::new())?;
    Ok(())
}

/// Makes options that are all at their defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_options_new(options: *mut *mut Options) -> Status {
    status_of(|| {
        // SAFETY: the caller vouches for it.
        unsafe { place(options, "options") }?.write(Box::into_raw(Box::default()));
        Ok(())
    })
}

/// Sets an option, such as "device" to "sim". The manual lists them.
///
/// A later value replaces an earlier one, but each "shape" and each "stop" is added to the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_options_set(
    options: *mut Options,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    status_of(|| unsafe { given(options, "options")?.set(text(name, "name")?, text(value, "value")?) })
}

/// Has a model that is loaded with these options report its events, until it is freed. The library itself prints nothing.
///
/// A null callback takes the earlier one away. `context` is only passed on, and may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_options_on_event(
    options: *mut Options,
    callback: EventCallback,
    context: *mut c_void,
) -> Status {
    status_of(|| {
        // SAFETY: the caller vouches for it.
        unsafe { given(options, "options") }?.chosen().listener =
            callback.map(|callback| Listener { callback, context });
        Ok(())
    })
}

/// Ends each call that has these options, now or later, with `ANEKIT_CANCELLED`. A load that has begun goes on.
///
/// It returns at once, and may be called from another thread or a signal handler. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_cancel(options: *mut Options) {
    // SAFETY: the caller vouches for it.
    if let Some(options) = unsafe { options.as_ref() } {
        options.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// Models and calls that were given the options are not affected. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_options_free(options: *mut Options) {
    if !options.is_null() {
        // SAFETY: it came from `anekit_options_new`.
        drop(unsafe { Box::from_raw(options) });
    }
}

//! A loaded model of any kind, and the turns that threads take on it.

use std::ffi::c_char;
use std::path::Path;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anekit_mil::{bail, ensure, invalid};
use anekit_runtime::{Device, PlanSummary};
use anekit_tasks::internal::plan_of_embedder;
use anekit_tasks::{Embedder, LanguageModel, Transcriber};

use crate::arguments::{given, path, place};
use crate::graph::{Graph, Ports};
use crate::options::{Listener, Options, Snapshot};
use crate::status::{ANEKIT_ERROR_INTERNAL, Failure, Outcome, Status, status_of};

/// What a model is loaded for.
pub type Kind = i32;

/// For `anekit_run`: an ONNX, Core ML or MIL model.
pub const ANEKIT_GRAPH: Kind = 1;
/// For `anekit_generate`.
pub const ANEKIT_LANGUAGE_MODEL: Kind = 2;
/// For `anekit_embed`.
pub const ANEKIT_EMBEDDER: Kind = 3;
/// For `anekit_transcribe` and `anekit_transcribe_file`.
pub const ANEKIT_TRANSCRIBER: Kind = 4;

/// A model that is ready to run.
pub struct Handle {
    loaded: Mutex<Loaded>,
    /// The thread whose turn it is, or 0.
    user: AtomicUsize,
    /// These never change, so they are read without a turn.
    pub(crate) ports: Option<Ports>,
    pub(crate) dimensions: Option<usize>,
    pub(crate) listener: Option<Listener>,
}

pub(crate) enum Loaded {
    Graph(Box<Graph>),
    Language(Box<LanguageModel>),
    Embedder(Box<Embedder>),
    Transcriber(Box<Transcriber>),
}

impl Handle {
    fn new(loaded: Loaded, listener: Option<Listener>) -> Outcome<Self> {
        let mut ports = None;
        let mut dimensions = None;
        match &loaded {
            Loaded::Graph(graph) => ports = Some(Ports::of(&graph.model)?),
            Loaded::Embedder(embedder) => dimensions = Some(embedder.dimensions()),
            Loaded::Language(_) | Loaded::Transcriber(_) => {}
        }
        Ok(Self { loaded: Mutex::new(loaded), user: AtomicUsize::new(0), ports, dimensions, listener })
    }

    /// A share of the caller's, so that the model outlasts this call even if it is freed meanwhile.
    pub(crate) unsafe fn share(model: *const Self) -> Outcome<Arc<Self>> {
        // SAFETY: a handle is an `Arc` from `anekit_load`.
        unsafe {
            given(model, "model")?;
            Arc::increment_strong_count(model);
            Ok(Arc::from_raw(model))
        }
    }

    /// Waits for this thread's turn.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Loaded) -> Outcome<T>) -> Outcome<T> {
        ensure!(
            self.user.load(Ordering::Relaxed) != this_thread() || self.loaded.is_poisoned(),
            "a callback cannot use the model whose call it is in; do so after that call"
        );
        let mut loaded = self.loaded.lock().map_err(|_| Failure {
            status: ANEKIT_ERROR_INTERNAL,
            message: "an earlier call met a fault of anekit's own; free the model and load it again".into(),
        })?;
        self.user.store(this_thread(), Ordering::Relaxed);
        let outcome = work(&mut loaded);
        self.user.store(0, Ordering::Relaxed);
        outcome
    }
}

/// Unlike `thread::current`, this allocates nothing for a thread that Rust did not start.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

pub(crate) fn wrong_kind(function: &str, kind: &str) -> Failure {
    invalid!("{function} needs a model that was loaded as {kind}").into()
}

impl Loaded {
    fn new(kind: Kind, source: &Path, options: &anekit_tasks::Options) -> Outcome<Self> {
        Ok(match kind {
            ANEKIT_GRAPH => Self::Graph(Graph::load(source, options)?.into()),
            ANEKIT_LANGUAGE_MODEL => Self::Language(LanguageModel::load(source, options)?.into()),
            ANEKIT_EMBEDDER => Self::Embedder(Embedder::load(source, options)?.into()),
            ANEKIT_TRANSCRIBER => Self::Transcriber(Transcriber::load(source, options)?.into()),
            _ => bail!(
                "there is no kind {kind}; use ANEKIT_GRAPH, ANEKIT_LANGUAGE_MODEL, ANEKIT_EMBEDDER or \
                 ANEKIT_TRANSCRIBER"
            ),
        })
    }

    fn device(&self) -> Device {
        match self {
            Self::Graph(graph) => graph.model.device(),
            Self::Language(model) => model.device(),
            Self::Embedder(model) => model.device(),
            Self::Transcriber(model) => model.device(),
        }
    }

    fn engine_mac_fraction(&self) -> f64 {
        let least = |plan: Option<&PlanSummary>| {
            let entries = plan.iter().flat_map(|plan| &plan.entries);
            entries.map(|entry| entry.engine_mac_fraction).reduce(f64::min).unwrap_or(0.0)
        };
        match self {
            Self::Graph(graph) => graph.engine_mac_fraction,
            Self::Language(model) => least(model.plan()),
            Self::Embedder(model) => least(plan_of_embedder(model)),
            Self::Transcriber(model) => least(model.plan()),
        }
    }
}

/// Loads a model from a file, a folder or a Hugging Face id, which is downloaded if need be. After an error, `*model` is null.
///
/// `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_load(
    kind: Kind,
    source: *const c_char,
    options: *const Options,
    model: *mut *mut Handle,
) -> Status {
    // SAFETY: the caller vouches for its pointers.
    status_of(|| unsafe {
        let model = place(model, "model")?.write(ptr::null_mut());
        let source = path(source, "source")?;
        let (options, listener) = Snapshot::for_loading(options)?;
        let handle = Handle::new(Loaded::new(kind, source, &options)?, listener)?;
        *model = Arc::into_raw(Arc::new(handle)).cast_mut();
        Ok(())
    })
}

/// Calls that are under way still end as they would have, but no more may begin. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_free(model: *mut Handle) {
    if !model.is_null() {
        status_of(|| {
            // SAFETY: this is the caller's share, from `anekit_load`.
            drop(unsafe { Arc::from_raw(model) });
            Ok(())
        });
    }
}

/// Gives where the model runs: "ane", "sim" or "cpu". The text lasts for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_device(model: *mut Handle, device: *mut *const c_char) -> Status {
    // SAFETY: the caller vouches for its pointers.
    status_of(|| unsafe {
        let name = match Handle::share(model)?.with(|loaded| Ok(loaded.device()))? {
            Device::Ane => c"ane",
            Device::Sim => c"sim",
            _ => c"cpu",
        };
        place(device, "device")?.write(name.as_ptr());
        Ok(())
    })
}

/// Gives the share of the multiply-adds that the engine does, from 0 to 1.
///
/// For a graph or an embedder it is that of the last call, and for another model the least of any of its passes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_engine_mac_fraction(model: *mut Handle, fraction: *mut f64) -> Status {
    // SAFETY: the caller vouches for its pointers.
    status_of(|| unsafe {
        let share = Handle::share(model)?.with(|loaded| Ok(loaded.engine_mac_fraction()))?;
        place(fraction, "fraction")?.write(share);
        Ok(())
    })
}

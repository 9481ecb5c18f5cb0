//! The provider of one session, which says what it takes of a graph and then compiles that.

use std::collections::HashSet;
use std::ffi::c_char;
use std::sync::{Mutex, PoisonError, mpsc};

use anekit_runtime::{Device, Event, Result, Target};
use anekit_tasks::internal::ReadOptions;
use ort_sys::{OrtGraph, OrtNode, OrtStatusPtr};

use crate::api::{Api, Object, slice};
use crate::claims;
use crate::graph::Graph;
use crate::interface::{Later, OrtEp, OrtEpGraphSupportInfo, OrtNodeFusionOptions, VERSION};
use crate::kernel::Kernel;
use crate::log::Log;
use crate::remarks::{self, Remark};
use crate::settings::Settings;

/// Each part has its own copy of its weights, so ONNX Runtime can free the originals.
const FUSION: OrtNodeFusionOptions =
    OrtNodeFusionOptions { ort_version_supported: VERSION, drop_constant_initializers: true };

#[repr(C)]
pub struct Provider {
    table: OrtEp,
    api: Api,
    log: Log,
    settings: Settings,
    /// `None` if `auto` has found no engine. ONNX Runtime then keeps the whole graph.
    target: Option<Target>,
    /// ONNX Runtime may ask about a graph several times, and each answer is logged once.
    logged: Mutex<HashSet<String>>,
}

impl Provider {
    pub fn new(api: Api, log: Log, mut settings: Settings) -> Result<Self> {
        // A kernel logs the guard's warnings itself, from the outputs of its calls.
        settings.options = settings.options.on_event(move |event| {
            if let Event::Note(note) = event {
                log.warn(note);
            }
        });
        let table = OrtEp {
            ort_version_supported: VERSION,
            GetName: name,
            GetCapability: capability,
            Compile: compile,
            ReleaseNodeComputeInfos: release_kernels,
            optional: Default::default(),
            later: Later::default(),
        };
        let target = choose_target(&settings, log)?;
        Ok(Self { table, api, log, settings, target, logged: Mutex::default() })
    }

    fn log_once(&self, Remark { text, is_warning }: Remark) {
        if !self.logged.lock().unwrap_or_else(PoisonError::into_inner).insert(text.clone()) {
            return;
        }
        if is_warning { self.log.warn(text) } else { self.log.info(text) }
    }
}

fn choose_target(settings: &Settings, log: Log) -> Result<Option<Target>> {
    // Whether the notes of this choice are worth a warning depends on how it ends.
    let (sender, notes) = mpsc::channel();
    let choosing = settings.options.clone().on_event(move |event| {
        if let Event::Note(note) = event {
            let _ = sender.send(note.to_string());
        }
    });
    let target = Target::choose(choosing.settings())?;
    let notes: Vec<_> = notes.try_iter().collect();
    if choosing.settings().device == Device::Auto && target.device() == Device::Cpu {
        log.warn(format_args!(
            "ONNX Runtime keeps the whole graph, {}; `device=sim` simulates the engine, and `device=cpu` runs \
             anekit's own CPU engine",
            notes.join("; ")
        ));
        return Ok(None);
    }
    for note in notes {
        log.info(note);
    }
    Ok(Some(target.with_listener_of(settings.options.settings())))
}

extern "C" fn name(_: &Provider) -> *const c_char {
    crate::NAME.as_ptr()
}

unsafe extern "C" fn capability(
    provider: &Provider,
    graph: *const OrtGraph,
    answer: *mut OrtEpGraphSupportInfo,
) -> OrtStatusPtr {
    let api = provider.api;
    // SAFETY: the graph is valid for this call.
    let graph = unsafe { Object::new(api, graph) };
    api.status_of(|| {
        let Some(target) = &provider.target else { return Ok(()) };
        let graph = Graph::read(graph)?;
        let claims = claims::decide(&graph, &provider.settings, target);
        for part in &claims.parts {
            let nodes: Vec<_> = part.iter().map(|&index| graph.nodes[index].object.pointer()).collect();
            let add = api.for_providers().EpGraphSupportInfo_AddNodesToFuse;
            // SAFETY: the answer is valid for this call, and the nodes are its graph's.
            api.check(unsafe { add(answer, nodes.as_ptr(), nodes.len(), &FUSION) })?;
        }
        for remark in remarks::on(&claims, &graph, target.device()) {
            provider.log_once(remark);
        }
        Ok(())
    })
}

unsafe extern "C" fn compile(
    provider: &Provider,
    graphs: *const *const OrtGraph,
    fused_nodes: *const *const OrtNode,
    count: usize,
    made: *mut *mut Kernel,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    let api = provider.api;
    api.status_of(|| {
        let target = provider.target.as_ref().expect("nothing is claimed without one");
        let mut kernels = Vec::new();
        for index in 0..count {
            // SAFETY: both arrays have `count` objects, which are valid for this call.
            let (graph, fused) =
                unsafe { (Object::new(api, *graphs.add(index)), Object::new(api, *fused_nodes.add(index))) };
            kernels.push(Kernel::new(
                &Graph::read(graph)?,
                fused,
                &provider.settings.options,
                target,
                provider.log,
            )?);
        }
        for (index, kernel) in kernels.into_iter().enumerate() {
            // SAFETY: ONNX Runtime has made room for `count` of them.
            unsafe { made.add(index).write(Box::into_raw(Box::new(kernel))) };
        }
        Ok(())
    })
}

unsafe extern "C" fn release_kernels(_: &Provider, kernels: *mut *mut Kernel, count: usize) {
    // SAFETY: each is null or came from `compile`, and is released once.
    unsafe {
        for &kernel in slice(kernels, count).iter().filter(|kernel| !kernel.is_null()) {
            drop(Box::from_raw(kernel));
        }
    }
}

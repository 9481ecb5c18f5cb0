//! One part of a graph, loaded as a model, which ONNX Runtime calls as a single node.

use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;

use anekit_formats::onnx;
use anekit_mil::{Error, invalid};
use anekit_runtime::{Device, ErrorKind, Result, Target};
use anekit_tasks::internal::{as_option, dtype_of_onnx, input_over, model_of_onnx};
use anekit_tasks::{Model, Options, Outputs, Tensor};
use ort_sys::{OrtKernelContext, OrtNode, OrtStatusPtr};
use rand::TryRngCore;
use rand::rngs::OsRng;

use crate::api::{Api, Object};
use crate::graph::{self, Graph};
use crate::interface::{Later, OrtNodeComputeInfo, VERSION};
use crate::log::Log;
use crate::settings::EXCLUDE_OPS;

#[repr(C)]
pub struct Kernel {
    table: OrtNodeComputeInfo,
    api: Api,
    log: Log,
    /// Its first node's, which is what the log calls it.
    label: String,
    /// The model's inputs, each with its place among the fused node's.
    inputs: Vec<(String, usize)>,
    /// In the order of the fused node's.
    outputs: Vec<String>,
    /// Threads may share a session, and their calls take turns.
    state: Mutex<State>,
}

struct State {
    model: Model,
    /// What the log was last told.
    engine_mac_fraction: Option<f64>,
    warnings: Vec<String>,
}

impl Kernel {
    pub fn new(
        part: &Graph,
        fused: Object<OrtNode>,
        options: &Options,
        target: &Target,
        log: Log,
    ) -> Result<Self> {
        let api = fused.api;
        let given = graph::names(&fused.children(api.Node_GetNumInputs, api.Node_GetInputs)?)?;
        let outputs = graph::names(&fused.children(api.Node_GetNumOutputs, api.Node_GetOutputs)?)?;
        let file = onnx::File::of_graph(graph::extract(&part.nodes, &outputs)?, &part.opsets);
        // In ONNX Runtime, random ops without a seed draw other numbers in each process.
        let seed =
            OsRng.try_next_u64().map_err(|error| Error::system(format!("cannot draw a seed: {error}")))?;
        let options = &options.clone().seed(seed);
        let model = model_of_onnx(onnx::Model::new(file)?, options, target.clone()).map_err(with_way_out)?;
        let mut inputs = Vec::new();
        for name in model.input_names() {
            let place = given.iter().position(|given| given == name);
            let missing = || Error::system(format!("ONNX Runtime does not pass `{}`", name.escape_debug()));
            inputs.push((name.into(), place.ok_or_else(missing)?));
        }
        let table = OrtNodeComputeInfo {
            ort_version_supported: VERSION,
            CreateState: create_state,
            Compute: compute,
            ReleaseState: release_state,
            later: Later::default(),
        };
        let state = Mutex::new(State { model, engine_mac_fraction: None, warnings: Vec::new() });
        Ok(Self { table, api, log, label: part.nodes[0].label(), inputs, outputs, state })
    }

    /// # Safety
    /// `context` is that of a call of this kernel.
    unsafe fn run(&self, context: *mut OrtKernelContext) -> Result<()> {
        let spoilt = |_| Error::system("an earlier call met a fault of ours; make a new session");
        let mut state = self.state.lock().map_err(spoilt)?;
        let mut inputs = Vec::new();
        for (name, place) in &self.inputs {
            // SAFETY: the tensors are dropped within the call, and a model keeps only copies of what it is lent.
            inputs.push((name.as_str(), unsafe { self.input(context, *place, state.model.device()) }?));
        }
        let outputs = state.model.run(&inputs).map_err(with_way_out)?;
        self.log_changes(&mut state, &outputs);
        for (place, name) in self.outputs.iter().enumerate() {
            // SAFETY: the caller vouches for the context.
            unsafe { self.write_output(context, place, &outputs[name]) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`run`](Self::run). The result may lie in ONNX Runtime's memory, and must not outlast the call.
    unsafe fn input(&self, context: *mut OrtKernelContext, place: usize, device: Device) -> Result<Tensor> {
        let api = self.api;
        let mut value = ptr::null();
        // SAFETY: the caller vouches for the context, which owns the value.
        let value = unsafe {
            api.check((api.KernelContext_GetInput)(context, place, &mut value))?;
            anekit_mil::ensure!(!value.is_null(), "an input has no value");
            Object::<'static, _>::new(api, value)
        };
        let graph::Tensor { element_type, dims, bytes } = graph::Tensor::read(value)?;
        let dtype =
            dtype_of_onnx(element_type).ok_or_else(|| invalid!("an input is not of its declared type"))?;
        let shape: Vec<_> = dims.iter().map(|&extent| extent as usize).collect();
        input_over(bytes, dtype, &shape, device)
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn write_output(
        &self,
        context: *mut OrtKernelContext,
        place: usize,
        tensor: &Tensor,
    ) -> Result<()> {
        let api = self.api;
        let dims: Vec<_> = tensor.shape().iter().map(|&extent| extent as i64).collect();
        let bytes = tensor.as_bytes();
        let (mut value, mut data) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: ONNX Runtime makes a tensor of this shape, and of the type that the translation was held to.
        unsafe {
            api.check((api.KernelContext_GetOutput)(context, place, dims.as_ptr(), dims.len(), &mut value))?;
            if !value.is_null() && !bytes.is_empty() {
                api.check((api.GetTensorMutableData)(value, &mut data))?;
                ptr::copy(bytes.as_ptr(), data.cast(), bytes.len());
            }
        }
        Ok(())
    }

    /// ONNX Runtime's results have no room for these facts, so the log gets them whenever they change.
    fn log_changes(&self, state: &mut State, outputs: &Outputs) {
        let fraction = outputs.engine_mac_fraction();
        if state.engine_mac_fraction.replace(fraction) != Some(fraction) {
            self.log.info(format_args!(
                "the part that starts at `{}` runs with {:.1}% of its multiply-adds on the engine",
                self.label,
                100.0 * fraction
            ));
        }
        if state.warnings != outputs.warnings() {
            state.warnings = outputs.warnings().into();
            for warning in &state.warnings {
                self.log.warn(warning);
            }
        }
    }
}

/// A few of our limits only show with the data, long after the node was claimed.
fn with_way_out(error: anekit_runtime::Error) -> anekit_runtime::Error {
    if error.kind() != ErrorKind::Input {
        return error;
    }
    let message = error.spelt(as_option);
    invalid!("{message}; if ONNX Runtime alone takes this, name the op in `{EXCLUDE_OPS}`").into()
}

unsafe extern "C" fn compute(
    kernel: &Kernel,
    _state: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: ONNX Runtime gives the context of this call.
    kernel.api.status_of(|| unsafe { kernel.run(context) })
}

/// The kernel is its own state.
unsafe extern "C" fn create_state(
    _: &Kernel,
    _context: *mut c_void,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: ONNX Runtime has made room for it.
    unsafe { state.write(ptr::null_mut()) };
    OrtStatusPtr::default()
}

extern "C" fn release_state(_: &Kernel, _state: *mut c_void) {}

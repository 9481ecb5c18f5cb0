//! Running a graph on the caller's buffers.

use std::ffi::CString;
use std::path::Path;
use std::ptr;

use anekit_mil::{Context, bail};
use anekit_runtime::Wrapper;
use anekit_tasks::internal::{convert_faithfully, run_and_deliver};
use anekit_tasks::{self as tasks, DType, Model, Outputs, Port};

use crate::arguments::{array, check_array, place};
use crate::model::{Handle, Loaded, wrong_kind};
use crate::status::{ANEKIT_ERROR_CAPACITY, Failure, Outcome, Status, c_string, judged, status_of};
use crate::tensor::{Tensor, dtype};

pub(crate) struct Graph {
    pub model: Model,
    /// Of the last call.
    pub engine_mac_fraction: f64,
}

impl Graph {
    pub fn load(source: &Path, options: &tasks::Options) -> Outcome<Self> {
        Ok(Self { model: Model::load(source, options)?, engine_mac_fraction: 0.0 })
    }
}

/// What `anekit_inputs` and `anekit_outputs` give.
pub(crate) struct Ports {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    /// Those point into these.
    _names: Vec<CString>,
}

// SAFETY: their only pointers are to the names, which never change.
unsafe impl Send for Ports {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ports {}

impl Ports {
    pub fn of(model: &Model) -> Outcome<Self> {
        let mut names = Vec::new();
        let mut describe = |port: &Port| {
            names.push(c_string(port.name()));
            Tensor::of_port(port, names[names.len() - 1].as_ptr())
        };
        let inputs = model.inputs().iter().map(&mut describe).collect::<Outcome<_>>()?;
        let outputs = model.outputs().iter().map(&mut describe).collect::<Outcome<_>>()?;
        Ok(Self { inputs, outputs, _names: names })
    }
}

/// One of the outputs that the caller asks for.
struct Wanted {
    name: String,
    dtype: Option<DType>,
}

impl Wanted {
    unsafe fn of(tensor: &Tensor, index: usize, ports: &[Port]) -> Outcome<Self> {
        // SAFETY: the caller vouches for it.
        let name = unsafe { tensor.port_name(index, ports, "output") }?;
        if ports.iter().all(|port| port.name() != name) {
            let known: Vec<_> = ports.iter().map(|port| port.name().escape_debug().to_string()).collect();
            bail!("the model has no output `{}`; its outputs are {}", name.escape_debug(), known.join(", "));
        }
        let place = || format!("output `{}`", name.escape_debug());
        check_array(tensor.data.cast::<u8>(), tensor.capacity, "data").at(place)?;
        let dtype = if tensor.dtype == 0 { None } else { Some(dtype(tensor.dtype).at(place)?) };
        Ok(Self { name, dtype })
    }

    /// A copy if it lies in an input, which the caller may be about to have overwritten.
    fn result(&self, outputs: &Outputs) -> anekit_mil::Result<tasks::Tensor> {
        let own = &outputs[&self.name];
        let converted = convert_faithfully(own, self.dtype.unwrap_or(own.dtype()));
        Ok(tasks::Tensor::wrap(
            converted.at(|| format!("output `{}`", self.name.escape_debug()))?.inner().kept(),
        ))
    }
}

/// Describes all the results, and copies them if there is room for all.
unsafe fn deliver(outputs: &Outputs, wanted: &[Wanted], tensors: &mut [Tensor]) -> Outcome {
    let results = wanted.iter().map(|wanted| wanted.result(outputs)).collect::<Result<Vec<_>, _>>()?;
    for (tensor, result) in tensors.iter_mut().zip(&results) {
        tensor.describe(result);
    }
    if let Some((tensor, wanted)) =
        tensors.iter().zip(wanted).find(|(tensor, _)| tensor.size > tensor.capacity)
    {
        let Tensor { size, capacity, .. } = tensor;
        let name = wanted.name.escape_debug();
        let message = format!(
            "output `{name}` takes {size} bytes, but its `capacity` is {capacity}; give it more room"
        );
        return Err(Failure { status: ANEKIT_ERROR_CAPACITY, message });
    }
    for (tensor, result) in tensors.iter().zip(&results).filter(|(tensor, _)| tensor.size > 0) {
        // SAFETY: the caller vouches for the capacity, and no result lies in the caller's memory.
        unsafe { ptr::copy_nonoverlapping(result.as_bytes().as_ptr(), tensor.data.cast(), tensor.size) };
    }
    Ok(())
}

unsafe fn list_ports(
    model: *const Handle,
    side: fn(&Ports) -> &[Tensor],
    tensors: *mut *const Tensor,
    count: *mut usize,
) -> Outcome {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        let model = Handle::share(model)?;
        let ports =
            side(model.ports.as_ref().ok_or_else(|| wrong_kind("a list of tensors", "ANEKIT_GRAPH"))?);
        place(tensors, "tensors")?.write(ports.as_ptr());
        place(count, "count")?.write(ports.len());
    }
    Ok(())
}

/// Gives a graph's inputs as it declares them, without data. They last as long as the model.
///
/// A flexible extent is -1, and so is a rank that is not declared. `size` is then 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_inputs(
    model: *mut Handle,
    tensors: *mut *const Tensor,
    count: *mut usize,
) -> Status {
    // SAFETY: the caller vouches for them.
    status_of(|| unsafe { list_ports(model, |ports| &ports.inputs, tensors, count) })
}

/// As `anekit_inputs`, for the outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_outputs(
    model: *mut Handle,
    tensors: *mut *const Tensor,
    count: *mut usize,
) -> Status {
    // SAFETY: the caller vouches for them.
    status_of(|| unsafe { list_ports(model, |ports| &ports.outputs, tensors, count) })
}

/// Runs a graph on a tensor for each input, and writes the outputs that are asked for. Its states carry over to the next run.
///
/// The call sets each output's `dtype`, `rank`, `shape` and `size`. It does so with `ANEKIT_ERROR_CAPACITY` too, which
/// leaves the states as they were. An output may overwrite an input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_run(
    model: *mut Handle,
    inputs: *const Tensor,
    input_count: usize,
    outputs: *mut Tensor,
    output_count: usize,
) -> Status {
    // SAFETY: the caller vouches for them. Both arrays are copied, since they may be one.
    status_of(|| unsafe {
        let model = Handle::share(model)?;
        let inputs = array(inputs, input_count, "inputs")?.to_vec();
        let mut tensors = array(outputs, output_count, "outputs")?.to_vec();
        let outcome = model.with(|loaded| match loaded {
            Loaded::Graph(graph) => run(graph, &inputs, &mut tensors),
            _ => Err(wrong_kind("anekit_run", "ANEKIT_GRAPH")),
        });
        for (index, tensor) in tensors.into_iter().enumerate() {
            outputs.add(index).write(tensor);
        }
        outcome
    })
}

unsafe fn run(graph: &mut Graph, inputs: &[Tensor], outputs: &mut [Tensor]) -> Outcome {
    let model = &mut graph.model;
    let mut names = Vec::new();
    let mut data = Vec::new();
    let mut wanted = Vec::new();
    // SAFETY: the caller vouches for their pointers. The data is dropped within this call, and a model keeps only copies
    // of what it is lent.
    unsafe {
        for (index, input) in inputs.iter().enumerate() {
            let name = input.port_name(index, model.inputs(), "input")?;
            data.push(input.read(model.device()).at(|| format!("input `{}`", name.escape_debug()))?);
            names.push(name);
        }
        for (index, output) in outputs.iter().enumerate() {
            wanted.push(Wanted::of(output, index, model.outputs())?);
        }
    }
    let named: Vec<_> = names.iter().map(String::as_str).zip(data).collect();
    // SAFETY: the caller vouches for the buffers.
    let results = run_and_deliver(model, &named, |results| unsafe { deliver(results, &wanted, outputs) })?;
    graph.engine_mac_fraction = results.engine_mac_fraction();
    judged(results.warnings())
}

/// Sets a graph's states to zeros, and its random ops to their seed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_reset(model: *mut Handle) -> Status {
    status_of(|| {
        // SAFETY: the caller vouches for it.
        unsafe { Handle::share(model) }?.with(|loaded| {
            let Loaded::Graph(graph) = loaded else { return Err(wrong_kind("anekit_reset", "ANEKIT_GRAPH")) };
            graph.model.reset();
            Ok(())
        })
    })
}

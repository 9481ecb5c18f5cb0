//! The tables of `onnxruntime_ep_c_api.h` as of version 24, which `ort-sys` lacks.
//!
//! Each table that we fill in is the first field of one of our types, so its functions take that type as `this_ptr`. Their
//! other pointers are valid for the call, and references and boxes stand for them where the header allows no null.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use ort_sys::{
    OrtEpDevice, OrtGraph, OrtHardwareDevice, OrtKernelContext, OrtKeyValuePairs, OrtLogger, OrtNode,
    OrtSessionOptions, OrtStatusPtr,
};

use crate::factory::Factory;
use crate::kernel::Kernel;
use crate::provider::Provider;

/// The first that tells a scalar from a tensor of unknown rank. Later versions of ONNX Runtime still serve it.
pub const VERSION: u32 = 24;

/// A function that we leave null.
pub type Absent = Option<extern "C" fn()>;
/// Later versions add optional functions. Those are null too, in case one is read without a look at our version.
pub type Later = [Absent; 32];

#[repr(C)]
pub struct OrtEpFactory {
    pub ort_version_supported: u32,
    pub GetName: extern "C" fn(&Factory) -> *const c_char,
    pub GetVendor: extern "C" fn(&Factory) -> *const c_char,
    pub GetSupportedDevices: unsafe extern "C" fn(
        &Factory,
        *const *const OrtHardwareDevice,
        usize,
        *mut *mut OrtEpDevice,
        usize,
        *mut usize,
    ) -> OrtStatusPtr,
    pub CreateEp: unsafe extern "C" fn(
        &Factory,
        *const *const OrtHardwareDevice,
        *const *const OrtKeyValuePairs,
        usize,
        *const OrtSessionOptions,
        *const OrtLogger,
        *mut *mut Provider,
    ) -> OrtStatusPtr,
    pub ReleaseEp: extern "C" fn(&Factory, Option<Box<Provider>>),
    pub GetVendorId: extern "C" fn(&Factory) -> u32,
    pub GetVersion: extern "C" fn(&Factory) -> *const c_char,
    pub ValidateCompiledModelCompatibilityInfo: Absent,
    pub CreateAllocator: Absent,
    pub ReleaseAllocator: Absent,
    pub CreateDataTransfer: unsafe extern "C" fn(&Factory, *mut *mut c_void) -> OrtStatusPtr,
    pub IsStreamAware: extern "C" fn(&Factory) -> bool,
    /// From `CreateSyncStreamForDevice` to `GetCustomOpDomains`.
    pub optional: [Absent; 5],
    pub later: Later,
}

#[repr(C)]
pub struct OrtEp {
    pub ort_version_supported: u32,
    pub GetName: extern "C" fn(&Provider) -> *const c_char,
    pub GetCapability:
        unsafe extern "C" fn(&Provider, *const OrtGraph, *mut OrtEpGraphSupportInfo) -> OrtStatusPtr,
    pub Compile: unsafe extern "C" fn(
        &Provider,
        *const *const OrtGraph,
        *const *const OrtNode,
        usize,
        *mut *mut Kernel,
        *mut *mut OrtNode,
    ) -> OrtStatusPtr,
    pub ReleaseNodeComputeInfos: unsafe extern "C" fn(&Provider, *mut *mut Kernel, usize),
    /// From `GetPreferredDataLayout` to `IsConcurrentRunSupported`.
    pub optional: [Absent; 10],
    pub later: Later,
}

#[repr(C)]
pub struct OrtNodeComputeInfo {
    pub ort_version_supported: u32,
    pub CreateState: unsafe extern "C" fn(&Kernel, *mut c_void, *mut *mut c_void) -> OrtStatusPtr,
    pub Compute: unsafe extern "C" fn(&Kernel, *mut c_void, *mut OrtKernelContext) -> OrtStatusPtr,
    pub ReleaseState: extern "C" fn(&Kernel, *mut c_void),
    pub later: Later,
}

#[repr(C)]
pub struct OrtNodeFusionOptions {
    pub ort_version_supported: u32,
    pub drop_constant_initializers: bool,
}

#[repr(C)]
pub struct OrtEpGraphSupportInfo([u8; 0]);

/// The start of ONNX Runtime's own table, as far as we call it.
#[repr(C)]
pub struct OrtEpApi {
    pub CreateEpDevice: unsafe extern "C" fn(
        *const Factory,
        *const OrtHardwareDevice,
        *const OrtKeyValuePairs,
        *const OrtKeyValuePairs,
        *mut *mut OrtEpDevice,
    ) -> OrtStatusPtr,
    pub ReleaseEpDevice: unsafe extern "C" fn(*mut OrtEpDevice),
    pub EpGraphSupportInfo_AddNodesToFuse: unsafe extern "C" fn(
        *mut OrtEpGraphSupportInfo,
        *const *const OrtNode,
        usize,
        *const OrtNodeFusionOptions,
    ) -> OrtStatusPtr,
}

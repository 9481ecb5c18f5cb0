//! What ONNX Runtime knows of the provider before any session: its name, its device, and how to make one.

use std::ffi::{c_char, c_void};
use std::ptr;

use anekit_runtime::Result;
use ort_sys::{
    OrtEpDevice, OrtHardwareDevice, OrtHardwareDeviceType, OrtKeyValuePairs, OrtLogger, OrtSessionOptions,
    OrtStatusPtr,
};

use crate::api::{Api, Object, Owned, slice, text};
use crate::interface::{Later, OrtEpFactory, VERSION};
use crate::log::Log;
use crate::provider::Provider;
use crate::settings::Settings;

/// Apple's number on the PCI bus, by which ONNX Runtime lists a Mac's devices.
const APPLE: u32 = 0x106B;

#[repr(C)]
pub struct Factory {
    table: OrtEpFactory,
    api: Api,
}

impl Factory {
    pub fn new(api: Api) -> Self {
        let table = OrtEpFactory {
            ort_version_supported: VERSION,
            GetName: name,
            GetVendor: vendor,
            GetSupportedDevices: supported_devices,
            CreateEp: create_provider,
            ReleaseEp: release_provider,
            GetVendorId: vendor_id,
            GetVersion: version,
            ValidateCompiledModelCompatibilityInfo: None,
            CreateAllocator: None,
            ReleaseAllocator: None,
            CreateDataTransfer: create_data_transfer,
            IsStreamAware: is_stream_aware,
            optional: Default::default(),
            later: Later::default(),
        };
        Self { table, api }
    }
}

extern "C" fn name(_: &Factory) -> *const c_char {
    crate::NAME.as_ptr()
}

extern "C" fn vendor(_: &Factory) -> *const c_char {
    c"anekit".as_ptr()
}

/// We are not the maker of any device.
extern "C" fn vendor_id(_: &Factory) -> u32 {
    0
}

extern "C" fn version(_: &Factory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Offers one device: the Neural Engine if ONNX Runtime lists it, and otherwise the CPU, on which `sim` runs too.
unsafe extern "C" fn supported_devices(
    factory: &Factory,
    devices: *const *const OrtHardwareDevice,
    device_count: usize,
    offered: *mut *mut OrtEpDevice,
    capacity: usize,
    offered_count: *mut usize,
) -> OrtStatusPtr {
    let api = factory.api;
    // SAFETY: the devices are valid, and there is room for `capacity` offers and for their count.
    unsafe {
        let devices = slice(devices, device_count);
        let is = |device, kind| (api.HardwareDevice_Type)(device) == kind;
        let engine = devices.iter().find(|&&device| {
            is(device, OrtHardwareDeviceType::OrtHardwareDeviceType_NPU)
                && (api.HardwareDevice_VendorId)(device) == APPLE
        });
        let cpu =
            devices.iter().find(|&&device| is(device, OrtHardwareDeviceType::OrtHardwareDeviceType_CPU));
        offered_count.write(0);
        match engine.or(cpu) {
            Some(&device) if capacity > 0 => {
                let status =
                    (api.for_providers().CreateEpDevice)(factory, device, ptr::null(), ptr::null(), offered);
                offered_count.write(status.0.is_null().into());
                status
            }
            _ => OrtStatusPtr::default(),
        }
    }
}

unsafe extern "C" fn create_provider(
    factory: &Factory,
    _devices: *const *const OrtHardwareDevice,
    _metadata: *const *const OrtKeyValuePairs,
    _device_count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    made: *mut *mut Provider,
) -> OrtStatusPtr {
    let api = factory.api;
    // SAFETY: the options are valid for this call.
    let options = unsafe { Object::new(api, options) };
    // SAFETY: the logger is the session's.
    let log = unsafe { Log::new(api, logger) };
    api.status_of(|| {
        let provider = Provider::new(api, log, Settings::of_session(&entries(options)?)?)?;
        // SAFETY: ONNX Runtime has made room for it.
        unsafe { made.write(Box::into_raw(Box::new(provider))) };
        Ok(())
    })
}

fn entries(options: Object<OrtSessionOptions>) -> Result<Vec<(String, String)>> {
    let api = options.api;
    let pairs = Owned::made_of(options, api.GetSessionOptionsConfigEntries, api.ReleaseKeyValuePairs)?;
    let (mut keys, mut values, mut count) = (ptr::null(), ptr::null(), 0);
    // SAFETY: the pairs own two arrays of `count` texts.
    unsafe {
        (api.GetKeyValuePairs)(pairs.object().pointer(), &mut keys, &mut values, &mut count);
        let entries = slice(keys, count).iter().zip(slice(values, count));
        Ok(entries.map(|(&key, &value)| (text(key), text(value))).collect())
    }
}

extern "C" fn release_provider(_: &Factory, _provider: Option<Box<Provider>>) {}

/// Tensors come and go in the host's memory, so there is nothing to transfer.
unsafe extern "C" fn create_data_transfer(_: &Factory, made: *mut *mut c_void) -> OrtStatusPtr {
    // SAFETY: ONNX Runtime has made room for it.
    unsafe { made.write(ptr::null_mut()) };
    OrtStatusPtr::default()
}

extern "C" fn is_stream_aware(_: &Factory) -> bool {
    false
}

//! Surfaces as Metal buffers, and Metal's events on requests.

use std::ffi::c_void;
use std::ptr::NonNull;

use anekit_mil::{Error, Result};
use block2::RcBlock;
use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLBuffer, MTLDevice, MTLResourceOptions, MTLSharedEvent};

use super::io_surface::Mode;
use super::request::Request;
use super::surface::Surface;

pub type Buffer = Retained<ProtocolObject<dyn MTLBuffer>>;
pub type Device = ProtocolObject<dyn MTLDevice>;
pub type SharedEvent = ProtocolObject<dyn MTLSharedEvent>;

/// A buffer over the surface's own pages, which keeps the surface alive.
pub fn buffer(surface: &Surface, device: &Device) -> Result<Buffer> {
    let memory = surface.memory().locked(Mode::ReadOnly, |memory| memory)?;
    let owner = surface.clone();
    let deallocator = RcBlock::new(move |_: NonNull<c_void>, _: usize| _ = &owner);
    // SAFETY: the memory is whole pages, and stays mapped as long as Metal holds the block.
    let buffer = unsafe {
        device.newBufferWithBytesNoCopy_length_options_deallocator(
            memory.cast(),
            memory.len(),
            MTLResourceOptions::StorageModeShared,
            Some(&deallocator),
        )
    };
    buffer.ok_or_else(|| Error::system("Metal would not wrap the surface; free some memory"))
}

pub fn order_by(request: &mut Request, event: &SharedEvent, wait: u64, signal: u64) -> Result<()> {
    // SAFETY: the type says that this is a shared event.
    unsafe { request.order_by(event.as_ref(), wait, signal) }
}

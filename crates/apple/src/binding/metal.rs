//! Surfaces as Metal buffers, and Metal's events on requests.

use std::ffi::c_void;
use std::ptr::NonNull;

use anekit_mil::{Error, Result};
use block2::RcBlock;
use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLBuffer, MTLDevice, MTLResourceOptions, MTLSharedEvent};

use super::request::Request;
use super::surface::Surface;

pub type Buffer = Retained<ProtocolObject<dyn MTLBuffer>>;
pub type Device = ProtocolObject<dyn MTLDevice>;
pub type SharedEvent = ProtocolObject<dyn MTLSharedEvent>;

/// A buffer over the surface's own pages, which keeps the surface alive.
pub fn buffer(surface: &Surface, device: &Device) -> Result<Buffer> {
    let share = surface.share_with_gpu()?;
    let memory = share.memory;
    let deallocator = RcBlock::new(move |_: NonNull<c_void>, _: usize| {
        // Naming all of it moves the share into the block, which Metal keeps as long as the buffer.
        let _share = &share;
    });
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

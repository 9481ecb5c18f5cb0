//! Sharing surfaces and events with Metal. The types are those of `objc2-metal` 0.3.

use anekit_apple::metal::{self, Buffer, Device, SharedEvent};
use anekit_mil::bail;
use anekit_runtime::any::Either;

use super::{Pending, Request};
use crate::Result;

impl Request {
    /// A Metal buffer over a surface's own memory. The GPU's use of it is for the caller to order, by
    /// [`submit_between`](Self::submit_between) or by waiting for the command buffer.
    ///
    /// The GPU could write while the host looks. So while the buffer lives, [`read`](Self::read) and
    /// [`write`](Self::write) work on a copy of the surface, which `write` puts back whole. For the same reason,
    /// this fails if it is called while the surface is being read.
    pub fn metal_buffer(&self, surface: &str, device: &Device) -> Result<Buffer> {
        let (_, Either::Ane(surface)) = self.surface(surface)? else {
            bail!("the simulator has no Metal buffers; use the device ane")
        };
        Ok(metal::buffer(surface, device)?)
    }

    /// Submits a request that starts when `event` reaches `wait`, and sets it to `signal` at its end, even
    /// after a failure. The engine must have been opened with [`Runtime::Client`](anekit_runtime::Runtime::Client).
    pub fn submit_between(mut self, event: &SharedEvent, wait: u64, signal: u64) -> Result<Pending> {
        let [(Either::Ane(request), _)] = &mut self.0.steps[..] else {
            bail!("shared events need a request of one program, on the device ane")
        };
        metal::order_by(request, event, wait, signal)?;
        Ok(self.submit())
    }
}

//! Surfaces that the host and the engine share, and the rule for who may use one when.
//!
//! A clashing use is an error and not a wait: waiting would hang a caller that evaluates from inside
//! `read` or `write`, and two threads that race for a surface have no dependable result anyway.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_mil::{Result, bail, device};

use super::io_surface::{Functions, IoSurface, Mode};

#[derive(Clone)]
pub struct Surface(Arc<Shared>);

struct Shared {
    memory: IoSurface,
    /// The present use, and how many users share it.
    users: Mutex<(Use, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    HostReads,
    HostWrites,
    EngineReads,
    EngineWrites,
}

impl Use {
    fn describe(self) -> &'static str {
        match self {
            Self::HostReads => "read by the host",
            Self::HostWrites => "written by the host",
            Self::EngineReads => "read by the engine",
            Self::EngineWrites => "written by the engine",
        }
    }
}

/// The right to use a surface in one way, until dropped.
pub struct Claim(Surface);

impl Surface {
    pub(super) fn new(functions: Functions, bytes: usize) -> Result<Self> {
        let memory = IoSurface::new(functions, bytes)?;
        let surface = Self(Arc::new(Shared { memory, users: Mutex::new((Use::HostReads, 0)) }));
        device::Surface::write(&surface, |bytes| bytes.fill(0))?;
        Ok(surface)
    }

    pub(super) fn memory(&self) -> &IoSurface {
        &self.0.memory
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Only readers on the same side share a surface: it must be unlocked while the engine uses it.
    pub(super) fn claim(&self, wanted: Use) -> Result<Claim> {
        let mut users = self.users();
        let (present, count) = *users;
        if count > 0 && !(present == wanted && matches!(wanted, Use::HostReads | Use::EngineReads)) {
            bail!(
                "a surface cannot be {} while it is being {}; finish that first, or use another surface",
                wanted.describe(),
                present.describe()
            );
        }
        *users = (wanted, count + 1);
        Ok(Claim(self.clone()))
    }

    fn users(&self) -> MutexGuard<'_, (Use, usize)> {
        self.0.users.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.users().1 -= 1;
    }
}

impl device::Surface for Surface {
    fn read<R>(&self, access: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let _claim = self.claim(Use::HostReads)?;
        // SAFETY: the memory is mapped and was zeroed, and the claim keeps every writer out.
        self.memory().locked(Mode::ReadOnly, |bytes| access(unsafe { bytes.as_ref() }))
    }

    fn write<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let _claim = self.claim(Use::HostWrites)?;
        // SAFETY: the memory is mapped, and the claim keeps everyone else out.
        self.memory().locked(Mode::ReadWrite, |mut bytes| access(unsafe { bytes.as_mut() }))
    }
}

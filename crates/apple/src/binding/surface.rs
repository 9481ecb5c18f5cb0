//! Surfaces that the host and the engine share, and the rule for who may use one when.
//!
//! A clashing use is an error and not a wait: waiting would hang a caller that evaluates from inside
//! `read` or `write`, and two threads that race for a surface have no dependable result anyway.
//!
//! The GPU is the exception: safe code can have it write at any moment, and we are not told. So while it can reach
//! a surface, no Rust reference points into that memory, and the host works on a copy.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_mil::{Result, bail, device};

use super::io_surface::{Functions, IoSurface, Mode};

#[derive(Clone)]
pub struct Surface(Arc<Shared>);

struct Shared {
    memory: IoSurface,
    /// The present use, and how many users share it.
    users: Mutex<(Use, usize)>,
    /// How many [`GpuShare`]s there are. It never rises while the host reads or writes.
    gpu_shares: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    HostReads,
    HostWrites,
    EngineReads,
    EngineWrites,
    GivenToGpu,
}

impl Use {
    fn describe(self) -> &'static str {
        match self {
            Self::HostReads => "read by the host",
            Self::HostWrites => "written by the host",
            Self::EngineReads => "read by the engine",
            Self::EngineWrites => "written by the engine",
            Self::GivenToGpu => "given to the GPU",
        }
    }
}

/// The right to use a surface in one way, until dropped.
pub struct Claim(Surface);

/// Stands for the GPU's reach into a surface, which it keeps alive.
pub struct GpuShare {
    surface: Surface,
    /// Whole pages, which stay mapped while this lives.
    pub memory: NonNull<[u8]>,
}

impl Surface {
    pub(super) fn new(functions: Functions, bytes: usize) -> Result<Self> {
        let memory = IoSurface::new(functions, bytes)?;
        let users = Mutex::new((Use::HostReads, 0));
        let surface = Self(Arc::new(Shared { memory, users, gpu_shares: 0.into() }));
        device::Surface::write(&surface, |bytes| bytes.fill(0))?;
        Ok(surface)
    }

    pub(super) fn memory(&self) -> &IoSurface {
        &self.0.memory
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Fails while the host or the engine uses the surface.
    pub fn share_with_gpu(&self) -> Result<GpuShare> {
        let _claim = self.claim(Use::GivenToGpu)?;
        let memory = self.memory().locked(Mode::ReadOnly, |memory| memory)?;
        self.0.gpu_shares.fetch_add(1, SeqCst);
        Ok(GpuShare { surface: self.clone(), memory })
    }

    fn is_shared_with_gpu(&self) -> bool {
        self.0.gpu_shares.load(SeqCst) > 0
    }

    /// Only readers on the same side share a surface: it must be unlocked while the engine uses it.
    pub(super) fn claim(&self, wanted: Use) -> Result<Claim> {
        let mut users = self.users();
        let (present, count) = *users;
        let is_exclusive = matches!(wanted, Use::HostWrites | Use::EngineWrites);
        if count > 0 && (is_exclusive || present != wanted) {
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

impl Drop for GpuShare {
    fn drop(&mut self) {
        self.surface.0.gpu_shares.fetch_sub(1, SeqCst);
    }
}

impl device::Surface for Surface {
    fn read<R>(&self, access: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let _claim = self.claim(Use::HostReads)?;
        self.memory().locked(Mode::ReadOnly, |memory| {
            if self.is_shared_with_gpu() {
                // SAFETY: the surface is locked.
                return access(bytemuck::cast_slice(&unsafe { copy_out(memory) }));
            }
            // SAFETY: the memory is mapped and was zeroed, and the claim keeps every writer out.
            access(unsafe { memory.as_ref() })
        })
    }

    fn write<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let _claim = self.claim(Use::HostWrites)?;
        self.memory().locked(Mode::ReadWrite, |mut memory| {
            if !self.is_shared_with_gpu() {
                // SAFETY: the memory is mapped, and the claim keeps everyone else out.
                return access(unsafe { memory.as_mut() });
            }
            // SAFETY: the surface is locked.
            let mut copy = unsafe { copy_out(memory) };
            let result = access(bytemuck::cast_slice_mut(&mut copy));
            for (index, word) in copy.into_iter().enumerate() {
                // SAFETY: the surface is locked for writing, and the copy is as long as it.
                unsafe { memory.cast::<u64>().add(index).write_volatile(word) };
            }
            result
        })
    }
}

/// Reads memory that another device may be writing. The numbers may be torn, but they hold still afterwards.
///
/// # Safety
///
/// `memory` must be whole pages that are mapped.
unsafe fn copy_out(memory: NonNull<[u8]>) -> Vec<u64> {
    // SAFETY: pages are aligned, and any bits are a valid word.
    let word = |index| unsafe { memory.cast::<u64>().add(index).read_volatile() };
    (0..memory.len() / size_of::<u64>()).map(word).collect()
}

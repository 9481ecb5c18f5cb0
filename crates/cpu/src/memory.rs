//! The machine's memory.

use std::ops::{Deref, DerefMut, Range};

/// In bytes. If the system does not say, it is taken to be no limit.
pub fn physical_memory() -> usize {
    // SAFETY: `sysconf` only reads its argument.
    let figures = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    figures
        .into_iter()
        .fold(1, |bytes, figure| usize::try_from(figure).unwrap_or(usize::MAX).saturating_mul(bytes))
}

/// Rows that lie a page or more apart would each miss the TLB. Only pages that are yet to be touched are affected.
pub(crate) fn ask_for_huge_pages(_floats: &mut [f32]) {
    #[cfg(target_os = "linux")]
    if size_of_val(_floats) >= 2 << 20 {
        let start = _floats.as_ptr().align_offset(4096);
        let pages = &mut _floats[start..];
        // SAFETY: the range is within the allocation, and this advice changes no content. It may be ignored.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), size_of_val(pages), libc::MADV_HUGEPAGE) };
    }
}

/// Floats that are passed over in every training step, and so start on a cache line and lie in huge pages.
pub struct Floats {
    storage: Vec<f32>,
    range: Range<usize>,
}

impl Floats {
    pub fn zeros(count: usize) -> Self {
        const CACHE_LINE: usize = 64;
        let mut storage = vec![0.0; count + CACHE_LINE / 4];
        ask_for_huge_pages(&mut storage);
        let start = storage.as_ptr().align_offset(CACHE_LINE);
        Self { storage, range: start..start + count }
    }
}

impl Clone for Floats {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len());
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for Floats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.storage[self.range.clone()]
    }
}

impl DerefMut for Floats {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.range.clone()]
    }
}

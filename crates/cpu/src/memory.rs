//! The machine's memory.

/// In bytes. If the system does not say, it is taken to be no limit.
pub fn physical_memory() -> usize {
    // SAFETY: `sysconf` only reads its argument.
    let figures = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    figures
        .into_iter()
        .fold(1, |bytes, figure| usize::try_from(figure).unwrap_or(usize::MAX).saturating_mul(bytes))
}

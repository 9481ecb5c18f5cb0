//! How much of the Mac's memory is wired, which is where the driver keeps loaded programs.

use std::ffi::c_int;

use super::io_surface::PAGE;
use super::library::Library;

/// `HOST_VM_INFO64`, from <mach/host_info.h>.
const VM_INFO: c_int = 4;
/// `HOST_VM_INFO64_REV1_COUNT`: the size of `vm_statistics64` in 32-bit words.
const WORDS: usize = 38;
/// `wire_count` follows the counts of free, active and inactive pages.
const WIRE_COUNT: usize = 3;

type HostSelf = unsafe extern "C" fn() -> u32;
type Statistics = unsafe extern "C" fn(u32, c_int, *mut u32, *mut u32) -> c_int;

#[repr(align(8))]
struct Words([u32; WORDS]);

pub fn wired_bytes() -> Option<u64> {
    let system = Library::open("/usr/lib/libSystem.B.dylib").ok()?;
    let mut words = Words([0; WORDS]);
    let mut count = WORDS as u32;
    // SAFETY: the prototypes are those of <mach/mach_host.h>, and the kernel writes at most `count` words.
    let status = unsafe {
        let host_self: HostSelf = system.symbol(c"mach_host_self").ok()?;
        let statistics: Statistics = system.symbol(c"host_statistics64").ok()?;
        statistics(host_self(), VM_INFO, words.0.as_mut_ptr(), &mut count)
    };
    if status != 0 {
        return None;
    }
    Some(u64::from(words.0[WIRE_COUNT]) * PAGE as u64)
}

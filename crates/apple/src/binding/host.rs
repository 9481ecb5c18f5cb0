//! What kind of Mac this is, according to the kernel.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use anekit_mil::{Error, Result};

use super::library::Library;
use crate::Mac;

/// No public project has confirmed a run on anything older.
const OLDEST_MACOS: u32 = 15;

struct Kernel {
    sysctlbyname: unsafe extern "C" fn(*const c_char, *mut c_void, *mut usize, *mut c_void, usize) -> c_int,
}

impl Kernel {
    fn open() -> Result<Self> {
        let system = Library::open("/usr/lib/libSystem.B.dylib")?;
        // SAFETY: the field has the prototype that <sys/sysctl.h> gives.
        Ok(Self { sysctlbyname: unsafe { system.symbol(c"sysctlbyname") }? })
    }

    fn bytes(&self, name: &CStr) -> Option<Vec<u8>> {
        let mut buffer = [0u8; 256];
        let mut length = buffer.len();
        // SAFETY: the kernel writes at most `length` bytes, and a null new value sets nothing.
        let status = unsafe {
            (self.sysctlbyname)(
                name.as_ptr(),
                buffer.as_mut_ptr().cast(),
                &mut length,
                std::ptr::null_mut(),
                0,
            )
        };
        if status != 0 {
            return None;
        }
        buffer.get(..length).map(<[u8]>::to_vec)
    }

    fn text(&self, name: &CStr) -> Option<String> {
        Some(CStr::from_bytes_until_nul(&self.bytes(name)?).ok()?.to_string_lossy().into_owned())
    }

    fn count(&self, name: &CStr) -> Option<usize> {
        Some(u32::from_ne_bytes(self.bytes(name)?.try_into().ok()?) as usize)
    }

    /// A flag that does not apply to this Mac may be missing instead of zero.
    fn flag(&self, name: &CStr) -> bool {
        self.bytes(name).is_some_and(|bytes| bytes.iter().any(|&byte| byte != 0))
    }
}

pub fn mac() -> Mac {
    let Ok(kernel) = Kernel::open() else { return Mac::default() };
    Mac {
        chip: kernel.text(c"machdep.cpu.brand_string"),
        os_version: kernel.text(c"kern.osproductversion"),
        os_build: kernel.text(c"kern.osversion"),
    }
}

/// How many cores are not efficiency cores. Some chips have two kinds of those.
pub fn performance_cores() -> Option<usize> {
    let kernel = Kernel::open().ok()?;
    let key = |level: usize, field: &str| CString::new(format!("hw.perflevel{level}.{field}")).ok();
    // Level 0 is the fastest.
    let mut cores = kernel.count(&key(0, "physicalcpu")?)?;
    for level in 1..kernel.count(c"hw.nperflevels").unwrap_or(1) {
        if kernel.text(&key(level, "name")?).is_some_and(|name| name == "Performance") {
            cores += kernel.count(&key(level, "physicalcpu")?)?;
        }
    }
    (cores > 0).then_some(cores)
}

/// Refuses the Macs on which the private runtime is not known to work.
pub fn check() -> Result<()> {
    let kernel = Kernel::open()?;
    if kernel.flag(c"sysctl.proc_translated") {
        return Err(Error::system(
            "the Neural Engine needs an arm64 build, and this is an Intel build running under Rosetta",
        ));
    }
    if !kernel.flag(c"hw.optional.arm64") {
        return Err(Error::system("the Neural Engine needs an Apple silicon Mac, and this is an Intel Mac"));
    }
    let version = kernel.text(c"kern.osproductversion").unwrap_or_else(|| "of an unknown version".into());
    match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
        Some(major) if major >= OLDEST_MACOS => Ok(()),
        _ => Err(Error::system(format!(
            "the Neural Engine needs macOS {OLDEST_MACOS} or later, and this is macOS {version}"
        ))),
    }
}

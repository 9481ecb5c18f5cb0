//! IOSurface's C interface: one block of memory that is locked round each access.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use anekit_mil::{Error, Result};
use objc2::encode::{Encoding, RefEncode};
use objc2_foundation::{NSDictionary, NSNumber, NSString};

use super::library::Library;
use super::pool;

const IO_SURFACE: &str = "/System/Library/Frameworks/IOSurface.framework/IOSurface";
const CORE_FOUNDATION: &str = "/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation";
/// The size of a page on Apple silicon.
pub const PAGE: usize = 16384;

/// What an `IOSurfaceRef` points to.
#[repr(C)]
pub struct Opaque([u8; 0]);

// SAFETY: this is how the compiler encodes `IOSurfaceRef`.
unsafe impl RefEncode for Opaque {
    const ENCODING_REF: Encoding = Encoding::Pointer(&Encoding::Struct("__IOSurface", &[]));
}

/// The options of `IOSurfaceLock`.
#[derive(Clone, Copy)]
pub enum Mode {
    ReadWrite = 0,
    ReadOnly = 1,
}

type Locking = unsafe extern "C" fn(*mut Opaque, u32, *mut u32) -> i32;

#[derive(Clone, Copy, Debug)]
pub struct Functions {
    create: unsafe extern "C-unwind" fn(&NSDictionary<NSString, NSNumber>) -> *mut Opaque,
    size: unsafe extern "C" fn(*mut Opaque) -> usize,
    address: unsafe extern "C" fn(*mut Opaque) -> *mut c_void,
    lock: Locking,
    unlock: Locking,
    release: unsafe extern "C" fn(*mut Opaque),
}

impl Functions {
    pub fn load() -> Result<Self> {
        let surfaces = Library::open(IO_SURFACE)?;
        let foundation = Library::open(CORE_FOUNDATION)?;
        // SAFETY: the fields have the prototypes of the public headers; an NSDictionary is a CFDictionary.
        unsafe {
            Ok(Self {
                create: surfaces.symbol(c"IOSurfaceCreate")?,
                size: surfaces.symbol(c"IOSurfaceGetAllocSize")?,
                address: surfaces.symbol(c"IOSurfaceGetBaseAddress")?,
                lock: surfaces.symbol(c"IOSurfaceLock")?,
                unlock: surfaces.symbol(c"IOSurfaceUnlock")?,
                release: foundation.symbol(c"CFRelease")?,
            })
        }
    }
}

pub struct IoSurface {
    raw: NonNull<Opaque>,
    bytes: usize,
    functions: Functions,
}

// SAFETY: IOSurface's functions may be called from any thread, and we only hand out raw pointers.
unsafe impl Send for IoSurface {}
// SAFETY: as above.
unsafe impl Sync for IoSurface {}

impl IoSurface {
    /// One row of whole pages. The engine goes by the program's strides and ignores a surface's geometry.
    pub fn new(functions: Functions, bytes: usize) -> Result<Self> {
        let refused = || {
            Error::system(format!(
                "cannot allocate a surface of {bytes} bytes for the Neural Engine; close other models or use \
                 a smaller one"
            ))
        };
        let rounded =
            bytes.max(1).checked_next_multiple_of(PAGE).and_then(|bytes| isize::try_from(bytes).ok());
        let rounded = rounded.ok_or_else(refused)?;
        let raw = pool::call("allocate a surface", || {
            let properties = [
                ("IOSurfaceWidth", rounded),
                ("IOSurfaceHeight", 1),
                ("IOSurfaceBytesPerElement", 1),
                ("IOSurfaceBytesPerRow", rounded),
                ("IOSurfaceAllocSize", rounded),
                ("IOSurfacePixelFormat", 0),
            ];
            let keys = properties.map(|(key, _)| NSString::from_str(key));
            let values = properties.map(|(_, value)| NSNumber::new_i64(value as i64));
            let properties = NSDictionary::from_retained_objects(&keys.each_ref().map(|key| &**key), &values);
            // SAFETY: every property is a number, as the header asks. We own the result.
            NonNull::new(unsafe { (functions.create)(&properties) }).ok_or_else(refused)
        })?;
        let surface = Self { raw, bytes: rounded as usize, functions };
        // SAFETY: the surface is alive.
        let allocated = unsafe { (functions.size)(surface.raw()) };
        if allocated < surface.bytes { Err(refused()) } else { Ok(surface) }
    }

    pub fn raw(&self) -> *mut Opaque {
        self.raw.as_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Calls `access` with the memory, which is valid until it returns.
    pub fn locked<R>(&self, mode: Mode, access: impl FnOnce(NonNull<[u8]>) -> R) -> Result<R> {
        struct UnlockOnPanic<'a>(&'a IoSurface, Mode);

        impl Drop for UnlockOnPanic<'_> {
            fn drop(&mut self) {
                let _ = self.0.call("unlock", self.0.functions.unlock, self.1);
            }
        }

        self.call("lock", self.functions.lock, mode)?;
        let guard = UnlockOnPanic(self, mode);
        // SAFETY: the surface is alive and locked.
        let address = NonNull::new(unsafe { (self.functions.address)(self.raw()) }).ok_or_else(|| {
            Error::system("a surface could not be mapped into this process; free some memory")
        })?;
        let result = access(NonNull::slice_from_raw_parts(address.cast(), self.bytes));
        std::mem::forget(guard);
        self.call("unlock", self.functions.unlock, mode).map(|()| result)
    }

    fn call(&self, action: &str, function: Locking, mode: Mode) -> Result<()> {
        // SAFETY: the surface is alive, and the seed pointer may be null.
        match unsafe { function(self.raw(), mode as u32, null_mut()) } {
            0 => Ok(()),
            status => Err(Error::system(format!(
                "cannot {action} a surface: IOSurface returned {status:#x}; the Mac may be short of memory"
            ))),
        }
    }
}

impl Drop for IoSurface {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that `IOSurfaceCreate` gave us.
        objc2::rc::autoreleasepool(|_| unsafe { (self.functions.release)(self.raw()) });
    }
}

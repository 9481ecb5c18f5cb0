//! Our own bytes as `NSData`, so that handing a weight file to Apple's runtime copies nothing.

use std::ops::Deref;
use std::ptr::NonNull;

use anekit_mil::{Bytes, Result};
use objc2::runtime::NSObjectProtocol;
use objc2_foundation::NSData;

use super::failure::DESCRIBE;
use super::pool::{self, Kept};

pub struct LentData {
    data: Kept<NSData>,
    bytes: Bytes,
}

impl LentData {
    pub fn new(bytes: &Bytes) -> Result<Self> {
        pool::call(DESCRIBE, || {
            let start = NonNull::from(&bytes[..]).cast();
            // SAFETY: an `NSData` only reads, and `drop` sees to it that the bytes outlive it.
            let data = unsafe { NSData::dataWithBytesNoCopy_length_freeWhenDone(start, bytes.len(), false) };
            Ok(Self { data: Kept::new(data), bytes: bytes.clone() })
        })
    }
}

impl Deref for LentData {
    type Target = NSData;

    fn deref(&self) -> &NSData {
        &self.data
    }
}

impl Drop for LentData {
    fn drop(&mut self) {
        // Nothing says when the runtime lets go. If it has not, the bytes must stay for good.
        if self.data.retainCount() > 1 {
            std::mem::forget(self.bytes.clone());
        }
    }
}

//! Calls into ONNX Runtime, with its statuses as errors, and ours as statuses.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anekit_runtime::{ErrorKind, Result};
use anekit_tasks::internal::as_option;
use ort_sys::{OrtApi, OrtApiBase, OrtErrorCode, OrtStatusPtr};

use crate::interface::{OrtEpApi, VERSION};

/// The functions of the ONNX Runtime that loaded us. A process may hold several.
#[derive(Clone, Copy)]
pub struct Api(&'static OrtApi);

impl Deref for Api {
    type Target = OrtApi;

    fn deref(&self) -> &OrtApi {
        self.0
    }
}

impl Api {
    /// The error is the status that refuses an older ONNX Runtime.
    pub fn of(base: &OrtApiBase) -> Result<Self, OrtStatusPtr> {
        // SAFETY: `GetApi` gives null for a version that it lacks, and otherwise a static table. Every version has the
        // first, of which only `CreateStatus` is read.
        unsafe {
            if let Some(api) = (base.GetApi)(VERSION).as_ref() {
                return Ok(Self(api));
            }
            let found = text((base.GetVersionString)());
            let message =
                format!("anekit needs ONNX Runtime 1.{VERSION} or later, and this is {found}; upgrade it");
            Err(((*(base.GetApi)(1)).CreateStatus)(OrtErrorCode::ORT_FAIL, c_string(&message).as_ptr()))
        }
    }

    pub fn for_providers(self) -> &'static OrtEpApi {
        // SAFETY: the table is static, and ours declares its start.
        unsafe { &*(self.GetEpApi)().cast() }
    }

    /// Takes over the status that a call gave.
    pub fn check(self, status: OrtStatusPtr) -> Result<()> {
        if status.0.is_null() {
            return Ok(());
        }
        // SAFETY: the status is ours to read and to release.
        let message = unsafe {
            let message = text((self.GetErrorMessage)(status.0));
            (self.ReleaseStatus)(status.0);
            message
        };
        Err(anekit_mil::Error::system(format!("ONNX Runtime says: {message}")).into())
    }

    /// Does some work for ONNX Runtime, which a panic must not reach.
    pub fn status_of(self, work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
        // ORT_EP_FAIL would make ONNX Runtime's Python package drop the provider and try again.
        let (code, message) = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(())) => return OrtStatusPtr::default(),
            Ok(Err(error)) if error.kind() == ErrorKind::Input => {
                (OrtErrorCode::ORT_INVALID_ARGUMENT, error.spelt(as_option))
            }
            Ok(Err(error)) => (OrtErrorCode::ORT_FAIL, error.spelt(as_option)),
            Err(_) => (
                OrtErrorCode::ORT_FAIL,
                "it met a fault of its own, which stderr shows; please report it".into(),
            ),
        };
        // SAFETY: the message is copied.
        unsafe { (self.CreateStatus)(code, c_string(&format!("anekit: {message}")).as_ptr()) }
    }
}

type Getter<T, Out> = unsafe extern "system" fn(*const T, *mut Out) -> OrtStatusPtr;
type Lister<T, Item> = unsafe extern "system" fn(*const T, *mut Item, usize) -> OrtStatusPtr;

/// One of ONNX Runtime's objects, which lives for `'a`, as does all that it points to.
pub struct Object<'a, T> {
    pub api: Api,
    pointer: *const T,
    lifetime: PhantomData<&'a T>,
}

impl<T> Clone for Object<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Object<'_, T> {}

impl<'a, T> Object<'a, T> {
    /// # Safety
    /// `pointer` is valid for as long as the result is used.
    pub unsafe fn new(api: Api, pointer: *const T) -> Self {
        Self { api, pointer, lifetime: PhantomData }
    }

    pub fn pointer(self) -> *const T {
        self.pointer
    }

    /// Calls a function of the API that gives one number, flag or pointer.
    pub fn get<Out: Default>(self, getter: Getter<T, Out>) -> Result<Out> {
        let mut out = Out::default();
        // SAFETY: the object is valid, and the function writes one `Out`.
        self.api.check(unsafe { getter(self.pointer, &mut out) })?;
        Ok(out)
    }

    /// As [`get`](Self::get), for an enum, as a number. A later ONNX Runtime may give one that `ort-sys` does not know.
    pub fn code<Enum>(self, getter: Getter<T, Enum>) -> Result<i32> {
        const { assert!(size_of::<Enum>() == size_of::<i32>()) };
        let mut code = 0;
        // SAFETY: as in `get`.
        self.api.check(unsafe { getter(self.pointer, (&raw mut code).cast()) })?;
        Ok(code)
    }

    pub fn text(self, getter: Getter<T, *const c_char>) -> Result<String> {
        // SAFETY: the object owns the text.
        self.get(getter).map(|pointer| unsafe { text(pointer) })
    }

    pub fn child<Child>(self, getter: Getter<T, *const Child>) -> Result<Option<Object<'a, Child>>> {
        self.get(getter).map(|pointer| self.adopt(pointer))
    }

    /// Calls a function that fills an array, whose length `counter` gives.
    pub fn list<Item: Clone + Default>(
        self,
        counter: Getter<T, usize>,
        lister: Lister<T, Item>,
    ) -> Result<Vec<Item>> {
        let mut items = vec![Item::default(); self.get(counter)?];
        if !items.is_empty() {
            // SAFETY: the object is valid, and the array has the length that is given.
            self.api.check(unsafe { lister(self.pointer, items.as_mut_ptr(), items.len()) })?;
        }
        Ok(items)
    }

    /// `None` stands for an optional input or output that is left out.
    pub fn children<Child>(
        self,
        counter: Getter<T, usize>,
        lister: Lister<T, *const Child>,
    ) -> Result<Vec<Option<Object<'a, Child>>>> {
        Ok(self.list(counter, lister)?.into_iter().map(|pointer| self.adopt(pointer)).collect())
    }

    fn adopt<Child>(self, pointer: *const Child) -> Option<Object<'a, Child>> {
        (!pointer.is_null()).then_some(Object { api: self.api, pointer, lifetime: PhantomData })
    }
}

/// An object that ONNX Runtime has made for us to release.
pub struct Owned<T> {
    api: Api,
    pointer: *mut T,
    release: unsafe extern "system" fn(*mut T),
}

impl<T> Owned<T> {
    pub fn made_of<Source>(
        source: Object<Source>,
        maker: Getter<Source, *mut T>,
        release: unsafe extern "system" fn(*mut T),
    ) -> Result<Self> {
        Ok(Self { api: source.api, pointer: source.get(maker)?, release })
    }

    pub fn object(&self) -> Object<'_, T> {
        Object { api: self.api, pointer: self.pointer, lifetime: PhantomData }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing else releases it.
        unsafe { (self.release)(self.pointer) }
    }
}

/// Null is the empty text. Bytes that are not UTF-8 are escaped, so that two such names stay apart.
///
/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_str().map_or_else(|_| text.to_bytes().escape_ascii().to_string(), String::from)
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL is left")
}

/// # Safety
/// Unless `length` is 0, `start` points to so many items, which live for `'a`.
pub unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

//! Times the calls that this process makes to `_ANEClient`, by wrapping its methods for a while.

use std::ffi::CStr;
use std::mem::transmute;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use anekit_mil::{Error, Result};
use objc2::runtime::{AnyClass, AnyObject, Bool, Imp, Method, Sel};
use objc2_foundation::NSError;

use super::library::Library;
use super::{FRAMEWORK, lock, pool};

type Object = *mut AnyObject;
type Slot = *mut *mut NSError;
type Lifecycle = unsafe extern "C-unwind" fn(Object, Sel, Object, Object, u32, Slot) -> Bool;
type Evaluation = unsafe extern "C-unwind" fn(Object, Sel, Object, Object, Object, u32, Slot) -> Bool;

const SELECTORS: [&CStr; 5] = [
    c"compileModel:options:qos:error:",
    c"loadModel:options:qos:error:",
    c"unloadModel:options:qos:error:",
    c"evaluateWithModel:options:request:qos:error:",
    c"doEvaluateDirectWithModel:options:request:qos:error:",
];

/// Set before a wrapper is installed and never cleared, since another thread may still be inside one.
static ORIGINALS: [OnceLock<Imp>; SELECTORS.len()] = [const { OnceLock::new() }; SELECTORS.len()];
static CALLS: Mutex<Vec<(&'static CStr, Duration)>> = Mutex::new(Vec::new());
static TURN: Mutex<()> = Mutex::new(());

/// While this lives, calls are recorded. Only one exists at a time.
pub struct Trace {
    wrapped: Vec<(&'static Method, Imp)>,
    _turn: MutexGuard<'static, ()>,
}

impl Trace {
    /// Wraps each method that has the types we expect, and leaves the others alone.
    pub fn start() -> Result<Self> {
        let mut trace = Self { wrapped: Vec::new(), _turn: lock(&TURN) };
        lock(&CALLS).clear();
        pool::call("trace Core ML", || Library::open(FRAMEWORK).map(drop))?;
        let class =
            AnyClass::get(c"_ANEClient").ok_or_else(|| Error::system("this macOS has no _ANEClient"))?;
        let lifecycles: [Lifecycle; 3] = [lifecycle::<0>, lifecycle::<1>, lifecycle::<2>];
        let evaluations: [Evaluation; 2] = [evaluation::<3>, evaluation::<4>];
        for (index, selector) in SELECTORS.into_iter().map(Sel::register).enumerate() {
            // SAFETY: an `Imp` is any function pointer, and is only called with its method's own types.
            let (wrapper, verdict) = unsafe {
                match index.checked_sub(lifecycles.len()) {
                    None => (
                        transmute::<Lifecycle, Imp>(lifecycles[index]),
                        class.verify_sel::<(Object, Object, u32, Slot), Bool>(selector),
                    ),
                    Some(index) => (
                        transmute::<Evaluation, Imp>(evaluations[index]),
                        class.verify_sel::<(Object, Object, Object, u32, Slot), Bool>(selector),
                    ),
                }
            };
            if verdict.is_ok()
                && let Some(method) = class.instance_method(selector)
            {
                ORIGINALS[index].get_or_init(|| method.implementation());
                // SAFETY: the wrapper has the types just verified, and passes everything on.
                trace.wrapped.push((method, unsafe { method.set_implementation(wrapper) }));
            }
        }
        Ok(trace)
    }

    /// Each call's selector and time, in the order in which they ended.
    pub fn finish(self) -> Vec<(String, Duration)> {
        lock(&CALLS).drain(..).map(|(selector, time)| (selector.to_string_lossy().into(), time)).collect()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        for &(method, original) in &self.wrapped {
            // SAFETY: this is the method's own implementation.
            unsafe { method.set_implementation(original) };
        }
    }
}

fn record(index: usize, call: impl FnOnce(Imp) -> Bool) -> Bool {
    let began = Instant::now();
    let answer = call(*ORIGINALS[index].wait());
    let time = began.elapsed();
    lock(&CALLS).push((SELECTORS[index], time));
    answer
}

unsafe extern "C-unwind" fn lifecycle<const INDEX: usize>(
    client: Object,
    selector: Sel,
    model: Object,
    options: Object,
    qos: u32,
    error: Slot,
) -> Bool {
    // SAFETY: the original has these types, and gets its caller's arguments.
    record(INDEX, |original| unsafe {
        transmute::<Imp, Lifecycle>(original)(client, selector, model, options, qos, error)
    })
}

unsafe extern "C-unwind" fn evaluation<const INDEX: usize>(
    client: Object,
    selector: Sel,
    model: Object,
    options: Object,
    request: Object,
    qos: u32,
    error: Slot,
) -> Bool {
    // SAFETY: the original has these types, and gets its caller's arguments.
    record(INDEX, |original| unsafe {
        transmute::<Imp, Evaluation>(original)(client, selector, model, options, request, qos, error)
    })
}

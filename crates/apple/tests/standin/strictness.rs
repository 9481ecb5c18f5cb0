//! The stand-in notices misuse. Without this, the other tests could pass because nothing was checked.

use std::ffi::CStr;
use std::os::unix::process::ExitStatusExt;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::ptr::null_mut;

use crate::common::*;
use anekit_mil::device::{Engine, Surface as _};
use objc2::encode::{Encoding, RefEncode};
use objc2::msg_send;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{AnyClass, AnyObject};
use objc2_foundation::{NSArray, NSData, NSDictionary, NSError, NSNumber, NSString};

type Object = Retained<AnyObject>;
type Outcome = Result<(), Retained<NSError>>;

#[repr(C)]
struct RawSurface([u8; 0]);

// SAFETY: this is the encoding of `IOSurfaceRef`.
unsafe impl RefEncode for RawSurface {
    const ENCODING_REF: Encoding = Encoding::Pointer(&Encoding::Struct("__IOSurface", &[]));
}

/// Sends a message that the binding would not.
macro_rules! send {
    ($($message:tt)+) => {
        // SAFETY: debug builds check the types, and the stand-in checks everything else before using it.
        unsafe { msg_send![$($message)+] }
    };
}

fn class(name: &CStr) -> &'static AnyClass {
    open().unwrap();
    AnyClass::get(name).unwrap()
}

fn options() -> Retained<NSDictionary> {
    NSDictionary::new()
}

fn describe(text: &AnyObject, weights: &AnyObject) -> Object {
    let descriptors = class(c"_ANEInMemoryModelDescriptor");
    send![descriptors, modelWithMILText: text, weights: weights, optionsPlist: None::<&NSData>]
}

fn model_of(descriptor: &AnyObject) -> Object {
    send![class(c"_ANEInMemoryModel"), inMemoryModelWithDescriptor: descriptor]
}

/// A fresh model whose ports need just over one page, with `staged` as its `model.mil`.
fn model(staged: Option<&str>) -> Object {
    let model = model_of(&describe(&NSData::with_bytes(doubler(257).text.as_bytes()), &options()));
    if let Some(text) = staged {
        std::fs::create_dir(folder(&model)).unwrap();
        std::fs::write(folder(&model).join("model.mil"), text).unwrap();
    }
    model
}

fn folder(model: &AnyObject) -> PathBuf {
    let path: Retained<NSString> = send![model, localModelPath];
    path.to_string().into()
}

fn compile(model: &AnyObject, qos: u32, options: Option<&NSDictionary>) -> Outcome {
    send![model, compileWithQoS: qos, options: options, error: _]
}

fn load(model: &AnyObject) -> Outcome {
    send![model, loadWithQoS: 21u32, options: &*options(), error: _]
}

fn unload(model: &AnyObject) -> Outcome {
    send![model, unloadWithQoS: 21u32, error: _]
}

fn loaded() -> Object {
    let model = model(Some(&doubler(257).text));
    compile(&model, 21, Some(&options())).and_then(|()| load(&model)).unwrap();
    std::fs::remove_dir_all(folder(&model)).unwrap();
    model
}

fn surface(bytes: usize) -> *mut RawSurface {
    open().unwrap();
    let keys = ["Width", "BytesPerRow", "AllocSize", "Height", "BytesPerElement", "PixelFormat"];
    let keys = keys.map(|key| NSString::from_str(&format!("IOSurface{key}")));
    let values = [bytes, bytes, bytes, 1, 1, 0].map(|value| NSNumber::new_i64(value as i64));
    let properties = NSDictionary::from_retained_objects(&keys.each_ref().map(|key| &**key), &values);
    symbol::<extern "C-unwind" fn(&NSDictionary<NSString, NSNumber>) -> *mut RawSurface>(c"IOSurfaceCreate")(
        &properties,
    )
}

fn locking(function: &CStr, surface: *mut RawSurface, options: u32) -> i32 {
    symbol::<extern "C" fn(*mut RawSurface, u32, *mut u32) -> i32>(function)(surface, options, null_mut())
}

/// Takes over both surfaces.
fn evaluate(model: &AnyObject, input: *mut RawSurface, output: *mut RawSurface, index: i32) -> Outcome {
    let [inputs, outputs] = [input, output].map(|surface| {
        let object: Object = send![class(c"_ANEIOSurfaceObject"), objectWithIOSurface: surface];
        symbol::<extern "C" fn(*mut RawSurface)>(c"CFRelease")(surface);
        NSArray::from_retained_slice(&[object])
    });
    let indices = NSArray::from_retained_slice(&[NSNumber::new_i32(index)]);
    let request: Object = send![
        class(c"_ANERequest"),
        requestWithInputs: &*inputs,
        inputIndices: &*indices,
        outputs: &*outputs,
        outputIndices: &*indices,
        weightsBuffer: None::<&AnyObject>,
        perfStats: None::<&NSArray>,
        procedureIndex: &*NSNumber::new_i32(0),
    ];
    send![model, evaluateWithQoS: 21u32, options: &*options(), request: &*request, error: _]
}

/// Runs `misuse` in a process of its own, which must fail with that complaint.
#[track_caller]
fn assert_complains<T>(complaint: &str, misuse: impl FnOnce() -> T) {
    let body = || autoreleasepool(|_| drop(objc2::exception::catch(AssertUnwindSafe(misuse))));
    for output in in_children(1, &[], body) {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && errors.contains(complaint), "{}: {errors}", output.status);
    }
}

#[test]
fn text_as_a_string() {
    assert_complains("must be NSData", || describe(&NSString::from_str("program"), &options()));
}

#[test]
fn wrong_qos() {
    assert_complains("QoS must be 21", || compile(&model(None), 0, Some(&options())));
}

#[test]
fn nil_options() {
    assert_complains("never nil", || compile(&model(None), 21, None));
}

#[test]
fn nothing_staged() {
    assert_complains("model.mil is not staged", || compile(&model(None), 21, Some(&options())));
}

#[test]
fn other_text_staged() {
    assert_complains("model.mil differs", || compile(&model(Some("other")), 21, Some(&options())));
}

#[test]
fn load_before_compile() {
    assert_complains("before it was compiled", || load(&model(None)));
}

#[test]
fn compile_despite_the_cache() {
    assert_complains("compiled again", || [loaded(), loaded()]);
}

#[test]
fn unload_before_load() {
    assert_complains("only a loaded model may be unloaded", || unload(&model(None)));
}

#[test]
fn evaluate_before_load() {
    assert_complains("may be evaluated", || {
        evaluate(&model(None), surface(SURFACE_BYTES), surface(SURFACE_BYTES), 0)
    });
}

#[test]
fn free_without_unload() {
    assert_complains("without being unloaded", || drop(loaded()));
}

#[test]
fn evaluate_while_locked() {
    assert_complains("surfaces was locked", || {
        let input = surface(SURFACE_BYTES);
        locking(c"IOSurfaceLock", input, 1);
        evaluate(&loaded(), input, surface(SURFACE_BYTES), 0)
    });
}

#[test]
fn unlock_with_other_options() {
    assert_complains("same options", || {
        let surface = surface(SURFACE_BYTES);
        (locking(c"IOSurfaceLock", surface, 0), locking(c"IOSurfaceUnlock", surface, 1))
    });
}

#[test]
fn leaked_object() {
    assert_complains("leaked objects: 2", || std::mem::forget(model(None)));
}

#[test]
fn leaked_surface() {
    assert_complains("leaked surfaces: 1", || surface(SURFACE_BYTES));
}

#[test]
fn no_pool() {
    assert_complains("without pool", || std::thread::spawn(|| drop(model(None))).join());
}

#[test]
fn over_release() {
    assert_complains("deallocated instance", || {
        let freed = autoreleasepool(|_| Retained::as_ptr(&model(None)));
        // SAFETY: with zombies enabled, a freed object stays in memory to catch just this.
        unsafe { Retained::retain(freed.cast_mut()) }
    });
}

#[test]
fn access_without_a_lock() {
    let outputs = in_children(1, &[], || {
        let surface = open().unwrap().surface(1).unwrap();
        let address = surface.read(|bytes| bytes.as_ptr()).unwrap();
        // SAFETY: the page is mapped but protected, so this child process ends here. It needs no core file.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            address.read_volatile();
        }
    });
    outputs.iter().for_each(|output| assert_eq!(output.status.signal(), Some(libc::SIGSEGV)));
}

#[test]
fn driver_statuses() {
    isolated(&[("STANDIN_PORTS", "lenient")], || {
        autoreleasepool(|_| {
            let model = loaded();
            let run = |bytes, index| {
                let outcome = evaluate(&model, surface(32768), surface(bytes), index);
                outcome.map_err(|error| error.localizedDescription().to_string())
            };
            assert_eq!(run(32768, 0), Ok(()));
            assert!(run(16384, 0).unwrap_err().starts_with("status=0x1d "));
            assert!(run(32768, 1).unwrap_err().starts_with("status=0x2 "));
            unload(&model).unwrap();
        });
    });
}

#[test]
fn the_harshest_port_reports_hold_by_default() {
    assert_fails(Bound::with_sizes(|_| 32768).wrong_outputs(0), &["status=0x1d"]);
    for larger in ["tall", "square"] {
        let size = |port: &anekit_mil::device::Port| SURFACE_BYTES * if port.name == larger { 2 } else { 1 };
        assert_fails(Bound::with_sizes(size).wrong_outputs(0), &["status=0x1d"]);
    }
}

#[test]
fn symbols_are_neither_sorted_nor_as_declared() {
    isolated(&[], || {
        let engine = open().unwrap();
        // This compiles the sample, so that our own model of it loads from the cache.
        let _loaded = engine.load(&sample()).unwrap();
        autoreleasepool(|_| {
            let source = sample();
            let keys = ["offset", "data", "@model_path/weights/weight.bin"].map(NSString::from_str);
            let offset = NSNumber::new_i32(0);
            let data = NSData::with_bytes(&source.weights);
            let file =
                NSDictionary::<NSString, AnyObject>::from_slices(&[&*keys[0], &*keys[1]], &[&offset, &data]);
            let weights = NSDictionary::<NSString, AnyObject>::from_slices(&[&*keys[2]], &[&file]);
            let model = model_of(&describe(&NSData::with_bytes(source.text.as_bytes()), &weights));
            load(&model).unwrap();
            let attributes: Object = send![&model, modelAttributes];
            let get =
                |table: &AnyObject, key| -> Object { send![table, objectForKey: &*NSString::from_str(key)] };
            let names = get(&get(&attributes, "ANEFModelDescription"), "kANEFModelInputSymbolsArrayKey");
            let names: Retained<NSString> =
                send![&names, componentsJoinedByString: &*NSString::from_str(" ")];
            assert_eq!(names.to_string(), "tall mixed added");
            unload(&model).unwrap();
        });
    });
}

#[test]
fn output_padding_is_garbage() {
    let mut bound = Bound::new();
    bound.assert_right(0);
    for (port, surface) in bound.ports.outputs.iter().zip(&bound.outputs) {
        let padding = surface.read(|bytes| port.layout.read(bytes, port.layout.width() + 1)).unwrap();
        assert!(padding.to_f32().last().unwrap().is_nan(), "{}", port.name);
    }
}

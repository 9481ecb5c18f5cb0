//! A model through Core ML's public interface, to compare the direct route with.

use std::ffi::{CStr, c_void};
use std::path::{Path, PathBuf};

use anekit_mil::{DType, Error, Result, Tensor, f16, shape};
use objc2::msg_send;
use objc2::rc::{Allocated, Retained};
use objc2::runtime::{AnyClass, AnyObject};
use objc2_foundation::{NSArray, NSDictionary, NSError, NSNumber, NSString, NSURL};

use super::failure::explain;
use super::library::Library;
use super::pool::{self, Kept};

const FRAMEWORK: &str = "/System/Library/Frameworks/CoreML.framework/CoreML";
/// `MLComputeUnitsCPUAndNeuralEngine`. There is no value for the engine alone.
const CPU_AND_ENGINE: isize = 3;
/// `MLMultiArrayDataTypeFloat16`.
const FLOAT16: isize = 0x10010;

/// A loaded `MLModel` with one fp16 input, and the data for it.
pub struct CoreMlModel {
    model: Kept<AnyObject>,
    features: Kept<AnyObject>,
    _compiled: Compiled,
}

/// The result of one prediction.
pub struct Prediction(Kept<AnyObject>);

/// The `.mlmodelc` that Core ML leaves in the temporary folder for its caller to delete.
struct Compiled(PathBuf);

impl Drop for Compiled {
    fn drop(&mut self) {
        if self.0.extension().is_some_and(|extension| extension == "mlmodelc") {
            let _ = std::fs::remove_dir_all(&self.0);
        }
    }
}

fn class(name: &CStr) -> Result<&'static AnyClass> {
    AnyClass::get(name)
        .ok_or_else(|| Error::system(format!("Core ML has no class {}", name.to_string_lossy())))
}

/// Sends a message that answers an object, or nil and an error. A pool must be in place.
fn attempt<T>(action: &str, send: impl FnOnce(*mut *mut NSError) -> Option<T>) -> Result<T> {
    let mut error = std::ptr::null_mut();
    // SAFETY: the slot is still nil, or holds an error that lives as long as the pool.
    send(&raw mut error).ok_or_else(|| unsafe { explain(action, error) })
}

impl CoreMlModel {
    /// Compiles and loads an `.mlpackage`.
    pub fn load(package: &Path, name: &str, input: &Tensor) -> Result<Self> {
        const LOAD: &str = "load a model with Core ML";
        pool::call(LOAD, || {
            Library::open(FRAMEWORK)?;
            let models = class(c"MLModel")?;
            let configurations = class(c"MLModelConfiguration")?;
            let url = NSURL::fileURLWithPath(&NSString::from_str(&package.to_string_lossy()));
            let url: Retained<NSURL> = attempt("compile a model with Core ML", |error| {
                // SAFETY: these are the method's public types.
                unsafe { msg_send![models, compileModelAtURL: &*url, error: error] }
            })?;
            let compiled = Compiled(url.path().map(|path| path.to_string()).unwrap_or_default().into());
            // SAFETY: these are the methods' public types.
            let model: Retained<AnyObject> = attempt(LOAD, |error| unsafe {
                let configuration: Retained<AnyObject> = msg_send![configurations, new];
                let () = msg_send![&*configuration, setComputeUnits: CPU_AND_ENGINE];
                msg_send![models, modelWithContentsOfURL: &*url, configuration: &*configuration, error: error]
            })?;
            Ok(Self {
                model: Kept::new(model),
                features: Kept::new(features(name, input)?),
                _compiled: compiled,
            })
        })
    }

    pub fn predict(&self) -> Result<Prediction> {
        const PREDICT: &str = "run a model with Core ML";
        pool::call(PREDICT, || {
            // SAFETY: these are the method's public types.
            let send = |error| unsafe {
                msg_send![&*self.model, predictionFromFeatures: &*self.features, error: error]
            };
            Ok(Prediction(Kept::new(attempt(PREDICT, send)?)))
        })
    }
}

impl Prediction {
    pub fn output(&self, name: &str) -> Result<Tensor> {
        pool::call("read Core ML's output", || {
            // SAFETY: these are the methods' public types.
            let array: Option<Retained<AnyObject>> = unsafe {
                let value: Option<Retained<AnyObject>> =
                    msg_send![&*self.0, featureValueForName: &*NSString::from_str(name)];
                value.and_then(|value| msg_send![&*value, multiArrayValue])
            };
            let array =
                array.ok_or_else(|| Error::system(format!("Core ML gave no array named `{name}`")))?;
            let mut elements = Vec::new();
            let shape = for_each_element(&array, |element| elements.push(*element))?;
            Ok(Tensor::new(shape, elements))
        })
    }
}

fn features(name: &str, input: &Tensor) -> Result<Retained<AnyObject>> {
    const PREPARE: &str = "prepare an input for Core ML";
    let arrays = class(c"MLMultiArray")?;
    let providers = class(c"MLDictionaryFeatureProvider")?;
    let extents: Vec<_> = input.shape().iter().map(|&extent| NSNumber::new_usize(extent)).collect();
    // SAFETY: these are the methods' public types.
    let array: Retained<AnyObject> = attempt(PREPARE, |error| unsafe {
        let array: Allocated<AnyObject> = msg_send![arrays, alloc];
        msg_send![array, initWithShape: &*NSArray::from_retained_slice(&extents), dataType: FLOAT16, error: error]
    })?;
    let halves = input.cast(DType::Fp16);
    let mut halves = halves.bytes().as_chunks::<2>().0.iter().map(|&bytes| f16::from_le_bytes(bytes));
    for_each_element(&array, |element| *element = halves.next().unwrap_or_default())?;
    let dictionary = NSDictionary::from_slices(&[&*NSString::from_str(name)], &[&*array]);
    // SAFETY: these are the methods' public types.
    attempt(PREPARE, |error| unsafe {
        let provider: Allocated<AnyObject> = msg_send![providers, alloc];
        msg_send![provider, initWithDictionary: &*dictionary, error: error]
    })
}

/// Visits an `MLMultiArray` in row-major order, and gives its shape. Its rows may be padded.
fn for_each_element(array: &AnyObject, mut visit: impl FnMut(&mut f16)) -> Result<Vec<usize>> {
    type Numbers = Retained<NSArray<NSNumber>>;
    // SAFETY: these are the properties' public types.
    let (kind, extents, strides, data): (isize, Numbers, Numbers, *mut c_void) = unsafe {
        (
            msg_send![array, dataType],
            msg_send![array, shape],
            msg_send![array, strides],
            msg_send![array, dataPointer],
        )
    };
    if kind != FLOAT16 || data.is_null() || extents.len() != strides.len() {
        return Err(Error::system("Core ML gave an array that does not hold fp16"));
    }
    let extents: Vec<_> = extents.to_vec().iter().map(|extent| extent.as_usize()).collect();
    let strides: Vec<_> = strides.to_vec().iter().map(|stride| stride.as_isize()).collect();
    for index in 0..extents.iter().product() {
        // SAFETY: the array is alive and ours alone, and its own shape and strides keep the offset within it.
        visit(unsafe { &mut *data.cast::<f16>().offset(shape::offset(index, &extents, &strides)) });
    }
    Ok(extents)
}

//! A program's life in `_ANEInMemoryModel`: describe, stage, compile, load, evaluate, unload.

use anekit_mil::blob::{MODEL_PATH, WEIGHT_FILE};
use anekit_mil::device::Source;
use anekit_mil::{Error, Result};
use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2_foundation::{NSData, NSDictionary, NSNumber, NSString};

use super::classes::{Descriptor, InMemoryModel, QOS, RequestObject, Weights};
use super::failure::{Failure, attempt};
use super::pool::{self, Kept};
use super::property::Property;
use super::staging::Folder;

/// The size of a weight file that holds no blob.
const BLOB_HEADER: usize = 64;
const DESCRIBE: &str = "hand the program to the Neural Engine";

/// A loaded model, which is unloaded when dropped.
pub struct Model {
    instance: Instance,
    folder: Folder,
}

// SAFETY: a loaded model belongs to no thread and may evaluate several requests at once. Compiling,
// loading and unloading change it, but they happen only before it is shared and in `drop`.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

impl Model {
    /// Must only be reached through a `NeuralEngine`, which has verified the classes.
    pub fn load(source: &Source) -> Result<Self> {
        let weights = Some(&source.weights[..]).filter(|weights| weights.len() > BLOB_HEADER);
        let mut instance = Instance::new(&source.text, weights)?;
        let folder = instance.folder()?;
        let staging = folder.lock()?;
        match instance.is_compiled()?.then(|| instance.load()) {
            Some(Ok(())) => {}
            Some(Err(failure)) if failure.lacks_resources => return Err(failure.error),
            cached => {
                // The cache had lost or spoilt its entry. Such a load is retried on a fresh object.
                if cached.is_some() {
                    instance = Instance::new(&source.text, weights)?;
                }
                staging.write(&source.text, weights)?;
                instance.compile()?;
                instance.load().map_err(|failure| failure.error)?;
            }
        }
        drop(staging);
        Ok(Self { instance, folder })
    }

    pub fn attributes(&self) -> Result<Property> {
        pool::call("read the program's ports", || {
            // SAFETY: the class is verified, and a pool is in place.
            let attributes = unsafe { self.instance.object.attributes() };
            Ok(attributes.map_or(Property::Other, |attributes| Property::read(&attributes)))
        })
    }

    /// Blocks until the outputs are written.
    ///
    /// # Safety
    ///
    /// Until then, nothing else may use the request or its outputs, or write to its inputs.
    pub unsafe fn evaluate(&self, request: &RequestObject) -> Result<()> {
        let Instance { object, options } = &self.instance;
        // SAFETY: the class is verified, the model is loaded, and the caller holds the surfaces.
        let evaluate = |error: &mut _| unsafe { object.evaluate(QOS, options, request, error) };
        attempt("run the program on the Neural Engine", evaluate).map_err(|failure| failure.error)
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // Unloading deletes the staging folder, which another process may be compiling from. If the lock
        // cannot be had then nobody can stage either, and a program left loaded would be worse.
        let _staging = self.folder.lock();
        // SAFETY: the class is verified, the model is loaded, and every request holds the model alive.
        let _ = attempt("unload the program", |error| unsafe { self.instance.object.unload(QOS, error) });
    }
}

/// A model object in any state.
struct Instance {
    object: Kept<InMemoryModel>,
    /// Empty, but never nil: the runtime adds its own keys to a copy.
    options: Kept<NSDictionary>,
}

impl Instance {
    fn new(text: &str, weights: Option<&[u8]>) -> Result<Self> {
        pool::call(DESCRIBE, || {
            let (text, weights) = (NSData::with_bytes(text.as_bytes()), weight_dictionary(weights));
            // SAFETY: the classes are verified, and a pool is in place.
            let object = unsafe {
                Descriptor::with_text(&text, &weights, None)
                    .and_then(|descriptor| InMemoryModel::with_descriptor(&descriptor))
            };
            let object = object.ok_or_else(|| missing("model"))?;
            Ok(Self { object: Kept::new(object), options: Kept::new(NSDictionary::new()) })
        })
    }

    fn folder(&self) -> Result<Folder> {
        let text = |object: Option<Retained<AnyObject>>, what| {
            let string = object.and_then(|object| object.downcast::<NSString>().ok());
            string.map(|string| string.to_string()).ok_or_else(|| missing(what))
        };
        pool::call(DESCRIBE, || {
            // SAFETY: the class is verified, and a pool is in place.
            let (path, identifier) = unsafe { (self.object.local_path(), self.object.identifier()) };
            Folder::new(text(path, "staging folder")?.into(), &text(identifier, "identifier")?)
        })
    }

    fn is_compiled(&self) -> Result<bool> {
        // SAFETY: the class is verified, and a pool is in place.
        pool::call("look for the compiled program", || Ok(unsafe { self.object.is_compiled() }))
    }

    fn compile(&self) -> Result<()> {
        // SAFETY: the class is verified, and a pool is in place.
        let compile = |error: &mut _| unsafe { self.object.compile(QOS, &self.options, error) };
        attempt("compile the program for the Neural Engine", compile).map_err(|failure| failure.error)
    }

    fn load(&self) -> Result<(), Failure> {
        // SAFETY: the class is verified, and a pool is in place.
        let load = |error: &mut _| unsafe { self.object.load(QOS, &self.options, error) };
        attempt("load the program onto the Neural Engine", load)
    }
}

/// The runtime takes whichever inner entry it meets first, and that is `data` for exactly these two keys.
/// The bytes are copied because nothing says when the runtime lets go of them.
fn weight_dictionary(weights: Option<&[u8]>) -> Retained<Weights> {
    let Some(weights) = weights else { return NSDictionary::new() };
    let (offset, data) = (NSNumber::new_i32(0), NSData::with_bytes(weights));
    let keys = ["offset", "data"].map(NSString::from_str);
    let file = NSDictionary::<NSString, AnyObject>::from_slices(&[&*keys[0], &*keys[1]], &[&offset, &data]);
    NSDictionary::from_slices(&[&*NSString::from_str(&format!("{MODEL_PATH}{WEIGHT_FILE}"))], &[&*file])
}

fn missing(what: &str) -> Error {
    Error::system(format!(
        "cannot {DESCRIBE}: Apple's runtime gave no {what}; this version of macOS may have changed its \
         private interface"
    ))
}

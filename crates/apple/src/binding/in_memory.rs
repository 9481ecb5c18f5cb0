//! A program's life in `_ANEInMemoryModel`: describe, stage, compile, load, evaluate, unload.

use std::sync::Arc;

use anekit_mil::blob::{MODEL_PATH, WEIGHT_FILE};
use anekit_mil::{Fault, Result};
use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2_foundation::{NSData, NSDictionary, NSNumber, NSString};

use super::budget;
use super::classes::{Descriptor, ErrorSlot, InMemoryModel, QOS, RequestObject, Weights};
use super::failure::attempt;
use super::model::{COMPILE, DESCRIBE, LOAD, Recipe, Resident, missing};
use super::pool::{self, Kept};
use super::staging::Folder;

struct Program {
    instance: Instance,
    folder: Folder,
    purge: bool,
}

// SAFETY: see `Resident`.
unsafe impl Send for Program {}
// SAFETY: see `Resident`.
unsafe impl Sync for Program {}

pub fn load(recipe: Arc<Recipe>) -> Result<Box<dyn Resident>> {
    let mut instance = Instance::new(&recipe)?;
    let folder = instance.folder()?;
    let staging = folder.lock()?;
    match instance.is_compiled()?.then(|| instance.load()) {
        Some(Ok(())) => {}
        Some(Err(error)) if error.fault() == Some(Fault::Full) => return Err(error),
        cached => {
            // The cache had lost or spoilt its entry. Such a load is retried on a fresh object.
            if cached.is_some() {
                instance = Instance::new(&recipe)?;
            }
            staging.write(&recipe.source.text, recipe.weights())?;
            budget::compile(|| instance.compile())?;
            instance.load()?;
        }
    }
    drop(staging);
    Ok(Box::new(Program { instance, folder, purge: recipe.settings.purge && recipe.framework.can_purge }))
}

impl Resident for Program {
    fn attributes(&self) -> Option<Retained<AnyObject>> {
        // SAFETY: the class is verified, and a pool is in place.
        unsafe { self.instance.object.attributes() }
    }

    unsafe fn queue_depth(&self) -> i8 {
        // SAFETY: the caller knows that the method is there.
        unsafe { self.instance.object.queue_depth() }
    }

    unsafe fn evaluate(&self, request: &RequestObject, error: ErrorSlot) -> bool {
        // SAFETY: the class is verified, the model is loaded, and the caller holds the surfaces.
        unsafe { self.instance.object.evaluate(QOS, &self.instance.options, request, error) }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // Unloading deletes the staging folder, which another process may be compiling from. If the lock
        // cannot be had then nobody can stage either, and a program left loaded would be worse.
        let _staging = self.folder.lock();
        let object = &self.instance.object;
        // SAFETY: the methods are verified, the model is loaded, and every evaluation holds it alive.
        let _ = attempt("unload the program", |error| unsafe {
            let is_unloaded = object.unload(QOS, error);
            if self.purge {
                object.purge();
            }
            is_unloaded
        });
    }
}

/// A model object in any state.
struct Instance {
    object: Kept<InMemoryModel>,
    /// Empty, but never nil: the runtime adds its own keys to a copy.
    options: Kept<NSDictionary>,
}

impl Instance {
    fn new(recipe: &Recipe) -> Result<Self> {
        pool::call(DESCRIBE, || {
            let (text, weights) =
                (NSData::with_bytes(recipe.source.text.as_bytes()), weight_dictionary(recipe.weights()));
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
        attempt(COMPILE, |error| unsafe { self.object.compile(QOS, &self.options, error) })
    }

    fn load(&self) -> Result<()> {
        // SAFETY: the class is verified, and a pool is in place.
        attempt(LOAD, |error| unsafe { self.object.load(QOS, &self.options, error) })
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

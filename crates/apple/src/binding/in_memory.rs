//! A program's life in `_ANEInMemoryModel`: describe, stage, compile, load, evaluate, unload.

use std::sync::Arc;

use anekit_mil::blob::{MODEL_PATH, WEIGHT_FILE};
use anekit_mil::{Fault, Result};
use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2_foundation::{NSData, NSDictionary, NSNumber, NSString};

use super::classes::{Descriptor, ErrorSlot, InMemoryModel, QOS, RequestObject, Weights};
use super::failure::{COMPILE, DESCRIBE, LOAD, attempt, missing};
use super::lent::LentData;
use super::pool::{self, Kept};
use super::recipe::Recipe;
use super::resident::Resident;
use super::staging::Folder;

struct Program {
    instance: Instance,
    folder: Folder,
    recipe: Arc<Recipe>,
}

// SAFETY: see `Resident`.
unsafe impl Send for Program {}
// SAFETY: see `Resident`.
unsafe impl Sync for Program {}

pub fn load(recipe: Arc<Recipe>) -> Result<Box<dyn Resident>> {
    let mut instance = Instance::new(&recipe)?;
    let folder = instance.folder()?;
    let staging = folder.lock()?;
    let mut is_loaded = false;
    if instance.is_compiled()? {
        match instance.load() {
            Ok(()) => is_loaded = true,
            Err(error) if error.fault() == Some(Fault::Full) => return Err(error),
            // The cache had lost or spoilt its entry. Such a load is retried on a fresh object.
            Err(_) => instance = Instance::new(&recipe)?,
        }
    }
    if !is_loaded {
        staging.write(&recipe.source.text, recipe.weights().map(|weights| &weights[..]))?;
        recipe.compile_and_load(|| instance.compile(), || instance.load(), || instance.purge(&recipe))?;
    }
    drop(staging);
    if recipe.framework.can_drop_descriptor {
        instance.drop_descriptor();
    }
    Ok(Box::new(Program { instance, folder, recipe }))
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
        // SAFETY: the method is verified, the model is loaded, and every evaluation holds it alive.
        let _ = attempt("unload the program", |error| unsafe { object.unload(QOS, error) });
        if self.recipe.purges() {
            self.instance.purge(&self.recipe);
        }
    }
}

/// A model object in any state.
struct Instance {
    object: Kept<InMemoryModel>,
    /// Empty, but never nil: the runtime adds its own keys to a copy.
    options: Kept<NSDictionary>,
    /// Last, so that the model has let go of it by the time that it is dropped.
    _weights: Option<LentData>,
}

impl Instance {
    fn new(recipe: &Recipe) -> Result<Self> {
        let weights = recipe.weights().map(LentData::new).transpose()?;
        let (object, options) = pool::call(DESCRIBE, || {
            let text = NSData::with_bytes(recipe.source.text.as_bytes());
            let files = weight_dictionary(weights.as_deref());
            // SAFETY: the classes are verified, and a pool is in place.
            let object = unsafe {
                Descriptor::with_text(&text, &files, None)
                    .and_then(|descriptor| InMemoryModel::with_descriptor(&descriptor))
            };
            let object = object.ok_or_else(|| missing("model"))?;
            Ok((Kept::new(object), Kept::new(NSDictionary::new())))
        })?;
        Ok(Self { object, options, _weights: weights })
    }

    /// A model frees its descriptor by itself when it compiles, but never after a load from the cache.
    /// Needs a framework that can drop descriptors.
    fn drop_descriptor(&self) {
        // The program works just as well if this fails.
        let _ = pool::call("free the program's descriptor", || {
            // SAFETY: the method is verified, a pool is in place, and the model is not shared yet.
            unsafe { self.object.set_descriptor(None) };
            Ok(())
        });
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

    /// An entry that stays costs only disk space, so a failure is not reported.
    fn purge(&self, recipe: &Recipe) {
        if !recipe.framework.can_purge {
            return;
        }
        let _ = pool::call("discard the compiled program", || {
            // SAFETY: the method is verified, and a pool is in place.
            unsafe { self.object.purge() };
            Ok(())
        });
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
fn weight_dictionary(weights: Option<&NSData>) -> Retained<Weights> {
    let Some(data) = weights else { return NSDictionary::new() };
    let offset = NSNumber::new_i32(0);
    let keys = ["offset", "data"].map(NSString::from_str);
    let file = NSDictionary::<NSString, AnyObject>::from_slices(&[&*keys[0], &*keys[1]], &[&offset, data]);
    NSDictionary::from_slices(&[&*NSString::from_str(&format!("{MODEL_PATH}{WEIGHT_FILE}"))], &[&*file])
}

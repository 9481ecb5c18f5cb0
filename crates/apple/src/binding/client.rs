//! A program's life in `_ANEClient`. Its folder and its key are both named after its content, because nothing
//! shows that Apple's cache notices changed files.

use std::sync::Arc;

use anekit_mil::{Fault, Result};
use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2_foundation::{NSDictionary, NSNumber, NSString, NSURL};

use super::classes::{CallOptions, Client, ClientModel, ErrorSlot, QOS, RequestObject};
use super::failure::{COMPILE, DESCRIBE, LOAD, attempt, missing};
use super::pool::{self, Kept};
use super::recipe::Recipe;
use super::resident::Resident;
use super::staging::Lease;

/// Every counter. Larger masks collect nothing.
const STATISTICS_MASK: i32 = 15;

struct Handles {
    client: Kept<Client>,
    model: Kept<ClientModel>,
}

struct Program {
    handles: Handles,
    options: Kept<CallOptions>,
    recipe: Arc<Recipe>,
    _folder: Lease,
}

// SAFETY: see `Resident`.
unsafe impl Send for Program {}
// SAFETY: see `Resident`.
unsafe impl Sync for Program {}

pub fn load(recipe: Arc<Recipe>) -> Result<Box<dyn Resident>> {
    let key = recipe.settings.fixed_key.clone().unwrap_or_else(|| recipe.source.digest());
    let folder = Lease::new(&key, &recipe.source.text, recipe.weights().map(|weights| &weights[..]))?;
    let handles = Handles::new(&folder, &key)?;
    let wants_time = recipe.settings.hardware_time && recipe.framework.has_statistics;
    // One report has a load fail when it asks for counters.
    let load = || match handles.load(wants_time) {
        Err(_) if wants_time => handles.load(false),
        loaded => loaded,
    };
    let compile_and_load = || recipe.compile_and_load(|| handles.compile(), load, || handles.purge());
    let options = if handles.is_compiled()? {
        match load() {
            Ok(options) => options,
            Err(error) if error.fault() == Some(Fault::Full) => return Err(error),
            // The cache's entry is spoilt.
            Err(_) => {
                handles.purge();
                compile_and_load()?
            }
        }
    } else {
        compile_and_load()?
    };
    Ok(Box::new(Program { handles, options, recipe, _folder: folder }))
}

fn dictionary(entries: &[(&str, &AnyObject)]) -> Retained<CallOptions> {
    let (keys, values): (Vec<_>, Vec<_>) =
        entries.iter().map(|&(key, value)| (NSString::from_str(key), value)).unzip();
    NSDictionary::from_slices(&keys.iter().map(|key| &**key).collect::<Vec<_>>(), &values)
}

impl Handles {
    fn new(folder: &Lease, key: &str) -> Result<Self> {
        pool::call(DESCRIBE, || {
            let url = NSURL::fileURLWithPath(&NSString::from_str(&folder.path().to_string_lossy()));
            // SAFETY: the classes are verified, and a pool is in place.
            let (client, model) =
                unsafe { (Client::shared(), ClientModel::at(&url, &NSString::from_str(key))) };
            Ok(Self {
                client: Kept::new(client.ok_or_else(|| missing("connection"))?),
                model: Kept::new(model.ok_or_else(|| missing("model"))?),
            })
        })
    }

    fn is_compiled(&self) -> Result<bool> {
        // SAFETY: the class is verified, and a pool is in place.
        pool::call("look for the compiled program", || Ok(unsafe { self.client.is_compiled(&self.model) }))
    }

    /// An entry that stays costs only disk space, so a failure is not reported.
    fn purge(&self) {
        let _ = pool::call("discard the compiled program", || {
            // SAFETY: the class is verified, and a pool is in place.
            unsafe { self.client.purge(&self.model) };
            Ok(())
        });
    }

    fn compile(&self) -> Result<()> {
        attempt(COMPILE, |error| {
            let [kind, file] = ["kANEFModelMIL", "model.mil"].map(NSString::from_str);
            let options = dictionary(&[("kANEFModelType", &kind), ("kANEFNetPlistFilenameKey", &file)]);
            // SAFETY: the class is verified, and a pool is in place.
            unsafe { self.client.compile(&self.model, &options, QOS, error) }
        })
    }

    /// Gives the options to evaluate with.
    fn load(&self, with_counters: bool) -> Result<Kept<CallOptions>> {
        let options = pool::call(LOAD, || {
            let mask = NSNumber::new_i32(STATISTICS_MASK);
            let mut entries = Vec::new();
            if with_counters {
                entries.push(("kANEFPerformanceStatsMask", &**mask as &AnyObject));
            }
            Ok(Kept::new(dictionary(&entries)))
        })?;
        // SAFETY: the class is verified, and a pool is in place.
        attempt(LOAD, |error| unsafe { self.client.load(&self.model, &options, QOS, error) })?;
        Ok(options)
    }
}

impl Resident for Program {
    fn attributes(&self) -> Option<Retained<AnyObject>> {
        // SAFETY: the class is verified, and a pool is in place.
        unsafe { self.handles.model.attributes() }
    }

    unsafe fn queue_depth(&self) -> i8 {
        // SAFETY: the caller knows that the method is there.
        unsafe { self.handles.model.queue_depth() }
    }

    unsafe fn evaluate(&self, request: &RequestObject, error: ErrorSlot) -> bool {
        // SAFETY: the class is verified, the model is loaded, and the caller holds the surfaces.
        unsafe { self.handles.client.evaluate(&self.handles.model, &self.options, request, QOS, error) }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let Handles { client, model } = &self.handles;
        // SAFETY: the class is verified, the model is loaded, and every evaluation holds it alive.
        let _ = attempt("unload the program", |error| unsafe {
            client.unload(model, &dictionary(&[]), QOS, error)
        });
        if self.recipe.purges() {
            self.handles.purge();
        }
    }
}

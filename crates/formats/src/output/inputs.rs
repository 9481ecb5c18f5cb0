//! What a call reads, which it must therefore not write.
//!
//! The paths that a caller names are only some of those. A model brings weight files, external data or a folder in
//! the hub's cache, and only its reader knows of them. So every reader reports its files here.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::rc::{Rc, Weak};

use anekit_mil::{Result, bail};

thread_local! {
    static WATCHERS: RefCell<Vec<Weak<RefCell<Vec<Input>>>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
struct Input {
    path: PathBuf,
    /// Its device and inode, which hold through links of both kinds and through any spelling of the path.
    identity: (u64, u64),
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// The files and folders that this thread reads for as long as the value lives.
pub struct Inputs(Rc<RefCell<Vec<Input>>>);

impl Inputs {
    /// Starts with the `named` paths that exist, and with the inputs of any call that this one is part of.
    pub fn watch(named: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let inputs = WATCHERS.with_borrow_mut(|watchers| {
            watchers.retain(|watcher| watcher.strong_count() > 0);
            let outer = watchers.last().and_then(Weak::upgrade);
            let inputs = Rc::new(RefCell::new(outer.map_or_else(Vec::new, |outer| outer.borrow().clone())));
            watchers.push(Rc::downgrade(&inputs));
            inputs
        });
        for path in named.into_iter() {
            note_input(path.as_ref());
        }
        Self(inputs)
    }

    /// The input that `path` is or links to.
    fn find(&self, path: &Path) -> Option<PathBuf> {
        let wanted = identity(&path.metadata().ok()?);
        self.0.borrow().iter().find(|input| input.identity == wanted).map(|input| input.path.clone())
    }

    pub(super) fn refuse_same(&self, path: &Path, setting: &dyn Display) -> Result<()> {
        let Some(input) = self.find(&resolve(path)) else { return Ok(()) };
        bail!(
            "writing {} would replace {}, which is an input; choose another {setting}",
            path.display(),
            input.display()
        )
    }

    pub(super) fn refuse_inside(&self, path: &Path, setting: &dyn Display) -> Result<()> {
        // If the path is a link, both the link and what it leads to count.
        let places = [resolve(path), resolve(path.parent().unwrap_or(path))];
        let places = if path.is_symlink() { &places[..] } else { &places[..1] };
        let Some(input) =
            places.iter().flat_map(|place| place.ancestors()).find_map(|above| self.find(above))
        else {
            return Ok(());
        };
        bail!(
            "{} lies inside {}, which is an input; choose another {setting}",
            path.display(),
            input.display()
        )
    }
}

/// Tells every call in progress on this thread that it reads `path`.
pub fn note_input(path: &Path) {
    WATCHERS.with_borrow(|watchers| {
        for inputs in watchers.iter().filter_map(Weak::upgrade) {
            // Writing takes nothing away from a terminal or a pipe.
            if let Ok(metadata) = path.metadata()
                && (metadata.is_file() || metadata.is_dir())
            {
                inputs.borrow_mut().push(Input { path: path.into(), identity: identity(&metadata) });
            }
        }
    });
}

/// Where a path leads, or would lead once its folders were made.
pub(super) fn resolve(path: &Path) -> PathBuf {
    let mut place = std::env::current_dir().unwrap_or_default();
    for part in path.components() {
        if part == Component::ParentDir {
            place.pop();
        } else {
            place.push(part);
        }
        place = place.canonicalize().unwrap_or(place);
    }
    place
}

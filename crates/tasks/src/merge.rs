//! Merging an adapter into its model.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anekit_formats::output::{Folder, Inputs, Kind, Names};
use anekit_mil::{Setting, bail, ensure};
use anekit_models::{Wanted, write_merged};
use anekit_runtime::folder;

use crate::manifest::Manifest;
use crate::names::{
    ADAPTER, AS_IS, CONTEXT, DRAFT, FUNCTION, LAYERS_PER_PROGRAM, SAMPLES, SEED, SHAPE, WEIGHTS,
};
use crate::{Options, Result, Weights, source};

const MERGED: Kind = Kind { name: "a merged model", setting: &Setting::new("destination"), own_files };
const MANIFEST: Manifest = Manifest { file: "anekit-merge.json", format: "anekit-merge" };

/// Adds a LoRA adapter into the weights of a language model or a text encoder, and writes a Hugging Face folder.
///
/// It gives the number of matrices that changed. Those are written in fp32, and the other tensors as they are stored,
/// unless [`Weights::Fp16`] asks for all in fp16. `destination` must be new, empty or an earlier result, of which only the
/// files that anekit wrote are replaced.
///
/// ```no_run
/// anekit::merge("HuggingFaceTB/SmolLM2-135M-Instruct", "adapter", "merged", &anekit::Options::new())?;
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn merge(
    model: impl AsRef<Path>,
    adapter: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    options: &Options,
) -> Result<usize> {
    write_folder(model.as_ref(), adapter.as_ref(), destination.as_ref(), options)
}

fn write_folder(model: &Path, adapter: &Path, destination: &Path, options: &Options) -> Result<usize> {
    options.validate()?;
    let inapplicable = [AS_IS, CONTEXT, DRAFT, FUNCTION, LAYERS_PER_PROGRAM, SAMPLES, SEED, SHAPE];
    if let Some(setting) = options.given(&inapplicable) {
        bail!("{setting} does not apply to merging");
    }
    ensure!(
        options.adapter.is_none(),
        "the adapter to merge is an argument; drop {ADAPTER} from the options"
    );
    ensure!(
        matches!(options.weights, Weights::Stored | Weights::Fp16),
        "a Hugging Face folder cannot hold weights in {}; merge without {WEIGHTS}, and give that when the result is \
         loaded or compiled",
        options.weights
    );
    ensure!(
        !model.join(folder::MANIFEST).is_file(),
        "{} is a compiled folder, which cannot take an adapter; give the original model",
        model.display()
    );
    let inputs = Inputs::watch([model, adapter]);
    let mut output = Folder::claim(destination, &MERGED, &inputs)?;
    let base = source::locate(model, Wanted::Any, options)?;
    let mut draft = output.draft()?;
    let changed = write_merged(&base, adapter, options.weights == Weights::Fp16, &mut draft)?;
    draft.write(MANIFEST.file, &MANIFEST.listing(draft.names().clone()))?;
    output.refuse_inputs(&inputs)?;
    output.replace(draft)?;
    Ok(changed)
}

fn own_files(folder: &Path) -> Option<Names> {
    let path = Some(folder.join(MANIFEST.file)).filter(|path| path.is_file())?;
    MANIFEST.read(BufReader::new(File::open(path).ok()?))
}

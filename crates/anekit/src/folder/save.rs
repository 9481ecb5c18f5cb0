//! Writes a compiled folder.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anekit_compiler::Plan;
use anekit_formats::output::{Draft, Folder, Kind, Names};
use anekit_mil::{Bytes, Function, Program, Result, blob, invalid, text};
use anekit_models::{TEXT_FILES, TOKENIZER_FILE, files};

use super::checksums::Checksums;
use super::{FORMAT, HOST_GRAPH, HOST_WEIGHTS, Limits, MANIFEST, Manifest, VERSION, program_files};
use crate::source::Source;

pub const COMPILED: Kind = Kind { name: "a compiled model", flag: "--output", own_files };

/// No plan comes near this, and a manifest that claims more is not to be believed.
const MOST_PROGRAMS: u64 = 1 << 16;

fn own_files(folder: &Path) -> Option<Names> {
    let path = Some(folder.join(MANIFEST)).filter(|path| path.is_file())?;
    let manifest: serde_json::Value = serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()?;
    if manifest["format"] != FORMAT || manifest["version"] != VERSION {
        return None;
    }
    let mut names = Names::from([MANIFEST.into()]);
    if let Some(listed) = manifest["files"].as_object() {
        names.extend(listed.keys().cloned());
        return Some(names);
    }
    // An older folder has no list, but its files follow from the plan.
    let programs = manifest["programs"].as_u64().filter(|&count| count <= MOST_PROGRAMS)?;
    names.extend((0..programs as usize).flat_map(program_files));
    names.extend([HOST_GRAPH, HOST_WEIGHTS].map(String::from));
    if !manifest["language"].is_null() || !manifest["interface"]["text"].is_null() {
        names.extend(TEXT_FILES.iter().map(|name| name.to_string()));
    }
    Some(names)
}

struct Writer {
    draft: Draft,
    checksums: Checksums,
}

impl Writer {
    fn write(&mut self, name: &str, content: &Bytes) -> Result<()> {
        let digest = content.digest();
        // Prefill and decode have the same weights, which need only be on disk once.
        let twin = self.checksums.iter().find(|(_, other)| other.as_ref() == Some(&digest));
        match twin {
            Some((twin, _)) if name.ends_with(".bin") => self.draft.copy(name, twin)?,
            _ => self.draft.write(name, content)?,
        }
        self.checksums.insert(name.into(), Some(digest));
        Ok(())
    }

    /// The weights are bound to the tokenizer. The other files are settings, which people change on purpose.
    fn copy_text_files(&mut self, from: &Path) -> Result<()> {
        for &name in TEXT_FILES.iter().filter(|name| from.join(name).is_file()) {
            let content = files::map(&from.join(name))?;
            self.draft.write(name, &content)?;
            self.checksums.insert(name.into(), (name == TOKENIZER_FILE).then(|| content.digest()));
        }
        Ok(())
    }
}

/// Makes the files that are to replace those of `folder`.
pub fn draft(folder: &mut Folder, portable: Vec<Function>, source: &Source, plan: &Plan) -> Result<Draft> {
    let mut writer = Writer { draft: folder.draft()?, checksums: Checksums::new() };
    for (index, program) in plan.programs.iter().enumerate() {
        let [text, weights] = program_files(index);
        writer.write(&text, &Bytes::new(program.text.clone()))?;
        writer.write(&weights, &program.weights)?;
    }
    let mut host = Program::new(portable.into_iter().chain(plan.host_functions.iter().cloned()).collect());
    let weights = blob::store(&mut host, "weights.bin", |tensor| tensor.count() > 16);
    writer.write(HOST_WEIGHTS, &weights)?;
    writer.write(HOST_GRAPH, &Bytes::new(text::print(&host)))?;
    if let Some(from) = &source.text_folder {
        writer.copy_text_files(from)?;
    }

    let Writer { mut draft, checksums } = writer;
    let language = source.language.as_ref();
    let manifest = Manifest {
        format: FORMAT.into(),
        version: VERSION,
        chip: plan.chip,
        language: language
            .map(|language| Limits { context: language.context, max_context: language.max_context }),
        interface: language.is_none().then(|| source.interface.clone()),
        programs: plan.programs.len(),
        host_functions: plan.host_functions.len(),
        files: checksums,
        entries: plan.entries.clone(),
    };
    let json =
        serde_json::to_vec_pretty(&manifest).map_err(|error| invalid!("cannot store the plan: {error}"))?;
    draft.write(MANIFEST, &json)?;
    Ok(draft)
}

//! Writes a compiled folder.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use anekit_formats::output::{Draft, Folder, Kind, Names};
use anekit_mil::blob::{self, BlobWriter};
use anekit_mil::{Bytes, Function, Literal, Program, Result, Tensor, invalid, text};
use serde::Serialize;

use super::checksums::Checksums;
use super::{
    Contents, FORMAT, HOST_GRAPH, HOST_WEIGHTS, MANIFEST, Manifest, STEP_WEIGHTS, TRACES, VERSION, is_known,
    program_files,
};
use crate::cache::is_weight;

pub const COMPILED: Kind = Kind { name: "a compiled model", setting: &crate::names::DESTINATION, own_files };

/// No plan comes near this, and a manifest that claims more is not to be believed.
const MOST_PROGRAMS: u64 = 1 << 16;

/// What a folder without a list of its files may have copied from a model that reads text.
const UNLISTED_TEXT_FILES: [&str; 6] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

/// A file that is copied as it is: a tokenizer, the settings that go with one, or a model that runs in stages.
pub struct TextFile {
    pub name: &'static str,
    pub content: Bytes,
    /// People change it on purpose, so it has no checksum.
    pub is_editable: bool,
}

fn own_files(folder: &Path) -> Option<Names> {
    let path = Some(folder.join(MANIFEST)).filter(|path| path.is_file())?;
    let manifest: serde_json::Value = serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()?;
    if manifest["format"] != FORMAT || !is_known(&manifest["version"]) {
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
        names.extend(UNLISTED_TEXT_FILES.map(String::from));
    }
    Some(names)
}

/// Hashes what is written to a file.
struct Hashing<'a> {
    file: &'a mut dyn Write,
    hasher: &'a mut blake3::Hasher,
}

impl Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Makes the files that are to replace those of a folder.
pub struct Writer {
    draft: Draft,
    checksums: Checksums,
}

impl Writer {
    pub fn new(folder: &mut Folder) -> Result<Self> {
        Ok(Self { draft: folder.draft()?, checksums: Checksums::new() })
    }

    /// Writes the weights of the portable functions. They are half of a folder, and need not wait for its plan.
    pub fn write_portable_weights(&mut self, portable: &Program) -> Result<()> {
        self.write_blobs(
            HOST_WEIGHTS,
            &blob::gather(&mut portable.clone(), beside_graph(HOST_WEIGHTS), is_weight),
        )
    }

    /// Writes all the rest.
    pub fn finish(mut self, contents: &Contents<impl Serialize>, text_files: &[TextFile]) -> Result<Draft> {
        let plan = &contents.plan;
        for (index, program) in plan.programs.iter().enumerate() {
            let [text, weights] = program_files(index);
            self.write(&text, &Bytes::new(program.text.clone()))?;
            self.write(&weights, &program.weights)?;
        }
        self.write_host_graph(&contents.program, &plan.host_functions)?;
        let traces = serde_json::to_vec(&plan.traces().collect::<Vec<_>>()).map_err(unstorable)?;
        self.write(TRACES, &Bytes::new(traces))?;
        for file in text_files {
            self.copy(file)?;
        }

        let Self { mut draft, checksums } = self;
        let manifest = Manifest {
            format: FORMAT.into(),
            version: VERSION,
            chip: plan.chip,
            language: contents.language,
            interface: contents.interface.as_ref(),
            programs: plan.programs.len(),
            host_functions: plan.host_functions.len(),
            files: checksums,
            entries: plan.entries.clone(),
            speech: contents.is_speech,
            as_written: plan.is_as_written,
        };
        draft.write(MANIFEST, &serde_json::to_vec_pretty(&manifest).map_err(unstorable)?)?;
        Ok(draft)
    }

    fn write_host_graph(&mut self, portable: &Program, steps: &[Function]) -> Result<()> {
        let identity = |literal: &mut Literal| match literal {
            Literal::Tensor(tensor) => Some(tensor.identity()),
            _ => None,
        };
        let written: HashSet<_> =
            blob::literals(&mut portable.clone()).into_iter().filter_map(identity).collect();
        let is_written = |tensor: &Tensor| is_weight(tensor) && written.contains(&tensor.identity());
        // The portable functions come first, so their weights get the offsets that they were written at.
        let mut host = Program::new([&portable.functions[..], steps].concat());
        blob::gather(&mut host, beside_graph(HOST_WEIGHTS), is_written);
        let others = blob::gather(&mut host, beside_graph(STEP_WEIGHTS), is_weight);
        if !others.is_empty() {
            self.write_blobs(STEP_WEIGHTS, &others)?;
        }
        self.write(HOST_GRAPH, &Bytes::new(text::print(&host)))
    }

    fn write(&mut self, name: &str, content: &Bytes) -> Result<()> {
        let digest = content.digest();
        // Separate programs may have the same weights, which need only be on disk once.
        let twin = self.checksums.iter().find(|(_, other)| other.as_ref() == Some(&digest));
        match twin {
            Some((twin, _)) if name.ends_with(".bin") => self.draft.copy(name, twin)?,
            _ => self.draft.fill(name, |file| content.stream(|piece| file.write_all(piece)))?,
        }
        self.checksums.insert(name.into(), Some(digest));
        Ok(())
    }

    /// The file is never whole in memory.
    fn write_blobs(&mut self, name: &str, blobs: &BlobWriter) -> Result<()> {
        let mut hasher = blake3::Hasher::new();
        self.draft.fill(name, |file| blobs.write(&mut Hashing { file, hasher: &mut hasher }))?;
        self.checksums.insert(name.into(), Some(hasher.finalize().to_hex().to_string()));
        Ok(())
    }

    fn copy(&mut self, file: &TextFile) -> Result<()> {
        self.draft.write(file.name, &file.content)?;
        let checksum = if file.is_editable { None } else { Some(file.content.digest()) };
        self.checksums.insert(file.name.into(), checksum);
        Ok(())
    }
}

/// A file of the host's, as its graph names it.
fn beside_graph(name: &str) -> &str {
    name.trim_start_matches("host/")
}

fn unstorable(error: serde_json::Error) -> anekit_mil::Error {
    invalid!("cannot store the plan: {error}")
}

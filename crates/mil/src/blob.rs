//! Weight files (MILBlob storage, version 2).
//!
//! A 64-byte header holds the number of blobs and the version. Each blob is a 64-byte record, on a
//! multiple of 64, followed by its data. We write exactly that. We read by offset alone, because other
//! writers get the count and the alignment wrong.

use std::collections::HashMap;

use crate::{
    BlobRef, Block, Bytes, Context, DType, Literal, Program, Result, Tensor, TensorType, ensure, invalid,
};

const RECORD: usize = 64;
const VERSION: u32 = 2;
const SENTINEL: u32 = 0xDEAD_BEEF;

/// Stands for the folder that holds the program's text.
pub const MODEL_PATH: &str = "@model_path/";
/// Where a program for the engine keeps its weights, relative to its folder.
pub const WEIGHT_FILE: &str = "weights/weight.bin";

pub struct BlobWriter {
    bytes: Vec<u8>,
    count: u32,
}

impl Default for BlobWriter {
    fn default() -> Self {
        Self { bytes: vec![0; RECORD], count: 0 }
    }
}

impl BlobWriter {
    /// Appends a tensor and returns its record's offset, or `None` if a blob cannot hold its type.
    pub fn push(&mut self, tensor: &Tensor) -> Option<u64> {
        let code = tensor.dtype().blob_code()?;
        let (offset, length) = (self.bytes.len().next_multiple_of(RECORD), tensor.bytes().len());
        let unused_bits = length * 8 - tensor.count() * tensor.dtype().bits();
        self.bytes.resize(offset, 0);
        self.bytes.extend([SENTINEL, code].map(u32::to_le_bytes).as_flattened());
        let fields = [length, offset + RECORD, unused_bits].map(|field| (field as u64).to_le_bytes());
        self.bytes.extend(fields.as_flattened());
        self.bytes.resize(offset + RECORD, 0);
        self.bytes.extend_from_slice(tensor.bytes());
        self.count += 1;
        Some(offset as u64)
    }

    pub fn finish(mut self) -> Bytes {
        self.bytes[..8].copy_from_slice([self.count, VERSION].map(u32::to_le_bytes).as_flattened());
        Bytes::new(self.bytes)
    }
}

/// Reads the blob whose record is at `offset`, which must hold a tensor of type `ty`.
pub fn read(file: &Bytes, offset: u64, ty: &TensorType) -> Result<Tensor> {
    let window = |start: u64, length: usize| {
        file.window(usize::try_from(start).unwrap_or(usize::MAX), length).ok_or_else(|| {
            let end = start.saturating_add(length as u64);
            invalid!("the file is truncated: it has {} bytes and needs {end}; restore it", file.len())
        })
    };
    let record = window(offset, RECORD)?;
    let word = |at: usize| bytemuck::pod_read_unaligned::<u32>(&record[at..at + 4]);
    let long = |at: usize| bytemuck::pod_read_unaligned::<u64>(&record[at..at + 8]);
    ensure!(
        word(0) == SENTINEL,
        "no blob starts at offset {offset}; an offset names the 64-byte record (64 for the first), not the data (R-BLOB-OFFSET)"
    );
    let (code, length, position) = (word(4), long(8), long(16));
    let stored = DType::ALL.iter().find(|dtype| dtype.blob_code() == Some(code));
    ensure!(
        stored == Some(&ty.dtype),
        "the blob at offset {offset} holds {}, but the program declares {ty}",
        stored.map_or(format!("unknown type {code}"), ToString::to_string)
    );
    let needed = ty.dtype.bytes(ty.count());
    ensure!(
        length == needed as u64,
        "the blob at offset {offset} has {length} bytes, but {ty} takes {needed} (R-BLOB-HEADER)"
    );
    ensure!(
        position >= offset + RECORD as u64,
        "the blob at offset {offset} places its data at {position}, before the end of its own record (R-BLOB-HEADER)"
    );
    Tensor::from_bytes(ty.clone(), window(position, needed)?)
}

/// Replaces every `BLOBFILE` by its tensor. `open` gets each file's path within the model's folder, once.
pub fn load(program: &mut Program, mut open: impl FnMut(&str) -> Result<Bytes>) -> Result<()> {
    let mut files: HashMap<String, Bytes> = HashMap::new();
    for literal in literals(program) {
        let Literal::Blob(blob) = literal else { continue };
        let path = relative_path(&blob.path)?;
        if !files.contains_key(path) {
            files.insert(path.into(), open(path)?);
        }
        *literal = Literal::Tensor(read(&files[path], blob.offset, &blob.ty).at(|| path)?);
    }
    Ok(())
}

fn relative_path(path: &str) -> Result<&str> {
    let inside =
        |relative: &&str| !relative.starts_with('/') && relative.split(['/', '\\']).all(|part| part != "..");
    path.strip_prefix(MODEL_PATH).filter(inside).ok_or_else(|| {
        invalid!("the weight file {path:?} is outside the model's folder; write it as \"{MODEL_PATH}...\", without `..`")
    })
}

/// Moves the tensors that `belongs` picks into one weight file, to be saved at `path` in the model's folder.
pub fn store(program: &mut Program, path: &str, belongs: impl Fn(&Tensor) -> bool) -> Bytes {
    let mut writer = BlobWriter::default();
    // Holding each tensor keeps its address from being reused as another's identity.
    let mut stored = HashMap::new();
    for literal in literals(program) {
        let Literal::Tensor(tensor) = literal else { continue };
        if !belongs(tensor) {
            continue;
        }
        let (offset, _) =
            stored.entry(tensor.identity()).or_insert_with(|| (writer.push(tensor), tensor.clone()));
        if let Some(offset) = *offset {
            *literal = Literal::Blob(BlobRef {
                ty: tensor.ty().clone(),
                path: format!("{MODEL_PATH}{path}"),
                offset,
            });
        }
    }
    writer.finish()
}

fn literals(program: &mut Program) -> Vec<&mut Literal> {
    fn in_block<'a>(block: &'a mut Block, found: &mut Vec<&'a mut Literal>) {
        for op in &mut block.ops {
            found.extend(op.attributes.iter_mut().map(|(_, literal)| literal));
            op.blocks.iter_mut().for_each(|inner| in_block(inner, found));
        }
    }
    let mut found = Vec::new();
    for function in &mut program.functions {
        found.extend(function.values.iter_mut().filter_map(|value| value.constant.as_mut()));
        in_block(&mut function.body, &mut found);
    }
    found
}

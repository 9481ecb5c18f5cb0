//! Weight files (MILBlob storage, version 2).
//!
//! A 64-byte header holds the number of blobs and the version. Each blob is a 64-byte record, on a
//! multiple of 64, followed by its data. We write exactly that. We read by offset alone, because other
//! writers get the count and the alignment wrong.

use std::collections::HashMap;
use std::io::{self, Write};

use crate::{
    BlobRef, Block, Bytes, Context, DType, Defect, Error, Literal, Place, Program, Result, Tensor,
    TensorType, ensure, invalid, spool,
};

const RECORD: usize = 64;
const VERSION: u32 = 2;
const SENTINEL: u32 = 0xDEAD_BEEF;

/// Stands for the folder that holds the program's text.
pub const MODEL_PATH: &str = "@model_path/";
/// Where a program for the engine keeps its weights, relative to its folder.
pub const WEIGHT_FILE: &str = "weights/weight.bin";

/// Where the blobs of a file go, which follows from their types alone.
pub struct Layout {
    end: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self { end: RECORD }
    }
}

impl Layout {
    /// The offset of the next blob's record.
    pub fn place(&mut self, ty: &TensorType) -> u64 {
        let offset = self.end.next_multiple_of(RECORD);
        self.end = offset + RECORD + ty.dtype.bytes(ty.count());
        offset as u64
    }
}

pub fn can_hold(dtype: DType) -> bool {
    dtype.blob_code().is_some()
}

/// Writes a file of tensors that a blob [can hold](can_hold), of which only one need exist at a time.
pub fn write(tensors: impl ExactSizeIterator<Item = Tensor>, file: &mut dyn Write) -> io::Result<()> {
    let mut header = [0; RECORD];
    header[..8].copy_from_slice([tensors.len() as u32, VERSION].map(u32::to_le_bytes).as_flattened());
    file.write_all(&header)?;
    let mut layout = Layout::default();
    for tensor in tensors {
        let end = layout.end;
        let offset = layout.place(tensor.ty()) as usize;
        let code = tensor.dtype().blob_code().expect("a blob can hold the type");
        let length = tensor.bytes().len();
        let unused_bits = length * 8 - tensor.count() * tensor.dtype().bits();
        let fields = [length, offset + RECORD, unused_bits].map(|field| (field as u64).to_le_bytes());
        let mut record = [0; RECORD];
        record[..8].copy_from_slice([SENTINEL, code].map(u32::to_le_bytes).as_flattened());
        record[8..32].copy_from_slice(fields.as_flattened());
        file.write_all(&[0; RECORD][..offset - end])?;
        file.write_all(&record)?;
        tensor.bytes().stream(|piece| file.write_all(piece))?;
    }
    Ok(())
}

/// Gathers the tensors of a file.
#[derive(Default)]
pub struct BlobWriter {
    layout: Layout,
    tensors: Vec<Tensor>,
}

impl BlobWriter {
    /// Appends a tensor and returns its record's offset, or `None` if a blob cannot hold its type.
    pub fn push(&mut self, tensor: &Tensor) -> Option<u64> {
        if !can_hold(tensor.dtype()) {
            return None;
        }
        self.tensors.push(tensor.clone());
        Some(self.layout.place(tensor.ty()))
    }

    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    pub fn write(&self, file: &mut dyn Write) -> io::Result<()> {
        write(self.tensors.iter().cloned(), file)
    }

    /// The file, in memory.
    pub fn finish(self) -> Bytes {
        let mut bytes = Vec::with_capacity(self.layout.end);
        self.write(&mut bytes).expect("a vector takes any bytes");
        Bytes::new(bytes)
    }

    /// The file, [spooled](spool) if it is large.
    pub fn spool(self) -> Result<Bytes> {
        spool(self.layout.end, |file| self.write(file))
    }
}

/// The record before a blob's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// Where the record is, which is what `BLOBFILE` names.
    pub offset: u64,
    code: u32,
    /// The data's length in bytes.
    pub length: u64,
    position: u64,
    unused_bits: u64,
}

fn window(file: &Bytes, start: u64, length: u64) -> Result<Bytes> {
    let [first, count] = [start, length].map(|number| usize::try_from(number).unwrap_or(usize::MAX));
    file.window(first, count).ok_or_else(|| {
        invalid!(
            "the file is truncated: it has {} bytes and needs {}; restore it",
            file.len(),
            start.saturating_add(length)
        )
    })
}

fn word_at(file: &[u8], at: u64) -> Option<u32> {
    file.get(usize::try_from(at).ok()?..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn malformed(defect: Defect, offset: u64, message: String) -> Error {
    let place = Place { blob: Some(offset), complaint: message.as_str().into(), ..Place::default() };
    Error::input(message).with_defect(defect).with_place(place)
}

impl Record {
    fn at(file: &Bytes, offset: u64) -> Result<Self> {
        let record = window(file, offset, RECORD as u64)?;
        let long = |at: usize| bytemuck::pod_read_unaligned::<u64>(&record[at..at + 8]);
        if long(0) as u32 != SENTINEL {
            let message = format!(
                "no blob starts at offset {offset}; an offset names the 64-byte record (64 for the first), not the data"
            );
            return Err(malformed(Defect::BlobOffset, offset, message));
        }
        Ok(Self {
            offset,
            code: (long(0) >> 32) as u32,
            length: long(8),
            position: long(16),
            unused_bits: long(24),
        })
    }

    pub fn dtype(&self) -> Option<DType> {
        DType::ALL.iter().copied().find(|dtype| dtype.blob_code() == Some(self.code))
    }

    pub fn type_name(&self) -> String {
        self.dtype().map_or(format!("unknown type {}", self.code), |dtype| dtype.to_string())
    }

    /// How many elements the blob holds. Older writers leave garbage where narrow types count their unused bits.
    pub fn elements(&self) -> Option<u64> {
        let bits = self.dtype()?.bits() as u64;
        let unused = if bits < 8 { self.unused_bits.min(7) } else { 0 };
        Some(self.length.saturating_mul(8).saturating_sub(unused) / bits)
    }

    pub fn data(&self, file: &Bytes) -> Result<Bytes> {
        let Self { offset, position, length, .. } = *self;
        if position < offset + RECORD as u64 {
            let message = format!(
                "the blob at offset {offset} places its data at {position}, before the end of its own record"
            );
            return Err(malformed(Defect::BlobHeader, offset, message));
        }
        window(file, position, length)
    }
}

/// Whether a file starts as a weight file does.
pub fn recognises(file: &[u8]) -> bool {
    word_at(file, 4) == Some(VERSION) && file.iter().skip(8).take(RECORD - 8).all(|&byte| byte == 0)
}

/// Every blob of a file. They are found by following the records, aligned or not, whatever the header counts.
pub fn list(file: &Bytes) -> Result<Vec<Record>> {
    ensure!(recognises(&window(file, 0, RECORD as u64)?), "this is not a weight file of version {VERSION}");
    let mut records = Vec::new();
    let mut end = RECORD as u64;
    while file[end as usize..].iter().any(|&byte| byte != 0) {
        let offset =
            if word_at(file, end) == Some(SENTINEL) { end } else { end.next_multiple_of(RECORD as u64) };
        let record = Record::at(file, offset)?;
        end = record.data(file).map(|_| record.position + record.length)?;
        records.push(record);
    }
    let counted = word_at(file, 0).unwrap_or(0) as usize;
    ensure!(
        records.len() >= counted,
        "the file is truncated: it has {} of its {counted} blobs; restore it",
        records.len()
    );
    Ok(records)
}

/// Reads the blob whose record is at `offset`, which must hold a tensor of type `ty`.
pub fn read(file: &Bytes, offset: u64, ty: &TensorType) -> Result<Tensor> {
    let record = Record::at(file, offset)?;
    ensure!(
        record.dtype() == Some(ty.dtype),
        "the blob at offset {offset} holds {}, but the program declares {ty}",
        record.type_name()
    );
    let length = record.length;
    let needed = ty.dtype.bytes(ty.count());
    if length != needed as u64 {
        let message = format!("the blob at offset {offset} has {length} bytes, but {ty} takes {needed}");
        return Err(malformed(Defect::BlobHeader, offset, message));
    }
    Tensor::from_bytes(ty.clone(), record.data(file)?)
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

/// A weight file's path within the model's folder, refusing one that leads out of it.
pub fn relative_path(path: &str) -> Result<&str> {
    let inside =
        |relative: &&str| !relative.starts_with('/') && relative.split(['/', '\\']).all(|part| part != "..");
    path.strip_prefix(MODEL_PATH).filter(inside).ok_or_else(|| {
        invalid!("the weight file {path:?} is outside the model's folder; write it as \"{MODEL_PATH}...\", without `..`")
    })
}

/// Moves the tensors that `belongs` picks into one weight file, to be saved at `path` in the model's folder.
pub fn store(program: &mut Program, path: &str, belongs: impl Fn(&Tensor) -> bool) -> Bytes {
    gather(program, path, belongs).finish()
}

/// As [`store`], but the file is yet to be written.
pub fn gather(program: &mut Program, path: &str, belongs: impl Fn(&Tensor) -> bool) -> BlobWriter {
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
    writer
}

/// Every literal of a program that can be a weight.
pub fn literals(program: &mut Program) -> Vec<&mut Literal> {
    fn in_block<'a>(block: &'a mut Block, found: &mut Vec<&'a mut Literal>) {
        for op in &mut block.ops {
            found.extend(op.attributes.iter_mut().map(|(_, literal)| literal));
            for inner in op.blocks.iter_mut() {
                in_block(inner, found);
            }
        }
    }
    let mut found = Vec::new();
    for function in &mut program.functions {
        found.extend(function.values.iter_mut().filter_map(|value| value.constant.as_mut()));
        in_block(&mut function.body, &mut found);
    }
    found
}

//! numpy's `.npy` and `.npz` files.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use anekit::{DType, Tensor};
use anekit_formats::{files, output};

use crate::failure::{Failure, Outcome};

/// numpy's code for each type, without the byte order.
const TYPES: [(&str, DType, usize); 12] = [
    ("b1", DType::Bool, 1),
    ("f2", DType::Fp16, 2),
    ("f4", DType::Fp32, 4),
    ("f8", DType::Fp64, 8),
    ("i1", DType::Int8, 1),
    ("i2", DType::Int16, 2),
    ("i4", DType::Int32, 4),
    ("i8", DType::Int64, 8),
    ("u1", DType::UInt8, 1),
    ("u2", DType::UInt16, 2),
    ("u4", DType::UInt32, 4),
    ("u8", DType::UInt64, 8),
];
/// The largest array that is read, however small its compressed form.
const MOST_BYTES: usize = 4 << 30;
const MAGIC: &[u8] = b"\x93NUMPY";
/// numpy's own limit.
const MOST_HEADER_BYTES: u32 = 10_000;

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Input(format!("cannot read {}: {error}", path.display()))
}

pub fn read_npy(path: &Path) -> Outcome<Tensor> {
    read_array(BufReader::new(files::open(path)?)).map_err(unreadable(path))
}

pub fn read_npz(path: &Path) -> Outcome<Vec<(String, Tensor)>> {
    let file = files::open(path)?;
    let read = || {
        let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(|error| {
            io::Error::other(format!(
                "it is not a whole .npz file ({error}); for one array, write NAME=FILE.npy"
            ))
        })?;
        let mut arrays = Vec::new();
        for index in 0..archive.len() {
            let member = archive.by_index(index)?;
            let name = String::from_utf8_lossy(member.name_raw()).trim_end_matches(".npy").to_string();
            let array = read_array(member).map_err(|error| io::Error::other(format!("`{name}`: {error}")))?;
            arrays.push((name, array));
        }
        Ok(arrays)
    };
    read().map_err(unreadable(path))
}

/// What precedes an array's elements.
struct Header {
    /// The byte order and the type, such as `<f4`.
    code: String,
    is_column_major: bool,
    shape: Vec<usize>,
}

impl Header {
    fn read(reader: &mut impl Read) -> io::Result<Self> {
        let mut start = [0; 8];
        reader.read_exact(&mut start)?;
        let mut length = [0; 4];
        match start.strip_prefix(MAGIC) {
            Some([1, _]) => reader.read_exact(&mut length[..2])?,
            Some([2 | 3, _]) => reader.read_exact(&mut length)?,
            Some(_) => return Err(io::Error::other("its version is unknown")),
            None => return Err(io::Error::other("it does not start like one")),
        }
        let mut text = vec![0; u32::from_le_bytes(length).min(MOST_HEADER_BYTES + 1) as usize];
        if text.len() > MOST_HEADER_BYTES as usize {
            return Err(io::Error::other("its header is too long"));
        }
        reader.read_exact(&mut text)?;
        Self::parse(&String::from_utf8_lossy(&text))
            .ok_or_else(|| io::Error::other("its header does not give one type, an order and a shape"))
    }

    /// Parses a Python dictionary such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &str) -> Option<Self> {
        let text = text.replace('"', "'").replace(char::is_whitespace, "");
        let field = |key: &str, end: &[char]| Some(text.split_once(key)?.1.split_once(end)?.0);
        // Python 2 wrote long integers as `3L`.
        let extent = |digits: &str| digits.trim_end_matches('L').parse().ok();
        Some(Self {
            code: field("'descr':'", &['\''])?.into(),
            is_column_major: match field("'fortran_order':", &[',', '}'])? {
                "True" => true,
                "False" => false,
                _ => return None,
            },
            shape: field("'shape':(", &[')'])?.split_terminator(',').map(extent).collect::<Option<_>>()?,
        })
    }
}

fn read_array(mut reader: impl Read) -> io::Result<Tensor> {
    let Header { code, is_column_major, shape } = Header::read(&mut reader).map_err(|error| {
        io::Error::other(match error.kind() {
            io::ErrorKind::UnexpectedEof => "it is truncated before the end of its header".into(),
            io::ErrorKind::Other => {
                format!("it is not a plain .npy array ({error}); save one with numpy.save")
            }
            _ => error.to_string(),
        })
    })?;
    let Some(&(_, dtype, size)) = TYPES.iter().find(|(known, ..)| code.get(1..) == Some(known)) else {
        return Err(io::Error::other(format!("its type is {code}; convert it to floats or integers")));
    };
    let length = shape
        .iter()
        .try_fold(size, |length, &extent| length.checked_mul(extent))
        .filter(|&length| length <= MOST_BYTES);
    let length =
        length.ok_or_else(|| io::Error::other(format!("its shape {shape:?} is past the limit of 4 GiB")))?;
    let mut bytes = Vec::new();
    // Asking for one byte more makes an archive check its member's checksum.
    reader.take(length as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() != length {
        let fault = if bytes.len() < length { "is truncated" } else { "has data left over" };
        return Err(io::Error::other(format!("it {fault}: {shape:?} of {dtype} takes {length} bytes")));
    }
    if code.starts_with('>') {
        bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    if is_column_major {
        bytes = row_major(&bytes, &shape, size);
    }
    Tensor::from_bytes(dtype, &shape, bytes).map_err(io::Error::other)
}

fn row_major(column_major: &[u8], shape: &[usize], size: usize) -> Vec<u8> {
    let element = |mut index: usize| {
        let source = shape.iter().rev().fold(0, |source, &extent| {
            let position = index % extent;
            index /= extent;
            source * extent + position
        });
        &column_major[source * size..][..size]
    };
    (0..column_major.len() / size).flat_map(element).copied().collect()
}

pub fn write_npz<'a>(file: &output::File, arrays: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Outcome {
    // In memory, an archive can only fail for its names.
    let pack = || {
        let mut archive = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        for (name, tensor) in arrays {
            let bytes = npy(tensor);
            let stored =
                zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
            archive.start_file(format!("{name}.npy"), stored.large_file(bytes.len() >= u32::MAX as usize))?;
            archive.write_all(&bytes)?;
        }
        io::Result::Ok(archive.finish()?.into_inner())
    };
    let packed =
        pack().map_err(|error| Failure::Input(format!("cannot write {}: {error}", file.path().display())))?;
    Ok(file.write(&packed)?)
}

fn npy(tensor: &Tensor) -> Vec<u8> {
    let Some((code, ..)) = TYPES.iter().find(|(_, dtype, _)| *dtype == tensor.dtype()) else {
        return npy(&tensor.cast(DType::Fp32));
    };
    let shape: String = tensor.shape().iter().map(|extent| format!("{extent},")).collect();
    let fields = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape})}}");
    let header = format!("{fields:width$}\n", width = (fields.len() + 11).next_multiple_of(64) - 11);
    [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), tensor.as_bytes()].concat()
}

//! numpy's `.npy` and `.npz` files.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use anekit::{DType, Tensor};
use npyz::{NpyHeader, Order};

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
/// Far more than the header of any plain array, and too little for one to nest deeply.
const MOST_HEADER_BYTES: usize = 1024;

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Input(format!("cannot read {}: {error}", path.display()))
}

pub fn read_npy(path: &Path) -> Outcome<Tensor> {
    File::open(path).and_then(|file| read_array(BufReader::new(file))).map_err(unreadable(path))
}

pub fn read_npz(path: &Path) -> Outcome<Vec<(String, Tensor)>> {
    let read = || {
        let mut archive = zip::ZipArchive::new(BufReader::new(File::open(path)?)).map_err(|error| {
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

fn read_array(mut reader: impl Read) -> io::Result<Tensor> {
    let mut start = Vec::new();
    reader.by_ref().take(MOST_HEADER_BYTES as u64).read_to_end(&mut start)?;
    let mut rest = &start[..];
    let nests_deeply =
        start.iter().take_while(|&&byte| byte != b'}').skip(12).filter(|byte| b"([{".contains(byte)).count()
            > 4;
    let header = if nests_deeply {
        Err(io::Error::other("its type is structured"))
    } else {
        NpyHeader::from_reader(&mut rest)
    };
    let header = header.map_err(|error| {
        io::Error::other(format!("it is not a plain .npy array ({error}); save one with numpy.save"))
    })?;
    let code = header.dtype().descr().replace('\'', "");
    let Some(&(_, dtype, size)) = TYPES.iter().find(|(known, ..)| code.get(1..) == Some(known)) else {
        return Err(io::Error::other(format!("its type is {code}; convert it to floats or integers")));
    };
    let shape: Vec<_> = header.shape().iter().map(|&extent| extent as usize).collect();
    let length = shape
        .iter()
        .try_fold(size, |length, &extent| length.checked_mul(extent))
        .filter(|&length| length <= MOST_BYTES);
    let length =
        length.ok_or_else(|| io::Error::other(format!("its shape {shape:?} is past the limit of 4 GiB")))?;
    let mut bytes = Vec::new();
    // Asking for one byte more makes an archive check its member's checksum.
    rest.chain(reader).take(length as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() != length {
        let fault = if bytes.len() < length { "is truncated" } else { "has data left over" };
        return Err(io::Error::other(format!("it {fault}: {shape:?} of {dtype} takes {length} bytes")));
    }
    if code.starts_with('>') {
        bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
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

/// Writes beside the destination and then moves the file there, so that it is never seen half made.
pub fn write_npz<'a>(path: &Path, arrays: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Outcome {
    let write = || {
        let staging = tempfile::tempdir_in(std::path::absolute(path)?.with_file_name(""))?;
        let mut archive = zip::ZipWriter::new(File::create(staging.path().join("new"))?);
        for (name, tensor) in arrays {
            let bytes = npy(tensor);
            let stored =
                zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
            archive.start_file(format!("{name}.npy"), stored.large_file(bytes.len() >= u32::MAX as usize))?;
            archive.write_all(&bytes)?;
        }
        archive.finish()?.sync_all()?;
        std::fs::rename(staging.path().join("new"), path)
    };
    write().map_err(|error: io::Error| {
        let is_the_path = matches!(
            error.kind(),
            io::ErrorKind::NotFound | io::ErrorKind::IsADirectory | io::ErrorKind::NotADirectory
        );
        let message = format!("cannot write {}: {}", path.display(), error.kind());
        if is_the_path { Failure::Input(message) } else { Failure::System(message) }
    })
}

fn npy(tensor: &Tensor) -> Vec<u8> {
    let Some((code, ..)) = TYPES.iter().find(|(_, dtype, _)| *dtype == tensor.dtype()) else {
        return npy(&tensor.cast(DType::Fp32));
    };
    let shape: String = tensor.shape().iter().map(|extent| format!("{extent},")).collect();
    let fields = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape})}}");
    let header = format!("{fields:width$}\n", width = (fields.len() + 11).next_multiple_of(64) - 11);
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), tensor.as_bytes()]
        .concat()
}

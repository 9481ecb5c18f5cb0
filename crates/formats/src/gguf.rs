//! llama.cpp's container: typed metadata, a list of tensors, and their data. It knows nothing of models.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use anekit_mil::{BlockForm, Bytes, Context, DType, Result, Tensor, TensorType, bail, ensure, invalid};
use serde_json::Value;

const MAGIC: &[u8; 4] = b"GGUF";
/// Far above any real file's keys or tensors, and the items of all its lists.
const MOST_ENTRIES: u64 = 1 << 16;
const MOST_ITEMS: u64 = 1 << 22;
const MOST_NAME_BYTES: usize = 1 << 16;
const MOST_AXES: u32 = 4;
const MOST_ELEMENTS: usize = 1 << 36;
const DEFAULT_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const LIST: u32 = 9;

/// ggml's types by their numbers, with ours for those that we read.
const TYPES: &[(u32, &str, Option<DType>)] = &[
    (0, "F32", Some(DType::Fp32)),
    (1, "F16", Some(DType::Fp16)),
    (30, "BF16", Some(DType::Bf16)),
    (2, "Q4_0", Some(DType::Blocks(BlockForm::Q4_0))),
    (3, "Q4_1", Some(DType::Blocks(BlockForm::Q4_1))),
    (6, "Q5_0", Some(DType::Blocks(BlockForm::Q5_0))),
    (7, "Q5_1", Some(DType::Blocks(BlockForm::Q5_1))),
    (8, "Q8_0", Some(DType::Blocks(BlockForm::Q8_0))),
    (10, "Q2_K", Some(DType::Blocks(BlockForm::Q2_K))),
    (11, "Q3_K", Some(DType::Blocks(BlockForm::Q3_K))),
    (12, "Q4_K", Some(DType::Blocks(BlockForm::Q4_K))),
    (13, "Q5_K", Some(DType::Blocks(BlockForm::Q5_K))),
    (14, "Q6_K", Some(DType::Blocks(BlockForm::Q6_K))),
    (20, "IQ4_NL", Some(DType::Blocks(BlockForm::IQ4_NL))),
    (23, "IQ4_XS", Some(DType::Blocks(BlockForm::IQ4_XS))),
    (9, "Q8_1", None),
    (15, "Q8_K", None),
    (16, "IQ2_XXS", None),
    (17, "IQ2_XS", None),
    (18, "IQ3_XXS", None),
    (19, "IQ1_S", None),
    (21, "IQ3_S", None),
    (22, "IQ2_S", None),
    (24, "I8", None),
    (25, "I16", None),
    (26, "I32", None),
    (27, "I64", None),
    (28, "F64", None),
    (29, "IQ1_M", None),
    (34, "TQ1_0", None),
    (35, "TQ2_0", None),
    (39, "MXFP4", None),
    (40, "NVFP4", None),
];

pub struct Gguf {
    /// Each value's type and bytes. A vocabulary is large, so it is decoded only on request.
    metadata: BTreeMap<String, (u32, Bytes)>,
    pub tensors: Vec<Entry>,
}

pub struct Entry {
    pub name: String,
    /// Outermost first, as everywhere else. The file has it the other way round.
    pub shape: Vec<usize>,
    /// ggml's name for the type.
    pub form: String,
    /// `None` for a type that we do not read.
    data: Option<(DType, Bytes)>,
}

impl Entry {
    pub fn bytes(&self) -> Option<usize> {
        self.data.as_ref().map(|(_, bytes)| bytes.len())
    }

    pub fn tensor(&self) -> Result<Tensor> {
        self.data().and_then(|(ty, bytes)| Tensor::from_bytes(ty, bytes))
    }

    /// It may be more than one [`Tensor`] can hold.
    pub fn data(&self) -> Result<(TensorType, Bytes)> {
        let Some((dtype, bytes)) = &self.data else {
            let readable: Vec<_> = TYPES.iter().filter(|row| row.2.is_some()).map(|row| row.1).collect();
            bail!(
                "the tensor `{}` is stored as {}, which is not supported; use a file such as Q4_K_M or Q8_0, whose \
                 types are among {}",
                self.name.escape_debug(),
                self.form,
                readable.join(", ")
            );
        };
        Ok((TensorType::new(*dtype, self.shape.clone()), bytes.clone()))
    }
}

/// Goes by the first bytes too, since Ollama's files have no extension.
pub fn recognises(path: &Path) -> bool {
    let has_magic = || {
        let mut start = [0; 4];
        std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *MAGIC
    };
    path.is_file()
        && (path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")) || has_magic())
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(&crate::files::map(path)?).at(|| path.display())
    }

    pub fn read(file: &Bytes) -> Result<Self> {
        let mut reader = Reader { bytes: file, at: 0, items_left: MOST_ITEMS };
        ensure!(reader.take(4)? == MAGIC, "it does not begin as a GGUF file does; download it again");
        match reader.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 1..=3) => {
                bail!("it is big-endian; use a little-endian file")
            }
            version => bail!("GGUF version {version} is not supported; use a file of version 2 or 3"),
        }
        let tensor_count = reader.count(MOST_ENTRIES, "tensors")?;
        let key_count = reader.count(MOST_ENTRIES, "keys")?;

        let mut gguf = Self { metadata: BTreeMap::new(), tensors: Vec::new() };
        for _ in 0..key_count {
            let key = reader.name()?;
            let kind = reader.u32()?;
            let start = reader.at;
            reader.skip(kind).at(|| format!("`{}`", key.escape_debug()))?;
            let value = file.window(start, reader.at - start).expect("the reader has passed over it");
            ensure!(!gguf.metadata.contains_key(&key), "it is damaged: the key {key:?} occurs twice");
            gguf.metadata.insert(key, (kind, value));
        }
        let listed = (0..tensor_count).map(|_| reader.listing()).collect::<Result<Vec<_>>>()?;
        let alignment =
            gguf.value("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), |value| value.as_u64());
        let alignment = alignment.filter(|&bytes| bytes.is_power_of_two() && bytes <= u64::from(u32::MAX));
        let alignment =
            alignment.ok_or_else(|| invalid!("it is damaged: `general.alignment` is no power of 2"))?;
        let data_start = (reader.at as u64).next_multiple_of(alignment);
        let mut names = BTreeSet::new();
        for listing in listed {
            ensure!(
                names.insert(listing.name.clone()),
                "it is damaged: the tensor {:?} occurs twice",
                listing.name
            );
            gguf.tensors.push(listing.find(file, data_start)?);
        }
        Ok(gguf)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.metadata.keys().map(String::as_str)
    }

    /// A number that is not finite is null.
    pub fn value(&self, key: &str) -> Option<Value> {
        let (kind, bytes) = self.metadata.get(key)?;
        Reader { bytes, at: 0, items_left: MOST_ITEMS }.value(*kind).ok()
    }
}

/// What the header says of a tensor.
struct Listing {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: u64,
}

impl Listing {
    fn find(self, file: &Bytes, data_start: u64) -> Result<Entry> {
        let Self { name, shape, kind, offset } = self;
        // An empty axis must not excuse the others.
        let extent = shape.iter().fold(1usize, |extent, &axis| extent.saturating_mul(axis.max(1)));
        ensure!(
            extent <= MOST_ELEMENTS,
            "it is damaged: the tensor {name:?} is {shape:?}, which is too large"
        );
        let count = shape.iter().product();
        let known = TYPES.iter().find(|row| row.0 == kind);
        let form = known.map_or(format!("the unknown type {kind}"), |row| row.1.into());
        let Some(dtype) = known.and_then(|row| row.2) else {
            return Ok(Entry { name, shape, form, data: None });
        };
        if let DType::Blocks(blocks) = dtype {
            ensure!(
                shape.last().is_some_and(|width| width.is_multiple_of(blocks.weights())),
                "it is damaged: the tensor {name:?} is {shape:?}, but rows of {form} are whole blocks of {}",
                blocks.weights()
            );
        }
        let start = data_start.saturating_add(offset);
        let Some(bytes) = file.window(start as usize, dtype.bytes(count)) else {
            let end = start.saturating_add(dtype.bytes(count) as u64);
            return Err(truncated(&format!("the tensor {name:?}"), end, file.len()));
        };
        Ok(Entry { name, shape, form, data: Some((dtype, bytes)) })
    }
}

fn truncated(what: &str, end: u64, length: usize) -> anekit_mil::Error {
    invalid!(
        "it is truncated or damaged: {what} ends at byte {end}, but the file has {length}; download it again"
    )
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    items_left: u64,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: u64) -> Result<&'a [u8]> {
        let end = (self.at as u64).saturating_add(length);
        let bytes = self.bytes.get(self.at..end as usize);
        let bytes = bytes.ok_or_else(|| truncated("a part of its header", end, self.bytes.len()))?;
        self.at = end as usize;
        Ok(bytes)
    }

    fn field<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("it took N bytes"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.field().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.field().map(u64::from_le_bytes)
    }

    fn count(&mut self, most: u64, what: &str) -> Result<u64> {
        let count = self.u64()?;
        ensure!(
            count <= most,
            "it claims {count} {what}, where the limit is {most}; it is damaged, so download it again"
        );
        Ok(count)
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    fn name(&mut self) -> Result<String> {
        let length = self.count(MOST_NAME_BYTES as u64, "bytes in a name")?;
        Ok(String::from_utf8_lossy(self.take(length)?).into())
    }

    fn listing(&mut self) -> Result<Listing> {
        let name = self.name()?;
        let axes = self.u32()?;
        ensure!(
            axes <= MOST_AXES,
            "it is damaged: the tensor {name:?} has {axes} axes, where the limit is {MOST_AXES}"
        );
        let mut shape = (0..axes).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Listing { name, shape, kind: self.u32()?, offset: self.u64()? })
    }

    /// The type of a list's items, and their number.
    fn list(&mut self) -> Result<(u32, u64)> {
        let kind = self.u32()?;
        ensure!(kind != LIST, "lists within lists are not supported, as in llama.cpp");
        let count = self.count(self.items_left, "more items in lists")?;
        self.items_left -= count;
        Ok((kind, count))
    }

    fn skip(&mut self, kind: u32) -> Result<()> {
        let (kind, count) = if kind == LIST { self.list()? } else { (kind, 1) };
        let size = match kind {
            STRING => return (0..count).try_for_each(|_| self.string().map(drop)),
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            _ => bail!("it is damaged: no value has the type {kind}; download it again"),
        };
        self.take(count * size).map(drop)
    }

    /// A value that has been [skipped](Self::skip) before.
    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.field()?).into(),
            1 => i8::from_le_bytes(self.field()?).into(),
            2 => u16::from_le_bytes(self.field()?).into(),
            3 => i16::from_le_bytes(self.field()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.field()?).into(),
            // By way of its shortest decimal, so that 1e-5 stays that.
            6 => f32::from_le_bytes(self.field()?).to_string().parse::<f64>().ok().into(),
            7 => (self.field()? != [0]).into(),
            STRING => String::from_utf8_lossy(self.string()?).into(),
            LIST => {
                let (kind, count) = self.list()?;
                (0..count).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.field()?).into(),
            _ => f64::from_le_bytes(self.field()?).into(),
        })
    }
}

//! HWX, the container of what the engine runs: 64-bit Mach-O with another magic number.
//!
//! The layout is not published. It is confirmed on files for H13 (M1) only.

mod tasks;

use std::collections::HashMap;

use anekit_mil::{Result, ensure};
use serde::Serialize;

pub use tasks::{HwxRegisters, HwxTask};

use crate::view::View;

const MAGIC: u32 = 0xBEEF_FACE;
const HEADER: u64 = 32;
const SEGMENT: u32 = 0x19;
const SYMBOLS: u32 = 0x02;
const STATE: u32 = 0x04;
const NARROW_PORT: u32 = 0x06;
const WIDE_PORT: u32 = 0x40;
const IDENTITY: u32 = 0x08;
/// The symbol type whose names list the element types.
const TYPE_SYMBOL: u8 = 0x80;
const LONGEST_NAME: usize = 256;

/// A compiled program for the Neural Engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Hwx {
    /// The engine's generation, such as `H13` for the M1.
    pub chip: String,
    /// The compiler's name and version.
    pub compiler: String,
    /// The compiler's command line.
    pub options: Vec<String>,
    /// The inputs and outputs.
    pub ports: Vec<HwxPort>,
    /// The segments, in the file's order.
    pub segments: Vec<HwxSegment>,
    /// The task descriptors, in the order in which they run.
    pub tasks: Vec<HwxTask>,
}

/// An input or output of an [`Hwx`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HwxPort {
    /// Its name.
    pub name: String,
    /// `input` or `output`.
    pub direction: &'static str,
    /// Its element type, such as `fp16`.
    pub dtype: String,
    /// Batch, channels, height and width.
    pub shape: [u32; 4],
    /// The bytes from one element to the next on each axis. Rows are padded to a multiple of 64.
    pub strides: [u64; 4],
    /// Its size with padding.
    pub bytes: u64,
    /// Where the engine sees it.
    pub address: Option<u64>,
}

/// A segment of an [`Hwx`]. One that stands for a port has no bytes in the file.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HwxSegment {
    /// Its name, such as `__TEXT`.
    pub name: String,
    /// Where the engine sees it.
    pub address: u64,
    /// Its size in memory.
    pub bytes: u64,
    /// Its size in the file.
    pub file_bytes: u64,
    /// Its sections.
    pub sections: Vec<HwxSection>,
}

/// A section of an [`HwxSegment`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HwxSection {
    /// Its name: in `__TEXT`, `__text` holds the tasks and `__const` the weights.
    pub name: String,
    /// Where the engine sees it.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// Its position in the file.
    pub offset: u32,
}

pub fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC.to_le_bytes())
}

pub fn read(bytes: &[u8]) -> Result<Hwx> {
    ensure!(recognises(bytes), "it is not an HWX file, which starts with the number {MAGIC:#X}");
    let file = View::new(bytes, "the file");
    let subtype = file.u32(8)?;
    let commands = commands(file)?;
    let of_kind = |kind| commands.iter().filter(move |command| command.0 == kind).map(|command| command.1);
    let mut hwx = Hwx { chip: chip(subtype), ..Hwx::default() };
    hwx.segments = of_kind(SEGMENT).map(|command| segment(file, command)).collect::<Result<_>>()?;
    if let Some(identity) = of_kind(IDENTITY).next() {
        let text = identity.text(8, usize::MAX)?;
        let mut lines =
            text.lines().skip(1).map(|line| line.trim().to_string()).filter(|line| !line.is_empty());
        (hwx.compiler, hwx.options) = (lines.next().unwrap_or_default(), lines.collect());
    }
    let mut addresses = HashMap::new();
    for &(kind, command) in commands.iter().filter(|command| matches!(command.0, NARROW_PORT | WIDE_PORT)) {
        let address = if kind == WIDE_PORT { command.u64(16)? } else { command.u32(16)?.into() };
        addresses.insert(command.text(command.u32(8)?.into(), LONGEST_NAME)?, address);
    }
    let types =
        of_kind(SYMBOLS).next().map(|table| element_types(file, table)).transpose()?.unwrap_or_default();
    let mut first_length = None;
    for state in of_kind(STATE) {
        match state.u32(8)? {
            1 if first_length.is_none() => {
                first_length = state.u32(0x818).ok().map(|words| 4 * (u64::from(words) + 1))
            }
            3 => hwx.ports.push(port(state, &types, &addresses)?),
            _ => {}
        }
    }
    let code =
        hwx.segments.iter().filter(|segment| segment.name == "__TEXT").flat_map(|segment| &segment.sections);
    if let Some(section) = code.into_iter().find(|section| section.name == "__text") {
        let text = file.part(section.offset.into(), section.bytes, "the section of tasks")?;
        hwx.tasks = if subtype <= 4 { tasks::chained(text, first_length)? } else { tasks::packed(text)? };
    }
    Ok(hwx)
}

fn chip(subtype: u32) -> String {
    match subtype {
        1 => "H11".into(),
        3..=7 => format!("H{}", subtype + 9),
        9 | 10 => format!("H{}", subtype + 8),
        _ => format!("unknown (subtype {subtype})"),
    }
}

/// Each load command with its kind.
fn commands(file: View<'_>) -> Result<Vec<(u32, View<'_>)>> {
    let table = file.part(HEADER, file.u32(20)?.into(), "the table of commands")?;
    let mut commands = Vec::new();
    let mut at = 0;
    for _ in 0..file.u32(16)? {
        let length = table.u32(at + 4)?.into();
        ensure!(length >= 8, "it is damaged: a command is {length} bytes long");
        commands.push((table.u32(at)?, table.part(at, length, "a command")?));
        at += length;
    }
    Ok(commands)
}

fn segment(file: View, command: View) -> Result<HwxSegment> {
    let file_bytes = command.u64(48)?;
    if file_bytes > 0 {
        file.part(command.u64(40)?, file_bytes, "a segment")?;
    }
    let section = |index: u32| {
        let entry = command.part(72 + 80 * u64::from(index), 80, "a section's entry")?;
        Ok(HwxSection {
            name: entry.text(0, 16)?,
            address: entry.u64(32)?,
            bytes: entry.u64(40)?,
            offset: entry.u32(48)?,
        })
    };
    Ok(HwxSegment {
        name: command.text(8, 16)?,
        address: command.u64(24)?,
        bytes: command.u64(32)?,
        file_bytes,
        sections: (0..command.u32(64)?).map(section).collect::<Result<_>>()?,
    })
}

/// The element types by code, from symbols such as `float16:t5=r1;2;0`. The list grows with the compiler.
fn element_types(file: View, table: View) -> Result<HashMap<u32, String>> {
    let entries = file.part(table.u32(8)?.into(), 16 * u64::from(table.u32(12)?), "the symbol table")?;
    let names = file.part(table.u32(16)?.into(), table.u32(20)?.into(), "the symbols' names")?;
    let mut types = HashMap::new();
    for entry in entries.bytes.chunks_exact(16).filter(|entry| entry[4] == TYPE_SYMBOL) {
        let symbol = names.text(View::new(entry, "a symbol").u32(0)?.into(), LONGEST_NAME)?;
        let Some((name, rest)) = symbol.split_once(":t") else { continue };
        if let Some(code) = rest.split('=').next().and_then(|code| code.parse().ok()) {
            types
                .entry(code)
                .or_insert_with(|| if name == "float" { "fp32".into() } else { name.replace("float", "fp") });
        }
    }
    Ok(types)
}

fn port(state: View, types: &HashMap<u32, String>, addresses: &HashMap<String, u64>) -> Result<HwxPort> {
    let name = state.text(state.u32(0x20)?.into(), LONGEST_NAME)?;
    let code = state.u32(0x24)?;
    let mut shape = [0; 4];
    let mut strides = [0; 4];
    for axis in 0..4 {
        (shape[axis], strides[axis]) =
            (state.u32(0x28 + 4 * axis as u64)?, state.u64(0x50 + 8 * axis as u64)?);
    }
    Ok(HwxPort {
        direction: match state.u32(0x14)? {
            1 => "input",
            2 => "output",
            _ => "unknown",
        },
        dtype: types.get(&code).cloned().unwrap_or_else(|| format!("type {code}")),
        shape,
        strides,
        bytes: state.u64(0x70)?,
        address: addresses.get(&name).copied(),
        name,
    })
}

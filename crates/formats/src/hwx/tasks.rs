//! Task descriptors: a header, and then runs of values to be written to the engine's registers.

use anekit_mil::{Result, ensure};
use serde::Serialize;

use crate::view::View;

const CHAINED_HEADER: u64 = 0x28;
const NEXT: u64 = 0x1c;
/// The header sizes that are reported for H14 and later.
const PACKED_HEADERS: [u64; 3] = [32, 36, 40];
/// Where each unit's registers start, up to H13.
const UNITS: [(u32, &str); 7] = [
    (0, "dimensions"),
    (0x4800, "L2"),
    (0x8800, "planar engine"),
    (0xc800, "multiplier array"),
    (0x13800, "input DMA"),
    (0x17800, "output DMA"),
    (0x1f800, "weight DMA"),
];

/// One pass of the engine over its data.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HwxTask {
    /// Its position in the `__text` section.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
    /// The channels, height and width that it reads. Known up to H13.
    pub input: Option<[u32; 3]>,
    /// The channels, height and width that it writes. Known up to H13.
    pub output: Option<[u32; 3]>,
    /// What it writes to registers. Empty if the descriptor's layout is not one that we know.
    pub registers: Vec<HwxRegisters>,
}

/// Values for consecutive registers.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HwxRegisters {
    /// The byte address of the first.
    pub address: u32,
    /// The part of the engine that they belong to, where that is known.
    pub unit: Option<&'static str>,
    /// One word for each register.
    pub values: Vec<u32>,
}

fn words(task: View, at: u64, count: u32) -> Result<Vec<u32>> {
    let run = task.part(at, 4 * u64::from(count), "a run of registers")?;
    Ok(run.bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
}

/// Up to H13: each descriptor names the next, and zeros fill the gap.
pub(super) fn chained(text: View, mut length: Option<u64>) -> Result<Vec<HwxTask>> {
    let mut tasks = Vec::new();
    let mut offset = 0;
    let end = text.bytes.len() as u64;
    while offset < end {
        let next = u64::from(text.u32(offset + NEXT)?);
        ensure!(
            next == 0 || next >= offset + CHAINED_HEADER,
            "it is damaged: the task at {offset:#x} leads back to {next:#x}"
        );
        let next = if next == 0 { end } else { next };
        let task = text.part(offset, length.take().unwrap_or(u64::MAX).min(next - offset), "a task")?;
        let mut registers = Vec::new();
        let mut at = CHAINED_HEADER;
        while let Some(head) = task.u32(at).ok().filter(|&head| head != 0) {
            let address = head & 0x3FF_FFFF;
            let count = (head >> 26) + 1;
            let unit =
                UNITS.iter().find(|(start, _)| (*start..start + 0x400).contains(&address)).map(|unit| unit.1);
            registers.push(HwxRegisters { address, unit, values: words(task, at + 4, count)? });
            at += 4 * u64::from(1 + count);
        }
        let dimensions =
            registers.iter().find(|run| run.address == 0).and_then(|run| run.values.first_chunk::<6>());
        let extents = |channels: usize, size: usize| {
            dimensions.map(|words| [words[channels], words[size] >> 16, words[size] & 0xFFFF])
        };
        tasks.push(HwxTask { offset, bytes: at, input: extents(3, 0), output: extents(4, 5), registers });
        offset = next;
    }
    Ok(tasks)
}

/// From H14, as others report it: descriptors lie end to end on 16-byte boundaries, each with its length.
pub(super) fn packed(text: View) -> Result<Vec<HwxTask>> {
    let mut tasks = Vec::new();
    let mut offset = 0;
    while let Ok(first) = text.u32(offset) {
        let bytes = 4 * u64::from(first >> 16 & 0x7FF);
        if bytes > 0 {
            let task = text.part(offset, bytes, "a task")?;
            // Reports differ on the header's size, so runs are only shown if just one size makes them fit.
            let mut readings: Vec<_> =
                PACKED_HEADERS.into_iter().filter_map(|header| packed_runs(task, header).ok()).collect();
            let registers = if readings.len() == 1 { readings.remove(0) } else { Vec::new() };
            tasks.push(HwxTask { offset, bytes, input: None, output: None, registers });
        }
        offset += bytes.max(1).next_multiple_of(16);
    }
    Ok(tasks)
}

fn packed_runs(task: View, mut at: u64) -> Result<Vec<HwxRegisters>> {
    let mut runs = Vec::new();
    while at != task.bytes.len() as u64 {
        let head = task.u32(at)?;
        let address = 4 * (head & 0x7FFF);
        let is_masked = head >> 31 == 1;
        // A mask's bits stand for the registers after the first, which is always written.
        let mask = head >> 15 & 0xFFFF;
        let values = words(task, at + 4, 1 + if is_masked { mask.count_ones() } else { mask & 0x3F })?;
        at += 4 * (1 + values.len() as u64);
        if is_masked {
            let steps = (0..=16).filter(|step| (mask << 1 | 1) >> step & 1 == 1);
            runs.extend(steps.zip(values).map(|(step, value)| HwxRegisters {
                address: address + 4 * step,
                unit: None,
                values: vec![value],
            }));
        } else {
            runs.push(HwxRegisters { address, unit: None, values });
        }
    }
    Ok(runs)
}

//! `linear` of a `dynamic_round` and int8 weights, as a product of bytes with exact sums.
//!
//! The rounded input is kept as its codes, already packed, and all the products that read it share those. Each sum of
//! codes times weights starts from what takes the zero point out again, and is scaled once at its end.

mod lanes;
mod tile;

use std::collections::HashMap;

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::{Coding, Compressed, Levels};
use anekit_mil::{DType, Function, Op, OpKind, Result, Tensor, TensorType, ValueId};

pub use self::tile::Kernel;
use self::tile::{CHUNK_BYTES, Finish};
use crate::buffers::Buffer;
use crate::editing;
use crate::gemm::{MAX_ROWS, Machine, PANEL, STRIP_BYTES_PER_TASK, Sink, Tile};
use crate::kernels::rounding;
use crate::stages::{self, Stage};
use crate::weights::Matrix;

/// A deeper sum might not fit 32 bits.
const DEEPEST: usize = 1 << 16;
/// With fewer strips for each thread, the threads divide the weights instead.
const STRIPS_PER_THREAD: usize = 4;

/// The argument that marks a `linear` whose `x` is packed codes. It holds their scale and zero point.
pub const LEVELS: &str = "levels";

/// Gives each product that can run in integers the codes of its input, which come from a `dynamic_round` with two results.
pub fn rewrite(function: &mut Function, compressed: &HashMap<ValueId, Compressed>) {
    if !function.body.ops.iter().any(|op| op.kind == OpKind::DynamicRound) {
        return;
    }
    let mut roundings: HashMap<ValueId, Op> = HashMap::new();
    let mut encoded: HashMap<ValueId, [ValueId; 2]> = HashMap::new();
    for mut op in std::mem::take(&mut function.body.ops) {
        if op.kind == OpKind::DynamicRound {
            roundings.insert(op.results[0], op.clone());
        }
        if op.kind == OpKind::Linear
            && let Some(x) = op.arg("x")
            && let Some(rounding) = roundings.get(&x)
            && let Some(weight) = op.arg("weight").and_then(|weight| compressed.get(&weight))
            && matches!(weight.coding, Coding::Scales(_))
            && weight.depth() <= DEEPEST
            && function.ty(x).count() > 0
        {
            let [codes, levels] = *encoded.entry(x).or_insert_with(|| push_encoding(function, rounding));
            editing::set_operand(&mut op, "x", codes);
            editing::set_operand(&mut op, LEVELS, levels);
        }
        function.body.ops.push(op);
    }
}

fn push_encoding(function: &mut Function, rounding: &Op) -> [ValueId; 2] {
    let rounded = rounding.results[0];
    let codes = TensorType::new(DType::UInt8, function.ty(rounded).shape.clone());
    let results =
        [codes, TensorType::new(DType::Fp32, [2])].map(|ty| editing::sibling(function, rounded, ty));
    function.body.ops.push(Op { results: results.into(), ..rounding.clone() });
    results
}

/// How the rows of a left operand are cut into strips, each of which is `[chunk][row][CHUNK_BYTES]`.
struct Strips {
    rows: usize,
    height: usize,
    chunks: usize,
}

impl Strips {
    fn new(kernel: &Kernel, ty: &TensorType) -> Self {
        let rows = ty.rows();
        let height = rows.div_ceil(rows.div_ceil(kernel.rows));
        Self { rows, height, chunks: ty.width().div_ceil(chunk_depth(kernel.word_depth)) }
    }

    fn count(&self) -> usize {
        self.rows.div_ceil(self.height)
    }

    fn bytes(&self) -> usize {
        self.height * self.chunks * CHUNK_BYTES
    }
}

/// The steps of the depth in a chunk, if a word holds `word_depth` of them.
fn chunk_depth(word_depth: usize) -> usize {
    CHUNK_BYTES / 4 * word_depth
}

/// The packed codes of `x`, and their levels.
pub fn encode(machine: &Machine, call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let depth = x.ty().width();
    let floats = x.to_f32();
    let (levels, has_nan) = rounding::levels(machine, &floats);
    let kernel = Kernel::new(machine.isa);
    let strips = Strips::new(&kernel, x.ty());
    let ty = TensorType::new(DType::UInt8, [strips.count(), strips.bytes()]);
    let mut codes = machine.buffers.take_for(&ty);
    machine.threads.for_chunks(codes.elements::<u8>(ty.count()), strips.bytes(), |start, strip| {
        let first = start / strips.bytes() * strips.height;
        let rows = &floats[first * depth..strips.rows.min(first + strips.height) * depth];
        // SAFETY: the kernel was chosen for this processor.
        unsafe { (kernel.encode)(rows, depth, levels, strip.as_chunks_mut().0) };
    });
    // No code stands for a NaN, so the scale carries it to the result.
    let scale = if has_nan { f32::NAN } else { levels.scale };
    Ok(vec![codes.into_typed(&ty), Tensor::new([2], vec![scale, levels.zero])])
}

/// The bytes in a panel: `[word][column][word_depth]` for whole chunks, and then each column's sum.
pub fn panel_bytes(depth: usize, word_depth: usize) -> usize {
    (depth.next_multiple_of(chunk_depth(word_depth)) + size_of::<i32>()) * PANEL
}

/// Fills a panel from at most [`PANEL`] rows of weights.
pub fn pack_panel(rows: &[u8], depth: usize, word_depth: usize, panel: &mut [u8]) {
    panel.fill(0);
    let (words, sums) = panel.split_at_mut(panel.len() - size_of::<[i32; PANEL]>());
    for (column, (row, sum)) in rows.chunks(depth).zip(sums.as_chunks_mut().0).enumerate() {
        *sum = row.iter().map(|&weight| i32::from(weight as i8)).sum::<i32>().to_ne_bytes();
        for (step, weights) in words.chunks_mut(PANEL * word_depth).zip(row.chunks(word_depth)) {
            step[column * word_depth..]
                .iter_mut()
                .zip(weights)
                .for_each(|(target, &weight)| *target = weight);
        }
    }
}

/// `stages` must not yet hold the scales of the weight.
pub fn linear(machine: &Machine, call: &Call, weight: &Matrix, stages: &[Stage]) -> Result<Buffer> {
    let kernel = Kernel::new(machine.isa);
    let strips = Strips::new(&kernel, call.ty("x")?);
    let codes = call.tensor("x")?.bytes();
    let levels = call.tensor(LEVELS)?.to_f32();
    let levels = Levels { scale: levels[0], zero: levels[1] };
    let width = call.result_type().width();
    let (bias, stages) = stages::split_bias(stages, width);
    let scales = weight.scales.as_deref().expect("the weight is int8");
    let panels = width.div_ceil(PANEL);
    let weights = weight.panels(0).bytes;
    let panel_bytes = weights.len() / panels;

    let mut result = machine.buffers.take(call.result_type().count());
    let sink = Sink::new(machine.isa, &mut result, width, stages);
    let blocks = (strips.count() * strips.bytes())
        .div_ceil(STRIP_BYTES_PER_TASK / 2)
        .max(machine.threads.count().min(strips.count() / STRIPS_PER_THREAD))
        .min(strips.count());
    machine.threads.for_each(blocks * panels, |task| {
        let block = task / panels;
        let panel = task % panels;
        let columns = panel * PANEL..width.min((panel + 1) * PANEL);
        let (words, sums) = weights[panel * panel_bytes..][..panel_bytes].split_at(panel_bytes - 4 * PANEL);
        let mut finish = Finish { starts: [0; PANEL], scales: [0.0; PANEL], bias: [0.0; PANEL] };
        for (lane, column) in columns.clone().enumerate() {
            let sum = i32::from_ne_bytes(sums.as_chunks().0[lane]);
            finish.starts[lane] = (i32::from(kernel.code_offset) - levels.zero as i32) * sum;
            finish.scales[lane] = levels.scale * scales[column];
            finish.bias[lane] = bias.map_or(0.0, |bias| bias[column]);
        }
        let mut tile = Tile::new();
        for strip in strips.count() * block / blocks..strips.count() * (block + 1) / blocks {
            let rows = strip * strips.height..strips.rows.min((strip + 1) * strips.height);
            let places = std::array::from_fn::<_, MAX_ROWS, _>(|row| rows.start + row);
            let left = &codes[strip * strips.bytes()..][..rows.len() * strips.chunks * CHUNK_BYTES];
            sink.prefetch(rows.clone(), columns.start);
            // SAFETY: the kernel was chosen for this processor, and each strip of each panel comes up once.
            unsafe {
                (kernel.multiply)(rows.len(), left, words, &finish, &mut tile);
                sink.store(&mut tile, &places[..rows.len()], columns.clone());
            }
        }
    });
    Ok(result)
}

//! A simulated program whose ports are as awkward as any report allows.

use std::ffi::{CStr, CString};
use std::sync::Mutex;

use anekit_compiler::Chip;
use anekit_cpu::Threads;
use anekit_mil::device::{Engine, Layout, Port, Source, Surface};
use anekit_mil::{DType, Op, Result, ValueId, bail, ensure, invalid};
use anekit_sim::Simulator;

use crate::Side;

/// As fp16 this is a NaN, and as fp32 it is over 10^37, so padding that is read as data shows.
const GARBAGE: u8 = 0x7e;

pub struct Program(pub Vec<Function>);

pub struct Function {
    pub name: CString,
    /// The index of its first input and of its first output, counted over all functions.
    pub first_symbols: [usize; 2],
    /// The lock also keeps two evaluations off the simulator's surfaces.
    machine: Mutex<(Simulator, <Simulator as Engine>::Request)>,
    inputs: Vec<Symbol>,
    outputs: Vec<Symbol>,
}

pub struct Symbol {
    pub name: CString,
    pub dtype: &'static CStr,
    pub reported: Layout,
    simulated: Layout,
    /// An output that is left as garbage.
    is_lost: bool,
    surface: <Simulator as Engine>::Surface,
}

impl Program {
    pub fn compile(chip: &str, row_alignment: usize, fault: &str, source: Source) -> Result<Self> {
        let chip = Chip::named(chip).ok_or_else(|| invalid!("STANDIN_CHIP: there is no chip {chip:?}"))?;
        ensure!(row_alignment > 0, "STANDIN_ROW_ALIGNMENT must be a number of bytes");
        let simulator = Simulator::new(chip, Threads::new(1));
        let simulator = match fault {
            "noisy" => simulator.with_noise(0x57a9d1),
            "scale-after-sum" => simulator.with_late_scales(),
            _ => simulator,
        };
        let (program, _) = simulator.load(&source)?;
        let mut functions = Vec::new();
        let mut first_symbols = [0, 0];
        for declared in anekit_mil::text::parse(&source.text)?.functions.iter().rev() {
            let mut function =
                Function::new(simulator.clone(), &program, declared, row_alignment, first_symbols)?;
            if fault == "read-outputs" {
                function.lose_read_outputs(declared);
            }
            first_symbols =
                [first_symbols[0] + function.inputs.len(), first_symbols[1] + function.outputs.len()];
            functions.push(function);
        }
        Ok(Self(functions))
    }
}

impl Function {
    fn new(
        simulator: Simulator,
        program: &<Simulator as Engine>::Program,
        declared: &anekit_mil::Function,
        row_alignment: usize,
        first_symbols: [usize; 2],
    ) -> Result<Self> {
        let (program, ports) = simulator.function(program, &declared.name)?;

        // One size for all, so that only the stand-in's own rules on sizes apply.
        let size = ports
            .inputs
            .iter()
            .chain(&ports.outputs)
            .map(|port| port.layout.bytes())
            .fold(49_152, usize::max);
        let symbols = |ports: &[Port]| -> Result<Vec<_>> {
            ports.iter().map(|port| Symbol::new(port, row_alignment, simulator.surface(size)?)).collect()
        };
        let mut inputs = symbols(&ports.inputs)?;
        let mut outputs = symbols(&ports.outputs)?;
        let surfaces =
            |symbols: &[Symbol]| symbols.iter().map(|symbol| symbol.surface.clone()).collect::<Vec<_>>();
        let request = simulator.bind(&program, &surfaces(&inputs), &surfaces(&outputs))?;

        let names =
            |values: &[ValueId]| values.iter().map(|&value| &*declared[value].name).collect::<Vec<_>>();
        scramble(&mut inputs, &names(&declared.body.inputs));
        scramble(&mut outputs, &names(&declared.body.outputs));
        let name = CString::new(declared.name.as_str()).expect("MIL names hold no NUL");
        Ok(Self { name, first_symbols, machine: Mutex::new((simulator, request)), inputs, outputs })
    }

    fn lose_read_outputs(&mut self, declared: &anekit_mil::Function) {
        for symbol in &mut self.outputs {
            let mut operands = declared.body.ops.iter().flat_map(Op::operands);
            symbol.is_lost = operands.any(|value| declared[value].name.as_bytes() == symbol.name.as_bytes());
        }
    }

    pub fn symbols(&self, side: Side) -> &[Symbol] {
        match side {
            Side::Inputs => &self.inputs,
            Side::Outputs => &self.outputs,
        }
    }

    pub fn evaluate(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        let (simulator, request) = &mut *self.machine.lock().expect("a panic aborts at the C interface");
        for (symbol, given) in self.inputs.iter().zip(inputs) {
            symbol.surface.write(|own| copy_rows(given, &symbol.reported, own, &symbol.simulated))?;
        }
        simulator.evaluate(request)?;
        for (symbol, given) in self.outputs.iter().zip(outputs) {
            given.fill(GARBAGE);
            if symbol.is_lost {
                continue;
            }
            symbol.surface.read(|own| copy_rows(own, &symbol.simulated, given, &symbol.reported))?;
        }
        Ok(())
    }
}

impl Symbol {
    fn new(port: &Port, row_alignment: usize, surface: <Simulator as Engine>::Surface) -> Result<Self> {
        let simulated = port.layout;
        let dtype = match simulated.dtype {
            DType::Fp16 => c"Float16",
            DType::Fp32 => c"Float32",
            DType::Int8 => c"Int8",
            DType::UInt8 => c"UInt8",
            DType::Int32 => c"Int32",
            DType::Int64 => c"Int64",
            other => bail!("port {} cannot be {other}", port.name),
        };
        let [_, depth, channels, height, width] = simulated.extents;
        let row = simulated.dtype.bytes(width).next_multiple_of(row_alignment);
        let strides = [depth * channels * height, channels * height, height, 1].map(|rows| rows * row);
        let name = CString::new(port.name.as_str()).expect("MIL names hold no NUL");
        Ok(Self {
            name,
            dtype,
            reported: Layout { strides, ..simulated },
            simulated,
            is_lost: false,
            surface,
        })
    }
}

/// An order that is not sorted and, given three ports or more, not the declared one either.
fn scramble(symbols: &mut [Symbol], declared: &[&str]) {
    symbols.sort_by(|a, b| b.name.cmp(&a.name));
    let names = symbols.iter().map(|symbol| symbol.name.as_bytes());
    if symbols.len() > 2 && names.eq(declared.iter().map(|name| name.as_bytes())) {
        symbols.rotate_left(1);
    }
}

fn copy_rows(source: &[u8], from: &Layout, target: &mut [u8], to: &Layout) {
    let length = from.dtype.bytes(from.width());
    for row in 0..from.rows() {
        target[to.row_start(row)..][..length].copy_from_slice(&source[from.row_start(row)..][..length]);
    }
}

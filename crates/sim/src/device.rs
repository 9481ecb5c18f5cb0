//! The simulator as an [`Engine`].

use std::sync::{Arc, PoisonError, RwLock};

use anekit_compiler::Chip;
use anekit_cpu::Threads;
use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::{Engine, Layout, Port, Ports, Source, Surface};
use anekit_mil::{Error, Function, Result, ValueId, ensure, invalid, text, verify};

use crate::interpreter::Interpreter;
use crate::machine::{Machine, Observer};
use crate::noise::Noise;
use crate::weights::Constants;

/// How many requests of one program Apple's runtime holds in flight.
const QUEUE_DEPTH: usize = 127;

/// What the padding of an output row is filled with: as fp16, a large number that no one should read.
const GARBAGE: u8 = 0x7A;

#[derive(Clone)]
pub struct Simulator {
    machine: Machine,
}

/// One of a program's functions.
#[derive(Clone)]
pub struct Program {
    functions: Arc<[(String, Interpreter, Ports)]>,
    index: usize,
}

#[derive(Clone)]
pub struct Memory(Arc<RwLock<Vec<u8>>>);

pub struct Request {
    program: Program,
    inputs: Vec<Memory>,
    outputs: Vec<Memory>,
}

impl Simulator {
    pub fn new(chip: Chip, threads: Threads) -> Self {
        Self { machine: Machine::new(chip, threads) }
    }

    /// A chip as far from our model as a healthy real one may be: each table function errs by up to its
    /// published worst error, and each convolution by as much as the M5's do. A seed names one such chip,
    /// which always gives the same result for the same input. It can run programs that were loaded without noise.
    pub fn with_noise(mut self, seed: u64) -> Self {
        self.machine.noise = Some(Noise(seed));
        self
    }

    /// A chip that sums the codes of int8 weights and applies their scale afterwards, as one report suggests.
    pub fn with_late_scales(mut self) -> Self {
        self.machine.scales_late = true;
        self
    }

    /// Shows `observer` every op that this simulator runs.
    pub fn with_observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.machine.observer = Some(observer);
        self
    }
}

impl Engine for Simulator {
    type Program = Program;
    type Surface = Memory;
    type Request = Request;

    fn load(&self, source: &Source) -> Result<(Program, Ports)> {
        let mut program = text::parse(&source.text)?;
        blob::load(&mut program, |path| {
            ensure!(
                path == WEIGHT_FILE,
                "the program reads {path}, but its one weight file is {WEIGHT_FILE}"
            );
            Ok(source.weights.clone())
        })?;
        let mut constants = Constants::default();
        let prepare = |function: &Function| {
            verify(function)?;
            let interpreter = Interpreter::new(function.clone(), &self.machine, &mut constants)?;
            let port = |&id: &ValueId| Port {
                name: function[id].name.clone(),
                layout: Layout::padded(function.ty(id)),
            };
            let ports = Ports {
                inputs: function.body.inputs.iter().map(port).collect(),
                outputs: function.body.outputs.iter().map(port).collect(),
            };
            Ok((function.name.clone(), interpreter, ports))
        };
        let functions = program.functions.iter().map(prepare).collect::<Result<_>>()?;
        self.function(
            &Program { functions, index: 0 },
            &program.function("main").unwrap_or(&program.functions[0]).name,
        )
    }

    fn function(&self, Program { functions, .. }: &Program, name: &str) -> Result<(Program, Ports)> {
        let index = functions.iter().position(|(known, ..)| known == name);
        let index = index.ok_or_else(|| invalid!("the program has no function `{name}`"))?;
        Ok((Program { functions: functions.clone(), index }, functions[index].2.clone()))
    }

    fn surface(&self, bytes: usize) -> Result<Memory> {
        Ok(Memory(Arc::new(RwLock::new(vec![0; bytes]))))
    }

    fn bind(&self, program: &Program, inputs: &[Memory], outputs: &[Memory]) -> Result<Request> {
        let (.., ports) = &program.functions[program.index];
        for (ports, surfaces) in [(&ports.inputs, inputs), (&ports.outputs, outputs)] {
            if ports.len() != surfaces.len() {
                return Err(Error::system(format!(
                    "{} surfaces were given for {} ports",
                    surfaces.len(),
                    ports.len()
                )));
            }
            for (port, surface) in ports.iter().zip(surfaces) {
                let needed = port.layout.bytes();
                let given = surface.read(<[u8]>::len)?;
                if given < needed {
                    return Err(Error::system(format!(
                        "port `{}` needs {needed} bytes, but its surface has {given}",
                        port.name
                    )));
                }
            }
        }
        Ok(Request { program: program.clone(), inputs: inputs.to_vec(), outputs: outputs.to_vec() })
    }

    fn queue_depth(&self, _: &Self::Program) -> usize {
        QUEUE_DEPTH
    }

    fn evaluate(&self, request: &mut Request) -> Result<()> {
        let (_, interpreter, ports) = &request.program.functions[request.program.index];
        let read = |(port, surface): (&Port, &Memory)| {
            surface.read(|bytes| port.layout.read(bytes, port.layout.width()))
        };
        let inputs = ports.inputs.iter().zip(&request.inputs).map(read).collect::<Result<Vec<_>>>()?;
        for ((port, surface), tensor) in
            ports.outputs.iter().zip(&request.outputs).zip(interpreter.run(&self.machine, inputs)?)
        {
            surface.write(|bytes| {
                bytes[..port.layout.bytes()].fill(GARBAGE);
                port.layout.write(&tensor, bytes);
            })?;
        }
        Ok(())
    }
}

impl Surface for Memory {
    fn read<R>(&self, access: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(access(&self.0.read().unwrap_or_else(PoisonError::into_inner)))
    }

    fn write<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        Ok(access(&mut self.0.write().unwrap_or_else(PoisonError::into_inner)))
    }
}

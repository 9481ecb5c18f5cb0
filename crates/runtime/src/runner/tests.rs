//! What the host does to an engine while tokens are decoded, seen through a wrapper round the simulator.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anekit_compiler::Chip;
use anekit_cpu::Threads;
use anekit_mil::device::{self, Surface};
use anekit_sim::Simulator;

use super::*;
use crate::executable::tests::language_module;
use crate::{Job, Settings};

#[derive(Clone)]
struct Watched<T> {
    inner: T,
    /// How many fp16 numbers the host has changed in surfaces.
    changes: Arc<AtomicUsize>,
}

type Memory = Watched<<Simulator as Engine>::Surface>;

impl Surface for Memory {
    fn read<R>(&self, access: impl FnOnce(&[u8]) -> R) -> Result<R> {
        self.inner.read(access)
    }

    fn write<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        self.inner.write(|bytes| {
            let before = bytes.to_vec();
            let result = access(bytes);
            self.changes.fetch_add(
                before.chunks(2).zip(bytes.chunks(2)).filter(|(old, new)| old != new).count(),
                Relaxed,
            );
            result
        })
    }
}

impl Engine for Watched<Simulator> {
    type Program = <Simulator as Engine>::Program;
    type Surface = Memory;
    type Request = <Simulator as Engine>::Request;

    fn load(&self, source: &device::Source) -> Result<(Self::Program, Ports)> {
        self.inner.load(source)
    }

    fn function(&self, program: &Self::Program, name: &str) -> Result<(Self::Program, Ports)> {
        // Reversed, so that binding by position would go wrong.
        let (program, mut ports) = self.inner.function(program, name)?;
        assert!(
            [&ports.inputs, &ports.outputs].iter().all(|ports| ports.is_sorted_by_key(|port| &port.name))
        );
        ports.inputs.reverse();
        Ok((program, ports))
    }

    fn surface(&self, bytes: usize) -> Result<Memory> {
        Ok(Watched { inner: self.inner.surface(bytes)?, changes: self.changes.clone() })
    }

    fn bind(&self, program: &Self::Program, inputs: &[Memory], outputs: &[Memory]) -> Result<Self::Request> {
        for side in [inputs, outputs] {
            let sizes: HashSet<_> = side.iter().map(|surface| surface.read(<[u8]>::len).unwrap()).collect();
            assert!(sizes.len() == 1 && sizes.iter().all(|&size| size >= 49_152), "{sizes:?}");
        }
        let inner = |surface: &Memory| surface.inner.clone();
        self.inner.bind(
            program,
            &inputs.iter().rev().map(inner).collect::<Vec<_>>(),
            &outputs.iter().map(inner).collect::<Vec<_>>(),
        )
    }

    fn evaluate(&self, request: &mut Self::Request) -> Result<()> {
        self.inner.evaluate(request)
    }
}

#[test]
fn the_host_writes_no_more_for_a_late_token_or_a_large_context() -> Result<()> {
    let mut counts = Vec::new();
    for context in [64, 256] {
        let module = language_module(context)?;
        let job = Job::of_module(&module, None)?;
        let plan =
            job.plan(Chip::DEFAULT, &Settings { layers_per_program: Some(1), ..Settings::default() })?;
        let decode = plan.entries.iter().position(|entry| entry.name == "decode").unwrap();
        let engine = Watched { inner: Simulator::new(plan.chip, Threads::new(1)), changes: Arc::default() };
        let mut runner = Runner::load(engine.clone(), &Cpu::new(Threads::new(1)), &plan, job.purpose)?;
        let mut session = Session::default();
        for position in 0..context as i32 {
            engine.changes.store(0, Relaxed);
            let number = Tensor::new([1, 1], vec![position]);
            runner.run(decode, &[number.clone(), number], Want::All, &mut session)?;
            // The first call fills the mask.
            counts.extend((position > 0).then(|| engine.changes.load(Relaxed)));
        }
    }
    // Some numbers happen not to change, so the counts vary a little.
    let early = counts[1..8].iter().max().unwrap();
    assert!(*early > 0 && counts.iter().all(|&count| count <= early + 16), "{counts:?}");
    Ok(())
}

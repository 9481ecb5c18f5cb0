//! Either engine, so that everything above them is compiled once.

use std::sync::Arc;
use std::time::Duration;

use anekit_apple::NeuralEngine;
use anekit_mil::device::{Engine, Listener, PinGuard, Ports, Source, Surface};
use anekit_mil::{Result, invalid};
use anekit_sim::Simulator;

#[derive(Clone)]
pub enum Either<S, A> {
    Sim(S),
    Ane(A),
}

pub type AnyEngine = Either<Simulator, NeuralEngine>;
pub type AnyProgram = Either<<Simulator as Engine>::Program, <NeuralEngine as Engine>::Program>;
/// A function of a loaded program.
pub type Loaded = (AnyProgram, Ports);
pub type AnySurface = Either<<Simulator as Engine>::Surface, <NeuralEngine as Engine>::Surface>;
pub type AnyRequest = Either<<Simulator as Engine>::Request, <NeuralEngine as Engine>::Request>;

/// Evaluates `$body` on the insides of one or two values of the same engine, with `$wrap` as that engine's variant.
macro_rules! on_either {
    ($($value:ident),+ => |$wrap:ident| $body:expr) => {
        #[allow(unreachable_patterns)]
        match ($($value,)+) {
            ($(Either::Sim($value),)+) => {
                #[allow(unused_imports)]
                use Either::Sim as $wrap;
                $body
            }
            ($(Either::Ane($value),)+) => {
                #[allow(unused_imports)]
                use Either::Ane as $wrap;
                $body
            }
            _ => unreachable!("programs and requests stay with the engine that made them"),
        }
    };
}

impl Engine for AnyEngine {
    type Program = AnyProgram;
    type Surface = AnySurface;
    type Request = AnyRequest;

    fn load(&self, source: &Source) -> Result<(AnyProgram, Ports)> {
        let engine = self;
        on_either! { engine => |Same| engine.load(source).map(|(program, ports)| (Same(program), ports)) }
    }

    fn function(&self, program: &AnyProgram, name: &str) -> Result<(AnyProgram, Ports)> {
        let engine = self;
        on_either! { engine, program => |Same| engine.function(program, name).map(|(found, ports)| (Same(found), ports)) }
    }

    fn surface(&self, bytes: usize) -> Result<AnySurface> {
        let engine = self;
        on_either! { engine => |Same| engine.surface(bytes).map(Same) }
    }

    fn bind(
        &self,
        program: &AnyProgram,
        inputs: &[AnySurface],
        outputs: &[AnySurface],
    ) -> Result<AnyRequest> {
        let engine = self;
        on_either! { engine, program => |Same| {
            let own = |surface: &AnySurface| match surface {
                Same(surface) => Ok(surface.clone()),
                _ => Err(invalid!("a surface belongs to another device")),
            };
            let [inputs, outputs] = [inputs, outputs].map(|side| side.iter().map(own).collect::<Result<Vec<_>>>());
            engine.bind(program, &inputs?, &outputs?).map(Same)
        } }
    }

    fn evaluate(&self, request: &mut AnyRequest) -> Result<()> {
        let engine = self;
        on_either! { engine, request => |Same| engine.evaluate(request) }
    }

    fn submit(&self, request: &mut AnyRequest, listener: Arc<dyn Listener>, ticket: u64) -> Result<bool> {
        let engine = self;
        on_either! { engine, request => |Same| engine.submit(request, listener, ticket) }
    }

    fn pin(&self, program: &AnyProgram) -> Result<PinGuard> {
        let engine = self;
        on_either! { engine, program => |Same| engine.pin(program) }
    }

    fn queue_depth(&self, program: &AnyProgram) -> usize {
        let engine = self;
        on_either! { engine, program => |Same| engine.queue_depth(program) }
    }

    fn hardware_time(&self, request: &AnyRequest) -> Option<Duration> {
        let engine = self;
        on_either! { engine, request => |Same| engine.hardware_time(request) }
    }
}

/// Gives up a program for good. If it was compiled just now, it leaves Apple's cache as it is unloaded. One that was
/// there already stays, as another model may need it.
pub fn abandon(program: &AnyProgram) {
    if let Either::Ane(program) = program
        && program.was_compiled()
    {
        program.purge_on_unload();
    }
}

impl Surface for AnySurface {
    fn read<R>(&self, access: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let surface = self;
        on_either! { surface => |Same| surface.read(access) }
    }

    fn write<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let surface = self;
        on_either! { surface => |Same| surface.write(access) }
    }
}

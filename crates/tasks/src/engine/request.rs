//! One call: its surfaces, and the programs that run over them.

use std::time::Duration;

use anekit_compiler::rules::MIN_SURFACE_BYTES;
use anekit_mil::device::{Engine, PinGuard, Surface};
use anekit_mil::{self as mil, Context, ensure, invalid};
use anekit_runtime::any::{AnyRequest, AnySurface, Either};
use anekit_runtime::{Wrapper, convert_faithfully};

use super::queue::Pending;
use super::{Port, Program};
use crate::{Result, Tensor};

/// Programs bound to surfaces, to be run any number of times. Running allocates nothing.
///
/// A request in flight is out of reach:
///
/// ```compile_fail,E0382
/// fn misuse(mut request: anekit::engine::Request) {
///     let pending = request.submit();
///     request.write("x", |bytes, _| bytes.fill(0));
/// }
/// ```
///
/// And so are its bytes:
///
/// ```compile_fail
/// fn misuse(request: anekit::engine::Request) {
///     let bytes = request.read("y", |bytes, _| bytes).unwrap();
///     request.submit();
///     println!("{bytes:?}");
/// }
/// ```
pub struct Request(pub(super) Box<Bound>);

pub(super) struct Bound {
    /// The programs of a sequence, which must not push each other out in every run.
    pins: Vec<PinGuard>,
    pub steps: Vec<(AnyRequest, Program)>,
    /// Each surface, with the port that it was made for under the surface's own name.
    surfaces: Vec<(Port, AnySurface)>,
}

impl Bound {
    pub fn run(&mut self) -> mil::Result<()> {
        self.steps.iter_mut().try_for_each(|(request, program)| program.shared.engine.evaluate(request))
    }
}

impl Request {
    /// Programs that run one after another over shared surfaces, with no copy between them.
    ///
    /// Each port uses the surface of its own name, unless its step lists `(port, surface)`. This stands in for
    /// Apple's chaining request, which has never given anyone an output.
    ///
    /// With several steps, the programs stay loaded while the request lives, so all must fit the engine at once.
    pub fn sequence(steps: &[(&Program, &[(&str, &str)])]) -> Result<Self> {
        let first = steps.first().ok_or_else(|| invalid!("a sequence needs at least one program"))?.0;
        let ports = |program: &'_ Program| {
            program.inputs().iter().chain(program.outputs()).cloned().collect::<Vec<_>>()
        };
        // Some report that a request's surfaces must all be of one size.
        let size = steps
            .iter()
            .flat_map(|(program, _)| ports(program))
            .fold(MIN_SURFACE_BYTES, |size, port| size.max(port.layout.bytes()));
        let mut bound = Bound { pins: Vec::new(), steps: Vec::new(), surfaces: Vec::new() };
        for &(program, renames) in steps {
            let engine = &program.shared.engine;
            ensure!(
                std::mem::discriminant(engine) == std::mem::discriminant(&first.shared.engine),
                "a sequence cannot mix ane and sim"
            );
            let ports = ports(program);
            if let Some((unknown, _)) =
                renames.iter().find(|(name, _)| ports.iter().all(|port| port.name != *name))
            {
                mil::bail!(
                    "`{}` has no port `{unknown}`; its ports are {}",
                    program.own().name,
                    names(ports.iter())
                );
            }
            let mut indices = Vec::new();
            for port in &ports {
                let name = renames
                    .iter()
                    .find(|(name, _)| *name == port.name)
                    .map_or(&*port.name, |rename| rename.1);
                let index = bound
                    .surfaces
                    .iter()
                    .position(|(known, _)| known.name == name)
                    .unwrap_or(bound.surfaces.len());
                if index == bound.surfaces.len() {
                    bound.surfaces.push((Port { name: name.into(), ..port.clone() }, engine.surface(size)?));
                }
                let held = &bound.surfaces[index].0;
                ensure!(
                    held.layout.dtype == port.layout.dtype && held.rows().eq(port.rows()),
                    "surface `{name}` holds {} {:?}, but port `{}` is {} {:?}; give it another surface",
                    held.dtype(),
                    held.shape,
                    port.name,
                    port.dtype(),
                    port.shape
                );
                ensure!(
                    indices.len() < program.inputs().len() || !indices.contains(&index),
                    "output `{}` would overwrite surface `{name}`, which the same step uses; give it another",
                    port.name
                );
                indices.push(index);
            }
            let surfaces: Vec<_> = indices.iter().map(|&index| bound.surfaces[index].1.clone()).collect();
            let (inputs, outputs) = surfaces.split_at(program.inputs().len());
            if steps.len() > 1 {
                bound.pins.push(engine.pin(&program.own().program)?);
            }
            bound.steps.push((engine.bind(&program.own().program, inputs, outputs)?, program.clone()));
        }
        Ok(Self(Box::new(bound)))
    }

    /// Has the programs taken out of Apple's cache when they are unloaded.
    pub(crate) fn purge_on_unload(&self) {
        for (_, program) in &self.0.steps {
            if let Either::Ane(program) = &program.own().program {
                program.purge_on_unload();
            }
        }
    }

    pub(super) fn surface(&self, name: &str) -> mil::Result<&(Port, AnySurface)> {
        let found = self.0.surfaces.iter().find(|(port, _)| port.name == name);
        found.ok_or_else(|| {
            invalid!(
                "there is no surface `{name}`; the surfaces are {}",
                names(self.0.surfaces.iter().map(|(port, _)| port))
            )
        })
    }

    /// Fills a surface, in place unless a Metal buffer shares it. The port says where its rows are.
    pub fn write<R>(&mut self, surface: &str, access: impl FnOnce(&mut [u8], &Port) -> R) -> Result<R> {
        let (port, surface) = self.surface(surface)?;
        Ok(surface.write(|bytes| access(bytes, port))?)
    }

    /// Reads a surface, in place unless a Metal buffer shares it.
    pub fn read<R>(&self, surface: &str, access: impl FnOnce(&[u8], &Port) -> R) -> Result<R> {
        let (port, surface) = self.surface(surface)?;
        Ok(surface.read(|bytes| access(bytes, port))?)
    }

    /// Copies a tensor of the surface's shape into it, converting its type if its values fit.
    pub fn set(&mut self, surface: &str, tensor: &Tensor) -> Result<()> {
        let (port, _) = self.surface(surface)?;
        ensure!(tensor.shape() == port.shape, "`{surface}` is {:?}, not {:?}", port.shape, tensor.shape());
        let data = convert_faithfully(&tensor.0, port.layout.dtype).at(|| format!("`{surface}`"))?;
        self.write(surface, |bytes, port| port.layout.write(&data, bytes))
    }

    /// Copies a surface's tensor out.
    pub fn get(&self, surface: &str) -> Result<Tensor> {
        self.read(surface, |bytes, port| {
            Tensor::wrap(port.layout.read(bytes, port.layout.width()).reshape(port.shape.clone()))
        })
    }

    /// Runs the programs, and waits for them.
    ///
    /// After a [timeout](super::Limits::timeout), the surfaces are out of reach until the engine does answer.
    pub fn run(&mut self) -> Result<()> {
        Ok(self.0.run()?)
    }

    /// Starts the request. While its program's queue is full, this waits for room.
    pub fn submit(self) -> Pending {
        Pending::start(self)
    }

    /// Runs the request without ever blocking the thread, on any executor. It waits for room as `submit` does.
    pub async fn run_async(self) -> Result<Self> {
        Pending::start_async(self).await.await
    }

    /// How long the hardware worked in the last run. `None` unless [`Options::hardware_time`](crate::Options::hardware_time)
    /// asked for it and this Mac tells.
    pub fn hardware_time(&self) -> Option<Duration> {
        self.0.steps.iter().map(|(request, program)| program.shared.engine.hardware_time(request)).sum()
    }
}

fn names<'a>(ports: impl Iterator<Item = &'a Port>) -> String {
    ports.map(Port::name).collect::<Vec<_>>().join(", ")
}

//! A program with a surface bound to each port, ready to be evaluated any number of times.

use std::sync::Arc;
use std::time::Duration;

use anekit_mil::device::Listener;
use anekit_mil::{Error, Result, ensure};
use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2_foundation::{NSArray, NSNumber};

use super::blocking::Blocking;
use super::classes::{RequestObject, SharedEvents, Statistics, SurfaceObject};
use super::completion::Queued;
use super::events::Events;
use super::model::Model;
use super::pool;
use super::ports::{Procedure, Symbol};
use super::surface::{Claim, Surface, Use};
use crate::Route;

const BIND: &str = "bind surfaces to the program";

pub struct Request {
    // Fields drop in order, so a program is unloaded before its last request and surfaces are released.
    model: Arc<Model>,
    blocking: Blocking,
    /// A handler makes every evaluation of an object return early, so submissions have one of their own.
    queued: Option<Queued>,
    was_queued: bool,
    events: Option<Events>,
    procedure: Procedure,
    inputs: Vec<Surface>,
    outputs: Vec<Surface>,
}

// SAFETY: a request object belongs to no thread, and is only changed through `&mut self`.
unsafe impl Send for Request {}
// SAFETY: a shared reference only reads a property, while nothing is in flight.
unsafe impl Sync for Request {}

impl Request {
    pub(super) fn new(
        model: &Arc<Model>,
        procedure: &Procedure,
        inputs: &[Surface],
        outputs: &[Surface],
    ) -> Result<Self> {
        check_sizes("input", &procedure.inputs, inputs)?;
        check_sizes("output", &procedure.outputs, outputs)?;
        if !model.recipe.settings.allow_aliasing {
            check_outputs_are_apart(procedure, inputs, outputs)?;
        }
        Ok(Self {
            model: model.clone(),
            blocking: pool::call(BIND, || {
                request_object(procedure, inputs, outputs, None).map(Blocking::new)
            })?,
            queued: None,
            was_queued: false,
            events: None,
            procedure: procedure.clone(),
            inputs: inputs.to_vec(),
            outputs: outputs.to_vec(),
        })
    }

    pub(super) fn evaluate(&mut self) -> Result<()> {
        self.was_queued = false;
        self.blocking.run(self.model.hold()?, |claims| claim(&self.inputs, &self.outputs, claims))
    }

    /// Makes the next submission wait until a shared event reaches `wait`, and set it to `signal` at its end.
    ///
    /// # Safety
    ///
    /// `event` must be an `MTLSharedEvent` or an `IOSurfaceSharedEvent`.
    pub unsafe fn order_by(&mut self, event: &AnyObject, wait: u64, signal: u64) -> Result<()> {
        let recipe = &self.model.recipe;
        ensure!(
            recipe.route == Route::Client,
            "shared events need the client runtime; ask for it in the options"
        );
        if !recipe.framework.has_events {
            return Err(Error::system(
                "this version of macOS has changed the engine's shared events; wait for the command buffer instead",
            ));
        }
        self.events = Some(Events::new(event, wait, signal)?);
        Ok(())
    }

    pub(super) fn submit(&mut self, listener: Arc<dyn Listener>, ticket: u64) -> Result<bool> {
        let recipe = &self.model.recipe;
        // Nobody has reported a handler firing on the in-memory route.
        if !recipe.framework.has_handlers
            || (recipe.route == Route::InMemory && !recipe.settings.always_use_handlers)
        {
            return Ok(false);
        }
        ensure!(!self.is_in_flight(), "the request is still in flight; wait for it first");
        let loaded = self.model.hold()?;
        let events = self.events.take();
        let queued = match &mut self.queued {
            Some(queued) if events.is_none() && !queued.has_events() => queued,
            stale => stale.insert(pool::call(BIND, || {
                let shared = events.as_ref().map(Events::object).transpose()?;
                Ok(Queued::new(
                    request_object(&self.procedure, &self.inputs, &self.outputs, shared.as_deref())?,
                    events,
                ))
            })?),
        };
        self.was_queued = true;
        queued
            .start(loaded, listener, ticket, |claims| claim(&self.inputs, &self.outputs, claims))
            .and(Ok(true))
    }

    fn is_in_flight(&self) -> bool {
        self.queued.as_ref().is_some_and(Queued::is_in_flight)
    }

    pub(super) fn hardware_time(&self) -> Option<Duration> {
        if !self.model.recipe.framework.has_statistics || self.is_in_flight() {
            return None;
        }
        let object = match &self.queued {
            Some(queued) if self.was_queued => queued.object(),
            _ => self.blocking.finished()?,
        };
        // SAFETY: both methods are verified, a pool is in place, and the engine is done with the request.
        let read = || unsafe { Some(object.statistics()?.downcast::<Statistics>().ok()?.nanoseconds()) };
        let nanoseconds = pool::call("read the hardware's time", || Ok(read())).ok()??;
        (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // The engine may yet write to the surfaces, so they and the program stay for good.
        if self.is_in_flight() {
            std::mem::forget((
                self.queued.take(),
                self.model.clone(),
                self.inputs.clone(),
                self.outputs.clone(),
            ));
        }
    }
}

/// Claims every surface, or none.
fn claim(inputs: &[Surface], outputs: &[Surface], claims: &mut Vec<Claim>) -> Result<()> {
    let reads = inputs.iter().filter(|input| !outputs.iter().any(|output| output.is(input)));
    let mut wanted = reads
        .map(|input| (input, Use::EngineReads))
        .chain(outputs.iter().map(|output| (output, Use::EngineWrites)));
    let claimed =
        wanted.try_for_each(|(surface, wanted)| surface.claim(wanted).map(|claim| claims.push(claim)));
    claimed.inspect_err(|_| claims.clear())
}

fn check_sizes(side: &str, symbols: &[Symbol], surfaces: &[Surface]) -> Result<()> {
    ensure!(
        surfaces.len() == symbols.len(),
        "the program has {} {side} ports, but {} surfaces were given; bind one to each",
        symbols.len(),
        surfaces.len()
    );
    for (Symbol { port, .. }, surface) in symbols.iter().zip(surfaces) {
        let needed = port.layout.bytes();
        let size = surface.memory().bytes();
        ensure!(
            size >= needed,
            "{side} {} needs a surface of {needed} bytes, but was given {size}",
            port.name
        );
    }
    Ok(())
}

/// Nothing is known of the order in which the engine reads and writes.
fn check_outputs_are_apart(procedure: &Procedure, inputs: &[Surface], outputs: &[Surface]) -> Result<()> {
    let written = procedure.outputs.iter().zip(outputs);
    for (position, (output, surface)) in written.clone().enumerate() {
        for (other, shared) in procedure.inputs.iter().zip(inputs).chain(written.clone().take(position)) {
            ensure!(
                !surface.is(shared),
                "output {} is bound to the same surface as {}; give each output a surface of its own",
                output.port.name,
                other.port.name
            );
        }
    }
    Ok(())
}

/// Needs an autorelease pool.
fn request_object(
    procedure: &Procedure,
    inputs: &[Surface],
    outputs: &[Surface],
    events: Option<&SharedEvents>,
) -> Result<Retained<RequestObject>> {
    let refused = || {
        Error::system(format!(
            "cannot {BIND}: Apple's runtime refused a request with {} inputs and {} outputs; it takes 1 to \
             255 of each",
            inputs.len(),
            outputs.len()
        ))
    };
    let wrap = |surfaces: &[Surface]| {
        // SAFETY: the class is verified and the surface is alive; the object retains it.
        let objects =
            surfaces.iter().map(|surface| unsafe { SurfaceObject::with_surface(surface.memory().raw()) });
        objects
            .collect::<Option<Vec<_>>>()
            .map(|objects| NSArray::from_retained_slice(&objects))
            .ok_or_else(refused)
    };
    let number = |index: usize| NSNumber::new_i64(index as i64);
    let indices = |symbols: &[Symbol]| {
        NSArray::from_retained_slice(&symbols.iter().map(|symbol| number(symbol.index)).collect::<Vec<_>>())
    };
    let inputs = wrap(inputs)?;
    let input_symbols = indices(&procedure.inputs);
    let outputs = wrap(outputs)?;
    let output_symbols = indices(&procedure.outputs);
    let procedure = number(procedure.index);
    // SAFETY: the class is verified. Evaluation would refuse an invalid request too, but without a reason.
    unsafe {
        match events {
            None => RequestObject::with_surfaces(
                &inputs,
                &input_symbols,
                &outputs,
                &output_symbols,
                None,
                None,
                &procedure,
            ),
            Some(events) => RequestObject::with_events(
                &inputs,
                &input_symbols,
                &outputs,
                &output_symbols,
                None,
                None,
                &procedure,
                events,
                None,
            ),
        }
        .filter(|request| request.is_valid())
        .ok_or_else(refused)
    }
}

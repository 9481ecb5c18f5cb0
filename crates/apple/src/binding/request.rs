//! A program with a surface bound to each port, ready to be evaluated any number of times.

use std::sync::Arc;

use anekit_mil::{Error, Result, ensure};
use objc2::rc::Retained;
use objc2_foundation::{NSArray, NSNumber};

use super::classes::{RequestObject, SurfaceObject};
use super::model::Model;
use super::pool::{self, Kept};
use super::ports::{Procedure, Symbol};
use super::surface::{Claim, Surface, Use};

const BIND: &str = "bind surfaces to the program";

pub struct Request {
    // Fields drop in order, so a program is unloaded before its last request and surfaces are released.
    model: Arc<Model>,
    object: Kept<RequestObject>,
    surfaces: Vec<(Surface, Use)>,
    /// Empty between evaluations, and kept so that an evaluation allocates nothing.
    claims: Vec<Claim>,
}

// SAFETY: a request object belongs to no thread, and is only used through `&mut self`.
unsafe impl Send for Request {}
// SAFETY: a shared reference gives access to nothing.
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
        check_outputs_are_apart(procedure, inputs, outputs)?;
        let object = pool::call(BIND, || request_object(procedure, inputs, outputs).map(Kept::new))?;
        let reads = inputs.iter().map(|surface| (surface.clone(), Use::EngineReads));
        let writes = outputs.iter().map(|surface| (surface.clone(), Use::EngineWrites));
        let surfaces: Vec<_> = reads.chain(writes).collect();
        Ok(Self { model: model.clone(), object, claims: Vec::with_capacity(surfaces.len()), surfaces })
    }

    pub(super) fn evaluate(&mut self) -> Result<()> {
        let claimed = (self.surfaces.iter())
            .try_for_each(|(surface, wanted)| surface.claim(*wanted).map(|claim| self.claims.push(claim)));
        // SAFETY: the request is borrowed mutably, and each of its surfaces is claimed.
        let result = claimed.and_then(|()| unsafe { self.model.evaluate(&self.object) });
        self.claims.clear();
        result
    }
}

fn check_sizes(side: &str, symbols: &[Symbol], surfaces: &[Surface]) -> Result<()> {
    ensure!(
        surfaces.len() == symbols.len(),
        "the program has {} {side} ports, but {} surfaces were given; bind one to each",
        symbols.len(),
        surfaces.len()
    );
    for (Symbol { port, .. }, surface) in symbols.iter().zip(surfaces) {
        let (needed, size) = (port.layout.bytes(), surface.memory().bytes());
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
    let (inputs, input_symbols) = (wrap(inputs)?, indices(&procedure.inputs));
    let (outputs, output_symbols) = (wrap(outputs)?, indices(&procedure.outputs));
    let procedure = number(procedure.index);
    // SAFETY: the class is verified. Evaluation would refuse an invalid request too, but without a reason.
    unsafe {
        RequestObject::with_surfaces(
            &inputs,
            &input_symbols,
            &outputs,
            &output_symbols,
            None,
            None,
            &procedure,
        )
        .filter(|request| request.is_valid())
        .ok_or_else(refused)
    }
}

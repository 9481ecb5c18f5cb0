//! One entry's surfaces, and its requests bound to them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anekit_compiler::plan::View;
use anekit_mil::device::{Engine, Layout};
use anekit_mil::{Context, Result};

use super::schedule::{Port, Schedule};
use super::slot::Slot;
use super::sums::{Sum, TURNS};
use crate::Session;
use crate::session::EngineCache;

pub struct Bound<E: Engine> {
    /// For each turn of the sums, one for each dispatch. Empty while they are still to be bound to the slots' surfaces.
    pub requests: [Vec<E::Request>; TURNS],
    pub slots: Vec<Slot<E::Surface>>,
    sums: Vec<Sum<E::Surface>>,
    /// For each slot whose surface is that of a session's cache, the id of the cache that is there now.
    attached: HashMap<usize, u64>,
}

impl<E: Engine> Bound<E> {
    pub fn new(engine: &E, schedule: &Schedule, session: &mut Session<E::Surface>) -> Result<Self> {
        let mut slots = Vec::new();
        let mut attached = HashMap::new();
        // New columns are stored straight after their dispatch, so all dispatches can return them in the same surfaces.
        // Each of those may be as large as a cache.
        let mut for_columns: HashMap<_, E::Surface> = HashMap::new();
        for (index, place) in schedule.places.iter().enumerate() {
            let surface = match place.binding.view {
                View::Cache { .. } | View::State => {
                    let cache =
                        own_cache(engine, session, &place.binding.value.name, place.layout, place.bytes)?;
                    attached.insert(index, cache.id);
                    cache.surface.clone()
                }
                View::CacheUpdate { .. } => {
                    match for_columns.entry((schedule.output_position(index), place.bytes)) {
                        Entry::Occupied(known) => known.get().clone(),
                        Entry::Vacant(new) => new.insert(engine.surface(place.bytes)?).clone(),
                    }
                }
                _ => engine.surface(place.bytes)?,
            };
            slots.push(Slot::new(surface, place.layout, place.binding.clone())?);
        }
        let sums = Sum::all(engine, schedule, &slots)?;
        Ok(Self { requests: Default::default(), slots, sums, attached })
    }

    /// Binds the requests to the session's caches and to the sums of a turn, unless they are already.
    pub fn attach(
        &mut self,
        engine: &E,
        functions: &[E::Program],
        schedule: &Schedule,
        turn: usize,
        session: &mut Session<E::Surface>,
    ) -> Result<()> {
        for (&index, attached) in &mut self.attached {
            let place = &schedule.places[index];
            let cache = own_cache(engine, session, &place.binding.value.name, place.layout, place.bytes)?;
            if *attached != cache.id {
                *attached = cache.id;
                self.slots[index].surface = cache.surface.clone();
                self.requests.iter_mut().for_each(Vec::clear);
            }
        }
        for sum in &self.sums {
            sum.take_turn(turn, &mut self.slots);
        }
        if self.requests[turn].is_empty() {
            let surfaces = |ports: &[Port]| {
                Vec::from_iter(ports.iter().map(|port| self.slots[port.slot].surface.clone()))
            };
            let requests = schedule.dispatches().map(|dispatch| {
                engine.bind(
                    &functions[dispatch.function],
                    &surfaces(&dispatch.inputs),
                    &surfaces(&dispatch.outputs),
                )
            });
            self.requests[turn] = requests.collect::<Result<_>>()?;
        }
        Ok(())
    }
}

/// A cache that is the session's alone, and fits a port.
fn own_cache<'a, E: Engine>(
    engine: &E,
    session: &'a mut Session<E::Surface>,
    name: &str,
    layout: Layout,
    bytes: usize,
) -> Result<&'a EngineCache<E::Surface>> {
    let fits = |cache: &mut Arc<EngineCache<_>>| {
        Arc::strong_count(cache) == 1 && cache.layout == layout && cache.bytes == bytes
    };
    // There is none here yet, or it is shared with a clone, or it was made for another entry or another plan.
    if !session.engine_cache(name).is_some_and(fits) {
        let mut own = EngineCache::new(engine, layout, bytes)?;
        if let Some(rows) = session.take_cache(name)? {
            own.fill(&rows).at(|| format!("the state `{name}`"))?;
        }
        session.set_engine_cache(name, own);
    }
    Ok(session.engine_cache(name).expect("it was there, or has just been made"))
}

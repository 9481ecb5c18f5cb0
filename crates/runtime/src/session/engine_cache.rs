//! A key/value cache in a surface that the engine reads in place, as `[channels, slots]` of fp16.

use std::sync::atomic::{AtomicU64, Ordering};

use anekit_mil::device::{Engine, Layout, Surface};
use anekit_mil::ops::transformer::cache_slots;
use anekit_mil::{DType, Result, Tensor, TensorType};

pub struct EngineCache<S> {
    /// Differs between any two caches, so that a runner can tell which one its requests are bound to.
    pub id: u64,
    pub surface: S,
    pub layout: Layout,
    /// The size of the surface, which must be that of the others in a request.
    pub bytes: usize,
    /// The columns from here on have never been written.
    filled: usize,
}

impl<S: Surface> EngineCache<S> {
    pub fn new(engine: &impl Engine<Surface = S>, layout: Layout, bytes: usize) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self { id, surface: engine.surface(bytes)?, layout, bytes, filled: 0 })
    }

    /// The slots that have been written, as `[slots, channels]`.
    pub fn rows(&self) -> Result<Tensor> {
        if self.filled == 0 {
            return Ok(Tensor::zeros(TensorType::new(DType::Fp16, [0, self.layout.rows()])));
        }
        self.surface.read(|bytes| self.layout.read(bytes, self.filled).transpose())
    }

    /// Fills the first slots from `[slots, channels]`. This cache must be new.
    pub fn fill(&mut self, rows: &Tensor) -> Result<()> {
        super::check_fit(rows, self.layout.width(), self.layout.rows())?;
        self.filled = rows.shape()[0];
        if self.filled == 0 {
            return Ok(());
        }
        self.surface.write(|bytes| self.layout.write(&rows.cast(DType::Fp16).transpose(), bytes))
    }

    /// For when a program has written the whole surface.
    pub fn note_filled(&mut self) {
        self.filled = self.layout.width();
    }

    /// Zeroes the columns that are about to be written again, since the engine adds to them.
    pub fn vacate(&mut self, positions: &Tensor) -> Result<()> {
        let slots = cache_slots(positions, self.layout.width())?;
        if slots.into_iter().flatten().all(|slot| slot >= self.filled) {
            return Ok(());
        }
        let zeros = Tensor::zeros(TensorType::new(DType::Fp16, [self.layout.rows(), positions.count()]));
        self.store(positions, &zeros)
    }

    /// Stores `[channels, rows]` in the columns that `positions` names.
    pub fn store(&mut self, positions: &Tensor, columns: &Tensor) -> Result<()> {
        let slots = cache_slots(positions, self.layout.width())?;
        for slot in slots.iter().flatten() {
            self.filled = self.filled.max(slot + 1);
        }
        let (halves, _) = columns.bytes().as_chunks::<2>();
        self.surface.write(|bytes| {
            for (channel, fresh) in halves.chunks_exact(slots.len()).enumerate() {
                let (row, _) = bytes[self.layout.row_start(channel)..].as_chunks_mut::<2>();
                for (slot, half) in slots.iter().zip(fresh) {
                    if let Some(slot) = slot {
                        row[*slot] = *half;
                    }
                }
            }
        })
    }
}

//! The ops of a transformer that MIL lacks. They stay whole in a portable graph until a device fuses or lowers them.
//!
//! Activations are `[batch, sequence, heads * head size]`. A decoder's layer remembers earlier tokens like this:
//!
//! ```text
//! keys   = cache_write(cache = key_cache, x = new_keys, slots = positions)
//! values = cache_write(cache = value_cache, x = new_values, slots = positions)
//! result = attention(query = queries, key = keys, value = values, positions = positions, causal = true, heads = 8)
//! ```
//!
//! An encoder, or a decoder that is being trained, gives its keys and values to `attention` directly. One that
//! makes them for a decoder fills states with them, which the decoder gives to `attention` as they are. Some
//! decoders have a [recurrence] in place of attention in most of their layers.

mod attention;
mod cache;
mod decomposition;
mod delta_rule;
pub mod recurrence;
mod rope;
mod short_conv;
pub mod visible;

pub(super) use attention::ATTENTION;
pub use attention::{Attention, causal_keys};
pub(super) use cache::CACHE_WRITE;
pub use cache::{CacheWrite, InPlaceWrites, cache_slots, every_slot};
pub(super) use delta_rule::DELTA_RULE;
pub use delta_rule::DeltaRule;
pub(super) use rope::ROPE;
pub use rope::rotated_channels;
pub(super) use short_conv::SHORT_CONV;

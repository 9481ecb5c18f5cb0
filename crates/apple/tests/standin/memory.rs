//! The runtime is left with no copy of a program's weights.

use std::sync::Arc;

use anekit_mil::Bytes;
use anekit_mil::device::{Engine, Source};

use crate::common::*;

/// Loads the sample from Apple's cache, and gives the weights that its descriptor then holds, and our own.
fn weights_after_a_cached_load() -> [*const u8; 2] {
    let engine = open().unwrap();
    engine.load(&sample()).unwrap();
    let owner: Arc<[u8]> = sample().weights[..].into();
    let loaded = engine.load(&Source { weights: Bytes::new(owner.clone()), ..sample() }).unwrap();
    assert_eq!(anekit_apple::usage().compiles, 1);
    let held = symbol::<extern "C" fn() -> *const u8>(c"standin_held_weights")();
    drop(loaded);
    assert_eq!(Arc::strong_count(&owner), 1, "the weights outlive the program");
    [held, owner.as_ptr()]
}

#[test]
fn a_cached_load_frees_the_descriptor() {
    isolated(&[], || assert!(weights_after_a_cached_load()[0].is_null()));
}

#[test]
fn a_descriptor_that_cannot_be_freed_holds_no_copy() {
    isolated(&[("STANDIN_FAULT", "bare-interface")], || {
        let [held, ours] = weights_after_a_cached_load();
        assert_eq!(held, ours);
    });
}

//! Surfaces that the GPU can write. Metal does not run here, so the tests write through the pointer that it gets.

use std::ptr::NonNull;

use anekit_mil::device::{Engine, Surface};

use crate::common::*;

/// As a blit does, this goes round the surface's lock.
fn fill_as_the_gpu(memory: NonNull<[u8]>, byte: u8) {
    // SAFETY: the test holds the share that keeps these pages mapped.
    unsafe {
        assert_eq!(
            libc::mprotect(memory.as_ptr().cast(), memory.len(), libc::PROT_READ | libc::PROT_WRITE),
            0
        );
        memory.cast::<u8>().write_bytes(byte, memory.len());
    }
}

#[test]
fn bytes_that_are_lent_out_hold_still_while_the_gpu_writes() {
    let surface = open().unwrap().surface(1).unwrap();
    let share = surface.share_with_gpu().unwrap();
    let look_after_a_fill = |bytes: &[u8], byte| {
        fill_as_the_gpu(share.memory, byte);
        std::hint::black_box(bytes)[0]
    };
    assert_eq!(surface.read(|bytes| look_after_a_fill(bytes, 1)).unwrap(), 0);
    assert_eq!(surface.write(|bytes| look_after_a_fill(bytes, 2)).unwrap(), 1);

    // Once the GPU has let go, the host works in place again.
    let start = share.memory.as_ptr().addr();
    drop(share);
    assert_eq!(surface.read(|bytes| bytes.as_ptr().addr()).unwrap(), start);
}

#[test]
fn a_surface_that_is_lent_out_is_not_given_to_the_gpu() {
    let surface = open().unwrap().surface(1).unwrap();
    let shared = surface.read(|_| surface.share_with_gpu()).unwrap();
    assert_fails(shared, &["given to the GPU while it is being read by the host"]);
}

#[test]
fn the_host_and_the_engine_still_meet_in_shared_surfaces() {
    let mut bound = Bound::new();
    let surfaces = bound.inputs.iter().chain(&bound.outputs);
    let _shares: Vec<_> = surfaces.map(|surface| surface.share_with_gpu().unwrap()).collect();
    (0..2).for_each(|seed| bound.assert_right(seed));
}

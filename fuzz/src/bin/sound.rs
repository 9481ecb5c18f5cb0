//! Any bytes must give samples or an error, in bounded time and memory.

#![no_main]

use anekit_formats::sound::{RATE, Sound};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The decoders' panics become errors, so libFuzzer's hook must not end the run at them.
    std::panic::set_hook(Box::new(|_| {}));
    if let Ok(mut sound) = Sound::of_bytes("input".into(), bytes.into()) {
        _ = sound.fill(&mut Vec::new(), 30 * RATE);
    }
});

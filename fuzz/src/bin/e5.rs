//! Any bytes must give a description or an error.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = anekit_formats::e5::read(bytes);
});

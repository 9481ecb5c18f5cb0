//! Whatever is read as a Core ML model must verify without a panic, and print as text that parses.

#![no_main]

use anekit_mil::text::{parse, print};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = anekit_formats::coreml::read_protobuf(bytes) else { return };
    model.program.functions.iter().for_each(|function| _ = anekit_mil::verify(function));
    parse(&print(&model.program)).expect("printed text parses");
});

//! Whatever parses must verify without a panic, and print as text that parses to a program that prints the same.

#![no_main]

use anekit_mil::text::{parse, print};

libfuzzer_sys::fuzz_target!(|source: &str| {
    let Ok(program) = parse(source) else { return };
    program.functions.iter().for_each(|function| _ = anekit_mil::verify(function));
    let printed = print(&program);
    assert_eq!(print(&parse(&printed).expect("printed text parses")), printed);
});

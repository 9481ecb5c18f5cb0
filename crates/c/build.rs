//! Tells the linker how the shared library is found and loaded.

const ON_MACOS: &[&str] = &["-install_name", "@rpath/libanekit.dylib"];
const ON_LINUX: &[&str] = &[
    // The interface only grows, so the name needs no version.
    "-Wl,-soname,libanekit.so",
    // Thread-local values outlive the last model, so their code must stay after a `dlclose`, as it does on macOS.
    "-Wl,-z,nodelete",
    // llguidance has a C interface too, which would take the place of a program's own copy.
    "-Wl,--exclude-libs,ALL",
];

fn main() {
    let is_macos = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos");
    for argument in if is_macos { ON_MACOS } else { ON_LINUX } {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
}

//! Keeps the library loaded and its symbols few on Linux, as for `libanekit`, whose build script has the reasons.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // `rustc-cdylib-link-arg` would reach the Python package's library too, and hide the provider there.
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete,--exclude-libs,ALL");
    }
}

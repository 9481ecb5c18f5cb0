//! `libanekit`. The comments of its public items are those of `include/anekit.h`, which a test writes from them.
//!
//! Each function is unsafe for the one reason that the header gives at its top: a pointer that is not null must be
//! valid. All else is checked, in [`arguments`].

#![allow(clippy::missing_safety_doc)]

mod arguments;

// The header has this order, which the blank lines keep rustfmt from sorting.
pub mod status;

pub mod options;

pub mod model;

pub mod tensor;

pub mod graph;

pub mod text;

pub mod speech;

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn the_header_is_that_of_the_source() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        let mut config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
        let version = env!("CARGO_PKG_VERSION");
        config.after_includes =
            Some(format!("\n// The version of this header.\n#define ANEKIT_VERSION \"{version}\""));
        let mut header = Vec::new();
        let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
        builder.generate().unwrap().write(&mut header);

        let path = folder.join("include/anekit.h");
        if std::env::var_os("ANEKIT_UPDATE_DOCS").is_some() {
            std::fs::write(&path, &header).unwrap();
        }
        assert!(
            std::fs::read(path).unwrap() == header,
            "run this test with ANEKIT_UPDATE_DOCS=1 to write the header"
        );
    }
}

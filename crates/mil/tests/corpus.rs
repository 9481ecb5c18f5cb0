//! Real files from Apple's compiler and from other projects, in the folder that `ANEKIT_CORPUS` names.

use std::fs;
use std::path::{Path, PathBuf};

use anekit_mil::text::{parse, print};
use anekit_mil::{Bytes, blob, verify};

fn mil_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let expand = |path: PathBuf| if path.is_dir() { mil_files(&path) } else { vec![path] };
    paths
        .flat_map(expand)
        .filter(|path| path.extension().is_some_and(|extension| extension == "mil"))
        .collect()
}

#[test]
#[ignore = "needs ANEKIT_CORPUS"]
fn every_file_parses_verifies_and_prints_back() {
    let files = mil_files(std::env::var("ANEKIT_CORPUS").expect("set ANEKIT_CORPUS").as_ref());
    assert!(files.len() > 40);
    for path in files {
        println!("{}", path.display());
        let text = fs::read_to_string(&path).unwrap();
        let mut program = parse(&text).unwrap();
        let printed = print(&program);
        assert!(parse(&printed).unwrap() == program);
        let is_hand_written = path.file_name().unwrap().to_string_lossy().starts_with("ane-");
        if !is_hand_written {
            for (ours, apples) in printed.lines().zip(text.lines()) {
                assert_eq!(ours, apples);
            }
        }
        if path.with_file_name("weights").exists() {
            blob::load(&mut program, |file| Ok(Bytes::new(fs::read(path.with_file_name(file)).unwrap())))
                .unwrap();
        }
        for function in program.functions.iter() {
            verify(function).unwrap();
        }
    }
}

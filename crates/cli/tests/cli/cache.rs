//! The cache of plans, seen through `sim`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::support::{Anekit, Fixture, anekit};

fn generate(cache: &Path) -> Anekit {
    let fixture = Fixture::named("llama");
    fixture
        .greedy()
        .model(&fixture.folder)
        .words("--device sim --placement engine")
        .env("ANEKIT_CACHE_DIR", cache)
}

fn entries(cache: &Path) -> Vec<PathBuf> {
    let listing = anekit("cache list").env("ANEKIT_CACHE_DIR", cache).json();
    let paths: Vec<PathBuf> = listing["entries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["path"].as_str().unwrap().into())
        .collect();
    assert_eq!(listing["bytes"], paths.iter().map(|path| path.metadata().unwrap().len()).sum::<u64>());
    paths
}

#[test]
fn a_plan_is_made_once_for_each_chip_and_again_when_damaged() {
    let scratch = tempfile::tempdir().unwrap();
    let (cache, expected) =
        (scratch.path().join("caché 1"), Fixture::named("llama").expected["greedy"].clone());
    let run = || assert_eq!(generate(&cache).json()["tokens"], expected);
    std::thread::scope(|scope| drop([scope.spawn(run), scope.spawn(run)]));
    let plans = || {
        let is_plan = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().starts_with("plan-");
        entries(&cache).into_iter().filter(is_plan).collect::<Vec<_>>()
    };
    let [entry] = &plans()[..] else { panic!("one plan was expected") };
    let inode = entry.metadata().unwrap().ino();
    let content = fs::read(entry).unwrap();
    run();
    assert_eq!(entry.metadata().unwrap().ino(), inode);

    let mut flipped = content.clone();
    flipped[content.len() / 2] ^= 1;
    for damaged in [&flipped, &content[..100], &[]] {
        fs::write(entry, damaged).unwrap();
        run();
        assert!(fs::read(entry).unwrap() == content);
    }
    generate(&cache).words("--chip m1").json();
    generate(&cache).words("--chip m2 --no-cache").json();
    assert_eq!(plans().len(), 2);
}

#[test]
fn changed_weights_get_another_plan() {
    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("p.mil");
    let cache = scratch.path().join("cache");
    // Only the last of twenty weights differs.
    for last in [1, 2] {
        let ty = "tensor<fp16, [20]>";
        let weights = format!("[{}{last}]", "0, ".repeat(19));
        fs::write(&program, format!("program(1.3) {{ func main<ios18>({ty} x) {{ {ty} y = add(x = x, y = {ty}({weights})); }} -> (y); }}")).unwrap();
        let header = format!("{:<53}\n", "{'descr':'<f2','fortran_order':False,'shape':(20,)}");
        fs::write(
            scratch.path().join("x.npy"),
            [b"\x93NUMPY\x01\x00\x36\x00", header.as_bytes(), &[0; 40]].concat(),
        )
        .unwrap();
        let run = anekit("run p.mil --input x=x.npy --device sim --placement engine").within(scratch.path());
        assert_eq!(run.env("ANEKIT_CACHE_DIR", &cache).json()["outputs"]["y"]["values"][19], f64::from(last));
    }
}

#[test]
fn the_limit_holds_and_clearing_spares_other_files() {
    let scratch = tempfile::tempdir().unwrap();
    let cache = scratch.path();
    generate(cache).json();
    let limit = (entries(cache)[0].metadata().unwrap().len() * 3 / 2).to_string();
    for leftover in ["killed.anekit-partial", "notes.txt"] {
        fs::write(cache.join(leftover), "text").unwrap();
    }
    generate(cache).words("--chip m1").env("ANEKIT_CACHE_LIMIT", limit).json();
    assert_eq!(entries(cache).len(), 1);
    let cleared = anekit("cache clear").env("ANEKIT_CACHE_DIR", cache).json();
    assert_eq!((&cleared["removed"], &cleared["bytes"]), (&1.into(), &0.into()));
    assert_eq!(
        fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(),
        ["notes.txt"]
    );

    generate(cache).env("ANEKIT_CACHE_LIMIT", "big").fails(2, &["ANEKIT_CACHE_LIMIT"]);
    assert!(generate(&cache.join("notes.txt")).exits(0).stderr.contains("going on without it"));
}

use std::fs;

use serde_json::json;

use crate::support::anekit;

const PROGRAM: &str = r#"program(1.3)
{
    func main<ios18>(state<tensor<fp16, [4]>> cache, tensor<fp16, [?, 4]> x) {
            tensor<fp16, [4]> w = const()[val = tensor<fp16, [4]>(BLOBFILE(path = string("@model_path/w.bin"), offset = uint64(64)))];
            tensor<fp16, [?, 4]> y = mystery(x = x, y = w);
        } -> (y);
}
"#;

fn words(numbers: &[u32], length: usize) -> Vec<u8> {
    let mut bytes: Vec<_> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
    bytes.resize(length, 0);
    bytes
}

#[test]
fn a_program_is_described_without_its_weights_and_printed() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("any name");
    fs::write(&file, format!("\u{feff}{}", PROGRAM.replace('\n', "\r\n"))).unwrap();
    let found = anekit("inspect").arg(&file).json();
    let function = &found["functions"][0];
    assert_eq!(
        [&found["format"], &function["name"], &function["operations"]],
        [&json!("mil"), &json!("main"), &json!(2)]
    );
    assert_eq!(function["inputs"][0]["state"], true);
    assert_eq!(function["outputs"], json!([{"name": "y", "dtype": "fp16", "shape": [null, 4]}]));
    assert_eq!(
        [&found["missing_files"], &found["problems"]],
        [&json!(["w.bin"]), &json!(["the op `mystery` is not supported"])]
    );
    assert_eq!(anekit("inspect --print").arg(&file).exits(0).stdout, PROGRAM);
}

#[test]
fn unaligned_blobs_are_listed_whatever_the_header_counts() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("w.bin");
    let halves = words(&[0xDEAD_BEEF, 1, 6, 0, 128], 64 + 6);
    let nibbles = words(&[0xDEAD_BEEF, 11, 2, 0, 198, 0, 4], 64 + 2);
    let bytes = [words(&[1, 2], 64), halves, nibbles].concat();
    fs::write(&file, &bytes).unwrap();
    let blobs = json!([
        {"offset": 64, "dtype": "fp16", "elements": 3, "bytes": 6},
        {"offset": 134, "dtype": "uint4", "elements": 3, "bytes": 2},
    ]);
    assert_eq!(anekit("inspect").arg(&file).json(), json!({"format": "blob", "blobs": blobs}));
    anekit("inspect --print").arg(&file).fails(2, &["no program"]);
    fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    anekit("inspect").arg(&file).fails(2, &["truncated"]);
}

#[test]
fn other_files_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let cases = [
        ("notes.txt", b"hello".to_vec(), "is not a MIL"),
        ("cut.hwx", words(&[0xBEEF_FACE, 0x80, 4, 2, 1, 72], 40), "truncated"),
        ("endless.hwx", words(&[0xBEEF_FACE, 0x80, 4, 2, u32::MAX, 8], 40), "a command is 0 bytes"),
        ("cut.e5", words(&[20], 16), "truncated"),
        (
            "deep.mil",
            format!("program(1.3) [a = {}", "state<".repeat(9999)).into_bytes(),
            "nest more than 64",
        ),
    ];
    for (name, content, cause) in cases {
        fs::write(scratch.path().join(name), content).unwrap();
        anekit("inspect").arg(scratch.path().join(name)).fails(2, &[name, cause]);
    }
}

//! The GGUF reader, and the plain reading of blocks, against files that the `gguf` package wrote.

use anekit_formats::gguf::Gguf;
use anekit_mil::{Bytes, Tensor};
use serde_json::json;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../tests/fixtures/gguf/{name}.gguf", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn refusal(bytes: Vec<u8>) -> String {
    Gguf::read(&Bytes::new(bytes)).err().expect("a refusal").to_string()
}

fn header(tensors: u64, keys: u64, rest: &[&[u8]]) -> Vec<u8> {
    [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes(), &rest.concat()].concat()
}

#[test]
fn each_form_has_the_weights_that_the_gguf_package_finds() {
    let file = Gguf::read(&Bytes::new(fixture("forms"))).unwrap();
    assert_eq!(file.tensors.len(), 24);
    for [blocks, expected] in file.tensors.as_chunks().0 {
        assert_eq!(blocks.form, blocks.name);
        let (tensor, expected) = (blocks.tensor().unwrap(), expected.tensor().unwrap());
        assert_eq!(tensor.shape(), [2, 256]);
        let agree = |actual: &Tensor, expected: &Tensor| {
            let pairs = actual.to_f64().into_iter().zip(expected.to_f64());
            pairs
                .into_iter()
                .all(|(actual, expected)| (actual - expected).abs() <= 1e-6 * expected.abs().max(1.0))
        };
        assert!(agree(&tensor, &expected), "{}", blocks.name);
        assert!(agree(&tensor.narrow(0, 1, 1), &expected.narrow(0, 1, 1)), "{}", blocks.name);
        let mut middle = vec![0.0; 300];
        tensor.read_f32(7, &mut middle);
        assert_eq!(middle, tensor.to_f32()[7..307]);
    }
}

#[test]
fn metadata_keeps_its_types() {
    let file = Gguf::read(&Bytes::new(fixture("qwen3"))).unwrap();
    assert_eq!(file.value("general.architecture"), Some(json!("qwen3")));
    assert_eq!(file.value("qwen3.block_count"), Some(json!(2)));
    assert_eq!(file.value("qwen3.attention.layer_norm_rms_epsilon"), Some(json!(1e-6)));
    assert_eq!(file.value("tokenizer.ggml.merges"), Some(json!(["t h", "th e"])));
    assert_eq!(file.value("absent"), None);
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let whole = fixture("forms");
    for length in (0..1500).chain((1500..whole.len()).step_by(97)) {
        assert!(refusal(whole[..length].into()).contains("truncated"), "{length}");
    }
}

#[test]
fn no_change_of_a_byte_in_the_header_panics() {
    let whole = fixture("forms");
    let mut refused = 0;
    for at in 0..1200 {
        for byte in [0, 0x7f, 0xff] {
            let mut changed = whole.clone();
            changed[at] = byte;
            let read = |file: Gguf| file.tensors.iter().try_for_each(|entry| entry.tensor().map(drop));
            refused += usize::from(Gguf::read(&Bytes::new(changed)).and_then(read).is_err());
        }
    }
    assert!(refused > 1000, "{refused}");
}

#[test]
fn sizes_past_the_limits_are_refused_before_anything_is_allocated() {
    let key = b"\x01\0\0\0\0\0\0\0k";
    let huge = u64::MAX.to_le_bytes();
    for (file, phrase) in [
        (header(u64::MAX, 0, &[]), "tensors, where the limit"),
        (header(0, u64::MAX, &[]), "keys, where the limit"),
        (header(0, 1, &[&huge]), "bytes in a name"),
        (header(0, 1, &[key, b"\x09\0\0\0\0\0\0\0", &huge]), "items in lists"),
        (header(0, 1, &[key, b"\x09\0\0\0\x09\0\0\0", &huge]), "lists within lists"),
        (header(0, 1, &[key, b"\x08\0\0\0", &huge]), "truncated"),
        (header(0, 2, &[key, b"\0\0\0\0\0", key, b"\0\0\0\0\0"]), "occurs twice"),
        (header(1, 0, &[key, b"\x02\0\0\0", &huge, &huge, &[0; 12]]), "too large"),
        (b"GGUF\0\0\0\x03".into(), "big-endian"),
        (b"GGUF\x01\0\0\0".into(), "version 1"),
        (b"<html>".into(), "does not begin"),
    ] {
        let message = refusal(file);
        assert!(message.contains(phrase), "{message}");
    }
}

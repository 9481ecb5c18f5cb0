mod common;

use std::fs;
use std::io::Write;

use anekit_formats::output;
use anekit_mil::{Builder, DType, OpKind, Program, Tensor, TensorType, args, blob, text};
use anekit_models::files;
use common::assert_refused;
use tempfile::TempDir;

#[test]
fn text_is_decoded_or_refused_with_its_line() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("text");
    let read = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        files::read_text(&path)
    };
    for bytes in
        [&b"\xEF\xBB\xBF\xC3\xA9\r\n"[..], b"\xFF\xFE\xE9\0\r\0\n\0", b"\xFE\xFF\0\xE9\0\n", b"\xC3\xA9\r"]
    {
        assert_eq!(read(bytes).unwrap(), "é\n");
    }
    assert_refused(read(b"a\nb\n\xFF"), "line 3 is not valid UTF-8");
    assert_refused(read(b"\xFF\xFE\n\0a"), "line 2 is not valid UTF-16");
    assert_refused(read(b"a\0\n\0"), "line 1 holds a NUL");
    // Each shift puts the end of a piece somewhere else in a character or a CRLF.
    for shift in 0..5 {
        let text = "x".repeat(shift) + &"語\r\n".repeat(30_000);
        assert!(read(text.as_bytes()).unwrap() == text.replace("\r\n", "\n"));
        assert_refused(read(&[text.as_bytes(), b"\0"].concat()), "line 30001 holds a NUL");
    }
    assert_refused(files::read_text(folder.path()), "is a folder");
    fs::File::create(&path).unwrap().set_len((256 << 20) + 1).unwrap();
    assert_refused(files::read_text(&path), "over 256 MiB");
}

#[test]
fn a_mapping_outlives_the_replacement_of_its_file() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("atomic");
    let plain = folder.path().join("plain");
    output::replace(&path, |file| file.write_all(b"old")).unwrap();
    let old = files::map(&path).unwrap();
    output::replace(&path, |_| Ok(())).unwrap();
    assert_eq!((&*old, &*files::map(&path).unwrap()), (&b"old"[..], &b""[..]));

    fs::write(&plain, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n").unwrap();
    assert_refused(files::map(&plain), "Git LFS pointer");
    assert_eq!(path.metadata().unwrap().permissions(), plain.metadata().unwrap().permissions());
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_program_is_loaded_with_its_weights() {
    let weight = Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.0]);
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp32, [1, 2])).unwrap();
    let y = builder.op(OpKind::Linear, args![x = x, weight = weight.clone()]).unwrap();
    builder.output("y", y).unwrap();
    let mut program = Program::new(vec![builder.finish()]);
    let weights = blob::store(&mut program, "weights.bin", |_| true);

    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.mil");
    fs::write(&path, text::print(&program)).unwrap();
    assert_refused(files::load_mil(&path), &format!("{}: the weight file", path.display()));
    fs::write(folder.path().join("weights.bin"), &*weights).unwrap();
    let function = files::load_mil(&path).unwrap().functions.remove(0);
    assert_eq!(function.constant(function.body.ops[0].results[0]), Some(&weight));
    fs::write(&path, text::print(&program).replace("[1, 2]> x", "[1, 3]> x")).unwrap();
    assert_refused(files::load_mil(&path), "`weight` must be [outputs, 3]");
}

//! Weight files.

use anekit_mil::blob::{self, BlobWriter};
use anekit_mil::{Bytes, DType, Tensor, TensorType, f16};

fn halves() -> Tensor {
    Tensor::new([3], [1.0, 2.0, 3.0].map(f16::from_f32).to_vec())
}

#[test]
fn writes_apples_layout() {
    let mut writer = BlobWriter::default();
    let packed = Tensor::from_integers(TensorType::new(DType::UInt6, [2]), [0b11_0001, 0b10_1010]);
    assert_eq!([writer.push(&halves()), writer.push(&packed)], [Some(64), Some(192)]);
    let mut expected = vec![0; 258];
    let fields: [(usize, &[u8]); 5] = [
        (0, &[2, 0, 0, 0, 2]),
        (64, &[0xEF, 0xBE, 0xAD, 0xDE, 1, 0, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0, 128]),
        (128, &[0, 0x3C, 0, 0x40, 0, 0x42]),
        (192, &[0xEF, 0xBE, 0xAD, 0xDE, 13, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 4]),
        (256, &[0b1011_0001, 0b1010]),
    ];
    for (at, bytes) in fields.iter() {
        expected[*at..][..bytes.len()].copy_from_slice(bytes);
    }
    let file = writer.finish();
    assert_eq!(*file, expected);
    assert_eq!(blob::read(&file, 192, packed.ty()).unwrap(), packed);
}

#[test]
fn reports_a_file_that_disagrees_with_the_program() {
    let mut writer = BlobWriter::default();
    writer.push(&halves());
    let file = writer.finish();
    let mut no_position = file.to_vec();
    no_position[80] = 0;
    let cases = [
        (file.window(0, 130).unwrap(), 64, halves().ty().clone(), "truncated"),
        (file.clone(), 0, halves().ty().clone(), "no blob starts at offset 0"),
        (file.clone(), u64::MAX, halves().ty().clone(), "truncated"),
        (file.clone(), 64, TensorType::new(DType::Fp16, [4]), "has 6 bytes"),
        (file.clone(), 64, TensorType::new(DType::Int16, [3]), "holds fp16"),
        (Bytes::new(no_position), 64, halves().ty().clone(), "places its data at 0"),
    ];
    for (file, offset, ty, expected) in cases {
        let message = blob::read(&file, offset, &ty).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_path_cannot_leave_the_models_folder() {
    for path in ["@model_path/../secret", "/etc/passwd", "@model_path//etc/passwd"] {
        let text = format!(
            r#"program(1.3) {{ func main<ios18>() {{
                fp16 w = const()[val = fp16(BLOBFILE(path = string("{path}"), offset = uint64(64)))];
            }} -> (w); }}"#
        );
        let mut program = anekit_mil::text::parse(&text).unwrap();
        let message = blob::load(&mut program, |path| panic!("opened {path}")).unwrap_err().to_string();
        assert!(message.contains("outside the model's folder"), "{message}");
    }
}

#[test]
fn packed_codes_are_cut_alike_on_and_off_the_edges_of_bytes() {
    let ty = TensorType::new(DType::UInt4, [3, 10, 1]);
    let codes = Tensor::from_integers(ty, (0..30).map(|index| index * 7 % 16));
    for (start, length) in [(0, 4), (4, 6), (1, 4), (2, 3)] {
        let expected = codes.cast(DType::UInt8).narrow(1, start, length).cast(DType::UInt4);
        assert_eq!(codes.narrow(1, start, length), expected);
    }
}

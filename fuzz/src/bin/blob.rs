//! Whatever is listed must be readable as the tensor that its record describes.

#![no_main]

use anekit_mil::{Bytes, DType, TensorType, blob};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = Bytes::new(bytes.to_vec());
    _ = blob::read(&file, bytes.first().copied().unwrap_or(0).into(), &TensorType::new(DType::Fp16, [4]));
    for record in blob::list(&file).unwrap_or_default() {
        let Some((dtype, count)) = record.dtype().zip(record.elements()) else { continue };
        if dtype.bytes(count as usize) as u64 == record.length {
            let tensor = blob::read(&file, record.offset, &TensorType::new(dtype, [count as usize]));
            assert_eq!(tensor.expect("a listed blob is readable").to_f32().len() as u64, count);
        }
    }
});

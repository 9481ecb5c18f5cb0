//! PNG and JPEG files, as `uint8` tensors of `[height, width, channels]`.

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anekit::{DType, Tensor};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::failure::{Failure, Outcome};

/// The longest side of a picture that is read.
const MOST_PIXELS_ACROSS: usize = 16384;

type Decoded = Result<([usize; 3], Vec<u8>), Box<dyn Error>>;

pub fn recognises(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["png", "jpg", "jpeg"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    })
}

pub fn read(path: &Path) -> Outcome<Tensor> {
    let file = anekit_formats::files::open(path)?;
    let decode = || {
        let mut reader = BufReader::new(file);
        let decoded = match reader.fill_buf()? {
            [0x89, b'P', b'N', b'G', ..] => png(reader),
            [0xFF, 0xD8, ..] => jpeg(reader),
            _ => return Err("it is neither PNG nor JPEG".into()),
        };
        decoded.map_err(|error| {
            format!("it is truncated, damaged or too large ({})", error.to_string().trim()).into()
        })
    };
    let decoded: Decoded = decode();
    let (shape, bytes) =
        decoded.map_err(|error| Failure::Input(format!("cannot read {}: {error}", path.display())))?;
    Ok(Tensor::from_bytes(DType::UInt8, &shape, bytes)?)
}

fn png(reader: BufReader<File>) -> Decoded {
    let mut decoder = png::Decoder::new(reader);
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    let mut reader = decoder.read_info()?;
    let width = reader.info().width as usize;
    let height = reader.info().height as usize;
    if width.max(height) > MOST_PIXELS_ACROSS {
        return Err(format!("a side is over {MOST_PIXELS_ACROSS} pixels").into());
    }
    let mut bytes = vec![0; reader.output_buffer_size().ok_or("it is too large for memory")?];
    let samples = reader.next_frame(&mut bytes)?.color_type.samples();
    // An even number of samples ends with alpha.
    let channels = if samples < 3 { 1 } else { 3 };
    Ok((
        [height, width, channels],
        bytes.chunks_exact(samples).flat_map(|pixel| &pixel[..channels]).copied().collect(),
    ))
}

fn jpeg(reader: BufReader<File>) -> Decoded {
    let options =
        DecoderOptions::default().set_max_width(MOST_PIXELS_ACROSS).set_max_height(MOST_PIXELS_ACROSS);
    // Otherwise the missing part of a truncated picture is grey.
    let mut decoder = JpegDecoder::new_with_options(reader, options.set_strict_mode(true));
    let bytes = decoder.decode()?;
    let (width, height) =
        decoder.dimensions().filter(|(width, height)| width * height > 0).ok_or("it has no pixels")?;
    Ok(([height, width, bytes.len() / (width * height)], bytes))
}

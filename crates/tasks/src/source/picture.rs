//! Pictures, as image inputs take them.

use anekit_formats::coreml::Image;
use anekit_mil::{DType, Tensor};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channels {
    Gray,
    Rgb,
    Bgr,
}

impl From<Image> for Channels {
    fn from(image: Image) -> Self {
        match image {
            Image::Gray => Self::Gray,
            Image::Rgb => Self::Rgb,
            Image::Bgr => Self::Bgr,
        }
    }
}

/// Whether a tensor is laid out as decoders give pictures: grey, RGB or RGBA bytes, row by row.
pub fn is_picture(tensor: &Tensor) -> bool {
    tensor.dtype() == DType::UInt8 && matches!(tensor.shape(), [_, _, 1 | 3 | 4])
}

/// A picture as `[1, channels, height, width]`, without its alpha.
pub fn planes(picture: &Tensor, channels: Channels) -> Tensor {
    let shape = picture.shape();
    let depth = picture.ty().width();
    let pixels =
        || picture.bytes().chunks_exact(depth).map(|pixel| [0, 1, 2].map(|channel| pixel[channel % depth]));
    let ordered = |order: [usize; 3]| {
        order.into_iter().flat_map(|channel| pixels().map(move |pixel| pixel[channel])).collect()
    };
    // The weights of ITU-R BT.601.
    let luma = |[red, green, blue]: [u8; 3]| {
        (0.299 * f32::from(red) + 0.587 * f32::from(green) + 0.114 * f32::from(blue)).round() as u8
    };
    let (count, bytes) = match channels {
        Channels::Gray => (1, pixels().map(luma).collect()),
        Channels::Rgb => (3, ordered([0, 1, 2])),
        Channels::Bgr => (3, ordered([2, 1, 0])),
    };
    Tensor::new([1, count, shape[0], shape[1]], bytes)
}

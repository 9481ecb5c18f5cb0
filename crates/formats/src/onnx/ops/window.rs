//! The geometry that convolutions and pools share.

use anekit_mil::{DType, Result, ensure, shape};

use super::{Node, Value};

/// How a kernel slides along one spatial axis.
#[derive(Clone, Copy)]
pub struct Slide {
    pub input: usize,
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
    pub output: usize,
}

impl Slide {
    pub fn reach(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// How far the last window extends past the padding, as it may with `ceil_mode`.
    pub fn overhang(&self) -> usize {
        ((self.output - 1) * self.stride + self.reach())
            .saturating_sub(self.pads[0] + self.input + self.pads[1])
    }

    /// The input position under a tap. It is negative or past the end in the padding.
    pub fn source(&self, position: usize, tap: usize) -> i64 {
        (position * self.stride + tap * self.dilation) as i64 - self.pads[0] as i64
    }
}

pub struct Window(pub Vec<Slide>);

impl Window {
    /// A node's settings as they are written, with no output extents yet.
    pub fn settings(node: Node, input: &[usize], kernel: &[usize]) -> Result<Self> {
        let axes = input.len();
        ensure!(kernel.len() == axes, "a kernel of {kernel:?} does not fit spatial axes of {input:?}");
        ensure!(
            !kernel.contains(&0) && !input.contains(&0),
            "neither the kernel {kernel:?} nor the input {input:?} may be empty"
        );
        let strides = node.sizes("strides", axes, 1)?;
        let dilations = node.sizes("dilations", axes, 1)?;
        let pads = node.sizes("pads", 2 * axes, 0)?;
        shape::checked_count(kernel)?;
        let slide = |axis: usize| Slide {
            input: input[axis],
            size: kernel[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            pads: [pads[axis], pads[axes + axis]],
            output: 0,
        };
        Ok(Self((0..axes).map(slide).collect()))
    }

    pub fn of(node: Node, input: &[usize], kernel: &[usize]) -> Result<Self> {
        let mut window = Self::settings(node, input, kernel)?;
        let auto_pad = auto_pad(node)?;
        let rounds_up = node.flag("ceil_mode", false)? && auto_pad == "NOTSET";
        for slide in &mut window.0 {
            let needed = (slide.input.div_ceil(slide.stride) - 1) * slide.stride + slide.reach();
            match auto_pad {
                "NOTSET" => {}
                "VALID" => slide.pads = [0, 0],
                _ => slide.pads = halves(needed.saturating_sub(slide.input), auto_pad),
            }
            let padded =
                slide.pads[0] + slide.input + slide.pads[1] + if rounds_up { slide.stride - 1 } else { 0 };
            ensure!(
                padded >= slide.reach(),
                "a kernel of {kernel:?} does not fit an input of {input:?}, padding included"
            );
            slide.output = (padded - slide.reach()) / slide.stride + 1;
            if rounds_up && (slide.output - 1) * slide.stride >= slide.pads[0] + slide.input {
                slide.output -= 1;
            }
        }
        shape::checked_count(&window.each(|slide| slide.output))?;
        Ok(window)
    }

    pub fn each<T>(&self, field: impl Fn(&Slide) -> T) -> Vec<T> {
        self.0.iter().map(field).collect()
    }

    pub fn product(&self, field: impl Fn(&Slide) -> usize) -> usize {
        self.0.iter().map(field).product()
    }

    /// For each output position and each tap, the row-major place in an input plane. Padding is at the place
    /// just past the plane's end.
    pub fn places<'a>(&self, node: Node<'a>) -> Result<Value<'a>> {
        let taps = self.product(|slide| slide.size);
        let plane = self.product(|slide| slide.input);
        node.emitter.table(DType::Int32, &[self.product(|slide| slide.output), taps], |index| {
            let mut position = index / taps;
            let mut tap = index % taps;
            let mut place = 0;
            let mut stride = 1;
            for slide in self.0.iter().rev() {
                let source = slide.source(position % slide.output, tap % slide.size);
                if !(0..slide.input as i64).contains(&source) {
                    return plane as f64;
                }
                (position, tap) = (position / slide.output, tap / slide.size);
                (place, stride) = (place + source as usize * stride, stride * slide.input);
            }
            place as f64
        })
    }
}

pub fn auto_pad(node: Node) -> Result<&'static str> {
    // Some exporters write the default as an empty string.
    if node.text("auto_pad")?.is_some_and(|text| text.is_empty()) {
        return Ok("NOTSET");
    }
    node.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

/// Shares padding between the two ends of an axis.
pub fn halves(total: usize, auto_pad: &str) -> [usize; 2] {
    if auto_pad == "SAME_UPPER" { [total / 2, total.div_ceil(2)] } else { [total.div_ceil(2), total / 2] }
}

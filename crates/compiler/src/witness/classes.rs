//! Sorts an op into the forms of the table. The limits here are as far as the witnesses go, so lowering keeps to them.

use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::{layout, windows};
use anekit_mil::{DType, Literal, OpKind, ValueId};

use super::Feature;
use crate::rules::{MAX_DEPTH, MAX_POOL_WIDTH, Site};

/// The height and width of the largest kernel that every chip takes.
pub const LARGEST_KERNEL: [usize; 2] = [29, 13];
pub const LARGEST_GROUPED_KERNEL: usize = 9;
pub const LARGEST_DILATED_KERNEL: usize = 3;
pub const MOST_STRIDE: usize = 8;
pub const MOST_DILATION: usize = 8;
pub const MOST_PADDING: usize = 16;
/// The most terms in a convolution's sums, and in those of a matmul by a constant.
pub const MOST_TERMS: usize = 28_800;
pub const MOST_TERMS_BY_CONSTANT: usize = 4096;
/// The longest side of an average pool's window.
pub const LARGEST_AVERAGE: usize = 14;
/// Apple's compiler slows sharply when a dozen branches meet in one op (R-FAN-IN).
pub const MOST_BRANCHES: usize = 8;
/// The transposes that have a witness. Each exchanges two axes.
pub const SWAPS: [[usize; 4]; 4] = [[0, 1, 3, 2], [0, 2, 1, 3], [0, 3, 2, 1], [1, 0, 2, 3]];

const AXES: [&str; 4] = ["batch", "channels", "height", "width"];
const BROADCASTING: &[OpKind] = &[
    OpKind::Add,
    OpKind::Sub,
    OpKind::Mul,
    OpKind::RealDiv,
    OpKind::Pow,
    OpKind::Maximum,
    OpKind::Minimum,
    OpKind::Equal,
    OpKind::NotEqual,
    OpKind::Greater,
    OpKind::GreaterEqual,
    OpKind::Less,
    OpKind::LessEqual,
    OpKind::Select,
];

pub fn features(site: Site) -> Vec<Feature> {
    if site.is(&[OpKind::Const]) {
        let is_unread = site.readers().next().is_none();
        return Vec::from_iter(is_unread.then(|| Feature::Class("no reader".into())));
    }
    let classes = match site.result() {
        Some(result) if result.rank() == 4 => classes(site).unwrap_or_else(|| vec!["unknown shapes".into()]),
        _ => vec!["a rank other than 4".into()],
    };
    let arguments = Feature::Arguments(arguments(site));
    [arguments].into_iter().chain(classes.into_iter().map(Feature::Class)).collect()
}

fn arguments(site: Site) -> String {
    let describe = |(name, values): &(String, Vec<ValueId>)| match values[..] {
        [value] => kind(site, value).map_or(name.clone(), |kind| format!("{name}={kind}")),
        _ => name.clone(),
    };
    let mut arguments: Vec<_> = site.op.args.iter().map(describe).collect();
    arguments.sort();
    arguments.join(", ")
}

/// What sets an operand apart from a computed tensor that is not broadcast, and from an attribute.
fn kind(site: Site, value: ValueId) -> Option<&'static str> {
    let ty = site.graph.ty(value)?;
    let is_broadcast = site.is(BROADCASTING) && ty.shape != site.result()?.shape;
    let Some(literal) = &site.graph.function[value].constant else {
        if site.graph.is_baked(value) {
            return Some("compressed");
        }
        return is_broadcast.then_some("broadcast");
    };
    if matches!(ty.dtype, DType::Int32 | DType::String) || (ty.dtype == DType::Bool && ty.rank() == 0) {
        return None;
    }
    Some(match literal {
        Literal::Tensor(number) if ty.rank() == 0 && number.to_f64()[0].is_infinite() => "infinity",
        _ if ty.rank() == 0 => "scalar",
        _ if is_broadcast => "broadcast constant",
        _ => "constant",
    })
}

fn classes(site: Site) -> Option<Vec<String>> {
    let integers = |name| Some(site.numbers(name)?.iter().map(|&number| number as i64).collect::<Vec<_>>());
    let class = match site.op.kind {
        OpKind::Conv => return convolution(site),
        OpKind::MaxPool | OpKind::AvgPool => return pool(site),
        OpKind::Matmul => return matmul(site),
        OpKind::Concat => return concat(site),
        OpKind::Cast => format!("{} to {}", site.ty("x")?.dtype, site.result()?.dtype),
        OpKind::Quantize => site.result()?.dtype.to_string(),
        OpKind::Transpose => format!("perm {:?}", integers("perm")?),
        OpKind::Softmax => format!("axis {}", site.number("axis")?),
        OpKind::Reverse => format!("axes {:?}", integers("axes")?),
        OpKind::ReduceSum | OpKind::ReduceMax | OpKind::ReduceMin => format!("axes {:?}", integers("axes")?),
        OpKind::UpsampleNearestNeighbor => {
            format!(
                "factors {} and {}",
                site.number("scale_factor_height")?,
                site.number("scale_factor_width")?
            )
        }
        OpKind::SliceBySize | OpKind::SliceByIndex => slice(site)?,
        OpKind::Pad => {
            let is_planar = site.numbers("pad")?.iter().rev().skip(4).all(|&margin| margin == 0.0);
            let is_zero = site.text("mode")? == "constant" && site.number("constant_val")? == 0.0;
            if is_planar && is_zero { "zeros round the height and width" } else { "other margins" }.into()
        }
        _ if site.is_weight() => {
            if site.result()?.shape[2..] == [1, 1] { "a 1x1 kernel" } else { "a larger kernel" }.into()
        }
        _ => return Some(Vec::new()),
    };
    Some(vec![class])
}

/// The class of a quantity that the witnesses cover up to `limit`.
fn bounded(what: &str, quantity: usize, limit: usize) -> String {
    format!("{what} {} {limit}", if quantity <= limit { "up to" } else { "above" })
}

fn convolution(site: Site) -> Option<Vec<String>> {
    let conv @ Conv { height, width, .. } = Conv::of(&site.call()?).ok()?;
    let side = height.size.max(width.size);
    let mut classes = vec![bounded("terms", conv.patch_length(), MOST_TERMS)];
    if height.size > 1 {
        classes.push(bounded("kernel height", height.size, LARGEST_KERNEL[0]));
    }
    if width.size > 1 {
        classes.push(bounded("kernel width", width.size, LARGEST_KERNEL[1]));
    }
    if let stride @ 2.. = height.stride.max(width.stride) {
        classes.push(bounded("stride", stride, MOST_STRIDE));
    }
    if let dilation @ 2.. = height.dilation.max(width.dilation) {
        classes.push(bounded("dilation", dilation, MOST_DILATION));
        classes.push(bounded("dilation and a kernel", side, LARGEST_DILATED_KERNEL));
    }
    if conv.groups > 1 {
        classes.push(bounded("groups and a kernel", side, LARGEST_GROUPED_KERNEL));
        if site.source("weight").is_some_and(Site::is_weight) {
            classes.push("groups and compressed weights".into());
        }
    }
    let margins = [height.pad_before, height.pad_after, width.pad_before, width.pad_after];
    if let margin @ 1.. = margins.into_iter().max()? {
        classes.push(bounded("padding", margin, MOST_PADDING));
    }
    if height.pad_before != height.pad_after || width.pad_before != width.pad_after {
        classes.push("uneven padding".into());
    }
    if conv.batch > 1 {
        classes.push("a batch".into());
    }
    Some(classes)
}

fn pool(site: Site) -> Option<Vec<String>> {
    let Conv { height, width, .. } = windows::geometry(&site.call()?).ok()?;
    let largest = if site.is(&[OpKind::MaxPool]) { MAX_POOL_WIDTH } else { LARGEST_AVERAGE };
    let mut classes = vec![bounded("a window", height.size.max(width.size), largest)];
    for window in [height, width] {
        if window.stride > window.size {
            classes.push("a stride above the window".into());
        } else if window.stride > 1 {
            classes.push(format!("stride {}", window.stride));
        }
        if window.pad_before != window.pad_after || window.pad_before >= window.size {
            classes.push("uneven or wide padding".into());
        } else if window.pad_before > 0 {
            classes.push("even padding".into());
        }
    }
    for flag in ["ceil_mode", "exclude_padding_from_average"] {
        if site.number(flag) == Some(1.0) {
            classes.push(flag.into());
        }
    }
    Some(classes)
}

fn matmul(site: Site) -> Option<Vec<String>> {
    let [_, depth, _] = site.matrices()?;
    let batch = |name| site.shape(name)?.split_last_chunk::<2>().map(|(batch, _)| batch);
    let result = &site.result()?.shape[..2];
    let is_transposed = ["transpose_x", "transpose_y"].iter().any(|flag| site.number(flag) == Some(1.0));
    let mut classes = Vec::new();
    if site.is_baked("y") {
        classes.push(bounded("terms by a constant", depth, MOST_TERMS_BY_CONSTANT));
        classes.push(format!("a constant of rank {}", site.ty("y")?.rank()));
        if is_transposed {
            classes.push("a constant and a transpose".into());
        }
    } else {
        classes.push(bounded("terms", depth, MAX_DEPTH));
    }
    if depth == 1 {
        classes.push("one term".into());
    }
    if result[0] > 1 {
        classes.push("a batch".into());
    }
    if batch("x")? != result {
        classes.push("x broadcast".into());
    }
    if !batch("y")?.is_empty() && batch("y")? != result {
        classes.push(if site.is_baked("y") { "a constant broadcast" } else { "y broadcast" }.into());
    }
    Some(classes)
}

fn concat(site: Site) -> Option<Vec<String>> {
    let parts = site.op.list("values");
    let mut classes =
        vec![format!("axis {}", site.number("axis")?), bounded("parts", parts.len(), MOST_BRANCHES)];
    match parts.iter().filter(|&&part| site.graph.is_baked(part)).count() {
        0 => {}
        1 if parts.len() == 2 => classes.push("a constant as one of two parts".into()),
        _ => classes.push("constants among several parts".into()),
    }
    Some(classes)
}

fn slice(site: Site) -> Option<String> {
    let spans = layout::spans(&site.call()?).ok()?;
    let extents = site.shape("x")?;
    let cuts: Vec<_> = (0..4).filter(|&axis| spans[axis].length < extents[axis]).collect();
    let [axis] = cuts[..] else { return Some("a cut of several axes".into()) };
    Some(match spans[axis].step {
        1 => format!("a cut of the {}", AXES[axis]),
        step => format!("stride {step} from {} on the {}", spans[axis].start, AXES[axis]),
    })
}

//! Ops that early versions of ONNX had as experiments, and older homes of standard ones. Files still hold them, and
//! ONNX Runtime runs them.

use anekit_mil::{OpKind, Result, ensure};

use super::{Definition, Node, Value, as_op, op};

pub const OPS: &[Definition] = &[
    op("Affine", 1, "alpha beta", |node| {
        node.input(0)?.mul(node.float("alpha", 1.0)?)?.add(node.float("beta", 0.0)?)
    }),
    op("ScaledTanh", 1, "alpha beta", |node| {
        node.input(0)?.mul(node.float("beta", 1.0)?)?.tanh()?.mul(node.float("alpha", 1.0)?)
    }),
    op("ParametricSoftplus", 1, "alpha beta", |node| {
        node.input(0)?.mul(node.float("beta", 1.0)?)?.unary(OpKind::Softplus)?.mul(node.float("alpha", 1.0)?)
    }),
    op("ImageScaler", 1, "bias scale", |node| {
        let x = node.input(0)?;
        let [_, channels, _, _] = x.dims()?;
        let bias = node.floats("bias")?.unwrap_or_default();
        ensure!(bias.len() == channels, "`bias` has {} entries for {channels} channels", bias.len());
        let bias = node.emitter.table(x.dtype(), &[channels, 1, 1], |channel| bias[channel].into())?;
        x.scale(node.float("scale", 1.0)?)?.add(bias)
    }),
    op("Crop", 1, "border scale", crop),
    op("DynamicSlice", 4, "", |node| as_op(node, "Slice", &node.given()?)),
    op("MemcpyFromHost", 1, "", |node| node.input(0)),
    op("MemcpyToHost", 1, "", |node| node.input(0)),
    op("com.microsoft.GridSample", 2, "align_corners mode padding_mode", |node| {
        as_op(Node { opset: 16, ..node }, "GridSample", &node.given()?)
    }),
    op("com.microsoft.Trilu", 2, "upper", |node| as_op(node, "Trilu", &node.given()?)),
];

/// `border` is left, top, right and bottom. `scale` is the height and the width to keep, in place of the last two.
fn crop(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let [_, _, height, width] = x.dims()?;
    let border = node.sizes("border", 4, 0)?;
    let mut kept =
        vec![height.saturating_sub(border[1] + border[3]), width.saturating_sub(border[0] + border[2])];
    if node.has("scale") {
        kept = node.sizes("scale", 2, 1)?;
    }
    ensure!(
        !kept.contains(&0) && border[1] + kept[0] <= height && border[0] + kept[1] <= width,
        "a border of {border:?} does not leave {kept:?} of a picture of {height} by {width}"
    );
    x.narrow(2, border[1], kept[0])?.narrow(3, border[0], kept[1])
}

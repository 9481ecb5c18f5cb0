//! Ops whose results have a size that depends on their inputs' values. They are worked out as they are translated.

use std::collections::BTreeMap;

use anekit_mil::{DType, Result, Tensor, ensure, shape};

use super::{Definition, Node, Value, op, several};

pub const OPS: &[Definition] = &[
    op("NonZero", 1, "", |node| {
        let shape = shape::with_rank(&node.input(0)?.shape(), 1);
        let found = nonzero(node.input(0)?)?;
        let strides = shape::strides(&shape);
        node.emitter.table(DType::Int64, &[shape.len(), found.len()], |index| {
            let axis = index / found.len();
            (found[index % found.len()] / strides[axis] as usize % shape[axis]) as f64
        })
    }),
    op("Compress", 2, "axis", |node| {
        let (x, axis) = along_axis(node)?;
        x.gather(axis, indices(node, &nonzero(node.input(1)?)?)?)
    }),
    op("NonMaxSuppression", 5, "center_point_box", suppress),
    several("Unique", 1, "axis sorted", unique),
];

/// For one of these ops, the axes of its result that a later stage may pad.
pub fn counted_axes(op: &str) -> Option<&'static [usize]> {
    match op {
        "NonZero" => Some(&[1]),
        "NonMaxSuppression" => Some(&[0]),
        "Compress" | "Unique" => Some(&[]),
        _ => None,
    }
}

/// The first input and the `axis`. Without one, the input is flattened.
fn along_axis(node: Node) -> Result<(Value, usize)> {
    let x = if node.has("axis") { node.input(0)? } else { node.input(0)?.flatten()? };
    Ok((x, x.axis(node.int("axis", 0)?)?))
}

fn indices<'a>(node: Node<'a>, numbers: &[usize]) -> Result<Value<'a>> {
    node.emitter.table(DType::Int64, &[numbers.len()], |index| numbers[index] as f64)
}

/// The row-major positions of the elements that are not zero.
fn nonzero(x: Value) -> Result<Vec<usize>> {
    let numbers = x.known()?.to_f64().into_iter().enumerate();
    Ok(numbers.filter(|(_, number)| *number != 0.0).map(|(at, _)| at).collect())
}

fn unique(node: Node) -> Result<Vec<Value>> {
    let (x, axis) = along_axis(node)?;
    let keys = ordered(&x.move_axis(axis, 0)?.known()?);
    let extent = x.shape()[axis];
    let width = keys.len().checked_div(extent).unwrap_or(0);
    let mut places: BTreeMap<&[i128], Vec<usize>> = BTreeMap::new();
    for index in 0..extent {
        places.entry(&keys[index * width..][..width]).or_default().push(index);
    }
    let mut groups: Vec<_> = places.into_values().collect();
    if !node.flag("sorted", true)? {
        groups.sort();
    }
    let mut inverse = vec![0; extent];
    for (group, places) in groups.iter().enumerate() {
        places.iter().for_each(|&place| inverse[place] = group);
    }
    let firsts = indices(node, &groups.iter().map(|places| places[0]).collect::<Vec<_>>())?;
    let counts = indices(node, &groups.iter().map(Vec::len).collect::<Vec<_>>())?;
    Ok(vec![x.gather(axis, firsts)?, firsts, indices(node, &inverse)?, counts])
}

/// Integers that are in the order of the elements, and equal where those are.
fn ordered(tensor: &Tensor) -> Vec<i128> {
    if !tensor.dtype().is_float() {
        return tensor.integers().collect();
    }
    let key = |number: f64| i128::from(number.abs().to_bits()) * if number < 0.0 { -1 } else { 1 };
    tensor.to_f64().into_iter().map(key).collect()
}

/// The least and the greatest coordinate on each axis.
#[derive(Clone, Copy)]
struct Rectangle([[f32; 2]; 2]);

impl Rectangle {
    fn new(numbers: &[f32], is_centred: bool) -> Self {
        Self([0, 1].map(|axis| {
            let (first, second) = (numbers[axis], numbers[axis + 2]);
            if is_centred {
                [first - second / 2.0, first + second / 2.0]
            } else {
                [first.min(second), first.max(second)]
            }
        }))
    }

    fn area(self) -> f32 {
        self.0.iter().map(|[low, high]| (high - low).max(0.0)).product()
    }

    /// The intersection over the union.
    fn overlap(self, other: Self) -> f32 {
        let shared = Self([0, 1].map(|axis| {
            let ([low, high], [other_low, other_high]) = (self.0[axis], other.0[axis]);
            [low.max(other_low), high.min(other_high)]
        }));
        if shared.area() > 0.0 { shared.area() / (self.area() + other.area() - shared.area()) } else { 0.0 }
    }
}

fn suppress(node: Node) -> Result<Value> {
    let [boxes, scores] = node.inputs()?;
    let [batch, classes, count] = scores.dims()?;
    ensure!(
        boxes.shape() == [batch, count, 4],
        "the scores are {:?}, so the boxes must be [{batch}, {count}, 4], not {:?}",
        scores.shape(),
        boxes.shape()
    );
    let number = |input| node.optional(input)?.map(Value::known_number).transpose();
    let most = number(2)?.unwrap_or(0.0) as usize;
    let most_overlap = number(3)?.unwrap_or(0.0) as f32;
    ensure!((0.0..=1.0).contains(&most_overlap), "`iou_threshold` must be from 0 to 1, not {most_overlap}");
    let least_score = number(4)?.map(|score| score as f32);
    let is_centred = node.flag("center_point_box", false)?;
    let boxes: Vec<_> =
        boxes.known()?.to_f32().chunks(4).map(|numbers| Rectangle::new(numbers, is_centred)).collect();

    let mut selected = Vec::new();
    for (row, scores) in scores.known()?.to_f32().chunks(count.max(1)).enumerate() {
        let boxes = &boxes[row / classes * count..][..count];
        let mut candidates: Vec<_> =
            (0..count).filter(|&at| least_score.is_none_or(|least| scores[at] > least)).collect();
        candidates.sort_by(|&one, &other| scores[other].total_cmp(&scores[one]));
        let mut kept: Vec<usize> = Vec::new();
        for candidate in candidates {
            if kept.len() < most
                && kept.iter().all(|&better| boxes[better].overlap(boxes[candidate]) <= most_overlap)
            {
                kept.push(candidate);
            }
        }
        selected.extend(kept.into_iter().flat_map(|at| [row / classes, row % classes, at]));
    }
    indices(node, &selected)?.reshape(&[selected.len() / 3, 3])
}

//! Random chains of the ops that images and signals need, and of every way to move elements.

use anekit::{Operand, Result, Value};
use rand::Rng;
use rand::seq::SliceRandom;

use super::{BOUND, CHIPS, Case, assert_agrees, integers};

type Step = (&'static str, Vec<(&'static str, Operand)>);

impl Case {
    fn each<T: Copy>(&mut self, count: usize, choices: &[T]) -> Vec<T> {
        (0..count).map(|_| self.pick(choices)).collect()
    }

    fn convolution(&mut self, shape: &[usize]) -> Result<Step> {
        let (axes, channels) = (shape.len() - 2, shape[1]);
        let (groups, is_transposed) = (self.pick(&[1, 1, channels]), self.pick(&[false, false, true]));
        let (outputs, sizes) =
            (groups * self.pick(&[1, 2, 3]), self.each(axes, &[1, 2, 3, 3, 4, 11, 16, 31]));
        let (strides, dilations) =
            (self.each(axes, &[1, 1, 2, 3, 4, 9]), self.each(axes, &[1, 1, 1, 1, 2, 9]));
        // A transposed convolution's result grows with its reach.
        let dilations = if is_transposed {
            dilations.iter().map(|&dilation| dilation.min(2)).collect()
        } else {
            dilations
        };
        let margins = |axis: usize| {
            let reach = (sizes[axis] - 1) * dilations[axis];
            if is_transposed { [reach / 2, reach / 3] } else { [reach / 2, reach - reach / 2] }
        };
        let pad: Vec<_> = (0..axes).flat_map(margins).collect();
        let leading = if is_transposed { [channels, outputs / groups] } else { [outputs, channels / groups] };
        let size = ((channels / groups * sizes.iter().product::<usize>()) as f32).sqrt().recip();
        let arguments = vec![
            ("weight", self.parameter(&[&leading[..], &sizes].concat(), size)?.into()),
            ("bias", self.parameter(&[outputs], 1.0)?.into()),
            ("strides", integers(&strides)),
            ("dilations", integers(&dilations)),
            ("groups", (groups as i32).into()),
            ("pad_type", "custom".into()),
            ("pad", integers(&pad)),
        ];
        Ok((if is_transposed { "conv_transpose" } else { "conv" }, arguments))
    }

    fn pooling(&mut self, shape: &[usize]) -> Step {
        let sizes: Vec<_> =
            shape[2..].iter().map(|&extent| self.pick(&[1, 2, 3, 9, 15, extent]).min(extent)).collect();
        let pad: Vec<_> = sizes.iter().flat_map(|&size| [self.pick(&[0, 0, size / 2]); 2]).collect();
        let mut arguments = vec![
            ("kernel_sizes", integers(&sizes)),
            ("strides", integers(&self.each(sizes.len(), &[1, 2, 3, 4]))),
            ("pad_type", "custom".into()),
            ("pad", integers(&pad)),
            ("ceil_mode", self.pick(&[true, false]).into()),
        ];
        let kind = self.pick(&["max_pool", "avg_pool"]);
        arguments.extend(
            (kind == "avg_pool").then(|| ("exclude_padding_from_average", self.pick(&[true, false]).into())),
        );
        (kind, arguments)
    }

    fn movement(&mut self, x: Value, shape: &[usize]) -> Result<Step> {
        let (rank, axis) = (shape.len(), self.random.random_range(0..shape.len()));
        let on_axis = |number: i32, others: i32| {
            (0..rank).map(|other| if other == axis { number } else { others }).collect::<Vec<_>>()
        };
        let extent = shape[axis] as i32;
        Ok(match self.random.random_range(0..9) {
            0 | 1 => {
                let mut order: Vec<_> = (0..rank).collect();
                order.shuffle(&mut self.random);
                ("transpose", vec![("perm", integers(&order))])
            }
            2 | 3 => {
                let (mut left, mut split) = (shape.iter().product::<usize>(), Vec::new());
                for _ in 0..self.random.random_range(1..6) {
                    let divisors: Vec<_> = (1..=left.min(12)).filter(|divisor| left % divisor == 0).collect();
                    split.push(self.pick(&divisors));
                    left /= split[split.len() - 1];
                }
                split.push(left);
                ("reshape", vec![("shape", integers(&split))])
            }
            4 => {
                let (begin, stride) = (self.random.random_range(0..extent), self.pick(&[2, 3, -1, -2]));
                let end = on_axis(if stride > 0 { extent } else { -extent - 1 }, 1 << 20);
                (
                    "slice_by_index",
                    vec![
                        ("begin", on_axis(begin, 0).into()),
                        ("end", end.into()),
                        ("stride", on_axis(stride, 1).into()),
                    ],
                )
            }
            5 => {
                let mode = self.pick(&["constant", "reflect", "replicate"]);
                let pad: Vec<_> = on_axis(2.min(extent - 1), 0)
                    .into_iter()
                    .flat_map(|margin| [margin, margin / 2])
                    .collect();
                ("pad", vec![("pad", pad.into()), ("mode", mode.into()), ("constant_val", 0.5.into())])
            }
            6 => {
                let times = self.pick(&[2, if shape.iter().product::<usize>() < 3000 { 11 } else { 2 }]);
                ("tile", vec![("reps", on_axis(times, 1).into())])
            }
            7 => (
                "gather",
                vec![("indices", self.each(3, &[0, extent / 2, -1]).into()), ("axis", (axis as i32).into())],
            ),
            _ if self.pick(&[true, false]) => {
                let begin: Vec<_> = shape.iter().map(|&extent| self.pick(&[0, extent / 3])).collect();
                let end: Vec<_> = shape.iter().map(|&extent| self.pick(&[extent, extent / 2 + 1])).collect();
                let size: Vec<_> = end.iter().zip(&begin).map(|(end, begin)| end - begin).collect();
                // A constant in place of everything would leave the engine nothing to do.
                let update = if size == shape { self.input(&size)? } else { self.operand(&size)? };
                (
                    "slice_update",
                    vec![("update", update.into()), ("begin", integers(&begin)), ("end", integers(&end))],
                )
            }
            _ => {
                let parts = vec![self.operand(shape)?, x];
                let interleaves = self.pick(&[true, false]);
                (
                    "concat",
                    vec![
                        ("values", parts.into()),
                        ("axis", (axis as i32).into()),
                        ("interleave", interleaves.into()),
                    ],
                )
            }
        })
    }

    fn extend_spatial(&mut self, x: Value) -> Result<Value> {
        let shape = self.graph.shape(x)?.to_vec();
        let (rank, axis) = (shape.len(), self.random.random_range(0..shape.len()));
        let is_image = matches!(rank, 3 | 4) && shape[1] <= 16 && shape.iter().product::<usize>() < 3000;
        let (kind, mut arguments): Step = match self.random.random_range(0..14) {
            0..3 if is_image => self.convolution(&shape)?,
            3 | 4 if is_image => self.pooling(&shape),
            5 if is_image => {
                let factors = ["scale_factor_height", "scale_factor_width"]
                    .map(|name| (name, self.pick(&[1.0, 1.5, 2.0, 2.0, 5.0]).into()));
                (self.pick(&["upsample_bilinear", "upsample_nearest_neighbor"]), factors.into())
            }
            6 => {
                let kind = self.pick(&["reduce_mean", "reduce_min", "reduce_l2_norm", "reduce_log_sum_exp"]);
                let axes: Vec<_> = (axis..rank).step_by(2).take(2).collect();
                (kind, vec![("axes", integers(&axes)), ("keep_dims", true.into())])
            }
            7 => {
                let axes: Vec<_> = (axis..rank).take(2).collect();
                let gamma = self.operand(&axes.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())?;
                (
                    "layer_norm",
                    vec![("axes", integers(&axes)), ("gamma", gamma.into()), ("epsilon", 0.1.into())],
                )
            }
            8 => {
                let smaller: Vec<_> =
                    (0..rank).map(|other| if other == axis { 1 } else { shape[other] }).collect();
                let y = self.operand(&smaller)?;
                let kind = self.pick(&["greater", "greater_equal", "less", "less_equal"]);
                let condition = self.graph.op(kind, [("x", x.into()), ("y", y.into())])?;
                let b = if self.pick(&[true, false]) { y.into() } else { self.pick(&[0.0, -0.5]).into() };
                // Both sides meet where the condition turns, or else rounding could turn it too.
                let a = self.graph.op("sub", [("x", x.into()), ("y", y.into())])?;
                let a = self.graph.op("add", [("x", a.into()), ("y", Operand::clone(&b))])?;
                return self.graph.op("select", [("cond", condition.into()), ("a", a.into()), ("b", b)]);
            }
            9 if rank >= 2 && shape[rank - 1] <= 64 => {
                let mut other: Vec<_> =
                    shape[..rank - 2].iter().map(|&extent| self.pick(&[extent, extent, 1])).collect();
                other.extend([shape[rank - 1], 3]);
                let (y, size) = (self.operand(&other)?, (shape[rank - 1] as f32).sqrt().recip());
                let product = self.graph.matmul(x, y)?;
                return self.graph.op("mul", [("x", product.into()), ("y", size.into())]);
            }
            10 => (
                self.pick(&["sin", "cos", "atan", "softsign", "leaky_relu", "relu6", "softplus"]),
                Vec::new(),
            ),
            _ => self.movement(x, &shape)?,
        };
        arguments.extend((kind != "concat").then(|| ("x", x.into())));
        self.graph.op(kind, arguments)
    }
}

#[test]
fn sim_stays_close_to_cpu_on_every_chip() {
    let seeds = super::seeds(500);
    let failed: Vec<_> =
        (0..seeds).filter(|&seed| std::panic::catch_unwind(|| compare(seed).unwrap()).is_err()).collect();
    assert!(failed.is_empty(), "seeds {failed:?}");
}

fn compare(seed: u64) -> Result<()> {
    let mut case = Case::new(seed);
    let shape = case.pick(&[&[1, 3, 17, 18][..], &[2, 4, 6, 8], &[1, 2, 40], &[2, 3, 2, 4, 5]]);
    let input = case.input(shape)?;
    let mut x = case.graph.op("tanh", [("x", input.into())])?;
    for _ in 0..5 {
        x = case.extend_spatial(x)?;
    }
    case.graph.output("y", x)?;
    assert_agrees(
        &case.graph,
        &case.batch(),
        CHIPS[seed as usize % CHIPS.len()],
        BOUND,
        &format!("seed {seed}"),
    );
    Ok(())
}

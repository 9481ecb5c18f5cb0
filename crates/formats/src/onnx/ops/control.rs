//! Branches, loops and sequences, none of which outlives translation.

use anekit_mil::{DType, Result, Tensor, ValueId, bail, ensure, shape};

use super::layout::split_into;
use super::{ANY, Definition, Item, Node, Value, items, op};
use crate::onnx::value::{concat, stack};

/// Each change copies a sequence, so this bounds the work of a loop that grows one.
const LONGEST_SEQUENCE: usize = 1 << 14;
const UNROLLED: &str = "Unrolled. If its end depends on what it computes, it runs slowly, on the host";
const SCAN: &str =
    "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions";

pub const OPS: &[Definition] = &[
    items("Identity", 1, "", |node| Ok(vec![node.item(0)?.clone()])),
    items("If", 1, "else_branch then_branch", branch),
    items("Loop", ANY, "body", repeat).limited(UNROLLED),
    items("Scan", ANY, SCAN, scan).limited("From opset 9"),
    op("OptionalHasElement", 1, "", |node| {
        node.emitter.table(DType::Bool, &[], |_| node.item(0).is_ok().into())
    }),
    items("OptionalGetElement", 1, "", |node| Ok(vec![node.item(0)?.clone()])),
    items("SequenceEmpty", 0, "dtype", |_| sequence_of(Vec::new())),
    items("SequenceConstruct", ANY, "", |node| sequence_of(node.all_inputs()?)),
    op("SequenceLength", 1, "", |node| Ok(node.emitter.tensor(Tensor::scalar(sequence(node)?.len() as i64)))),
    op("SequenceAt", 2, "", |node| {
        sequence(node).and_then(|parts| Ok(parts[position(node, 1, parts.len(), parts.len())?]))
    }),
    items("SequenceInsert", 3, "", |node| {
        let mut parts = sequence(node)?;
        parts.insert(position(node, 2, parts.len(), parts.len() + 1)?, node.input(1)?);
        sequence_of(parts)
    }),
    items("SequenceErase", 2, "", |node| {
        let mut parts = sequence(node)?;
        parts.remove(position(node, 1, parts.len(), parts.len())?);
        sequence_of(parts)
    }),
    items("SplitToSequence", 2, "axis keepdims", split_to_sequence),
    op("ConcatFromSequence", 1, "axis new_axis", |node| {
        let parts = sequence(node)?;
        let is_new = node.flag("new_axis", false)?;
        let axis = shape::axis(
            node.required_int("axis")?,
            parts.first().map_or(1, |part| part.rank()) + usize::from(is_new),
        )?;
        if is_new { stack(&parts, axis) } else { concat(&parts, axis) }
    }),
];

fn sequence(node: Node) -> Result<Vec<Value>> {
    let Item::Sequence(parts) = node.item(0)? else { bail!("expected a sequence, not a tensor") };
    Ok(parts.iter().map(|&part| node.emitter.value(part)).collect())
}

fn sequence_of(parts: Vec<Value>) -> Result<Vec<Item>> {
    ensure!(parts.len() <= LONGEST_SEQUENCE, "a sequence holds at most {LONGEST_SEQUENCE} tensors");
    Ok(vec![Item::Sequence(parts.iter().map(|part| part.id).collect())])
}

/// One of `places` positions in a sequence, by default the last.
fn position(node: Node, input: usize, length: usize, places: usize) -> Result<usize> {
    let given = node.optional(input)?.map_or(Ok(places as i64 - 1), Value::known_integer)?;
    let position = if given < 0 { given + length as i64 } else { given };
    ensure!((0..places as i64).contains(&position), "there is no position {given} in a sequence of {length}");
    Ok(position as usize)
}

fn split_to_sequence(node: Node) -> Result<Vec<Item>> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0)?)?;
    let extent = x.shape()[axis];
    let in_steps = |step: usize| {
        (0..extent).step_by(step).map(move |start| x.narrow(axis, start, step.min(extent - start)))
    };
    sequence_of(match node.optional(1)? {
        Some(lengths) if lengths.rank() > 0 => split_into(x, axis, &lengths.known_integers()?)?,
        Some(length) => {
            let length = length.known_integer()?;
            ensure!(length > 0, "cannot split into parts of {length}");
            in_steps(length as usize).collect::<Result<_>>()?
        }
        None if node.flag("keepdims", true)? => in_steps(1).collect::<Result<_>>()?,
        None => (0..extent).map(|index| x.pick(axis, index)).collect::<Result<_>>()?,
    })
}

fn branch(node: Node) -> Result<Vec<Item>> {
    let condition = node.input(0)?;
    let take = |name| node.scope.graph(node.graph(name)?, Vec::new());
    let choose = |(yes, no): (Item, Item)| {
        let yes = node.emitter.value(yes.tensor()?);
        let no = node.emitter.value(no.tensor()?);
        ensure!(yes.ty() == no.ty(), "its branches give {} and {}", yes.ty(), no.ty());
        Ok(yes.only_where(condition.reshape(&[])?, no)?.into())
    };
    let take_both =
        || take("then_branch")?.into_iter().zip(take("else_branch")?).map(choose).collect::<Result<_>>();
    // If both branches can be computed, the graph stays whole and holds for any data.
    if !node.emitter.is_knowable(condition.id)
        && let Ok(chosen) = take_both()
    {
        return Ok(chosen);
    }
    take(if condition.known_number()? != 0.0 { "then_branch" } else { "else_branch" })
}

/// The values that a loop carries from one pass to the next, and those that it collects from each.
struct Passes {
    carried: Vec<Item>,
    collected: Vec<Vec<ValueId>>,
}

impl Passes {
    fn new(node: Node, carried: std::ops::Range<usize>) -> Result<Self> {
        let collected = vec![Vec::new(); node.outputs.len().saturating_sub(carried.len())];
        Ok(Self {
            carried: carried.map(|input| node.item(input).cloned()).collect::<Result<_>>()?,
            collected,
        })
    }

    fn record(&mut self, mut results: Vec<Item>) -> Result<()> {
        let expected = self.carried.len() + self.collected.len();
        ensure!(results.len() >= expected, "its body gives {} values, not {expected}", results.len());
        for (parts, part) in self.collected.iter_mut().zip(results.split_off(self.carried.len())) {
            parts.push(part.tensor()?);
        }
        self.carried = results;
        Ok(())
    }

    fn finish<'a>(
        mut self,
        node: Node<'a>,
        join: impl Fn(usize, Vec<Value<'a>>) -> Result<Value<'a>>,
    ) -> Result<Vec<Item>> {
        for (index, parts) in self.collected.into_iter().enumerate() {
            ensure!(!parts.is_empty(), "it never runs, so the shape of what it collects is unknown");
            self.carried
                .push(join(index, parts.into_iter().map(|part| node.emitter.value(part)).collect())?.into());
        }
        Ok(self.carried)
    }
}

fn repeat(node: Node) -> Result<Vec<Item>> {
    let mut passes = Passes::new(node, 2..node.items.len().max(2))?;
    let body = node.graph("body")?;
    let limit = node.optional(0)?.map_or(Ok(f64::INFINITY), Value::known_number)?;
    let mut condition =
        node.optional(1)?.map_or_else(|| node.emitter.table(DType::Bool, &[], |_| 1.0), Ok)?;
    for pass in (0i64..).take_while(|&pass| (pass as f64) < limit) {
        // Without a condition to start from, the one that the body gives is ignored.
        if node.item(1).is_ok() && condition.known_number()? == 0.0 {
            break;
        }
        let counters = [node.emitter.tensor(Tensor::scalar(pass)).into(), condition.into()];
        let mut results = node.scope.graph(body, [&counters, &passes.carried[..]].concat())?;
        ensure!(!results.is_empty(), "its body gives no condition");
        condition = node.emitter.value(results.remove(0).tensor()?);
        passes.record(results)?;
    }
    passes.finish(node, |_, parts| stack(&parts, 0))
}

fn scan(node: Node) -> Result<Vec<Item>> {
    ensure!(node.opset >= 9, "the form of opset 8 is not supported; export for a newer opset");
    let scanned = node.count("num_scan_inputs", None)?;
    ensure!(
        scanned <= node.items.len(),
        "`num_scan_inputs` is {scanned}, but it has {} inputs",
        node.items.len()
    );
    let first = node.items.len() - scanned;
    let setting = |name, index: usize| {
        Ok::<_, anekit_mil::Error>(node.ints(name)?.and_then(|list| list.get(index).copied()).unwrap_or(0))
    };
    let oriented = |index| {
        let x = node.input(first + index)?;
        let x = x.move_axis(x.axis(setting("scan_input_axes", index)?)?, 0)?;
        if setting("scan_input_directions", index)? != 0 { x.reverse(0) } else { Ok(x) }
    };
    let inputs = (0..scanned).map(oriented).collect::<Result<Vec<_>>>()?;
    let mut passes = Passes::new(node, 0..first)?;
    let length = inputs[0].shape()[0];
    ensure!(inputs.iter().all(|input| input.shape()[0] == length), "its scanned inputs differ in length");
    for step in 0..length {
        let elements =
            inputs.iter().map(|input| Ok(input.pick(0, step)?.into())).collect::<Result<Vec<Item>>>()?;
        passes.record(node.scope.graph(node.graph("body")?, [&passes.carried[..], &elements].concat())?)?;
    }
    passes.finish(node, |index, mut parts| {
        if setting("scan_output_directions", index)? != 0 {
            parts.reverse();
        }
        stack(&parts, shape::axis(setting("scan_output_axes", index)?, parts[0].rank() + 1)?)
    })
}

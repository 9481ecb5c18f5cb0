//! What a caller asks of one call, and what it gets.

use anekit_mil::{Result, Tensor, ensure};

use crate::guard::Gauge;

/// The part of a call's outputs that the caller needs. Each device does as little as gives that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Want {
    All,
    /// Such as the loss without the gradients. The states need not be brought up to date.
    FirstOutput,
    /// Of an entry that has [`Rows`](anekit_mil::module::Rows), the last row of each output.
    LastRow,
    /// Of such an entry's plan, the rows that are not padding, or the last of them.
    Rows {
        first: usize,
        count: usize,
    },
    /// All the outputs of one batch of a training step, by its place in it. The parameters must be those of the earlier
    /// batches. A gradient that the engine adds up is an empty tensor until the last, and then the sum of all.
    Batch {
        place: usize,
        is_last: bool,
    },
    /// Only the change to the key/value caches.
    Nothing,
}

#[derive(Default)]
pub struct Outcome {
    pub outputs: Vec<Tensor>,
    /// A value of a training step left the range of fp16.
    pub overflowed: bool,
    /// Why the outputs are not to be trusted.
    pub warnings: Vec<String>,
    /// The share of the multiply-adds that the engine did.
    pub engine_mac_fraction: f64,
    /// The call also ran on the CPU, to be compared.
    pub was_checked: bool,
    /// The multiply-adds of the call, by which its stages are weighed.
    pub(crate) macs: u64,
    /// What its stages on the host chose, such as the boxes that are left after suppression.
    pub(crate) choices: Vec<Tensor>,
    pub(crate) gauges: Vec<Gauge>,
}

/// What [`Want::Rows`] asks of an output.
pub fn rows_of(output: &Tensor, first: usize, count: usize) -> Result<Tensor> {
    let shape = output.shape();
    ensure!(
        shape.get(1).is_some_and(|&rows| first + count <= rows),
        "the plan gives {shape:?} for {count} rows"
    );
    Ok(output.narrow(1, first, count))
}

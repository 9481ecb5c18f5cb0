//! Weights with scales by block, which no engine takes.

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::{DType, Result, Tensor, TensorType, spool};

/// A table can take gigabytes, so it is expanded this many weights at a time.
const PIECE: usize = 1 << 22;
/// So many rows of each matrix are compared.
const COMPARED_ROWS: usize = 16;

pub fn to_fp16(weight: &Tensor) -> Result<Tensor> {
    let ty = TensorType::new(DType::Fp16, weight.shape());
    let rows = weight.shape()[0];
    let step = PIECE.div_ceil(weight.count() / rows);
    let mut outcome = Ok(());
    let bytes = spool(ty.dtype.bytes(ty.count()), |file| {
        for first in (0..rows).step_by(step) {
            match crate::fp16::to_fp16(&weight.narrow(0, first, step.min(rows - first))) {
                Ok(piece) => file.write_all(piece.bytes())?,
                Err(error) => outcome = Err(error),
            }
        }
        Ok(())
    })?;
    outcome.and_then(|()| Tensor::from_bytes(ty, bytes))
}

/// What converting such matrices has cost.
pub struct Loss {
    pub bytes_before: usize,
    pub bytes_after: usize,
    /// The root mean square of the change in a row, over that of the row.
    pub error: f64,
}

impl Loss {
    pub(super) fn of<'a>(matrices: impl Iterator<Item = (&'a Tensor, Compressed)>) -> Option<Self> {
        let mut loss = Self { bytes_before: 0, bytes_after: 0, error: 0.0 };
        let mut compared = 0usize;
        for (before, after) in matrices {
            loss.bytes_before += before.bytes().len();
            loss.bytes_after += after.bytes();
            let mut old = vec![0.0; after.depth()];
            let mut new = old.clone();
            for row in (0..after.outputs()).step_by(after.outputs().div_ceil(COMPARED_ROWS)) {
                before.read_f32(row * after.depth(), &mut old);
                after.read_rows(row, &mut new);
                let change: f64 = old.iter().zip(&new).map(|(old, new)| f64::from(old - new).powi(2)).sum();
                let size: f64 = old.iter().map(|&old| f64::from(old).powi(2)).sum();
                loss.error += change / size.max(f64::MIN_POSITIVE);
                compared += 1;
            }
        }
        (compared > 0).then(|| Self { error: (loss.error / compared as f64).sqrt(), ..loss })
    }
}

//! Rotary embedding. A channel's partner is up to half a head above or below it, and slicing inside each head is
//! not a proven form.

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::rotated_channels;
use anekit_mil::{OpKind, Result, Tensor, ValueId, args, ensure};

use super::Lowerer;
use super::storage::Storage;

impl Lowerer<'_, '_> {
    pub(super) fn rope(&mut self, call: &Call) -> Result<Storage> {
        let ty = call.ty("x")?;
        ensure!(ty.shape[0] == 1, "it has a batch");
        let x = self.channels(call.id("x")?, ty.rows())?;
        let cos = self.channels(call.id("cos")?, ty.rows())?;
        let sin = self.channels(call.id("sin")?, ty.rows())?;
        let half = rotated_channels(call)? / 2;
        // A convolution rounds to the step of its sums. Scores can bear that, but a gradient cannot.
        let rotated = if self.source().states().next().is_some() {
            self.rotate_by_convolution(x, cos, sin, half)?
        } else {
            self.rotate_by_rolls(x, cos, sin, half)?
        };
        Ok(Storage::channels(ty.rows(), rotated))
    }

    /// Each head is a group of a convolution that fetches every channel's partner, with its sign.
    fn rotate_by_convolution(
        &mut self,
        x: ValueId,
        cos: ValueId,
        sin: ValueId,
        half: usize,
    ) -> Result<ValueId> {
        let [_, channels, ..] = self.shape(x);
        let [_, head_size, ..] = self.shape(cos);
        let heads = channels / head_size;
        let weight =
            self.once(format!("partners {half} apart in {heads} heads of {head_size}"), &[], |this| {
                let mut weights = vec![0f32; channels * head_size];
                for (channel, row) in weights.chunks_exact_mut(head_size).enumerate() {
                    let own = channel % head_size;
                    match own / half {
                        0 => row[own + half] = -1.0,
                        1 => row[own - half] = 1.0,
                        _ => {}
                    }
                }
                this.constant(&Tensor::new([weights.len()], weights), [channels, head_size, 1, 1])
            })?;
        let arguments = args![
            strides = [1, 1],
            pad_type = "valid",
            pad = [0; 4],
            dilations = [1, 1],
            groups = heads,
            x = x,
            weight = weight
        ];
        let partners = self.emit(OpKind::Conv, arguments)?;

        // The tables are repeated once in a program, which spares every layer its reshapes.
        let cos = self.repeat(cos, 1, heads)?;
        let sin = self.repeat(sin, 1, heads)?;
        let own = self.binary(OpKind::Mul, x, cos)?;
        let others = self.binary(OpKind::Mul, partners, sin)?;
        self.binary(OpKind::Add, own, others)
    }

    /// All channels are rolled both ways, and each roll gets a sine that is zero where it is wrong.
    fn rotate_by_rolls(&mut self, x: ValueId, cos: ValueId, sin: ValueId, half: usize) -> Result<ValueId> {
        let [_, channels, ..] = self.shape(x);
        let [_, head_size, ..] = self.shape(cos);
        let mut sum = self.times_table(x, cos)?;
        for (shift, signs) in [(half, [-1f32, 0.0]), (channels - half, [0.0, 1.0])] {
            let parts = [self.narrow(x, 1, shift, channels - shift)?, self.narrow(x, 1, 0, shift)?];
            let rolled = self.join(&parts, 1)?;
            let signed_sin = self.once(format!("signs {signs:?} of {half}"), &[sin], |this| {
                let mut signs = signs.map(|sign| vec![sign; half]).concat();
                signs.resize(head_size, 0.0);
                let signs = this.constant(&Tensor::new([head_size], signs), [1, head_size, 1, 1])?;
                this.binary(OpKind::Mul, sin, signs)
            })?;
            let term = self.times_table(rolled, signed_sin)?;
            sum = self.binary(OpKind::Add, sum, term)?;
        }
        self.reshape(sum, self.shape(x))
    }

    /// Multiplies each head of `x` by the same table.
    fn times_table(&mut self, x: ValueId, table: ValueId) -> Result<ValueId> {
        let [_, channels, ..] = self.shape(x);
        let [_, head_size, _, lanes] = self.shape(table);
        let x = self.reshape(x, [1, channels / head_size, head_size, lanes])?;
        let table = self.reshape(table, [1, 1, head_size, lanes])?;
        self.binary(OpKind::Mul, x, table)
    }
}
